"""Ops that normalise or reduce along some axes."""

from collections.abc import Sequence
from math import prod

import numpy as np

from ...arrays import Array
from ..core.net import Node
from ..layers.layer import is_inference_norm
from ..units.tracer import Editor, Kind, Tracer, varying
from .tape import NoGradient, Tape


def channel_norm(t: Tracer, node: Node) -> None:
    """BatchNormalization and InstanceNormalization."""
    if not is_inference_norm(node) or not all(t.net.constant(name) for name in node.inputs[1:]):
        return t.refuse(node, f"{node} is in training mode, or its parameters are computed")
    own, reason = t.labels[node.inputs[0]], f"{node} normalises across its units"
    if node.op == "InstanceNormalization" and _averaged(t, node, own, range(2, own.ndim), reason):
        t.derive(node.outputs[0], [own], "opaque")
    elif (labels := t.only(node.inputs[0], 1, reason)) is not None:
        cuts = [t.cut(node, index, labels.ravel(), gain=index == 1) for index in range(1, len(node.inputs))]
        t.derive(node.outputs[0], [labels], "general", cuts=cuts)


def softmax(t: Tracer, node: Node) -> None:
    rank = t.seen.rank(node.inputs[0])
    axis = node.attrs.get("axis", -1 if t.net.opset >= 13 else 1) % rank
    axes = [axis] if t.net.opset >= 13 else range(axis, rank)
    if (labels := t.mix(t.labels[node.inputs[0]], axes, f"{node} mixes its units")) is not None:
        t.derive(node.outputs[0], [labels], "general", even=False)


def _averaged(t: Tracer, node: Node, labels: Array, axes: Sequence[int], reason: str) -> bool:
    """Whether a mean spans all the units of one layer. Then each counts, though others can take its place.

    A residual stream would lose too much: every block after it reads the same mean.
    """
    if found := set() < set(varying(labels)) <= set(axes) and len(t.writers[node.inputs[0]]) == 1:
        t.inexact.append((labels, reason))
    return found


def layer_norm(t: Tracer, node: Node) -> None:
    rank, reason = t.seen.rank(node.inputs[0]), f"{node} normalises across its units"
    axes = range(node.attrs.get("axis", -1) % rank, rank)
    if any(node.outputs[1:]) or any(n in t.labels or t.seen.rank(n) > len(axes) for n in node.inputs[1:] if n):
        return t.refuse(node, reason)
    own, given = t.labels[node.inputs[0]], [index for index in (1, 2) if node.input(index)]
    if all(t.net.constant(node.inputs[index]) for index in given) and _averaged(t, node, own, axes, reason):
        t.derive(node.outputs[0], [own], "opaque", cuts=[t.cut(node, index, own) for index in given])
    elif (labels := t.mix(own, axes, reason)) is not None:
        t.derive(node.outputs[0], [labels], "general", even=False)


def group_norm(t: Tracer, node: Node) -> None:
    """The channels of each group are one unit; those of a lone group go singly, and inexactly."""
    count, reason = node.attrs["num_groups"], f"{node} normalises across its units"
    if not all(map(t.net.constant, node.inputs[1:])):
        return t.refuse(node, f"the parameters of {node} are computed")
    if (labels := t.only(node.inputs[0], 1, reason)) is None:
        return
    groups = t.fresh([count])
    if count > 1:
        t.tie(labels.reshape(count, -1), groups[:, None])
    elif not _averaged(t, node, labels, [1], reason):
        return t.refuse(node, reason)
    each = groups if t.seen.shape[node.inputs[1]] == (count,) else labels.ravel()  # before opset 21
    t.derive(node.outputs[0], [labels], "opaque", cuts=[t.cut(node, index, each) for index in (1, 2)])

    def edit(e: Editor) -> None:
        if count > 1 and (kept := e.kept(groups)):
            e.net.set_attribute(node.key, "num_groups", int(kept[1].sum()))

    t.edits.append(edit)


def reduce(t: Tracer, node: Node) -> None:
    source = node.inputs[0]
    if (axes := t.integers(node, "axes", 1)) is None or source not in t.labels:
        return t.refuse(node, f"the axes of {node} are computed")
    rank = t.seen.rank(source)
    axes = [axis % rank for axis in axes] or ([] if node.attrs.get("noop_with_empty_axes") else list(range(rank)))
    reason = f"{node} reduces across its units"
    if node.op == "ReduceMean" and node.attrs.get("keepdims", 1) and _averaged(t, node, t.labels[source], axes, reason):
        return
    if (labels := t.mix(t.labels[source], axes, reason)) is not None:
        kinds: dict[str, Kind] = {"Mean": "linear", "Sum": "linear", "Max": "homogeneous", "Min": "homogeneous"}
        name = node.op.removeprefix("Reduce")
        even = name in ("Mean", "Max", "Min") or not t.seen.dynamic[source] & set(axes)
        labels = labels if node.attrs.get("keepdims", 1) else labels.squeeze(tuple(axes))
        t.derive(node.outputs[0], [labels], kinds.get(name, "general"), even)


def softmax_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    y, axes = node.outputs[0], [node.attrs.get("axis", -1)]
    if node.op == "LogSoftmax":
        return t.Sub(g, t.Mul(t.Exp(y), t.ReduceSum(g, axes=axes)))
    return t.Mul(y, t.Sub(g, t.ReduceSum(t.Mul(g, y), axes=axes)))


