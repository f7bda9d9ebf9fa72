"""Predicts the error at each size, for `--inspect --predict`."""

from collections.abc import Callable, Sequence

import numpy as np

from ..arrays import Array
from ..costs.pricing import Pricing
from ..settings import SETTINGS
from . import allocate

LEAST_LOSS = 1e-4  # the curve starts at this predicted loss, or at a thousandth of the largest if that is less
MIDDLE_LOSS = 0.01  # one model is built near this predicted loss, or near a tenth of the largest if that is less
TINY = 1e-30  # keeps logarithms finite


def error_curve(costs: Sequence[Pricing], measure: Callable[[Array], float]) -> list[list[float]]:
    """Return, for sizes from the lossless one down to the smallest, the share of each cost and the predicted error.

    `measure` builds a choice and gives its error. The predicted loss is of first order, and too low where it is large.
    So the curve is bent through the errors that are measured at a middle size and at the smallest.
    """
    offers = costs[0].offers
    limits = [allocate.Limit(cost, cost.whole) for cost in costs]
    worst = allocate.loss_at(offers, allocate.within_loss(limits, np.inf))
    aims = [0.0]
    if worst:
        aims += list(np.geomspace(min(LEAST_LOSS, worst / 1e3), worst, SETTINGS.curve_points))
    distinct = dict.fromkeys(tuple(allocate.within_loss(limits, aim)) for aim in aims)
    choices = [np.array(choice, int) for choice in distinct]
    losses = np.array([allocate.loss_at(offers, choice) for choice in choices]) + TINY
    errors = losses**0.5

    middle = int(np.abs(np.log(losses / min(MIDDLE_LOSS, worst / 10 + TINY))).argmin())
    anchors = [index for index in sorted({middle, len(choices) - 1}) if losses[index] > 10 * TINY]
    if anchors:
        measured = np.clip(np.maximum.accumulate([measure(choices[index]) for index in anchors]), TINY**0.5, 10)
        errors *= np.exp(np.interp(np.log(losses), np.log(losses[anchors]), np.log(measured / errors[anchors])))
    shares = [[cost(choice) / max(cost.whole, 1) for cost in costs] for choice in choices]
    return [[*share, round(float(error), 6)] for share, error in zip(shares, errors)]
