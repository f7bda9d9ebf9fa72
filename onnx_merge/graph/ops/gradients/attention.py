"""Gradients of the fused ops that work head by head.

The op itself, given an identity for its values, returns its attention weights, whatever its masks do.
"""

import numpy as np

from ...net import Node
from .tape import NoGradient, Shape, Tape
from .weighted import swapped

BY_HEAD = [0, 2, 1, 3]


def _heads(t: Tape, x: str, shape: Shape, count: int, shared: int) -> str:
    """`[batch, shared heads, count / shared × tokens, size]`"""
    if len(shape) == 3:
        x = t.Transpose(t.reshaped(x, *shape[:2], count, -1), perm=BY_HEAD)
    return t.reshaped(x, shape[0], shared, count // shared * shape[-2], -1)


def _attend(t: Tape, node: Node, g: str, index: int, operands: list[str], shapes: list[Shape], rest: list[str]) -> str:
    """The gradient at the queries, keys or values. `rest` are the op's further inputs."""
    attrs, (batch, *_, keys, _) = dict(node.attrs), shapes[1]
    if attrs.get("softcap") or attrs.get("do_rotary") or {len(shape) for shape in shapes} not in ({3}, {4}):
        raise NoGradient
    if joined := len(shapes[0]) == 3:
        counts = [attrs.get("num_heads") or attrs[name] for name in ("q_num_heads", "kv_num_heads")]
    else:
        counts = [shapes[0][1], shapes[1][1]]
    count, shared = counts
    eye = np.eye(keys, dtype=np.float32)
    identity = t.Expand(np.tile(eye, shared), [batch, 1, 1]) if joined else t.Expand(eye, [batch, shared, 1, 1])
    attrs.pop("qkv_hidden_sizes", None)
    op = "MultiHeadAttention" if node.domain else "Attention"
    p = _heads(t, t.add(op, *operands[:2], identity, *rest, domain=node.domain, **attrs), shapes[0], count, shared)
    q, k, v = (_heads(t, x, shape, n, shared) for x, shape, n in zip(operands, shapes, (count, shared, shared)))
    g = _heads(t, g, shapes[0], count, shared)
    if index == 2:
        g = t.MatMul(swapped(t, p, 4), g)
    else:
        g = t.MatMul(g, swapped(t, v, 4))
        g = t.Mul(p, t.Sub(g, t.ReduceSum(t.Mul(g, p), axes=[3])))
        g = t.MatMul(swapped(t, g, 4), q) if index else t.MatMul(g, k)
        g = t.Mul(g, attrs.get("scale") or (shapes[0][-1] / (count if joined else 1)) ** -0.5)
    g = t.reshaped(g, batch, shared if index else count, shapes[index][-2], -1)
    return t.reshaped(t.Transpose(g, perm=BY_HEAD), *shapes[index]) if joined else g


def fused(t: Tape, node: Node, g: str, index: int) -> str:
    """ONNX's Attention and onnxruntime's MultiHeadAttention."""
    operands, rest = list(node.inputs[:3]), list(node.inputs[3:])
    if index > 2 or len(operands) < 3 or not all(operands) or any(rest[3 if node.domain else 1 :]):
        raise NoGradient
    shapes = [t.shape[name] for name in operands]
    if node.domain and node.input(3):
        ends = np.cumsum([0, *(shape[-1] for shape in shapes)]).tolist()
        operands = [t.Add(x, t.Slice(rest[0], [a], [b])) for x, a, b in zip(operands, ends, ends[1:])]
        rest[0] = ""
    return _attend(t, node, g, index, operands, shapes, rest)


def packed(t: Tape, node: Node, g: str, index: int) -> str:
    """onnxruntime's Attention, which holds the Q, K and V projections in one weight."""
    if index or node.input(4):
        raise NoGradient
    (x, weight), lead = node.inputs[:2], t.shape[node.inputs[0]][:2]
    sizes = node.attrs.get("qkv_hidden_sizes") or [t.shape[weight][1] // 3] * 3
    ends, projected = np.cumsum([0, *sizes]).tolist(), t.Add(t.MatMul(x, weight), node.input(2) or 0.0)
    operands = [t.Slice(projected, [a], [b], [2]) for a, b in zip(ends, ends[1:])]
    shapes, rest = [(*lead, size) for size in sizes], ["", node.input(3), node.input(5)]
    parts = [_attend(t, node, g, part, operands, shapes, rest) for part in range(3)]
    return t.MatMul(t.Concat(*parts, axis=2), t.Transpose(weight))


def rotary(t: Tape, node: Node, g: str, index: int) -> str:
    """The adjoint of a rotation is the rotation back."""
    if index:
        raise NoGradient
    inputs, sines = [g, *node.inputs[1:]], 3 if node.domain else 2
    inputs[sines] = t.Neg(inputs[sines])
    return t.add(node.op, *inputs, domain=node.domain, **node.attrs)
