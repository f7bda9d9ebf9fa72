"""Gradients of the ops that work place by place, and of those that normalise or reduce along some axes."""

from collections.abc import Callable
from math import pi, prod

from ...net import Node
from .tape import Gradient, NoGradient, Tape

STEP = 2**-8  # of a central difference, whose error in float32 is least about here


def _broadcast(rule: Callable[[Tape, Node, str, int], str]) -> Gradient:
    return lambda t, node, g, index: t.unbroadcast(
        rule(t, node, g, index), t.shape[node.outputs[0]], t.shape[node.inputs[index]]
    )


def _slope(slope: Callable[[Tape, str, str], str]) -> Gradient:
    """From the derivative as a function of the input and the output."""
    return lambda t, node, g, index: t.Mul(g, slope(t, node.inputs[0], node.outputs[0]))


def flat(t: Tape, node: Node, g: str, index: int) -> None:
    return None


def identity(t: Tape, node: Node, g: str, index: int) -> str | None:
    """Further inputs give only a type, a shape or a mode."""
    return None if index else t.unbroadcast(g, t.shape[node.outputs[0]], t.shape[node.inputs[0]])


@_broadcast
def numeric(t: Tape, node: Node, g: str, index: int) -> str:
    """A central difference of the op itself, which serves any activation."""
    x = node.inputs[index]
    up, down = (
        t.add(
            node.op, *node.inputs[:index], t.Add(x, step), *node.inputs[index + 1 :], domain=node.domain, **node.attrs
        )
        for step in (STEP, -STEP)
    )
    return t.Mul(g, t.Mul(t.Sub(up, down), 0.5 / STEP))


@_broadcast
def power(t: Tape, node: Node, g: str, index: int) -> str:
    if index:
        return t.Mul(t.Mul(g, node.outputs[0]), t.Log(node.inputs[0]))
    exponent = t.Cast(node.inputs[1], to=1)
    return t.Mul(t.Mul(g, exponent), t.Pow(node.inputs[0], t.Sub(exponent, 1.0)))


@_broadcast
def divide(t: Tape, node: Node, g: str, index: int) -> str:
    share = t.Div(g, node.inputs[1])
    return t.Neg(t.Mul(share, node.outputs[0])) if index else share


add = _broadcast(lambda t, node, g, index: g)
subtract = _broadcast(lambda t, node, g, index: t.Neg(g) if index or node.op == "Neg" else g)
mean = _broadcast(lambda t, node, g, index: t.Mul(g, 1 / len(node.inputs)))
multiply = _broadcast(lambda t, node, g, index: t.Mul(g, node.inputs[1 - index]))
where = _broadcast(lambda t, node, g, index: t.Where(node.inputs[0], *((g, 0.0) if index == 1 else (0.0, g))))
chosen = _broadcast(lambda t, node, g, index: t.Mul(g, t.ones_where(t.Equal(node.inputs[index], node.outputs[0]))))
relu = _slope(lambda t, x, y: t.ones_where(t.Greater(y, 0.0)))
sigmoid = _slope(lambda t, x, y: t.Sub(y, t.Mul(y, y)))
tanh = _slope(lambda t, x, y: t.Sub(1.0, t.Mul(y, y)))
exp = _slope(lambda t, x, y: y)
log = _slope(lambda t, x, y: t.Reciprocal(x))
sqrt = _slope(lambda t, x, y: t.Div(0.5, t.Max(y, 1e-12)))
reciprocal = _slope(lambda t, x, y: t.Neg(t.Mul(y, y)))
erf = _slope(lambda t, x, y: t.Mul(t.Exp(t.Max(t.Mul(x, t.Neg(x)), -30.0)), 2 / pi**0.5))  # no slow subnormals


def softmax(t: Tape, node: Node, g: str, index: int) -> str:
    y, axes = node.outputs[0], [node.attrs.get("axis", -1)]
    if node.op == "LogSoftmax":
        return t.Sub(g, t.Mul(t.Exp(y), t.ReduceSum(g, axes=axes)))
    return t.Mul(y, t.Sub(g, t.ReduceSum(t.Mul(g, y), axes=axes)))


def reduce(t: Tape, node: Node, g: str, index: int) -> str:
    """The Reduce ops and the global pools."""
    x, shape = node.inputs[0], t.shape[node.inputs[0]]
    everything = () if node.attrs.get("noop_with_empty_axes") else range(len(shape))
    axes = range(2, len(shape)) if "Global" in node.op else t.known(node, "axes", 1) or everything
    kept = [1 if axis in axes or axis - len(shape) in axes else size for axis, size in enumerate(shape)]
    g, y, p = t.reshaped(g, *kept), t.reshaped(node.outputs[0], *kept), float(node.attrs.get("p", 2))
    match node.op.removeprefix("Reduce").removeprefix("Global").removesuffix("Pool"):
        case "Max" | "Min":
            best = t.ones_where(t.Equal(x, y))
            return t.Mul(best, t.Div(g, t.ReduceSum(best, axes=list(axes))))
        case "L2" | "Lp":
            return t.Mul(t.Mul(g, t.Sign(x)), t.Pow(t.Div(t.Abs(x), t.Max(y, 1e-12)), p - 1))
        case "L1":
            return t.Mul(g, t.Sign(x))
        case "SumSquare":
            return t.Mul(t.Add(g, g), x)
        case "Prod":
            return t.Div(t.Mul(g, y), x)
        case "LogSumExp":
            return t.Mul(g, t.Exp(t.Sub(x, y)))
        case "LogSum":
            g = t.Div(g, t.Exp(y))
        case "Mean" | "Average":
            g = t.Mul(g, prod(kept) / prod(shape))
    return t.Expand(g, list(shape))


def normalisation(t: Tape, node: Node, g: str, index: int) -> str:
    """Layer, RMS, instance and batch normalisation. Each of their parameters may be a computed value."""
    x, scale, shape = node.inputs[0], node.inputs[1], t.shape[node.inputs[0]]
    own, axes = t.shape[node.inputs[index]], list(range(node.attrs.get("axis", -1) % len(shape), len(shape)))
    spread, epsilon = own, node.attrs.get("epsilon", 1e-5)
    if node.op in ("InstanceNormalization", "BatchNormalization"):
        spread, axes = (shape[1], *[1] * (len(shape) - 2)), list(range(2, len(shape)))
        scale = t.reshaped(scale, *spread)
    if index > 2 or node.attrs.get("training_mode"):
        raise NoGradient
    if index == 2:
        return t.reshaped(t.unbroadcast(g, shape, spread), *own)
    centred = node.op in ("LayerNormalization", "InstanceNormalization")
    if stored := node.op == "BatchNormalization":
        centre, variance = (t.reshaped(name, *spread) for name in node.inputs[3:])
        x = t.Sub(x, centre)
    else:
        x = t.Sub(x, t.ReduceMean(x, axes=axes)) if centred else x
        variance = t.ReduceMean(t.Mul(x, x), axes=axes)
    inverse = t.Reciprocal(t.Sqrt(t.Add(variance, epsilon)))
    if index:
        return t.reshaped(t.unbroadcast(t.Mul(g, t.Mul(x, inverse)), shape, spread), *own)
    if stored:
        return t.Mul(g, t.Mul(scale, inverse))
    g = t.Mul(g, scale)
    along = t.Mul(x, t.Mul(t.ReduceMean(t.Mul(g, x), axes=axes), t.Mul(inverse, inverse)))
    return t.Mul(t.Sub(t.Sub(g, t.ReduceMean(g, axes=axes)) if centred else g, along), inverse)
