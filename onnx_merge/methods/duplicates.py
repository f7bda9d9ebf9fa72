"""Finds rows that are equal, or multiples of one another, to within rounding."""

import numpy as np

from ..arrays import Array

TOLERANCE = 4 * float(np.finfo(np.float32).eps)


def multiples(rows: Array, extra: Array) -> tuple[Array, Array]:
    """For each row of `[rows, extra]`, the first row that it is a multiple of, and the factor."""
    count = len(rows)
    probes = np.random.default_rng(0).uniform(0.5, 1.5, (rows.shape[1] + 1, 2)) ** [4, -4]
    size = np.abs(rows) @ probes[:-1].astype(rows.dtype) + np.abs(extra)[:, None] * probes[-1]
    key = size[:, 0] / np.maximum(size[:, 1], 1e-300)  # the same for all multiples of a row
    order = np.argsort(key, kind="stable")
    runs = np.split(order, np.flatnonzero(np.diff(key[order]) > 1e-5 * key[order][1:]) + 1)
    base, factor = np.arange(count), np.ones(count)
    glance = slice(None, None, max(1, rows.shape[1] // 16))
    for run in (np.sort(run) for run in runs if len(run) > 1):
        while len(run := run[size[run, 0] > 0]) > 1:
            first, rest = run[0], run[1:]
            lead = np.abs(rows[first]).argmax()
            ratio = rows[rest, lead] / float(rows[first, lead]) if rows[first, lead] else extra[rest] / extra[first]
            same = _close(rows[rest, glance], ratio, rows[first, glance]) & _close(
                extra[rest, None], ratio, extra[first, None]
            )
            same[same] = _close(rows[rest[same]], ratio[same], rows[first])
            base[rest[same]], factor[rest[same]] = first, ratio[same]
            run = rest[~same]
    return base, np.where(np.abs(factor - 1) <= TOLERANCE, 1, factor)


def _close(rows: Array, ratios: Array, row: Array) -> Array:
    expected = ratios[:, None].astype(float) * row
    return (np.abs(rows - expected) <= TOLERANCE * np.abs(expected)).all(1)


def first_equal(keys: Array) -> Array:
    """For each row, the index of the first row that equals it."""
    seen: dict[bytes, int] = {}
    return np.array([seen.setdefault(row.tobytes(), at) for at, row in enumerate(keys + 0.0)], int)
