"""Measures how far a candidate's score drops below the original's, for `--max-drop` and the summary.

There are three scorers: `Measured` uses labels, `Custom` the user's own function, and `Estimated` needs neither.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from math import ceil, isfinite
from numbers import Real
from typing import Any, Protocol

import numpy as np

from ..arrays import Array
from ..errors import DataError, UsageError, call_user_code
from ..graph.core.net import Net
from ..runtime.engine import Session
from ..runtime.runner import Runner
from ..runtime.samples import Samples
from ..settings import SETTINGS
from . import gate
from .distance import Distance
from .judge import Judge
from .labelled import LabelledSamples
from .labels import Labels

TWO_IN_THREE = 0.43  # standard deviations: a normal variable stays under this two times in three
# A model that is planned for just the limit would fail every other verdict. So the search widens the verdict's margin
# for sampling noise by this factor.
SEARCH_MARGIN = 1 + TWO_IN_THREE / SETTINGS.doubt
UNSEEN = 3  # ruined samples added to a variance, so that a flawless run has the bound of the exact binomial
LEAST_TESTED = 4  # samples; fewer give no score at all
FULL_USE = 6  # a model that uses up the limit takes about this many times the samples that a flawless one does


@dataclass(frozen=True)
class Drop:
    """A candidate's score beside the original's, in points or in the units of the user's own function."""

    name: str  # top-1, R² or score
    estimated: bool  # from the outputs alone, for want of labels
    before: float | None  # None if it is estimated
    after: float | None
    drop: float
    low: float  # with `high`, an 80% interval; so the drop is at most `high` with 90% confidence
    high: float
    samples: int  # 0 for the user's own function, whose drop has no interval

    @property
    def noise(self) -> float:
        """How far the interval reaches above the drop."""
        return self.high - self.drop

    def samples_for(self, noise: float) -> str:
        """Return about how many samples the user would have to pass for the noise to fall to `noise`, in digits.

        The noise falls with the root of the number of test samples, which are up to half of all.
        """
        needed = 2 * self.samples * (self.noise / noise) ** 2
        return f"{float(f'{needed:.2g}'):,.0f}"


class Scorer(Protocol):
    """Measures the drop of a candidate: on the validation samples in a search, and on the test samples at its end."""

    def verdict(self, net: Net) -> Drop:
        """Return the drop on the test samples."""

    def validate(self, net: Net) -> tuple[float, float]:
        """Return the drop on the validation samples, and a bound that the verdict's stays under two times in three."""


class Estimated:
    """Estimates the drop without labels, as the default gate does. See `gate.estimated_drop`."""

    def __init__(self, validation: Judge, test: Judge, distance: Callable[[Net], Distance]) -> None:
        """Take a judge for each set of samples. `distance` measures a net on the samples of the `test` judge."""
        if test.task.name in ("embedding", "detection"):
            raise UsageError(
                f"the task is {test.task.name}, whose score cannot be estimated for --max-drop; "
                "use --max-error, or pass score= to the library"
            )
        self._validation = validation
        self._test = test
        self._distance = distance

    def verdict(self, net: Net) -> Drop:
        """Return the estimated drop on the test samples, with an interval as wide below it as above."""
        drop, high = self._points(self._distance(net))
        return Drop(
            name="R²" if self._test.task.name == "regression" else "top-1",
            estimated=True,
            before=None,
            after=None,
            drop=drop,
            low=max(2 * drop - high, 0),
            high=high,
            samples=self._test.samples,
        )

    def validate(self, net: Net) -> tuple[float, float]:
        """Return the estimated drop on the validation samples, and a bound with the margin of the test samples."""
        drop, high = self._points(self._validation.distance(net))
        noise_ratio = (self._validation.samples / self._test.samples) ** 0.5
        return drop, drop + SEARCH_MARGIN * (high - drop) * noise_ratio

    def _points(self, distance: Distance) -> tuple[float, float]:
        """Return the estimated drop and its upper bound, in points."""
        drop = gate.estimated_drop(self._test.task, distance)
        return 100 * drop.estimate, 100 * drop.bound


