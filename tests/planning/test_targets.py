"""Retention, budgets, the error and the gate."""

import numpy as np
import pytest
from helpers import SAMPLES, build, change, conv, dense, normal, plant, run

from onnx_merge import TargetError, UsageError, compress, inspect

SIGMOID, CNN = SAMPLES / "digits_sigmoid.onnx", SAMPLES / "digits_cnn.onnx"
QUICK = {"method": "l2", "max_error": np.inf}


def widths(model, **options):
    return [group.width_after for group in compress(model, **QUICK | options).report.groups[:-1]]


@pytest.mark.parametrize(("retention", "width"), [(0.25, 3), (0.35, 4), (0.24, 2), (0.001, 1), (1, 10)])
def test_halves_round_up(retention, width):
    assert widths(dense(width=10), retention=retention) == [width]


def test_retention_counts_from_the_input_width_and_stops_at_the_live_units():
    model = plant(dense(width=10), "w1", "b1")
    assert widths(model, retention=0.5) == [5]
    assert widths(model, retention=0.9) == [8]


def test_a_residual_stream_narrows_only_under_a_budget_or_by_name():
    model = conv("k = Conv(r, w3) t = Relu(k) u = Conv(t, w4) a = Add(r, u)", w3=(6, 8, 1, 1), w4=(8, 6, 1, 1))
    assert widths(model, retention=0.5) == [8, 3]
    assert widths(model, layer={"w4": 0.5}) == [4, 6]
    assert widths(model, macs=0.5, method="auto", data=normal(30, 3, 8, 8))[0] < 8


def test_keep_layer_and_round_to():
    assert widths(SIGMOID, retention=0.3, keep="*1") == [256, 38]
    assert widths(SIGMOID, retention=0.3, layer=["hidden2=0.5"]) == [77, 64]
    assert widths(SIGMOID, retention=0.3, round_to=16) == [80, 32]
    assert widths(SIGMOID, params=0.4, layer={"hidden2": 0.25}, round_to=5) == [210, 30]
    assert widths(plant(dense(), "w1", "b1"), keep=["w1"]) == [8]


def test_a_pattern_that_matches_nothing_names_near_misses():
    with pytest.raises(UsageError, match=r"matches no group or node; near misses: hidden2"):
        compress(SIGMOID, keep="hiden2")


@pytest.mark.parametrize("budget", [{"params": 0.3}, {"macs": 0.2}, {"params": 0.6, "macs": 0.25}])
@pytest.mark.parametrize("method", ["auto", "l2"])
def test_a_budget_is_met_within_three_percent(budget, method, digits):
    report = compress(SIGMOID, **budget, method=method, data=digits, round_to=1, max_error=np.inf).report
    used = [getattr(report.after, name) / getattr(report.before, name) / share for name, share in budget.items()]
    assert 0.97 <= max(used) <= 1


def test_budgets_align_widths_and_keep_accuracy(digits, accuracy):
    result = compress(CNN, macs=0.3, data=digits)
    assert all(group.width_after % 4 == 0 for group in result.report.groups[:-1])
    assert accuracy(result.model, (1, 8, 8)) >= accuracy(CNN, (1, 8, 8)) - 0.01


def test_an_unreachable_budget_names_a_reachable_one():
    with pytest.raises(TargetError, match="smallest reachable size is --params") as refusal:
        compress(SIGMOID, params=0.5, keep="hidden2", layer={"hidden1": 0.8})
    least = float(str(refusal.value).split("--params ")[2].split()[0])
    assert widths(SIGMOID, params=least, keep="hidden2", layer={"hidden1": 0.8}) == [205, 128]


def test_a_target_that_narrows_nothing_says_why():
    with pytest.raises(TargetError, match=r"narrows nothing: .*Softmax"):
        compress(dense("a = Softmax(h)"), retention=0.5)


def test_max_error_alone_finds_a_small_model_within_it(digits):
    tight, loose = (compress(SIGMOID, max_error=limit, data=digits).report for limit in (0.01, 0.1))
    assert tight.error <= 0.01
    assert 0.03 < loose.error <= 0.1
    assert loose.after.params < tight.after.params < tight.before.params


def test_synthetic_inputs_are_rescaled_until_the_outputs_vary():
    model = dense("s = Sub(h, c) a = Relu(s)", width=16, c=40.0)
    report = compress(model, retention=0.5, max_error=np.inf).report
    assert "rescaled" in report.inputs.guesses[0]
    assert report.error > 0


def test_inspection_predicts_a_rising_curve(digits):
    curve = inspect(SIGMOID, predict=True, data=digits).curve
    assert (curve[0].params, curve[0].error) == (1, 0)
    assert [p.error for p in curve] == sorted(p.error for p in curve)
    measured = compress(SIGMOID, params=1.001 * curve[-4].params, data=digits, max_error=np.inf).report.error
    assert measured / 2 < curve[-4].error < 2 * measured
    assert [p.params for p in curve] == sorted((p.params for p in curve), reverse=True)


def test_a_fixed_batch_of_one_stays_fixed():
    body = "h = Conv(x, w1) r = Relu(h) f = Reshape(r, shape) y = Gemm(f, w2)"
    model = build("(float[1,3,2,2] x) => (float[1,2] y)", body, w1=(8, 3, 1, 1), w2=(32, 2), shape=[1, 32])
    result = compress(change(model, "w2", np.s_[16:], lambda w: w[16:] / 100), retention=0.5, data=normal(200, 3, 2, 2))
    assert result.report.groups[0].kept == [0, 1, 2, 3]
    assert result.model.graph.input == model.graph.input
    assert run(result.model, {"x": normal(1, 3, 2, 2)})[0].shape == (1, 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"moves": "factor"}, "without --moves factor, --params"),
        ({"moves": "blocks"}, "--moves blocks leaves out narrow"),
        ({"keep": "hidden1"}, "without --keep, --params"),
        ({"layer": {"hidden1": 0.9}}, "without --layer, --params"),
        ({"round_to": 128, "moves": "narrow"}, "with --round-to 1, --params"),
    ],
)
def test_the_option_that_blocks_a_budget_is_named(options, cause):
    with pytest.raises(TargetError, match=cause):
        compress(SIGMOID, params=0.02, **options)


def test_an_option_that_blocks_nothing_is_not_named():
    with pytest.raises(TargetError, match="--inspect shows why") as refusal:
        compress(SIGMOID, params=1e-4, moves="narrow,factor", keep=inspect(SIGMOID).groups[-1].name)
    assert "--moves" not in str(refusal.value)
    assert "--keep" not in str(refusal.value)


def test_a_rounding_that_undoes_the_retention_is_named():
    with pytest.raises(TargetError, match="--round-to 8 rounds its width"):
        compress(dense(), retention=0.5, round_to=8)
