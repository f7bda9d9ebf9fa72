"""Runs a model on samples, in batches of a size that suits it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..arrays import Feed
from ..settings import SETTINGS
from .engine import Engine
from .masks import real_tokens, trimmed
from .samples import Batch, Samples


@dataclass(frozen=True)
class Runner:
    engine: Engine
    example: Feed  # the sample that the net was observed on
    stacks: bool  # whether `engine` can run several samples at once
    elements: list[int]  # the size of each computed value, for one sample
    dynamic: Mapping[str, set[int]]
    cost: float  # of one sample's forward pass, as `Effort` counts it

    @property
    def backward_size(self) -> int:
        """How many samples a backward pass takes at once, since it holds all their values."""
        return max(1, SETTINGS.memory // (16 * sum(self.elements))) if self.stacks else 1

    def batches(self, samples: Samples, most: int = 1024, trim: bool = False) -> list[Batch]:
        """With `trim`, samples of similar length go together, and padding that they all have is not computed."""
        room = SETTINGS.memory / (32 * max(self.elements))
        size = int(np.clip(max(room / 4, min(4, room)), 1, most)) if self.stacks and samples.stackable else 1
        if not trim or real_tokens(self.example) is None:
            return samples.batches(size)
        ordered = Samples([])
        for start in range(0, len(samples), 8 * size) if size > 1 else ():
            for alike in samples[start : start + 8 * size].alike():
                mask = real_tokens(alike.feed())
                ordered += alike if mask is None else alike[np.argsort(mask.sum(1), kind="stable")]
        return (ordered or samples).batches(size, partial(trimmed, dynamic=self.dynamic))
