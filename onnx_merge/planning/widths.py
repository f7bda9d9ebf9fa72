"""Turns the options into the widths that each group may take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from fnmatch import fnmatchcase

import numpy as np

from ..arrays import Array
from ..costs import counts as cost
from ..costs.layout import Layout
from ..errors import UsageError
from ..graph.layers.readers import embeddings
from ..graph.units import growth
from ..graph.units.groups import Group, Structure
from ..options import Options
from . import allocate

KEPT = "kept by --keep"


def matching(groups: Sequence[Group], pattern: str, flag: str, others: Sequence[str] = ()) -> list[Group]:
    if (found := [g for g in groups if g.matches(pattern)]) or any(
        n == pattern or fnmatchcase(n, pattern) for n in others
    ):
        return found
    names = [group.name for group in groups]
    near = get_close_matches(pattern.strip("*"), names, 3, 0.3) or names[:3]
    raise UsageError(f"{flag} '{pattern}' matches no group; near misses: {', '.join(near)}. --inspect lists them all")


def kept(structure: Structure, patterns: Sequence[str]) -> list[Group]:
    """A pattern may name an embedding table instead, which is in no group."""
    tables = [table.name for table in embeddings(structure)] if patterns else []
    return [group for pattern in patterns for group in matching(structure.groups, pattern, "--keep", tables)]


def shares(structure: Structure, patterns: Mapping[str, float]) -> dict[Group, float]:
    return {g: share for pattern, share in patterns.items() for g in matching(structure.groups, pattern, "--layer")}


def fixed_groups(structure: Structure, options: Options) -> dict[Group, str]:
    """The groups that keep every unit, and why."""
    fixed = dict.fromkeys(kept(structure, options.keep), KEPT)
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
    """What each group may be narrowed to, and what that follows from."""

    alive: Array  # a mask of the units that are not dead
    fixed: Mapping[Group, str]  # the groups that the model or --keep leaves alone, and why
    # For each group:
    needed: Array  # the width without its dead units
    live: Array  # after the lossless reduction, which keeps some dead units where that is faster
    asked: Array  # the most that the target leaves, were speed no concern
    allowed: list[Array]  # ascending
    notes: dict[Group, str]  # why it is left alone


def allowed_widths(
    structure: Structure, alive: Array, fixed: Mapping[Group, str], options: Options, any_speed: bool = False
) -> Widths:
    """`alive` marks the units that are not dead, and the `fixed` groups are left alone.

    No width is allowed at which a group's layers would be slower than they were, unless with `any_speed` or
    `--round-to 1`.
    """
    retentions = shares(structure, options.layer)
    needed = np.array([alive[group.units].sum() for group in structure.groups], int)
    notes = dict(fixed)
    allowed = []
    for group, most in zip(structure.groups, needed):
        if reason := _why_whole(structure, group, group in retentions, options):
            notes.setdefault(group, reason)
        if group in notes:
            allowed.append(np.array([most]))
        else:
            allowed.append(_targeted(group, most, retentions.get(group, options.retention), options))
    asked = np.array([widths[-1] for widths in allowed], int)
    if any_speed or options.round_to == 1:
        return Widths(alive, fixed, needed, needed, asked, allowed, notes)
    layout = Layout(structure)
    widest = _fast_widths(structure, layout, asked, options.round_to or 1)
    for at, widths in enumerate(allowed):
        narrower = widths[:-1]
        allowed[at] = np.append(narrower[~layout.is_slower(at, narrower, widest)], widest[at])
    return Widths(alive, fixed, needed, np.maximum(needed, widest), asked, allowed, notes)


def _why_whole(structure: Structure, group: Group, named: bool, options: Options) -> str | None:
    """Why the method or the target spares a group. It is `named` if `--layer` gives it a retention."""
    if options.method.startswith("m-"):
        if group.kind == "heads":
            return f"{options.method} does not merge attention heads"
        if any(structure.weights[layer].shared for layer in (*group.rows, *group.columns)):
            return f"{options.method} does not merge the units of a shared weight"
        if any(loop.layer in group.rows for loop in structure.trace.feedback):
            return f"{options.method} does not merge recurrent units"
    if group.residual and options.retention not in (None, 1) and not named:
        return "a residual stream keeps its width under --retention"
    return None


def _targeted(group: Group, most: int, retention: float | None, options: Options) -> Array:
    """The widths up to `most` that the planner may choose from, or the one that a `retention` asks for."""
    is_heads = group.kind == "heads"
    planned = retention is None and options.planned
    multiple = None if is_heads else options.round_to
    widths = allocate.aligned_widths(most, group.part_count, multiple, planned and not is_heads)
    if planned:
        return widths if "narrow" in options.moves else widths[-1:]
    wanted = math.floor((retention or 1) * group.width + 0.5 + 1e-9)
    distances = np.abs(widths - wanted)
    return widths[distances == distances.min()][-1:]


def _fast_widths(structure: Structure, layout: Layout, asked: Array, multiple: int) -> Array:
    """For each group, the least width from the `asked` one up at which its layers are no slower than they were.

    All groups start whole, and each is cut as far as the cuts so far allow. One cut may pay for another, so this
    repeats until none can go further.
    """
    widths = np.array([group.width for group in structure.groups], int)
    while True:
        before = widths.copy()
        for at in np.flatnonzero(asked < widths).tolist():
            candidates = np.arange(asked[at], widths[at], structure.groups[at].part_count)
            candidates = candidates[(candidates % multiple == 0) | (candidates == asked[at])]
            fast = candidates[~layout.is_slower(at, candidates, widths)]
            widths[at] = fast.min(initial=widths[at])
        if (widths == before).all():
            return widths


def spare_units(structure: Structure, widths: Widths) -> Array:
    """A mask of the dead units that stay for speed: equally many in each part of a group."""
    spare = np.zeros_like(widths.alive)
    for group, count in zip(structure.groups, widths.live - widths.needed):
        for part in range(group.part_count if count else 0):
            dead = group.units[(group.parts == part) & ~widths.alive[group.units]]
            spare[dead[: count // group.part_count]] = True
    return spare
