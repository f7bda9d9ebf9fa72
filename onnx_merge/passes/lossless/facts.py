"""Works out which units are constants, and which are multiples of one another, from the trace of a net.

The value at a label is `scale × F(base)`, for some function F of the input. Labels with equal bases are
multiples of one another. The base `UNIFORM` is the number 1 at every position, whatever the input.
"""

from collections.abc import Collection
from functools import cached_property

import numpy as np

from ...arrays import Array
from ...graph.core.net import Net
from ...graph.layers.layer import Layer
from ...graph.layers.sharing import Weight
from ...graph.units.groups import Group, Structure
from ...graph.units.tracer import Cut, Step, varying
from ...methods.duplicates import TOLERANCE, first_equal, multiples
from ...runtime.probe import all_values
from ...runtime.runner import Runner

UNIFORM = -1


class Facts:
    def __init__(self, structure: Structure, runner: Runner, net: Net, fixed: Collection[Group]) -> None:
        self._runner, self._net, self._trace = runner, net, structure.trace
        self._narrowing = {layer for group in structure.groups if group not in fixed for layer in group.rows}
        self.base, self.scale = np.arange(self._trace.count), np.ones(self._trace.count)

    @cached_property
    def _observed(self) -> dict[str, Array]:
        """One number for each label of each value. Where the label is uniform, it is the constant."""
        labels, found = self._trace.labels, {}
        for name, x in all_values(self._runner.engine, self._net, self._runner.example):
            if name in labels:
                corner = x[tuple(slice(size) for size in labels[name].shape)]
                found[name] = corner.astype(float).ravel() if x.size else np.full(labels[name].size, np.nan)
        return found

    def _set_uniform(self, name: str, labels: Array, where: Array) -> None:
        if where.any():
            where = where & np.isfinite(values := self._observed[name])
            self.base[labels[where]], self.scale[labels[where]] = UNIFORM, values[where]

    def is_zero(self, labels: Array) -> Array:
        return (self.base[labels] == UNIFORM) & (self.scale[labels] == 0)

    def is_bias(self, layer: Layer) -> Array:
        """Which input columns add the same at every output position. A constant under padding does not."""
        if (labels := self._trace.columns.get(layer.key)) is None:
            return np.zeros(layer.inputs, bool)
        return self.base[labels] == UNIFORM if layer.kernel.window.even else self.is_zero(labels)

    def columns(self, weight: Weight) -> tuple[Array, Array, Array]:
        """What holds of a weight's input columns in all its uses: base, scale, and whether each can go into biases.

        It cannot where it is one constant here and another there, in uses that share their bias.
        """
        labels = np.array([self._trace.columns[layer.key] for layer in weight.uses])
        is_bias, scales = np.all([self.is_bias(layer) for layer in weight.uses], 0), self.scale[labels]
        if not weight.shared:
            return self.base[labels[0]], scales[0], is_bias
        for uses in weight.sets:
            own = self.scale[[self._trace.columns[layer.key] for layer in uses]]
            is_bias &= np.isclose(own, own[0], rtol=TOLERANCE, atol=0).all(0)
        scale = np.take_along_axis(scales, np.abs(scales).argmax(0)[None], 0)[0]
        ratios = np.divide(scales, scale, np.ones_like(scales), where=scale != 0)
        base = first_equal(np.vstack([self.base[labels], ratios]).T)
        return np.arange(len(base)) if weight.two_way else base, scale, is_bias

    def add_layer(self, layer: Layer, table: Array, bias: Array) -> None:
        labels, node = self._trace.rows[layer.key], self._net.nodes[layer.key]
        self.base[labels], self.scale[labels] = labels, 1
        if layer.output not in self._trace.labels:
            return
        if (
            node.op == "Gemm"
            and node.input(2)
            and np.ptp(np.atleast_2d(self._net.array(node.inputs[2])), 1 - layer.kernel.out_axis).any()
        ):
            return  # its C differs from one sample of the batch to the next
        folded = self.is_bias(layer)
        constant = np.count_nonzero(table[:, ~folded] if folded.any() else table, (1, 2)) == 0
        if layer in self._narrowing:
            base, self.scale[labels] = multiples(table.reshape(len(table), -1), bias)
            self.base[labels] = labels[base]
        self._set_uniform(layer.output, labels, constant)

    def add_step(self, step: Step) -> None:
        labels, sources = step.labels.ravel(), [source.ravel() for source in step.sources]
        self.base[labels], self.scale[labels] = labels, 1
        if step.kind == "opaque":
            return
        uniform = np.all([self.base[source] == UNIFORM for source in sources], 0) & step.even
        zeros = np.any([self.is_zero(source) for source in sources], 0)
        if step.kind != "general" or any(cut.gain for cut in step.cuts):
            uniform |= zeros
        for cut in (cut for cut in step.cuts if cut.gain):
            uniform |= ~self._per_label(cut, len(labels)).any(1)
        if any((self.base[source] != source).any() for source in sources):
            keys: list[Array] = [self.base[source] for source in sources] + [
                self._per_label(cut, len(labels)) for cut in step.cuts
            ]
            scale = self.scale[sources[0]]
            if step.kind == "linear":
                self.scale[labels] = scale
            elif step.kind == "homogeneous":
                self.scale[labels] = np.abs(scale)
                keys.append(np.sign(scale))
            else:
                keys += [self.scale[source] for source in sources]
            keys += [] if step.places is None else [step.places.ravel()]
            self.base[labels] = labels[first_equal(np.column_stack(keys))]
        self._set_uniform(step.value, labels, uniform)

    def _per_label(self, cut: Cut, count: int) -> Array:
        """`[labels, values]`: each label's part of a constant."""
        values = self._net.array(self._net.nodes[cut.key].inputs[cut.index])
        values = np.broadcast_to(values, np.broadcast_shapes(values.shape, cut.labels.shape))
        axes = [axis - cut.labels.ndim for axis in varying(cut.labels)]
        return np.moveaxis(values, axes, range(len(axes))).reshape(count, -1).astype(float)
