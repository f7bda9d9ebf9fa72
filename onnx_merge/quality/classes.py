"""Estimates, without labels, how much each rare class loses of its recall and each sigmoid output of its F1.

The original's probabilities stand in for the labels. If it gives a sample 80% for a class, and a candidate no longer
answers that class there, the candidate has lost 0.8 true positives.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..arrays import Array
from ..graph.core.net import Net
from ..methods import windows
from ..settings import SETTINGS
from .judge import Judge
from .parts import Part
from .task import Task, Values, fair_share, padding


@dataclass(frozen=True)
class Shortfall:
    """What a candidate loses of the score of one output column or class."""

    lost: float  # a share of the original's score
    what: str  # which score, such as "the recall of class 3"
    part: str  # the name of the part that has the column or class


def answers(part: Part, p: Array) -> Array:
    """Return a mask `[cells, classes]` of the classes that are answered, from probabilities of that shape."""
    if part.link == "Sigmoid" or part.threshold:
        return p > (part.threshold or 0.5)
    return np.arange(p.shape[1]) == p.argmax(1)[:, None]


def class_shares(part: Part, answered: Array) -> Array:
    """Return the share `[classes]` of the cells that each class is answered in, from a mask `[cells, classes]`.

    One more answer of each class is counted (Laplace smoothing), so that a lack of samples makes no class rare.
    """
    classes = answered.shape[1] if part.link == "Softmax" else 2
    return (answered.sum(0) + 1) / (len(answered) + classes)


def inverted(part: Part, shares: Array) -> Array:
    """Return a mask `[classes]` of the sigmoid outputs that mostly say yes. Their rarer class is the answer no."""
    return (shares > 0.5) & (part.link == "Sigmoid")


def is_rare(part: Part, shares: Array) -> Array:
    """Return a mask `[classes]` of the classes that get less than a fair share of the answers."""
    rarer_shares = np.where(inverted(part, shares), 1 - shares, shares)
    return rarer_shares < fair_share(part, len(shares))


def _judged_alone(task: Task, part: Part) -> Array:
    """Return a mask `[classes]` of those that are judged on their own: every sigmoid, and a Softmax's rare classes."""
    return is_rare(part, task.shares[part]) | (part.link == "Sigmoid")


class _ClassCounts(NamedTuple):
    """The counts that recall and F1 are made of. Each is a number for one class, or an array `[classes]`."""

    samples: Any  # in which the original answers the class
    positives: Any  # the cells that are expected to be of the class: the sum of the original's probabilities
    old_answers: Any  # the cells in which the original answers the class
    new_answers: Any  # those in which the candidate does
    common_answers: Any  # those in which both do
    old_true_positives: Any  # as expected among the original's answers
    new_true_positives: Any  # as expected among the candidate's


