"""Assembles a net, and tells the initializers that a caller may override from weights that are merely listed as inputs.

In ONNX, an initializer that is also a graph input is that input's default. But some exporters list all their weights
so, and those must count as constants, or nothing could be compressed.
"""

from collections.abc import Sequence

import onnx
from onnx import helper

from ...arrays import Lazy
from ..rewrites import fusion
from .net import Net, Node
from .protos import standard_opset

_PRODUCTS = {"Gemm", "MatMul", "FusedMatMul", "Einsum"}  # either operand may be the weight
_LAYERS = _PRODUCTS | {"Conv", "ConvTranspose"}
_WEIGHTED = _LAYERS | {"Attention", "BatchNormalization", "InstanceNormalization", "LayerNormalization", "PRelu"}
_CARRYING = {"Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze"}  # may lie between a weight and its op


def assemble(shell: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], stored: dict[str, Lazy]) -> Net:
    """Return a net with its fused nodes split into their parts, and its `defaults` known."""
    opset = standard_opset(shell)
    element_types = _constant_types(nodes, stored)
    protos = []
    fused = {}
    for node in nodes:
        parts = fusion.split(node, element_types, opset)
        protos += parts
        if parts[0] is not node:
            fused[node.output[0]] = node
    net = Net(shell, protos, stored)
    net.fused = fused
    net.defaults = _overridable(net)
    return net


def _constant_types(nodes: Sequence[onnx.NodeProto], stored: dict[str, Lazy]) -> dict[str, int]:
    """Return the element type of each initializer and of each Constant node's output."""
    types: dict[str, int] = {name: helper.np_dtype_to_tensor_dtype(weight.dtype) for name, weight in stored.items()}
    for node in nodes:
        if node.op_type == "Constant":
            for attribute in node.attribute:
                types[node.output[0]] = attribute.t.data_type
    return types


def _overridable(net: Net) -> set[str]:
    """Return the initializers that are inputs in earnest: those that are listed as such, and are no parameters."""
    listed = {value.name for value in net.shell.graph.input} & net.stored.keys()
    if net.shell.ir_version < 4 or not listed:  # before version 4, every initializer had to be listed
        return set()
    users = net.users()
    overridable = {name for name in listed if not _is_parameter(net, users, name)}
    if listed == net.stored.keys() and overridable != listed:
        return set()  # the exporter listed every initializer, parameters and all
    return overridable


def _is_parameter(net: Net, users: dict[str, list[Node]], name: str) -> bool:
    """Whether every node that reads a value takes it as a weight or a bias."""

    def takes_as_parameter(node: Node) -> bool:
        if node.op in _CARRYING:
            return node.inputs[0] == name and _is_parameter(net, users, node.outputs[0])
        if node.op == "Add":
            sources = [net.source(operand) for operand in node.inputs]
            return any(source and source.op in _LAYERS for source in sources)
        weight_comes_first = node.op in _PRODUCTS and node.input(1) not in net.stored
        return node.op in _WEIGHTED and (name in node.inputs[1:] or weight_comes_first)

    return all(takes_as_parameter(node) for node in users.get(name, ()))
