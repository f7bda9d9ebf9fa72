"""Restates a net in float32 and in an opset that can add into scattered places, which gradients need."""

import copy
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ...arrays import Array, Lazy, is_float
from ..core.builder import Builder
from ..core.net import Net, Node, subgraphs

LEAST_OPSET = 17
_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_RENAMED = {"Upsample": "Resize", "Scatter": "ScatterElements"}


def single(x: Array) -> Array:
    return x.astype(np.float32, copy=False) if is_float(x.dtype) else x


def lift(net: Net, outputs: Iterable[str]) -> Net:
    """The part of `net` that computes `outputs`. Its values keep their names."""
    nodes = net.upstream(outputs, lambda name: net.constant(name) is not None)
    b, shell = Builder(max(net.opset, LEAST_OPSET), "lifted"), copy.deepcopy(net.shell)
    for node in nodes:
        _restate(b, node, net.opset)
    for function in shell.functions:
        _restate_body(function, net.opset)
    for holder in (shell, *shell.functions):
        others = [entry for entry in holder.opset_import if entry.domain not in ("", "ai.onnx")]
        holder.ClearField("opset_import")
        holder.opset_import.extend([*others, helper.make_opsetid("", b.opset)])
    for sparse in shell.graph.sparse_initializer:
        _to_single(sparse.values)
    shell.ir_version = max(shell.ir_version, 8)
    stored = {name: _single(value) for node in nodes for name in node.reads if (value := net.held(name))}
    lifted = Net(shell, b.nodes, stored | {name: Lazy.of(value) for name, value in b.constants.items()})
    lifted.inputs = net.inputs
    return lifted


def _single(value: Lazy) -> Lazy:
    return Lazy(value.shape, np.dtype(np.float32), lambda: single(value.read())) if is_float(value.dtype) else value


def _to_single(tensor: TensorProto) -> None:
    tensor.CopyFrom(numpy_helper.from_array(single(numpy_helper.to_array(tensor)), tensor.name))


def _restate(b: Builder, node: Node, opset: int) -> None:
    """The builder turns attributes into inputs. What is left here are the changes of meaning."""
    proto, inputs = copy.deepcopy(node.proto), list(node.inputs)
    for graph in subgraphs(proto):
        _restate_body(graph, opset)
    for attribute in proto.attribute:
        if attribute.name in ("to", "dtype", "output_dtype") and attribute.i in _OTHER_FLOATS:
            attribute.i = TensorProto.FLOAT
        elif attribute.t.data_type in _OTHER_FLOATS:
            _to_single(attribute.t)
    if node.domain or opset >= LEAST_OPSET or any(a.ref_attr_name for a in proto.attribute):
        b.nodes.append(proto)
        return
    attrs = dict(Node(0, proto).attrs)
    if node.op in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:
        shape, axis = b.Shape(inputs[0]), attrs.get("axis", 1)
        b.Reshape(b.add(node.op, b.Flatten(inputs[0], axis=axis), axis=1), shape, outputs=node.outputs)
        return
    if node.op in ("Upsample", "Resize") and opset < 11:
        inputs[1:1] = [""]
        attrs |= {"coordinate_transformation_mode": "asymmetric", "nearest_mode": ""}  # onnxruntime's old rounding
    elif node.op == "RoiAlign" and opset < 16:
        attrs["coordinate_transformation_mode"] = "output_half_pixel"
    elif node.op == "Pad" and "value" in attrs:
        attrs["constant_value"] = attrs.pop("value")
    elif node.op == "TopK" and "k" in attrs:
        attrs["k"] = [attrs["k"]]
    elif node.op == "BatchNormalization":
        attrs.pop("spatial", None)
    b.add(_RENAMED.get(node.op, node.op), *inputs, outputs=node.outputs, **attrs)


def _restate_body(body: onnx.GraphProto | onnx.FunctionProto, opset: int) -> None:
    b = Builder(max(opset, LEAST_OPSET), f"lifted/{body.node[0].output[0] if body.node else ''}")
    for proto in body.node:
        _restate(b, Node(0, proto), opset)
    literals = [helper.make_node("Constant", [], [n], value=numpy_helper.from_array(x)) for n, x in b.constants.items()]
    body.ClearField("node")
    body.ClearField("value_info")
    body.node.extend(literals + b.nodes)
    if isinstance(body, onnx.GraphProto):
        for tensor in body.initializer:
            _to_single(tensor)
        for value in (*body.input, *body.output):
            if value.type.tensor_type.elem_type in _OTHER_FLOATS:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
