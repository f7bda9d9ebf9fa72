"""Finds the values whose number of rows the model decides, as a detector's NMS decides how many boxes go on.

After a lossy edit such a value has other rows than in the original, so the two cannot be set side by side.
"""

from onnx import TensorProto

from ...arrays import is_float
from ..core.net import Net, Node, nested

SELECTING = {"NonMaxSuppression", "NonZero", "Compress", "Unique"}
_FLOATS = {TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16}
_PUTTING_BACK = {"ScatterND", "ScatterElements", "Scatter"}  # their result has the shape of their first input


def selection_depths(net: Net) -> dict[str, int]:
    """For each value whose size follows a selection among floats, how many selections in a row lead to it."""
    floats = {value.name for value in net.inputs if value.type.tensor_type.elem_type in _FLOATS}  # and all made of them
    depths: dict[str, int] = {}
    for node in net.ordered():
        sizing = node.inputs[:1] if node.op in _PUTTING_BACK else node.reads
        depth = max((depths.get(name, 0) for name in sizing), default=0)
        if node.op not in ("Shape", "Size") and any(name in floats or _is_weight(net, name) for name in node.reads):
            floats.update(node.outputs)
            if selects(node) and not net.constant(node.outputs[0]):
                depth += 1
        if depth:
            depths |= dict.fromkeys(filter(None, node.outputs), depth)
    return depths


def selecting(net: Net) -> list[Node]:
    """The nodes that select, be it among floats or among integers."""
    return [node for node in net.nodes.values() if selects(node) and not net.constant(node.outputs[0])]


def selects(node: Node) -> bool:
    """Whether a node, or one in its subgraphs, gives a number of rows that follows the values it reads."""
    return any(proto.op_type in SELECTING for proto in nested([node.proto]))


def _is_weight(net: Net, name: str) -> bool:
    value = net.held(name)
    return value is not None and is_float(value.dtype) and len(value.shape) > 1
