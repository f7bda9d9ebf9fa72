"""The parameters and multiply-accumulates of a whole model, a quantised one included."""

from math import prod

import numpy as np

from ..arrays import is_float
from ..graph.core.export import export
from ..graph.core.net import Node
from ..graph.ops import attention, weighted
from ..graph.ops.macs import node_macs
from ..graph.units.groups import Structure
from ..subgraphs.structure import FlatStructure

# For each op on integers, the inputs that hold weights and biases. The rest are scales and zero points.
_CONVS = {"ConvInteger": (1,), "QLinearConv": (3, 8)}
_PRODUCTS = {"QLinearMatMul": (3,), "QGemm": (3, 6), "MatMulInteger": (1,), "MatMulIntegerToFloat": (1,)}
_PRODUCTS |= {"DynamicQuantizeMatMul": (1,), "MatMulNBits": (1,)}
_OTHERS = {"DequantizeLinear": (0,), "QAttention": (1,), "DynamicQuantizeLSTM": (1, 2)}
_WEIGHTS = _CONVS | _PRODUCTS | _OTHERS | {"QLinearAdd": (0, 3), "QLinearMul": (0, 3)}


def params(structure: Structure) -> int:
    """The float elements that the model stores, and the integers that stand for floats."""
    net, seen, counts = structure.net, structure.seen, {}
    for node in net.nodes.values():
        names = [node.input(index) for index in _WEIGHTS.get(node.op, ())]
        if node.op == "Cast" and seen.dtype.get(node.inputs[0]) == np.int8 and seen.is_float(node.outputs[0]):
            names.append(node.inputs[0])  # a weight that is only stored in 8 bits
        for name in names:
            while (source := net.source(name)) and source.op in ("Gather", "Transpose", "Reshape", "Identity"):
                name = source.inputs[0]  # a table is looked up first, and turned to floats after
            if (value := net.held(name)) and not is_float(value.dtype):
                counts[name] = node.attrs["K"] * node.attrs["N"] if node.op == "MatMulNBits" else prod(seen.shape[name])
    return export(structure.flat.tree.net if isinstance(structure, FlatStructure) else net).params + sum(
        counts.values()
    )


def macs(structure: Structure) -> int:
    """For one sample. A product of integers counts as one of floats does."""
    found = {
        key: node_macs(structure.seen, node) or _integer_macs(structure, node)
        for key, node in structure.net.nodes.items()
    }
    keys = [key for key, count in found.items() if count]
    runs = structure.runs(keys) if isinstance(structure, FlatStructure) else [1] * len(keys)
    return round(sum(found[key] * times for key, times in zip(keys, runs)))


def _integer_macs(structure: Structure, node: Node) -> int:
    x, y = ([structure.seen.shape.get(name, ()) for name in (*names, "")] for names in (node.inputs, node.outputs))
    if node.op in _CONVS:
        return prod(y[0]) * prod(x[_CONVS[node.op][0]][1:])
    if node.op in _PRODUCTS:
        return weighted.matmul_macs(node, x, y)
    if node.op == "DynamicQuantizeLSTM":
        return prod(x[0][:2]) * (prod(x[1]) + prod(x[2]))
    return attention.packed_macs(node, x, y) if node.op == "QAttention" else 0
