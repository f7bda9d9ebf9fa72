"""Neuron merging as the paper defines it: C-weight and C-activation clustering, M-av and M-logit merging.

Arrays have one row for each unit: `incoming` `[d, in]`, `bias` `[d]`, `outgoing` `[d, out]`.
`labels` `[d]` gives each unit's cluster, 0 to K − 1; results have one row for each cluster.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse
from threadpoolctl import threadpool_limits

from ..arrays import Array
from . import solve

INCREASING_AT = np.linspace(-4, 4, 33)  # the usual pre-activations, at which an invertible function must rise
LARGEST_DIP = 1e-3  # a function that falls by less than this anywhere else only shows its rounding
LEAST_RIDGE = 1e-13  # of each diagonal entry, so that collinear inputs can be solved for with a ridge of zero


def cluster(features: Array, count: int, parts: Array, seed: int, threads: int | None = None) -> Array:
    """Return the `labels` of `count` clusters, by k-means on the standardised `features` `[d, any]`.

    `parts` `[d]` gives each unit's part of a grouped Conv. All parts get equally many clusters, and none is empty.
    """
    features = features - features.mean(0, dtype=float)
    spread = features.std(0)
    features = (features / np.where(spread > 0, spread, 1)).astype(np.float32)

    labels = np.zeros(len(features), int)
    distinct_parts = np.unique(parts)
    per_part = count // len(distinct_parts)
    for number, part in enumerate(distinct_parts):
        inside = parts == part
        labels[inside] = number * per_part + _kmeans(features[inside], per_part, seed, threads)
    return labels


def _kmeans(features: Array, count: int, seed: int, threads: int | None) -> Array:
    """Return a label for each row of `features`. An empty cluster takes a member from the largest one."""
    from sklearn.cluster import KMeans  # deferred: the import takes about a second

    with warnings.catch_warnings(), threadpool_limits(threads):
        warnings.simplefilter("ignore")  # of fewer distinct points than clusters, which is mended below
        points = _fewer_coordinates(features).astype(float)  # seeding would convert them at every step
        labels = KMeans(count, n_init=1, random_state=seed).fit_predict(points)
    for empty in np.setdiff1d(np.arange(count), labels):
        largest = np.bincount(labels).argmax()
        last_member = np.flatnonzero(labels == largest)[-1]
        labels[last_member] = empty
    return labels


def _fewer_coordinates(features: Array) -> Array:
    """Return points at the same distances from each other, with one coordinate a point if that saves over half."""
    if features.shape[1] <= 2 * len(features):
        return features
    values, vectors = solve.spectrum(features @ features.T)
    return vectors * np.sqrt(values)


def cluster_sums(values: Array, labels: Array, weights: Array | None = None) -> Array:
    """Sum `values` `[d, ...]` over each cluster into `[K, ...]`, with each unit's entry of `weights` as a factor."""
    if weights is None:
        weights = np.ones(len(labels))
    membership = sparse.csr_array((weights.astype(values.dtype), (labels, np.arange(len(labels)))))
    sums = membership @ values.reshape(len(values), -1)
    return sums.reshape(-1, *values.shape[1:])


def shares(scores: Array, labels: Array) -> Array:
    """Return each unit's share of its cluster's total score. Where that total is zero, the shares are equal."""
    totals = np.bincount(labels, scores)[labels]
    equal_shares = 1 / np.bincount(labels)[labels]
    return np.divide(scores, totals, out=equal_shares, where=totals > 0)


def contributions(incoming: Array, bias: Array, outgoing: Array, gamma: tuple[float, float, float]) -> Array:
    """Return M-av's score for each unit, `γ_in‖w_in‖ + γ_b|b| + γ_out‖w_out‖`."""
    norms = (
        np.linalg.norm(incoming, axis=1),
        np.linalg.norm(bias.reshape(len(bias), -1), axis=1),
        np.linalg.norm(outgoing, axis=1),
    )
    return np.dot(gamma, norms)


@dataclass(frozen=True)
class Activation:
    """An elementwise function, with a table of its `values` on an ascending `grid`."""

    apply: Callable[[Array], Array]
    grid: Array
    values: Array

    @property
    def invertible(self) -> bool:
        """Whether it is strictly increasing around zero, and nowhere decreasing by more than rounding."""
        near_zero = np.interp(INCREASING_AT, self.grid, self.values)
        increasing = (np.diff(near_zero) > 0).all()
        dip = (np.maximum.accumulate(self.values) - self.values).max()
        return bool(np.isfinite(self.values).all() and increasing and dip < LARGEST_DIP)

    def inverse(self, targets: Array, epsilon: float) -> Array:
        """Return the arguments that give the `targets`, once those are clipped to `epsilon` inside the range."""
        values, first = np.unique(np.maximum.accumulate(self.values), return_index=True)
        clipped = np.clip(targets, values[0] + epsilon, values[-1] - epsilon)
        return np.interp(clipped, values, self.grid[first])


def inverse_regression(
    inputs: Array,
    preactivations: Array,
    labels: Array,
    alpha: Array,
    activation: Activation | None,
    epsilon: float,
    ridge: float,
) -> tuple[Array, Array]:
    """Return M-logit's incoming weights `[K, in]` and biases `[K]`, from `inputs` `[n, in]`.

    A merged unit should give its cluster's mean activation, weighted by `alpha` `[d]`, so it is fitted to the inverse
    of that mean. Where the activation has no inverse, it is fitted to the mean of the `preactivations` `[n, d]`.
    """
    if activation and activation.invertible:
        targets = activation.inverse(cluster_sums(activation.apply(preactivations).T, labels, alpha), epsilon)
    else:
        targets = cluster_sums(preactivations.T, labels, alpha)

    design = np.ones((len(inputs), inputs.shape[1] + 1))  # the last column stands for the bias
    design[:, :-1] = inputs
    gram = design.T @ design
    gram[np.diag_indices_from(gram)] += ridge + LEAST_RIDGE * gram.diagonal()
    solution = solve.solve(gram, (targets @ design).T).T
    return solution[:, :-1], solution[:, -1]


def norm_order(incoming: Array, norm: int | None, rng: np.random.Generator) -> Array:
    """Order the units as the baselines do: by falling l1 or l2 `norm` of their incoming weights, or else at random."""
    if norm is None:
        return rng.permutation(len(incoming))
    return np.argsort(-np.linalg.norm(incoming, norm, axis=1), kind="stable")
