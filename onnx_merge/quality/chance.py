"""Tells labels that belong to a model's answers from labels that are shuffled, or meant for another output."""

from functools import cached_property

import numpy as np
from scipy.stats import binom, rankdata

from ..arrays import Array

LEAST_SKILL = 0.1  # labels fit a model if it gets more than this share of the way from guessing to a flawless score
RARE_SHARE = 0.2  # where all classes but the commonest have a smaller share, top-1 is mostly the commonest one's
SIGNIFICANCE = 0.005  # the highest chance that shuffled labels may have of doing as well
SIGNIFICANT_Z = 2.58  # the same, in standard deviations


class LabelAgreement:
    """How well a model's scores agree with class labels. An *uncommon* label is one of any class but the commonest.

    Attributes:
        top1: The accuracy, in points.
        guessed: The accuracy that the same answers would be expected to have if they were shuffled.
        uncommon: How many labels are uncommon.
        is_rare: Whether those are so few that the accuracy says little.
    """

    def __init__(self, scores: Array, truth: Array, tags: int) -> None:
        """Compare `scores` `[..., classes]` with `truth` `[...]`, which has -1 for no label.

        Where the decisions take turns among so many `tags`, each tag is counted apart, with its own commonest class.
        """
        groups = max(tags, 1)
        scores = scores.reshape(-1, groups, scores.shape[-1])
        truth = truth.reshape(-1, groups)
        self._tallies = []
        for tag in range(groups):
            is_known = truth[:, tag] >= 0
            if is_known.any():
                self._tallies.append(_Tally(scores[is_known, tag], truth[is_known, tag]))
        count = max(sum(tally.count for tally in self._tallies), 1)
        self.top1 = 100 * sum(tally.right for tally in self._tallies) / count
        self.guessed = 100 * sum(tally.guessed for tally in self._tallies) / count
        self.uncommon = sum(tally.uncommon for tally in self._tallies)
        self.is_rare = self.uncommon < RARE_SHARE * count

    @cached_property
    def skill(self) -> float:
        """Cohen's kappa, which is 0 for guessing and 1 for a flawless model.

        With rare labels, it is 0 if their recall may be luck. Otherwise it is at least that recall, scaled like kappa.
        """
        kappa = _beyond_guessing(self.top1, self.guessed, 100)
        if not self.is_rare:
            return kappa
        recalled = sum(tally.recalled for tally in self._tallies)
        if not recalled:
            return 0.0
        expected = sum(tally.recalled_by_guessing for tally in self._tallies)
        p_value = binom.sf(recalled - 1, self.uncommon, min(expected / self.uncommon, 1))
        if p_value >= SIGNIFICANCE:
            return 0.0
        return max(kappa, _beyond_guessing(recalled, expected, self.uncommon))

    @cached_property
    def ranking(self) -> float:
        """How well the scores put rare labels first, as `2 AUC − 1`. It is 0 if that may be luck, or none are rare."""
        if not self.is_rare:
            return 0.0
        # This is the Mann-Whitney test, summed over the tags.
        pairs = np.array([tally.uncommon * (tally.count - tally.uncommon) for tally in self._tallies], float)
        beyond_chance = sum(tally.ordered_pairs() for tally in self._tallies) - pairs.sum() / 2
        deviation = np.sqrt(pairs @ [tally.count + 1 for tally in self._tallies] / 12)
        if beyond_chance > SIGNIFICANT_Z * deviation:
            return float(2 * beyond_chance / pairs.sum())
        return 0.0


def r2_terms(y: Array, truth: Array) -> Array:
    """Return a term for each row of `[samples, targets]`, whose mean is R². Targets count alike, as in scikit-learn."""
    variances = truth.var(0)
    varies = variances > 0
    errors = np.nan_to_num(np.square(y - truth), nan=np.inf, posinf=np.inf)
    return 1 - (errors[:, varies] / variances[varies]).mean(1)


class _Tally:
    """The counts of one tag, from its scores `[decisions, classes]` and their labels `[decisions]`."""

    def __init__(self, scores: Array, truth: Array) -> None:
        classes = scores.shape[1]
        answers = scores.argmax(1)
        is_right = answers == truth
        label_counts = np.bincount(truth, minlength=classes)
        right_by_guessing = label_counts * np.bincount(answers, minlength=classes) / len(truth)
        self._scores = scores
        self._commonest = int(label_counts.argmax())
        self._is_uncommon = truth != self._commonest
        self.count = len(truth)
        self.right = int(is_right.sum())
        self.guessed = float(right_by_guessing.sum())
        self.uncommon = int(self._is_uncommon.sum())
        self.recalled = int(is_right[self._is_uncommon].sum())
        self.recalled_by_guessing = self.guessed - float(right_by_guessing[self._commonest])

    def ordered_pairs(self) -> float:
        """Return Mann and Whitney's U: the pairs of an uncommon and a common label whose scores are in that order."""
        best_uncommon = np.delete(self._scores, self._commonest, axis=1).max(1)
        ranks = rankdata(best_uncommon - self._scores[:, self._commonest])
        return float(ranks[self._is_uncommon].sum()) - self.uncommon * (self.uncommon + 1) / 2


def _beyond_guessing(right: float, guessed: float, most: float) -> float:
    """Return where `right` lies on a scale that is 0 at `guessed` and 1 at `most`."""
    return (right - guessed) / (most - guessed) if most > guessed else 0.0
