"""Lays out the page's two plots: the trials' score against latency, and the predicted error against size.

Positions are pixels of the SVG in `page.html`, where y grows downwards.
"""

import math
from dataclasses import dataclass

from .model import Record, Trial
from .phrases import capitalised

MOST_STEPS = 6  # between the ticks of an axis, within the range of its values
LEAST_RANGE = 1e-4  # of an axis, as a share of its highest value, so that the ticks' labels differ
MARGIN = 0.25  # of a step, which keeps a dot off the edge of the plot
ERROR_STEPS = 20  # the axis of the predicted error ends at a multiple of 1 / 20

# The edges of the plot of trials.
LEFT = 64
RIGHT = 690
TOP = 24
BOTTOM = 260


class Axis:
    """Maps values to the pixels from `start` to `end`. `ticks` has the pixel and the label of some round numbers."""

    def __init__(self, values: list[float], start: int, end: int) -> None:
        low = min(values)
        high = max(values)
        step = _round_step(max(high - low, LEAST_RANGE * abs(high)) or 1)
        low_margin = MARGIN if low != 0 else 0
        high_margin = MARGIN if high == low else 0
        first_tick = math.floor(low / step - low_margin)
        last_tick = math.ceil(high / step + high_margin)
        self.start = start
        self.end = end
        self._low = first_tick * step
        self._span = (last_tick - first_tick) * step
        self.ticks = [(self.at(tick * step), f"{tick * step:.7g}") for tick in range(first_tick, last_tick + 1)]

    def at(self, value: float) -> float:
        """Return the pixel of a value."""
        return round(self.start + (value - self._low) / self._span * (self.end - self.start), 1)


def _round_step(span: float) -> float:
    """Return the smallest of 1, 2 or 5 times a power of ten that covers `span` in at most MOST_STEPS."""
    unit = 10.0 ** math.floor(math.log10(span / MOST_STEPS))
    steps = [unit * factor for factor in (1, 2, 5, 10)]
    return next(step for step in steps if span / step <= MOST_STEPS)


@dataclass(frozen=True)
class Dot:
    """One model in the plot of trials."""

    latency: float  # in milliseconds
    value: float
    macs: float  # as a share of the original's
    mark: str  # "original", "chosen" or empty


@dataclass(frozen=True)
class Plot:
    """The plot of trials, with latency along `x`."""

    label: str  # of the `y` axis
    dots: list[Dot]
    x: Axis
    y: Axis


@dataclass(frozen=True)
class _PlottedQuantity:
    """What the plot of trials shows along its vertical axis."""

    label: str
    by_drop: bool  # whether it comes from the trials' drops, and not from their errors
    original_score: float | None = None  # if this is known, scores are shown in the place of drops

    def of(self, trial: Trial) -> float | None:
        """Return a trial's value, or None if that was not measured."""
        loss = trial.drop if self.by_drop else trial.error
        if loss is None or self.original_score is None:
            return loss
        return self.original_score - loss


def trials_plot(report: Record) -> Plot | None:
    """Lay out the models that a search tried, or return None if there are none to show."""
    quantity = _plotted_quantity(report)
    dots = []
    for trial in sorted(report.trials, key=lambda trial: trial.chosen):  # the last is drawn on top
        value = quantity.of(trial)
        if value is not None and math.isfinite(value):
            dots.append(Dot(trial.latency_ms, value, trial.macs, "chosen" if trial.chosen else ""))
    if not dots:
        return None
    if report.before.latency_ms is not None:
        dots.insert(0, Dot(report.before.latency_ms, quantity.original_score or 0.0, 1.0, "original"))
    x = Axis([0, *(dot.latency for dot in dots)], LEFT, RIGHT)
    y = Axis([dot.value for dot in dots], BOTTOM, TOP)
    return Plot(quantity.label, dots, x, y)


def _plotted_quantity(report: Record) -> _PlottedQuantity:
    """Choose the score; or the drop, where the original's score is unknown; or the error, where no drop is known."""
    if all(trial.drop is None for trial in report.trials):
        return _PlottedQuantity("Error", by_drop=False)
    score = report.score
    if score and score.before is not None:
        return _PlottedQuantity(capitalised(score.name), by_drop=True, original_score=score.before)
    return _PlottedQuantity("Estimated points lost" if score and score.estimated else "Points lost", by_drop=True)


@dataclass(frozen=True)
class CurveFrame:
    """The plot of predicted errors, which shows them up to `most_error`. The other fields are its edges."""

    most_error: float
    left: int = 52
    right: int = 700
    top: int = 12
    bottom: int = 260

    def x(self, share: float) -> float:
        """Return the pixel of a share of the original's size."""
        return round(self.left + share * (self.right - self.left), 1)

    def y(self, error: float) -> float:
        """Return the pixel of an error."""
        return round(self.bottom - min(error / self.most_error, 1) * (self.bottom - self.top), 1)


def curve_frame(report: Record) -> CurveFrame:
    """Return a frame that holds all the predicted errors."""
    worst = max((point.error for point in report.curve), default=1.0)
    steps = max(1, math.ceil(ERROR_STEPS * worst))
    return CurveFrame(steps / ERROR_STEPS)
