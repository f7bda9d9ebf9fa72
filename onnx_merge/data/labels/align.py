"""Gives each sample that was drawn its label."""

import os
import re
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays import Array
from ...errors import DataError
from ...runtime.samples import Samples
from ..readers import array_files, folder
from ..readers.file_errors import parsing
from ..readers.source import Source
from . import class_numbers, ids
from .label_file import read_label_file
from .values import LabelList, label_key, labels_from_numpy, labels_from_object

# A subfolder with a longer number for its name is a code, and no class number.
MAX_CLASS_DIGITS = 9
# Numbers in file names are padded to so many digits, so that they sort by size.
PADDED_DIGITS = 20


def attach_labels(samples: Samples, source: Source, labels: Any, data: Any, model_folder: Path | None) -> None:
    """Set `labels`, `classes` and `label_places` on the samples that were drawn from `source`.

    `labels` and `data` are the values of `--labels` and `--data`.
    """
    if _means_subfolders(labels, data, source.files):
        names, samples.classes = folder.subfolder_classes(Path(data), source.files)
        found = _labels_from_subfolders(names, data, source.files)
    else:
        found = _load(labels, source)

    if found.is_per_file:
        label_rows = np.repeat(np.arange(len(found.values)), [part.count for part in source.parts])
    else:
        label_rows = _rows_in_order(found, source)
        source.used += _file_order_notes(source.files)
    samples.labels = np.array(found.values[label_rows[samples.numbers]])
    samples.label_places = found.first_places()

    if found.values.dtype.kind == "U":
        names = np.unique(found.values).tolist()
        numbers = class_numbers.from_config(names, model_folder, source.used)
        if numbers:
            samples.labels = np.array(numbers)[np.searchsorted(names, samples.labels)]
            samples.label_places = {str(number): samples.label_places[name] for number, name in zip(numbers, names)}
            samples.classes = []
        elif not samples.classes:
            samples.classes = names


def count_labels(labels: Any) -> int | None:
    """Return how many labels `--labels` holds, for data that is yet to be read and has none of its own."""
    if labels is None:
        return None
    return len(_load(labels, Source(is_complete=False)).values)


def _means_subfolders(labels: Any, data: Any, files: list[Path]) -> bool:
    """Return whether `--labels` asks for the names of the data folder's subfolders."""
    if not files or not isinstance(labels, str | os.PathLike):
        return False
    return str(label_key(labels)).lower() == "folders" or Path(labels).resolve() == Path(data).resolve()


def _labels_from_subfolders(names: list[str], data: Any, files: list[Path]) -> LabelList:
    """Return the name of each file's subfolder as its label: as a number, if all names are numbers."""
    if all(name.isdecimal() and len(name) <= MAX_CLASS_DIGITS for name in names):
        values = np.array([int(name) for name in names])
    else:
        values = np.array(names)
    return LabelList(values, f"'{data}'", files=files, is_per_file=True)


def _load(labels: Any, source: Source) -> LabelList:
    """Return all the labels, in the data's order: those that the data holds itself, or those of a file or an object."""
    if source.labels is not None:
        return source.labels
    is_path = isinstance(labels, str | os.PathLike)
    if label_key(labels) is not None or (is_path and os.path.isdir(labels)):
        remedy = "give a file of labels"
        if source.files:
            remedy += ", or 'folders' for the names of the subfolders"
        raise DataError(f"--labels '{labels}' names no file, and the data has no columns; {remedy}")
    if not is_path:
        return labels_from_object(labels)
    path = Path(labels)
    if path.suffix.lower() in array_files.SUFFIXES:
        return _reorder_by_id(labels_from_numpy(path), source, path)
    return read_label_file(path, source)


def _reorder_by_id(labels: LabelList, source: Source, path: Path) -> LabelList:
    """Return the labels of the .npz file at `path` in the data's order, if both have ids."""
    id_columns = [column for column in labels.ids if len(column.cells) == len(labels.values)]
    shared_ids = ids.find_shared(source.ids, id_columns)
    if not shared_ids:
        return labels
    with parsing(path):
        rows = ids.match_rows(shared_ids, "row")
    source.used.append(ids.matching_note(shared_ids))
    return replace(labels, values=labels.values[rows], origin=f"{labels.origin}, in the data's order")


def _rows_in_order(labels: LabelList, source: Source) -> Array:
    """Return each sample's row among labels that are in the data's order.

    The result is [samples], or [samples, batch size] where a sample is a batch of fixed size and each of its rows has
    a label. Raises DataError if the count of labels fits neither.
    """
    extents = source.extents
    row_count = source.row_count
    sample_count = source.sample_count
    batch_size = extents[0].batch_size
    label_count = len(labels.values)
    labels_are_batched = batch_size > 1 and labels.values.shape[1:2] == (batch_size,)

    if not source.is_complete and (batch_size == 1 or labels_are_batched):
        return np.arange(label_count)  # Only the samples that have labels were drawn.
    if label_count == row_count:
        starts = np.cumsum([0] + [extent.rows for extent in extents])
        first_rows = np.concatenate(
            [start + batch_size * np.arange(extent.count) for start, extent in zip(starts, extents)]
        )
        return first_rows[:, None] + np.arange(batch_size) if batch_size > 1 else first_rows
    if label_count == sample_count and (labels_are_batched or all(extent.is_batched for extent in extents)):
        return np.arange(sample_count)

    held = f"{row_count:,} samples" if batch_size == 1 else f"{sample_count:,} samples in {row_count:,} rows"
    if not source.is_complete:
        held = f"at least {held}"
    remedy = "give one for each, in the same order"
    if label_count == row_count + 1:
        remedy += "; a header must be a word, such as 'label'"
    raise DataError(f"{labels.origin} holds {label_count:,} labels, but the data holds {held}; {remedy}")


def _file_order_notes(files: list[Path]) -> list[str]:
    """Return a note for the summary if the sorted files are out of numerical order, as "10.png" before "2.png" is."""
    padded = {file: re.sub(r"\d+", lambda digits: digits[0].zfill(PADDED_DIGITS), file.name) for file in files}
    for earlier, later in pairwise(files):
        if earlier.parent == later.parent and padded[earlier] > padded[later]:
            return [f"the labels in the files' sorted order, in which '{earlier.name}' comes before '{later.name}'"]
    return []
