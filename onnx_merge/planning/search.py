"""Tries sizes, where the target is a limit on the loss, or a speed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from ..costs.pricing import Pricing
from ..errors import TargetError
from ..graph.units.student import Student
from . import allocate

TRIALS, TRIAL_SHARE = 4, 0.1  # with two finalists, they take 2.4 times the training of a single run
STEPS_BACK = 2, 2, 4, 4, 4  # how many times less loss each further candidate is planned for
CURVE_POINTS = 16
TIMINGS, MARGIN = 7, 1.03  # the margin keeps the noise of the last timing from failing a finished model


@dataclass(frozen=True)
class Attempt:
    aim: float  # the predicted loss that it was planned for
    student: Student
    excess: float  # its loss on the validation samples, as a multiple of the limit


def within_limit(attempt: Callable[[float, float], Attempt], aim: float, most: float) -> Iterator[Student]:
    """Nets that are within the limit on the validation samples, smallest first; later ones are built on demand.

    `attempt` takes a predicted loss of up to `most`, and a share of the training. Brief trials find the size. Full
    training then leaves room under the limit, which a second finalist tries to use.
    """
    trials = [attempt(min(aim, most), TRIAL_SHARE)]
    while len(trials) < TRIALS and not (
        trials[-1].excess <= 1 and (trials[-1].excess > 0.85 or trials[-1].aim == most)
    ):
        trials.append(attempt(min(_next(trials, 0.95), most), TRIAL_SHARE))
    passed = sorted((trial for trial in trials if trial.excess <= 1), key=lambda trial: -trial.aim)
    near = passed[0] if passed and passed[0].excess > 0.7 else None
    finalists = [first := attempt(near.aim if near else min(_next(trials, 0.95), most), 1)]
    if first.excess > 1 or (first.excess < 0.8 and first.aim < most):
        gain = np.clip(first.excess / (near.excess if near else 0.95), 0.3, 3)
        finalists.append(attempt(min(_next(trials, 0.92 / gain), most), 1))
    built = sorted((x for x in finalists + passed if x.excess <= 1), key=lambda x: -x.aim)
    aim = min(x.aim for x in trials + finalists)
    for step, divisor in enumerate(STEPS_BACK):
        at_hand = built and (not step or built[0].aim > aim / divisor / 1.5)
        found = built[0] if at_hand else attempt(aim / divisor, TRIAL_SHARE)
        aim = found.aim
        built = [x for x in built if x.aim < 0.7 * aim]  # one that is hardly larger would fail on the same samples
        if found.excess <= 1:
            yield found.student


def _next(tried: Sequence[Attempt], wanted: float) -> float:
    """The aim that should give the `wanted` excess, by a power law: through the nearest on each side, if any."""
    over = min((x for x in tried if x.excess > wanted), key=lambda x: x.aim, default=None)
    safe = [x for x in tried if x.excess <= wanted and (over is None or x.aim < over.aim)]
    under = max(safe, key=lambda x: x.aim, default=None)
    if over and under:
        low, high = np.log(np.clip([under.excess, over.excess], 1e-2, 1e2))
        return under.aim * (over.aim / under.aim) ** float(np.clip((np.log(wanted) - low) / (high - low), 0.15, 0.85))
    (near,) = filter(None, (over, under))
    far, slope = max(tried, key=lambda x: abs(np.log(x.aim / near.aim))), 0.75
    if far.aim != near.aim:
        slope = np.log(np.clip(far.excess, 1e-2, 1e2) / np.clip(near.excess, 1e-2, 1e2)) / np.log(far.aim / near.aim)
    return near.aim * float(np.clip((wanted / max(near.excess, 1e-9)) ** (1 / np.clip(slope, 0.3, 1)), 0.05, 12))


def within_time(time: Pricing, speed_of: Callable[[Array], float], wanted: float) -> Iterator[Array]:
    """The most faithful choice that is measured `wanted` times faster; then faster ones, should that fall short."""
    smallest, whole = allocate.cheapest([(time, time.whole)]), allocate.whole(time.offers)
    speeds = {tuple(whole): speed_of(whole)}
    for goal in wanted * MARGIN ** np.array([1, 3, 6]):
        for _ in range(TIMINGS):
            points = sorted((time(np.array(choice)), 1 / speed) for choice, speed in speeds.items())
            fast = [point for point in points if point[1] <= 1 / goal]
            slow = [point for point in points if not fast or point[0] > fast[-1][0]]
            if fast and (not slow or fast[-1][1] > 1 / goal / MARGIN**2):
                break
            (left, low), (right, high) = fast[-1] if fast else (0, 0), slow[0]
            limit = left + (right - left) * np.clip((1 / goal / MARGIN - low) / (high - low), 0.15, 0.9)
            choice = allocate.within_budget([(time, limit)]) if limit > time(smallest) else smallest
            if tuple(choice) in speeds:
                break
            speeds[tuple(choice)] = speed_of(choice)
        if max(speeds.values()) < goal and tuple(smallest) not in speeds:
            speeds[tuple(smallest)] = speed_of(smallest)
        best = max(speeds.values())
        if best < wanted and goal > wanted * MARGIN:
            return  # the caller has timed a finished model, and tells how far that fell short
        if best < wanted:
            raise TargetError(
                f"--speedup {wanted:g} is out of reach: the fastest reachable model runs {best:.2f} times as fast "
                "here; --inspect shows why"
            )
        enough = [np.array(choice) for choice, speed in speeds.items() if speed >= min(goal, best)]
        yield (choice := min(enough, key=lambda choice: allocate.loss_at(time.offers, choice)))
        speeds[tuple(choice)] = wanted / MARGIN  # it proved too slow; this only steers the next try


def curve(costs: Sequence[Pricing], measure: Callable[[Array], float]) -> list[list[float]]:
    """Each cost's share and the predicted error, from the lossless size down to the smallest.

    The predicted loss is of first order, and too low where it is large. So the curve is bent through the errors
    measured at a middle size and at the smallest.
    """
    limits = [(cost, cost.whole) for cost in costs]
    worst = allocate.loss_at(offers := costs[0].offers, allocate.within_loss(limits, np.inf))
    aims = [0, *np.geomspace(min(1e-4, worst / 1e3), worst, CURVE_POINTS)] if worst else [0]
    sizes = list({tuple(w): w for w in (allocate.within_loss(limits, aim) for aim in aims)}.values())
    losses = np.array([allocate.loss_at(offers, choice) for choice in sizes]) + 1e-30
    middle, errors = int(np.abs(np.log(losses / min(0.01, worst / 10 + 1e-30))).argmin()), losses**0.5
    if anchors := [at for at in sorted({middle, len(sizes) - 1}) if losses[at] > 1e-29]:
        measured = np.clip(np.maximum.accumulate([measure(sizes[at]) for at in anchors]), 1e-15, 10)
        errors *= np.exp(np.interp(np.log(losses), np.log(losses[anchors]), np.log(measured / errors[anchors])))
    shares = [[cost(choice) / max(cost.whole, 1) for cost in costs] for choice in sizes]
    return [[*share, round(float(error), 6)] for share, error in zip(shares, errors)]
