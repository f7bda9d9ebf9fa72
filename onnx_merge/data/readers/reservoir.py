"""Draws samples evenly from feeds that can be read only once, in bounded memory.

Each sample gets a random key, and those with the lowest keys are kept.
"""

from dataclasses import replace

import numpy as np

from ...arrays import Array, Feed, Lazy, Store
from ...graph.core.inputs import Input
from .fit import Extent, Rows, block

SLACK = 1.25  # times its size: what a reservoir holds before it drops the highest keys


class Reservoir:
    def __init__(self, inputs: list[Input], size: int, rng: np.random.Generator) -> None:
        self.parts: list[Rows | Extent] = []  # one for each feed
        self.count = 0  # of the samples that it was offered
        self.bytes = 0
        self._inputs = inputs
        self._size = size
        self._rng = rng
        self._store = Store()
        self._keys: dict[int, Array] = {}  # of the samples that are held, by their feed
        self._held = 0
        self._threshold = 1.0
        self._extents: dict[object, Extent] = {}  # by a feed's shapes, so that most feeds are never read

    def add(self, feed: dict[str, Lazy], origin: str, most: int | None = None) -> None:
        """Offer a feed's samples. Those after the first `most` of all feeds are counted, but not drawn."""
        shapes = tuple((name, x.shape) for name, x in feed.items())
        if shapes not in self._extents:
            self._extents[shapes] = block(feed, self._inputs, origin, whole_feed=True).extent
        extent = self._extents[shapes]
        keys = self._rng.random(extent.count)
        if most is not None:
            keys = keys[: max(most - self.count, 0)]
        self.count += extent.count
        self.bytes += sum(x.nbytes for x in feed.values())
        rows = np.flatnonzero(keys <= min(self._threshold, self._last_of_the_lowest(keys)))
        if not rows.size:
            self.parts.append(extent)
            return
        self._keys[len(self.parts)] = keys[rows]
        self._held += rows.size
        self.parts.append(self._copy(block(feed, self._inputs, origin, whole_feed=True), rows))
        if self._held > SLACK * self._size:
            self._drop_highest()

    def _last_of_the_lowest(self, keys: Array) -> float:
        return float(np.partition(keys, self._size - 1)[self._size - 1]) if keys.size > self._size else 1.0

    def _drop_highest(self) -> None:
        self._threshold = self._last_of_the_lowest(np.concatenate(list(self._keys.values())))
        for at, keys in list(self._keys.items()):
            part = self.parts[at]
            assert isinstance(part, Rows)
            stays = keys <= self._threshold
            if not stays.any():
                self.parts[at] = part.extent
                del self._keys[at]
            elif not stays.all():
                self.parts[at] = self._copy(part, part.readable[stays])
                self._keys[at] = keys[stays]
        self._held = sum(keys.size for keys in self._keys.values())

    def _copy(self, part: Rows, rows: Array) -> Rows:
        """`part` with only these rows. They are copied, since a loader may fill the same buffer for every feed."""
        held = {name: self._store.keep(np.array(x)) for name, x in part.read(rows).items()}

        def read(wanted: Array) -> Feed:
            places = np.searchsorted(rows, wanted)
            return {name: x.read()[places] for name, x in held.items()}

        return replace(part, read=read, kept=rows)
