"""A layer: a weighted op with the bias Add and BatchNormalization that follow it, as one table and one bias."""

from dataclasses import dataclass
from math import prod

import numpy as np

from ...arrays import Array
from ...errors import ModelError
from ..core.export import storage_type
from ..core.net import Net, Node
from ..shapes.observed import Observed
from ..shapes.terms import PRODUCTS
from .kernels import Kernel, kernel_of


class WeightOverflow(ModelError):
    """New weights do not fit the model's float type."""


@dataclass(frozen=True, eq=False)
class Layer:
    key: int
    name: str
    op: str
    kernel: Kernel
    input: str
    output: str  # the pre-activation, after `tail`
    tail: tuple[int, ...]  # keys of the per-unit Add and BatchNormalization nodes that belong to the layer
    inputs: int
    units: int
    out_rank: int

    @property
    def affine(self) -> bool:
        """Whether the output is table × input + bias. A fused Attention goes on after its projection."""
        return self.op != "Attention"

    def weight_name(self, net: Net) -> str:
        return net.nodes[self.key].inputs[self.kernel.weight]

    def read(self, net: Net) -> tuple[Array, Array]:
        """The table `[out, in, taps]` and the bias `[out]`. Neither may be written to."""
        raw = net.array(self.weight_name(net))
        if not np.isfinite(raw).all():
            raise ModelError(f"the weights of layer '{self.name}' hold NaN or infinity; export the model again")
        table = self.kernel.table(raw.astype(np.promote_types(raw.dtype, np.float32), copy=False))
        scale, bias = self._scale_and_bias(net, len(table))
        return table if (scale == 1).all() else table * scale.astype(table.dtype)[:, None, None], bias

    def write(self, net: Net, table: Array, bias: Array, exact: bool = False) -> None:
        """Store a table and bias of the layer's present shape. Creates a bias where one is needed.

        Unless `exact`, a weight that was stored in 16 bits and cast is rounded to them, so that it can stay so.
        """
        dtype = (net.stored.get(name := self.weight_name(net)) or net.derived[name]).dtype
        scale, old = self._scale_and_bias(net, len(table))
        if (scale != 1).any():
            table = table * np.divide(1, scale, np.zeros_like(scale), where=scale != 0)[:, None, None]
        self.put(net, (self.key, self.kernel.weight), self.kernel.from_table(table), exact)
        if (change := bias - old).any():
            self._shift(net, change, dtype)

    def put(self, net: Net, slot: tuple[int, int], values: Array, exact: bool = False) -> None:
        """Store one of the layer's constants, in the type that it has."""
        dtype = (net.stored.get(name := net.nodes[slot[0]].inputs[slot[1]]) or net.derived[name]).dtype
        net.put(*slot, self._cast(values, dtype if exact else storage_type(net, name)).astype(dtype, copy=False))

    def scale(self, net: Net) -> Array:
        """What each row of the stored weight is multiplied by."""
        return self._scale_and_bias(net, len(self.kernel.table(net.array(self.weight_name(net)))))[0]

    def bias_slot(self, net: Net) -> tuple[int, int] | None:
        """The node and input that take a change of bias. The input may be absent yet; a bare MatMul has none."""
        last = net.nodes[net.producer[self.output]]
        if (last.domain, last.op) in PRODUCTS:
            return None
        return last.key, int(net.constant(last.inputs[0]) is None) if last.op == "Add" else 2

    def _shift(self, net: Net, change: Array, dtype: np.dtype) -> None:
        spread = change.reshape(-1, *[1] * (self.out_rank - self.kernel.out_axis - 1))
        if (slot := self.bias_slot(net)) is None:
            net.add_after(self.key, self._cast(spread, dtype))
            return
        node = net.nodes[slot[0]]
        old = net.array(name) if (name := node.input(slot[1])) else np.zeros((), dtype)
        beta = node.attrs.get("beta", 1.0)
        net.put(*slot, self._cast(beta * old + (spread if node.op in ("Add", "Gemm") else change), old.dtype))
        if beta != 1:
            net.set_attribute(node.key, "beta", 1.0)

    def _cast(self, values: Array, dtype: np.dtype) -> Array:
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(values, dtype)
        if not np.isfinite(values).all():
            raise WeightOverflow(f"the merged weights of layer '{self.name}' overflow {dtype}; pass --keep for it")
        return values

    def _scale_and_bias(self, net: Net, units: int) -> tuple[Array, Array]:
        node = net.nodes[self.key]
        scale, bias = np.full(units, node.attrs.get("alpha", 1.0)), np.zeros(units)
        if own := node.input(2):
            values = net.array(own).astype(float)
            bias += node.attrs.get("beta", 1.0) * (self._per_unit(values) if node.op == "Gemm" else values)
        last = net.producer[self.output]
        for part in (net.nodes[key] for key in (self.tail or ((last,) if last != self.key else ()))):
            constants = [net.array(name).astype(float) for name in part.inputs if net.constant(name)]
            if part.op == "Add":
                bias += self._per_unit(constants[0])
            else:
                gamma, beta, mean, variance = constants
                factor = gamma / np.sqrt(variance + part.attrs.get("epsilon", 1e-5))
                scale, bias = scale * factor, (bias - mean) * factor + beta
        if not np.isfinite(scale + bias).all():
            raise ModelError(f"the bias of layer '{self.name}' holds NaN or infinity; export the model again")
        return scale, bias

    def _per_unit(self, values: Array) -> Array:
        """A broadcast addend as a vector. Gemm's C may differ from row to row; this is its mean."""
        values = np.moveaxis(
            values.reshape((1,) * (self.out_rank - values.ndim) + values.shape), self.kernel.out_axis, -1
        )
        return values.reshape(-1, values.shape[-1]).mean(0)


