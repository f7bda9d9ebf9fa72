"""Where only a few tokens of a value are read, computes those alone, as far back as that saves work."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from ...graph.core.builder import Builder
from ...graph.core.net import Net, Node
from ...graph.ops.macs import node_macs
from ...graph.ops.sizing import TO_THE_END
from ...graph.rewrites.fusion import MARK
from ...graph.shapes.sizes import Dim
from ...graph.tokens.axes import Place, is_old_softmax, picked, sources, stands_alone
from ...graph.tokens.edit import Count, broadcast, finish, length, part, retarget
from ...graph.units.groups import Structure


@dataclass
class _Region:
    """The nodes that need compute only the tokens from `start` to `end`, for the `readers` that pick among them."""

    count: int
    dim: Dim
    start: int
    end: int
    readers: dict[Node, int]  # with the axis of each
    nodes: dict[Node, tuple[Place, dict[int, Place]]]  # the place of the tokens in the outputs and the inputs

    @property
    def kept(self) -> int:
        return -self.start if self.end == TO_THE_END else self.end - self.start


def drop_unread(structure: Structure) -> tuple[Net, str] | None:
    """A net that stands in for the loaded one, and what was done; None where nothing is saved."""
    if _has_unlike_namesakes(structure):
        return None
    regions = [region for region in _candidates(structure) if _grow(structure, region)]
    if not regions:
        return None
    region = max(
        regions, key=lambda r: sum(node_macs(structure.seen, node) for node in r.nodes) * (1 - r.kept / r.count)
    )
    what = "the one token that is read" if region.kept == 1 else f"the {region.kept} tokens that are read"
    return _as_loaded(_rewrite(structure, region)), f"the last layers compute only {what}"


def _has_unlike_namesakes(structure: Structure) -> bool:
    """Whether the net computes floats of unlike lengths along axes of one name.

    onnxruntime reuses the buffer of one value for another whose axes have the same names, and fails if it does not
    fit. So such a model may stop running once its nodes change.
    """
    net = structure.net
    seen = structure.seen
    computed = {dim for name in net.producer if seen.is_float(name) for dim in seen.sizes[name]}
    for sets in (net.equal_axes or {}).values():
        lengths = {seen.sizes[name][axis] for axes in sets for name, axis in axes}
        if len(lengths & computed) > 1:
            return True
    return False


def _candidates(structure: Structure) -> list[_Region]:
    seen, regions = structure.seen, dict[object, _Region]()
    for node in structure.net.nodes.values():
        if (found := picked(seen, node)) and seen.rank(name := node.inputs[0]) > 2 and not structure.net.constant(name):
            (axis, start, end), count, dim = found, seen.shape[name][found[0]], seen.sizes[name][found[0]]
            own = _Region(count, dim, start, end, {}, {})
            bounded = (start < 0) == (end < 0 or end == TO_THE_END) and 0 < own.kept <= count // 2
            # A Slice takes fewer tokens of a short input, where a Gather would fail.
            inside = abs(start) + (start >= 0) * own.kept <= count if isinstance(dim, int) else own.kept == 1
            if bounded and (node.op == "Gather" or (inside and (isinstance(dim, int) or start in (0, -1)))):
                region = regions.setdefault((dim, start < 0), own)
                region.start, region.end = min(region.start, start), max(region.end, end)
                region.readers[node] = axis
    return [region for region in regions.values() if region.kept <= region.count // 2]


def _grow(structure: Structure, region: _Region) -> bool:
    """Fill in the region's nodes. It starts at values whose tokens have an axis to themselves, and before some MACs."""
    net, seen, users = structure.net, structure.seen, structure.net.users()
    barred = {
        *region.readers,
        *(node for node in net.nodes.values() if net.is_random(node) or is_old_softmax(net, node)),
    }

    def can_cut(name: str, place: Place) -> bool:
        return MARK not in name and stands_alone(seen, name, place.axis, region.count, region.dim)

    while True:
        wanted = {(node.key, 0): Place(axis) for node, axis in region.readers.items()}
        region.nodes = {}
        for node in reversed(net.nodes.values()):
            places = {
                wanted.get((user.key, index))
                for name in node.outputs
                for user in users.get(name, ())
                for index, read in enumerate(user.inputs + user.captures)
                if read == name and user.op != "Shape"
            }
            if node in barred or net.constant(node.outputs[0]) or not set(net.outputs).isdisjoint(node.outputs):
                continue
            if len(places) == 1 and (place := places.pop()) and (found := sources(seen, node, place, region.count)):
                region.nodes[node] = place, found
                wanted |= {(node.key, index): at for index, at in found.items()}
        saving, before = set[Node](), len(barred)
        for node, (place, found) in reversed(region.nodes.items()):
            inputs = [(net.source(node.inputs[index]), node.inputs[index], at) for index, at in found.items()]
            if node_macs(structure.seen, node) or any(source in saving for source, _, _ in inputs):
                saving.add(node)
            idle = node not in saving and can_cut(node.outputs[0], place)
            if idle or not all(source in region.nodes or can_cut(name, at) for source, name, at in inputs):
                barred.add(node)
        if len(barred) == before:
            return bool(saving)


