"""Synthetic values for one input, shaped by the layer that reads it.

Each source draws from two families: one to fit on, and another to check on, because agreement on the family
that was fitted overstates agreement on real inputs.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from ...arrays import Array
from ...graph.core.inputs import Input
from ...graph.layers.entry import Entry, find_entry, table_size
from ...graph.units.groups import Structure
from ...methods import noise, solve, windows
from ...settings import SETTINGS
from .shapes import image_axis


@dataclass(frozen=True)
class Level:
    """The mean and deviation of the value that the first layer reads, and where they come from."""

    mean: float | Array
    deviation: float
    reason: str
    leaning: bool = False  # the mean is unknown, so samples spread over the places where it may lie


class Numbers:
    """A float input."""

    def __init__(self, structure: Structure, spec: Input, shape: tuple[int, ...]) -> None:
        self.spec, self.shape, self._net = spec, shape, structure.net
        self.entry: Entry = find_entry(structure, spec.name)
        self.layer = self.entry.layer
        self._axis = 1 if self.entry.convolved else None if self.layer else image_axis(self.entry.index.shape)
        self.level = Level(0.0, 1.0, "assumed")

    @property
    def is_signal(self) -> bool:
        """An image, a sound or the like: neighbouring values are alike."""
        return self._axis is not None

    @property
    def kind(self) -> str:
        return (
            "overlapping shapes with 1/f texture"
            if self.is_signal
            else "noise correlated like the first layer's weights"
            if self.layer
            else "white noise"
        )

    @cached_property
    def _table(self) -> Array:
        assert self.layer
        return self.layer.read(self._net)[0].astype(np.float32)

    @cached_property
    def _factors(self) -> tuple[Array, Array]:
        return noise.shaping(self._table[:, :, 0])

    @cached_property
    def _lean(self) -> Array:
        assert self.layer
        return noise.mean_direction(self._table[:, :, 0], self.layer.read(self._net)[1], self._factors[0])

    def _unit(self, rng: np.random.Generator, count: int, checking: bool, leaning: bool = False) -> Array:
        """`[count, *entry shape]`, at about unit variance."""
        shape = self.entry.index.shape
        axis = self._axis or (self.layer.kernel.in_axis if self.layer else None)
        if axis is None:
            return (
                rng.uniform(-1.7, 1.7, (count, *shape))
                if checking
                else rng.standard_normal((count, *shape), np.float32)
            )
        rest = shape[:axis] + shape[axis + 1 :]
        if self.is_signal:
            x = (noise.pink if checking else noise.dead_leaves)(rng, count * shape[0], (shape[axis], *rest[1:]))
            x *= np.exp(0.2 * rng.standard_normal((len(x), *[1] * (x.ndim - 1)), np.float32))
            return np.moveaxis(x.reshape(count, shape[0], *x.shape[1:]), 2, axis + 1)
        factors = self._factors[checking]
        x = rng.standard_normal((count * prod(rest), len(factors)), np.float32) @ factors
        if leaning:
            floored = noise.one_sided(rng, x[::3])
            x += 1.2 * rng.random((len(x), 1), np.float32) * self._lean
            x[::3] = floored
            x *= np.exp(rng.uniform(-0.7, 0.4, (len(x), 1))).astype(np.float32)  # the scale is a guess too
        if checking:
            x[::2] = np.maximum(x[::2], 0) * 1.5  # real features are often skewed
        return np.moveaxis(x.reshape(count, *rest, -1), -1, axis + 1)

    def _to_input(self, value: Array) -> Array:
        entry, own = self.entry, self.entry.index.ravel() >= 0
        if entry.normalises:
            value = (value - entry.offset.astype(np.float32)) / entry.scale.astype(np.float32)
        value, order = value.reshape(len(value), -1), np.flatnonzero(own)[np.argsort(entry.index.ravel()[own])]
        direct = own.all() and (order == np.arange(len(order))).all()
        return (value if direct else value.take(order[:: len(order) // max(prod(self.shape), 1) or 1], 1)).reshape(
            len(value), *self.shape
        )

    def draw(self, rng: np.random.Generator, count: int, checking: bool = False) -> Array:
        """`[count, *shape]`"""
        x = self._to_input(
            self._unit(rng, count, checking, self.level.leaning) * np.float32(self.level.deviation)
            + np.float32(self.level.mean)
        )
        return self.fitted(x)

    def fitted(self, x: Array) -> Array:
        """Within the input's range and type."""
        limit = float(np.finfo(self.spec.dtype).max)
        return np.clip(x, *(self.spec.bounds or (-limit, limit))).astype(self.spec.dtype, copy=False)

    def deviations(self, rng: np.random.Generator, count: int) -> Array:
        """Noise about zero, at unit variance."""
        x = self._to_input(self._unit(rng, count, False)) - self._to_input(
            np.zeros((1, *self.entry.index.shape), np.float32)
        )
        return x / (x.std() or 1)

    def known_level(self, rng: np.random.Generator) -> Level | None:
        """The level that the options or the graph imply; None where several are plausible."""
        entry, layer = self.entry, self.layer
        if self.spec.bounds:
            return self._within_bounds(rng, *self.spec.bounds)
        norms = [
            node for key in (layer.tail if layer else ()) if (node := self._net.nodes[key]).op == "BatchNormalization"
        ]
        if layer and norms and norms[-1].outputs[0] == layer.output:
            gamma, beta = (self._net.array(name).astype(float) for name in norms[-1].inputs[1:3])
            sums, spread = self._table.sum(2), self._spread(rng)
            gram = solve.product(sums, sums)
            mean = solve.solve(
                gram + 1e-2 * (gram.trace() / len(gram) + 1e-30) * np.eye(len(gram)),
                sums.T @ (beta - layer.read(self._net)[1]),
            )
            mean = mean.reshape(-1, *[1] * (entry.index.ndim - layer.kernel.in_axis - 1))
            if (usable := (spread > 1e-3 * spread.max()) & (gamma != 0)).any():
                return Level(
                    mean, float(np.median(np.abs(gamma[usable]) / spread[usable])), "from the first BatchNormalization"
                )
        if layer and not self.is_signal:
            reason = "from the graph's normalisation" if entry.shifts else "from the first layer's weights"
            return Level(0.0, self._dense_deviation(rng), reason, leaning=True)
        return None

    def _spread(self, rng: np.random.Generator) -> Array:
        """The deviation of each of the first layer's units, on inputs of unit variance."""
        assert self.layer
        window, x = (
            self.layer.kernel.window,
            self._unit(rng, int(np.clip(2**19 // self.entry.index.size, 4, 256)), False),
        )
        if self.is_signal:
            x = x.reshape(-1, *x.shape[2:])
            sides = [
                max(1, (side - reach) // stride + 1)
                for side, reach, stride in zip(x.shape[2:], window.reach, window.strides)
            ]
            rows = windows.patches(x, 1, window, (0, 0, *sides))
        else:
            rows = windows.rows(x, self.layer.kernel.in_axis + 1)
        return (rows.reshape(len(rows), -1) @ windows.flat(self._table).T).std(0, dtype=float)

    def _dense_deviation(self, rng: np.random.Generator) -> float:
        spread = float(np.sqrt(np.mean(self._spread(rng) ** 2))) or 1.0
        low, high = SETTINGS.layer_spread
        return float(np.clip(spread, low, 2.5 * high if self.entry.shifts else high)) / spread

    def _within_bounds(self, rng: np.random.Generator, low: float, high: float) -> Level:
        entry = self.entry
        middle, deviation = (
            (low + high) / 2 * entry.scale + entry.offset,
            float((high - low) / 4 * np.abs(entry.scale).mean()),
        )
        if self.layer and not self.is_signal and (np.abs(middle) <= 2.01 * deviation).mean() > 0.5:
            # Zero is in the range, and is where sparse inputs such as pixels of digits mostly lie.
            return Level(0.0, min(2 * deviation, self._dense_deviation(rng)), "within --input-range")
        return Level(middle, deviation, "from --input-range")


class Integers:
    """Ids into an embedding table, or whole numbers within a range."""

    def __init__(self, spec: Input, shape: tuple[int, ...], low: int, high: int, reason: str) -> None:
        self.spec, self.shape, self._low, self._high = spec, shape, low, high
        self.kind = f"whole numbers from {low} to {high}, {reason}"

    @classmethod
    def of(cls, structure: Structure, spec: Input, shape: tuple[int, ...]) -> Integers:
        limits = np.iinfo(spec.dtype) if spec.dtype.kind in "iu" else None
        if spec.bounds and limits:
            low, high = (int(np.clip(round(bound), limits.min, limits.max)) for bound in spec.bounds)
            return cls(spec, shape, low, high, "from --input-range")
        if limits and (rows := table_size(structure, spec.name)):
            return cls(spec, shape, 0, min(rows - 1, limits.max), "the rows of its embedding table")
        return cls(spec, shape, 0, 255 if spec.dtype == np.uint8 else 1, "assumed")

    def draw(self, rng: np.random.Generator, count: int, checking: bool = False) -> Array:
        shape = (count, *self.shape)
        if (axis := image_axis(self.shape)) is not None:
            sides = [size for at, size in enumerate(self.shape) if at not in (0, axis)]
            x = (noise.pink if checking else noise.dead_leaves)(rng, count * self.shape[0], (self.shape[axis], *sides))
            share = np.moveaxis(x, 1, axis).reshape(shape) / 4 + 0.45
        else:  # Vocabularies list their commonest tokens first.
            share = rng.random(shape) ** (3 if checking else 2)
        return np.clip(self._low + np.floor(share * (self._high - self._low + 1)), self._low, self._high).astype(
            self.spec.dtype
        )
