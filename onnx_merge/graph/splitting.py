"""Writes one layer as two."""

from dataclasses import replace

import numpy as np

from ..arrays import Array
from .export import storage_type
from .kernels import Kernel, window_of
from .layers import Layer
from .net import Net, Node

GEOMETRY = {"strides": 1, "dilations": 1, "pads": 0}  # each with its value for an axis that is left alone


def split(net: Net, layer: Layer, first: Array, second: Array) -> tuple[Layer, Layer]:
    """From tables `[rank, in, taps]` and `[out, rank, taps]`. The second layer keeps the node, and so the bias.

    A second table with several taps takes the last axis of a Conv's window, and the first the other.
    """
    node, size, bias = net.nodes[layer.key], layer.kernel.window.size, layer.read(net)[1]
    weight = net.add_constant(f"{layer.weight_name(net)}_first", np.zeros(0, dtype := _type(net, layer)))
    net.rounded[weight] = storage_type(net, layer.weight_name(net))
    if size:
        late = np.arange(len(size)) == (len(size) - 1 if second.shape[2] > 1 else -1)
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
        first.shape[1], len(first), layer.out_rank,
    )  # fmt: skip
    tail = replace(layer, kernel=kernels[1], input=middle, inputs=len(first))
    head.put(net, (head.key, 1), head.kernel.from_table(first).astype(dtype))
    tail.write(net, second, bias)
    return head, tail


def split_embedding(net: Net, table: Layer, first: Array, second: Array) -> Layer:
    """From matrices `[rank, width]` and `[width, rank]`. Returns the MatMul, which takes the Gather's output name."""
    name, axis = table.weight_name(net), table.out_rank - 1
    rows = net.array(name).astype(np.float32)
    weight = net.add_constant(f"{name}_second", np.zeros(0, _type(net, table)))
    net.rounded[weight] = storage_type(net, name)
    table.put(net, (table.key, 0), rows @ first.T)
    key = net.insert_after(table.key, "MatMul", weight)
    kernel = Kernel(1, axis, axis, 2, True)
    layer = replace(table, key=key, op="MatMul", kernel=kernel, input=net.nodes[key].inputs[0], inputs=len(first))
    layer.put(net, (key, 1), second.T)
    return layer


def _geometry(node: Node, size: tuple[int, ...], axes: Array) -> dict[str, list[int]]:
    """The attributes of a Conv that acts as `node` does along the marked `axes`, and leaves the others alone."""
    attrs = {"kernel_shape": np.where(axes, size, 1).tolist()}
    for name, plain in GEOMETRY.items():
        if old := node.attrs.get(name):
            attrs[name] = np.where(np.resize(axes, len(old)), old, plain).tolist()
    return attrs


def _type(net: Net, layer: Layer) -> np.dtype:
    return (net.stored.get(name := layer.weight_name(net)) or net.derived[name]).dtype
