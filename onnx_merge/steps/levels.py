"""Finds the scale and offset of synthetic inputs, by asking the model."""

from functools import partial

import numpy as np

from ..data.synthetic import Level, Numbers
from ..methods import windows
from ..runtime.compare import Reference, centred
from ..runtime.stages import Stages
from .synthesis import TRIAL_SAMPLES, Synthesiser

# The ways in which images are usually fed, each with a penalty for being the rarer one.
LEVELS = [
    (Level(0.0, 1.0, "standardised"), 0.0),
    (Level(0.45, 0.25, "0 to 1"), 0.2),
    (Level(0.0, 0.5, "-1 to 1"), 0.4),
    (Level(0.0, 60.0, "0 to 255, less the mean"), 0.8),
    (Level(115.0, 60.0, "0 to 255"), 0.6),
]
RESCALINGS = [(0, 0.2), (0, 4), (1, 1), (-1, 1), (0, 20), (4, 4), (-4, 4), (0, 0.03), (0, 200), (100, 100), (0, 5000)]


def infer_levels(maker: Synthesiser) -> None:
    for source in maker.numbers:
        if level := source.known_level(maker.job.rng("level")):
            source.level = level
        elif source.is_signal:
            source.level = min(LEVELS, key=partial(_implausibility, maker, source))[0]
    free = [(source, source.level) for source in maker.numbers if not source.spec.bounds]
    for shift, factor in RESCALINGS if free else ():
        if _outputs_vary(maker):
            return
        for source, level in free:
            source.level = Level(
                level.mean + shift * level.deviation, factor * level.deviation, "rescaled until the outputs varied"
            )


def _outputs_vary(maker: Synthesiser) -> bool:
    job = maker.job
    batches = job.batches(maker.draw(TRIAL_SAMPLES, "trial", checking=True))
    reference = Reference(job.engine, job.structure.net, job.taps, batches)
    return any(reference.variation[tap.name] > 1e-6 * reference.magnitude[tap.name] for tap in job.taps)


def _implausibility(maker: Synthesiser, source: Numbers, candidate: tuple[Level, float]) -> float:
    """On inputs like the real ones, units are neither stuck nor huge, and class scores differ by a few."""
    job, (source.level, penalty) = maker.job, candidate
    layers = [layer for layer in job.structure.layers.values() if layer.kernel.window.size][:6]
    scored = [tap for tap in job.taps if tap.classes is not None]
    names = [layer.output for layer in layers] + [tap.name for tap in scored]
    if not layers:
        return penalty
    found = list(
        Stages(job.engine, job.structure.net, job.batches(maker.draw(TRIAL_SAMPLES, "trial")), []).fetch(names)
    )
    outputs = [np.concatenate([values[layer.output] for values in found]).astype(np.float32) for layer in layers]
    axes = [(0, *range(2, y.ndim)) for y in outputs]
    moments = [(y.mean(at), y.std(at) + 1e-20) for y, at in zip(outputs, axes)]
    stuck = np.mean([np.median(np.log1p((mean / deviation) ** 2)) for mean, deviation in moments])
    size = np.log(np.median(moments[0][1]) / 0.7) ** 2 / (8 if scored else 3)
    for tap in scored:
        scores = np.concatenate([windows.rows(centred(tap, values[tap.name]), tap.classes or 0) for values in found])
        size += min(9, np.log((scores - scores.mean(0)).std() / 1.5 + 1e-20) ** 2) / len(scored)
    return float(np.nan_to_num(penalty + 2 * stuck + size, nan=np.inf))
