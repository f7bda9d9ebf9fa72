"""Channels through the ops of convolutional networks."""

import numpy as np
import pytest
from helpers import (
    GEOMETRIES,
    assert_frozen,
    assert_lossless,
    build,
    change,
    conv,
    normal,
    plant,
    random_feed,
    relative_error,
    weights,
)

from onnx_merge import compress

PADDED = "<pads=[1,1,1,1]>"
PER_CHANNEL = {"g": (8,), "b": (8,), "m": (8,), "v": np.abs(normal(8)) + 0.1, "slope": (8, 1, 1)}


def constants(model, count=3):
    """Turn the first channels into different positive constants."""
    return change(change(model, "w1", np.s_[:count], 0), "b1", np.s_[:count], np.arange(1, count + 1) / 2)


@pytest.mark.parametrize(
    "middle",
    [
        "a = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(r)",
        "a = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(r)",
        "a = LpPool<kernel_shape=[2,2]>(r)",
        "a = BatchNormalization(r, g, b, m, v)",
        "a = InstanceNormalization(r, g, b)",
        "a = PRelu(h, slope)",
        "a = Resize<mode='linear'>(r, , scales)",
        "s = Shape<end=2>(r) t = Concat<axis=0>(s, size) a = Resize(r, , , t)",
        "a = Pad<mode='reflect'>(r, pads)",
        "p = GlobalAveragePool(r) a = Mul(r, p)",
        "p = ReduceMean(r, spatial) a = Sub(r, p)",
        "p = ReduceMax(r, spatial) s = Shape(r) a = Expand(p, s)",
        "a = Slice(r, one, size1, two)",
        "a = Concat<axis=2>(r, h)",
        "a = Softmax<axis=2>(r)",
    ],
)
def test_channels_pass_through(middle):
    shapes = {"size": [5, 5], "pads": [0, 0, 1, 1, 0, 0, 1, 1], "spatial": [2, 3], "one": [1], "two": [2], "size1": [6]}
    model = conv(middle.replace("'", '"'), scales=np.float32([1, 1, 2, 2]), **PER_CHANNEL, **shapes)
    plant(model, "w1", "b1", *PER_CHANNEL)
    uneven = "Concat<axis=2>" in middle or "Softmax" in middle  # the constant is then kept, to be safe
    assert_lossless(change(model, "w2", np.s_[:, 6], 0), {"w1": 2 if uneven else 3}, 1e-4)


@pytest.mark.parametrize(
    ("middle", "attributes"),
    [
        ("a = Identity(r)", PADDED),
        ("a = Identity(r)", '<auto_pad="SAME_LOWER", strides=[2,2]>'),
        ("a = Identity(r)", "<pads=[0,2,1,0], dilations=[2,1]>"),
        ("a = Pad(r, pads)", ""),
        ("a = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(r)", ""),
    ],
)
@pytest.mark.parametrize("side", [7, 12])
def test_one_constant_channel_carries_the_others_at_a_border(middle, attributes, side):
    model = constants(conv(middle, attributes, "H,W", pads=[0, 0, 1, 1, 0, 0, 1, 1]))
    assert_lossless(model, {"w1": 2}, options={"input_shape": (1, 3, 8, 8)}, H=side, W=side + 1)


def test_a_zero_channel_needs_no_carrier():
    assert_lossless(change(constants(conv(attributes=PADDED)), "b1", np.s_[:3], -1), {"w1": 3})


def test_constants_differ_after_padding_and_a_curve():
    model = conv("p = Pad(r, pads) a = Sigmoid(p)", pads=[0, 0, 1, 1, 0, 0, 1, 1])
    assert_lossless(constants(model), {})


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_any_rank_and_transposition(rank, op):
    size = (2,) * rank
    strides = [2] * rank
    transposed = op == "ConvTranspose"
    body = f"h = {op}<strides={strides}>(x, w1, b1) a = Relu(h) y = {op}(a, w2)"
    w1, w2 = ((3, 8), (8, 2)) if transposed else ((8, 3), (2, 8))
    signature = f"(float[N,3{',6' * rank}] x) => (float[N,2{',?' * rank}] y)"
    model = plant(build(signature, body, w1=w1 + size, b1=(8,), w2=w2 + size), "w1", "b1", axis=int(transposed))
    assert_lossless(model, {"w1": 1 if transposed else 2})


