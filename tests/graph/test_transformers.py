"""Feed-forward neurons, attention heads and sequence inputs."""

import numpy as np
import pytest
from helpers import assert_equivalent, assert_frozen, build, change, normal, removed, run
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
    clean = sentences(300)
    options = {"retention": 0.5, "max_error": np.inf}
    noisy = clean | {"input_ids": np.where(clean["attention_mask"], clean["input_ids"], 49)}
    a = compress(block(), data=clean, **options).report
    b = compress(block(), data=noisy, **options).report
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
    assert 50 * 8 + 8 * 16 < report.smallest.params < 50 * 16  # the table, factorised
    assert inspect(block(), moves="narrow").smallest.params > 50 * 16


def test_rotation_by_a_layers_own_angles_is_refused():
    body = "q = MatMul(x, w1) a = MatMul(x, w2) r = RotaryEmbedding<num_heads=2>(q, a, a) y = MatMul(r, w3)"
    model = build("(float[N,T,5] x) => (float[N,T,3] y)", body, opset=23, ir=11, w1=(5, 8), w2=(5, 2), w3=(8, 3))
    assert_frozen(model, "w1", "are computed from a layer")


def test_the_few_tokens_that_decide_the_answer_choose_the_neurons():
    """Only tokens 30 and 31 reach the output. Neurons 0 to 3 fire there, and 4 to 7 fire harder everywhere else."""
    deciding = np.isin(np.arange(64), (30, 31))[:, None]
    body = "h = MatMul(x, w1) a = Relu(h) z = MatMul(a, w2) p = Mul(z, picked) y = ReduceSum<keepdims=0>(p, tokens)"
    constants = {"w1": np.eye(8, dtype=np.float32), "w2": (8, 5), "picked": np.float32(deciding), "tokens": [1]}
    model = build("(float[N,64,8] x) => (float[N,5] y)", body, **constants)
    x = normal(1200, 64, 8) * np.float32(np.where(np.arange(8) < 4, deciding, 3 * ~deciding))
    report = compress(model, retention=0.5, keep="w2", data=x).report
    assert report.groups[0].kept == [0, 1, 2, 3]
    assert report.error < 0.01


def test_a_language_model_reports_agreement_on_its_next_tokens():
    body = "e = Gather(table, input_ids) h = MatMul(e, w1) a = Tanh(h) y = MatMul(a, w2)"
    signature = "(int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,50] y)"
    model = build(signature, body, table=normal(50, 16), w1=(16, 40), w2=(40, 50))
    result = compress(model, retention=0.2, data=sentences(1000), max_error=np.inf)
    feed = sentences(300, seed=1)
    is_real = feed["attention_mask"] > 0
    old = run(model, feed)[0].argmax(2)[is_real]
    new = run(result.model, feed)[0].argmax(2)[is_real]
    assert result.report.agreement == pytest.approx((old == new).mean(), abs=0.07)
    assert result.report.agreement < 0.9


def test_long_pooled_sequences_may_have_single_tokens_among_them():
    body = "h = MatMul(x, w1) a = Relu(h) z = MatMul(a, w2) y = ReduceMean<keepdims=0>(z, tokens)"
    model = build("(float[N,T,4] x) => (float[N,3] y)", body, w1=(4, 32), w2=(32, 3), tokens=[1])
    feeds = [normal(count, length, 4) for count, length in ((300, 70), (30, 1), (300, 50))]
    assert compress(model, retention=0.5, data=feeds).report.error < 0.2
