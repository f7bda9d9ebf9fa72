"""Channels are rescaled wherever that is exact, and nowhere else."""

import numpy as np
import pytest
from conv_graphs import STEPS, between_convs, step
from helpers import assert_equivalent, build, normal, run
from hypothesis import given, settings
from hypothesis import strategies as st
from transformer import encoder

from onnx_merge.graph.core.export import export
from onnx_merge.graph.units.rescaling import Rescaling
from onnx_merge.io.load import load
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.probe import observe, safe_feeds

PICTURES = {"x": normal(2, 4, 8, 8)}
PASSING = [
    "$out = Relu($in)",
    "$out = PRelu($in, slopes)",
    "$a = Add($in, slopes) $out = Relu($a)",
    "$a = Relu($in) $out = InstanceNormalization($a, bias, bias)",
    "$a = Relu($in) $out = Conv<group=16>($a, depthwise, bias)",
    "$a = Conv<pads=[1,1,1,1]>($in, dense) $b = Sub($a, $in) $out = MaxPool<kernel_shape=[2,2]>($b)",
    "$a = GlobalAveragePool($in) $b = Conv<pads=[1,1,1,1]>($a, dense) $c = Sigmoid($b) $out = Mul($c, $in)",
    "$a, $b = Split<axis=1, num_outputs=2>($in) $out = Concat<axis=1>($b, $a)",
]
BLOCKING = [
    "$out = Tanh($in)",
    "$out = Clip($in, low, high)",
    "$out = Mul($in, $in)",
    "$out = Max($in, high)",
    "$a = Sigmoid($in) $out = Mul($in, $a)",
    "$a = ReduceMean($in, sides) $b = Exp($a) $out = Add($in, $b)",
    "$out = LRN<size=3>($in)",
]


def rescaled(model, feed, fixed=()):
    """The rescaling of a model, and the model after it has divided each free set by a random number."""
    net = load(model).net
    seen, _ = observe(Engine(), net, [], feed)
    rescaling = Rescaling(net, seen, fixed, untouched=())
    edited = net.copy()
    rescaling.apply(edited, np.exp(np.random.default_rng(0).uniform(-2, 2, len(rescaling.is_free))))
    return rescaling, export(edited).whole()


@pytest.mark.parametrize("body", PASSING + BLOCKING)
def test_scales_pass_the_ops_that_keep_multiples(body):
    model = between_convs([body])
    rescaling, result = rescaled(model, PICTURES)
    assert rescaling.is_free[rescaling.sets("v1", axis=1)].all() == (body in PASSING)
    assert_equivalent(model, result, 1e-4, PICTURES)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(STEPS | st.sampled_from(PASSING + BLOCKING).flatmap(step), min_size=2, max_size=4))
def test_random_graphs_keep_their_outputs(steps):
    model = between_convs(steps)
    if not safe_feeds(Engine(), load(model).net, [PICTURES]):
        return
    try:
        run(model, PICTURES)
    except Exception:  # a window is larger than what is left
        return
    assert_equivalent(model, rescaled(model, PICTURES)[1], 1e-3, PICTURES)


def test_a_transformer_keeps_its_outputs():
    model = encoder(depth=2)
    model.opset_import[0].version = 20
    feed = {"x": normal(2, 24, 16)}
    assert_equivalent(model, rescaled(model, feed)[1], 1e-4, feed)


def test_a_fixed_value_and_a_shared_weight_stay():
    body = "a = MatMul(x, w1) b = MatMul(a, w2) c = MatMul(b, w3) d = MatMul(c, shared) y = MatMul(d, shared)"
    model = build("(float[N,6] x) => (float[N,6] y)", body, w1=(6, 6), w2=(6, 6), w3=(6, 6), shared=(6, 6))
    feed = {"x": normal(3, 6)}
    rescaling, result = rescaled(model, feed, fixed={"b"})
    assert [name for name in "abcdy" if rescaling.is_free[rescaling.sets(name, axis=-1)].any()] == ["a"]
    assert_equivalent(model, result, 1e-4, feed)
