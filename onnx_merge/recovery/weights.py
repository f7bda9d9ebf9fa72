"""The trained weights of a net as one float32 vector, each with the size of step that suits it."""

from collections.abc import Sequence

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


class Weights:
    def __init__(
        self, engine: Engine, net: Net, layers: Sequence[Layer], batches: Sequence[Batch], ties: Sequence[Tie] = ()
    ) -> None:
        """A step of size 1 in all of a unit's weights moves it by about its deviation on the `batches`.

        So one rate serves every model, however its normalisations were folded into its layers. Tied slots read one
        constant, whose gradient is therefore the sum over its uses.
        """
        self.net, self._slots, steps = net.copy(), dict[str, tuple[Layer, Tie]](), dict[str, list[Array]]()
        tie_of = {slot: tie for tie in ties for slot in tie.slots}

        def add(layer: Layer, slot: Slot, size: Array) -> None:
            tie = tie_of.get(slot, Tie(slot))
            if name_at(self.net, tie.first) not in steps:
                self.net.put(*tie.first, net.array(name_at(net, tie.first)))  # a name of its own
                tie.spread(self.net)
            name, axes = name_at(self.net, tie.first), tie.axes(slot)
            self._slots[name] = layer, tie
            if axes and size.ndim > 1:
                size = size.transpose(np.argsort(axes).tolist())
            steps.setdefault(name, []).append(size)

        for layer, (inputs, outputs) in zip(layers, _scales(engine, net, layers, batches)):
            gain, kernel = np.abs(layer.scale(net)), layer.kernel
            own = np.divide(outputs, gain, np.zeros_like(gain), where=gain > 0)
            table = np.outer(own, 1 / inputs) * (len(inputs) * kernel.window.taps / kernel.parts) ** -0.5
            size = kernel.from_table(table.astype(np.float32)[..., None].repeat(kernel.window.taps, 2))
            add(layer, (layer.key, kernel.weight), size)
            slot = layer.bias_slot(net)
            if slot and (bias := net.constant(name_at(net, slot))) and bias.size == len(outputs):
                add(layer, slot, 0.3 * outputs)
            for core in (node for node in net.nodes.values() if is_core(node) and node.inputs[0] == layer.output):
                recurrent = net.array(core.inputs[2]).astype(np.float32)
                add(layer, (core.key, 2), np.full_like(recurrent, recurrent.std()))
        stored, sizes = [self.net.array(name) for name in steps], [np.median(own, 0) for own in steps.values()]
        self.vector, self.sizes = (finite(np.concatenate(x, None, dtype=np.float32)) for x in (stored, sizes))
        pieces = np.split(self.vector, np.cumsum([value.size for value in stored])[:-1])
        self.views: Feed = {name: piece.reshape(value.shape) for name, value, piece in zip(steps, stored, pieces)}
        for name in (name_at(self.net, slot) for _, tie in self._slots.values() for slot in tie.slots):
            self.net.derived.pop(name, None)  # a Transpose of a trained weight is no constant

    def gradient(self, backward: Backward, shards: Sequence[Feed], out: Array) -> Array:
        """The sum over some shards. `out` serves every step, since fresh memory takes longer to get than to fill."""
        for number, shard in enumerate(shards):
            found, start = backward.run(shard | self.views)[0], 0
            for name, view in self.views.items():
                part = out[start : (start := start + view.size)].reshape(view.shape)
                if not number:
                    part[...] = found.get(name, 0)
                elif name in found:
                    part += found[name]
        return out

    def result(self) -> Net:
        """A net with the present weights, in the types that it stores them in."""
        net = self.net.copy()
        for (layer, tie), value in zip(self._slots.values(), self.views.values()):
            layer.put(net, tie.first, value.copy())
            tie.spread(net)
        return net


def _scales(engine: Engine, net: Net, layers: Sequence[Layer], batches: Sequence[Batch]) -> list[list[Array]]:
    """For each layer, the size of each input and the deviation of each unit. Neither falls far below its mean."""
    names, moments = [name for layer in layers for name in (layer.input, layer.output)], []
    for values in LayerwiseRunner(engine, net, batches, [], optimise=False).fetch(names):
        rows = (x for layer in layers for x in _unpadded(layer, values))
        moments.append([np.stack([x.mean(0, float), np.square(x).mean(0, float)]) for x in rows])
    means = [finite(np.mean(found, 0)) for found in zip(*moments)]
    pairs = [(np.sqrt(x[1]), np.sqrt(np.maximum(y[1] - y[0] ** 2, 0))) for x, y in zip(means[::2], means[1::2])]
    return [[x + 0.3 * x.mean() + 1e-30, y + 0.1 * y.mean()] for x, y in pairs]


def _unpadded(layer: Layer, values: Feed) -> list[Array]:
    """The rows of a layer's input and of its output, without those of padding tokens."""
    real = token_weights(layer, values[layer.output], values) > 0
    sides = (layer.input, layer.kernel.in_axis), (layer.output, layer.kernel.out_axis)
    rows = (windows.rows(values[name], axis) for name, axis in sides)
    return [x[real] if len(x) == len(real) and not real.all() else x for x in rows]
