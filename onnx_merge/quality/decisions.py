"""Puts a model's scores in the form that class labels are compared with: one row of scores for each decision."""

import numpy as np

from ..arrays import Array
from ..methods import windows
from .parts import Part
from .task import Values, padding, read


def decisions(part: Part, values: Values, tags: bool) -> tuple[Array, Array]:
    """Return the scores `[decisions, classes]` of one batch, and weights `[decisions]` that are 0 at padding, else 1.

    Each cell is one decision. With `tags`, each channel of each cell is one, between the two classes no and yes.
    """
    scores = windows.rows(read(part, values), part.axis)
    weights = padding(part, values).ravel()
    if not tags:
        return scores, weights
    # The class no gets the threshold as its score, so that the higher score of the two is the answer.
    threshold = np.full(scores.size, 0.5 if part.squashed else 0, scores.dtype)
    return np.stack([threshold, scores.ravel()], axis=-1), weights.repeat(scores.shape[1])


def confusion(truth: Array, answers: Array, shape: tuple[int, int]) -> Array:
    """Return the confusion matrix of `shape` `[labels, classes]`: how often each label got each answer."""
    labels, classes = shape
    return np.bincount(truth * classes + answers, minlength=labels * classes).reshape(shape)
