"""The planner measures plans, corrects its predictions by them, and keeps the best."""

from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_merge.costs.offers import Offer
from onnx_merge.costs.operations import Scales
from onnx_merge.costs.pricing import Effect, Pricing
from onnx_merge.costs.terms import Cost, Term
from onnx_merge.planning.allocate import Limit
from onnx_merge.planning.contest import Contest
from onnx_merge.planning.goals import Budget
from onnx_merge.settings import SETTINGS

SHARES = np.linspace(0.2, 1, 17)  # of the work, that each move can leave
NAMES = ["narrow", "factor", "resolution"]


def contest(predicted, true, is_real=True, interaction=0.0):
    """Each of three moves loses its weight times the square of its cut. Returns the goal and the true loss too."""
    offers = [Offer(np.arange(len(SHARES))) for _ in NAMES]
    for offer, weight in zip(offers, predicted):
        offer.loss = weight * (1 - SHARES) ** 2
    moves = [SimpleNamespace(name=name, offers=[x], needs_refit=name != "resolution") for name, x in zip(NAMES, offers)]
    effects = [Effect({0: {Scales.BOTH: SHARES}}, np.zeros(1))] * len(offers)
    work = Pricing(Cost(np.zeros(0, int), [Term(1000, {}, {})]), offers, effects, [])

    def loss(choice):
        cuts = 1 - SHARES[choice]
        return float(np.dot(true, cuts**2) + (interaction if np.count_nonzero(cuts) > 1 else 0))

    return Contest(SimpleNamespace(moves=moves, offers=offers), loss, is_real), Budget([Limit(work, 501)]), loss


def test_right_predictions_cost_one_build():
    planner, goal, _ = contest([1, 1, 1], [1, 1, 1])
    searches = []
    counted = SimpleNamespace(estimate=goal.estimate, overshoots=goal.overshoots)
    counted.meet = lambda factors: searches.append(factors) or goal.meet(factors)
    planner.winner(counted)
    assert len(planner.entrants) == len(searches) == 1


def test_a_mixture_that_promises_little_gives_way_to_the_single_move():
    planner, goal, _ = contest([12, 1, 100], [12, 1, 100])
    choice, _ = planner.winner(goal)
    assert SHARES[choice] == pytest.approx([1, 0.5, 1])
    assert len(planner.entrants) == 1


def test_predictions_that_are_ten_times_too_low_are_corrected():
    planner, goal, loss = contest([0.1, 0.1, 1], [1, 1, 1])
    choice, _ = planner.winner(goal)
    informed, same_goal, _ = contest([1, 1, 1], [1, 1, 1])
    right, _ = informed.winner(same_goal)
    assert planner.factors == pytest.approx([10, 10, 1], rel=0.1)
    assert loss(choice) < 1.1 * loss(right) < loss(planner.entrants[0].choice)


def test_a_single_move_wins_where_mixing_hurts():
    planner, goal, _ = contest([1, 1, 0.8], [1, 1, 0.8], interaction=0.3)
    choice, _ = planner.winner(goal)
    assert SHARES[choice] == pytest.approx([1, 1, 0.5])


@pytest.mark.parametrize(("loss_of_resolution", "winner"), [(0.8, [1, 0.5, 1]), (0.4, [1, 1, 0.5])])
def test_a_plan_that_overshoots_must_lose_far_less(loss_of_resolution, winner, monkeypatch):
    monkeypatch.setattr(SETTINGS, "mixtures", 0)
    weights = [100, 1, loss_of_resolution]
    planner, goal, _ = contest(weights, weights)
    goal.overshoots = lambda choice: SHARES[choice[2]] < 1
    assert SHARES[planner.winner(goal)[0]] == pytest.approx(winner)


def test_without_data_deleting_units_counts_for_more():
    planner, goal, _ = contest([1, 1, 100], [1, 1, 100], is_real=False)
    narrow, factor, _ = 1 - SHARES[planner.winner(goal)[0]]
    assert factor > 2 * narrow


def test_a_plan_whose_outputs_are_not_finite_loses():
    planner, goal, _ = contest([1, 1, 1], [1, 1, 1], interaction=np.inf)
    choice, _ = planner.winner(goal)
    assert np.count_nonzero(SHARES[choice] < 1) == 1


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.floats(0.1, 10), min_size=3, max_size=3), st.floats(1, 10), st.floats(0.7, 1.4))
def test_the_winner_beats_every_single_move(true, compounding, bias):
    planner, goal, loss = contest([true[0] / compounding, true[1] / compounding * bias, true[2]], true)
    choice, _ = planner.winner(goal)
    assert SHARES[choice].prod() <= 0.501
    assert loss(choice) <= min(true) * 0.5**2 + 1e-9