@pytest.mark.parametrize(("pads", "gone"), [(0, 3), (1, 2)])
@pytest.mark.parametrize("multiplier", [1, 2])
def test_depthwise_hands_channels_on(pads, gone, multiplier):
    shapes = {"wd": (8 * multiplier, 1, 3, 3), "bd": (8 * multiplier,), "w2": (4, 8 * multiplier, 1, 1)}
    model = constants(conv(f"a = Conv<group=8, pads={[pads] * 4}>(r, wd, bd)", **shapes), 2)
    change(model, "b1", 1, -1)  # zero after the Relu, so padding makes no difference to it
    change(model, "wd", np.s_[7 * multiplier :], 0)
    assert weights(assert_lossless(model, {"w1": gone}))["wd"].shape[0] == (8 - gone) * multiplier


def test_grouped_conv_keeps_equal_widths():
    model = conv(attributes="<group=2>", w2=(4, 4, 3, 3))
    assert_lossless(change(model, "w1", [0, 1], 0), {})
    assert weights(assert_lossless(change(model, "w1", 7, 0), {"w1": 2}))["w2"].shape == (4, 3, 3, 3)


def test_duplicates_in_different_conv_groups_stay():
    model = conv(attributes="<group=2>", w2=(4, 4, 3, 3))
    for name in ("w1", "b1"):
        change(model, name, np.s_[4:], lambda w: w[:4])
    assert_lossless(model, {})


@pytest.mark.parametrize("layout", ["t = Identity(r)", "t = Transpose<perm=[0,2,3,1]>(r)"])
@pytest.mark.parametrize(
    "flatten",
    [
        "f = Flatten(t)",
        "f = Reshape(t, literal)",
        "f = Reshape(t, copied)",
        "s = Shape<end=1>(t) c = Concat<axis=0>(s, width) f = Reshape(t, c)",
        "s = Shape<start=1>(t) p = ReduceProd(s) c = Concat<axis=0>(minus, p) f = Reshape(t, c)",
        "s = Shape<end=1>(t) c = Concat<axis=0>(s, width) d = Abs(c) f = Reshape(t, d)",
    ],
)
def test_flatten(layout, flatten):
    body = f"h = Conv(x, w1, b1) r = Relu(h) {layout} {flatten} y = Gemm(f, w2)"
    shapes = {"literal": [-1, 48], "copied": [0, -1], "width": [48], "minus": [-1]}
    model = build("(float[N,3,4,5] x) => (float[N,2] y)", body, w1=(8, 3, 3, 3), b1=(8,), w2=(48, 2), **shapes)
    assert_lossless(plant(model, "w1", "b1"), {"w1": 2})


def test_a_width_read_from_a_shape_keeps_its_value():
    middle = "s = Shape(r) n = Gather(s, one) f = Cast<to=1>(n) a = Div(r, f)"
    assert_lossless(plant(conv(middle, one=[1]), "w1", "b1"), {"w1": 1})


def test_residual_units_must_be_dead_in_every_producer():
    model = conv("k = Conv(x, w3, b3) a = Add(r, k)", w3=(8, 3, 1, 1), b3=(8,))
    assert_lossless(plant(model, "w1", "b1"), {})
    assert_lossless(plant(model, "w3", "b3"), {"w1": 2})


def test_squeeze_and_excite():
    middle = "p = GlobalAveragePool(r) s = Conv(p, w3) t = Relu(s) e = Conv(t, w4) g = Sigmoid(e) a = Mul(r, g)"
    model = conv(middle, w3=(4, 8, 1, 1), w4=(8, 4, 1, 1))
    change(change(change(model, "w1", 0, 0), "b1", 0, -1), "w3", 1, 0)
    assert_lossless(model, {"w1": 1, "w3": 1})


def test_concat_with_itself():
    assert_lossless(plant(conv("a = Concat<axis=1>(r, h, r)", w2=(4, 24, 1, 1)), "w1", "b1"), {"w1": 2})


