"""Scores a model's outputs against the user's labels, sample by sample."""

from collections.abc import Iterable

import numpy as np
from scipy.special import log_softmax, softmax

from ..arrays import Array
from ..errors import DataError
from ..graph.core.net import Net
from ..runtime.runner import Runner
from ..runtime.samples import Samples
from ..settings import SETTINGS
from . import chance, class_names
from .decisions import confusion, decisions
from .labels import Labels
from .readings import NO_LABEL
from .reference import Reference
from .task import Values

FEW_EVENTS = 10  # fewer uncommon labels may fail to show a good model's skill
MOST_COMPARED = 2000  # classes; a table of each against each would be too large for a vocabulary
OUTPUT_COPIES = 4  # that are in memory at once while outputs are compared with labels
INVERSE_TEMPERATURES = np.geomspace(0.1, 100, 31)  # tried in calibration, on scores of unit spread


class LabelledSamples:
    """Those of some samples that have labels, and the original's outputs on them.

    Outputs are `[samples, decisions, classes]` where the labels are classes, and else `[samples, targets]`.

    Attributes:
        name: The name of the score: top-1 or R².
        original: The original's outputs.
    """

    def __init__(self, runner: Runner, net: Net, labels: Labels, samples: Samples) -> None:
        """Run the original `net` on those of the `samples` that have any of the `labels`."""
        groups = Samples(item for item in samples.items if item in labels.of).grouped_by_shape()
        if not groups:
            raise DataError(f"only {len(labels.of):,} samples have a label, too few to hold some out; label more")
        batches = [batch for group in groups for batch in runner.batches(group)]
        self._runner = runner
        self._net = net
        self._labels = labels
        self._reference = Reference(runner.engine, net, [labels.name], batches)
        self._truth = np.array([labels.of[item] for group in groups for item in group.items])
        self.name = "top-1" if labels.part else "R²"
        self.original, self._weights = self._arrange(self._reference)

    def __len__(self) -> int:
        return len(self._truth)

    def outputs(self, net: Net) -> Array:
        """Run a candidate on the samples, and return its outputs."""
        outputs, _ = self._arrange(self._reference.run(net))
        return outputs

    def sample_scores(self, y: Array) -> Array:
        """Return the points `[samples]` that the outputs `y` score on each sample. Their mean is top-1 or R²."""
        if not self._labels.part:
            return 100 * chance.r2_terms(y, self._truth)
        is_right = y.argmax(-1) == self._truth
        return 100 * (is_right * self._weights).sum(1) / self._decisions_per_sample()

    def expected_losses(self, y: Array) -> tuple[Array, Array]:
        """Return the points that the outputs `y` are expected to lose on each sample, and that loss's expected square.

        For classes, the original's calibrated probabilities stand in for the labels, which leaves far less noise.
        """
        if not self._labels.part:
            lost = self.sample_scores(self.original) - self.sample_scores(y)
            return lost, np.square(lost)
        probabilities = _calibrated(self.original, self._truth, self._weights > 0)
        old_answer = self.original.argmax(-1, keepdims=True)
        new_answer = y.argmax(-1, keepdims=True)
        changed = (old_answer != new_answer)[..., 0] * self._weights / self._decisions_per_sample()
        # A changed answer loses its points if the old one was right, and wins as many if the new one is.
        lost = 100 * np.take_along_axis(probabilities, old_answer, -1)[..., 0] * changed
        won = 100 * np.take_along_axis(probabilities, new_answer, -1)[..., 0] * changed
        return (lost - won).sum(1), 100 * (lost + won).sum(1) * changed.sum(1)

    def check_better_than_chance(self, limited: bool) -> None:
        """Refuse labels that do not go with the original's outputs, since no model could then lose anything.

        Right labels of a rare event that the original never answers with are refused only if the score is `limited`.
        """
        if not self._labels.part:
            r2 = self.sample_scores(self.original).mean()
            if not r2 > 100 * chance.LEAST_SKILL:
                raise _like_guessing(self.name, r2, 0)
            return

        agreement = self._agreement()
        if agreement.is_rare and agreement.skill <= chance.LEAST_SKILL:  # these samples may hold too few of the events
            agreement = self._with_all_samples()._agreement()
        if agreement.skill > chance.LEAST_SKILL:
            self._check_numbering()
        elif agreement.ranking > chance.LEAST_SKILL:
            if limited:
                raise DataError(
                    "the labels fit the original's scores, but it so seldom answers with a rare class that its top-1 "
                    f"is {agreement.top1:.1f} and guessing gives {agreement.guessed:.1f}, so top-1 cannot show a loss; "
                    "leave out --labels and --max-drop, or pass score= to the library with a measure such as AUC"
                )
        elif agreement.is_rare and agreement.uncommon < FEW_EVENTS and agreement.top1 > 50:
            raise DataError(
                f"the labels hold {agreement.uncommon} of any class but the commonest, too few to show that the "
                "original does better than guessing; give more samples of the other classes"
            )
        else:
            raise _like_guessing(self.name, agreement.top1, agreement.guessed)

    def _arrange(self, batches: Iterable[Values]) -> tuple[Array, Array]:
        """Join batches into outputs. Also return weights for the labels, which are 0 at padding and where one lacks."""
        part = self._labels.part
        name = self._labels.name
        if part:
            decided = [decisions(part, values, bool(self._labels.tags)) for values in batches]
            y = np.concatenate([scores for scores, _ in decided])
            is_real = np.concatenate([weights for _, weights in decided])
        else:
            y = np.concatenate([np.ravel(values[name]) for values in batches])
            is_real = np.ones(len(y))
        if len(y) != self._truth.size:
            raise DataError(f"the samples have {self._truth.size:,} labels in all, for {len(y):,} values of '{name}'")
        weights = is_real.reshape(self._truth.shape).astype(float)
        if part:
            weights[self._truth == NO_LABEL] = 0
        return y.reshape(*self._truth.shape, *y.shape[1:]), weights

    def _decisions_per_sample(self) -> float:
        return self._weights.sum(1).mean()

    def _with_all_samples(self) -> LabelledSamples:
        """Return the like of this for all the samples that have labels, as far as their outputs fit in memory."""
        room = SETTINGS.memory // (OUTPUT_COPIES * self.original[0].nbytes)
        samples = Samples(self._labels.of)[: max(room, len(self))]
        return LabelledSamples(self._runner, self._net, self._labels, samples)

    def _agreement(self) -> chance.LabelAgreement:
        truth = np.where(self._weights > 0, self._truth, NO_LABEL)
        return chance.LabelAgreement(self.original, truth, self._labels.tags)

    def _check_numbering(self) -> None:
        """Refuse class numbers of which some are right and others plainly swapped."""
        if self._labels.tags:
            return
        is_known = self._weights > 0
        classes, truth = np.unique(self._truth[is_known], return_inverse=True)
        if len(classes) > MOST_COMPARED:
            return
        answers = self.original.argmax(-1)[is_known]
        is_among = np.isin(answers, classes)
        counts = confusion(truth[is_among], np.searchsorted(classes, answers[is_among]), (len(classes), len(classes)))
        swapped = class_names.misnumbered(counts)
        if swapped:
            given, answered = classes[list(swapped)]
            raise DataError(
                f"the original answers class {answered} where the labels say class {given}, and other classes are "
                "swapped to match; check how the labels are numbered"
            )


def _like_guessing(name: str, score: float, guessed: float) -> DataError:
    """Return the error for labels on which the original does no better than guessing."""
    return DataError(
        f"the original's {name} on these labels is {score:.1f}, and guessing gives {guessed:.1f}; check "
        "their order and their numbering, and that the inputs are scaled as in training"
    )


def _calibrated(scores: Array, truth: Array, is_known: Array) -> Array:
    """Turn scores into probabilities by temperature scaling (Guo et al., 2017), fitted where the labels are known.

    The labels are smoothed as if two more were wrong, so that a flawless model still gets a finite temperature.
    """
    scores = scores / (scores.std(-1).mean() or 1)
    rows = scores[is_known]
    classes = truth[is_known][:, None]
    smoothing = 2 / (len(rows) + 2)

    def log_likelihood(inverse_temperature: float) -> float:
        logs = log_softmax(inverse_temperature * rows, -1)
        return (1 - smoothing) * np.take_along_axis(logs, classes, -1).mean() + smoothing * logs.mean()

    return softmax(max(INVERSE_TEMPERATURES, key=log_likelihood) * scores, -1)
