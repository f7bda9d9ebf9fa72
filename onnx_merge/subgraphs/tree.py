"""The scopes of a model: its top-level graph, and the subgraphs of each If, Loop and Scan that holds a layer."""

import copy
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from ..arrays import Lazy
from ..graph.core.builder import Builder
from ..graph.core.export import export
from ..graph.core.names import Namer, renamed
from ..graph.core.net import Net, Node, defined, draws, subgraphs
from ..graph.ops.macs import holds_layers

COUNTS = "onnx_merge_counts"
_LEAST_OPSET = {"If": 9, "Loop": 11, "Scan": 11}


@dataclass(eq=False)
class Scope:
    index: int
    graph: onnx.GraphProto
    label: str = ""
    inner: dict[int, list[Scope]] = field(default_factory=dict)  # by the position of the node that holds them


def opens(net: Net, node: onnx.NodeProto) -> bool:
    known = node.op_type in _LEAST_OPSET and not node.domain and net.opset >= _LEAST_OPSET[node.op_type]
    plain = net.shell.ir_version >= 4 and not any(graph.sparse_initializer for graph in subgraphs(node))
    return known and plain and holds_layers(node)


class Tree:
    """No two values have the same name here, whatever their scopes."""

    def __init__(self, net: Net) -> None:
        parts = export(net)
        self.net, self.shell, self.weights = net, parts.model, parts.weights
        fresh = Namer([*defined(self.shell.graph), *self.weights])
        top = onnx.GraphProto(node=[renamed(node, {}, fresh) for node in self.shell.graph.node])
        self.shell.graph.ClearField("node")
        for name in ("input", "output", "value_info"):
            getattr(top, name).extend(getattr(self.shell.graph, name))
        self.constant = {*self.weights, *net.sparse, ""}  # the values that are the same in every run of their scope
        self.scopes: list[Scope] = []
        self._add(top, "")

    def _add(self, graph: onnx.GraphProto, label: str) -> Scope:
        self.scopes.append(scope := Scope(len(self.scopes), graph, label))
        for tensor in graph.initializer:
            self.weights[tensor.name] = Lazy.of(numpy_helper.to_array(tensor))
            self.constant.add(tensor.name)
            tensor.CopyFrom(TensorProto(name=tensor.name))
        for at, node in enumerate(graph.node):
            if opens(self.net, node):
                held = (a for a in node.attribute if a.HasField("g"))
                scope.inner[at] = [self._add(a.g, f"the {a.name} of {Node(0, node)}") for a in held]
            elif self.constant.issuperset(node.input) and not draws(node) and not any(subgraphs(node)):
                self.constant.update(node.output)
        return scope

    def counting(self) -> Net:
        """The model with one more output, `COUNTS`: how often each scope ran."""
        top, shell = copy.deepcopy(self.scopes[0].graph), copy.deepcopy(self.shell)
        total = self._count(self.scopes[0], top)
        shell.graph.output.append(helper.make_empty_tensor_value_info(COUNTS))
        return Net(shell, [*top.node, helper.make_node("Identity", [total], [COUNTS])], self.weights)

    def _count(self, scope: Scope, graph: onnx.GraphProto) -> str:
        b = Builder(self.net.opset, f"{COUNTS}{scope.index}")
        graph.ClearField("initializer")  # they are read from the top level
        terms = [b.constant(np.eye(1, len(self.scopes), scope.index, np.float32)[0])]
        for at, scopes in scope.inner.items():
            node, name = graph.node[at], f"{COUNTS}{scope.index}/of{at}"
            for inner, held in zip(scopes, subgraphs(node)):
                total = self._count(inner, held)
                held.output.append(helper.make_tensor_value_info(total, TensorProto.FLOAT, [len(self.scopes)]))
            node.output.append(name)
            for attribute in (a for a in node.attribute if a.name.startswith("scan_output_")):
                attribute.ints.append(0)
            terms.append(name if node.op_type == "If" else b.ReduceSum(name, axes=[0], keepdims=0))
        total = b.Sum(*terms)
        graph.node.extend(b.constant_nodes() + b.nodes)
        return total
