"""Finds the scale on which each column of an output is judged: its own spread, less what it copies from an input."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from ..arrays import Array, Feed, is_float
from ..data.variations import square_side
from ..methods import windows
from ..methods.solve import finite, product
from ..settings import SETTINGS

MOST_PAIRS = 2**22  # of an output column and an input value that are tried as copies of each other


@dataclass(frozen=True)
class Columns:
    """The arrays broadcast against the part's values."""

    axes: tuple[int, ...]  # each place along these is a column; none where the part is judged as one vector
    weights: Array  # of squared errors, such that every column has the same share of the part's variation
    own_share: Array  # of each column's variance, what is left when the input that it copies is taken away

    @property
    def copies(self) -> bool:
        return bool((self.own_share < 1).any())


@dataclass(frozen=True)
class Table:
    """Examples of one part's values, with a column for each place along `axes`."""

    values: Array  # [rows, columns]
    axes: tuple[int, ...]
    shape: tuple[int, ...]  # of the part, with 1 along its other axes

    @classmethod
    def by_channel(cls, rows: Array, axis: int, rank: int) -> Table:
        shape = [1] * rank
        shape[axis] = rows.shape[1]
        return cls(rows, (axis % rank,), tuple(shape))

    @classmethod
    def by_place(cls, batches: Sequence[Array]) -> Table:
        """With a row for each sample. The batches differ in their first axis alone."""
        values = np.concatenate(batches)
        return cls(values.reshape(len(values), -1), tuple(range(1, values.ndim)), (1, *values.shape[1:]))


def is_one_vector(values: Array, tabular: bool) -> bool:
    """Whether the columns of `values` are coordinates of one embedding or picture, which nobody reads one by one.

    There a quiet column matters little. `tabular` says that the model takes plain rows of numbers.
    """
    spreads = values.std(0, dtype=float)
    spreads = spreads[spreads > 0]
    if values.shape[1] < SETTINGS.least_embedding or not len(spreads):
        return False
    lower, median, upper = np.quantile(spreads, [0.25, 0.5, 0.75])
    if square_side(values):
        return True
    if spreads.max() > SETTINGS.unlike_scales**3 * median:
        return False
    rectified = values.min() >= 0 and np.mean(values == 0) > 0.1
    bounded = np.abs(values).max() <= 1
    return bool(rectified or bounded or (not tabular and upper < SETTINGS.unlike_scales * lower))


def scale(table: Table, residuals: Array, apart: bool) -> Columns:
    """`residuals` holds each column's variance once any input that it copies is taken away.

    Unless the columns are judged `apart`, they share one scale.
    """
    variances = table.values.var(0, dtype=float)
    varying = variances > 1e-10 * np.square(table.values, dtype=float).mean(0)
    if not apart or not varying.any():
        own_share = residuals.sum() / variances.sum() if varying.any() else 1
        return Columns((), np.ones((), np.float32), np.array(own_share, np.float32))
    own_share = np.where(varying, residuals / np.where(varying, variances, 1), 1)
    typical = np.median(residuals[varying])
    weights = typical / np.where(varying, residuals, typical)
    return Columns(table.axes, *(x.reshape(table.shape).astype(np.float32) for x in (weights, own_share)))


def copied_share(table: Table, outputs: Sequence[Array], feeds: Sequence[Feed], axis: int) -> Array:
    """For each column, the share of its variance that is left when the input that it nearly copies is taken away.

    It is 1 for a column that copies nothing. `outputs` and `feeds` are the batches that the `table` was made of, and
    `axis` is that of the outputs' channels.
    """
    variances = table.values.var(0, dtype=float)
    least = variances.copy()
    for name in feeds[0]:
        inputs = [feed[name] for feed in feeds]
        if is_float(inputs[0].dtype) and inputs[0].size:
            least = np.minimum(least, _least_residuals(table, outputs, inputs, axis))
    shares = np.where(variances > 0, least / np.where(variances > 0, variances, 1), 1)
    return np.where(shares < SETTINGS.copy_share, np.maximum(shares, 1e-6), 1)


def may_copy(output: tuple[int, ...], feed: Feed) -> bool:
    """Whether an output of this shape is worth comparing with the inputs of its batch."""
    sizes = [prod(x.shape[1:]) for x in feed.values() if is_float(x.dtype)]
    return any(size == prod(output[1:]) or size * prod(output[1:]) <= MOST_PAIRS for size in sizes)


def _least_residuals(table: Table, outputs: Sequence[Array], inputs: Sequence[Array], axis: int) -> Array:
    """For each column, the variance of its difference from the nearest value of one input; infinity if none fits."""
    columns = table.values.shape[1]
    row_for_row = sum(len(np.atleast_1d(x)) for x in inputs) == len(table.values)
    if row_for_row and len({x.shape[1:] for x in inputs}) == 1 and prod(inputs[0].shape[1:]) * columns <= MOST_PAIRS:
        x = finite(np.concatenate(inputs, None, dtype=np.float32)).reshape(len(table.values), -1)
        x, y = x - x.mean(0), table.values - table.values.mean(0)
        nearest = (np.square(x, dtype=float).sum(0) - 2 * product(y, x)).argmin(1)
        return (y - x[:, nearest]).var(0, dtype=float)
    if all(x.size == y.size for x, y in zip(inputs, outputs)):
        differences = [y - finite(x.astype(np.float32)).reshape(y.shape) for x, y in zip(inputs, outputs)]
        if len(table.axes) > 1:
            return Table.by_place(differences).values.var(0, dtype=float)
        return np.concatenate([windows.rows(x, axis) for x in differences]).var(0, dtype=float)
    return np.full(columns, np.inf)
