"""Rewrites a net in float32 and in a recent opset. Gradients and int8 need both."""

import copy
from collections.abc import Iterable

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ...arrays import Array, Lazy, is_float
from ..core.builder import Builder
from ..core.names import renamed
from ..core.net import Net, Node
from ..core.protos import STANDARD_DOMAINS, subgraphs

LEAST_OPSET = 17  # its ops can add into scattered places, which gradients need
_LEAST_IR_VERSION = 8  # goes with that opset
_OTHER_FLOATS = (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_RENAMED = {"Upsample": "Resize", "Scatter": "ScatterElements"}


def single(x: Array) -> Array:
    """Return a float array in float32, and any other as it is."""
    return x.astype(np.float32, copy=False) if is_float(x.dtype) else x


def lift(net: Net, outputs: Iterable[str]) -> Net:
    """Return a new net for the part of `net` that computes `outputs`. Its values keep their names.

    Computed constants and the defaults of inputs become plain initializers.
    """
    nodes = _computing(net, outputs)
    b = Builder(max(net.opset, LEAST_OPSET), "lifted")
    for node in nodes:
        _lift_node(b, node, net.opset)
    lifted = Net(_lifted_shell(net, b.opset), b.nodes, _initializers(net, nodes, b))
    lifted.inputs = net.inputs
    return lifted


def upgrade_opset(net: Net) -> Net:
    """Return a lifted copy of a whole net, in which nodes keep their keys and inputs their defaults.

    A node that becomes several leaves its key to the last. Computed constants become initializers.
    """
    nodes = _computing(net, net.outputs)
    b = Builder(max(net.opset, LEAST_OPSET), "lifted")
    upgraded = net.copy()
    upgraded.keep_only(nodes)
    for node in nodes:
        first = len(b.nodes)
        _lift_node(b, node, net.opset)
        for proto in b.nodes[first:-1]:
            upgraded.append(proto)
        upgraded.set_node(node.key, b.nodes[-1])
    upgraded.stored |= _initializers(net, nodes, b)
    for name in net.outputs:
        if name in net.derived:  # its node is gone, like that of any other constant
            upgraded.stored[name] = net.derived[name]
    upgraded.shell = _lifted_shell(net, b.opset)
    upgraded.opset = b.opset
    upgraded.keep_only(upgraded.ordered())
    return upgraded


def upgrade_types(net: Net) -> Net:
    """As `upgrade_opset`, for a net with floats of 16 bits. Its inputs, outputs and matrices keep their types.

    So a Cast stands after each such input and matrix, and before each such output.
    """
    upgraded = upgrade_opset(net)
    graph = upgraded.shell.graph
    listed_weights = net.stored.keys() - net.defaults
    inputs = [value for value in graph.input if value.name not in listed_weights]
    value_infos = [value for value in graph.value_info if value.type.tensor_type.elem_type not in _OTHER_FLOATS]
    graph.ClearField("input")
    graph.input.extend(inputs)
    graph.ClearField("value_info")
    graph.value_info.extend(value_infos)

    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)}
    inner = {name: upgraded.fresh_name(f"{name}_float") for name, type_ in types.items() if type_ in _OTHER_FLOATS}
    for node in list(upgraded.nodes.values()):
        upgraded.set_node(node.key, renamed(node.proto, inner))
    for name, inner_name in inner.items():
        if inner_name in upgraded.producer:
            upgraded.append(helper.make_node("Cast", [inner_name], [name], to=types[name]))
        else:
            upgraded.append(helper.make_node("Cast", [name], [inner_name], to=TensorProto.FLOAT))
        if net.held(name):
            upgraded.stored[name] = net.lazy(name)

    for name in [name for name in upgraded.stored if name not in inner and net.constant(name)]:
        weight = net.lazy(name)
        if weight.dtype != upgraded.stored[name].dtype and len(weight.shape) > 1:
            narrow_name = upgraded.fresh_name(f"{name}_stored")
            upgraded.stored[narrow_name] = weight
            del upgraded.stored[name]
            upgraded.append(helper.make_node("Cast", [narrow_name], [name], to=TensorProto.FLOAT))
    upgraded.keep_only(upgraded.ordered())
    return upgraded


def _computing(net: Net, outputs: Iterable[str]) -> list[Node]:
    """Return the nodes that compute `outputs` from the net's inputs and constants."""
    return net.upstream(outputs, lambda name: net.constant(name) is not None)


