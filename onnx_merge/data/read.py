"""Reads calibration inputs from files, folders and Python objects. Nothing is unpickled."""

import os
import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ..arrays import Lazy, Shelf
from ..errors import DataError, one_line
from . import images
from .fit import block
from .inputs import Input
from .samples import Block, Samples
from .table import read_table

FEED_BYTES_IN_MEMORY = 2**28


def read(data: Any, inputs: list[Input], limit: int, rng: np.random.Generator, pixels: images.Scaling) -> Samples:
    """At most `limit` samples in random order, all checked. An iterable is read only as far as the limit."""
    if isinstance(data, str | os.PathLike):
        blocks = list(_from_path(Path(data), inputs, limit, rng, pixels))
    elif isinstance(data, Mapping) or hasattr(data, "__array__") or _is_nested_numbers(data):
        blocks = [block(_sources(data), inputs, "the data", whole_feed=False)]
    elif hasattr(data, "get_next") or isinstance(data, Iterable):
        feeds = iter(data.get_next, None) if hasattr(data, "get_next") else data
        blocks = list(_from_feeds(((f"feed {n}", _sources(feed)) for n, feed in enumerate(feeds)), inputs, limit))
    else:
        raise DataError(f"data must be a path, an array, a dict of arrays or an iterable of feeds, not {type(data)}")
    if not blocks:
        raise DataError("the data holds no samples; an iterator or a reader may have been used up")
    ends = np.cumsum([found.count for found in blocks])
    chosen = rng.choice(ends[-1], min(limit, ends[-1]), replace=False)
    owners = np.searchsorted(ends, chosen, side="right")
    return Samples((blocks[at], int(row - ends[at]) + blocks[at].count) for at, row in zip(owners, chosen))


def _is_nested_numbers(data: Any) -> bool:
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return isinstance(data, int | float)


def _sources(feed: Any) -> dict[str, Lazy]:
    try:
        return {
            name: Lazy.of(np.asarray(x)) for name, x in (feed.items() if isinstance(feed, Mapping) else [("", feed)])
        }
    except ValueError as error:
        raise DataError(f"a feed must be an array or a dict of arrays, without labels: {one_line(error)}") from error


def _from_feeds(feeds: Iterable[tuple[str, dict[str, Lazy]]], inputs: list[Input], limit: int) -> Iterator[Block]:
    shelf, total = Shelf(FEED_BYTES_IN_MEMORY), 0
    for origin, feed in feeds:
        # Copies, since a loader may fill the same buffer for every feed.
        held = {name: shelf.keep(np.array(x.read())) for name, x in feed.items()}
        yield (found := block(held, inputs, origin, whole_feed=True))
        if (total := total + found.count) >= limit:
            return


def _from_path(
    path: Path, inputs: list[Input], limit: int, rng: np.random.Generator, pixels: images.Scaling
) -> Iterator[Block]:
    if not path.is_dir():
        yield block(_file(path, inputs), inputs, f"'{path}'", whole_feed=False)
        return
    with _reading(path):
        entries = sorted(entry for entry in path.iterdir() if not entry.name.startswith("."))
    feeds = [e for e in entries if e.suffix.lower() in (".npy", ".npz") or re.fullmatch(r"test_data_set_\d+", e.name)]
    files = feeds or images.find(path)
    if not files:
        raise DataError(f"the folder '{path}' holds no .npy or .npz files, test_data_set_N folders or images")
    shuffled = (files[at] for at in rng.permutation(len(files)))
    found = ((f"'{f}'", _file(f, inputs) if feeds else _sources(images.load(f, inputs, pixels))) for f in shuffled)
    yield from _from_feeds(found, inputs, limit)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot read '{path}': {error.strerror or one_line(error)}") from error
    except (
        *(ValueError, EOFError, SyntaxError, TypeError, LookupError, RuntimeError, MemoryError, OverflowError),
        *(tokenize.TokenError, zipfile.BadZipFile, zlib.error, DecodeError, onnx.checker.ValidationError),
    ) as error:
        pickled = "pickle" in str(error) or "Python objects" in str(error)
        cause = (
            "it is no numpy file, or holds Python objects, which are never unpickled" if pickled else one_line(error)
        )
        raise DataError(f"cannot read '{path}': {cause}") from error


def _file(path: Path, inputs: list[Input]) -> dict[str, Lazy]:
    suffix = path.suffix.lower()
    with _reading(path):
        if path.is_dir():
            tensors = [onnx.load_tensor(f) for at in range(len(inputs)) if (f := path / f"input_{at}.pb").exists()]
            names = {spec.name for spec in inputs}
            return {
                t.name if t.name in names else spec.name: Lazy.of(onnx.numpy_helper.to_array(t, str(path.absolute())))
                for t, spec in zip(tensors, inputs)
            }
        if suffix in (".csv", ".tsv", ".txt"):
            return _sources(read_table(path, inputs))
        if suffix not in (".npy", ".npz"):
            path.stat()
            raise DataError(f"cannot read '{path}': --data takes a .npy, .npz or .csv file, or a folder")
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):  # opened anew for each read, so that the memory map does not stay resident
            return {"": Lazy(loaded.shape, loaded.dtype, partial(np.load, path, mmap_mode="r"))}
        with loaded:
            wanted = {spec.name for spec in inputs} & set(loaded.files)
            return {name: Lazy.of(np.asarray(loaded[name])) for name in loaded.files if name in wanted or not wanted}
