"""Predicts, without a clock, where fewer channels make onnxruntime's CPU provider slower.

onnxruntime runs 2-D Convs and pools on channels packed in blocks (its NCHWc layout), but only at some channel counts.
At any other, the node takes a general kernel, and its values are unpacked before it and packed again after it.
The conditions are those of `nchwc_transformer.cc`. Times are counted in multiply-accumulates of a blocked Conv
with AVX-512.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from ..arrays import Array
from ..graph.core.net import Node
from ..graph.ops.macs import node_macs
from ..graph.units.groups import Structure
from .counts import unit_shares
from .pricing import Factor

BLOCKS = (8, 16)  # channels in a block, with AVX2 and with AVX-512. A model may be run on either.
ALIGNMENT = 4  # a Conv pads its channels to whole blocks, if they are a multiple of this
TOLERANCE = 1.05  # a smaller slowdown is within the error of the prediction
UNNOTICED = 1e5  # and so is a microsecond or two, whatever its share

# Fitted to the time of chains of Convs, pools and Concats on one thread with AVX-512, erring towards slower.
START = 5e4  # of any node
WRITE = 7.0  # of an output element of a Conv
REPACK = 10.0  # of an element that is packed or unpacked
LEAST_TAPS = 4.0  # a Conv with under one block of input channels takes as long as if it had at least so many taps
GENERAL_MAC = 1.6  # of the general Conv kernel
WEIGHT_COPY = 10.0  # of a weight in the general kernel, which packs it at every run
GATHER = 15.0  # of an input element that the general kernel copies for one tap
STRIDED_GATHER = 30.0  # the same, where the elements are not adjacent
GROUP_START = 2e4  # of each group in the general kernel
BLOCKED_TAP = 0.5  # of a depthwise Conv or a pool, for each output element
GENERAL_TAP = 6.0  # of a pool in the general kernel

_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")


@dataclass(frozen=True)
class _Channels:
    """The channels of a value, which follow the widths of some groups."""

    full: int
    shares: Factor
    cells: int  # elements of one channel

    def count(self, removed: dict[int, Array]) -> Array:
        """How many are left, given the units that each group loses."""
        share = 1 - sum(each * removed[group] for group, each in self.shares.items())
        return np.rint(self.full * share).astype(int)


@dataclass(frozen=True)
class _Site:
    """A node whose time depends on the widths of groups."""

    values: list[_Channels]
    time: Callable[[list[Array], int], Array]  # from the channel count of each value, and the block size
    blocked: bool = True  # whether the node can run on blocks at all

    @property
    def groups(self) -> set[int]:
        return {group for value in self.values for group in value.shares}


class Layout:
    """The time of the nodes that write, pass on or read each group's units."""

    def __init__(self, structure: Structure) -> None:
        self._full = np.array([group.width for group in structure.groups], int)
        self._sites: list[list[_Site]] = [[] for _ in structure.groups]
        for site in _sites(structure):
            for group in site.groups:
                self._sites[group].append(site)

    def is_slower(self, group: int, candidates: Array, widths: Array) -> Array:
        """For each candidate width of a group, whether its nodes would take longer than in the model as loaded.

        `group` is an index into the structure's groups, and the others have their `widths`.
        """
        slower = np.zeros(len(candidates), bool)
        if any(site.blocked for site in self._sites[group]):
            for block in BLOCKS:
                before, after = self.times(group, candidates, widths, block)
                slower |= after > max(TOLERANCE * before, before + UNNOTICED)
        return slower & (candidates < self._full[group])

    def times(self, group: int, candidates: Array, widths: Array, block: int) -> tuple[float, Array]:
        """The time of a group's nodes as loaded, and at each candidate width."""
        removed = dict(enumerate(self._full - widths))
        removed[group] = self._full[group] - candidates
        before = 0.0
        after = np.zeros(len(candidates))
        for site in self._sites[group]:
            before += START + float(site.time([np.array(value.full) for value in site.values], block))
            after += START + site.time([value.count(removed) for value in site.values], block)
        return before, after


def _sites(structure: Structure) -> Iterator[_Site]:
    for node in structure.net.nodes.values():
        if _is_image_op(structure, node) and (site := _image_site(structure, node)):
            yield site
        elif node.key in structure.layers:
            yield _other_layer(structure, node)


def _is_image_op(structure: Structure, node: Node) -> bool:
    """Only `[batch, channels, height, width]` floats are packed. The CPU provider computes float16 as float32."""
    seen = structure.seen
    names = (node.input(0), node.outputs[0])
    if node.domain or not all(name in seen.shape for name in names):
        return False
    return all(seen.rank(name) == 4 and seen.dtype[name] in (np.float32, np.float16) for name in names)


