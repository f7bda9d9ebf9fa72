"""The Reduce ops. Their gradient also serves the global pools."""

from collections.abc import Sequence
from math import prod

from ...arrays import Array
from ..core.net import Node
from ..units.tracer import Kind, Tracer, varying
from .tape import MIN_DIVISOR, Tape

_KINDS: dict[str, Kind] = {
    "ReduceMean": "linear",
    "ReduceSum": "linear",
    "ReduceMax": "homogeneous",
    "ReduceMin": "homogeneous",
}
_ALMOST_ZERO = 1e-20  # stands in for a factor of 0, so that a product can be divided by it


def allow_inexact(tracer: Tracer, node: Node, labels: Array, axes: Sequence[int], reason: str) -> bool:
    """If a mean along `axes` spans all the units of one layer, mark them as inexact to delete and return True.

    Each such unit counts in the mean, but after a refit the others can take its place. A residual stream, which several
    layers write, would lose too much: every block after it reads the same mean.
    """
    unit_axes = set(varying(labels))
    if not unit_axes or not unit_axes <= set(axes) or len(tracer.writers[node.inputs[0]]) != 1:
        return False
    tracer.inexact.append((labels, reason))
    return True


def units(tracer: Tracer, node: Node) -> None:
    """Pass units through a Reduce op along the axes that it does not reduce."""
    source = node.inputs[0]
    axes = tracer.seen.integers(node, "axes", 1)
    if axes is None or source not in tracer.labels:
        tracer.refuse(node, f"the axes of {node} are computed")
        return
    rank = tracer.seen.rank(source)
    axes = [axis % rank for axis in axes or _default_axes(node, rank)]
    keeps_axes = node.attrs.get("keepdims", 1)
    reason = f"{node} reduces across its units"
    if node.op == "ReduceMean" and keeps_axes and allow_inexact(tracer, node, tracer.labels[source], axes, reason):
        return
    labels = tracer.mix(tracer.labels[source], axes, reason)
    if labels is None:
        return
    if not keeps_axes:
        labels = labels.squeeze(tuple(axes))
    # The sum of a constant unit follows the number of terms, which the input's size may change.
    even = node.op in ("ReduceMean", "ReduceMax", "ReduceMin") or tracer.seen.dynamic[source].isdisjoint(axes)
    tracer.derive(node.outputs[0], [labels], _KINDS.get(node.op, "general"), even)


def _default_axes(node: Node, rank: int) -> Sequence[int]:
    """Return the axes that a node reduces if it names none."""
    if node.op.startswith("Global"):
        return range(2, rank)
    return () if node.attrs.get("noop_with_empty_axes") else range(rank)


def gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate a Reduce op or a global pool."""
    x = node.inputs[0]
    shape = tape.shape[x]
    axes = tape.known(node, "axes", 1) or _default_axes(node, len(shape))
    reduced = tuple(1 if axis in axes or axis - len(shape) in axes else size for axis, size in enumerate(shape))
    grad = tape.reshaped(grad, *reduced)
    y = tape.reshaped(node.outputs[0], *reduced)
    match node.op:
        case "ReduceMax" | "ReduceMin" | "GlobalMaxPool":  # ties share the gradient
            winners = tape.ones_where(tape.Equal(x, y))
            return tape.Mul(winners, tape.Div(grad, tape.unbroadcast(winners, shape, reduced)))
        case "ReduceL2":
            return tape.Mul(x, tape.Div(grad, tape.Max(y, MIN_DIVISOR)))
        case "GlobalLpPool":
            signed = tape.Mul(grad, tape.Sign(x))
            ratio = tape.Div(tape.Abs(x), tape.Max(y, MIN_DIVISOR))
            return tape.Mul(signed, tape.Pow(ratio, float(node.attrs.get("p", 2)) - 1))
        case "ReduceL1":
            return tape.Mul(grad, tape.Sign(x))
        case "ReduceSumSquare":
            return tape.Mul(tape.Add(grad, grad), x)
        case "ReduceProd":
            x = tape.Where(tape.Equal(x, 0.0), _ALMOST_ZERO, x)
            return tape.Mul(grad, tape.Div(tape.ReduceProd(x, axes=list(axes)), x)) if axes else grad
        case "ReduceLogSumExp":
            return tape.Mul(grad, tape.Exp(tape.Sub(x, y)))
        case "ReduceLogSum":
            grad = tape.Div(grad, tape.Exp(y))
        case "ReduceMean" | "GlobalAveragePool":
            grad = tape.Mul(grad, prod(reduced) / prod(shape))
    return tape.Expand(grad, list(shape))  # as for ReduceSum, all the terms have the same gradient
