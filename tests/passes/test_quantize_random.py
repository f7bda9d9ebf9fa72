"""Int8 on random graphs and attributes, judged at the size that it was calibrated on and at others."""

import numpy as np
import onnx
import pytest
from helpers import build, normal, run, session
from hypothesis import given, settings
from hypothesis import strategies as st
from quantising import Run, kernels

from onnx_merge.io.load import load
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.probe import safe_feeds

CHANNELS = 16
SIDES = (8, 8), (9, 5), (13, 16)  # the first is the calibration's
CONSTANTS = {
    "w1": (CHANNELS, 4, 3, 3),
    "w2": (8, CHANNELS, 1, 1),
    "dense": (CHANNELS, CHANNELS, 3, 3),
    "grouped": (CHANNELS, 4, 3, 3),
    "depthwise": (CHANNELS, 1, 3, 3),
    "joining": (CHANNELS, 2 * CHANNELS, 1, 1),
    "matrix": (CHANNELS, CHANNELS),
    "bias": (CHANNELS,),
    "slopes": (CHANNELS, 1, 1),
    "scales": np.float32([1, 1, 2, 1.5]),
    "two_scales": np.float32([2, 1.5]),
    "sizes": [7, 11],
    "region": np.float32([0, 0, -0.2, 0, 1, 1, 1, 1.3]),
    "pads": [0, 0, 1, 0, 0, 0, 2, 1],
    "two_pads": [1, 0, 2, 1],
    "sides": [2, 3],
    "turned": [-1, -2],
    "ones": [1, 1],
    "ends": [99, -1],
    "back": [-1, -1],
    "far": [-99, -99],
    "low": -0.5,
    "high": 1.5,
}


def attributes(**options):
    """The text of a node's attributes. Each takes one of its options, where None leaves it out."""

    def text(chosen):
        pairs = [f"{name}={value!r}".replace("'", '"') for name, value in chosen.items() if value is not None]
        return f"<{', '.join(pairs)}>" if pairs else ""

    return st.fixed_dictionaries({name: st.sampled_from(values) for name, values in options.items()}).map(text)


def step(body, choices=None):
    """Nodes from `$in` to `$out`, with the attributes in place of `{}`. Other names with a `$` are the step's own."""
    return st.just(body) if choices is None else choices.map(body.format)


def windows(**more):
    strides = [None, [2, 2], [1, 2]]
    padded = attributes(strides=strides, pads=[None, [1, 1, 1, 1], [0, 1, 1, 0]], **more)
    more["dilations"] = [None, [1, 1]]  # onnxruntime takes no others beside auto_pad
    return padded | attributes(strides=strides, auto_pad=["SAME_UPPER", "SAME_LOWER", "VALID"], **more)


POOL = {"kernel_shape": [[2, 2], [3, 3], [3, 2]], "ceil_mode": [None, 1], "dilations": [None, [1, 1], [2, 1]]}
RESIZE = {
    "mode": [None, "linear", "cubic"],
    "coordinate_transformation_mode": [None, "asymmetric", "align_corners"],
    "nearest_mode": [None, "floor", "ceil"],
}
AXES = [[2, 3], [-1, -2]]
STEPS = st.one_of(
    step("$out = AveragePool{}($in)", windows(**POOL, count_include_pad=[None, 1])),
    step("$out = MaxPool{}($in)", windows(**POOL, storage_order=[None, 1])),
    step("$out = Conv{}($in, dense, bias)", windows(dilations=[None, [1, 2]])),
    step("$out = Conv{}($in, grouped)", windows(group=[4])),
    step("$out = Conv{}($in, depthwise, bias)", windows(group=[CHANNELS], dilations=[None, [2, 1]])),
    step("$out = ConvTranspose{}($in, dense)", attributes(strides=[None, [2, 2]])),
    step('$out = Resize{}($in, "", scales)', attributes(**RESIZE)),
    step('$out = Resize{}($in, "", two_scales)', attributes(**RESIZE, axes=AXES)),
    step('$out = Resize{}($in, "", "", sizes)', attributes(axes=AXES, keep_aspect_ratio_policy=[None, "not_larger"])),
    step(
        "$out = Resize{}($in, region, scales)",
        attributes(coordinate_transformation_mode=["tf_crop_and_resize"], extrapolation_value=[None, 1.5]),
    ),
    step("$out = Pad{}($in, pads, high)", attributes(mode=[None, "edge", "wrap"])),
    step('$out = Pad($in, two_pads, "", {})', st.sampled_from(["sides", "turned"])),
    step("$out = Slice($in, {})", st.sampled_from(["ones, ends, sides", "back, far, turned, back"])),
    step("$a, $b = Split{}($in) $out = Concat<axis=1>($b, $a)", attributes(axis=[1, -3], num_outputs=[2])),
    step("$a = Sigmoid($in) $out = Concat{}($in, $a)", attributes(axis=[2, -1])),
    step("$a = Relu($in) $b = Concat<axis=-3>($a, $in) $out = Conv($b, joining)"),
    step("$a = Conv<pads=[1,1,1,1]>($in, dense) $out = {}($a, $in)", st.sampled_from(["Add", "Sub", "Max"])),
    step(
        "$a = {} $b = Sigmoid($a) $out = Mul($in, $b)",
        st.sampled_from(["GlobalAveragePool($in)", "GlobalMaxPool($in)", "ReduceMean($in, turned)", "Identity($in)"]),
    ),
    step("$out = LeakyRelu{}($in)", attributes(alpha=[None, 0.3, -0.5])),
    step("$a = Softmax{}($in) $out = Add($a, $in)", attributes(axis=[None, 1, 2])),
    step(
        "$out = {}",
        st.sampled_from(
            ["Relu($in)", "Clip($in, low, high)", 'Clip($in, "", high)', "HardSwish($in)", "PRelu($in, slopes)"]
        ),
    ),
    step("$a = Transpose<perm=[0,2,3,1]>($in) $b = MatMul($a, matrix) $out = Transpose<perm=[0,3,2,1]>($b)"),
)


