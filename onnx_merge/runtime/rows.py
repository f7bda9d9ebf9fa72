"""Samples the rows of a layer's regression: positions of an image, real tokens of a text, or whole samples."""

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


class Sampler:
    """Draws about `wanted` rows of `columns` values, from as few batches as give them some variety.

    `importance` holds a weight for every row of the first few batches; only those are drawn from then.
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
        self._layer, self._rng, self._importance = layer, rng, importance
        batches, wanted = batches[: len(importance) or None], min(wanted, max(SETTINGS.memory // (4 * columns), 256))
        positions = prod(structure.seen.shape[layer.output]) / structure.seen.shape[layer.output][layer.kernel.out_axis]
        sizes = np.cumsum([batch.size for batch in batches])
        samples = max(SETTINGS.least_samples, 4 * wanted / positions if positions > 1 else wanted)
        self.count = min(len(batches), len(importance) or int(np.searchsorted(sizes, samples)) + 1)
        self._quota = wanted / sizes[self.count - 1]
        self._sizes = iter(batch.size for batch in batches)
        self._weights: list[Array] = []

    def choose(self, values: Mapping[str, Any]) -> Array | None:
        """The rows to take from the next batch; None for all."""
        weights = token_weights(self._layer, values[self._layer.output], values)
        if self._importance:
            weights *= self._importance[len(self._weights)]
        chosen, chance = draw(weights, self._quota * next(self._sizes), self._rng)
        self._weights.append(weights[chosen] / chance)
        return None if len(chosen) == len(weights) else chosen

    @property
    def weights(self) -> Array | None:
        """Of the rows chosen so far; None if all are alike."""
        weights = np.concatenate(self._weights)
        return None if np.ptp(weights) <= 0.5 * weights.mean() else weights


def draw(weights: Array, quota: float, rng: np.random.Generator) -> tuple[Array, Array]:
    """About `quota` rows, with chances in proportion to their weights, and the chance that each of those had."""
    chance = (weights > 0).astype(float)
    if chance.sum() > quota:
        chance = np.minimum(1, weights * quota / weights.sum())
        if total := weights[light := chance < 1].sum():  # share out what the heavy rows left over
            chance[light] = np.minimum(1, weights[light] * (quota - (~light).sum()) / total)
    chosen = np.flatnonzero(rng.random(len(chance)) < chance)
    return chosen, chance[chosen]


def joined(parts: list[Array]) -> Array:
    """Rows gathered batch by batch, as one finite matrix. The list is emptied, so that they are not held twice."""
    end = sum(map(len, parts))
    result = np.empty((end, prod(parts[0].shape[1:])), np.float32)
    while parts:
        part = parts.pop()
        result[end - len(part) : end], end = part.reshape(len(part), result.shape[1]), end - len(part)
    return finite(result)


def token_weights(layer: Layer, output: Array, feed: Mapping[str, Any]) -> Array:
    """For each row of a layer's output: 0 if it is padding, else 1."""
    count, mask = output.size // output.shape[layer.kernel.out_axis], real_tokens(feed)
    if mask is None or mask.size != count:
        return np.ones(count)
    sequence_first = output.shape[:2] == mask.shape[::-1] != mask.shape
    return (mask.T if sequence_first else mask).ravel().astype(float)


def input_rows(layer: Layer, x: Array, output_shape: Sequence[int], chosen: Array | None) -> Array:
    """`[rows, taps, channels]`"""
    return windows.patches(x, layer.kernel.in_axis, layer.kernel.window, output_shape, chosen)
