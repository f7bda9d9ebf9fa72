"""Ops that work element by element: their unit rules, and the gradients of arithmetic.

The gradients of activations are in `slopes.py`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps

import numpy as np
from onnx import TensorProto

from ...arrays import Array
from ..core.net import Node
from ..units.tracer import Kind, Tracer, varying
from .tape import GradientRule, Shape, Tape


@dataclass(frozen=True)
class BroadcastOperand:
    """A node's input at `index`, with a `shape` that broadcasts against the output's, and its labels if it has any."""

    index: int
    labels: Array | None
    shape: Shape


def with_rank(labels: Array, rank: int) -> Array:
    """Put axes of length 1 in front, as broadcasting does."""
    return labels.reshape((1,) * (rank - labels.ndim) + labels.shape)


def join(tracer: Tracer, node: Node, operands: Sequence[BroadcastOperand], kind: Kind) -> Array | None:
    """Tie the units that broadcast against each other, and have constant operands cut along with them.

    Returns the labels of the node's output, or None if no units reach it.
    """
    rank = tracer.seen.rank(node.outputs[0])
    tracked = [with_rank(operand.labels, rank) for operand in operands if operand.labels is not None]
    if not tracked:
        return None
    if np.prod(np.broadcast_shapes(*(labels.shape for labels in tracked))) > max(labels.size for labels in tracked):
        tracer.refuse(node, f"{node} pairs units that lie along different axes")
        return None

    constants: dict[int, set[int]] = {}  # input index -> the output axes along which it varies
    even = True
    for operand in operands:
        if operand.labels is not None:
            continue
        name = node.inputs[operand.index]
        first_axis = rank - len(operand.shape)
        long_axes = {axis for axis, size in enumerate(operand.shape, first_axis) if size != 1}
        if kind != "opaque":
            tracer.want(node, operand.index, max(tracked, key=np.size))
            if tracer.net.constant(name):
                constants[operand.index] = long_axes
                continue
            long_axes |= {first_axis + axis for axis in tracer.seen.dynamic[name]}
        # This operand cannot be cut, so the axes along which it is not broadcast must keep their lengths.
        reason = f"{node} joins it to '{name}', whose width is fixed"
        mixed = [tracer.mix(labels, long_axes, reason) for labels in tracked]
        tracked = [labels for labels in mixed if labels is not None]
        even = False
        if len(tracked) < len(mixed):
            tracer.refuse(node, reason)
            return None

    widest = max(tracked, key=np.size)
    even = even and all(axes <= set(varying(widest)) for axes in constants.values())
    cuts = [tracer.cut(node, index, widest, gain=node.op == "Mul") for index in constants]
    if len(tracked) > 1 and kind in ("linear", "homogeneous"):
        kind = "product" if node.op == "Mul" else "general"
    return tracer.derive(node.outputs[0], tracked, kind, even, cuts)


def _join_inputs(tracer: Tracer, node: Node, kind: Kind) -> Array | None:
    operands = [
        BroadcastOperand(index, tracer.labels.get(name), tracer.seen.shape[name])
        for index, name in enumerate(node.inputs)
        if name
    ]
    return join(tracer, node, operands, kind)


def general_units(tracer: Tracer, node: Node) -> None:
    """Pass units through any elementwise op. All that is promised is that equal inputs give equal outputs."""
    _join_inputs(tracer, node, "general")


def linear_units(tracer: Tracer, node: Node) -> None:
    """Pass units through an op for which f(c·x) = c·f(x)."""
    _join_inputs(tracer, node, "linear")


def rectifier_units(tracer: Tracer, node: Node) -> None:
    """Pass units through an op like Relu, for which f(c·x) = c·f(x) holds of the first input if c > 0."""
    _join_inputs(tracer, node, "homogeneous" if node.inputs[0] in tracer.labels else "general")


def divide_units(tracer: Tracer, node: Node) -> None:
    """Pass units through a Div, which is linear in its numerator alone."""
    _join_inputs(tracer, node, "general" if node.inputs[1] in tracer.labels else "linear")


def add_units(tracer: Tracer, node: Node) -> None:
    """Pass units through a sum, and mark them as a residual stream if it joins the outputs of different layers."""
    labels = _join_inputs(tracer, node, "general")
    writers = {tracer.writers[name] for name in node.inputs if name in tracer.labels} - {frozenset()}
    if labels is not None and len(writers) > 1 and not _adds_condition(tracer, node):
        tracer.marks["residual"].append(labels)


def _adds_condition(tracer: Tracer, node: Node) -> bool:
    """Whether a sum brings in a condition, such as a time embedding: an operand that other model inputs affect."""
    net = tracer.net
    if len(net.inputs) < 2:
        return False
    model_inputs = frozenset(value.name for value in net.inputs)
    input_sets = set()
    for operand in node.inputs:
        ancestors = {name for earlier in net.upstream([operand]) for name in earlier.reads}
        if not ancestors.isdisjoint(node.inputs):  # one operand is computed from another, as in a residual block
            return False
        input_sets.add(model_inputs & ancestors)
    return len(input_sets) > 1


def cast_units(tracer: Tracer, node: Node) -> None:
    """Pass units through Cast or CastLike. Any type but float32 and float64 rounds too much to count as linear."""
    source = node.inputs[0]
    output = node.outputs[0]
    if source not in tracer.labels:
        return
    is_precise = tracer.seen.dtype[output] in (np.float32, np.float64)
    tracer.derive(output, [tracer.labels[source]], "linear" if is_precise else "general")
    tracer.writers[output] = tracer.writers[source]  # CastLike's other input lends only its type


def dropout_units(tracer: Tracer, node: Node) -> None:
    """Pass units through a Dropout that is switched off, to its result and to its mask."""
    may_train = node.input(2) and tracer.seen.values(node.inputs[2]) != [False]
    if may_train or node.inputs[0] not in tracer.labels:
        tracer.refuse(node, f"{node} is in training mode")
        return
    for output in filter(None, node.outputs):
        tracer.derive(output, [tracer.labels[node.inputs[0]]], "linear" if output == node.outputs[0] else "opaque")


# An op with one of these rules counts as pointwise.
UNIT_RULES = (general_units, linear_units, rectifier_units, divide_units, add_units, cast_units, dropout_units)


def broadcasting(rule: Callable[[Tape, Node, str, int], str]) -> GradientRule:
    """Decorate a gradient rule whose result has the output's shape, so that it is summed to the input's shape."""

    @wraps(rule)
    def summed(tape: Tape, node: Node, grad: str, index: int) -> str:
        share = rule(tape, node, grad, index)
        return tape.unbroadcast(share, tape.shape[node.outputs[0]], tape.shape[node.inputs[index]])

    return summed


def identity_gradient(tape: Tape, node: Node, grad: str, index: int) -> str | None:
    """Differentiate an op that copies or repeats its first input. Its other inputs give a type, a shape or a mode."""
    if index > 0:
        return None
    return tape.unbroadcast(grad, tape.shape[node.outputs[0]], tape.shape[node.inputs[0]])


@broadcasting
def add_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Add and Sum."""
    return grad


