"""An ordered set of calibration samples, and the batches that it is run in."""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from ..arrays import Array, Feed


@dataclass(frozen=True)
class Batch:
    size: int
    read: Callable[[], Feed]
    items: Sequence[tuple[Block, int]] = ()  # which samples it holds

    @classmethod
    def of(cls, feed: Feed) -> Batch:
        return cls(1, lambda: feed)


@dataclass(frozen=True, eq=False)
class Block:
    """Samples of one shape. `read` takes row numbers, and gives arrays `[rows, *shape]`."""

    count: int
    shapes: dict[str, tuple[int, ...]]  # of the feed that one sample makes
    read: Callable[[Array], Feed]
    origin: str = ""  # the file or feed, where the source has several


class Samples:
    def __init__(self, items: Iterable[tuple[Block, int]]) -> None:
        self.items = list(items)
        # About the source, as `read` sets them. A part or a sum of samples starts afresh.
        self.found = len(self.items)  # how many samples it held, as far as it was read
        self.skipped: list[str] = []  # what was left out, and why
        self.used: list[str] = []  # files beside the model that it was read with, and how its labels were matched
        self.labels: Array | None = None  # of each sample: numbers, or the names of classes
        self.classes: list[str] = []  # all the names among its labels, or of its subfolders, sorted
        self.label_places: dict[str, str] = {}  # where each name or whole number first stands, in words
        self.numbers = list(range(self.found))  # each sample's position in it, from 0

    @classmethod
    def of(cls, blocks: Iterable[Block]) -> Samples:
        return cls((block, row) for block in blocks for row in range(block.count))

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, which: slice | Sequence[int] | Array) -> Samples:
        return Samples(self.items[which] if isinstance(which, slice) else (self.items[at] for at in which))

    def __add__(self, other: Samples) -> Samples:
        return Samples(self.items + other.items)

    @property
    def stackable(self) -> bool:
        return all(shape[:1] == (1,) for block in {block for block, _ in self.items} for shape in block.shapes.values())

    def alike(self) -> list[Samples]:
        """The samples, parted by their shapes."""
        found: dict[object, list[tuple[Block, int]]] = {}
        for item in self.items:
            found.setdefault(tuple(item[0].shapes.items()), []).append(item)
        return [Samples(items) for items in found.values()]

    def stacked(self) -> Feed:
        """Arrays `[samples, *shape]`. The samples must be alike."""
        places: dict[Block, list[int]] = {}
        for at, (block, _) in enumerate(self.items):
            places.setdefault(block, []).append(at)
        parts = [block.read(np.array([self.items[at][1] for at in found])) for block, found in places.items()]
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.concatenate(list(places.values())))
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}

    def feed(self) -> Feed:
        """All the samples as one feed. If there are several, they must be alike and stackable."""
        return {name: x[0, ...] if len(self) == 1 else x[:, 0] for name, x in self.stacked().items()}

    def batches(self, size: int, prepare: Callable[[Feed], Feed] = dict) -> list[Batch]:
        """Batches of one shape each. Shapes take turns, so that the first few batches are a fair sample."""
        found = []
        for alike in self.alike():
            found += [
                ((start + size / 2) / len(alike), alike[start : start + size]) for start in range(0, len(alike), size)
            ]
        found.sort(key=lambda pair: min(pair[0], 1))
        return [Batch(len(part), partial(lambda part: prepare(part.feed()), part), part.items) for _, part in found]

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256()
        for batch in self.batches(1 + 63 * self.stackable):
            for x in batch.read().values():
                digest.update(str(x.tolist()).encode() if x.dtype.hasobject else np.ascontiguousarray(x).data)
        return digest.hexdigest()