class ClassJudge:
    """Measures what a candidate loses in each class that an average over all samples would hide."""

    def __init__(self, judge: Judge, real: bool = True, weights: Array | None = None) -> None:
        """Judge on the samples of `judge`.

        Samples that are not `real` say nothing of which classes of a Softmax are rare, so on them only sigmoids are
        judged. Where rare classes were drawn more often, `weights` `[samples]` say how many samples each stands for.
        """
        self._judge = judge
        self._task = judge.task
        self._weights = np.ones(judge.samples) if weights is None else weights
        self._parts = [part for part in self._task.shares if _judged_alone(self._task, part).any()]
        if not real:
            self._parts = [part for part in self._parts if part.link == "Sigmoid"]

    def shortfalls(self, net: Net) -> list[Shortfall]:
        """Run the candidate `net`, and return what it loses in each rare class and each sigmoid output."""
        if not self._parts:
            return []
        totals = dict.fromkeys(self._parts, np.zeros(()))
        start = 0
        for size, old, new in self._judge.pairs(net):
            weights = self._weights[start : start + size]
            for part in self._parts:
                totals[part] = totals[part] + np.array(self._count(part, old, new, weights))
            start += size
        return [shortfall for part, counts in totals.items() for shortfall in self._part_shortfalls(part, counts)]

    def _count(self, part: Part, old: Values, new: Values, weights: Array) -> _ClassCounts:
        """Count one batch, whose samples have these `weights`."""
        truth, old_answers, new_answers = self._answers(part, old, new)
        cells, classes = truth.shape
        counted = padding(part, old).ravel() * weights.repeat(cells // len(weights))
        if self._judge.confident is not None and part not in self._task.rare:
            confidence = self._task.confidence(part, old)
            if confidence is not None:  # a detector's classes count where there is an object
                counted = counted * (confidence.ravel() >= self._judge.confident)
        is_shown = old_answers & (counted[:, None] > 0)
        return _ClassCounts(
            samples=is_shown.reshape(len(weights), -1, classes).any(1).sum(0),
            positives=counted @ truth,
            old_answers=counted @ old_answers,
            new_answers=counted @ new_answers,
            common_answers=counted @ (old_answers & new_answers),
            old_true_positives=counted @ (truth * old_answers),
            new_true_positives=counted @ (truth * new_answers),
        )

    def _answers(self, part: Part, old: Values, new: Values) -> tuple[Array, Array, Array]:
        """Return what stands in for the labels, the original's answers and the candidate's, each `[cells, classes]`."""
        p, q = self._judge.probability_pair(part, old, new)
        if self._judge.confident is not None and part in self._task.rare:
            # A detector's confident cells are taken as the truth.
            is_confident, is_lost = self._judge.confident_cells(part, p, q)
            detected = windows.rows(is_confident, part.axis) > 0
            lost = windows.rows(is_lost, part.axis) > 0
            return detected, detected, detected & ~lost
        p = windows.rows(p, part.axis)
        q = windows.rows(q, part.axis)
        is_inverted = inverted(part, self._task.shares[part])
        truth = np.where(is_inverted, 1 - p, p)
        return truth, answers(part, p) ^ is_inverted, answers(part, q) ^ is_inverted

    def _part_shortfalls(self, part: Part, counts: Array) -> Iterator[Shortfall]:
        """Yield a shortfall for each class that enough samples show, and one for the other classes together.

        `counts` is `[fields of _ClassCounts, classes]`.
        """
        by_f1 = part.link == "Sigmoid" and self._judge.confident is None
        score = "F1" if by_f1 else "recall"
        noun = "column" if by_f1 else "class"
        is_judged = _judged_alone(self._task, part)
        has_enough = _ClassCounts(*counts).samples >= SETTINGS.least_shown

        for index in np.flatnonzero(is_judged & has_enough):
            what = f"the {score} of {noun} {index}" if len(is_judged) > 1 else f"the {score}"
            yield Shortfall(_share_lost(_ClassCounts(*counts[:, index]), by_f1), what, part.name)

        rarest = _ClassCounts(*counts[:, is_judged & ~has_enough].sum(1))
        if rarest.samples >= SETTINGS.least_shown:
            yield Shortfall(_share_lost(rarest, by_f1), f"the {score} of the rarest classes", part.name)


def _share_lost(counts: _ClassCounts, by_f1: bool) -> float:
    """Return the share of its F1, or else of its recall, that one class lost.

    The original's probabilities may be wrong, so the loss is never taken to be far under the share of changed answers.
    """
    if by_f1:
        old_half_f1 = counts.old_true_positives / (counts.positives + counts.old_answers)
        new_half_f1 = counts.new_true_positives / (counts.positives + counts.new_answers)
        kept = new_half_f1 / old_half_f1
        agreement = 2 * counts.common_answers / (counts.old_answers + counts.new_answers)
    else:
        kept = counts.new_true_positives / counts.old_true_positives
        agreement = counts.common_answers / counts.old_answers
    return float(max(1 - kept, SETTINGS.drop_per_flip * (1 - agreement)))
