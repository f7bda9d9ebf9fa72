"""From the user's target to the nets that may meet it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from itertools import islice
from weakref import ref

import numpy as np

from ..arrays import Array
from ..costs import counts as cost
from ..costs.pricing import Pricing
from ..costs.timer import Timer
from ..errors import UsageError
from ..graph.core.net import Net
from ..graph.units.student import Student
from ..options import Options
from ..passes.scaling import calibrate
from ..progress import announce
from ..quality.evaluator import Evaluator
from . import allocate, search
from .builder import StudentBuilder
from .moves import Moves


@dataclass
class SearchTrial:
    """One model that a search built."""

    macs: float  # a share
    speedup: float
    drop: float | None  # on the validation samples
    error: float | None
    net: ref[Net]


class Planner:
    def __init__(
        self, builder: StudentBuilder, moves: Moves, evaluator: Evaluator, timer: Timer, options: Options
    ) -> None:
        self._builder, self._moves, self._evaluator, self._timer, self._options = (
            builder,
            moves,
            evaluator,
            timer,
            options,
        )
        self._offers, self.trials, self.rebuild = moves.time.offers, list[SearchTrial](), list[str]()
        self._given = self._choice() if options.plan else None
        calibrate(builder.stats, [change for move in moves.moves for change in move.predict(builder.stats)])

    def attempts(self) -> Iterator[Iterator[Student]]:
        """Each gives candidates, the boldest first. Only `--speedup` has several, for a file that proves too slow."""
        builder, options = self._builder, self._options
        if options.searches:
            # Against --max-drop all candidates are built before the verdict, so they are few.
            yield islice(self._within_limit(), 3 if options.max_drop and not options.score else None)
        elif options.speedup:
            for choice in search.within_time(self._measured_time(), self._speed, options.speedup):
                self.rebuild = ["--plan", ",".join(str(size) for sizes in self._moves.sizes(choice) for size in sizes)]
                yield builder.finished(builder.trained(builder.applied(choice)))
        else:
            students = [builder.applied(choice) for choice in self._plans()]
            best = min(students, key=lambda student: builder.stats.loss(student.net)) if students[1:] else students[0]
            yield builder.finished(builder.trained(best))

    def curve(self) -> list[list[float]]:
        def error(choice: Array) -> float:
            return self._evaluator.on_working_net.validation.distance(
                self._builder.trained(self._builder.applied(choice), 1 / 3).net
            ).error

        return search.curve(list(self._moves.costs.values()), error)

    def _plans(self) -> Iterator[Array]:
        """The best by prediction. Predictions can be off by half, so narrowing alone is tried too where it is close."""
        offers, budgets = self._offers, self._options.budgets
        if not budgets:
            yield np.zeros(len(offers), int) if self._given is None else self._given
            return
        yield (choice := allocate.within_budget(self._moves.with_time(budgets)))
        alone = self._moves.with_time(budgets, 1)
        if self._builder.stats.fitting.effort.rivals and allocate.fits(alone, allocate.cheapest(alone)):
            rival = allocate.within_budget(alone)
            rival = np.append(rival, allocate.whole(offers)[len(rival) :])
            if (rival != choice).any() and allocate.loss_at(offers, rival) < 1.5 * allocate.loss_at(offers, choice):
                yield rival

    def _choice(self) -> Array:
        sizes = self._options.plan or ()
        if len(sizes) != len(self._offers) or any(size not in offer.sizes for size, offer in zip(sizes, self._offers)):
            raise UsageError("--plan does not fit; it needs the model and the other options of the run that printed it")
        return np.array([offer.sizes.tolist().index(size) for size, offer in zip(sizes, self._offers)])

    def _within_limit(self) -> Iterator[Student]:
        """`--max-drop` seeks the fastest model, and `--max-error` the smallest."""
        builder, drop = self._builder, self._options.max_drop
        limits = self._moves.with_time(dict.fromkeys(["macs"] if drop else ["params", "macs"], 1))
        applied = cache(lambda choice: builder.applied(np.array(choice)))

        @cache
        def build(choice: tuple[int, ...], share: float, int8: float) -> tuple[Student, float]:
            student = next(builder.finished(builder.trained(applied(choice), share), int8))
            announce("Validating")
            validation, macs = (
                self._evaluator.validate(student.final),
                student.macs / max(self._moves.costs["macs"].whole, 1),
            )
            self.trials.append(
                SearchTrial(
                    macs, self._timer.speedup(student.final), validation.drop, validation.error, ref(student.final)
                )
            )
            return student, validation.excess

        def attempt(aim: float, share: float) -> search.Attempt:
            choice = tuple(allocate.within_loss(limits, aim))
            return search.Attempt(aim, *build(choice, share, aim if self._options.quantize else 0))

        start = (0.03 if self._options.score else drop / 25) if drop else (self._options.max_error or 1e-6) ** 2
        most = 1.01 * allocate.loss_at(self._offers, allocate.within_loss(limits, np.inf))
        return search.within_limit(attempt, start, max(most, start * self._options.quantize, 1e-30))

    def _measured_time(self) -> Pricing:
        """The provider may pad channels less than the CPU's does, so a width counts as half padded."""
        structure, pairs = self._builder.stats.structure, zip(self._moves.time.widths, self._offers)
        measured = cost.time(structure, self._timer.profile(structure.net))
        return Pricing(measured, "time", self._offers, [(padded + offer.sizes) / 2 for padded, offer in pairs])

    def _speed(self, choice: Array) -> float:
        announce("Timing sizes")
        return self._timer.speedup(
            next(self._builder.finished(self._builder.applied(choice, self._options.quantize))).final
        )
