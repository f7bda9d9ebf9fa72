"""From the user's target to the students that may meet it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice
from weakref import ref

import numpy as np

from ..arrays import Array
from ..costs.timer import Timer
from ..errors import UsageError
from ..graph.core.net import Net
from ..graph.units.student import Student
from ..options import Options
from ..passes.scaling import calibrate
from ..progress import announce
from ..quality.evaluator import Evaluator
from ..settings import SETTINGS
from . import allocate
from .allocate import Limit
from .builder import StudentBuilder
from .curve import error_curve
from .limit_search import Attempt, within_limit
from .moves import Moves
from .speed_search import within_time


@dataclass
class SearchTrial:
    """One model that a search built, for the report."""

    macs: float  # as a share of the original's
    speedup: float
    drop: float | None  # on the validation samples
    error: float | None
    net: ref[Net]  # a weak reference, so that its weights are not kept


class Planner:
    """Chooses sizes for the target, and has them built. Making one has every move predict its losses."""

    def __init__(
        self, builder: StudentBuilder, moves: Moves, evaluator: Evaluator, timer: Timer, options: Options
    ) -> None:
        self.trials: list[SearchTrial] = []
        self.rebuild: list[str] = []  # the options that give the last result again without a clock
        self._builder = builder
        self._moves = moves
        self._evaluator = evaluator
        self._timer = timer
        self._options = options
        self._given = moves.choice_of(options.plan) if options.plan else None
        if options.plan and self._given is None:
            raise UsageError("--plan does not fit; it needs the model and the other options of the run that printed it")
        calibrate(builder.stats, [change for move in moves.moves for change in move.predict(builder.stats)])

    def attempts(self) -> Iterator[Iterator[Student]]:
        """Yield series of candidates, each with the most compressed first.

        Only `--speedup` has more than one series. A further one is for a finished model that proves too slow.
        """
        options = self._options
        if options.searches:
            is_tested = options.max_drop and not options.score
            yield islice(self._within_limit(), SETTINGS.tested_candidates if is_tested else None)
        elif options.speedup:
            yield from self._fast_enough(options.speedup)
        else:
            yield self._finish(self._at_fixed_target())

    def curve(self) -> list[list[float]]:
        """Return the shares of parameters and MACs, and the predicted error, for a range of sizes."""

        def error(choice: Array) -> float:
            student = self._builder.distil(self._builder.edit(choice), SETTINGS.curve_training)
            return self._evaluator.on_working_net.validation.distance(student.net).error

        return error_curve(list(self._moves.costs.values()), error)

    def _finish(self, student: Student) -> Iterator[Student]:
        return self._builder.emit(self._builder.distil(student))

    def _limits(self, budgets: Mapping[str, float]) -> list[Limit]:
        """Return the budgets, and time as a cost to keep low beside them: a smaller model should be a faster one.

        The paper's methods keep equal shares of all groups, whatever their time.
        """
        limits = self._moves.limits(budgets)
        if self._options.narrowing.recovers:
            limits.append(Limit(self._moves.time))
        return limits

    def _at_fixed_target(self) -> Student:
        """Return the refitted student for a plan, a retention or budgets."""
        builder = self._builder
        if self._given is not None:
            return builder.edit(self._given)
        if not self._options.budgets:
            return builder.edit(np.zeros(len(self._moves.offers), int))  # a retention leaves one width for each group
        limits = self._limits(self._options.budgets)
        choice = allocate.within_budget(limits)
        student = builder.edit(choice)
        rival = self._narrowing_rival(limits, choice) if builder.stats.fitting.effort.rivals else None
        if rival is None:
            return student
        return min(student, builder.edit(rival), key=lambda candidate: builder.stats.loss(candidate.net))

    def _narrowing_rival(self, limits: list[Limit], choice: Array) -> Array | None:
        """Return the best choice that only narrows, if it is another one whose predicted loss is close."""
        offers = self._moves.offers
        narrowing = [Limit(limit.cost.of_groups(), limit.most) for limit in limits]
        if not allocate.fits(narrowing, allocate.cheapest(narrowing)):
            return None
        widths = allocate.within_budget(narrowing)
        rival = np.append(widths, allocate.unchanged(offers)[len(widths) :])
        is_close = allocate.loss_at(offers, rival) < SETTINGS.rival_loss * allocate.loss_at(offers, choice)
        return rival if is_close and (rival != choice).any() else None

    def _within_limit(self) -> Iterator[Student]:
        """Search under a limit on the loss. `--max-drop` seeks the fastest model, and `--max-error` the smallest."""
        options = self._options
        builder = self._builder
        limits = self._limits({"macs": 1} if options.max_drop else {"params": 1, "macs": 1})
        edit = cache(lambda choice: builder.edit(np.array(choice)))

        @cache
        def build(choice: tuple[int, ...], training: float, int8_loss: float) -> tuple[Student, float]:
            student = next(builder.emit(builder.distil(edit(choice), training), int8_loss))
            return student, self._validate(student)

        def attempt(aim: float, training: float) -> Attempt:
            choice = tuple(allocate.within_loss(limits, aim))
            return Attempt(aim, *build(choice, training, aim if options.quantize else 0))

        first_aim = self._first_aim()
        # Just over the loss of the smallest model, so that rounding cannot keep the search from reaching it.
        most = max(1.01 * allocate.loss_at(self._moves.offers, allocate.within_loss(limits, np.inf)), 1e-30)
        if options.quantize:
            most = max(most, first_aim)
        return within_limit(attempt, first_aim, most)

    def _first_aim(self) -> float:
        """Guess the predicted loss at which a model uses up the user's limit. A loss is a squared error."""
        options = self._options
        if not options.max_drop:
            return (options.max_error or 1e-6) ** 2
        return SETTINGS.custom_score_aim if options.score else options.max_drop * SETTINGS.aim_per_point

    def _validate(self, student: Student) -> float:
        """Record a model of the search, and return its loss on the validation samples as a multiple of the limit."""
        announce("Validating")
        validation = self._evaluator.validate(student.final)
        macs = student.macs / max(self._moves.costs["macs"].whole, 1)
        speedup = self._timer.speedup(student.final)
        self.trials.append(SearchTrial(macs, speedup, validation.drop, validation.error, ref(student.final)))
        return validation.excess

    def _fast_enough(self, speedup: float) -> Iterator[Iterator[Student]]:
        time = self._moves.profiled_time(self._timer.profile(self._builder.stats.structure.net))
        for choice in within_time(time, self._measure_speedup, speedup):
            self.rebuild = ["--plan", self._moves.plan(choice)]
            yield self._finish(self._builder.edit(choice))

    def _measure_speedup(self, choice: Array) -> float:
        """Int8 chooses its layers by their values, so with it the model must be refitted before it can be timed."""
        announce("Timing sizes")
        student = self._builder.edit(choice, fitted=self._options.quantize)
        return self._timer.speedup(next(self._builder.emit(student)).final)
