"""Chooses where the grid of a value around Convs ends. A shorter grid has finer steps, but clips the largest values.

Those are rare and often carry the answer, so each error is weighed by the gradient of the outputs at its place.
"""

from math import prod

import numpy as np

from ...arrays import Array
from ...methods.solve import finite
from ...settings import SETTINGS
from .rounding import Grid

SHARES = 1.25 ** np.arange(-7, 4)  # of the calibrated extreme on either side, at which a grid may end


class RangeSearch:
    """Sums the losses of rounding and of clipping one value over some batches, and then gives the best grid."""

    def __init__(self, extremes: tuple[float, float], limits: tuple[float, float]) -> None:
        """Take the `extremes` that calibration has seen on either side of zero, and `limits` that no grid may pass."""
        self._extremes = np.array(extremes)
        self._limits = limits
        self._rounding = 0.0  # on the grid between those
        self._clipping = np.zeros((2, len(SHARES)))  # below and above

    def add(self, x: Array, gradient: Array, samples: int) -> None:
        """Take in a batch of so many `samples` of the value `[batch, channels, ...]`, and the gradient at it."""
        low, high = self._extremes
        error = Grid.spanning(low, high).error(x, clips=False)
        self._rounding += effect(gradient, error, samples, axis=1)
        for side, extreme in enumerate(self._extremes.tolist()):
            if extreme:
                self._clipping[side] += _clipping_losses(x, gradient, extreme / SETTINGS.headroom)

    def best(self) -> tuple[Grid, float]:
        """Return the grid of least loss, and the sum of that loss over all samples."""
        lows, highs = np.outer(self._extremes, SHARES).clip(*self._limits)
        spans = (highs - lows[:, None]) / np.ptp(self._extremes)
        losses = self._rounding * spans**2 + self._clipping[0, :, None] + self._clipping[1]
        losses = losses[::-1, ::-1]  # of equal losses, that of the longest grid comes first
        row, column = np.unravel_index(losses.argmin(), losses.shape)
        return Grid.spanning(float(lows[::-1][row]), float(highs[::-1][column])), float(losses[row, column])


def _clipping_losses(x: Array, gradient: Array, extreme: float) -> Array:
    """Return the loss of clipping `x` at each of the `SHARES` of an `extreme`, on the side of zero where that lies."""
    beyond = x > SHARES[0] * extreme if extreme > 0 else x < SHARES[0] * extreme
    places = np.flatnonzero(beyond)
    shares = finite(x.ravel()[places] / np.float32(extreme))
    slopes = finite(gradient.ravel()[places] * np.float32(extreme))
    channels = places // prod(x.shape[2:])  # counted through all samples
    losses = np.zeros(len(SHARES))
    for index, bound in enumerate(SHARES.tolist()):
        clipped = np.flatnonzero(shares > bound)
        shares = shares[clipped]
        slopes = slopes[clipped]
        channels = channels[clipped]
        losses[index] = np.square(np.bincount(channels, slopes * (shares - bound))).sum()
    return losses


def effect(g: Array, error: Array, samples: int, axis: int) -> float:
    """Return `Σ (g·error)²` over samples and channels, for the gradient `g` at a value and an error in that value.

    The errors within a channel may agree; those of two are unrelated.
    The channels lie along `axis`, which is 1 or -1. Rows that do not divide among the samples count as one sample's.
    """
    if not g.size:
        return 0.0
    channels = g.shape[axis]
    if axis == 1:
        shape = (len(g), channels, -1)
        sums = np.einsum("nci,nci->nc", g.reshape(shape), error.reshape(shape))
        sums = sums.reshape(samples if len(g) % samples == 0 else 1, -1, channels).sum(1)
    else:
        shape = (samples if g.size // channels % samples == 0 else 1, -1, channels)
        sums = np.einsum("nic,nic->nc", g.reshape(shape), error.reshape(shape))
    return float(np.square(finite(sums), dtype=float).sum())
