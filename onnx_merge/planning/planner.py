"""Chooses a size for everything that a move offers to shrink, applies the move, and has the result distilled."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from ..arrays import Array
from ..data.calibration import Calibration
from ..graph.groups import Structure
from ..graph.surgery import Narrowed
from ..methods import allocate
from ..methods.cost import Cost
from ..options import Options
from ..passes import Move
from ..passes.narrow.auto import Auto
from ..passes.narrow.paper import Paper
from ..quality.jury import Jury
from ..recovery.distil import distil
from ..recovery.loss import Fitting, Loss, find_gaps
from ..runtime.runner import Runner
from ..settings import EFFORTS, SETTINGS
from . import search, targets


class Planner:
    def __init__(
        self,
        structure: Structure,
        runner: Runner,
        costs: Mapping[str, Cost],
        start: Narrowed,
        widths: targets.Widths,
        data: Calibration,
        jury: Jury,
        options: Options,
    ) -> None:
        self._structure, self._costs, self._jury, self._options = structure, costs, jury, options
        self._limits, self.remarks = targets.limits(costs, options.budgets), list[str]()
        self._fitting: Fitting | None = None
        if options.method != "auto":
            offers = allocate.equal_ratios(widths.allowed, [cost for cost, _ in self._limits] or [costs["params"]])
            self._move: Move = Paper(structure, start, offers, runner, data.fitting, options)
            return
        gaps, loss = (
            find_gaps(structure, runner, jury.task),
            Loss.of(jury.task, jury.validation.reference, data.real > 0),
        )
        for op in sorted({node.op for node in gaps.values()}):
            self.remarks.append(
                f"{op} has no gradient, so the layers before it are fitted to the original's values there"
            )
        loss = loss.including({name: 1 / len(gaps) for name in gaps}, structure, runner, data.fitting)
        self._fitting = Fitting(runner, data.fitting, data.real, loss, EFFORTS[options.effort], options.seed)
        ridge = SETTINGS.ridge if options.ridge is None else options.ridge + 1e-5
        self._move = Auto(structure, start, widths.allowed, self._fitting, ridge)

    def candidates(self) -> list[Narrowed]:
        """The net that meets the target. A search for an error may find several; the smallest comes first."""
        offers, costs = self._move.offers, list(self._costs.values())
        if self._options.searches:
            return search.within_error(offers, costs, self._trial, self._error, self._options.max_error or 0)
        smallest = allocate.sizes_at(offers, np.zeros(len(offers), int))
        return [self._build(allocate.within_budget(offers, self._limits) if self._limits else smallest, 1)]

    def curve(self) -> list[list[float]]:
        return search.curve(self._move.offers, list(self._costs.values()), lambda at: self._error(self._trial(at)))

    def _trial(self, sizes: Array) -> Narrowed:
        return self._build(sizes, 2 / search.TRIALS)

    def _error(self, candidate: Narrowed) -> float:
        return self._jury.validation.distance(candidate.net).error

    def _build(self, sizes: Array, share: float) -> Narrowed:
        """With a `share` of the training that the effort allows."""
        student, fitting, macs = self._move.apply(sizes), self._fitting, self._costs["macs"]
        if fitting is None:
            return student
        work = share * fitting.effort.training(fitting.runner.cost, fitting.real, self._costs["params"].whole)
        kept = macs(sizes) / max(macs.whole, 1)
        cost = kept * macs.whole + kept**0.5 * (fitting.runner.cost - macs.whole)
        return replace(student, net=distil(fitting, self._structure, student.net, self._jury.checks, work, cost))
