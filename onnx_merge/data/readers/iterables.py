"""Reads data that comes feed by feed: from a list, an iterable, or a reader with `get_next` as onnxruntime has them."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...arrays import Lazy
from ...errors import DataError, call_user_code
from ...graph.core.inputs import Input
from .input_shapes import as_named_arrays
from .reservoir import Reservoir
from .source import Source

# If an iterable ends within so many feeds after its labels do, they were meant for all of it, and must be as many.
FEEDS_PAST_LABELS = 100

_EXHAUSTED = object()


def read_iterable(
    data: Any, inputs: list[Input], limit: int, rng: np.random.Generator, label_count: int | None
) -> Source:
    """Return at least `limit` samples, if there are so many, drawn evenly from as much of `data` as may be read.

    A list is read to its end. Any other iterable may be endless, so it is read as far as its labels go, or without
    labels to the reservoir's bounds.
    """
    feeds = _feeds_with_origins(data)
    reservoir = Reservoir(inputs, limit, rng.spawn(1)[0])
    if isinstance(data, list | tuple):
        for origin, feed in feeds:
            reservoir.add(feed, origin)
        return Source(reservoir.parts)

    feeds_past_labels = 0
    for origin, feed in feeds:
        if label_count is None:
            should_stop = reservoir.has_seen_enough
        else:
            if reservoir.offered_count >= label_count:
                feeds_past_labels += 1
            should_stop = feeds_past_labels > FEEDS_PAST_LABELS
        if should_stop:
            return _unfinished_source(reservoir, limit, label_count)
        reservoir.add(feed, origin, eligible_count=label_count)
    return Source(reservoir.parts)


def _unfinished_source(reservoir: Reservoir, limit: int, label_count: int | None) -> Source:
    """Return the source for an iterable that was left before its end, with a note that says where."""
    seen = reservoir.offered_count
    if label_count is None:
        note = f"all after the first {seen:,} samples (an iterable may be endless; shuffle a longer one)"
    elif label_count < limit:
        raise DataError(
            f"there are {label_count:,} labels, but the data holds at least {seen:,} samples; "
            "give one for each, in the same order"
        )
    else:
        note = f"all after the first {label_count:,} samples (they have no labels)"
    return Source(reservoir.parts, is_complete=False, skipped=[note])


def _feeds_with_origins(data: Any) -> Iterator[tuple[str, dict[str, Lazy]]]:
    """Yield what messages call each feed, and its arrays. Exceptions of the caller's own code reach the caller."""
    feeds = _reader_feeds(data) if hasattr(data, "get_next") else call_user_code(iter, data)
    for number in itertools.count():
        feed = call_user_code(next, feeds, _EXHAUSTED)
        if feed is _EXHAUSTED:
            return
        yield f"feed {number}", as_named_arrays(feed)


def _reader_feeds(reader: Any) -> Iterator[Any]:
    """Yield a reader's feeds. `iter(reader.get_next, None)` would not do, since it compares an array with None."""
    while True:
        feed = reader.get_next()
        if feed is None:
            return
        yield feed
