"""The unit rules and MAC counts of the fused ops that work head by head. Their unit is the attention head.

There are two forms. In the *fused* form (ONNX's Attention and onnxruntime's MultiHeadAttention), the queries, keys and
values are three inputs. The *packed* form (onnxruntime's Attention) projects all three itself, with one weight.
"""

from math import prod

import numpy as np

from ...arrays import Array
from ..core.net import Node
from ..units.tracer import Editor, Tracer, along
from .tape import Shape
from .weighted import refuse_computed_weights

# Input indices. A score bias is added to the attention scores, and a projection bias to the queries, keys and values.
ONNX_SCORE_BIAS = 3
ORT_SCORE_BIAS = 5
PROJECTION_BIAS = 3  # of MultiHeadAttention
_CACHE_OUTPUTS = (1, 2)


def score_bias_index(node: Node) -> int:
    """Return the input of a fused or packed attention op that is added to its scores. Any cache comes after it."""
    return ORT_SCORE_BIAS if node.domain else ONNX_SCORE_BIAS


def packed_widths(node: Node, total: int) -> list[int]:
    """Return the widths of the queries, keys and values of a packed Attention whose weight has `total` columns."""
    return node.attrs.get("qkv_hidden_sizes") or [total // 3] * 3


def labels_by_head(tracer: Tracer, name: str, heads: Array) -> Array:
    """Spread the labels `[heads]` over a value `[batch, heads, tokens, size]` or `[batch, tokens, heads × size]`."""
    shape = tracer.seen.shape[name]
    axis = 1 if len(shape) == 4 else 2
    return along(heads.repeat(shape[axis] // len(heads)), axis, len(shape))


def trace_heads(tracer: Tracer, node: Node, count: int, attributes: set[str], score_bias: int | None = None) -> Array:
    """Make a label for each of a node's `count` heads, label its outputs with them, and return them.

    The `attributes` shrink in proportion as heads are deleted. `score_bias` is the index of the optional input
    `[batch, heads, queries, keys]` that is added to the scores.
    """
    heads = tracer.fresh([count])
    tracer.marks["heads"].append(heads)
    for at, name in enumerate(node.outputs[1:], 1):
        if not name:
            continue
        is_cache = at in _CACHE_OUTPUTS and len(tracer.seen.shape.get(name, ())) == 4
        if is_cache and name not in tracer.users and name not in tracer.net.outputs:
            tracer.derive(name, [labels_by_head(tracer, name, heads)], "opaque")
        else:
            tracer.freeze(heads, f"{node} keeps a key/value cache, or returns its scores")
    if score_bias is not None and node.input(score_bias):
        _trace_score_bias(tracer, node, score_bias, heads)
    output = node.outputs[0]
    tracer.derive(output, [labels_by_head(tracer, output, heads)], "opaque")
    tracer.writers[output] = frozenset([node.key])

    def edit(editor: Editor) -> None:
        kept = editor.kept(heads)
        if not kept:
            return
        _, mask = kept
        for name in sorted(attributes & node.attrs.keys()):
            per_head = np.array(node.attrs[name]) // count
            editor.net.set_attribute(node.key, name, (per_head * mask.sum()).tolist())

    tracer.edits.append(edit)
    return heads


def _trace_score_bias(tracer: Tracer, node: Node, index: int, heads: Array) -> None:
    """Have a bias with an entry for each head narrow along with the heads, or else keep the heads."""
    name = node.inputs[index]
    shape = tracer.seen.shape[name]
    labels = tracer.labels.get(name)
    reason = f"{node} adds it to its scores"
    if len(shape) < 3 or shape[-3] == 1:  # all heads share it
        tracer.freeze(labels, reason)
        return
    owners = along(heads.repeat(shape[-3] // len(heads)), len(shape) - 3, len(shape))
    if labels is not None and labels.shape == owners.shape:
        tracer.tie(labels, owners)
        return
    tracer.freeze(labels, reason)
    tracer.want(node, index, owners)
    if tracer.net.constant(name):
        tracer.cut(node, index, owners)
    else:
        tracer.freeze(heads, f"{node} adds '{name}' to each head's scores")


def packed_units(tracer: Tracer, node: Node) -> None:
    """Tie the rows of a packed Attention's projection to the heads that they feed."""
    if node.key not in tracer.rows:
        refuse_computed_weights(tracer, node)
        return
    rows = tracer.rows[node.key]
    count = node.attrs["num_heads"]
    heads = trace_heads(tracer, node, count, {"num_heads", "qkv_hidden_sizes"}, ORT_SCORE_BIAS)
    tracer.tie(rows, np.concatenate([heads.repeat(width // count) for width in packed_widths(node, len(rows))]))
    tracer.freeze(tracer.columns.get(node.key), f"{node} reads it, and cannot be refitted")


def fused_units(tracer: Tracer, node: Node) -> None:
    """Tie the queries, keys and values of a fused op to its heads. A key/value head with its query heads is a unit."""
    names = node.inputs[:3]
    is_standard = not node.domain
    has_labels = len(names) == 3 and all(name in tracer.labels for name in names)
    ranks = {tracer.seen.rank(name) for name in names if name}
    has_known_layout = ranks == {3} or (is_standard and ranks == {4})
    has_cache = any(node.inputs[score_bias_index(node) + 1 :])
    if not has_labels or not has_known_layout or has_cache:
        tracer.refuse(node, f"{node} keeps a key/value cache, or reads a value of fixed width")
        return

    count_attribute = "kv_num_heads" if is_standard else "num_heads"
    count = tracer.seen.shape[names[1]][1] if ranks == {4} else node.attrs[count_attribute]
    heads = trace_heads(tracer, node, count, {"num_heads", "q_num_heads", "kv_num_heads"}, score_bias_index(node))
    owners = [labels_by_head(tracer, name, heads) for name in names]
    for name, owner in zip(names, owners):
        tracer.tie(tracer.labels[name], owner)
    if not is_standard and node.input(PROJECTION_BIAS):
        if tracer.net.constant(node.inputs[PROJECTION_BIAS]):
            tracer.cut(node, PROJECTION_BIAS, np.concatenate(owners, axis=None))
        else:
            tracer.refuse(node, f"the bias of {node} is computed")


def rotary_units(tracer: Tracer, node: Node) -> None:
    """Pass whole heads through a RotaryEmbedding, which turns every head by the same angles."""
    source = node.inputs[0]
    shape = tracer.seen.shape[source]
    if any(name in tracer.labels for name in node.inputs[1:]) or len(shape) not in (3, 4):
        tracer.refuse(node, f"the angles of {node} are computed from a layer")
        return
    if len(shape) == 4:
        count = shape[1]
    else:
        head_size = 2 * tracer.seen.shape[node.inputs[2]][-1]  # onnxruntime's op need not state a count
        count = node.attrs.get("num_heads") or shape[2] // head_size
    heads = trace_heads(tracer, node, count, {"num_heads"})
    tracer.tie(tracer.labels[source], labels_by_head(tracer, source, heads))


def fused_macs(node: Node, inputs: list[Shape], outputs: list[Shape]) -> int:
    """Count the MACs of attention: each element of the queries, and each of the result, meets every key."""
    result, cache = outputs[:2]
    queries, keys = inputs[:2]
    if not keys:  # the first input holds queries, keys and values together
        keys = queries
        queries = result
    if cache:
        key_count = cache[-2]
    elif len(keys) == 4:
        key_count = keys[2]
    else:
        key_count = keys[1]
    return key_count * (prod(queries) + prod(result))


def packed_macs(node: Node, inputs: list[Shape], outputs: list[Shape]) -> int:
    """Count the MACs of a packed Attention: those of its projection, and those of the attention itself."""
    x, weight = inputs[:2]
    query_width = node.attrs.get("qkv_hidden_sizes", outputs[0][2:])[0]
    queries = (*x[:2], query_width)
    return prod(x) * weight[1] + fused_macs(node, [queries, queries], outputs)
