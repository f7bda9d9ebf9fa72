"""Labels find their output and their classes, and wrong ones are refused."""

import numpy as np
import pytest
from helpers import build, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.special import expit

from onnx_merge import DataError, compare
from onnx_merge.quality.chance import LEAST_SKILL, LabelAgreement
from onnx_merge.quality.class_names import by_answers

X = normal(300, 4)
CLASSES = X.argmax(1)
EYE = 3 * np.eye(4, dtype=np.float32)


def echo(ending="y = Identity(z)", shape="N,4"):
    """Its scores are three times its input."""
    return build(f"(float[{shape}] x) => (float[{shape}] y)", f"z = MatMul(x, w) {ending}", w=EYE)


def lone(ending, bias=0.0, gain=3.0):
    """Its one score follows the first input."""
    body = f"m = MatMul(x, w) z = Add(m, b) {ending}"
    return build("(float[N,4] x) => (float[N,1] y)", body, w=EYE[:, :1] * np.float32(gain / 3), b=bias)


def report(model, labels, data=X, **options):
    """Compares a model with itself, which matches and scores the labels without any compression."""
    return compare(model, model, data=data, labels=labels, **options)


def score(model, labels, data=X):
    found = report(model, labels, data).score
    return found.name, round(found.before, 1)


@pytest.mark.parametrize("names", [["oak", "Elm", "ash", "fir"], ["c1", "c2", "c10", "c11"], ["a", "b", "c", "d"]])
def test_names_get_the_classes_that_the_model_answers(names):
    found = report(echo(), np.array(names)[CLASSES])
    assert found.score.before == 100
    assert ", ".join(f"{name!r} = {at}" for at, name in enumerate(names)) in str(found)


def test_names_for_only_some_classes():
    some = CLASSES % 2 == 1
    assert score(echo(), np.array(["", "pine", "", "elm"])[CLASSES[some]], X[some]) == ("top-1", 100)


def test_two_names_for_a_lone_score():
    assert score(lone("y = Sigmoid(z)"), np.where(X[:, 0] > 0, "fraud", "sound")) == ("top-1", 100)


@pytest.mark.parametrize("names", [["red", "Green", "blue"], ["1", "2", "3"], ["10", "11", "9"]])
def test_subfolders_get_the_classes_that_the_model_answers(tmp_path, names):
    for at in range(24):
        (tmp_path / names[at % 3]).mkdir(exist_ok=True)
        colour = tuple(200 + at if channel == at % 3 else at for channel in range(3))
        Image.new("RGB", (2, 2), colour).save(tmp_path / names[at % 3] / f"{at}.png")
    body = "p = GlobalAveragePool(x) f = Flatten(p) y = MatMul(f, w)"
    model = build("(float[N,3,2,2] x) => (float[N,3] y)", body, w=EYE[:3, :3])
    assert score(model, "folders", tmp_path) == ("top-1", 100)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.permutations(range(6)), st.integers(2, 6), st.integers(1, 40), st.integers(0, 99))
def test_a_numbering_is_right_or_refused(order, named, each, seed):
    """Save that with very few samples of all classes, a sorted order holds."""
    shares = 0.8 * np.eye(6)[order[:named]] + 0.2 / 6
    counts = np.random.default_rng(seed).multinomial(each, shares)
    try:
        numbers = by_answers("abcdef"[:named], counts, [], {}).tolist()
    except DataError:
        assert each < 20
    else:
        assert numbers == order[:named] or (named == 6 and each < 8)


def test_a_sorted_order_holds_with_two_samples_of_each_class():
    counts = np.random.default_rng(0).multinomial(2, 0.7 * np.eye(200) + 0.3 / 200)
    assert by_answers([f"n{at:03}" for at in range(200)], counts, [], {}).tolist() == list(range(200))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.array(["oak", "Elm", "ash", "fir"])[CLASSES[::-1]], "order"),
        (np.array(["oak", "oak", "ash", "ash"])[CLASSES], "do not show which of its classes"),
        (np.array([1, 0, 2, 3])[CLASSES], "answers class . where the labels say class"),
        (CLASSES - 1, "their numbering"),
        (np.full(300, -1), "every label is a code"),
        ((X > [-1.5, 1.5, -1.5, 1.5])[::-1], "guessing gives"),
    ],
)
def test_wrong_labels_are_refused(labels, message):
    with pytest.raises(DataError, match=message):
        report(echo(), labels)


@pytest.mark.parametrize("names", [["oak", "elm", "ash", "fir"], ["0", "1", "2", "3"], ["oak", "elm", "ash", None]])
def test_a_stray_name_is_quoted_with_its_line(tmp_path, names):
    kept = np.array([names[at] is not None for at in CLASSES])
    labels = [names[at] for at in CLASSES[kept]]
    labels[40] = "ahs"
    (tmp_path / "y.csv").write_text("\n".join(["label", *labels]))
    with pytest.raises(DataError, match=r"'ahs' \(line 42 of '.*y\.csv'\)"):
        report(echo(), tmp_path / "y.csv", X[kept])


