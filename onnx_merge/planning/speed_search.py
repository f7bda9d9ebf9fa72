"""Searches for the most faithful model that meets `--speedup`, by timing some."""

from collections.abc import Callable

import numpy as np

from ..arrays import Array
from ..costs.pricing import Pricing
from ..settings import SETTINGS
from . import allocate
from .allocate import Limit
from .goals import Budget

BRACKET = (0.15, 0.9)  # a step between two timed choices goes at least, and at most, so far of the way


class SpeedGoal:
    """The goal of running so many times faster. It is met by timing choices, and interpolating between them.

    Attributes:
        speedup: What a choice must reach.
    """

    def __init__(self, time: Pricing, speed_of: Callable[[Array], float], speedup: float) -> None:
        """`time` predicts the time of a choice, and `speed_of` measures its speed-up."""
        self.speedup = speedup
        self._time = time
        self._speed_of = speed_of
        self._speeds: dict[tuple[int, ...], float] = {}  # as measured, by choice
        self._unchanged = allocate.unchanged(time.offers)
        self._budget: Budget | None = None  # of the predicted time at which the goal was last met

    @property
    def fastest(self) -> float:
        """The greatest speed-up that has been measured."""
        return max(self._speeds.values())

    def speed(self, choice: Array) -> float:
        """Return the speed-up of a choice. It is measured only once."""
        key = tuple(choice)
        if key not in self._speeds:
            self._speeds[key] = self._speed_of(choice)
        return self._speeds[key]

    def reject(self, choice: Array, speedup: float) -> None:
        """Ask for a greater `speedup`, and for less predicted time than a choice that has proved too slow."""
        self._speeds[tuple(choice)] = min(self.speed(choice), self.speedup)
        self._budget = Budget([Limit(self._time, self._time(choice) * self.speedup / speedup)])
        self.speedup = speedup

    def estimate(self, factors: Array) -> Array | None:
        return self._budget.meet(factors) if self._budget else self.meet(factors)

    def meet(self, factors: Array) -> Array | None:
        """Time choices until one is just over the goal. If none is, return the mildest that is further over."""
        tried = [self._unchanged]
        for _ in range(SETTINGS.speed_timings):
            choice = self._next_choice(tried, factors)
            if choice is None or any((choice == other).all() for other in tried):
                break
            tried.append(choice)
        if max(map(self.speed, tried)) < self.speedup:
            tried.append(self._smallest(factors))

        enough = [choice for choice in tried if self.speed(choice) >= self.speedup]
        if not enough:
            return None
        choice = max(enough, key=self._time)
        self._budget = Budget([Limit(self._time, self._time(choice) * self.speed(choice) / self._aim)])
        return choice

    def overshoots(self, choice: Array) -> bool:
        return self.speed(choice) > self._aim * SETTINGS.speed_margin**2

    @property
    def _aim(self) -> float:
        """The middle of the speed-ups that are near enough to the goal."""
        return self.speedup * SETTINGS.speed_margin

    def _smallest(self, factors: Array) -> Array:
        smallest = allocate.cheapest([Limit(self._time.weighted(factors), self._time.whole)])
        return self._time.reopened(smallest, factors)

    def _next_choice(self, tried: list[Array], factors: Array) -> Array | None:
        """Return the choice to time next, or None if one of those `tried` is near enough to the goal."""
        # Each point has a predicted time, and a measured one as a share of the original's.
        points = sorted((self._time(choice), 1 / self.speed(choice)) for choice in tried)
        fast = [point for point in points if point[1] <= 1 / self.speedup]
        slow = [point for point in points if not fast or point[0] > fast[-1][0]]
        if fast and (not slow or fast[-1][1] > 1 / self._aim / SETTINGS.speed_margin):
            return None

        choice = self._budget.meet(factors) if self._budget and len(tried) == 1 else self._unchanged
        if choice is not None and (choice == self._unchanged).all():  # there is no better first guess
            fast_predicted, fast_measured = fast[-1] if fast else (0, 0)
            slow_predicted, slow_measured = slow[0]
            way = (1 / self._aim - fast_measured) / (slow_measured - fast_measured)
            if fast:
                way = np.clip(way, *BRACKET)
            limit = fast_predicted + (slow_predicted - fast_predicted) * way
            choice = Budget([Limit(self._time, limit)]).meet(factors)
        return self._smallest(factors) if choice is None else choice
