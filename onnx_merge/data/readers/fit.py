"""Fits the arrays that people have to the inputs that the model declares, where only one reading is possible."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from ...arrays import Array, Feed, Lazy
from ...errors import DataError
from ...graph.core.inputs import Input
from ...runtime.masks import real_tokens
from ...runtime.samples import Block
from .. import tokens

MAX_SAMPLE_BYTES = 2**30


@dataclass(frozen=True)
class Extent:
    """How many samples the rows of a file or feed make. A sample takes several where the model's batch is fixed."""

    count: int = 1
    rows: int = 1
    each: int = 1
    grouped: bool = True  # whether the data itself has its rows in samples


@dataclass(frozen=True, eq=False)
class Rows(Block):
    extent: Extent = Extent()
    kept: Array | None = None  # in ascending order, where the other rows were let go

    @property
    def readable(self) -> Array:
        """The numbers of the rows that `read` can give."""
        return np.arange(self.count) if self.kept is None else self.kept


def block(arrays: Mapping[str, Lazy], inputs: list[Input], origin: str, whole_feed: bool) -> Rows:
    """Samples from arrays that hold many along their first axis or, with `whole_feed`, one feed."""
    given = _by_input(arrays, inputs, origin)
    specs = [spec for spec in inputs if spec.name in given]
    exact = all(spec.accepts(given[spec.name].shape) for spec in specs)
    if whole_feed and exact and not _is_batch(given, specs):
        layout = {spec.name: (1, given[spec.name].shape) for spec in specs}
    else:
        layout = {spec.name: _layout(given[spec.name].shape, spec, origin) for spec in specs}
    counts = {name: count for name, (count, _) in layout.items() if given[name].shape}
    if len(set(counts.values())) > 1:
        raise DataError(f"{origin}: the inputs hold different numbers of samples: {counts}")
    if (count := max(counts.values(), default=1)) == 0:
        raise DataError(f"{origin} holds no samples")
    for spec in specs:
        check_size(spec, layout[spec.name][1])
    length = next((shape[1] for _, shape in layout.values() if len(shape) == 2), 1)

    def read(rows: Array) -> Feed:
        feed = {
            spec.name: _cast(_take(given[spec.name].read(), *layout[spec.name], rows), spec, origin) for spec in specs
        }
        if missing := [spec for spec in inputs if spec.name not in feed]:
            mask = real_tokens({name: x[:, 0] for name, x in feed.items() if x.ndim == 3})
            feed |= {spec.name: tokens.companion(spec, len(rows), length, mask) for spec in missing}
        return {spec.name: feed[spec.name] for spec in inputs}

    shapes = {name: x.shape[1:] for name, x in read(np.zeros(1, int)).items()}
    dims, held = specs[0].dims, given[specs[0].name].shape
    each = (dims[0] or 1) if len(dims) > 1 else 1
    cut = each > 1 and len(held) == len(dims) and held[0] != each
    extent = Extent(count, held[0] if cut else count * each, each, not cut)
    return Rows(count, shapes, read, origin if whole_feed else "", extent)


def check_size(spec: Input, shape: tuple[int, ...]) -> None:
    if prod(shape) * spec.dtype.itemsize > MAX_SAMPLE_BYTES:
        raise DataError(f"one sample of '{spec.name}' with shape {list(shape)} is over the limit of 1 GiB")


def _by_input(arrays: Mapping[str, Lazy], inputs: list[Input], origin: str) -> dict[str, Lazy]:
    needed = tokens.primary(inputs)
    if len(arrays) == 1 == len(needed) and not any(spec.name in arrays for spec in inputs):
        return {needed[0].name: next(iter(arrays.values()))}
    if missing := [spec for spec in needed if spec.name not in arrays]:
        has = (
            f"holds {', '.join(map(repr, arrays))}"
            if any(arrays)
            else "holds one unnamed array"
            if arrays
            else "is empty"
        )
        raise DataError(
            f"{origin} {has}, but the model needs {', '.join(map(str, missing))}; key the arrays by input name"
        )
    return {spec.name: arrays[spec.name] for spec in inputs if spec.name in arrays}


