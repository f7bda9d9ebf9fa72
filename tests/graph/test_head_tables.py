"""Biases with an entry for each head are cut with the heads."""

import numpy as np
import pytest
from helpers import assert_frozen, assert_lossless, build, change, weights

from onnx_merge import compress

OFFSETS = """n = Shape<start=1,end=2>(x) c = Squeeze(n, first) r = Range(zero, c, one) u = Unsqueeze(r, second)
    d = Sub(r, u) far = Abs(d) near = Min(far, two) distance = Cast<to=1>(far) square = Concat<axis=0>(n, n)"""
BIASES = {
    "gathered": "g = Gather(table, near) t = Transpose<perm=[2,0,1]>(g) bias = Unsqueeze(t, first)",
    "slopes": "l = Constant<value=float[1,4,1,1] {0.5, 0.25, 0.125, 0.06}>() bias = Mul(l, distance)",
    "sliced": "l = Slice(whole, origin, square, last) bias = Sub(l, distance)",
    "repeated": "z = Concat<axis=0>(four, square) bias = Expand(distance, z)",
    "zeros": "z = Concat<axis=0>(four, square) o = ConstantOfShape(z) bias = Add(o, distance)",
    "constant": "g = Gather(table, index) t = Transpose(g) bias = Reshape(t, window)",
}
MIXING = {
    "plain": """q = Reshape(h, heads) a = Transpose<perm=[0,2,1,3]>(q) b = Transpose<perm=[0,2,3,1]>(q) s = MatMul(a, b)
        e = Add(s, bias) p = Softmax(e) m = MatMul(p, a) f = Transpose<perm=[0,2,1,3]>(m) o1 = Reshape(f, flat)""",
    "fused": "o1 = com.microsoft.MultiHeadAttention<num_heads=4>(h, h, h, , , bias)",
}


def attention(bias, mixing="plain", tokens="T", rest="y = Identity(y1)", **extra):
    """Build attention with four heads and a `bias` on its scores. Nothing reads the second head."""
    body = f"{OFFSETS} {bias} h = MatMul(x, w1) {MIXING[mixing]} y1 = MatMul(o1, w2) {rest}"
    constants = {"first": [0], "second": [1], "origin": [0, 0], "last": [2, 3], "four": [1, 4], "window": [1, 4, 5, 5]}
    constants |= {"heads": [0, 0, 4, 2], "flat": [0, 0, 8], "index": np.arange(25) % 3}
    constants |= {"zero": np.array(0), "one": np.array(1), "two": np.array(2)}
    constants |= {"w1": (5, 8), "w2": (8, 5), "table": (3, 4), "whole": (1, 4, 40, 40)} | extra
    model = build(f"(float[N,{tokens},5] x) => (float[N,{tokens},5] y)", body, **constants)
    return change(model, "w2", np.s_[2:4], 0)


@pytest.mark.parametrize("mixing", MIXING)
@pytest.mark.parametrize("form", BIASES)
def test_a_bias_is_cut_where_it_starts(form, mixing):
    result = assert_lossless(attention(BIASES[form], mixing, 5 if form == "constant" else "T"), {"w1": 1})
    assert weights(result)["table"].shape == (3, 3 if "table" in BIASES[form] else 4)


def test_a_table_that_is_spread_ahead_of_time_narrows_with_a_refit():
    model = attention(BIASES["constant"], tokens=5)
    result = compress(model, retention=0.5, max_error=np.inf, effort="quick", samples=64)
    assert weights(result.model)["table"].shape == (3, 2)


def test_layers_that_share_a_table_keep_the_same_heads():
    rest = """h2 = MatMul(y1, w3)
        o2 = com.microsoft.MultiHeadAttention<num_heads=4>(h2, h2, h2, , , bias)
        y = MatMul(o2, w4)"""
    model = attention(BIASES["gathered"], rest=rest, w3=(5, 8), w4=(8, 5))
    model = change(model, "w4", np.s_[2:6], 0)
    model = change(model, "w2", np.s_[6:], 0)
    assert_lossless(model, {"w1": 1})


def test_a_bias_that_something_else_sums_keeps_its_heads():
    model = attention(BIASES["gathered"], rest="k = ReduceSum<keepdims=0>(g) y = Add(y1, k)")
    assert_frozen(model, "w1", "reduces across its units")


@pytest.mark.parametrize(("mixing", "reason"), [("plain", "whose width is fixed"), ("fused", "each head's scores")])
def test_a_bias_from_the_input_keeps_its_heads(mixing, reason):
    bias = "k = ReduceMax(x, tail) j = Unsqueeze(k, end) bias = Mul(j, distance)"
    assert_frozen(attention(bias, mixing, 4, tail=[2], end=[3]), "w1", reason)
