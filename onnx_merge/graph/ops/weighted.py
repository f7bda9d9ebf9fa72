"""Ops that end one group and begin the next, and those that only look as if they did."""

from math import prod

import numpy as np

from ..core.net import Node
from ..layers.layer import Layer
from ..units.tracer import Tracer, along
from .tape import Shape, Tape

QUANTISED = "is quantised: merge first and quantise after"
NO_MATRIX = "has no constant float matrix for a weight"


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


def is_dequantised(t: Tracer, node: Node) -> bool:
    return any((source := t.net.source(name)) and source.op == "DequantizeLinear" for name in node.inputs)


def computed_weights(t: Tracer, node: Node) -> None:
    t.refuse(node, f"{node} {QUANTISED if is_dequantised(t, node) else NO_MATRIX}")


def quantised(t: Tracer, node: Node) -> None:
    t.refuse(node, f"{node} {QUANTISED}")


def matmul_macs(node: Node, x: list[Shape], y: list[Shape]) -> int:
    transposed = node.attrs.get("transA") and len(x[0]) > 1
    return prod(y[0]) * x[0][(0 if node.attrs.get("transBatchA") else -2) if transposed else -1]


def gemm_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    if index == 2:
        g = t.unbroadcast(g, t.shape[node.outputs[0]], t.shape[node.inputs[2]])
        return g if node.attrs.get("beta", 1) == 1 else t.Mul(g, node.attrs["beta"])
    return product_gradient(t, node, g, index)


def product_gradient(t: Tape, node: Node, g: str, index: int) -> str:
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
