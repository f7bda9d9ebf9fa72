"""Whether a target can be reached, and what to tell the user when it cannot."""

import math
from collections.abc import Mapping

from ..errors import GateError, TargetError
from ..graph.groups import Structure
from ..methods import allocate
from ..options import Options
from ..quality.gate import Objection
from ..quality.jury import Verdict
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
    if whole and not options.searches and allocate.fits(limits, allocate.whole(offers)):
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


def enforce(verdict: Verdict, moves: Moves, options: Options) -> None:
    """The default gate, or the user's limit in its place."""
    objection, error = verdict.objection, verdict.distance.error
    if (limit := options.max_error) is not None:
        reason = f"the error {error:.3g} is over --max-error {limit:g}"
        objection = Objection(reason, (error / limit) ** 2 if limit else math.inf) if error > limit else None
    if objection:
        floors = {name: moves.least(name) / max(moves.costs[name].whole, 1) for name in options.budgets}
        raise GateError(
            f"{objection.reason}, so nothing was written. Pass {'more ' * verdict.real}real inputs with --data, choose "
            f"{_milder(options, floors, objection.excess)}, or accept this loss with --max-error {1.01 * error:.3g}"
        )


def _milder(options: Options, floors: Mapping[str, float], excess: float) -> str:
    """A target that is likely to pass, where this one lost `excess` times what is allowed.

    Above the `floors` that no budget reaches, the loss falls about as the odds of keeping to the power of two thirds.
    """
    targets = options.budgets or ({"retention": options.retention} if options.retention else {})
    if not targets or not excess < 1e6:
        return "a milder target"
    found = []
    for name, share in targets.items():
        kept = max(share - (floor := floors.get(name, 0.0)), 5e-3 * (1 - floor))
        milder = floor + (1 - floor) / (1 + (1 - share) / kept / (1.5 * excess**1.5))
        found.append(f"--{name} {min(float(f'{milder:.2g}'), 0.99):g}")
    return f"a milder target ({' '.join(found)} is likely to pass)"
