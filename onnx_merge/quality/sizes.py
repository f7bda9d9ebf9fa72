"""Checks that a lossy result is not far worse at other input sizes than at the data's, where it was judged.

Up to three pairs of models are compared, since each has its own usual error: the original with the float result, that
with its int8 form, and the int8 form's plain arithmetic with onnxruntime's fused kernels.
"""

from dataclasses import dataclass
from math import inf

import numpy as np

from ..arrays import Array, Feed, is_float
from ..costs.timer import Timer
from ..errors import GateError, ModelError
from ..graph.core.net import Net
from ..graph.units.student import Student
from ..runtime.engine import RunError, Session
from ..runtime.resizing import resized
from .outputs import floats, jittered_runs

WEIGHT_NOISE = 0.005  # each way: the pair then differs about as int8 does from float
LEAST_DECISIONS = 256  # the share that changes among fewer says little
ADVICE_MARGIN = 1.01  # so that the --max-error in a message, once rounded, still accepts the result


@dataclass(frozen=True)
class _SizeLimits:
    """How large a relative error may be at another size."""

    error: float  # a smaller error always passes
    growth: float  # as does one within this multiple of the error at the data's size
    size_factor: float  # by which an axis may differ from the data's, for the error to be judged there at all


# Pruning is fitted to the data, so a sound result may well be poor on a picture of a few pixels.
PRUNING_LIMITS = _SizeLimits(error=0.2, growth=8, size_factor=2)
INT8_LIMITS = _SizeLimits(error=0.1, growth=5, size_factor=inf)


@dataclass(frozen=True)
class _SessionPair:
    """Two forms of the model, and the error between them that is too much."""

    reference: Session
    result: Session
    limits: _SizeLimits
    accepted: float = 0.0  # the user's --max-error: a smaller error passes too


@dataclass(frozen=True)
class _SizeFault:
    """An output that is too far off on one feed."""

    output: str
    feed: Feed
    error: float
    usual: float  # the error at the data's size

    def __str__(self) -> str:
        return (
            f"the output '{self.output}' is {self.error:.0%} off {on_inputs(self.feed)}, "
            f"against {self.usual:.1%} at the data's size"
        )


def on_inputs(feed: Feed) -> str:
    """Name a feed's shapes for a message."""
    shapes = ", ".join(str(list(x.shape)) for x in feed.values())
    return f"on inputs of shape {shapes}"


def check_sizes(
    timer: Timer, student: Student, written: Session, feeds: list[Feed], names: list[str], max_error: float | None
) -> None:
    """Raise if one of the tensor outputs `names` is far further off on a later feed than on the first.

    `written` runs the student as it will be written. An error within `max_error` passes, unless a kernel causes it.
    """
    if not names or len(feeds) < 2:
        return
    if student.int8:
        with timer.written(timer.exported(student.int8)) as (model, _):
            unfused = timer.engine.open(model, optimise=False)
        fault = _find_fault(timer, student.net, _SessionPair(unfused, written, INT8_LIMITS), feeds, names)
        if fault:
            raise ModelError(f"an int8 kernel of onnxruntime is wrong for this model: {fault}; leave out --quantize")

    accepted = max_error or 0.0
    if accepted == inf:
        return
    in_float = timer.open(student.net) if student.int8 else written
    pairs = [_SessionPair(timer.original, in_float, PRUNING_LIMITS, accepted)]
    if student.int8:
        pairs.append(_SessionPair(in_float, written, INT8_LIMITS, accepted))
    for pair in pairs:
        fault = _find_fault(timer, student.net, pair, feeds, names)
        if fault:
            raise GateError(
                f"{fault}, so nothing was written. Add inputs of other sizes to --data, "
                f"or accept this loss with --max-error {ADVICE_MARGIN * fault.error:.3g}"
            )


def _find_fault(timer: Timer, net: Net, pair: _SessionPair, feeds: list[Feed], names: list[str]) -> _SizeFault | None:
    """Return the first large error that neither the feed's content explains, nor the sensitivity of `net` on it."""
    limits = pair.limits
    usual_feed, *other_feeds = feeds
    expected = pair.reference.run(usual_feed)
    scales = {name: _rms(floats(expected[name])) for name in names}
    for feed in other_feeds:
        if not _is_near_in_size(feed, usual_feed, limits.size_factor):
            continue
        for name, error in _errors(pair, feed, scales).items():
            if error <= max(limits.error, pair.accepted):
                continue
            at_usual_size = (usual_feed, _at_size_of(usual_feed, feed))
            usual = max(_errors(pair, each, scales).get(name, 0.0) for each in at_usual_size)
            if error <= limits.growth * usual:
                continue
            if error > limits.growth * _sensitivity(timer, net, feed, name, scales[name]):
                return _SizeFault(name, feed, error, usual)
    return None


def _sensitivity(timer: Timer, net: Net, feed: Feed, name: str, scale: float) -> float:
    """Return the largest error that a little noise on the weights causes in the output `name`."""
    runs = jittered_runs(timer, net, feed, WEIGHT_NOISE)
    return max((_error(one[name], other[name], scale) for one, other in runs), default=0.0)


def _errors(pair: _SessionPair, feed: Feed, scales: dict[str, float]) -> dict[str, float]:
    """Return the error of each output in `scales`, or nothing if the feed does not run."""
    try:
        old = pair.reference.run(feed)
        new = pair.result.run(feed)
    except RunError:
        return {}
    return {name: _error(old[name], new[name], scale) for name, scale in scales.items()}


def _error(old: Array, new: Array, scale: float) -> float:
    """Return the relative error of one output.

    For decisions it is the share that changed. For floats it is relative to their root mean square, or to `scale` if
    that is more.
    """
    if old.shape != new.shape:  # its size follows a decision
        return 0.0
    if not is_float(old.dtype):
        return np.count_nonzero(old != new) / max(old.size, LEAST_DECISIONS)
    expected = floats(old)
    return _rms(expected - floats(new)) / max(_rms(expected), scale, 1e-30)


def _rms(vector: Array) -> float:
    return float(np.linalg.norm(vector)) / max(vector.size, 1) ** 0.5


def _is_near_in_size(feed: Feed, usual_feed: Feed, factor: float) -> bool:
    """Tell whether no axis but the batch is longer or shorter than in the `usual_feed` by more than a `factor`."""
    for name, x in feed.items():
        for sizes in zip(x.shape[1:], usual_feed[name].shape[1:]):
            if max(sizes) > factor * max(min(sizes), 1):
                return False
    return True


def _at_size_of(usual_feed: Feed, feed: Feed) -> Feed:
    """Return the content of `feed` at the size of the `usual_feed`: repeated, or else only its end.

    The end is kept because it holds the seams.
    """
    return {name: np.flip(resized(np.flip(x), usual_feed[name].shape)).copy() for name, x in feed.items()}