@pytest.mark.parametrize(
    ("labels", "name", "output"),
    [
        (CLASSES, "top-1", "second"),
        (X.argmin(1), "top-1", "first"),
        (np.array(["w", "x", "z", "y"])[CLASSES], "top-1", "second"),
        (3 * X, "R²", "second"),
        (X > 0, "top-1", "second"),
    ],
)
def test_labels_go_with_the_output_that_predicts_them(labels, name, output):
    body = "first = MatMul(x, v) second = MatMul(x, w)"
    model = build("(float[N,4] x) => (float[N,4] first, float[N,4] second)", body, v=-EYE, w=EYE)
    found = report(model, labels)
    assert (found.score.name, round(found.score.before)) == (name, 100)
    assert f"the labels for '{output}'" in str(found)


def test_whole_targets_are_no_classes_of_the_features_before_them():
    body = "f = MatMul(x, w) y = MatMul(f, v)"
    model = build("(float[N,4] x) => (float[N,4] f, float[N,1] y)", body, w=EYE, v=EYE[:, :1] / 9)
    x = np.c_[np.arange(300) % 4, X[:, 1:]]
    assert score(model, x[:, 0], x) == ("R²", 100)


@pytest.mark.parametrize("code", [-1, -100, 255, 65535])
def test_a_code_is_no_label(code):
    labels = X.argmax(1).reshape(100, 3)
    labels[::2, 1:] = code
    labels[:10] = code
    labels[11, 0] = (labels[11, 0] + 1) % 4
    found = report(echo(shape="N,3,4"), labels, X.reshape(100, 3, 4)).score
    assert (found.before, found.samples) == (pytest.approx(100 * 179 / 180), 90)


def test_a_code_among_one_hot_rows_tags_and_names():
    blank = np.arange(300) % 5 == 0
    assert score(echo("y = Softmax(z)"), np.eye(4)[CLASSES] * ~blank[:, None]) == ("top-1", 100)
    assert score(echo(), np.where(X[::-1] > 1, -1, X > 0)) == ("top-1", 100)
    assert score(echo(), np.where(blank, "-1", np.array(["a", "b", "d", "c"])[CLASSES])) == ("top-1", 100)


def test_several_marks_beside_a_softmax_are_refused():
    with pytest.raises(DataError, match="mark several classes"):
        report(echo("y = Softmax(z)"), X > 0)


def test_a_code_that_is_a_class_counts():
    x = normal(40, 256)
    x[:20, 255] = 9
    model = build("(float[N,256] x) => (float[N,256] y)", "y = MatMul(x, w)", w=np.eye(256, dtype=np.float32))
    assert report(model, x.argmax(1), x).score.samples == 40
    for no, yes in [(-1, 1), (0, 255)]:
        found = report(lone("y = Sigmoid(z)"), np.where(X[:, 0] > 0, yes, no)).score
        assert (found.before, found.samples) == (100, 300)


def test_zeros_and_ones_are_tags_beside_logits_and_targets_beside_their_estimates():
    assert score(lone("y = Identity(z)"), X[:, 0] > 0) == ("top-1", 100)
    assert score(lone("y = Identity(z)", bias=0.5, gain=0.4), X[:, 0] > 0)[0] == "R²"


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_a_mask_for_each_channel(order):
    x = X.reshape(50, 4, 2, 3)
    model = build("(float[N,4,2,3] x) => (float[N,4,2,3] y)", "y = Conv(x, w)", w=EYE[..., None, None])
    assert score(model, (x > 0).transpose(order), x) == ("top-1", 100)


MANY = normal(3000, 4)
EVENTS = np.random.default_rng(0).random(3000) < expit(1.2 * MANY[:, 0] - 4.5)


def test_right_labels_for_a_rare_event():
    assert report(lone("y = Sigmoid(z)", bias=-1.0), EVENTS, MANY).score.before < 70  # an alarm that errs on caution
    with pytest.raises(DataError, match="fit the original's scores") as refusal:
        report(lone("y = Sigmoid(z)", bias=-4.5, gain=1.2), EVENTS, MANY, max_drop=1)
    assert "order" not in str(refusal.value)
    with pytest.raises(DataError, match="too few to show"):
        report(lone("y = Sigmoid(z)", bias=-20.0), np.arange(300) == X[:, 0].argmax())


@pytest.mark.parametrize("bias", [-1.0, -6.0, -20.0])
def test_wrong_labels_for_a_rare_event(bias):
    for labels in (EVENTS[::-1], ~EVENTS):
        with pytest.raises(DataError, match="check their order"):
            report(lone("y = Sigmoid(z)", bias=bias), labels, MANY)


def test_shuffled_rare_labels_seldom_pass_by_luck():
    rng = np.random.default_rng(0)
    scores = np.c_[np.zeros(300), X[:, 0] - 2]
    tries = [LabelAgreement(scores, rng.permutation(X[:, 0] > 2).astype(int), 1) for _ in range(200)]
    assert sum(max(found.skill, found.ranking) > LEAST_SKILL for found in tries) <= 3
