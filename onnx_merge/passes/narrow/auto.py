"""The default method: ranks units by Optimal Brain Surgeon under a K-FAC Fisher, then refits every layer."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ...arrays import Array
from ...graph.groups import Structure
from ...graph.surgery import Narrowed
from ...methods.allocate import Offer
from ...recovery import fisher
from ...recovery.loss import Fitting
from ...recovery.refit import refit
from ...runtime.stages import Stages
from ...settings import SETTINGS
from .ranking import rank_units


class Auto:
    def __init__(self, structure: Structure, start: Narrowed, widths: Sequence[Array], fitting: Fitting, ridge: float):
        """`start` has all its units still. `widths` are those that each group may take."""
        self._structure, self._start, self._fitting, self._ridge = structure, start, fitting, ridge
        runner, samples, layers = fitting.runner, fitting.samples, list(structure.layers.values())
        cuts = {g: w for g, w in zip(structure.groups, widths) if w[0] < start.alive[g.units].sum()}
        probes = runner.batches(samples[: fitting.probes], runner.backward_size, trim=True)
        self._batches = runner.batches(samples, trim=True)
        if length := _pooled_tokens(structure, fitting):
            self._batches = runner.batches(samples, runner.backward_size, trim=True)
            probes = self._batches[: int(4 * SETTINGS.least_rows / length / self._batches[0].size) + 1]
        consumers = [layer for layer in layers if any(layer in group.columns for group in cuts)]
        fishers = fisher.measure(fitting, start.net, layers if length else consumers, probes, bool(length))
        self._importance = {layer: found.importance for layer, found in fishers.items()}
        self._rankings = rank_units(structure, self._teacher(), start.alive, cuts, fishers, fitting)
        self.offers: Sequence[Offer] = [
            Offer(w, self._rankings[g].loss[w] if len(w) > 1 else np.zeros(1)) for g, w in zip(structure.groups, widths)
        ]

    def _teacher(self) -> Stages:
        goals = [layer.output for layer in self._structure.layers.values()]
        return Stages(self._fitting.runner.engine, self._start.net, self._batches, goals)

    def apply(self, sizes: Array) -> Narrowed:
        structure, live, alive = self._structure, self._start.alive, self._start.alive.copy()
        for group, width in zip(structure.groups, sizes):
            if width < (among := live[group.units]).sum():
                group.keep_only(alive, group.units[among][self._rankings[group].best(width, group.parts[among])])
        student = Narrowed(self._start.net, alive).cut(structure)
        refit(structure, self._teacher(), live, student, self._importance, self._ridge, self._fitting.rng("refit"))
        return student


def _pooled_tokens(structure: Structure, fitting: Fitting) -> int:
    """The length of the sequences that the model pools into one answer, such as an image's patches; else 0.

    A few of their tokens decide the answer, and it takes a backward pass over every sample to find which.
    """
    dense = [layer for layer in structure.layers.values() if layer.affine and not layer.kernel.window.size]
    length = max((prod(structure.seen.shape[layer.output]) // layer.units for layer in dense), default=1)
    return length * (length > 1 and all(part.cells == 1 for part in fitting.loss.task.parts))
