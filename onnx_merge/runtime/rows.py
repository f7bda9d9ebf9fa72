"""Samples the rows of a regression on a layer.

A row is one place at which the layer applies its weights: a position in an image, a real token of a text, or a whole
sample.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from ..arrays import Array
from ..graph.layers.layer import Layer
from ..graph.units.groups import Structure
from ..methods import windows
from ..methods.solve import finite
from ..settings import SETTINGS
from .masks import real_tokens
from .samples import Batch

MIN_ROW_LIMIT = 256  # so many rows may be drawn however little memory there is
CANDIDATES_PER_ROW = 4  # the positions of one sample are alike, so a row is drawn from among so many
EVEN_WEIGHT_RANGE = 0.5  # of the mean; weights within this range are treated as equal


class Sampler:
    """Draws about `wanted` rows of `columns` values each, from as few batches as give them some variety.

    The caller fetches the first `count` batches, and calls `choose` for each in order. `importance` may hold a weight
    for every row of the first few batches; then only those batches are used.
    """

    def __init__(
        self,
        structure: Structure,
        layer: Layer,
        batches: Sequence[Batch],
        wanted: int,
        columns: int,
        rng: np.random.Generator,
        importance: Sequence[Array] = (),
    ) -> None:
        self._layer = layer
        self._rng = rng
        self._importance = importance
        self._chosen_weights: list[Array] = []  # for each batch so far

        rows_in_memory = SETTINGS.memory // (4 * columns)  # as float32
        wanted = min(wanted, max(rows_in_memory, MIN_ROW_LIMIT))
        cumulative_samples = np.cumsum([batch.size for batch in batches])
        if len(importance):
            batches_needed = len(importance)
        else:
            samples = _samples_needed(structure.seen.shape[layer.output], layer.kernel.out_axis, wanted)
            batches_needed = int(np.searchsorted(cumulative_samples, samples)) + 1
        self.count = min(len(batches), batches_needed)
        elements = np.array([batch.elements for batch in batches[: self.count]])
        self._quotas = wanted * elements / elements.sum()  # so a long text gives more rows than a short one

    def choose(self, values: Mapping[str, Any]) -> Array | None:
        """Return the indices of the rows to take from the next batch, or None for all.

        `values` holds the layer's output for that batch, and its padding mask if it has one.
        """
        batch = len(self._chosen_weights)
        weights = token_weights(self._layer, values[self._layer.output], values)
        if self._importance:
            weights *= self._importance[batch]
        chosen, probabilities = draw(weights, self._quotas[batch], self._rng)
        self._chosen_weights.append(weights[chosen] / probabilities)
        return None if len(chosen) == len(weights) else chosen

    @property
    def weights(self) -> Array | None:
        """The regression weight of each row chosen so far, `[rows]`; None if all are about equal."""
        weights = np.concatenate(self._chosen_weights)
        return None if np.ptp(weights) <= EVEN_WEIGHT_RANGE * weights.mean() else weights


def _samples_needed(output_shape: Sequence[int], unit_axis: int, rows: int) -> float:
    """Return how many samples to draw `rows` rows from, given the shape of a layer's output for one sample."""
    positions = prod(output_shape) / output_shape[unit_axis]
    samples = CANDIDATES_PER_ROW * rows / positions if positions > 1 else rows
    return max(SETTINGS.least_samples, samples)


def draw(weights: Array, quota: float, rng: np.random.Generator) -> tuple[Array, Array]:
    """Draw about `quota` rows, each with a probability in proportion to its entry in `weights`.

    Returns the indices of the rows drawn, and the probability that each of them had.
    """
    probabilities = (weights > 0).astype(float)
    if probabilities.sum() > quota:
        probabilities = np.minimum(1, weights * quota / weights.sum())
        # A heavy row cannot be more than certain, so the other rows share what it leaves of the quota.
        uncertain = probabilities < 1
        uncertain_weight = weights[uncertain].sum()
        if uncertain_weight:
            remaining_quota = quota - (~uncertain).sum()
            probabilities[uncertain] = np.minimum(1, weights[uncertain] * remaining_quota / uncertain_weight)
    chosen = np.flatnonzero(rng.random(len(probabilities)) < probabilities)
    return chosen, probabilities[chosen]


def joined(parts: list[Array]) -> Array:
    """Join arrays `[rows, ...]` into one finite float32 matrix `[all rows, columns]`.

    The list is emptied on the way, so that the rows are not held twice.
    """
    end = sum(map(len, parts))
    columns = prod(parts[0].shape[1:])
    result = np.empty((end, columns), np.float32)
    while parts:
        part = parts.pop()
        start = end - len(part)
        result[start:end] = part.reshape(len(part), columns)
        end = start
    return finite(result)


def token_weights(layer: Layer, output: Array, feed: Mapping[str, Any]) -> Array:
    """Return a weight for each row of a layer's `output`: 0 if the feed's mask marks it as padding, and else 1."""
    rows = output.size // output.shape[layer.kernel.out_axis]
    mask = real_tokens(feed)
    if mask is None or mask.size != rows:
        return np.ones(rows)
    is_sequence_first = output.shape[:2] != mask.shape and output.shape[:2] == mask.T.shape
    if is_sequence_first:
        mask = mask.T
    return mask.ravel().astype(float)


def input_rows(layer: Layer, x: Array, output_shape: Sequence[int], chosen: Array | None) -> Array:
    """Return what a layer reads of its input `x` for each `chosen` row (None for all): `[rows, taps, channels]`."""
    return windows.patches(x, layer.kernel.in_axis, layer.kernel.window, output_shape, chosen)
