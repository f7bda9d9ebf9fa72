"""Labels, the user's own score, and `--max-drop`."""

import numpy as np
import pytest
from helpers import SAMPLES, build, dense, normal, run
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import r2_score

from onnx_merge import DataError, GateError, UsageError, compress
from onnx_merge.planning import limit_search, planner
from onnx_merge.quality.score import Measured
from onnx_merge.settings import SETTINGS

SIGMOID = SAMPLES / "digits_sigmoid.onnx"
TEST = dict(np.load(SAMPLES / "digits_test.npz"))
DIGITS = {"data": TEST["pixels"], "labels": TEST["labels"]}
X = normal(3000, 5)
FRESH = normal(20_000, 5, seed=1)
NAMES = np.array(["ant", "bee", "cat"])


def classifier(ending="y = Softmax(z)", outputs="float[N,3] y", units=3, **constants):
    body = f"h = Gemm<transB=1>(x, w1, b1) a = Tanh(h) z = Gemm<transB=1>(a, w2) {ending}"
    return build(f"(float[N,5] x) => ({outputs})", body, w1=(64, 5), b1=(64,), w2=(units, 64), **constants)


def classes(x):
    """Labels on which the classifier is mostly right."""
    return (np.log(run(classifier(), {"x": x})[0]) + 0.3 * normal(len(x), 3, seed=2)).argmax(1)


def top1(model, x=FRESH):
    return 100 * (run(model, {"x": x})[0].argmax(1) == classes(x)).mean()


@pytest.mark.parametrize("labelled", [True, False])
def test_the_limit_holds_on_fresh_data_and_is_used(labelled):
    result = compress(classifier(), max_drop=3, data=X, labels=classes(X) if labelled else None)
    report = result.report
    score = report.score
    assert top1(classifier()) - top1(result.model) <= 3
    assert report.after.macs < 0.3 * report.before.macs
    assert score.low <= score.drop < score.high <= 3
    assert (score.name, score.estimated, score.samples) == ("top-1", not labelled, 1500)
    assert sum(trial.chosen for trial in report.trials) == 1
    if labelled:
        assert score.before == pytest.approx(top1(classifier()), abs=3)
        assert score.before - score.after == pytest.approx(score.drop)


def test_the_search_never_sees_the_labels_of_the_verdict(monkeypatch):
    """So with other labels on just those samples, it tries the same models."""
    labels = classes(X)
    seen = []
    monkeypatch.setattr(Measured, "__init__", recording_test_samples(seen))
    first = compress(classifier(), max_drop=3, data=X, labels=labels).report.trials
    tested = np.flatnonzero(np.isin(X[:, 0], seen[0].feed()["x"][:, 0]))[::10]
    labels[tested] = (labels[tested] + 1) % 3
    second = compress(classifier(), max_drop=3, data=X, labels=labels).report.trials
    assert [(x.macs, x.drop) for x in first[:3]] == [(x.macs, x.drop) for x in second[:3]]


def recording_test_samples(seen):
    """A constructor for `Measured` that also appends its test samples to `seen`."""
    start = Measured.__init__

    def spy(self, runner, net, labels, validation, test, limited):
        seen.append(test)
        start(self, runner, net, labels, validation, test, limited)

    return spy


def test_beside_a_target_it_is_the_gate():
    with pytest.raises(GateError, match=r"top-1 fell by .* over --max-drop 2.* with --max-error inf --max-drop") as e:
        compress(SIGMOID, retention=0.01, max_drop=2, **DIGITS)
    accepted = float(str(e.value).split()[-1])
    assert compress(SIGMOID, retention=0.01, max_error=np.inf, max_drop=accepted, **DIGITS).report.objection


def test_r2_is_scikit_learns():
    model = dense("a = Tanh(h)", width=64)
    y = run(model, {"x": X})[0].astype(float) + 0.2 * normal(len(X), 3, seed=3)
    result = compress(model, max_drop=2, data=X, labels=y)
    truth = run(model, {"x": FRESH})[0] + 0.2 * normal(len(FRESH), 3, seed=4)
    before = 100 * r2_score(truth, run(model, {"x": FRESH})[0])
    after = 100 * r2_score(truth, run(result.model, {"x": FRESH})[0])
    assert result.report.score.name == "R²"
    assert result.report.score.before == pytest.approx(before, abs=1)
    assert 0.1 < before - after <= 2


