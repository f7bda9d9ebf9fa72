"""Reads calibration inputs from files, folders and Python objects. Nothing is unpickled."""

import itertools
import os
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ..arrays import Array, Lazy, Store
from ..errors import CallerError, DataError, callers, one_line
from ..graph.inputs import Input
from ..runtime.samples import Block, Samples
from . import folder, images, outliers
from .fit import block
from .table import read_table

MOST_NAMED = 5  # of the samples that are left out


def read(data: Any, inputs: list[Input], limit: int, rng: np.random.Generator, pixels: images.Scaling) -> Samples:
    """At most `limit` samples in random order, all checked. An iterable is read only as far as the limit."""
    skipped: list[str] = []
    blocks: list[Block | None]  # None for a file that the limit left unread, which counts as one sample
    if isinstance(data, str | os.PathLike) and os.path.isdir(data):
        blocks = _from_folder(Path(data), inputs, limit, rng, pixels, skipped)
    elif isinstance(data, str | os.PathLike):
        blocks = [block(_file(Path(data), inputs, skipped), inputs, f"'{Path(data)}'", whole_feed=False)]
    elif isinstance(data, Mapping) or hasattr(data, "__array__") or _is_nested_numbers(data):
        blocks = [block(_sources(data), inputs, "the data", whole_feed=False)]
    elif hasattr(data, "get_next") or (isinstance(data, Iterable) and not isinstance(data, bytes)):
        feeds = _drawn(data) if hasattr(data, "get_next") else callers(iter, data)
        blocks = list(_from_feeds(_numbered(feeds), inputs, limit))
    else:
        raise DataError(f"data must be a path, an array, a dict of arrays or an iterable of feeds, not {type(data)}")
    if not blocks:
        raise DataError("the data holds no samples; an iterator or a reader may have been used up")
    held = [found for found in blocks if found]
    ends = np.cumsum([found.count for found in held])
    chosen = rng.choice(ends[-1], min(limit, ends[-1]), replace=False)
    owners = np.searchsorted(ends, chosen, side="right")
    samples = Samples((held[at], int(row - ends[at]) + held[at].count) for at, row in zip(owners, chosen))
    numbers = chosen + np.flatnonzero([found is not None for found in blocks])[owners] - owners
    odd = _outliers(samples, numbers, inputs)
    skipped += list(odd.values())[:MOST_NAMED] + [f"{len(odd) - MOST_NAMED:,} more such samples"] * (
        len(odd) > MOST_NAMED
    )
    if not (kept := [at for at in range(len(samples)) if at not in odd]):
        raise DataError(f"every sample holds a stray value, such as {next(iter(odd.values()))}; fill those in")
    samples = samples[kept]
    samples.found = int(ends[-1]) + len(blocks) - len(held)
    samples.skipped, samples.numbers = skipped, numbers[kept].tolist()
    return samples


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


def _drawn(reader: Any) -> Iterator[Any]:
    while (feed := reader.get_next()) is not None:  # `iter(f, None)` would compare an array with None
        yield feed


def _numbered(feeds: Iterator[Any]) -> Iterator[tuple[str, dict[str, Lazy]]]:
    for number in itertools.count():
        if (feed := callers(next, feeds, feeds)) is feeds:
            return
        yield f"feed {number}", _sources(feed)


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
    except Exception as error:  # from the object's own `__array__` or `items`
        raise CallerError from error


def _from_feeds(feeds: Iterable[tuple[str, dict[str, Lazy]]], inputs: list[Input], limit: int) -> Iterator[Block]:
    store, total = Store(), 0
    for origin, feed in feeds:
        # Copies, since a loader may fill the same buffer for every feed.
        held = {name: store.keep(np.array(x.read())) for name, x in feed.items()}
        yield (found := block(held, inputs, origin, whole_feed=True))
        if (total := total + found.count) >= limit:
            return


def _from_folder(
    path: Path, inputs: list[Input], limit: int, rng: np.random.Generator, pixels: images.Scaling, skipped: list[str]
) -> list[Block | None]:
    feeds, pictures, others = folder.contents(path)
    if pictures and not any(_fits(file, inputs) for file in feeds):  # they are labels, say
        feeds, others = [], feeds + others
    if not (files := feeds or pictures):
        raise DataError(f"the folder '{path}' holds no .npy or .npz files, test_data_set_N folders or images")
    if others := others + pictures * bool(feeds):
        more = f" and {len(others) - 1:,} more" * (len(others) > 1)
        skipped.append(f"'{others[0]}'{more} (not among the folder's {'feeds' if feeds else 'images'})")
    shuffled = [files[at] for at in rng.permutation(len(files))]
    found = ((f"'{f}'", _file(f, inputs, []) if feeds else _sources(images.load(f, inputs, pixels))) for f in shuffled)
    return list(map(dict(zip(shuffled, _from_feeds(found, inputs, limit))).get, files))


def _fits(file: Path, inputs: list[Input]) -> bool:
    with suppress(DataError):
        return bool(block(_file(file, inputs, []), inputs, "", whole_feed=True))
    return False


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


def _file(path: Path, inputs: list[Input], skipped: list[str]) -> dict[str, Lazy]:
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
            return _sources(read_table(path, inputs, skipped))
        if suffix not in (".npy", ".npz"):
            path.stat()
            raise DataError(f"cannot read '{path}': --data takes a .npy, .npz or .csv file, or a folder")
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):  # opened anew for each read, so that the memory map does not stay resident
            return {"": Lazy(loaded.shape, loaded.dtype, partial(np.load, path, mmap_mode="r"))}
        with loaded:
            wanted = {spec.name for spec in inputs} & set(loaded.files)
            return {name: Lazy.of(np.asarray(loaded[name])) for name in loaded.files if name in wanted or not wanted}
