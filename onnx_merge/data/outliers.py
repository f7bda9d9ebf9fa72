"""Finds the samples that hold a missing-value code, such as -9999, or a corrupt cell. One can steer a whole fit.

Such a value lies past a jump: sorted by size, it is many times the value before it.
"""

from math import prod

import numpy as np

from ..arrays import Array
from ..runtime.samples import Samples

SMALLEST_CODE = 99  # smaller values are flags, pixels or signals, however quiet their neighbours
MIN_JUMP = 20  # the largest draw of a light tail is never this many times the second largest
MIN_EVIDENCE = 30_000  # few values can hide a heavy tail: the jump times their count must reach this
MIN_VALUES = 10  # fewer values say nothing of where a column ends
MAX_CODES = 3  # more distinct values past a jump are a population of their own
ABSURD = 1e6  # past such a jump, float32 keeps hardly a digit of the other values
MAX_COLUMNS = 2048  # a larger sample is an image or a signal, with one scale throughout
CHUNK_VALUES = 2**22  # read at a time


def find(samples: Samples, name: str) -> dict[int, str]:
    """Find the outliers of the float input `name`.

    Returns the position of each such sample, with its odd value in words, such as "-9999 in column 3".
    """
    shapes = {block.shapes[name] for block, _ in samples.items}
    size = max(map(prod, shapes))
    if size == 0:
        return {}
    is_tabular = len(shapes) == 1 and size <= MAX_COLUMNS
    table = _read_table(samples, name, size, is_tabular)
    magnitudes = np.abs(table)
    is_large = magnitudes >= SMALLEST_CODE

    is_outlier = np.zeros_like(is_large)
    if is_tabular:
        for column in np.flatnonzero(is_large.any(0)):
            values = table[:, column].astype(float)
            is_outlier[:, column] = _past_jump(np.abs(values - np.median(values)), values < 0)
    # A constant column has no scale of its own, so each sample's peak is also set against the others'.
    has_odd_peak = _past_jump(magnitudes.max(1).astype(float), table.min(1) < 0)
    for row in np.flatnonzero(has_odd_peak):
        if _peak_stands_alone(samples[row : row + 1].stacked()[name]):
            is_outlier[row, magnitudes[row].argmax()] = True
    is_outlier &= is_large
    _clear_plausible_values(is_outlier, table, is_tabular)

    descriptions = {}
    for row in np.flatnonzero(is_outlier.any(1)):
        column = is_outlier[row].argmax()
        value = f"{table[row, column]:g}"
        descriptions[int(row)] = f"{value} in column {column + 1}" if is_tabular else value
    return descriptions


def _read_table(samples: Samples, name: str, size: int, is_tabular: bool) -> Array:
    """Return `[samples, columns]`: all values of tabular samples, and of others only the least and the greatest.

    `size` is the number of values in the largest sample.
    """
    chunk_size = max(CHUNK_VALUES // size, 1) if len(samples.grouped_by_shape()) == 1 else 1
    chunks = []
    for start in range(0, len(samples), chunk_size):
        chunk = samples[start : start + chunk_size]
        rows = chunk.stacked()[name].reshape(len(chunk), -1)
        if not is_tabular:
            rows = np.column_stack([rows.min(1, initial=0), rows.max(1, initial=0)])
        chunks.append(rows)
    return np.concatenate(chunks)


def _peak_stands_alone(sample: Array) -> bool:
    """Whether a sample's largest value looks like a code. A loud clip, in contrast, has many values near its peak."""
    magnitudes = np.abs(sample, dtype=float)
    peak = magnitudes.max()
    return bool(peak > ABSURD) or len(set(magnitudes[magnitudes > peak / MIN_JUMP])) <= MAX_CODES


def _clear_plausible_values(is_outlier: Array, table: Array, is_tabular: bool) -> None:
    """Unmark, in place, the values that are odd for their column but plausible beside the samples without outliers."""
    is_clean = ~is_outlier.any(1)
    if is_clean.all() or not is_clean.any():
        return
    magnitudes = np.abs(table)
    column_peaks = magnitudes[is_clean].max(0).astype(float)
    is_outlier &= magnitudes > 2 * np.median(column_peaks)  # a border pixel is rarely lit, but no brighter than others
    if is_tabular:
        is_flag_or_rare_amount = (column_peaks == 0) & (table > 0) & (table < np.float32(ABSURD))
        is_outlier &= ~is_flag_or_rare_amount


def _past_jump(distances: Array, is_negative: Array) -> Array:
    """Return a mask of the `distances` that lie past a jump which the smaller ones cannot explain.

    At most half of the nonzero distances can lie past it. `is_negative` tells the sign of the value behind each.
    """
    ordered = np.sort(distances[distances > 0])
    for last in np.flatnonzero(ordered[1:] > MIN_JUMP * ordered[:-1]):  # the index of the last one before a jump
        count_before = last + 1
        if 2 * count_before < len(ordered):
            continue
        jump = ordered[last + 1] / ordered[last]
        is_past = distances > ordered[last]
        # A heavy tail leaves wide jumps of its own, but none that leads to the only negative values.
        tail_ratio = ordered[last] / ordered[last // 2]
        widest_natural_jump = max(tail_ratio**2, MIN_EVIDENCE / count_before)
        is_unexplained = jump > widest_natural_jump or np.array_equal(is_past, is_negative)
        is_code = last >= MIN_VALUES and is_unexplained and len(set(ordered[count_before:])) <= MAX_CODES
        if is_code or jump > ABSURD:
            return is_past
    return np.zeros(len(distances), bool)
