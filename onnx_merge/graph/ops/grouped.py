"""onnxruntime's GroupQueryAttention. A key/value head with its query heads is one unit."""

from itertools import pairwise

import numpy as np

from ..core.net import Node
from ..units.tracer import Tracer
from .attention import by_head, find_heads, head_gradient, spread
from .tape import NoGradient, Tape

PAST, COSINES, POSITIONS, BIAS, SINKS = 3, 7, 9, 10, 11  # inputs


def _counts(node: Node) -> list[int]:
    """The heads of the queries, the keys and the values."""
    return [node.attrs["num_heads"], *[node.attrs["kv_num_heads"]] * 2]


def units(t: Tracer, node: Node) -> None:
    names, counts = [*filter(None, node.inputs[:3])], _counts(node)
    if node.input(PAST) or not all(name in t.labels for name in names):
        return t.refuse(node, f"{node} keeps a key/value cache, or reads a value of fixed width")
    if any(name in t.labels for at, name in enumerate(node.inputs) if at > 2 and at != BIAS):
        return t.refuse(node, f"the angles or the norms of {node} are computed from a layer")
    heads = find_heads(t, node, counts[1], [BIAS], {"num_heads", "kv_num_heads"})
    each = [heads.repeat(count // len(heads)) for count in counts]
    for name, owners in zip(names, each if len(names) > 1 else [np.concatenate(each)]):
        t.tie(t.labels[name], spread(t, name, owners))
    if t.net.constant(node.input(SINKS)):
        t.cut(node, SINKS, each[0])
    elif node.input(SINKS):
        t.freeze(heads, f"the sinks of {node} are computed")


def gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """With an empty cache."""
    (batch, tokens, width), counts = t.shape[node.outputs[0]], _counts(node)
    size, presents = width // counts[0], [name for name in node.outputs[1:3] if name in t.shares]
    caches = [t.shape[name][2] for name in node.inputs[PAST : PAST + 2] if name]
    if index > 2 or any(caches) or any(node.inputs[SINKS + 1 :]) or any(t.shape[n][2] != tokens for n in presents):
        raise NoGradient
    operands = list(node.inputs[:3])
    if packed := not node.input(1):
        ends = (np.cumsum([0, *counts]) * size).tolist()
        operands = [t.Slice(operands[0], [a], [b], [2]) for a, b in pairwise(ends)]

    def grouped(x: str, part: int) -> str:
        return by_head(t, x, (batch, tokens, -1), counts[part], counts[1])

    # Given columns of an identity for its values, the op returns those of its attention weights.
    columns = []
    for start in range(0, tokens, size):
        eye = t.Expand(np.tile(np.eye(tokens, size, -start, np.float32), counts[1]), [batch, 1, 1])
        outputs = [f"{node.outputs[0]}/weights{start}/{at}" for at in range(3)]
        attrs = {name: value for name, value in node.attrs.items() if name != "qk_output"}
        found = t.add(node.op, *operands[:2], eye, *node.inputs[3:], domain=node.domain, outputs=outputs, **attrs)
        columns.append(grouped(found, 0))
    weights = t.Slice(t.Concat(*columns, axis=3), [0], [tokens], [3])
    turned = [grouped(_turned(t, node, x, part), part) for part, x in enumerate(operands)]
    parts = []
    for part in range(3) if packed else [index]:
        scale, cap = node.attrs.get("scale") or size**-0.5, node.attrs.get("softcap", 0.0)
        share = head_gradient(t, weights, turned, grouped(g, 0), part, scale, cap)
        share = t.reshaped(share, batch, counts[part], tokens, size)
        if part and node.outputs[part:] and node.outputs[part] in presents:
            share = t.Add(share, t.gradient(node.outputs[part]))
        share = t.reshaped(t.Transpose(share, perm=[0, 2, 1, 3]), batch, tokens, -1)
        parts.append(_turned(t, node, share, part, back=True))
    return t.Concat(*parts, axis=2)


def _turned(t: Tape, node: Node, x: str, part: int, back: bool = False) -> str:
    """The queries or keys after the op's own rotation. A prompt counts its positions up from the first."""
    if part == 2 or not node.attrs.get("do_rotary"):
        return x
    cosines, sines = node.inputs[COSINES : COSINES + 2]
    first = t.Slice(t.reshaped(node.inputs[POSITIONS], -1), [0], [1]) if node.input(POSITIONS) else [0]
    attrs = {"num_heads": _counts(node)[part], "interleaved": node.attrs.get("rotary_interleaved", 0)}
    attrs["rotary_embedding_dim"] = 2 * t.shape[cosines][1]
    return t.RotaryEmbedding(x, first, cosines, t.Neg(sines) if back else sines, domain=node.domain, **attrs)
