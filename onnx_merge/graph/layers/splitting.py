"""Writes one layer as two."""

from dataclasses import replace

import numpy as np

from ...arrays import Array
from ..core.aliases import Tie
from ..core.export import storage_type
from ..core.net import Net, Node
from .kernels import Kernel, window_of
from .layer import Layer
from .sharing import Weight, weight_slot
from .tables import Table

GEOMETRY = {"strides": 1, "dilations": 1, "pads": 0}  # each with its value for an axis that is left alone


def split(net: Net, weight: Weight, first: Array, second: Array) -> tuple[list[Layer], Weight]:
    """From tables `[rank, in, taps]` and `[out, rank, taps]`, which all uses share.

    Returns the first layers and the second weight. A second layer keeps the node, and so the bias.
    A second table with several taps takes the last axis of a Conv's window, and the first the other.
    """
    biases, name = weight.read(net)[1], _new_weight(net, weight.lead, "first")
    pairs = {layer: _insert(net, layer, name, len(first), first.shape[1], second.shape[2]) for layer in weight.uses}
    head = pairs[weight.lead][0]
    head.put(net, (head.key, 1), head.kernel.from_table(first).astype(net.stored[name].dtype))
    tail = replace(weight, sets=tuple(tuple(pairs[layer][1] for layer in uses) for uses in weight.sets))
    if tail.uniform:
        tail.write(net, second, biases)
    else:
        tail.put(net, second)
    return [head for head, _ in pairs.values()], tail


def _insert(net: Net, layer: Layer, weight: str, rank: int, inputs: int, across: int) -> tuple[Layer, Layer]:
    """Put a layer that reads `weight` before another, which is left with `across` taps."""
    node, size = net.nodes[layer.key], layer.kernel.window.size
    if size:
        late = np.arange(len(size)) == (len(size) - 1 if across > 1 else -1)
        attrs = [_geometry(node, size, axes) for axes in (~late, late)]
        shared = {name: value for name, value in node.attrs.items() if name == "auto_pad"}
        middle = net.add_node("Conv", [layer.input, weight], f"{layer.name}_first", **attrs[0], **shared)
        for name, value in attrs[1].items():
            net.set_attribute(node.key, name, value)
        kernels = [
            replace(layer.kernel, window=window_of(net.nodes[key], tuple(own["kernel_shape"])))
            for key, own in zip((net.producer[middle], node.key), attrs)
        ]
    else:
        middle = net.add_node("MatMul", [layer.input, weight], f"{layer.name}_first")
        kernels = [Kernel(1, layer.kernel.in_axis, layer.kernel.in_axis, 2, True), layer.kernel]
    net.rewire(node.key, 0, middle)
    head = Layer(
        net.producer[middle], f"{layer.name}_first", "Conv" if size else "MatMul", kernels[0], layer.input, middle, (),
        inputs, rank, layer.out_rank,
    )  # fmt: skip
    return head, replace(layer, kernel=kernels[1], input=middle, inputs=rank)


def split_embedding(net: Net, table: Table, first: Array, second: Array) -> list[Layer]:
    """From matrices `[rank, width]` and `[width, rank]`. Returns the new MatMuls.

    One follows each lookup, and takes its output's name. One precedes each tied layer, which reads the narrow table.
    """
    lead, added = table.lookups[0], []
    tie = Tie.of(net, [weight_slot(layer) for layer in table.lookups + table.layers])
    rows, weight = net.array(lead.weight_name(net)).astype(np.float32), _new_weight(net, lead, "second")
    lead.put(net, weight_slot(lead), rows @ first.T)
    for lookup in table.lookups:
        key, axis = net.insert_after(lookup.key, "MatMul", weight), lookup.out_rank - 1
        kernel, source = Kernel(1, axis, axis, 2, True), net.nodes[key].inputs[0]
        added.append(replace(lookup, key=key, op="MatMul", kernel=kernel, input=source, inputs=len(first)))
    added[0].put(net, weight_slot(added[0]), second.T)
    if table.layers:
        weight = _new_weight(net, lead, "first")
        added += [_insert(net, layer, weight, len(first), len(second), 1)[0] for layer in table.layers]
        added[-1].put(net, weight_slot(added[-1]), second)
    tie.spread(net)
    return added


def _new_weight(net: Net, layer: Layer, suffix: str) -> str:
    """An empty constant, of the types that the layer's weight is computed and stored in."""
    old = layer.weight_name(net)
    name = net.add_constant(f"{old}_{suffix}", np.zeros(0, (net.stored.get(old) or net.derived[old]).dtype))
    net.rounded[name] = storage_type(net, old)
    return name


def _geometry(node: Node, size: tuple[int, ...], axes: Array) -> dict[str, list[int]]:
    """The attributes of a Conv that acts as `node` does along the marked `axes`, and leaves the others alone."""
    attrs = {"kernel_shape": np.where(axes, size, 1).tolist()}
    for name, plain in GEOMETRY.items():
        if old := node.attrs.get(name):
            attrs[name] = np.where(np.resize(axes, len(old)), old, plain).tolist()
    return attrs
