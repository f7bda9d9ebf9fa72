"""Knowledge distillation: trains a student's layers to give the original's outputs, on varied inputs."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np

from ..arrays import Array, Feed
from ..data.variations import vary
from ..graph.core.aliases import alias
from ..graph.core.net import Net
from ..graph.layers.layer import Layer, WeightOverflow
from ..graph.layers.readers import borrowed_weights
from ..graph.layers.sharing import grouped
from ..graph.units.groups import Structure
from ..graph.units.student import Student
from ..methods.adam import Adam
from ..progress import announce
from ..quality.judge import Reference
from ..runtime.gradient import Backward
from ..runtime.masks import real_tokens, trimmed
from ..runtime.runner import Runner
from ..runtime.samples import Samples
from ..settings import SETTINGS, Effort
from .loss import Fitting, find_hints
from .weights import Weights

Mapper = Callable[..., Iterator]


@dataclass(frozen=True)
class Schedule:
    steps: int
    size: int  # samples in a shard, which one thread takes
    shards: int  # in a step
    reuse: int  # how often each shard is trained on: a small student takes less time than its targets


def distil(
    fitting: Fitting, structure: Structure, student: Student, checks: Sequence[Reference], work: float, cost: float
) -> Net:
    """Spends `work` on a student whose forward pass has this `cost`. A weight that an edit would copy stays."""
    borrowed, runner, net = borrowed_weights(structure), fitting.runner, student.net
    layers = [x for node in net.upstream(net.outputs) if (x := student.layers.get(node.key)) and x.affine]
    layers = [x for x in layers if x.key not in borrowed or x.weight_name(net) in net.origin]
    uses = grouped((alias(net, layer.weight_name(net)).root, layer) for layer in layers)
    sizes = [weight.size for own in uses if (weight := net.constant(own[0].weight_name(net)))]
    # Training holds about eight copies of each weight, so of a large net only the last layers are trained.
    first = int((4 * np.cumsum(sizes[::-1]) > SETTINGS.memory / 2).sum())
    layers, sizes = [layer for own in uses[first:] for layer in own], sizes[first:]
    plan = _schedule(work, runner, 4 * cost, Effort.update(sizes))
    held = sum(weight.nbytes for weight in structure.net.stored.values())  # the teacher, which runs whole
    if plan.steps < SETTINGS.least_steps or not layers or held > 4 * SETTINGS.memory:
        return net
    loss = fitting.loss.including(find_hints(structure, fitting.loss.task), structure, runner, fitting.samples)
    loss = replace(loss, terms={name: term for name, term in loss.terms.items() if name not in student.changed})
    return _train(replace(fitting, loss=loss), structure, net, layers, checks, plan)


def _schedule(work: float, runner: Runner, each: float, update: float) -> Schedule:
    """`each` sample costs so much to train on, and a batch is large enough to outweigh the `update` of the weights."""
    batch = int(np.clip(update / each, 8, 256))
    shards = min(runner.engine.threads, batch // 4, 8) if batch * each > 1e8 else 1
    shards *= -(-batch // (shards * runner.backward_size))
    size, reuse = -(-batch // shards), int(np.clip(runner.cost / each, 1, 16))
    return Schedule(int(work / (update + size * shards * (each + runner.cost / reuse))), size, shards, reuse)


def _train(
    fitting: Fitting,
    structure: Structure,
    student: Net,
    layers: Sequence[Layer],
    checks: Sequence[Reference],
    plan: Schedule,
) -> Net:
    """The state of least held-out loss, which may be the `student` as it came. It must gain on each of the `checks`."""

    def held_out(net: Net) -> Array:
        return np.array([fitting.loss.mean(check, net) for check in checks])

    start = held_out(student)
    if not (np.isfinite(start) & (start > 0)).all():
        return student
    runner, workers = fitting.runner, min(fitting.runner.engine.threads, plan.shards)
    batches = runner.batches(fitting.samples[: max(16, plan.size)], runner.backward_size)
    weights = Weights(runner.engine, student, layers, batches, structure.ties)
    noise = min(start[0], SETTINGS.far_loss) * plan.size * plan.shards / len(weights.vector)
    rate, adam = min(SETTINGS.most_rate, SETTINGS.rate * noise**0.5), Adam(weights.vector, weights.sizes)
    runner = replace(runner, engine=replace(runner.engine, threads=runner.engine.threads // workers))
    backward = Backward(runner.engine, weights.net, list(fitting.loss.terms), list(weights.views), fitting.loss.seed)
    best, least, share, saved, stalls = student, 1.0, 1.0, weights.vector.copy(), 0
    buffers = np.empty((workers, len(saved)), np.float32)
    with ThreadPoolExecutor(workers) as pool:
        apply: Mapper = pool.map if workers > 1 else map
        shards = _shards(replace(fitting, runner=runner), structure.net, student, plan, apply)
        for steps in np.array_split(np.arange(plan.steps), SETTINGS.rounds):
            for done in steps.tolist():
                announce(f"Distilling (held-out error {(least * start[0]) ** 0.5:.3f})", done, plan.steps)
                lot = list(islice(shards, plan.shards))
                turns = [lot[at::workers] for at in range(workers)]
                gradients = list(apply(partial(weights.gradient, backward), turns, buffers))
                adam.step(gradients, rate * min(10 * (done + 1) / plan.steps, 1 - done / plan.steps), apply)
            last, share = share, np.inf
            with suppress(WeightOverflow):
                share = float((held_out(candidate := weights.result()) / start).max())
            stalls = 0 if share < 0.995 * least else stalls + (not share < 0.995 * last)
            if share < least:
                best, least, saved[:] = candidate, share, weights.vector
            elif not share < 1.25 * least:  # the steps are too long for this net
                weights.vector[:], rate, adam = saved, rate / 3, Adam(weights.vector, weights.sizes)
            if stalls == SETTINGS.rounds // 2:
                break
    return best


def _shards(fitting: Fitting, teacher: Net, student: Net, plan: Schedule, apply: Mapper) -> Iterator[Feed]:
    """Fresh variations with the teacher's targets, without end. They are made in lots that fit in memory."""
    runner, rng = fitting.runner, fitting.rng("distil")
    names = list(dict.fromkeys([*fitting.loss.terms, *(part.name for part in fitting.loss.task.parts)]))
    session = replace(runner.engine, lean=True).part(teacher, teacher.upstream(names), runner.example, names)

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
        room = SETTINGS.memory // (2 if plan.reuse > 1 else 16) // sum(x.nbytes for x in lot[0].values())
        count = max(plan.shards, min(left, room))
        lot.clear()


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