def is_depthwise(kernel: Kernel, channels: int) -> bool:
    return 1 < kernel.parts == channels


def find_layers(net: Net, seen: Observed) -> dict[int, Layer]:
    """The layers of a net by node key. A depthwise Conv is no layer: its channels pass through it."""
    users, layers = net.users(), {}
    for node in net.nodes.values():
        if (kernel := kernel_of(net, seen, node)) is None or (node.input(2) and not net.constant(node.inputs[2])):
            continue
        source, output = node.inputs[kernel.data], node.outputs[0]
        inputs, shape = seen.shape[source][kernel.in_axis], seen.shape[output]
        if is_depthwise(kernel, inputs):
            continue
        tail: list[int] = []
        while node.op != "Attention" and output not in net.outputs and len(users.get(output, ())) == 1:
            if not _is_per_unit_affine(net, seen, follower := users[output][0], output, kernel.out_axis):
                break
            tail.append(follower.key)
            output = follower.outputs[0]
        name = node.proto.name or node.inputs[kernel.weight]
        units = prod(seen.shape[node.inputs[kernel.weight]]) * kernel.parts // (inputs * kernel.window.taps)
        layers[node.key] = Layer(
            node.key, name, node.op, kernel, source, output, tuple(tail), inputs, units, len(shape)
        )
    return layers


def is_inference_norm(node: Node) -> bool:
    """Whether a BatchNormalization scales and shifts each channel by its stored statistics."""
    return not node.attrs.get("training_mode") and node.attrs.get("spatial", 1) == 1 and not any(node.outputs[1:])


def _is_per_unit_affine(net: Net, seen: Observed, node: Node, value: str, axis: int) -> bool:
    others = [name for name in node.inputs if name != value]
    if node.domain or not others or not all(net.constant(name) for name in others):
        return False
    if node.op == "BatchNormalization":
        return axis == 1 and is_inference_norm(node)
    if node.op != "Add" or seen.shape[node.outputs[0]] != seen.shape[value]:
        return False
    shape = seen.shape[others[0]]
    return all(size == 1 or at == axis for at, size in enumerate(shape, seen.rank(value) - len(shape)))
