"""Turns the options into the widths that each group may take, and the limits that a plan must meet."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np

from ..arrays import Array
from ..errors import GateError, TargetError, UsageError
from ..graph import cost, growth
from ..graph.groups import Group, Structure
from ..methods import allocate
from ..methods.cost import Cost
from ..options import Options
from ..quality.gate import Objection
from ..quality.jury import Verdict

UNITS = {"params": "parameters", "macs": "multiply-accumulates"}


def matching(groups: Sequence[Group], pattern: str, flag: str) -> list[Group]:
    if found := [group for group in groups if group.matches(pattern)]:
        return found
    names = [group.name for group in groups]
    near = get_close_matches(pattern.strip("*"), names, 3, 0.3) or names[:3]
    raise UsageError(f"{flag} '{pattern}' matches no group; near misses: {', '.join(near)}. --inspect lists them all")


def kept(groups: Sequence[Group], patterns: Sequence[str]) -> list[Group]:
    return [group for pattern in patterns for group in matching(groups, pattern, "--keep")]


def fixed_groups(structure: Structure, options: Options) -> dict[Group, str]:
    """The groups that keep every unit, and why."""
    fixed = dict.fromkeys(kept(structure.groups, options.keep), "kept by --keep")
    fixed |= {group: group.frozen for group in structure.groups if group.frozen}
    if (options.shrinks or options.searches) and (shared := growth.sharing(structure)):
        size, free = cost.params(structure, 0), [group for group in structure.groups if group not in fixed]
        share = 0 if options.params else options.retention or max(options.layer.values(), default=0.9)
        for group in (group for group in free if group in shared):
            cut = [other in shared[group] and other in free for other in structure.groups]
            if size(np.where(cut, np.maximum(1, share * size.full), size.full)) > size.whole:
                fixed[group] = growth.COPIED  # the copies of a shared weight would outweigh what it loses
    return fixed


@dataclass(frozen=True)
class Widths:
    """For each group."""

    live: Array  # after the lossless reduction
    allowed: list[Array]
    reachable: Array  # the least that any budget can reach
    notes: dict[Group, str]  # why it is left alone

    @property
    def smallest(self) -> Array:
        return np.array([widths[0] for widths in self.allowed], int)


def allowed_widths(groups: Sequence[Group], alive: Array, fixed: Mapping[Group, str], options: Options) -> Widths:
    shares = {g: share for pattern, share in options.layer.items() for g in matching(groups, pattern, "--layer")}
    live = np.array([alive[group.units].sum() for group in groups], int)
    result = Widths(live, [], live.copy(), dict(fixed))
    for at, group in enumerate(groups):
        share, heads = shares.get(group, options.retention), group.kind == "heads"
        free, multiple = (
            share is None and not (options.layer and not options.budgets),
            None if heads else options.round_to,
        )
        if group not in fixed:
            result.reachable[at] = allocate.aligned_widths(live[at], group.part_count, multiple, not heads)[0]
        if heads and options.method.startswith("m-"):
            result.notes.setdefault(group, f"{options.method} does not merge attention heads")
        if group.residual and options.retention not in (None, 1) and group not in shares:
            result.notes.setdefault(group, "a residual stream keeps its width under --retention")
        widths = allocate.aligned_widths(live[at], group.part_count, multiple, free and not heads)
        if group in result.notes:
            widths = widths[-1:]
        elif not free:
            wanted = math.floor((share or 1) * group.width + 0.5 + 1e-9)
            widths = widths[[len(widths) - 1 - np.abs(widths - wanted)[::-1].argmin()]]
        result.allowed.append(widths)
    return result


def limits(costs: Mapping[str, Cost], budgets: Mapping[str, float]) -> list[allocate.Limit]:
    return [(costs[name], share * costs[name].whole) for name, share in budgets.items()]


def needs_narrowing(structure: Structure, widths: Widths, costs: Mapping[str, Cost], options: Options) -> bool:
    """Whether the lossless reduction falls short of the target. Raises if nothing can meet it."""
    groups, smallest = structure.groups, widths.smallest
    if options.shrinks and (smallest == [group.width for group in groups]).all():
        reasons = [f"'{group.name}': {widths.notes.get(group, 'its width rounds to what it is')}" for group in groups]
        more = f"; and {len(reasons) - 6} more, which --inspect lists" if len(reasons) > 6 else ""
        raise TargetError(f"the target narrows nothing: {'; '.join([*structure.remarks, *reasons[:6]])}{more}")
    whole = (widths.live == [allowed[-1] for allowed in widths.allowed]).all()
    if whole and not options.searches and allocate.fits(limits(costs, options.budgets), widths.live):
        return False
    for name, share in options.budgets.items():
        if (least := costs[name](smallest)) > share * (full := costs[name].whole):
            raise TargetError(
                f"--{name} {share:g} is out of reach: the smallest reachable size is "
                f"--{name} {math.ceil(least / full * 1e4) / 1e4:g} ({least:,.0f} {UNITS[name]}); --inspect shows why"
            )
    return bool((smallest < widths.live).any())


def check_params(share: float | None, before: int, after: int) -> None:
    if share and after > share * before:
        raise TargetError(f"--params {share:g} is out of reach: the model keeps {after:,} parameters")


def enforce(verdict: Verdict, costs: Mapping[str, Cost], widths: Widths, options: Options) -> None:
    """The default gate, or the user's limit in its place."""
    objection, error = verdict.objection, verdict.distance.error
    if (limit := options.max_error) is not None:
        reason = f"the error {error:.3g} is over --max-error {limit:g}"
        objection = Objection(reason, (error / limit) ** 2 if limit else math.inf) if error > limit else None
    if objection:
        floors = {name: cost(widths.smallest) / max(cost.whole, 1) for name, cost in costs.items()}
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
