"""Says whether a node works token by token, and which axes of its inputs then run in step with one of its output."""

from collections.abc import Callable, Iterable
from functools import partial
from math import prod
from typing import NamedTuple

from ..core.net import Net, Node
from ..ops import ORT, Trait, has_trait, is_pointwise
from ..ops.attention import score_bias_index
from ..ops.reshaping import permutation
from ..ops.sizing import TO_THE_END
from ..shapes.observed import Observed
from ..shapes.sizes import Dim, SymbolicSize, proportional

FUSED_ATTENTION = {("", "Attention"), (ORT, "MultiHeadAttention"), (ORT, "Attention")}


class Place(NamedTuple):
    """Where the tokens lie in a value.

    They may share their axis, as in `[tokens × batch, width]`. Neighbouring tokens are then `stride` entries apart.
    """

    axis: int
    stride: int = 1


class PickedRange(NamedTuple):
    """The indices from `start` up to `end` along an axis. Negative ones count from the axis's end."""

    axis: int
    start: int
    end: int


def is_old_softmax(net: Net, node: Node) -> bool:
    """Whether a Softmax starts to mix at axis 1 by default, which the rules here do not know."""
    return node.op == "Softmax" and net.opset < 13 and "axis" not in node.attrs


def stands_alone(seen: Observed, name: str, axis: int, count: int, dim: Dim) -> bool:
    """Whether an axis holds nothing but the tokens, which are `count` as observed and `dim` at any size.

    An axis whose length the proof lost track of is believed, unless the value is a matrix: its rows may hold the batch.
    """
    own = seen.sizes[name][axis]
    is_one_unknown = isinstance(own, SymbolicSize) and len(own.unknowns) == 1 and own.factor == 1
    is_believed = is_one_unknown and seen.rank(name) > 2
    return seen.shape[name][axis] == count and (own in (dim, count) or is_believed)


def picked(seen: Observed, node: Node) -> PickedRange | None:
    """Return the constant range that a Gather or a Slice reads from, or None if the node has no one such range."""
    if node.domain or node.op not in ("Gather", "Slice") or not seen.shape.get(node.inputs[0]):
        return None
    rank = seen.rank(node.inputs[0])
    if node.op == "Gather":
        indices = seen.values(node.inputs[1])
        if not indices or min(indices) < 0 <= max(indices):
            return None
        end = TO_THE_END if max(indices) == -1 else max(indices) + 1
        return PickedRange(node.attrs.get("axis", 0) % rank, min(indices), end)

    starts = seen.integers(node, "starts", 1)
    ends = seen.integers(node, "ends", 2)
    axes = seen.integers(node, "axes", 3)
    steps = seen.integers(node, "steps", 4)
    if not starts or not ends or axes is None or len(starts) > 1 or steps not in ([], [1]):
        return None
    axis = axes[0] % rank if axes else 0
    return PickedRange(axis, starts[0], min(ends[0], TO_THE_END))


def regrouped(seen: Observed, source: str, target: str, place: Place, count: int) -> Place | None:
    """Find the `count` tokens at a place of `source` in `target`, which holds the same elements in another shape.

    Returns None unless they lie along one axis there, at every input size.
    """
    shape = seen.shape[target]
    if 0 in shape:
        return None
    old = seen.sizes[source]
    new = seen.sizes[target]
    elements_apart = place.stride * prod(seen.shape[source][place.axis + 1 :])
    for axis in range(len(shape)):
        stride, remainder = divmod(elements_apart, prod(shape[axis + 1 :]))
        if not stride or remainder or shape[axis] % (stride * count):
            continue
        keeps_length = len(old) != len(new) or old[place.axis] == new[axis]
        matches_before = keeps_length and proportional(old[: place.axis], new[:axis])
        matches_after = proportional(old[place.axis + 1 :], new[axis + 1 :])
        return Place(axis, stride) if matches_before or matches_after else None
    return None


