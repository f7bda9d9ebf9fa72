"""Embedding tables, each with the Gather nodes that read it and the output layers that are tied to it."""

from dataclasses import dataclass

from ...arrays import is_float
from ..core.aliases import alias
from ..core.net import Net, Node
from ..units.tracer import Tracer
from .kernels import Kernel
from .layer import Layer
from .sharing import grouped, root_axes


@dataclass(frozen=True, eq=False)
class Table:
    """An embedding table `[ids, width]`, known by the nodes that read it."""

    lookups: list[Layer]  # Gather nodes, each as a layer on one-hot inputs
    layers: list[Layer]  # that have it for their weight


def find_tables(tracer: Tracer) -> list[Table]:
    """Return the embedding tables of a traced net."""
    net = tracer.net
    lookups = [_as_layer(tracer, node) for node in net.nodes.values() if _is_lookup(tracer, node)]
    if not lookups:
        return []
    layers = list(tracer.layers.values())
    aliases = {layer: alias(net, layer.weight_name(net)) for layer in lookups + layers}
    tables = []
    for uses in grouped((aliases[lookup], lookup) for lookup in lookups):
        root = aliases[uses[0]].root
        tables.append(Table(uses, [layer for layer in layers if aliases[layer].root == root]))
    return tables


def _is_lookup(tracer: Tracer, node: Node) -> bool:
    """Whether a node picks rows of a float matrix by ids that are not constant.

    A matrix whose rows have units is a bias for each attention head. That is cut with the heads, and is no embedding.
    """
    if node.domain or node.op != "Gather" or node.attrs.get("axis"):
        return False
    table = tracer.net.constant(node.inputs[0])
    if table is None or len(table.shape) != 2 or not is_float(table.dtype):
        return False
    return not tracer.net.constant(node.outputs[0]) and node.outputs[0] not in tracer.labels


def _as_layer(tracer: Tracer, node: Node) -> Layer:
    ids, width = tracer.net.lazy(node.inputs[0]).shape
    rank = tracer.seen.rank(node.outputs[0])
    return Layer(
        key=node.key,
        name=node.proto.name or node.inputs[0],
        op=node.op,
        kernel=Kernel(weight=0, in_axis=0, out_axis=rank - 1, rank=2, inputs_first=True),
        input=node.inputs[1],
        output=node.outputs[0],
        tail=(),
        inputs=ids,
        units=width,
        out_rank=rank,
    )


def scores_ids(net: Net, table: Table, layer: Layer) -> bool:
    """Whether a layer multiplies its input's last axis by the table, to give one output for each id."""
    lookup = table.lookups[0]
    reads_last_axis = layer.op == "MatMul" or (layer.op == "Gemm" and layer.kernel.in_axis == 1)
    if not reads_last_axis or layer.kernel.weight != 1:
        return False
    same_types = alias(net, layer.weight_name(net)).types == alias(net, lookup.weight_name(net)).types
    return same_types and root_axes(net, layer) == root_axes(net, lookup)[::-1]
