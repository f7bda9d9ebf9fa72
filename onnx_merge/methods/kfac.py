"""K-FAC (Martens and Grosse, 2015): natural-gradient steps for one layer, from two Kronecker factors of its Fisher.

Such steps do not depend on how the layer's inputs and outputs happen to be scaled or correlated, so one rate serves
every model, with its normalisations folded in or not.
"""

import numpy as np

from ..arrays import Array
from ..settings import SETTINGS
from . import solve


def damped(moments: Array, share: float) -> Array:
    """With a `share` of its own diagonal, and of that diagonal's mean, added."""
    return moments + np.diag(share * (moments.diagonal() + moments.diagonal().mean()) + 1e-30)


def _inverse(moments: Array) -> tuple[Array, float]:
    """At unit size, and the size."""
    size = float(moments.diagonal().mean()) or 1.0
    return solve.inverse(damped(moments / size, SETTINGS.damping)).astype(np.float32), size


class Preconditioner:
    def __init__(self, mean: Array, channels: Array, taps: Array, outputs: Array) -> None:
        """The `mean` `[in]` of the layer's input, its covariance as `channels ⊗ taps`, and the gradient's moments."""
        self._mean = mean.astype(np.float32)
        (self._channels, a), (self._taps, b), (self._outputs, self._size) = map(_inverse, (channels, taps, outputs))
        self._unit = np.float32((self._size * a * b) ** -0.5)

    def __call__(self, table: Array, bias: Array | None, gain: Array) -> tuple[Array, Array, float]:
        """From gradients `[out, in, taps]` and `[out]`: the natural ones, and their squared length in the Fisher.

        The layer computes `gain × table × input + bias`.
        """
        (out, inner, taps), bias = table.shape, np.zeros(len(table), np.float32) if bias is None else bias
        undo = (np.divide(1, gain, np.zeros_like(gain), where=gain != 0) * self._unit)[:, None]
        centred = np.multiply(table.transpose(0, 2, 1), undo[..., None], order="C")
        centred -= np.outer(bias * self._unit, self._mean)[:, None]
        step = (centred.reshape(-1, inner) @ self._channels).reshape(out, taps, inner)
        step = self._outputs @ (self._taps @ step if taps > 1 else step).reshape(out, -1)
        shift = self._outputs @ bias / np.float32(self._size)
        length = float(np.vdot(step, centred) + np.vdot(shift, bias))
        shift -= (step.reshape(-1, inner) @ self._mean).reshape(out, taps).sum(1) * self._unit
        step *= undo
        return step.reshape(out, taps, inner).transpose(0, 2, 1), shift, length
