"""Draws synthetic values for one input, shaped by the layer that reads it.

Each source has two distributions: one to fit on and, with `checking`, another to check on. Agreement on the
distribution that was fitted would overstate the agreement on real inputs.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np

from ...arrays import Array
from ...graph.core.inputs import Input
from ...graph.layers.entry import Entry, find_entry, table_size
from ...graph.units.groups import Structure
from ...methods import noise
from ..variations import per_sample
from .shapes import image_axis

UNIT_UNIFORM_BOUND = 1.7  # about √3: uniform noise within it has a variance of 1
LOG_CONTRAST_DEVIATION = 0.2  # real images differ in contrast
MAX_MEAN_SHIFT = 1.2  # along the direction of an unknown mean, in units of the noise's effect on the first layer
LOG_SCALE_RANGE = (-0.7, 0.4)  # where the mean is unknown, the scale is a guess too
RECTIFIED_GAIN = 1.5  # makes up for most of the variance that rectifying takes

# A photograph's pixels, on a scale from 0 to 1.
PIXEL_MEAN = 0.45
PIXEL_DEVIATION = 0.25


@dataclass(frozen=True)
class Level:
    """The mean and standard deviation of the value that the first layer reads."""

    mean: float | Array
    deviation: float
    reason: str  # where they come from, in words for the report
    mean_is_unknown: bool = False  # then samples spread over the places where it may lie


class FloatSource:
    """Draws values for a float input, of which one sample has `shape`.

    Noise is made for the value that the first layer reads, at the mean and deviation in `level`. Any normalisation and
    reshaping between the input and that layer is then undone.
    """

    def __init__(self, structure: Structure, spec: Input, shape: tuple[int, ...]) -> None:
        self.spec = spec
        self.shape = shape
        self.net = structure.net
        self.entry: Entry = find_entry(structure, spec.name)
        self.layer = self.entry.layer  # the first layer, if one reads the input
        self.level = Level(0.0, 1.0, "assumed")
        self._channel_axis: int | None = None  # only a signal has one
        if self.entry.convolved:
            self._channel_axis = 1
        elif not self.layer:
            self._channel_axis = image_axis(self.entry.index.shape)

    @property
    def is_signal(self) -> bool:
        """Whether the input is an image, a sound or the like, in which neighbouring values are alike."""
        return self._channel_axis is not None

    @property
    def description(self) -> str:
        """The kind of noise, in words for the report."""
        if self.is_signal:
            return "overlapping shapes with 1/f texture"
        if self.layer:
            return "noise correlated like the first layer's weights"
        return "white noise"

    @cached_property
    def layer_weights(self) -> Array:
        """The first layer's weights, `[out, in, taps]`."""
        assert self.layer
        return self.layer.read(self.net)[0].astype(np.float32)

    @property
    def layer_bias(self) -> Array:
        """The first layer's bias, `[out]`."""
        assert self.layer
        return self.layer.read(self.net)[1]

    def draw(self, rng: np.random.Generator, count: int, checking: bool = False) -> Array:
        """Return `count` samples, as `[count, *shape]`."""
        level = self.level
        x = self.unit_noise(rng, count, checking, level.mean_is_unknown)
        x = x * np.float32(level.deviation) + np.float32(level.mean)
        return self.clip(self._to_input(x))

    def clip(self, x: Array) -> Array:
        """Bring values into the input's range and type."""
        limit = float(np.finfo(self.spec.dtype).max)
        low, high = self.spec.bounds or (-limit, limit)
        return np.clip(x, low, high).astype(self.spec.dtype, copy=False)

    def perturbations(self, rng: np.random.Generator, count: int) -> Array:
        """Return noise `[count, *shape]` to add to samples, which lies about zero and has a variance of 1."""
        zero = np.zeros((1, *self.entry.index.shape), np.float32)
        x = self._to_input(self.unit_noise(rng, count)) - self._to_input(zero)
        return x / (x.std() or 1)

    def unit_noise(
        self, rng: np.random.Generator, count: int, checking: bool = False, mean_is_unknown: bool = False
    ) -> Array:
        """Return noise of about unit variance for the value that the first layer reads, as `[count, *its shape]`."""
        if self._channel_axis is not None:
            return self._signal_noise(rng, count, self._channel_axis, checking)
        if self.layer:
            return self._correlated_noise(rng, count, self.layer.kernel.in_axis, checking, mean_is_unknown)
        shape = (count, *self.entry.index.shape)
        if checking:
            return rng.uniform(-UNIT_UNIFORM_BOUND, UNIT_UNIFORM_BOUND, shape)
        return rng.standard_normal(shape, np.float32)

    def _signal_noise(self, rng: np.random.Generator, count: int, channel_axis: int, checking: bool) -> Array:
        shape = self.entry.index.shape
        x = _image_noise(rng, count, shape, channel_axis, checking)
        log_contrast = LOG_CONTRAST_DEVIATION * rng.standard_normal(len(x), np.float32)
        x *= per_sample(np.exp(log_contrast), x)
        return np.moveaxis(x.reshape(count, shape[0], *x.shape[1:]), 2, channel_axis + 1)

    def _correlated_noise(
        self, rng: np.random.Generator, count: int, feature_axis: int, checking: bool, mean_is_unknown: bool
    ) -> Array:
        """Return noise whose features are correlated as the weights of the first layer, a dense one, imply."""
        shape = self.entry.index.shape
        other_sizes = shape[:feature_axis] + shape[feature_axis + 1 :]
        fitting_factors, checking_factors = self._correlation_factors
        factors = checking_factors if checking else fitting_factors
        x = rng.standard_normal((count * prod(other_sizes), len(factors)), np.float32) @ factors
        if mean_is_unknown:
            self._spread_over_possible_means(rng, x)
        if checking:
            x[::2] = np.maximum(x[::2], 0) * RECTIFIED_GAIN  # real features are often skewed
        return np.moveaxis(x.reshape(count, *other_sizes, -1), -1, feature_axis + 1)

    def _spread_over_possible_means(self, rng: np.random.Generator, x: Array) -> None:
        """Change rows of noise in place: every third gets a floor, and the others move towards the probable mean."""
        floored = noise.one_sided(rng, x[::3])
        x += MAX_MEAN_SHIFT * rng.random((len(x), 1), np.float32) * self._mean_direction
        x[::3] = floored
        x *= np.exp(rng.uniform(*LOG_SCALE_RANGE, (len(x), 1))).astype(np.float32)

    @cached_property
    def _correlation_factors(self) -> tuple[Array, Array]:
        return noise.shaping(self.layer_weights[:, :, 0])

    @cached_property
    def _mean_direction(self) -> Array:
        fitting_factors, _ = self._correlation_factors
        return noise.mean_direction(self.layer_weights[:, :, 0], self.layer_bias, fitting_factors)

    def _to_input(self, value: Array) -> Array:
        """Return the inputs `[count, *shape]` from which the graph computes `value`, which the first layer reads."""
        entry = self.entry
        if entry.normalises:
            value = (value - entry.offset.astype(np.float32)) / entry.scale.astype(np.float32)
        rows = value.reshape(len(value), -1)

        # The graph may reorder the input's elements, repeat them, and join them with those of other inputs.
        origins = entry.index.ravel()
        is_own = origins >= 0
        columns = np.flatnonzero(is_own)[np.argsort(origins[is_own])]
        is_in_order = is_own.all() and (columns == np.arange(len(columns))).all()
        if not is_in_order:
            repeats = len(columns) // max(prod(self.shape), 1) or 1
            rows = rows.take(columns[::repeats], 1)
        return rows.reshape(len(rows), *self.shape)


