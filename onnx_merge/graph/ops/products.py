"""MatMul, FusedMatMul and Einsum where they are no layer, as in attention."""

from math import prod

import numpy as np

from ...arrays import Array
from ..core.net import Node
from ..shapes.terms import spell
from ..units.tracer import Tracer
from .elementwise import Operand, join
from .sizing import Dims, Facts
from .tape import NoGradient, Shape, Tape
from .weighted import NO_MATRIX, is_dequantised, product_gradient, quantised


def _arranged(x: Array, old: str, new: str) -> Array:
    """With its axes in the order of other letters. An axis that only one side has is of size 1."""
    order = sorted(range(len(old)), key=lambda axis: new.find(old[axis]))
    return x.transpose(order).reshape([x.shape[old.index(letter)] if letter in old else 1 for letter in new])


def units(t: Tracer, node: Node) -> None:
    """Units pass along the axes that are not summed over."""
    if (terms := spell(node, [t.seen.shape[name] for name in node.inputs])) is None:
        return t.refuse(node, f"{node} takes a diagonal, or leaves the order of its axes open")
    if is_dequantised(t, node):
        return quantised(t, node)
    constants = [index for index, name in enumerate(node.inputs) if t.net.constant(name) and name not in t.labels]
    reason, operands = f"{node} {NO_MATRIX if constants else 'sums over its units'}", list[Operand]()
    for index, (name, term) in enumerate(zip(node.inputs, terms.operands)):
        if index not in constants:
            own = t.mix(t.labels.get(name), [at for at, x in enumerate(term) if x not in terms.result], reason)
            shape = tuple(t.seen.shape[name][term.index(x)] if x in term else 1 for x in terms.result)
            operands.append((index, None if own is None else _arranged(own, term, terms.result), shape))
    moves = [*map(len, terms.operands)] == [len(terms.result)]
    if (labels := join(t, node, operands, "linear" if moves else "opaque")) is None:
        return
    for index in constants:
        term = terms.operands[index]
        t.cut(node, index, _arranged(labels, terms.result, "".join(x for x in terms.result if x not in term) + term))
    summed = not set("".join(terms.operands)) <= set(terms.result)
    if summed and sum(own is not None for _, own, _ in operands) > 1:
        t.marks["heads"].append(labels)


def size(p: Facts, node: Node) -> Dims:
    if (terms := spell(node, [p.seen.shape[name] for name in node.inputs])) is None:
        return [None] * p.seen.rank(node.outputs[0])
    axes = [axis for name, term in zip(node.inputs, terms.operands) for axis in zip(term, p.sizes[name])]
    found = [{dim for own, dim in axes if own == letter} - {1} or {1} for letter in terms.result]
    return [next((dim for dim in dims if isinstance(dim, int) or len(dims) == 1), None) for dims in found]


def einsum_macs(node: Node, x: list[Shape], y: list[Shape]) -> int:
    """Of two operands. With more, it depends on the order in which the runtime takes them."""
    if len(node.inputs) != 2 or (terms := spell(node, x)) is None:
        return 0
    left, right = (dict(zip(term, shape)) for term, shape in zip(terms.operands, x))
    summed = [max(left[letter], right[letter]) for letter in left if letter in right and letter not in terms.result]
    return prod(y[0]) * prod(summed) if summed else 0


def fused_matmul_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """onnxruntime's FusedMatMul: a Gemm with batch axes."""
    (a, b), after, own = node.inputs, t.shape[node.outputs[0]], t.shape[node.inputs[index]]
    if node.attrs.get("transBatchA") or node.attrs.get("transBatchB") or min(len(t.shape[a]), len(t.shape[b])) < 2:
        return t.Mul(einsum_gradient(t, node, g, index), node.attrs.get("alpha", 1.0))
    return t.unbroadcast(product_gradient(t, node, g, index), (*after[:-2], *own[-2:]), own)


def einsum_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """The operand and the result change places."""
    if (spelt := spell(node, [t.shape[name] for name in node.inputs])) is None:
        raise NoGradient
    terms, operands, shape = list(spelt.operands), list(node.inputs), t.shape[node.inputs[index]]
    own, terms[index], operands[index] = terms[index], spelt.result, g
    if not set(own) <= set("".join(terms)):  # it was summed alone
        terms, operands = [*terms, own], [*operands, t.Add(t.zeros(shape), 1.0)]
    g = t.Einsum(*operands, equation=f"{','.join(terms)}->{own}")
    ones = np.flatnonzero(np.equal(shape, 1)).tolist()  # which may have been broadcast
    return t.Expand(t.ReduceSum(g, axes=ones) if ones else g, list(shape))
