"""Mistakes that have broken other graph optimisers."""

import copy

import numpy as np
import onnx
from helpers import assert_frozen, assert_lossless, build, change, conv, dense, plant, weights

from onnx_merge import compress


def test_a_one_channel_conv_is_not_depthwise():
    body = "g = Conv(x, w0) h = Conv(g, w1, b1) a = Relu(h) y = Conv(a, w2)"
    model = build(
        "(float[N,1,8,8] x) => (float[N,1,?,?] y)", body, w0=(1, 1, 3, 3), w1=(8, 1, 3, 3), b1=(8,), w2=(1, 8, 1, 1)
    )
    assert_lossless(plant(model, "w1", "b1"), {"w1": 2})


def test_a_shape_shared_by_two_reshapes():
    body = """p = Conv(x, w1, b1) q = Conv(x, w3) f = Reshape(p, shape) g = Reshape(q, shape)
        a = Relu(f) b = Relu(g) y = Gemm(a, w2) z = Gemm(b, w4)"""
    shapes = {"w1": (8, 3, 1, 1), "b1": (8,), "w3": (8, 3, 1, 1), "w2": (32, 2), "w4": (32, 2), "shape": [-1, 32]}
    model = build("(float[N,3,2,2] x) => (float[N,2] y, float[N,2] z)", body, **shapes)
    assert weights(assert_lossless(plant(model, "w1", "b1"), {"w1": 2}))["shape"].tolist() == [-1, 32]


def test_value_info_follows_the_new_widths():
    model = onnx.shape_inference.infer_shapes(plant(conv(), "w1", "b1"))
    result = assert_lossless(model, {"w1": 2})
    assert {v.name: v.type.tensor_type.shape.dim[1].dim_value for v in result.graph.value_info} == dict.fromkeys(
        "hra", 6
    )


def test_value_info_that_was_stale_already():
    model = plant(dense(), "w1", "b1")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("h", onnx.TensorProto.FLOAT, ["N", 99]))
    assert weights(compress(model).model)["w1"].shape == (6, 5)


def test_a_dimension_stored_as_minus_one():
    model = plant(dense(), "w1", "b1")
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = -1
    assert assert_lossless(model, {"w1": 2}).graph.input == model.graph.input


def test_a_hidden_value_that_is_an_output():
    model = plant(dense(), "w1", "b1")
    model.graph.output.append(onnx.helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, ["N", 8]))
    assert_frozen(model, "w1", "graph output 'a'")


def test_annotations_and_idle_parts_stay_and_the_input_is_not_changed():
    model = plant(dense("a = Relu(h) idle = Neg(x)", spare=(4,)), "w1", "b1")
    model.doc_string = "model"
    model.graph.doc_string = "graph"
    model.producer_name = "me"
    model.model_version = 7
    for part in (model, model.graph, *model.graph.node, *model.graph.initializer):
        part.metadata_props.add(key="k", value="v")
        part.doc_string = part.doc_string or "doc"
    before = copy.deepcopy(model)
    result = assert_lossless(model, {"w1": 2})
    assert model == before
    for tensor in (*result.graph.initializer, *before.graph.initializer):
        tensor.ClearField("raw_data")
        tensor.ClearField("dims")
    for each in (result, before):
        each.graph.initializer.sort(key=lambda tensor: tensor.name)
    assert result == before


def test_nodes_out_of_order():
    model = plant(dense(), "w1", "b1")
    model.graph.node.reverse()
    assert_lossless(model, {"w1": 2})


def test_a_fold_that_would_overflow_float16_is_left_out():
    model = plant(dense(dtype=np.float16), "w1", "b1")
    for name in ("w1", "b1"):
        change(model, name, np.s_[1:3], lambda w: w[1:3] / 64)
    assert_lossless(change(model, "w2", np.s_[:, 1:3], 5e4), {}, 1e-2)
