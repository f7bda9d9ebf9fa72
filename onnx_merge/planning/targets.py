"""Whether a target can be reached, and what to tell the user when it cannot."""

import math
from collections.abc import Iterator
from dataclasses import replace

from ..errors import TargetError
from ..options import AUTO, Options
from ..tracing import TracedModel
from . import allocate
from .moves import available_moves
from .reduction import Reduction
from .widths import KEPT, allowed_widths, fixed_groups

UNITS = {"params": "parameters", "macs": "multiply-accumulates"}
MOST_REASONS = 6  # groups that a message names


def is_lossy(model: TracedModel, reduction: Reduction, options: Options) -> bool:
    """Tell whether the lossless reduction falls short of the target. Raise a `TargetError` if nothing can meet it."""
    widths = reduction.widths
    moves = reduction.moves
    if options.shrinks and not moves.does_more_than_narrow and _narrows_nothing(model, reduction, options):
        if options.speedup and options.quantize:  # int8 alone may be enough
            return False
        raise TargetError(f"the target narrows nothing: {'; '.join(_why_nothing_narrows(model, reduction, options))}")

    may_stay_live = all(allowed[-1] == live for allowed, live in zip(widths.allowed, widths.live))
    is_searched = options.searches or options.speedup or options.plan
    limits = moves.limits(options.budgets)
    if may_stay_live and not is_searched and allocate.fits(limits, allocate.unchanged(moves.offers)):
        return False

    for limit, (name, share) in zip(limits, options.budgets.items()):
        least = limit.cost(allocate.cheapest(limits))
        if least > limit.most:
            reachable = f"--{name} {_share(least, limit.cost.whole):g} ({least:,.0f} {UNITS[name]})"
            causes = list(_obstacles(model, reduction, options, name)) or ["--inspect shows why"]
            raise TargetError(
                f"--{name} {share:g} is out of reach: the smallest reachable size is {reachable}; {'; '.join(causes)}"
            )
    return moves.does_more_than_narrow or any(allowed[0] < live for allowed, live in zip(widths.allowed, widths.live))


def check_params(share: float | None, before: int, after: int) -> None:
    """Raise a `TargetError` if the written model has more than a `share` of the original's parameters."""
    if share and after > share * before:
        raise TargetError(f"--params {share:g} is out of reach: the model keeps {after:,} parameters")


def _obstacles(model: TracedModel, reduction: Reduction, options: Options, name: str) -> Iterator[str]:
    """Yield a phrase for each option without which fewer "params" or "macs" (`name`) could be reached."""
    for phrase, lifted in _lifted(options):
        fixed = {group: reason for group, reason in reduction.widths.fixed.items() if reason != KEPT}
        fixed |= fixed_groups(model.structure, lifted)
        widths = allowed_widths(model.structure, reduction.widths.alive, fixed, lifted, model.latency)
        least = available_moves(model, widths, lifted).least(name)
        if least < reduction.moves.least(name):
            yield f"{phrase}, --{name} {_share(least, model.costs[name].whole):g} is reachable"


def _lifted(options: Options) -> Iterator[tuple[str, Options]]:
    """For each option that may limit a target, yield how to say that it is lifted, and the options then."""
    if options.limits_moves:
        yield f"without --moves {','.join(options.moves)}", replace(options, moves=options.default_moves)
    if options.keep:
        yield "without --keep", replace(options, keep=())
    if options.layer and options.planned:
        yield "without --layer", replace(options, layer={})
    if not options.narrowing.recovers:
        yield f"without --method {options.method}", replace(options, method=AUTO.name)
    if options.round_to != 1:
        yield "with --round-to 1", replace(options, round_to=1)


def _share(size: float, whole: float) -> float:
    """Return a share rounded up to four places, so that a budget of that share is met."""
    return math.ceil(size / max(whole, 1) * 1e4) / 1e4


def _narrows_nothing(model: TracedModel, reduction: Reduction, options: Options) -> bool:
    """A retention that cuts only units which then stay for speed has done what it may, so it counts as narrowing."""
    widths = reduction.widths
    least = [allowed[0] for allowed in widths.allowed] if options.planned else widths.asked
    return all(width == group.width for group, width in zip(model.structure.groups, least))


def _why_nothing_narrows(model: TracedModel, reduction: Reduction, options: Options) -> list[str]:
    """Say why each group keeps its width, and which options stand in the way."""
    if "narrow" not in options.moves:
        usual = f"--moves {','.join(options.moves)} leaves out narrow"
    elif options.round_to and options.round_to > 1:
        usual = f"--round-to {options.round_to} rounds its width to what it is"
    else:
        usual = "its width rounds to what it is"
    groups = [f"'{group.name}': {reduction.widths.notes.get(group, usual)}" for group in model.structure.groups]
    reasons = [*model.structure.remarks, *groups[:MOST_REASONS]]
    if len(groups) > MOST_REASONS:
        reasons.append(f"and {len(groups) - MOST_REASONS} more, which --inspect lists")
    if options.speedup:
        reasons.append("--quantize may still make it faster")
    if options.planned:
        reasons += _obstacles(model, reduction, options, next(iter(options.budgets), "macs"))
    return reasons
