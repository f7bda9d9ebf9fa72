"""The per-channel weights of depthwise Convs and normalisations, read and written."""

import numpy as np
import pytest
from helpers import build, normal, run, weights

from onnx_merge.graph.core.export import export
from onnx_merge.graph.layers.channels import ChannelWeights
from onnx_merge.io.load import load

X = normal(2, 4, 5, 6)


def loaded(body, opset=18, **constants):
    """Return a model from `x` to `y`, its net, and the record of the node that writes `y`."""
    model = build("(float[2,4,5,6] x) => (float[?,?,?,?] y)", body, opset, ir=10, **constants)
    net = load(model).net
    return model, net, ChannelWeights.of(net, net.source("y"))


@pytest.mark.parametrize(
    ("body", "opset", "shapes"),
    [
        ("y = Conv<group=4>(x, w, b)", 18, {"w": (4, 1, 3, 3), "b": (4,)}),
        ("y = Conv<group=4>(x, w)", 18, {"w": (8, 1, 3, 3)}),
        ("y = ConvTranspose<group=4>(x, w)", 18, {"w": (4, 2, 3, 3)}),
        ("y = BatchNormalization(x, w, b, b, v)", 18, {"w": (4,), "b": (4,), "v": 1 + normal(4) ** 2}),
        ("y = InstanceNormalization(x, w, b)", 18, {"w": (4,), "b": (4,)}),
        ("y = GroupNormalization<num_groups=2>(x, w, b)", 21, {"w": (4,), "b": (4,)}),
        ("y = LayerNormalization(x, w, b)", 18, {"w": (6,), "b": (6,)}),
        ("y = LayerNormalization(x, w)", 18, {"w": (6,)}),
    ],
)
def test_scaling_and_shifting_the_weights_does_so_to_each_output_channel(body, opset, shapes):
    model, net, channels = loaded(body, opset, **shapes)
    weight, bias = channels.read(net)
    factors = normal(len(bias), seed=7)
    shifts = normal(len(bias), seed=8)
    channels.write(net, weight * factors[:, None], bias * factors + shifts)
    before = np.moveaxis(run(model, {"x": X})[0], channels.axis, -1)
    after = np.moveaxis(run(export(net).whole(), {"x": X})[0], channels.axis, -1)
    np.testing.assert_allclose(after, before * factors + shifts, atol=1e-4)


@pytest.mark.parametrize("op", ["SkipLayerNormalization(r, r, w, b)", "SkipSimplifiedLayerNormalization(r, r, w)"])
def test_the_fused_norms_of_onnxruntime(op):
    body = f"r = Reshape(x, rows) y = com.microsoft.{op}"
    model = build("(float[2,4,5,6] x) => (float[2,4,30] y)", body, w=(30,), b=(30,), rows=[2, 4, 30])
    net = load(model).net
    channels = ChannelWeights.of(net, net.source("y"))
    weight, bias = channels.read(net)
    channels.write(net, 3 * weight, 3 * bias)
    np.testing.assert_allclose(run(export(net).whole(), {"x": X})[0], 3 * run(model, {"x": X})[0], atol=1e-4)


def test_a_norm_without_a_bias_input_refuses_one_and_stays_as_it_was():
    _, net, channels = loaded("y = RMSNormalization(x, w)", 23, w=(6,))
    weight, bias = channels.read(net)
    with pytest.raises(ValueError, match="can have no bias"):
        channels.write(net, 2 * weight, bias + 1)
    np.testing.assert_array_equal(channels.read(net)[0], weight)


def test_a_write_reaches_one_node_even_where_an_edited_constant_is_shared():
    model, net, channels = loaded("h = Conv<group=4>(x, w) y = Conv<group=4>(h, w)", w=(4, 1, 1, 1))
    weight, bias = channels.read(net)
    channels.write(net, 2 * weight, bias)
    net.rewire(net.producer["h"], 1, net.source("y").inputs[1])
    channels.write(net, 3 * weight, bias)
    written = export(net).whole()
    assert len(weights(written)) == 2
    np.testing.assert_allclose(run(written, {"x": X})[0], 6 * run(model, {"x": X})[0], rtol=1e-5)


@pytest.mark.parametrize(
    ("body", "shapes"),
    [
        ("y = Relu(x)", {}),
        ("y = ConvTranspose(x, w)", {"w": (4, 2, 3, 3)}),
        ("y = LayerNormalization<axis=2>(x, w)", {"w": (5, 6)}),
        ("b = ReduceMean<keepdims=0>(x, axes) y = Conv<group=4>(x, w, b)", {"w": (4, 1, 3, 3), "axes": [0, 2, 3]}),
    ],
)
def test_other_nodes_have_no_record(body, shapes):
    assert loaded(body, **shapes)[2] is None
