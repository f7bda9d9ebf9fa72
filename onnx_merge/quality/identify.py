"""Decides what a model's outputs are, from the graph and from their values."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..arrays import Array
from ..errors import UsageError
from ..methods import windows
from ..settings import SETTINGS
from . import columns
from .classes import answers, class_shares
from .columns import Columns, OutputTable
from .links import with_guessed_link
from .parts import Part
from .reference import Reference
from .task import Task, Values, padding, probabilities, read

TASKS_WITHOUT_SCORES = ("regression", "embedding")


def identify(
    parts: Sequence[Part],
    reference: Reference,
    tabular: bool,
    given: str | None,
    counted: Mapping[Part, Array] | None = None,
) -> Task:
    """Return the task of a model whose `parts` take the values in `reference`.

    `tabular` models take plain rows of numbers. `given` is the user's `--task`, if any. `counted` holds the classes'
    shares, where they were counted on more samples than these.
    """
    batches = list(reference)
    graph_shows_scores = any(part.link or part.vocabulary for part in parts)
    may_have_scores = given not in TASKS_WITHOUT_SCORES
    if not may_have_scores:
        parts = [replace(part, link=None) for part in parts]

    task = Task("", [])
    for part in parts:
        rows = _rows(part, batches)
        if rows is None:
            task.parts.append(part)
            continue
        table = _table(part, batches, rows)
        own_share = _own_share(part, table, batches, reference)
        is_copied = own_share < 1
        if is_copied.mean() > 0.5 and not given:  # a reconstruction, even if a Sigmoid bounds it
            part = replace(part, hedged=part.link is not None)
        elif may_have_scores and (part.vocabulary or not graph_shows_scores):
            part = with_guessed_link(part, rows, tabular, told=bool(given))
        if part.link and not part.vocabulary and not is_copied.any():
            _add_classes(task, part, rows, counted or {})
        if not part.link or part.hedged:
            task.columns[part] = _columns(part, table, own_share, _are_judged_apart(table, tabular, given))
        task.parts.append(part)

    for part in list(task.columns):  # the boxes of a detector share a unit, and count only in its confident cells
        if not part.link and task.confidence(part, batches[0]) is not None:
            del task.columns[part]
    if given is not None and may_have_scores and not any(part.link for part in task.parts):
        raise UsageError(f"--task {given} needs an output with scores, and this model has none")
    return replace(task, name=given or _task_name(task, tabular))


def _rows(part: Part, batches: Sequence[Values]) -> Array | None:
    """Return a part's values as `[cells, channels]` without padding, or None if it has no cells or varying channels."""
    channel_counts = {read(part, values).shape[part.axis] for values in batches}
    if len(channel_counts) > 1:
        return None
    real_rows = []
    for values in batches:
        is_real = padding(part, values).ravel() > 0
        real_rows.append(windows.rows(read(part, values), part.axis)[is_real])
    if not any(len(rows) for rows in real_rows):
        return None
    return np.concatenate(real_rows)


def _table(part: Part, batches: Sequence[Values], rows: Array) -> OutputTable:
    """Arrange a part's values in columns, usually one for each channel.

    In a fixed grid such as `[samples, steps, quantities]`, either axis may hold unlike units. There each place
    is a column.
    """
    outputs = [read(part, values) for values in batches]
    rank = outputs[0].ndim
    has_fixed_shape = not part.dynamic and len({y.shape[1:] for y in outputs}) == 1
    has_padding = rows.size != sum(y.size for y in outputs)
    if rank == 3 and part.axis != 0 and has_fixed_shape and not has_padding:
        return OutputTable.by_place(outputs)
    return OutputTable.by_channel(rows, part.axis, rank)


def _own_share(part: Part, table: OutputTable, batches: Sequence[Values], reference: Reference) -> Array:
    """Return the share `[columns]` of each column's variance that is not copied from an input."""
    first_feed = next(reference.feeds())
    if part.link == "Softmax" or part.vocabulary or not columns.may_copy(read(part, batches[0]).shape, first_feed):
        return np.ones(table.values.shape[1])
    outputs = [read(part, values) for values in batches]
    if part.link:
        outputs = [probabilities(part, y) for y in outputs]
        table = replace(table, values=probabilities(part, table.values))
    return columns.uncopied_share(table, outputs, list(reference.feeds()), part.axis)


def _are_judged_apart(table: OutputTable, tabular: bool, given: str | None) -> bool:
    """Tell whether each column is a quantity with a scale of its own, and not a coordinate of one vector."""
    if given == "regression":
        return True
    if given == "embedding":
        return False
    return not columns.is_one_vector(table.values, tabular)


def _columns(part: Part, table: OutputTable, own_share: Array, apart: bool) -> Columns:
    """Return the scales of a part that is, or may be, plain numbers."""
    scales = columns.scale(table, own_share, apart)
    if part.link == "Softmax":  # scores that compete must keep one scale
        return replace(scales, weights=np.ones((), np.float32))
    return scales


def _add_classes(task: Task, part: Part, rows: Array, counted: Mapping[Part, Array]) -> None:
    """Enter in the `task` how common a part's classes are, and which of them stand out from a background."""
    p = probabilities(replace(part, axis=1), rows)
    masses = p.mean(0)
    task.shares[part] = counted[part] if part in counted else class_shares(part, answers(part, p))
    task.masses[part] = masses
    if part.cells <= 1 or part.hedged:
        return
    if part.link == "Softmax":  # the background is a class, which takes nearly all the probability
        foreground = masses < 0.5
        has_background = masses.max() > 1 - SETTINGS.rare_share
    else:  # the background is where a sigmoid says no
        foreground = masses < SETTINGS.rare_share
        has_background = True
    if has_background and foreground.any():
        task.rare[part] = foreground


def _task_name(task: Task, tabular: bool) -> str:
    """Name the task from what is known of its parts."""
    if any(part.vocabulary for part in task.parts):
        return "language"
    if _is_detector(task):
        return "detection"
    scored = [part for part in task.parts if part.decides]
    if scored:
        return "segmentation" if all(part.cells > 1 for part in scored) else "classification"
    has_vector = any(not scales.axes and not scales.copies for scales in task.columns.values())
    return "embedding" if has_vector and not tabular else "regression"


def _is_detector(task: Task) -> bool:
    """Tell whether scores of a sparse foreground come with other values, such as boxes, as a mask's would not."""
    if not task.rare:
        return False
    has_other_parts = len(task.rare) < len(task.parts)
    has_other_channels = any(part.link == "Sigmoid" and not foreground.all() for part, foreground in task.rare.items())
    return has_other_parts or has_other_channels
