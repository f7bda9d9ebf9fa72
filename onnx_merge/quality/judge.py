"""Measures how far a candidate is from the original, on one set of samples.

Throughout, `old` is the original's values for one batch and `new` is the candidate's. `p` and `q` are their
probabilities. `Part` explains cells and channels.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..graph.core.net import Net
from ..settings import SETTINGS
from .distance import Distance, Ratio
from .parts import Part
from .reference import Reference, sum_by_sample
from .task import Task, Values, along, is_broken, padding, probabilities, read

# The weights make the columns' variations alike, so a column with less than this share of their mean is constant.
CONSTANT_SHARE = 1e-4
LOGIT_SPREAD = 2  # the standard deviation over the classes that very flat scores are stretched to


class BatchPair(NamedTuple):
    """One batch, as the original and a candidate compute it."""

    size: int
    old: Values
    new: Values


@dataclass(frozen=True)
class _AnswerTerms:
    """What each answer of one batch adds to `Distance.flips` and `Distance.drops`. All are 0 if it is not counted."""

    flipped: Array  # 1 where the candidate answers otherwise
    counted: Array  # 1 for each answer
    lost: Array  # how much less likely the candidate's answer is to be right than the original's
    score: Array  # how likely the original's answer is to be right


class _RatioSums:
    """Collects the terms of a `Ratio`, batch by batch."""

    def __init__(self) -> None:
        self._lost: list[Array] = []
        self._total: list[Array] = []

    def add(self, lost: Array, total: Array, samples: int) -> None:
        """Add a batch of so many `samples`, from terms for each of its cells."""
        self._lost.append(sum_by_sample(lost, samples))
        self._total.append(sum_by_sample(total, samples))

    def ratio(self) -> Ratio:
        """Return the ratio over all batches."""
        return Ratio(np.concatenate(self._lost), np.concatenate(self._total))


class Judge:
    """Compares candidates with the original on the samples of one `Reference`. `distance` is the entry point.

    Attributes:
        task: The task, with its columns weighted by their spread on these samples.
        samples: How many samples there are.
        variation: The original's variation `[samples]` in each part that varies. Only those parts are judged.
        confident: For a detector, the probability from which a cell counts as a detection. Otherwise None.
    """

    def __init__(self, reference: Reference, task: Task) -> None:
        self.reference = reference
        self.task = _with_rescaled_columns(task, reference)
        self.samples = sum(reference.sizes)

        self.variation: dict[Part, Array] = {}
        self._column_variation: dict[Part, Array] = {}
        for part in self.task.parts:
            variation = reference.variation(self.task, part)
            if not variation.any():
                continue
            self.variation[part] = variation
            if part in self.task.columns and self.task.columns[part].axes:
                self._column_variation[part] = reference.column_variation(self.task, part)

        first_batch = next(iter(reference))
        self._sharpness = {part: _sharpness(part, first_batch) for part in self.variation}
        self.confident = self._confidence_threshold() if task.name == "detection" and task.rare else None

    def distance(self, net: Net) -> Distance:
        """Run the candidate `net` on the samples, and measure how far it is from the original."""
        return self.between(self.pairs(net))

    def pairs(self, net: Net) -> Iterator[BatchPair]:
        """Run the candidate `net`, and yield each batch of its values beside the original's."""
        return map(BatchPair, self.reference.sizes, self.reference, self.reference.run(net))

    def between(self, pairs: Iterable[BatchPair]) -> Distance:
        """Measure the distance from the batches that `pairs` gives, in one pass over them."""
        squares: dict[Part, list[Array]] = {part: [] for part in self.variation}
        column_squares = {part: np.zeros_like(variation) for part, variation in self._column_variation.items()}
        flips = {part: _RatioSums() for part in self.variation if part.decides}
        drops = {part: _RatioSums() for part in flips}

        for size, old, new in pairs:
            for part in self.variation:
                errors, answers = self._compare(part, old, new)
                squares[part].append(sum_by_sample(errors, size))
                if part in column_squares:
                    column_squares[part] += self.task.columns[part].sums(errors)
                if answers is not None:
                    flips[part].add(answers.flipped, answers.counted, size)
                    drops[part].add(answers.lost, answers.score, size)

        distance = Distance()
        for part, variation in self.variation.items():
            distance.squares[part.name] = Ratio(np.concatenate(squares[part]), variation)
        for part in flips:
            distance.flips[part.name] = flips[part].ratio()
            distance.drops[part.name] = drops[part].ratio()
        for part, variation in self._column_variation.items():
            varies = _varying_columns(variation)
            distance.columns[part.name] = np.where(varies, column_squares[part] / np.where(varies, variation, 1), 0)
        return distance

    @property
    def variety(self) -> float | None:
        """The share of the original's answers that are not its commonest one, in the least varied Softmax part."""
        varieties = []
        for part in self.variation:
            if part.link != "Softmax":
                continue
            counts: Counter[int] = Counter()
            for values in self.reference:
                classes, frequencies = np.unique(read(part, values).argmax(part.axis), return_counts=True)
                counts.update(dict(zip(classes, frequencies)))
            varieties.append(float(1 - max(counts.values()) / counts.total()))
        return min(varieties, default=None)

    def probabilities(self, part: Part, y: Array) -> Array:
        """Turn a part's scores into probabilities, after stretching them if they are too flat to be logits."""
        return probabilities(part, y * self._sharpness.get(part, 1))

    def probability_pair(self, part: Part, old: Values, new: Values) -> tuple[Array, Array]:
        """Return the original's probabilities and the candidate's, which are all 0 if its values are broken."""
        p = self.probabilities(part, read(part, old))
        if is_broken(part, old, new):
            return p, np.zeros_like(p)
        return p, self.probabilities(part, read(part, new))

    def confident_cells(self, part: Part, p: Array, q: Array) -> tuple[Array, Array]:
        """Return two masks shaped like `p`: a detector's confident scores, and those of them that are lost in `q`.

        Where the graph has a threshold of its own, a score must stay over that. Otherwise it must keep half its value.
        """
        is_foreground = along(part, self.task.rare[part], p.ndim)
        is_confident = is_foreground & (p >= (part.threshold or self.confident))
        is_lost = is_confident & (q < (part.threshold or p / 2))
        return is_confident, is_lost

    def _confidence_threshold(self) -> float:
        """Return one half or, where too few cells reach that, the probability that enough of them reach."""
        highest: Array = np.zeros(0, np.float32)
        for part in self.task.rare:
            for values in self.reference:
                confidence = self.task.confidence(part, values)
                if confidence is not None:
                    highest = np.sort(np.append(highest, confidence))[-SETTINGS.least_confident_cells :]
        return min(0.5, float(highest[0]))

    def _compare(self, part: Part, old: Values, new: Values) -> tuple[Array, _AnswerTerms | None]:
        """Return the weighted squared error of each value in one batch and, for class scores, the answers' terms."""
        y = self.task.compared(part, old)
        broken = is_broken(part, old, new)
        estimate = y if broken else self.task.compared(part, new)
        errors = self.task.weights(part, old) * np.square(y - estimate, dtype=float)
        if broken:
            errors += np.inf
        if not part.decides:
            return errors, None
        return errors, self._answer_terms(part, old, y, estimate)

    def _answer_terms(self, part: Part, old: Values, y: Array, estimate: Array) -> _AnswerTerms:
        """Compare the answers that follow from the original's scores `y` and the candidate's `estimate`."""
        counted = padding(part, old)
        foreground = self.task.rare.get(part)
        p = self.probabilities(part, y)
        q = self.probabilities(part, estimate)

        confidence = None if self.confident is None else self.task.confidence(part, old)
        if confidence is not None:
            if foreground is not None:  # these scores say where the objects are
                is_confident, is_lost = self.confident_cells(part, p, q)
                return _detection_terms(counted * is_confident, counted * is_lost)
            counted = counted * (confidence >= self.confident)  # a detector's classes count where there is an object

        if part.link == "Sigmoid":
            return _sigmoid_terms(part, p, q, counted, foreground is not None)
        old_answer = y.argmax(part.axis, keepdims=True)
        new_answer = estimate.argmax(part.axis, keepdims=True)
        if foreground is not None:  # cells that both models call background would swamp the rest
            counted = counted * (foreground[old_answer] | foreground[new_answer])
        return _softmax_terms(part, p, old_answer, new_answer, counted)