def _initializers(net: Net, nodes: list[Node], b: Builder) -> dict[str, Lazy]:
    """Return the constants that some nodes read, in float32, and those that lifting them has added."""
    stored = {}
    for node in nodes:
        for name in node.reads:
            value = net.held(name)
            if value:
                stored[name] = _lazy_single(value)
    return stored | {name: Lazy.of(value) for name, value in b.constants.items()}


def _lifted_shell(net: Net, opset: int) -> onnx.ModelProto:
    """Return a copy of the net's shell that imports `opset`, with its functions and sparse initializers lifted."""
    shell = copy.deepcopy(net.shell)
    for function in shell.functions:
        _lift_body(function, net.opset)
    for owner in (shell, *shell.functions):
        others = [entry for entry in owner.opset_import if entry.domain not in STANDARD_DOMAINS]
        owner.ClearField("opset_import")
        owner.opset_import.extend([*others, helper.make_opsetid("", opset)])
    for sparse in shell.graph.sparse_initializer:
        _make_single(sparse.values)
    shell.ir_version = max(shell.ir_version, _LEAST_IR_VERSION)
    return shell


def _lazy_single(value: Lazy) -> Lazy:
    if not is_float(value.dtype):
        return value
    return Lazy(value.shape, np.dtype(np.float32), lambda: single(value.read()))


def _make_single(tensor: TensorProto) -> None:
    tensor.CopyFrom(numpy_helper.from_array(single(numpy_helper.to_array(tensor)), tensor.name))


def _lift_node(b: Builder, node: Node, opset: int) -> None:
    """Add to the builder what a node of `opset` computes, in float32 and in the builder's opset."""
    proto = copy.deepcopy(node.proto)
    for graph in subgraphs(proto):
        _lift_body(graph, opset)
    for attribute in proto.attribute:
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i in _OTHER_FLOATS:
            attribute.i = TensorProto.FLOAT
        elif attribute.t.data_type in _OTHER_FLOATS:
            _make_single(attribute.t)
    if node.domain or opset >= LEAST_OPSET or any(attribute.ref_attr_name for attribute in proto.attribute):
        b.nodes.append(proto)
    else:
        _upgrade_node(b, Node(node.key, proto), opset)


def _upgrade_node(b: Builder, node: Node, opset: int) -> None:
    """Make up for the changes in an op's meaning since `opset`. The builder itself turns attributes into inputs."""
    inputs = list(node.inputs)
    attrs = dict(node.attrs)
    if node.op in ("Softmax", "LogSoftmax", "Hardmax") and opset < 13:  # they spanned all axes from `axis` on
        shape = b.Shape(inputs[0])
        rows = b.Flatten(inputs[0], axis=attrs.get("axis", 1))
        b.Reshape(b.add(node.op, rows, axis=1), shape, outputs=node.outputs)
        return
    if node.op in ("Upsample", "Resize") and opset < 11:
        inputs.insert(1, "")  # roi
        attrs["coordinate_transformation_mode"] = "asymmetric"
        attrs["nearest_mode"] = ""  # onnxruntime's old rounding
    elif node.op == "RoiAlign" and opset < 16:
        attrs["coordinate_transformation_mode"] = "output_half_pixel"
    elif node.op == "Pad" and "value" in attrs:
        attrs["constant_value"] = attrs.pop("value")
    elif node.op == "TopK" and "k" in attrs:
        attrs["k"] = [attrs["k"]]
    elif node.op == "BatchNormalization":
        attrs.pop("spatial", None)
    b.add(_RENAMED.get(node.op, node.op), *inputs, outputs=node.outputs, **attrs)


def _lift_body(body: onnx.GraphProto | onnx.FunctionProto, opset: int) -> None:
    """Lift a subgraph or a function in place."""
    first_output = body.node[0].output[0] if body.node else ""
    b = Builder(max(opset, LEAST_OPSET), f"lifted/{first_output}")
    for proto in body.node:
        _lift_node(b, Node(0, proto), opset)
    body.ClearField("node")
    body.ClearField("value_info")
    body.node.extend(b.constant_nodes() + b.nodes)
    if isinstance(body, onnx.GraphProto):
        for tensor in body.initializer:
            _make_single(tensor)
        for value in (*body.input, *body.output):
            if value.type.tensor_type.elem_type in _OTHER_FLOATS:
                value.type.tensor_type.elem_type = TensorProto.FLOAT
