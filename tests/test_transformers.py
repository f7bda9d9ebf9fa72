"""Feed-forward neurons, attention heads and sequence inputs."""

import numpy as np
import pytest
from helpers import assert_equivalent, change, removed, run
from transformer import ATTENTION, FEED_FORWARD, block, sentences

from onnx_merge import compress, inspect

FREE_HEADS = [form for form in ATTENTION if form != "cached"]


def widths(report):
    return [(group.kind, group.width_after) for group in report.groups if not group.left_alone]


@pytest.mark.parametrize("form", FEED_FORWARD)
def test_dead_feed_forward_neurons(form):
    model = change(change(block(feed_forward=form), "w1", np.s_[:, 3], 0), "w2", 7, 0)
    result = compress(model)
    assert removed(result.report) == {"w1": 2}
    assert_equivalent(model, result.model, feed=sentences(3, 7))


@pytest.mark.parametrize("form", FREE_HEADS)
def test_a_head_with_no_output_weights_goes(form):
    model = change(block(form), "wo", np.s_[8:16] if form == "grouped" else np.s_[4:8], 0)
    result = compress(change(model, "wo", 0, 0))  # one zero row is no whole head
    assert widths(result.report) == [("heads", 1 if form == "grouped" else 3), ("neurons", 24)]
    assert_equivalent(model, result.model, feed=sentences(3, 7))


@pytest.mark.parametrize("form", FREE_HEADS)
def test_auto_removes_the_heads_that_matter_least(form):
    model = change(block(form), "wo", np.s_[:8], lambda w: w[:8] * 1e-3)
    result = compress(model, retention=0.5, keep="w1", data=sentences(200))
    assert result.report.groups[0].kept == ([1] if form == "grouped" else [2, 3])
    assert_equivalent(model, result.model, 0.02, feed=sentences(5, 13, seed=1))


def test_baselines_take_heads_and_merging_leaves_them():
    options = {"retention": 0.5, "data": sentences(40), "max_error": np.inf}
    assert widths(compress(block(), method="l2", **options).report) == [("heads", 2), ("neurons", 12)]
    report = compress(block(feed_forward="gated"), method="m-logit", **options).report
    assert widths(report) == [("neurons", 12)]
    assert "does not merge attention heads" in report.groups[0].left_alone


def test_a_cache_keeps_the_heads_and_is_made_up_when_missing():
    result = compress(block("cached"), retention=0.75, data=sentences(100))
    assert widths(result.report) == [("neurons", 18)]
    feed = sentences(2) | dict.fromkeys(["past_key", "past_value"], np.zeros((2, 4, 0, 4), np.float32))
    assert [y.shape for y in run(result.model, feed)] == [(2, 10, 16), (2, 4, 10, 4)]


def test_what_lies_under_the_padding_changes_nothing():
    clean, options = sentences(300), {"retention": 0.5, "max_error": np.inf}
    noisy = clean | {"input_ids": np.where(clean["attention_mask"], clean["input_ids"], 49)}
    a, b = (compress(block(), data=data, **options).report for data in (clean, noisy))
    assert [group.kept for group in a.groups] == [group.kept for group in b.groups]
    assert a.error == pytest.approx(b.error, rel=1e-3)


def test_feeds_of_differing_lengths_under_a_budget():
    feeds = [sentences(4, length, seed=length) for length in range(4, 24)]
    report = compress(block("computed", "gated"), params=0.7, data=feeds, max_error=np.inf).report
    assert report.after.params <= 0.7 * report.before.params
    assert report.inputs.real == 80
    assert 0 < report.error < 0.7


def test_without_data_ids_stay_within_the_table():
    report = compress(block(), retention=0.75, max_error=np.inf, samples=200).report
    assert "from 0 to 49" in report.inputs.guesses[0]
    assert 0 < report.error < 0.7


def test_the_model_width_stays_and_counts_towards_the_smallest_size():
    report = inspect(block())
    assert [group.name for group in report.groups if group.left_alone] == ["wo", "w2"]
    assert report.smallest.params > 50 * 16
