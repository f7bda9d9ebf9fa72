"""Estimates, without labels, how much each rare class loses of its recall and each sigmoid output of its F1.

The original's probabilities stand in for the labels. If it gives a sample 80% for a class, and a candidate no longer
answers that class there, the candidate has lost 0.8 true positives.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from ..graph.core.net import Net
from ..methods import windows
from ..settings import SETTINGS
from .judge import Judge
from .parts import Part
from .task import Task, Values, fair_share, is_broken, padding, read


@dataclass(frozen=True)
class Shortfall:
    """What a candidate loses of the score of one output or class."""

    lost: float  # a share of the original's score
    what: str  # such as "the recall of class 3"
    part: str


def answers(part: Part, p: Array) -> Array:
    """Which classes are answered, for probabilities `[cells, classes]`."""
    if part.link == "Sigmoid" or part.threshold:
        return p > (part.threshold or 0.5)
    return np.arange(p.shape[1]) == p.argmax(1)[:, None]


def class_shares(part: Part, answered: Array) -> Array:
    """From answers `[cells, classes]`. One more of each class is counted, so that few samples make no class rare."""
    classes = answered.shape[1] if part.link == "Softmax" else 2
    return (answered.sum(0) + 1) / (len(answered) + classes)


def inverted(part: Part, shares: Array) -> Array:
    """The sigmoid outputs that mostly say yes. There the class to watch is the answer no."""
    return (shares > 0.5) & (part.link == "Sigmoid")


def is_rare(part: Part, shares: Array) -> Array:
    return np.where(inverted(part, shares), 1 - shares, shares) < fair_share(part, len(shares))


def watched(task: Task, part: Part) -> Array:
    """Which classes of a part are judged on their own: every sigmoid, and the rare ones of a Softmax."""
    return is_rare(part, task.shares[part]) | (part.link == "Sigmoid")


class ClassJudge:
    def __init__(self, judge: Judge, real: bool = True, weights: Array | None = None) -> None:
        """Samples that are not `real` say nothing of which classes of a Softmax are rare.

        `weights` say how many samples each of the judge's stands for, where rare classes were drawn more often.
        """
        self._judge, task = judge, judge.task
        self._parts = [part for part in task.shares if watched(task, part).any() and (real or part.link == "Sigmoid")]
        self._weights = np.ones(judge.samples) if weights is None else weights

    def shortfalls(self, net: Net) -> list[Shortfall]:
        if not self._parts:
            return []
        sums = dict.fromkeys(self._parts, np.zeros(()))
        start = 0
        for size, old, new in self._judge.pairs(net):
            for part in self._parts:
                sums[part] = sums[part] + self._counts(part, old, new, self._weights[start : start + size])
            start += size
        return [found for part, counts in sums.items() for found in self._shortfalls(part, counts)]

    def _counts(self, part: Part, old: Values, new: Values, weights: Array) -> Array:
        """`[7, classes]`, for one batch: the samples that show each class, and then the sums that `_lost` takes."""
        judge, task = self._judge, self._judge.task
        p = judge.probabilities(part, read(part, old))
        q = np.zeros_like(p) if is_broken(part, old, new) else judge.probabilities(part, read(part, new))
        if judge.confident is not None and part in task.rare:
            before, faded = (windows.rows(x, part.axis) > 0 for x in judge.confident_cells(part, p, q))
            after = before & ~faded
            p = before
        else:
            p, q = windows.rows(p, part.axis), windows.rows(q, part.axis)
            other_way = inverted(part, task.shares[part])
            before, after = answers(part, p) ^ other_way, answers(part, q) ^ other_way
            p = np.where(other_way, 1 - p, p)
        counted = padding(part, old).ravel() * weights.repeat(len(p) // len(weights))
        confidence = task.confidence(part, old) if judge.confident is not None else None
        if confidence is not None and part not in task.rare:  # a detector's classes count where there is an object
            counted = counted * (confidence.ravel() >= judge.confident)
        shown = (before & (counted[:, None] > 0)).reshape(len(weights), -1, p.shape[1]).any(1).sum(0)
        sums = [counted @ x for x in (p, before, after, before & after, p * before, p * after)]
        return np.array([shown, *sums])

    def _shortfalls(self, part: Part, counts: Array) -> Iterator[Shortfall]:
        """Of each class that enough samples show, and of the others together."""
        by_f1 = part.link == "Sigmoid" and self._judge.confident is None
        score, noun = ("F1", "column") if by_f1 else ("recall", "class")
        wanted, enough = watched(self._judge.task, part), counts[0] >= SETTINGS.least_shown
        for at in np.flatnonzero(wanted & enough):
            what = f"the {score} of {noun} {at}" if len(wanted) > 1 else f"the {score}"
            yield Shortfall(_lost(counts[1:, at], by_f1), what, part.name)
        others = counts[:, wanted & ~enough].sum(1)
        if others[0] >= SETTINGS.least_shown:
            yield Shortfall(_lost(others[1:], by_f1), f"the {score} of the rarest classes", part.name)


def _lost(sums: Array, by_f1: bool) -> float:
    """The share of its F1 or recall that a class lost. It is never taken to be far under the disagreement."""
    expected, said_before, said_after, said_by_both, right_before, right_after = sums
    if by_f1:
        kept = right_after / (expected + said_after) / (right_before / (expected + said_before))
        agreement = 2 * said_by_both / (said_before + said_after)
    else:
        kept = right_after / right_before
        agreement = said_by_both / said_before
    return float(max(1 - kept, SETTINGS.drop_per_flip * (1 - agreement)))
