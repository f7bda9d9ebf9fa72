"""How values and weights are rounded to 8 bits, on plain arrays."""

from dataclasses import dataclass

import numpy as np

from ...arrays import Array, Lazy

# The levels of a weight on each side of zero. CPUs without VNNI add two products in 16 bits, where 127 would saturate.
KERNEL_LEVELS = 64
STORED_LEVELS = 127  # of a weight that no integer kernel multiplies
TINY = 1e-20  # the least step: it can be divided by


@dataclass(frozen=True)
class Grid:
    """The 256 values `(q - zero) * step` that a uint8 `q` stands for."""

    step: float
    zero: int

    @classmethod
    def spanning(cls, low: float, high: float) -> Grid:
        """Return the grid from `low <= 0` to `high >= 0`."""
        step = max((high - low) / 255, TINY)
        return cls(step, round(-low / step))

    def error(self, x: Array, clips: bool = True) -> Array:
        """Return what a QuantizeLinear and its DequantizeLinear add to `x`; unless it `clips`, on an endless grid."""
        error = np.asarray(x * np.float32(1 / self.step))
        np.rint(error, out=error)
        if clips:
            np.clip(error, -self.zero, 255 - self.zero, out=error)
        error *= np.float32(self.step)
        error -= x
        return error


def row_grid(zero: int) -> Grid:
    """Return the grid that ends at 1, for rows that have been divided by their own scale."""
    return Grid(1 / (255 - zero), zero)


def row_error(x: Array, zero: int) -> Array:
    """Return what rounding adds to `x`, where each row along the last axis has the least scale that clips nothing."""
    scale = x.max(-1, keepdims=True, initial=TINY)
    if zero:
        scale = np.maximum(scale, x.min(-1, keepdims=True, initial=0) * np.float32(1 - 255 / zero))
    return row_grid(zero).error(x / scale) * scale


@dataclass(frozen=True)
class RoundedWeight:
    """A weight as int8 numbers, and the float32 steps that they are multiplied by, which broadcast against them."""

    whole: Lazy
    steps: Array

    def restored(self) -> Array:
        """Return the float weight that it stands for."""
        return self.whole.read() * self.steps


def weight_steps(weight: Array, axis: int, levels: int, least: Array | float = 0.0) -> Array:
    """Return the least step, from `least` up, at which each channel along `axis` fits in ±`levels`. It broadcasts."""
    others = tuple(other for other in range(weight.ndim) if other != axis)
    peaks = np.abs(weight).max(others, keepdims=True)
    steps = np.maximum(peaks.ravel() / levels, np.maximum(least, TINY))
    return steps.astype(np.float32).reshape(peaks.shape)
