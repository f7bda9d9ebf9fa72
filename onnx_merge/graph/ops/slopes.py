"""The gradients of activations and other elementwise functions of one value."""

from collections.abc import Callable

import numpy as np

from ..core.net import Node
from .elementwise import broadcasting
from .tape import MIN_DIVISOR, Tape

STEP = 2**-8  # of a central difference, whose error in float32 is least about here
_GELU_RANGE = 8.0  # further from zero than this, Gelu's slope is constant
_LEAST_EXPONENT = -30.0  # Exp of much less gives subnormal floats, which are slow
_MIN_INVERSE_SLOPE = 1e-6  # Asin, Acos and Acosh are infinitely steep at the ends of their domains


def _erf_slope(tape: Tape, x: str, y: str) -> str:
    exponent = tape.Max(tape.Mul(x, tape.Neg(x)), _LEAST_EXPONENT)
    return tape.Mul(tape.Exp(exponent), 2 / np.pi**0.5)


def _hard_swish_slope(tape: Tape, x: str, y: str) -> str:
    """HardSwish is x · HardSigmoid(x), whose second factor rises by 1/6 between -3 and 3."""
    rising = tape.ones_where(tape.Less(tape.Abs(x), 3.0))
    return tape.Add(tape.HardSigmoid(x, alpha=1 / 6), tape.Mul(tape.Mul(rising, x), 1 / 6))


# The derivative dy/dx of each op, from its input x and its output y.
DERIVATIVES: dict[str, Callable[[Tape, str, str], str]] = {
    "Relu": lambda tape, x, y: tape.ones_where(tape.Greater(y, 0.0)),
    "Abs": lambda tape, x, y: tape.Sign(x),
    "ThresholdedRelu": lambda tape, x, y: tape.Abs(tape.Sign(y)),
    "Shrink": lambda tape, x, y: tape.Abs(tape.Sign(y)),
    "HardSwish": _hard_swish_slope,
    "Sigmoid": lambda tape, x, y: tape.Sub(y, tape.Mul(y, y)),
    "Tanh": lambda tape, x, y: tape.Sub(1.0, tape.Mul(y, y)),
    "Erf": _erf_slope,
    "Exp": lambda tape, x, y: y,
    "Log": lambda tape, x, y: tape.Reciprocal(x),
    "Sqrt": lambda tape, x, y: tape.Div(0.5, tape.Max(y, MIN_DIVISOR)),
    "Reciprocal": lambda tape, x, y: tape.Neg(tape.Mul(y, y)),
    "Sin": lambda tape, x, y: tape.Cos(x),
    "Cos": lambda tape, x, y: tape.Neg(tape.Sin(x)),
    "Tan": lambda tape, x, y: tape.Add(1.0, tape.Mul(y, y)),
    "Asin": lambda tape, x, y: tape.Div(1.0, tape.Max(tape.Cos(y), _MIN_INVERSE_SLOPE)),
    "Acos": lambda tape, x, y: tape.Div(-1.0, tape.Max(tape.Sin(y), _MIN_INVERSE_SLOPE)),
    "Acosh": lambda tape, x, y: tape.Div(1.0, tape.Max(tape.Sinh(y), _MIN_INVERSE_SLOPE)),
    "Atanh": lambda tape, x, y: tape.Div(1.0, tape.Sub(1.0, tape.Mul(x, x))),
}


def formula_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate an op that is listed in `DERIVATIVES`."""
    derivative = DERIVATIVES[node.op]
    return tape.Mul(grad, derivative(tape, node.inputs[0], node.outputs[0]))


def zero_gradient(tape: Tape, node: Node, grad: str, index: int) -> None:
    """Differentiate an op whose output is a step function of its input, or ignores its values."""
    return None


def numeric_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate any smooth activation by a central difference."""
    x = node.inputs[0]
    step = tape.Clip(tape.Mul(tape.Abs(x), STEP / 8), STEP)  # it grows with x, or rounding would lose it
    rise = _central_difference(tape, node.op, node, x, step)
    return tape.Mul(grad, tape.Div(rise, tape.Add(step, step)))


@broadcasting
def gelu_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Gelu, or a form that adds a bias first, by a central difference with a fixed step."""
    x = tape.Add(*node.inputs) if node.input(1) else node.inputs[0]
    x = tape.Clip(x, -_GELU_RANGE, _GELU_RANGE)
    rise = _central_difference(tape, node.op.removeprefix("Bias"), node, x, STEP)
    return tape.Mul(grad, tape.Mul(rise, 0.5 / STEP))


def _central_difference(tape: Tape, op: str, node: Node, x: str, step: str | float) -> str:
    """Return op(x + step) - op(x - step), where the op has the node's domain and attributes."""
    above = tape.add(op, tape.Add(x, step), domain=node.domain, **node.attrs)
    below = tape.add(op, tape.Sub(x, step), domain=node.domain, **node.attrs)
    return tape.Sub(above, below)


def hard_sigmoid_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate HardSigmoid, whose slope is alpha where 0 < y < 1 and zero elsewhere."""
    y = node.outputs[0]
    scaled = tape.Mul(grad, node.attrs.get("alpha", 0.2))
    rising = tape.Ceil(tape.Sub(y, tape.Mul(y, y)))
    return tape.Mul(scaled, rising)


@broadcasting
def leaky_relu_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate LeakyRelu, and PRelu, whose second input is the slope below zero."""
    x = node.inputs[0]
    if index == 1:
        return tape.Mul(grad, tape.Min(x, 0.0))
    alpha = node.input(1) or node.attrs.get("alpha", 0.01)
    positive = tape.ones_where(tape.Greater(x, 0.0))
    slope = tape.Add(tape.Mul(positive, tape.Sub(1.0, alpha)), alpha)
    return tape.Mul(grad, slope)
