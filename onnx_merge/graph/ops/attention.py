"""Rules for the fused ops that work head by head."""

import numpy as np

from ...arrays import Array
from ..net import Node
from ..tracer import Editor, Tracer, along
from .weighted import computed_weights


def _spread(t: Tracer, name: str, heads: Array) -> Array:
    """Labels for a value `[batch, heads, tokens, size]` or `[batch, tokens, heads × size]`."""
    shape = t.seen.shape[name]
    axis = 1 if len(shape) == 4 else 2
    return along(heads.repeat(shape[axis] // len(heads)), axis, len(shape))


def _heads(t: Tracer, node: Node, count: int, extras: list[int], attributes: set[str]) -> Array:
    """One label for each head of a fused attention op, whose output and head counts follow them.

    `extras` are the inputs `[batch, heads, ...]` that are added to the scores.
    """
    heads, output = t.fresh([count]), node.outputs[0]
    t.marks["heads"].append(heads)
    if any(node.outputs[1:]):
        t.freeze(heads, f"{node} keeps a key/value cache, or returns its scores")
    for name in filter(None, map(node.input, extras)):
        if name in t.labels or (t.seen.shape[name][-3:-2] or (1,)) != (1,):
            t.freeze(heads, f"{node} adds '{name}' to each head's scores")
            t.freeze(t.labels.get(name), f"{node} adds it to its scores")
    t.derive(output, [_spread(t, output, heads)], "opaque")
    t.writers[output] = frozenset([node.key])

    def edit(e: Editor) -> None:
        if kept := e.kept(heads):
            for name in sorted(attributes & node.attrs.keys()):
                e.net.set_attribute(node.key, name, (np.array(node.attrs[name]) // count * kept[1].sum()).tolist())

    t.edits.append(edit)
    return heads


def packed(t: Tracer, node: Node) -> None:
    """onnxruntime's Attention, which holds the Q, K and V projections in one weight."""
    if node.key not in t.rows:
        return computed_weights(t, node)
    rows, count = t.rows[node.key], node.attrs["num_heads"]
    heads = _heads(t, node, count, [5], {"num_heads", "qkv_hidden_sizes"})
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
    heads = _heads(t, node, count, [3 if standard else 5], {"num_heads", "q_num_heads", "kv_num_heads"})
    owners = [_spread(t, name, heads) for name in names]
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
    t.tie(t.labels[source], _spread(t, source, _heads(t, node, count, [], {"num_heads"})))
