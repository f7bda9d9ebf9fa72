"""Checks the model exactly as it will be written: the full checker, then runs in onnxruntime at several sizes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Feed
from ..costs.timer import Timer
from ..errors import ModelError
from ..graph.core.export import export
from ..graph.core.net import Net
from ..graph.core.parts import Parts
from ..graph.core.protos import subgraphs
from ..graph.ops import Trait, op_types
from ..graph.units.groups import Structure
from ..graph.units.growth import excess
from ..graph.units.student import Student
from ..io.validate import check_result
from ..runtime.engine import RunError, Session
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.samples import Batch
from .outputs import difference, jittered_runs, shapes, tensors
from .sizes import check_sizes, on_inputs

# The sizes of these ops' outputs follow the values of their inputs, which steer a Loop or an If.
COUNTING = op_types(Trait.SELECTS) | {"Loop", "If"}
_DISCONTINUOUS = op_types(Trait.DISCONTINUOUS)
# Tolerances, relative to an output's norm:
EXACT = 0.005  # for an exact edit in 32 bits
LOOSE = 0.05  # for one in 16 bits, and between two ways to run one net
# Some more than an exact edit may round a weight by:
ROUNDING = 1e-4
HALF_ROUNDING = 4e-3  # in 16 bits
REMEDY = "--keep leaves a group alone, and --moves narrow the tokens"


@dataclass
class Verified:
    """A model that has passed the final checks, with its measures."""

    parts: Parts
    content: bytes | None  # None where the weights go into a file of their own
    params: int  # quantised ones too
    bytes: int
    latency_ms: tuple[float, float]  # before and after
    latency_ratio: tuple[float, float, float]  # after/before: the lowest, median and highest of several rounds

    @property
    def speedup(self) -> float:
        """How many times as fast as the original the model ran."""
        return 1 / self.latency_ratio[1]


def verify(
    structure: Structure,
    timer: Timer,
    student: Student,
    feeds: list[Feed],
    lossless: bool,
    max_error: float | None = None,
) -> Verified:
    """Return the model to write with its measures, or raise.

    `structure` is that of the original, and the `student` is a whole model too. The first of the `feeds` has the
    data's size. A `lossless` result must give the original's values on all of them. Any other must not be far worse
    on the later ones, unless it stays within the user's `max_error`.
    """
    parts = timer.exported(student.final)
    growth = excess(structure, student.net)
    if growth:
        raise ModelError(f"narrowing grew the model {growth}, so nothing was written; --params limits its size")
    with timer.written(parts) as (model, size):
        check_result(model, export(structure.net))
        after = timer.engine.open(model)
        _check_export(structure, timer, student.final, after, feeds[0])
        equal = _repeatable_outputs(structure.net) if lossless else _unlearned_outputs(structure)
        for feed in feeds:
            _compare(structure, timer, after, feed, equal)
        if not lossless:
            check_sizes(timer, student, after, feeds, _graded_outputs(structure), max_error)
        latency_ms, latency_ratio = timer.latencies(after)
    content = model if isinstance(model, bytes) else None
    params = export(student.net).params if student.int8 else parts.params
    return Verified(parts, content, params, size, latency_ms, latency_ratio)


def _repeatable_outputs(net: Net) -> list[str]:
    """The outputs that no random number affects."""
    return [name for name in net.outputs if not any(map(net.is_random, net.upstream([name])))]


def _steady_outputs(structure: Structure, net: Net) -> list[str]:
    """The float outputs that rounding can move only a little."""
    return [
        name
        for name in _repeatable_outputs(net)
        if structure.seen.is_float(name) and not any(node.op in _DISCONTINUOUS for node in net.upstream([name]))
    ]


def _graded_outputs(structure: Structure) -> list[str]:
    """The outputs whose error grows gradually with a loss: the steady floats, and decisions such as a class map."""
    net = structure.net
    tensor_outputs = [name for name in _repeatable_outputs(net) if name in structure.seen.dtype]
    decisions = [name for name in tensor_outputs if not (structure.seen.is_float(name) or _has_varying_size(net, name))]
    return _steady_outputs(structure, net) + decisions


def _unlearned_outputs(structure: Structure) -> list[str]:
    """The outputs that no lossy edit may change: computed from sizes, integers and strings, and from no float."""
    net = structure.net
    learned = {name for name in structure.seen.dtype if structure.seen.is_float(name)}  # or computed from such
    decided: set[str] = set()  # values after a decision, whose sizes may follow it
    for node in net.nodes.values():
        if node.op in op_types(Trait.READS_SHAPE) and node.inputs[0] not in decided:
            continue
        if any(subgraphs(node.proto)) or not learned.isdisjoint(node.reads):
            learned.update(node.outputs)
            gives_floats = all(map(structure.seen.is_float, node.outputs))
            if node.op in COUNTING or not gives_floats or not decided.isdisjoint(node.reads):
                decided.update(node.outputs)
    return [name for name in _repeatable_outputs(net) if name not in learned]


def _has_varying_size(net: Net, name: str) -> bool:
    """Whether a value's size may follow the values that the model computes."""
    return any(node.op in COUNTING for node in net.upstream([name]))


def _check_export(structure: Structure, timer: Timer, net: Net, written: Session, feed: Feed) -> None:
    """The file must compute what the judges measured."""
    steady = _steady_outputs(structure, net)
    (measured,) = LayerwiseRunner(timer.engine, net, [Batch.of(feed)], []).fetch(steady)
    found = written.run(feed)
    for name in steady:
        if difference(measured[name], found[name], LOOSE):
            raise ModelError(f"the exported model differs from the measured one at '{name}', so nothing was written")


def _compare(structure: Structure, timer: Timer, after: Session, feed: Feed, equal: list[str]) -> None:
    """Where the original runs, so must the result: with the same shapes, and the same values in the outputs `equal`."""
    try:
        outputs = timer.original.run(feed)
    except RunError:
        return
    old = {name: y for name, y in outputs.items() if any(x.size for x in tensors(y))}
    if not old:
        return
    ending = f"{on_inputs(feed)}, so nothing was written"
    try:
        new = after.run(feed)
    except RunError as error:
        raise ModelError(f"the narrowed model fails {ending}: {error}") from error
    for name, y in old.items():
        if shapes(y) != shapes(new[name]) and not _has_varying_size(structure.net, name):
            raise ModelError(f"narrowing changed the shape of the output '{name}' {ending}")
        for expected, found in zip(tensors(y), tensors(new[name])):
            if expected.dtype.kind == "f" and np.isfinite(expected).all() and not np.isfinite(found).all():
                raise ModelError(f"after narrowing, the output '{name}' overflows {expected.dtype} {ending}")
        if name in equal and not _is_rounding(structure, timer, feed, name, y, new[name]):
            raise ModelError(f"an edit that should be exact changed the output '{name}' {ending}; {REMEDY}")


def _is_rounding(structure: Structure, timer: Timer, feed: Feed, name: str, old: Any, new: Any) -> bool:
    """Whether two values of an output are close, or no further apart than a tie in some decision explains."""
    tolerance = LOOSE if structure.seen.has_half else EXACT
    found = difference(old, new, tolerance)
    if not found:
        return True
    noise = HALF_ROUNDING if structure.seen.has_half else ROUNDING
    pairs = jittered_runs(timer, structure.net, feed, noise)
    return any(found <= 2 * difference(one[name], other[name], tolerance) for one, other in pairs)
