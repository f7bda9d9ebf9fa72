"""Synthetic inputs fitted to a few real ones: blends, mirror images and shifts, with noise of the right size."""

from collections.abc import Mapping

import numpy as np

from ..arrays import Array, Feed
from .samples import Samples
from .shapes import image_axis
from .synthetic import Integers, Numbers

POOL_BYTES = 2**26
ALL_NOISE_BELOW = 100  # with this few real samples, some variations are noise alone


class Variations:
    def __init__(self, real: Samples, sources: Mapping[str, Numbers | Integers], known: int) -> None:
        """`real` must be of one shape."""
        size = sum(x.nbytes for x in real[:1].feed().values())
        self._pool = real[: max(2, POOL_BYTES // max(size, 1))].stacked()
        self._sources, self._noise = sources, min(1.0, (ALL_NOISE_BELOW / known) ** 0.5)
        self._moments = {}
        for name, pool in self._pool.items():
            if pool.dtype.kind == "f" and pool.size:
                x = pool[:256].astype(np.float32)
                mean = x.mean(0) if len(x) > 1 else x.mean()
                self._moments[name] = mean, (x - mean).std()

    def draw(self, rng: np.random.Generator, count: int) -> Feed:
        first, second = rng.integers(len(next(iter(self._pool.values()))), size=(2, count))
        noise = np.minimum(1, rng.uniform(0, 1.3 * self._noise, count)).astype(np.float32)
        feed = {}
        for name, pool in self._pool.items():
            x, source = pool[first], self._sources.get(name)
            share = noise.reshape(-1, *[1] * (x.ndim - 1))
            if name in self._moments:
                x = _blend(x.astype(np.float32, copy=False), pool[second].astype(np.float32, copy=False), rng)
                if isinstance(source, Numbers) and source.shape == x.shape[1:] and self._noise > 0.25:
                    mean, deviation = self._moments[name]
                    x = mean + np.sqrt(1 - share**2) * (x - mean) + share * deviation * source.deviations(rng, count)
            elif isinstance(source, Integers) and x.ndim > 2 and x.shape[-1] > 2:
                swapped = rng.random(x.shape) < share / 2
                swapped[..., 0] = False  # a start token
                x[swapped] = rng.choice(source.draw(rng, count).ravel(), swapped.sum())
            feed[name] = x.astype(pool.dtype, copy=False)
        return feed


def _blend(x: Array, other: Array, rng: np.random.Generator) -> Array:
    if (channels := image_axis(x.shape[1:])) is not None and x.shape[channels + 1] == 3:
        _move(x, (3, 4) if channels == 1 else (2, 3), rng)
    other -= x
    other *= rng.uniform(0, 0.5, (len(x), *[1] * (x.ndim - 1))).astype(np.float32)
    return np.add(x, other, out=x)


def _move(x: Array, axes: tuple[int, int], rng: np.random.Generator) -> None:
    """Mirror and shift colour pictures in place, by up to an eighth of a side."""
    for chunk in np.array_split(x, min(len(x), 32)):
        shifts = [int(rng.integers(-(x.shape[axis] // 8), x.shape[axis] // 8 + 1)) for axis in axes]
        chunk[:] = np.roll(np.flip(chunk, axes[1]) if rng.random() < 0.5 else chunk, shifts, axes)
