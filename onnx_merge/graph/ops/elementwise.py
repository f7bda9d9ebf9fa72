"""Ops that work place by place."""

from collections.abc import Callable, Sequence

import numpy as np

from ...arrays import Array
from ..core.net import Node
from ..units.tracer import Kind, Tracer, varying
from .tape import Gradient, Tape

STEP = 2**-8  # of a central difference, whose error in float32 is least about here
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
        if kind != "opaque":
            t.want(node, index, max(tracked, key=np.size))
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
    writers = {t.writers[name] for name in node.inputs if name in t.labels} - {frozenset()}
    if labels is not None and len(writers) > 1 and not _conditions(t, node):
        t.marks["residual"].append(labels)


def _conditions(t: Tracer, node: Node) -> bool:
    """Whether an Add brings in a condition, such as a time embedding: an operand that fewer of the inputs affect."""
    if len(t.net.inputs) < 2:
        return False
    behind = [{x for before in t.net.upstream([name]) for x in before.reads} for name in node.inputs]
    fed = {frozenset(value.name for value in t.net.inputs if value.name in found) for found in behind}
    return len(fed) > 1 and not any(name in found for name in node.inputs for found in behind)


def divide(t: Tracer, node: Node) -> None:
    broadcast(t, node, "general" if node.inputs[1] in t.labels else "linear")


def cast(t: Tracer, node: Node) -> None:
    if (labels := t.labels.get(node.inputs[0])) is not None:
        wide = t.seen.dtype[node.outputs[0]] in (np.float32, np.float64)
        t.derive(node.outputs[0], [labels], "linear" if wide else "general")
        t.writers[node.outputs[0]] = t.writers[node.inputs[0]]  # CastLike's other input lends only its type


def dropout(t: Tracer, node: Node) -> None:
    if (node.input(2) and t.seen.values(node.inputs[2]) != [False]) or node.inputs[0] not in t.labels:
        return t.refuse(node, f"{node} is in training mode")
    for output in filter(None, node.outputs):
        t.derive(output, [t.labels[node.inputs[0]]], "linear" if output == node.outputs[0] else "opaque")


def unbroadcast(rule: Callable[[Tape, Node, str, int], str]) -> Gradient:
    """From a gradient in the output's shape."""
    return lambda t, node, g, index: t.unbroadcast(
        rule(t, node, g, index), t.shape[node.outputs[0]], t.shape[node.inputs[index]]
    )


def slope(derivative: Callable[[Tape, str, str], str]) -> Gradient:
    """From the derivative as a function of the input and the output."""
    return lambda t, node, g, index: t.Mul(g, derivative(t, node.inputs[0], node.outputs[0]))


def zero_gradient(t: Tape, node: Node, g: str, index: int) -> None:
    return None


def identity_gradient(t: Tape, node: Node, g: str, index: int) -> str | None:
    """Further inputs give only a type, a shape or a mode."""
    return None if index else t.unbroadcast(g, t.shape[node.outputs[0]], t.shape[node.inputs[0]])


def _difference(t: Tape, op: str, node: Node, x: str, step: str | float) -> str:
    up, down = (t.add(op, move(x, step), domain=node.domain, **node.attrs) for move in (t.Add, t.Sub))
    return t.Sub(up, down)


def numeric(t: Tape, node: Node, g: str, index: int) -> str:
    """A central difference, which serves any smooth activation. The step grows with x, or rounding would lose it."""
    step = t.Clip(t.Mul(t.Abs(node.inputs[0]), STEP / 8), STEP)
    return t.Mul(g, t.Div(_difference(t, node.op, node, node.inputs[0], step), t.Add(step, step)))


@unbroadcast
def gelu_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """The slope is constant past ±8, so a fixed step serves."""
    x = t.Clip(t.Add(*node.inputs) if node.input(1) else node.inputs[0], -8.0, 8.0)
    return t.Mul(g, t.Mul(_difference(t, node.op.removeprefix("Bias"), node, x, STEP), 0.5 / STEP))


def erf_slope(t: Tape, x: str, y: str) -> str:
    return t.Mul(t.Exp(t.Max(t.Mul(x, t.Neg(x)), -30.0)), 2 / np.pi**0.5)  # the floor avoids slow subnormals


def hard_sigmoid_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    y = node.outputs[0]
    return t.Mul(t.Mul(g, node.attrs.get("alpha", 0.2)), t.Ceil(t.Sub(y, t.Mul(y, y))))


def hard_swish_slope(t: Tape, x: str, y: str) -> str:
    inside = t.ones_where(t.Less(t.Abs(x), 3.0))
    return t.Add(t.HardSigmoid(x, alpha=1 / 6), t.Mul(t.Mul(inside, x), 1 / 6))


@unbroadcast
def leaky_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """LeakyRelu and PRelu."""
    if index:
        return t.Mul(g, t.Min(node.inputs[0], 0.0))
    alpha = node.input(1) or node.attrs.get("alpha", 0.01)
    return t.Mul(g, t.Add(t.Mul(t.ones_where(t.Greater(node.inputs[0], 0.0)), t.Sub(1.0, alpha)), alpha))


@unbroadcast
def power_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    x, exponent = node.inputs[0], t.Cast(node.inputs[1], to=1)
    if index:
        return t.Mul(t.Mul(g, node.outputs[0]), t.Log(t.Max(x, 1e-30)))
    power = x if np.all(t.fixed.get(node.inputs[1], 0) == 2) else t.Pow(x, t.Sub(exponent, 1.0))
    if np.any(t.fixed.get(node.inputs[1], 0) < 1):  # a root is infinitely steep at 0
        power = t.Where(t.IsInf(power), 0.0, power)
    return t.Mul(t.Mul(g, exponent), power)


@unbroadcast
def divide_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    share = t.Div(g, node.inputs[1])
    return t.Neg(t.Mul(share, node.outputs[0])) if index else share


@unbroadcast
def chosen_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """Max, Min and Clip. Of equal inputs, the first is chosen."""
    *earlier, own = (t.ones_where(t.Equal(name, node.outputs[0])) for name in node.inputs[: index + 1] if name)
    return t.Mul(g, t.Relu(t.Sub(own, t.Sum(*earlier))) if earlier else own)


add_gradient = unbroadcast(lambda t, node, g, index: g)
subtract_gradient = unbroadcast(lambda t, node, g, index: t.Neg(g) if index or node.op == "Neg" else g)
mean_gradient = unbroadcast(lambda t, node, g, index: t.Mul(g, 1 / len(node.inputs)))
multiply_gradient = unbroadcast(lambda t, node, g, index: t.Mul(g, node.inputs[1 - index]))
where_gradient = unbroadcast(lambda t, node, g, index: t.Where(node.inputs[0], *((g, 0.0) if index == 1 else (0.0, g))))
