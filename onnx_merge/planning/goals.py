"""Turns a target into the choice that meets it with the least loss, where some moves count for more than others."""

from collections.abc import Sequence
from typing import Protocol

from ..arrays import Array
from . import allocate
from .allocate import Limit


class Goal(Protocol):
    """A size or a speed that a plan must reach.

    `estimate` and `meet` take a factor for the predicted losses of each offer, `[offers]`. An infinite one closes the
    offer. They return None if the open offers cannot reach the goal.
    """

    def estimate(self, factors: Array) -> Array | None:
        """Return about the choice that `meet` would, without the time that it may take to be sure."""

    def meet(self, factors: Array) -> Array | None:
        """Return the choice of least loss that reaches the goal."""

    def overshoots(self, choice: Array) -> bool:
        """Tell whether a choice from `meet` goes further past the goal than the user would expect."""


class Budget:
    """The goal of staying within some limits."""

    def __init__(self, limits: Sequence[Limit]) -> None:
        self._limits = limits
        self._found: dict[bytes, Array | None] = {}  # by the factors

    def estimate(self, factors: Array) -> Array | None:
        return self.meet(factors)

    def meet(self, factors: Array) -> Array | None:
        key = factors.tobytes()
        if key not in self._found:
            self._found[key] = self._solve(factors)
        return self._found[key]

    def overshoots(self, choice: Array) -> bool:
        return False  # a budget is only a ceiling

    def _solve(self, factors: Array) -> Array | None:
        limits = weighted(self._limits, factors)
        if not allocate.fits(limits, allocate.cheapest(limits)):
            return None
        return self._limits[0].cost.reopened(allocate.within_budget(limits), factors)


def weighted(limits: Sequence[Limit], factors: Array) -> list[Limit]:
    """Return the limits for offers whose losses are multiplied by `factors`, as `Pricing.weighted` does it."""
    return [Limit(limit.cost.weighted(factors), limit.most) for limit in limits]
