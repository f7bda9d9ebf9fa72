"""Every column, tag and class is judged on its own, and protected in the fit."""

import re

import numpy as np
import pytest
from helpers import build, normal, session
from scipy.special import expit
from tasks import FRESH, X, answers, curves, f1, fitted, lost_r2, tagger, with_rare_class

from onnx_merge import GateError, compress
from onnx_merge.io.load import load
from onnx_merge.quality.identify import identify
from onnx_merge.quality.parts import Part
from onnx_merge.quality.reference import Reference
from onnx_merge.quality.task import Task
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.samples import Batch

QUICK = {"effort": "quick", "threads": 1}
LIFTED = QUICK | {"max_error": np.inf}
UNITS = np.float32([1e4, 1, 0.01])


@pytest.mark.parametrize("data", [X, None], ids=["real", "synthetic"])
def test_the_units_of_a_regressor_change_nothing(data):
    models = [fitted(curves(FRESH, 3), scale=scale) for scale in (UNITS, 1.0)]
    results = [compress(model, retention=0.25, data=data, **LIFTED) for model in models]
    unlike, alike = (lost_r2(answers(model), answers(result.model)) for model, result in zip(models, results))
    assert results[0].report.task == "regression"
    assert unlike.max() < 1.5 * alike.max()
    assert results[0].report.error == pytest.approx(results[1].report.error, rel=0.25)


def test_the_report_names_the_column_that_loses_most():
    model = fitted(curves(FRESH, 3), scale=UNITS)
    result = compress(model, retention=0.15, data=X, **LIFTED)
    lost = lost_r2(answers(model), answers(result.model))
    assert result.report.weakest.what == f"the R² of column {lost.argmax()}"
    assert result.report.weakest.lost == pytest.approx(lost.max(), rel=0.3)
    assert f"Most affected: the R² of column {lost.argmax()} of 'y'" in str(result.report)


def one_hard_column():
    """Eleven columns that one unit gives, and a last one that takes many."""
    body = "h = MatMul(x, w1) a = Tanh(h) y = MatMul(a, w2)"
    second = np.zeros((48, 12), np.float32)
    second[0, :11] = np.arange(1, 12)
    second[1:, 11] = normal(47)
    return build("(float[N,8] x) => (float[N,12] y)", body, w1=0.6 * normal(8, 48), w2=second)


def test_one_ruined_column_among_sound_ones_is_refused():
    model = one_hard_column()
    result = compress(model, retention=0.08, data=X, **LIFTED)
    lost = lost_r2(answers(model), answers(result.model))
    assert lost.mean() < 0.04
    assert lost[-1] > 0.1
    assert "the R² of column 11 of 'y' fell" in result.report.objection
    with pytest.raises(GateError, match="the R² of column 11 of 'y' fell"):
        compress(model, retention=0.08, max_drop=3.5, data=X, **QUICK)


def test_a_limit_on_the_mean_score_does_not_give_up_one_column():
    model = one_hard_column()
    result = compress(model, max_drop=2, data=X, **QUICK)
    assert result.report.after.macs < 0.8 * result.report.before.macs
    assert lost_r2(answers(model), answers(result.model)).max() < 0.1


def test_the_estimated_drop_does_not_hide_behind_the_largest_unit():
    model = fitted(curves(FRESH, 3), scale=UNITS)
    result = compress(model, max_drop=2, data=X, **QUICK)
    drop = 100 * lost_r2(answers(model), answers(result.model)).mean()
    assert 0.1 < drop <= 2
    assert result.report.score.drop == pytest.approx(drop, rel=0.3)


@pytest.mark.parametrize(("ending", "level"), [("Sigmoid", 0.5), ("Identity", 0)])
def test_tags_are_judged_by_their_f1(ending, level):
    model = tagger(ending)
    mild, harsh = (compress(model, retention=share, data=X, **LIFTED) for share in (0.8, 0.1))
    truth = answers(model) > level
    assert f1(truth, answers(mild.model) > level).min() > 0.9
    assert mild.report.objection is None
    assert np.mean(truth == (answers(harsh.model) > level)) > 0.9
    assert f1(truth, answers(harsh.model) > level).min() < 0.8
    assert harsh.report.objection
    assert harsh.report.weakest.what.startswith("the F1 of column")


@pytest.mark.parametrize(("together", "link"), [(True, "Sigmoid"), (False, "Softmax")])
def test_raw_scores_are_tags_only_if_several_are_set_at_once(together, link):
    """A net that was trained one class against the rest has mostly negative scores too."""
    rng = np.random.default_rng(0)
    is_set = rng.random((300, 8)) < 0.08 if together else rng.integers(12, size=(300, 1)) == np.arange(8)
    scores = np.where(is_set, 2, -12 + 3 * normal(300, 8) + 3 * normal(300, 1)).astype(np.float32)
    scores = np.where(is_set, scores, np.minimum(scores, -1))
    model = build("(float[N,8] x) => (float[N,8] y)", "y = MatMul(x, w)", w=np.eye(8, dtype=np.float32)[::-1].copy())
    reference = Reference(Engine(), load(model).net, ["y"], [Batch(300, lambda: {"x": scores})])
    reference.feeds = lambda: iter([{}])  # so that the outputs do not count as copies of the inputs
    (part,) = identify([Part("y", raw=True)], reference, True, None).parts
    assert part.link == link


