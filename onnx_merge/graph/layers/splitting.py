"""Writes one layer as two, for a low-rank factorisation."""

from dataclasses import replace

import numpy as np

from ...arrays import Array
from ..core.aliases import Tie
from ..core.net import Net, Node
from ..core.storage import storage_type
from .kernels import Kernel, window_of
from .layer import Layer
from .sharing import Weight, weight_slot
from .tables import Table

# The attributes of a Conv that have entries for each axis, with their value for an axis that is left alone.
_GEOMETRY = {"strides": 1, "dilations": 1, "pads": 0}


def split(net: Net, weight: Weight, first: Array, second: Array) -> tuple[list[Layer], Weight]:
    """Replace each use of a weight by two layers, with the tables `[rank, in, taps]` and `[out, rank, taps]`.

    Returns the first layers and the second weight. A second layer keeps the node, and so the bias.
    A second table with several taps takes the last axis of a Conv's window, and the first table the other axes.
    """
    biases = weight.read(net)[1]
    first_name = _new_weight(net, weight.lead, "first")
    rank, inputs = first.shape[:2]
    first_layers = {}
    second_layers = {}
    for layer in weight.uses:
        first_layers[layer], second_layers[layer] = _insert(net, layer, first_name, rank, inputs, second.shape[2])

    lead = first_layers[weight.lead]
    lead.put(net, weight_slot(lead), lead.kernel.from_table(first).astype(net.stored[first_name].dtype))

    sets = tuple(tuple(second_layers[layer] for layer in uses) for uses in weight.sets)
    second_weight = replace(weight, sets=sets)
    if second_weight.uniform:
        second_weight.write(net, second, biases)
    else:
        second_weight.put(net, second)
    return list(first_layers.values()), second_weight


def split_embedding(net: Net, table: Table, first: Array, second: Array) -> list[Layer]:
    """Narrow an embedding table by `first` `[rank, width]`, and widen its rows again by `second` `[width, rank]`.

    Returns the new MatMuls. One follows each lookup, and takes its output's name. One precedes each tied layer, which
    reads the narrow table.
    """
    rank = len(first)
    width = len(second)
    lead = table.lookups[0]
    tie = Tie.of(net, [weight_slot(layer) for layer in table.lookups + table.layers])
    rows = net.array(lead.weight_name(net)).astype(np.float32)
    widening = _new_weight(net, lead, "second")
    lead.put(net, weight_slot(lead), rows @ first.T)

    added = []
    for lookup in table.lookups:
        key = net.insert_after(lookup.key, "MatMul", widening)
        kernel = _matmul_kernel(lookup.out_rank - 1)
        added.append(replace(lookup, key=key, op="MatMul", kernel=kernel, input=net.nodes[key].inputs[0], inputs=rank))
    added[0].put(net, weight_slot(added[0]), second.T)

    if table.layers:
        narrowing = _new_weight(net, lead, "first")
        for layer in table.layers:
            inserted, _ = _insert(net, layer, narrowing, rank, width, second_taps=1)
            added.append(inserted)
        added[-1].put(net, weight_slot(added[-1]), second)
    tie.spread(net)
    return added


def _insert(net: Net, layer: Layer, weight: str, rank: int, inputs: int, second_taps: int) -> tuple[Layer, Layer]:
    """Put a layer from `inputs` to `rank` units, which reads `weight`, before another. Returns both, in order."""
    name = f"{layer.name}_first"
    source = layer.input_name(net)
    size = layer.kernel.window.size
    if size:
        op = "Conv"
        node = net.nodes[layer.key]
        second_axes = np.zeros(len(size), bool)
        second_axes[-1] = second_taps > 1
        first_attrs = _geometry(node, size, ~second_axes)
        if "auto_pad" in node.attrs:
            first_attrs["auto_pad"] = node.attrs["auto_pad"]
        middle = net.add_node(op, [source, weight], name, **first_attrs)
        for attribute, value in _geometry(node, size, second_axes).items():
            net.set_attribute(layer.key, attribute, value)
        first_kernel = _with_window_of(layer.kernel, net.nodes[net.producer[middle]])
        second_kernel = _with_window_of(layer.kernel, net.nodes[layer.key])
    else:
        op = "MatMul"
        middle = net.add_node(op, [source, weight], name)
        first_kernel = _matmul_kernel(layer.kernel.in_axis)
        second_kernel = layer.kernel
    net.rewire(layer.key, 0, middle)
    first = Layer(
        key=net.producer[middle],
        name=name,
        op=op,
        kernel=first_kernel,
        input=source,
        output=middle,
        tail=(),
        inputs=inputs,
        units=rank,
        out_rank=layer.out_rank,
    )
    return first, replace(layer, kernel=second_kernel, input=middle, inputs=rank)


def _matmul_kernel(last_axis: int) -> Kernel:
    return Kernel(weight=1, in_axis=last_axis, out_axis=last_axis, rank=2, inputs_first=True)


def _with_window_of(kernel: Kernel, conv: Node) -> Kernel:
    return replace(kernel, window=window_of(conv, tuple(conv.attrs["kernel_shape"])))


def _new_weight(net: Net, layer: Layer, suffix: str) -> str:
    """Add an empty constant, of the types that the layer's weight is computed and stored in. Returns its name."""
    old = layer.weight_name(net)
    name = net.add_constant(f"{old}_{suffix}", np.zeros(0, net.lazy(old).dtype))
    net.rounded[name] = storage_type(net, old)
    return name


def _geometry(node: Node, size: tuple[int, ...], axes: Array) -> dict[str, list[int]]:
    """Return the attributes of a Conv that acts as `node` does along the marked `axes`, and leaves the others alone."""
    attrs = {"kernel_shape": np.where(axes, size, 1).tolist()}
    for name, neutral in _GEOMETRY.items():
        old = node.attrs.get(name)
        if old:
            marked = np.resize(axes, len(old))  # `pads` lists the axes twice
            attrs[name] = np.where(marked, old, neutral).tolist()
    return attrs
