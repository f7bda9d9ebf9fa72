"""An LSTM, GRU or RNN is read as two parts and written whole again, so that its input weights are a plain layer.

The parts are a MatMul with its bias, and the op itself with an identity in the place of those weights: the *core*.
"""

import copy
from math import prod

import numpy as np
import onnx
from onnx import helper

from ...arrays import Array, Lazy
from ..core.net import Net, Node

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
MARK = "/onnx_merge_gates"
MOST_GATES = 8192  # of all units and directions; the identity has the square
_SPREADING = {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Gather"}


def is_core(node: Node) -> bool:
    return node.op in GATES and node.inputs[0].endswith(MARK)


def identity(like: Array) -> Lazy:
    """It takes each direction's gates from the product with a weight `[directions, gates, any]`."""
    (directions, rows, _), dtype = like.shape, like.dtype
    shape = (directions, rows, directions * rows)
    return Lazy(shape, dtype, lambda: np.eye(directions * rows, dtype=dtype).reshape(shape))


def parted(net: Net) -> Net | None:
    """A net that stands in for the loaded one, whose constants must be known; None if it has no such op."""
    users, stored, protos, wholes = net.users(), dict(net.stored), list[onnx.NodeProto](), {}
    for node in net.nodes.values():
        if node.domain or node.op not in GATES or not _is_plain(net, node, users):
            protos.append(node.proto)
            continue
        weight, gates = net.array(node.inputs[1]), net.fresh_name(f"{node.inputs[1]}_") + MARK
        wholes[gates], core, product = node.proto, copy.deepcopy(node.proto), f"{gates}/product"
        stored[f"{gates}/weight"] = Lazy.of(np.ascontiguousarray(weight.reshape(-1, weight.shape[2]).T))
        stored[f"{gates}/identity"] = identity(weight)
        name, product = node.proto.name or node.inputs[1], product if node.input(3) else gates
        protos.append(helper.make_node("MatMul", [node.inputs[0], f"{gates}/weight"], [product], name))
        core.name, core.input[:2] = f"{name}/core", (gates, f"{gates}/identity")
        if node.input(3):
            own, rest = np.split(net.array(node.inputs[3]), 2, 1)
            stored[f"{gates}/bias"] = Lazy.of(own.flatten())
            stored[f"{gates}/rest"] = Lazy.of(np.concatenate([0 * own, rest], 1))
            protos.append(helper.make_node("Add", [product, f"{gates}/bias"], [gates]))
            core.input[3] = f"{gates}/rest"
        for index in (index for index in (5, 6) if node.input(index) and _is_zero(net, node.inputs[index])):
            core.input[index] = ""
        core.output[0] = core.output[0] or f"{gates}/states"
        protos.append(core)
    if not wholes:
        return None
    result = net.stand_in(protos, stored)
    result.recurrent = wholes
    result.read_at_load |= net.read_at_load
    return result


def _is_plain(net: Net, node: Node, users: dict[str, list[Node]]) -> bool:
    constant = all(net.constant(node.inputs[index]) for index in (1, 2, 3, 7) if node.input(index))
    own = all(len(users[name]) == 1 for name in node.inputs[1:3])
    return constant and own and not node.attrs.get("layout") and prod(net.array(node.inputs[2]).shape[:2]) <= MOST_GATES


def _is_zero(net: Net, name: str) -> bool:
    while not net.constant(name) and (node := net.source(name)) and not node.domain:
        if node.op == "ConstantOfShape":
            return "value" not in node.attrs or not onnx.numpy_helper.to_array(node.attrs["value"]).any()
        if node.op not in _SPREADING:
            break
        name = node.inputs[0]
    return bool(net.constant(name)) and not net.array(name).any()


def joined(net: Net) -> Net:
    """Undo `parted`, with any edits."""
    if not (cores := [node for node in net.nodes.values() if is_core(node) and node.inputs[0] in net.recurrent]):
        return net
    net = net.copy()
    for core in cores:
        whole, product, shift = net.recurrent[core.inputs[0]], net.nodes[net.producer[core.inputs[0]]], []
        while product.op == "Add":
            shift.append(product.inputs[1])
            product = net.nodes[net.producer[product.inputs[0]]]
        net.read_at_load = net.read_at_load | {*product.outputs}  # a new bias renames it, and it must not seem idle
        if net.origin.keys().isdisjoint([*core.inputs, *shift, product.inputs[1]]):
            net.set_node(core.key, whole)
            continue
        proto, shape = copy.deepcopy(core.proto), net.array(core.inputs[2]).shape[:2]
        weight = np.ascontiguousarray(net.array(product.inputs[1]).T).reshape(*shape, -1)
        proto.input[:2] = product.inputs[0], net.add_constant(whole.input[1], weight)
        if shift:
            bias: Array = net.array(core.inputs[3]).copy() if core.input(3) else np.zeros((shape[0], 2 * shape[1]))
            bias[:, : shape[1]] = sum(net.array(name).reshape(shape) for name in shift)
            name = whole.input[3] if core.input(3) else f"{whole.input[1]}_bias"
            proto.input[3:4] = [net.add_constant(name, bias.astype(weight.dtype))]
        proto.name, proto.output[0] = whole.name, whole.output[0]
        net.set_node(core.key, proto)
    return net
