"""Inputs inferred from the model, and few real ones topped up."""

import numpy as np
import pytest
from helpers import SAMPLES, build, conv, dense, normal, relative_error, run, weights

from onnx_merge import ModelError, compress
from onnx_merge.data.synthetic.levels import infer_levels
from onnx_merge.data.synthetic.synthesis import Synthesiser
from onnx_merge.io.load import load
from onnx_merge.options import Options
from onnx_merge.runtime.engine import Engine
from onnx_merge.tracing import analyse


def synthesiser(model, **keywords):
    found = analyse(load(model).net, Engine(), Options.of(keywords))
    (part,) = found.parts
    scores = part.name if part.cells == 1 else None
    maker = Synthesiser(found.structure, found.runner, found.inputs, scores, seed=0)
    infer_levels(maker, [part.name])
    return maker


def drawn(model, **options):
    return synthesiser(model, **options).draw(500, "test").feed()["x"]


def test_scale_and_offset_follow_the_normalisation_in_the_graph():
    body = "c = Sub(x, mean) n = Div(c, std) h = Gemm(n, w1) a = Relu(h) y = Gemm(a, w2)"
    mean = np.float32([100, -5, 0, 3])
    std = np.float32([20, 1, 0.01, 7])
    x = drawn(build("(float[N,4] x) => (float[N,2] y)", body, mean=mean, std=std, w1=(4, 64), w2=(64, 2)))
    assert np.abs(((x - mean) / std).mean(0)).max() < 0.3
    np.testing.assert_allclose(x.std(0), std, rtol=0.3)


def test_scale_and_offset_follow_the_first_batch_normalization():
    w = weights(conv())["w1"][:, :, :1, :1]
    data = 50 + 10 * normal(4000, 3)
    before = data @ w[:, :, 0, 0].T
    body = "h = Conv(x, w1) n = BatchNormalization(h, g, b, m, v) a = Relu(n) y = Conv(a, w2)"
    stats = {"g": np.ones(8, np.float32), "b": (8,), "m": before.mean(0), "v": before.var(0)}
    x = drawn(build("(float[N,3,16,16] x) => (float[N,2,16,16] y)", body, w1=w, w2=(2, 8, 1, 1), **stats))
    assert (x.mean(), x.std()) == pytest.approx((50, 10), rel=0.5)


def test_correlations_follow_the_first_layer():
    w1 = normal(32, 1) * np.float32([1, 1, 0, 0, 0]) + 0.05 * normal(32, 5)
    x = drawn(dense(width=32, w1=w1))
    assert np.corrcoef(x.T)[0, 1] > 0.9
    assert x[:, 4].std() < 0.3 * x[:, 0].std()


def test_channels_last_images_are_smooth_across_space():
    body = "t = Transpose<perm=[0,3,1,2]>(x) h = Conv(t, w1) a = Relu(h) y = Conv(a, w2)"
    x = drawn(build("(float[N,24,20,3] x) => (float[N,2,?,?] y)", body, w1=(8, 3, 3, 3), w2=(2, 8, 1, 1)))
    for axis in (1, 2):
        assert np.diff(x, axis=axis).std() < 0.7 * x.std()  # 1.4 for white noise


@pytest.mark.parametrize("model", [dense(), conv()])
def test_input_range_overrides_the_guess(model):
    x = drawn(model, input_range="x:10,20")
    assert 10 <= x.min() < 13
    assert 17 < x.max() <= 20


def test_a_dynamic_size_is_guessed_or_asked_for():
    def model(side):
        body = "h = Conv(x, w1) a = Relu(h) f = Flatten(a) y = Gemm(f, w2)"
        return build("(float[N,3,H,W] x) => (float[N,2] y)", body, w1=(4, 3, 1, 1), w2=(4 * side * side, 2))

    assert drawn(model(28)).shape == (500, 3, 28, 28)
    with pytest.raises(ModelError, match="--input-shape x:1,3,224,224"):
        compress(model(9))
    assert drawn(model(9), input_shape={"x": [1, 3, 9, 9]}).shape == (500, 3, 9, 9)


def test_a_few_real_inputs_help(digits):
    def error(data):
        result = compress(SAMPLES / "digits_sigmoid.onnx", retention=0.08, data=data, max_error=np.inf)
        return relative_error(SAMPLES / "digits_sigmoid.onnx", result.model, {"pixels": digits[500:]})

    assert error(digits[:256]) < error(digits[:16]) < error(None)


def test_steering_reaches_every_class_and_stays_in_range():
    maker = synthesiser(SAMPLES / "digits_cnn.onnx", input_range=(0, 1))
    plain = maker.draw(100, "test")

    def rarest_class_count(feed):
        answers = run(SAMPLES / "digits_cnn.onnx", feed)[0].argmax(1)
        return np.bincount(answers, minlength=10).min()

    assert rarest_class_count(plain.feed()) < 5
    steered = maker.steered(plain, 100, "test").feed()
    assert rarest_class_count(steered) >= 5
    assert 0 <= steered["pixels"].min() < steered["pixels"].max() <= 1


def test_only_classifiers_of_images_are_steered():
    for model in (dense(), conv()):
        maker = synthesiser(model)
        plain = maker.draw(8, "test")
        before = plain.feed()["x"].copy()
        np.testing.assert_array_equal(maker.steered(plain, 8, "test").feed()["x"], before)


def test_very_few_rows_are_joined_by_inferred_ones(digits):
    few = compress(SAMPLES / "digits_sigmoid.onnx", retention=0.5, data=digits[:16]).report
    many = compress(SAMPLES / "digits_sigmoid.onnx", retention=0.5, data=digits[:400]).report
    assert "'pixels' has shape [1, 64]" in few.inputs.guesses[0]
    assert not many.inputs.guesses
