"""Reduces the model exactly, and finds what the moves may do to the rest."""

from ..graph.core.net import Net
from ..graph.units import growth
from ..graph.units.groups import Group
from ..graph.units.student import Student
from ..graph.units.surgery import narrow
from ..options import Options
from ..passes.lossless import reduce as lossless
from ..passes.sparsify import sparsify
from ..planning import widths
from ..planning.flat import sparing
from ..planning.moves import Moves, available
from .model import Analysis

SLOWER = "deleting its dead units would make the model slower or larger"


def reduce(model: Analysis, options: Options) -> tuple[Student, widths.Widths, Moves]:
    """Sparsifies the net if asked, and finds its dead units.

    Returns the net at full width with those folded away, the widths that its groups may take, and the moves on offer.
    """
    structure = model.structure
    net = structure.net
    if options.sparsity:
        net = sparsify(structure, options.sparsity, widths.kept(structure, sparing(structure, options).keep))
    exact, allowed, moves = _reduce(model, options, net, {}, any_speed=False)
    if options.plan and not moves.are_on_offer(options.plan):  # a plan gets the widths that it names, even slow ones
        return _reduce(model, options, net, {}, any_speed=True)
    return exact, allowed, moves


def _reduce(
    model: Analysis, options: Options, net: Net, unreduced: dict[Group, str], any_speed: bool
) -> tuple[Student, widths.Widths, Moves]:
    """The `unreduced` groups keep their dead units, though a target may still narrow them."""
    structure = model.structure
    has_target = options.shrinks or options.searches
    fixed = widths.fixed_groups(structure, options)
    inexact = {group: group.inexact for group in structure.groups if group.inexact and group not in fixed}
    exact, growing = lossless.reduce(structure, model.runner, net, fixed | inexact | unreduced)
    if not has_target:  # a target may still cut enough
        fixed |= growing | inexact | unreduced
    elif options.method != "auto":  # the others do not refit
        fixed |= inexact
    if model.opened:
        fixed = model.opened.structure.sparing | fixed
    allowed = widths.allowed_widths(structure, exact.alive, fixed, options, any_speed)
    padded = Student(exact.net, exact.alive | widths.spare_units(structure, allowed))
    spared = [group for group, count in zip(structure.groups, allowed.live - allowed.needed) if count]
    if spared and growth.excess(structure, narrow(padded.net, structure, padded.alive)):
        return _reduce(model, options, net, unreduced | dict.fromkeys(spared, SLOWER), any_speed)
    if spared and padded.alive.all() and not (has_target or options.sparsity):
        padded.net = net.copy()  # nothing goes, so nothing needs folding
    return padded, allowed, available(structure, allowed, model.costs, sparing(structure, options))
