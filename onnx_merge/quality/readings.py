"""The ways to read the user's labels beside one output: as classes, one-hot rows, tags or targets."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np
from scipy.special import expit

from ..arrays import Array
from ..errors import DataError
from ..runtime.samples import Samples
from . import chance, class_names
from .decisions import confusion, decisions
from .parts import Part
from .task import Values

NO_LABEL = -1
UNSIGNED_CODES = ("255", "65535", "4294967295")  # -1 as an unsigned integer
MOST_NEGATIVE_CODES = 3  # more kinds of negative number are data, and no codes for "no label"
NO_AND_YES = (["-1", "1"], ["0", "255"])  # other spellings of 0 and 1
MOST_LISTED = 8  # of the model's classes, in a message
MOST_MAPPED = 20  # of the names whose numbers the summary gives


@dataclass(frozen=True)
class Reading:
    """The labels as classes that `part` gives scores for, or else as targets that the graph output `name` predicts."""

    name: str
    part: Part | None
    truth: Array  # [samples, decisions] with NO_LABEL among the classes, or [samples, targets]
    tags: int = 0  # how many channels the part has, where each is a decision of its own between no and yes
    notes: list[str] = field(default_factory=list)  # for the summary


class LabelInterpreter:
    """Interprets the labels of some samples. The original is run only where the labels alone leave a doubt.

    Attributes:
        size: How many labels a sample has.
        named: Whether the labels are text, and not numbers.
    """

    def __init__(
        self, samples: Samples, own_names: list[str], outputs: Callable[[], tuple[Array, Iterator[Values]]]
    ) -> None:
        """Take the labels of `samples`. `own_names` are the class names that the model holds, if any.

        `outputs` gives the positions of some of the samples, and the original's values on those, batch by batch.
        """
        assert samples.labels is not None
        self._samples = samples
        self._own_names = own_names
        self._outputs = outputs
        self._label_shape = samples.labels.shape[1:]
        self._given = samples.labels.reshape(len(samples), -1)
        self.size = self._given.shape[1]
        self.named = self._given.dtype.kind in "US"

    def as_classes(self, part: Part, shape: tuple[int, ...], logit: bool) -> Reading | None:
        """Read the labels as classes of `part`, which has this `shape` for one sample.

        The result is None if they have another size or kind. If they fit in those, but are no classes of the part, this
        raises. With `logit`, a lone value is the score of two classes, though no Sigmoid follows.
        """
        channels = prod(shape) // part.cells
        if channels > 1 and self.size == part.cells:
            return self._from_class_labels(part, channels, tags=0)
        if self.size != part.cells * channels:
            return None
        if channels == 1:
            return self._from_class_labels(part, 2, tags=1) if self._are_two_classes(part, logit) else None
        if self.named:
            return None
        return self._from_channel_labels(part, shape, logit)

    def as_targets(self, name: str, shape: tuple[int, ...]) -> Reading | None:
        """Read the labels as numbers that the output `name` predicts, or return None if they do not fit its `shape`."""
        if self.named or prod(shape) != self.size:
            return None
        return Reading(name, None, self._given.astype(float))

    def skill(self, reading: Reading) -> float:
        """Return how well the original predicts the labels so read: 0 as by guessing, and 1 without a flaw."""
        if reading.part:
            scores, truth = self._scores_and_truth(reading.part, reading.tags, reading.truth)
            agreement = chance.LabelAgreement(scores, truth, reading.tags)
            return max(agreement.skill, agreement.ranking)
        positions, batches = self._outputs()
        y = np.concatenate([np.ravel(values[reading.name]) for values in batches])
        truth = reading.truth[positions]
        if y.size != truth.size:
            return -np.inf
        r2 = chance.r2_terms(y.reshape(truth.shape), truth).mean()
        return float(np.nan_to_num(r2, nan=-np.inf))

    def _scores_and_truth(self, part: Part, tags: int, truth: Array) -> tuple[Array, Array]:
        """Return the original's scores `[decisions, classes]` and their `truth`, with NO_LABEL at padding."""
        positions, batches = self._outputs()
        decided = [decisions(part, values, bool(tags)) for values in batches]
        scores = np.concatenate([rows for rows, _ in decided])
        is_real = np.concatenate([weights for _, weights in decided]) > 0
        labels = truth[positions].ravel()
        if len(scores) != labels.size:
            raise DataError(f"{labels.size:,} labels stand beside {len(scores):,} scores; the output's size varies")
        return scores, np.where(is_real, labels, NO_LABEL)

    @cached_property
    def _distinct(self) -> tuple[list[str], Array]:
        """The labels that occur, as text, and the index `[samples, size]` of each given label among them."""
        distinct, indices = np.unique(self._given, return_inverse=True)
        return [_as_text(label) for label in distinct.tolist()], indices.reshape(self._given.shape)

    @property
    def _words(self) -> list[str]:
        """The labels that occur, as text."""
        words, _ = self._distinct
        return words

    def _translated(self, numbers: dict[str, int]) -> Array:
        """Replace each label by its entry in `numbers`, or by NO_LABEL if it has none, and return `[samples, size]`."""
        words, indices = self._distinct
        return np.array([numbers.get(word, NO_LABEL) for word in words])[indices]

    @cached_property
    def _codes(self) -> set[str]:
        """The labels that mean "no label", unless the model has such a class."""
        words = {*self._words, *self._samples.label_places}
        codes = words.intersection(UNSIGNED_CODES)
        negative = {word for word in words if word.startswith("-") and word[1:].isdecimal()}
        if len(negative) <= MOST_NEGATIVE_CODES:
            codes |= negative
        return codes

    @cached_property
    def _binary(self) -> Array | None:
        """The labels as 0, 1 and NO_LABEL, or None if they hold anything else."""
        has_fractions = self._given.dtype.kind == "f" and (self._given % 1).any()
        if self.named or has_fractions:
            return None
        if self._words in NO_AND_YES:
            return self._translated(_by_position(self._words))
        if set(self._words) - self._codes <= {"0", "1"}:
            return self._translated({"0": 0, "1": 1})
        return None

    def _are_two_classes(self, part: Part, logit: bool) -> bool:
        """Tell whether the labels of a lone value are two classes, and not numbers that it predicts."""
        if self.named:
            return True
        if part.link == "Sigmoid" or logit:
            return self._binary is not None or len(self._words) == 2
        return self._binary is not None and self._are_logits(part, self._binary)

    def _are_logits(self, part: Part, binary: Array) -> bool:
        """Tell whether bare values are nearer to the `binary` labels through a sigmoid than to the labels as given."""
        scores, truth = self._scores_and_truth(part, 1, binary)
        is_known = truth != NO_LABEL
        values = scores[is_known, 1]
        no, yes = map(int, self._words) if self._words in NO_AND_YES else (0, 1)
        error_as_logits = np.square(expit(values) - truth[is_known]).sum()
        error_as_targets = np.square((values - no) / (yes - no) - truth[is_known]).sum()
        return bool(error_as_logits < error_as_targets)

    def _channels_last(self, labels: Array, part: Part, shape: tuple[int, ...]) -> Array:
        """Turn `labels` `[samples, size]`, one for each value of `part`, into `[samples, cells, channels]`.

        They are taken to be laid out as the part is, unless their own shape has the channels at the other end.
        """
        channels = shape[part.axis]
        label_sizes = [size for size in self._label_shape if size > 1]
        part_sizes = [size for size in shape if size > 1]
        layout = shape
        axis = part.axis % len(shape)
        if label_sizes != part_sizes and channels in (label_sizes[0], label_sizes[-1]):
            layout = tuple(label_sizes)
            axis = len(layout) - 1 if layout[-1] == channels else 0
        return np.moveaxis(labels.reshape(-1, *layout), axis + 1, -1).reshape(len(labels), -1, channels)

    def _from_channel_labels(self, part: Part, shape: tuple[int, ...], logit: bool) -> Reading | None:
        """Read a label for each channel: as one-hot or soft rows where the channels compete, and else as tags."""
        if self._binary is None:
            if part.link != "Softmax":
                return None
            return Reading(part.name, part, self._channels_last(self._given, part, shape).argmax(-1))

        rows = self._channels_last(self._binary, part, shape)
        ones = (rows == 1).sum(-1)
        is_unlabelled = (rows == NO_LABEL).all(-1)
        if part.link == "Softmax" and ones.max() <= 1:
            return Reading(part.name, part, np.where(ones == 1, rows.argmax(-1), NO_LABEL))
        if part.link is None and ((ones == 1) | is_unlabelled).all():
            return Reading(part.name, part, np.where(is_unlabelled, NO_LABEL, rows.argmax(-1)))
        if part.centred:
            raise DataError("some rows of the labels mark several classes, but the model's Softmax picks one")
        truth = rows.reshape(len(rows), -1)
        if part.link or logit or self._are_logits(part, truth):
            return Reading(part.name, part, truth, tags=rows.shape[-1])
        return None

    def _from_class_labels(self, part: Part, classes: int, tags: int) -> Reading:
        """Read one class number or class name for each decision."""
        notes = []
        if self._use_own_names(classes):
            numbers = self._look_up(self._own_names)
        elif self.named or self._are_numbered_subfolders(classes):
            numbers = self._numbers_by_answers(part, classes, tags)
            notes.append(_describe_numbers(numbers))
        elif classes == 2 and self._words in NO_AND_YES:
            numbers = _by_position(self._words)
        else:
            numbers = self._look_up([str(number) for number in range(classes)])
        return Reading(part.name, part, self._translated(numbers), tags, notes)

    def _use_own_names(self, classes: int) -> bool:
        """Tell whether the model holds a name for each of its `classes`, and the labels are meant as those names."""
        if len(self._own_names) != classes:
            return False
        own_names = {name.casefold() for name in self._own_names}
        return not self.named or any(word.casefold() in own_names for word in self._words)

    def _look_up(self, classes: Sequence[str]) -> dict[str, int]:
        """Return the position of each label among the model's `classes`, in any letter case. Codes have none."""
        positions = _by_position([name.casefold() for name in classes]) | _by_position(classes)
        numbers = {}
        for word in self._words:
            number = positions.get(word, positions.get(word.casefold()))
            if number is not None:
                numbers[word] = number
            elif word not in self._codes:
                label = class_names.quoted(word)
                fault = f"the label {label} is no class of the model, whose classes are {_list_classes(classes)}"
                place = self._samples.label_places.get(word)
                raise DataError(f"{place}: {fault}" if place else fault)
        return numbers

    def _are_numbered_subfolders(self, classes: int) -> bool:
        """Tell whether each class has a numbered subfolder. Training may have sorted them as text, or begun at 1."""
        folders = self._samples.classes
        return len(folders) == classes and all(name.isdecimal() for name in folders)

    def _numbers_by_answers(self, part: Part, classes: int, tags: int) -> dict[str, int]:
        """Return the class of each label, from what the original answers for the samples that have it."""
        codes = self._codes if self.named else set()
        folders = [name for name in self._samples.classes if name not in codes]
        if not self.named:
            folders = [str(int(name)) for name in folders]
        names = sorted({*self._words, *self._samples.label_places} - codes)  # also those that no drawn sample has
        rows = _by_position(names)
        scores, truth = self._scores_and_truth(part, tags, self._translated(rows))
        is_known = truth != NO_LABEL
        counts = confusion(truth[is_known], scores[is_known].argmax(1), (len(names), classes))
        numbers = class_names.by_answers(names, counts, folders, self._samples.label_places)
        return {word: int(numbers[rows[word]]) for word in self._words if word in rows}


def _as_text(label: object) -> str:
    """Write a label as text, so that 3.0 and 3 are the same class."""
    if isinstance(label, float) and label.is_integer():
        return str(int(label))
    return str(label)


def _by_position(names: Sequence[str]) -> dict[str, int]:
    return {name: index for index, name in enumerate(names)}


def _list_classes(classes: Sequence[str]) -> str:
    """List a model's classes for a message."""
    if list(classes) == [str(number) for number in range(len(classes))]:
        return f"0 to {len(classes) - 1}"
    listed = ", ".join(repr(name) for name in classes[:MOST_LISTED])
    return f"{listed}, ..." if len(classes) > MOST_LISTED else listed


def _describe_numbers(numbers: dict[str, int]) -> str:
    """Say for the summary which class each name was given."""
    names = sorted(numbers, key=lambda name: numbers[name])
    listed = ", ".join(f"{class_names.quoted(name)} = {numbers[name]}" for name in names[:MOST_MAPPED])
    if len(names) > MOST_MAPPED:
        listed += f" and {len(names) - MOST_MAPPED:,} more"
    return f"the classes {listed} (as the model's answers bear out)"
