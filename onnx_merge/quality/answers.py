"""A model's scores in the form that class labels are compared with: one row of scores for each decision."""

import numpy as np

from ..arrays import Array
from ..methods import windows
from .parts import Part
from .task import Values, padding, read


def decisions(part: Part, values: Values, tags: bool) -> tuple[Array, Array]:
    """The scores `[decisions, classes]` of one batch, and weights `[decisions]` that are 0 at padding and else 1.

    A decision is a cell. With `tags` it is each channel of each cell, with the two classes no and yes.
    """
    scores = windows.rows(read(part, values), part.axis)
    weights = padding(part, values).ravel()
    if not tags:
        return scores, weights
    threshold = np.full(scores.size, 0.5 if part.squashed else 0, scores.dtype)
    return np.stack([threshold, scores.ravel()], -1), weights.repeat(scores.shape[1])


def confusion(truth: Array, answers: Array, shape: tuple[int, int]) -> Array:
    """`[labels, classes]`: how often each label got each answer."""
    return np.bincount(truth * shape[1] + answers, minlength=shape[0] * shape[1]).reshape(shape)
