"""Optimal Brain Surgeon (Hassibi and Stork, 1993) for whole units: ranks them by the error left after a refit.

With `H` the inverse of the second moments of a consumer's input and `W` its weights, removing the block of columns
`u` costs `tr(W_uᵀ H_uu⁻¹ W_u)`, and leaves the Schur complement of `H` for the next step.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import linalg

from ..arrays import Array
from . import solve

PANEL = 32  # columns eliminated at once, so that BLAS has matrices to work on
LEAST_PANEL_UNITS = 8  # units eliminated at once, even if they have more columns than that
LARGEST_PANEL_BLOCK = PANEL // 2  # a unit of more columns gives BLAS enough to do, and is eliminated alone
LEAST_STEPS_LEFT = 8  # a step takes at most one in so many of the units left, so that the last are ranked singly
CANDIDATES_PER_PICK = 3  # the scores change with each pick of a step, so more units are considered than taken
COMPACT_BELOW = 0.8  # the matrices are copied without the eliminated units once only this share is left


@dataclass
class View:
    """One consumer's view of a group of `n` units with `b` columns each; a unit's columns are adjacent."""

    weights: Array  # [n·b, out], scaled so that squared error is what counts
    inverse: Array  # [n·b, n·b], the group's block of H


@dataclass
class Ranking:
    """The order in which a group's `n` units are worth keeping."""

    order: Array  # [n]: the units, most useful first
    loss: Array  # [n + 1]: at index `k`, the error with only the first `k` of them

    def best(self, count: int, parts: Array) -> Array:
        """Return the `count` most useful units, sorted, with equally many from each of the `parts`."""
        return first_of_each(self.order, count, parts)


def first_of_each(order: Array, count: int, parts: Array) -> Array:
    """Return the first `count` units in `order`, sorted, with equally many from each part.

    `parts` gives each unit's part of a grouped Conv.
    """
    distinct_parts = np.unique(parts)
    per_part = count // len(distinct_parts)
    chosen = [order[parts[order] == part][:per_part] for part in distinct_parts]
    return np.sort(np.concatenate(chosen))


def loss_without(view: View, columns: Array) -> float:
    """Return the error that is left in one consumer after removing some `columns` and refitting the rest."""
    weights = view.weights[columns]
    return float((weights * solve.solve(view.inverse[np.ix_(columns, columns)], weights)).sum())


