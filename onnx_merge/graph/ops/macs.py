"""Counts the multiply-accumulates (MACs) of a node."""

from collections.abc import Callable

import onnx

from ..core.net import Node
from ..core.protos import nested, subgraphs
from ..shapes.observed import Observed
from .table import op_of
from .tape import Shape


def node_macs(seen: Observed, node: Node) -> int:
    """Count the MACs of one node, at the size that the net was observed at."""
    return macs_at_shapes(node, lambda name: seen.shape.get(name, ()))


def macs_at_shapes(node: Node, shape_of: Callable[[str], Shape]) -> int:
    """Count the MACs of one node, given a function from a value's name to its shape, or to `()` if it has none."""
    rule = op_of(node).macs
    if rule is None:
        return 0
    return rule(node, [*map(shape_of, node.inputs), ()], [*map(shape_of, node.outputs), ()])


def holds_layers(node: onnx.NodeProto) -> bool:
    """Whether an op that has MACs lies in one of a node's subgraphs."""
    for graph in subgraphs(node):
        for inner in nested(graph.node):
            if inner.op_type in ("FusedConv", "FusedGemm") or op_of(Node(0, inner)).macs:
                return True
    return False
