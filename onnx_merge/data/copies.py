"""Finds the samples that are copies of each other, exactly or but for rounding and faint noise.

A copy of a fitted sample among the held-out ones would make the result look better than it is.
"""

import zlib
from math import prod

import numpy as np
from scipy.spatial import KDTree

from ..arrays import Array, Feed
from ..methods.solve import finite
from ..runtime.samples import Samples
from ..settings import SETTINGS

FINGERPRINT_SIZE = 12  # enough dimensions to keep distances roughly, and few enough for a k-d tree
BYTES_PER_VALUE = 64  # the memory to allow for one value of a sample: several float64 copies of it
ONE_SIGMA_QUANTILES = [0.16, 0.84]  # of a normal distribution; they give a deviation that ignores outliers


def without_copies(samples: Samples) -> tuple[Samples, Samples]:
    """Keep the first of each set of copies. Returns the ordinary samples, and those with far more copies than usual."""
    firsts, counts = np.unique(originals(samples), return_counts=True)
    is_frequent = counts > SETTINGS.frequent_copies * np.median(counts)
    return samples[firsts[~is_frequent]], samples[firsts[is_frequent]]


def originals(samples: Samples) -> Array:
    """Return, for each sample, the position of the first one that it is a copy of; its own if there is none."""
    result = np.arange(len(samples))
    position_of = {item: position for position, item in enumerate(samples.items)}
    for group in samples.grouped_by_shape():
        positions = np.array([position_of[item] for item in group.items])
        result[positions] = positions[_first_near_duplicates(_fingerprints(group))]
    return result


def _fingerprints(samples: Samples) -> Array:
    """Return a random projection `[samples, up to FINGERPRINT_SIZE]` of standardised samples of one shape."""
    block, _ = samples.items[0]
    width = sum(prod(shape) for shape in block.shapes.values())
    chunk_size = max(2, SETTINGS.memory // (BYTES_PER_VALUE * max(width, 1)))

    first_chunk = _as_matrix(samples[:chunk_size].stacked())
    mean = first_chunk.mean(0)
    deviation = first_chunk.std(0)
    deviation = np.where(deviation > 0, deviation, deviation.max(initial=0) or 1)
    factors = np.random.default_rng(0).standard_normal(width) / deviation

    chunks = []
    for start in range(0, len(samples), chunk_size):
        terms = (_as_matrix(samples[start : start + chunk_size].stacked()) - mean) * factors
        # Each value goes into one dimension only, which is as good as a dense projection and far cheaper.
        sums = [terms[:, dimension::FINGERPRINT_SIZE].sum(1) for dimension in range(min(FINGERPRINT_SIZE, width))]
        chunks.append(np.stack(sums, 1))
    return finite(np.concatenate(chunks))


def _as_matrix(stacked: Feed) -> Array:
    """Return all inputs side by side as floats `[samples, values]`. A string is replaced by its hash."""
    hash_strings = np.vectorize(lambda text: zlib.crc32(str(text).encode()), [float])
    inputs = [hash_strings(x) if x.dtype.kind in "OUS" else x for x in stacked.values()]
    return np.concatenate([x.reshape(len(x), -1) for x in inputs], 1, dtype=float)


def _first_near_duplicates(points: Array) -> Array:
    """Return, for each of the `points`, the index of the first that lies far closer to it than chance would explain."""
    distinct, first_indices, inverse = np.unique(points, axis=0, return_index=True, return_inverse=True)
    deviation = np.ptp(np.quantile(distinct, ONE_SIGMA_QUANTILES, 0), 0) / 2
    distinct = distinct / np.where(deviation > 0, deviation, 1)
    # The nearest of n independent points in d dimensions is about √d · n^(-1/d) away.
    dimensions = max(1, int(np.count_nonzero(deviation)))
    radius = SETTINGS.copy_distance * dimensions**0.5 * len(distinct) ** (-1 / dimensions)

    tree = KDTree(distinct)
    neighbour_distances, _ = tree.query(distinct, [2], distance_upper_bound=radius)  # the nearest is the point itself
    candidates = np.flatnonzero(np.isfinite(neighbour_distances))
    result = first_indices.copy()
    assigned = np.zeros(len(distinct), bool)
    for candidate in candidates[np.argsort(first_indices[candidates])]:
        if not assigned[candidate]:
            members = _isolated_cluster(tree, distinct[candidate], radius)
            result[members[~assigned[members]]] = first_indices[candidate]
            assigned[members] = True
    return result[inverse.ravel()]


def _isolated_cluster(tree: KDTree, point: Array, radius: float) -> Array:
    """Return the indices of the points within `radius` of `point`, up to the last wide jump in their distances.

    Points that no such jump parts from the rest are merely close neighbours in a dense region.
    """
    count = tree.query_ball_point(point, radius, return_length=True)
    distances, nearest = tree.query(point, count + 1)
    before_jump = np.flatnonzero(distances[:-1] <= SETTINGS.copy_distance * distances[1:])
    return nearest[: before_jump[-1] + 1]
