"""Finds the parts of attention in a graph: the mixing, its weights, its keys, and masks that hide nothing."""

from ..core.net import Net, Node
from ..ops import is_pointwise
from ..shapes.observed import Observed
from .axes import REGROUPING


def is_product(node: Node) -> bool:
    return node.op in ("MatMul", "FusedMatMul")


def softmax_behind(net: Net, name: str) -> Node | None:
    """The Softmax that a value copies; a Where may have zeroed its masked rows."""
    node = net.source(name)
    while node and node.op in ("Identity", "Cast", "Dropout", "Reshape", "Where"):
        node = net.source(node.inputs[2 if node.op == "Where" else 0])
    return node if node and node.op == "Softmax" else None


def attentions(net: Net) -> list[Node]:
    """The nodes that mix values by attention weights."""
    return [
        node
        for node in net.nodes.values()
        if "Attention" in node.op
        or (is_product(node) and softmax_behind(net, node.inputs[0]) and not net.constant(node.inputs[1]))
    ]


def keys(net: Net, seen: Observed, attention: Node) -> tuple[str, list[int]] | None:
    """The earliest form of a block's keys that has an axis of heads; and its batch, head, token and size axes."""
    if not is_product(attention):
        return (attention.inputs[1], [0, 1, 2, 3]) if seen.rank(attention.inputs[1]) == 4 else None
    node = softmax_behind(net, attention.inputs[0])
    while node and not is_product(node):
        node = net.source(node.inputs[0]) if node.inputs else None
    if (
        node is None
        or seen.rank(node.inputs[1]) != 4
        or seen.shape[node.outputs[0]][-1] != seen.shape[attention.outputs[0]][-2]
    ):
        return None
    name, order = node.inputs[1], [0, 1, 2, 3] if node.attrs.get("transB") else [0, 1, 3, 2]
    while (node := net.source(name)) and len(seen.shape.get(node.input(0), ())) == 4:
        if node.op == "Transpose" and "perm" in node.attrs:
            order = [node.attrs["perm"][axis] for axis in order]
        elif node.op not in ("Mul", "Div") or max(seen.shape[node.inputs[1]], default=1) > 1:
            break
        name = node.inputs[0]
    return name, order


def is_uniform(net: Net, seen: Observed, name: str) -> bool:
    """Whether all of a value's elements are provably equal, as in the mask that exporters write for no padding."""
    if net.constant(name):
        values = net.array(name).ravel()
        return bool((values == values[:1]).all())
    if (node := net.source(name)) is None or net.is_random(node):
        return False
    if node.op in (*REGROUPING, "Expand", "Slice"):
        return is_uniform(net, seen, node.inputs[0])
    if node.op == "GreaterOrEqual" and seen.values(node.inputs[1]) == [0]:  # of positions
        source = net.source(node.inputs[0])
        while source and source.op in REGROUPING:
            source = net.source(source.inputs[0])
        return source is not None and source.op == "Range" and [*map(seen.values, source.inputs[::2])] == [[0], [1]]
    return node.op == "ConstantOfShape" or (is_pointwise(node) and all(is_uniform(net, seen, n) for n in node.reads))
