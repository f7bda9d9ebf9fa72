"""What every step needs to know about a run."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, partial
from math import prod
from typing import TypeVar

import numpy as np

from ..arrays import Array, Feed
from ..data import tokens
from ..data.inputs import Input
from ..data.samples import Batch, Samples
from ..errors import UsageError
from ..graph import cost
from ..graph.export import export
from ..graph.groups import Group, Structure
from ..graph.net import Net
from ..graph.surgery import narrow
from ..graph.taps import Tap
from ..methods.cost import Cost
from ..options import Options, Progress
from ..runtime.engine import Engine

T = TypeVar("T")

BATCH_BYTES = 2**24  # of the largest single value
LARGEST_BATCH = 1024


@dataclass
class Narrowed:
    """A net with only the `alive` units of the one that was loaded."""

    net: Net
    alive: Array
    clusters: dict[Group, Array] | None = None  # for each unit of a group, the survivor that it was merged into


@dataclass
class Job:
    options: Options
    progress: Progress
    engine: Engine
    structure: Structure
    inputs: list[Input]
    taps: list[Tap]
    feeds: list[Feed]  # the input that the structure was observed on, and one of another size if there is any
    stacks: bool  # whether `engine` can run several samples at once

    def rng(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.options.seed, zlib.crc32(purpose.encode())])

    def track(self, task: str, items: Sequence[T]) -> Iterator[T]:
        for done, item in enumerate(items):
            self.progress(task, done, len(items))
            yield item
        self.progress(task, len(items), len(items))

    @cached_property
    def costs(self) -> dict[str, Cost]:
        return {
            "params": cost.params(self.structure, export(self.structure.net).params),
            "macs": cost.macs(self.structure),
        }

    def matching(self, pattern: str, flag: str) -> list[Group]:
        groups = self.structure.groups
        if found := [group for group in groups if group.matches(pattern)]:
            return found
        names = [group.name for group in groups]
        near = get_close_matches(pattern.strip("*"), names, 3, 0.3) or names[:3]
        raise UsageError(
            f"{flag} '{pattern}' matches no group; near misses: {', '.join(near)}. --inspect lists them all"
        )

    @cached_property
    def fixed(self) -> dict[Group, str]:
        """The groups that keep every unit, and why."""
        kept = {group: "kept by --keep" for pattern in self.options.keep for group in self.matching(pattern, "--keep")}
        return kept | {group: group.frozen for group in self.structure.groups if group.frozen}

    def widths(self, alive: Array) -> Array:
        return np.array([alive[group.units].sum() for group in self.structure.groups], int)

    def narrowed(self, net: Net, alive: Array) -> Narrowed:
        return Narrowed(narrow(net, self.structure, alive), alive)

    @cached_property
    def elements(self) -> list[int]:
        """The size of each computed value, for one sample."""
        net, shape = self.structure.net, self.structure.seen.shape
        return [
            prod(shape[name]) for name in (*self.feeds[0], *net.producer) if name in shape and not net.constant(name)
        ]

    @cached_property
    def classes(self) -> int | None:
        """Of the widest output that looks like class scores."""
        shape = self.structure.seen.shape
        return max((shape[tap.name][tap.classes] for tap in self.taps if tap.classes is not None), default=None)

    def batches(self, samples: Samples, most: int = LARGEST_BATCH, trim: bool = False) -> list[Batch]:
        """With `trim`, columns that hold only padding are not computed."""
        largest = 4 * max(self.elements)
        size = max(BATCH_BYTES // largest, min(4, 4 * BATCH_BYTES // largest))  # a few at once still saves time
        size = int(np.clip(size, 1, most)) if self.stacks and samples.stackable else 1
        if trim and tokens.real_tokens(self.feeds[0]) is not None:
            samples = tokens.sorted_by_length(samples, 4 * size) if size > 1 else samples
            return samples.batches(size, partial(tokens.trimmed, dynamic=self.structure.seen.dynamic))
        return samples.batches(size)
