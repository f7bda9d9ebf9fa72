"""Fits a Conv, Gemm or MatMul as two thin layers, from rows of its input.

A Conv has two forms. The channel form is k×k to a few channels, and then 1×1. The spatial form (Jaderberg et al., 2014)
is k×1 and then 1×k, and is taken wherever the window has two axes to part and does not equal its stride.
"""

import numpy as np

from ..arrays import Array
from ..graph.layers.layer import Layer
from ..graph.layers.sharing import Weight
from ..graph.layers.splitting import split
from ..graph.units.student import Action, Student
from ..methods import lowrank, solve, windows
from .fisher import Fisher
from .teacher import TeacherStats

MOVE = "factor"
CORRELATION_ROWS = 256  # enough to see how alike neighbouring columns of a picture are
CORRELATION_FLOOR = 0.05  # so that no pattern along a row counts as free


def second_taps(layer: Layer) -> int:
    """Return the taps that the second factor takes: a row of the window in the spatial form, and otherwise one."""
    window = layer.kernel.window
    spatial = len(window.size) == 2 and min(window.size) > 1 and window.size != window.strides
    return window.size[1] if spatial else 1


def fit_factors(
    layer: Layer, table: Array, fisher: Fisher, kept: Array, x: Array, row_weights: Array | None, rank: int
) -> lowrank.Factors:
    """Factorise a layer's `table` `[out, in, taps]` as the matrix `[out · second taps, first taps · in]`.

    `x` holds flat rows of the layer's input, and `kept` marks the table's rows among the original's units.
    """
    units, inputs, taps = table.shape
    across = second_taps(layer)
    x = x.reshape(len(x), taps // across, across, inputs)
    rows = x[:, :, across // 2].reshape(len(x), -1)  # the middle column of each window stands for all
    rows = rows - np.average(rows, 0, row_weights).astype(np.float32)
    if row_weights is not None:
        rows *= np.sqrt(row_weights / row_weights.mean(), dtype=np.float32)[:, None]
    matrix = _as_matrix(layer, table)
    weighted = fisher.weigh(matrix, kept)
    if across > 1:
        weighted = _column_root(x[:CORRELATION_ROWS]) @ weighted
    return lowrank.factorise(matrix.reshape(units * across, -1), weighted.reshape(units * across, -1), rows, rank)


def _as_matrix(layer: Layer, table: Array) -> Array:
    """Lay a table `[out, in, taps]` out as `[out, second taps, first taps · in]`."""
    units, inputs, _ = table.shape
    across = second_taps(layer)
    return table.reshape(units, inputs, -1, across).transpose(0, 3, 2, 1).reshape(units, across, -1)


def _column_root(x: Array) -> Array:
    """Return a square root of the correlation between the columns of a window.

    Neighbouring columns are alike, so errors that differ in sign along a row cancel.
    """
    across = x.shape[2]
    columns = (x - x.mean(0)).transpose(0, 1, 3, 2).reshape(-1, across)
    moments = solve.product(columns, columns)
    return solve.cholesky(moments * across / (moments.trace() or 1) + CORRELATION_FLOOR * np.eye(across)).T


def flat_weights(layer: Layer, factors: lowrank.Factors) -> Array:
    """Return the flat weights `[out, taps · in]` of the one layer that does what two factors do."""
    matrix = (factors.second @ factors.first).reshape(layer.units, second_taps(layer), -1, layer.inputs)
    return matrix.transpose(0, 2, 1, 3).reshape(layer.units, -1)


def split_weight(
    stats: TeacherStats, student: Student, weight: Weight, x: Array, row_weights: Array | None
) -> tuple[Weight, Array]:
    """Replace a weight of the student by two factors, at its rank in `student.ranks`.

    `x` holds flat rows of its input. Returns the second factor and the same rows of that one's input, for the refit.
    """
    layer = weight.lead
    table, _ = weight.read(student.net)
    kept, _ = stats.structure.masks(layer, student.alive)
    factors = fit_factors(layer, table, stats.fisher_of(weight), kept, x, row_weights, student.ranks[weight])
    second = _replace_by_factors(student, weight, factors.first, factors.second)
    across = second_taps(layer)
    columns = x.reshape(len(x), -1, across, table.shape[1]).transpose(0, 2, 1, 3).reshape(len(x) * across, -1)
    return second, (columns @ factors.first.T).reshape(len(x), -1)


def split_at_random(student: Student, weight: Weight, rng: np.random.Generator) -> None:
    """Replace a weight by factors that have the right shapes and ordinary values, for a student that is only timed."""
    table, _ = weight.read(student.net)
    matrix = _as_matrix(weight.lead, table)
    matrix = matrix.reshape(-1, matrix.shape[2]).astype(np.float32)
    first = rng.standard_normal((student.ranks[weight], matrix.shape[1]), np.float32) / matrix.shape[1] ** 0.5
    _replace_by_factors(student, weight, first, matrix @ first.T)


def _replace_by_factors(student: Student, weight: Weight, first: Array, second: Array) -> Weight:
    """Write two factors, as `lowrank.Factors` holds them, in the place of a weight. Returns the second's weight."""
    layer = weight.lead
    rank = len(first)
    across = second_taps(layer)
    first_table = windows.unflat(first, layer.kernel.window.taps // across)
    second_table = second.reshape(-1, across, rank).transpose(0, 2, 1)
    first_layers, second_weight = split(student.net, weight, first_table, second_table)
    student.layers |= {part.key: part for part in (*first_layers, *second_weight.uses)}
    student.actions.append(Action(MOVE, layer.name, f"rank {rank}, spatial" if across > 1 else f"rank {rank}"))
    return second_weight
