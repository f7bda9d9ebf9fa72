"""The last step of `auto`: Adam on the narrowed net's true error, where a few hundred steps are cheap."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from ..arrays import Array, Feed
from ..graph.cost import shared_weights
from ..graph.net import Net
from ..graph.taps import Tap
from ..methods.adam import Adam
from ..methods.objective import Objective
from ..runtime.backward import Backward
from ..runtime.compare import tap_mask
from ..runtime.stages import Stages
from . import budget
from .job import Job, Narrowed
from .repair import write_rounded

RATE = 0.015  # of each tensor's root mean square
MOST_EPOCHS = 40
LEAST_STEPS = 60
MOST_BYTES = 2**29


def refine(
    job: Job, teacher: Stages, student: Narrowed, goals: Mapping[Tap, Objective], seconds: float, rate: float
) -> Narrowed | None:
    """Spend about `seconds` of modelled time. None where that is too little, or an op has no derivative."""
    net, names = student.net.copy(), [tap.name for tap in goals]
    samples = sum(batch.size for batch in teacher.batches)
    per_step, per_sample = budget.step_seconds(job, job.widths(student.alive), len(net.nodes))
    size = min(max(batch.size for batch in teacher.batches), int(np.clip(2 * per_step / per_sample, 16, 128)))
    steps = int(min(seconds / (per_step + size * per_sample), MOST_EPOCHS * samples / max(size, 32)))
    held = sum(prod(job.structure.seen.shape[name]) for name in (*names, *job.feeds[0]))
    by_sample = not job.stacks or all(job.structure.seen.shape[name][:1] == (1,) for name in names)
    if steps < LEAST_STEPS or 4 * held * samples > MOST_BYTES or not by_sample:
        return None
    rates = _trainable(job, net)
    backward = Backward(job.engine, job.structure, net, rates, names)
    if not backward.exact:
        return None
    adam = Adam({name: net.array(name) for name in rates}, {name: rate * rms for name, rms in rates.items()}, steps)
    data = [
        {name: values[name] for name in (*names, *job.feeds[0])} for values in teacher.fetch([*names, *job.feeds[0]])
    ]
    feeds = _minibatches(data, [batch.size for batch in teacher.batches], size, job.rng("refine"))
    outputs = [name for name in dict.fromkeys([*backward.reads, *names]) if name in net.producer]
    engine = replace(job.engine, threads=1)  # its threads and those of BLAS would wait on each other at every step
    session = engine.part(
        net,
        net.upstream(outputs),
        {name: net.array(name) for name in rates} | {n: data[0][n] for n in job.feeds[0]},
        outputs,
        optimise=False,
    )
    for _, batch in zip(job.track("Refining", range(steps)), feeds):
        values = batch | {name: value.astype(net.stored[name].dtype, copy=False) for name, value in adam.values.items()}
        values |= session.run(values)
        seeds = {}
        for tap, goal in goals.items():
            mask = tap_mask(tap, batch[tap.name], batch)
            seeds[tap.name] = goal.gradient(values[tap.name].astype(np.float32), batch[tap.name]) * (
                1 if mask is None else mask
            )
        adam.step(dict(backward.run(values | adam.values, seeds)))
    if not all(np.abs(value).max() < np.finfo(net.stored[name].dtype).max for name, value in adam.values.items()):
        return None
    for name, value in adam.values.items():
        net.stored[name] = net.shelf.keep(value.astype(net.stored[name].dtype))
    for layer in job.structure.layers.values():
        if layer.weight_name(net) in rates:
            write_rounded(layer, net, *layer.read(net))
    return Narrowed(net, student.alive)


def _trainable(job: Job, net: Net) -> dict[str, float]:
    """Gives each layer a weight and bias of its own, and returns their typical sizes by name."""
    shared = shared_weights(job.structure)
    sizes: dict[str, float] = {}
    for layer in job.structure.layers.values():
        if not layer.affine or (layer.key in shared and layer.weight_name(net) not in net.origin):
            continue
        for slot in ((layer.key, layer.kernel.weight), layer.bias_slot(net)):
            if slot and (name := net.nodes[slot[0]].input(slot[1])):
                net.put(*slot, value := net.array(name))
                rms = float(np.sqrt(np.mean(np.square(value, dtype=float))))
                weight = sizes.get(layer.weight_name(net), 0.0)
                sizes[net.nodes[slot[0]].inputs[slot[1]]] = max(rms, weight)
    return sizes


def _minibatches(data: Sequence[Feed], sizes: Sequence[int], size: int, rng: np.random.Generator) -> Iterator[Feed]:
    while True:
        picks: list[tuple[int, Array]] = []
        for at, count in enumerate(sizes):
            picks += [(at, rows) for rows in np.array_split(rng.permutation(count), max(1, round(count / size)))]
        for at, rows in (picks[number] for number in rng.permutation(len(picks))):
            yield {name: x[rows] if len(x) == sizes[at] > 1 else x for name, x in data[at].items()}
