"""The report's lines on int8: how many layers took it, and why each other computes in float."""

from collections import Counter
from collections.abc import Mapping
from enum import StrEnum

from ...graph.core.net import Net, Node
from ...graph.layers.weighted_nodes import layer_name, weights_of
from ...graph.ops import is_quantised, op_of
from ...graph.ops.macs import holds_layers
from ...graph.units.student import Action
from .choose import Choice
from .sites import Scheme
from .weights import has_kernel

MOVE = "int8"
_KINDS = {
    Scheme.STATIC: "Conv",
    Scheme.PRODUCT: "MatMul",
    Scheme.TABLE: "embedding table",
    Scheme.STORED: "stored weight",
}


class Reason(StrEnum):
    """Why a layer computes in float."""

    ACCURACY = "for accuracy"
    SPEED = "for speed"
    KEPT = "by --keep"
    SPARED = "as no sample runs it, or it decides when a Loop ends"
    SMALL = "as it is too small to gain"
    NO_KERNEL = "as its op has no integer form"
    SUBGRAPH = "as its layers lie in a subgraph"


def layer_names(net: Net) -> dict[int, str]:
    """Return the names of the nodes that have float weights, in themselves or in a subgraph, by key."""
    layers = [node for node in net.nodes.values() if weights_of(net, node) or holds_layers(node.proto)]
    return {node.key: layer_name(net, node) or node.outputs[0] for node in layers}


def describe_choice(net: Net, choice: Choice, names: Mapping[int, str], reasons: Mapping[int, Reason]) -> list[Action]:
    """Return a line that counts the layers of a prepared net, and then one for each that computes in float."""
    schemes = {site.node.key: site.scheme for site in choice.sites if site.weights}
    layers = [net.nodes[key] for key in names if key in net.nodes]
    kinds = [
        f"{count} {_KINDS[scheme]}{'s' if count > 1 else ''}" for scheme, count in Counter(schemes.values()).items()
    ]
    quantised = sum(_has_integer_weight(net, node) for node in net.nodes.values())
    if quantised:
        kinds.append(f"{quantised} quantised before")
    count = f"{len(schemes) + quantised} of {len(layers) + quantised} layers"
    actions = [Action(MOVE, count, ", ".join(kinds) or "all stay float")]
    for node in layers:
        scheme = schemes.get(node.key)
        if scheme is Scheme.STORED:
            reason = reasons.get(node.key, Reason.ACCURACY if has_kernel(net, node) else Reason.NO_KERNEL)
            actions.append(Action(MOVE, names[node.key], f"kept in float {reason}, with its weight stored in 8 bits"))
        elif scheme is None:
            reason = Reason.SUBGRAPH if holds_layers(node.proto) else reasons.get(node.key, Reason.ACCURACY)
            actions.append(Action(MOVE, names[node.key], f"kept in float {reason}"))
    return actions


def _has_integer_weight(net: Net, node: Node) -> bool:
    """Whether a node is a layer that came quantised: an op on integers, or one whose weight is made from integers."""
    if is_quantised(node):
        return not node.op.endswith("uantizeLinear")
    for index in op_of(node).weights:
        name = node.input(index)
        source = net.source(name)
        while source and source.op in ("DequantizeLinear", "Transpose", "Cast", "Mul"):
            name = source.inputs[0]
            source = net.source(name)
        weight = net.constant(name)
        if weight and weight.dtype.itemsize == 1 and len(weight.shape) > 1 and not weights_of(net, node):
            return True
    return False
