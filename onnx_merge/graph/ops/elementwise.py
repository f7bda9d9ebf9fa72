"""Rules for ops that work place by place, and for those that normalise or reduce along some axes."""

from collections.abc import Sequence

import numpy as np

from ...arrays import Array
from ..layers import is_inference_norm
from ..net import Node
from ..tracer import Kind, Tracer, varying

Operand = tuple[int, Array | None, tuple[int, ...]]  # input index, labels, shape


def join(t: Tracer, node: Node, operands: Sequence[Operand], kind: Kind) -> Array | None:
    """Tie the units that broadcast against each other, and let constant operands follow them."""
    rank = t.seen.rank(node.outputs[0])
    tracked = [x.reshape((1,) * (rank - x.ndim) + x.shape) for _, x, _ in operands if x is not None]
    if not tracked:
        return None
    if np.prod(np.broadcast_shapes(*(x.shape for x in tracked))) > max(x.size for x in tracked):
        t.refuse(node, f"{node} pairs units that lie along different axes")
        return None
    constants, even = [], True
    for index, labels, shape in operands:
        name = node.inputs[index]
        if labels is not None:
            continue
        wide = {axis for axis, size in enumerate(shape, rank - len(shape)) if size != 1}
        if t.net.constant(name) and kind != "opaque":
            constants.append((index, wide))
            continue
        if kind != "opaque":
            wide |= {axis + rank - len(shape) for axis in t.seen.dynamic[name]}
        mixed = [t.mix(x, wide, f"{node} joins it to '{name}', whose width is fixed") for x in tracked]
        tracked, even = [x for x in mixed if x is not None], False
        if len(tracked) < len(mixed):
            t.refuse(node, f"{node} joins it to '{name}', whose width is fixed")
            return None
    widest = max(tracked, key=np.size)
    even = even and all(wide <= set(varying(widest)) for _, wide in constants)
    cuts = [t.cut(node, index, widest, gain=node.op == "Mul") for index, _ in constants]
    if len(tracked) > 1 and kind in ("linear", "homogeneous"):
        kind = "product" if node.op == "Mul" else "general"
    return t.derive(node.outputs[0], tracked, kind, even, cuts)


def broadcast(t: Tracer, node: Node, kind: Kind) -> Array | None:
    operands = [(i, t.labels.get(name), t.seen.shape[name]) for i, name in enumerate(node.inputs) if name]
    return join(t, node, operands, kind)


def linear(t: Tracer, node: Node) -> None:
    broadcast(t, node, "linear")


def general(t: Tracer, node: Node) -> None:
    broadcast(t, node, "general")


def rectifier(t: Tracer, node: Node) -> None:
    broadcast(t, node, "homogeneous" if node.inputs[0] in t.labels else "general")


def add(t: Tracer, node: Node) -> None:
    labels = broadcast(t, node, "general")
    if labels is not None and len({t.writers[name] for name in node.inputs if name in t.labels}) > 1:
        t.marks["residual"].append(labels)


def divide(t: Tracer, node: Node) -> None:
    broadcast(t, node, "general" if node.inputs[1] in t.labels else "linear")


def cast(t: Tracer, node: Node) -> None:
    if (labels := t.labels.get(node.inputs[0])) is not None:
        wide = t.seen.dtype[node.outputs[0]] in (np.float32, np.float64)
        t.derive(node.outputs[0], [labels], "linear" if wide else "general")


def dropout(t: Tracer, node: Node) -> None:
    if (node.input(2) and t.seen.values(node.inputs[2]) != [False]) or node.inputs[0] not in t.labels:
        return t.refuse(node, f"{node} is in training mode")
    for output in filter(None, node.outputs):
        t.derive(output, [t.labels[node.inputs[0]]], "linear" if output == node.outputs[0] else "opaque")


def channel_norm(t: Tracer, node: Node) -> None:
    """BatchNormalization and InstanceNormalization."""
    if not is_inference_norm(node) or not all(t.net.constant(name) for name in node.inputs[1:]):
        return t.refuse(node, f"{node} is in training mode, or its parameters are computed")
    if (labels := t.only(node.inputs[0], 1, f"{node} normalises across its units")) is not None:
        cuts = [t.cut(node, index, labels.ravel(), gain=index == 1) for index in range(1, len(node.inputs))]
        t.derive(node.outputs[0], [labels], "general", cuts=cuts)


def softmax(t: Tracer, node: Node) -> None:
    rank = t.seen.rank(node.inputs[0])
    axis = node.attrs.get("axis", -1 if t.net.opset >= 13 else 1) % rank
    axes = [axis] if t.net.opset >= 13 else range(axis, rank)
    if (labels := t.mix(t.labels[node.inputs[0]], axes, f"{node} mixes its units")) is not None:
        t.derive(node.outputs[0], [labels], "general", even=False)


def layer_norm(t: Tracer, node: Node) -> None:
    rank, reason = t.seen.rank(node.inputs[0]), f"{node} normalises across its units"
    axes = range(node.attrs.get("axis", -1) % rank, rank)
    if any(node.outputs[1:]) or any(n in t.labels or t.seen.rank(n) > len(axes) for n in node.inputs[1:] if n):
        return t.refuse(node, reason)
    if (labels := t.mix(t.labels[node.inputs[0]], axes, reason)) is not None:
        t.derive(node.outputs[0], [labels], "general", even=False)


def reduce(t: Tracer, node: Node) -> None:
    source = node.inputs[0]
    if (axes := t.integers(node, "axes", 1)) is None or source not in t.labels:
        return t.refuse(node, f"the axes of {node} are computed")
    rank = t.seen.rank(source)
    axes = [axis % rank for axis in axes] or ([] if node.attrs.get("noop_with_empty_axes") else list(range(rank)))
    if (labels := t.mix(t.labels[source], axes, f"{node} reduces across its units")) is not None:
        kinds: dict[str, Kind] = {"Mean": "linear", "Sum": "linear", "Max": "homogeneous", "Min": "homogeneous"}
        name = node.op.removeprefix("Reduce")
        even = name in ("Mean", "Max", "Min") or not t.seen.dynamic[source] & set(axes)
        labels = labels if node.attrs.get("keepdims", 1) else labels.squeeze(tuple(axes))
        t.derive(node.outputs[0], [labels], kinds.get(name, "general"), even)
