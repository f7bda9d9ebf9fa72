"""Puts the body of a local function in the place of each call, so that each call can narrow in its own way."""

from collections.abc import Iterable, Iterator

import onnx
from onnx import helper

from ..core.export import Parts, export
from ..core.names import Namer, renamed
from ..core.net import Net, defined, nested, subgraphs

BUILT_IN = ("", "ai.onnx", "ai.onnx.ml", "com.microsoft")  # onnxruntime prefers its own op to a function of that name
MOST_NODES = 2**18


def inlined(net: Net) -> Parts | None:
    """None if there is nothing to inline, or the calls would never end."""
    parts = export(net)
    model, inliner = parts.model, _Inliner(parts)
    if not inliner.functions or any(function.domain in BUILT_IN for function in model.functions):
        return None
    try:
        nodes = list(inliner.expand(model.graph.node))
    except RecursionError:
        return None
    versions = {entry.domain: entry.version for holder in (*model.functions, model) for entry in holder.opset_import}
    emptied = {function.domain for function in model.functions} - {node.domain for node in nested(nodes)}
    for holder, field in ((model.graph, "node"), (model, "functions"), (model, "opset_import")):
        holder.ClearField(field)
    model.graph.node.extend([*inliner.constants.values(), *nodes])
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in versions.items() if entry[0] not in emptied)
    return parts


class _Inliner:
    def __init__(self, parts: Parts) -> None:
        top = parts.model.graph
        graphs = [top, *(graph for node in nested(top.node) for graph in subgraphs(node))]
        self.functions = {(f.domain, f.name, f.overload): f for f in parts.model.functions}
        self.constants: dict[tuple[int, str], onnx.NodeProto] = {}  # stored once, however many calls read them
        self._fresh, self._count = Namer([*parts.weights, *(name for graph in graphs for name in defined(graph))]), 0

    def expand(self, nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
        for node in nodes:
            self._count += 1
            if self._count > MOST_NODES:
                raise RecursionError
            if function := self.functions.get((node.domain, node.op_type, node.overload)):
                yield from self.expand(self._body(node, function))
                continue
            for graph in subgraphs(node):
                inner = list(self.expand(graph.node))
                graph.ClearField("node")
                graph.node.extend(inner)
            yield node

    def _body(self, call: onnx.NodeProto, function: onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
        names = dict.fromkeys(["", *function.input], "") | dict(zip(function.input, call.input))
        results = [(inner, outer) for inner, outer in zip(function.output, call.output) if outer]
        literal = [n for n in function.node if n.op_type == "Constant" and not n.attribute[0].ref_attr_name]
        for node in literal:
            if (key := (id(function), node.output[0])) not in self.constants:
                self.constants[key] = renamed(node, {node.output[0]: self._fresh(node.output[0])})
                self.constants[key].ClearField("name")
            names[node.output[0]] = self.constants[key].output[0]
        hoisted, given = (
            {n.output[0] for n in literal},
            {a.name: a for a in (*function.attribute_proto, *call.attribute)},
        )
        names = dict(results) | names
        for node in (node for node in function.node if hoisted.isdisjoint(node.output)):
            names |= {name: self._fresh(name) for name in node.output if name not in names}
            node = renamed(node, names, self._fresh)
            for inner in list(nested([node])):
                inner.ClearField("name")  # a layer then goes by its weight's name, which tells the calls apart
                _bind(inner, given)
            yield node
        yield from (helper.make_node("Identity", [names[a]], [b]) for a, b in results if names[a] != b)


def _bind(node: onnx.NodeProto, given: dict[str, onnx.AttributeProto]) -> None:
    """Fill in the attributes that refer to the call's. One that has no value there is left out."""
    for at, attribute in reversed(list(enumerate(node.attribute))):
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            del node.attribute[at]
