"""Weighted ridge regression, with the ridge centred on prior weights."""

import numpy as np

from ..arrays import Array
from ..settings import SETTINGS
from . import solve

MEAN_VARIANCE_SHARE = 0.1  # of the mean variance joins each column's own, so that a silent column has a ridge too
MOMENT_ROUNDS = 2  # of matching the moments after a Relu; each round changes which values pass it
GAIN_LIMITS = (0.8, 1.25)  # of one round, since the mean square of a unit that is seldom active is noisy
SHIFT_DAMPING = 0.02  # joins the share of rows on which a unit is active, so that a silent one is not shifted far


class Design:
    """The design matrix of a regression, and its second moments with the ridge added.

    The `rows` `[n, d]` are centred, if there is an `intercept`, and weighted by `weights` `[n]`, both in place.
    The ridge is at least `floor` times each column's variance, and more where there are few rows for each column.
    `spatial` rows are many positions of few samples, and so get more again.
    """

    def __init__(self, rows: Array, weights: Array | None, intercept: bool, spatial: bool, floor: float) -> None:
        self.intercept = intercept
        self.root_weights: Array | None = None  # [n, 1], what each row has been multiplied by
        effective_rows: float = len(rows)
        if weights is not None:
            self.root_weights = np.sqrt(weights / weights.mean()).astype(np.float32)[:, None]
            effective_rows = float(weights.sum() ** 2 / (weights**2).sum())
        self.rows, self.mean = self.centre_and_weigh(rows)

        self.moments = solve.product(self.rows, self.rows)
        self.moments /= len(rows)
        variances = self.moments.diagonal()
        ridge = _relative_ridge(rows.shape[1] / effective_rows, spatial, floor)
        self.penalty = ridge * (variances + MEAN_VARIANCE_SHARE * variances.mean() + 1e-30)
        self.moments[np.diag_indices_from(self.moments)] += self.penalty

    def average(self, rows: Array) -> Array:
        """Return the weighted mean `[any]` of a matrix `[n, any]` whose rows are those of the design."""
        weights = np.ones(len(rows), np.float32) if self.root_weights is None else self.root_weights[:, 0] ** 2
        return (weights / np.float32(len(rows))) @ rows.astype(np.float32, copy=False)

    def centre_and_weigh(self, rows: Array) -> tuple[Array, Array]:
        """Treat a matrix `[n, any]` as the design's own rows were, in place. Returns it, and the mean taken from it."""
        mean = np.zeros(rows.shape[1], np.float32)
        if self.intercept:
            mean = self.average(rows)
            rows -= mean
        if self.root_weights is not None:
            rows *= self.root_weights
        return rows, mean


def _relative_ridge(columns_per_row: float, spatial: bool, floor: float) -> float:
    """Return the ridge as a share of a column's variance. It grows fast once the columns outnumber the rows."""
    linear = SETTINGS.ridge_per_column * columns_per_row
    if spatial:
        linear *= SETTINGS.spatial_ridge
    return floor + linear + columns_per_row**2


class Ridge:
    """Solves a design's regression for any number of targets, with one factorisation."""

    def __init__(self, design: Design) -> None:
        self.design = design
        self._factor = solve.cholesky(design.moments)

    def solve(self, targets: Array, prior: Array) -> tuple[Array, Array]:
        """Return weights `[out, d]` and an intercept `[out]` for the `targets` `[n, out]`, which are overwritten.

        The ridge pulls the weights towards `prior` `[out, d]`.
        """
        design = self.design
        targets, target_mean = design.centre_and_weigh(targets)
        cross_moments = solve.product(targets, design.rows) / len(targets)
        weights = solve.by_factor(self._factor, (cross_moments + prior * design.penalty).T).T
        return weights.astype(np.float32), target_mean - weights @ design.mean

    def predict(self, weights: Array, intercept: Array) -> Array:
        """Return `[n, out]`: what a solution gives on the design's rows, as they were before centring and weighting."""
        design = self.design
        result = design.rows @ weights.T
        if design.root_weights is not None:
            result /= design.root_weights
        result += (intercept + weights @ design.mean).astype(np.float32)
        return result


def fit_rectified(ridge: Ridge, targets: Array, skips: Array | None, prior: Array) -> tuple[Array, Array]:
    """As `Ridge.solve`, for a layer whose output, plus any `skips` `[n, out]`, goes into a Relu.

    A value that stays below zero is right whatever it is, so a second regression stops fitting it. A regression also
    varies less than its target, which leaves the Relu too quiet; matching the moments after it makes up for that.
    """
    offset = np.float32(0) if skips is None else skips
    weights, intercept = _fit_active_values(ridge, targets, offset, prior)

    average = ridge.design.average
    wanted = np.maximum(targets + offset, 0)
    wanted_mean = average(wanted)
    wanted_square = average(np.square(wanted, out=wanted))
    estimate = ridge.predict(weights, intercept)
    estimate += offset
    for _ in range(MOMENT_ROUNDS):
        if skips is None:  # a gain on the weights would not reach the skip branch
            mean_square = average(np.square(np.maximum(estimate, 0)))
            gain = np.sqrt(wanted_square / (mean_square + 1e-30)).clip(*GAIN_LIMITS)
            weights = weights * gain[:, None]
            intercept = intercept * gain
            estimate *= gain
        # One Newton step: a shift moves the mean after the Relu by the share of the rows that are active.
        shortfall = wanted_mean - average(np.maximum(estimate, 0))
        shift = shortfall / (average(estimate > 0) + SHIFT_DAMPING)
        intercept = intercept + shift
        estimate += shift
    return weights, intercept


def _fit_active_values(ridge: Ridge, targets: Array, offset: Array | np.float32, prior: Array) -> tuple[Array, Array]:
    """Regress twice. Where the Relu zeroes a target, the second takes the nearest such value to the first's result."""
    weights, intercept = ridge.solve(targets.copy(), prior)
    relaxed = np.minimum(ridge.predict(weights, intercept), -offset)
    np.copyto(relaxed, targets, where=targets + offset > 0)
    return ridge.solve(relaxed, prior)
