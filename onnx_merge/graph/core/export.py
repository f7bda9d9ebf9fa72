"""Turns an edited net back into a model. What the edits did not touch stays as it came."""

import copy
import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field

import onnx
from onnx import helper

from ...arrays import Array, Lazy, raw
from ..rewrites import fusion, recurrence
from .net import Net, Node
from .parts import Parts
from .storage import in_16_bits


@dataclass
class _Contents:
    """What an edited net still needs, and the names that it is written under."""

    nodes: list[Node]  # in topological order
    final_names: dict[str, str]  # of the edited constants
    weights: dict[str, Lazy] = field(default_factory=dict)  # by final name
    casts: list[onnx.NodeProto] = field(default_factory=list)  # widen the edited weights that are stored in 16 bits

    def final_inputs(self, proto: onnx.NodeProto) -> list[str]:
        return [self.final_names.get(name, name) for name in proto.input]


def export(net: Net) -> Parts:
    """Return the model that a net stands for, with its fused and recurrent ops whole again."""
    net = recurrence.joined(net)
    contents = _contents(net)
    model = copy.deepcopy(net.shell)
    graph = model.graph
    graph.node.extend(contents.casts)
    first = len(graph.node)
    # Joining tells from a weight's name whether it was edited, so the final names come after it.
    graph.node.extend(fusion.join([node.proto for node in contents.nodes], net.fused))
    for proto in graph.node[first:]:
        proto.input[:] = contents.final_inputs(proto)
    _update_declarations(model, net, contents, graph.node)
    return Parts(model, contents.weights)


def commit_edits(net: Net) -> Net:
    """Return a copy of a net as if it had been exported and loaded again, except that its nodes keep their keys.

    What the edits left unread is gone, constants have their final names, and nodes are listed in topological order.
    A fused op stays in its parts for good. A recurrent op is whole again, under the key of its recurrent part.
    """
    net = recurrence.joined(net).copy()
    contents = _contents(net)
    net.shell = copy.deepcopy(net.shell)
    _update_declarations(net.shell, net, contents, contents.casts + [node.proto for node in contents.nodes])
    net.keep_only(contents.nodes)
    for node in contents.nodes:
        for index, name in enumerate(contents.final_inputs(node.proto)):
            if name != node.inputs[index]:
                net.rewire(node.key, index, name)
    net.stored = contents.weights
    net.absorb(contents.casts, {})
    net.keep_only(net.ordered())
    net.fused = {}
    net.recurrent = {}
    net.mark_as_loaded()
    return net


def _contents(net: Net) -> _Contents:
    """Drop what the edits left unread. A node or initializer that was unread as loaded is not ours to drop."""
    read = set(net.outputs)
    nodes = []
    for node in reversed(net.ordered()):
        unread_at_load = node.key < net.first_added and net.read_at_load.isdisjoint(node.outputs)
        if unread_at_load or not read.isdisjoint(node.outputs):
            nodes.append(node)
            read.update(node.reads)
    nodes.reverse()

    weights = {}
    for name, weight in net.stored.items():
        unread_at_load = name not in net.read_at_load and name not in net.origin
        if unread_at_load or name in read:
            weights[name] = weight

    computed = {name for node in nodes for name in node.outputs}
    contents = _Contents(nodes, _final_names(net, weights, computed))
    for name, weight in weights.items():
        final_name = contents.final_names.get(name, name)
        half_name = f"{final_name}_stored"
        if final_name in contents.weights or half_name in contents.weights:
            continue  # an equal edit of the same constant came first
        half = in_16_bits(net, name) if name in net.origin else None
        if half:
            contents.weights[half_name] = half
            contents.casts.append(helper.make_node("Cast", [half_name], [final_name], to=_element_type(weight)))
        else:
            contents.weights[final_name] = weight
    return contents


def _final_names(net: Net, weights: dict[str, Lazy], computed: set[str]) -> dict[str, str]:
    """Name each edited constant among `weights`.

    Equal edits of one constant share a name. The first edit takes the constant's own, if the original is gone.
    """
    edits: dict[str, list[str]] = {}
    for name in weights:
        if name in net.origin:
            edits.setdefault(net.origin[name], []).append(name)
    final_names = {}
    for origin, names in edits.items():
        origin_is_free = origin in net.read_at_load and origin not in weights and origin not in computed
        name_by_digest: dict[object, str] = {}
        for name in names:
            digest = _digest(weights[name].read()) if len(names) > 1 else None
            if digest not in name_by_digest:
                name_by_digest[digest] = origin if origin_is_free else name
                origin_is_free = False
            final_names[name] = name_by_digest[digest]
    return final_names


def _digest(array: Array) -> object:
    return array.shape, hashlib.sha256(raw(array)).digest()


def _element_type(weight: Lazy) -> int:
    return helper.np_dtype_to_tensor_dtype(weight.dtype)


def _update_declarations(
    model: onnx.ModelProto, net: Net, contents: _Contents, nodes: Iterable[onnx.NodeProto]
) -> None:
    """Bring the inputs and `value_info` of a model up to date, for a graph of these `nodes`."""
    graph = model.graph
    weights = contents.weights
    edited = set(contents.final_names.values())

    inputs = [value for value in graph.input if value.name in weights or value.name not in net.stored]
    if model.ir_version < 4:  # every initializer must be an input too
        listed = {value.name for value in inputs}
        for name, weight in weights.items():
            if name not in listed:
                inputs.append(helper.make_tensor_value_info(name, _element_type(weight), weight.shape))

    computed = {name for node in nodes for name in node.output}
    present = computed | {value.name for value in net.inputs}
    declarable = weights.keys() | (present - edited)
    value_infos = [value for value in graph.value_info if value.name in declarable]

    for value in inputs + value_infos:
        if value.name in edited:
            weight = weights[value.name]
            value.type.CopyFrom(helper.make_tensor_type_proto(_element_type(weight), weight.shape))
        elif value.name in net.resized:
            _narrow_declaration(value, *net.resized[value.name])
    graph.ClearField("input")
    graph.input.extend(inputs)
    graph.ClearField("value_info")
    graph.value_info.extend(value_infos)


def _narrow_declaration(value: onnx.ValueInfoProto, axis: int, kept: Array) -> None:
    """Shrink the declared size of an axis, if it has one, by the share that the mask `kept` leaves."""
    dims = value.type.tensor_type.shape.dim
    if dims and dims[axis].dim_value > 0:
        dims[axis].dim_value = dims[axis].dim_value * int(kept.sum()) // len(kept)
