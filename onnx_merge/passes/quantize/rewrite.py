"""Writes the chosen sites in int8, with standard ops in the patterns that onnxruntime has integer kernels for."""

import copy
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from onnx import TensorProto

from ...arrays import Array, Lazy
from ...costs.fusions import Fusions
from ...graph.core.builder import Builder
from ...graph.core.net import Net, Node
from ...graph.shapes.observed import Observed
from .calibrate import Grids
from .choose import Choice
from .fences import add_fences
from .nans import Check, plan_checks
from .prepare import drop_unused
from .rounding import TINY, Grid, RoundedWeight, row_grid
from .sites import MOVING, Scheme, Site
from .weights import WeightForm


def rewrite(
    net: Net,
    seen: Observed,
    choice: Choice,
    grids: Grids,
    weights: Mapping[WeightForm, RoundedWeight],
    judged: Collection[str],
) -> Net:
    """Return the int8 form of a prepared net. The values that remain keep their names, and stay float."""
    sites = {site.node.key: site for site in choice.sites}
    replaced = {node.key for site in choice.sites for node in site.nodes}
    static = {node.key for site in choice.sites if site.scheme is Scheme.STATIC for node in site.nodes}
    products = [site for site in choice.sites if site.scheme is Scheme.PRODUCT]
    calibrated = {site.node.key for site in products if site.rounds[0] in choice.calibrated}
    checks = plan_checks(net, seen, static, calibrated, judged)

    writer = _Writer(net.copy(), grids, weights, _stream_ranks(seen, choice))
    for node in net.ordered():
        if node.key in sites:
            writer.write(sites[node.key], node.key in calibrated)
        elif node.key not in replaced:
            writer.b.nodes.append(node.proto)
    writer.restore_nans(checks)
    result = writer.finished()
    add_fences(result, seen, writer.convs, {net.nodes[key].outputs[0] for key in Fusions(net, seen).int8})
    return result


def _stream_ranks(seen: Observed, choice: Choice) -> dict[str, int]:
    """Return the rank of each value that an int8 Conv reads and an int8 Add too, as in a residual stream."""
    static = [site for site in choice.sites if site.scheme is Scheme.STATIC]
    convolved = {site.node.inputs[0] for site in static if site.weights}
    added = {name for site in static if site.node.op == "Add" for name in site.node.inputs}
    return {name: seen.rank(name) for name in convolved & added}


