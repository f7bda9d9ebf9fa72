"""A candidate's score beside the original's: by labels, by the user's function, or as an estimate."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from math import ceil, isfinite
from numbers import Real
from typing import Any, Protocol

import numpy as np

from ..arrays import Array
from ..errors import DataError, UsageError, callers
from ..graph.core.net import Net
from ..runtime.engine import Session
from ..runtime.runner import Runner
from ..runtime.samples import Samples
from ..settings import SETTINGS
from . import gate
from .judge import Distance, Judge
from .labelled import Labelled
from .labels import Labels

LUCK = 1 + 0.43 / SETTINGS.doubt  # a model planned for just the limit would fail every other verdict
UNSEEN = 3  # ruined samples added to a variance, so that a flawless run has the bound of the exact binomial


@dataclass(frozen=True)
class Drop:
    """In points or, for the user's own function, in its units."""

    name: str  # top-1, R² or score
    estimated: bool  # from the outputs alone, for want of labels
    before: float | None
    after: float | None
    drop: float
    low: float  # with `high`, an 80% interval; so the drop is at most `high` with 90% confidence
    high: float
    samples: int  # 0 for the user's own function, whose drop has no interval


class Scorer(Protocol):
    def verdict(self, net: Net) -> Drop:
        """On the test samples."""

    def validate(self, net: Net) -> tuple[float, float]:
        """From the validation samples: the drop, and a bound that the verdict's stays under two times in three."""


class Estimated:
    def __init__(self, validation: Judge, test: Judge, distance: Callable[[Net], Distance]) -> None:
        """`distance` measures a net on the samples of the `test` judge."""
        if test.task.name in ("embedding", "detection"):
            raise UsageError(
                f"the task is {test.task.name}, whose score cannot be estimated for --max-drop; "
                "use --max-error, or pass score= to the library"
            )
        self._validation, self._test, self._distance = validation, test, distance

    def verdict(self, net: Net) -> Drop:
        task = self._test.task
        drop, high = (100 * x for x in gate.estimated_drop(task, self._distance(net)))
        name = "R²" if task.name == "regression" else "top-1"
        return Drop(name, True, None, None, drop, max(2 * drop - high, 0), high, self._test.samples)

    def validate(self, net: Net) -> tuple[float, float]:
        drop, high = (100 * x for x in gate.estimated_drop(self._test.task, self._validation.distance(net)))
        return drop, drop + LUCK * (high - drop) * (self._validation.samples / self._test.samples) ** 0.5


class Custom:
    """The user's function holds its own samples, so the search and the verdict see the same."""

    def __init__(self, function: Callable[..., Any], open_: Callable[[Net], Session], original: Net) -> None:
        self._function, self._open, self._score = function, open_, cache(self._measure)
        if not isfinite(before := self._score(original)):
            raise UsageError(f"score gave {before} for the original model")
        self._before = before

    def _measure(self, net: Net) -> float:
        session = self._open(net)

        def run(feed: Mapping[str, Any] | Array) -> list[Any]:
            return list(session.run(feed if isinstance(feed, Mapping) else {session.inputs[0]: feed}).values())

        found = callers(self._function, run)
        if not isinstance(found, Real | np.ndarray) or np.asarray(found).size != 1:
            raise UsageError(f"score must return one number, not {type(found).__name__}")
        return float(np.asarray(found).item())

    def verdict(self, net: Net) -> Drop:
        drop = self._before - after if isfinite(after := self._score(net)) else np.inf
        return Drop("score", False, self._before, after, drop, drop, drop, 0)

    def validate(self, net: Net) -> tuple[float, float]:
        return (drop := self.verdict(net).drop), drop


class Measured:
    """Top-1 or R². Each sample gives a paired difference, so most of the sampling noise cancels."""

    def __init__(
        self, runner: Runner, net: Net, labels: Labels, validation: Samples, test: Samples, limited: bool
    ) -> None:
        """`limited` says that the score is held to a limit, and not only reported."""
        self._test = Labelled(runner, net, labels, test)
        self._validation = cache(lambda: Labelled(runner, net, labels, validation))
        self._test.check_better_than_chance(limited)

    def verdict(self, net: Net) -> Drop:
        before, after = (self._test.merits(y) for y in (self._test.old, self._test.outputs(net)))
        drop, noise = float((before - after).mean()), self._noise(float((before - after).var()))
        return Drop(self._test.name, False, before.mean(), after.mean(), drop, drop - noise, drop + noise, len(before))

    def validate(self, net: Net) -> tuple[float, float]:
        held = self._validation()
        lost, squares = held.expected_losses(held.outputs(net))
        drop = float(lost.mean())
        return drop, drop + LUCK * self._noise(float(squares.mean()) - drop**2)

    def _noise(self, variance: float) -> float:
        count = len(self._test.items)
        return SETTINGS.doubt * (variance / count + UNSEEN * (100 / count) ** 2) ** 0.5


def check_count(tested: int, given: int, noun: str, limit: float | None) -> None:
    """Refuses samples that are too few to show that even a flawless model is within a `limit` in points.

    Of those `given`, so many are `tested`. The message calls them by the `noun`.
    """
    least = ceil(max(4, 100 * SETTINGS.doubt * UNSEEN**0.5 / (limit or 100)))
    if tested >= least:
        return
    needed = max(SETTINGS.least_real, 2 * least if tested < given else least)
    goal = f"show a drop of {limit:g} points" if limit else "give a score"
    raise DataError(
        f"{given:,} {noun} are too few to {goal}: that takes {needed:,} for a flawless model, and about "
        f"{6 * needed:,} for one that uses the limit"
    )
