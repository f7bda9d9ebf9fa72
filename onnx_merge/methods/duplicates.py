"""Finds rows that are equal, or multiples of one another, to within rounding."""

import numpy as np

from ..arrays import Array

TOLERANCE = 4 * float(np.finfo(np.float32).eps)  # relative: what a few float32 roundings can change
HASH_TOLERANCE = 1e-5  # relative, and looser, since a hash has the rounding of a whole row's sum in it
PREVIEW_COLUMNS = 16  # about so many are compared first, which rules out most pairs of rows cheaply


def multiples(rows: Array, extra: Array) -> tuple[Array, Array]:
    """Find the rows that are multiples of earlier ones.

    `rows` is `[n, d]`, and `extra` `[n]` is one more column, such as a bias. Returns two vectors `[n]`: the index of
    the first row that each row is a multiple of, which may be its own, and the factor. Rows of zeros match nothing.
    """
    base = np.arange(len(rows))
    factor = np.ones(len(rows))
    for candidates in _rows_of_equal_hash(rows, extra):
        while len(candidates) > 1:
            first = candidates[0]
            others = candidates[1:]
            matches, ratios = _match(rows, extra, first, others)
            base[others[matches]] = first
            factor[others[matches]] = ratios[matches]
            candidates = others[~matches]
    factor[np.abs(factor - 1) <= TOLERANCE] = 1
    return base, factor


def first_equal(keys: Array) -> Array:
    """For each row of `keys` `[n, d]`, return the index of the first row that equals it exactly."""
    keys = keys + 0.0  # turns −0.0 into 0.0, whose bytes differ
    first: dict[bytes, int] = {}
    return np.array([first.setdefault(row.tobytes(), index) for index, row in enumerate(keys)], int)


def _rows_of_equal_hash(rows: Array, extra: Array) -> list[Array]:
    """Return sorted sets of indices of nonzero rows. Only rows in the same set can be multiples of one another.

    The hash is the ratio of two randomly weighted sums of a row's magnitudes, so it is the same for all its multiples.
    """
    # Opposite powers make the two sums unlike, which spreads the hashes out.
    weights = np.random.default_rng(0).uniform(0.5, 1.5, (rows.shape[1] + 1, 2)) ** [4, -4]
    sums = np.abs(rows) @ weights[:-1].astype(rows.dtype) + np.abs(extra)[:, None] * weights[-1]
    hashes = sums[:, 0] / np.maximum(sums[:, 1], 1e-300)

    order = np.argsort(hashes, kind="stable")
    ascending = hashes[order]
    jumps = np.flatnonzero(np.diff(ascending) > HASH_TOLERANCE * ascending[1:]) + 1
    nonzero = sums[:, 0] > 0
    return [np.sort(run[nonzero[run]]) for run in np.split(order, jumps) if len(run) > 1]


def _match(rows: Array, extra: Array, first: int, others: Array) -> tuple[Array, Array]:
    """Return which of the rows `others` are multiples of the row `first`, and the factor that each would have."""
    column = np.abs(rows[first]).argmax()
    pivot = float(rows[first, column])  # zero if the row has nothing but its extra column
    ratios = rows[others, column] / pivot if pivot else extra[others] / extra[first]

    preview = slice(None, None, max(1, rows.shape[1] // PREVIEW_COLUMNS))
    matches = _are_multiples(rows[others, preview], ratios, rows[first, preview])
    matches &= _are_multiples(extra[others, None], ratios, extra[first, None])
    matches[matches] = _are_multiples(rows[others[matches]], ratios[matches], rows[first])
    return matches, ratios


def _are_multiples(rows: Array, ratios: Array, row: Array) -> Array:
    """Return whether each of the `rows` is its ratio times `row`, to within rounding."""
    expected = ratios[:, None].astype(float) * row
    return (np.abs(rows - expected) <= TOLERANCE * np.abs(expected)).all(1)
