"""Chooses among plans by building and measuring them, since the predictions of unlike moves are not comparable.

The loss of a move that needs no refit is measured. That of any other is a sum of first-order predictions, one for each
cut as if it were the only one. But cuts compound: each takes away some of the redundancy that the others relied on. How
much depends on the model and on the depth of the cut, and it can make the true loss ten times the sum. So the contest
measures whole plans, and learns from them a factor for the predictions of each move.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import least_squares

from ..arrays import Array
from ..settings import SETTINGS
from .goals import Goal
from .moves import Moves

MEAN_PULL = 0.1  # of the pull between moves: it only keeps the mean at 1 where nothing has been measured of it
TINY = 1e-10  # a smaller loss is rounding; this also keeps logarithms finite


@dataclass(frozen=True)
class Entrant:
    """A plan that has been built and measured."""

    choice: Array
    factors: Array  # of the offers' losses, under which it was chosen
    predicted: Array  # the loss of each move, as the move itself predicts it
    loss: float  # as measured


class Contest:
    """Finds the plan of least measured loss among mixtures of all moves, and the plans of single moves.

    Attributes:
        entrants: The plans that have been measured, for all goals so far.
    """

    def __init__(self, moves: Moves, measure: Callable[[Array], float], is_real: bool) -> None:
        """`measure` builds a choice, and gives its loss on held-out samples. `is_real` if those are the user's."""
        self.entrants: list[Entrant] = []
        self._offers = moves.offers
        self._measure = measure
        self._names = list(dict.fromkeys(move.name for move in moves.moves))
        self._owners = np.array([self._names.index(move.name) for move in moves.moves for _ in move.offers], int)
        refitted = {move.name for move in moves.moves if move.needs_refit}
        self._is_predicted = np.array([name in refitted for name in self._names])
        self._is_open = np.bincount(self._owners, [offer.is_open for offer in self._offers], len(self._names)) > 0
        self._corrections = np.ones(len(self._names))
        # On synthetic inputs, some moves look more harmless than they are, and others less.
        charges = {} if is_real else SETTINGS.synthetic_charges
        self._charges = np.array([charges.get(name, 1.0) for name in self._names])

    @property
    def factors(self) -> Array:
        """What each offer's predicted losses are to be multiplied by, as far as has been learned."""
        return (self._corrections * self._charges)[self._owners]

    def factors_at(self, choice: Array) -> Array:
        """Return the `factors`, scaled together so that they leave the predicted loss of one choice as it is."""
        predicted = self._predicted(choice) + TINY
        return self.factors * (predicted @ self._charges) / (predicted @ (self._corrections * self._charges))

    def without_refit(self) -> Array:
        """Return factors that leave open only the moves which keep the weights as they are."""
        return np.where(self._is_predicted, np.inf, 1.0)[self._owners]

    def winner(self, goal: Goal, first: Array | None = None) -> tuple[Array, Array] | None:
        """Return the best choice for a goal and the factors that gave it, or None if the goal is out of reach.

        The plan that is expected to lose least is built next. A mixture must promise a clear gain, also over each
        single move. The plan of a single move is built unless it is expected to lose far more than the best so far.
        `first` is a mixture that is known to reach the goal, and is built in any case.
        """
        factors = self.factors
        choice = goal.meet(factors) if first is None else first
        if choice is None:
            return None
        if self._is_open.sum() < 2:
            return choice, factors

        def counted_loss(entrant: Entrant) -> float:
            return self._charged_loss(entrant) * (SETTINGS.overshoot_charge if goal.overshoots(entrant.choice) else 1)

        field = [] if first is None else [self._enter(first, factors)]
        mixtures_left = SETTINGS.mixtures - len(field)
        singles_left = {move: np.where(self._owners == move, 1.0, np.inf) for move in np.flatnonzero(self._is_open)}
        while True:
            least = min(map(counted_loss, field), default=np.inf)
            of_singles = {move: self._expected(goal.estimate(single), field) for move, single in singles_left.items()}
            best_single = min(of_singles.values(), default=np.inf)
            of_mixture = self._expected(goal.estimate(self.factors), field) if mixtures_left else np.inf
            if of_mixture < SETTINGS.least_promise * min(least, best_single):
                mixtures_left -= 1
                entering = self.factors
            elif best_single < SETTINGS.rival_loss * least:
                entering = singles_left.pop(min(of_singles, key=of_singles.__getitem__))
            else:
                break
            found = choice if np.array_equal(entering, factors) else goal.meet(entering)
            if found is not None and not _is_among(found, field):
                field.append(self._enter(found, entering))
        if not field:
            return choice, factors
        best = min(field, key=counted_loss)
        return best.choice, best.factors

    def _predicted(self, choice: Array) -> Array:
        losses = [offer.loss[option] for offer, option in zip(self._offers, choice)]
        return np.bincount(self._owners, losses, len(self._names))

    def _expected(self, choice: Array | None, field: list[Entrant]) -> float:
        """Return the loss that a choice is expected to be charged with; infinity if there is no new one to measure."""
        if choice is None or _is_among(choice, field):
            return np.inf
        return float(self._predicted(choice) @ (self._corrections * self._charges))

    def _charged_loss(self, entrant: Entrant) -> float:
        """Return a measured loss, of which each move's expected share is multiplied by that move's charge."""
        shares = entrant.predicted * self._corrections + TINY
        return entrant.loss * float(np.average(self._charges, weights=shares))

    def _enter(self, choice: Array, factors: Array) -> Entrant:
        """Measure a choice, and learn from it."""
        entrant = Entrant(choice, factors, self._predicted(choice), self._measure(choice))
        self.entrants.append(entrant)
        self._corrections[self._is_predicted] = _fit_corrections(self.entrants, self._is_predicted)
        return entrant


def _is_among(choice: Array, field: list[Entrant]) -> bool:
    return any((choice == entrant.choice).all() for entrant in field)


def _fit_corrections(entrants: list[Entrant], is_predicted: Array) -> Array:
    """Return a factor for each move that `is_predicted`, such that the corrected losses add up to the measured ones.

    The fit is in logarithms. Each factor is drawn towards their mean, and that towards 1, so that a move which no plan
    has used much follows the others.
    """
    usable = [entrant for entrant in entrants if np.isfinite(entrant.loss)]
    predicted = np.array([entrant.predicted for entrant in usable]).reshape(-1, len(is_predicted))
    measured = np.log([entrant.loss + TINY for entrant in usable])
    known = predicted[:, ~is_predicted].sum(1) + TINY

    def residuals(logs: Array) -> Array:
        errors = np.log(known + predicted[:, is_predicted] @ np.exp(logs)) - measured
        pulls = np.append(logs - logs.mean(), MEAN_PULL * logs.mean())
        return np.append(errors, SETTINGS.correction_pull * pulls)

    bound = np.log(SETTINGS.most_correction)
    return np.exp(least_squares(residuals, np.zeros(is_predicted.sum()), bounds=(-bound, bound)).x)
