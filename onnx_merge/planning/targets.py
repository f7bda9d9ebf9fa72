"""Whether a target can be reached, and what to tell the user when it cannot."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ..errors import TargetError
from ..graph.units.groups import Structure
from ..options import MOVES, Options
from ..subgraphs import ModelView
from . import allocate
from .moves import Moves, available, sparing
from .widths import KEPT, Widths, allowed_widths, fixed_groups

UNITS = {"params": "parameters", "macs": "multiply-accumulates"}
MOST_REASONS = 6


def is_lossy(view: ModelView, widths: Widths, moves: Moves, options: Options) -> bool:
    """Whether the lossless reduction falls short of the target. Raises if nothing can meet it."""
    structure = view.structure
    offers = moves.costs["macs"].offers
    limits = moves.limits(options.budgets)
    has_other_moves = len(offers) > len(structure.groups)
    if options.shrinks and not has_other_moves and _narrows_nothing(structure, widths, options):
        raise TargetError(f"the target narrows nothing: {'; '.join(_reasons(view, widths, moves, options))}")
    may_stay_live = all(allowed[-1] == live for allowed, live in zip(widths.allowed, widths.live))
    is_searched = options.searches or options.speedup or options.plan
    if may_stay_live and not is_searched and allocate.fits(limits, allocate.whole(offers)):
        return False
    for (cost, limit), (name, share) in zip(limits, options.budgets.items()):
        least = cost(allocate.cheapest(limits))
        if least > limit:
            reachable = f"--{name} {_share(least, cost.whole):g} ({least:,.0f} {UNITS[name]})"
            causes = list(obstacles(view, widths, moves, options, name)) or ["--inspect shows why"]
            raise TargetError(
                f"--{name} {share:g} is out of reach: the smallest reachable size is {reachable}; {'; '.join(causes)}"
            )
    return has_other_moves or any(allowed[0] < live for allowed, live in zip(widths.allowed, widths.live))


def check_params(share: float | None, before: int, after: int) -> None:
    if share and after > share * before:
        raise TargetError(f"--params {share:g} is out of reach: the model keeps {after:,} parameters")


def obstacles(view: ModelView, widths: Widths, moves: Moves, options: Options, name: str) -> Iterator[str]:
    """A phrase for each option that holds the smallest reachable size up, in the cost `name`: params or macs."""
    structure = view.structure
    costs = {kind: pricing.cost for kind, pricing in moves.costs.items()}
    for phrase, changed in _lifted(options):
        fixed = {group: reason for group, reason in widths.fixed.items() if reason != KEPT}
        fixed |= fixed_groups(structure, changed)
        wider = allowed_widths(structure, widths.alive, fixed, changed)
        least = available(structure, wider, costs, sparing(view, changed)).least(name)
        if least < moves.least(name):
            yield f"{phrase}, --{name} {_share(least, costs[name].whole):g} is reachable"


def _lifted(options: Options) -> Iterator[tuple[str, Options]]:
    """Each option that may limit a target: how to say that it is lifted, and the options then."""
    if set(options.moves) != set(MOVES):
        yield f"without --moves {','.join(options.moves)}", replace(options, moves=MOVES)
    if options.keep:
        yield "without --keep", replace(options, keep=())
    if options.layer and options.planned:
        yield "without --layer", replace(options, layer={})
    if options.method != "auto":
        yield f"without --method {options.method}", replace(options, method="auto")
    if options.round_to != 1:
        yield "with --round-to 1", replace(options, round_to=1)


def _share(size: float, whole: float) -> float:
    """Rounded up, so that a budget of this share is met."""
    return math.ceil(size / max(whole, 1) * 1e4) / 1e4


def _narrows_nothing(structure: Structure, widths: Widths, options: Options) -> bool:
    """A retention that cuts only units which then stay for speed has done what it may."""
    least = [allowed[0] for allowed in widths.allowed] if options.planned else widths.asked
    return all(width == group.width for group, width in zip(structure.groups, least))


def _reasons(view: ModelView, widths: Widths, moves: Moves, options: Options) -> list[str]:
    """Why no group narrows, and which options stand in the way."""
    structure = view.structure
    if "narrow" not in options.moves:
        unexplained = f"--moves {','.join(options.moves)} leaves out narrow"
    elif options.round_to and options.round_to > 1:
        unexplained = f"--round-to {options.round_to} rounds its width to what it is"
    else:
        unexplained = "its width rounds to what it is"
    groups = [f"'{group.name}': {widths.notes.get(group, unexplained)}" for group in structure.groups]
    reasons = [*structure.remarks, *groups[:MOST_REASONS]]
    if len(groups) > MOST_REASONS:
        reasons.append(f"and {len(groups) - MOST_REASONS} more, which --inspect lists")
    if options.planned:
        reasons += obstacles(view, widths, moves, options, next(iter(options.budgets), "macs"))
    return reasons
