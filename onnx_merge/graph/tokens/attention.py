"""Finds the parts of attention in a graph: what mixes the values, its Softmax, its keys' width, and uniform masks."""

from ..core.net import Net, Node
from ..ops import Trait, is_pointwise, op_types
from ..shapes.observed import Observed


def _is_matmul(node: Node) -> bool:
    return node.op in ("MatMul", "FusedMatMul")


def softmax_behind(net: Net, name: str) -> Node | None:
    """Return the Softmax that a value is a copy of, if any. A Where may have zeroed its masked rows."""
    node = net.source(name)
    while node and node.op in ("Identity", "Cast", "Dropout", "Reshape", "Where"):
        node = net.source(node.inputs[2 if node.op == "Where" else 0])
    return node if node and node.op == "Softmax" else None


def attentions(net: Net) -> list[Node]:
    """Return the nodes that mix values by attention weights: fused ops, and the MatMul after a Softmax."""
    return [node for node in net.nodes.values() if _mixes_values(net, node)]


def _mixes_values(net: Net, node: Node) -> bool:
    if "Attention" in node.op:
        return True
    return _is_matmul(node) and softmax_behind(net, node.inputs[0]) is not None and not net.constant(node.inputs[1])


def key_width(net: Net, seen: Observed, attention: Node) -> int | None:
    """Return the width of one head's keys in a self-attention, or None if the graph shows no axis of heads."""
    if not _is_matmul(attention):
        return seen.shape[attention.inputs[1]][-1] if seen.rank(attention.inputs[1]) == 4 else None

    scores = softmax_behind(net, attention.inputs[0])
    while scores and not _is_matmul(scores):
        scores = net.source(scores.inputs[0]) if scores.inputs else None
    if scores is None or seen.rank(scores.inputs[1]) != 4:
        return None
    key_count = seen.shape[scores.outputs[0]][-1]
    query_count = seen.shape[attention.outputs[0]][-2]
    if key_count != query_count:
        return None
    return seen.shape[scores.inputs[1]][-1 if scores.attrs.get("transB") else -2]


def is_uniform(net: Net, seen: Observed, name: str) -> bool:
    """Whether all of a value's elements are provably equal, as in the mask that exporters write for no padding."""
    if net.constant(name):
        values = net.array(name).ravel()
        return bool((values == values[:1]).all())
    node = net.source(name)
    if node is None or net.is_random(node):
        return False
    if node.op == "ConstantOfShape":
        return True
    if node.op in op_types(Trait.REGROUPS) or node.op in ("Expand", "Slice"):
        return is_uniform(net, seen, node.inputs[0])
    if node.op == "GreaterOrEqual" and seen.values(node.inputs[1]) == [0]:
        return _holds_positions(net, seen, node.inputs[0])
    return is_pointwise(node) and all(is_uniform(net, seen, read) for read in node.reads)


def _holds_positions(net: Net, seen: Observed, name: str) -> bool:
    """Whether a value is 0, 1, 2 and so on, in any shape."""
    node = net.source(name)
    while node and node.op in op_types(Trait.REGROUPS):
        node = net.source(node.inputs[0])
    if node is None or node.op != "Range":
        return False
    start, _, step = node.inputs
    return seen.values(start) == [0] and seen.values(step) == [1]
