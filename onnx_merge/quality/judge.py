"""Measures how far a candidate is from the original, on one set of samples."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..arrays import Array, Feed, Lazy, Store
from ..graph.core.net import Net
from ..graph.rewrites.recurrence import joined
from ..runtime.engine import Engine
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.samples import Batch
from ..settings import SETTINGS
from .parts import Part
from .task import Task, Values, along, is_broken, padding, probabilities, read

CONSTANT = 1e-4  # the weights make the columns' variations alike, so one with this share of the mean is constant
Pair = tuple[int, Values, Values]  # one batch: its size, the original's values and the candidate's


@dataclass(frozen=True)
class Ratio:
    """`Σ lost / Σ total`, from one pair for each sample."""

    lost: Array
    total: Array

    @property
    def value(self) -> float:
        return float(np.nan_to_num(self.lost.sum() / (self.total.sum() or 1), nan=np.inf, posinf=np.inf))

    @property
    def error(self) -> float:
        """The standard error, by the delta method."""
        return float(np.nan_to_num(np.linalg.norm(self.lost - self.value * self.total) / (self.total.sum() or 1)))


@dataclass
class Distance:
    """By the name of each part that varies."""

    squares: dict[str, Ratio] = field(default_factory=dict)  # squared error, of the variation
    flips: dict[str, Ratio] = field(default_factory=dict)  # decisions that changed, or confident cells that faded
    drops: dict[str, Ratio] = field(default_factory=dict)  # of the score, were the original's probabilities true
    columns: dict[str, Array] = field(default_factory=dict)  # like `squares`, for each column that is judged apart

    def include(self, other: Distance) -> None:
        """Add the parts of another."""
        self.squares |= other.squares
        self.flips |= other.flips
        self.drops |= other.drops
        self.columns |= other.columns

    @property
    def errors(self) -> dict[str, float]:
        return {name: ratio.value**0.5 for name, ratio in self.squares.items()}

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=0.0)

    @property
    def agreement(self) -> float | None:
        return min((1 - ratio.value for ratio in self.flips.values()), default=None)


class Reference:
    """The original's outputs on some batches, kept for many comparisons."""

    def __init__(
        self, engine: Engine, net: Net, names: Sequence[str], batches: Sequence[Batch], pinned: Sequence[str] = ()
    ) -> None:
        """The batches also hold the `pinned` inner values, which take the place of those that a net would compute."""
        self._engine, self._names, self._batches, self._pinned = engine, names, batches, pinned
        store = Store()
        self.sizes, self.items = [b.size for b in batches], [item for batch in batches for item in batch.items]
        self._held: list[dict[str, Lazy]] = [{n: store.keep(x) for n, x in values.items()} for values in self.run(net)]

    def run(self, net: Net) -> Iterator[dict[str, Any]]:
        return LayerwiseRunner(self._engine, joined(net), self._batches, self._names, pinned=self._pinned).fetch(
            self._names
        )

    def __iter__(self) -> Iterator[Values]:
        return ({name: x.read() for name, x in held.items()} for held in self._held)

    def feeds(self) -> Iterator[Feed]:
        return (batch.read() for batch in self._batches)

    def variation(self, task: Task, part: Part) -> Array:
        """For each sample, the weighted `Σ (y − mean)²`; zeros where that is lost in rounding."""
        variation, magnitude = [], 0.0
        for size, values, deviations in zip(self.sizes, self, self._deviations(task, part)):
            variation.append(_by_sample(deviations, size))
            squares = task.weights(part, values) * np.square(judged(task, part, values), dtype=float)
            magnitude += float((squares * task.own_share(part)).sum())
        found = np.concatenate(variation)
        return found if found.sum() > 1e-10 * magnitude else np.zeros_like(found)

    def column_variation(self, task: Task, part: Part) -> Array:
        """The same, summed over the samples for each column."""
        return np.sum([_by_column(task, part, deviations) for deviations in self._deviations(task, part)], 0)

    def _deviations(self, task: Task, part: Part) -> Iterator[Array]:
        """For each batch, the weighted `(y − mean)²`, less the share that is copied from an input.

        The mean is over samples, and over any axis whose size differs between them.
        """
        shapes = [held[part.name].shape or (1,) for held in self._held]
        pooled = {axis for axis, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1}
        axes = tuple(pooled | {0} if max(self.sizes) > 1 or shapes[0][0] == 1 else pooled)
        total: Any = 0.0
        count: Any = 1e-300
        for values in self:
            y = judged(task, part, values)
            real = np.broadcast_to(padding(part, values), y.shape)
            total = total + (y * real).sum(axes, float, keepdims=True)
            count = count + real.sum(axes, float, keepdims=True)
        for values in self:
            squares = np.square(judged(task, part, values) - total / count)
            yield task.weights(part, values) * task.own_share(part) * squares


def judged(task: Task, part: Part, values: Values) -> Array:
    """The numbers whose error counts: a part's values or, of a reconstruction that a Sigmoid bounds, the Sigmoid's."""
    y = read(part, values)
    return probabilities(part, y) if part.link and part in task.columns and task.columns[part].copies else y


def _by_column(task: Task, part: Part, x: Array) -> Array:
    others = set(range(x.ndim)) - set(task.columns[part].axes)
    return x.sum(tuple(others), float).ravel()


def _by_sample(x: Array, samples: int) -> Array:
    return x.reshape(samples, -1).sum(1, float)