def between_convs(steps, opset=19):
    lines = ["v0 = Conv<pads=[1,1,1,1]>(x, w1, bias)"]
    for at, body in enumerate(steps):
        lines.append(body.replace("$in", f"v{at}").replace("$out", f"v{at + 1}").replace("$", f"step{at}_"))
    lines.append(f"y = Conv(v{len(steps)}, w2)")
    return build("(float[N,4,H,W] x) => (float[N,8,?,?] y)", " ".join(lines), opset, ir=10, **CONSTANTS)


def outputs_by_size(model):
    """Inputs and float outputs at each size that the model takes."""
    found = {}
    original = session(model)
    for sides in SIDES:
        x = normal(3, 4, *sides, seed=1)
        if not safe_feeds(Engine(), load(model).net, [{"x": x}]):
            continue
        try:
            found[sides] = x, original.run(None, {"x": x})[0]
        except Exception:  # a window is larger than what is left
            continue
    return found


def calibrated(model, sides):
    """On larger values than those that are judged, so that those are hardly clipped."""
    return Run(model, 1.3 * normal(24, 4, *sides)).exported()


def assert_right_at_every_size(model, expected):
    written = calibrated(model, SIDES[0])
    onnx.checker.check_model(written, full_check=True)
    assert kernels(written)["QLinearConv"] >= 2
    for sides, (x, old) in expected.items():
        (new,) = run(written, {"x": x})
        assert new.shape == old.shape
        if np.linalg.norm(new - old) >= 0.1 * np.linalg.norm(old):
            # Padding shrinks the values of a small picture, so a larger one may be clipped. A wrong kernel stays wrong.
            (refitted,) = run(calibrated(model, sides), {"x": x})
            assert np.linalg.norm(refitted - old) < 0.1 * np.linalg.norm(old)
        x[0, 0, 2, 2] = np.nan
        (broken,) = run(written, {"x": x})
        assert np.isnan(broken[0]).all()
        np.testing.assert_array_equal(broken[1:], new[1:])


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.lists(STEPS, min_size=2, max_size=4), st.sampled_from([19, 21]))
def test_random_graphs(steps, opset):
    model = between_convs(steps, opset)
    expected = outputs_by_size(model)
    if SIDES[0] in expected:
        assert_right_at_every_size(model, expected)


@pytest.mark.parametrize(
    "body",
    [
        "$out = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1, count_include_pad=1>($in)",
        "$a = Identity($in) $out = AveragePool<kernel_shape=[2,2], dilations=[1,1]>($a)",
        '$a = Tanh($in) $out = Resize<axes=[-1,-2], mode="linear">($a, "", two_scales)',
        '$out = Resize<axes=[2,3], keep_aspect_ratio_policy="not_larger">($in, "", "", sizes)',
        '$out = Pad($in, two_pads, "", sides)',
    ],
)
def test_attributes_that_integer_kernels_misread(body):
    model = between_convs([body])
    assert_right_at_every_size(model, outputs_by_size(model))
