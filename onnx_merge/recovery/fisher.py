"""Estimates the Fisher matrix at each layer's output, K-FAC's second factor, with one backward pass for all."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from ..arrays import Array, Feed, Lazy, Store
from ..graph.core.net import Net
from ..graph.layers.layer import Layer
from ..methods import solve, windows
from ..progress import track
from ..runtime.gradient import Backward
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.rows import draw, token_weights
from ..runtime.samples import Batch
from ..settings import SETTINGS
from .loss import Fitting


def gradients(
    fitting: Fitting, net: Net, layers: Collection[Layer], batches: Sequence[Batch], purpose: str
) -> Iterator[tuple[int, Layer, Array, Feed]]:
    """Batch number, layer, a random gradient at its output, and the batch with each layer's input."""
    engine, loss, rng = fitting.runner.engine, fitting.loss, fitting.rng(purpose)
    names, layers = list(loss.terms), [layer for layer in layers if layer.affine]
    backward = Backward(engine, net, names, {x.output for x in layers}, values=[x.input for x in layers])
    wanted = [*names, *(part.name for part in loss.task.parts)]
    outputs = LayerwiseRunner(engine, net, batches, wanted).fetch(wanted)
    for number, values in zip(track("Measuring sensitivity", range(len(batches))), outputs):
        found, inputs = backward.run((feed := batches[number].read()) | loss.directions(values, rng))
        for layer in (layer for layer in layers if layer.output in found):
            yield number, layer, solve.finite(found[layer.output]), feed | inputs


@dataclass
class Fisher:
    """Of one layer: sampled rows of the gradient at its output, scaled so that `Σ gᵀg` is one sample's."""

    rows: list[Lazy] = field(default_factory=list)
    importance: list[Array] = field(default_factory=list)  # ‖g‖ of every row, as a share of its batch's mean
    unlike_units: bool = False  # whether the layer writes output columns, each of which has a scale of its own

    @classmethod
    def summed(cls, parts: Iterable[tuple[Fisher, Array]]) -> Fisher:
        """Of the uses of one weight, each with the gains that follow it."""

        def scaled(rows: Lazy, gain: Array) -> Lazy:
            return replace(rows, read=lambda: rows.read() * gain.astype(np.float32))

        parts = list(parts)
        rows = [scaled(rows, gain) for fisher, gain in parts for rows in fisher.rows]
        return cls(rows, unlike_units=any(fisher.unlike_units for fisher, _ in parts))

    def diagonal(self, units: int) -> Array:
        return sum((np.square(part.read(), dtype=float).sum(0) for part in self.rows), np.zeros(units))

    def _root(self, units: int, kept: Array | None) -> Array:
        """`R` `[out, out]`, such that `‖Rδ‖²` is the loss of a change `δ`; of a wide layer, its diagonal."""
        if not self.rows:
            return np.zeros(units)
        g = np.concatenate([part.read() for part in self.rows])
        g = g if kept is None else g.compress(kept, 1)
        scale = float(np.abs(g).max()) or 1.0
        g = g / np.float32(scale)
        energy = np.einsum("ij,ij->j", g, g)
        floor = min(1.0, SETTINGS.fisher_floor + 0.25 * units / len(g))
        diagonal = floor * (energy + energy.mean()) / 2 + 1e-12
        if self.unlike_units:  # their mean says nothing of any one
            diagonal = floor * energy + 1e-30
        if units > 2048:
            return np.sqrt((1 - floor) * energy + diagonal, dtype=float) * scale
        return solve.cholesky((1 - floor) * solve.product(g, g) + np.diag(diagonal)).T * scale

    def weigh(self, table: Array, kept: Array | None = None) -> Array:
        """A `table` `[out, ...]` of the `kept` units, turned so that its squared norm is its effect on the loss."""
        root, flat = self._root(len(table), kept), table.reshape(len(table), -1)
        return (root[:, None] * flat if root.ndim == 1 else root @ flat).reshape(table.shape)


def measure(
    fitting: Fitting, net: Net, layers: Mapping[Layer, int], batches: Sequence[Batch], by_row: bool
) -> dict[Layer, Fisher]:
    """`layers` gives how many uses each one's weight has. With `by_row`, the size of every row's gradient is kept."""
    last = _column_writers(fitting, net, layers)
    found = {layer: Fisher(unlike_units=layer.output in last) for layer in layers}
    samples, rng, store = sum(batch.size for batch in batches), fitting.rng("rows"), Store()
    for number, layer, g, values in gradients(fitting, net, layers, batches, "fisher"):
        size, real, axis = batches[number].size, token_weights(layer, g, values), layer.kernel.out_axis
        energy = solve.finite(np.square(g, dtype=float).sum(axis).ravel()) * real
        if by_row and prod(g.shape) > size * g.shape[axis]:
            norms = np.sqrt(energy) + 1e-30
            found[layer].importance.append((norms * (real.sum() / norms.sum()) + 1e-3).astype(np.float32))
        quota = min(SETTINGS.least_rows / 3, SETTINGS.memory / (64 * layer.units)) * size / samples
        quota /= min(layers[layer], 8)
        chosen, chance = draw(energy, max(2, quota), rng)
        if len(chosen):
            scale = ((chance * samples) ** -0.5).astype(np.float32)
            found[layer].rows.append(store.keep(windows.rows(g, axis, chosen) * scale[:, None]))
    return found


def _column_writers(fitting: Fitting, net: Net, layers: Collection[Layer]) -> set[str]:
    """The outputs of the last layers before the parts whose columns are judged apart."""
    outputs = {layer.output for layer in layers}
    parts = [part.name for part, columns in fitting.loss.task.columns.items() if columns.axes]
    between = net.upstream(parts, outputs.__contains__)
    return outputs.intersection([*parts, *(name for node in between for name in node.reads)])
