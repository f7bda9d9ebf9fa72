"""Predicts the error at every size, for `--inspect`."""

import numpy as np

from ..methods import allocate
from ..report.model import Point
from .calibration import Calibration
from .job import Job
from .targets import Target

POINTS = 16
MIDDLE_LOSS = 0.01


def curve(job: Job, target: Target, data: Calibration) -> list[Point]:
    """From the lossless size down to the smallest, by even steps in the logarithm of the predicted loss.

    That loss is of first order, and too low where it is large. So the net is narrowed to a middle size and to the
    smallest, and the curve is bent through the two errors measured there.
    """
    menus, costs = target.menus(data), list(job.costs.values())
    worst = allocate.loss_at(menus, target.smallest)
    aims = [0, *np.geomspace(min(1e-4, worst / 1e3), worst, POINTS)] if worst else [0]
    sizes = list({tuple(w): w for w in (allocate.within_loss(menus, costs, aim) for aim in aims)}.values())
    losses = np.array([allocate.loss_at(menus, widths) for widths in sizes]) + 1e-30
    middle = int(np.abs(np.log(losses / min(MIDDLE_LOSS, worst / 10 + 1e-30))).argmin())
    anchors = [at for at in sorted({middle, len(sizes) - 1}) if losses[at] > 1e-29]
    errors = losses**0.5
    if anchors:
        measured = np.maximum.accumulate([data.distance(target.narrow(data, sizes[at]).net).error for at in anchors])
        factors = np.log(np.clip(measured, 1e-15, 10) / errors[anchors])
        errors *= np.exp(np.interp(np.log(losses), np.log(losses[anchors]), factors))
    shares = [[cost(widths) / max(cost(cost.full), 1) for cost in costs] for widths in sizes]
    return [Point(params, macs, round(float(error), 6)) for (params, macs), error in zip(shares, errors)]
