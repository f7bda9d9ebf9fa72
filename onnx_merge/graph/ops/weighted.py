"""Rules for the ops that end one group and begin the next, and for those that only look as if they did."""

import numpy as np

from ..kernels import kernel_of
from ..layers import Layer, is_depthwise
from ..net import Node
from ..tracer import Editor, Tracer, along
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


def convolution(t: Tracer, node: Node) -> None:
    """A Conv or ConvTranspose that is no layer: depthwise, or with weights that are not constants."""
    source, kernel = node.inputs[0], kernel_of(t.net, t.seen, node)
    constant = all(t.net.constant(name) for name in node.inputs[1:] if name)
    if kernel is None or not constant or not is_depthwise(kernel, t.seen.shape[source][1]):
        return computed_weights(t, node)
    if (channels := t.only(source, 1, f"{node} reads it along another axis")) is None or channels.size == 1:
        return t.refuse(node, f"{node} reads it along another axis")
    multiplier = t.seen.shape[node.outputs[0]][1] // channels.size
    labels = channels.repeat(multiplier, 1)
    owners = channels if kernel.window.transposed else labels
    cuts = [t.cut(node, 1, along(owners, 0, kernel.rank), gain=True)]
    if node.input(2):
        cuts.append(t.cut(node, 2, labels.ravel()))
    if owners.size < labels.size:
        t.derive(node.outputs[0], [labels], "opaque")
    else:
        t.derive(node.outputs[0], [labels], "general" if node.input(2) else "linear", kernel.window.even, cuts)

    def edit(e: Editor) -> None:
        if kept := e.kept(channels):
            e.net.set_attribute(node.key, "group", int(kept[1].sum()))

    t.edits.append(edit)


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
