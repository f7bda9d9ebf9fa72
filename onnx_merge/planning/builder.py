"""Builds the student for a choice among the moves' offers: applies it, refits, distils and quantises."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ..arrays import Array
from ..data.calibration import Calibration
from ..graph.units.student import Student
from ..options import Options
from ..passes.quantize import Quantiser
from ..quality.evaluator import Evaluator
from ..recovery.distil import distil
from ..recovery.loss import Fitting, Loss, find_values_without_gradient
from ..recovery.refit import refit
from ..recovery.teacher import TeacherStats
from ..runtime.runner import Runner
from ..settings import EFFORTS, SETTINGS
from ..subgraphs import ModelView
from .moves import Moves


class StudentBuilder:
    def __init__(
        self,
        view: ModelView,
        runner: Runner,
        start: Student,
        moves: Moves,
        data: Calibration,
        evaluator: Evaluator,
        options: Options,
    ) -> None:
        """`start` has all its units still."""
        self._start, self._moves, self._evaluator, self._options = start, moves, evaluator, options
        self._view = view
        structure = view.structure
        judges = evaluator.on_working_net
        gaps = find_values_without_gradient(structure, runner, judges.task) if options.method == "auto" else {}
        self.remarks = [
            f"{op} has no gradient, so the layers before it are fitted to the original's values there"
            for op in sorted({node.op for node in gaps.values()})
        ]
        loss = Loss.of(judges.task, judges.guide, data.real > 0)
        loss = loss.including({name: 1 / len(gaps) for name in gaps}, structure, runner, data.fitting)
        fitting = Fitting(runner, data.fitting, data.real, loss, EFFORTS[options.effort], options.seed)
        self.stats = TeacherStats(structure, start.net, fitting, judges.guide)

    def applied(self, choice: Array, fitted: bool = True) -> Student:
        """Unless `fitted`, only its shapes are right, which is enough to time it."""
        structure, options = self.stats.structure, self._options
        student = Student(self._start.net, self._start.alive.copy(), dict(structure.layers))
        student.macs, steps = self._moves.costs["macs"](choice), list(zip(self._moves.moves, self._moves.sizes(choice)))
        for move, sizes in (step for step in steps if not step[0].late):
            move.apply(student, sizes)
        if not fitted:
            for weight, split in student.splits.items():
                columns = weight.read(student.net)[0][0].size
                split(self.stats.fitting.rng("timing").standard_normal((256, columns), np.float32), None)
        elif options.method == "auto":
            ridge = SETTINGS.ridge if options.ridge is None else options.ridge + 1e-5
            refit(self.stats, self._start.alive, student, ridge)
        for move, sizes in (step for step in steps if step[0].late):
            move.apply(student, sizes)
        self._restore_spared_layers(student)
        return student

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

    def trained(self, student: Student, share: float = 1.0) -> Student:
        """With a `share` of the training that the effort allows. The paper's methods stay untrained."""
        if self._options.method != "auto":
            return student
        fitting, macs = self.stats.fitting, self._moves.costs["macs"].whole
        work = share * fitting.effort.training(fitting.runner.cost, fitting.real, self._moves.costs["params"].whole)
        cost = student.macs + (student.macs / max(macs, 1)) ** 0.5 * max(fitting.runner.cost - macs, 0)
        return replace(
            student,
            net=distil(fitting, self.stats.structure, student, self._evaluator.on_working_net.checks, work, cost),
        )

    def finished(self, student: Student, loss: float | None = None) -> Iterator[Student]:
        """With `--quantize`, in int8 that adds at most `loss`; then with more and more of it left in float."""
        if not self._options.quantize:
            yield student
            return
        quantiser, done = Quantiser(self.stats, self._view.for_quantising(student.net), self._options.keep), None
        for step in range(3):
            net, actions = quantiser.apply((loss or SETTINGS.int8_loss) / 4**step)
            if actions != done:
                yield replace(student, int8=net, actions=student.actions + (done := actions))
