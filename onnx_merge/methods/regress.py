"""Weighted ridge regression, with the ridge centred on prior weights."""

import numpy as np

from ..arrays import Array
from ..settings import SETTINGS
from . import solve


class Design:
    """The rows `[n, d]` of a regression, centred and weighted in place, and their second moments with a ridge.

    The ridge is at least `floor` times each column's variance, and more where there are few rows for each column.
    `spatial` rows come from few samples.
    """

    def __init__(self, rows: Array, weights: Array | None, intercept: bool, spatial: bool, floor: float) -> None:
        self.intercept = intercept
        self.root = None if weights is None else np.sqrt(weights / weights.mean()).astype(np.float32)[:, None]
        count = len(rows) if weights is None else float(weights.sum() ** 2 / (weights**2).sum())
        self.rows, self.mean = self.prepare(rows)
        self.moments = solve.product(self.rows, self.rows)
        self.moments /= len(rows)
        crowding = rows.shape[1] / count
        ridge = floor + SETTINGS.ridge_per_column * crowding * (SETTINGS.spatial_ridge if spatial else 1) + crowding**2
        self.penalty = ridge * (self.moments.diagonal() + 0.1 * self.moments.diagonal().mean() + 1e-30)
        self.moments[np.diag_indices_from(self.moments)] += self.penalty

    def average(self, rows: Array) -> Array:
        weights = np.ones(len(rows), np.float32) if self.root is None else self.root[:, 0] ** 2
        return (weights / np.float32(len(rows))) @ rows.astype(np.float32, copy=False)

    def prepare(self, rows: Array) -> tuple[Array, Array]:
        mean = np.zeros(rows.shape[1], np.float32)
        if self.intercept:
            rows -= (mean := self.average(rows))
        if self.root is not None:
            rows *= self.root
        return rows, mean


class Ridge:
    """Solves for any number of targets with one factorisation."""

    def __init__(self, design: Design) -> None:
        self.design, self._factor = design, solve.cholesky(design.moments)

    def solve(self, targets: Array, prior: Array) -> tuple[Array, Array]:
        """Weights `[out, d]` and intercept `[out]` for `targets` `[n, out]`, which are overwritten."""
        design = self.design
        targets, mean = design.prepare(targets)
        cross = solve.product(targets, design.rows) / len(targets)
        weights = solve.by_factor(self._factor, (cross + prior * design.penalty).T).T
        return weights.astype(np.float32), mean - weights @ design.mean

    def predict(self, weights: Array, intercept: Array) -> Array:
        design = self.design
        result = design.rows @ weights.T
        if design.root is not None:
            result /= design.root
        result += (intercept + weights @ design.mean).astype(np.float32)
        return result


def fit_rectified(ridge: Ridge, targets: Array, skips: Array | None, prior: Array) -> tuple[Array, Array]:
    """Weights and intercept for a layer whose output, plus `skips`, goes into a Relu.

    A value that stays below zero is right whatever it is, so a second round stops fitting it. A regression also
    varies less than its target, which leaves the Relu too quiet; matching the moments after it makes up for that.
    """
    offset, average = np.float32(0) if skips is None else skips, ridge.design.average
    estimate = np.minimum(ridge.predict(*ridge.solve(targets.copy(), prior)), -offset)
    np.copyto(estimate, targets, where=targets + offset > 0)
    weights, intercept = ridge.solve(estimate, prior)
    estimate, wanted = ridge.predict(weights, intercept), np.maximum(targets + offset, 0)
    mean, energy = average(wanted), average(np.square(wanted, out=wanted))
    estimate += offset
    for _ in range(2):
        if skips is None:
            gain = np.sqrt(energy / (average(np.square(np.maximum(estimate, 0))) + 1e-30)).clip(0.8, 1.25)
            weights, intercept = weights * gain[:, None], intercept * gain
            estimate *= gain
        shift = (mean - average(np.maximum(estimate, 0))) / (average(estimate > 0) + 0.02)
        intercept = intercept + shift
        estimate += shift
    return weights, intercept
