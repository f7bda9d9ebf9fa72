"""Searches for the most faithful model that meets `--speedup`, by timing some."""

from collections.abc import Callable, Iterator

import numpy as np

from ..arrays import Array
from ..costs.pricing import Pricing
from ..errors import TargetError
from ..settings import SETTINGS
from . import allocate

BRACKET = (0.15, 0.9)  # a step between two timed choices goes at least, and at most, so far of the way


def within_time(time: Pricing, speed_of: Callable[[Array], float], wanted: float) -> Iterator[Array]:
    """Yield the choice of least loss that is measured to be `wanted` times faster, and then faster ones.

    `time` predicts the time of a choice, and `speed_of` measures its speed-up. The caller asks for a further choice
    when the finished model has proved too slow. Raises a `TargetError` if even the smallest model is too slow.
    """
    search = _SpeedSearch(time, speed_of)
    for number, margins in enumerate(SETTINGS.speed_margins):
        goal = wanted * SETTINGS.speed_margin**margins
        search.approach(goal)
        best = max(search.speeds.values())
        if best < wanted and number > 0:
            return  # the caller has timed a finished model, and tells how far that fell short
        if best < wanted:
            raise TargetError(
                f"--speedup {wanted:g} is out of reach: the fastest reachable model runs {best:.2f} times as fast "
                "here; --inspect shows why"
            )
        enough = [np.array(choice) for choice, speed in search.speeds.items() if speed >= min(goal, best)]
        choice = min(enough, key=lambda choice: allocate.loss_at(time.offers, choice))
        yield choice
        search.speeds[tuple(choice)] = wanted / SETTINGS.speed_margin  # it proved too slow; this steers the next try


class _SpeedSearch:
    """Times choices, and finds the next one by interpolating their measured time against their predicted time."""

    def __init__(self, time: Pricing, speed_of: Callable[[Array], float]) -> None:
        self._time = time
        self._speed_of = speed_of
        self._smallest = allocate.cheapest([allocate.Limit(time, time.whole)])
        self.speeds: dict[tuple[int, ...], float] = {}  # as measured, by choice
        self._measure(allocate.unchanged(time.offers))

    def approach(self, goal: float) -> None:
        """Time further choices, until one is just over the `goal` or the smallest has fallen short."""
        for _ in range(SETTINGS.speed_timings):
            choice = self._next_choice(goal)
            if choice is None or tuple(choice) in self.speeds:
                break
            self._measure(choice)
        if max(self.speeds.values()) < goal and tuple(self._smallest) not in self.speeds:
            self._measure(self._smallest)

    def _measure(self, choice: Array) -> None:
        self.speeds[tuple(choice)] = self._speed_of(choice)

    def _next_choice(self, goal: float) -> Array | None:
        """Return the choice to time next, or None if one is near enough to the goal."""
        margin = SETTINGS.speed_margin
        # Each point has a predicted time, and a measured one as a share of the original's.
        points = sorted((self._time(np.array(choice)), 1 / speed) for choice, speed in self.speeds.items())
        fast = [point for point in points if point[1] <= 1 / goal]
        slow = [point for point in points if not fast or point[0] > fast[-1][0]]
        if fast and (not slow or fast[-1][1] > 1 / goal / margin**2):
            return None
        fast_predicted, fast_measured = fast[-1] if fast else (0, 0)
        slow_predicted, slow_measured = slow[0]
        way = np.clip((1 / goal / margin - fast_measured) / (slow_measured - fast_measured), *BRACKET)
        limit = fast_predicted + (slow_predicted - fast_predicted) * way
        if limit <= self._time(self._smallest):
            return self._smallest
        return allocate.within_budget([allocate.Limit(self._time, limit)])
