"""Figures in the task's own terms, with their tails and the worst samples. The gate does not read them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from ..arrays import Array
from ..graph.core.net import Net
from ..runtime.samples import Samples
from ..settings import SETTINGS
from .judge import Judge, Pair
from .parts import Part
from .task import Values, is_broken, padding, read

LOW_COSINE = 0.8
MOST_NEIGHBOURS = 2000  # samples that are searched for each other's nearest; time and memory grow with the square
WORST = 5


@dataclass
class Worst:
    index: int  # in the user's data, from 0
    origin: str | None  # the file or feed, where the data has several
    error: float
    changed: int | None  # decisions or confident cells
    cosine: float | None


@dataclass
class Figures:
    """None where a figure does not fit the task."""

    samples: int
    error_p99: float
    agreement: float | None = None
    cells_kept: float | None = None
    r2: float | None = None
    cosine: float | None = None
    cosine_p5: float | None = None
    cosine_under: float | None = None
    neighbours: float | None = None
    worst: list[Worst] = field(default_factory=list)


class _Embeddings:
    """One part as one direction for each sample: the mean of its cells, without the padding."""

    def __init__(self, part: Part) -> None:
        self.part, self.cosines = part, np.zeros(0)
        self._held: list[Array] = []  # for each of the first samples, the old direction and the new

    def add(self, size: int, old: Values, new: Values) -> None:
        y = self._directions(size, old)
        estimate = 0 * y if is_broken(self.part, old, new) else self._directions(size, new)
        equal = (y == estimate).all(1)  # zeros too, which have no direction
        self.cosines = np.append(self.cosines, np.where(equal, 1, (y * estimate).sum(1).clip(-1, 1)))
        room = min(MOST_NEIGHBOURS, SETTINGS.memory // (64 * y.shape[1])) - len(self._held)
        self._held += list(np.stack([y[: max(room, 0)], estimate[: max(room, 0)]], 1))

    def _directions(self, size: int, values: Values) -> Array:
        y = np.moveaxis(read(self.part, values) * padding(self.part, values), self.part.axis, -1)
        sums = y.reshape(size, -1, y.shape[-1] if y.ndim > 1 else y.size // size).sum(1, float)
        return sums / (np.linalg.norm(sums, axis=1, keepdims=True) + 1e-300)

    @property
    def neighbours(self) -> float | None:
        """The share of the samples whose nearest other sample is still the same, or one that was as near."""
        if len(self._held) < 3 or len({pair.shape for pair in self._held}) > 1:
            return None
        old, new = (x @ x.T - 3 * np.eye(len(x)) for x in np.stack(self._held, 1))
        return float(np.mean(old[np.arange(len(old)), new.argmax(1)] >= old.max(1) - 1e-9))


def _mask_cells(judge: Judge, part: Part, old: Values, new: Values) -> Array:
    """How many confident cells stay in their class, and how many there are. A background's do not count."""
    p = judge.probabilities(part, read(part, old))
    q = 0 * p if is_broken(part, old, new) else judge.probabilities(part, read(part, new))
    confident = (p > 0.5) & (padding(part, old) > 0)
    stays = q > 0.5 if part.link == "Sigmoid" else (q == q.max(part.axis, keepdims=True)) & (q > 0)
    rare = judge.task.rare.get(part, slice(None))
    return np.array([np.moveaxis(x, part.axis, 0)[rare].sum() for x in (confident & stays, confident)])


def measure(judge: Judge, net: Net, real: Samples) -> Figures:
    """In one pass over the judge's samples, which are among the `real` ones as they were read."""
    task, first = judge.task.name, next(iter(judge.reference))
    wide = [part for part in judge.variation if read(part, first).shape[part.axis] >= 32] or judge.variation
    embeddings = [_Embeddings(part) for part in wide if task == "embedding"]
    masks = {part: np.zeros(2) for part in judge.variation if part.link and task == "segmentation"}

    def watched() -> Iterator[Pair]:
        for size, old, new in judge.pairs(net):
            for embedding in embeddings:
                embedding.add(size, old, new)
            for part in masks:
                masks[part] += _mask_cells(judge, part, old, new)
            yield size, old, new

    distance, zeros = judge.between(watched()), np.zeros(judge.samples)
    errors = np.max([zeros, *(ratio.lost / ratio.total.mean() for ratio in distance.squares.values())], 0) ** 0.5
    changed, harm = (sum((x.lost for x in ratios.values()), zeros) for ratios in (distance.flips, distance.drops))
    found, cosines = Figures(judge.samples, float(np.quantile(errors, 0.99, method="higher"))), None
    if task == "detection":
        found.cells_kept = distance.agreement
    else:
        found.agreement = distance.agreement
        found.cells_kept = min((float(kept / total) for kept, total in masks.values() if total), default=None)
    if task == "regression":
        found.r2 = 1 - distance.error**2
    if embedding := min(embeddings, key=lambda embedding: embedding.cosines.mean(), default=None):
        cosines, found.neighbours, harm = embedding.cosines, embedding.neighbours, -embedding.cosines
        found.cosine, found.cosine_p5 = float(cosines.mean()), float(np.quantile(cosines, 0.05))
        found.cosine_under = float(np.mean(cosines < LOW_COSINE))
    numbers = dict(zip(real.items, real.numbers))
    for at in [at for at in np.lexsort((-errors, -harm)) if errors[at]][:WORST]:
        item, cosine = judge.reference.items[at], None if cosines is None else float(cosines[at])
        origin, count = item[0].origin.removeprefix("'").removesuffix("'"), int(changed[at]) if distance.flips else None
        found.worst.append(Worst(numbers[item], origin or None, float(errors[at]), count, cosine))
    return found