def test_a_tag_that_is_often_near_but_never_set_does_not_take_over_the_loss():
    part = Part("y", link="Sigmoid")
    logits = np.c_[3 * normal(1000), np.minimum(normal(1000, seed=1) - 3, -0.1)]
    task = Task("classification", [part], shares={part: np.array([0.5, 1e-4])}, masses={part: expit(logits).mean(0)})
    assert task.class_weights(part, {"y": logits}).mean(0).max() < 1.5


def test_an_alarm_that_falls_silent_is_refused():
    model = tagger(shares=[0.02])
    result = compress(model, retention=0.04, method="l2", data=X, **LIFTED)
    assert result.report.agreement > 0.9
    assert f1(answers(model) > 0.5, answers(result.model) > 0.5) < 0.5
    assert result.report.weakest.lost > 0.3
    assert result.report.objection


def recall(model, result):
    """Of the rare class 3, with the original's answers as the truth."""
    is_rare = answers(model).argmax(1) == 3
    return np.mean(answers(result.model).argmax(1)[is_rare] == 3)


def test_a_rare_class_keeps_more_of_its_recall_for_being_protected(monkeypatch):
    model = with_rare_class()
    assert 0.005 < np.mean(answers(model).argmax(1) == 3) < 0.03
    protected = compress(model, retention=0.2, data=X, **LIFTED)
    assert protected.report.weakest.what == "the recall of class 3"
    monkeypatch.setattr("onnx_merge.settings.SETTINGS.rare_class", 1e-9)
    assert recall(model, protected) > recall(model, compress(model, retention=0.2, data=X, **LIFTED)) + 0.03


def test_a_class_that_the_samples_hardly_show_is_named():
    report = compress(with_rare_class(), retention=0.8, data=X[:300], **LIFTED).report
    assert any(re.search("too few .* class 3 .* protected in the fit", remark) for remark in report.remarks)


def test_an_output_that_nearly_copies_its_input_is_judged_by_the_difference():
    model = fitted(FRESH + 0.1 * curves(FRESH, 8))
    result = compress(model, retention=0.25, data=X, **LIFTED)
    old = answers(model)
    new = answers(result.model)
    assert lost_r2(old, new).max() < 0.03
    assert result.report.error**2 == pytest.approx(lost_r2(old - FRESH, new - FRESH).mean(), rel=0.3)
    assert result.report.objection


def test_without_data_an_autoencoder_is_fitted_to_its_own_outputs():
    basis = np.linalg.qr(normal(24, 4))[0]
    inner = normal(4, 64, seed=1) / 4
    body = "h = MatMul(x, w1) a = Tanh(h) y = MatMul(a, w2)"
    weights = {"w1": 0.1 * basis @ inner, "w2": 10 * np.linalg.pinv(inner) @ basis.T}
    model = build("(float[N,24] x) => (float[N,24] y)", body, **weights)
    report = compress(model, retention=0.5, **LIFTED).report
    assert any("rebuilds its own outputs" in guess for guess in report.inputs.guesses)


def suppressing(level=0.6):
    """A detector that ends in NMS, with a threshold on the scores."""
    body = """
        a = Conv(x, w1) b = Tanh(a) c = Conv(b, w2, shy) d = Reshape(c, cells) scores = Sigmoid(d)
        picked = NonMaxSuppression(boxes, scores, most, half, level)
    """
    corners = np.mgrid[:6, :6].reshape(2, -1).T
    constants = {"w1": 0.5 * normal(48, 6, 1, 1), "w2": 0.5 * normal(2, 48, 1, 1), "shy": np.float32([-4, -4])}
    constants |= {"boxes": np.float32(np.c_[corners, corners + 1][None]), "cells": [1, 2, 36], "most": [36]}
    limits = {"half": np.float32([0.5]), "level": np.float32([level])}
    return build("(float[1,6,6,6] x) => (int64[K,3] picked)", body, **constants, **limits)


def detections(model, images):
    """Each detection as the number of its image, followed by the indices that NMS gives."""
    runner = session(model)
    found = set()
    for number, image in enumerate(images):
        (picked,) = runner.run(None, {"x": image[None]})
        found.update((number, *row) for row in picked.tolist())
    return found


def test_a_detector_is_judged_on_what_its_own_threshold_lets_out():
    model = suppressing()
    images = normal(3300, 6, 6, 6)
    result = compress(model, retention=0.5, data=images[:3000], **LIFTED)
    old = detections(model, images[3000:])
    new = detections(result.model, images[3000:])
    surviving = len(old & new) / len(old)
    assert 0.3 < surviving < 0.95
    assert result.report.agreement == pytest.approx(surviving, abs=0.08)
