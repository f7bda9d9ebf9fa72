"""Where only a few tokens of a value are read, computes those alone, as far back as that saves work.

A classifier that reads only its first token is the usual case. `token_region.py` finds the nodes, and this module
rewrites them.
"""

from collections.abc import Collection

import numpy as np
from onnx import TensorProto

from ...graph.core.builder import Builder
from ...graph.core.net import Net, Node
from ...graph.ops.sizing import TO_THE_END
from ...graph.tokens.axes import picked
from ...graph.tokens.edit import Count, broadcast, finish, length, part, retarget
from ...graph.units.groups import Structure
from .token_region import TokenPlaces, TokenRegion, find_best_region

COMPUTED_BOUNDS_OPSET = 10  # before it, a Slice's bounds are attributes


def drop_unread(structure: Structure) -> tuple[Net, str] | None:
    """Return a net that stands in for the loaded one, and a remark on what was done; None where nothing is saved."""
    if _has_unequal_axes_of_one_name(structure):
        return None
    region = find_best_region(structure)
    if region is None:
        return None
    net = _as_loaded(_RegionRewriter(structure, region).run())
    tokens = "the one token that is read" if region.kept == 1 else f"the {region.kept} tokens that are read"
    return net, f"the last layers compute only {tokens}"


def _has_unequal_axes_of_one_name(structure: Structure) -> bool:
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


class _RegionRewriter:
    """Makes a copy of the net in which a region's nodes compute only its tokens."""

    def __init__(self, structure: Structure, region: TokenRegion) -> None:
        self._original = structure.net
        self._seen = structure.seen
        self._region = region
        self._net = structure.net.copy()
        self._builder = Builder(self._net.opset, self._net.fresh_stem("read_tokens"))
        self._token_axes: dict[str, list[int]] = {}  # of each value that gets shorter
        for node, places in region.nodes.items():
            self._token_axes |= {name: [places.output.axis] for name in node.outputs if name}
        self._graph_inputs = _inputs_behind(self._net, self._token_axes)
        self._counts: dict[str, tuple[Count, Count]] = {}  # the tokens of each such value, before and after

    def run(self) -> Net:
        """Return the rewritten net."""
        for node, places in reversed(self._region.nodes.items()):
            self._shorten(node, places)
        for reader in self._region.readers:
            if reader.inputs[0] in self._token_axes:
                self._shift_reader(reader)
        finish(self._builder, self._net, self._seen, self._token_axes, self._counts.__getitem__)
        return self._net

    def _shorten(self, node: Node, places: TokenPlaces) -> None:
        """Give a node only the region's tokens, and correct any shape that it writes."""
        old_counts = []
        new_counts = []
        for index, place in places.inputs.items():
            name = node.inputs[index]
            old, new = self._counts[name] if name in self._token_axes else self._cut_input(node, index, place.axis)
            old_counts.append(old)
            new_counts.append(new)
        counts = (broadcast(self._builder, old_counts), broadcast(self._builder, new_counts))
        self._counts |= dict.fromkeys(node.outputs, counts)

        has_own_axis = self._region.has_own_axis(self._seen, node.outputs[0], places.output)
        new_length = self._region.kept if has_own_axis else -1
        retarget(self._builder, self._net, self._seen, node, {places.output.axis: new_length})

    def _cut_input(self, node: Node, index: int, axis: int) -> tuple[Count, Count]:
        """Slice an input that comes from outside the region, and return its number of tokens before and after."""
        name = node.inputs[index]
        is_dynamic = axis in self._seen.dynamic[name]
        # A value that comes from only some of the graph's inputs may have one token where the others have many.
        may_be_single = is_dynamic and _inputs_behind(self._original, [name]) < self._graph_inputs
        cut = self._slice(name, axis, may_be_single)
        self._net.rewire(node.key, index, cut)
        if is_dynamic:
            return length(self._builder, name, axis), length(self._builder, cut, axis)
        return self._region.count, self._region.kept

    def _slice(self, name: str, axis: int, may_be_single: bool) -> str:
        """Return the region's tokens of a value. If it `may_be_single`, a lone token stays, to be broadcast."""
        b = self._builder
        region = self._region
        holds_an_end = region.start == 0 or region.end == TO_THE_END
        if holds_an_end or not may_be_single or b.opset < COMPUTED_BOUNDS_OPSET:
            return part(b, name, axis, region.start, region.end)

        # The bounds are the region's if there are several tokens, and else 0 and 1.
        further_tokens = b.Sub(length(b, name, axis), [1])
        has_several = b.Cast(b.Cast(further_tokens, to=TensorProto.BOOL), to=TensorProto.INT64)
        start = b.Mul(has_several, [region.start])
        end = b.Add(b.Mul(has_several, [region.end - 1]), [1])
        return part(b, name, axis, start, end)

    def _shift_reader(self, reader: Node) -> None:
        """Make a Gather or a Slice count from the region's first token."""
        seen = self._seen
        if reader.op == "Gather":
            indices = seen.small[reader.inputs[1]].reshape(seen.shape[reader.inputs[1]]) - self._region.start
            self._net.rewire(reader.key, 1, self._builder.constant(np.asarray(indices, np.int64)))
            return
        span = picked(seen, reader)
        assert span is not None
        _, start, end = span
        self._shift_bound(reader, "starts", 1, start)
        self._shift_bound(reader, "ends", 2, end)

    def _shift_bound(self, reader: Node, attribute: str, index: int, bound: int) -> None:
        """Shift one bound of a Slice, which is its `attribute` or else its input at `index`."""
        shifted = [min(bound - self._region.start, self._region.kept)]
        if attribute in reader.attrs:
            self._net.set_attribute(reader.key, attribute, shifted)
        else:
            dtype = self._seen.dtype[reader.inputs[index]]
            self._net.rewire(reader.key, index, self._builder.constant(np.array(shifted, dtype)))


def _inputs_behind(net: Net, names: Collection[str]) -> set[str]:
    """Return the graph inputs that some values are computed from."""
    read = {name for node in net.upstream(names) for name in node.reads}
    return {value.name for value in net.inputs} & read.union(names)


def _as_loaded(net: Net) -> Net:
    """Return an edited net as if it had been loaded so, without the nodes and constants that nothing reads."""
    nodes = net.upstream(net.outputs)
    live = {node.key for node in nodes}
    read = {name for node in nodes for name in node.reads} | {*net.outputs, *net.defaults}
    read |= {value.name for value in net.shell.graph.input}
    stored = {name: value for name, value in net.stored.items() if name in read}
    return net.stand_in([node.proto for node in net.ordered() if node.key in live], stored)
