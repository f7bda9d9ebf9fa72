"""Weighted ridge regression, with the ridge centred on prior weights."""

import numpy as np
from scipy import linalg
from scipy.linalg import blas

from ..arrays import Array

RIDGE_PER_COLUMN = 0.03
SPATIAL_FACTOR = 8
RECTIFIED_ROUNDS = 1
MOMENT_ROUNDS = 2


class Design:
    """The rows `[n, d]` of a regression, centred and weighted in place, and their second moments."""

    def __init__(self, rows: Array, weights: Array | None, intercept: bool) -> None:
        self.intercept = intercept
        self.root = None if weights is None else np.sqrt(weights / weights.mean()).astype(np.float32)[:, None]
        self.count = len(rows) if weights is None else float(weights.sum() ** 2 / (weights**2).sum())  # effective
        self.rows, self.mean = self.prepare(rows)
        upper = blas.ssyrk(1 / len(rows), self.rows.T, lower=True).T
        self.moments = upper.astype(float)  # the upper triangle
        self.scale = self.moments.diagonal() + 0.1 * self.moments.diagonal().mean() + 1e-30

    def average(self, rows: Array) -> Array:
        weights = np.ones(len(rows), np.float32) if self.root is None else self.root[:, 0] ** 2
        return weights @ rows.astype(np.float32, copy=False) / np.float32(len(rows))

    def prepare(self, rows: Array) -> tuple[Array, Array]:
        mean = np.zeros(rows.shape[1], np.float32)
        if self.intercept:
            rows -= (mean := self.average(rows))
        if self.root is not None:
            rows *= self.root
        return rows, mean

    def regularised(self, ridge: float) -> Array:
        """`G + Λ`, with `Λ = ridge · (diag G + 0.1 · mean diag G)`."""
        full = self.moments + self.moments.T
        np.fill_diagonal(full, self.moments.diagonal() + ridge * self.scale)
        return full


class Ridge:
    """Solves for any number of targets with one factorisation."""

    def __init__(self, design: Design, ridge: float) -> None:
        self._design, self._penalty = design, ridge * design.scale
        matrix = design.moments
        matrix[np.diag_indices_from(matrix)] += self._penalty
        self._factor = linalg.cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)

    def solve(self, targets: Array, prior: Array) -> tuple[Array, Array]:
        """Weights `[out, d]` and intercept `[out]` for `targets` `[n, out]`, which are overwritten."""
        design = self._design
        targets, mean = design.prepare(targets)
        cross = (targets.T @ design.rows).astype(float) / len(targets)
        weights = linalg.cho_solve(self._factor, (cross + prior * self._penalty).T, check_finite=False).T
        return weights.astype(np.float32), mean - weights @ design.mean

    def mean(self, values: Array) -> Array:
        return self._design.average(values)

    def predict(self, weights: Array, intercept: Array) -> Array:
        design = self._design
        result = design.rows @ weights.T
        if design.root is not None:
            result /= design.root
        result += (intercept + weights @ design.mean).astype(np.float32)
        return result


def strength(design: Design, floor: float, spatial: bool) -> float:
    """More ridge where there are few rows for each column. Positions of one image are worth less than separate rows."""
    return floor + RIDGE_PER_COLUMN * (SPATIAL_FACTOR if spatial else 1) * design.rows.shape[1] / design.count


def cross_validated(design: Design, targets: Array, prior: Array, least: float) -> float:
    """The ridge, from `least` up, with the lowest generalised cross-validation score."""
    root = np.sqrt(design.scale)
    spectrum, basis = linalg.eigh(design.moments / root / root[:, None], lower=False, driver="evd", check_finite=False)
    residual = design.prepare(targets.copy())[0] - design.rows @ prior.T
    energy = np.square(basis.T @ (design.rows.T @ residual / len(residual) / root[:, None])).sum(1)
    ridges, spectrum = least * 2.0 ** np.arange(14)[:, None], np.maximum(spectrum, 0)
    explained = (energy * (spectrum + 2 * ridges) / (spectrum + ridges) ** 2).sum(1)
    left = np.maximum(np.square(residual, dtype=float).sum() / len(residual) - explained, 0)
    free = np.maximum(1 - (1 + (spectrum / (spectrum + ridges)).sum(1)) / design.count, 1e-3)
    return float(ridges[np.argmin(left / free**2), 0])


def fit_rectified(ridge: Ridge, targets: Array, skips: Array | None, prior: Array) -> tuple[Array, Array]:
    """Weights and intercept for a layer whose output, plus `skips`, goes into a Relu.

    A value that stays below zero is right whatever it is, so later rounds stop fitting it. A regression also
    varies less than its target, which leaves the Relu too quiet; matching the moments after it makes up for that.
    """
    offset = np.float32(0) if skips is None else skips
    active = targets + offset > 0
    weights, intercept = ridge.solve(targets.copy(), prior)
    for _ in range(RECTIFIED_ROUNDS):
        estimate = np.minimum(ridge.predict(weights, intercept), -offset)
        np.copyto(estimate, targets, where=active)
        weights, intercept = ridge.solve(estimate, prior)
    estimate, wanted = ridge.predict(weights, intercept), np.maximum(targets + offset, 0)
    mean, energy = ridge.mean(wanted), ridge.mean(np.square(wanted, out=wanted))
    estimate += offset
    for _ in range(MOMENT_ROUNDS):
        if skips is None:
            gain = np.sqrt(energy / (ridge.mean(np.square(np.maximum(estimate, 0))) + 1e-30)).clip(0.8, 1.25)
            weights, intercept = weights * gain[:, None], intercept * gain
            estimate *= gain
        shift = (mean - ridge.mean(np.maximum(estimate, 0))) / (ridge.mean(estimate > 0) + 0.02)
        intercept = intercept + shift
        estimate += shift
    return weights, intercept
