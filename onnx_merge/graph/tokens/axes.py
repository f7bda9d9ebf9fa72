"""Which axes of a node's inputs run in step with an axis of its output, so that it works token by token."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

from ..core.net import Net, Node
from ..ops import ORT, is_pointwise
from ..ops.sizing import TO_THE_END
from ..shapes.observed import Observed
from ..shapes.sizes import Dim, Size, proportional


class Place(NamedTuple):
    """Where the tokens lie. They may share the axis, as in `[batch × tokens, width]`; `stride` apart, then."""

    axis: int
    stride: int = 1


Axes = dict[int, int] | None  # input index -> its axis; None where the op mixes along the axis, or is not understood
REGROUPING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
FUSED_BIAS = {("", "Attention"): 3, (ORT, "MultiHeadAttention"): 5, (ORT, "Attention"): 5}  # what is added to scores


def integers(seen: Observed, node: Node, attribute: str, index: int) -> list[int] | None:
    """A list that is an attribute or an input; None where it is computed."""
    return seen.values(node.inputs[index]) if node.input(index) else list(node.attrs.get(attribute, ()))


def is_old_softmax(net: Net, node: Node) -> bool:
    """Whether a Softmax starts to mix at axis 1 by default, which the rules here do not know."""
    return node.op == "Softmax" and net.opset < 13 and "axis" not in node.attrs


def stands_alone(seen: Observed, name: str, axis: int, count: int, dim: Dim) -> bool:
    """Whether an axis holds nothing but the tokens, which are `count` as observed and `dim` at any size."""
    own = seen.sizes[name][axis]
    unproved = isinstance(own, Size) and len(own.unknowns) == own.factor == 1 and seen.rank(name) > 2
    return seen.shape[name][axis] == count and (own in (dim, count) or unproved)


def picked(seen: Observed, node: Node) -> tuple[int, int, int] | None:
    """The axis, start and end of the constant range that a Gather or a Slice reads from."""
    if node.domain or node.op not in ("Gather", "Slice") or not seen.shape.get(node.inputs[0]):
        return None
    rank = seen.rank(node.inputs[0])
    if node.op == "Gather":
        if not (at := seen.values(node.inputs[1])) or min(at) < 0 <= max(at):
            return None
        return node.attrs.get("axis", 0) % rank, min(at), max(at) + 1 or TO_THE_END
    starts, ends, axes, steps = (integers(seen, node, n, i + 1) for i, n in enumerate(("starts", "ends", "axes", "")))
    if not starts or not ends or axes is None or len(starts) > 1 or steps not in ([], [1]):
        return None
    return (axes or [0])[0] % rank, starts[0], min(ends[0], TO_THE_END)


def regrouped(seen: Observed, source: str, target: str, place: Place, count: int) -> Place | None:
    """The place of the tokens in another shape of the same elements."""
    old, new, shape, at = seen.sizes[source], seen.sizes[target], seen.shape[target], place.axis
    step = place.stride * prod(seen.shape[source][at + 1 :])
    for axis in range(len(shape) if all(shape) else 0):
        stride, rest = divmod(step, prod(shape[axis + 1 :]))
        if stride and not rest and shape[axis] % (stride * count) == 0:
            leads = proportional(old[:at], new[:axis]) and (len(old) != len(new) or old[at] == new[axis])
            return Place(axis, stride) if leads or proportional(old[at + 1 :], new[axis + 1 :]) else None
    return None


def sources(seen: Observed, node: Node, place: Place, count: int) -> dict[int, Place] | None:
    """The inputs that carry the tokens at a place of the node's outputs. The rest are the same for every token."""
    output = node.outputs[0]
    if node.captures or not all(name in seen.shape for name in (*node.reads, output)):
        return None
    if node.op in REGROUPING and not node.domain:
        if node.op == "Squeeze" and not integers(seen, node, "axes", 1):
            return None
        if node.op == "Reshape":
            if (entries := seen.small.get(node.inputs[1])) is None:
                return None
            alone = seen.shape[output][place.axis] == count and len(entries) > 2
            if not alone and -1 in entries and entries[place.axis] != -1:
                return None
        found = regrouped(seen, output, node.inputs[0], place, count)
        return None if found is None else {0: found}
    rule = _broadcast if is_pointwise(node) else _RULES.get((node.domain, node.op))
    axes = rule(seen, node, place.axis) if rule else None
    return {index: Place(axis, place.stride) for index, axis in axes.items()} if axes else None


