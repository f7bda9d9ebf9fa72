"""Knowledge distillation: trains every layer of a student to give the original's outputs, on varied inputs."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from ..arrays import Feed
from ..data.variations import vary
from ..graph.layers import Layer, WeightOverflow
from ..graph.net import Net
from ..progress import announce
from ..quality.judge import Reference
from ..runtime.gradient import Backward
from ..runtime.masks import real_tokens, trimmed
from ..runtime.samples import Samples
from ..settings import SETTINGS
from .loss import Fitting
from .weights import Weights
from ..methods.adam import Adam

X = lambda k, d: float(os.environ.get(k, d))

Mapper = Callable[..., Iterator]


@dataclass(frozen=True)
class Schedule:
    steps: int
    size: int  # samples in a shard, which one thread takes
    shards: int  # in a step
    reuse: int  # how often each shard is trained on: a small student takes less time than its targets


def distil(
    fitting: Fitting, teacher: Net, student: Net, layers: Sequence[Layer], validation: Reference, plan: Schedule
) -> Net:
    """The state of least loss on the `validation` samples, which may be the `student` as it came."""
    engine, loss = fitting.runner.engine, fitting.loss

    def held_out(net: Net) -> float:
        return loss.total(zip(validation, validation.run(net))) / sum(validation.sizes)

    best, least = student, held_out(student)
    if not 0 < least < np.inf:
        return student
    runner, workers = fitting.runner, min(engine.threads, plan.shards)
    weights = Weights(engine, student, layers, runner.batches(fitting.samples[: 4 * plan.size], runner.backward_size))
    adam, engine = Adam(weights.vector, weights.sizes), replace(engine, threads=engine.threads // workers)
    backward = Backward(engine, weights.net, list(loss.terms), list(weights.views), loss.seed)
    rate, done = SETTINGS.rate, 0
    with ThreadPoolExecutor(workers) as pool:
        apply: Mapper = pool.map if workers > 1 else map
        shards = _shards(replace(fitting, runner=replace(runner, engine=engine)), teacher, student, plan, apply)
        if X("V", 0): print(f"{least:.4f} ->", end=" ")
        for number in range(SETTINGS.rounds):
            while done < plan.steps * (number + 1) // SETTINGS.rounds:
                announce(f"Distilling (held-out error {least**0.5:.3f})", done, plan.steps)
                lot = list(islice(shards, plan.shards))
                gradients = list(apply(lambda shard: weights.flat(backward.run(shard | weights.views)[0]), lot))
                adam.step(gradients, rate * min(10 * (done + 1) / plan.steps, 1 - done / plan.steps), apply)
                done += 1
            found = np.inf
            with suppress(WeightOverflow):
                found = held_out(candidate := weights.result())
            if X("V", 0): print(f"{found:.4f}", end=" " if number < SETTINGS.rounds - 1 else f" | {plan}\n")
            if found < least or X("LAST", 0):
                best, least = candidate, found
    return best


def _shards(fitting: Fitting, teacher: Net, student: Net, plan: Schedule, apply: Mapper) -> Iterator[Feed]:
    """Fresh variations with the teacher's targets, without end. They are made in lots that fit in memory."""
    runner, names, rng = fitting.runner, list(fitting.loss.terms), fitting.rng("distil")
    session = runner.engine.part(teacher, teacher.upstream(names), runner.example, names)

    def make(pair: tuple[Samples, Samples], rng: np.random.Generator) -> Feed:
        varied = vary(pair[0].stacked(), pair[1].stacked(), rng)
        feed = trimmed({n: x[0, ...] if len(x) == 1 else x[:, 0] for n, x in varied.items()}, runner.dynamic)
        return feed | fitting.loss.targets(feed | session.run(feed), student)

    pairs, count = _pairs(fitting.samples, plan.size, rng), plan.shards
    left = -(-plan.steps * plan.shards // plan.reuse)
    while True:
        lot = list(apply(make, islice(pairs, count), rng.spawn(count)))
        for _ in range(plan.reuse if count > plan.shards else 1):
            yield from (lot[at] for at in rng.permutation(count))
        left -= count
        count = max(plan.shards, min(left, SETTINGS.memory // 2 // sum(x.nbytes for x in lot[0].values())))


def _pairs(samples: Samples, size: int, rng: np.random.Generator) -> Iterator[tuple[Samples, Samples]]:
    """Batches of one shape and of similar lengths, each with partners to be mixed in; epoch after epoch."""
    groups = samples.alike()
    masks = [
        real_tokens(group.feed()) if real_tokens(group[:1].feed()) is not None and size > 1 else None
        for group in groups
    ]
    while True:
        batches = []
        for group, mask in zip(groups, masks):
            order = rng.permutation(max(len(group), size)) % len(group)
            order = order[: len(order) // size * size]
            order = order if mask is None else order[np.argsort(mask[order].sum(1), kind="stable")]
            batches += [(group, rows) for rows in order.reshape(-1, size)]
        for group, rows in (batches[at] for at in rng.permutation(len(batches))):
            yield group[rows], group[rng.integers(len(group), size=size)]


def schedule(work: float, teacher: float, student: float, weights: float, most: int, threads: int) -> Schedule:
    """Spends `work`, given the cost of a sample's forward pass through each net and that of a step for its weights.

    A batch is large enough to outweigh that step; `most` samples fit in a shard.
    """
    each = 4 * student
    batch = int(np.clip(X("BATCH", 2) * weights / each, X("LEAST", 8), 256))
    shards = max(-(-batch // most), min(threads, batch // 2, 4) if batch * each > 1e8 else 1)
    size, reuse = -(-batch // shards), int(np.clip(X("REUSE", 1) * teacher / each, 1, 16))
    return Schedule(int(work / (weights + size * shards * (each + teacher / reuse))), size, shards, reuse)
