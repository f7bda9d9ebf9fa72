"""The parameters and multiply-accumulates of a whole model, a quantised one included."""

from math import prod

import numpy as np

from ..arrays import is_float
from ..graph.core.export import export
from ..graph.core.net import Net, Node
from ..graph.ops import attention, weighted
from ..graph.ops.macs import node_macs
from ..graph.shapes.observed import Observed
from ..subgraphs import ModelView

# For each op on integers, the inputs that hold weights and biases. The rest are scales and zero points.
_CONVS = {"ConvInteger": (1,), "QLinearConv": (3, 8)}
_PRODUCTS = {
    "QLinearMatMul": (3,),
    "QGemm": (3, 6),
    "MatMulInteger": (1,),
    "MatMulIntegerToFloat": (1,),
    "DynamicQuantizeMatMul": (1,),
    "MatMulNBits": (1,),
}
_OTHERS = {
    "DequantizeLinear": (0,),
    "QAttention": (1,),
    "DynamicQuantizeLSTM": (1, 2),
    "QLinearAdd": (0, 3),
    "QLinearMul": (0, 3),
}
_WEIGHT_INPUTS = _CONVS | _PRODUCTS | _OTHERS

# These may lie between a stored weight and its op: a table is looked up first, and turned to floats after.
_REARRANGING = ("Gather", "Transpose", "Reshape", "Identity")


def params(view: ModelView) -> int:
    """Count the float elements that a model stores, and the integers that stand for floats."""
    net = view.structure.net
    seen = view.structure.seen
    integer_counts = {}  # by name, so that a shared weight counts once
    for node in net.nodes.values():
        for read in _quantised_inputs(seen, node):
            name = _before_rearranging(net, read)
            weight = net.held(name)
            if not weight or is_float(weight.dtype):
                continue
            if node.op == "MatMulNBits":  # which packs several weights into a byte
                integer_counts[name] = node.attrs["K"] * node.attrs["N"]
            else:
                integer_counts[name] = prod(seen.shape[name])
    return export(view.model.net).params + sum(integer_counts.values())


def macs(view: ModelView) -> int:
    """Count the multiply-accumulates of an average sample. A product of integers counts as one of floats does."""
    seen = view.structure.seen
    counts = {}
    for key, node in view.structure.net.nodes.items():
        count = node_macs(seen, node) or _integer_macs(seen, node)
        if count:
            counts[key] = count
    return round(sum(count * runs for count, runs in zip(counts.values(), view.runs(list(counts)))))


def _quantised_inputs(seen: Observed, node: Node) -> list[str]:
    """Return the inputs of a node that may be weights stored as integers."""
    if node.op == "Cast" and seen.dtype.get(node.inputs[0]) == np.int8 and seen.is_float(node.outputs[0]):
        return [node.inputs[0]]  # a weight that is only stored in 8 bits
    return [node.input(index) for index in _WEIGHT_INPUTS.get(node.op, ())]


def _before_rearranging(net: Net, name: str) -> str:
    source = net.source(name)
    while source and source.op in _REARRANGING:
        name = source.inputs[0]
        source = net.source(name)
    return name


def _integer_macs(seen: Observed, node: Node) -> int:
    """Count the multiply-accumulates of an op on integers; 0 for any other."""
    # Each list ends with an empty shape, which stands for an optional value that is left out.
    input_shapes = [seen.shape.get(name, ()) for name in (*node.inputs, "")]
    output_shapes = [seen.shape.get(name, ()) for name in (*node.outputs, "")]
    if node.op in _CONVS:
        weight_shape = input_shapes[_CONVS[node.op][0]]
        return prod(output_shapes[0]) * prod(weight_shape[1:])
    if node.op in _PRODUCTS:
        return weighted.matmul_macs(node, input_shapes, output_shapes)
    if node.op == "DynamicQuantizeLSTM":
        steps = prod(input_shapes[0][:2])
        return steps * (prod(input_shapes[1]) + prod(input_shapes[2]))
    if node.op == "QAttention":
        return attention.packed_macs(node, input_shapes, output_shapes)
    return 0
