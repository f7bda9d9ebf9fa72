"""Ops that end one group and begin the next, and those that only look as if they did."""

from math import prod
from string import ascii_letters

import numpy as np

from ..layers import Layer
from ..net import Node
from ..tape import NoGradient, Shape, Tape
from ..tracer import Tracer, along
from .elementwise import join

QUANTISED = "is quantised: merge first and quantise after"


def layer(t: Tracer, node: Node, found: Layer) -> None:
    kernel = found.kernel
    columns = t.only(found.input, kernel.in_axis, f"{node} reads it along another axis")
    if columns is not None:
        t.columns[node.key] = np.broadcast_to(columns.ravel(), found.inputs)
    rows = t.rows[node.key] = t.fresh([found.units])
    t.steps.append(found)
    spread = along(rows, kernel.out_axis, found.out_rank)
    for part in (node, *(t.net.nodes[key] for key in found.tail)):
        for index in range(2 if part is node else 0, 3 if part is node else len(part.inputs)):
            if t.net.constant(part.input(index)):
                t.cut(part, index, spread if part.op in ("Gemm", "Add") else rows)
    if found.affine and found.units > 1:
        for name in (node.outputs[0], *(t.net.nodes[key].outputs[0] for key in found.tail)):
            t.labels[name], t.writers[name] = spread, frozenset([node.key])
    elif found.affine:
        t.freeze(rows, "it has one unit")


def computed_weights(t: Tracer, node: Node) -> None:
    quantised = any((source := t.net.source(name)) and source.op == "DequantizeLinear" for name in node.inputs)
    t.refuse(node, f"{node} {QUANTISED if quantised else 'has no constant float matrix for a weight'}")


def quantised(t: Tracer, node: Node) -> None:
    t.refuse(node, f"{node} {QUANTISED}")


def matmul(t: Tracer, node: Node) -> None:
    """A product of two computed values, as in attention."""
    a, b = node.inputs
    if min(t.seen.rank(a), t.seen.rank(b)) < 2 or t.net.constant(a) or t.net.constant(b):
        return computed_weights(t, node)
    if any((source := t.net.source(name)) and source.op == "DequantizeLinear" for name in node.inputs):
        return quantised(t, node)
    left = t.mix(t.labels.get(a), [-1], f"{node} sums over its units")
    right = t.mix(t.labels.get(b), [-2], f"{node} sums over its units")
    m, n = t.seen.shape[a], t.seen.shape[b]
    labels = join(t, node, [(0, left, (*m[:-1], 1)), (1, right, (*n[:-2], 1, n[-1]))], "opaque")
    if labels is not None and left is not None and right is not None:
        t.marks["heads"].append(labels)


def matmul_macs(node: Node, x: list[Shape], y: list[Shape]) -> int:
    transposed = node.attrs.get("transA") and len(x[0]) > 1
    return prod(y[0]) * x[0][(0 if node.attrs.get("transBatchA") else -2) if transposed else -1]


def gemm_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    if index == 2:
        g = t.unbroadcast(g, t.shape[node.outputs[0]], t.shape[node.inputs[2]])
        return g if node.attrs.get("beta", 1) == 1 else t.Mul(g, node.attrs["beta"])
    return _product_gradient(t, node, g, index)


def _product_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    (a, b), alpha = node.inputs[:2], node.attrs.get("alpha", 1.0)
    ta, tb = (int(node.attrs.get(name, 0)) for name in ("transA", "transB"))
    if index:
        left, right, first, second = (g, a, 1, ta) if tb else (a, g, 1 - ta, 0)
    else:
        left, right, first, second = (b, g, tb, 1) if ta else (g, b, 0, 1 - tb)
    return t.add(node.op, left, right, domain=node.domain, transA=first, transB=second, alpha=alpha)


def matmul_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    (a, b), (m, n) = node.inputs, (t.shape[name] for name in node.inputs)
    m, n = m if len(m) > 1 else (1, *m), n if len(n) > 1 else (*n, 1)
    if len(n) == 2:  # one matrix for all rows
        rows, g = t.reshaped(a, prod(m[:-1]), m[-1]), t.reshaped(g, prod(m[:-1]), n[1])
        g = t.Gemm(rows, g, transA=1) if index else t.Gemm(g, t.reshaped(b, *n), transB=1)
        if index and t.shape[b] == n:
            return g
    else:
        batch = np.broadcast_shapes(m[:-2], n[:-2])
        g, own = t.reshaped(g, *batch, m[-2], n[-1]), (m, n)[index]
        g = t.MatMul(swapped(t, t.reshaped(a, *m), len(m)), g) if index else t.MatMul(g, swapped(t, b, len(n)))
        g = t.unbroadcast(g, (*batch, *own[-2:]), own)
    return t.reshaped(g, *t.shape[node.inputs[index]])


def swapped(t: Tape, x: str, rank: int) -> str:
    return t.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


def fused_matmul_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """onnxruntime's FusedMatMul: a Gemm with batch axes."""
    (a, b), after, own = node.inputs, t.shape[node.outputs[0]], t.shape[node.inputs[index]]
    if node.attrs.get("transBatchA") or node.attrs.get("transBatchB") or min(len(t.shape[a]), len(t.shape[b])) < 2:
        raise NoGradient
    return t.unbroadcast(_product_gradient(t, node, g, index), (*after[:-2], *own[-2:]), own)


def einsum_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """The operand and the result change places. Diagonals, and results left implicit, are not covered."""
    equation, operands, shape = node.attrs["equation"].replace(" ", ""), list(node.inputs), t.shape[node.inputs[index]]
    spare = "".join(letter for letter in ascii_letters if letter not in equation)
    *terms, result = (
        term.replace("...", spare[: len(t.shape[name]) - len(term) + 3][::-1])
        for term, name in zip(equation.replace("->", ",").split(","), node.inputs + node.outputs)
    )
    if "->" not in equation or len(set(terms[index])) < len(shape):
        raise NoGradient
    own, terms[index], operands[index] = terms[index], result, g
    if not set(own) <= set("".join(terms)):  # it was summed alone
        terms, operands = [*terms, own], [*operands, t.Add(t.zeros(shape), 1.0)]
    g = t.Einsum(*operands, equation=f"{','.join(terms)}->{own}")
    ones = [axis for axis, size in enumerate(shape) if size == 1]  # which may have been broadcast
    return t.Expand(t.ReduceSum(g, axes=ones) if ones else g, list(shape))
