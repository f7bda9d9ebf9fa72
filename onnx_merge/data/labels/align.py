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
from ..readers import folder
from ..readers.files import parsing
from ..readers.source import Source
from . import ids
from . import load as labels
from .label_file import read_labels
from .load import LabelList


def label(samples: Samples, source: Source, given: Any, data: Any, model_folder: Path | None) -> None:
    """Sets `labels`, `classes` and `label_places`. `given` is what `--labels` says."""
    if _are_subfolders(source, given, data):
        names, samples.classes = folder.classes(Path(data), source.files)
        whole = all(x.isdecimal() and len(x) < 10 for x in names)
        found = LabelList(np.array([int(x) for x in names] if whole else names), f"'{data}'", files=source.files)
        by_file = True
    else:
        found, by_file = _given(source, given)
    if by_file:
        rows = np.repeat(np.arange(len(found.values)), [part.count for part in source.parts])
    else:
        rows = _rows(found, source)
        _note_order(source)
    samples.labels = np.array(found.values[rows[samples.numbers]])
    samples.label_places = found.first_places()
    if found.values.dtype.kind == "U":
        present = np.unique(found.values).tolist()
        samples.classes = samples.classes or present
        numbers = labels.class_numbers(present, model_folder, source.used)
        if numbers:
            samples.labels = np.array(numbers)[np.searchsorted(present, samples.labels)]
            samples.label_places = {str(at): samples.label_places[name] for at, name in zip(numbers, present)}
            samples.classes = []


def count(given: Any) -> int | None:
    """How many labels `--labels` holds, for data that is yet to be read and has none of its own."""
    if given is None:
        return None
    return len(_given(Source(complete=False), given)[0].values)


def _are_subfolders(source: Source, given: Any, data: Any) -> bool:
    if not source.files or not isinstance(given, str | os.PathLike):
        return False
    return str(labels.key(given)).lower() == "folders" or Path(given).resolve() == Path(data).resolve()


def _given(source: Source, given: Any) -> tuple[LabelList, bool]:
    """All the labels, and whether there is one for each file of a folder."""
    if source.labels is not None:
        return source.labels, False
    is_path = isinstance(given, str | os.PathLike)
    if labels.key(given) is not None or (is_path and os.path.isdir(given)):
        other = ", or 'folders' for the names of the subfolders" if source.files else ""
        raise DataError(f"--labels '{given}' names no file, and the data has no columns; give a file of labels{other}")
    if not is_path:
        return labels.of_object(given), False
    path = Path(given)
    if path.suffix.lower() in (".npy", ".npz"):
        return _by_id(labels.of_numpy(path)[1], source, path), False
    return read_labels(path, source, sum(part.rows for part in source.extents) if source.complete else None)


def _by_id(found: LabelList, source: Source, path: Path) -> LabelList:
    """The labels of a .npz file in the data's order, if both have ids."""
    pairs = ids.shared(source.ids, [column for column in found.ids if len(column.cells) == len(found.values)])
    if not pairs:
        return found
    with parsing(path):
        rows = ids.label_rows(pairs, "row")
    source.used.append(ids.note(pairs))
    return replace(found, values=found.values[rows], origin=f"{found.origin}, in the data's order")


def _rows(found: LabelList, source: Source) -> Array:
    """Each sample's row among the labels; or its rows, where a sample is a batch of fixed size."""
    parts = source.extents
    rows = sum(part.rows for part in parts)
    samples = sum(part.count for part in parts)
    each = parts[0].each
    given = len(found.values)
    by_sample = each > 1 and found.values.shape[1:2] == (each,)
    if not source.complete and (each == 1 or by_sample):  # only the samples that have labels were drawn
        return np.arange(given)
    if given == rows:
        starts = np.cumsum([0] + [part.rows for part in parts])
        firsts = np.concatenate([start + each * np.arange(part.count) for start, part in zip(starts, parts)])
        return firsts[:, None] + np.arange(each) if each > 1 else firsts
    if given == samples and (by_sample or all(part.grouped for part in parts)):
        return np.arange(samples)
    held = f"{rows:,} samples" if each == 1 else f"{samples:,} samples in {rows:,} rows"
    if not source.complete:
        held = f"at least {held}"
    header = "; a header must be a word, such as 'label'" if given == rows + 1 else ""
    raise DataError(
        f"{found.origin} holds {given:,} labels, but the data holds {held}; "
        f"give one for each, in the same order{header}"
    )


def _note_order(source: Source) -> None:
    """Sorted order is not everyone's order where the files are numbered without leading zeros."""
    padded = {file: re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.name) for file in source.files}
    for a, b in pairwise(source.files):
        if a.parent == b.parent and padded[a] > padded[b]:
            source.used.append(f"the labels in the files' sorted order, in which '{a.name}' comes before '{b.name}'")
            return
