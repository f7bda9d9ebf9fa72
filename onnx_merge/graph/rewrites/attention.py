"""Writes onnxruntime's packed Attention as its projection, followed by onnxruntime's MultiHeadAttention."""

from collections.abc import Iterable

import numpy as np
from onnx import helper

from ..core.builder import Builder
from ..core.net import Net, Node
from ..ops import ORT
from ..ops.attention import ORT_SCORE_BIAS, packed_widths
from ..shapes.observed import Observed

_MASK = 3  # an input of Attention
_CACHE = 4
_SHARED_ATTRIBUTES = ("num_heads", "scale", "mask_filter_value", "unidirectional")


def unpack_attention(net: Net, seen: Observed, keys: Iterable[int]) -> Net:
    """Return a copy of a net in which the projection of each packed Attention among `keys` is a MatMul with that key.

    An Attention stays whole if it has a cache, rotary positions, or a kind of mask that the other op reads otherwise.
    """
    net = net.copy()
    for node in [net.nodes[key] for key in keys]:
        if not _can_unpack(seen, node):
            continue
        b = Builder(net.opset, net.fresh_stem(node.outputs[0]))
        product = net.fresh_name(f"{node.outputs[0]}_projected")
        projected = b.Add(product, node.inputs[2]) if node.input(2) else product
        parts = [net.fresh_name(f"{node.outputs[0]}_{part}") for part in ("queries", "keys", "values")]
        widths = packed_widths(node, seen.shape[node.inputs[1]][1])
        b.Split(projected, axis=2, split=np.array(widths, np.int64), outputs=parts)
        attributes = {name: node.attrs[name] for name in _SHARED_ATTRIBUTES if name in node.attrs}
        inputs = [*parts, "", node.input(_MASK), node.input(ORT_SCORE_BIAS)]
        while not inputs[-1]:
            inputs.pop()
        b.add("MultiHeadAttention", *inputs, domain=ORT, outputs=node.outputs[:1], **attributes)
        net.set_node(node.key, helper.make_node("MatMul", node.inputs[:2], [product], node.proto.name))
        net.absorb(b.nodes, b.constants)
    return net


def _can_unpack(seen: Observed, node: Node) -> bool:
    if (node.domain, node.op) != (ORT, "Attention"):
        return False
    if node.input(_CACHE) or any(node.outputs[1:]) or node.attrs.get("do_rotary"):
        return False
    batch, tokens, _ = seen.shape[node.inputs[0]]
    return not node.input(_MASK) or seen.shape[node.inputs[_MASK]] in ((batch,), (batch, tokens))
