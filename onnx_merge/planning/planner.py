"""From the user's target to the students that may meet it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import islice
from weakref import ref

import numpy as np

from ..arrays import Array
from ..costs.timer import Timer
from ..errors import TargetError, UsageError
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
from .contest import Contest
from .curve import error_curve
from .goals import Budget, Goal, weighted
from .limit_search import Attempt, within_limit
from .moves import Moves
from .speed_search import SpeedGoal


@dataclass
class SearchTrial:
    """One model that a search built, for the report."""

    macs: float  # as a share of the original's
    speedup: float
    drop: float | None  # on the validation samples
    error: float | None
    net: ref[Net]  # a weak reference, so that its weights are not kept


class Planner:
    """Chooses sizes for the target, and has them built."""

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
        self._contest = Contest(moves, self._measure_loss, is_real=builder.stats.fitting.real > 0)
        self._students: dict[tuple[int, ...], Student] = {}  # refitted, by choice
        self._unpredicted = moves.moves
        self._predict(needs_refit=False)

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

        self._predict(needs_refit=True)
        return error_curve(list(self._moves.costs.values()), error)

    def _finish(self, choice: Array) -> Iterator[Student]:
        return self._builder.emit(self._builder.distil(self._edit(choice)))

    def _limits(self, budgets: Mapping[str, float]) -> list[Limit]:
        """Return the budgets, and time as a cost to keep low beside them: a smaller model should be a faster one.

        The paper's methods keep equal shares of all groups, whatever their time.
        """
        limits = self._moves.limits(budgets)
        if self._options.narrowing.recovers:
            limits.append(Limit(self._moves.time))
        return limits

    def _predict(self, needs_refit: bool) -> None:
        """Have those moves predict their losses that need a refit, or those that need none. Each does so once."""
        stats = self._builder.stats
        moves = [move for move in self._unpredicted if move.needs_refit == needs_refit]
        self._unpredicted = [move for move in self._unpredicted if move not in moves]
        calibrate(stats, [change for move in moves for change in move.predict(stats)])

    def _best_plan(self, goal: Goal) -> tuple[Array, Array] | None:
        """Return the choice that loses least at a goal, and the factors that gave it; None if none reaches the goal.

        Synthetic inputs cannot show what a change of the weights loses, so without data one is avoided if it can be.
        """
        factors = self._contest.without_refit()
        if not self._builder.stats.fitting.real and self._moves.can_keep_weights:
            choice = goal.meet(factors)
            if choice is not None:
                return choice, factors
        self._predict(needs_refit=True)
        return self._contest.winner(goal)

    def _measure_loss(self, choice: Array) -> float:
        """Return the loss of a plan after its refit, on samples that it was not fitted to."""
        student = self._edit(choice)
        announce("Comparing plans")
        return self._builder.held_out_loss(student)

    def _edit(self, choice: Iterable[int]) -> Student:
        """Return the refitted student for a choice. It is built only once."""
        key = tuple(choice)
        if key not in self._students:
            self._students[key] = self._builder.edit(np.array(key, int))
        return self._students[key]

    def _at_fixed_target(self) -> Array:
        """Return the choice for a plan, a retention or budgets."""
        if self._given is None and self._options.budgets:
            found = self._best_plan(Budget(self._limits(self._options.budgets)))
            assert found  # `targets.is_lossy` has checked that
            return found[0]
        self._predict(needs_refit=True)
        if self._given is not None:
            return self._given
        return np.zeros(len(self._moves.offers), int)  # a retention leaves one width for each group

    def _within_limit(self) -> Iterator[Student]:
        """Search under a limit on the loss. `--max-drop` seeks the fastest model, and `--max-error` the smallest.

        A contest at the size of the first guess corrects the moves against each other. Each fully trained model
        has a contest of its own.
        """
        options = self._options
        builder = self._builder
        self._predict(needs_refit=True)
        limits = self._limits({"macs": 1} if options.max_drop else {"params": 1, "macs": 1})

        @cache
        def best_of_size(choice: tuple[int, ...]) -> tuple[int, ...]:
            first = np.array(choice)
            found = self._contest.winner(Budget([Limit(limit.cost, limit.cost(first)) for limit in limits]), first)
            return tuple(found[0]) if found else choice

        first_aim = self._first_aim()
        first_guess = allocate.within_loss(weighted(limits, self._contest.factors), first_aim)
        best_of_size(tuple(first_guess))
        corrected = weighted(limits, self._contest.factors_at(first_guess))

        @cache
        def build(choice: tuple[int, ...], training: float, int8_loss: float) -> tuple[Student, float]:
            student = next(builder.emit(builder.distil(self._edit(choice), training), int8_loss))
            return student, self._validate(student)

        def attempt(aim: float, training: float) -> Attempt:
            choice = tuple(allocate.within_loss(corrected, aim))
            if training == 1:
                choice = best_of_size(choice)
            return Attempt(aim, *build(choice, training, aim if options.quantize else 0))

        # Just over the loss of the smallest model, so that rounding cannot keep the search from reaching it.
        most = max(1.01 * allocate.loss_at(corrected[0].cost.offers, allocate.within_loss(corrected, np.inf)), 1e-30)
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

    def _fast_enough(self, wanted: float) -> Iterator[Iterator[Student]]:
        """Yield the candidates for a speed-up, and then faster ones. Raises if even the smallest model is too slow."""
        margin = SETTINGS.speed_margin
        time = self._moves.profiled_time(self._timer.profile(self._builder.stats.structure.net))
        goal = SpeedGoal(time, self._measure_speedup, wanted * margin)
        found = self._best_plan(goal)
        if found is None and goal.fastest >= wanted:  # with no margin to spare
            goal.speedup = wanted
            found = self._best_plan(goal)
        if found is None:
            raise TargetError(
                f"--speedup {wanted:g} is out of reach: the fastest reachable model runs {goal.fastest:.2f} times as "
                "fast here; --inspect shows why"
            )

        choice, factors = found
        yield self._finish_timed(choice)
        for margins in SETTINGS.speed_retries:
            goal.reject(choice, wanted * margin**margins)
            faster = goal.meet(factors)
            if faster is None:  # with the moves of the last plan alone
                self._predict(needs_refit=True)
                faster = goal.meet(self._contest.factors)
            if faster is None:
                return  # the caller has timed a finished model, and tells how far that fell short
            choice = faster
            yield self._finish_timed(choice)

    def _finish_timed(self, choice: Array) -> Iterator[Student]:
        self.rebuild = ["--plan", self._moves.plan(choice)]
        return self._finish(choice)

    def _measure_speedup(self, choice: Array) -> float:
        announce("Timing sizes")
        return self._timer.speedup(self._builder.sketch(choice).final)
