"""Estimates the Fisher matrix at each layer's output, K-FAC's second factor, with one backward pass for all.

The Fisher matrix `G` says which errors at the output matter: a small change `δ` of it has a loss of `δᵀGδ`.
"""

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

SHRINKAGE_PER_UNIT = 0.25  # times units / rows: so much more of `G` is its diagonal, since few rows miss directions
WIDEST_FULL_MATRIX = 2048  # units; of a wider layer only the diagonal is used, for time
LEAST_IMPORTANCE = 1e-3  # of the mean, so that any row may be drawn, whatever its one random gradient was
ROWS_DIVISOR = 3  # `G` is estimated on a regression's least rows over this, since it only has to weigh errors
BYTES_PER_VALUE = 64  # keeps one layer's float32 rows to a sixteenth of the memory cap
MOST_SHARING_USES = 8  # the uses of a weight share one quota of rows, but each gets at least one part in so many
LEAST_BATCH_ROWS = 2  # the quota of any batch, so that small ones are not left out


@dataclass
class Fisher:
    """The Fisher matrix of one layer, as sampled rows `g` of the gradient at its output, with `G = Σ gᵀg`.

    The rows are scaled so that `G` is one sample's.
    """

    rows: list[Lazy] = field(default_factory=list)  # [n, out] for each batch
    importance: list[Array] = field(default_factory=list)  # ‖g‖ of every row of each batch, as a share of their mean
    unlike_units: bool = False  # whether the layer writes output columns, each of which has a scale of its own

    @classmethod
    def summed(cls, uses: Iterable[tuple[Fisher, Array]]) -> Fisher:
        """Return the sum over the uses of one weight. Each comes with the gains `[out]` that follow it there."""
        total = cls()
        for fisher, gain in uses:
            total.rows += [_scaled(rows, gain) for rows in fisher.rows]
            total.unlike_units |= fisher.unlike_units
        return total

    def diagonal(self, units: int) -> Array:
        """Return the diagonal of `G`, for a layer of so many `units`."""
        diagonal = np.zeros(units)
        for rows in self.rows:
            diagonal += np.square(rows.read(), dtype=float).sum(0)
        return diagonal

    def weigh(self, table: Array, kept: Array | None = None) -> Array:
        """Return `G^½ · table`, whose squared norm is the effect of `table` `[out, ...]` on the loss.

        If the table has only some of the layer's units, `kept` marks them.
        """
        root = self._root(len(table), kept)
        matrix = table.reshape(len(table), -1)
        weighed = root[:, None] * matrix if root.ndim == 1 else root @ matrix
        return weighed.reshape(table.shape)

    def _root(self, units: int, kept: Array | None) -> Array:
        """Return `R` `[out, out]` with `RᵀR = G`, shrunk towards its diagonal. Of a wide layer, only that diagonal."""
        if not self.rows:
            return np.zeros(units)
        g = np.concatenate([rows.read() for rows in self.rows])
        if kept is not None:
            g = g.compress(kept, 1)
        scale = float(np.abs(g).max()) or 1.0
        g = g / np.float32(scale)

        energy = np.einsum("ij,ij->j", g, g)
        shrinkage = min(1.0, SETTINGS.fisher_floor + SHRINKAGE_PER_UNIT * units / len(g))
        floor = shrinkage * (energy + energy.mean()) / 2 + 1e-12
        if self.unlike_units:  # their mean says nothing of any one of them
            floor = shrinkage * energy + 1e-30
        if units > WIDEST_FULL_MATRIX:
            return np.sqrt((1 - shrinkage) * energy + floor, dtype=float) * scale
        return solve.cholesky((1 - shrinkage) * solve.product(g, g) + np.diag(floor)).T * scale


def _scaled(rows: Lazy, gain: Array) -> Lazy:
    return replace(rows, read=lambda: rows.read() * gain.astype(np.float32))


