"""The fused ops that work head by head."""

from itertools import pairwise
from math import prod

import numpy as np

from ...arrays import Array
from ..core.net import Node
from ..units.tracer import Editor, Tracer, along
from .tape import NoGradient, Shape, Tape
from .weighted import computed_weights, swapped


def spread(t: Tracer, name: str, heads: Array) -> Array:
    """Labels for a value `[batch, heads, tokens, size]` or `[batch, tokens, heads × size]`."""
    shape = t.seen.shape[name]
    axis = 1 if len(shape) == 4 else 2
    return along(heads.repeat(shape[axis] // len(heads)), axis, len(shape))


def find_heads(t: Tracer, node: Node, count: int, extras: list[int], attributes: set[str]) -> Array:
    """One label for each head of a fused attention op, whose output and head counts follow them.

    `extras` are the inputs `[batch, heads, ...]` that are added to the scores.
    """
    heads, output = t.fresh([count]), node.outputs[0]
    t.marks["heads"].append(heads)
    for at, name in enumerate(node.outputs[1:], 1):
        if name and at < 3 and len(t.seen.shape.get(name, ())) == 4 and name not in (*t.users, *t.net.outputs):
            t.derive(name, [spread(t, name, heads)], "opaque")  # a cache that nothing reads
        elif name:
            t.freeze(heads, f"{node} keeps a key/value cache, or returns its scores")
    for index in filter(node.input, extras):
        _bias(t, node, index, heads)
    t.derive(output, [spread(t, output, heads)], "opaque")
    t.writers[output] = frozenset([node.key])

    def edit(e: Editor) -> None:
        if kept := e.kept(heads):
            for name in sorted(attributes & node.attrs.keys()):
                e.net.set_attribute(node.key, name, (np.array(node.attrs[name]) // count * kept[1].sum()).tolist())

    t.edits.append(edit)
    return heads


def _bias(t: Tracer, node: Node, index: int, heads: Array) -> None:
    name = node.inputs[index]
    if (shape := t.seen.shape[name])[-3:-2] in ((), (1,)):
        return t.freeze(t.labels.get(name), f"{node} adds it to its scores")
    owners = along(heads.repeat(shape[-3] // len(heads)), len(shape) - 3, len(shape))
    if (labels := t.labels.get(name)) is not None and labels.shape == owners.shape:
        return t.tie(labels, owners)
    t.freeze(labels, f"{node} adds it to its scores")
    t.want(node, index, owners)
    if t.net.constant(name):
        t.cut(node, index, owners)
    else:
        t.freeze(heads, f"{node} adds '{name}' to each head's scores")


def packed(t: Tracer, node: Node) -> None:
    """onnxruntime's Attention, which holds the Q, K and V projections in one weight."""
    if node.key not in t.rows:
        return computed_weights(t, node)
    rows, count = t.rows[node.key], node.attrs["num_heads"]
    heads = find_heads(t, node, count, [5], {"num_heads", "qkv_hidden_sizes"})
    sizes = node.attrs.get("qkv_hidden_sizes") or [len(rows) // 3] * 3
    t.tie(rows, np.concatenate([heads.repeat(size // count) for size in sizes]))
    t.freeze(t.columns.get(node.key), f"{node} reads it, and cannot be refitted")


def fused(t: Tracer, node: Node) -> None:
    """ONNX's Attention and onnxruntime's MultiHeadAttention. A key/value head with its query heads is one unit."""
    names, standard = node.inputs[:3], not node.domain
    ranks = {t.seen.rank(name) if name in t.labels else 0 for name in names}
    if len(names) < 3 or ranks not in ([{3}, {4}] if standard else [{3}]) or any(node.inputs[4 if standard else 6 :]):
        return t.refuse(node, f"{node} keeps a key/value cache, or reads a value of fixed width")
    count = t.seen.shape[names[1]][1] if ranks == {4} else node.attrs["kv_num_heads" if standard else "num_heads"]
    heads = find_heads(t, node, count, [3 if standard else 5], {"num_heads", "q_num_heads", "kv_num_heads"})
    owners = [spread(t, name, heads) for name in names]
    for name, owner in zip(names, owners):
        t.tie(t.labels[name], owner)
    if not standard and node.input(3):
        if t.net.constant(node.inputs[3]):
            t.cut(node, 3, np.concatenate(owners, None))
        else:
            t.refuse(node, f"the bias of {node} is computed")


def rotary(t: Tracer, node: Node) -> None:
    """RotaryEmbedding turns every head by the same angles."""
    source, shape = node.inputs[0], t.seen.shape[node.inputs[0]]
    if any(name in t.labels for name in node.inputs[1:]) or len(shape) not in (3, 4):
        return t.refuse(node, f"the angles of {node} are computed from a layer")
    size = 2 * t.seen.shape[node.inputs[2]][-1]  # of a head, where onnxruntime's op states no count
    count = shape[1] if len(shape) == 4 else node.attrs.get("num_heads") or shape[2] // size
    t.tie(t.labels[source], spread(t, source, find_heads(t, node, count, [], {"num_heads"})))


def fused_macs(node: Node, x: list[Shape], y: list[Shape]) -> int:
    """Each element of the queries, and each of the result, meets every key."""
    key = x[1] or x[0]
    keys = y[1][-2] if y[1] else key[2 if len(key) == 4 else 1]
    return keys * (prod(x[0] if x[1] else y[0]) + prod(y[0]))


def packed_macs(node: Node, x: list[Shape], y: list[Shape]) -> int:
    queries = (*x[0][:2], node.attrs.get("qkv_hidden_sizes", y[0][2:])[0])
    return prod(x[0]) * x[1][1] + fused_macs(node, [queries, queries], y)


def by_head(t: Tape, x: str, shape: Shape, count: int, shared: int) -> str:
    """`[batch, shared heads, count / shared × tokens, size]`"""
    if len(shape) == 3:
        x = t.Transpose(t.reshaped(x, *shape[:2], count, -1), perm=[0, 2, 1, 3])
    return t.reshaped(x, shape[0], shared, count // shared * shape[-2], -1)


def head_gradient(t: Tape, p: str, operands: list[str], g: str, index: int, scale: float, cap: float = 0) -> str:
    """At the queries, keys or values, from the attention weights `p`. All are laid out by `by_head`."""
    q, k, v = operands
    if index == 2:
        return t.MatMul(swapped(t, p, 4), g)
    g = t.MatMul(g, swapped(t, v, 4))
    g = t.Mul(p, t.Sub(g, t.ReduceSum(t.Mul(g, p), axes=[3])))
    if cap:
        capped = t.Tanh(t.Mul(t.MatMul(q, swapped(t, k, 4)), scale / cap))
        g = t.Mul(g, t.Sub(1.0, t.Mul(capped, capped)))
    return t.Mul(t.MatMul(swapped(t, g, 4), q) if index else t.MatMul(g, k), scale)


def _attend(t: Tape, node: Node, g: str, index: int, operands: list[str], shapes: list[Shape], rest: list[str]) -> str:
    """The gradient at the queries, keys or values. `rest` are the op's further inputs.

    The op itself, given an identity for its values, returns its attention weights, whatever its masks do.
    """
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
    p = by_head(t, t.add(op, *operands[:2], identity, *rest, domain=node.domain, **attrs), shapes[0], count, shared)
    operands = [by_head(t, x, shape, n, shared) for x, shape, n in zip(operands, shapes, (count, shared, shared))]
    scale = attrs.get("scale") or (shapes[0][-1] / (count if joined else 1)) ** -0.5
    g = head_gradient(t, p, operands, by_head(t, g, shapes[0], count, shared), index, scale)
    g = t.reshaped(g, batch, shared if index else count, shapes[index][-2], -1)
    return t.reshaped(t.Transpose(g, perm=[0, 2, 1, 3]), *shapes[index]) if joined else g


def fused_gradient(t: Tape, node: Node, g: str, index: int) -> str:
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


def packed_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """onnxruntime's Attention, which holds the Q, K and V projections in one weight."""
    if index > 2 or node.input(4):
        raise NoGradient
    (x, weight), lead = node.inputs[:2], t.shape[node.inputs[0]][:2]
    sizes = node.attrs.get("qkv_hidden_sizes") or [t.shape[weight][1] // 3] * 3
    ends, projected = np.cumsum([0, *sizes]).tolist(), t.Add(t.MatMul(x, weight), node.input(2) or 0.0)
    operands = [t.Slice(projected, [a], [b], [2]) for a, b in pairwise(ends)]
    shapes, rest = [(*lead, size) for size in sizes], ["", node.input(3), node.input(5)]
    parts = [_attend(t, node, g, part, operands, shapes, rest) for part in range(3)]
    g = t.Concat(*parts, axis=2)
    if index == 1:
        return t.Gemm(t.Flatten(x, axis=2), t.Flatten(g, axis=2), transA=1)
    return t.ReduceSum(g, axes=[0, 1], keepdims=0) if index else t.MatMul(g, t.Transpose(weight))


def rotary_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """The adjoint of a rotation is the rotation back."""
    if index:
        raise NoGradient
    inputs, sines = [g, *node.inputs[1:]], 3 if node.domain else 2
    inputs[sines] = t.Neg(inputs[sines])
    return t.add(node.op, *inputs, domain=node.domain, **node.attrs)
