"""Turns an edited flat net back into the model's own scopes. The first copy of each scope is the one written."""

import copy
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from ..errors import ModelError
from ..graph.core.export import export
from ..graph.core.names import renamed
from ..graph.core.net import Net, Node
from ..graph.core.protos import defined, subgraphs
from .flatten import Flat, ScopeCopy
from .tree import Scope

# The nodes of a scope. A number stands for the node at that position in the model's own scope, which holds subgraphs.
Body = list[onnx.NodeProto | int]


def fold(flat: Flat, net: Net) -> Net:
    """Return the model for an edited copy of `flat.net`: the original itself, if nothing was edited."""
    return flat.tree.net if net.is_same(flat.net) else fold_anew(flat, net)


def fold_anew(flat: Flat, net: Net) -> Net:
    """Write the model for a copy of `flat.net`, edited or not."""
    return _ModelWriter(_EditedScopes(flat, net)).model()


def check_copies(flat: Flat, net: Net) -> None:
    """Raise unless all copies of a scope were edited alike. Those in int8 need not be: each keeps its borders."""
    edited = _EditedScopes(flat, net)
    for other in flat.copies:
        if other is not edited.first_copies[other.scope] and not edited.is_like_first(other):
            raise ModelError(f"{other.scope.label or 'the graph'} would need other edits for other inputs")


class _EditedScopes:
    """An edited flat net, divided among the scopes that it has copies of."""

    def __init__(self, flat: Flat, net: Net) -> None:
        parts = export(net)
        self.flat = flat
        self.graph = parts.model.graph
        self.weights = parts.weights
        self.first_copies = {scope_copy.scope: scope_copy for scope_copy in reversed(flat.copies)}
        for scope in flat.tree.scopes:
            if scope not in self.first_copies:  # no route runs it, so it keeps the weights that it had
                self.weights |= {tensor.name: flat.tree.weights[tensor.name] for tensor in scope.graph.initializer}
        self._producers = {name: node for node in self.graph.node for name in node.output}
        self.bodies = {scope: self._body(first) for scope, first in self.first_copies.items()}

    def _body(self, scope_copy: ScopeCopy) -> Body:
        """Return the nodes that the scope had, under the model's names, each after those that an edit added for it."""
        scope = scope_copy.scope
        model_names = self.flat.model_names
        own = set(scope_copy.names.values())
        done = {scope_copy.names[value.name] for value in scope.graph.input}
        new_names = dict(model_names)
        body: Body = []

        def compute(name: str) -> None:
            is_of_other_scope = name in model_names and name not in own
            if name in done or name not in self._producers or is_of_other_scope:
                return
            node = self._producers[name]
            done.update(node.output)
            for read in Node(0, node).reads:
                compute(read)
            if not scope.is_top:  # two scopes may need the same added node, so each names its own
                added = [output for output in node.output if output not in model_names]
                new_names.update({output: f"{output}@{scope.index}" for output in added})
            body.append(renamed(node, new_names))

        for position, node in enumerate(scope.graph.node):
            outputs = [scope_copy.names[name] for name in node.output if name]
            if any(inner in self.first_copies for inner in scope.inner.get(position, ())):
                done.update(outputs)
                body.append(position)
            for name in outputs:
                compute(name)
        return body

    def is_like_first(self, other: ScopeCopy) -> bool:
        """Whether a copy of a scope has the same nodes and weights as the first."""
        first_body = self.bodies[other.scope]
        other_body = self._body(other)
        return len(first_body) == len(other_body) and all(map(self._are_nodes_alike, first_body, other_body))

    def _are_nodes_alike(self, a: onnx.NodeProto | int, b: onnx.NodeProto | int) -> bool:
        if isinstance(a, int) or isinstance(b, int):
            return a == b
        if a.op_type != b.op_type or len(a.input) != len(b.input) or list(a.attribute) != list(b.attribute):
            return False
        return all(map(self._are_inputs_alike, a.input, b.input))

    def _are_inputs_alike(self, a: str, b: str) -> bool:
        if a == b:
            return True
        if a in self.weights and b in self.weights:
            return np.array_equal(self.weights[a].read(), self.weights[b].read())
        # The results of added nodes have other names in each copy. Those nodes are compared in their turn.
        return not any(name in self.flat.model_names or name in self.weights for name in (a, b))


