"""Rounds weights with error feedback: each column makes up for the rounding errors of those before it.

This is GPTQ, in the form that is also called LDLQ. It needs the second moments of a layer's input. Those of a Conv are
taken as the Kronecker product of moments between channels and between taps, which few samples can estimate.
"""

import numpy as np

from ..arrays import Array
from . import solve

BLOCK = 32  # columns that are rounded between two large products
MEAN_DIAGONAL_SHARE = 0.01  # of the mean of the diagonal joins each entry, so that a silent input is damped too


class ErrorFeedback:
    """How the rounding error of each weight is passed on to later ones, for the layers that read one input."""

    def __init__(self, channels: Array, taps: Array, damping: float) -> None:
        """Factorise the moments between `channels` `[groups, c, c]` and between `taps` `[t, t]`.

        The diagonal of the first is raised by the share `damping`. Their scales do not matter.
        """
        # The largest inputs go first, so that most columns are left to make up for their errors.
        self._order = np.argsort(-np.diagonal(channels, axis1=1, axis2=2), axis=1, kind="stable")
        ordered = [moments[order][:, order] for moments, order in zip(channels, self._order)]
        self._channels = np.stack([_unit_factor(moments, damping) for moments in ordered])
        self._taps = _unit_factor(taps, MEAN_DIAGONAL_SHARE)

    def rounded(self, weight: Array, levels: int) -> Array:
        """Round a weight `[groups, out, c, t]` to whole numbers within ±`levels`, and return those as floats."""
        groups = np.arange(len(weight))[:, None]
        by_tap = weight.transpose(3, 0, 2, 1)[:, groups, self._order].astype(np.float32)  # [t, groups, c, out]
        whole = np.empty_like(by_tap)
        passed_on = np.zeros_like(by_tap)
        for tap, own in enumerate(by_tap):
            owed = np.tensordot(self._taps[tap, :tap], passed_on[:tap], 1)
            whole[tap] = self._round_tap(own, owed, levels)
            if tap + 1 < len(by_tap):
                passed_on[tap] = self._channels @ (own - whole[tap])
        return whole[:, groups, np.argsort(self._order, axis=1)].transpose(1, 3, 2, 0)

    def _round_tap(self, weight: Array, owed: Array, levels: int) -> Array:
        """Round one tap's weights `[groups, c, out]`, channel by channel. Earlier taps add what is `owed` to them."""
        factor = self._channels
        whole = weight + owed
        errors = np.zeros_like(weight)
        count = weight.shape[1]
        for start in range(0, count, BLOCK):
            stop = min(start + BLOCK, count)
            whole[:, start:stop] += factor[:, start:stop, :start] @ errors[:, :start]
            for channel in range(start, stop):
                row = whole[:, channel : channel + 1]
                row += factor[:, channel : channel + 1, start:channel] @ errors[:, start:channel]
                np.rint(row, out=row)
                row.clip(-levels, levels, out=row)
                errors[:, channel] = weight[:, channel] - whole[:, channel]
        return whole


def _unit_factor(moments: Array, damping: float) -> Array:
    """Return the lower triangular `L` with ones on its diagonal for which the damped moments are `Lᵀ D L`."""
    diagonal = moments.diagonal()
    raised = damping * (diagonal + MEAN_DIAGONAL_SHARE * diagonal.mean())
    damped = (moments + np.diag(raised)) / (diagonal.mean() or 1)
    upper = np.tril(solve.cholesky(damped[::-1, ::-1]))[::-1, ::-1]
    return np.ascontiguousarray((upper / upper.diagonal()).T, np.float32)
