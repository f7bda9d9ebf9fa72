"""Nothing that follows an input's size, or its default, passes for a constant."""

import numpy as np
import onnx
import pytest
from helpers import assert_equivalent, assert_lossless, build, conv, dense, normal, plant, random_feed
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_merge import ModelError, compress
from onnx_merge.graph.shapes.observed import Observed

CROP = "{o}c = Slice({i}, zeros, limit, axes)"
STEPS = [  # each maps {i} to {o}
    "{o}s = Shape<start=2>({i}) {o}n = Neg({o}s) {o}m = Mod({o}n, eight) {o}p = Concat<axis=0>(six, {o}m) "
    "{o} = Pad({i}, {o}p)",
    CROP + " {o} = ReduceSum({o}c, axes)",
    CROP + " {o}t = Shape<start=1>({o}c) {o}s = Concat<axis=0>(rest, {o}t) {o} = Reshape({o}c, {o}s)",
    "{o}s = Shape<start=2, end=3>({i}) {o}m = Min({o}s, eight) {o}f = Cast<to=1>({o}m) {o} = Div({i}, {o}f)",
    "{o}s = Shape<start=2>(x) {o}m = Min({o}s, limit) {o}p = GlobalMaxPool({i}) {o}e = Expand({o}p, ones) "
    "{o}t = Concat<axis=0>(ones, {o}m) {o}w = Expand({o}e, {o}t) {o} = ReduceSum({o}w, axes)",
    "{o}s = Shape<start=2>({i}) {o}d = Div({o}s, large) {o}p = Concat<axis=0>(six, {o}d) {o} = Pad({i}, {o}p)",
    "{o} = Tanh({i})",
]
NUMBERS = {"zeros": [0, 0], "ones": [1, 1], "limit": [64, 64], "axes": [2, 3], "eight": [8], "six": [0] * 6}
NUMBERS |= {"rest": [-1], "large": [400]}


def sized(steps):
    """Build a CNN for any image size, with redundant channels and a chain of `STEPS` between its layers."""
    names = ["r", *(f"v{n}" for n in range(len(steps) - 1)), "a"]
    body = " ".join(step.format(i=i, o=o) for step, i, o in zip(steps, names, names[1:]))
    return plant(conv(body, sides="H,W", w2=(4, 8, 1, 1), **NUMBERS), "w1", "b1")


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=3))
def test_lossless_results_hold_at_every_size(steps):
    model = sized(steps)
    result = compress(model, data=normal(4, 3, 64, 64), round_to=1)
    assert result.report.groups[0].width_after < 8
    for n, h, w in ((1, 5, 7), (3, 37, 50), (1, 403, 9)):
        assert_equivalent(model, result.model, 1e-4, N=n, H=h, W=w)


def test_the_last_check_catches_a_wrong_constant(monkeypatch):
    monkeypatch.setattr(Observed, "entry", lambda seen, name, at: int(seen.small[name][at]))
    with pytest.raises(ModelError, match="changed the output 'y' on inputs of shape"):
        compress(sized(STEPS[:1]), data=normal(4, 3, 16, 16), round_to=1)


def test_a_reshape_that_moves_channels_into_the_batch_at_other_sizes():
    model = plant(conv("a = Reshape(r, to)", sides="H,W", to=[-1, 8, 3, 3]), "w1", "b1")
    result = compress(model, data=normal(4, 3, 3, 3))
    assert "depends on the input's size" in result.report.groups[0].left_alone
    assert_equivalent(model, result.model, H=6, W=9)


def test_a_width_is_proved_through_an_expand_as_torch_exports_it():
    body = """n = Shape<end=1>(x) s = Concat<axis=0>(n, rest) m = Equal(s, rest) t = Where(m, one, s)
        e = Expand(h, t) to = Concat<axis=0>(n, rest) f = Reshape(e, to) a = Slice(f, none, all, one)"""
    assert_lossless(plant(dense(body, rest=[-1], one=[1], none=[0], all=[8]), "w1", "b1"), {"w1": 2})


def listing(model, *names):
    """List some initializers among the graph's inputs too, and plant redundant units."""
    for tensor in model.graph.initializer:
        if tensor.name in names:
            model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    return plant(model, "w1", "b1")


@pytest.mark.parametrize("gain", [np.ones(1, np.float32), np.float32([1, 1, 1, 0, 1, 0, 1, 1])])
def test_a_default_may_be_overridden(gain):
    model = listing(dense("r = Sigmoid(h) a = Mul(r, gain)", gain=gain), "gain", "w1")
    assert_equivalent(model, compress(model).model, feed=random_feed(model) | {"gain": normal(len(gain))})
    if len(gain) == 1:
        result = compress(model, retention=0.5, max_error=np.inf)
        assert "gain" in [value.name for value in result.model.graph.input]


@pytest.mark.parametrize("names", ["w1 b1", "w1 b1 w2 b2 gain"])
def test_listed_weights_narrow(names):
    model = dense("r = Sigmoid(h) a = Mul(r, gain)", gain=np.ones(8, np.float32))
    assert_lossless(listing(model, *names.split()), {"w1": 2})


def test_a_listed_bias_of_a_matmul_narrows():
    body = "m = MatMul(x, w1) h = Add(m, b1) a = Relu(h) y = MatMul(a, w2)"
    model = build("(float[N,8] x, float[8] b1) => (float[N,3] y)", body, w1=(8, 8), b1=(8,), w2=(8, 3))
    assert_lossless(plant(model, "w1", "b1", axis=1), {"w1": 2})