def _is_batch(given: Mapping[str, Lazy], specs: list[Input]) -> bool:
    """Whether a feed is several samples: every input leads with the same dynamic axis, and is not sequence-first."""
    shapes = [given[spec.name].shape for spec in specs]
    if not all(spec.dims[:1] == (None,) for spec in specs) or len({shape[0] for shape in shapes}) > 1:
        return False
    return not any(len(s.dims) > 2 and s.is_free(1) and shape[1] == 1 for s, shape in zip(specs, shapes))


def _layout(shape: tuple[int, ...], spec: Input, origin: str) -> tuple[int, tuple[int, ...]]:
    """How many samples an array holds, and the shape of the feed that each makes."""
    dims = spec.dims
    if not shape and not dims:
        return 1, ()
    if shape and dims and spec.accepts(shape[1:], skip=1) and shape[0] >= (batch := dims[0] or 1):
        return shape[0] // batch, (batch, *shape[1:])
    if shape and spec.accepts(shape[1:]):
        return shape[0], shape[1:]
    one = tuple(spec.shape or dims)[1:] if spec.batched else dims
    lead = (1,) if spec.batched else ()
    sizes = tuple(size for size in one if size is not None)
    if shape and sizes == one:
        flat = len(shape) == 2 and shape[1] == prod(sizes)
        if flat or [size for size in shape[1:] if size != 1] == [size for size in sizes if size != 1]:
            return shape[0], (*lead, *sizes)
    elif len(shape) == 3 and len(dims) == 4 and spec.batched and (dims[1] == 1) != (dims[3] == 1):
        grey = (1, 1, *shape[1:]) if dims[1] == 1 else (1, *shape[1:], 1)
        if spec.accepts(grey) and not spec.accepts(shape, skip=1):
            return shape[0], grey
    if spec.batched and spec.accepts(shape, skip=1):
        return 1, (1, *shape)
    hint = "samples go along the first axis"
    if shape and shape[0] == 0:
        hint = "it holds no samples"
    elif len(shape) >= 3 and len(dims) == 4:
        *_, a, b, c = shape
        if spec.accepts((c, a, b), skip=1):
            hint = "the data is channels-last (NHWC) and the model channels-first (NCHW): transpose it"
        elif spec.accepts((b, c, a), skip=1):
            hint = "the data is channels-first (NCHW) and the model channels-last (NHWC): transpose it"
    raise DataError(f"{origin}: shape {list(shape)} does not fit the input {spec}; {hint}")


def _take(array: Array, count: int, shape: tuple[int, ...], rows: Array) -> Array:
    if count == 1 and array.size == prod(shape):
        return np.broadcast_to(array.reshape(shape), (len(rows), *shape)).copy()
    each = prod(shape) // max(prod(array.shape[1:]), 1) or 1  # over 1 where the model's batch is fixed
    return np.asarray(array[(rows[:, None] * each + np.arange(each)).ravel()]).reshape(len(rows), *shape)


def _cast(x: Array, spec: Input, origin: str) -> Array:
    if spec.dtype.hasobject and x.dtype.kind in "UO":
        return x.astype(object)
    if x.dtype.kind not in "fiub" or spec.dtype.hasobject:
        raise DataError(f"{origin}: '{spec.name}' holds {x.dtype} values, but the model takes {spec.dtype}")
    if x.dtype.kind == "f" and not np.isfinite(x).all():
        raise DataError(f"{origin}: '{spec.name}' holds NaN or infinity; remove or fill those samples")
    if x.dtype == spec.dtype:
        return x
    with np.errstate(all="ignore"):
        cast = x.astype(spec.dtype)
    if not (np.isfinite(cast) if spec.dtype.kind == "f" else cast == x).all():
        raise DataError(
            f"{origin}: '{spec.name}' holds {x.dtype} values that the model's {spec.dtype} cannot represent"
        )
    return cast
