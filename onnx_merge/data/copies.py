"""Finds the samples that are copies of each other, exactly or but for rounding and faint noise."""

import zlib
from math import prod

import numpy as np
from scipy.spatial import KDTree

from ..arrays import Array, Feed
from ..methods.solve import finite
from ..runtime.samples import Samples
from ..settings import SETTINGS

DIMENSIONS = 12  # of a fingerprint: enough to keep distances roughly, and few enough for a k-d tree


def without_copies(samples: Samples) -> tuple[Samples, Samples]:
    """The first of each set of copies. Those that are far more frequent than the rest are returned apart."""
    firsts, counts = np.unique(originals(samples), return_counts=True)
    frequent = counts > SETTINGS.frequent_copies * np.median(counts)
    return samples[firsts[~frequent]], samples[firsts[frequent]]


def originals(samples: Samples) -> Array:
    """For each sample, the position of the first one that it is a copy of; its own if there is none."""
    found = np.arange(len(samples))
    position = {item: at for at, item in enumerate(samples.items)}
    for alike in samples.alike():
        positions = np.array([position[item] for item in alike.items])
        found[positions] = positions[_leaders(_fingerprints(alike))]
    return found


def _fingerprints(samples: Samples) -> Array:
    """`[samples, up to DIMENSIONS]`: a random projection of the standardised inputs. The samples have one shape."""
    width = sum(map(prod, samples.items[0][0].shapes.values()))
    step = max(2, SETTINGS.memory // (64 * max(width, 1)))
    first = _numbers(samples[:step].stacked())
    centre, spread = first.mean(0), first.std(0)
    spread = np.where(spread > 0, spread, spread.max(initial=0) or 1)
    factors = np.random.default_rng(0).standard_normal(width) / spread
    found = []
    for start in range(0, len(samples), step):
        terms = (_numbers(samples[start : start + step].stacked()) - centre) * factors
        found.append(np.stack([terms[:, at::DIMENSIONS].sum(1) for at in range(min(DIMENSIONS, width))], 1))
    return finite(np.concatenate(found))


def _numbers(stacked: Feed) -> Array:
    """`[samples, values]`. A string is given a number that says only whether it equals another."""
    as_number = np.vectorize(lambda text: zlib.crc32(str(text).encode()), [float])
    columns = [as_number(x) if x.dtype.kind in "OUS" else x for x in stacked.values()]
    return np.concatenate([x.reshape(len(x), -1) for x in columns], 1, dtype=float)


def _leaders(points: Array) -> Array:
    """For each point, the first one that lies far closer to it than so many independent points would."""
    distinct, firsts, inverse = np.unique(points, axis=0, return_index=True, return_inverse=True)
    spread = np.ptp(np.quantile(distinct, [0.16, 0.84], 0), 0) / 2  # the deviation, without the outliers
    distinct = distinct / np.where(spread > 0, spread, 1)
    dimensions = max(1, int(np.count_nonzero(spread)))
    radius = SETTINGS.copy_distance * dimensions**0.5 * len(distinct) ** (-1 / dimensions)
    tree = KDTree(distinct)
    crowded = np.flatnonzero(np.isfinite(tree.query(distinct, [2], distance_upper_bound=radius)[0]))
    leaders, settled = firsts.copy(), np.zeros(len(distinct), bool)
    for at in crowded[np.argsort(firsts[crowded])]:
        if not settled[at]:
            near = _huddle(tree, distinct[at], radius)
            leaders[near[~settled[near]]] = firsts[at]
            settled[near] = True
    return leaders[inverse.ravel()]


def _huddle(tree: KDTree, point: Array, radius: float) -> Array:
    """The points within `radius` of one, up to a wide gap. Without such a gap they are merely close neighbours."""
    count = tree.query_ball_point(point, radius, return_length=True)
    distances, nearest = tree.query(point, count + 1)
    before_gap = np.flatnonzero(distances[:-1] <= SETTINGS.copy_distance * distances[1:])
    return nearest[: before_gap[-1] + 1]
