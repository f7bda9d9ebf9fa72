"""Tries sizes, where the target is an error and no size."""

from collections.abc import Callable, Sequence

import numpy as np

from ..arrays import Array
from ..graph.surgery import Student
from ..methods import allocate
from ..methods.cost import Pricing

TRIALS = 6
CURVE_POINTS = 16


def within_error(
    costs: Sequence[Pricing],
    build: Callable[[Array], Student],
    error_of: Callable[[Student], float],
    limit: float,
) -> list[Student]:
    """The nets tried whose error is within the limit, smallest first. Each trial corrects the prediction."""
    offers = costs[0].offers
    smallest, largest = allocate.within_loss(costs, np.inf), allocate.whole(offers)
    low, high = 0.0, 1.01 * allocate.loss_at(offers, smallest)
    aim, errors, passed = min(limit**2, high), {tuple(largest): 0.0}, []
    for _ in range(3 * TRIALS):
        sizes = allocate.within_loss(costs, aim)
        if tuple(sizes) not in errors:
            errors[tuple(sizes)] = error_of(trial := build(sizes))
            passed += [trial] * (errors[tuple(sizes)] <= limit)
        error = errors[tuple(sizes)]
        if len(errors) > TRIALS or (error <= limit and (error >= 0.93 * limit or (sizes == smallest).all())):
            break
        low, high = (aim, high) if error <= limit else (low, aim)
        aim *= float(np.clip((0.97 * limit / max(error, 1e-9)) ** 2, 0.05, 20))
        if not low < aim < high:
            aim = (low * high) ** 0.5 or high / 4
    return passed[::-1]


def curve(costs: Sequence[Pricing], measure: Callable[[Array], float]) -> list[list[float]]:
    """Each cost's share and the predicted error, from the lossless size down to the smallest.

    The predicted loss is of first order, and too low where it is large. So the curve is bent through the errors
    measured at a middle size and at the smallest.
    """
    worst = allocate.loss_at(offers := costs[0].offers, allocate.within_loss(costs, np.inf))
    aims = [0, *np.geomspace(min(1e-4, worst / 1e3), worst, CURVE_POINTS)] if worst else [0]
    sizes = list({tuple(w): w for w in (allocate.within_loss(costs, aim) for aim in aims)}.values())
    losses = np.array([allocate.loss_at(offers, choice) for choice in sizes]) + 1e-30
    middle, errors = int(np.abs(np.log(losses / min(0.01, worst / 10 + 1e-30))).argmin()), losses**0.5
    if anchors := [at for at in sorted({middle, len(sizes) - 1}) if losses[at] > 1e-29]:
        measured = np.clip(np.maximum.accumulate([measure(sizes[at]) for at in anchors]), 1e-15, 10)
        errors *= np.exp(np.interp(np.log(losses), np.log(losses[anchors]), np.log(measured / errors[anchors])))
    shares = [[cost(choice) / max(cost.whole, 1) for cost in costs] for choice in sizes]
    return [[*share, round(float(error), 6)] for share, error in zip(shares, errors)]
