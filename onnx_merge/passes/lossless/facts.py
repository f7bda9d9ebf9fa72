"""Works out which units are constants, and which are multiples of one another, from the trace of a net.

The trace gives each unit a label in every value that holds it. What a label holds is written as `scale × F(base)`,
for some function F of the input, so labels with equal bases are multiples of one another. The base `UNIFORM` stands
for the number 1 at every position, whatever the input.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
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


@dataclass(frozen=True)
class ColumnFacts:
    """What holds of a weight's input columns in all its uses. Each field has an entry for each column."""

    base: Array  # columns of equal base are multiples of one another
    scale: Array
    is_bias: Array  # whether the column's effect can go into the biases


class UnitFacts:
    """The `base` and `scale` of every label. They are filled in by adding the trace's steps and layers in order."""

    def __init__(self, structure: Structure, runner: Runner, net: Net, fixed: Collection[Group]) -> None:
        """No duplicates are sought in layers that write only `fixed` groups."""
        self._runner = runner
        self._net = net
        self._trace = structure.trace
        self._narrowing = {layer for group in structure.groups if group not in fixed for layer in group.rows}
        self.base = np.arange(self._trace.count)
        self.scale = np.ones(self._trace.count)

    def is_zero(self, labels: Array) -> Array:
        """Return which of the `labels` are zero everywhere, whatever the input."""
        return (self.base[labels] == UNIFORM) & (self.scale[labels] == 0)

    def is_bias(self, layer: Layer) -> Array:
        """Return which input columns add the same at every output position. A constant under padding does not."""
        labels = self._trace.columns.get(layer.key)
        if labels is None:
            return np.zeros(layer.inputs, bool)
        if layer.kernel.window.even:
            return self.base[labels] == UNIFORM
        return self.is_zero(labels)

    def columns(self, weight: Weight) -> ColumnFacts:
        """Return what holds of a weight's input columns in all its uses."""
        labels = np.array([self._trace.columns[layer.key] for layer in weight.uses])  # [uses, columns]
        scales = self.scale[labels]
        is_bias = np.all([self.is_bias(layer) for layer in weight.uses], 0)
        if not weight.shared:
            return ColumnFacts(self.base[labels[0]], scales[0], is_bias)

        # A bias that several uses share cannot take one constant here and another there.
        for uses in weight.sets:
            set_scales = self.scale[[self._trace.columns[layer.key] for layer in uses]]
            is_bias &= np.isclose(set_scales, set_scales[0], rtol=TOLERANCE, atol=0).all(0)

        # Two columns are multiples only if they are so in every use, and by the same factor.
        largest_use = np.abs(scales).argmax(0)
        scale = np.take_along_axis(scales, largest_use[None], 0)[0]
        if weight.two_way:  # its columns are also its rows, so its duplicates stay
            return ColumnFacts(np.arange(len(scale)), scale, is_bias)
        ratios = np.divide(scales, scale, np.ones_like(scales), where=scale != 0)
        return ColumnFacts(first_equal(np.vstack([self.base[labels], ratios]).T), scale, is_bias)

    def add_layer(self, layer: Layer, table: Array, bias: Array) -> None:
        """Work out the facts at a layer's output, from its `table` `[out, in, taps]` and `bias` `[out]`."""
        labels = self._trace.rows[layer.key]
        self._reset(labels)
        if layer.output not in self._trace.labels or self._bias_varies_by_sample(layer):
            return
        is_bias = self.is_bias(layer)
        varying_part = table[:, ~is_bias] if is_bias.any() else table
        constant = np.count_nonzero(varying_part, (1, 2)) == 0
        if layer in self._narrowing:
            first_rows, factors = multiples(table.reshape(len(table), -1), bias)
            self.base[labels] = labels[first_rows]
            self.scale[labels] = factors
        self._set_uniform(layer.output, labels, constant)

    def add_step(self, step: Step) -> None:
        """Work out the facts at the output of an op that is no layer, from those at its inputs."""
        labels = step.labels.ravel()
        sources = [source.ravel() for source in step.sources]
        self._reset(labels)
        if step.kind == "opaque":
            return
        uniform = self._find_uniform(step, sources)
        if any((self.base[source] != source).any() for source in sources):
            self._pass_on_multiples(step, labels, sources)
        self._set_uniform(step.value, labels, uniform)

    def _reset(self, labels: Array) -> None:
        """Make each label a multiple of nothing but itself."""
        self.base[labels] = labels
        self.scale[labels] = 1

    def _bias_varies_by_sample(self, layer: Layer) -> bool:
        """Whether the layer is a Gemm whose C differs from one sample of the batch to the next."""
        node = self._net.nodes[layer.key]
        if node.op != "Gemm" or not node.input(2):
            return False
        bias = np.atleast_2d(self._net.array(node.inputs[2]))
        sample_axis = 1 - layer.kernel.out_axis
        return bool(np.ptp(bias, sample_axis).any())

    def _find_uniform(self, step: Step, sources: Sequence[Array]) -> Array:
        """Return which of a step's labels hold one number at every position, whatever the input."""
        count = step.labels.size
        uniform = np.zeros(count, bool)
        if step.even:
            uniform |= np.all([self.base[source] == UNIFORM for source in sources], 0)
        gains = [cut for cut in step.cuts if cut.gain]
        if step.kind != "general" or gains:  # a zero is uniform after these, even under padding
            uniform |= np.any([self.is_zero(source) for source in sources], 0)
        for cut in gains:  # a gain of zero shuts the input out
            uniform |= ~self._per_label(cut, count).any(1)
        return uniform

    def _pass_on_multiples(self, step: Step, labels: Array, sources: Sequence[Array]) -> None:
        """Give one base to those of a step's labels that agree in all that their value depends on."""
        keys: list[Array] = [self.base[source] for source in sources]
        keys += [self._per_label(cut, len(labels)) for cut in step.cuts]
        scale = self.scale[sources[0]]
        if step.kind == "linear":
            self.scale[labels] = scale
        elif step.kind == "homogeneous":  # only positive factors pass through
            self.scale[labels] = np.abs(scale)
            keys.append(np.sign(scale))
        else:  # only equal inputs give equal outputs
            keys += [self.scale[source] for source in sources]
        if step.places is not None:
            keys.append(step.places.ravel())
        self.base[labels] = labels[first_equal(np.column_stack(keys))]

    def _per_label(self, cut: Cut, count: int) -> Array:
        """Return `[count, any]`: each label's part of a constant input, such as a PRelu's slopes."""
        values = self._net.array(self._net.nodes[cut.key].inputs[cut.index])
        values = np.broadcast_to(values, np.broadcast_shapes(values.shape, cut.labels.shape))
        axes = [axis - cut.labels.ndim for axis in varying(cut.labels)]  # from the end, as broadcasting aligns them
        return np.moveaxis(values, axes, range(len(axes))).reshape(count, -1).astype(float)

    def _set_uniform(self, name: str, labels: Array, uniform: Array) -> None:
        """Record the `uniform` ones among the `labels` of a value, each with its constant, if that is finite."""
        if not uniform.any():  # the net is run only if there is a constant to read
            return
        constants = self._observed[name]
        uniform = uniform & np.isfinite(constants)
        self.base[labels[uniform]] = UNIFORM
        self.scale[labels[uniform]] = constants[uniform]

    @cached_property
    def _observed(self) -> dict[str, Array]:
        """One number for each label of each value, from a run of the net. Of a uniform label it is the constant."""
        observed = {}
        for name, x in all_values(self._runner.engine, self._net, self._runner.example):
            labels = self._trace.labels.get(name)
            if labels is None:
                continue
            if x.size:
                corner = x[tuple(slice(size) for size in labels.shape)]
                observed[name] = corner.astype(float).ravel()
            else:
                observed[name] = np.full(labels.size, np.nan)
        return observed
