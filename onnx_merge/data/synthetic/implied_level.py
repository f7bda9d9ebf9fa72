"""Reads the mean and deviation of an input from `--input-range`, or from the weights of the first layer."""

import numpy as np

from ...arrays import Array
from ...graph.core.net import Node
from ...graph.layers.layer import Layer
from ...methods import solve, windows
from ...settings import SETTINGS
from .sources import FloatSource, Level

MEAN_RIDGE = 1e-2  # as a share of the mean eigenvalue; the first layer may not show every direction of the mean
MIN_UNIT_DEVIATION = 1e-3  # as a share of the largest; a quieter unit is dead, and says nothing of the input
NORMALISED_SPREAD_FACTOR = 2.5  # a graph that centres its input probably standardises it, so more spread is believed

# How much noise is run through the first layer: so many elements, within these numbers of samples.
TRIAL_ELEMENTS = 2**19
TRIAL_SAMPLES = (4, 256)


def implied_level(source: FloatSource, rng: np.random.Generator) -> Level | None:
    """Return the level that the options or the graph imply for an input; None where several are plausible."""
    if source.spec.bounds:
        return _level_from_range(source, rng, *source.spec.bounds)
    layer = source.layer
    if not layer:
        return None
    level = _level_from_batch_norm(source, layer, rng)
    if level or source.is_signal:
        return level
    reason = "from the graph's normalisation" if source.entry.shifts else "from the first layer's weights"
    return Level(0.0, _deviation_for_dense_layer(source, layer, rng), reason, mean_is_unknown=True)


def _level_from_range(source: FloatSource, rng: np.random.Generator, low: float, high: float) -> Level:
    """Return a level that covers the range with two deviations on each side of its middle, or that centres on zero."""
    entry = source.entry
    middle = (low + high) / 2 * entry.scale + entry.offset
    deviation = float((high - low) / 4 * np.abs(entry.scale).mean())
    contains_zero = np.abs(middle) <= 2.01 * deviation  # for each element; with a margin for rounding
    if source.layer and not source.is_signal and contains_zero.mean() > 0.5:
        # Zero is where sparse inputs, such as the pixels of digits, mostly lie.
        dense_deviation = _deviation_for_dense_layer(source, source.layer, rng)
        return Level(0.0, min(2 * deviation, dense_deviation), "within --input-range")
    return Level(middle, deviation, "from --input-range")


def _level_from_batch_norm(source: FloatSource, layer: Layer, rng: np.random.Generator) -> Level | None:
    """Return the level that a BatchNormalization at the end of the first layer implies, if there is one.

    On real inputs its output has the mean `beta` and the deviation `|gamma|`, and we solve for that level.
    """
    norm = _final_batch_norm(source, layer)
    if norm is None:
        return None
    gamma = source.net.array(norm.inputs[1]).astype(float)
    beta = source.net.array(norm.inputs[2]).astype(float)

    weights = source.layer_weights.sum(2)  # `[out, in]`: the effect of an input that is the same at every tap
    gram = solve.product(weights, weights)
    ridge = MEAN_RIDGE * (gram.trace() / len(gram) + 1e-30)
    mean = solve.solve(gram + ridge * np.eye(len(gram)), weights.T @ (beta - source.layer_bias))
    trailing_axes = source.entry.index.ndim - layer.kernel.in_axis - 1
    mean = mean.reshape(-1, *[1] * trailing_axes)

    unit_deviations = _unit_deviations(source, layer, rng)
    usable = (unit_deviations > MIN_UNIT_DEVIATION * unit_deviations.max()) & (gamma != 0)
    if not usable.any():
        return None
    deviation = float(np.median(np.abs(gamma[usable]) / unit_deviations[usable]))
    return Level(mean, deviation, "from the first BatchNormalization")


def _final_batch_norm(source: FloatSource, layer: Layer) -> Node | None:
    nodes = [source.net.nodes[key] for key in layer.tail]
    norms = [node for node in nodes if node.op == "BatchNormalization"]
    if norms and norms[-1].outputs[0] == layer.output:
        return norms[-1]
    return None


def _deviation_for_dense_layer(source: FloatSource, layer: Layer, rng: np.random.Generator) -> float:
    """Return the deviation nearest to 1 at which the layer's outputs spread as those of a trained layer usually do."""
    spread = float(np.sqrt(np.mean(_unit_deviations(source, layer, rng) ** 2))) or 1.0
    low, high = SETTINGS.layer_spread
    if source.entry.shifts:
        high = NORMALISED_SPREAD_FACTOR * high
    return float(np.clip(spread, low, high)) / spread


def _unit_deviations(source: FloatSource, layer: Layer, rng: np.random.Generator) -> Array:
    """Return the deviation of each of the first layer's units, `[out]`, on noise of unit variance."""
    count = int(np.clip(TRIAL_ELEMENTS // source.entry.index.size, *TRIAL_SAMPLES))
    x = source.unit_noise(rng, count)
    if source.is_signal:
        window = layer.kernel.window
        x = x.reshape(-1, *x.shape[2:])
        output_sides = [
            max(1, (side - reach) // stride + 1)
            for side, reach, stride in zip(x.shape[2:], window.reach, window.strides)
        ]
        rows = windows.patches(x, 1, window, (0, 0, *output_sides))
    else:
        rows = windows.rows(x, layer.kernel.in_axis + 1)
    outputs = rows.reshape(len(rows), -1) @ windows.flat(source.layer_weights).T
    return outputs.std(0, dtype=float)
