"""Chooses a size for everything that a move offers to shrink, applies the move, and has the result distilled."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..arrays import Array
from ..graph import cost
from ..graph.groups import Structure
from ..graph.surgery import Narrowed
from ..methods import allocate
from ..methods.cost import Cost
from ..options import Options
from ..passes import Move
from ..passes.narrow.auto import Auto
from ..passes.narrow.paper import Paper
from ..quality.judge import Judge
from ..recovery.distil import distil, schedule
from ..recovery.loss import Fitting
from ..settings import SETTINGS
from . import search, targets


class Planner:
    def __init__(
        self,
        structure: Structure,
        start: Narrowed,
        allowed: Sequence[Array],
        costs: Mapping[str, Cost],
        fitting: Fitting,
        judge: Judge,
        options: Options,
    ) -> None:
        """`judge` has the validation samples."""
        self._structure, self._costs, self._fitting, self._judge = structure, costs, fitting, judge
        self._limits, self._trains = targets.limits(costs, options.budgets), options.method == "auto"
        self._kept = {layer for group in targets.kept(structure.groups, options.keep) for layer in group.rows}
        if self._trains:
            ridge = SETTINGS.ridge if options.ridge is None else options.ridge + 1e-5
            self._move: Move = Auto(structure, start, allowed, fitting, ridge)
        else:
            offers = allocate.equal_ratios(allowed, [cost for cost, _ in self._limits] or [costs["params"]])
            self._move = Paper(structure, start, offers, fitting.runner, fitting.samples, options)

    def within_budget(self) -> Narrowed:
        offers = self._move.offers
        smallest = allocate.sizes_at(offers, np.zeros(len(offers), int))
        return self._build(allocate.within_budget(offers, self._limits) if self._limits else smallest, 1)

    def within_error(self, limit: float) -> list[Narrowed]:
        costs = list(self._costs.values())
        return search.within_error(self._move.offers, costs, self._trial, self._error, limit)

    def curve(self) -> list[list[float]]:
        return search.curve(
            self._move.offers, list(self._costs.values()), lambda sizes: self._error(self._trial(sizes))
        )

    def _trial(self, sizes: Array) -> Narrowed:
        return self._build(sizes, 2 / search.TRIALS)

    def _error(self, candidate: Narrowed) -> float:
        return self._judge.distance(candidate.net).error

    def _build(self, sizes: Array, share: float) -> Narrowed:
        """With a `share` of the training that the effort allows."""
        student, fitting, structure = self._move.apply(sizes), self._fitting, self._structure
        shared, runner, macs = cost.shared_weights(structure), fitting.runner, self._costs["macs"]
        layers = [
            layer
            for layer in structure.layers.values()
            if layer.affine and (layer.key not in shared or layer.weight_name(student.net) in student.net.origin)
        ]
        shapes = [np.sum(mask) for x in layers for mask in structure.masks(x, student.alive)]
        weights = sum(300 * o * i * x.kernel.window.taps + 3e6 for x, o, i in zip(layers, shapes[::2], shapes[1::2]))
        kept = macs(sizes) / max(macs.whole, 1)
        own = kept * macs.whole + kept**0.5 * (runner.cost - macs.whole)
        work = share * fitting.effort.training(runner.cost, fitting.real, self._costs["params"].whole)
        plan = schedule(work, runner.cost, own, weights, runner.backward_size, runner.engine.threads)
        if not self._trains or plan.steps < SETTINGS.least_steps:
            return student
        return replace(student, net=distil(fitting, structure.net, student.net, layers, self._judge.reference, plan))