def sources(seen: Observed, node: Node, place: Place, count: int) -> dict[int, Place] | None:
    """Trace the `count` tokens at a place of a node's outputs back to their place in its inputs, by input index.

    The inputs that are left out are the same for every token. Returns None if the node mixes the tokens, or is not
    understood.
    """
    output = node.outputs[0]
    if node.captures or not all(name in seen.shape for name in (*node.reads, output)):
        return None
    if has_trait(node, Trait.REGROUPS):
        if not _can_regroup_fewer(seen, node, place, count):
            return None
        found = regrouped(seen, output, node.inputs[0], place, count)
        return None if found is None else {0: found}
    rule = _pointwise if is_pointwise(node) else _RULES.get((node.domain, node.op))
    axes = rule(seen, node, place.axis) if rule else None
    if not axes:
        return None
    return {index: Place(axis, place.stride) for index, axis in axes.items()}


def _can_regroup_fewer(seen: Observed, node: Node, place: Place, count: int) -> bool:
    """Whether a regrouping op can be made to give the right shape for fewer tokens."""
    if node.op == "Squeeze":  # without axes, it would remove that of a lone token
        return bool(seen.integers(node, "axes", 1))
    if node.op == "Reshape":  # a shared axis needs the shape's one -1
        entries = seen.small.get(node.inputs[1])
        if entries is None:
            return False
        has_own_axis = seen.shape[node.outputs[0]][place.axis] == count and len(entries) > 2
        return has_own_axis or -1 not in entries or entries[place.axis] == -1
    return True


# Each rule below takes an axis of a node's output. By input index, it returns the axes that run in step with that one;
# or None if the op mixes along the axis, or is not understood.
InputAxes = dict[int, int] | None


def _broadcast(seen: Observed, node: Node, axis: int, indices: Iterable[int]) -> InputAxes:
    """Of the inputs at `indices`, which broadcast to the output, return those that are not repeated along `axis`."""
    found = {}
    from_end = seen.rank(node.outputs[0]) - axis
    for index in indices:
        name = node.input(index)
        if not name or seen.rank(name) < from_end:
            continue
        own_axis = seen.rank(name) - from_end
        if seen.shape[name][own_axis] > 1:
            found[index] = own_axis
        elif own_axis in seen.dynamic[name]:  # it may be longer at another size
            return None
    return found


def _pointwise(seen: Observed, node: Node, axis: int) -> InputAxes:
    indices = [0] if node.op == "CastLike" else range(len(node.inputs))
    return _broadcast(seen, node, axis, indices)


def _expand(seen: Observed, node: Node, axis: int) -> InputAxes:
    return _broadcast(seen, node, axis, [0])


def _layer_norm(seen: Observed, node: Node, axis: int) -> InputAxes:
    """The op mixes from its `axis` attribute on, as Softmax too does in older opsets."""
    first_mixed = node.attrs.get("axis", -1) % seen.rank(node.outputs[0])
    return _pointwise(seen, node, axis) if axis < first_mixed else None


def _batch_norm(seen: Observed, node: Node, axis: int) -> InputAxes:
    """Axis 1 holds the channels, and only in training mode are there further outputs."""
    return None if axis == 1 or node.outputs[1:] else {0: axis}


def _along_one_axis(seen: Observed, node: Node, axis: int, default: int) -> InputAxes:
    """The op works along its `axis` attribute alone."""
    if axis == node.attrs.get("axis", default) % seen.rank(node.outputs[0]):
        return None
    indices = range(len(node.inputs)) if node.op == "Concat" else [0]
    return dict.fromkeys(indices, axis)


def _reduce(seen: Observed, node: Node, axis: int) -> InputAxes:
    rank = seen.rank(node.inputs[0])
    axes = seen.integers(node, "axes", 1)
    if not axes:
        return None
    remaining = [at for at in range(rank) if at not in axes and at - rank not in axes]
    if node.attrs.get("keepdims", 1):
        return {0: axis} if axis in remaining else None
    return {0: remaining[axis]} if remaining else None


