"""The gradients of the fused ops that work head by head. `attention.py` explains their two forms."""

from collections.abc import Sequence

import numpy as np

from ..core.net import Node
from .attention import ORT_SCORE_BIAS, PROJECTION_BIAS, packed_widths, score_bias_index
from .normalising import through_softmax
from .tape import NoGradient, Shape, Tape, spans

QUERIES, KEYS, VALUES = range(3)  # the three operands of attention, in the order of the ops' inputs
_PACKED_MASK = 3  # inputs of the packed form
_PACKED_CACHE = 4


def by_head(tape: Tape, x: str, shape: Shape, heads: int, kv_heads: int) -> str:
    """Lay out `x` as `[batch, kv_heads, heads / kv_heads × tokens, size]`, so that MatMul can serve grouped heads.

    `shape` is that of `x`: `[batch, heads, tokens, size]` or `[batch, tokens, heads × size]`.
    """
    if len(shape) == 3:
        x = tape.Transpose(tape.reshaped(x, *shape[:2], heads, -1), perm=[0, 2, 1, 3])
    return tape.reshaped(x, shape[0], kv_heads, heads // kv_heads * shape[-2], -1)


def head_gradient(
    tape: Tape, weights: str, operands: Sequence[str], grad: str, index: int, scale: float, softcap: float = 0
) -> str:
    """Return the gradient at the queries, keys or values (by `index`) of `softmax(scale · Q Kᵀ) V`.

    `weights` is the softmax's result, and `operands` are Q, K and V. All values are laid out by `by_head`.
    """
    queries, keys, values = operands
    if index == VALUES:
        return tape.MatMul(tape.matrix_transposed(weights, 4), grad)
    at_weights = tape.MatMul(grad, tape.matrix_transposed(values, 4))
    at_scores = through_softmax(tape, weights, at_weights, axis=3)
    if softcap:
        scores = tape.MatMul(queries, tape.matrix_transposed(keys, 4))
        capped = tape.Tanh(tape.Mul(scores, scale / softcap))
        at_scores = tape.Mul(at_scores, tape.Sub(1.0, tape.Mul(capped, capped)))
    if index == QUERIES:
        return tape.Mul(tape.MatMul(at_scores, keys), scale)
    return tape.Mul(tape.MatMul(tape.matrix_transposed(at_scores, 4), queries), scale)


def _operand_gradient(
    tape: Tape, node: Node, grad: str, index: int, operands: list[str], shapes: list[Shape], other_inputs: list[str]
) -> str:
    """Return the gradient at one of the `operands`, which are the queries, keys and values, of these `shapes`.

    The fused op itself, given an identity for its values, returns its attention weights, whatever its masks do.
    `other_inputs` are the inputs that follow the values in that call.
    """
    attrs = {name: value for name, value in node.attrs.items() if name != "qkv_hidden_sizes"}
    ranks = {len(shape) for shape in shapes}
    if attrs.get("softcap") or attrs.get("do_rotary") or ranks not in ({3}, {4}):
        raise NoGradient
    has_head_axis = ranks == {4}
    query_shape = shapes[QUERIES]
    batch = shapes[KEYS][0]
    eye = np.eye(shapes[KEYS][-2], dtype=np.float32)
    if has_head_axis:
        heads = query_shape[1]
        kv_heads = shapes[KEYS][1]
        head_size: float = query_shape[-1]
        identity = tape.Expand(eye, [batch, kv_heads, 1, 1])
    else:
        heads = attrs.get("num_heads") or attrs["q_num_heads"]
        kv_heads = attrs.get("num_heads") or attrs["kv_num_heads"]
        head_size = query_shape[-1] / heads
        identity = tape.Expand(np.tile(eye, kv_heads), [batch, 1, 1])

    op = "MultiHeadAttention" if node.domain else "Attention"
    weights = tape.add(op, operands[QUERIES], operands[KEYS], identity, *other_inputs, domain=node.domain, **attrs)
    weights = by_head(tape, weights, query_shape, heads, kv_heads)
    counts = (heads, kv_heads, kv_heads)
    operands = [by_head(tape, x, shape, count, kv_heads) for x, shape, count in zip(operands, shapes, counts)]
    grad = by_head(tape, grad, query_shape, heads, kv_heads)

    grad = head_gradient(tape, weights, operands, grad, index, scale=attrs.get("scale") or head_size**-0.5)
    grad = tape.reshaped(grad, batch, counts[index], shapes[index][-2], -1)
    if has_head_axis:
        return grad
    return tape.reshaped(tape.Transpose(grad, perm=[0, 2, 1, 3]), *shapes[index])


def fused_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate ONNX's Attention or onnxruntime's MultiHeadAttention, without a cache, at Q, K or V."""
    operands = list(node.inputs[:3])
    other_inputs = list(node.inputs[3:])
    has_cache = any(node.inputs[score_bias_index(node) + 1 :])
    if index > VALUES or len(operands) < 3 or not all(operands) or has_cache:
        raise NoGradient
    shapes = [tape.shape[name] for name in operands]
    if node.domain and node.input(PROJECTION_BIAS):  # add it here, and not in the op
        bias = node.inputs[PROJECTION_BIAS]
        for at, (start, end) in enumerate(spans(shape[-1] for shape in shapes)):
            operands[at] = tape.Add(operands[at], tape.Slice(bias, [start], [end]))
        other_inputs[0] = ""
    return _operand_gradient(tape, node, grad, index, operands, shapes, other_inputs)


def packed_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate onnxruntime's Attention, without a cache, at its input, its weight or its bias."""
    if index > 2 or node.input(_PACKED_CACHE):
        raise NoGradient
    x, weight = node.inputs[:2]
    widths = packed_widths(node, tape.shape[weight][1])
    projected = tape.Add(tape.MatMul(x, weight), node.input(2) or 0.0)
    operands = [tape.Slice(projected, [start], [end], [2]) for start, end in spans(widths)]
    shapes = [(*tape.shape[x][:2], width) for width in widths]
    other_inputs = ["", node.input(_PACKED_MASK), node.input(ORT_SCORE_BIAS)]  # in MultiHeadAttention's order
    parts = [_operand_gradient(tape, node, grad, part, operands, shapes, other_inputs) for part in range(3)]
    at_projected = tape.Concat(*parts, axis=2)
    if index == 0:
        return tape.MatMul(at_projected, tape.Transpose(weight))
    if index == 1:
        return tape.Gemm(tape.Flatten(x, axis=2), tape.Flatten(at_projected, axis=2), transA=1)
    return tape.ReduceSum(at_projected, axes=[0, 1], keepdims=0)


def rotary_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate RotaryEmbedding. The adjoint of a rotation is the rotation back, with its sines negated."""
    if index > 0:
        raise NoGradient
    inputs = [grad, *node.inputs[1:]]
    sines = 3 if node.domain else 2
    inputs[sines] = tape.Neg(inputs[sines])
    return tape.add(node.op, *inputs, domain=node.domain, **node.attrs)
