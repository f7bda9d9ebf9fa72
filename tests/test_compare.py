"""Any two models with one interface: what is judged, what is counted, and what is refused."""

import json
import signal

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from helpers import build, dense, normal, run

from onnx_merge import ModelError, UsageError, compare
from onnx_merge.cli import main

X = normal(120, 5)
W = 2 * normal(5, 4)
NEAR = W + 0.5 * normal(5, 4, seed=3)
BYTE = {"step": 1 / 255, "zero": np.uint8(0)}
ROUNDED = "q = QuantizeLinear(p, step, zero) y = DequantizeLinear(q, step, zero)"


def model(body, w=W, outputs="float[N,4] y", **constants):
    return build(f"(float[N,5] x) => ({outputs})", body, w=w, **constants)


def error(old, new):
    return np.linalg.norm(old - new) / np.linalg.norm(old - old.mean(0))


def centred(x):
    return x - x.mean(1, keepdims=True)


AGREEMENT = np.mean((X @ W).argmax(1) == (X @ NEAR).argmax(1))


def test_like_endings_are_judged_at_the_scores_whatever_their_names():
    other = model("s = Neg(x) u = Neg(s) t = MatMul(u, w) y = Softmax(t)", NEAR)
    report = compare(model("s = MatMul(x, w) y = Softmax(s)"), other, data=X)
    assert report.output_errors == {"s": pytest.approx(error(centred(X @ W), centred(X @ NEAR)), rel=1e-4)}
    assert report.agreement == pytest.approx(AGREEMENT)
    assert (report.inputs.real, report.inputs.synthetic, report.figures.samples) == (120, 0, 120)
    assert "The default gate would refuse it" in str(report)
    assert "on 120 real inputs" in str(report)


@pytest.mark.parametrize("ending", ["Softmax", "LogSoftmax"])
def test_unlike_endings_are_judged_at_the_outputs_as_scores(ending):
    first = model(f"s = MatMul(x, w) y = {ending}(s)")
    last = ROUNDED if ending == "Softmax" else "y = Log(p)"
    other = model(f"s = MatMul(x, w) p = Softmax(s) {last}", NEAR, **BYTE)
    old, new = (run(side, {"x": X})[0] for side in (first, other))
    report = compare(first, other, data=X)
    scale = centred if ending == "LogSoftmax" else np.asarray
    assert report.task == "classification"
    assert report.output_errors == {"y": pytest.approx(error(scale(old), scale(new)), rel=1e-3)}
    assert report.agreement == pytest.approx(np.mean(old.argmax(1) == new.argmax(1)))


def test_labels_and_maps_are_judged_by_what_they_are_made_of():
    def mapped(w, deciding="label = ArgMax<axis=1, keepdims=0>(p)"):
        body = f"s = MatMul(x, w) p = Softmax(s) {deciding} y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2,3]>(p)"
        return model(body, w, "int64[N] label, seq(map(int64, float[])) y")

    report = compare(mapped(W), mapped(NEAR), data=X)
    assert (report.agreement, report.remarks) == (pytest.approx(AGREEMENT), [])
    report = compare(mapped(W), mapped(NEAR, "n = Neg(p) label = ArgMin<axis=1, keepdims=0>(n)"), data=X)
    assert report.agreement == pytest.approx(AGREEMENT)
    assert "'label' is not judged" in str(report)
    first, other = (model(f"s = MatMul(x, w) y = {op}<axis=1>(s)", W, "int64[N,1] y") for op in ("ArgMax", "ArgMin"))
    with pytest.raises(ModelError, match="no error can be measured"):
        compare(first, other, data=X)


