"""Follows a graph input to the first layer that reads it, through any normalisation and reshaping on the way."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from ...arrays import Array
from ..core.net import Net, Node
from ..ops import Trait, op_types
from ..ops.fused_norms import EMBEDDINGS
from ..shapes.observed import Observed
from ..units.groups import Structure
from .batch_norm import stored_statistics
from .kernels import kernel_of
from .layer import Layer

MOST_CATEGORIES = 16  # an embedding table with no more rows holds segments or categories, and not a vocabulary
# These leave each element in its place in the order. A Clip changes only those that are out of its range.
_RESHAPING = op_types(Trait.COPIES | Trait.REGROUPS) | {"Clip"}
_MOVING = _RESHAPING | op_types(Trait.TRANSPOSES | Trait.PICKS)  # their outputs hold elements of their first input


@dataclass(frozen=True)
class Entry:
    """A value in terms of a graph input: `value = scale × input.flat[index] + offset`.

    The three arrays have the value's shape. `index` is -1 for the elements that come from other inputs.
    """

    value: str
    index: Array
    scale: Array
    offset: Array
    layer: Layer | None = None  # the layer that reads `value`
    convolved: bool = False  # whether a convolution does

    @property
    def shifts(self) -> bool:
        """Whether the graph adds anything to the input."""
        return bool(self.offset.any())

    @property
    def normalises(self) -> bool:
        """Whether the graph shifts or scales the input."""
        return self.shifts or bool((self.scale != 1).any())


def find_entry(structure: Structure, name: str) -> Entry:
    """Follow an input until a weighted op reads it, it forks, or an op is neither affine nor a rearrangement."""
    net = structure.net
    seen = structure.seen
    shape = seen.shape[name]
    entry = Entry(name, np.arange(prod(shape)).reshape(shape), np.ones(shape), np.zeros(shape))
    while True:
        users = structure.trace.users.get(entry.value, ())
        readers = [node for node in users if node.op not in op_types(Trait.READS_SHAPE)]
        kernels = {}
        for node in readers:
            kernel = kernel_of(net, seen, node)
            if kernel:
                kernels[node.key] = kernel
        if kernels:
            layer = structure.layers.get(next(iter(kernels)))
            return replace(entry, layer=layer, convolved=any(kernel.window.size for kernel in kernels.values()))
        following = _through(net, seen, readers[0], entry) if len(readers) == 1 else None
        if following is None:
            return entry
        entry = following


def _through(net: Net, seen: Observed, node: Node, entry: Entry) -> Entry | None:
    """Return the entry at the output of a node that reads `entry.value`; None if the node cannot be followed."""
    output = node.outputs[0]
    if node.domain == "ai.onnx.ml" and node.op == "Scaler":
        factor = np.array(node.attrs["scale"])
        return Entry(output, entry.index, entry.scale * factor, (entry.offset - node.attrs["offset"]) * factor)
    if node.domain or not seen.is_float(output):
        return None

    def rearranged(move: Callable[[Array], Array]) -> Entry:
        return Entry(output, move(entry.index), move(entry.scale), move(entry.offset))

    def concatenated(array: Array, fill: int) -> Array:
        pieces = [array if name == entry.value else np.full(seen.shape[name], fill) for name in node.inputs]
        return np.concatenate(pieces, node.attrs["axis"])

    if node.op in _RESHAPING and node.inputs[0] == entry.value:
        return rearranged(lambda array: array.reshape(seen.shape[output]))
    if node.op == "Transpose":
        return rearranged(lambda array: array.transpose(node.attrs.get("perm")))
    if node.op == "Concat":
        return Entry(output, concatenated(entry.index, -1), concatenated(entry.scale, 1), concatenated(entry.offset, 0))
    if seen.shape[output] != entry.index.shape:
        return None
    return _through_affine(net, node, entry)


def _through_affine(net: Net, node: Node, entry: Entry) -> Entry | None:
    """Follow a node that scales or shifts a value by constants."""
    others = [name for name in node.inputs if name != entry.value]
    if not others or not all(net.constant(name) for name in others):
        return None
    scale = entry.scale
    offset = entry.offset
    comes_first = node.inputs[0] == entry.value
    if node.op == "BatchNormalization" and comes_first:  # up to the standardised value, without gamma and beta
        mean, deviation = stored_statistics(net, node)
        along_channels = (-1,) + (1,) * (entry.index.ndim - 2)
        scale = scale / deviation.reshape(along_channels)
        offset = (offset - mean.reshape(along_channels)) / deviation.reshape(along_channels)
    elif node.op == "Add":
        offset = offset + net.array(others[0]).astype(float)
    elif node.op == "Sub" and comes_first:
        offset = offset - net.array(others[0]).astype(float)
    elif node.op == "Mul" or (node.op == "Div" and comes_first):
        operand = net.array(others[0]).astype(float)
        if not operand.all():
            return None
        factor = operand if node.op == "Mul" else 1 / operand
        scale = scale * factor
        offset = offset * factor
    else:
        return None
    return Entry(node.outputs[0], entry.index, scale, offset)


def table_size(structure: Structure, name: str) -> int | None:
    """Return the number of rows of the smallest embedding table that an integer input indexes, if it indexes any."""
    net = structure.net
    sizes = []
    values = [name]  # grows as the search goes on
    for value in values:
        for node in structure.trace.users.get(value, ()):
            table = net.constant(node.input(0))
            if node.op == "EmbedLayerNormalization":
                sizes += _fused_table_sizes(net, node, value)
            elif node.op == "Gather" and table and table.shape:
                sizes.append(table.shape[node.attrs.get("axis", 0)])
            elif node.op in _MOVING and node.inputs[0] == value:
                values += node.outputs
    return min(sizes, default=None)


def _fused_table_sizes(net: Net, node: Node, ids: str) -> list[int]:
    """Return the number of rows of each table that an EmbedLayerNormalization indexes by `ids`."""
    sizes = []
    for ids_input, table_input in EMBEDDINGS.items():
        table = net.constant(node.input(table_input))
        if table and node.input(ids_input) == ids:
            sizes.append(table.shape[0])
    return sizes
