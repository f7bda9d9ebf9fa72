"""Rounding with error feedback."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_merge.methods.gptq import ErrorFeedback


def correlated(rng, size):
    rows = rng.standard_normal((4 * size, size)) @ (np.eye(size) + rng.standard_normal((size, size)) / size**0.5)
    return rows.T @ rows


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 3), st.sampled_from([8, 33, 70]), st.sampled_from([1, 3, 9]), st.integers(0, 99))
def test_it_leaves_less_error_at_the_output_than_the_nearest_numbers_do(groups, channels, taps, seed):
    rng = np.random.default_rng(seed)
    between_channels = np.stack([correlated(rng, channels) for _ in range(groups)])
    between_taps = correlated(rng, taps)
    weight = rng.uniform(-60, 60, (groups, 64, channels, taps))

    def output_error(whole):
        error = whole - weight
        return np.einsum("goct,gcd,tu,godu->", error, between_channels, between_taps, error, optimize=True)

    whole = ErrorFeedback(between_channels, between_taps, damping=0.01).rounded(weight, levels=64)
    assert (whole == np.rint(whole)).all()
    assert output_error(whole) < 0.9 * output_error(np.rint(weight))


def test_it_stays_within_the_levels():
    rng = np.random.default_rng(0)
    weight = 64 * np.sign(rng.standard_normal((1, 16, 40, 1))) * rng.uniform(0.98, 1, (1, 16, 40, 1))
    assert np.abs(ErrorFeedback(correlated(rng, 40)[None], np.zeros((1, 1)), 1e-3).rounded(weight, 64)).max() == 64


def test_inputs_that_were_never_seen_give_the_nearest_numbers():
    weight = np.random.default_rng(0).uniform(-60, 60, (2, 5, 7, 3)).astype(np.float32)
    whole = ErrorFeedback(np.zeros((2, 7, 7)), np.zeros((3, 3)), 0.1).rounded(weight, 64)
    np.testing.assert_array_equal(whole, np.rint(weight))
