"""Layers, which read one group of units and write the next; and the MACs and gradients of Gemm and MatMul."""

from math import prod

import numpy as np

from ..core.net import Node
from ..layers.layer import Layer
from ..units.tracer import Tracer, along
from .tape import Shape, Tape

# Reasons for keeping units. Each follows a node's name.
QUANTISED = "is quantised: merge first and quantise after"
NO_MATRIX = "has no constant float matrix for a weight"

_BIAS = 2  # the input of a Conv, a Gemm or a fused Attention


def trace_layer(tracer: Tracer, node: Node, layer: Layer) -> None:
    """Record the units that a layer's columns read, and give its rows new labels."""
    kernel = layer.kernel
    columns = tracer.only(layer.input, kernel.in_axis, f"{node} reads it along another axis")
    if columns is not None:
        tracer.columns[node.key] = np.broadcast_to(columns.ravel(), layer.inputs)
    rows = tracer.fresh([layer.units])
    tracer.rows[node.key] = rows
    tracer.steps.append(layer)

    output_labels = along(rows, kernel.out_axis, layer.out_rank)
    tail = [tracer.net.nodes[key] for key in layer.tail]
    for part in (node, *tail):
        per_unit_inputs = [_BIAS] if part is node else range(len(part.inputs))
        broadcasts = part.op in ("Gemm", "Add")  # the others take plain vectors
        for index in per_unit_inputs:
            if tracer.net.constant(part.input(index)):
                tracer.cut(part, index, output_labels if broadcasts else rows)

    if not layer.affine:
        return
    if layer.units > 1:
        for part in (node, *tail):
            tracer.labels[part.outputs[0]] = output_labels
            tracer.writers[part.outputs[0]] = frozenset([node.key])
    else:
        tracer.freeze(rows, "it has one unit")


def reads_dequantised(tracer: Tracer, node: Node) -> bool:
    """Whether one of a node's inputs comes straight from a DequantizeLinear."""
    sources = map(tracer.net.source, node.inputs)
    return any(source and source.op == "DequantizeLinear" for source in sources)


def refuse_computed_weights(tracer: Tracer, node: Node) -> None:
    """Keep the units that an op reads which would be a layer, were its weight a float constant."""
    problem = QUANTISED if reads_dequantised(tracer, node) else NO_MATRIX
    tracer.refuse(node, f"{node} {problem}")


def refuse_quantised(tracer: Tracer, node: Node) -> None:
    """Keep the units that a quantised op reads."""
    tracer.refuse(node, f"{node} {QUANTISED}")


def matmul_macs(node: Node, inputs: list[Shape], outputs: list[Shape]) -> int:
    """Count the MACs of a Gemm, MatMul or FusedMatMul: each output element sums over one axis of the first input."""
    summed_axis = -1
    if node.attrs.get("transA") and len(inputs[0]) > 1:
        summed_axis = 0 if node.attrs.get("transBatchA") else -2
    return prod(outputs[0]) * inputs[0][summed_axis]


def gemm_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate a Gemm, which is `alpha · A B + beta · C`."""
    if index != _BIAS:
        return product_gradient(tape, node, grad, index)
    grad = tape.unbroadcast(grad, tape.shape[node.outputs[0]], tape.shape[node.inputs[_BIAS]])
    beta = node.attrs.get("beta", 1)
    return grad if beta == 1 else tape.Mul(grad, beta)


def product_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Return the gradient at A or B of a Gemm or a FusedMatMul, which is one more node of the same op."""
    a, b = node.inputs[:2]
    trans_a = int(node.attrs.get("transA", 0))
    trans_b = int(node.attrs.get("transB", 0))

    def product(left: str, right: str, trans_left: int, trans_right: int) -> str:
        alpha = node.attrs.get("alpha", 1.0)
        return tape.add(node.op, left, right, domain=node.domain, transA=trans_left, transB=trans_right, alpha=alpha)

    if index == 0:
        return product(b, grad, trans_b, 1) if trans_a else product(grad, b, 0, 1 - trans_b)
    return product(grad, a, 1, trans_a) if trans_b else product(a, grad, 1 - trans_a, 0)


def matmul_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate a MatMul, whose operands may be vectors, or have batch axes that broadcast."""
    a, b = node.inputs
    a_shape = tape.shape[a] if len(tape.shape[a]) > 1 else (1, *tape.shape[a])
    b_shape = tape.shape[b] if len(tape.shape[b]) > 1 else (*tape.shape[b], 1)

    if len(b_shape) == 2:  # one matrix serves all rows, so a single Gemm will do
        row_count = prod(a_shape[:-1])
        rows = tape.reshaped(a, row_count, a_shape[-1])
        grad = tape.reshaped(grad, row_count, b_shape[1])
        if index == 0:
            grad = tape.Gemm(grad, tape.reshaped(b, *b_shape), transB=1)
        else:
            grad = tape.Gemm(rows, grad, transA=1)
            if tape.shape[b] == b_shape:
                return grad
    else:
        batch = np.broadcast_shapes(a_shape[:-2], b_shape[:-2])
        grad = tape.reshaped(grad, *batch, a_shape[-2], b_shape[-1])
        if index == 0:
            grad = tape.MatMul(grad, tape.matrix_transposed(b, len(b_shape)))
        else:
            grad = tape.MatMul(tape.matrix_transposed(tape.reshaped(a, *a_shape), len(a_shape)), grad)
        own_shape = a_shape if index == 0 else b_shape
        grad = tape.unbroadcast(grad, (*batch, *own_shape[-2:]), own_shape)
    return tape.reshaped(grad, *tape.shape[node.inputs[index]])
