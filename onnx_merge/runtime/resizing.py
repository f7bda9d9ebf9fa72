"""Makes feeds of other sizes from one feed, by cutting or repeating it along the inputs' dynamic axes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from ..arrays import Array, Feed
from ..graph.core.inputs import Input
from .axes import proper_subsets

LARGE_FEED_ELEMENTS = 2**16  # a check may grow a feed to this size, or else by `MAX_GROWTH`, whichever is more
MAX_GROWTH = 5
MAX_UNEVEN_FEEDS = 4  # with only some of the inputs resized


def other_sizes(inputs: list[Input], feed: Feed) -> Iterator[Feed]:
    """Yield feeds of other sizes, for a caller that wants one that runs. Those that change the most axes come first."""
    resizings: list[Callable[[int], int]] = [
        lambda length: length // 2 if length >= 32 else 2 * length,
        lambda length: 2 * length,
        lambda length: length + 1,
        lambda length: length,
    ]
    candidates = (_resized_feed(inputs, feed, resize, batch_factor) for resize in resizings for batch_factor in (2, 1))
    return _with_new_shapes(candidates, feed)


def unlike_sizes(inputs: list[Input], feed: Feed) -> Iterator[Feed]:
    """Yield feeds of widely different sizes to check a result on, except costly ones. The model may refuse any."""
    max_elements = max(LARGE_FEED_ELEMENTS, MAX_GROWTH * _count_elements(feed))
    candidates = chain(_evenly_resized(inputs, feed), _unevenly_resized(inputs, feed))
    affordable = (other for other in candidates if _count_elements(other) <= max_elements)
    return _with_new_shapes(affordable, feed)


def _evenly_resized(inputs: list[Input], feed: Feed) -> Iterator[Feed]:
    """Yield the feed with all dynamic axes at a tiny, an odd and a large length."""
    yield _resized_feed(inputs, feed, lambda length: 5, batch_factor=3)
    yield _resized_feed(inputs, feed, _odd_length)
    yield _resized_feed(inputs, feed, _large_odd_length)


def _unevenly_resized(inputs: list[Input], feed: Feed) -> Iterator[Feed]:
    """Yield the feed with only some inputs resized, and then with only the last dynamic axis of each input.

    Axes that have one length in this feed need not have in others.
    """
    resizable = [spec for spec in inputs if None in spec.dims[1:]]
    for subset in islice(proper_subsets(resizable), MAX_UNEVEN_FEEDS):
        yield _resized_feed(subset, feed, lambda length: length + 3)
    with_last_axis_free = []
    for spec in resizable:
        last = max(axis for axis in range(len(spec.dims)) if spec.is_free(axis))
        dims = (*feed[spec.name].shape[:last], *spec.dims[last:])
        with_last_axis_free.append(replace(spec, dims=dims))
    yield _resized_feed(with_last_axis_free, feed, _odd_length)


def _odd_length(length: int) -> int:
    """Return an odd number near three quarters of `length`."""
    return (3 * length // 4 + 2) | 1


def _large_odd_length(length: int) -> int:
    """Return an odd number near four thirds of `length`, and at least 71."""
    return max(71, (length + length // 3) | 1)


def _resized_feed(inputs: list[Input], feed: Feed, resize: Callable[[int], int], batch_factor: int = 1) -> Feed:
    """Return the feed with the dynamic axes of the `inputs` at new lengths. Empty axes stay empty.

    What looks like a batch axis grows by `batch_factor`. For any other, `resize` gives the new length from the old.
    """
    result = dict(feed)
    for spec in inputs:
        shape = feed[spec.name].shape
        for axis, length in enumerate(shape):
            if length and spec.is_free(axis):
                is_batch = length == 1 or (axis == 0 and len(shape) > 1)
                new_length = length * batch_factor if is_batch else resize(length)
                result[spec.name] = result[spec.name].take(range(new_length), axis, mode="wrap")
    return result


def _with_new_shapes(candidates: Iterable[Feed], feed: Feed) -> Iterator[Feed]:
    """Yield the candidates whose shapes differ from those of `feed` and of all earlier candidates."""
    tried = [[x.shape for x in feed.values()]]
    for candidate in candidates:
        shapes = [x.shape for x in candidate.values()]
        if shapes not in tried:
            tried.append(shapes)
            yield candidate


def _count_elements(feed: Feed) -> int:
    return sum(x.size for x in feed.values())


def resized(x: Array, shape: tuple[int, ...]) -> Array:
    """Return `x` cut or repeated along each axis, to a `shape` of the same rank. An empty `x` gives zeros."""
    for axis, size in enumerate(shape):
        x = x.take(range(size), axis, mode="wrap") if x.size and size else np.zeros(shape, x.dtype)
    return x
