"""What all moves want to know about the original, measured once."""

from collections.abc import Sequence
from functools import cached_property
from math import prod

from ..graph.core.net import Net
from ..graph.layers.layer import Layer
from ..graph.layers.sharing import Weight
from ..graph.units.groups import Structure
from ..quality.judge import Reference
from ..runtime.layerwise import LayerwiseRunner
from ..settings import SETTINGS
from . import fisher
from .loss import Fitting


class TeacherStats:
    def __init__(self, structure: Structure, net: Net, fitting: Fitting, validation: Reference) -> None:
        """`net` has all its units still."""
        self.structure, self.net, self.fitting, self._validation = structure, net, fitting, validation
        # Where a model pools a sequence into one answer, as a ViT does, a few tokens decide it; in a detector, the few
        # places near an object. A backward pass over every sample finds which.
        dense = [layer for layer in structure.layers.values() if layer.affine and not layer.kernel.window.size]
        length = max((prod(structure.seen.shape[layer.output]) // layer.units for layer in dense), default=1)
        self.pooled = length > 1 and all(part.cells == 1 for part in fitting.loss.task.parts)
        self._uneven, self._length, runner = self.pooled or bool(fitting.loss.task.rare), length, fitting.runner
        self.batches = runner.batches(fitting.samples, runner.backward_size if self._uneven else 1024, trim=True)

    def teacher(self, unseen: bool = False) -> LayerwiseRunner:
        """With `unseen`, the samples on which predictions are checked are left out, so that overfitting shows."""
        share = 1 - unseen * min(self.fitting.probes / len(self.fitting.samples), 0.25)
        batches = self.batches[: max(1, int(len(self.batches) * share))]
        return LayerwiseRunner(
            self.fitting.runner.engine, self.net, batches, [x.output for x in self.structure.layers.values()]
        )

    @cached_property
    def fishers(self) -> dict[Layer, fisher.Fisher]:
        return self.measure(list(self.structure.layers.values()))

    def measure(self, layers: Sequence[Layer]) -> dict[Layer, fisher.Fisher]:
        fitting, runner = self.fitting, self.fitting.runner
        if self._uneven:
            probes = self.batches[: int(4 * SETTINGS.least_rows / self._length / self.batches[0].size) + 1]
        else:
            probes = runner.batches(fitting.samples[: fitting.probes], runner.backward_size, trim=True)
        uses = {x: len(self.structure.weights[x].uses) if x in self.structure.weights else 1 for x in layers}
        return fisher.measure(fitting, self.net, uses, probes, self._uneven)

    def fisher_of(self, weight: Weight) -> fisher.Fisher:
        """At the output of its table, over all its uses."""
        pairs = zip(weight.sets, weight.gains(self.net))
        return fisher.Fisher.summed((self.fishers[layer], gain) for uses, gain in pairs for layer in uses)

    def loss(self, net: Net) -> float:
        """Measured on the validation samples."""
        return self.fitting.loss.mean(self._validation, net)
