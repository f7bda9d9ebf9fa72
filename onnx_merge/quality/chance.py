"""Tells labels that belong to a model's answers from labels that are shuffled, or meant for another output."""

from functools import cached_property

import numpy as np
from scipy.stats import binom, rankdata

from ..arrays import Array

LEAST_SKILL = 0.1  # of the way from guessing to a flawless score
RARE = 0.2  # where the other classes together have a smaller share, top-1 is mostly the commonest one's
LUCK = 0.005  # the most that shuffled labels may have of doing as well
SURE_Z = 2.58  # the same, in standard deviations


class Agreement:
    """Of a model's scores with class labels. `skill` and `ranking` are 0 for guessing, and 1 for a flawless model."""

    def __init__(self, scores: Array, truth: Array, tags: int) -> None:
        """`scores` is `[..., classes]`, and `truth` is `[...]` with -1 for no label.

        Where decisions take turns among `tags`, each tag has a commonest class and a luck of its own.
        """
        groups = max(tags, 1)
        scores = scores.reshape(-1, groups, scores.shape[-1])
        truth = truth.reshape(-1, groups)
        self._tallies = [
            _Tally(scores[known, tag], truth[known, tag]) for tag, known in enumerate(truth.T >= 0) if known.any()
        ]
        count = max(sum(tally.count for tally in self._tallies), 1)
        self.top1 = 100 * sum(tally.right for tally in self._tallies) / count
        self.guessed = 100 * sum(tally.guessed for tally in self._tallies) / count  # by these answers, shuffled
        self.uncommon = sum(tally.uncommon for tally in self._tallies)  # labels that are not of the commonest class
        self.is_rare = self.uncommon < RARE * count

    @cached_property
    def skill(self) -> float:
        """Cohen's kappa. For rare labels it is 0 if it may be luck, and else at least their recall beyond guessing."""
        kappa = _skill(self.top1, self.guessed, 100)
        if not self.is_rare:
            return kappa
        found = sum(tally.found for tally in self._tallies)
        expected = sum(tally.found_by_guessing for tally in self._tallies)
        if not found or binom.sf(found - 1, self.uncommon, min(expected / self.uncommon, 1)) >= LUCK:
            return 0.0
        return max(kappa, _skill(found, expected, self.uncommon))

    @cached_property
    def ranking(self) -> float:
        """How well the scores put rare labels first: 2 AUC - 1; but 0 if it may be luck, or no labels are rare."""
        if not self.is_rare:
            return 0.0
        pairs = np.array([tally.uncommon * (tally.count - tally.uncommon) for tally in self._tallies], float)
        excess = sum(tally.ordered_pairs() for tally in self._tallies) - pairs.sum() / 2
        deviation = np.sqrt(pairs @ [tally.count + 1 for tally in self._tallies] / 12)
        return float(2 * excess / pairs.sum()) if excess > SURE_Z * deviation else 0.0


def r2_terms(y: Array, truth: Array) -> Array:
    """For each row of `[samples, targets]`, a term whose mean is R². Each target counts alike, as in scikit-learn."""
    spread = truth.var(0)
    varies = spread > 0
    errors = np.nan_to_num(np.square(y - truth), nan=np.inf, posinf=np.inf)
    return 1 - (errors[:, varies] / spread[varies]).mean(1)


class _Tally:
    """The counts of one tag, from its scores `[decisions, classes]` and their labels."""

    def __init__(self, scores: Array, truth: Array) -> None:
        answers = scores.argmax(1)
        true = np.bincount(truth, minlength=scores.shape[1])
        by_guessing = true * np.bincount(answers, minlength=scores.shape[1]) / len(truth)
        self._scores = scores
        self._commonest = int(true.argmax())
        self._is_uncommon = truth != self._commonest
        self.count = len(truth)
        self.right = int((answers == truth).sum())
        self.guessed = float(by_guessing.sum())
        self.uncommon = int(self._is_uncommon.sum())
        self.found = int((answers == truth)[self._is_uncommon].sum())
        self.found_by_guessing = self.guessed - float(by_guessing[self._commonest])

    def ordered_pairs(self) -> float:
        """Mann and Whitney's U: the pairs of an uncommon and a common label whose scores are in that order."""
        doubt = np.delete(self._scores, self._commonest, 1).max(1) - self._scores[:, self._commonest]
        return float(rankdata(doubt)[self._is_uncommon].sum()) - self.uncommon * (self.uncommon + 1) / 2


def _skill(right: float, guessed: float, count: float) -> float:
    return (right - guessed) / (count - guessed) if count > guessed else 0.0
