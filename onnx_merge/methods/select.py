"""Ranks a group's units by the error that is left after the consumers are refitted without them.

With `G` the second moments of a consumer's input, `H = G⁻¹` and `W` its weights, removing the block of
columns `u` costs `tr(W_uᵀ H_uu⁻¹ W_u)`, and adding it to an empty set gains `tr(C_uᵀ G_uu⁻¹ C_u)` for `C = GW`.
Both leave a Schur complement behind, so one sweep serves backward and forward selection.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from ..arrays import Array

FORWARD_SHARE = 0.35  # forward selection finds better small sets; backward, better large ones
PANEL_COLUMNS = 64
SMALL_BLOCK = 16
LARGE_MATRIX = 1200


@dataclass
class View:
    """One consumer's view of a group of `n` units with `b` columns each; a unit's columns are adjacent."""

    weights: Array  # [n·b, out], scaled so that squared error is what counts
    inverse: Array  # [n·b, n·b], the group's block of H
    moments: Array | None = None  # the inverse of that, where it is at hand


@dataclass
class Ranking:
    """`loss[k]` is the error with the best `k` units, and `best(k)` names them."""

    loss: Array
    orders: list[Array]  # units, most useful first
    choice: Array  # for each k, the order to take

    def best(self, count: int, parts: Array) -> Array:
        return first_of_each(self.orders[self.choice[count]], count, parts)


def first_of_each(order: Array, count: int, parts: Array) -> Array:
    """The first `count` units in `order`, with equally many from each part; sorted."""
    labels = np.unique(parts)
    return np.sort(np.concatenate([order[parts[order] == part][: count // len(labels)] for part in labels]))


def rank(views: Sequence[View], units: int, width: int | None = None) -> Ranking:
    """The ranking for every width or, for a known `width`, only as far as that and its double need."""
    small = int(FORWARD_SHARE * units)
    orders, losses = [], []
    if width is None or width > small:
        removed, costs = _sweep([_State(v.inverse, v.weights, units) for v in views], units - (width or 0), False)
        orders.append(np.concatenate([np.setdiff1d(np.arange(units), removed), removed[::-1]]))
        losses.append(np.concatenate([np.full(width or 0, np.inf), np.cumsum(costs)[::-1], [0]]))
    if small and (width or 0) <= small:
        moments = [linalg.inv(v.inverse, assume_a="pos") if v.moments is None else v.moments for v in views]
        crosses = [g @ v.weights for g, v in zip(moments, views)]
        states = [_State(g, cross, units) for g, cross in zip(moments, crosses)]
        total = sum(float(np.vdot(cross, v.weights)) for cross, v in zip(crosses, views))
        added, gains = _sweep(
            states, min(2 * width, units // 2 + 1) if width and 4 * width <= units else width or small, True
        )
        orders.append(np.concatenate([added, np.setdiff1d(np.arange(units), added)]))
        left = np.maximum(total - np.cumsum(np.append(0, gains)), 0)
        losses.append(np.concatenate([left, np.full(units - len(added), np.inf)]))
    return Ranking(np.min(losses, 0), orders, np.argmin(losses, 0))


class _State:
    """A symmetric matrix and a right-hand side, from which units are eliminated."""

    def __init__(self, matrix: Array, rhs: Array, units: int) -> None:
        self.block, scale = len(matrix) // units, matrix.diagonal()[:, None] ** -0.5
        # Single precision halves a long sweep. With a unit diagonal, the ridge keeps small panels well within it.
        dtype = np.float32 if self.block <= SMALL_BLOCK and len(matrix) > LARGE_MATRIX else np.float64
        self.matrix = np.multiply(matrix * scale, scale.T, dtype=dtype, order="C")
        self.rhs = rhs * scale
        self.unit = float(np.abs(self.rhs).max(initial=0)) ** 2 or 1.0  # of the scores
        self.rhs = np.divide(self.rhs, self.unit**0.5, order="C").astype(dtype, copy=False)

    def columns(self, units: Array) -> Array:
        return (units[:, None] * self.block + np.arange(self.block)).ravel()

    def scores(self, units: Array) -> Array:
        count = len(self.rhs) // self.block
        if self.block == 1:
            return np.einsum("ij,ij->i", self.rhs, self.rhs)[units] / self.matrix.diagonal()[units]
        rhs = self.rhs.reshape(count, self.block, -1)
        return _traces(self.matrix, (rhs @ rhs.swapaxes(1, 2))[units], units, self.block)

    def eliminate(self, units: Array) -> None:
        at = self.columns(units)
        factor = linalg.cholesky(self.matrix[np.ix_(at, at)], lower=True, check_finite=False)
        side, rhs = (
            linalg.solve_triangular(factor, x[at], lower=True, check_finite=False) for x in (self.matrix, self.rhs)
        )
        gemm = linalg.get_blas_funcs("gemm", [side])
        gemm(-1.0, side, side, 1.0, self.matrix.T, trans_a=True, overwrite_c=True)
        gemm(-1.0, rhs, side, 1.0, self.rhs.T, trans_a=True, overwrite_c=True)

    def keep(self, units: Array) -> None:
        at = self.columns(units)
        self.matrix, self.rhs = self.matrix[at].take(at, 1), self.rhs[at]


def _diagonal_blocks(matrix: Array, units: Array, block: int) -> Array:
    return matrix.reshape(-1, block, len(matrix) // block, block)[units, :, units]


def _traces(matrix: Array, energy: Array, units: Array, block: int) -> Array:
    blocks = _diagonal_blocks(matrix, units, block)
    return energy[:, 0, 0] / blocks[:, 0, 0] if block == 1 else np.einsum("uii->u", np.linalg.solve(blocks, energy))


def _sweep(states: list[_State], count: int, largest: bool) -> tuple[Array, Array]:
    """Eliminate `count` units greedily, a panel at a time. Returns them in order, with the amount of each."""
    names = live = np.arange(len(states[0].rhs) // states[0].block)
    order: list[int] = []
    amounts: list[float] = []
    sign, most = (-1 if largest else 1), max(1, PANEL_COLUMNS // max(min(s.block, 4) for s in states) // 2)
    most = most if max(state.block for state in states) <= SMALL_BLOCK else 1
    while len(order) < count:
        scores = np.sum([state.scores(live).astype(float) * state.unit for state in states], 0)
        step = max(1, min(count - len(order), len(order) // 4 if largest else len(live) // 8, most))
        panel = live[np.argsort(sign * scores, kind="stable")[: 3 * step if step > 1 else 1]]
        chosen, found = _pick(states, panel, step, sign)
        order += names[chosen].tolist()
        amounts += found
        live = np.setdiff1d(live, chosen)
        for state in states if len(order) < count else ():
            state.eliminate(chosen)
        if len(live) < 0.8 * len(names):
            for state in states:
                state.keep(live)
            names, live = names[live], np.arange(len(live))
    return np.array(order, int), np.maximum(amounts, 0)


def _pick(states: list[_State], panel: Array, count: int, sign: int) -> tuple[Array, list[float]]:
    """One unit at a time within a panel, so that two units that stand in for each other are not both taken."""
    small = []
    for state in states:
        at = state.columns(panel)
        rhs = state.rhs[at].astype(float)
        small.append((state.matrix[np.ix_(at, at)].astype(float), rhs @ rhs.T * state.unit, state.block))
    left, chosen, amounts = np.arange(len(panel)), [], []
    for _ in range(count):
        scores = np.sum([_traces(m, _diagonal_blocks(energy, left, b), left, b) for m, energy, b in small], 0)
        best = int(np.argmin(sign * scores))
        chosen.append(unit := left[best])
        amounts.append(float(scores[best]))
        left = left[left != unit]
        for matrix, energy, b in small if len(chosen) < count else ():
            own = slice(unit * b, (unit + 1) * b)
            gain = matrix[:, own] / matrix[own, own] if b == 1 else np.linalg.solve(matrix[own, own], matrix[own]).T
            matrix -= gain @ matrix[own]
            energy -= gain @ energy[own]
            energy -= energy[:, own] @ gain.T
    return panel[chosen], amounts
