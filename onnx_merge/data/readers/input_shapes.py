"""Fits the shapes and types of the user's arrays to the model's inputs, where only one reading is possible."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from ...arrays import Array, Feed, Lazy
from ...errors import CallerError, DataError, one_line
from ...graph.core.inputs import Input
from ...runtime.masks import real_tokens
from ...runtime.samples import Block
from .. import tokens

MAX_SAMPLE_BYTES = 2**30

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Extent:
    """How many samples the rows of a file or feed make. A sample takes several where the model's batch is fixed."""

    count: int = 1  # Samples.
    rows: int = 1  # This includes the rows at the end that fill no batch.
    batch_size: int = 1  # The rows in one sample.
    is_batched: bool = True  # False if we cut the rows into batches, and the data did not come in them.


@dataclass(frozen=True, eq=False)
class DataBlock(Block):
    """The samples of one array, file or feed of the user's."""

    extent: Extent = Extent()
    kept: Array | None = None  # If only some samples are still held, their numbers in ascending order.

    @property
    def readable(self) -> Array:
        """The numbers of the samples that `read` can give."""
        return np.arange(self.count) if self.kept is None else self.kept


@dataclass(frozen=True)
class _SampleLayout:
    """How many samples an array holds, and the shape in which each is fed to the model."""

    count: int
    shape: Shape


def as_named_arrays(feed: Any) -> dict[str, Lazy]:
    """Return a dict of array-like objects as arrays by name. A lone array gets the name ""."""
    try:
        items = feed.items() if isinstance(feed, Mapping) else [("", feed)]
        return {name: Lazy.of(np.asarray(value)) for name, value in items}
    except ValueError as error:
        raise DataError(f"a feed must be an array or a dict of arrays, without labels: {one_line(error)}") from error
    except Exception as error:  # It comes from the object's own `__array__` or `items`.
        raise CallerError from error


def fit_to_inputs(arrays: Mapping[str, Lazy], inputs: list[Input], origin: str, is_feed: bool) -> DataBlock:
    """Return the samples in `arrays`, which are reshaped and cast as they are read.

    The arrays hold many samples along their first axis or, with `is_feed`, are one feed among several. Masks, position
    ids and caches that they lack are filled in. Raises DataError, starting with `origin`, if they do not fit.
    """
    given = _match_names(arrays, inputs, origin)
    specs = [spec for spec in inputs if spec.name in given]
    fits_as_it_is = all(spec.accepts(given[spec.name].shape) for spec in specs)
    if is_feed and fits_as_it_is and not _is_batch(given, specs):
        layouts = {spec.name: _SampleLayout(1, given[spec.name].shape) for spec in specs}
    else:
        layouts = {spec.name: _find_layout(given[spec.name].shape, spec, origin) for spec in specs}

    count = _sample_count(given, layouts, origin)
    for spec in specs:
        check_size(spec, layouts[spec.name].shape)
    sequence_length = next((layout.shape[1] for layout in layouts.values() if len(layout.shape) == 2), 1)
    missing = [spec for spec in inputs if spec.name not in given]

    def read(rows: Array) -> Feed:
        feed = {}
        for spec in specs:
            feed[spec.name] = _cast(_take(given[spec.name].read(), layouts[spec.name], rows), spec, origin)
        if missing:
            mask = real_tokens({name: x[:, 0] for name, x in feed.items() if x.ndim == 3})
            for spec in missing:
                feed[spec.name] = tokens.companion(spec, len(rows), sequence_length, mask)
        return {spec.name: feed[spec.name] for spec in inputs}

    first_sample = read(np.zeros(1, int))
    shapes = {name: x.shape[1:] for name, x in first_sample.items()}
    extent = _extent(count, given[specs[0].name].shape, specs[0])
    return DataBlock(count, shapes, read, origin if is_feed else "", extent)


def check_size(spec: Input, shape: Shape) -> None:
    """Raise DataError if one sample of this shape would be too large to work with."""
    if prod(shape) * spec.dtype.itemsize > MAX_SAMPLE_BYTES:
        raise DataError(f"one sample of '{spec.name}' with shape {list(shape)} is over the limit of 1 GiB")


def _match_names(arrays: Mapping[str, Lazy], inputs: list[Input], origin: str) -> dict[str, Lazy]:
    """Return the arrays by input name. A lone array for a lone input may have any name."""
    needed = tokens.primary(inputs)
    matched = {spec.name: arrays[spec.name] for spec in inputs if spec.name in arrays}
    if len(arrays) == 1 and len(needed) == 1 and not matched:
        return {needed[0].name: next(iter(arrays.values()))}
    missing = [spec for spec in needed if spec.name not in arrays]
    if not missing:
        return matched
    if not arrays:
        contents = "is empty"
    elif any(arrays.keys()):
        contents = f"holds {', '.join(map(repr, arrays))}"
    else:
        contents = "holds one unnamed array"
    raise DataError(
        f"{origin} {contents}, but the model needs {', '.join(map(str, missing))}; key the arrays by input name"
    )


def _is_batch(given: Mapping[str, Lazy], specs: list[Input]) -> bool:
    """Return whether a feed is several samples: all inputs lead with one dynamic axis, and none is sequence-first."""
    if not all(spec.dims and spec.is_free(0) for spec in specs):
        return False
    if len({given[spec.name].shape[0] for spec in specs}) > 1:
        return False
    for spec in specs:
        is_sequence_first = len(spec.dims) > 2 and spec.is_free(1) and given[spec.name].shape[1] == 1
        if is_sequence_first:
            return False
    return True


