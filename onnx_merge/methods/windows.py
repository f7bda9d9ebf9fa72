"""The sliding window of a convolution or pool, and the input rows (im2col patches) that it reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import prod

import numpy as np

from ..arrays import Array

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Window:
    """Geometry with ONNX's meaning. With no spatial axes it describes a dense layer."""

    size: Shape = ()
    strides: Shape = ()
    dilations: Shape = ()
    pads: Shape = ()
    auto_pad: str = "NOTSET"
    transposed: bool = False
    output_padding: Shape = ()

    @property
    def taps(self) -> int:
        return prod(self.size)

    @property
    def even(self) -> bool:
        """Whether every output position sees all taps, at every input size."""
        if self.transposed:
            return False
        return self.taps == 1 if self.auto_pad.startswith("SAME") else not any(self.pads)

    def begin(self, source: Shape, target: Shape) -> list[int]:
        """The padding before each axis, for the given spatial sizes of input and output."""
        if self.auto_pad in ("NOTSET", "VALID"):
            return list(self.pads[: len(self.size)])
        wide, narrow = (target, source) if self.transposed else (source, target)
        geometry = zip(wide, narrow, self.size, self.strides, self.dilations, self.output_padding)
        totals = [max(0, (n - 1) * s + (k - 1) * d + 1 + extra - w) for w, n, k, s, d, extra in geometry]
        return [total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]


@lru_cache(maxsize=256)
def _sources(window: Window, source: Shape, target: Shape, backward: bool) -> Array:
    """`[positions, taps]`: the flat position that each tap reads, or -1 for padding."""
    begin = window.begin(source, target)
    read, written = (target, source) if backward else (source, target)
    flat, valid = np.zeros((1, 1), np.intp), np.ones((1, 1), bool)
    for axis, taps in enumerate(window.size):
        at, offset = np.arange(written[axis])[:, None], np.arange(taps) * window.dilations[axis] - begin[axis]
        if window.transposed != backward:
            index, rest = np.divmod(at - offset, window.strides[axis])
        else:
            index, rest = at * window.strides[axis] + offset, np.zeros(1, int)
        inside = (rest == 0) & (index >= 0) & (index < read[axis])
        shape = (len(flat) * len(index), -1)
        flat = (flat[:, None, :, None] * read[axis] + index[None, :, None, :]).reshape(shape)
        valid = (valid[:, None, :, None] & inside[None, :, None, :]).reshape(shape)
    return np.where(valid, flat, -1)


def rows(x: Array, axis: int, chosen: Array | None = None) -> Array:
    """`[positions, channels]` in float32, from an array with its channels on `axis`."""
    x = np.moveaxis(x, axis, -1)
    if chosen is not None and x.ndim > 1:
        x = x[np.unravel_index(chosen, x.shape[:-1])]
    return x.astype(np.float32, copy=False).reshape(-1, x.shape[-1])


def patches(
    x: Array, axis: int, window: Window, other: Sequence[int], chosen: Array | None = None, backward: bool = False
) -> Array:
    """`[positions, taps, channels]`: what the layer reads at each (or each `chosen`) output position.

    `other` is the shape of the layer's output. With `backward`, `x` is at the output and `other` the input's shape.
    """
    here, there = tuple(x.shape[2:]), tuple(other[2:])
    if not window.size or (window.taps == 1 and here == there and window.even):
        return rows(x, axis, chosen)[:, None]
    sources = _sources(window, there, here, True) if backward else _sources(window, here, there, False)
    count, channels, area = len(x), x.shape[1], prod(here)
    padded = np.empty((count, area + 1, channels), np.float32)
    padded[:, :area], padded[:, area] = np.moveaxis(x.reshape(count, channels, area), 1, 2), 0
    if chosen is None:
        return padded.take(sources, axis=1).reshape(-1, window.taps, channels)
    sample, position = np.divmod(chosen, len(sources))
    return padded.reshape(-1, channels).take(sample[:, None] * (area + 1) + sources[position] % (area + 1), axis=0)


def flat(table: Array) -> Array:
    """A table `[out, in, taps]` as a matrix whose columns line up with flattened `patches`."""
    return table.transpose(0, 2, 1).reshape(len(table), -1)


def unflat(matrix: Array, taps: int) -> Array:
    return matrix.reshape(len(matrix), taps, -1).transpose(0, 2, 1)
