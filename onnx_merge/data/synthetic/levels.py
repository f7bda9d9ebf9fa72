"""Chooses the mean and deviation of synthetic inputs. Where the graph does not imply them, the model is tried."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...arrays import Array, generator
from ...graph.layers.layer import Layer
from ...runtime.layerwise import LayerwiseRunner
from ...settings import SETTINGS
from .implied_level import implied_level
from .sources import PIXEL_DEVIATION, PIXEL_MEAN, FloatSource, Level
from .synthesis import Synthesiser


@dataclass(frozen=True)
class _ImageConvention:
    """A usual way to scale images for a model."""

    level: Level
    penalty: float  # for being rarer than others


IMAGE_CONVENTIONS = [
    _ImageConvention(Level(0.0, 1.0, "standardised"), penalty=0.0),
    _ImageConvention(Level(PIXEL_MEAN, PIXEL_DEVIATION, "0 to 1"), penalty=0.2),
    _ImageConvention(Level(0.0, 0.5, "-1 to 1"), penalty=0.4),
    _ImageConvention(Level(0.0, 60.0, "0 to 255, less the mean"), penalty=0.8),
    _ImageConvention(Level(115.0, 60.0, "0 to 255"), penalty=0.6),
]

# What to try while the outputs are constant: a shift of the mean, in deviations, and a factor for the deviation.
RESCALINGS = [(0, 0.2), (0, 4), (1, 1), (-1, 1), (0, 20), (4, 4), (-4, 4), (0, 0.03), (0, 200), (100, 100), (0, 5000)]
MIN_OUTPUT_VARIANCE = 1e-6  # as a share of the mean square; an output that varies less counts as constant

# What a trained CNN looks like on real inputs.
INSPECTED_CONVOLUTIONS = 6  # the first few, which feel the input's level most
USUAL_CHANNEL_DEVIATION = 0.7  # after the first convolution
USUAL_SCORE_DEVIATION = 1.5
MAX_SCORE_PENALTY = 9  # on noise the scores may be flat at every level, which must not drown the other signs


def infer_levels(synthesiser: Synthesiser, outputs: Sequence[str]) -> None:
    """Set the `level` of each float source, so that it suits the model and the named `outputs` vary."""
    for source in synthesiser.float_sources:
        level = implied_level(source, generator(synthesiser.seed, "level"))
        if level:
            source.level = level
        elif source.is_signal:
            source.level = _likeliest_image_level(synthesiser, source)
    _rescale_until_outputs_vary(synthesiser, outputs)


def _likeliest_image_level(synthesiser: Synthesiser, source: FloatSource) -> Level:
    """Run the model with `source` at each usual level, and return the level at which it behaves most normally."""
    implausibilities = []
    for convention in IMAGE_CONVENTIONS:
        source.level = convention.level
        implausibilities.append(_implausibility(synthesiser, convention.penalty))
    return IMAGE_CONVENTIONS[np.argmin(implausibilities)].level


def _implausibility(synthesiser: Synthesiser, prior_penalty: float) -> float:
    """Rate the current levels; lower is better.

    On inputs like the real ones, channels are neither stuck nor huge, and class scores differ by a few.
    """
    convolutions = [layer for layer in synthesiser.structure.layers.values() if layer.kernel.window.size]
    convolutions = convolutions[:INSPECTED_CONVOLUTIONS]
    if not convolutions:
        return prior_penalty
    names = [layer.output for layer in convolutions]
    if synthesiser.scores:
        names.append(synthesiser.scores)
    values = _run_trial(synthesiser, names)

    moments = [_channel_moments(y, layer) for y, layer in zip(values, convolutions)]
    # A channel is stuck if its mean is far from zero, compared with its deviation.
    stuck_penalty = np.mean([np.median(np.log1p((mean / deviation) ** 2)) for mean, deviation in moments])
    _, first_deviations = moments[0]
    scale_error = np.log(np.median(first_deviations) / USUAL_CHANNEL_DEVIATION) ** 2
    if synthesiser.scores:  # they tell the scale better than the first layer does, so that weighs less
        scores = values[-1]
        score_error = np.log((scores - scores.mean(0)).std() / USUAL_SCORE_DEVIATION + 1e-20) ** 2
        scale_penalty = scale_error / 8 + min(MAX_SCORE_PENALTY, score_error)
    else:
        scale_penalty = scale_error / 3
    return float(np.nan_to_num(prior_penalty + 2 * stuck_penalty + scale_penalty, nan=np.inf))


def _channel_moments(output: Array, layer: Layer) -> tuple[Array, Array]:
    """Return the mean and the deviation of each channel, from a convolution's `output` as `[samples, values]`."""
    channels = output.reshape(len(output), layer.units, -1)
    return channels.mean((0, 2)), channels.std((0, 2)) + 1e-20


def _rescale_until_outputs_vary(synthesiser: Synthesiser, outputs: Sequence[str]) -> None:
    """Try other levels while the outputs are constant, for the inputs that `--input-range` does not bound."""
    first_levels = {source: source.level for source in synthesiser.float_sources if not source.spec.bounds}
    if not first_levels:
        return
    for shift, factor in RESCALINGS:
        if any(map(_varies, _run_trial(synthesiser, outputs))):
            return
        for source, level in first_levels.items():
            mean = level.mean + shift * level.deviation
            source.level = Level(mean, factor * level.deviation, "rescaled until the outputs varied")


def _varies(y: Array) -> bool:
    return bool(y.var(0).sum() > MIN_OUTPUT_VARIANCE * np.square(y).mean(0).sum())


def _run_trial(synthesiser: Synthesiser, names: Sequence[str]) -> list[Array]:
    """Run a few synthetic samples, and return each named value as `[samples, values]`."""
    batches = synthesiser.runner.batches(synthesiser.draw(SETTINGS.trial_samples, "trial", checking=True))
    runner = LayerwiseRunner(synthesiser.runner.engine, synthesiser.structure.net, batches, goals=[])
    results = list(runner.fetch(names))
    matrices = []
    for name in names:
        parts = [values[name].astype(float).reshape(batch.size, -1) for batch, values in zip(batches, results)]
        matrices.append(np.concatenate(parts))
    return matrices