def _rescaled(task: Task, reference: Reference) -> Task:
    """The task with each column weighted by its spread on these very samples. One that is constant stays as it is."""
    columns = dict(task.columns)
    for part, found in task.columns.items():
        if found.axes and (totals := reference.column_variation(task, part)).any():
            varying = totals > CONSTANT * totals.mean()
            factors = np.where(varying, totals[varying].mean() / np.where(varying, totals, 1), 1)
            shape = found.own_share.shape
            columns[part] = replace(found, weights=found.weights * factors.reshape(shape).astype(np.float32))
    return replace(task, columns=columns)


class Judge:
    def __init__(self, reference: Reference, task: Task) -> None:
        self.reference = reference
        self.task = task = _rescaled(task, reference)
        self.samples = sum(reference.sizes)
        self.variation = {part: v for part in task.parts if (v := reference.variation(task, part)).any()}
        apart = [part for part in self.variation if part in task.columns and task.columns[part].axes]
        self._column_variation = {part: reference.column_variation(task, part) for part in apart}
        # Scores that are no logits, such as those of a net trained on squared error, would hide every flip.
        first = next(iter(reference))
        spreads = {part: float(read(part, first).std(part.axis).mean()) for part in self.variation}
        self._sharpness = {
            p: 2 / s if p.link == "Softmax" and not (p.centred or p.squashed) and 0 < s < 1 else 1
            for p, s in spreads.items()
        }
        self.confident = self._threshold() if task.name == "detection" and task.rare else None

    def _threshold(self) -> float:
        """A cell is confident over one half or, where too few are, if it is among the most confident."""
        top: Array = np.zeros(0, np.float32)
        for cells in (self.task.confidence(part, values) for part in self.task.rare for values in self.reference):
            top = top if cells is None else np.sort(np.append(top, cells))[-SETTINGS.least_confident_cells :]
        return min(0.5, float(top[0]))

    @property
    def variety(self) -> float | None:
        """The share of decisions that are not the original's commonest."""
        counts: dict[Part, Counter[int]] = {part: Counter() for part in self.variation if part.link == "Softmax"}
        for part, found in counts.items():
            for values in self.reference:
                found.update(dict(zip(*np.unique(read(part, values).argmax(part.axis), return_counts=True))))
        return min((float(1 - max(found.values()) / found.total()) for found in counts.values()), default=None)

    def pairs(self, net: Net) -> Iterator[Pair]:
        return zip(self.reference.sizes, self.reference, self.reference.run(net))

    def distance(self, net: Net) -> Distance:
        return self.between(self.pairs(net))

    def between(self, pairs: Iterable[Pair]) -> Distance:
        sums: dict[Part, list[list[Array]]] = {part: [] for part in self.variation}
        columns = {part: np.zeros_like(total) for part, total in self._column_variation.items()}
        for size, old, new in pairs:
            for part, found in sums.items():
                cells = self._cells(part, old, new)
                found.append([_by_sample(x, size) for x in cells])
                if part in columns:
                    columns[part] += _by_column(self.task, part, cells[0])
        result = Distance()
        for part, found in sums.items():
            squares, *decisions = np.concatenate(found, 1)
            result.squares[part.name] = Ratio(squares, self.variation[part])
            if decisions:
                result.flips[part.name], result.drops[part.name] = Ratio(*decisions[:2]), Ratio(*decisions[2:])
        for part, total in self._column_variation.items():
            varying = total > CONSTANT * total.mean()
            result.columns[part.name] = np.where(varying, columns[part] / np.where(varying, total, 1), 0)
        return result

    def probabilities(self, part: Part, y: Array) -> Array:
        return probabilities(part, y * self._sharpness.get(part, 1))

    def confident_cells(self, part: Part, p: Array, q: Array) -> tuple[Array, Array]:
        """Of a detector's probabilities `p`: which are confident, and which of those have faded in a candidate's `q`.

        Where the graph has a threshold of its own, they must stay over that. Otherwise they must keep half.
        """
        confident = along(part, self.task.rare[part], p.ndim) & (p >= (part.threshold or self.confident))
        return confident, confident & (q < (part.threshold or p / 2))

    def _cells(self, part: Part, old: Values, new: Values) -> list[Array]:
        """Cell by cell: the squared error and, for scores, the flips, the decisions, the drop and the score."""
        y = judged(self.task, part, old)
        broken = is_broken(part, old, new)
        estimate = y if broken else judged(self.task, part, new)
        squares = self.task.weights(part, old) * np.square(y - estimate, dtype=float) + (np.inf if broken else 0)
        if not part.decides:
            return [squares]
        counts, rare = padding(part, old), self.task.rare.get(part)
        p, q = (self.probabilities(part, x) for x in (y, estimate))
        if self.confident is not None and (confidence := self.task.confidence(part, old)) is not None:
            if rare is not None:
                confident, faded = self.confident_cells(part, p, q)
                return [squares, *[counts * faded, counts * confident] * 2]
            counts = counts * (confidence >= self.confident)
        if part.link == "Sigmoid":
            threshold = part.threshold or 0.5
            flipped, best = (p > threshold) != (q > threshold), np.maximum(p, 1 - p)
            counts = counts * (np.ones_like(p) if rare is None else np.maximum(p, q) > threshold)
            return [squares, counts * flipped, counts, counts * flipped * (2 * best - 1), counts * best]
        tops = [x.argmax(part.axis, keepdims=True) for x in (y, estimate)]
        best, taken = (np.take_along_axis(p, top, part.axis) for top in tops)
        counts = counts if rare is None else counts * (rare[tops[0]] | rare[tops[1]])
        return [squares, counts * (tops[0] != tops[1]), counts, counts * (best - taken), counts * best]