def _broadcast(seen: Observed, node: Node, axis: int, indices: tuple[int, ...] | None = None) -> Axes:
    found, back = {}, axis - seen.rank(node.outputs[0])
    for index in indices or range(1 if node.op == "CastLike" else len(node.inputs)):
        if (name := node.input(index)) and (own := seen.rank(name) + back) >= 0:
            if seen.shape[name][own] > 1:
                found[index] = own
            elif own in seen.dynamic[name]:
                return None
    return found


def _layer_norm(seen: Observed, node: Node, axis: int) -> Axes:
    """For an op that mixes from its `axis` on, as Softmax too does in older opsets."""
    return _broadcast(seen, node, axis) if axis < node.attrs.get("axis", -1) % seen.rank(node.outputs[0]) else None


def _beside(default: int) -> Callable[[Observed, Node, int], Axes]:
    """For an op that works along its `axis` alone."""

    def rule(seen: Observed, node: Node, axis: int) -> Axes:
        indices = range(len(node.inputs) if node.op == "Concat" else 1)
        return (
            None
            if axis == node.attrs.get("axis", default) % seen.rank(node.outputs[0])
            else dict.fromkeys(indices, axis)
        )

    return rule


def _reduce(seen: Observed, node: Node, axis: int) -> Axes:
    rank, axes = seen.rank(node.inputs[0]), integers(seen, node, "axes", 1)
    left = [at for at in range(rank) if axes and at not in axes and at - rank not in axes]
    if node.attrs.get("keepdims", 1):
        return {0: axis} if axis in left else None
    return {0: left[axis]} if left else None


def _slice(seen: Observed, node: Node, axis: int) -> Axes:
    axes, rank = integers(seen, node, "axes", 3), seen.rank(node.inputs[0])
    return {0: axis} if axes and axis not in axes and axis - rank not in axes else None


def _gather(seen: Observed, node: Node, axis: int) -> Axes:
    along, added = node.attrs.get("axis", 0) % seen.rank(node.inputs[0]), seen.rank(node.inputs[1])
    return {0: axis} if axis < along else {0: axis - added + 1} if axis >= along + added else None


def _matmul(seen: Observed, node: Node, axis: int) -> Axes:
    ranks, back = [seen.rank(name) for name in node.inputs[:2]], axis - seen.rank(node.outputs[0])
    if min(ranks) < 2 or any(node.attrs.get(f"transBatch{side}") for side in "AB"):
        return None
    if back < -2:
        return _broadcast(seen, node, axis) if ranks[1] == 2 else None
    if back == -1:
        return {1: ranks[1] - 1 - node.attrs.get("transB", 0)} if ranks[1] > 2 else None
    addend = _broadcast(seen, node, axis, (2,))
    return None if addend is None or ranks[0] < ranks[1] else {0: ranks[0] - 2 + node.attrs.get("transA", 0)} | addend


def _queries(seen: Observed, node: Node, axis: int) -> Axes:
    """The rows of a fused attention op follow its queries, and the rows of its bias."""
    bias = FUSED_BIAS[node.domain, node.op]
    placed = any(
        value for name, value in node.attrs.items() if name in ("is_causal", "unidirectional") or "window" in name
    )
    if placed or any(node.inputs[bias + 1 :]) or any(node.outputs[1:]) or not node.input(2):
        return None
    if axis != seen.rank(node.outputs[0]) - 2 or (node.domain and len(seen.shape.get(node.input(4), ())) > 2):
        return None
    rows = _broadcast(seen, node, axis, (bias,))
    return None if rows is None else {0: axis} | rows


_TABLE: list[tuple[str, str, Callable[[Observed, Node, int], Axes]]] = [
    ("", "Softmax LayerNormalization RMSNormalization SimplifiedLayerNormalization", _layer_norm),
    (ORT, "SkipLayerNormalization SkipSimplifiedLayerNormalization", _layer_norm),
    ("", "BatchNormalization", lambda seen, node, axis: None if axis == 1 or node.outputs[1:] else {0: axis}),
    ("", "LpNormalization", _beside(-1)),
    ("", "Concat Split", _beside(0)),
    ("", "ReduceMean ReduceSum ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare", _reduce),
    (
        "",
        "Transpose",
        lambda seen, node, axis: {0: node.attrs.get("perm", range(seen.rank(node.inputs[0]))[::-1])[axis]},
    ),
    ("", "Expand", lambda seen, node, axis: _broadcast(seen, node, axis, (0,))),
    ("", "Slice", _slice),
    ("", "Gather", _gather),
    ("", "MatMul Gemm", _matmul),
    (ORT, "FusedMatMul", _matmul),
    ("", "Attention", _queries),
    (ORT, "MultiHeadAttention", _queries),
]
_RULES = {(domain, name): rule for domain, names, rule in _TABLE for name in names.split()}
