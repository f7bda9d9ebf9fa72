"""Einsum, FusedMatMul, 1-D weights, CastLike, and Squeeze without axes."""

import numpy as np
import pytest
from helpers import assert_frozen, assert_lossless, build, change, conv, dense, plant, random_feed, run

from onnx_merge import compress

FUSED = "com.microsoft.FusedMatMul"


def ops(model):
    return [node.op_type for node in model.graph.node]


def einsum(equation, *operands):
    return f'Einsum<equation="{equation}">({", ".join(operands)})'


def pair(first, second, w1, w2, rank=3, **extra):
    """Build two layers, given as expressions, with a Sigmoid between them. The output has `rank` axes."""
    body = f"h = {first} a = Sigmoid(h) y = {second}"
    return build(f"(float[N,4,5] x) => (float[{','.join('?' * rank)}] y)", body, w1=w1, w2=w2, **extra)


@pytest.mark.parametrize(
    ("first", "second", "w1", "axis", "w2"),
    [
        (einsum("...c,cd->...d", "x", "w1"), einsum("ed, abd -> abe", "w2", "a"), (5, 8), 1, (3, 8)),
        (einsum("abc,db->adc", "x", "w1"), einsum("abc,bz", "a", "w2"), (8, 4), 0, (8, 3)),
        (f"{FUSED}<alpha=1.5,transB=1>(x, w1)", f"{FUSED}<alpha=0.5>(a, w2)", (8, 5), 0, (8, 3)),
        (f"{FUSED}<transA=1>(w1, x)", f"{FUSED}<transA=1,alpha=2.0>(a, w2)", (4, 8), 1, (8, 3)),
    ],
)
def test_a_product_with_a_matrix_is_a_layer_and_stays_as_it_was_spelt(first, second, w1, axis, w2):
    model = plant(pair(first, second, w1, w2), "w1", axis=axis)
    assert ops(assert_lossless(model, {"w1": 2})) == [*ops(model), "Add"]


@pytest.mark.parametrize(
    ("first", "second", "w1", "axis", "w2", "rank"),
    [
        (einsum("abc,cd->bad", "x", "w1"), einsum("bad,de->abe", "a", "w2"), (5, 8), 1, (8, 3), 3),
        (einsum("abc,dbc->ad", "x", "w1"), einsum("ad,edf->afe", "a", "w2"), (8, 4, 5), 0, (2, 8, 3), 3),
        ("MatMul(x, w1)", "MatMul(a, w2)", (5, 8), 1, (8,), 2),
        ("MatMul(w1, x)", "MatMul(w2, a)", (8, 4), 0, (8,), 2),
        ("MatMul(x, w1)", f"{FUSED}<alpha=0.5>(a, w2)", (5, 8), 1, (8,), 2),
    ],
)
def test_other_weights_are_layers_too(first, second, w1, axis, w2, rank):
    model = pair(first, second, w1, w2, rank)
    assert compress(model).model.graph.node == model.graph.node
    assert_lossless(plant(model, "w1", axis=axis), {"w1": 2})


def test_attention_with_three_axis_weights():
    body = """q = Einsum<equation="btc,hcd->bhtd">(x, wq)
        k = Einsum<equation="btc,hcd->bhtd">(x, wk)
        v = Einsum<equation="btc,hcd->bhtd">(x, wv)
        r = Einsum<equation="bhtd,hde->bhte">(q, own)
        s = Einsum<equation="...id,...jd">(r, k)
        p = Softmax(s)
        m = Einsum<equation="bhij,bhjd->bihd">(p, v)
        y = Einsum<equation="bihd,dhc->bic">(m, wo)"""
    shapes = dict.fromkeys(("wq", "wk", "wv"), (4, 5, 3)) | {"wo": (3, 4, 5), "own": (4, 3, 3)}
    model = change(build("(float[N,T,5] x) => (float[N,T,5] y)", body, **shapes), "wo", np.s_[:, 1], 0)
    assert_lossless(model, {"wq": 1})


def test_fused_matmul_with_turned_batch_axes_passes_heads():
    body = f"""h = MatMul(x, w1) q = Reshape(h, heads) s = {FUSED}<transBatchA=1,transBatchB=1,transB=1>(q, q)
        p = Softmax(s) m = {FUSED}<transBatchB=1>(p, q) t = Transpose<perm=[1,0,2]>(m) a = Flatten(t)
        y = MatMul(a, w2)"""
    model = build("(float[6,5] x) => (float[6,3] y)", body, w1=(5, 8), w2=(8, 3), heads=[6, 4, 2])
    assert_lossless(change(model, "w2", np.s_[2:4], 0), {"w1": 1})


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (f"s = {einsum('nd,md->nm', 'h', 'h')} a = MatMul(s, h)", "sums over its units"),
        (f"s = {FUSED}<transB=1>(h, h) a = MatMul(s, h)", "sums over its units"),
        (f"a = {einsum('nd,dd->nd', 'h', 'm')}", "diagonal"),
        (f"a = {einsum('nd,ne,de->nd', 'h', 'h', 'm')}", "no constant float matrix"),
    ],
)
def test_refused_products(middle, reason):
    assert_frozen(dense(middle, m=(8, 8)), "w1", reason)


def test_cast_like():
    body = """h = MatMul(x, w1) b = CastLike(b1, h) z = Add(h, b) c = CastLike(half, z) m = Mul(z, c) a = Relu(m)
        w = CastLike(w2, a) y = MatMul(a, w)"""
    model = build("(float[N,5] x) => (float[N,3] y)", body, w1=(5, 8), b1=(8,), w2=(8, 3), half=0.5)
    assert compress(model).model.graph.node == model.graph.node
    assert "CastLike" in ops(assert_lossless(plant(model, "w1", "b1", axis=1), {"w1": 2}))


@pytest.mark.parametrize(("batch", "opset"), [("N", 18), ("2", 9)])
def test_squeeze_without_axes_keeps_the_last_channel_an_axis(batch, opset):
    body = "h = Conv(x, w1) p = GlobalMaxPool(h) a = Squeeze(p) y = MatMul(a, w2)"
    model = build(f"(float[{batch},3,4,4] x) => (float[] y)", body, opset, w1=(8, 3, 2, 2), w2=(8, 3))
    result = compress(change(model, "w2", np.s_[1:], 0))
    assert result.report.groups[0].width_after == 1
    for size in (1, 3):
        feed = random_feed(model, N=size)
        np.testing.assert_allclose(run(result.model, feed), run(model, feed), atol=1e-5, strict=True)


def test_cast_like_does_not_keep_the_weight_that_lends_its_type():
    model = plant(dense("r = Relu(h) a = CastLike(r, w2)"), "w1", "b1")
    assert len(assert_lossless(model, {"w1": 2}).graph.initializer) == 4


def test_squeeze_without_axes_before_axes_that_vary():
    model = conv("u = Unsqueeze(r, one) s = Squeeze(u) k = Shape(r) a = Reshape(s, k)", sides="H,W", one=[1])
    assert_frozen(model, "w1", "depends on the input's size")
