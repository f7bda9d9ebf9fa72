"""Scores a model's outputs against the user's labels, sample by sample."""

from collections.abc import Iterator

import numpy as np
from scipy.special import log_softmax, softmax

from ..arrays import Array
from ..errors import DataError
from ..graph.net import Net
from ..methods import windows
from ..runtime.runner import Runner
from ..runtime.samples import Samples
from .judge import Reference
from .labels import Labels
from .task import Values, padding, read


class Labelled:
    """Some samples with their labels, and the original's outputs on them as rows."""

    def __init__(self, runner: Runner, net: Net, labels: Labels, samples: Samples) -> None:
        groups = Samples(item for item in samples.items if item in labels.of).alike()
        batches = [batch for group in groups for batch in runner.batches(group)]
        self._labels, self._reference = labels, Reference(runner.engine, net, [labels.name], batches)
        self.name = "top-1" if labels.part else "R²"
        self.items = [item for group in groups for item in group.items]
        self.truth = np.array([labels.of[item] for item in self.items])
        self.old, self.counts = self._rows(iter(self._reference))

    def outputs(self, net: Net) -> Array:
        return self._rows(self._reference.run(net))[0]

    def _rows(self, found: Iterator[Values]) -> tuple[Array, Array]:
        """`[samples, cells, classes]` or `[samples, targets]`; and `[samples, cells]`, which is 0 at padding."""
        part, name, rows, counts = self._labels.part, self._labels.name, [], []
        for values in found:
            rows.append(np.ravel(values[name]) if part is None else windows.rows(read(part, values), part.axis))
            counts.append(np.ones(len(rows[-1])) if part is None else padding(part, values).ravel())
        y, real = np.concatenate(rows), np.concatenate(counts)
        if part and y.size == self.truth.size:  # each value is a logit of its own
            y, real = np.stack([0 * y + part.squashed / 2, y], -1).reshape(-1, 2), real.repeat(y.shape[1])
        if len(y) != self.truth.size:
            raise DataError(f"the samples have {self.truth.size:,} labels in all, for {len(y):,} values of '{name}'")
        return y.reshape(*self.truth.shape, *y.shape[1:]), real.reshape(self.truth.shape).astype(float)

    def merits(self, y: Array) -> Array:
        """For each sample; their mean is the score."""
        if self._labels.part:
            return 100 * ((y.argmax(-1) == self.truth) * self.counts).sum(1) / self.counts.sum(1).mean()
        spread = self.truth.var(0)  # each target counts alike, as in scikit-learn
        errors = np.nan_to_num(np.square(y - self.truth), nan=np.inf, posinf=np.inf)
        return 100 - 100 * (errors[:, spread > 0] / spread[spread > 0]).mean(1)

    def expected_losses(self, y: Array) -> tuple[Array, Array]:
        """For each sample, the points that the outputs `y` are expected to lose, and the mean square of that loss.

        For classes, the original's calibrated probabilities stand in for the labels, which leaves far less noise.
        """
        if not self._labels.part:
            lost = self.merits(self.old) - self.merits(y)
            return lost, np.square(lost)
        probabilities = _calibrated(self.old, self.truth)
        old_top = self.old.argmax(-1)[..., None]
        new_top = y.argmax(-1)[..., None]
        changed = (old_top != new_top)[..., 0] * self.counts / self.counts.sum(1).mean()
        lost = 100 * np.take_along_axis(probabilities, old_top, -1)[..., 0] * changed
        won = 100 * np.take_along_axis(probabilities, new_top, -1)[..., 0] * changed
        return (lost - won).sum(1), 100 * (lost + won).sum(1) * changed.sum(1)

    def check_better_than_chance(self) -> None:
        """Refuse labels on which the original hardly beats guessing, since no model could then lose anything."""
        before = self.merits(self.old).mean()
        chance = 0.0
        if self._labels.part:
            classes = self.old.shape[-1]
            said = np.bincount(self.old.argmax(-1).ravel(), self.counts.ravel(), classes)
            true = np.bincount(self.truth.ravel(), self.counts.ravel(), classes)
            chance = 100 * float(said @ true) / self.counts.sum() ** 2
        if not before > chance + 0.1 * (100 - chance):
            raise DataError(
                f"the original's {self.name} on these labels is {before:.1f}, and guessing gives {chance:.1f}; check "
                "their order and their numbering, and that the inputs are scaled as in training"
            )


def _calibrated(scores: Array, truth: Array) -> Array:
    """Probabilities by temperature scaling (Guo et al., 2017). Two made-up errors keep it finite."""
    scores, smooth = scores / (scores.std(-1).mean() or 1), 2 / (truth.size + 2)

    def likelihood(sharpness: float) -> float:
        logs = log_softmax(sharpness * scores, -1)
        return (1 - smooth) * np.take_along_axis(logs, truth[..., None], -1).mean() + smooth * logs.mean()

    return softmax(max(np.geomspace(0.1, 100, 31), key=likelihood) * scores, -1)
