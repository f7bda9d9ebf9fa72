"""Embedding tables, each with the Gather nodes that read it and the output layers that are tied to it."""

from dataclasses import dataclass

from ...arrays import is_float
from ..core.aliases import alias
from ..core.net import Net
from ..units.tracer import Tracer
from .kernels import Kernel
from .layer import Layer
from .sharing import grouped, sides


@dataclass(frozen=True, eq=False)
class Table:
    lookups: list[Layer]  # Gather nodes, each as a layer on one-hot inputs
    layers: list[Layer]  # that have it for their weight


def find_tables(t: Tracer) -> list[Table]:
    """One whose values have units is a bias for each head, which is cut with them, and no embedding."""
    net, seen, layers, lookups = t.net, t.seen, t.layers.values(), []
    for node in (n for n in net.nodes.values() if n.op == "Gather" and not n.domain and not n.attrs.get("axis")):
        table, output = net.constant(node.inputs[0]), node.outputs[0]
        if (
            table
            and len(table.shape) == 2
            and is_float(table.dtype)
            and not net.constant(output)
            and output not in t.labels
        ):
            name, rank, (ids, width) = node.proto.name or node.inputs[0], seen.rank(output), table.shape
            kernel = Kernel(0, 0, rank - 1, 2, True)
            lookups.append(Layer(node.key, name, node.op, kernel, node.inputs[1], output, (), ids, width, rank))
    views = {layer: alias(net, layer.weight_name(net)) for layer in (*lookups, *(layers if lookups else ()))}
    return [
        Table(uses, [x for x in layers if views[x].root == views[uses[0]].root])
        for uses in grouped((views[lookup], lookup) for lookup in lookups)
    ]


def scores_ids(net: Net, table: Table, layer: Layer) -> bool:
    """Whether a layer multiplies its input's last axis by the table, to give one output for each id."""
    lookup, kernel = table.lookups[0], layer.kernel
    plain = layer.op in ("Gemm", "MatMul") and kernel.weight == 1 and (layer.op == "MatMul" or kernel.in_axis == 1)
    alike = len({alias(net, x.weight_name(net)).types for x in (layer, lookup)}) == 1
    return plain and alike and sides(net, layer) == sides(net, lookup)[::-1]
