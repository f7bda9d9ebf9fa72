"""Turns an edited net back into a model. What the edits did not touch stays as it came."""

import copy
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...arrays import Array, Lazy, is_float, raw
from ..rewrites import fusion, recurrence
from .net import Net, subgraphs


@dataclass
class Parts:
    """A model whose initializers are still apart, so that each can be written without holding the rest."""

    model: onnx.ModelProto
    weights: dict[str, Lazy]

    @property
    def params(self) -> int:
        """The float elements that the model stores."""
        bodies = (self.model.graph, *self.model.functions)
        inner = [t for body in bodies for t in embedded_tensors(body) if t.data_type in _FLOATS]
        stored = sum(weight.size for weight in self.weights.values() if is_float(weight.dtype))
        return stored + sum(int(np.prod(tensor.dims)) for tensor in inner)

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.weights.values())

    def tensors(self) -> Iterator[onnx.TensorProto]:
        notes = {tensor.name: tensor for tensor in self.model.graph.initializer}
        for name, weight in self.weights.items():
            tensor = numpy_helper.from_array(weight.read(), name)
            if name in notes:
                tensor.MergeFrom(notes[name])
            yield tensor

    def bare(self) -> onnx.ModelProto:
        """A copy of the model, ready for `tensors` to be added."""
        model = copy.deepcopy(self.model)
        model.graph.ClearField("initializer")
        return model

    def whole(self) -> onnx.ModelProto:
        model = self.bare()
        model.graph.initializer.extend(self.tensors())
        return model


_FLOATS = {onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE, onnx.TensorProto.BFLOAT16}


def embedded_tensors(graph: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
    """The tensors in Constant nodes and in subgraphs."""
    for node in graph.node:
        if node.op_type == "Constant":
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for inner in subgraphs(node):
            yield from inner.initializer
            yield from embedded_tensors(inner)


def export(net: Net) -> Parts:
    net, read, nodes = recurrence.joined(net), set(net.outputs), []
    for node in reversed(net.ordered()):
        idle_at_load = node.key < net.first_added and net.read_at_load.isdisjoint(node.outputs)
        if idle_at_load or not read.isdisjoint(node.outputs):
            nodes.append(node)
            read.update(node.reads)
    weights = {
        name: weight
        for name, weight in net.stored.items()
        if name in read or (name not in net.read_at_load and name not in net.origin)
    }
    names = _final_names(net, weights, {name for node in nodes for name in node.outputs})
    model = copy.deepcopy(net.shell)
    graph, final = model.graph, {}
    for name, weight in weights.items():
        if (new := names.get(name, name)) in final or f"{new}_stored" in final:
            continue
        if name in net.origin and (compact := _compact(net, name)):
            final[f"{new}_stored"] = compact
            graph.node.append(helper.make_node("Cast", [f"{new}_stored"], [new], to=_element_type(weight)))
        else:
            final[new] = weight
    first = len(graph.node)
    graph.node.extend(fusion.join([node.proto for node in reversed(nodes)], net.fused))
    for proto in graph.node[first:]:
        proto.input[:] = [names.get(name, name) for name in proto.input]
    _declare(net, model, final, set(names.values()))
    return Parts(model, final)


def _element_type(weight: Lazy) -> int:
    return helper.np_dtype_to_tensor_dtype(weight.dtype)


def _final_names(net: Net, weights: dict[str, Lazy], computed: set[str]) -> dict[str, str]:
    """Equal edits of one constant share a name: the constant's own, where nothing reads the original any more."""
    edits: dict[str, list[str]] = {}
    for name in weights:
        if name in net.origin:
            edits.setdefault(net.origin[name], []).append(name)
    names = {}
    for origin, copies in edits.items():
        distinct: dict[object, str] = {}
        for name in copies:
            digest = _digest(weights[name].read()) if len(copies) > 1 else None
            free = not distinct and origin not in weights and origin not in computed and origin in net.read_at_load
            names[name] = distinct.setdefault(digest, origin if free else name)
    return names


def _digest(array: Array) -> object:
    return array.shape, hashlib.sha256(raw(array)).digest()


def storage_type(net: Net, name: str) -> np.dtype:
    """The type that a constant is stored in: float16 or bfloat16 for one that a Cast widens."""
    if name in net.rounded:
        return net.rounded[name]
    name = net.origin.get(name, name)
    value = net.constant(name)
    sources = [source for behind in net.stored_behind(name) if (source := net.constant(behind))]
    largest = max(sources, key=lambda source: source.size, default=None)
    if value and largest and value.dtype == np.float32 and largest.dtype.name in ("float16", "bfloat16"):
        return largest.dtype
    return value.dtype if value else np.dtype(float)


def _compact(net: Net, name: str) -> Lazy | None:
    """An edited weight in the 16 bits that its original was stored in, where that changes no value."""
    weight = net.stored[name]
    if weight.dtype != np.float32 or (stored := storage_type(net, name)).itemsize != 2:
        return None
    with np.errstate(over="ignore"):
        half = weight.read().astype(stored)
    return net.store.keep(half) if np.array_equal(half.astype(np.float32), weight.read()) else None


def _declare(net: Net, model: onnx.ModelProto, weights: dict[str, Lazy], edited: set[str]) -> None:
    """Bring the graph's inputs and `value_info` up to date."""
    graph = model.graph
    present = {name for node in graph.node for name in node.output} | weights.keys() | {v.name for v in net.inputs}
    inputs = [value for value in graph.input if value.name in weights or value.name not in net.stored]
    if model.ir_version < 4:  # every initializer must be an input too
        listed = {value.name for value in inputs}
        inputs += [
            helper.make_tensor_value_info(name, _element_type(w), w.shape)
            for name, w in weights.items()
            if name not in listed
        ]
    infos = [v for v in graph.value_info if v.name in present and (v.name in weights or v.name not in edited)]
    for value in inputs + infos:
        dims = value.type.tensor_type.shape.dim
        if value.name in edited:
            value.type.CopyFrom(helper.make_tensor_type_proto(_element_type(w := weights[value.name]), w.shape))
        elif value.name in net.resized and dims:
            axis, kept = net.resized[value.name]
            if dims[axis].dim_value > 0:
                dims[axis].dim_value = dims[axis].dim_value * int(kept.sum()) // len(kept)
    for field, values in (("input", inputs), ("value_info", infos)):
        graph.ClearField(field)
        getattr(graph, field).extend(values)