class _ModelWriter:
    """Puts the edited scopes together as a model."""

    def __init__(self, edited: _EditedScopes) -> None:
        self._tree = edited.flat.tree
        self._bodies = edited.bodies
        self._weights = edited.weights
        self._homes = dict(self._find_homes())
        model_names = edited.flat.model_names
        self._types = {model_names[value.name]: value for value in edited.graph.value_info if value.name in model_names}
        self._types |= {value.name: value for value in edited.graph.input if value.name in self._weights}

    def model(self) -> Net:
        """Return the whole model."""
        tree = self._tree
        top = self._graph(tree.top)
        stored = {name: self._weights[name] for name, scope in self._homes.items() if scope.is_top}
        inputs = []
        for value in top.input:
            if value.name in stored and value.name in self._types:  # a weight that is listed as an input too
                inputs.append(self._types[value.name])
            elif value.name not in tree.weights:
                inputs.append(value)

        shell = copy.deepcopy(tree.shell)
        shell.graph.ClearField("input")
        shell.graph.input.extend(inputs)
        shell.graph.ClearField("value_info")
        shell.graph.value_info.extend(top.value_info)
        net = Net(shell, top.node, stored)
        net.defaults = tree.net.defaults
        return net

    def _find_homes(self) -> Iterator[tuple[str, Scope]]:
        """Yield each weight with the scope that stores it.

        A weight stays in its scope. A new one goes to the only scope that reads it, if that has weights of its own,
        and otherwise to the top level.
        """
        tree = self._tree
        owners = {name: scope for scope in tree.scopes for name in defined(scope.graph) if name in tree.constant}
        with_weights = {scope for name, scope in owners.items() if name in self._weights}
        readers = self._readers()
        for name in self._weights:
            if name in tree.constant:
                yield name, owners.get(name, tree.top)
            elif name in readers:
                scopes = readers[name]
                has_own_home = len(scopes) == 1 and scopes <= with_weights
                yield name, next(iter(scopes)) if has_own_home else tree.top

    def _readers(self) -> dict[str, set[Scope]]:
        readers: dict[str, set[Scope]] = {}
        for scope, body in self._bodies.items():
            for node in body:
                if not isinstance(node, int):
                    for name in node.input:
                        readers.setdefault(name, set()).add(scope)
        return readers

    def _graph(self, scope: Scope) -> onnx.GraphProto:
        """Return the edited graph of a scope. One that no route runs keeps its nodes."""
        graph = copy.deepcopy(scope.graph)
        body = self._bodies.get(scope, range(len(graph.node)))
        nodes = [self._original_node(scope, entry) if isinstance(entry, int) else entry for entry in body]
        graph.ClearField("node")
        graph.node.extend(nodes)

        graph.ClearField("initializer")
        if not scope.is_top:  # the net holds those of the top level
            for name, home in self._homes.items():
                if home is scope:
                    graph.initializer.append(numpy_helper.from_array(self._weights[name].read(), name))
        if scope in self._bodies:
            self._update_types(scope, graph)
        return graph

    def _original_node(self, scope: Scope, position: int) -> onnx.NodeProto:
        """Return a node of the model's own, with its subgraphs as edited."""
        node = copy.deepcopy(scope.graph.node[position])
        for inner, graph in zip(scope.inner.get(position, ()), subgraphs(node)):
            graph.CopyFrom(self._graph(inner))
        return node

    def _update_types(self, scope: Scope, graph: onnx.GraphProto) -> None:
        """Give a graph's declarations the edited sizes, and drop those of the values that are gone."""
        infos = [value for value in graph.value_info if value.name in self._types]
        borders = [] if scope.is_top else [*graph.input, *graph.output]
        for value in (*infos, *borders):
            edited = self._types.get(value.name, value)
            for dim, new in zip(value.type.tensor_type.shape.dim, edited.type.tensor_type.shape.dim):
                if dim.HasField("dim_value") and new.HasField("dim_value"):
                    dim.dim_value = new.dim_value
        graph.ClearField("value_info")
        graph.value_info.extend(infos)
