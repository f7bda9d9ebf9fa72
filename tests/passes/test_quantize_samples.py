"""Int8 on samples unlike the calibration's: each stands alone in its batch, and a NaN stays a NaN."""

import numpy as np
import pytest
from helpers import build, normal, relative_error, run
from moves import ops
from quantising import Run, kernels

PADS = "<pads=[1,1,1,1]>"
WRITTEN_OUT = """mean = ReduceMean(x, last) c = Sub(x, mean) q = Mul(c, c) v = ReduceMean(q, last) e = Add(v, tiny)
    d = Sqrt(e) n = Div(c, d)"""


def table():
    body = "h = Gemm(x, w1, b) r = Relu(h) g = MatMul(r, w2) t = Tanh(g) y = MatMul(t, w3)"
    return build("(float[N,24] x) => (float[N,6] y)", body, w1=(24, 48), b=(48,), w2=(48, 32), w3=(32, 6)), (24,)


def attention(norm="n = LayerNormalization(x, gamma)"):
    body = f"""{norm} k = MatMul(n, wk) u = MatMul(n, wv) kt = Transpose<perm=[0,2,1]>(k) s = MatMul(k, kt)
        small = Mul(s, damp) p = Softmax(small) m = MatMul(p, u) h = MatMul(m, w1) a = Add(h, b) t = Tanh(a)
        o = MatMul(t, w2) y = Add(x, o)"""
    weights = {"wk": (16, 16), "wv": (16, 16), "w1": (16, 32), "b": (32,), "w2": (32, 16)}
    others = {"gamma": np.ones(16, np.float32), "damp": 0.1, "last": [-1], "tiny": 1e-5}
    return build("(float[N,T,16] x) => (float[N,T,16] y)", body, **weights, **others), (6, 16)


def classifier():
    body = f"""a = Conv{PADS}(x, w1) r = Relu(a) h = Conv{PADS}(r, w2) s = HardSwish(h) c = Conv(s, w3) t = Add(c, r)
        g = GlobalAveragePool(t) f = Flatten(g) y = MatMul(f, w4)"""
    weights = {"w1": (8, 4, 3, 3), "w2": (8, 8, 3, 3), "w3": (8, 8, 1, 1), "w4": (8, 5)}
    return build("(float[N,4,H,W] x) => (float[N,5] y)", body, **weights), (4, 6, 6)


def two_heads():
    """The first output is also read on, and is turned so that its samples lie along another axis in between."""
    body = """y = Conv(x, w1) c = Conv(y, w2) t = Transpose<perm=[2,1,0]>(c) e = Tanh(t)
        back = Transpose<perm=[2,1,0]>(e) z = Conv(back, w2)"""
    signature = "(float[N,4,T] x) => (float[N,8,T] y, float[N,8,T] z)"
    return build(signature, body, w1=(8, 4, 1), w2=(8, 8, 1)), (4, 10)


@pytest.fixture(scope="module", params=[table, attention, classifier, two_heads])
def case(request):
    """A float model, its int8 form, and a fresh batch."""
    model, shape = request.param()
    written = Run(model, normal(60, *shape)).exported()
    assert "QuantizeLinear" in ops(written)
    return model, written, normal(5, *shape, seed=1)


@pytest.mark.parametrize("odd", [1e4, -1e4, np.inf, np.nan])
def test_a_sample_leaves_its_batch_mates_alone(case, odd):
    _, written, x = case
    mixed = x.copy()
    mixed[2].flat[1] = odd
    mates = [0, 1, 3, 4]
    for alone, together in zip(run(written, {"x": x[mates]}), run(written, {"x": mixed})):
        np.testing.assert_allclose(together[mates], alone, atol=1e-5)


@pytest.mark.parametrize("at", [0, 5, -1])
def test_a_nan_comes_out_where_the_original_gives_one(case, at):
    model, written, x = case
    x = x.copy()
    x[1].flat[at] = np.nan
    for old, new in zip(run(model, {"x": x}), run(written, {"x": x})):
        assert np.isnan(new[np.isnan(old)]).all()
        assert np.isnan(new[1]).any()


def test_an_empty_batch(case):
    model, written, x = case
    assert [y.shape for y in run(written, {"x": x[:0]})] == [y.shape for y in run(model, {"x": x[:0]})]


def test_one_check_for_nan_serves_a_chain_of_convs():
    model, shape = classifier()
    written = Run(model, normal(60, *shape)).exported()
    assert ops(written).count("ReduceSum") == 2  # the other is the MatMul's


def test_a_nan_that_the_model_replaces_stays_replaced():
    body = "gap = IsNaN(x) filled = Where(gap, zero, x) y = Conv(filled, w)"
    model = build("(float[N,4,T] x) => (float[N,8,T] y)", body, w=(8, 4, 1), zero=0.0)
    written = Run(model, normal(60, 4, 10)).exported()
    x = normal(2, 4, 10)
    x[0, 0, 0] = np.nan
    assert kernels(written)["QLinearConv"] == 1
    assert relative_error(model, written, {"x": x}) < 0.05


def test_a_nan_that_the_model_makes_comes_out():
    body = "a = Conv(x, w1) logs = Log(u) s = Add(a, logs) y = Conv(s, w2)"
    model = build("(float[N,4,T] x, float[N,8,T] u) => (float[N,8,T] y)", body, w1=(8, 4, 1), w2=(8, 8, 1))
    data = {"x": normal(60, 4, 10), "u": 1 + normal(60, 8, 10) ** 2}
    written = Run(model, data).exported()
    data["u"][1, 3, 4] = -1
    (y,) = run(written, data)
    assert np.isnan(y[1, :, 4]).all()
    assert np.isfinite(np.delete(y, 1, 0)).all()


@pytest.mark.parametrize("size", [1e-3, 1e3, -1e3])
def test_rows_far_outside_the_calibrated_range_are_right(size):
    body = "h = MatMul(x, w1) r = Relu(h) y = MatMul(r, w2)"
    model = build("(float[N,24] x) => (float[N,6] y)", body, w1=(24, 48), w2=(48, 6))
    written = Run(model, np.abs(normal(60, 24))).exported()
    assert relative_error(model, written, {"x": size * np.abs(normal(20, 24, seed=1))}) < 0.1


@pytest.mark.parametrize("norm", ["n = LayerNormalization(x, gamma)", WRITTEN_OUT])
def test_normalised_tokens_take_a_calibrated_grid_and_hold_for_longer_and_larger_inputs(norm):
    model, shape = attention(norm)
    written = Run(model, normal(60, *shape)).exported()
    assert "ReduceMax" not in ops(written)
    x = 100 * normal(3, 50, 16)
    old, new = (run(side, {"x": x})[0] - x for side in (model, written))
    assert np.linalg.norm(new - old) < 0.05 * np.linalg.norm(old)


def test_a_scale_for_each_row_where_no_norm_bounds_the_range_or_no_data_shows_it():
    unbounded, shape = attention("n = Relu(x)")
    assert ops(Run(unbounded, normal(60, *shape)).exported()).count("ReduceMax") == 3
    assert ops(Run(attention()[0], None).exported()).count("ReduceMax") == 3