def _softmax_terms(part: Part, p: Array, old_answer: Array, new_answer: Array, counted: Array) -> _AnswerTerms:
    """Score one answer for each cell, taking the original's probabilities `p` as true.

    If `p` is 60% cat and 30% dog, and the new answer is dog, the cell has a score of 0.6 and loses 0.3 of that.
    """
    old_chance = np.take_along_axis(p, old_answer, part.axis)
    new_chance = np.take_along_axis(p, new_answer, part.axis)
    return _AnswerTerms(
        flipped=counted * (old_answer != new_answer),
        counted=counted,
        lost=counted * (old_chance - new_chance),
        score=counted * old_chance,
    )


def _sigmoid_terms(part: Part, p: Array, q: Array, counted: Array, has_background: bool) -> _AnswerTerms:
    """Score a yes or no for each channel of each cell, taking the original's probabilities `p` as true.

    If `p` is 80%, yes is right 80% of the time and no 20%, so a change to no loses 0.6. Where most cells are
    background, only those count in which one of the models says yes.
    """
    threshold = part.threshold or 0.5
    counted = counted * (np.maximum(p, q) > threshold if has_background else np.ones_like(p))
    flipped = counted * ((p > threshold) != (q > threshold))
    old_chance = np.maximum(p, 1 - p)
    return _AnswerTerms(
        flipped=flipped,
        counted=counted,
        lost=flipped * (2 * old_chance - 1),
        score=counted * old_chance,
    )


