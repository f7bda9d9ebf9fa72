"""Figures for the report in the task's own terms, with their tails and the worst samples. The gate reads none."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from ..arrays import Array
from ..graph.core.net import Net
from ..runtime.samples import Samples
from ..settings import SETTINGS
from .distance import Distance, Ratio
from .judge import BatchPair, Judge
from .parts import Part
from .task import Values, is_broken, padding, read

LOW_COSINE = 0.8  # the report counts the embeddings whose cosine with the original's is under this
MOST_NEIGHBOURS = 2000  # samples that are searched for each other's nearest; time and memory grow with the square
BYTES_PER_COORDINATE = 64  # that the search needs for each sample: both directions in float64, and copies of them
SAME_COSINE = 1e-9  # neighbours whose cosines differ by less are equally near
WORST_LISTED = 5


@dataclass
class Worst:
    """One of the samples that changed most."""

    index: int  # in the user's data, from 0
    origin: str | None  # the file or feed, where the data has several
    error: float  # in standard deviations of the original's outputs
    changed: int | None  # how many of its answers or confident cells changed
    cosine: float | None  # of its old and new embedding


@dataclass
class Figures:
    """A candidate against the original. A figure is None where it does not fit the task. See `docs/report.md`."""

    samples: int
    error_p99: float  # the 99th percentile of the samples' errors
    agreement: float | None = None  # the share of the answers that stayed the same
    cells_kept: float | None = None  # the share of the confident cells that are kept
    r2: float | None = None  # with the original's outputs as the truth
    cosine: float | None = None  # the mean cosine of each sample's old and new embedding
    cosine_p5: float | None = None  # its 5th percentile
    cosine_under: float | None = None  # the share of the samples under LOW_COSINE
    neighbours: float | None = None  # the share of the samples that keep their nearest neighbour
    worst: list[Worst] = field(default_factory=list)


class _EmbeddingTally:
    """Compares a part as one direction for each sample: the mean of its cells, without the padding."""

    def __init__(self, part: Part) -> None:
        self._part = part
        self.cosines = np.zeros(0)  # [samples]
        self._kept: list[Array] = []  # for each of the first samples, `[2, width]`: the old direction and the new

    def add(self, batch: BatchPair) -> None:
        """Take in one batch."""
        old = self._directions(batch.size, batch.old)
        if is_broken(self._part, batch.old, batch.new):
            new = np.zeros_like(old)
        else:
            new = self._directions(batch.size, batch.new)
        is_equal = (old == new).all(1)  # this covers vectors of zeros, which have no direction
        cosines = np.where(is_equal, 1, (old * new).sum(1).clip(-1, 1))
        self.cosines = np.append(self.cosines, cosines)

        capacity = min(MOST_NEIGHBOURS, SETTINGS.memory // (BYTES_PER_COORDINATE * old.shape[1]))
        room = max(capacity - len(self._kept), 0)
        self._kept.extend(np.stack([old[:room], new[:room]], axis=1))

    def neighbours_kept(self) -> float | None:
        """Return the share of the samples whose nearest other sample is still the same, or one that was as near."""
        if len(self._kept) < 3 or len({pair.shape for pair in self._kept}) > 1:
            return None
        old, new = np.stack(self._kept, axis=1)
        old_cosines = _cosines_with_others(old)
        new_nearest = _cosines_with_others(new).argmax(1)
        was_nearest = old_cosines[np.arange(len(old)), new_nearest] >= old_cosines.max(1) - SAME_COSINE
        return float(np.mean(was_nearest))

    def _directions(self, samples: int, values: Values) -> Array:
        """Return a unit vector for each sample of a batch, as `[samples, width]`."""
        y = np.moveaxis(read(self._part, values) * padding(self._part, values), self._part.axis, -1)
        width = y.shape[-1] if y.ndim > 1 else y.size // samples
        sums = y.reshape(samples, -1, width).sum(1, dtype=float)
        return sums / (np.linalg.norm(sums, axis=1, keepdims=True) + 1e-300)


def _cosines_with_others(directions: Array) -> Array:
    """Return the cosines `[samples, samples]` of unit vectors, with a diagonal too low for any to be the nearest."""
    return directions @ directions.T - 3 * np.eye(len(directions))


class _MaskTally:
    """Counts the confident cells of a segmentation, and those that stay in their class. Background does not count."""

    def __init__(self, judge: Judge, part: Part) -> None:
        self._judge = judge
        self._part = part
        self.confident = 0
        self.kept = 0

    def add(self, batch: BatchPair) -> None:
        """Take in one batch."""
        part = self._part
        p, q = self._judge.probability_pair(part, batch.old, batch.new)
        is_confident = (p > 0.5) & (padding(part, batch.old) > 0)
        is_answer = q > 0.5 if part.link == "Sigmoid" else (q == q.max(part.axis, keepdims=True)) & (q > 0)
        self.confident += self._count_foreground(is_confident)
        self.kept += self._count_foreground(is_confident & is_answer)

    def _count_foreground(self, mask: Array) -> int:
        foreground = self._judge.task.rare.get(self._part, slice(None))
        return int(np.moveaxis(mask, self._part.axis, 0)[foreground].sum())


def measure(judge: Judge, net: Net, real: Samples) -> Figures:
    """Return the figures of the candidate `net`, from one pass over the judge's samples.

    Those are among the `real` samples as they were read, which give the worst ones their numbers.
    """
    task = judge.task.name
    embeddings = []
    masks = []
    if task == "embedding":
        embeddings = [_EmbeddingTally(part) for part in _embedding_parts(judge)]
    if task == "segmentation":
        masks = [_MaskTally(judge, part) for part in judge.variation if part.link]
    distance = judge.between(_tallied(judge.pairs(net), [*embeddings, *masks]))

    errors = _sample_errors(distance, judge.samples)
    figures = Figures(judge.samples, float(np.quantile(errors, 0.99, method="higher")))
    if task == "detection":
        figures.cells_kept = distance.agreement
    else:
        figures.agreement = distance.agreement
        figures.cells_kept = min((mask.kept / mask.confident for mask in masks if mask.confident), default=None)
    if task == "regression":
        figures.r2 = 1 - distance.error**2

    cosines = None
    if embeddings:
        worst_embedding = min(embeddings, key=lambda embedding: embedding.cosines.mean())
        cosines = worst_embedding.cosines
        figures.cosine = float(cosines.mean())
        figures.cosine_p5 = float(np.quantile(cosines, 0.05))
        figures.cosine_under = float(np.mean(cosines < LOW_COSINE))
        figures.neighbours = worst_embedding.neighbours_kept()

    figures.worst = _worst_samples(judge, real, distance, errors, cosines)
    return figures


def _embedding_parts(judge: Judge) -> list[Part]:
    """Return the parts that are wide enough to be embeddings, or all of them if none is."""
    first_batch = next(iter(judge.reference))
    wide = [part for part in judge.variation if read(part, first_batch).shape[part.axis] >= SETTINGS.least_embedding]
    return wide or list(judge.variation)


def _tallied(batches: Iterable[BatchPair], tallies: list[_EmbeddingTally | _MaskTally]) -> Iterator[BatchPair]:
    """Pass batches on after adding each to the `tallies`, so that the candidate runs only once."""
    for batch in batches:
        for tally in tallies:
            tally.add(batch)
        yield batch


def _sample_errors(distance: Distance, samples: int) -> Array:
    """Return the error `[samples]` of each sample's worst part, in standard deviations of the original's values."""
    squares = np.zeros(samples)
    for ratio in distance.squares.values():
        squares = np.maximum(squares, ratio.lost / ratio.total.mean())
    return squares**0.5


def _lost_by_sample(ratios: dict[str, Ratio], samples: int) -> Array:
    """Return what each sample loses in all the parts together, as `[samples]`."""
    return sum((ratio.lost for ratio in ratios.values()), np.zeros(samples))


def _worst_samples(
    judge: Judge, real: Samples, distance: Distance, errors: Array, cosines: Array | None
) -> list[Worst]:
    """List the samples with the lowest cosine or, without embeddings, the largest drop. The error breaks ties."""
    harm = _lost_by_sample(distance.drops, judge.samples) if cosines is None else -cosines
    changed = _lost_by_sample(distance.flips, judge.samples)
    ranking = [index for index in np.lexsort((-errors, -harm)) if errors[index]]
    numbers = dict(zip(real.items, real.numbers))
    worst = []
    for index in ranking[:WORST_LISTED]:
        item = judge.reference.items[index]
        block, _ = item
        sample = Worst(
            index=numbers[item],
            origin=block.origin.removeprefix("'").removesuffix("'") or None,
            error=float(errors[index]),
            changed=int(changed[index]) if distance.flips else None,
            cosine=None if cosines is None else float(cosines[index]),
        )
        worst.append(sample)
    return worst
