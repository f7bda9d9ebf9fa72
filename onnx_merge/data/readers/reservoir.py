"""Reservoir sampling: draws samples evenly from feeds that can be read only once, in bounded memory."""

from dataclasses import replace

import numpy as np

from ...arrays import Array, Feed, Lazy, Store
from ...graph.core.inputs import Input
from .input_shapes import DataBlock, Extent, fit_to_inputs

# A reservoir grows to so many times its size before it drops samples, so that it need not do so for every feed.
SLACK = 1.25

# An iterable may be endless. Once it has given enough samples, it is left at the first of these bounds.
MAX_FEEDS = 100_000
MAX_SAMPLES = 1_000_000
MAX_BYTES = 2**32


class Reservoir:
    """Holds a uniform draw of at least `size` samples from the feeds that are added, if there are so many.

    Each sample gets a random key from 0 to 1, and those with the lowest keys are kept.
    """

    def __init__(self, inputs: list[Input], size: int, rng: np.random.Generator) -> None:
        self.parts: list[DataBlock | Extent] = []  # One for each feed: its samples that are held, or just its size.
        self.offered_count = 0  # The samples in all feeds so far.
        self._offered_bytes = 0
        self._inputs = inputs
        self._size = size
        self._rng = rng
        self._store = Store()
        self._keys: dict[int, Array] = {}  # The keys of the samples that are held, by the index of their part.
        self._held_count = 0
        self._threshold = 1.0  # A sample with a higher key cannot be among the lowest any more.
        self._extents: dict[object, Extent] = {}  # By a feed's shapes, so that most feeds are never read.

    @property
    def has_seen_enough(self) -> bool:
        """Whether it is full, and has been offered so much that reading on is not worth the time."""
        is_long = len(self.parts) >= MAX_FEEDS or self.offered_count >= MAX_SAMPLES or self._offered_bytes >= MAX_BYTES
        return is_long and self.offered_count >= self._size

    def add(self, feed: dict[str, Lazy], origin: str, eligible_count: int | None = None) -> None:
        """Offer a feed's samples. Those after the first `eligible_count` of all feeds are counted, but not drawn."""
        shapes = tuple((name, x.shape) for name, x in feed.items())
        if shapes not in self._extents:
            self._extents[shapes] = fit_to_inputs(feed, self._inputs, origin, is_feed=True).extent
        extent = self._extents[shapes]

        keys = self._rng.random(extent.count)
        if eligible_count is not None:
            keys = keys[: max(eligible_count - self.offered_count, 0)]
        self.offered_count += extent.count
        self._offered_bytes += sum(x.nbytes for x in feed.values())

        rows = np.flatnonzero(keys <= min(self._threshold, self._cutoff(keys)))
        if not rows.size:
            self.parts.append(extent)
            return
        self._keys[len(self.parts)] = keys[rows]
        self._held_count += rows.size
        self.parts.append(self._copy_rows(fit_to_inputs(feed, self._inputs, origin, is_feed=True), rows))
        if self._held_count > SLACK * self._size:
            self._drop_highest_keys()

    def _cutoff(self, keys: Array) -> float:
        """Return the highest of the `size` lowest keys, or 1 if there is room for all."""
        if keys.size <= self._size:
            return 1.0
        return float(np.partition(keys, self._size - 1)[self._size - 1])

    def _drop_highest_keys(self) -> None:
        """Let go of all but the `size` samples with the lowest keys."""
        self._threshold = self._cutoff(np.concatenate(list(self._keys.values())))
        for index, keys in list(self._keys.items()):
            part = self.parts[index]
            assert isinstance(part, DataBlock)
            stays = keys <= self._threshold
            if not stays.any():
                self.parts[index] = part.extent
                del self._keys[index]
            elif not stays.all():
                self.parts[index] = self._copy_rows(part, part.readable[stays])
                self._keys[index] = keys[stays]
        self._held_count = sum(keys.size for keys in self._keys.values())

    def _copy_rows(self, block: DataBlock, rows: Array) -> DataBlock:
        """Return `block` with only these rows. They are copied, since a loader may fill one buffer for every feed."""
        copies = {name: self._store.keep(np.array(x)) for name, x in block.read(rows).items()}

        def read(wanted: Array) -> Feed:
            positions = np.searchsorted(rows, wanted)
            return {name: x.rows(positions) for name, x in copies.items()}

        return replace(block, read=read, kept=rows)
