"""Checks that a lossy result is not far worse at other input sizes than at the data's, where it was judged.

A result is compared in steps, since each has its own usual error: the original with the float result, that with its
int8 form, and the int8 form's plain arithmetic with onnxruntime's fused kernels.
"""

from contextlib import suppress
from dataclasses import dataclass
from math import inf

import numpy as np

from ..arrays import Array, Feed, is_float
from ..costs.timer import Timer
from ..errors import GateError, ModelError
from ..graph.core.net import Net
from ..graph.units.student import Student
from ..runtime.engine import RunError, Session
from ..subgraphs.routes import resized
from .outputs import floats, jittered_runs

WEIGHT_NOISE = 0.005  # each way: the pair then differs about as int8 does from float
LEAST_DECISIONS = 256  # the share that changes among fewer says little


@dataclass(frozen=True)
class Step:
    """Two forms of the model, and the error between them that is too much."""

    reference: Session
    result: Session
    least: float  # a smaller relative error always passes
    growth: float  # as does one within this multiple of the error at the data's size
    reach: float  # the factor by which an axis may differ from the data's, for the step to be judged there


@dataclass(frozen=True)
class Excess:
    output: str
    feed: Feed
    error: float
    usual: float

    def __str__(self) -> str:
        return (
            f"the output '{self.output}' is {self.error:.0%} off {on_inputs(self.feed)}, "
            f"against {self.usual:.1%} at the data's size"
        )


def on_inputs(feed: Feed) -> str:
    return f"on inputs of shape {', '.join(str(list(x.shape)) for x in feed.values())}"


def check_sizes(
    timer: Timer, student: Student, written: Session, feeds: list[Feed], names: list[str], max_error: float | None
) -> None:
    """Raises if one of the tensor outputs `names` is far further off on a later feed than on the first.

    `written` runs the student as it will be written. An error within `max_error` passes, unless a kernel causes it.
    """
    if not (names and feeds[1:]):
        return
    accepted = max_error or 0.0
    if student.int8:
        with timer.written(timer.exported(student.int8)) as (model, _):
            plain = timer.engine.open(model, optimise=False)
        if excess := _excess(timer, student.net, Step(plain, written, 0.1, 5, inf), feeds, names):
            raise ModelError(f"an int8 kernel of onnxruntime is wrong for this model: {excess}; leave out --quantize")
    if accepted == inf:
        return
    in_float = timer.open(student.net) if student.int8 else written
    # Pruning is fitted to the data, so a sound result may well be poor on a picture of a few pixels.
    steps = [Step(timer.original, in_float, max(0.2, accepted), 8, 2)]
    if student.int8:
        steps.append(Step(in_float, written, max(0.1, accepted), 5, inf))
    for step in steps:
        if excess := _excess(timer, student.net, step, feeds, names):
            raise GateError(
                f"{excess}, so nothing was written. Add inputs of other sizes to --data, "
                f"or accept this loss with --max-error {1.01 * excess.error:.3g}"
            )


def _excess(timer: Timer, net: Net, step: Step, feeds: list[Feed], names: list[str]) -> Excess | None:
    """The first error that neither the feed's content explains, nor the sensitivity of `net` on it."""
    home = feeds[0]
    expected = step.reference.run(home)
    scales = {name: _rms(floats(expected[name])) for name in names}
    for feed in feeds[1:]:
        if not _is_within(feed, home, step.reach):
            continue
        for name, error in _errors(step, feed, scales).items():
            if error <= step.least:
                continue
            usual = max(_errors(step, each, scales).get(name, 0.0) for each in (home, _at_size_of(home, feed)))
            if error <= step.growth * usual:
                continue
            pairs = jittered_runs(timer, net, feed, WEIGHT_NOISE)
            noise = max((_error(one[name], other[name], scales[name]) for one, other in pairs), default=0.0)
            if error > step.growth * noise:
                return Excess(name, feed, error, usual)
    return None


def _errors(step: Step, feed: Feed, scales: dict[str, float]) -> dict[str, float]:
    """For each output in `scales`; none if the feed does not run."""
    with suppress(RunError):
        old = step.reference.run(feed)
        new = step.result.run(feed)
        return {name: _error(old[name], new[name], scale) for name, scale in scales.items()}
    return {}


def _error(old: Array, new: Array, scale: float) -> float:
    """Of decisions, the share that changed. Of floats, relative to their root mean square, or `scale` if more."""
    if old.shape != new.shape:  # its size follows a decision
        return 0.0
    if not is_float(old.dtype):
        return np.count_nonzero(old != new) / max(old.size, LEAST_DECISIONS)
    expected = floats(old)
    return _rms(expected - floats(new)) / max(_rms(expected), scale, 1e-30)


def _rms(vector: Array) -> float:
    return float(np.linalg.norm(vector)) / max(vector.size, 1) ** 0.5


def _is_within(feed: Feed, home: Feed, factor: float) -> bool:
    """Whether no axis but the batch is longer or shorter than in `home` by more than a factor."""
    pairs = [pair for name, x in feed.items() for pair in zip(x.shape[1:], home[name].shape[1:])]
    return all(max(pair) <= factor * max(min(pair), 1) for pair in pairs)


def _at_size_of(home: Feed, feed: Feed) -> Feed:
    """The content of `feed` at the size of `home`: repeated, or cut from the end, which holds the seams."""
    return {name: np.flip(resized(np.flip(x), home[name].shape)).copy() for name, x in feed.items()}
