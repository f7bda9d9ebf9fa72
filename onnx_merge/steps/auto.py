"""The default method: rank units by the error left after a refit, refit every layer, then refine."""

from collections.abc import Mapping
from math import prod

import numpy as np

from ..arrays import Array
from ..graph.groups import Group
from ..graph.net import Net
from ..runtime.stages import ACTIVATION_BYTES, Stages
from . import refine
from .calibration import Calibration
from .job import Job, Narrowed
from .repair import repair
from .sensitivity import objectives
from .survey import survey

REFINE_SECONDS = 2.0  # of modelled time, beyond two forward passes


class Auto:
    def __init__(self, job: Job, net: Net, alive: Array, data: Calibration, widths: Mapping[Group, int | None]) -> None:
        """Ranks the groups in `widths`: for that width or, where it is None, for all."""
        self.job, self.net, self.alive, self.data = job, net, alive, data
        self.goals = objectives(data.reference)
        self._batches = job.batches(data.fitting, trim=True)
        self._goals = [tap.name for tap in job.taps] + [layer.output for layer in job.structure.layers.values()]
        values = {name for layer in job.structure.layers.values() for name in (layer.input, layer.output)}
        size = 4 * len(data.fitting) * sum(prod(job.structure.seen.shape[name]) for name in values)
        # Where all the original's activations fit in memory, it runs only once.
        self._held = (
            Stages(job.engine, net, self._batches, self._goals, pinned=values)
            if size < 0.7 * ACTIVATION_BYTES
            else None
        )
        self.survey = survey(job, self._teacher(), alive, data.fitting, self.goals, widths)

    def _teacher(self) -> Stages:
        return self._held or Stages(self.job.engine, self.net, self._batches, self._goals)

    def loss(self, group: Group) -> Array:
        return self.survey.rankings[group].loss

    def narrow(self, widths: Mapping[Group, int]) -> Narrowed:
        job, alive, teacher = self.job, self.alive.copy(), self._teacher()
        for group, width in widths.items():
            live = self.alive[group.units]
            alive[group.units] = False
            alive[group.units[live][self.survey.rankings[group].best(width, group.parts[live])]] = True
        best = job.narrowed(self.net, alive)
        repair(job, teacher, self.alive, best, self.survey.first_token)
        error = self.data.reference.distance(best.net).error
        seconds = (REFINE_SECONDS + 2 * job.forward_seconds * len(self.data.fitting)) * float(
            np.clip(error / 0.15, 0, 1)
        )
        refined = refine.refine(job, teacher, best, self.goals, seconds, refine.RATE * min(1.0, 6 * error))
        if refined and self.data.reference.distance(refined.net).error < error:
            return refined
        return best
