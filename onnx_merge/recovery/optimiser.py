"""Natural-gradient descent with momentum on a net's layers."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np

from ..arrays import Feed
from ..graph.layers import Layer
from ..graph.net import Net
from ..methods import solve, windows
from ..methods.kfac import Preconditioner
from ..runtime.rows import draw, input_rows, token_weights
from ..settings import SETTINGS
from .fisher import gradients
from .loss import Fitting


class _Trained:
    """One layer's weight and bias as they are stored, in float32."""

    def __init__(self, net: Net, layer: Layer) -> None:
        self.layer, self.slots = layer, [(layer.key, layer.kernel.weight)]
        units = len(layer.read(net)[1])
        slot = layer.bias_slot(net)
        if slot and (bias := net.constant(net.nodes[slot[0]].input(slot[1]))) and bias.size == units:
            self.slots.append(slot)
        for key, index in self.slots:
            net.put(key, index, net.array(net.nodes[key].inputs[index]))
        self.names = [net.nodes[key].inputs[index] for key, index in self.slots]
        self.values = [np.array(net.array(name), np.float32) for name in self.names]
        self.velocity = [np.zeros_like(value) for value in self.values]
        self.gain = layer.scale(net).astype(np.float32)  # from the stored weight to the layer's output
        self.preconditioner: Preconditioner | None = None
        self.norm = self.count = 0.0

    def step(self, shards: Sequence[Feed], length: float) -> None:
        """`length` is for each weight. The gradient's own length is averaged over the last steps, as Adam does."""
        if self.preconditioner is None or self.names[0] not in shards[0]:
            return
        kernel, (weight, *bias) = self.layer.kernel, (reduce(np.add, [g[n] for g in shards]) for n in self.names)
        table, shift, norm = self.preconditioner(kernel.table(weight), bias[0].ravel() if bias else None, self.gain)
        if 0 < norm < np.inf:
            self.norm, self.count = 0.95 * self.norm + norm, 0.95 * self.count + 1
            rate = np.float32((1 - SETTINGS.momentum) * length * (weight.size * self.count / self.norm) ** 0.5)
            for value, velocity, change in zip(self.values, self.velocity, (kernel.from_table(table), shift)):
                change *= rate
                velocity *= SETTINGS.momentum
                velocity += change.reshape(value.shape)
                value -= velocity


class Optimiser:
    def __init__(self, net: Net, layers: Sequence[Layer]) -> None:
        self.net = net.copy()
        self._layers = {layer: _Trained(self.net, layer) for layer in layers}
        self.values = {name: x for own in self._layers.values() for name, x in zip(own.names, own.values)}
        self._size = sum(value.size for value in self.values.values())

    def precondition(self, fitting: Fitting, number: int) -> None:
        """Estimate K-FAC's factors at the present weights."""
        runner, rng = fitting.runner, fitting.rng(f"factors {number}")
        count = min(len(fitting.samples), max(fitting.probes, 16))
        batches = runner.batches(
            fitting.samples[rng.permutation(len(fitting.samples))[:count]], runner.backward_size, True
        )
        sums: dict[Layer, list[Any]] = {}
        for at, layer, g, values in gradients(fitting, self.result(), self._layers, batches, f"fisher {number}"):
            quota = SETTINGS.least_rows / 3 * batches[at].size / count
            real = token_weights(layer, g, values)
            chosen, chance = draw(
                solve.finite(np.square(g).sum(layer.kernel.out_axis).ravel()) ** 0.5 * real, max(2, quota), rng
            )
            if not len(chosen):
                continue
            rows = windows.rows(g, layer.kernel.out_axis, chosen) / np.sqrt(chance, dtype=np.float32)[:, None]
            x = solve.finite(input_rows(layer, values[layer.input], g.shape, chosen))
            channels, taps = x.reshape(-1, x.shape[2]), x[:64].transpose(0, 2, 1).reshape(-1, x.shape[1])
            channels = channels[:: max(1, x.shape[1] // 2)]
            taps = taps - x.mean((0, 1))[None].repeat(len(x[:64]), 0).reshape(-1, 1)
            found = [len(channels), channels.sum(0, float), *(solve.product(m, m) for m in (channels, taps, rows))]
            sums[layer] = [a + b for a, b in zip(sums.get(layer, [0] * 5), found)]
        for layer, (n, total, channels, taps, outputs) in sums.items():
            mean = total / n * (len(self._layers[layer].names) > 1)
            taps = taps * len(taps) / (taps.trace() or 1) if len(taps) > 1 else np.ones((1, 1))
            self._layers[layer].preconditioner = Preconditioner(
                mean, channels / n - np.outer(mean, mean), taps, outputs / count
            )
            self._layers[layer].norm = self._layers[layer].count = 0.0

    def step(self, shards: Sequence[Feed], length: float, apply: Callable[..., Iterator[Any]]) -> None:
        """Move by about `length` in the Fisher metric, against the sum of the shards' gradients."""
        list(apply(lambda own: own.step(shards, length / self._size**0.5), self._layers.values()))

    def result(self) -> Net:
        """A net with the present weights, in the types that it stores them in."""
        net = self.net.copy()
        for own in self._layers.values():
            for slot, value in zip(own.slots, own.values):
                own.layer.put(net, slot, value.copy())
        return net
