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


def cluster(features: Array, count: int, parts: Array, seed: int, threads: int | None = None) -> Array:
    """k-means on standardised features, with equally many clusters in each part, and none empty."""
    from sklearn.cluster import KMeans  # deferred: the import takes about a second

    features = features - features.mean(0, dtype=float)
    spread = features.std(0)
    features = (features / np.where(spread > 0, spread, 1)).astype(np.float32)
    labels, names = np.zeros(len(features), int), np.unique(parts)
    each = count // len(names)
    for number, part in enumerate(names):
        with warnings.catch_warnings(), threadpool_limits(threads):
            warnings.simplefilter("ignore")  # fewer distinct points than clusters; mended below
            points = _compressed(features[parts == part]).astype(float)  # seeding would convert them at every step
            found = KMeans(each, n_init=1, random_state=seed).fit_predict(points)
        for empty in np.setdiff1d(np.arange(each), found):
            found[np.flatnonzero(found == np.bincount(found).argmax())[-1]] = empty
        labels[parts == part] = number * each + found
    return labels


def _compressed(features: Array) -> Array:
    """The same distances in no more coordinates than there are points."""
    if features.shape[1] <= 2 * len(features):
        return features
    values, vectors = solve.spectrum(features @ features.T)
    return vectors * np.sqrt(values)


def cluster_sums(values: Array, labels: Array, weights: Array | None = None) -> Array:
    weights = np.ones(len(labels)) if weights is None else weights
    members = sparse.csr_array((weights.astype(values.dtype), (labels, np.arange(len(labels)))))
    return (members @ values.reshape(len(values), -1)).reshape(-1, *values.shape[1:])


def shares(scores: Array, labels: Array) -> Array:
    """Each unit's part of its cluster's score; equal parts where the cluster has none."""
    totals = np.bincount(labels, scores)[labels]
    return np.divide(scores, totals, out=1 / np.bincount(labels)[labels], where=totals > 0)


def contributions(incoming: Array, bias: Array, outgoing: Array, gamma: tuple[float, float, float]) -> Array:
    """M-av's score `γ_in‖w_in‖ + γ_b|b| + γ_out‖w_out‖`."""
    norms = (
        np.linalg.norm(incoming, axis=1),
        np.linalg.norm(bias.reshape(len(bias), -1), axis=1),
        np.linalg.norm(outgoing, axis=1),
    )
    return np.dot(gamma, norms)


@dataclass(frozen=True)
class Activation:
    """An elementwise function, with a table of it on an ascending grid."""

    apply: Callable[[Array], Array]
    grid: Array
    values: Array

    @property
    def invertible(self) -> bool:
        """Strictly increasing around zero, and nowhere decreasing by more than rounding."""
        near = np.interp(np.linspace(-4, 4, 33), self.grid, self.values)
        dip = (np.maximum.accumulate(self.values) - self.values).max()
        return bool(np.isfinite(self.values).all() and (np.diff(near) > 0).all() and dip < 1e-3)

    def inverse(self, targets: Array, epsilon: float) -> Array:
        """Targets are clipped to `epsilon` inside the function's range."""
        values, first = np.unique(np.maximum.accumulate(self.values), return_index=True)
        return np.interp(np.clip(targets, values[0] + epsilon, values[-1] - epsilon), values, self.grid[first])


def inverse_regression(
    inputs: Array,
    before: Array,
    labels: Array,
    alpha: Array,
    activation: Activation | None,
    epsilon: float,
    ridge: float,
) -> tuple[Array, Array]:
    """M-logit's incoming weights and bias, from `inputs` `[n, in]` and pre-activations `before` `[n, d]`."""
    if activation and activation.invertible:
        targets = activation.inverse(cluster_sums(activation.apply(before).T, labels, alpha), epsilon)
    else:
        targets = cluster_sums(before.T, labels, alpha)
    design = np.ones((len(inputs), inputs.shape[1] + 1))
    design[:, :-1] = inputs
    gram = design.T @ design
    gram[np.diag_indices_from(gram)] += ridge + 1e-13 * gram.diagonal()
    solution = solve.solve(gram, (targets @ design).T).T
    return solution[:, :-1], solution[:, -1]


def norm_order(incoming: Array, method: str, rng: np.random.Generator) -> Array:
    """The baselines: units by falling l1 or l2 norm, or at random."""
    if method == "random":
        return rng.permutation(len(incoming))
    return np.argsort(-np.linalg.norm(incoming, 1 if method == "l1" else 2, axis=1), kind="stable")
