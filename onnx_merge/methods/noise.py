"""Random arrays with the structure of real inputs. Each has about zero mean and unit variance.

Pictures are `[count, channels, *sides]`, with any number of sides.
"""

from collections.abc import Sequence

import numpy as np
from scipy import fft

from ..arrays import Array
from ..settings import SETTINGS
from . import solve

# Filtering
PINK_POWER = 0.25  # amplitudes fall as the frequency to this power,
PINK_POWER_PER_SIDE = 0.5  # and by this more for each side: about 1/f in a photograph, and slower in a sound
SMOOTHING_POWER = 0.5  # the same for a gradient, which should only lose its finest detail
LEAST_SMOOTHED_SIDE = 5  # a shorter axis is more likely to hold channels than positions

# Dead leaves. Positions run from −1 to 1, and the amplitudes add up to a variance of about 1.
LEAF_GRID = 112  # larger pictures are laid out at this size, and stretched
LEAST_RADIUS = 0.1
RADIUS_QUANTILES = (0.05, 1)  # with the power below, the largest leaves just cover the picture
RADIUS_POWER = -0.8  # a power law, since a photograph has many small objects and few large ones
ELONGATION = 0.6  # the deviation of the logarithm of each of an ellipse's axes
LEAF_COLOUR = 0.85  # the amplitude of each leaf's own colour
PICTURE_COLOUR = 0.35  # and of the colour that all leaves of a picture share
TEXTURE = 0.5  # and of the pink noise on top
BLUR_CENTRE = 0.7  # real edges are soft, so a pixel keeps this share of itself,
BLUR_NEIGHBOUR = 0.15  # and takes this share of each neighbour

# One-sided noise
RECTIFIED_GAIN = 1.7  # gives a standard normal unit variance again once its negative half is zeroed
LOWEST_FLOOR = 3  # in means of the rectified noise, below zero

# Correlations that a layer's weights imply
LEAST_BULK = 64  # singular values; of fewer, the median does not show those of the random initialisation
BULK_REMOVED = 1.5  # times that median is taken from each squared singular value,
BULK_LEFT = 0.1  # but this many times it stays, so that no direction is without noise
FLATTER_POWER = 0.75  # of the squared singular values, for a second guess that trusts them less


def pink(rng: np.random.Generator, count: int, shape: Sequence[int]) -> Array:
    """Return `count` pictures of `shape` whose amplitudes fall as 1/f, like those of photographs."""
    channels, *sides = shape
    long_sides = [side for side in sides if side > 1]
    power = PINK_POWER + PINK_POWER_PER_SIDE * len(long_sides)
    noise = _low_pass(_white(rng, count, channels, sides), range(2, len(shape) + 1), power)
    return noise / (noise.std() or 1)


def smoothed(x: Array) -> Array:
    """Return gradients `[count, ...]` with less of their finest detail, each with a mean square of 1 or 0."""
    sample_axes = tuple(range(1, x.ndim))
    spatial_axes = [axis for axis in sample_axes if x.shape[axis] >= LEAST_SMOOTHED_SIDE]
    if spatial_axes:
        x = _low_pass(x, spatial_axes, SMOOTHING_POWER)
    size = np.sqrt(np.square(x, dtype=float).mean(sample_axes, keepdims=True))
    return (x / (size + 1e-300)).astype(np.float32)


