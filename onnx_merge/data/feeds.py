"""Data that comes feed by feed, from an iterable or a folder. It is read only as far as the limit."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Lazy, Store
from ..errors import CallerError, DataError, callers, one_line
from ..graph.inputs import Input
from ..options import Options
from . import files, folder, images
from .fit import Extent, Rows, block
from .preprocessor import recipe
from .source import Source


def named(feed: Any) -> dict[str, Lazy]:
    try:
        return {
            name: Lazy.of(np.asarray(x)) for name, x in (feed.items() if isinstance(feed, Mapping) else [("", feed)])
        }
    except ValueError as error:
        raise DataError(f"a feed must be an array or a dict of arrays, without labels: {one_line(error)}") from error
    except Exception as error:  # from the object's own `__array__` or `items`
        raise CallerError from error


def from_iterable(data: Any, inputs: list[Input], limit: int, count_all: bool) -> Source:
    """With `count_all`, the rest of a list is measured too."""
    feeds = _numbered(_drawn(data) if hasattr(data, "get_next") else callers(iter, data))
    parts: list[Rows | Extent] = list(_blocks(feeds, inputs, limit))
    if count_all and isinstance(data, list | tuple):
        return Source(parts + [block(feed, inputs, origin, whole_feed=True).extent for origin, feed in feeds])
    return Source(parts, complete=sum(part.count for part in parts) < limit)


def from_folder(
    options: Options, inputs: list[Input], limit: int, rng: np.random.Generator, model_folder: Path | None
) -> Source:
    path, source = Path(options.data), Source()
    feeds, pictures, others = folder.contents(path)
    if isinstance(options.labels, str | os.PathLike):
        own = Path(options.labels).resolve()
        feeds, others = ([file for file in found if file.resolve() != own] for found in (feeds, others))
    if pictures and not any(_fits(file, inputs) for file in feeds):  # they are labels, say
        feeds, others = [], feeds + others
    if not (found := feeds or pictures):
        raise DataError(f"the folder '{path}' holds no .npy or .npz files, test_data_set_N folders or images")
    if others := others + pictures * bool(feeds):
        more = f" and {len(others) - 1:,} more" * (len(others) > 1)
        source.skipped.append(f"'{others[0]}'{more} (not among the folder's {'feeds' if feeds else 'images'})")
    how = None if feeds else recipe(options, model_folder, images.fixed_size(inputs), source.used)
    shuffled = [found[at] for at in rng.permutation(len(found))]
    loaded = ((f"'{f}'", named(images.load(f, inputs, how)) if how else files.arrays(f, inputs)) for f in shuffled)
    parts: dict[Path, Rows | Extent] = dict(zip(shuffled, _blocks(loaded, inputs, limit)))
    if feeds and options.labels is not None:  # a label's place depends on the sizes of all files before it
        parts |= {f: block(files.arrays(f, inputs), inputs, f"'{f}'", True).extent for f in found if f not in parts}
    source.files, source.parts = found, [parts.get(file, Extent()) for file in found]
    return source


def _drawn(reader: Any) -> Iterator[Any]:
    while (feed := reader.get_next()) is not None:  # `iter(f, None)` would compare an array with None
        yield feed


def _numbered(feeds: Iterator[Any]) -> Iterator[tuple[str, dict[str, Lazy]]]:
    for number in itertools.count():
        if (feed := callers(next, feeds, feeds)) is feeds:
            return
        yield f"feed {number}", named(feed)


def _blocks(feeds: Iterable[tuple[str, dict[str, Lazy]]], inputs: list[Input], limit: int) -> Iterator[Rows]:
    store, total = Store(), 0
    for origin, feed in feeds:
        # Copies, since a loader may fill the same buffer for every feed.
        held = {name: store.keep(np.array(x.read())) for name, x in feed.items()}
        yield (found := block(held, inputs, origin, whole_feed=True))
        if (total := total + found.count) >= limit:
            return


def _fits(file: Path, inputs: list[Input]) -> bool:
    with suppress(DataError):
        return bool(block(files.arrays(file, inputs), inputs, "", whole_feed=True))
    return False