def test_scores_that_vanish_beside_quantised_boxes_are_seen():
    heads = "r = Conv(x, w) b = Mul(r, side) k = Conv(x, v, bias) s = Sigmoid(k) p = Concat<axis=1>(b, s)"
    constants = {"w": (4, 6, 1), "v": normal(3, 6, 1), "bias": np.full(3, -6, np.float32), "side": 40.0}
    first, other = (
        build("(float[N,6,64] x) => (float[N,7,64] y)", f"{heads} {last}", **constants, step=1.5, zero=np.int8(0))
        for last in ("y = Identity(p)", ROUNDED)
    )
    x = normal(64, 6, 64)
    old, new = (run(side, {"x": x})[0][:, 4:] for side in (first, other))
    report = compare(first, other, data=x)
    assert (report.task, list(report.output_errors)) == ("detection", ["y[0:4]", "y[4:7]"])
    assert old.size > (old >= 0.5).sum() > 0
    confident = old >= min(0.5, np.sort(old.max(1), None)[-200])
    assert report.figures.cells_kept == pytest.approx(np.mean((new >= old / 2)[confident]))
    assert "confident cells" in report.objection


@pytest.mark.parametrize(
    "body",
    [
        "f = DequantizeLinear(w, c) y = MatMul(x, f)",
        "q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, w, z) f = Cast<to=1>(i) g = Mul(f, s) y = Mul(g, c)",
    ],
)
def test_integer_weights_and_products_count(body):
    first = model("y = MatMul(x, w)")
    other = model(body, np.round(W * 16).astype(np.int8), c=1 / 16)
    report = compare(first, other, data=X[:64], task="regression")
    assert (report.before.params, report.after.params, report.before.macs, report.after.macs) == (20, 21, 20, 20)
    singly = np.concatenate([run(other, {"x": row[None]})[0] for row in X[:64]])
    scale = (X[:64] @ W).std(0)
    assert report.error == pytest.approx(error(X[:64] @ W / scale, singly / scale), rel=1e-3)


def test_a_constant_output_is_noted_only_if_it_differs():
    first, other = (model("y = MatMul(x, w) v = Identity(c)", W, "float[N,4] y, float v", c=c) for c in (1.0, 2.0))
    assert compare(first, first, data=X).remarks == []
    assert "'v' is not judged" in str(compare(first, other, data=X))


def test_without_data_it_says_so():
    report = compare(dense(), dense())
    assert (report.error, report.objection, report.figures, report.inputs.source) == (0, None, None, "synthetic")
    assert "synthetic inputs" in str(report)


@pytest.mark.parametrize(
    ("signature", "body", "message"),
    [
        ("(float[N,5] z) => (float[N,4] y)", "y = MatMul(z, w)", "its inputs are 'z', not 'x'"),
        ("(float[N,5] x) => (double[N,4] y)", "s = MatMul(x, w) y = Cast<to=11>(s)", "type double, not float"),
        ("(float[N,5] x) => (float[N,5] y)", "y = Neg(x)", r"'y' has shape \[\?, 5\], not \[\?, 4\]"),
        ("(float[N,5] x) => (float[N,M] y)", "y = Neg(x)", r"'y' has shape \[1, 5\], not \[1, 4\]"),
    ],
)
def test_another_interface_is_named(signature, body, message):
    with pytest.raises(ModelError, match=message):
        compare(model("y = MatMul(x, w)"), build(signature, body, w=W))


@pytest.mark.parametrize("option", [{"macs": 0.5}, {"max_error": 0}, {"quantize": True}, {"keep": "w1"}])
def test_targets_are_usage_errors(option):
    with pytest.raises(UsageError, match="makes no model"):
        compare(dense(), dense(), **option)


def test_the_command_writes_only_the_report(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    onnx.save(dense(), "a.onnx")
    onnx.save(dense(width=6), "b.onnx")
    np.save("x.npy", X)
    for extra, code in {"--data x.npy --report r.json": 0, "out.onnx": 2, "--inspect": 2, "--speedup 2": 2}.items():
        assert CliRunner().invoke(main, f"a.onnx --compare b.onnx {extra}").exit_code == code
    assert {file.name for file in tmp_path.iterdir()} == {"a.onnx", "b.onnx", "x.npy", "r.json"}
    report = json.loads((tmp_path / "r.json").read_text())
    assert (report["other"]["model"], report["after"]["macs"]) == ("b.onnx", 5 * 6 + 6 * 3)
    assert report["after"]["bytes"] == (tmp_path / "b.onnx").stat().st_size
