"""The default method: rank units by the error left after a refit, refit every layer, then refine."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import prod

from ..arrays import Array
from ..graph.groups import Group
from ..data.samples import Samples
from ..graph.layers import WeightOverflow
from ..graph.net import Net
from ..runtime.stages import ACTIVATION_BYTES, Stages
from . import paper, refine
from .calibration import Calibration
from .job import Job, Narrowed
from .repair import repair
from .sensitivity import objectives
from .survey import survey

REFINE_SECONDS = 2.0  # of modelled time, beyond two forward passes
RIVALS_FROM_ERROR = 0.3
MOST_CLUSTERING = 2**20  # units × clusters


class Auto:
    def __init__(self, job: Job, net: Net, alive: Array, data: Calibration, widths: Mapping[Group, int | None]) -> None:
        """Ranks the groups in `widths`: for that width or, where it is None, for all."""
        self.job, self.net, self.alive, self.data = job, net, alive, data
        self.goals = objectives(data.reference)
        self._batches = job.batches(data.fitting, trim=True)
        self._goals = [tap.name for tap in job.taps] + [layer.output for layer in job.structure.layers.values()]
        self._outputs = {
            tap.name for tap in job.taps if prod(job.structure.seen.shape[tap.name]) <= 2**14
        }  # to refine against
        values = {name for layer in job.structure.layers.values() for name in (layer.input, layer.output)}
        size = 4 * len(data.fitting) * sum(prod(job.structure.seen.shape[name]) for name in values)
        # Where all the original's activations fit in memory, it runs only once.
        self._held = (
            Stages(job.engine, net, self._batches, self._goals, pinned=values | self._outputs)
            if size < 0.7 * ACTIVATION_BYTES
            else None
        )
        self.survey = survey(job, self._teacher(), alive, data.fitting, self.goals, widths)

    def _teacher(self) -> Stages:
        return self._held or Stages(self.job.engine, self.net, self._batches, self._goals, pinned=self._outputs)

    def loss(self, group: Group) -> Array:
        return self.survey.rankings[group].loss

    def narrow(self, widths: Mapping[Group, int]) -> Narrowed:
        job, alive, teacher = self.job, self.alive.copy(), self._teacher()
        for group, width in widths.items():
            live = self.alive[group.units]
            alive[group.units] = False
            alive[group.units[live][self.survey.rankings[group].best(width, group.parts[live])]] = True
        best = self._refitted(teacher, alive)
        if not self.data.real and self._error(best) > RIVALS_FROM_ERROR:
            best = min([best, *self._rivals(widths)], key=self._error)
        error = self._error(best)
        seconds = (REFINE_SECONDS + 2 * job.forward_seconds * len(self.data.fitting)) * min(1.0, error / 0.15)
        refined = refine.refine(job, teacher, best, self.goals, seconds, refine.RATE * min(1.0, 6 * error))
        return refined if refined and self._error(refined) < error else best

    def _error(self, candidate: Narrowed) -> float:
        return self.data.distance(candidate.net).error

    def _refitted(self, teacher: Stages, alive: Array) -> Narrowed:
        student = self.job.narrowed(self.net, alive)
        repair(self.job, teacher, self.alive, student, self.survey.first_token)
        return student

    def _rivals(self, widths: Mapping[Group, int]) -> Iterator[Narrowed]:
        """Starts that trust the weights more than the synthetic inputs: the largest norms, clusters of similar units
        merged, and each cluster's strongest unit refitted."""
        job = self.job
        yield paper.prune(job, self.net, self.alive, widths, "l2")
        if (
            any(group.kind == "heads" for group in widths)
            or sum(g.width * k for g, k in widths.items()) > MOST_CLUSTERING
        ):
            return
        with suppress(WeightOverflow):
            yield (merged := paper.merge_clusters(job, self.net, self.alive, widths, Samples([]), "m-av", "weight"))
            if self._held:
                yield self._refitted(self._held, merged.alive)