def gradients(
    fitting: Fitting, net: Net, layers: Collection[Layer], batches: Sequence[Batch], purpose: str
) -> Iterator[tuple[int, Layer, Array, Feed]]:
    """Run a backward pass on each batch, from the random gradients of `Loss.directions`.

    For each of the `layers` that it reaches, this yields the batch's number, the layer, the gradient at its output, and
    the batch's feed with the inputs of all the layers added. `purpose` names the stream of random numbers.
    """
    engine = fitting.runner.engine
    loss = fitting.loss
    rng = fitting.rng(purpose)
    layers = [layer for layer in layers if layer.affine]
    layer_outputs = {layer.output for layer in layers}
    backward = Backward(engine, net, list(loss.terms), layer_outputs, values=[layer.input for layer in layers])
    forward = LayerwiseRunner(engine, net, batches, loss.value_names).fetch(loss.value_names)
    for number, values in zip(track("Measuring sensitivity", range(len(batches))), forward):
        feed = batches[number].read()
        found, inputs = backward.run(feed | loss.random_gradients(values, rng))
        for layer in layers:
            if layer.output in found:
                yield number, layer, solve.finite(found[layer.output]), feed | inputs


def measure(
    fitting: Fitting, net: Net, use_counts: Mapping[Layer, int], batches: Sequence[Batch], by_row: bool
) -> dict[Layer, Fisher]:
    """Return the Fisher matrix of each layer in `use_counts`, which says how many uses its weight has.

    With `by_row`, the importance of every row is kept too, in layers that have several rows for a sample.
    """
    column_writers = _column_writers(fitting, net, use_counts)
    fishers = {layer: Fisher(unlike_units=layer.output in column_writers) for layer in use_counts}
    samples = sum(batch.size for batch in batches)
    elements = sum(batch.elements for batch in batches)
    rng = fitting.rng("rows")
    store = Store()
    for number, layer, g, values in gradients(fitting, net, use_counts, batches, "fisher"):
        batch_size = batches[number].size
        axis = layer.kernel.out_axis
        real = token_weights(layer, g, values)
        energy = solve.finite(np.square(g, dtype=float).sum(axis).ravel()) * real
        several_rows_a_sample = prod(g.shape) > batch_size * g.shape[axis]
        if by_row and several_rows_a_sample:
            fishers[layer].importance.append(_importance(energy, real))

        # Rows are drawn in proportion to their energy, and scaled so that their sum of squares stays unbiased.
        quota = _row_quota(layer) * batches[number].elements / elements / min(use_counts[layer], MOST_SHARING_USES)
        chosen, chance = draw(energy, max(LEAST_BATCH_ROWS, quota), rng)
        if len(chosen):
            scale = ((chance * samples) ** -0.5).astype(np.float32)
            fishers[layer].rows.append(store.keep(windows.rows(g, axis, chosen) * scale[:, None]))
    return fishers


def _row_quota(layer: Layer) -> float:
    """Return how many gradient rows to keep of a layer, over all batches."""
    return min(SETTINGS.least_rows / ROWS_DIVISOR, SETTINGS.memory / (BYTES_PER_VALUE * layer.units))


def _importance(energy: Array, real: Array) -> Array:
    """Turn the squared norms of a batch's rows into norms whose mean over the `real` rows is about 1."""
    norms = np.sqrt(energy) + 1e-30
    return (norms * (real.sum() / norms.sum()) + LEAST_IMPORTANCE).astype(np.float32)


def _column_writers(fitting: Fitting, net: Net, layers: Collection[Layer]) -> set[str]:
    """Return the outputs of the last layers before the parts whose columns are judged apart."""
    layer_outputs = {layer.output for layer in layers}
    parts = [part.name for part, columns in fitting.loss.task.columns.items() if columns.axes]
    after_layers = net.upstream(parts, lambda name: name in layer_outputs)
    read = {name for node in after_layers for name in node.reads}
    return layer_outputs & read.union(parts)