def scored(model, labels):
    return compress(model, retention=0.5, method="l2", max_error=np.inf, data=X[:400], labels=labels[:400]).report.score


@pytest.mark.parametrize("form", [lambda y: NAMES[y], lambda y: np.eye(3)[y], lambda y: y * 1.0, list])
def test_forms_of_classes_agree(form):
    assert scored(classifier(), form(classes(X))) == scored(classifier(), classes(X))


def test_one_hot_labels_for_bare_scores():
    model = classifier("y = Identity(z)")
    assert scored(model, np.eye(3)[classes(X)]) == scored(model, classes(X))


def test_a_converted_model_names_its_own_classes():
    ending = "y = Softmax(z) i = ArgMax<axis=1>(y) label = ai.onnx.ml.ArrayFeatureExtractor(names, i)"
    model = classifier(ending, "float[N,3] y, int64[?,?] label", names=[30, 10, 20])
    assert scored(model, np.array([30, 10, 20])[classes(X)]) == scored(classifier(), classes(X))


@pytest.mark.parametrize("units", [1, 4])
def test_sigmoid_outputs_are_classes_of_their_own(units):
    model = classifier("y = Sigmoid(z)", f"float[N,{units}] y", units)
    score = scored(model, (run(model, {"x": X})[0] > 0.5).astype(int))
    assert (score.name, score.before) == ("top-1", 100)
    assert 50 < score.after < 100


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (lambda y: y + 1, "'3' is no class of the model, whose classes are 0 to 2"),
        (lambda y: y + 0.5, "no class of the model"),
        (lambda y: NAMES[y % 2], "do not show which of its classes the label 'ant'"),
        (lambda y: y[::-1], "guessing gives"),
        (lambda y: np.stack([y, y], 1), "fits no output"),
        (lambda y: y[1:], "2,999"),
        (lambda y: np.where(y, y, np.nan), "NaN"),
    ],
)
def test_bad_labels_are_refused_before_the_work(labels, message, monkeypatch):
    monkeypatch.delattr(planner.Planner, "__init__")
    with pytest.raises(DataError, match=message):
        compress(classifier(), max_drop=3, data=X, labels=labels(classes(X)))


def test_too_few_samples_say_how_many_would_do():
    with pytest.raises(DataError, match=r"500 samples are too few to show a drop of 0.5 points: that takes 888"):
        compress(SIGMOID, max_drop=0.5, **DIGITS)
    assert any("would allow a smaller model" in x for x in compress(SIGMOID, max_drop=1.5, **DIGITS).report.remarks)


def test_without_data_or_a_score_to_estimate_it_is_refused():
    with pytest.raises(UsageError, match="needs real inputs"):
        compress(SIGMOID, max_drop=1)
    with pytest.raises(UsageError, match="cannot be estimated"):
        compress(classifier(), max_drop=5, data=X, task="embedding")


def test_the_users_own_score_is_in_its_own_units():
    def share_right(run):
        calls.append(1)
        return (run({"x": X})[0].argmax(1) == classes(X)).mean()

    calls = []
    result = compress(classifier(), max_drop=0.02, score=share_right, data=FRESH[:500])
    assert result.report.score.after == pytest.approx(top1(result.model, X) / 100)
    assert result.report.score.drop <= 0.02
    assert result.report.after.macs < 0.5 * result.report.before.macs
    assert len(calls) <= 1 + SETTINGS.search_trials + 2
    assert result.report.to_dict()["options"]["score"] == "function"


def test_the_users_function_keeps_its_exceptions_and_must_give_a_number():
    with pytest.raises(ZeroDivisionError):
        compress(classifier(), max_drop=1, score=lambda run: 1 / 0)
    with pytest.raises(UsageError, match="one number, not list"):
        compress(classifier(), max_drop=1, score=lambda run: run(X))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.floats(1e-4, 1), st.floats(0.5, 1.2), st.floats(0.6, 1))
def test_a_search_ends_near_the_limit_within_its_budget(edge, power, gain):
    """The excess is a power of the aim, and full training takes it down by `gain`."""
    shares = []

    def attempt(aim, share):
        shares.append(share)
        excess = (aim / edge) ** power * (gain if share == 1 else 1)
        return limit_search.Attempt(aim, excess, excess)

    assert 0.5 < next(limit_search.within_limit(attempt, 0.02, 10)) <= 1
    assert sum(shares) < 2.5
