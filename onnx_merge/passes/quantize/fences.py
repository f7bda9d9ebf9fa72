"""Keeps onnxruntime's optimiser from drawing float nodes into the int8 part of a model as it loads it."""

from string import ascii_lowercase

import numpy as np

from ...graph.core.net import Net, Node
from ...graph.shapes.observed import Observed

# onnxruntime removes these, or carries a DequantizeLinear across them.
_CROSSED = {"Identity", "Dropout", "Cast", "Pad", "MaxPool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice"}
# Between a DequantizeLinear and a QuantizeLinear, it gives these an integer kernel:
# - It rounds the weight of a Conv, ConvTranspose or Gemm, with one scale for all channels.
# - Its AveragePool refuses `dilations`, and counts the part of a window that overhangs the padding.
# - Its Softmax rounds every probability to a multiple of one step.
_FUSED = {"Conv", "ConvTranspose", "Gemm", "AveragePool", "Softmax"}


def add_fences(net: Net, seen: Observed, static: set[str], quantised: set[str]) -> None:
    """Put an op that changes nothing before each float node at risk.

    `static` holds the outputs of our int8 Convs, and `quantised` those of the nodes that came in int8.
    """
    downstream = set(static)
    for node in net.ordered():
        if downstream.isdisjoint(node.reads) and not _follows_rounding(net, node):
            continue
        downstream.update(node.outputs)
        if node.domain or node.outputs[0] in static or node.outputs[0] in quantised:
            continue
        if node.op == "Resize" or (node.op == "Pad" and node.input(3)):
            _keep_layout(net, seen, node)
        elif node.op in _FUSED and _follows_rounding(net, node):
            net.rewire(node.key, 0, net.add_node("Sum", node.inputs[:1], node.inputs[0]))


def _follows_rounding(net: Net, node: Node) -> bool:
    """Whether a node's first input comes from a DequantizeLinear, as onnxruntime's optimiser sees it."""
    source = net.source(node.input(0))
    while source and source.op in _CROSSED:
        source = net.source(source.inputs[0])
    return source is not None and source.op == "DequantizeLinear"


def _keep_layout(net: Net, seen: Observed, node: Node) -> None:
    """Put an Einsum that changes nothing before a Resize or Pad, so that its channels stay first.

    Int8 Convs run with their channels last, and onnxruntime carries that layout on through the ops after them.
    In doing so it overlooks the `axes` of a Resize or Pad, which then fails or works along the wrong axes. It carries
    nothing through an Einsum. That has few types, so it goes before any Cast to another.
    """
    while seen.dtype.get(node.inputs[0]) != np.float32:
        source = net.source(node.inputs[0])
        if source is None or not source.inputs:
            return
        node = source
    axes = ascii_lowercase[: seen.rank(node.inputs[0])]
    net.rewire(node.key, 0, net.add_node("Einsum", node.inputs[:1], node.inputs[0], equation=f"{axes}->{axes}"))