class _Writer:
    """Takes sites in topological order. The builder writes a node once, so readers of a value share its rounding."""

    def __init__(
        self, net: Net, grids: Grids, weights: Mapping[WeightForm, RoundedWeight], stream_ranks: Mapping[str, int]
    ) -> None:
        self.b = Builder(net.opset, net.fresh_stem("int8"))
        self.convs: set[str] = set()  # the outputs of the int8 Convs
        self._net = net
        self._grids = grids
        self._weights = weights
        self._stream_ranks = stream_ranks
        self._names: dict[WeightForm, str] = {}  # of the int8 weights, so that a shared weight stays shared
        self._integers: dict[str, tuple[str, Grid]] = {}  # the uint8 form of each static site's output

    def write(self, site: Site, calibrated: bool) -> None:
        """Write one site. A MatMul that is `calibrated` rounds its input to a fixed grid, and not row by row."""
        if site.scheme is Scheme.STATIC:
            self._static(site)
        elif site.scheme is Scheme.PRODUCT:
            self._product(site, calibrated)
        elif site.scheme is Scheme.TABLE:
            self._table(site)
        else:
            self._stored(site)

    def restore_nans(self, checks: dict[str, list[Check]]) -> None:
        """Add to each value 0, or NaN where one of its checks is."""
        b = self.b
        finite = {name: self._net.fresh_name(f"{name}_finite") for name in checks}
        for at, proto in enumerate(b.nodes):
            if not checks.keys().isdisjoint(proto.output):
                b.nodes[at] = copy.deepcopy(proto)
                b.nodes[at].output[:] = [finite.get(name, name) for name in proto.output]
        for name, found in checks.items():
            sums = [b.ReduceSum(check.value, axes=list(check.axes)) for check in found]
            total = sums[0] if len(sums) == 1 else b.Sum(*sums)
            b.Add(finite[name], b.Sub(total, total), outputs=[name])

    def finished(self) -> Net:
        """Return a new net of the nodes that have been written."""
        constants = {name: Lazy.of(value) for name, value in self.b.constants.items()}
        weights = {name: self._weights[form].whole for form, name in self._names.items()}
        net = Net(self._net.shell, self.b.nodes, self._net.stored | constants | weights)
        net.derived = dict(self._net.derived)
        net.defaults = self._net.defaults
        drop_unused(net)
        return net

    def _static(self, site: Site) -> None:
        """Write DequantizeLinear, the float op and QuantizeLinear, which onnxruntime fuses."""
        b = self.b
        node = site.node
        inputs = list(node.inputs)
        grids = []
        for at, name in enumerate(node.inputs):
            if name in site.rounds:
                whole, grid = self._integer(name)
                inputs[at] = b.DequantizeLinear(whole, *_operands(grid))
                grids.append(grid)
        results = [self._net.fresh_name(f"{name}_unrounded") for name in node.outputs]
        if site.weights:
            inputs[1:] = self._conv_constants(site, grids[0])
            self.convs.update(results)
        self._copy(node, inputs, results)
        for result, name in zip(results, site.nodes[-1].outputs):
            grid = grids[0] if node.op in MOVING else self._grids.static[name]
            whole = b.QuantizeLinear(result, *_operands(grid))
            b.DequantizeLinear(whole, *_operands(grid), outputs=[name])
            self._integers[name] = whole, grid

    def _integer(self, name: str) -> tuple[str, Grid]:
        """Return the uint8 form of a static site's input, and its grid."""
        if name in self._integers:
            return self._integers[name]
        grid = self._grids.static[name]
        whole = self.b.QuantizeLinear(name, *_operands(grid))
        if name in self._stream_ranks:
            whole = self._through_channels_last(whole, self._stream_ranks[name])
        return whole, grid

    def _through_channels_last(self, x: str, rank: int) -> str:
        """Transpose the start of a residual stream to channels last and back, which changes nothing.

        onnxruntime runs int8 Convs with channels last, but an Add only if both its inputs come so. Otherwise it
        transposes twice for every block. A Reshape to the same shape keeps it from cancelling the pair too early.
        """
        b = self.b
        last = b.Reshape(b.Transpose(x, perm=[0, *range(2, rank), 1]), [0] * rank)
        return b.Transpose(last, perm=[0, rank - 1, *range(1, rank - 1)])

    def _conv_constants(self, site: Site, grid: Grid) -> list[str]:
        """Return the dequantised weight, and bias if any, of a Conv whose input lies on `grid`.

        The kernel adds the bias in steps of the input's times the weight's.
        """
        b = self.b
        whole, steps = self._weight(site.weights[0])
        steps = steps.ravel()
        names = [b.DequantizeLinear(whole, steps, np.zeros(len(steps), np.int8), axis=0)]
        if site.node.input(2):
            bias = self._net.array(site.node.inputs[2]).astype(float)
            bias_steps = np.float32(grid.step) * steps
            names.append(b.DequantizeLinear(np.rint(bias / bias_steps).astype(np.int32), bias_steps, axis=0))
        return names

    def _product(self, site: Site, calibrated: bool) -> None:
        """Write MatMulInteger, Cast and Mul, which onnxruntime fuses, with the Add of a bias that follows directly."""
        b = self.b
        x = site.node.inputs[0]
        y = site.node.outputs[0]
        if calibrated:
            grid = self._grids.calibrated[x]
        else:
            grid = row_grid(self._grids.row_zeros[x])
            scale = self._row_scale(x, grid.zero)
            x = b.Mul(x, b.Reciprocal(scale))
        step, zero = _operands(grid)
        weight, steps = self._weight(site.weights[0])
        sums = b.MatMulInteger(b.QuantizeLinear(x, step, zero), weight, zero, name=site.node.proto.name)
        # The fusion needs a Mul of the two steps. A DequantizeLinear keeps that from being folded into one constant.
        unit = b.Mul(b.DequantizeLinear(np.uint8(1), step), steps.ravel())
        product = b.Mul(b.Cast(sums, to=TensorProto.FLOAT), unit, outputs=[y] if calibrated else [])
        if not calibrated:
            # ReduceMax may overlook a NaN. A sum does not, and less itself it is 0 in every other row.
            total = b.ReduceSum(site.node.inputs[0], axes=[-1])
            b.Mul(product, b.Add(scale, b.Sub(total, total)), outputs=[y])

    def _row_scale(self, x: str, zero: int) -> str:
        """Return the least number that each row can be divided by to fit the `row_grid` of this zero point."""
        b = self.b
        bounds = [b.ReduceMax(x, axes=[-1]), TINY]
        if zero:
            bounds.append(b.Mul(b.ReduceMin(x, axes=[-1]), 1 - 255 / zero))
        return b.Max(*bounds)

    def _table(self, site: Site) -> None:
        """Write a Gather from the int8 table and one from its steps, so that only the picked rows become floats."""
        b = self.b
        table, steps = self._weight(site.weights[0])
        rows = self._net.fresh_name(f"{site.node.outputs[0]}_int8")
        self._copy(site.node, [table, site.node.inputs[1]], [rows])
        b.Mul(b.Cast(rows, to=TensorProto.FLOAT), b.Gather(steps, site.node.inputs[1]), outputs=site.node.outputs)

    def _stored(self, site: Site) -> None:
        """Write a float op whose weights are restored from int8 by a Cast and a Mul.

        onnxruntime computes those once, on loading, whereas it would run a DequantizeLinear every time.
        """
        restored = {}
        for form in site.weights:
            whole, steps = self._weight(form)
            restored[form.name] = self.b.Mul(self.b.Cast(whole, to=TensorProto.FLOAT), steps)
        self._copy(site.node, [restored.get(name, name) for name in site.node.inputs], site.node.outputs)

    def _weight(self, form: WeightForm) -> tuple[str, Array]:
        """Return the name of a weight in int8, and its steps."""
        if form not in self._names:
            self._names[form] = self._net.fresh_name(f"{form.name}_int8")
        return self._names[form], self._weights[form].steps

    def _copy(self, node: Node, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        proto = copy.deepcopy(node.proto)
        proto.input[:] = inputs
        proto.output[:] = outputs
        self.b.nodes.append(proto)


def _operands(grid: Grid) -> tuple[np.float32, np.uint8]:
    """Return the scale and zero point of a QuantizeLinear or DequantizeLinear."""
    return np.float32(grid.step), np.uint8(grid.zero)