def _image_site(structure: Structure, node: Node) -> _Site | None:
    if node.op == "Conv" and structure.net.constant(node.inputs[1]):
        return _conv(structure, node)
    if node.op in _POOLS and not any(node.outputs[1:]):
        return _pool(structure, node)
    if node.op == "Concat" and node.attrs["axis"] == 1:
        return _concat(structure, node)
    return None


def _channels(structure: Structure, name: str, labels: Array | None = None) -> _Channels:
    """The channels of an image. `labels` has one entry a channel, where the trace does not list the value."""
    batch, channels, *sides = structure.seen.shape[name]
    if labels is None and name in structure.trace.labels and structure.unit_axes(structure.trace.labels[name]) == [1]:
        labels = structure.trace.labels[name]
    return _Channels(channels, unit_shares(structure, labels), batch * prod(sides))


def _padded(channels: Array, block: int) -> Array:
    return channels + -channels % block


def _repacking(channels: Array, value: _Channels) -> Array:
    return START + REPACK * channels * value.cells


def _conv(structure: Structure, node: Node) -> _Site:
    source = _channels(structure, node.inputs[0])
    result = _channels(structure, node.outputs[0], structure.trace.rows.get(node.key))
    taps = prod(structure.seen.shape[node.inputs[1]][2:])
    pointwise = taps == 1 and source.cells == result.cells
    gather = STRIDED_GATHER if max(node.attrs.get("strides", [1])) > 1 else GATHER
    loaded_groups = node.attrs.get("group", 1)

    def time(counts: list[Array], block: int) -> Array:
        inputs, outputs = counts
        groups = inputs if 1 < loaded_groups == source.full else np.array(loaded_groups)
        mac = max(BLOCKS) / block  # narrower vectors take longer, while copies take as long
        written = _padded(outputs, block) * result.cells
        depthwise = (groups == inputs) & (groups == outputs) & (outputs % ALIGNMENT == 0)
        few_inputs = (groups == 1) & (inputs < block)
        dense = (groups == 1) & (inputs % ALIGNMENT == 0)
        grouped = (inputs // groups % block == 0) & (outputs // groups % block == 0)

        weights = outputs * taps * inputs / groups
        general = weights * (WEIGHT_COPY + mac * GENERAL_MAC * result.cells) + WRITE * outputs * result.cells
        general = general + GROUP_START * groups + _repacking(inputs, source) + _repacking(outputs, result)
        if not pointwise:
            general = general + gather * inputs * taps * result.cells
        times = [
            written * (WRITE + mac * BLOCKED_TAP * taps),
            written * (WRITE + mac * max(taps, LEAST_TAPS) * inputs) + REPACK * inputs * source.cells,
            written * (WRITE + mac * taps * _padded(inputs, block) / groups),
        ]
        return np.select([depthwise, few_inputs, dense | grouped], times, general)

    return _Site([source, result], time)


def _pool(structure: Structure, node: Node) -> _Site:
    source = _channels(structure, node.inputs[0])
    result = _channels(structure, node.outputs[0])
    reads = result.cells * prod(node.attrs["kernel_shape"]) if "kernel_shape" in node.attrs else source.cells

    def time(counts: list[Array], block: int) -> Array:
        (channels,) = counts
        general = GENERAL_TAP * channels * reads + _repacking(channels, source)
        return np.where(channels % block == 0, BLOCKED_TAP * channels * reads, general)

    return _Site([source], time)


def _concat(structure: Structure, node: Node) -> _Site:
    pieces = [_channels(structure, name) for name in node.inputs]

    def time(counts: list[Array], block: int) -> Array:
        total = sum(counts, np.array(0))
        misfits = sum((channels % block for channels in counts), np.array(0))
        copying = WRITE * total * pieces[0].cells
        return np.where(misfits == 0, copying, copying + 2 * _repacking(total, pieces[0]))

    return _Site(pieces, time)


def _other_layer(structure: Structure, node: Node) -> _Site:
    """A layer that never runs on blocks, and so saves time in proportion to its size."""
    layer = structure.layers[node.key]
    columns = _Channels(layer.inputs, unit_shares(structure, structure.trace.columns.get(node.key)), 1)
    rows = _Channels(layer.units, unit_shares(structure, structure.trace.rows[node.key]), 1)
    macs_per_pair = node_macs(structure.seen, node) / (layer.inputs * layer.units)
    return _Site([columns, rows], lambda counts, block: macs_per_pair * counts[0] * counts[1], blocked=False)