def dead_leaves(rng: np.random.Generator, count: int, shape: Sequence[int]) -> Array:
    """Return `count` pictures of `shape` with overlapping, textured ellipses of all sizes.

    This is the dead leaves model of natural images. It has the edges and flat regions that pink noise lacks.
    """
    channels, *sides = shape
    grid = [min(side, LEAF_GRID) for side in sides]
    top_leaves = _top_leaves(_random_ellipses(rng, count, len(grid)), grid)
    colours = LEAF_COLOUR * _white(rng, count, channels, [SETTINGS.leaves])
    colours += PICTURE_COLOUR * _white(rng, count, channels, [1])
    pictures = np.take_along_axis(colours, top_leaves[:, None], 2).reshape(count, channels, *grid)

    for axis, (grid_side, side) in enumerate(zip(grid, sides), start=2):
        pictures = pictures.take(np.arange(side) * grid_side // side, axis)
        pictures = BLUR_CENTRE * pictures + BLUR_NEIGHBOUR * (np.roll(pictures, 1, axis) + np.roll(pictures, -1, axis))
    return pictures + TEXTURE * pink(rng, count, shape)


def one_sided(rng: np.random.Generator, x: Array) -> Array:
    """Give each row of the noise `x` `[n, d]` a floor at a random level, as pixels and counts have one."""
    x = RECTIFIED_GAIN * np.maximum(x, 0)
    depths = rng.uniform(0, LOWEST_FLOOR * x.mean(), (len(x), 1))
    return x - depths.astype(np.float32)


def shaping(weights: Array) -> tuple[Array, Array]:
    """Guess the correlations of a layer's input from its `weights` `[out, inputs]`.

    Returns two matrices `[factors, inputs]`; white noise times either has such correlations. Training grows a weight
    along each direction about as the data's deviation along it. The first matrix follows that, less the bulk of
    singular values that random initialisation leaves in a large layer. The second is flatter.
    """
    energies, directions = _input_directions(weights / (np.abs(weights).max() or 1))
    bulk = np.median(energies) if len(energies) >= LEAST_BULK else 0.0
    learned = np.maximum(energies - BULK_REMOVED * bulk, BULK_LEFT * bulk)
    return _with_variances(directions, learned), _with_variances(directions, energies**FLATTER_POWER)


def mean_direction(weights: Array, bias: Array, factors: Array) -> Array:
    """Guess the mean `[inputs]` of a layer's input from its `weights` `[out, inputs]` and `bias` `[out]`.

    Each training step adds `δ` to the bias and `δ·x` to the weights, so the weights regressed on the bias give `x`.
    The result has the length that moves the layer as much as white noise times `factors`, from `shaping`, does.
    """
    weights = weights / (np.abs(weights).max() or 1)
    bias = (bias / (np.abs(bias).max() or 1)).astype(np.float32)
    direction = weights.T @ bias
    noise_effect = np.linalg.norm(factors @ weights.T)
    own_effect = np.linalg.norm(weights @ direction)
    return direction * (noise_effect / (own_effect + 1e-30))


def _white(rng: np.random.Generator, count: int, channels: int, sides: Sequence[int]) -> Array:
    """Return standard normal pictures. Three channels are taken for colours, which share most of their variance."""
    own = rng.standard_normal((count, channels, *sides), np.float32)
    if channels != 3:
        return own
    brightness = rng.standard_normal((count, 1, *sides), np.float32)
    return SETTINGS.chroma * own + (1 - SETTINGS.chroma**2) ** 0.5 * brightness


def _low_pass(x: Array, axes: Sequence[int], power: float) -> Array:
    """Divide the amplitudes of `x` by their frequency along `axes`, raised to `power`."""
    sides = [x.shape[axis] for axis in axes]
    frequencies = np.meshgrid(*map(fft.fftfreq, sides[:-1]), fft.rfftfreq(sides[-1]), indexing="ij", sparse=True)
    lowest = 1 / max(sides)  # gives the mean a frequency above zero
    radius = np.sqrt(sum(frequency**2 for frequency in frequencies) + lowest**2)
    other_axes = tuple(set(range(x.ndim)) - set(axes))
    falloff = np.expand_dims(radius**-power, other_axes).astype(np.float32)
    return fft.irfftn(fft.rfftn(x, axes=axes) * falloff, sides, axes=axes)


def _random_ellipses(rng: np.random.Generator, count: int, rank: int) -> Array:
    """Return `[count, leaves, terms]`: the leaves of `count` pictures with `rank` sides, from top to bottom.

    A leaf covers the positions `x` where `(x − c)ᵀ Q (x − c) < 1`. Its terms are that polynomial's coefficients: of
    each product of two coordinates, of each coordinate, and of 1.
    """
    leaves = (count, SETTINGS.leaves)
    radius = np.sort(LEAST_RADIUS * rng.uniform(*RADIUS_QUANTILES, leaves) ** RADIUS_POWER)  # the smallest lie on top
    rotation = np.linalg.qr(rng.standard_normal((*leaves, rank, rank)))[0]
    stretch = np.exp(ELONGATION * rng.standard_normal((*leaves, 1, rank)))
    centre = rng.uniform(-1, 1, (*leaves, rank, 1))

    inverse_axes = rotation / (radius[..., None, None] * stretch)
    q = inverse_axes @ inverse_axes.swapaxes(2, 3)
    q_centre = q @ centre
    i, j = np.triu_indices(rank)
    quadratic = q[..., i, j] * np.where(i == j, 1, 2)  # Q has each mixed product twice
    linear = -2 * q_centre[..., 0]
    constant = (q_centre * centre).sum(2)
    terms = np.concatenate([quadratic, linear, constant], 2).astype(np.float32)
    terms[:, -1] = 0  # the last leaf is the background, and covers everything
    return terms


def _top_leaves(ellipses: Array, grid: Sequence[int]) -> Array:
    """Return `[count, positions]`: the first of each picture's `ellipses` that covers each position of the `grid`."""
    ticks = [np.linspace(-1, 1, side, dtype=np.float32) for side in grid]
    positions = np.stack(np.meshgrid(*ticks, indexing="ij")).reshape(len(grid), -1)
    i, j = np.triu_indices(len(grid))
    monomials = np.vstack([positions[i] * positions[j], positions, np.ones_like(positions[:1])])
    return np.stack([(monomials.T @ leaves.T < 1).argmax(1) for leaves in ellipses])


def _input_directions(weights: Array) -> tuple[Array, Array]:
    """Return the squared singular values of `weights`, none of them zero, and its right singular vectors as rows."""
    fewer_outputs = len(weights) < weights.shape[1]
    energies, vectors = solve.spectrum(weights @ weights.T if fewer_outputs else weights.T @ weights)
    energies = np.maximum(energies, 1e-10 * energies[0] + 1e-30)
    if fewer_outputs:
        return energies, vectors.T @ weights / np.sqrt(energies)[:, None]
    return energies, vectors.T


def _with_variances(directions: Array, variances: Array) -> Array:
    """Scale `directions` `[factors, inputs]` to `variances` in these proportions, and to a mean of 1 for an input."""
    deviations = np.sqrt(variances * directions.shape[1] / variances.sum(dtype=float))
    return (directions * deviations[:, None]).astype(np.float32)