def reduce_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """The Reduce ops and the global pools."""
    x, shape = node.inputs[0], t.shape[node.inputs[0]]
    everything = () if node.attrs.get("noop_with_empty_axes") else range(len(shape))
    axes = range(2, len(shape)) if "Global" in node.op else t.known(node, "axes", 1) or everything
    kept = [1 if axis in axes or axis - len(shape) in axes else size for axis, size in enumerate(shape)]
    g, y, p = t.reshaped(g, *kept), t.reshaped(node.outputs[0], *kept), float(node.attrs.get("p", 2))
    match node.op.removeprefix("Reduce").removeprefix("Global").removesuffix("Pool"):
        case "Max" | "Min":
            best = t.ones_where(t.Equal(x, y))
            return t.Mul(best, t.Div(g, t.unbroadcast(best, shape, tuple(kept))))
        case "L2" | "Lp":
            return t.Mul(t.Mul(g, t.Sign(x)), t.Pow(t.Div(t.Abs(x), t.Max(y, 1e-12)), p - 1))
        case "L1":
            return t.Mul(g, t.Sign(x))
        case "SumSquare":
            return t.Mul(t.Add(g, g), x)
        case "Prod":
            x = t.Where(t.Equal(x, 0.0), 1e-20, x)
            return t.Mul(g, t.Div(t.ReduceProd(x, axes=list(axes)), x)) if axes else g
        case "LogSumExp":
            return t.Mul(g, t.Exp(t.Sub(x, y)))
        case "LogSum":
            g = t.Div(g, t.Exp(y))
        case "Mean" | "Average":
            g = t.Mul(g, prod(kept) / prod(shape))
    return t.Expand(g, list(shape))


def _standardised(t: Tape, node: Node, x: str, g: str, axes: list[int]) -> tuple[str, str]:
    """`x` at unit variance along `axes`, and the gradient at `x` from `g`, which is at that result."""
    centred = "RMS" not in node.op and "Simplified" not in node.op
    x = t.Sub(x, t.ReduceMean(x, axes=axes)) if centred else x
    epsilon = node.attrs.get("epsilon", 1e-12 if node.domain else 1e-5)
    inverse = t.Reciprocal(t.Sqrt(t.Add(t.ReduceMean(t.Mul(x, x), axes=axes), epsilon)))
    along = t.Mul(x, t.Mul(t.ReduceMean(t.Mul(g, x), axes=axes), t.Mul(inverse, inverse)))
    return t.Mul(x, inverse), t.Mul(t.Sub(t.Sub(g, t.ReduceMean(g, axes=axes)) if centred else g, along), inverse)


def layer_norm_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """Also of onnxruntime's Skip forms, which normalise a sum, and may return it."""
    x, shape, scale = node.inputs[0], t.shape[node.inputs[0]], 2 if node.domain else 1
    bias = -1 if "Simplified" in node.op else scale + 1
    if node.domain:
        x = t.Sum(*(name for at, name in enumerate(node.inputs) if name and at not in (scale, bias)))
    axes = list(range(node.attrs.get("axis", -1) % len(shape), len(shape)))
    standard, at_x = _standardised(t, node, x, t.Mul(g, node.inputs[scale]), axes)
    at_x = t.Sum(at_x, *(t.gradient(name) for name in node.outputs[3:] if name in t.shares)) if node.domain else at_x
    return t.unbroadcast({scale: t.Mul(g, standard), bias: g}.get(index, at_x), shape, t.shape[node.inputs[index]])


def channel_norm_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """Batch, instance and group normalisation, on values seen as `[batch, groups, parameters of each, rest]`."""
    if index > 2 or node.attrs.get("training_mode"):
        raise NoGradient
    shape, count = t.shape[node.inputs[0]], prod(t.shape[node.inputs[1]])
    groups = node.attrs.get("num_groups", count)
    wide = (shape[0], groups, count // groups, prod(shape[1:]) // count)
    spread = (*wide[1:3], 1)
    x, grouped = t.reshaped(node.inputs[0], *wide), t.reshaped(g, *wide)
    scale, _, *stored = (t.reshaped(name, *spread) for name in node.inputs[1:])
    if stored:
        inverse = t.Reciprocal(t.Sqrt(t.Add(stored[1], node.attrs.get("epsilon", 1e-5))))
        standard = t.Mul(t.Sub(x, stored[0]), inverse)
        at_x = t.Mul(g, t.reshaped(t.Mul(scale, inverse), count, *[1] * (len(shape) - 2)))
    else:
        standard, at_x = _standardised(t, node, x, t.Mul(grouped, scale), [2, 3])
        at_x = t.reshaped(at_x, *shape)
    if not index:
        return at_x
    g = t.unbroadcast(t.Mul(grouped, standard) if index == 1 else grouped, wide, spread)
    return t.reshaped(g, *t.shape[node.inputs[index]])


def lp_norm_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    x, y, axes, first = node.inputs[0], node.outputs[0], [node.attrs.get("axis", -1)], node.attrs.get("p") == 1
    along = t.Mul(t.Sign(x) if first else y, t.ReduceSum(t.Mul(g, y), axes=axes))
    return t.Div(t.Sub(g, along), t.Max(t.add("ReduceL1" if first else "ReduceL2", x, axes=axes), 1e-12))


def lrn_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    x, shape, size, beta = node.inputs[0], t.shape[node.inputs[0]], node.attrs["size"], node.attrs.get("beta", 0.75)
    band = np.tri(shape[1], k=(size - 1) // 2, dtype=np.float32) - np.tri(
        shape[1], k=-(size // 2) - 1, dtype=np.float32
    )
    band *= node.attrs.get("alpha", 1e-4) / size
    base = t.Add(t.transform(t.Mul(x, x), len(shape), 1, band), node.attrs.get("bias", 1.0))
    shared = t.transform(t.Div(t.Mul(g, node.outputs[0]), base), len(shape), 1, band.T)
    return t.Sub(t.Mul(g, t.Pow(base, -beta)), t.Mul(t.Mul(x, 2 * beta), shared))
