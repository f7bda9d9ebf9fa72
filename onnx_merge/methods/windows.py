"""The sliding window of a convolution or pool, and the input rows (im2col patches) that it reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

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
    def reach(self) -> Shape:
        """The extent of the window on each axis."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations))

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
        totals = [max(0, total) for total in self.overhang(source, target)]
        return [total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]

    def overhang(self, source: Shape, target: Shape) -> list[int]:
        """How far the windows reach past the larger side, on both ends together."""
        wide, narrow = (target, source) if self.transposed else (source, target)
        geometry = zip(wide, narrow, self.reach, self.strides, self.output_padding)
        return [(n - 1) * stride + reach + extra - w for w, n, reach, stride, extra in geometry]


def rows(x: Array, axis: int, chosen: Array | None = None) -> Array:
    """`[positions, channels]` in float32, from an array with its channels on `axis`."""
    x = np.moveaxis(x, axis, -1)
    if chosen is not None and x.ndim > 1:
        x = x[np.unravel_index(chosen, x.shape[:-1])]
    return x.astype(np.float32, copy=False).reshape(-1, x.shape[-1])


def patches(x: Array, axis: int, window: Window, output_shape: Sequence[int], chosen: Array | None = None) -> Array:
    """`[positions, taps, channels]`: what the layer reads at each (or each `chosen`) position of its output."""
    source, target = tuple(x.shape[2:]), tuple(output_shape[2:])
    if not window.size or (window.taps == 1 and source == target and window.even):
        return rows(x, axis, chosen)[:, None]
    rank, reach, begin = len(source), window.reach, window.begin(source, target)
    strides, gaps = window.strides, (1,) * rank
    if window.transposed:  # a plain convolution, with mirrored taps, over the input spread out by the strides
        strides, gaps, begin = gaps, strides, [r - 1 - b for r, b in zip(reach, begin)]
    needed = [(n - 1) * stride + r for n, stride, r in zip(target, strides, reach)]
    sizes = [max(n + max(-b, 0), max(b, 0) + m * gap) for n, b, m, gap in zip(needed, begin, source, gaps)]
    padded = np.zeros((len(x), *sizes, x.shape[1]), np.float32)
    padded[:, *(slice(max(b, 0), max(b, 0) + m * gap, gap) for b, m, gap in zip(begin, source, gaps))] = np.moveaxis(
        x, 1, -1
    )
    padded = padded[:, *(slice(max(-b, 0), max(-b, 0) + n) for b, n in zip(begin, needed))]
    view = np.moveaxis(sliding_window_view(padded, reach, tuple(range(1, rank + 1))), rank + 1, -1)
    steps = (*strides, *(-d if window.transposed else d for d in window.dilations))
    view = view[:, *(slice(None, None, step) for step in steps)]
    if chosen is not None:
        view = view[np.unravel_index(chosen, view.shape[: rank + 1])]
    return view.reshape(-1, window.taps, x.shape[1])


def flat(table: Array) -> Array:
    """A table `[out, in, taps]` as a matrix whose columns line up with flattened `patches`."""
    return table.transpose(0, 2, 1).reshape(len(table), -1)


def unflat(matrix: Array, taps: int) -> Array:
    return matrix.reshape(len(matrix), taps, -1).transpose(0, 2, 1)