class Custom:
    """Scores with the user's function. That holds its own samples, so the search and the verdict see the same."""

    def __init__(self, function: Callable[..., Any], open_: Callable[[Net], Session], original: Net) -> None:
        """Score the `original`. `open_` makes a session for a net, which the user's `function` then runs."""
        self._function = function
        self._open = open_
        self._score = cache(self._measure)
        self._before = self._score(original)
        if not isfinite(self._before):
            raise UsageError(f"score gave {self._before} for the original model")

    def verdict(self, net: Net) -> Drop:
        """Return the drop, which is infinite if the candidate's score is not a finite number."""
        after = self._score(net)
        drop = self._before - after if isfinite(after) else np.inf
        return Drop(
            name="score", estimated=False, before=self._before, after=after, drop=drop, low=drop, high=drop, samples=0
        )

    def validate(self, net: Net) -> tuple[float, float]:
        """Return the drop twice, since it is its own bound."""
        drop = self.verdict(net).drop
        return drop, drop

    def _measure(self, net: Net) -> float:
        """Call the user's function with a function that runs `net`."""
        session = self._open(net)

        def run(feed: Mapping[str, Any] | Array) -> list[Any]:
            if not isinstance(feed, Mapping):
                feed = {session.inputs[0]: feed}
            return list(session.run(feed).values())

        score = call_user_code(self._function, run)
        if not isinstance(score, Real | np.ndarray) or np.asarray(score).size != 1:
            raise UsageError(f"score must return one number, not {type(score).__name__}")
        return float(np.asarray(score).item())


class Measured:
    """Measures top-1 or R² with labels. Each sample gives a paired difference, so most sampling noise cancels."""

    def __init__(
        self, runner: Runner, net: Net, labels: Labels, validation: Samples, test: Samples, limited: bool
    ) -> None:
        """Check that the labels fit the original `net`. `limited` says that the score has a limit to keep."""
        self._runner = runner
        self._net = net
        self._labels = labels
        self._validation_samples = validation
        self._test = LabelledSamples(runner, net, labels, test)
        self._test.check_better_than_chance(limited)

    def verdict(self, net: Net) -> Drop:
        """Return the drop on the test samples."""
        before = self._test.sample_scores(self._test.original)
        after = self._test.sample_scores(self._test.outputs(net))
        lost = before - after
        drop = float(lost.mean())
        margin = self._margin(float(lost.var()))
        return Drop(
            name=self._test.name,
            estimated=False,
            before=before.mean(),
            after=after.mean(),
            drop=drop,
            low=drop - margin,
            high=drop + margin,
            samples=len(lost),
        )

    def validate(self, net: Net) -> tuple[float, float]:
        """Return the expected drop on the validation samples, and a bound with the margin of the test samples."""
        lost, squares = self._validation.expected_losses(self._validation.outputs(net))
        drop = float(lost.mean())
        variance = float(squares.mean()) - drop**2
        return drop, drop + SEARCH_MARGIN * self._margin(variance)

    @cached_property
    def _validation(self) -> LabelledSamples:
        """The validation samples, which only a search needs."""
        return LabelledSamples(self._runner, self._net, self._labels, self._validation_samples)

    def _margin(self, variance: float) -> float:
        """Return half the width of the interval on the test samples, from the `variance` of one sample's loss."""
        count = len(self._test)
        return SETTINGS.doubt * (variance / count + UNSEEN * (100 / count) ** 2) ** 0.5


def check_count(tested: int, given: int, noun: str, limit: float | None) -> None:
    """Raise if the samples are too few to show that even a flawless model is within a `limit` in points.

    Of the samples that the user has `given`, so many are `tested`. The message calls them by the `noun`.
    """
    # A flawless model has no variance, so this is the count at which the margin for UNSEEN alone meets the limit.
    least = ceil(max(LEAST_TESTED, 100 * SETTINGS.doubt * UNSEEN**0.5 / (limit or 100)))
    if tested >= least:
        return
    least_given = 2 * least if tested < given else least  # at most half are held out
    needed = max(SETTINGS.least_real, least_given)
    goal = f"show a drop of {limit:g} points" if limit else "give a score"
    raise DataError(
        f"{given:,} {noun} are too few to {goal}: that takes {needed:,} for a flawless model, and about "
        f"{FULL_USE * needed:,} for one that uses the limit"
    )
