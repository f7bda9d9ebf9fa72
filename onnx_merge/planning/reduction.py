"""Reduces the model exactly, and finds what the moves may do to the rest."""

from typing import NamedTuple

from ..graph.core.net import Net
from ..graph.units import growth
from ..graph.units.groups import Group
from ..graph.units.student import Student
from ..graph.units.surgery import narrow
from ..options import Options
from ..passes.lossless.reduce import reduce as reduce_exactly
from ..passes.sparsify import sparsify
from ..tracing import TracedModel
from .moves import Moves, available_moves, keep_patterns
from .widths import Widths, allowed_widths, fixed_groups, kept_groups, spare_units

SLOWER = "deleting its dead units would make the model slower or larger"


class Reduction(NamedTuple):
    """The outcome of the lossless step, which every lossy one starts from."""

    start: Student  # at full width, with the dead units folded into the others and marked for deletion
    widths: Widths  # that each group may take
    moves: Moves  # on offer


def reduce(model: TracedModel, options: Options) -> Reduction:
    """Sparsify the working net if asked, and find its dead units."""
    structure = model.structure
    net = structure.net
    if options.sparsity:
        net = sparsify(structure, options.sparsity, kept_groups(structure, keep_patterns(model, options)))
    reduction = _reduce(model, options, net, {}, any_speed=False)
    if options.plan and reduction.moves.choice_of(options.plan) is None:
        return _reduce(model, options, net, {}, any_speed=True)  # a plan gets the sizes that it names, even slow ones
    return reduction


def without_dead_units(model: TracedModel, reduction: Reduction) -> Student:
    """Return the result of the lossless reduction alone."""
    alive = reduction.start.alive
    net = narrow(reduction.start.net, model.structure, alive)
    return Student(net, alive, macs=model.costs["macs"](reduction.widths.live))


def _reduce(model: TracedModel, options: Options, net: Net, unreduced: dict[Group, str], any_speed: bool) -> Reduction:
    """The `unreduced` groups keep their dead units, though a target may still narrow them."""
    structure = model.structure
    has_target = options.shrinks or options.searches
    fixed = fixed_groups(structure, options)
    inexact = {group: group.inexact for group in structure.groups if group.inexact and group not in fixed}
    exact, growing = reduce_exactly(structure, model.runner, net, fixed | inexact | unreduced)
    if not has_target:  # a target may still cut enough
        fixed |= growing | inexact | unreduced
    elif not options.narrowing.recovers:  # no refit would make up for the cut
        fixed |= inexact
    fixed = {**model.view.spared_groups, **fixed}

    widths = allowed_widths(structure, exact.alive, fixed, options, None if any_speed else model.latency)
    start = Student(exact.net, exact.alive | spare_units(structure, widths))
    padded = [group for group, count in zip(structure.groups, widths.live - widths.needed) if count]
    if padded and growth.excess(structure, narrow(start.net, structure, start.alive)):
        return _reduce(model, options, net, unreduced | dict.fromkeys(padded, SLOWER), any_speed)
    if padded and start.alive.all() and not (has_target or options.sparsity):
        start.net = net.copy()  # nothing goes, so nothing needs folding
    return Reduction(start, widths, available_moves(model, widths, options, any_speed))
