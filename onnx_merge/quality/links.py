"""Guesses from their values whether outputs are class scores, where no Softmax or Sigmoid in the graph says so."""

from dataclasses import replace

import numpy as np
from scipy.special import softmax

from ..arrays import Array
from ..settings import SETTINGS
from .parts import Part

# Limits on the variance of the channels' sum, as a multiple of what it would be if they were independent.
STEADY_SUM = 0.3  # training on classes keeps the sum of the scores nearly constant
DRIFTING_SUM = 10  # far more than the unrelated coordinates of an embedding would give

# Signs of class scores, for values that could be quantities too.
CONFIDENT = 0.8  # the mean probability of the top class
LEAST_OTHER_ANSWERS = 0.01  # the share of the rows whose top class is not the usual one

# Signs of the logits of tags.
LEAST_UNTAGGED = 0.1  # the share of the rows in which no tag is set
MOST_POSITIVE = 0.25  # the share of all values that are over 0
REACH = 4  # standard deviations from the mean value up to 0

# Signs of one class for each sample.
FAR_UNDER_CHANCE = 10  # two values are positive at once this many times more seldom than by chance
LEAST_EXPECTED_PAIRS = 3  # where chance would give fewer such pairs, their absence shows nothing


def with_guessed_link(part: Part, rows: Array, tabular: bool, told: bool) -> Part:
    """Return the part with the link that its values `rows` `[cells, channels]` suggest, or unchanged if none does.

    `tabular` models take plain rows of numbers. `told` means that the user has said that the model gives scores.
    A guess that may well be wrong is marked as hedged.
    """
    if part.vocabulary:
        return replace(part, link="Softmax", centred=True)
    as_classes = replace(part, link="Softmax")
    channels = rows.shape[1]
    spreads = rows.std(0, dtype=float)
    has_one_scale = spreads.max() < SETTINGS.unlike_scales * np.quantile(spreads, 0.25)
    may_be_scores = part.raw and len(rows) > 1 and has_one_scale
    common = _common_share(rows)
    sum_variance = common * channels

    if may_be_scores and channels > 1 and sum_variance < STEADY_SUM:
        return as_classes
    if may_be_scores and _look_like_tags(rows):
        if _exclude_each_other(rows):  # trained one class against the rest
            return as_classes
        return replace(part, link="Sigmoid", hedged=not told)
    if told and channels > 1:
        return as_classes

    # Regressed values move on their own, or together. The limit is halfway between those two cases.
    move_together = common > 0.5 + 0.5 / channels
    if not may_be_scores or channels == 1 or move_together:
        return part

    confidence = softmax(rows, 1).max(1).mean()
    if not tabular and part.cells == 1:  # one vector for a picture or a text: class scores, or an embedding
        is_peaked = confidence * channels**0.5 > 1
        return as_classes if is_peaked or sum_variance > DRIFTING_SUM else part

    other_answers = np.mean(rows.argmax(1) != rows.mean(0).argmax())
    if confidence > CONFIDENT and other_answers > LEAST_OTHER_ANSWERS and spreads.max() < SETTINGS.most_logit_spread:
        return replace(as_classes, hedged=True)
    return part


def _common_share(rows: Array) -> float:
    """Return the share of the variance that is a shift of all the channels at once.

    It is 0 if their sum is constant, `1 / channels` if they are independent, and 1 if they move as one.
    """
    centred = rows - rows.mean(0, dtype=float)
    return np.square(centred.mean(1)).mean() / (np.square(centred).mean() + 1e-300)


def _look_like_tags(rows: Array) -> bool:
    """Tell whether values could be the logits of tags or alarms: mostly well below zero, but within reach of it."""
    spread = float(np.median(rows.std(0, dtype=float)))
    if not 1 < spread < SETTINGS.most_logit_spread:
        return False
    is_often_untagged = np.mean(rows.max(1) < 0) > LEAST_UNTAGGED
    is_mostly_negative = np.mean(rows > 0) < MOST_POSITIVE
    reaches_zero = rows.mean() + REACH * spread > 0
    return bool(is_often_untagged and is_mostly_negative and reaches_zero)


def _exclude_each_other(rows: Array) -> bool:
    """Tell whether two values are positive at once far more seldom than by chance, as with one class for each sample.

    Where too few are positive to tell, the largest value of a row must stand far out.
    """
    if rows.shape[1] == 1:
        return False
    positives = (rows > 0).sum(1)
    pairs = (positives * (positives - 1)).sum() / 2
    shares = (rows > 0).mean(0)
    pairs_by_chance = len(rows) * (shares.sum() ** 2 - np.square(shares).sum()) / 2
    second, first = np.sort(rows, 1)[:, -2:].T
    stands_out = np.median(first - second) > np.median(rows.std(0))
    is_seldom = pairs <= pairs_by_chance / FAR_UNDER_CHANCE
    return bool(is_seldom and (pairs_by_chance >= LEAST_EXPECTED_PAIRS or stands_out))