def _rewrite(structure: Structure, region: _Region) -> Net:
    net, seen = structure.net.copy(), structure.seen
    b = Builder(net.opset, net.fresh_stem("read_tokens"))
    axes = {name: [place.axis] for node, (place, _) in region.nodes.items() for name in node.outputs if name}
    all_inputs = _inputs_behind(net, axes)
    counts: dict[str, tuple[Count, Count]] = {}  # the tokens that each value had, and those that it has now
    for node, (place, found) in reversed(region.nodes.items()):
        operands = []
        for index, at in found.items():
            name = node.inputs[index]
            if name in axes:
                operands.append(counts[name])
                continue
            may_be_single = at.axis in seen.dynamic[name] and _inputs_behind(structure.net, [name]) < all_inputs
            cut = _cut(b, region, name, at.axis, may_be_single)
            net.rewire(node.key, index, cut)
            if at.axis in seen.dynamic[name]:
                operands.append((length(b, name, at.axis), length(b, cut, at.axis)))
            else:
                operands.append((region.count, region.kept))
        had = broadcast(b, [old for old, _ in operands])
        has = broadcast(b, [new for _, new in operands])
        counts |= dict.fromkeys(node.outputs, (had, has))
        alone = stands_alone(seen, node.outputs[0], place.axis, region.count, region.dim)
        retarget(b, net, seen, node, {place.axis: region.kept if alone else -1})
    for node in region.readers:
        if node.inputs[0] in axes and (span := picked(seen, node)):
            if node.op == "Gather":
                indices = seen.small[node.inputs[1]].reshape(seen.shape[node.inputs[1]]) - region.start
                net.rewire(node.key, 1, b.constant(np.asarray(indices, np.int64)))
                continue
            for index, name, bound in ((1, "starts", span[1]), (2, "ends", span[2])):
                moved = [min(bound - region.start, region.kept)]
                if name in node.attrs:
                    net.set_attribute(node.key, name, moved)
                else:
                    net.rewire(node.key, index, b.constant(np.array(moved, seen.dtype[node.inputs[index]])))
    finish(b, net, seen, axes, counts.__getitem__)
    return net


def _inputs_behind(net: Net, names: Collection[str]) -> set[str]:
    """The graph inputs that some values are computed from."""
    read = {name for node in net.upstream(names) for name in node.reads}
    return {value.name for value in net.inputs} & read.union(names)


def _cut(b: Builder, region: _Region, name: str, axis: int, may_be_single: bool) -> str:
    """The region's tokens of a value. If it `may_be_single`, a lone token stays, to be broadcast against the others."""
    holds_an_end = region.start == 0 or region.end == TO_THE_END
    if holds_an_end or not may_be_single or b.opset < 10:  # before opset 10, the bounds are attributes
        return part(b, name, axis, region.start, region.end)
    tokens = length(b, name, axis)
    is_long = b.Cast(b.Cast(b.Sub(tokens, [1]), to=TensorProto.BOOL), to=TensorProto.INT64)
    start = b.Mul(is_long, [region.start])
    end = b.Add(b.Mul(is_long, [region.end - 1]), [1])
    return part(b, name, axis, start, end)


def _as_loaded(net: Net) -> Net:
    nodes = net.upstream(net.outputs)
    live = {node.key for node in nodes}
    read = {name for node in nodes for name in node.reads} | {*net.outputs, *net.defaults}
    read |= {value.name for value in net.shell.graph.input}
    stored = {name: value for name, value in net.stored.items() if name in read}
    return net.stand_in([node.proto for node in net.ordered() if node.key in live], stored)
