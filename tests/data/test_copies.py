"""Copies of a sample never fall on both sides of a split."""

import numpy as np
import pytest
from helpers import normal
from hypothesis import given, settings
from hypothesis import strategies as st
from tasks import X, answers, with_rare_class

from onnx_merge import DataError, compare, compress
from onnx_merge.arrays import Store
from onnx_merge.data.copies import originals, without_copies
from onnx_merge.data.variations import stored
from onnx_merge.runtime.samples import Samples


def samples(x):
    """One sample of the input `x` for each row."""
    return Samples.of([stored({"x": x[:, None]}, Store())])


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.integers(4, 200), st.sampled_from([0, 1e-6]), st.sampled_from([1e-3, 1, 1e4]), st.integers(0, 99))
def test_each_copy_points_to_the_first_of_its_kind(width, noise, scale, seed):
    rng = np.random.default_rng(seed)
    kinds = rng.integers(60, size=200)
    x = (normal(60, width, seed=seed)[kinds] + noise * normal(200, width)) * np.float32(scale)
    firsts = [kinds.tolist().index(kind) for kind in kinds]
    assert originals(samples(x)).tolist() == firsts


@pytest.mark.parametrize("width", [2, 8, 300])
def test_independent_samples_are_hardly_ever_copies(width):
    assert len(np.unique(originals(samples(normal(2000, width))))) >= 1990


def test_short_texts_in_long_padding_are_no_copies():
    rng = np.random.default_rng(0)
    ids = rng.integers(1, 30_000, (2000, 128))
    lengths = rng.integers(4, 12, (2000, 1))
    ids[np.arange(128) >= lengths] = 0
    assert len(np.unique(originals(samples(ids)))) == 2000


def test_close_values_in_one_category_are_seldom_copies():
    x = np.c_[np.eye(6)[np.arange(2000) % 6], normal(2000)]
    assert len(np.unique(originals(samples(x)))) > 1940


def test_a_very_frequent_sample_is_set_apart():
    x = np.r_[normal(50, 4), np.zeros((30, 4), np.float32)]
    usual, frequent = without_copies(samples(x))
    assert len(usual) == 50
    assert not frequent.stacked()["x"].any()


def test_copies_do_not_count_towards_a_limit():
    model = with_rare_class(0)
    x = np.tile(X[:150], (20, 1))
    labels = answers(model, x).argmax(1)
    with pytest.raises(DataError, match=r"150 distinct samples \(the other 2,850 are copies\) are too few"):
        compress(model, max_drop=1, data=x, labels=labels)
    with pytest.raises(DataError, match="150 distinct samples"):
        compare(model, model, max_drop=1, data=x, labels=labels)


def test_the_summary_counts_the_copies():
    report = compress(with_rare_class(0), retention=0.9, data=np.tile(X[:400], (2, 1)), max_error=np.inf).report
    assert report.inputs.real == 400
    assert "400 of the samples are copies" in str(report)
