"""Brings the arrays of a feed to other sizes."""

import numpy as np

from ..arrays import Array


def resized(x: Array, shape: tuple[int, ...]) -> Array:
    """Return `x` cut or repeated along each axis, to a `shape` of the same rank. An empty `x` gives zeros."""
    for axis, size in enumerate(shape):
        x = x.take(range(size), axis, mode="wrap") if x.size and size else np.zeros(shape, x.dtype)
    return x
