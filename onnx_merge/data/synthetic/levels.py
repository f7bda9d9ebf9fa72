"""Finds the scale and offset of synthetic inputs, by asking the model."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ...arrays import Array, generator
from ...runtime.layerwise import LayerwiseRunner
from ...settings import SETTINGS
from .sources import Level, Numbers
from .synthesis import Synthesiser

# The ways in which images are usually fed, each with a penalty for being the rarer one.
LEVELS = [
    (Level(0.0, 1.0, "standardised"), 0.0),
    (Level(0.45, 0.25, "0 to 1"), 0.2),
    (Level(0.0, 0.5, "-1 to 1"), 0.4),
    (Level(0.0, 60.0, "0 to 255, less the mean"), 0.8),
    (Level(115.0, 60.0, "0 to 255"), 0.6),
]
RESCALINGS = [(0, 0.2), (0, 4), (1, 1), (-1, 1), (0, 20), (4, 4), (-4, 4), (0, 0.03), (0, 200), (100, 100), (0, 5000)]


def infer_levels(maker: Synthesiser, outputs: Sequence[str]) -> None:
    for source in maker.numbers:
        if level := source.known_level(generator(maker.seed, "level")):
            source.level = level
        elif source.is_signal:
            source.level = min(LEVELS, key=partial(_implausibility, maker, source))[0]
    free = [(source, source.level) for source in maker.numbers if not source.spec.bounds]
    for shift, factor in RESCALINGS if free else ():
        if any(y.var(0).sum() > 1e-6 * np.square(y).mean(0).sum() for y in _trial(maker, outputs)):
            return
        for source, level in free:
            source.level = Level(
                level.mean + shift * level.deviation, factor * level.deviation, "rescaled until the outputs varied"
            )


def _trial(maker: Synthesiser, names: Sequence[str]) -> list[Array]:
    """Some values, `[samples, *shape]`, on a few samples."""
    batches = maker.runner.batches(maker.draw(SETTINGS.trial_samples, "trial", checking=True))
    found = list(LayerwiseRunner(maker.runner.engine, maker.structure.net, batches, []).fetch(names))
    return [np.concatenate([v[n].astype(float).reshape(b.size, -1) for b, v in zip(batches, found)]) for n in names]


def _implausibility(maker: Synthesiser, source: Numbers, candidate: tuple[Level, float]) -> float:
    """On inputs like the real ones, units are neither stuck nor huge, and class scores differ by a few."""
    source.level, penalty = candidate
    if not (layers := [layer for layer in maker.structure.layers.values() if layer.kernel.window.size][:6]):
        return penalty
    found = _trial(maker, [*(layer.output for layer in layers), *filter(None, [maker.scores])])
    channels = [y.reshape(len(y), layer.units, -1) for y, layer in zip(found, layers)]
    moments = [(y.mean((0, 2)), y.std((0, 2)) + 1e-20) for y in channels]
    stuck = np.mean([np.median(np.log1p((mean / deviation) ** 2)) for mean, deviation in moments])
    size = np.log(np.median(moments[0][1]) / 0.7) ** 2 / (8 if maker.scores else 3)
    if maker.scores:
        size += min(9, np.log((found[-1] - found[-1].mean(0)).std() / 1.5 + 1e-20) ** 2)
    return float(np.nan_to_num(penalty + 2 * stuck + size, nan=np.inf))
