"""Restates the nodes that hide a weight from the layers. `fusion.join` writes them back where no edit is in the way.

A product whose weight is no plain matrix becomes a MatMul between Reshapes, and a CastLike with a constant a Cast.
"""

from math import prod

import onnx
from onnx import helper

from ...arrays import is_float
from ..core.builder import Builder
from ..core.net import Net, Node
from ..layers.kernels import kernel_of
from ..shapes.observed import Observed
from ..shapes.terms import spell
from .fusion import MARK


def canonicalise(net: Net, seen: Observed) -> Net | None:
    """A net that stands in for the loaded one, and is yet to be observed; None where there is nothing to restate."""
    found = {
        node: parts
        for node in net.nodes.values()
        if all(name in seen.shape for name in node.inputs)
        and (parts := _cast(net, seen, node) or _dense(net, seen, node))
    }
    if not found:
        return None
    plain = net.stand_in([part for node in net.nodes.values() for part in found.get(node, [node.proto])], net.stored)
    plain.fused = net.fused | {node.outputs[0]: node.proto for node in found}
    return plain


def _cast(net: Net, seen: Observed, node: Node) -> list[onnx.NodeProto] | None:
    if (node.domain, node.op) != ("", "CastLike") or not any(map(net.constant, node.inputs)):
        return None
    to = helper.np_dtype_to_tensor_dtype(seen.dtype[node.inputs[1]])
    return [helper.make_node("Cast", node.inputs[:1], node.outputs, node.proto.name, to=to, **node.attrs)]


def _dense(net: Net, seen: Observed, node: Node) -> list[onnx.NodeProto] | None:
    terms = spell(node, [seen.shape[name] for name in node.inputs])
    at = next((index for index, name in enumerate(node.inputs) if net.constant(name)), None)
    if terms is None or at is None or (roles := terms.roles(at)) is None or kernel_of(net, seen, node):
        return None
    (along, read, written), weight, x = roles, node.inputs[at], node.inputs[1 - at]
    own, data = terms.operands[at], terms.operands[1 - at]
    size = dict(zip(own, seen.shape[weight]))
    if sorted(own) != sorted(read + written) or not is_float(seen.dtype[weight]) or not all(size.values()):
        return None
    if net.constant(x) or any(seen.shape[x][data.index(letter)] != size[letter] for letter in read):
        return None
    inputs, units = prod(size[letter] for letter in read), [size[letter] for letter in written]
    b = Builder(net.opset, node.outputs[0] + MARK)

    def turned(value: str, old: str, new: str) -> str:
        return value if old == new else b.Transpose(value, perm=[*map(old.index, new)])

    matrix, x = b.Reshape(turned(weight, own, read + written), [inputs, prod(units)]), turned(x, data, along + read)
    x = b.Reshape(x, [0] * len(along) + [inputs]) if len(read) > 1 else x
    scale = {"alpha": node.attrs["alpha"]} if "alpha" in node.attrs else {}
    y = b.add(node.op if node.domain else "MatMul", x, matrix, domain=node.domain, **scale)
    b.nodes[-1].name = node.proto.name or weight
    turned(y if len(written) == 1 else b.Reshape(y, [0] * len(along) + units), along + written, terms.result)
    b.nodes[-1].output[0] = node.outputs[0]
    return b.constant_nodes() + b.nodes
