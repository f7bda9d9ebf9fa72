"""Samples the rows of a layer's regression: positions of an image, real tokens of a text, or whole samples."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from ..arrays import Array
from ..data.samples import Batch
from ..data.tokens import real_tokens
from ..graph.groups import Structure
from ..graph.layers import Layer
from ..methods import windows

MAX_ELEMENTS = 2**27  # of one layer's sampled rows
LEAST_SAMPLES = 160


@dataclass
class Emphasis:
    """Which rows of a layer count more than others."""

    first_token: float = 1.0  # how much more the first row of each sample counts
    rows: list[Array] = field(default_factory=list)  # or a weight for every row, of as many batches as were measured


class Sampler:
    """Draws about `wanted` rows of `columns` values, from as few batches as give them some variety."""

    def __init__(
        self,
        structure: Structure,
        layer: Layer,
        batches: Sequence[Batch],
        wanted: int,
        columns: int,
        rng: np.random.Generator,
        emphasis: Emphasis | None = None,
    ) -> None:
        self._layer, self._rng, self._emphasis = layer, rng, emphasis or Emphasis()
        batches, first_token = batches[: len(self._emphasis.rows) or None], self._emphasis.first_token
        wanted = min(wanted, max(MAX_ELEMENTS // columns, 256))
        positions = prod(structure.seen.shape[layer.output]) / structure.seen.shape[layer.output][layer.kernel.out_axis]
        sizes = np.cumsum([batch.size for batch in batches])
        samples = max(LEAST_SAMPLES, 4 * wanted / positions if positions > 1 else wanted, wanted * (first_token > 4))
        self.count = min(len(batches), int(np.searchsorted(sizes, samples)) + 1)
        self._quota = wanted / sizes[self.count - 1]
        self._sizes = iter(batch.size for batch in batches)
        self._weights: list[Array] = []

    def choose(self, values: Mapping[str, Any]) -> Array | None:
        """The rows to take from the next batch; None for all."""
        y, size = values[self._layer.output], next(self._sizes)
        weights = token_weights(self._layer, y, values)
        if self._emphasis.rows:
            weights *= self._emphasis.rows[len(self._weights)]
        else:
            weights[:: max(len(weights) // size, 1)] *= self._emphasis.first_token
        chosen, chance = draw(weights, self._quota * size, self._rng)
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


class Pile:
    """Rows gathered batch by batch, joined without holding them twice."""

    def __init__(self) -> None:
        self._parts: list[Array] = []

    def add(self, rows: Array) -> None:
        self._parts.append(rows.reshape(len(rows), prod(rows.shape[1:])))

    def take(self) -> Array:
        result = np.empty((sum(map(len, self._parts)), self._parts[0].shape[1]), np.float32)
        end = len(result)
        while self._parts:
            part = self._parts.pop()
            result[end - len(part) : end], end = part, end - len(part)
        return np.nan_to_num(result, copy=False, posinf=0, neginf=0) if not np.isfinite(result.sum()) else result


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


def sites(structure: Structure, layer: Layer, live: Array) -> Array | None:
    """`[channels, sites]`: where each channel lies in a flattened input row that holds the `live` columns.

    A site is a kernel tap, or a position before a Flatten. None where each channel has only one.
    """
    taps, count = layer.kernel.window.taps, int(live.sum())
    if taps > 1:
        return np.arange(taps * count).reshape(taps, count).T
    feeding = [(group, at) for group in structure.groups if (at := group.columns.get(layer)) is not None]
    shapes = {at.shape[1] for group, at in feeding if group.kind != "heads"}
    if (
        len(shapes) != 1
        or shapes == {1}
        or sum(at.size for _, at in feeding) != layer.inputs
        or any(g.kind == "heads" for g, _ in feeding)
    ):
        return None
    at = np.concatenate([at for _, at in feeding])
    return (np.cumsum(live) - 1)[at[live[at[:, 0]]]]
