"""The weights of any node, be it a layer or not, and the name that the user knows the node by."""

from ...arrays import is_float
from ..core.net import Net, Node
from ..ops import op_of


def weights_of(net: Net, node: Node) -> list[str]:
    """Return the names of a node's weights: constant floats with two axes or more."""
    if net.constant(node.outputs[0]):
        return []
    names = []
    for index in op_of(node).weights:
        weight = net.constant(node.input(index))
        if weight and is_float(weight.dtype) and len(weight.shape) > 1 and weight.size:
            names.append(node.inputs[index])
    return names


def layer_name(net: Net, node: Node) -> str:
    """Return what the user knows a node by: its name, or else that of its first weight as loaded."""
    weight = next(iter(weights_of(net, node)), "")
    while weight in net.origin:
        weight = net.origin[weight]
    return node.proto.name or weight
