"""Follows a graph input to the first layer that reads it, through any normalisation and reshaping on the way."""

from dataclasses import dataclass

import numpy as np

from ...arrays import Array
from ..core.net import Node
from ..ops.fused_norms import EMBEDDINGS
from ..units.groups import Structure
from .kernels import kernel_of
from .layer import Layer

_RESHAPING = ("Identity", "Cast", "Dropout", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Clip")


@dataclass(frozen=True)
class Entry:
    """`value = scale × input.flat[index] + offset`, where `index` is -1 for what comes from other inputs."""

    value: str
    index: Array
    scale: Array
    offset: Array
    layer: Layer | None  # the layer that reads `value`
    convolved: bool  # whether a convolution does

    @property
    def shifts(self) -> bool:
        return bool(self.offset.any())

    @property
    def normalises(self) -> bool:
        return self.shifts or bool((self.scale != 1).any())


def find_entry(structure: Structure, name: str) -> Entry:
    shape = structure.seen.shape[name]
    arrays = [np.arange(np.prod(shape, dtype=int)).reshape(shape), np.ones(shape), np.zeros(shape)]
    while True:
        readers = [node for node in structure.trace.users.get(name, ()) if node.op not in ("Shape", "Size")]
        weighted = [(node, k) for node in readers if (k := kernel_of(structure.net, structure.seen, node))]
        if weighted or len(readers) != 1 or (moved := _through(structure, readers[0], name, arrays)) is None:
            layer = structure.layers.get(weighted[0][0].key) if weighted else None
            return Entry(name, arrays[0], arrays[1], arrays[2], layer, any(k.window.size for _, k in weighted))
        name, arrays = readers[0].outputs[0], moved


def _through(structure: Structure, node: Node, name: str, arrays: list[Array]) -> list[Array] | None:
    net, seen, (index, scale, offset) = structure.net, structure.seen, arrays
    if node.domain == "ai.onnx.ml" and node.op == "Scaler":
        factor = np.array(node.attrs["scale"])
        return [index, scale * factor, (offset - node.attrs["offset"]) * factor]
    if node.domain or not seen.is_float(node.outputs[0]):
        return None
    if node.op in _RESHAPING and node.inputs[0] == name:
        return [array.reshape(seen.shape[node.outputs[0]]) for array in arrays]
    if node.op == "Transpose":
        return [array.transpose(node.attrs.get("perm")) for array in arrays]
    if node.op == "Concat":
        return [
            np.concatenate(
                [array if part == name else np.full(seen.shape[part], fill) for part in node.inputs], node.attrs["axis"]
            )
            for array, fill in zip(arrays, (-1, 1, 0))
        ]
    others = [part for part in node.inputs if part != name]
    if not others or not all(net.constant(part) for part in others) or seen.shape[node.outputs[0]] != index.shape:
        return None
    values = [net.array(part).astype(float) for part in others]
    if node.op == "BatchNormalization":
        mean, variance = (value.reshape(-1, *[1] * (index.ndim - 2)) for value in values[2:])
        deviation = np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return [index, scale / deviation, (offset - mean) / deviation]  # the standardised value
    if node.op in ("Add", "Sub") and (node.op == "Add" or node.inputs[0] == name):
        return [index, scale, offset + values[0] * (1 if node.op == "Add" else -1)]
    if node.op in ("Mul", "Div") and values[0].all() and (node.op == "Mul" or node.inputs[0] == name):
        factor = values[0] if node.op == "Mul" else 1 / values[0]
        return [index, scale * factor, offset * factor]
    return None


def table_size(structure: Structure, name: str) -> int | None:
    """The rows of the smallest embedding table that an integer input indexes."""
    net, sizes, queue = structure.net, [], [name]
    for value in queue:
        for node in structure.trace.users.get(value, ()):
            if node.op == "EmbedLayerNormalization":
                tables = [net.constant(node.input(at)) for ids, at in EMBEDDINGS.items() if node.input(ids) == value]
                sizes += [table.shape[0] for table in tables if table]
            elif node.op == "Gather" and (table := net.constant(node.inputs[0])) and table.shape:
                sizes.append(table.shape[node.attrs.get("axis", 0)])
            elif node.op in (*_RESHAPING, "Transpose", "Slice", "Split", "Gather") and node.inputs[0] == value:
                queue += node.outputs
    return min(sizes, default=None)
