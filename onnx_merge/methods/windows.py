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
    """The geometry of a window, with ONNX's meaning of each field. With no spatial axes it describes a dense layer."""

    size: Shape = ()
    strides: Shape = ()
    dilations: Shape = ()
    pads: Shape = ()
    auto_pad: str = "NOTSET"
    transposed: bool = False
    output_padding: Shape = ()

    @property
    def taps(self) -> int:
        """The number of positions in the kernel: 9 for 3 × 3, and 1 for a dense layer."""
        return prod(self.size)

    @property
    def reach(self) -> Shape:
        """The extent of the window on each axis, with the spaces that dilation leaves."""
        return tuple((size - 1) * dilation + 1 for size, dilation in zip(self.size, self.dilations))

    @property
    def even(self) -> bool:
        """Whether every output position sees all taps and no padding, at every input size."""
        if self.transposed:
            return False
        if self.auto_pad.startswith("SAME"):
            return self.taps == 1
        return not any(self.pads)

    def begin(self, source: Shape, target: Shape) -> list[int]:
        """Return the padding before each axis, given the spatial sizes of the input and of the output."""
        if self.auto_pad in ("NOTSET", "VALID"):
            return list(self.pads[: len(self.size)])
        totals = [max(0, total) for total in self.overhang(source, target)]
        if self.auto_pad == "SAME_UPPER":
            return [total // 2 for total in totals]
        return [total - total // 2 for total in totals]

    def overhang(self, source: Shape, target: Shape) -> list[int]:
        """Return how far the windows reach past both ends together of each axis that they slide over.

        That is an axis of the input, whose spatial sizes are `source`, or for a ConvTranspose one of the output.
        """
        lengths = target if self.transposed else source
        window_counts = source if self.transposed else target
        axes = zip(lengths, window_counts, self.reach, self.strides, self.output_padding)
        return [(count - 1) * stride + reach + extra - length for length, count, reach, stride, extra in axes]


def rows(x: Array, axis: int, chosen: Array | None = None) -> Array:
    """Return `[positions, channels]` in float32, from an array with its channels on `axis`.

    Positions run over all the other axes, the batch included. `chosen` holds the flat indices of those to take.
    """
    x = np.moveaxis(x, axis, -1)
    if chosen is not None and x.ndim > 1:
        x = x[np.unravel_index(chosen, x.shape[:-1])]
    return x.astype(np.float32, copy=False).reshape(-1, x.shape[-1])


def patches(x: Array, axis: int, window: Window, output_shape: Sequence[int], chosen: Array | None = None) -> Array:
    """Return `[positions, taps, channels]`: what a layer reads of its input `x` at each position of its output.

    `axis` and `chosen` are as for `rows`.
    """
    source = tuple(x.shape[2:])
    target = tuple(output_shape[2:])
    if not window.size or (window.taps == 1 and source == target and window.even):
        return rows(x, axis, chosen)[:, None]

    rank = len(source)
    begin = window.begin(source, target)
    strides = window.strides
    spacing = (1,) * rank
    tap_steps = window.dilations
    if window.transposed:  # a plain convolution, with mirrored taps, over the input spread out by the strides
        begin = [reach - 1 - padding for reach, padding in zip(window.reach, begin)]
        strides = (1,) * rank
        spacing = window.strides
        tap_steps = tuple(-dilation for dilation in window.dilations)

    lengths = [(count - 1) * stride + reach for count, stride, reach in zip(target, strides, window.reach)]
    padded = _padded(x, begin, spacing, lengths)
    view = sliding_window_view(padded, window.reach, tuple(range(1, rank + 1)))
    view = np.moveaxis(view, rank + 1, -1)  # [batch, *positions, *reach, channels]
    steps = [slice(None, None, step) for step in (*strides, *tap_steps)]
    view = view[:, *steps]
    if chosen is not None:
        view = view[np.unravel_index(chosen, view.shape[: rank + 1])]
    return view.reshape(-1, window.taps, x.shape[1])


def _padded(x: Array, begin: Sequence[int], spacing: Sequence[int], lengths: Sequence[int]) -> Array:
    """Lay `x` `[batch, channels, *sides]` out on zeros `[batch, *lengths, channels]`.

    On each axis its values start at `begin`, which may be negative, and lie `spacing` apart. What does not fit is cut.
    """
    sizes = []
    written = []
    returned = []
    for side, start, step, length in zip(x.shape[2:], begin, spacing, lengths):
        zeros_before = max(start, 0)
        cut_before = max(-start, 0)
        written.append(slice(zeros_before, zeros_before + side * step, step))
        returned.append(slice(cut_before, cut_before + length))
        sizes.append(max(zeros_before + side * step, cut_before + length))
    padded = np.zeros((len(x), *sizes, x.shape[1]), np.float32)
    padded[:, *written] = np.moveaxis(x, 1, -1)
    return padded[:, *returned]


def flat(table: Array) -> Array:
    """Return a table `[out, in, taps]` as a matrix `[out, taps · in]`, whose columns match flattened `patches`."""
    return table.transpose(0, 2, 1).reshape(len(table), -1)


def unflat(matrix: Array, taps: int) -> Array:
    """Return the table `[out, in, taps]` of a matrix from `flat`."""
    return matrix.reshape(len(matrix), taps, -1).transpose(0, 2, 1)
