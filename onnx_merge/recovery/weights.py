"""The trained weights of a net as one float32 vector, each with the size of step that suits it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array, Feed
from ..graph.core.aliases import Slot, Tie, name_at
from ..graph.core.net import Net
from ..graph.layers.layer import Layer
from ..graph.rewrites.recurrence import is_core
from ..methods import windows
from ..methods.solve import finite
from ..runtime.engine import Engine
from ..runtime.gradient import Backward
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.rows import token_weights
from ..runtime.samples import Batch
from .feedback import RECURRENT_INPUT

BIAS_STEP = 0.3  # in deviations of a unit: under one, since its weights move it at the same time
INPUT_FLOOR = 0.3  # of the mean size of a layer's inputs joins each, so that the weights of a quiet one do not leap
UNIT_FLOOR = 0.1  # of the mean deviation of its units joins each, so that a silent unit can still learn


class Weights:
    """The weights and biases of some layers, laid out for the optimiser.

    `vector` holds their values, and `sizes` a step size for each. `views` are the pieces of `vector`, named and shaped
    as the constants of `net` that they override when they are fed.
    """

    def __init__(
        self, engine: Engine, net: Net, layers: Sequence[Layer], batches: Sequence[Batch], ties: Sequence[Tie] = ()
    ) -> None:
        """A step of size 1 in all of a unit's weights moves it by about its deviation on the `batches`.

        So one rate serves every model, however its normalisations were folded into its layers. Tied slots read one
        constant, whose gradient is therefore the sum over its uses.
        """
        self.net = net.copy()
        self._owners: dict[str, tuple[Layer, Tie]] = {}  # by the name of each trained constant
        step_sizes = self._claim_constants(net, layers, _measure_scales(engine, net, layers, batches), ties)

        values = {name: self.net.array(name) for name in step_sizes}
        self.vector = _as_vector(list(values.values()))
        self.sizes = _as_vector([np.median(by_use, 0) for by_use in step_sizes.values()])
        self.views: Feed = {}
        start = 0
        for name, value in values.items():
            self.views[name] = self.vector[start : start + value.size].reshape(value.shape)
            start += value.size

        for _, tie in self._owners.values():
            for slot in tie.slots:
                self.net.derived.pop(name_at(self.net, slot), None)  # a Transpose of a trained weight is no constant

    def _claim_constants(
        self, original: Net, layers: Sequence[Layer], scales: Sequence[_LayerScales], ties: Sequence[Tie]
    ) -> dict[str, list[Array]]:
        """Give each trained constant a name of its own in `net`. Returns the step sizes that its uses ask for."""
        tie_of = {slot: tie for tie in ties for slot in tie.slots}
        step_sizes: dict[str, list[Array]] = {}
        for layer, layer_scales in zip(layers, scales):
            for slot, sizes in _step_sizes(original, layer, layer_scales):
                tie = tie_of.get(slot, Tie(slot))
                if name_at(self.net, tie.first) not in step_sizes:
                    self.net.put(*tie.first, original.array(name_at(original, tie.first)))
                    tie.spread(self.net)
                name = name_at(self.net, tie.first)
                self._owners[name] = (layer, tie)
                axes = tie.axes(slot)
                if axes and sizes.ndim > 1:  # this use reads the constant through a Transpose
                    sizes = sizes.transpose(np.argsort(axes).tolist())
                step_sizes.setdefault(name, []).append(sizes)
        return step_sizes

    def gradient(self, backward: Backward, shards: Sequence[Feed], out: Array) -> Array:
        """Fill `out`, which is laid out as `vector`, with the gradient summed over some shards, and return it.

        One `out` serves every step, since fresh memory takes longer to get than to fill.
        """
        for number, shard in enumerate(shards):
            gradients, _ = backward.run(shard | self.views)
            start = 0
            for name, view in self.views.items():
                piece = out[start : start + view.size].reshape(view.shape)
                start += view.size
                if number == 0:
                    piece[...] = gradients.get(name, 0)
                elif name in gradients:
                    piece += gradients[name]
        return out

    def result(self) -> Net:
        """Return a net with the present weights, in the types that it stores them in. May raise `WeightOverflow`."""
        net = self.net.copy()
        for name, (layer, tie) in self._owners.items():
            layer.put(net, tie.first, self.views[name].copy())
            tie.spread(net)
        return net


def _as_vector(arrays: Sequence[Array]) -> Array:
    return finite(np.concatenate(arrays, None, dtype=np.float32))


@dataclass(frozen=True)
class _LayerScales:
    """How large a layer's values are. No entry falls far below the mean of its vector."""

    inputs: Array  # [in]: the root mean square of each input
    units: Array  # [out]: the standard deviation of each unit


def _step_sizes(net: Net, layer: Layer, scales: _LayerScales) -> Iterator[tuple[Slot, Array]]:
    """Yield the slots of a layer's weight, bias and any recurrent weights, each with a step size for every entry."""
    kernel = layer.kernel
    taps = kernel.window.taps
    gain = np.abs(layer.scale(net))  # of a normalisation that follows the stored weight
    stored_deviations = np.divide(scales.units, gain, np.zeros_like(gain), where=gain > 0)
    fan_in = len(scales.inputs) * taps / kernel.parts
    table = np.outer(stored_deviations, 1 / scales.inputs) * fan_in**-0.5
    yield (layer.key, kernel.weight), kernel.from_table(table.astype(np.float32)[..., None].repeat(taps, 2))

    bias_slot = layer.bias_slot(net)
    if bias_slot:
        bias = net.constant(name_at(net, bias_slot))
        if bias and bias.size == len(scales.units):
            yield bias_slot, BIAS_STEP * scales.units

    for node in net.nodes.values():
        if is_core(node) and node.inputs[0] == layer.output:
            recurrent = net.array(node.inputs[RECURRENT_INPUT]).astype(np.float32)
            yield (node.key, RECURRENT_INPUT), np.full_like(recurrent, recurrent.std())


def _measure_scales(engine: Engine, net: Net, layers: Sequence[Layer], batches: Sequence[Batch]) -> list[_LayerScales]:
    """Return the scales of each layer's values on the `batches`, without those of padding tokens."""
    names = [name for layer in layers for name in (layer.input, layer.output)]
    input_moments: dict[Layer, list[Array]] = {layer: [] for layer in layers}
    output_moments: dict[Layer, list[Array]] = {layer: [] for layer in layers}
    for values in LayerwiseRunner(engine, net, batches, [], optimise=False).fetch(names):
        for layer in layers:
            real = token_weights(layer, values[layer.output], values) > 0
            input_moments[layer].append(_moments(values[layer.input], layer.kernel.in_axis, real))
            output_moments[layer].append(_moments(values[layer.output], layer.kernel.out_axis, real))

    scales = []
    for layer in layers:
        _, input_square = finite(np.mean(input_moments[layer], 0))
        output_mean, output_square = finite(np.mean(output_moments[layer], 0))
        inputs = np.sqrt(input_square)
        units = np.sqrt(np.maximum(output_square - output_mean**2, 0))
        scales.append(_LayerScales(inputs + INPUT_FLOOR * inputs.mean() + 1e-30, units + UNIT_FLOOR * units.mean()))
    return scales


def _moments(x: Array, axis: int, real: Array) -> Array:
    """Return `[2, channels]`: each channel's mean and mean square, over the rows that `real` marks if it fits them."""
    rows = windows.rows(x, axis)
    if len(rows) == len(real) and not real.all():
        rows = rows[real]
    return np.stack([rows.mean(0, float), np.square(rows).mean(0, float)])
