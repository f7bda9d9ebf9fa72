"""Applies the ops' unit rules to a whole net, to find out which units can be deleted and what must go with them."""

from ..core.net import Net, Node
from ..layers.layer import Layer
from ..shapes.observed import Observed
from ..units.tracer import Tracer
from . import head_tables, weighted
from .table import op_of

# Under this key of its `metadata_props`, a node with subgraphs may tell the user why the units that they read are kept.
REFUSAL_KEY = "onnx_merge.refusal"


def trace(net: Net, seen: Observed, layers: dict[int, Layer]) -> Tracer:
    """Follow the units of all `layers` (by node key) through the net, and return the tracer that recorded them.

    A pass may find per-head tables that need labels from their start (see `head_tables.py`), so passes are repeated
    until one finds no new table.
    """
    starts = head_tables.Starts()
    while True:
        tracer = _trace_once(net, seen, layers, starts)
        found = head_tables.find_starts(tracer)
        if found.keys() <= starts.keys():
            return tracer
        starts = found | starts


def _trace_once(net: Net, seen: Observed, layers: dict[int, Layer], starts: head_tables.Starts) -> Tracer:
    tracer = Tracer(net, seen, layers)
    tails = {key for layer in layers.values() for key in layer.tail}  # these nodes are traced with their layer
    for node in head_tables.visit(tracer, starts):
        labelled = [name for name in node.reads if name in tracer.labels]
        if node.key in layers:
            weighted.trace_layer(tracer, node, layers[node.key])
            needs_rule = not layers[node.key].affine  # a fused Attention goes on after its projection
        else:
            needs_rule = bool(labelled)
        if needs_rule and node.key not in tails:
            _apply_rule(tracer, node)
            _inherit_writers(tracer, node, labelled)
    for name in net.outputs:
        tracer.freeze(tracer.labels.get(name), f"it is the graph output '{name}'")
    return tracer


def _apply_rule(tracer: Tracer, node: Node) -> None:
    rule = op_of(node).units
    if node.captures:
        metadata = {entry.key: entry.value for entry in node.proto.metadata_props}
        tracer.refuse(node, metadata.get(REFUSAL_KEY, f"a subgraph of {node} reads it"))
    elif rule is None:
        tracer.refuse(node, f"{node} has no rule")
    elif all(name in tracer.seen.shape for name in (*node.inputs, node.outputs[0]) if name):
        rule(tracer, node)
    else:
        tracer.refuse(node, f"{node} works on values that are not tensors")


def _inherit_writers(tracer: Tracer, node: Node, sources: list[str]) -> None:
    """Unless its rule said otherwise, a node's outputs hold the units of the same layers as its labelled inputs."""
    for name in node.outputs:
        if name in tracer.labels and name not in tracer.writers:
            tracer.writers[name] = frozenset().union(*(tracer.writers[source] for source in sources))
