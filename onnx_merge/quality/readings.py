"""The ways to read labels beside one output: as classes, one-hot rows, tags or targets."""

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
from .answers import confusion, decisions
from .parts import Part
from .task import Values

NO_LABEL = -1
VOID = ("255", "65535", "4294967295")  # -1 as an unsigned integer
MOST_CODES = 3  # more kinds of negative number are data
TWO_WAYS = (["-1", "1"], ["0", "255"])  # other spellings of no and yes
MOST_SHOWN = 20  # of the names in a mapping


@dataclass(frozen=True)
class Reading:
    """The labels as classes that `part` gives scores for; or else as targets that the graph output `name` predicts."""

    name: str
    part: Part | None
    truth: Array  # [samples, decisions] with NO_LABEL among the classes, or [samples, targets]
    tags: int = 0  # the part's channels, where each is a decision of its own between no and yes
    notes: list[str] = field(default_factory=list)  # for the summary


class Reader:
    """Reads the labels of some samples. The original is run only where the labels alone leave a doubt."""

    def __init__(
        self, samples: Samples, own_names: list[str], outputs: Callable[[], tuple[Array, Iterator[Values]]]
    ) -> None:
        """`own_names` are the classes that the model holds.

        `outputs` gives the places of some of the samples, and the original's values on those, batch by batch.
        """
        assert samples.labels is not None
        self._samples = samples
        self._own_names = own_names
        self._outputs = outputs
        self._layout = samples.labels.shape[1:]
        self._given = samples.labels.reshape(len(samples), -1)
        self.size = self._given.shape[1]  # how many labels a sample has
        self.named = self._given.dtype.kind in "US"

    def as_classes(self, part: Part, shape: tuple[int, ...], logit: bool) -> Reading | None:
        """None unless they have the size and kind for `part`, of that `shape`; an error if they are no classes of it.

        With `logit`, a lone value is the score of two classes, though no Sigmoid follows.
        """
        channels = prod(shape) // part.cells
        if channels > 1 and self.size == part.cells:
            return self._numbered(part, channels, tags=0)
        if self.size != part.cells * channels:
            return None
        if channels == 1:
            return self._numbered(part, 2, tags=1) if self._is_two_way(part, logit) else None
        return None if self.named else self._of_rows(part, self._rows(part, shape), logit)

    def as_targets(self, name: str, shape: tuple[int, ...]) -> Reading | None:
        if self.named or prod(shape) != self.size:
            return None
        return Reading(name, None, self._given.astype(float))

    def skill(self, reading: Reading) -> float:
        """How well the original predicts the labels so read: 0 as by guessing, and 1 without a flaw."""
        if reading.part:
            scores, truth = self._answered(reading.part, reading.tags, reading.truth)
            found = chance.Agreement(scores, truth, reading.tags)
            return max(found.skill, found.ranking)
        places, outputs = self._outputs()
        y = np.concatenate([np.ravel(values[reading.name]) for values in outputs])
        truth = reading.truth[places]
        if y.size != truth.size:
            return -np.inf
        return float(np.nan_to_num(chance.r2_terms(y.reshape(truth.shape), truth).mean(), nan=-np.inf))

    def _answered(self, part: Part, tags: int, truth: Array) -> tuple[Array, Array]:
        """The original's scores `[decisions, classes]`, and their part of `truth`, with NO_LABEL at padding too."""
        places, outputs = self._outputs()
        found = [decisions(part, values, bool(tags)) for values in outputs]
        scores = np.concatenate([rows for rows, _ in found])
        real = np.concatenate([weights for _, weights in found]) > 0
        labels = truth[places].ravel()
        if len(scores) != labels.size:
            raise DataError(f"{labels.size:,} labels stand beside {len(scores):,} scores; the output's size varies")
        return scores, np.where(real, labels, NO_LABEL)

    @cached_property
    def _distinct(self) -> tuple[list[str], Array]:
        """The labels that occur, as text, and for each label its place among them."""
        found, places = np.unique(self._given, return_inverse=True)
        words = [str(int(x) if isinstance(x, float) and x.is_integer() else x) for x in found.tolist()]
        return words, places.reshape(self._given.shape)

    @cached_property
    def _codes(self) -> set[str]:
        """The labels that mean "no label", unless the model has such a class."""
        words = {*self._distinct[0], *self._samples.label_places}
        negative = {word for word in words if word.startswith("-") and word[1:].isdecimal()}
        void = words.intersection(VOID)
        return void | negative if len(negative) <= MOST_CODES else void

    @cached_property
    def _marks(self) -> Array | None:
        """The labels as 0, 1 and NO_LABEL, if that is all that they hold."""
        if self.named or (self._given.dtype.kind == "f" and (self._given % 1).any()):
            return None
        words, places = self._distinct
        if words in TWO_WAYS:
            return places
        if not set(words) - self._codes <= {"0", "1"}:
            return None
        return np.array([NO_LABEL if word in self._codes else int(word) for word in words])[places]

    def _is_two_way(self, part: Part, logit: bool) -> bool:
        """Whether the labels of a lone value are two classes, and not numbers that it predicts."""
        if self.named:
            return True
        if part.link == "Sigmoid" or logit:
            return self._marks is not None or len(self._distinct[0]) == 2
        return self._marks is not None and self._are_logits(part, self._marks)

    def _are_logits(self, part: Part, marks: Array) -> bool:
        """Whether bare values come nearer to `marks` through a sigmoid than they come to the labels as they are."""
        scores, truth = self._answered(part, 1, marks)
        known = truth != NO_LABEL
        values = scores[known, 1]
        words = self._distinct[0]
        low, high = map(int, words) if words in TWO_WAYS else (0, 1)
        as_logits = np.square(expit(values) - truth[known]).sum()
        as_targets = np.square((values - low) / (high - low) - truth[known]).sum()
        return bool(as_logits < as_targets)

    def _rows(self, part: Part, shape: tuple[int, ...]) -> Callable[[Array], Array]:
        """What turns labels for each value of `part` into `[samples, cells, channels]`.

        They are laid out as the part is, unless their own shape has the channels at the other end.
        """
        channels = shape[part.axis]
        own = [size for size in self._layout if size > 1]
        layout = shape
        axis = part.axis % len(shape)
        if own != [size for size in shape if size > 1] and channels in (own[0], own[-1]):
            layout = tuple(own)
            axis = len(own) - 1 if own[-1] == channels else 0
        return lambda x: np.moveaxis(x.reshape(-1, *layout), axis + 1, -1).reshape(len(x), -1, channels)

    def _of_rows(self, part: Part, as_rows: Callable[[Array], Array], logit: bool) -> Reading | None:
        """From a label for each channel: one-hot or soft rows where the channels compete, and else tags."""
        if self._marks is None:
            return Reading(part.name, part, as_rows(self._given).argmax(-1)) if part.link == "Softmax" else None
        rows = as_rows(self._marks)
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

    def _numbered(self, part: Part, classes: int, tags: int) -> Reading:
        """From one number or name for each decision."""
        words, places = self._distinct
        own = self._own_names if len(self._own_names) == classes else []
        notes = []
        if own and (not self.named or any(word.casefold() in map(str.casefold, own) for word in words)):
            numbers = self._look_up(own)
        elif self.named or self._are_sorted_subfolders(classes):
            numbers = self._by_answers(part, classes, tags)
            notes.append(_mapping(numbers))
        elif classes == 2 and words in TWO_WAYS:
            numbers = dict(zip(words, (0, 1)))
        else:
            numbers = self._look_up([str(number) for number in range(classes)])
        truth = np.array([numbers.get(word, NO_LABEL) for word in words])[places]
        return Reading(part.name, part, truth, tags, notes)

    def _look_up(self, known: Sequence[str]) -> dict[str, int]:
        """The place of each label among the model's `known` classes, in any letter case. Codes have none."""
        places = {name.casefold(): at for at, name in enumerate(known)} | {name: at for at, name in enumerate(known)}
        numbers = {}
        for word in self._distinct[0]:
            number = places.get(word, places.get(word.casefold()))
            if number is not None:
                numbers[word] = number
            elif word not in self._codes:
                fault = f"the label {word[:40]!r} is no class of the model, whose classes are {_listed(known)}"
                place = self._samples.label_places.get(word)
                raise DataError(f"{place}: {fault}" if place else fault)
        return numbers

    def _are_sorted_subfolders(self, classes: int) -> bool:
        """Whether each class has a numbered subfolder. Training may have sorted those as text, or counted from 1."""
        return len(self._samples.classes) == classes and all(name.isdecimal() for name in self._samples.classes)

    def _by_answers(self, part: Part, classes: int, tags: int) -> dict[str, int]:
        words, places = self._distinct
        codes = self._codes if self.named else set()
        listed = [name if self.named else str(int(name)) for name in self._samples.classes if name not in codes]
        names = sorted({*words, *self._samples.label_places} - codes)  # also those that no drawn sample has
        rows = {name: at for at, name in enumerate(names)}
        scores, truth = self._answered(part, tags, np.array([rows.get(word, NO_LABEL) for word in words])[places])
        known = truth != NO_LABEL
        counts = confusion(truth[known], scores[known].argmax(1), (len(names), classes))
        numbers = class_names.by_answers(names, counts, listed, self._samples.label_places)
        return {word: int(numbers[rows[word]]) for word in words if word in rows}


def _listed(known: Sequence[str]) -> str:
    if list(known) == [str(number) for number in range(len(known))]:
        return f"0 to {len(known) - 1}"
    return ", ".join(map(repr, known[:8])) + (", ..." if len(known) > 8 else "")


def _mapping(numbers: dict[str, int]) -> str:
    pairs = [f"{name[:40]!r} = {numbers[name]}" for name in sorted(numbers, key=numbers.__getitem__)]
    more = f" and {len(pairs) - MOST_SHOWN:,} more" if len(pairs) > MOST_SHOWN else ""
    return f"the classes {', '.join(pairs[:MOST_SHOWN])}{more} (as the model's answers bear out)"
