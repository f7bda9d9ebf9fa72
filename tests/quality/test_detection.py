"""Outputs that join parts of unlike scales, and outputs whose meaning lies in a few confident cells."""

import numpy as np
import pytest
from helpers import build, change, normal, run

from onnx_merge import GateError, compress

DATA = normal(400, 6, 8, 8)
FRESH = {"x": normal(200, 6, 8, 8, seed=1)}
HEADS = """
    p = Conv(x, box1) q = Relu(p) r = Conv(q, box2) flat = Reshape(r, four) boxes = Mul(flat, side)
    h = Conv(x, class1) a = Relu(h) k = Conv(a, class2, bias) logits = Reshape(k, three) scores = Sigmoid(logits)
"""


def detector(joined=True):
    """Boxes in pixels, and three classes that are each confident in one cell of a hundred."""
    shapes = {"box1": (32, 6, 1, 1), "box2": (4, 32, 1, 1), "class1": (32, 6, 1, 1), "class2": (3, 32, 1, 1)}
    constants = shapes | {"bias": np.zeros(3, np.float32), "four": [0, 4, 64], "three": [0, 3, 64], "side": 640.0}

    def model(outputs, ending=""):
        return build(f"(float[N,6,8,8] x) => ({outputs})", HEADS + ending, **constants)

    (logits,) = run(model("float[N,3,64] logits"), {"x": DATA})
    gain = 3 / logits.std((0, 2))
    result = model("float[N,4,64] boxes, float[N,3,64] scores")
    if joined:
        result = model("float[N,7,64] y", "y = Concat<axis=1>(boxes, scores)")
    change(result, "class2", np.s_[:], lambda w: w * gain[:, None, None, None])
    return change(result, "bias", np.s_[:], -gain * np.quantile(logits, 0.99, (0, 2)))


def scores(model):
    return run(model, FRESH)[-1][:, -3:]


def surviving(model):
    """The share of the original's confident cells in which `model` still has a fair score."""
    is_confident = scores(detector()) > 0.5
    return (scores(model)[is_confident] > 0.25).mean()


def test_joined_boxes_and_scores_are_judged_apart():
    report = compress(detector(), layer={"class1": 0.1}, method="l2", data=DATA, max_error=np.inf).report
    boxes, classes = sorted(report.output_errors.values())
    assert boxes < 1e-4
    assert report.error == classes > 0.3


def test_joined_scores_come_out_as_well_as_separate_ones():
    joined, apart = (compress(detector(flag), macs=0.6, data=DATA, max_error=np.inf) for flag in (True, False))
    errors = [np.linalg.norm(scores(result.model) - scores(detector())) for result in (joined, apart)]
    assert errors[0] <= 1.1 * errors[1]
    assert errors[0] < 0.5 * np.linalg.norm(scores(detector()))
    assert joined.report.error == pytest.approx(apart.report.error, rel=0.1)


@pytest.mark.parametrize("joined", [True, False])
def test_a_detector_that_keeps_its_confident_cells_is_written(joined):
    result = compress(detector(joined), retention=0.9, round_to=1, data=DATA)
    assert result.report.task == "detection"
    assert surviving(result.model) >= 0.9
    assert result.report.agreement == pytest.approx(surviving(result.model), abs=0.05)
    assert "confident detections are kept" in str(result.report)


@pytest.mark.parametrize("data", [DATA, None], ids=["real", "synthetic"])
def test_a_detector_whose_confident_cells_fade_is_refused(data):
    options = {"layer": {"class1": 0.03}, "data": data}
    assert surviving(compress(detector(), **options, max_error=np.inf).model) < 0.9
    with pytest.raises(GateError, match="synthetic inputs" if data is None else "confident cells"):
        compress(detector(), **options)
