"""The training data of distillation: variations of the samples, with the teacher's values as their targets.

A shard is the part of one step's batch that a thread takes through one backward pass.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import ceil

import numpy as np

from ..arrays import Array, Feed
from ..data.variations import vary
from ..graph.core.net import Net
from ..methods.adam import Mapper
from ..runtime.masks import real_tokens, trimmed
from ..runtime.runner import Runner
from ..runtime.samples import Samples
from ..settings import SETTINGS
from .loss import Fitting

REUSED_MEMORY_SHARE = 1 / 2  # of the memory cap, for shards that are trained on again: more lie between two uses
FRESH_MEMORY_SHARE = 1 / 16  # and for shards that are trained on once, which gain nothing by waiting


@dataclass(frozen=True)
class Schedule:
    """How training is divided into steps, and each step into shards."""

    steps: int
    size: int  # samples in a shard
    shards: int  # in a step
    reuse: int  # how often each shard is trained on, since a small student takes less time than its targets do


def endless_shards(
    fitting: Fitting, teachers: Mapping[Net, Sequence[str]], student: Net, schedule: Schedule, apply: Mapper
) -> Iterator[Feed]:
    """Yield shards without end, each with the student's inputs and what `Loss.seed` reads.

    `teachers` holds the nets that give the targets, each with the names of the values that it gives.

    They are made in lots that fit in memory, through `apply`. The first lot is one step's, and shows a shard's size.
    """
    runner = fitting.runner
    engine = replace(runner.engine, skip_prepacking=True)
    sessions = [engine.part(net, net.upstream(names), runner.example, names) for net, names in teachers.items()]

    def make_shard(pair: tuple[Samples, Samples], rng: np.random.Generator) -> Feed:
        samples, partners = pair
        varied = vary(samples.stacked(), partners.stacked(), rng)
        feed = trimmed({name: _unstacked(x) for name, x in varied.items()}, runner.dynamic)
        values = dict(feed)
        for session in sessions:
            values |= session.run(feed)
        return feed | fitting.loss.targets(values, student)

    rng = fitting.rng("distil")
    pairs = _batches_with_partners(fitting.samples, schedule.size, runner, rng)
    memory = int(SETTINGS.memory * (REUSED_MEMORY_SHARE if schedule.reuse > 1 else FRESH_MEMORY_SHARE))
    still_needed = ceil(schedule.steps * schedule.shards / schedule.reuse)
    count = schedule.shards
    while True:
        lot = list(apply(make_shard, islice(pairs, count), rng.spawn(count)))
        repeats = schedule.reuse if count > schedule.shards else 1  # a lot of one step would only repeat that step
        for _ in range(repeats):
            for index in rng.permutation(count):
                yield lot[index]
        still_needed -= count
        shard_bytes = sum(x.nbytes for x in lot[0].values())
        count = max(schedule.shards, min(still_needed, memory // shard_bytes))
        lot.clear()  # before the next one is made


def _unstacked(x: Array) -> Array:
    """Turn a stack of samples into a model's input: one sample as it is, and several joined on their batch axis."""
    return x[0, ...] if len(x) == 1 else x[:, 0]


def _batches_with_partners(
    samples: Samples, size: int, runner: Runner, rng: np.random.Generator
) -> Iterator[tuple[Samples, Samples]]:
    """Yield batches of one shape, each with as many random samples to be mixed in, epoch after epoch.

    A batch has `size` samples, or fewer if they are large.
    """
    groups = samples.grouped_by_shape()
    lengths = [_token_counts(group) if size > 1 else None for group in groups]
    while True:
        batches = []
        for group, group_lengths in zip(groups, lengths):
            for rows in _shuffled_batches(len(group), runner.fewer_if_large(size, group), group_lengths, rng):
                batches.append((group, rows))
        for index in rng.permutation(len(batches)):
            group, rows = batches[index]
            yield group[rows], group[rng.integers(len(group), size=len(rows))]


def _token_counts(samples: Samples) -> Array | None:
    """Return how many tokens of each sample are not padding, or None if the samples have no padding mask."""
    if real_tokens(samples[:1].feed()) is None:  # one sample shows that, without reading them all
        return None
    mask = real_tokens(samples.feed())
    return None if mask is None else mask.sum(1)


def _shuffled_batches(count: int, size: int, lengths: Array | None, rng: np.random.Generator) -> Array:
    """Return `[batches, size]`: indices of `count` samples, which repeat if they would not fill one batch.

    Samples of similar `lengths` go together, so that little padding is computed.
    """
    order = rng.permutation(max(count, size)) % count
    order = order[: len(order) // size * size]
    if lengths is not None:
        order = order[np.argsort(lengths[order], kind="stable")]
    return order.reshape(-1, size)
