"""Finds the scale on which each column of an output is judged: its own spread, less what it copies from an input.

Without this, a price that varies by 100,000 would hide any error in a share that varies by 1. And a model that gives
back its input with a small correction would seem exact even if the whole correction were lost.
"""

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
ROUNDING_VARIANCE = 1e-10  # a variance under this share of the mean square is only rounding
LEAST_OWN_SHARE = 1e-6  # even an exact copy of an input needs a scale to divide by
RECTIFIED_ZEROS = 0.1  # values that are never negative come from a ReLU if more than this share of them are 0


@dataclass(frozen=True)
class Columns:
    """The scales of one part's columns. The arrays broadcast against the part's values."""

    axes: tuple[int, ...]  # each place along these is a column; empty where the part is judged as one vector
    weights: Array  # of the squared errors, such that every column has the same share of the part's variation
    own_share: Array  # of each column's variance, what is left when the input that it copies is taken away

    @property
    def copies(self) -> bool:
        """Whether any column nearly copies an input."""
        return bool((self.own_share < 1).any())

    def sums(self, x: Array) -> Array:
        """Sum an array of the part's shape within each column, and return `[columns]` in float64."""
        other_axes = tuple(axis for axis in range(x.ndim) if axis not in self.axes)
        return x.sum(other_axes, dtype=float).ravel()


@dataclass(frozen=True)
class OutputTable:
    """Examples of one part's values, with a column for each place along `axes`."""

    values: Array  # [rows, columns]
    axes: tuple[int, ...]
    shape: tuple[int, ...]  # of the part, with 1 along its other axes

    @classmethod
    def by_channel(cls, rows: Array, axis: int, rank: int) -> OutputTable:
        """Make a table of `rows` `[cells, channels]`, for a part with `rank` axes and its channels along `axis`."""
        shape = [1] * rank
        shape[axis] = rows.shape[1]
        return cls(rows, (axis % rank,), tuple(shape))

    @classmethod
    def by_place(cls, batches: Sequence[Array]) -> OutputTable:
        """Make a table with a row for each sample. The batches must differ in their first axis alone."""
        values = np.concatenate(batches)
        return cls(values.reshape(len(values), -1), tuple(range(1, values.ndim)), (1, *values.shape[1:]))

    def variances(self) -> Array:
        """Return the variance of each column, in float64."""
        return self.values.var(0, dtype=float)


def is_one_vector(values: Array, tabular: bool) -> bool:
    """Tell whether `values` `[rows, columns]` are embeddings or pictures, whose columns nobody reads one by one.

    In those, a column that hardly varies matters little. `tabular` says that the model takes plain rows of numbers.
    """
    spreads = values.std(0, dtype=float)
    spreads = spreads[spreads > 0]
    if values.shape[1] < SETTINGS.least_embedding or not len(spreads):
        return False
    if square_side(values):  # a flattened picture
        return True
    lower_quartile, median, upper_quartile = np.quantile(spreads, [0.25, 0.5, 0.75])
    if spreads.max() > SETTINGS.unlike_scales**3 * median:  # only a quantity with a unit of its own stands out so far
        return False
    is_rectified = values.min() >= 0 and np.mean(values == 0) > RECTIFIED_ZEROS
    is_bounded = np.abs(values).max() <= 1
    has_one_scale = upper_quartile < SETTINGS.unlike_scales * lower_quartile
    return bool(is_rectified or is_bounded or (has_one_scale and not tabular))


def scale(table: OutputTable, own_share: Array, apart: bool) -> Columns:
    """Return the scales of a table's columns. Unless they are judged `apart`, they share one scale.

    `own_share` `[columns]` is the share of each column's variance that is not copied from an input.
    """
    variances = table.variances()
    own_variances = own_share * variances
    varies = variances > ROUNDING_VARIANCE * np.square(table.values, dtype=float).mean(0)
    if not apart or not varies.any():
        common_share = own_variances.sum() / variances.sum() if varies.any() else 1
        return Columns((), np.ones((), np.float32), np.array(common_share, np.float32))
    shares = np.where(varies, own_variances / np.where(varies, variances, 1), 1)
    typical = np.median(own_variances[varies])
    weights = typical / np.where(varies, own_variances, typical)
    return Columns(
        axes=table.axes,
        weights=weights.reshape(table.shape).astype(np.float32),
        own_share=shares.reshape(table.shape).astype(np.float32),
    )


def uncopied_share(table: OutputTable, outputs: Sequence[Array], feeds: Sequence[Feed], axis: int) -> Array:
    """Return the share of each column's variance that is left when the input that it nearly copies is taken away.

    It is 1 for a column that copies nothing. `outputs` and `feeds` are the batches that the `table` was made of, and
    `axis` is that of the outputs' channels.
    """
    variances = table.variances()
    least = variances
    for name in feeds[0]:
        inputs = [feed[name] for feed in feeds]
        if is_float(inputs[0].dtype) and inputs[0].size:
            least = np.minimum(least, _residual_variances(table, outputs, inputs, axis))
    varies = variances > 0
    shares = np.where(varies, least / np.where(varies, variances, 1), 1)
    return np.where(shares < SETTINGS.copy_share, np.maximum(shares, LEAST_OWN_SHARE), 1)


def may_copy(output: tuple[int, ...], feed: Feed) -> bool:
    """Tell whether an `output` of this shape is worth comparing with the inputs of its batch."""
    output_size = prod(output[1:])
    input_sizes = [prod(x.shape[1:]) for x in feed.values() if is_float(x.dtype)]
    return any(size == output_size or size * output_size <= MOST_PAIRS for size in input_sizes)


def _residual_variances(table: OutputTable, outputs: Sequence[Array], inputs: Sequence[Array], axis: int) -> Array:
    """Return the variance of each column's difference from one input, or infinity if the two cannot be compared."""
    columns = table.values.shape[1]
    has_same_rows = sum(len(np.atleast_1d(x)) for x in inputs) == len(table.values)
    has_one_shape = len({x.shape[1:] for x in inputs}) == 1
    pairs = prod(inputs[0].shape[1:]) * columns
    if has_same_rows and has_one_shape and pairs <= MOST_PAIRS:
        return _variances_from_nearest(table, inputs)
    if all(x.size == y.size for x, y in zip(inputs, outputs)):
        return _variances_from_same_place(table, outputs, inputs, axis)
    return np.full(columns, np.inf)


def _variances_from_nearest(table: OutputTable, inputs: Sequence[Array]) -> Array:
    """Compare each column with whichever value of the input is nearest to it over the samples."""
    x = finite(np.concatenate(inputs, axis=None, dtype=np.float32)).reshape(len(table.values), -1)
    x = x - x.mean(0)
    y = table.values - table.values.mean(0)
    # This is ‖y − x‖² for each pair, without the term ‖y‖², which does not change which x is nearest.
    distances = np.square(x, dtype=float).sum(0) - 2 * product(y, x)
    return (y - x[:, distances.argmin(1)]).var(0, dtype=float)


def _variances_from_same_place(
    table: OutputTable, outputs: Sequence[Array], inputs: Sequence[Array], axis: int
) -> Array:
    """Compare each value with the input's value at the same place, as in a picture that is denoised."""
    differences = [y - finite(x.astype(np.float32)).reshape(y.shape) for x, y in zip(inputs, outputs)]
    if len(table.axes) > 1:
        return OutputTable.by_place(differences).variances()
    return np.concatenate([windows.rows(difference, axis) for difference in differences]).var(0, dtype=float)
