"""Int8 on random graphs and attributes, judged at the size that it was calibrated on and at others."""

import numpy as np
import onnx
import pytest
from conv_graphs import STEPS, between_convs
from helpers import normal, run, session
from hypothesis import given, settings
from hypothesis import strategies as st
from quantising import Run, kernels

from onnx_merge.io.load import load
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.probe import safe_feeds

SIDES = (8, 8), (9, 5), (13, 16)  # the first is the calibration's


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
