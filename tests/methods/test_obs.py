"""Unit ranking and allocation, against brute force."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_merge.methods import allocate, obs
from onnx_merge.methods.cost import Cost, Term


def loss_without(moments, weights, kept, block):
    keep = (np.array(kept, int)[:, None] * block + np.arange(block)).ravel()
    cross = (moments @ weights)[keep]
    return np.vdot(weights, moments @ weights) - np.vdot(cross, np.linalg.solve(moments[np.ix_(keep, keep)], cross))


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(2, 70), st.lists(st.integers(1, 3), min_size=1, max_size=2), st.integers(0, 99))
def test_predicted_loss_is_the_loss_after_a_refit(units, blocks, seed):
    rng, problems = np.random.default_rng(seed), []
    for block in blocks:
        rows = rng.standard_normal((3 * units * block, units * block))
        problems.append((rows.T @ rows, rng.standard_normal((units * block, 4)), block))
    ranking = obs.rank([obs.View(w, np.linalg.inv(g)) for g, w, _ in problems], units)
    for width in {1, units // 3 + 1, units - 1}:
        kept = ranking.best(width, np.zeros(units, int))
        assert ranking.loss[width] == pytest.approx(sum(loss_without(g, w, kept, b) for g, w, b in problems), rel=1e-6)


def test_one_of_each_pair_of_twins_stays():
    rng = np.random.default_rng(0)
    rows = np.tile(rng.standard_normal((900, 60)), 2) + 1e-3 * rng.standard_normal((900, 120))
    view = obs.View(rng.standard_normal((120, 5)), np.linalg.inv(rows.T @ rows))
    assert sorted(obs.rank([view], 120, 60).best(60, np.zeros(120, int)) % 60) == list(range(60))


@pytest.mark.parametrize("share", [0.1, 0.3, 0.7])
def test_allocation_is_near_the_best(share):
    widths = np.arange(1, 17)
    offers = [allocate.Offer(widths, weight * (16 / widths - 1)) for weight in (1, 10, 0.1)]
    unit = [{at: 1 / 16} for at in range(3)]
    cost = Cost(np.full(3, 16), [Term(100, unit[0], {}), Term(256, unit[0], unit[1]), Term(256, unit[1], unit[2])])
    limit = share * cost(cost.full)
    chosen = allocate.within_budget(offers, [(cost, limit)])
    best = min(
        allocate.loss_at(offers, w) for w in map(np.array, itertools.product(widths, repeat=3)) if cost(w) <= limit
    )
    assert cost(chosen) <= limit
    assert allocate.loss_at(offers, chosen) <= 1.15 * best
