"""Scores a model's outputs against the user's labels, sample by sample."""

from collections.abc import Iterator

import numpy as np
from scipy.special import log_softmax, softmax

from ..arrays import Array
from ..errors import DataError
from ..graph.core.net import Net
from ..runtime.runner import Runner
from ..runtime.samples import Samples
from ..settings import SETTINGS
from . import chance, class_names
from .answers import confusion, decisions
from .judge import Reference
from .labels import Labels
from .readings import NO_LABEL
from .task import Values

FEW_EVENTS = 10  # fewer uncommon labels may fail to show a good model's skill
MOST_COMPARED = 2000  # classes; a table of each against each would be too large for a vocabulary


class Labelled:
    """Those of some samples that have labels, and the original's outputs on them as rows."""

    def __init__(self, runner: Runner, net: Net, labels: Labels, samples: Samples) -> None:
        groups = Samples(item for item in samples.items if item in labels.of).alike()
        if not groups:
            raise DataError(f"only {len(labels.of):,} samples have a label, too few to hold some out; label more")
        batches = [batch for group in groups for batch in runner.batches(group)]
        self._runner = runner
        self._net = net
        self._labels = labels
        self._reference = Reference(runner.engine, net, [labels.name], batches)
        self.name = "top-1" if labels.part else "R²"
        self.items = [item for group in groups for item in group.items]
        self.truth = np.array([labels.of[item] for item in self.items])
        self.old, self.counts = self._rows(iter(self._reference))

    def outputs(self, net: Net) -> Array:
        return self._rows(self._reference.run(net))[0]

    def _rows(self, found: Iterator[Values]) -> tuple[Array, Array]:
        """`[samples, decisions, classes]` or `[samples, targets]`; and weights, 0 at padding and without a label."""
        part = self._labels.part
        name = self._labels.name
        if part:
            batches = [decisions(part, values, bool(self._labels.tags)) for values in found]
            y = np.concatenate([scores for scores, _ in batches])
            real = np.concatenate([weights for _, weights in batches])
        else:
            y = np.concatenate([np.ravel(values[name]) for values in found])
            real = np.ones(len(y))
        if len(y) != self.truth.size:
            raise DataError(f"the samples have {self.truth.size:,} labels in all, for {len(y):,} values of '{name}'")
        weights = real.reshape(self.truth.shape).astype(float)
        if part:
            weights[self.truth == NO_LABEL] = 0
        return y.reshape(*self.truth.shape, *y.shape[1:]), weights

    def merits(self, y: Array) -> Array:
        """For each sample; their mean is the score."""
        if self._labels.part:
            return 100 * ((y.argmax(-1) == self.truth) * self.counts).sum(1) / self.counts.sum(1).mean()
        return 100 * chance.r2_terms(y, self.truth)

    def expected_losses(self, y: Array) -> tuple[Array, Array]:
        """For each sample, the points that the outputs `y` are expected to lose, and the mean square of that loss.

        For classes, the original's calibrated probabilities stand in for the labels, which leaves far less noise.
        """
        if not self._labels.part:
            lost = self.merits(self.old) - self.merits(y)
            return lost, np.square(lost)
        probabilities = _calibrated(self.old, self.truth, self.counts > 0)
        old_top = self.old.argmax(-1)[..., None]
        new_top = y.argmax(-1)[..., None]
        changed = (old_top != new_top)[..., 0] * self.counts / self.counts.sum(1).mean()
        lost = 100 * np.take_along_axis(probabilities, old_top, -1)[..., 0] * changed
        won = 100 * np.take_along_axis(probabilities, new_top, -1)[..., 0] * changed
        return (lost - won).sum(1), 100 * (lost + won).sum(1) * changed.sum(1)

    def check_better_than_chance(self, limited: bool) -> None:
        """Refuse labels that do not go with the original's outputs, since no model could then lose anything.

        Right labels of a rare event that the original never answers with are refused only if the score is `limited`.
        """
        if not self._labels.part:
            r2 = self.merits(self.old).mean()
            if not r2 > 100 * chance.LEAST_SKILL:
                raise _like_guessing(self.name, r2, 0)
            return
        found = self._agreement()
        if found.is_rare and found.skill <= chance.LEAST_SKILL:  # these samples may hold too few of the events
            room = max(SETTINGS.memory // (4 * self.old[0].nbytes), len(self.items))
            found = Labelled(self._runner, self._net, self._labels, Samples(self._labels.of)[:room])._agreement()
        if found.skill > chance.LEAST_SKILL:
            self._check_numbering()
        elif found.ranking > chance.LEAST_SKILL:
            if limited:
                raise DataError(
                    f"the labels fit the original's scores, but it so seldom answers with a rare class that its top-1 "
                    f"is {found.top1:.1f} and guessing gives {found.guessed:.1f}, so top-1 cannot show a loss; "
                    "leave out --labels and --max-drop, or pass score= to the library with a measure such as AUC"
                )
        elif found.is_rare and found.uncommon < FEW_EVENTS and found.top1 > 50:
            raise DataError(
                f"the labels hold {found.uncommon} of any class but the commonest, too few to show that the original "
                "does better than guessing; give more samples of the other classes"
            )
        else:
            raise _like_guessing(self.name, found.top1, found.guessed)

    def _agreement(self) -> chance.Agreement:
        return chance.Agreement(self.old, np.where(self.counts > 0, self.truth, NO_LABEL), self._labels.tags)

    def _check_numbering(self) -> None:
        """Refuse class numbers of which some are right and others plainly swapped."""
        if self._labels.tags:
            return
        known = self.counts > 0
        present, truth = np.unique(self.truth[known], return_inverse=True)
        if len(present) > MOST_COMPARED:
            return
        answers = self.old.argmax(-1)[known]
        among = np.isin(answers, present)
        counts = confusion(truth[among], np.searchsorted(present, answers[among]), (len(present), len(present)))
        swapped = class_names.misnumbered(counts)
        if swapped:
            given, answered = present[list(swapped)]
            raise DataError(
                f"the original answers class {answered} where the labels say class {given}, and other classes are "
                "swapped to match; check how the labels are numbered"
            )


def _like_guessing(name: str, score: float, guessed: float) -> DataError:
    return DataError(
        f"the original's {name} on these labels is {score:.1f}, and guessing gives {guessed:.1f}; check "
        "their order and their numbering, and that the inputs are scaled as in training"
    )


def _calibrated(scores: Array, truth: Array, known: Array) -> Array:
    """Probabilities by temperature scaling (Guo et al., 2017), fitted where the labels are `known`.

    Two made-up errors keep it finite.
    """
    scores = scores / (scores.std(-1).mean() or 1)
    rows = scores[known]
    classes = truth[known][:, None]
    smooth = 2 / (len(rows) + 2)

    def likelihood(sharpness: float) -> float:
        logs = log_softmax(sharpness * rows, -1)
        return (1 - smooth) * np.take_along_axis(logs, classes, -1).mean() + smooth * logs.mean()

    return softmax(max(np.geomspace(0.1, 100, 31), key=likelihood) * scores, -1)
