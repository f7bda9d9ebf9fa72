"""Builds the student for a choice among the moves' offers, in the five stages that `passes/move.py` describes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..arrays import Array
from ..data.calibration import Calibration
from ..graph.units.student import Student
from ..options import Options
from ..passes.move import Move
from ..quality.evaluator import Evaluator
from ..recovery.distil import distil
from ..recovery.factors import split_at_random
from ..recovery.loss import Fitting, Loss, find_values_without_gradient
from ..recovery.refit import refit
from ..recovery.teacher import TeacherStats
from ..settings import EFFORTS, SETTINGS
from ..tracing import TracedModel
from . import allocate
from .reduction import Reduction

LEAST_RIDGE = 1e-5  # is added to the user's `ridge`, so that 0 still solves


class StudentBuilder:
    """Turns choices into students. A search calls `edit`, `distil` and `emit` apart, so as to reuse the first."""

    def __init__(
        self, model: TracedModel, reduction: Reduction, data: Calibration, evaluator: Evaluator, options: Options
    ) -> None:
        self._view = model.view
        self._start = reduction.start
        self._moves = reduction.moves
        self._judges = evaluator.on_working_net
        self._recovers = options.narrowing.recovers
        self._quantises = options.quantize
        self._ridge = SETTINGS.ridge if options.ridge is None else options.ridge + LEAST_RIDGE

        # Where no gradient passes an op, the values that reach it become further targets of the loss.
        task = self._judges.task
        blocked = find_values_without_gradient(model.structure, model.runner, task) if self._recovers else {}
        self.remarks = [
            f"{op} has no gradient, so the layers before it are fitted to the original's values there"
            for op in sorted({node.op for node in blocked.values()})
        ]
        loss = Loss.of(task, self._judges.guide, data.real > 0)
        loss = loss.including({name: 1 / len(blocked) for name in blocked}, model.structure, model.runner, data.fitting)
        fitting = Fitting(model.runner, data.fitting, data.real, loss, EFFORTS[options.effort], options.seed)
        self.stats = TeacherStats(model.structure, self._start.net, fitting, self._judges.guide)

    def edit(self, choice: Array, fitted: bool = True) -> Student:
        """Take the first three stages: rewrite, refit and reshape.

        Unless `fitted`, the refit is left out. Then only the student's shapes are right, which is enough to time it.
        """
        layers = dict(self.stats.structure.layers)
        student = Student(self._start.net, self._start.alive.copy(), layers, macs=self._moves.costs["macs"](choice))
        student.keeps_weights = self._moves.keeps_weights(choice)
        if self._quantises:
            student.time_price = allocate.marginal_price(self._moves.time, choice)
        steps = list(zip(self._moves.moves, self._moves.sizes(choice)))
        teacher = self.stats
        if fitted:
            for move, sizes in steps:
                teacher = move.teacher(teacher, sizes)
        for move, sizes in steps:
            move.rewrite(student, sizes, teacher)
        if not fitted:
            for weight in student.ranks:
                split_at_random(student, weight, self.stats.fitting.rng("timing"))
        elif self._recovers:
            refit(teacher, self._start.alive, student, self._ridge)
        for move, sizes in steps:
            move.reshape(student, sizes)
        self._restore_spared_layers(student)
        return student

    def distil(self, student: Student, share: float = 1.0) -> Student:
        """Take the fourth stage, with a `share` of the training that the effort allows.

        The paper's methods skip it. So does a student that has the original's weights, unless there are real samples.
        """
        fitting = self.stats.fitting
        if not self._recovers or (student.keeps_weights and not fitting.real):
            return student
        costs = self._moves.costs
        work = share * fitting.effort.training(fitting.runner.cost, fitting.real, costs["params"].whole)
        # The work beside the arithmetic follows the widths, and so about the root of the multiply-accumulates.
        macs = costs["macs"].whole
        other_work = (student.macs / max(macs, 1)) ** 0.5 * max(fitting.runner.cost - macs, 0)
        net = distil(fitting, self.stats.structure, student, self._judges.checks, work, student.macs + other_work)
        return replace(student, net=net)

    def emit(self, student: Student, loss: float | None = None) -> Iterator[Student]:
        """Take the last stage: yield the forms in which a student may be written, the most compressed first.

        `loss` is what that may add to the predicted loss, where a search sets it.
        """
        return self._emit_through(self._moves.moves, student, loss)

    def sketch(self, choice: Array) -> Student:
        """Return a student that runs as fast as that of a choice would, without fitting anything."""
        student = self.edit(choice, fitted=False)
        for move in self._moves.moves:
            student = move.sketch(student, self.stats)
        return student

    def held_out_loss(self, student: Student) -> float:
        """Return a student's loss on the validation samples or, without data, on families unlike the fitted one."""
        loss = self.stats.fitting.loss
        return float(np.mean([loss.mean(check, student.net) for check in self._judges.checks]))

    def _emit_through(self, moves: Sequence[Move], student: Student, loss: float | None) -> Iterator[Student]:
        if not moves:
            yield student
            return
        for form in moves[0].emit(student, self.stats, loss):
            yield from self._emit_through(moves[1:], form, loss)

    def _restore_spared_layers(self, student: Student) -> None:
        """Undo the refit of the layers that the view spares, and take them out of training."""
        for layer in self._view.spared_layers:
            if not student.layers.pop(layer.key, None):
                continue
            table, bias = layer.read(self.stats.net)
            rows, columns = self.stats.structure.masks(layer, student.alive)
            is_unedited = rows.all() and columns.all() and layer.weight_name(student.net) not in student.net.origin
            if not is_unedited:
                layer.write(student.net, table[rows][:, columns], bias[rows], exact=True)
