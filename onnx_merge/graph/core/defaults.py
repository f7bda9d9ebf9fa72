"""Tells the initializers that a caller may override from the weights that an exporter merely listed as inputs."""

from collections.abc import Sequence

import onnx

from ...arrays import Lazy
from ..rewrites import fusion
from .net import Net, Node

_LAYERS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "FusedMatMul", "Einsum"}
_WEIGHTED = _LAYERS | {"Attention", "BatchNormalization", "InstanceNormalization", "LayerNormalization", "PRelu"}
_CARRYING = {"Identity", "Cast", "Transpose", "Reshape", "Squeeze", "Unsqueeze"}


def assemble(shell: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], stored: dict[str, Lazy]) -> Net:
    """A net with its fused nodes in parts, and its defaults known."""
    opset = next((o.version for o in shell.opset_import if o.domain in ("", "ai.onnx")), 0)
    constants = {name: onnx.helper.np_dtype_to_tensor_dtype(weight.dtype) for name, weight in stored.items()}
    constants |= {n.output[0]: a.t.data_type for n in nodes if n.op_type == "Constant" for a in n.attribute}
    parts = [(node, fusion.split(node, constants, opset)) for node in nodes]
    net = Net(shell, [part for _, found in parts for part in found], stored)
    net.fused = {node.output[0]: node for node, found in parts if found[0] is not node}
    net.defaults = overridable(net)
    return net


def overridable(net: Net) -> set[str]:
    """A listed initializer is an input, unless it is a layer's parameter or the exporter listed every one."""
    listed = {value.name for value in net.shell.graph.input} & net.stored.keys()
    if net.shell.ir_version < 4 or not listed:
        return set()
    users = net.users()

    def is_parameter(name: str) -> bool:
        return all(takes(node, name) for node in users.get(name, ()))

    def takes(node: Node, name: str) -> bool:
        if node.op in _CARRYING:
            return node.inputs[0] == name and is_parameter(node.outputs[0])
        if node.op == "Add":
            return any((source := net.source(other)) and source.op in _LAYERS for other in node.inputs)
        on_the_left = node.op in ("Gemm", "MatMul", "FusedMatMul", "Einsum") and node.input(1) not in net.stored
        return node.op in _WEIGHTED and (name in node.inputs[1:] or on_the_left)

    others = {name for name in listed if not is_parameter(name)}
    return set() if listed == net.stored.keys() != others else others
