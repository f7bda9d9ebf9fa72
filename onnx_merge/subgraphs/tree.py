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
from ..graph.core.net import Net, Node
from ..graph.core.protos import defined, draws, subgraphs
from ..graph.ops.macs import holds_layers

COUNTS = "onnx_merge_counts"  # the output that tells how often each scope ran
_LEAST_OPSET = {"If": 9, "Loop": 11, "Scan": 11}
_LEAST_IR_VERSION = 4  # before it, every initializer had to be an input too


@dataclass(eq=False)
class Scope:
    """One graph of a model: the top-level one, a branch of an If, or the body of a Loop or Scan."""

    index: int  # in `ScopeTree.scopes`
    graph: onnx.GraphProto
    label: str = ""  # for messages; the top-level graph has none
    inner: dict[int, list[Scope]] = field(default_factory=dict)  # by the position of the node that holds them

    @property
    def is_top(self) -> bool:
        """Whether this is the model's top-level graph."""
        return self.index == 0


def opens(net: Net, node: onnx.NodeProto) -> bool:
    """Whether a node's subgraphs become scopes: they hold a layer, and are of a form that can be flattened."""
    if node.domain or node.op_type not in _LEAST_OPSET:
        return False
    if net.opset < _LEAST_OPSET[node.op_type] or net.shell.ir_version < _LEAST_IR_VERSION:
        return False
    return not any(graph.sparse_initializer for graph in subgraphs(node)) and holds_layers(node)


class ScopeTree:
    """A model cut into its scopes. No two values have the same name here, whatever their scopes.

    Attributes:
        net: The model.
        shell: The model without its nodes and weights.
        weights: The initializers of all scopes. The scopes' graphs keep only their names.
        constant: The values that are the same in every run of their scope.
        scopes: The top-level graph first, and each scope ahead of those inside it.
    """

    def __init__(self, net: Net) -> None:
        parts = export(net)
        self.net = net
        self.shell = parts.model
        self.weights = parts.weights
        self.constant = {*self.weights, *net.sparse, ""}
        self.scopes: list[Scope] = []

        namer = Namer([*defined(self.shell.graph), *self.weights])
        top = onnx.GraphProto(node=[renamed(node, {}, namer) for node in self.shell.graph.node])
        self.shell.graph.ClearField("node")
        top.input.extend(self.shell.graph.input)
        top.output.extend(self.shell.graph.output)
        top.value_info.extend(self.shell.graph.value_info)
        self.top = self._add_scope(top, "")

    def _add_scope(self, graph: onnx.GraphProto, label: str) -> Scope:
        scope = Scope(len(self.scopes), graph, label)
        self.scopes.append(scope)
        for tensor in graph.initializer:
            self.weights[tensor.name] = Lazy.of(numpy_helper.to_array(tensor))
            self.constant.add(tensor.name)
            tensor.CopyFrom(TensorProto(name=tensor.name))
        for position, node in enumerate(graph.node):
            if opens(self.net, node):
                scope.inner[position] = [
                    self._add_scope(attribute.g, f"the {attribute.name} of {Node(0, node)}")
                    for attribute in node.attribute
                    if attribute.HasField("g")
                ]
            elif self.constant.issuperset(node.input) and not draws(node) and not any(subgraphs(node)):
                self.constant.update(node.output)
        return scope

    def counting_net(self) -> Net:
        """Return the model with one more output, `COUNTS`: for each scope, how often it ran."""
        top = copy.deepcopy(self.top.graph)
        total = self._add_counting(self.top, top)
        shell = copy.deepcopy(self.shell)
        shell.graph.output.append(helper.make_empty_tensor_value_info(COUNTS))
        return Net(shell, [*top.node, helper.make_node("Identity", [total], [COUNTS])], self.weights)

    def _add_counting(self, scope: Scope, graph: onnx.GraphProto) -> str:
        """Make a copy of a scope's graph compute `[scopes]`, how often each runs in one run of it. Returns the name.

        That is a one-hot vector for the scope itself, plus what its inner scopes give through one more output each.
        """
        builder = Builder(self.net.opset, f"{COUNTS}{scope.index}")
        graph.ClearField("initializer")  # they are read from the top level
        scope_count = len(self.scopes)
        terms = [builder.constant(np.eye(1, scope_count, scope.index, np.float32)[0])]
        for position, inner_scopes in scope.inner.items():
            node = graph.node[position]
            for inner, inner_graph in zip(inner_scopes, subgraphs(node)):
                inner_total = self._add_counting(inner, inner_graph)
                inner_graph.output.append(helper.make_tensor_value_info(inner_total, TensorProto.FLOAT, [scope_count]))
            output = f"{COUNTS}{scope.index}/of{position}"
            node.output.append(output)
            for attribute in node.attribute:
                if attribute.name.startswith("scan_output_"):  # these list an axis and a direction for each output
                    attribute.ints.append(0)
            if node.op_type == "If":
                terms.append(output)
            else:  # a loop stacks a row for each iteration
                terms.append(builder.ReduceSum(output, axes=[0], keepdims=0))
        total = builder.Sum(*terms)
        graph.node.extend(builder.constant_nodes() + builder.nodes)
        return total
