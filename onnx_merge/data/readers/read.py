"""Draws the calibration samples from files, folders and Python objects."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays import Array
from ...errors import DataError
from ...graph.core.inputs import Input
from ...options import DataOptions
from ...runtime.samples import Samples
from ...settings import SETTINGS
from .. import outliers, tokens
from ..labels.align import attach_labels, count_labels
from ..labels.ids import id_columns
from ..labels.values import find_key, label_key, labels_from_numpy, labels_from_object
from ..tables import csv_file
from ..tables.numeric_table import read_numeric_table
from .array_files import load_arrays
from .file_errors import reading
from .folder_samples import read_folder
from .input_shapes import DataBlock, as_named_arrays, fit_to_inputs
from .iterables import read_iterable
from .preprocessor_config import ImageOverrides
from .source import Source
from .text import find_tokenizer, read_texts
from .tokenization import tokenize

# The summary names so many of the outliers that are left out, and counts the rest.
MAX_NAMED_OUTLIERS = 5


def read(options: DataOptions, inputs: list[Input], rng: np.random.Generator, folder: Path | None = None) -> Samples:
    """Return at most `options.samples` samples for the model's `inputs`, in random order and with their labels.

    `folder` is the model's, where its sidecar files are looked for. Samples that hold a missing-value code are left
    out. Raises DataError if the data cannot be read or does not fit.
    """
    limit = options.samples or SETTINGS.samples
    source = _read_source(options, inputs, limit, rng, folder)
    samples, numbers = _draw(source, limit, rng)

    outlier_notes = _describe_outliers(samples, numbers, inputs)
    notes = list(outlier_notes.values())
    kept = [index for index in range(len(samples)) if index not in outlier_notes]
    if not kept:
        raise DataError(f"every sample holds a stray value, such as {notes[0]}; fill those in")
    source.skipped += notes[:MAX_NAMED_OUTLIERS]
    if len(notes) > MAX_NAMED_OUTLIERS:
        source.skipped.append(f"{len(notes) - MAX_NAMED_OUTLIERS:,} more such samples")

    samples = samples[kept]
    samples.found = source.sample_count
    samples.numbers = numbers[kept].tolist()
    if options.labels is not None:
        attach_labels(samples, source, options.labels, options.data, folder)
    samples.skipped = source.skipped
    samples.used = source.used
    return samples


def _read_source(
    options: DataOptions, inputs: list[Input], limit: int, rng: np.random.Generator, model_folder: Path | None
) -> Source:
    """Hand the data to the reader for its kind, with the options that this reader uses."""
    data = options.data
    labels = options.labels
    used: list[str] = []
    if options.tokenizer is None:
        tokenizer = find_tokenizer(data, options.text, inputs, model_folder, used)
    else:
        tokenizer = tokens.tokenizer_file(options.tokenizer)
    if tokenizer:
        source = Source(used=used)
        texts = read_texts(data, options.text, label_key(labels), source)
        source.parts = tokenize(texts, tokenizer, inputs, limit, rng, model_folder)
        return source

    if isinstance(data, str | os.PathLike):
        if not os.path.isdir(data):
            return _read_file(Path(data), labels, inputs)
        overrides = ImageOverrides(options.image_mean, options.image_std)
        return read_folder(Path(data), labels, inputs, limit, rng, model_folder, overrides)
    if isinstance(data, Mapping) or hasattr(data, "__array__") or _is_nested_numbers(data):
        return _read_arrays(data, label_key(labels), inputs)
    if hasattr(data, "get_next") or (isinstance(data, Iterable) and not isinstance(data, bytes)):
        return read_iterable(data, inputs, limit, rng, count_labels(labels))
    raise DataError(f"data must be a path, an array, a dict of arrays or an iterable of feeds, not {type(data)}")


def _read_file(path: Path, labels: Any, inputs: list[Input]) -> Source:
    """Read a table of numbers, or a .npy or .npz file. `labels` is the value of `--labels`."""
    source = Source()
    key = label_key(labels)
    suffix = path.suffix.lower()
    if suffix in csv_file.SUFFIXES:
        arrays = as_named_arrays(read_numeric_table(path, inputs, key, source))
    else:
        if suffix == ".npz" and key is not None:
            source.labels = labels_from_numpy(path, key)
            key = source.labels.key
        elif suffix == ".npz" and labels is not None:
            with reading(path), np.load(path, allow_pickle=False) as archive:
                source.ids = id_columns(archive)
        arrays = load_arrays(path, inputs, label_key=key)
    source.parts = [fit_to_inputs(arrays, inputs, f"'{path}'", is_feed=False)]
    return source


def _read_arrays(data: Any, label: str | None, inputs: list[Input]) -> Source:
    """Read an array, or a dict of arrays in which `label` may be the key of the labels."""
    source = Source()
    if label is not None and isinstance(data, Mapping):
        key = find_key(data, label, "the data")
        source.labels = labels_from_object(data[key])
        data = {name: array for name, array in data.items() if name != key}
    source.parts = [fit_to_inputs(as_named_arrays(data), inputs, "the data", is_feed=False)]
    if isinstance(data, Mapping):
        source.ids = id_columns(data)
    return source


def _is_nested_numbers(data: Any) -> bool:
    """Return whether the data is an array written as lists of Python numbers, and not a list of feeds."""
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return isinstance(data, int | float)


def _draw(source: Source, limit: int, rng: np.random.Generator) -> tuple[Samples, Array]:
    """Return at most `limit` of the samples that can be read, and the position of each in the source."""
    blocks = []
    block_starts = []  # The position in the source of each block's first sample.
    start = 0
    for part in source.parts:
        if isinstance(part, DataBlock):
            blocks.append(part)
            block_starts.append(start)
        start += part.count
    if not blocks:
        raise DataError("the data holds no samples; an iterator or a reader may have been used up")

    readable = [block.readable for block in blocks]
    ends = np.cumsum([len(rows) for rows in readable])
    total = ends[-1]
    chosen = rng.choice(total, min(limit, total), replace=False)
    block_indices = np.searchsorted(ends, chosen, side="right")
    rows = np.concatenate(readable)[chosen]
    samples = Samples((blocks[index], int(row)) for index, row in zip(block_indices, rows))
    return samples, np.array(block_starts)[block_indices] + rows


def _describe_outliers(samples: Samples, numbers: Array, inputs: list[Input]) -> dict[int, str]:
    """Return a note for each outlier by its index among the samples, in the order of their `numbers` in the source."""
    notes = {}
    for spec in inputs:
        # Ids have no scale, and a mask may be -10000 on purpose.
        if spec.dtype.kind != "f" or "mask" in spec.name.lower():
            continue
        for index, value in outliers.find(samples, spec.name).items():
            block, row = samples.items[index]
            place = []
            if block.count > 1:
                place.append(f"row {row + 1}")
            if block.origin:
                place.append(block.origin)
            culprit = f"{value} of '{spec.name}'" if len(inputs) > 1 else value
            notes[index] = f"{' of '.join(place)} ({culprit} is far outside the other rows)"
    return {index: notes[index] for index in sorted(notes, key=lambda index: numbers[index])}
