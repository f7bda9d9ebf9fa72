"""Steers synthetic images towards every class. Noise alone leaves most class features of a deep net silent, so they
would look removable, and their loss would not show in the error."""

from collections.abc import Callable

import numpy as np

from ..arrays import Array, Feed
from ..data.samples import Batch
from ..data.synthetic import Numbers
from ..methods import noise
from ..methods.objective import softmax
from ..runtime.backward import Backward
from ..runtime.stages import Stages
from .job import Job
from .sensitivity import probe_size

STEPS = 3
STEP_SIZE = 0.3  # of the samples' deviation
CONFIDENT = 0.9


def steering(job: Job, sources: list[Numbers], rng: np.random.Generator) -> Callable[[Feed], Feed] | None:
    """A function of stacked samples; None unless the model is a classifier of one signal."""
    scored, signals = [tap for tap in job.taps if tap.classes is not None], [s for s in sources if s.is_signal]
    if len(scored) != 1 or len(signals) != 1 or len(job.inputs) != 1:
        return None
    net, name, scores, source = job.structure.net, signals[0].spec.name, scored[0].name, signals[0]
    backward, classes = Backward(job.engine, job.structure, net, [name], [scores]), job.classes or 1

    def gradients(x: Array, wanted: Array) -> Array:
        parts = np.array_split(np.arange(len(x)), -(-len(x) // probe_size(job)))
        batches = [Batch.of({name: np.concatenate(x[part])}) for part in parts]
        stages, result = Stages(job.engine, net, batches, [], optimise=False), np.zeros(x.shape, np.float32)
        for part, values in zip(parts, stages.fetch([*backward.reads, scores])):
            chances = softmax(values[scores].astype(np.float32).reshape(len(part), -1), 1)
            seed = (np.arange(chances.shape[1]) == wanted[part, None]) - chances
            seed[chances[range(len(part)), wanted[part]] > CONFIDENT] = 0
            for _, g in backward.run(values, {scores: seed.reshape(values[scores].shape)}):
                result[part] = np.nan_to_num(g, posinf=0, neginf=0).reshape(-1, *x.shape[1:])
        return result

    def steer(feed: Feed) -> Feed:
        x = feed[name]
        if x.shape[1:] != source.shape:
            return feed
        wanted, size = rng.permutation(max(classes, len(x)))[: len(x)] % classes, STEP_SIZE * x.std(dtype=float)
        for _ in range(STEPS):
            x = source.fitted(x + np.float32(size) * noise.smoothed(gradients(x, wanted)))
        return {name: x}

    return steer
