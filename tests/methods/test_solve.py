"""Linear solves on sound statistics, and on singular, constant, badly scaled and broken ones."""

import numpy as np
import pytest
from helpers import normal
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_merge.methods import solve

# Each gives the values of one spoilt column, from the whole matrix.
FAULTS = {
    "twins": lambda x: x[:, :1],
    "zero": lambda x: 0,
    "constant": lambda x: 3,
    "tiny": lambda x: 1e-30 * np.sign(x[:, :1]),
    "huge": lambda x: 1e30 * np.sign(x[:, :1]),
    "nan": lambda x: np.nan,
    "infinite": lambda x: np.inf,
}


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 20),
    st.lists(st.sampled_from([None, *FAULTS]), min_size=1, max_size=8),
    st.sampled_from([np.float32, np.float64]),
    st.booleans(),
)
def test_every_result_is_finite(count, faults, dtype, cleaned):
    x = normal(count, len(faults))
    with np.errstate(all="ignore"):
        for column, fault in enumerate(faults):
            if fault:
                x[:, [column]] = FAULTS[fault](x)
        product = solve.product(x, x)
        matrix = (product if cleaned else x.T @ x).astype(dtype)
        rhs = normal(len(faults), 2).astype(dtype)
        factor = solve.cholesky(matrix)
        found = {
            "product": product,
            "cholesky": factor,
            "solve": solve.solve(matrix, rhs),
            "whitened": solve.whitened(factor, rhs),
            "inverse": solve.inverse(matrix),
            "eigenvectors": solve.spectrum(matrix)[1],
        }
        assert solve.block_traces(matrix[None], matrix[None]).shape == (1,)
        assert (solve.spectrum(matrix)[0] >= 0).all()
    assert [name for name, value in found.items() if not np.isfinite(value).all()] == []


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_sound_statistics_are_solved_exactly_at_any_scale(scale):
    x = normal(40, 6).astype(float) * scale
    rhs = normal(6, 2).astype(float)
    matrix = solve.product(x, x)
    np.testing.assert_allclose(matrix @ solve.solve(matrix, rhs), rhs, atol=1e-9)
    np.testing.assert_allclose(matrix @ solve.inverse(matrix), np.eye(6), atol=1e-9)
    np.testing.assert_allclose(solve.spectrum(matrix)[0], np.linalg.eigvalsh(matrix)[::-1])


def test_a_singular_system_that_has_a_solution_is_solved():
    x = np.tile(normal(40, 3).astype(float), 2)
    x[:, 0] = 0
    y = x @ normal(6, 2)
    np.testing.assert_allclose(x @ solve.solve(x.T @ x, x.T @ y), y, atol=1e-4)