def _sample_count(given: Mapping[str, Lazy], layouts: Mapping[str, _SampleLayout], origin: str) -> int:
    """Return the number of samples, on which all arrays must agree. A scalar serves every sample."""
    counts = {name: layout.count for name, layout in layouts.items() if given[name].shape}
    if len(set(counts.values())) > 1:
        raise DataError(f"{origin}: the inputs hold different numbers of samples: {counts}")
    count = max(counts.values(), default=1)
    if count == 0:
        raise DataError(f"{origin} holds no samples")
    return count


def _extent(count: int, shape: Shape, spec: Input) -> Extent:
    """Return the extent of an array of this shape, which holds `count` samples of the input `spec`."""
    batch_size = (spec.dims[0] or 1) if len(spec.dims) > 1 else 1
    is_cut_into_batches = batch_size > 1 and len(shape) == len(spec.dims) and shape[0] != batch_size
    if is_cut_into_batches:
        return Extent(count, shape[0], batch_size, is_batched=False)
    return Extent(count, count * batch_size, batch_size)


def _find_layout(shape: Shape, spec: Input, origin: str) -> _SampleLayout:
    """Return how an array of this shape holds samples of the input `spec`. The plainest reading comes first."""
    if not shape and not spec.dims:
        return _SampleLayout(1, ())

    if shape:
        row_count = shape[0]
        row_shape = shape[1:]
        if spec.dims and spec.accepts(row_shape, skip=1):  # The first axis is the batch axis.
            batch_size = spec.dims[0] or 1
            if row_count >= batch_size:
                return _SampleLayout(row_count // batch_size, (batch_size, *row_shape))
        if spec.accepts(row_shape):  # Each row is a whole feed.
            return _SampleLayout(row_count, row_shape)
        reshaped = _reshaped_row(shape, spec)
        if reshaped is not None:
            return _SampleLayout(row_count, reshaped)

    if spec.batched and spec.accepts(shape, skip=1):  # It is one sample without its batch axis.
        return _SampleLayout(1, (1, *shape))
    raise DataError(f"{origin}: shape {list(shape)} does not fit the input {spec}; {_shape_hint(shape, spec)}")


def _reshaped_row(shape: Shape, spec: Input) -> Shape | None:
    """Return the shape in which to feed each row of an array, if the rows are flat or differ by axes of size 1."""
    row_shape = shape[1:]
    sample_dims = tuple(spec.shape or spec.dims)[1:] if spec.batched else spec.dims
    sizes = tuple(size for size in sample_dims if size is not None)
    if sizes == sample_dims:  # No axis of a sample is dynamic.
        is_flat = row_shape == (prod(sizes),)
        if is_flat or _squeezed(row_shape) == _squeezed(sizes):
            return (1, *sizes) if spec.batched else sizes
        return None

    # Greyscale images of a dynamic size may lack their channel axis, if it is plain where that goes.
    if len(shape) != 3 or len(spec.dims) != 4 or not spec.batched:
        return None
    is_channels_first = spec.dims[1] == 1
    is_channels_last = spec.dims[3] == 1
    if is_channels_first == is_channels_last:
        return None
    with_channel = (1, 1, *row_shape) if is_channels_first else (1, *row_shape, 1)
    is_one_image = spec.accepts(shape, skip=1)
    return with_channel if spec.accepts(with_channel) and not is_one_image else None


def _squeezed(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _shape_hint(shape: Shape, spec: Input) -> str:
    """Return the likeliest remedy for an array that does not fit."""
    if shape and shape[0] == 0:
        return "it holds no samples"
    if len(shape) >= 3 and len(spec.dims) == 4:
        height, width, channels = shape[-3:]
        if spec.accepts((channels, height, width), skip=1):
            return "the data is channels-last (NHWC) and the model channels-first (NCHW): transpose it"
        channels, height, width = shape[-3:]
        if spec.accepts((height, width, channels), skip=1):
            return "the data is channels-first (NCHW) and the model channels-last (NHWC): transpose it"
    return "samples go along the first axis"


def _take(array: Array, layout: _SampleLayout, numbers: Array) -> Array:
    """Return the samples with these numbers, as [len(numbers), *layout.shape]."""
    shape = (len(numbers), *layout.shape)
    sample_size = prod(layout.shape)
    if layout.count == 1 and array.size == sample_size:
        return np.broadcast_to(array.reshape(layout.shape), shape).copy()
    row_size = max(prod(array.shape[1:]), 1)
    rows_per_sample = max(sample_size // row_size, 1)  # It is over 1 where the model's batch size is fixed.
    rows = numbers[:, None] * rows_per_sample + np.arange(rows_per_sample)
    return np.asarray(array[rows.ravel()]).reshape(shape)


def _cast(x: Array, spec: Input, origin: str) -> Array:
    """Return `x` in the input's type. Raises DataError for NaN, infinity, overflow, or a change to an integer."""
    takes_strings = spec.dtype.hasobject
    if takes_strings and x.dtype.kind in "UO":
        return x.astype(object)
    if takes_strings or x.dtype.kind not in "fiub":
        raise DataError(f"{origin}: '{spec.name}' holds {x.dtype} values, but the model takes {spec.dtype}")
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        raise DataError(f"{origin}: '{spec.name}' holds NaN or infinity; remove or fill those samples")
    if x.dtype == spec.dtype:
        return x
    with np.errstate(all="ignore"):
        cast = x.astype(spec.dtype)
    is_preserved = np.isfinite(cast) if spec.dtype.kind == "f" else cast == x
    if not is_preserved.all():
        raise DataError(
            f"{origin}: '{spec.name}' holds {x.dtype} values that the model's {spec.dtype} cannot represent"
        )
    return cast