@pytest.mark.parametrize(
    ("halves", "opset"),
    [
        ("p, q = Split<axis=1, split=[4,4]>(r)", 11),
        ("p, q = Split<axis=1>(r)", 13),
        ("p, q = Split<axis=1, num_outputs=2>(r)", 18),
        ("p = Slice<axes=[1], starts=[0], ends=[4]>(r) q = Slice<axes=[1], starts=[-4], ends=[99]>(r)", 9),
        ("s = Shape(r) n = Gather(s, one) m = Div(n, two) p = Slice(r, zero, m, one) q = Slice(r, m, n, one)", 13),
    ],
)
def test_c2f_block(halves, opset):
    middle = f"{halves} k = Conv(q, w3) e = Add(q, k) a = Concat<axis=1>(p, q, e)"
    model = conv(middle, opset=opset, w3=(4, 4, 1, 1), w2=(4, 12, 1, 1), zero=[0], one=[1], two=[2])
    change(change(plant(model, "w1", "b1"), "w1", 7, 0), "w3", 3, 0)
    assert_lossless(model, {"w1": 2, "w1#2": 1})


def test_fused_ops_stay_fused():
    body = """h = com.microsoft.FusedConv<activation="Clip", activation_params=[0.0, 6.0]>(x, w1, b1)
        k = com.microsoft.FusedConv<activation="Relu">(h, w2, , x) f = Flatten(k)
        a = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.1, transB=1>(f, w3, b3)
        y = Gemm(a, w4)"""
    shapes = {"w1": (8, 3, 1, 1), "b1": (8,), "w2": (3, 8, 1, 1), "w3": (6, 12), "b3": (6,), "w4": (6, 2)}
    model = plant(plant(build("(float[N,3,2,2] x) => (float[N,2] y)", body, **shapes), "w1", "b1"), "w3", "b3")
    result = assert_lossless(model, {"w1": 2, "w3": 2})
    assert [node.op_type for node in result.graph.node] == [node.op_type for node in model.graph.node]


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        ("s = Reshape(r, apart) t = Transpose<perm=[0,2,1,3,4]>(s) a = Reshape(t, whole)", "channel shuffle"),
        ("d = DepthToSpace<blocksize=2>(r) a = SpaceToDepth<blocksize=2>(d)", "DepthToSpace"),
        ("a = LRN<size=3>(r)", "LRN"),
        ("a = Pad(r, pads)", "adds channels"),
        ("a, i = MaxPool<kernel_shape=[2,2]>(r)", "indices"),
        ("a = Slice(r, last, first, one, last)", "reversed"),
    ],
)
def test_a_frozen_group_leaves_the_others_free(middle, reason):
    body = f"h = Conv(x, w1, b1) r = Relu(h) {middle} k = Conv(a, w2, b2) c = Relu(k) y = Conv(c, w3)"
    shapes = {"apart": [0, 2, 4, 4, 4], "whole": [0, 8, 4, 4], "pads": [0, 1, 0, 0, 0, -1, 0, 0], "last": [-1]}
    shapes |= {"first": [-99], "one": [1], "w1": (8, 3, 1, 1), "b1": (8,), "w2": (6, 8, 1, 1), "b2": (6,)}
    model = build("(float[N,3,4,4] x) => (float[N,2,?,?] y)", body, opset=21, ir=10, w3=(2, 6, 1, 1), **shapes)
    result = assert_frozen(plant(plant(model, "w1", "b1"), "w2", "b2"), "w1", reason)
    assert result.report.groups[1].width_after == 4


@pytest.mark.parametrize(("op", "attributes", "groups"), GEOMETRIES)
def test_refit_recovers_channels_that_are_mixes_of_others(op, attributes, groups):
    """Eight linear channels of three inputs have rank three, so the right patches make the refit nearly exact."""
    w2 = (4, 8 // groups, 3, 3) if op == "Conv" else (8, 4 // groups, 3, 3)
    body = f"h = Conv(x, w1) y = {op}<{attributes}>(h, w2)"
    model = build("(float[N,3,8,8] x) => (float[N,4,?,?] y)", body, w1=(8, 3, 1, 1), w2=w2)
    result = compress(model, retention=0.75, data=normal(64, 3, 8, 8))
    assert result.report.groups[0].width_after == 6
    assert relative_error(model, result.model, random_feed(model)) < 0.03
