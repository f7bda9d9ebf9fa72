"""Decides what a model's outputs are, from the graph and from their values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from ..arrays import Array
from ..errors import UsageError
from ..methods import windows
from ..settings import SETTINGS
from . import columns
from .classes import answers, class_shares
from .columns import Columns, Table
from .judge import Reference
from .parts import Part
from .task import Task, Values, padding, probabilities, read


def identify(
    parts: Sequence[Part],
    reference: Reference,
    tabular: bool,
    given: str | None,
    counted: Mapping[Part, Array] | None = None,
) -> Task:
    """The task of a model whose `parts` take the values in `reference`.

    `tabular` models take plain rows of numbers. `given` is the user's word for the task. `counted` holds the classes'
    shares, where they were counted on more samples than these.
    """
    examples = list(reference)
    unnamed = not any(part.link or part.vocabulary for part in parts)
    if given in ("regression", "embedding"):
        parts = [replace(part, link=None) for part in parts]
    task = Task("", [])
    tables: dict[Part, Table] = {}
    for part in parts:
        rows = _rows(part, examples)
        if rows is None:
            task.parts.append(part)
            continue
        table = _table(part, examples, rows)
        own_share = _own_share(part, table, examples, reference)
        if (own_share < 1).mean() > 0.5 and not given:  # a reconstruction, even if a Sigmoid bounds it
            part = replace(part, hedged=part.link is not None)
        elif given not in ("regression", "embedding") and (unnamed or part.vocabulary):
            part = _as_scores(part, rows, tabular, bool(given))
        if part.link and not part.vocabulary and not (own_share < 1).any():
            _note_classes(task, part, rows, counted or {})
        if not part.link or part.hedged:
            tables[part] = table
            apart = given == "regression" or not (given == "embedding" or columns.is_one_vector(table.values, tabular))
            task.columns[part] = _columns(part, table, own_share, apart)
        task.parts.append(part)
    for part in tables:  # the boxes of a detector share a unit, and count only in its confident cells
        if task.confidence(part, examples[0]) is not None and not part.link:
            del task.columns[part]
    if given not in (None, "regression", "embedding") and not any(part.link for part in task.parts):
        raise UsageError(f"--task {given} needs an output with scores, and this model has none")
    return replace(task, name=given or _name(task, tabular))


def _rows(part: Part, examples: Sequence[Values]) -> Array | None:
    """`[cells, channels]`, without padding. None if there are none, or if the number of channels varies."""
    if len({read(part, values).shape[part.axis] for values in examples}) > 1:
        return None
    batches = [windows.rows(read(part, values), part.axis)[padding(part, values).ravel() > 0] for values in examples]
    return np.concatenate(batches) if sum(map(len, batches)) else None


def _table(part: Part, examples: Sequence[Values], rows: Array) -> Table:
    """Of a fixed grid such as `[samples, steps, quantities]`, either axis may hold the unlike units."""
    batches = [read(part, values) for values in examples]
    fixed = not part.dynamic and len({y.shape[1:] for y in batches}) == 1
    if batches[0].ndim == 3 and part.axis != 0 and fixed and rows.size == sum(y.size for y in batches):
        return Table.by_place(batches)
    return Table.by_channel(rows, part.axis, batches[0].ndim)


def _own_share(part: Part, table: Table, examples: Sequence[Values], reference: Reference) -> Array:
    """For each column, the share of its variance that is not copied from an input."""
    first = next(reference.feeds())
    if part.link == "Softmax" or part.vocabulary or not columns.may_copy(read(part, examples[0]).shape, first):
        return np.ones(table.values.shape[1])
    outputs = [read(part, values) for values in examples]
    if part.link:
        outputs = [probabilities(part, y) for y in outputs]
        table = replace(table, values=probabilities(part, table.values))
    return columns.copied_share(table, outputs, list(reference.feeds()), part.axis)


def _columns(part: Part, table: Table, own_share: Array, apart: bool) -> Columns:
    found = columns.scale(table, own_share * table.values.var(0, dtype=float), apart)
    if part.link == "Softmax":  # scores that compete must keep one scale
        return replace(found, weights=np.ones((), np.float32))
    return found


def _as_scores(part: Part, rows: Array, tabular: bool, told: bool) -> Part:
    """A part that no Softmax or Sigmoid follows, with the link that its `rows` suggest, if any.

    `told` means that the user has said that the model gives scores. A guess that may well be wrong is hedged.
    """
    if part.vocabulary:
        return replace(part, link="Softmax", centred=True)
    count = rows.shape[1]
    spreads = rows.std(0, dtype=float)
    alike = spreads.max() < SETTINGS.unlike_scales * np.quantile(spreads, 0.25)
    plausible = part.raw and len(rows) > 1 and alike
    centred = rows - rows.mean(0, dtype=float)
    together = np.square(centred.mean(1)).mean() / (np.square(centred).mean() + 1e-300)
    # Training on classes keeps the sum of the scores nearly constant. Regressed values move on their own or together.
    if plausible and count > 1 and together * count < 0.3:
        return replace(part, link="Softmax")
    if plausible and _look_like_tags(rows):
        if _exclude_each_other(rows):  # trained one against the rest
            return replace(part, link="Softmax")
        return replace(part, link="Sigmoid", hedged=not told)
    if told and count > 1:
        return replace(part, link="Softmax")
    if not plausible or count == 1 or together > 0.5 + 0.5 / count:
        return part
    confidence = softmax(rows, 1).max(1).mean()
    if not tabular and part.cells == 1:
        return replace(part, link="Softmax") if confidence * count**0.5 > 1 or together * count > 10 else part
    varied = np.mean(rows.argmax(1) != rows.mean(0).argmax()) > 0.01
    if confidence > 0.8 and varied and spreads.max() < SETTINGS.most_logit_spread:
        return replace(part, link="Softmax", hedged=True)
    return part


def _look_like_tags(rows: Array) -> bool:
    """Whether values could be the logits of tags or alarms: mostly well below zero, but within reach of it."""
    spread = float(np.median(rows.std(0, dtype=float)))
    if not 1 < spread < SETTINGS.most_logit_spread:
        return False
    often_silent = np.mean(rows.max(1) < 0) > 0.1
    return bool(often_silent and np.mean(rows > 0) < 0.25 and rows.mean() + 4 * spread > 0)


def _exclude_each_other(rows: Array) -> bool:
    """Whether two values are far more seldom positive at once than chance would have it, as with one class a sample.

    Where too few are positive to tell, the largest must stand far out.
    """
    if rows.shape[1] == 1:
        return False
    positives = (rows > 0).sum(1)
    shares = (rows > 0).mean(0)
    pairs = (positives * (positives - 1)).sum() / 2
    by_chance = len(rows) * (shares.sum() ** 2 - np.square(shares).sum()) / 2
    second, first = np.sort(rows, 1)[:, -2:].T
    stands_out = np.median(first - second) > np.median(rows.std(0))
    return bool(pairs <= by_chance / 10 and (by_chance >= 3 or stands_out))


def _note_classes(task: Task, part: Part, rows: Array, counted: Mapping[Part, Array]) -> None:
    """Enter the shares of a part's classes in the `task`, and those that stand out from a background."""
    p = probabilities(replace(part, axis=1), rows)
    task.shares[part] = counted[part] if part in counted else class_shares(part, answers(part, p))
    task.masses[part] = mean = p.mean(0)
    if part.cells > 1 and not part.hedged:
        channels = mean < (0.5 if part.link == "Softmax" else SETTINGS.rare_share)
        if channels.any() and (part.link == "Sigmoid" or mean.max() > 1 - SETTINGS.rare_share):
            task.rare[part] = channels


def _name(task: Task, tabular: bool) -> str:
    parts, rare = task.parts, task.rare
    if any(part.vocabulary for part in parts):
        return "language"
    if rare and (len(rare) < len(parts) or any(p.link == "Sigmoid" and not r.all() for p, r in rare.items())):
        return "detection"
    if scored := [part for part in parts if part.decides]:
        return "segmentation" if all(part.cells > 1 for part in scored) else "classification"
    vectors = [found for found in task.columns.values() if not (found.axes or found.copies)]
    return "embedding" if vectors and not tabular else "regression"
