"""MatMul, FusedMatMul and Einsum where they are no layer, as in attention.

All three are handled in Einsum's notation, in which a *term* has one letter for each axis; see `shapes/terms.py`.
"""

from math import prod

from ...arrays import Array
from ..core.net import Node
from ..shapes.sizes import Dim
from ..shapes.terms import spell
from ..units.tracer import Tracer
from .elementwise import BroadcastOperand, join
from .sizing import Dims, ProvedShapes
from .tape import NoGradient, Shape, Tape
from .weighted import NO_MATRIX, product_gradient, reads_dequantised, refuse_quantised


def _rearranged(x: Array, old: str, new: str) -> Array:
    """Move the axes of `x` from the term `old` to the term `new`. An axis that only one of them has is of length 1."""
    order = sorted(range(len(old)), key=lambda axis: new.find(old[axis]))
    return x.transpose(order).reshape(_shape_in_term(x.shape, old, new))


def _shape_in_term(shape: Shape, old: str, new: str) -> Shape:
    return tuple(shape[old.index(letter)] if letter in old else 1 for letter in new)


def units(tracer: Tracer, node: Node) -> None:
    """Pass units along the axes that are not summed over. Those that two operands of a sum share are heads."""
    terms = spell(node, [tracer.seen.shape[name] for name in node.inputs])
    if terms is None:
        tracer.refuse(node, f"{node} takes a diagonal, or leaves the order of its axes open")
        return
    if reads_dequantised(tracer, node):
        refuse_quantised(tracer, node)
        return

    constants = [at for at, name in enumerate(node.inputs) if tracer.net.constant(name) and name not in tracer.labels]
    reason = f"{node} {NO_MATRIX}" if constants else f"{node} sums over its units"
    operands = []
    for index, (name, term) in enumerate(zip(node.inputs, terms.operands)):
        if index in constants:
            continue
        summed_axes = [axis for axis, letter in enumerate(term) if letter not in terms.result]
        labels = tracer.mix(tracer.labels.get(name), summed_axes, reason)
        if labels is not None:
            labels = _rearranged(labels, term, terms.result)
        operands.append(BroadcastOperand(index, labels, _shape_in_term(tracer.seen.shape[name], term, terms.result)))

    only_transposes = len(terms.operands) == 1 and len(terms.operands[0]) == len(terms.result)
    result = join(tracer, node, operands, "linear" if only_transposes else "opaque")
    if result is None:
        return
    for index in constants:
        term = terms.operands[index]
        missing = "".join(letter for letter in terms.result if letter not in term)
        tracer.cut(node, index, _rearranged(result, terms.result, missing + term))
    has_sum = not set("".join(terms.operands)) <= set(terms.result)
    labelled = [operand for operand in operands if operand.labels is not None]
    if has_sum and len(labelled) > 1:
        tracer.marks["heads"].append(result)


def size(proved: ProvedShapes, node: Node) -> Dims:
    """Each axis of the result has the length that the operands' axes of the same letter broadcast to."""
    terms = spell(node, [proved.seen.shape[name] for name in node.inputs])
    if terms is None:
        return [None] * proved.seen.rank(node.outputs[0])
    lengths: dict[str, set[Dim]] = {letter: set() for letter in terms.result}
    for name, term in zip(node.inputs, terms.operands):
        for letter, dim in zip(term, proved.sizes[name]):
            if letter in lengths and dim != 1:
                lengths[letter].add(dim)
    return [_broadcast_length(lengths[letter]) for letter in terms.result]


def _broadcast_length(lengths: set[Dim]) -> Dim | None:
    """Return what some lengths other than 1 broadcast to. Of two symbolic ones, either may turn out to be 1."""
    if len(lengths) <= 1:
        return next(iter(lengths), 1)
    return next((length for length in lengths if isinstance(length, int)), None)


def einsum_macs(node: Node, inputs: list[Shape], outputs: list[Shape]) -> int:
    """Count the MACs of an Einsum of two operands. With more, they depend on the order that the runtime chooses."""
    terms = spell(node, inputs) if len(node.inputs) == 2 else None
    if terms is None:
        return 0
    left = dict(zip(terms.operands[0], inputs[0]))
    right = dict(zip(terms.operands[1], inputs[1]))
    summed = [max(left[letter], right[letter]) for letter in left if letter in right and letter not in terms.result]
    return prod(outputs[0]) * prod(summed) if summed else 0


def fused_matmul_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate onnxruntime's FusedMatMul, which is a Gemm with batch axes."""
    moves_batch_axes = node.attrs.get("transBatchA") or node.attrs.get("transBatchB")
    has_vector = any(len(tape.shape[name]) < 2 for name in node.inputs)
    if moves_batch_axes or has_vector:
        return tape.Mul(einsum_gradient(tape, node, grad, index), node.attrs.get("alpha", 1.0))
    batch = tape.shape[node.outputs[0]][:-2]
    shape = tape.shape[node.inputs[index]]
    return tape.unbroadcast(product_gradient(tape, node, grad, index), (*batch, *shape[-2:]), shape)


def einsum_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate a product by the Einsum in which the operand and the result change places."""
    forward = spell(node, [tape.shape[name] for name in node.inputs])
    if forward is None:
        raise NoGradient
    shape = tape.shape[node.inputs[index]]
    own_term = forward.operands[index]
    terms = list(forward.operands)
    terms[index] = forward.result
    operands = list(node.inputs)
    operands[index] = grad
    if not set(own_term) <= set("".join(terms)):  # an axis was summed that no other term has: ones bring it back
        terms.append(own_term)
        operands.append(tape.Add(tape.zeros(shape), 1.0))
    grad = tape.Einsum(*operands, equation=f"{','.join(terms)}->{own_term}")
    broadcast_axes = [axis for axis, length in enumerate(shape) if length == 1]
    if broadcast_axes:
        grad = tape.ReduceSum(grad, axes=broadcast_axes)
    return tape.Expand(grad, list(shape))
