"""An LSTM, GRU or RNN is read as two parts and written whole again, so that its input weights are a plain layer.

The parts are a MatMul with its bias, which projects the input to all gates, and the *core*: the op itself, with an
identity matrix in the place of those weights.
"""

import copy
from math import prod

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...arrays import Array, Lazy
from ..core.net import Net, Node

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
GATES_MARK = "/onnx_merge_gates"  # ends the name of the projection that a core reads
MOST_GATES = 8192  # of all units and directions; the identity has the square

# The inputs of the three ops. A row is one gate of one unit.
_DATA = 0
_WEIGHT = 1  # [directions, rows, inputs]
_RECURRENT_WEIGHT = 2  # [directions, rows, units]
_BIAS = 3  # [directions, 2 × rows]: that of the input weights, and then that of the recurrent ones
_INITIAL_STATES = (5, 6)
_PEEPHOLES = 7

# Their outputs hold only elements of their first input.
_COPYING = {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Slice", "Gather"}


def is_core(node: Node) -> bool:
    """Whether a node is the recurrent part of an op that `parted` has split."""
    return node.op in GATES and node.inputs[_DATA].endswith(GATES_MARK)


def identity(like: Array) -> Lazy:
    """Return a core's input weights `[directions, rows, directions × rows]`, for a weight `[directions, rows, any]`.

    They pick each direction's rows from the projection.
    """
    directions, rows, _ = like.shape
    dtype = like.dtype
    shape = (directions, rows, directions * rows)
    return Lazy(shape, dtype, lambda: np.eye(directions * rows, dtype=dtype).reshape(shape))


def parted(net: Net) -> Net | None:
    """Split the recurrent ops of a net that has been observed; None if it has none that can be split.

    The net that is returned has new keys, counts as loaded, and must be observed before use.
    """
    users = net.users()
    stored = dict(net.stored)
    protos = []
    originals = {}
    for node in net.nodes.values():
        if _can_split(net, node, users):
            gates = net.fresh_name(f"{node.inputs[_WEIGHT]}_") + GATES_MARK
            originals[gates] = node.proto
            protos += _split(net, node, gates, stored)
        else:
            protos.append(node.proto)
    if not originals:
        return None
    result = net.stand_in(protos, stored)
    result.recurrent = originals
    result.read_at_load |= net.read_at_load
    return result


def _can_split(net: Net, node: Node, users: dict[str, list[Node]]) -> bool:
    """Whether a node is a recurrent op in the default layout, with constant weights that no other node reads."""
    if node.domain or node.op not in GATES or node.attrs.get("layout"):
        return False
    parameters = [node.input(index) for index in (_WEIGHT, _RECURRENT_WEIGHT, _BIAS, _PEEPHOLES)]
    if not all(net.constant(name) for name in parameters if name):
        return False
    if any(len(users[node.inputs[index]]) > 1 for index in (_WEIGHT, _RECURRENT_WEIGHT)):
        return False
    return prod(net.lazy(node.inputs[_RECURRENT_WEIGHT]).shape[:2]) <= MOST_GATES


def _split(net: Net, node: Node, gates: str, stored: dict[str, Lazy]) -> list[onnx.NodeProto]:
    """Return the parts of a recurrent op, and add their constants to `stored`. The projection is named `gates`."""
    name = node.proto.name or node.inputs[_WEIGHT]
    weight = net.array(node.inputs[_WEIGHT])
    stored[f"{gates}/weight"] = Lazy.of(np.ascontiguousarray(weight.reshape(-1, weight.shape[2]).T))
    stored[f"{gates}/identity"] = identity(weight)
    product = f"{gates}/product" if node.input(_BIAS) else gates
    projection = [helper.make_node("MatMul", [node.inputs[_DATA], f"{gates}/weight"], [product], name)]

    core = copy.deepcopy(node.proto)
    core.name = f"{name}/core"
    core.input[_DATA] = gates
    core.input[_WEIGHT] = f"{gates}/identity"
    if node.input(_BIAS):
        input_bias, recurrent_bias = np.split(net.array(node.inputs[_BIAS]), 2, axis=1)
        stored[f"{gates}/bias"] = Lazy.of(input_bias.flatten())
        stored[f"{gates}/rest"] = Lazy.of(np.concatenate([0 * input_bias, recurrent_bias], axis=1))
        projection.append(helper.make_node("Add", [product, f"{gates}/bias"], [gates]))
        core.input[_BIAS] = f"{gates}/rest"
    for index in _INITIAL_STATES:
        if node.input(index) and _is_zero(net, node.inputs[index]):
            core.input[index] = ""  # the default is zero too, and fits any width
    core.output[0] = core.output[0] or f"{gates}/states"
    return [*projection, core]


def _is_zero(net: Net, name: str) -> bool:
    """Whether a value holds only zeros, even if its shape depends on the input."""
    while not net.constant(name):
        node = net.source(name)
        if node is None or node.domain:
            return False
        if node.op == "ConstantOfShape":
            return "value" not in node.attrs or not numpy_helper.to_array(node.attrs["value"]).any()
        if node.op not in _COPYING:
            return False
        name = node.inputs[0]
    return not net.array(name).any()


def joined(net: Net) -> Net:
    """Undo `parted`, with any edits. Each whole op takes the key of its core, and the projection is left unread."""
    cores = [node for node in net.nodes.values() if is_core(node) and node.inputs[_DATA] in net.recurrent]
    if not cores:
        return net
    net = net.copy()
    for core in cores:
        original = net.recurrent[core.inputs[_DATA]]
        matmul, biases = _projection(net, core)
        net.read_at_load = net.read_at_load | {*matmul.outputs}  # a new bias renames it, and it must not seem idle
        if net.origin.keys().isdisjoint([*core.inputs, *biases, matmul.inputs[1]]):
            net.set_node(core.key, original)
        else:
            net.set_node(core.key, _edited_op(net, original, core, matmul, biases))
    return net


def _projection(net: Net, core: Node) -> tuple[Node, list[str]]:
    """Return the MatMul before a core, and the names of the biases that are added to its product."""
    biases = []
    node = net.nodes[net.producer[core.inputs[_DATA]]]
    while node.op == "Add":
        biases.append(node.inputs[1])
        node = net.nodes[net.producer[node.inputs[0]]]
    return node, biases


def _edited_op(net: Net, original: onnx.NodeProto, core: Node, matmul: Node, biases: list[str]) -> onnx.NodeProto:
    """Return one op that computes what the edited parts do, and add its input weights and bias to the net."""
    directions, rows = net.lazy(core.inputs[_RECURRENT_WEIGHT]).shape[:2]
    weight = np.ascontiguousarray(net.array(matmul.inputs[1]).T).reshape(directions, rows, -1)
    proto = copy.deepcopy(core.proto)
    proto.name = original.name
    proto.output[0] = original.output[0]
    proto.input[_DATA] = matmul.inputs[0]
    proto.input[_WEIGHT] = net.add_constant(original.input[_WEIGHT], weight)
    if biases:
        if core.input(_BIAS):
            bias = net.array(core.inputs[_BIAS]).copy()
            replaces = original.input[_BIAS]
        else:
            bias = np.zeros((directions, 2 * rows))
            replaces = f"{original.input[_WEIGHT]}_bias"
        bias[:, :rows] = sum(net.array(name).reshape(directions, rows) for name in biases)
        proto.input[_BIAS : _BIAS + 1] = [net.add_constant(replaces, bias.astype(weight.dtype))]  # it may be left out
    return proto
