"""The paper's formulas, on cases small enough to work out by hand."""

import numpy as np
import pytest
from helpers import SAMPLES, build, change, conv, dense, normal, weights

from onnx_merge import compress
from onnx_merge.methods import merge

X = np.linspace(-1, 1, 201, dtype=np.float32)[:, None]
NO_GATE = {"max_error": np.inf}


def pair(activation="Sigmoid", w=(3, 1), b=(1, 0), out=(2, 1)):
    """Two hidden units, which a retention of 0.5 merges into one."""
    body = f"h = Gemm(x, w1, b1) a = {activation}(h) y = Gemm(a, w2)"
    constants = {"w1": np.float32([w]), "b1": np.float32(b), "w2": np.float32([out]).T}
    return build("(float[N,1] x) => (float[N,1] y)", body, **constants)


def merged(model, **options):
    """The incoming weight, bias and outgoing weight of the unit that a `pair` is merged into."""
    found = weights(compress(model, retention=0.5, data=X, **NO_GATE, **options).model)
    return [found[name].item() for name in ("w1", "b1", "w2")]


def test_m_av():
    # s = (3 + 1 + 2, 1 + 0 + 1), so β = (3/4, 1/4).
    assert merged(pair(), method="m-av") == pytest.approx([2.5, 0.75, 2 * 1.75])


def test_m_av_with_other_gamma():
    # s = (2, 1), so β = (2/3, 1/3).
    assert merged(pair(), method="m-av", gamma=(0, 0, 1)) == pytest.approx([7 / 3, 2 / 3, 2 * 5 / 3])


def test_m_logit_by_hand():
    """At x = 0 the units give 1/2 and 1/2; at x = 1, 3/4 and 1/2. With α = (2/3, 1/3), t = 1/2 and 2/3."""
    grid = np.linspace(-20, 20, 40001)
    sigmoid = merge.Activation(lambda a: 1 / (1 + np.exp(-a)), grid, 1 / (1 + np.exp(-grid)))
    inputs = np.array([[0.0], [1.0]])
    preactivations = np.array([[0, 0], [np.log(3), 0]])
    labels = np.zeros(2, int)
    alpha = merge.shares(np.array([2.0, 1.0]), labels)
    weight, bias = merge.inverse_regression(inputs, preactivations, labels, alpha, sigmoid, epsilon=1e-5, ridge=0)
    assert (weight.item(), bias.item()) == pytest.approx((np.log(2), 0), abs=1e-6)


@pytest.mark.parametrize(
    ("activation", "function", "inverse"),
    [
        ("Sigmoid", lambda a: 1 / (1 + np.exp(-a)), lambda t: np.log(t / (1 - t))),
        ("Tanh", np.tanh, np.arctanh),
        ("Softplus", lambda a: np.log1p(np.exp(a)), lambda t: np.log(np.expm1(t))),
        ("LeakyRelu<alpha=0.2>", lambda a: np.maximum(a, a / 5), lambda t: np.minimum(t, 5 * t)),
        ("Relu", lambda a: a, lambda t: t),  # not invertible: the pre-activation is regressed
        ("HardSwish", lambda a: a, lambda t: t),
    ],
)
def test_m_logit_inverts_the_activation(activation, function, inverse):
    x = X[:, 0].astype(float)
    slope, intercept = np.polyfit(x, inverse(2 / 3 * function(3 * x + 1) + 1 / 3 * function(x)), 1)
    assert merged(pair(activation), method="m-logit") == pytest.approx([slope, intercept, 3], abs=0.05)


def test_epsilon_and_ridge():
    assert merged(pair(b=(7, 8)), method="m-logit", epsilon=0.1)[:2] == pytest.approx([0, np.log(9)], abs=1e-3)
    assert merged(pair(), method="m-logit", ridge=1e9)[:2] == pytest.approx([0, 0], abs=1e-5)


@pytest.mark.parametrize(("method", "kept"), [("l1", [0]), ("l2", [1])])
def test_norm_baselines_only_delete(method, kept):
    model = change(dense(width=2), "w1", ..., [[1, 1, 1, 1, 0], [3, 0, 0, 0, 0]])
    result = compress(model, retention=0.5, method=method, **NO_GATE)
    assert result.report.groups[0].kept == kept
    np.testing.assert_array_equal(weights(result.model)["w2"], weights(model)["w2"][:, kept])


def test_random_baseline_follows_the_seed():
    def kept(seed):
        return compress(dense(width=30), retention=0.5, method="random", seed=seed, **NO_GATE).report.groups[0].kept

    first = kept(1)
    assert first == kept(1)
    assert first != kept(2)


def test_the_two_clusterings_see_different_likenesses():
    """Units 0 and 1 differ only in what they send on, and so do 2 and 3; 0 and 2 send the same."""
    body = "h = Gemm(x, w1) a = Sigmoid(h) y = Gemm(a, w2)"
    w2 = np.float32([[1] * 9, [-1] * 9] * 2)
    model = build("(float[N,1] x) => (float[N,9] y)", body, w1=np.float32([[1, 1.1, -1, -1.1]]), w2=w2)
    for cluster, expected in (("weight", [[0, 2], [1, 3]]), ("activation", [[0, 1], [2, 3]])):
        report = compress(model, retention=0.5, method="m-av", cluster=cluster, data=X, **NO_GATE).report
        assert sorted(report.groups[0].clusters) == expected


def test_degenerate_features_fill_every_cluster():
    labels = merge.cluster(np.zeros((6, 3)), count=4, parts=np.zeros(6, int), seed=0)
    assert sorted(set(labels)) == [0, 1, 2, 3]
    assert merge.shares(np.zeros(6), labels).sum() == pytest.approx(4)


@pytest.mark.parametrize("cluster", ["weight", "activation"])
@pytest.mark.parametrize("method", ["m-av", "m-logit"])
@pytest.mark.parametrize("groups", [1, 2])
def test_near_twins_among_channels_merge_well(method, cluster, groups):
    norm = {"g": np.ones(8, np.float32), "b": np.zeros(8, np.float32)}
    model = conv("a = BatchNormalization(r, g, b, b, g)", f"<group={groups}>", w2=(4, 8 // groups, 3, 3), **norm)
    change(model, "w2", np.s_[:, 1::2], lambda w: w[:, ::2])
    for name in ("w1", "b1"):
        change(model, name, np.s_[1::2], lambda w: w[::2] + 0.003 * normal(*w[::2].shape))
    report = compress(model, retention=0.5, method=method, cluster=cluster, data=normal(40, 3, 8, 8)).report
    assert report.groups[0].clusters == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert report.error < 0.02


def test_auto_beats_the_paper_which_beats_pruning(digits, accuracy):
    def score(**options):
        return accuracy(compress(SAMPLES / "digits_sigmoid.onnx", retention=0.06, **NO_GATE, **options).model)

    assert score(data=digits) > score(data=digits, method="m-logit") > score(method="l2") + 0.1
    assert score() >= max(score(method="m-av"), score(method="m-logit"))