class IntegerSource:
    """Draws whole numbers from `low` to `high`: ids into an embedding table, pixels, or flags."""

    def __init__(self, spec: Input, shape: tuple[int, ...], low: int, high: int, reason: str) -> None:
        self.spec = spec
        self.shape = shape
        self.description = f"whole numbers from {low} to {high}, {reason}"
        self._low = low
        self._high = high

    @classmethod
    def of(cls, structure: Structure, spec: Input, shape: tuple[int, ...]) -> IntegerSource:
        """Return a source for an integer or boolean input, with the range that the options or the graph imply."""
        if spec.dtype.kind in "iu":
            limits = np.iinfo(spec.dtype)
            if spec.bounds:
                low, high = (int(np.clip(round(bound), limits.min, limits.max)) for bound in spec.bounds)
                return cls(spec, shape, low, high, "from --input-range")
            rows = table_size(structure, spec.name)
            if rows:
                return cls(spec, shape, 0, min(rows - 1, limits.max), "the rows of its embedding table")
        return cls(spec, shape, 0, 255 if spec.dtype == np.uint8 else 1, "assumed")

    def draw(self, rng: np.random.Generator, count: int, checking: bool = False) -> Array:
        """Return `count` samples, as `[count, *shape]`."""
        shape = (count, *self.shape)
        channel_axis = image_axis(self.shape)
        if channel_axis is None:
            # Vocabularies list their commonest tokens first, and a power favours those.
            fractions = rng.random(shape) ** (3 if checking else 2)
        else:
            images = _image_noise(rng, count, self.shape, channel_axis, checking)
            fractions = np.moveaxis(images, 1, channel_axis).reshape(shape) * PIXEL_DEVIATION + PIXEL_MEAN
        values = self._low + np.floor(fractions * (self._high - self._low + 1))
        return np.clip(values, self._low, self._high).astype(self.spec.dtype)


def _image_noise(
    rng: np.random.Generator, count: int, shape: tuple[int, ...], channel_axis: int, checking: bool
) -> Array:
    """Return images for `count` samples that are each a batch of `shape`, as `[count × batch, channels, *sides]`."""
    sides = [size for axis, size in enumerate(shape) if axis not in (0, channel_axis)]
    make_noise = noise.pink if checking else noise.dead_leaves
    return make_noise(rng, count * shape[0], (shape[channel_axis], *sides))
