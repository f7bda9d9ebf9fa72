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
from .. import outliers
from ..labels import align, ids
from ..labels import load as labels
from ..tables.table import read_table
from . import feeds, files, text
from .encode import encode
from .fit import Rows, block
from .source import Source

MOST_NAMED = 5  # of the samples that are left out


def read(options: DataOptions, inputs: list[Input], rng: np.random.Generator, folder: Path | None = None) -> Samples:
    """At most `options.samples` samples in random order, all checked. `folder` is the model's."""
    limit = options.samples or SETTINGS.samples
    source = _source(options, inputs, limit, rng, folder)
    samples, numbers = _draw(source, limit, rng)
    odd = _outliers(samples, numbers, inputs)
    source.skipped += list(odd.values())[:MOST_NAMED]
    if len(odd) > MOST_NAMED:
        source.skipped.append(f"{len(odd) - MOST_NAMED:,} more such samples")
    kept = [at for at in range(len(samples)) if at not in odd]
    if not kept:
        raise DataError(f"every sample holds a stray value, such as {next(iter(odd.values()))}; fill those in")
    samples = samples[kept]
    samples.found = sum(part.count for part in source.parts)
    samples.numbers = numbers[kept].tolist()
    if options.labels is not None:
        align.label(samples, source, options.labels, options.data, folder)
    samples.skipped, samples.used = source.skipped, source.used
    return samples


def _draw(source: Source, limit: int, rng: np.random.Generator) -> tuple[Samples, Array]:
    """At most `limit` of the samples that can be read, and the position of each in the source."""
    held = [(at, part) for at, part in enumerate(source.parts) if isinstance(part, Rows)]
    if not held:
        raise DataError("the data holds no samples; an iterator or a reader may have been used up")
    readable = [part.readable for _, part in held]
    ends = np.cumsum([len(rows) for rows in readable])
    chosen = rng.choice(ends[-1], min(limit, ends[-1]), replace=False)
    owners = np.searchsorted(ends, chosen, side="right")
    rows = np.concatenate(readable)[chosen]
    samples = Samples((held[owner][1], int(row)) for owner, row in zip(owners, rows))
    starts = np.cumsum([0] + [part.count for part in source.parts])
    return samples, starts[[held[owner][0] for owner in owners]] + rows


def _source(
    options: DataOptions, inputs: list[Input], limit: int, rng: np.random.Generator, folder: Path | None
) -> Source:
    data, source, key = options.data, Source(), labels.key(options.labels)
    if tokenizer := text.tokenizer_for(options, inputs, folder, source.used):
        source.parts = encode(text.read_texts(options, source), tokenizer, inputs, limit, rng, folder)
    elif isinstance(data, str | os.PathLike) and os.path.isdir(data):
        return feeds.from_folder(options, inputs, limit, rng, folder)
    elif isinstance(data, str | os.PathLike):
        if (path := Path(data)).suffix.lower() in files.TABLES:
            arrays = feeds.named(read_table(path, inputs, key, source))
        else:
            if key is not None and path.suffix.lower() == ".npz":
                key, source.labels = labels.of_numpy(path, key)
            elif options.labels is not None and path.suffix.lower() == ".npz":
                with files.reading(path), np.load(path, allow_pickle=False) as archive:
                    source.ids = ids.of_arrays(archive)
            arrays = files.arrays(path, inputs, but=key)
        source.parts = [block(arrays, inputs, f"'{path}'", whole_feed=False)]
    elif isinstance(data, Mapping) or hasattr(data, "__array__") or _is_nested_numbers(data):
        if key is not None and isinstance(data, Mapping):
            source.labels = labels.of_object(data[key := labels.pick(data, key, "the data")])
            data = {name: x for name, x in data.items() if name != key}
        source.parts = [block(feeds.named(data), inputs, "the data", whole_feed=False)]
        if isinstance(data, Mapping):
            source.ids = ids.of_arrays(data)
    elif hasattr(data, "get_next") or (isinstance(data, Iterable) and not isinstance(data, bytes)):
        return feeds.from_iterable(data, inputs, limit, rng, align.count(options.labels))
    else:
        raise DataError(f"data must be a path, an array, a dict of arrays or an iterable of feeds, not {type(data)}")
    return source


def _outliers(samples: Samples, numbers: Array, inputs: list[Input]) -> dict[int, str]:
    """A phrase for each, in the source's order. Ids have no scale, and a mask may be -10000 on purpose."""
    found = {}
    for spec in inputs:
        if spec.dtype.kind == "f" and "mask" not in spec.name.lower():
            for at, cell in outliers.find(samples, spec.name).items():
                owner, row = samples.items[at]
                place = " of ".join([f"row {row + 1}"] * (owner.count > 1) + [owner.origin] * bool(owner.origin))
                which = f" of '{spec.name}'" * (len(inputs) > 1)
                found[at] = f"{place} ({cell}{which} is far outside the other rows)"
    return dict(sorted(found.items(), key=lambda pair: numbers[pair[0]]))


def _is_nested_numbers(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return isinstance(data, int | float)
