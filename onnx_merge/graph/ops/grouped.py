"""onnxruntime's GroupQueryAttention, in which several query heads share each key/value head.

Its first input holds the queries, or the queries, keys and values side by side if the next two inputs are absent.
"""

import numpy as np

from ..core.net import Node
from ..units.tracer import Tracer
from .attention import labels_by_head, trace_heads
from .attention_gradients import KEYS, QUERIES, VALUES, by_head, head_gradient
from .tape import NoGradient, Tape, spans

# Input indices
_PAST_KEYS = 3
_PAST_VALUES = 4
_COSINES = 7
_SINES = 8
_POSITIONS = 9
_SCORE_BIAS = 10
_SINKS = 11


def _head_counts(node: Node) -> list[int]:
    """Return the numbers of heads of the queries, the keys and the values."""
    return [node.attrs["num_heads"], node.attrs["kv_num_heads"], node.attrs["kv_num_heads"]]


def units(tracer: Tracer, node: Node) -> None:
    """Tie the queries, keys and values to the op's heads. A key/value head with its query heads is one unit."""
    names = [name for name in node.inputs[:3] if name]
    if node.input(_PAST_KEYS) or not all(name in tracer.labels for name in names):
        tracer.refuse(node, f"{node} keeps a key/value cache, or reads a value of fixed width")
        return
    if any(name in tracer.labels for at, name in enumerate(node.inputs) if at > VALUES and at != _SCORE_BIAS):
        tracer.refuse(node, f"the angles or the norms of {node} are computed from a layer")
        return

    counts = _head_counts(node)
    heads = trace_heads(tracer, node, counts[KEYS], {"num_heads", "kv_num_heads"}, _SCORE_BIAS)
    per_operand = [heads.repeat(count // len(heads)) for count in counts]
    per_input = per_operand if len(names) > 1 else [np.concatenate(per_operand)]
    for name, owners in zip(names, per_input):
        tracer.tie(tracer.labels[name], labels_by_head(tracer, name, owners))
    if tracer.net.constant(node.input(_SINKS)):
        tracer.cut(node, _SINKS, per_operand[QUERIES])
    elif node.input(_SINKS):
        tracer.freeze(heads, f"the sinks of {node} are computed")


def gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate the op at its queries, keys or values, given that its cache starts empty."""
    batch, tokens, width = tape.shape[node.outputs[0]]
    counts = _head_counts(node)
    head_size = width // counts[QUERIES]
    # The op returns its rotated keys and its values too, and the loss may depend on them.
    caches = {part: name for part, name in zip((KEYS, VALUES), node.outputs[1:]) if name in tape.shares}
    has_past = any(tape.shape[name][2] for name in (node.input(_PAST_KEYS), node.input(_PAST_VALUES)) if name)
    has_longer_cache = any(tape.shape[name][2] != tokens for name in caches.values())
    if index > VALUES or has_past or has_longer_cache or any(node.inputs[_SINKS + 1 :]):
        raise NoGradient

    operands = list(node.inputs[:3])
    wanted = [index]
    if not node.input(KEYS):
        widths = [count * head_size for count in counts]
        operands = [tape.Slice(node.inputs[0], [start], [end], [2]) for start, end in spans(widths)]
        wanted = [QUERIES, KEYS, VALUES]

    weights = _attention_weights(tape, node, operands, head_size)
    rotated = [_by_head(tape, node, _rotated(tape, node, x, part), part) for part, x in enumerate(operands)]
    grad = _by_head(tape, node, grad, QUERIES)
    scale = node.attrs.get("scale") or head_size**-0.5
    shares = []
    for part in wanted:
        share = head_gradient(tape, weights, rotated, grad, part, scale, node.attrs.get("softcap", 0.0))
        share = tape.reshaped(share, batch, counts[part], tokens, head_size)
        if part in caches:
            share = tape.Add(share, tape.gradient(caches[part]))
        share = tape.reshaped(tape.Transpose(share, perm=[0, 2, 1, 3]), batch, tokens, -1)
        shares.append(_rotated(tape, node, share, part, back=True))
    return tape.Concat(*shares, axis=2)


def _by_head(tape: Tape, node: Node, x: str, part: int) -> str:
    """Apply `by_head` to a value `[batch, tokens, any]` with as many heads as the queries, keys or values."""
    batch, tokens, _ = tape.shape[node.outputs[0]]
    counts = _head_counts(node)
    return by_head(tape, x, (batch, tokens, -1), counts[part], counts[KEYS])


def _attention_weights(tape: Tape, node: Node, operands: list[str], head_size: int) -> str:
    """Return the op's attention weights, laid out by `by_head`.

    Given columns of an identity for its values, the op returns those columns of its weights. Its values must be as wide
    as its keys, so each call gives `head_size` columns.
    """
    batch, tokens, _ = tape.shape[node.outputs[0]]
    attrs = {name: value for name, value in node.attrs.items() if name != "qk_output"}
    blocks = []
    for start in range(0, tokens, head_size):
        columns = np.eye(tokens, head_size, -start, np.float32)
        values = tape.Expand(np.tile(columns, node.attrs["kv_num_heads"]), [batch, 1, 1])
        inputs = [operands[QUERIES], operands[KEYS], values, *node.inputs[3:]]
        outputs = [f"{node.outputs[0]}/weights{start}/{at}" for at in range(3)]
        block = tape.add(node.op, *inputs, domain=node.domain, outputs=outputs, **attrs)
        blocks.append(_by_head(tape, node, block, QUERIES))
    return tape.Slice(tape.Concat(*blocks, axis=3), [0], [tokens], [3])


def _rotated(tape: Tape, node: Node, x: str, part: int, back: bool = False) -> str:
    """Apply the op's own rotary embedding to its queries or keys, or undo it."""
    if part == VALUES or not node.attrs.get("do_rotary"):
        return x
    first_position: str | list[int] = [0]  # a prompt counts its positions up from the first
    if node.input(_POSITIONS):
        first_position = tape.Slice(tape.reshaped(node.inputs[_POSITIONS], -1), [0], [1])
    cosines = node.inputs[_COSINES]
    sines = tape.Neg(node.inputs[_SINES]) if back else node.inputs[_SINES]
    return tape.RotaryEmbedding(
        x,
        first_position,
        cosines,
        sines,
        domain=node.domain,
        num_heads=_head_counts(node)[part],
        interleaved=node.attrs.get("rotary_interleaved", 0),
        rotary_embedding_dim=2 * tape.shape[cosines][1],
    )
