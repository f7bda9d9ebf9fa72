"""The original's outputs on a set of samples, and how much they vary. Errors are measured against that variation."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..arrays import Array, Feed, Lazy, Store
from ..graph.core.net import Net
from ..graph.rewrites.recurrence import joined
from ..runtime.engine import Engine
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.samples import Batch
from .columns import ROUNDING_VARIANCE
from .parts import Part
from .task import Task, Values, padding

TINY_COUNT = 1e-300  # avoids 0 / 0 at places that are padding in every sample


class Reference:
    """The original's values on some batches, computed once and kept for many comparisons.

    Iterating over it gives the values of each batch.
    """

    def __init__(
        self, engine: Engine, net: Net, names: Sequence[str], batches: Sequence[Batch], pinned: Sequence[str] = ()
    ) -> None:
        """Run the original `net` on the `batches`, and keep the values with these `names`.

        `pinned` names inner values that the batches also hold. They take the place of those that a net would compute.
        """
        self._engine = engine
        self._names = names
        self._batches = batches
        self._pinned = pinned
        self.sizes = [batch.size for batch in batches]
        self.items = [item for batch in batches for item in batch.items]  # the samples, in the order that they run
        store = Store()
        self._stored: list[dict[str, Lazy]] = []
        for values in self.run(net):
            self._stored.append({name: store.keep(array) for name, array in values.items()})

    def run(self, net: Net) -> Iterator[dict[str, Any]]:
        """Run any net on the same batches, and yield its values for each."""
        runner = LayerwiseRunner(self._engine, joined(net), self._batches, self._names, pinned=self._pinned)
        return runner.fetch(self._names)

    def __iter__(self) -> Iterator[Values]:
        for stored in self._stored:
            yield {name: array.read() for name, array in stored.items()}

    def feeds(self) -> Iterator[Feed]:
        """Yield the inputs of each batch."""
        return (batch.read() for batch in self._batches)

    def variation(self, task: Task, part: Part) -> Array:
        """Return the weighted `Σ (y − mean)²` of a part, as `[samples]`. It is all zeros if it is only rounding."""
        batch_variations = []
        magnitude = 0.0
        for size, values, deviations in zip(self.sizes, self, self._squared_deviations(task, part)):
            batch_variations.append(sum_by_sample(deviations, size))
            squares = task.weights(part, values) * np.square(task.compared(part, values), dtype=float)
            magnitude += float((squares * task.own_share(part)).sum())
        variation = np.concatenate(batch_variations)
        if variation.sum() > ROUNDING_VARIANCE * magnitude:
            return variation
        return np.zeros_like(variation)

    def column_variation(self, task: Task, part: Part) -> Array:
        """Return the weighted `Σ (y − mean)²` of a part over all samples, as `[columns]`."""
        columns = task.columns[part]
        return np.sum([columns.sums(deviations) for deviations in self._squared_deviations(task, part)], axis=0)

    def _squared_deviations(self, task: Task, part: Part) -> Iterator[Array]:
        """Yield the weighted `(y − mean)²` of each batch, less the share that is merely copied from an input."""
        mean = self._mean(task, part)
        for values in self:
            squares = np.square(task.compared(part, values) - mean)
            yield task.weights(part, values) * task.own_share(part) * squares

    def _mean(self, task: Task, part: Part) -> Array:
        """Return a part's mean without the padding, shaped to broadcast against any batch."""
        axes = self._averaged_axes(part)
        total: Any = 0.0
        count: Any = TINY_COUNT
        for values in self:
            y = task.compared(part, values)
            is_real = np.broadcast_to(padding(part, values), y.shape)
            total = total + (y * is_real).sum(axes, dtype=float, keepdims=True)
            count = count + is_real.sum(axes, dtype=float, keepdims=True)
        return total / count

    def _averaged_axes(self, part: Part) -> tuple[int, ...]:
        """Return the batch axis, if the part has one, and any axis whose size differs between the batches."""
        shapes = [stored[part.name].shape or (1,) for stored in self._stored]
        axes = {axis for axis, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1}
        has_batch_axis = max(self.sizes) > 1 or shapes[0][0] == 1
        if has_batch_axis:
            axes.add(0)
        return tuple(axes)


def sum_by_sample(x: Array, samples: int) -> Array:
    """Sum the values of one batch within each sample, and return `[samples]` in float64."""
    return x.reshape(samples, -1).sum(1, dtype=float)
