"""Searches for the smallest model whose loss is within `--max-drop` or `--max-error`, by building some."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..graph.units.student import Student
from ..settings import SETTINGS

EXCESS_RANGE = (1e-2, 1e2)  # beyond it, a measured excess says little about the slope
BRACKET = (0.15, 0.85)  # a step between two attempts goes at least, and at most, so far of the way
USUAL_SLOPE = 0.75  # of the logarithm of the excess by that of the aim, until two attempts show it
SLOPE_RANGE = (0.3, 1)
STEP_RANGE = (0.05, 12)  # of the factor by which the aim changes without a bracket
TRAINING_GAIN_RANGE = (0.3, 3)  # of the factor by which full training changes a trial's excess


@dataclass(frozen=True)
class Attempt:
    """One model that the search has built."""

    aim: float  # the predicted loss that it was planned for
    student: Student
    excess: float  # its loss on the validation samples, as a multiple of the limit

    @property
    def passes(self) -> bool:
        return self.excess <= 1


# Builds a model for a predicted loss, with a share of the training that the effort allows.
type Build = Callable[[float, float], Attempt]


def within_limit(build: Build, first_aim: float, most: float) -> Iterator[Student]:
    """Yield models that are within the limit on the validation samples, the smallest first.

    `most` is the predicted loss of the smallest model there is. Trials with brief training find the size. Full training
    then leaves room under the limit, which a second finalist tries to use. Later models are built only on demand.
    """
    trials = _run_trials(build, first_aim, most)
    finalists = _run_finalists(build, trials, most)
    passed = _largest_aim_first(attempt for attempt in finalists + trials if attempt.passes)
    aim = min(attempt.aim for attempt in trials + finalists)
    for number, divisor in enumerate(SETTINGS.steps_back):
        wanted = aim / divisor
        if passed and (number == 0 or passed[0].aim > wanted / SETTINGS.reuse_within):
            found = passed[0]
        else:
            found = build(wanted, SETTINGS.trial_training)
        aim = found.aim
        passed = [attempt for attempt in passed if attempt.aim < SETTINGS.distinct_aim * aim]
        if found.passes:
            yield found.student


def _run_trials(build: Build, first_aim: float, most: float) -> list[Attempt]:
    """Build briefly trained models, until one passes and either uses most of the limit or is the smallest."""
    trials = [build(min(first_aim, most), SETTINGS.trial_training)]
    while len(trials) < SETTINGS.search_trials:
        last = trials[-1]
        if last.passes and (last.excess > SETTINGS.trial_enough or last.aim == most):
            break
        trials.append(build(min(_next_aim(trials, SETTINGS.trial_excess), most), SETTINGS.trial_training))
    return trials


def _run_finalists(build: Build, trials: Sequence[Attempt], most: float) -> list[Attempt]:
    """Build one fully trained model, and a second if that fails or leaves much of the limit unused."""
    passed = _largest_aim_first(trial for trial in trials if trial.passes)
    if passed and passed[0].excess > SETTINGS.trial_near:
        aim = passed[0].aim
        expected = passed[0].excess
    else:
        aim = min(_next_aim(trials, SETTINGS.trial_excess), most)
        expected = SETTINGS.trial_excess
    first = build(aim, 1)
    if first.passes and (first.excess >= SETTINGS.finalist_enough or first.aim >= most):
        return [first]
    training_gain = np.clip(first.excess / expected, *TRAINING_GAIN_RANGE)
    return [first, build(min(_next_aim(trials, SETTINGS.finalist_excess / training_gain), most), 1)]


def _largest_aim_first(attempts: Iterator[Attempt]) -> list[Attempt]:
    return sorted(attempts, key=lambda attempt: -attempt.aim)


def _next_aim(tried: Sequence[Attempt], wanted: float) -> float:
    """Return the aim that should give the `wanted` excess, taking the excess to be a power of the aim."""
    over = min((x for x in tried if x.excess > wanted), key=lambda x: x.aim, default=None)
    safe = [x for x in tried if x.excess <= wanted and (over is None or x.aim < over.aim)]
    under = max(safe, key=lambda x: x.aim, default=None)
    if over and under:
        low, high = np.log(np.clip([under.excess, over.excess], *EXCESS_RANGE))
        way = float(np.clip((np.log(wanted) - low) / (high - low), *BRACKET))
        return under.aim * (over.aim / under.aim) ** way
    (near,) = filter(None, (over, under))
    far = max(tried, key=lambda x: abs(np.log(x.aim / near.aim)))
    slope = USUAL_SLOPE
    if far.aim != near.aim:
        ratio = np.clip(far.excess, *EXCESS_RANGE) / np.clip(near.excess, *EXCESS_RANGE)
        slope = np.log(ratio) / np.log(far.aim / near.aim)
    step = (wanted / max(near.excess, 1e-9)) ** (1 / np.clip(slope, *SLOPE_RANGE))
    return near.aim * float(np.clip(step, *STEP_RANGE))