@broadcasting
def subtract_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Sub."""
    return grad if index == 0 else tape.Neg(grad)


def negate_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Neg."""
    return tape.Neg(grad)


@broadcasting
def mean_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Mean."""
    return tape.Mul(grad, 1 / len(node.inputs))


@broadcasting
def multiply_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Mul."""
    return tape.Mul(grad, node.inputs[1 - index])


@broadcasting
def divide_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Div."""
    at_numerator = tape.Div(grad, node.inputs[1])
    if index == 0:
        return at_numerator
    return tape.Neg(tape.Mul(at_numerator, node.outputs[0]))


@broadcasting
def power_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Pow, at the base or at the exponent."""
    base = node.inputs[0]
    exponent = tape.Cast(node.inputs[1], to=TensorProto.FLOAT)
    if index == 1:
        scaled = tape.Mul(grad, node.outputs[0])
        return tape.Mul(scaled, tape.Log(tape.Max(base, 1e-30)))  # the floor keeps the logarithm finite
    fixed_exponent = tape.fixed.get(node.inputs[1], 0)  # one that varies may be a root, like 0
    power = base if np.all(fixed_exponent == 2) else tape.Pow(base, tape.Sub(exponent, 1.0))
    if np.any(fixed_exponent < 1):  # a root is infinitely steep at 0
        power = tape.Where(tape.IsInf(power), 0.0, power)
    return tape.Mul(tape.Mul(grad, exponent), power)


@broadcasting
def where_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Where, at either of its branches."""
    condition = node.inputs[0]
    return tape.Where(condition, grad, 0.0) if index == 1 else tape.Where(condition, 0.0, grad)


@broadcasting
def min_max_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Max, Min and Clip. The gradient goes to the first of the inputs that equal the output."""
    matches = [tape.ones_where(tape.Equal(name, node.outputs[0])) for name in node.inputs[: index + 1] if name]
    *earlier, chosen = matches
    if earlier:
        chosen = tape.Relu(tape.Sub(chosen, tape.Sum(*earlier)))
    return tape.Mul(grad, chosen)
