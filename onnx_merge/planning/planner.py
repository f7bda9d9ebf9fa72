"""Chooses among the offers of all moves, applies them, and has the result refitted and distilled."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..arrays import Array
from ..data.calibration import Calibration
from ..graph.groups import Structure
from ..graph.surgery import Student
from ..methods import allocate
from ..options import Options
from ..passes.scaling import calibrate
from ..quality.jury import Jury
from ..recovery.distil import distil
from ..recovery.loss import Fitting, Loss, find_gaps
from ..recovery.refit import refit
from ..recovery.study import Study
from ..runtime.runner import Runner
from ..settings import EFFORTS, SETTINGS
from . import search
from .moves import Moves


class Planner:
    def __init__(
        self,
        structure: Structure,
        runner: Runner,
        start: Student,
        moves: Moves,
        data: Calibration,
        jury: Jury,
        options: Options,
    ) -> None:
        """`start` has all its units still."""
        self._start, self._moves, self._jury, self._options = start, moves, jury, options
        gaps = find_gaps(structure, runner, jury.task) if options.method == "auto" else {}
        self.remarks = [
            f"{op} has no gradient, so the layers before it are fitted to the original's values there"
            for op in sorted({node.op for node in gaps.values()})
        ]
        self.remarks += [refusal for move in moves.moves for refusal in move.refusals]
        loss = Loss.of(jury.task, jury.validation.reference, data.real > 0)
        loss = loss.including({name: 1 / len(gaps) for name in gaps}, structure, runner, data.fitting)
        fitting = Fitting(runner, data.fitting, data.real, loss, EFFORTS[options.effort], options.seed)
        self._study = Study(structure, start.net, fitting, jury.validation.reference)
        calibrate(self._study, [change for move in moves.moves for change in move.predict(self._study)])

    def candidates(self) -> list[Student]:
        """The net that meets the target. A search for an error may find several; the smallest comes first."""
        costs, limits = list(self._moves.costs.values()), self._moves.limits(self._options.budgets)
        if self._options.searches:
            return search.within_error(costs, self._trial, self._error, self._options.max_error or 0)
        if not limits:
            return [self._trained(self._applied(np.zeros(len(costs[0].offers), int)), 1)]
        students = [self._applied(choice) for choice in self._plans(self._moves.with_time(self._options.budgets))]
        return [self._trained(min(students, key=lambda s: self._study.loss(s.net)) if students[1:] else students[0], 1)]

    def _plans(self, limits: list[allocate.Limit]) -> Iterator[Array]:
        """The best by prediction. Predictions can be off by half, so narrowing alone is tried too where it is close."""
        offers, alone = limits[0][0].offers, self._moves.with_time(self._options.budgets, 1)
        yield (choice := allocate.within_budget(limits))
        if self._study.fitting.effort.rivals and allocate.fits(alone, allocate.cheapest(alone)):
            rival = allocate.within_budget(alone)
            rival = np.append(rival, allocate.whole(offers)[len(rival) :])
            if (rival != choice).any() and allocate.loss_at(offers, rival) < 1.5 * allocate.loss_at(offers, choice):
                yield rival

    def curve(self) -> list[list[float]]:
        return search.curve(list(self._moves.costs.values()), lambda choice: self._error(self._trial(choice)))

    def _trial(self, choice: Array) -> Student:
        return self._trained(self._applied(choice), 2 / search.TRIALS)

    def _error(self, candidate: Student) -> float:
        return self._jury.validation.distance(candidate.net).error

    def _applied(self, choice: Array) -> Student:
        structure, options = self._study.structure, self._options
        student = Student(self._start.net, self._start.alive.copy(), dict(structure.layers))
        student.macs, steps = self._moves.costs["macs"](choice), list(zip(self._moves.moves, self._moves.sizes(choice)))
        for move, sizes in (step for step in steps if not step[0].late):
            move.apply(student, sizes)
        if options.method == "auto":
            ridge = SETTINGS.ridge if options.ridge is None else options.ridge + 1e-5
            refit(self._study, self._start.alive, student, ridge)
        for move, sizes in (step for step in steps if step[0].late):
            move.apply(student, sizes)
        return student

    def _trained(self, student: Student, share: float) -> Student:
        """With a `share` of the training that the effort allows. The paper's methods stay untrained."""
        if self._options.method != "auto":
            return student
        fitting, macs = self._study.fitting, self._moves.costs["macs"].whole
        work = share * fitting.effort.training(fitting.runner.cost, fitting.real, self._moves.costs["params"].whole)
        cost = student.macs + (student.macs / max(macs, 1)) ** 0.5 * max(fitting.runner.cost - macs, 0)
        return replace(student, net=distil(fitting, self._study.structure, student, self._jury.checks, work, cost))
