"""Whether a target can be reached, and what to tell the user when it cannot."""

import math

from ..errors import TargetError
from ..graph.groups import Structure
from ..methods import allocate
from ..options import Options
from .moves import Moves
from .widths import Widths

UNITS = {"params": "parameters", "macs": "multiply-accumulates"}


def is_lossy(structure: Structure, widths: Widths, moves: Moves, options: Options) -> bool:
    """Whether the lossless reduction falls short of the target. Raises if nothing can meet it."""
    groups, offers, limits = structure.groups, moves.costs["macs"].offers, moves.limits(options.budgets)
    others = len(offers) > len(groups)
    if options.shrinks and not others and all(w[0] == group.width for group, w in zip(groups, widths.allowed)):
        reasons = [f"'{group.name}': {widths.notes.get(group, 'its width rounds to what it is')}" for group in groups]
        more = f"; and {len(reasons) - 6} more, which --inspect lists" if len(reasons) > 6 else ""
        raise TargetError(f"the target narrows nothing: {'; '.join([*structure.remarks, *reasons[:6]])}{more}")
    whole = all(allowed[-1] == live for allowed, live in zip(widths.allowed, widths.live))
    if (
        whole
        and not (options.searches or options.speedup or options.plan)
        and allocate.fits(limits, allocate.whole(offers))
    ):
        return False
    for (cost, limit), (name, share) in zip(limits, options.budgets.items()):
        if (least := cost(allocate.cheapest(limits))) > limit:
            reachable = math.ceil(least / cost.whole * 1e4) / 1e4
            raise TargetError(
                f"--{name} {share:g} is out of reach: the smallest reachable size is "
                f"--{name} {reachable:g} ({least:,.0f} {UNITS[name]}); --inspect shows why"
            )
    return others or any(allowed[0] < live for allowed, live in zip(widths.allowed, widths.live))


def check_params(share: float | None, before: int, after: int) -> None:
    if share and after > share * before:
        raise TargetError(f"--params {share:g} is out of reach: the model keeps {after:,} parameters")
