"""The statistics of the original net that all moves share, each measured once."""

from collections.abc import Sequence
from functools import cached_property
from math import prod

from ..graph.core.net import Net
from ..graph.layers.layer import Layer
from ..graph.layers.sharing import Weight
from ..graph.units.groups import Structure
from ..quality.reference import Reference
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.samples import Batch
from ..settings import SETTINGS
from . import fisher
from .loss import Fitting

MOST_UNSEEN = 0.25  # of the samples is kept from a prediction, so that most are left to make it
CANDIDATE_ROWS = 4  # times a regression's least rows get an importance, so that there is a choice among them


class TeacherStats:
    """The original net, the teacher, with the samples to run it on and the Fisher matrix of each of its layers."""

    def __init__(self, structure: Structure, net: Net, fitting: Fitting, validation: Reference) -> None:
        """`net` is the unpruned network, and `validation` holds its outputs on samples that nothing is fitted to."""
        self.structure = structure
        self.net = net
        self.fitting = fitting
        self._validation = validation

        task = fitting.loss.task
        self._tokens = _longest_sequence(structure)
        # Whether the model pools a sequence into one answer, as a ViT does.
        self.pooled = self._tokens > 1 and all(part.cells == 1 for part in task.parts)
        # Then a few tokens decide the answer, as the few places near an object do in a detector. A backward pass over
        # every sample that is drawn from finds which, so the batches must be small enough for one.
        self._weighs_rows = self.pooled or bool(task.rare)
        if self._weighs_rows:
            self.batches = fitting.runner.batches(fitting.samples, fitting.runner.backward_size, trim=True)
        else:
            self.batches = fitting.runner.batches(fitting.samples, trim=True)

    def of(self, net: Net) -> TeacherStats:
        """Return new statistics, for an edited original that has all its layers and units still."""
        return TeacherStats(self.structure, net, self.fitting, self._validation)

    def layerwise(self, unseen: bool = False) -> LayerwiseRunner:
        """Return a new runner that takes the samples through the original, layer by layer.

        With `unseen`, the last samples, on which predictions are checked, are left out, so that overfitting shows.
        """
        batches = self.batches
        if unseen:
            left_out = min(self.fitting.probes / len(self.fitting.samples), MOST_UNSEEN)
            batches = batches[: max(1, int(len(batches) * (1 - left_out)))]
        outputs = [layer.output for layer in self.structure.layers.values()]
        return LayerwiseRunner(self.fitting.runner.engine, self.net, batches, outputs)

    @cached_property
    def fishers(self) -> dict[Layer, fisher.Fisher]:
        """The Fisher matrix at the output of every layer."""
        return self.measure(list(self.structure.layers.values()))

    def measure(self, layers: Sequence[Layer]) -> dict[Layer, fisher.Fisher]:
        """Estimate the Fisher matrices of some layers. They need not be the structure's own, and may be lookups."""
        weights = self.structure.weights
        use_counts = {layer: len(weights[layer].uses) if layer in weights else 1 for layer in layers}
        return fisher.measure(self.fitting, self.net, use_counts, self._backward_batches(), self._weighs_rows)

    def fisher_of(self, weight: Weight) -> fisher.Fisher:
        """Return the Fisher matrix at the output of a weight's table, summed over all its uses."""
        sets = zip(weight.sets, weight.gains(self.net))
        return fisher.Fisher.summed((self.fishers[layer], gain) for uses, gain in sets for layer in uses)

    def loss(self, net: Net) -> float:
        """Return the mean loss of a student's `net`, measured on the validation samples."""
        return self.fitting.loss.mean(self._validation, net)

    def _backward_batches(self) -> list[Batch]:
        """Return the batches that the Fisher matrices are estimated on."""
        if self._weighs_rows:
            samples = CANDIDATE_ROWS * SETTINGS.least_rows / self._tokens
            return self.batches[: int(samples / self.batches[0].size) + 1]
        runner = self.fitting.runner
        return runner.batches(self.fitting.samples[: self.fitting.probes], runner.backward_size, trim=True)


def _longest_sequence(structure: Structure) -> int:
    """Return the most rows that any dense layer computes for one sample: its tokens, or 1 if it has none."""
    dense = [layer for layer in structure.layers.values() if layer.affine and not layer.kernel.window.size]
    return max((prod(structure.seen.shape[layer.output]) // layer.units for layer in dense), default=1)
