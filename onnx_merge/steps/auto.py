"""The default method: rank units by the error left after a refit, refit every layer, then refine."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import prod

import numpy as np

from ..arrays import Array
from ..data.samples import Samples
from ..graph.groups import Group
from ..graph.layers import WeightOverflow
from ..graph.net import Net
from ..runtime.stages import ACTIVATION_BYTES, Stages
from . import budget, paper, refine
from .calibration import Calibration
from .job import Job, Narrowed
from .repair import repair
from .sensitivity import objectives, probe_batches, tokens_to_weigh
from .survey import Survey, survey

CLOSE_ERROR, CLOSE_DISAGREEMENT = 0.1, 0.02
DETOUR_FROM_ERROR = 0.07
RIVALS_FROM_ERROR = 0.3
REFINED_OUTPUT = 2**14  # the original's outputs are kept for refinement, up to this many elements a sample
MOST_CLUSTERING = 2**20  # units × clusters


def _survivors(ranked: Survey, live: Array, widths: Mapping[Group, int]) -> Array:
    alive = live.copy()
    for group, width in widths.items():
        among = live[group.units]
        group.keep_only(alive, group.units[among][ranked.rankings[group].best(width, group.parts[among])])
    return alive


class Auto:
    def __init__(self, job: Job, net: Net, alive: Array, data: Calibration, widths: Mapping[Group, int | None]) -> None:
        """Ranks the groups in `widths`: for that width or, where it is None, for all."""
        self.job, self.net, self.alive, self.data = job, net, alive, data
        self.goals = objectives(data.reference, real=not data.guesses)
        weighed = tokens_to_weigh(job, data.fitting)  # then the backward pass sees the same batches
        self._batches = probe_batches(job, data.fitting) if weighed else job.batches(data.fitting, trim=True)
        self._goals = [tap.name for tap in job.taps] + [layer.output for layer in job.structure.layers.values()]
        shape = job.structure.seen.shape
        self._outputs = {tap.name for tap in job.taps if prod(shape[tap.name]) <= REFINED_OUTPUT}
        self._layer_values = values = {name for x in job.structure.layers.values() for name in (x.input, x.output)}
        self._held = None  # where all the original's activations fit in memory, it runs only once
        if 4 * len(data.fitting) * sum(prod(shape[name]) for name in values) < 0.7 * ACTIVATION_BYTES:
            self._held = Stages(job.engine, net, self._batches, self._goals, pinned=values | self._outputs)
        self.survey = survey(job, self._teacher(), alive, data.fitting, self.goals, widths)

    def _teacher(self) -> Stages:
        return self._held or Stages(self.job.engine, self.net, self._batches, self._goals, pinned=self._outputs)

    def loss(self, group: Group) -> Array:
        return self.survey.rankings[group].loss

    def narrow(self, widths: Mapping[Group, int]) -> Narrowed:
        teacher, total = self._teacher(), len(self.data.fitting)
        given = total if self.data.guesses else self.data.real - self.data.real_held_out
        seconds = budget.refining_seconds(self.job, given, total - given, bool(self._held))
        best = self._refitted(teacher, self.alive, _survivors(self.survey, self.alive, widths))
        if not self.data.real and self._error(best) > RIVALS_FROM_ERROR:
            best = min([best, *self._rivals(widths)], key=self._error)
        if self._held and self._error(best) > DETOUR_FROM_ERROR and (detour := self._by_way_of_wider(widths)):
            best = min([best, detour], key=self._error)
        return self._refined(teacher, best, seconds)

    def _refined(self, teacher: Stages, start: Narrowed, seconds: float) -> Narrowed:
        """A net that is close already gets fewer and smaller steps."""
        error, agreement = self._error(start), self.data.distance(start.net).agreement
        disagreement = 1 - agreement if agreement is not None and not self.data.guesses else 0
        need = min(1.0, max(error / CLOSE_ERROR, disagreement / CLOSE_DISAGREEMENT))
        refined = refine.refine(
            self.job, teacher, start, self.goals, seconds * need**2, refine.RATE * min(1, 6 * error)
        )
        return refined if refined and self._error(refined) < error else start

    def _by_way_of_wider(self, widths: Mapping[Group, int]) -> Narrowed | None:
        """Refine a net of twice the width, and narrow that: its units have taken over work from the deleted ones."""
        job, teacher = self.job, self._teacher()
        if any(4 * width > self.alive[group.units].sum() or group.kind != "neurons" for group, width in widths.items()):
            return None
        doubled = {group: 2 * width for group, width in widths.items()}
        start = self._refitted(teacher, self.alive, _survivors(self.survey, self.alive, doubled))
        if (wider := self._refined(teacher, start, budget.SPARE_SECONDS / 2)) is start:
            return None
        net = self.net.copy()
        for layer in (layer for layer in job.structure.layers.values() if layer.affine):
            rows, columns = job.structure.masks(layer, wider.alive)
            table, bias = (np.zeros_like(array) for array in layer.read(net))
            table[np.ix_(rows, columns)], bias[rows] = layer.read(wider.net)
            layer.write(net, table, bias)
        second = Stages(
            job.engine, net, self._batches[: -(-len(self._batches) // 2)], self._goals, pinned=self._layer_values
        )
        ranked = survey(job, second, wider.alive, self.data.fitting, self.goals, widths)
        return self._refitted(second, wider.alive, _survivors(ranked, wider.alive, widths))

    def _error(self, candidate: Narrowed) -> float:
        return self.data.distance(candidate.net).error

    def _refitted(self, teacher: Stages, live: Array, alive: Array) -> Narrowed:
        student = self.job.narrowed(teacher.net, alive)
        repair(self.job, teacher, live, student, self.survey.emphasis)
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
                yield self._refitted(self._held, self.alive, merged.alive)
