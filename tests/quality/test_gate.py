"""The error, the samples that it is measured on, and what is refused."""

import re

import numpy as np
import pytest
from helpers import SAMPLES, build, dense, normal, relative_error

from onnx_merge import GateError, compress

SIGMOID = SAMPLES / "digits_sigmoid.onnx"
QUICK = {"method": "l2", "max_error": np.inf}


def test_the_reported_error_is_the_error_on_fresh_inputs():
    model = dense("a = Tanh(h)", width=32)
    result = compress(model, retention=0.3, data=normal(5000, 5), **QUICK)
    assert result.report.error == pytest.approx(
        relative_error(model, result.model, {"x": normal(5000, 5, seed=1)}), rel=0.1
    )


def test_the_error_does_not_depend_on_how_the_export_ends():
    def error(ending):
        body = f"h = Gemm(x, w1) a = Tanh(h) s = Gemm(a, w2) {ending}"
        model = build("(float[N,5] x) => (float[N,3] y)", body, w1=(5, 16), w2=(16, 3))
        return compress(model, retention=0.5, data=normal(300, 5), **QUICK).report.error

    assert error("y = Softmax(s)") == error("y = LogSoftmax(s)") == error("p = Softmax(s) y = Log(p)")
    assert error("y = Identity(s)") == error("n = RandomNormalLike(s) y = Add(s, n)")


@pytest.mark.parametrize("with_data", [True, False])
def test_the_gate_refuses_a_ruined_model(with_data, digits):
    with pytest.raises(GateError, match=r"--data.*milder target.*--max-error"):
        compress(SIGMOID, retention=0.01, data=digits if with_data else None)


def test_a_lifted_gate_still_states_its_objection(digits):
    report = compress(SIGMOID, retention=0.01, data=digits, max_error=np.inf).report
    assert "default limit" in report.objection
    assert f"Without your limit this would be refused: {report.objection}" in str(report)
    assert compress(SIGMOID, retention=0.5, data=digits, max_error=np.inf).report.objection is None


def test_max_error_with_a_target_is_the_gate(digits):
    with pytest.raises(GateError, match=r"over --max-error 0\.001"):
        compress(SIGMOID, retention=0.1, data=digits, max_error=0.001)


def test_outputs_that_do_not_vary_measure_nothing():
    silent_on_negatives = dense(w1=np.abs(normal(8, 5)), b1=np.zeros(8, np.float32))
    with pytest.raises(GateError, match="do not vary"):
        compress(silent_on_negatives, retention=0.5, data=-1 - np.abs(normal(100, 5)))


def test_no_agreement_is_given_without_real_inputs():
    report = compress(SIGMOID, retention=0.5).report
    assert report.agreement is report.estimated_drop is None
    assert "agreement" not in str(report)
    assert "loss on real inputs is unknown" in str(report)


@pytest.mark.parametrize("count", [40, 256, 1000])
def test_held_out_counts_are_of_real_samples(count, digits):
    report = compress(SIGMOID, retention=0.5, data=digits[:count], max_error=np.inf).report
    held_out = report.inputs.held_out
    assert 0 < held_out == report.inputs.real_held_out < report.inputs.real == count
    assert report.agreement * held_out == pytest.approx(round(report.agreement * held_out))
    assert f"on {held_out} held-out real inputs" in str(report)
    assert "unknown" not in str(report)


@pytest.mark.parametrize("retention", [0.015, 0.03, 0.05])
@pytest.mark.parametrize("start", [0, 2])
def test_two_real_rows_never_loosen_the_gate(retention, start, digits, accuracy):
    result = compress(SIGMOID, retention=retention, data=digits[start : start + 2], max_error=np.inf)
    assert result.report.agreement is None
    assert result.report.objection or accuracy(result.model) >= 0.9 * accuracy(SIGMOID)


@pytest.mark.parametrize(
    ("name", "target", "with_data"),
    [
        ("sigmoid", {"retention": 0.01}, True),
        ("sigmoid", {"retention": 0.01}, False),
        ("sigmoid", {"params": 0.005}, True),
        ("cnn", {"macs": 0.005}, False),
    ],
    ids=str,
)
def test_the_milder_target_of_a_refusal_passes(name, target, with_data, digits):
    model = SAMPLES / f"digits_{name}.onnx"
    data = digits if with_data else None
    with pytest.raises(GateError) as refusal:
        compress(model, data=data, **target)
    option, share = re.search(r"--(\w+) ([\d.]+) is likely to pass", str(refusal.value)).groups()
    assert target[option] < float(share) < 1
    assert compress(model, data=data, **{option: float(share)}).report.objection is None


def test_the_max_error_of_a_refusal_accepts_the_result(digits):
    with pytest.raises(GateError) as refusal:
        compress(SIGMOID, retention=0.01, data=digits)
    limit = float(str(refusal.value).split("--max-error ")[-1])
    assert compress(SIGMOID, retention=0.01, data=digits, max_error=limit).report.error <= limit


@pytest.mark.parametrize("retention", [0.1, 0.4, 0.7])
def test_what_is_refused_without_data_is_refused_with_two_rows(retention, digits):
    without, few = (compress(SIGMOID, retention=retention, data=data, **QUICK) for data in (None, digits[:2]))
    assert without.model == few.model
    assert few.report.objection or not without.report.objection
