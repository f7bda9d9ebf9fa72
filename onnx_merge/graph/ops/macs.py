"""Counts the multiply-accumulates of a node."""

import onnx

from ..core.net import Node, nested, subgraphs
from ..shapes.observed import Observed
from . import op_of


def node_macs(seen: Observed, node: Node) -> int:
    """Multiply-accumulates of one node, at the size that the net was observed at."""
    x, y = ([seen.shape.get(name, ()) for name in (*names, "")] for names in (node.inputs, node.outputs))
    return count(node, x, y) if (count := op_of(node).macs) else 0


def holds_layers(node: onnx.NodeProto) -> bool:
    """Whether an op that multiplies lies in one of a node's subgraphs."""
    inner = (child for graph in subgraphs(node) for child in nested(graph.node))
    return any(n.op_type in ("FusedConv", "FusedGemm") or op_of(Node(0, n)).macs for n in inner)
