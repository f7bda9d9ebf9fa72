"""Turns the options into the widths that each group may take."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

import numpy as np

from ..arrays import Array
from ..costs import counts
from ..costs.latency import Latency
from ..errors import UsageError
from ..graph.layers.readers import embeddings
from ..graph.layers.weighted_nodes import layer_name
from ..graph.units import growth
from ..graph.units.groups import Group, Structure, name_matches
from ..options import Method, Options

KEPT = "kept by --keep"
SUGGESTIONS = 3  # of names, for a pattern that matches none
MILD_SHARE = 0.9  # stands for a cut whose size the planner has yet to choose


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


def kept_groups(structure: Structure, patterns: Sequence[str]) -> list[Group]:
    """Return the groups that `--keep` names.

    A pattern that names none stands for the groups whose units the nodes of that name put out. There may be none.
    """
    kept = []
    for pattern in patterns:
        nodes = [
            node for node in structure.net.nodes.values() if name_matches(layer_name(structure.net, node), pattern)
        ]
        named = [group for group in structure.groups if group.matches(pattern)]
        if not named and not nodes and not any(name_matches(table.name, pattern) for table in embeddings(structure)):
            raise _no_match(structure.groups, pattern, "--keep", "group or node")
        kept += named or structure.groups_in(name for node in nodes for name in node.outputs)
    return kept


def layer_retentions(structure: Structure, patterns: Mapping[str, float]) -> dict[Group, float]:
    """Return the retention that `--layer` gives each group that it names."""
    retentions: dict[Group, float] = {}
    for pattern, retention in patterns.items():
        named = [group for group in structure.groups if group.matches(pattern)]
        if not named:
            raise _no_match(structure.groups, pattern, "--layer", "group")
        retentions |= dict.fromkeys(named, retention)
    return retentions


def _no_match(groups: Sequence[Group], pattern: str, flag: str, kinds: str) -> UsageError:
    """Return the error for a pattern that matches none of the `kinds` of things that its option takes."""
    names = [group.name for group in groups]
    near = get_close_matches(pattern.strip("*"), names, SUGGESTIONS, cutoff=0.3) or names[:SUGGESTIONS]
    return UsageError(
        f"{flag} '{pattern}' matches no {kinds}; near misses: {', '.join(near)}. --inspect lists them all"
    )


def fixed_groups(structure: Structure, options: Options) -> dict[Group, str]:
    """Return the groups that keep every unit, each with the reason."""
    fixed = dict.fromkeys(kept_groups(structure, options.keep), KEPT)
    fixed |= {group: group.frozen for group in structure.groups if group.frozen}
    if options.shrinks or options.searches:
        free = [group for group in structure.groups if group not in fixed]
        share = 0 if options.params else options.retention or max(options.layer.values(), default=MILD_SHARE)
        fixed |= dict.fromkeys(_growing_groups(structure, free, share), growth.COPIED)
    return fixed


def _growing_groups(structure: Structure, free: list[Group], share: float) -> list[Group]:
    """Return those of the `free` groups whose cut to a `share` would copy more of a shared weight than it deletes."""
    sharing = growth.sharing(structure)
    if not sharing:
        return []
    params = counts.params(structure, 0)
    narrowed = np.maximum(1, share * params.full)

    def grows(group: Group) -> bool:
        cut_too = [other in sharing[group] and other in free for other in structure.groups]
        return params(np.where(cut_too, narrowed, params.full)) > params.whole

    return [group for group in free if group in sharing and grows(group)]


def allowed_widths(
    structure: Structure, alive: Array, fixed: Mapping[Group, str], options: Options, latency: Latency | None
) -> Widths:
    """Find the widths that the target allows. `alive` marks the units that are not dead.

    The `fixed` groups are left alone. No width is allowed at which `latency` predicts a group's layers to be slower
    than they were. Without it, or with `--round-to 1`, speed is no concern.
    """
    retentions = layer_retentions(structure, options.layer)
    needed = np.array([alive[group.units].sum() for group in structure.groups], int)
    notes = dict(fixed)
    allowed = []
    for group, most in zip(structure.groups, needed):
        reason = _why_unmerged(structure, group, options.narrowing)
        if not reason and group.residual and options.retention not in (None, 1) and group not in retentions:
            reason = "a residual stream keeps its width under --retention"
        if reason:
            notes.setdefault(group, reason)
        if group in notes:
            allowed.append(np.array([most]))
        else:
            allowed.append(_targeted(group, most, retentions.get(group, options.retention), options))
    asked = np.array([widths[-1] for widths in allowed], int)
    if latency is None or options.round_to == 1:
        return Widths(alive, fixed, needed, needed, asked, allowed, notes)

    widest = _fast_widths(structure, latency, asked, options.round_to or 1)
    for index, widths in enumerate(allowed):
        narrower = widths[:-1]
        allowed[index] = np.append(narrower[~latency.is_slower(index, narrower, widest)], widest[index])
    return Widths(alive, fixed, needed, np.maximum(needed, widest), asked, allowed, notes)


def _why_unmerged(structure: Structure, group: Group, method: Method) -> str | None:
    """Say why a method that merges units cannot narrow a group, if it cannot."""
    if not method.merges:
        return None
    if group.kind == "heads":
        return f"{method.name} does not merge attention heads"
    if any(structure.weights[layer].shared for layer in (*group.rows, *group.columns)):
        return f"{method.name} does not merge the units of a shared weight"
    if any(loop.layer in group.rows for loop in structure.trace.feedback):
        return f"{method.name} does not merge recurrent units"
    return None


def _targeted(group: Group, most: int, retention: float | None, options: Options) -> Array:
    """Return the widths up to `most` that the planner may choose from, or the one that a `retention` asks for."""
    planned = retention is None and options.planned
    widths = np.arange(1, most + 1)
    step: Array | int = 1
    if group.kind != "heads" and options.round_to:
        step = options.round_to
    elif group.kind != "heads" and planned:
        step = _grid_steps(widths, most)
    widths = widths[((widths % step == 0) & (widths % group.part_count == 0)) | (widths == most)]
    if planned:
        return widths if "narrow" in options.moves else widths[-1:]
    wanted = math.floor((retention or 1) * group.width + 0.5 + 1e-9)  # halves round up
    distances = np.abs(widths - wanted)
    return widths[distances == distances.min()][-1:]


def _grid_steps(widths: Array, most: int) -> Array | int:
    """Return what each width must be a multiple of, to be offered to the planner.

    Kernels compute 8 or 16 channels at once, so the widths between gain nothing. Narrow groups need finer steps to meet
    a budget. Stored plans name these widths, so none may be taken away.
    """
    if most <= 8:
        return 1
    eights_from = 4 if most >= 32 else 32
    return np.select([widths > 128, widths > eights_from, widths > 2], [16, 8, 4], 1)


def _fast_widths(structure: Structure, latency: Latency, asked: Array, multiple: int) -> Array:
    """Return, for each group, the least width from the `asked` one up at which its layers are no slower than they were.

    All groups start whole, and each is cut as far as the cuts so far allow. One cut may pay for another, so this
    repeats until none can go further.
    """
    widths = counts.full_widths(structure)
    while True:
        before = widths.copy()
        for index in np.flatnonzero(asked < widths).tolist():
            candidates = np.arange(asked[index], widths[index], structure.groups[index].part_count)
            candidates = candidates[(candidates % multiple == 0) | (candidates == asked[index])]
            fast = candidates[~latency.is_slower(index, candidates, widths)]
            widths[index] = fast.min(initial=widths[index])
        if (widths == before).all():
            return widths


def spare_units(structure: Structure, widths: Widths) -> Array:
    """Return a mask of the dead units that stay for speed: equally many in each part of a group."""
    spare = np.zeros_like(widths.alive)
    for group, count in zip(structure.groups, widths.live - widths.needed):
        if not count:
            continue
        for part in range(group.part_count):
            dead = group.units[(group.parts == part) & ~widths.alive[group.units]]
            spare[dead[: count // group.part_count]] = True
    return spare
