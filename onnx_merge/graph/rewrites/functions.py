"""Puts the body of a local function in the place of each call, so that each call can narrow in its own way."""

from collections.abc import Iterable, Iterator

import onnx
from onnx import helper

from ..core.export import export
from ..core.names import Namer, renamed
from ..core.net import Net
from ..core.parts import Parts
from ..core.protos import defined, nested, subgraphs

BUILT_IN = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")  # onnxruntime prefers its own op to a function of that name
MOST_NODES = 2**18  # calls that expand to more are taken never to end


def inlined(net: Net) -> Parts | None:
    """Return the model without local functions; None if there is nothing to inline, or the calls would never end."""
    parts = export(net)
    model = parts.model
    if not model.functions or any(function.domain in BUILT_IN for function in model.functions):
        return None
    inliner = _Inliner(parts)
    try:
        nodes = list(inliner.expand(model.graph.node))
    except RecursionError:
        return None

    versions = {}
    for owner in (*model.functions, model):  # the model's own version comes last, and wins
        for entry in owner.opset_import:
            versions[entry.domain] = entry.version
    unused_domains = {function.domain for function in model.functions} - {node.domain for node in nested(nodes)}

    model.graph.ClearField("node")
    model.graph.node.extend([*inliner.constants.values(), *nodes])
    model.ClearField("functions")
    model.ClearField("opset_import")
    for domain, version in versions.items():
        if domain not in unused_domains:
            model.opset_import.append(helper.make_opsetid(domain, version))
    return parts


class _Inliner:
    """Expands calls. The functions' Constant nodes go to `constants`, once, however many calls read them."""

    def __init__(self, parts: Parts) -> None:
        top = parts.model.graph
        taken = [*parts.weights, *defined(top)]
        for node in nested(top.node):
            for graph in subgraphs(node):
                taken += defined(graph)
        self.constants: dict[tuple[int, str], onnx.NodeProto] = {}  # by the function's id, and their name in it
        self._functions = {(f.domain, f.name, f.overload): f for f in parts.model.functions}
        self._fresh_name = Namer(taken)
        self._node_count = 0

    def expand(self, nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
        """Yield the nodes with each call replaced by the function's body. Subgraphs are expanded in place."""
        for node in nodes:
            self._node_count += 1
            if self._node_count > MOST_NODES:
                raise RecursionError
            function = self._functions.get((node.domain, node.op_type, node.overload))
            if function:
                yield from self.expand(self._body(node, function))
                continue
            for graph in subgraphs(node):
                inner = list(self.expand(graph.node))
                graph.ClearField("node")
                graph.node.extend(inner)
            yield node

    def _body(self, call: onnx.NodeProto, function: onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
        """Yield a function's nodes with the call's inputs, outputs and attributes, and new names for all else."""
        results = [(inner, outer) for inner, outer in zip(function.output, call.output) if outer]
        constants = self._hoist_constants(function)
        names = dict(results)
        names |= dict.fromkeys(["", *function.input], "")  # an input that the call leaves out stays left out
        names |= dict(zip(function.input, call.input))
        names |= constants
        attributes = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
        for node in function.node:
            if not constants.keys().isdisjoint(node.output):
                continue
            for name in node.output:
                if name not in names:
                    names[name] = self._fresh_name(name)
            instance = renamed(node, names, self._fresh_name)
            for inner_node in list(nested([instance])):
                inner_node.ClearField("name")  # a layer then goes by its weight's name, which tells the calls apart
                _bind_attributes(inner_node, attributes)
            yield instance
        for inner, outer in results:
            if names[inner] != outer:  # it returns an input or a constant, or one value twice
                yield helper.make_node("Identity", [names[inner]], [outer])

    def _hoist_constants(self, function: onnx.FunctionProto) -> dict[str, str]:
        """Add to `constants` those that are the same in every call. Returns their new names, by their old ones."""
        names = {}
        for node in function.node:
            if node.op_type != "Constant" or node.attribute[0].ref_attr_name:
                continue
            name = node.output[0]
            key = (id(function), name)
            if key not in self.constants:
                self.constants[key] = renamed(node, {name: self._fresh_name(name)})
                self.constants[key].ClearField("name")
            names[name] = self.constants[key].output[0]
        return names


def _bind_attributes(node: onnx.NodeProto, given: dict[str, onnx.AttributeProto]) -> None:
    """Fill in the attributes that refer to the call's. One that has no value there is left out."""
    for index, attribute in reversed(list(enumerate(node.attribute))):
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[index]
