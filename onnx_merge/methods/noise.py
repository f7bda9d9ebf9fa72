"""Random arrays with the structure of real inputs. Each has about zero mean and unit variance.

Pictures are `[count, channels, *sides]`, with any number of sides.
"""

from collections.abc import Sequence

import numpy as np
from scipy import fft

from ..arrays import Array
from ..settings import SETTINGS
from . import solve

LEAF_GRID = 112  # larger pictures are laid out at this size, and stretched


def _coloured(rng: np.random.Generator, count: int, channels: int, rest: Sequence[int]) -> Array:
    own = rng.standard_normal((count, channels, *rest), np.float32)
    if channels != 3:
        return own
    return SETTINGS.chroma * own + (1 - SETTINGS.chroma**2) ** 0.5 * rng.standard_normal((count, 1, *rest), np.float32)


def _filtered(x: Array, axes: Sequence[int], power: float) -> Array:
    """With amplitudes scaled by the frequency along `axes`, to the minus `power`."""
    sides = [x.shape[axis] for axis in axes]
    frequencies = np.meshgrid(*map(fft.fftfreq, sides[:-1]), fft.rfftfreq(sides[-1]), indexing="ij", sparse=True)
    radius = np.sqrt(sum(f**2 for f in frequencies) + (1 / max(sides)) ** 2)
    falloff = np.expand_dims(radius**-power, tuple(set(range(x.ndim)) - set(axes))).astype(np.float32)
    return fft.irfftn(fft.rfftn(x, axes=axes) * falloff, sides, axes=axes)


def pink(rng: np.random.Generator, count: int, shape: Sequence[int]) -> Array:
    """Amplitudes that fall as 1/f, like those of photographs."""
    sides = shape[1:]
    power = 0.25 + 0.5 * sum(side > 1 for side in sides)
    noise = _filtered(_coloured(rng, count, shape[0], sides), range(2, len(shape) + 1), power)
    return noise / (noise.std() or 1)


def smoothed(x: Array) -> Array:
    """Gradients `[count, ...]` with less of their finest detail, each at unit size or zero."""
    if sides := [axis for axis in range(1, x.ndim) if x.shape[axis] > 4]:
        x = _filtered(x, sides, 0.5)
    size = np.sqrt(np.square(x, dtype=float).mean(tuple(range(1, x.ndim)), keepdims=True))
    return (x / (size + 1e-300)).astype(np.float32)


def dead_leaves(rng: np.random.Generator, count: int, shape: Sequence[int]) -> Array:
    """Overlapping ellipses of all sizes, with texture: the edges and flat regions that pink noise lacks."""
    channels, sides = shape[0], [min(side, LEAF_GRID) for side in shape[1:]]
    places = np.stack(np.meshgrid(*(np.linspace(-1, 1, n, dtype=np.float32) for n in sides), indexing="ij")).reshape(
        len(sides), -1
    )
    pairs = np.triu_indices(len(sides))
    powers = np.vstack([places[pairs[0]] * places[pairs[1]], places, np.ones_like(places[:1])])
    radius = np.sort(0.1 * rng.uniform(0.05, 1, (count, SETTINGS.leaves)) ** -0.8)  # the smallest lie on top
    turn = np.linalg.qr(rng.standard_normal((count, SETTINGS.leaves, len(sides), len(sides))))[0]
    axes = turn / (radius[..., None, None] * np.exp(0.6 * rng.standard_normal((count, SETTINGS.leaves, 1, len(sides)))))
    form, centre = axes @ axes.swapaxes(2, 3), rng.uniform(-1, 1, (count, SETTINGS.leaves, len(sides), 1))
    pull = form @ centre
    quadratic = form[..., *pairs] * (2 - np.equal(*pairs))
    terms = np.concatenate([quadratic, -2 * pull[..., 0], (pull * centre).sum(2)], 2).astype(np.float32)
    terms[:, -1] = 0  # the last leaf is the background
    top = np.stack([((powers.T @ leaves.T) < 1).argmax(1) for leaves in terms])
    colours = 0.85 * _coloured(rng, count, channels, [SETTINGS.leaves]) + 0.35 * _coloured(rng, count, channels, [1])
    flat = np.take_along_axis(colours, top[:, None], 2).reshape(count, channels, *sides)
    for axis, (side, full) in enumerate(zip(sides, shape[1:]), 2):
        flat = flat.take(np.arange(full) * side // full, axis)
        flat = 0.7 * flat + 0.15 * (np.roll(flat, 1, axis) + np.roll(flat, -1, axis))  # real edges are soft
    return flat + 0.5 * pink(rng, count, shape)


def one_sided(rng: np.random.Generator, x: Array) -> Array:
    """Rows of noise with a floor, as pixels and counts have. The floor lies between zero and three means below it."""
    x = 1.7 * np.maximum(x, 0)
    return x - rng.uniform(0, 3 * x.mean(), (len(x), 1)).astype(np.float32)


def shaping(weights: Array) -> tuple[Array, Array]:
    """Two matrices `[factors, inputs]`: noise times either has the correlations that a layer `[out, inputs]` implies.

    Training grows a weight along each direction about as the data's deviation along it. The first matrix follows
    that, less the bulk of singular values that random initialisation leaves in a large layer; the second is flatter.
    """
    weights = weights / (np.abs(weights).max() or 1)
    few = len(weights) < weights.shape[1]
    values, vectors = solve.spectrum(weights @ weights.T if few else weights.T @ weights)
    values = np.maximum(values, 1e-10 * values[0] + 1e-30)
    directions = vectors.T @ weights / np.sqrt(values)[:, None] if few else vectors.T
    bulk = np.median(values) * (len(values) >= 64)
    variances = np.maximum(values - 1.5 * bulk, 0.1 * bulk), values**0.75
    learned, flatter = (directions * np.sqrt(v * weights.shape[1] / v.sum(dtype=float))[:, None] for v in variances)
    return learned.astype(np.float32), flatter.astype(np.float32)


def mean_direction(weights: Array, bias: Array, factors: Array) -> Array:
    """Where the data's mean probably lies, at the length that moves the layer as much as noise times `factors` does.

    Each training step adds `δ` to the bias and `δ·x` to the weights, so the weights regressed on the bias give `x`.
    """
    weights = weights / (np.abs(weights).max() or 1)
    direction = weights.T @ (bias / (np.abs(bias).max() or 1)).astype(np.float32)
    return direction * (np.linalg.norm(factors @ weights.T) / (np.linalg.norm(weights @ direction) + 1e-30))