def rank(views: Sequence[View], units: int, least: int = 0) -> Ranking:
    """Rank a group of so many `units` by removing them greedily, with the errors of all the `views` summed.

    The last `least` units are not ranked among themselves, and the loss with fewer than those is infinite.
    """
    consumers = [_Elimination(view, units) for view in views]
    largest_step = _largest_step([consumer.block for consumer in consumers])
    stored = np.arange(units)  # the units that the matrices hold
    live = np.arange(units)  # the positions in `stored` of those not removed yet
    removed: list[int] = []
    costs: list[float] = []
    while len(live) > least:
        step = max(1, min(len(live) - least, len(live) // LEAST_STEPS_LEFT, largest_step))
        chosen, step_costs = _pick(consumers, _candidates(consumers, live, step), step)
        removed += stored[chosen].tolist()
        costs += step_costs
        live = np.setdiff1d(live, chosen)
        if len(live) == least:
            break
        for consumer in consumers:
            consumer.eliminate(chosen)
        if len(live) < COMPACT_BELOW * len(stored):
            for consumer in consumers:
                consumer.keep_only(live)
            stored = stored[live]
            live = np.arange(len(live))

    order = np.array([*stored[live], *removed[::-1]], int)
    total_costs = np.cumsum(np.maximum(solve.finite(np.array(costs, float)), 0))
    return Ranking(order, np.concatenate([np.full(least, np.inf), total_costs[::-1], [0]]))


class _Elimination:
    """One consumer's `H` and `W`, from which units are eliminated.

    Against overflow, `H` is scaled to a unit diagonal and `W` to a largest entry of 1. A cost that is computed from
    them must be multiplied by `cost_scale`.
    """

    def __init__(self, view: View, units: int) -> None:
        self.block = len(view.inverse) // units  # columns of each unit
        scale = np.maximum(view.inverse.diagonal()[:, None], 1e-300) ** -0.5
        self.inverse = np.multiply(view.inverse * scale, scale.T, order="C")
        weights = solve.finite(view.weights * scale)
        self.cost_scale = float(np.abs(weights).max(initial=0)) ** 2 or 1.0
        self.weights = np.divide(weights, self.cost_scale**0.5, order="C", dtype=float)

    def columns(self, units: Array) -> Array:
        """Return the indices of all the columns of some units."""
        return (units[:, None] * self.block + np.arange(self.block)).ravel()

    def costs(self, units: Array) -> Array:
        """Return the cost of removing each of the `units` alone."""
        if self.block == 1:
            costs = np.einsum("ij,ij->i", self.weights, self.weights)[units] / self.inverse.diagonal()[units]
        else:
            by_unit = self.weights.reshape(len(self.weights) // self.block, self.block, -1)
            energies = (by_unit @ by_unit.swapaxes(1, 2))[units]
            costs = _block_costs(_diagonal_blocks(self.inverse, units, self.block), energies)
        return costs.astype(float) * self.cost_scale

    def eliminate(self, units: Array) -> None:
        """Turn `H` into its Schur complement without the `units`, and `W` into the refitted weights."""
        columns = self.columns(units)
        factor = solve.cholesky(self.inverse[np.ix_(columns, columns)])
        coupling = solve.whitened(factor, self.inverse[columns])
        weights = solve.whitened(factor, self.weights[columns])
        # These subtract couplingᵀ · coupling and couplingᵀ · weights in place. BLAS needs the transposes for that.
        linalg.blas.dgemm(-1.0, coupling, coupling, 1.0, self.inverse.T, trans_a=True, overwrite_c=True)
        linalg.blas.dgemm(-1.0, weights, coupling, 1.0, self.weights.T, trans_a=True, overwrite_c=True)

    def keep_only(self, units: Array) -> None:
        """Shrink the matrices to the `units`, which are numbered from 0 afterwards."""
        columns = self.columns(units)
        self.inverse = self.inverse[columns].take(columns, 1)
        self.weights = self.weights[columns]


class _Panel:
    """A copy of one consumer's `H` and `W Wᵀ` for a few units, small enough to eliminate them one at a time."""

    def __init__(self, consumer: _Elimination, units: Array) -> None:
        columns = consumer.columns(units)
        weights = consumer.weights[columns]
        self._block = consumer.block
        self._inverse = consumer.inverse[np.ix_(columns, columns)]
        self._energy = weights @ weights.T * consumer.cost_scale

    def costs(self, units: Array) -> Array:
        """Return the cost of removing each of the `units` alone. They are positions in the panel."""
        inverse_blocks = _diagonal_blocks(self._inverse, units, self._block)
        return _block_costs(inverse_blocks, _diagonal_blocks(self._energy, units, self._block))

    def eliminate(self, unit: int) -> None:
        """Update both matrices for the removal of one unit."""
        own = slice(unit * self._block, (unit + 1) * self._block)
        if self._block == 1:
            gain = self._inverse[:, own] / self._inverse[own, own]
        else:
            gain = solve.solve(self._inverse[own, own], self._inverse[own]).T
        self._inverse -= gain @ self._inverse[own]
        self._energy -= gain @ self._energy[own]
        self._energy -= self._energy[:, own] @ gain.T


def _largest_step(blocks: Sequence[int]) -> int:
    """Return how many units to eliminate at once, given how many columns a unit has in each consumer."""
    if max(blocks) > LARGEST_PANEL_BLOCK:
        return 1
    return max(PANEL // min(blocks), LEAST_PANEL_UNITS)


def _candidates(consumers: Sequence[_Elimination], live: Array, step: int) -> Array:
    """Return the cheapest of the `live` units, from which a `step` of so many is picked."""
    costs = np.sum([consumer.costs(live) for consumer in consumers], 0)
    count = CANDIDATES_PER_PICK * step if step > 1 else 1
    return live[np.argsort(costs, kind="stable")[:count]]


def _pick(consumers: Sequence[_Elimination], candidates: Array, count: int) -> tuple[Array, list[float]]:
    """Return `count` of the `candidates` to remove, and the cost of each.

    They are picked one at a time, so that two units that stand in for each other are not both taken.
    """
    panels = [_Panel(consumer, candidates) for consumer in consumers]
    left = np.arange(len(candidates))
    chosen: list[int] = []
    chosen_costs: list[float] = []
    while True:
        costs = np.sum([panel.costs(left) for panel in panels], 0)
        cheapest = int(np.argmin(costs))
        unit = int(left[cheapest])
        chosen.append(unit)
        chosen_costs.append(float(costs[cheapest]))
        if len(chosen) == count:
            return candidates[chosen], chosen_costs
        left = left[left != unit]
        for panel in panels:
            panel.eliminate(unit)


def _diagonal_blocks(matrix: Array, units: Array, block: int) -> Array:
    """Return `[units, block, block]`: each unit's own square of a matrix."""
    return matrix.reshape(-1, block, len(matrix) // block, block)[units, :, units]


def _block_costs(inverse_blocks: Array, energies: Array) -> Array:
    """Return `tr(H_uu⁻¹ W_u W_uᵀ)` for each unit, from two stacks `[units, block, block]`."""
    if inverse_blocks.shape[1] == 1:
        return energies[:, 0, 0] / inverse_blocks[:, 0, 0]
    return solve.block_traces(inverse_blocks, energies)
