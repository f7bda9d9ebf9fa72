"""Splits samples into batches of a size that suits a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..arrays import Feed
from ..settings import SETTINGS
from .engine import Engine
from .masks import real_tokens, trimmed
from .samples import Batch, Samples

# The memory to allow for an element: its four bytes, and the copies and other values that are alive beside it.
FORWARD_BYTES_PER_ELEMENT = 32  # of the largest value
BACKWARD_BYTES_PER_ELEMENT = 16  # of all values
SORTING_WINDOW = 8  # batches whose samples are sorted by length together; so few keep the order nearly random


@dataclass(frozen=True)
class Runner:
    """An engine, and what must be known of a model to choose its batches."""

    engine: Engine
    example: Feed  # the sample that the net was observed on
    can_batch: bool  # whether `engine` can run several samples at once
    elements: list[int]  # the size of each computed value, for one sample
    dynamic: Mapping[str, set[int]]  # the dynamic axes of each value
    cost: float  # of one sample's forward pass, as `Effort` counts it

    @property
    def backward_size(self) -> int:
        """How many samples a backward pass takes at once, since it holds all their values."""
        if not self.can_batch:
            return 1
        return max(1, SETTINGS.memory // (BACKWARD_BYTES_PER_ELEMENT * sum(self.elements)))

    def batches(self, samples: Samples, most: int = 1024, trim: bool = False) -> list[Batch]:
        """Split samples into batches of at `most` so many, for forward passes.

        With `trim`, samples of similar length go together, and padding that they all have is not computed.
        """
        size = self._forward_size(most) if self.can_batch and samples.stackable else 1
        size_of = partial(self.fewer_if_large, size)
        if not trim or real_tokens(self.example) is None:
            return samples.batches(size_of)
        if size > 1:
            samples = _sorted_by_length(samples, window=SORTING_WINDOW * size)
        return samples.batches(size_of, partial(trimmed, dynamic=self.dynamic))

    def fewer_if_large(self, size: int, samples: Samples) -> int:
        """Return how many of some samples of one shape make a batch, where `size` like the `example` do."""
        block, _ = samples.items[0]
        usual = sum(x.size for x in self.example.values())
        return max(1, size * usual // block.elements) if block.elements > usual else size

    def _forward_size(self, most: int) -> int:
        """Return a quarter of the samples that fit in memory, but at least four as far as those fit."""
        fitting = SETTINGS.memory / (FORWARD_BYTES_PER_ELEMENT * max(self.elements))
        size = max(fitting / 4, min(4, fitting))
        return int(np.clip(size, 1, most))


def _sorted_by_length(samples: Samples, window: int) -> Samples:
    """Sort each `window` consecutive samples by their number of real tokens."""
    result = Samples([])
    for start in range(0, len(samples), window):
        for group in samples[start : start + window].grouped_by_shape():
            mask = real_tokens(group.feed())
            if mask is None:
                result += group
            else:
                result += group[np.argsort(mask.sum(1), kind="stable")]
    return result
