"""What a model's outputs are taken for."""

import numpy as np
import pytest
from helpers import SAMPLES, build, normal

from onnx_merge import UsageError, compress

ROWS = normal(300, 5)
PICTURES = normal(300, 3, 8, 8)


def tabular(last, ending="y = Identity(s)"):
    body = f"h = Gemm(x, w1) a = Tanh(h) s = Gemm(a, w2) {ending}"
    return build(f"(float[N,5] x) => (float[N,{last.shape[1]}] y)", body, w1=(5, 16), w2=last), ROWS


def pictorial(head, shape, last):
    body = f"h = Conv<pads=[1,1,1,1]>(x, w1) a = Relu(h) {head}"
    return build(f"(float[N,3,8,8] x) => (float[N,{shape}] y)", body, w1=(16, 3, 3, 3), w2=last), PICTURES


POOLED = "p = GlobalAveragePool(a) f = Flatten(p) s = Gemm(f, w2)"
FREE = normal(16, 4)
MODELS = {
    "softmax": tabular(FREE, "y = Softmax(s)"),
    "logits": tabular(FREE - FREE.mean(1, keepdims=True)),
    "together": tabular(normal(16, 1) + 0.1 * FREE),
    "one value": tabular(normal(16, 1)),
    "unit vector": pictorial(f"{POOLED} y = LpNormalization(s)", "64", (16, 64)),
    "vector": pictorial(f"{POOLED} y = Identity(s)", "64", (16, 64)),
    "map": pictorial("s = Conv(a, w2) y = Softmax<axis=1>(s)", "4,8,8", (4, 16, 1, 1)),
}


def report_of(name, **options):
    model, data = MODELS[name]
    return compress(model, retention=0.5, method="l2", data=data, max_error=np.inf, **options).report


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("softmax", "classification"),
        ("logits", "classification"),
        ("together", "regression"),
        ("one value", "regression"),
        ("unit vector", "embedding"),
        ("vector", "embedding"),
        ("map", "segmentation"),
    ],
)
def test_the_task_follows_the_graph_and_the_values(name, task):
    report = report_of(name)
    assert report.task == task
    assert f"Task: {task}" in str(report)
    assert (report.agreement is None) == (task in ("regression", "embedding"))


@pytest.mark.parametrize("name", ["sigmoid", "cnn"])
@pytest.mark.parametrize("with_data", [True, False])
def test_the_sample_models_classify(name, with_data, digits):
    options = {"retention": 0.5, "method": "l2", "max_error": np.inf, "data": digits if with_data else None}
    assert compress(SAMPLES / f"digits_{name}.onnx", **options).report.task == "classification"


@pytest.mark.parametrize(
    ("name", "task"), [("softmax", "regression"), ("logits", "embedding"), ("together", "classification")]
)
def test_the_given_task_wins(name, task):
    report = report_of(name, task=task)
    assert report.task == task
    assert (report.agreement is not None) == (task == "classification")


def test_a_task_that_the_outputs_cannot_serve_is_refused():
    with pytest.raises(UsageError, match="needs an output with scores"):
        report_of("one value", task="classification")