def _detection_terms(confident: Array, lost: Array) -> _AnswerTerms:
    """Score a detector: each of the original's `confident` cells is taken as right, and is kept or `lost` whole."""
    return _AnswerTerms(flipped=lost, counted=confident, lost=lost, score=confident)


def _sharpness(part: Part, values: Values) -> float:
    """Return the factor by which a part's scores are stretched before the Softmax.

    Scores that are no logits, such as those of a net trained on squared error, lie close together. Their probabilities
    would be nearly equal, so that a changed answer would seem to cost nothing.
    """
    is_known_scale = part.centred or part.squashed  # they are known to be read through a Softmax
    if part.link != "Softmax" or is_known_scale:
        return 1
    spread = float(read(part, values).std(part.axis).mean())
    return LOGIT_SPREAD / spread if 0 < spread < 1 else 1


def _varying_columns(variation: Array) -> Array:
    """Return a mask of the columns that are not constant, from their weighted variation `[columns]`."""
    return variation > CONSTANT_SHARE * variation.mean()


def _with_rescaled_columns(task: Task, reference: Reference) -> Task:
    """Return the task with its columns weighted to vary alike on these very samples. Constant ones stay as they are."""
    rescaled = dict(task.columns)
    for part, columns in task.columns.items():
        if not columns.axes:
            continue
        variation = reference.column_variation(task, part)
        if not variation.any():
            continue
        varies = _varying_columns(variation)
        factors = np.where(varies, variation[varies].mean() / np.where(varies, variation, 1), 1)
        factors = factors.reshape(columns.own_share.shape).astype(np.float32)
        rescaled[part] = replace(columns, weights=columns.weights * factors)
    return replace(task, columns=rescaled)
