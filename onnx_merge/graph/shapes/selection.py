"""Finds the values whose number of rows the model decides, as a detector's NMS decides how many boxes go on.

After a lossy edit such a value has other rows than in the original, so the two cannot be set side by side.
"""

from onnx import TensorProto

from ...arrays import is_float
from ..core.net import Net, Node
from ..core.protos import nested
from ..ops import Trait, op_types

_FLOATS = {TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16}
_SCATTERS = {"ScatterND", "ScatterElements", "Scatter"}  # their result has the shape of their first input


def selection_depths(net: Net) -> dict[str, int]:
    """For each value whose size follows a selection among floats, count the selections in a row that lead to it.

    A selection among integer inputs, as by a padding mask, does not count: no edit of the weights changes it.
    """
    from_floats = {value.name for value in net.inputs if value.type.tensor_type.elem_type in _FLOATS}
    depths: dict[str, int] = {}
    for node in net.ordered():
        shaping_inputs = node.inputs[:1] if node.op in _SCATTERS else node.reads
        depth = max((depths.get(name, 0) for name in shaping_inputs), default=0)
        reads_values = node.op not in op_types(Trait.READS_SHAPE)
        if reads_values and any(name in from_floats or _is_weight(net, name) for name in node.reads):
            from_floats.update(node.outputs)
            if _selects_at_run_time(net, node):
                depth += 1
        if depth:
            depths |= dict.fromkeys(filter(None, node.outputs), depth)
    return depths


def selecting(net: Net) -> list[Node]:
    """Return the nodes that select rows, be it among floats or among integers."""
    return [node for node in net.nodes.values() if _selects_at_run_time(net, node)]


def selects(node: Node) -> bool:
    """Whether a node, or one in its subgraphs, gives a number of rows that follows the values it reads."""
    return any(proto.op_type in op_types(Trait.SELECTS) for proto in nested([node.proto]))


def _selects_at_run_time(net: Net, node: Node) -> bool:
    return selects(node) and not net.constant(node.outputs[0])


def _is_weight(net: Net, name: str) -> bool:
    value = net.held(name)
    return value is not None and is_float(value.dtype) and len(value.shape) > 1
