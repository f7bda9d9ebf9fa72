"""Unit ranking, against brute force."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_merge.methods import obs


def loss_without(moments, weights, kept, block):
    """The squared error that is left after a least-squares refit on the `kept` units, of `block` columns each."""
    keep = (np.array(kept, int)[:, None] * block + np.arange(block)).ravel()
    cross = (moments @ weights)[keep]
    return np.vdot(weights, moments @ weights) - np.vdot(cross, np.linalg.solve(moments[np.ix_(keep, keep)], cross))


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(2, 70), st.lists(st.integers(1, 3), min_size=1, max_size=2), st.integers(0, 99))
def test_predicted_loss_is_the_loss_after_a_refit(units, blocks, seed):
    rng = np.random.default_rng(seed)
    problems = []
    for block in blocks:
        rows = rng.standard_normal((3 * units * block, units * block))
        weights = rng.standard_normal((units * block, 4))
        problems.append((rows.T @ rows, weights, block))
    ranking = obs.rank([obs.View(weights, np.linalg.inv(moments)) for moments, weights, _ in problems], units)
    for width in {1, units // 3 + 1, units - 1}:
        kept = ranking.best(width, np.zeros(units, int))
        expected = sum(loss_without(moments, weights, kept, block) for moments, weights, block in problems)
        assert ranking.loss[width] == pytest.approx(expected, rel=1e-6)


def test_one_of_each_pair_of_twins_stays():
    rng = np.random.default_rng(0)
    rows = np.tile(rng.standard_normal((900, 60)), 2) + 1e-3 * rng.standard_normal((900, 120))
    view = obs.View(rng.standard_normal((120, 5)), np.linalg.inv(rows.T @ rows))
    kept = obs.rank([view], 120, least=60).best(60, parts=np.zeros(120, int))
    assert sorted(kept % 60) == list(range(60))