def _transpose(seen: Observed, node: Node, axis: int) -> InputAxes:
    return {0: permutation(node, seen.rank(node.inputs[0]))[axis]}


def _slice(seen: Observed, node: Node, axis: int) -> InputAxes:
    axes = seen.integers(node, "axes", 3)
    if not axes or axis in axes or axis - seen.rank(node.inputs[0]) in axes:
        return None
    return {0: axis}


def _gather(seen: Observed, node: Node, axis: int) -> InputAxes:
    picked_axis = node.attrs.get("axis", 0) % seen.rank(node.inputs[0])
    index_rank = seen.rank(node.inputs[1])
    if axis < picked_axis:
        return {0: axis}
    if axis >= picked_axis + index_rank:
        return {0: axis - index_rank + 1}
    return None


def _matmul(seen: Observed, node: Node, axis: int) -> InputAxes:
    left_rank = seen.rank(node.inputs[0])
    right_rank = seen.rank(node.inputs[1])
    if min(left_rank, right_rank) < 2 or node.attrs.get("transBatchA") or node.attrs.get("transBatchB"):
        return None
    from_end = seen.rank(node.outputs[0]) - axis
    if from_end > 2:  # a batch axis
        return _pointwise(seen, node, axis) if right_rank == 2 else None
    if from_end == 1:  # the columns, as with the keys in attention scores
        column_axis = right_rank - 2 if node.attrs.get("transB") else right_rank - 1
        return {1: column_axis} if right_rank > 2 else None
    addend = _broadcast(seen, node, axis, [2])  # Gemm's C
    if addend is None or left_rank < right_rank:
        return None
    row_axis = left_rank - 1 if node.attrs.get("transA") else left_rank - 2
    return {0: row_axis} | addend


def _fused_attention(seen: Observed, node: Node, axis: int) -> InputAxes:
    """The rows of a fused attention op follow its queries, and the rows of its bias."""
    bias = score_bias_index(node)
    uses_positions = any(
        value for name, value in node.attrs.items() if name in ("is_causal", "unidirectional") or "window" in name
    )
    has_cache = any(node.inputs[bias + 1 :]) or any(node.outputs[1:])
    has_packed_inputs = not node.input(2)
    has_mask_per_query = bool(node.domain) and len(seen.shape.get(node.input(4), ())) > 2
    if uses_positions or has_cache or has_packed_inputs or has_mask_per_query:
        return None
    if axis != seen.rank(node.outputs[0]) - 2:
        return None
    bias_rows = _broadcast(seen, node, axis, [bias])
    return None if bias_rows is None else {0: axis} | bias_rows


# A row is a domain, one or more op types separated by spaces, and their rule. Pointwise ops need no row.
_ROWS: list[tuple[str, str, Callable[[Observed, Node, int], InputAxes]]] = [
    ("", "Softmax LayerNormalization RMSNormalization SimplifiedLayerNormalization", _layer_norm),
    (ORT, "SkipLayerNormalization SkipSimplifiedLayerNormalization", _layer_norm),
    ("", "BatchNormalization", _batch_norm),
    ("", "LpNormalization", partial(_along_one_axis, default=-1)),
    ("", "Concat Split", partial(_along_one_axis, default=0)),
    ("", "ReduceMean ReduceSum ReduceMax ReduceMin ReduceL1 ReduceL2 ReduceSumSquare", _reduce),
    ("", "Transpose", _transpose),
    ("", "Expand", _expand),
    ("", "Slice", _slice),
    ("", "Gather", _gather),
    ("", "MatMul Gemm", _matmul),
    (ORT, "FusedMatMul", _matmul),
    ("", "Attention", _fused_attention),
    (ORT, "MultiHeadAttention", _fused_attention),
]
_RULES = {(domain, op_type): rule for domain, op_types, rule in _ROWS for op_type in op_types.split()}
