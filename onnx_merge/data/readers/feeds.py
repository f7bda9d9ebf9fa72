"""Data that comes feed by feed, from an iterable or a folder. The samples are drawn evenly from it."""

import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays import Lazy
from ...errors import CallerError, DataError, callers, one_line
from ...graph.core.inputs import Input
from ...options import DataOptions
from . import files, folder, images
from .fit import Extent, block
from .preprocessor import recipe
from .reservoir import Reservoir
from .source import Source

# An iterable may be endless. Once it has given enough samples, it is left at the first of these.
MOST_FEEDS = 100_000
MOST_SAMPLES = 1_000_000
MOST_BYTES = 2**32
FEEDS_PAST_LABELS = 100  # if it ends within so many, the labels were meant for all of it, and must be as many


def named(feed: Any) -> dict[str, Lazy]:
    try:
        return {
            name: Lazy.of(np.asarray(x)) for name, x in (feed.items() if isinstance(feed, Mapping) else [("", feed)])
        }
    except ValueError as error:
        raise DataError(f"a feed must be an array or a dict of arrays, without labels: {one_line(error)}") from error
    except Exception as error:  # from the object's own `__array__` or `items`
        raise CallerError from error


def from_iterable(data: Any, inputs: list[Input], limit: int, rng: np.random.Generator, labels: int | None) -> Source:
    """At least `limit` samples, if there are so many, drawn from as much of `data` as may be read.

    A list is read to its end. Any other iterable is read as far as its `labels` go, or else to our own bounds.
    """
    feeds = _numbered(_drawn(data) if hasattr(data, "get_next") else callers(iter, data))
    reservoir = Reservoir(inputs, limit, rng.spawn(1)[0])
    if isinstance(data, list | tuple):
        for origin, feed in feeds:
            reservoir.add(feed, origin)
        return Source(reservoir.parts)
    past_labels = 0
    for origin, feed in feeds:
        if labels is not None and reservoir.count >= labels:
            past_labels += 1
        if past_labels > FEEDS_PAST_LABELS or (labels is None and _has_read_enough(reservoir, limit)):
            break
        reservoir.add(feed, origin, most=labels)
    else:
        return Source(reservoir.parts)
    if labels is None:
        note = f"all after the first {reservoir.count:,} samples (an iterable may be endless; shuffle a longer one)"
    elif labels < limit:
        raise DataError(
            f"there are {labels:,} labels, but the data holds at least {reservoir.count:,} samples; "
            "give one for each, in the same order"
        )
    else:
        note = f"all after the first {labels:,} samples (they have no labels)"
    return Source(reservoir.parts, complete=False, skipped=[note])


def from_folder(
    options: DataOptions, inputs: list[Input], limit: int, rng: np.random.Generator, model_folder: Path | None
) -> Source:
    """At least `limit` samples, if there are so many, from the feeds or else the images of `options.data`."""
    source = Source()
    feeds, pictures = _contents(options, inputs, source.skipped)
    source.files = feeds or pictures
    shuffled = [source.files[at] for at in rng.permutation(len(source.files))]
    reservoir = Reservoir(inputs, limit, rng.spawn(1)[0])
    if feeds:
        for file in shuffled:
            reservoir.add(files.arrays(file, inputs), f"'{file}'")
            # A label's place depends on the sizes of all files before it.
            if options.labels is None and _has_read_enough(reservoir, limit):
                break
    else:
        how = recipe(options, model_folder, images.fixed_size(inputs), source.used)
        for file in shuffled[:limit]:
            reservoir.add(named(images.load(file, inputs, how)), f"'{file}'")
    parts = dict(zip(shuffled, reservoir.parts))
    source.parts = [parts.get(file, Extent()) for file in source.files]
    return source


def _contents(options: DataOptions, inputs: list[Input], skipped: list[str]) -> tuple[list[Path], list[Path]]:
    """A folder's feeds and its images. What will not be read goes in `skipped`."""
    path = Path(options.data)
    feeds, pictures, others = folder.contents(path)
    if isinstance(options.labels, str | os.PathLike):
        own = Path(options.labels).resolve()
        feeds = [file for file in feeds if file.resolve() != own]
        others = [file for file in others if file.resolve() != own]
    if pictures and not any(_fits(file, inputs) for file in feeds):  # they are labels, say
        others = feeds + others
        feeds = []
    if not feeds and not pictures:
        raise DataError(f"the folder '{path}' holds no .npy or .npz files, test_data_set_N folders or images")
    if feeds:
        others += pictures
    if others:
        more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
        skipped.append(f"'{others[0]}'{more} (not among the folder's {'feeds' if feeds else 'images'})")
    return feeds, pictures


def _has_read_enough(reservoir: Reservoir, limit: int) -> bool:
    is_long = len(reservoir.parts) >= MOST_FEEDS or reservoir.count >= MOST_SAMPLES or reservoir.bytes >= MOST_BYTES
    return is_long and reservoir.count >= limit


def _drawn(reader: Any) -> Iterator[Any]:
    while (feed := reader.get_next()) is not None:  # `iter(f, None)` would compare an array with None
        yield feed


def _numbered(feeds: Iterator[Any]) -> Iterator[tuple[str, dict[str, Lazy]]]:
    for number in itertools.count():
        if (feed := callers(next, feeds, feeds)) is feeds:
            return
        yield f"feed {number}", named(feed)


def _fits(file: Path, inputs: list[Input]) -> bool:
    with suppress(DataError):
        return bool(block(files.arrays(file, inputs), inputs, "", whole_feed=True))
    return False
