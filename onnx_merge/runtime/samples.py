"""An ordered set of calibration samples, and the batches that it is run in.

One sample is one whole feed, so its arrays usually have a batch axis of size 1. Stacked samples have one more axis in
front of that, which is written `[samples, *shape]`.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from math import prod

import numpy as np

from ..arrays import Array, Feed

DIGEST_BATCH_SIZE = 64  # digests depend on it


@dataclass(frozen=True, eq=False)
class Block:
    """A source of `count` samples of one shape. `read` takes row numbers, and returns arrays `[rows, *shape]`."""

    count: int
    shapes: dict[str, tuple[int, ...]]  # of the feed that one sample makes
    read: Callable[[Array], Feed]
    origin: str = ""  # the file or feed, where the source has several

    @property
    def elements(self) -> int:
        """The size of all the inputs of one sample."""
        return sum(map(prod, self.shapes.values()))


SampleKey = tuple[Block, int]  # identifies a sample: its block, and its row in that


@dataclass(frozen=True)
class Batch:
    """`size` samples that run together. `read` returns them as one feed, so they take no memory until then."""

    size: int
    read: Callable[[], Feed]
    items: Sequence[SampleKey] = ()  # which samples it holds

    @property
    def elements(self) -> int:
        """The size of its inputs, padding included, which its rows in any layer follow. At least 1."""
        return max(sum(block.elements for block, _ in self.items), self.size)

    @classmethod
    def of(cls, feed: Feed) -> Batch:
        """Wrap a feed as a batch that counts as one sample."""
        return cls(1, lambda: feed)


class Samples:
    """A sequence of samples that can be sliced, indexed and concatenated without reading their values."""

    def __init__(self, items: Iterable[SampleKey]) -> None:
        self.items = list(items)
        # Facts about the source, which the data reader sets. A slice or a sum of samples does not inherit them.
        self.found = len(self.items)  # how many samples it held, as far as it was read
        self.skipped: list[str] = []  # what was left out, and why
        self.used: list[str] = []  # files beside the model that it was read with, and how its labels were matched
        self.labels: Array | None = None  # of each sample: numbers, or the names of classes
        self.classes: list[str] = []  # all the names among its labels, or of its subfolders, sorted
        self.label_places: dict[str, str] = {}  # where each name or whole number first stands, in words
        self.numbers = list(range(self.found))  # each sample's position in it, from 0

    @classmethod
    def of(cls, blocks: Iterable[Block]) -> Samples:
        """Return all the samples of some blocks, in order."""
        return cls((block, row) for block in blocks for row in range(block.count))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, which: slice | Sequence[int] | Array) -> Samples:
        if isinstance(which, slice):
            return Samples(self.items[which])
        return Samples(self.items[index] for index in which)

    def __add__(self, other: Samples) -> Samples:
        return Samples(self.items + other.items)

    @property
    def stackable(self) -> bool:
        """Whether every input has a first axis of size 1, along which samples can be joined into a batch."""
        blocks = {block for block, _ in self.items}
        return all(shape[:1] == (1,) for block in blocks for shape in block.shapes.values())

    def grouped_by_shape(self) -> list[Samples]:
        """Split the samples into groups that have the same shapes."""
        groups: dict[object, list[SampleKey]] = {}
        for item in self.items:
            block, _ = item
            groups.setdefault(tuple(block.shapes.items()), []).append(item)
        return [Samples(items) for items in groups.values()]

    def stacked(self) -> Feed:
        """Read the samples as arrays `[samples, *shape]`. They must have the same shapes."""
        positions: dict[Block, list[int]] = {}
        rows: dict[Block, list[int]] = {}
        for position, (block, row) in enumerate(self.items):
            positions.setdefault(block, []).append(position)
            rows.setdefault(block, []).append(row)
        parts = [block.read(np.array(block_rows)) for block, block_rows in rows.items()]
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.concatenate(list(positions.values())))
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}

    def feed(self) -> Feed:
        """Read the samples as one feed. If there are several, they must have the same shapes and be stackable."""
        if len(self) == 1:
            return {name: x[0, ...] for name, x in self.stacked().items()}
        return {name: x[:, 0] for name, x in self.stacked().items()}

    def batches(self, size_of: Callable[[Samples], int], prepare: Callable[[Feed], Feed] = dict) -> list[Batch]:
        """Split the samples into batches, each of one shape. `prepare` edits each feed as it is read.

        `size_of` gives the size of a batch for samples of one shape. Shapes take turns, so that the first few batches
        are a fair sample.
        """
        batches = []
        turns = []  # for each batch, the share of its shape's samples that lies before its middle
        for group in self.grouped_by_shape():
            size = size_of(group)
            for start in range(0, len(group), size):
                part = group[start : start + size]
                batches.append(Batch(len(part), partial(_prepared_feed, part, prepare), part.items))
                turns.append(min((start + size / 2) / len(group), 1))
        return [batches[index] for index in np.argsort(turns, kind="stable")]

    @cached_property
    def digest(self) -> str:
        """A SHA-256 hash of the samples' values, in hexadecimal."""
        digest = hashlib.sha256()
        size = DIGEST_BATCH_SIZE if self.stackable else 1
        for batch in self.batches(lambda _: size):
            for x in batch.read().values():
                if x.dtype.hasobject:
                    digest.update(str(x.tolist()).encode())
                else:
                    digest.update(np.ascontiguousarray(x).data)
        return digest.hexdigest()


def _prepared_feed(samples: Samples, prepare: Callable[[Feed], Feed]) -> Feed:
    return prepare(samples.feed())
