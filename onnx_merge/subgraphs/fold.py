"""Turns an edited flat net back into the model's own scopes. One copy of each scope is written."""

import copy
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from ..errors import ModelError
from ..graph.core.export import export
from ..graph.core.names import renamed
from ..graph.core.net import Net, Node, defined, subgraphs
from .flatten import Copy, Flat
from .tree import Scope

Body = list[onnx.NodeProto | int]  # a number is the position of an If, Loop or Scan that was opened


def fold(flat: Flat, net: Net) -> Net:
    """The model itself, if nothing was edited."""
    return flat.tree.net if net.is_same(flat.net) else fold_anew(flat, net)


def fold_anew(flat: Flat, net: Net) -> Net:
    return _Folder(flat, net).folded()


def check_copies(flat: Flat, net: Net) -> None:
    """Raises unless all copies of a scope were edited alike. Those in int8 need not be: each keeps its borders."""
    folder = _Folder(flat, net)
    for other in flat.copies:
        if other is not folder.first[other.scope] and not folder.is_like_first(other):
            raise ModelError(f"{other.scope.label or 'the graph'} would need other edits for other inputs")


class _Folder:
    def __init__(self, flat: Flat, net: Net) -> None:
        parts = export(net)
        self.flat, self.weights, self.graph = flat, parts.weights, parts.model.graph
        self.makers = {name: node for node in self.graph.node for name in node.output}
        self.first = {each.scope: each for each in reversed(flat.copies)}
        closed = [scope.graph for scope in flat.tree.scopes if scope not in self.first]
        self.weights |= {t.name: flat.tree.weights[t.name] for graph in closed for t in graph.initializer}
        self.bodies = {scope: self._body(first) for scope, first in self.first.items()}

    def _body(self, each: Copy) -> Body:
        """The nodes that the scope had, each after those that were added for it."""
        real, own, body = self.flat.real, set(each.names.values()), Body()
        done = {each.names[value.name] for value in each.scope.graph.input}
        names = dict(real)

        def demand(name: str) -> None:
            if name in done or name not in self.makers or (name in real and name not in own):
                return
            done.update((node := self.makers[name]).output)
            for read in Node(0, node).reads:
                demand(read)
            # Two scopes may need the same added node.
            names.update({n: f"{n}@{each.scope.index}" for n in node.output if n not in real and each.scope.index})
            body.append(renamed(node, names))

        for at, node in enumerate(each.scope.graph.node):
            outputs = [each.names[name] for name in node.output if name]
            if any(scope in self.first for scope in each.scope.inner.get(at, ())):
                done.update(outputs)
                body.append(at)
            for name in outputs:
                demand(name)
        return body

    def is_like_first(self, other: Copy) -> bool:
        bodies = self.bodies[other.scope], self._body(other)
        return len(bodies[0]) == len(bodies[1]) and all(map(self._is_like, *bodies))

    def _is_like(self, a: onnx.NodeProto | int, b: onnx.NodeProto | int) -> bool:
        if isinstance(a, int) or isinstance(b, int):
            return a == b
        same = (a.op_type, len(a.input), list(a.attribute)) == (b.op_type, len(b.input), list(b.attribute))
        return same and all(map(self._is_equal, a.input, b.input))

    def _is_equal(self, a: str, b: str) -> bool:
        if a != b and a in self.weights and b in self.weights:
            return np.array_equal(self.weights[a].read(), self.weights[b].read())
        return a == b or not any(name in self.flat.real or name in self.weights for name in (a, b))

    def folded(self) -> Net:
        tree, real = self.flat.tree, self.flat.real
        self.homes = dict(self._homes())
        self.types = {real[value.name]: value for value in self.graph.value_info if value.name in real}
        self.types |= {value.name: value for value in self.graph.input if value.name in self.weights}
        top, shell = self._graph(tree.scopes[0]), copy.deepcopy(tree.shell)
        stored = {name: self.weights[name] for name, scope in self.homes.items() if not scope.index}
        listed = {name: self.types[name] for name in stored.keys() & self.types.keys()}
        inputs = [listed.get(v.name, v) for v in top.input if v.name in listed or v.name not in tree.weights]
        for field, values in (("input", inputs), ("value_info", top.value_info)):
            shell.graph.ClearField(field)
            getattr(shell.graph, field).extend(values)
        net = Net(shell, top.node, stored)
        net.defaults = tree.net.defaults
        return net

    def _homes(self) -> Iterator[tuple[str, Scope]]:
        """A weight stays in its scope. A new one goes to the scope that reads it, if that has weights of its own."""
        tree, readers = self.flat.tree, dict[str, set[Scope]]()
        owners = {name: scope for scope in tree.scopes for name in defined(scope.graph) if name in tree.constant}
        holders = {scope for name, scope in owners.items() if name in self.weights}
        for scope, body in self.bodies.items():
            for name in (name for node in body if not isinstance(node, int) for name in node.input):
                readers.setdefault(name, set()).add(scope)
        for name in self.weights:
            if name in tree.constant:
                yield name, owners.get(name, tree.scopes[0])
            elif scopes := readers.get(name):
                yield name, next(iter(scopes)) if len(scopes) == 1 and scopes <= holders else tree.scopes[0]

    def _graph(self, scope: Scope) -> onnx.GraphProto:
        """A scope that no route runs keeps its nodes."""
        graph, nodes = copy.deepcopy(scope.graph), []
        for node in self.bodies.get(scope, range(len(graph.node))):
            if isinstance(at := node, int):
                node = copy.deepcopy(graph.node[at])
                for inner, held in zip(scope.inner.get(at, ()), subgraphs(node)):
                    held.CopyFrom(self._graph(inner))
            nodes.append(node)
        for field in ("node", "initializer"):
            graph.ClearField(field)
        graph.node.extend(nodes)
        for name in (name for name, home in self.homes.items() if home is scope and scope.index):
            graph.initializer.append(numpy_helper.from_array(self.weights[name].read(), name))
        if scope in self.bodies:
            infos = [value for value in graph.value_info if value.name in self.types]
            for value in (*infos, *[*graph.input, *graph.output] * bool(scope.index)):
                _resize(value, self.types.get(value.name, value))
            graph.ClearField("value_info")
            graph.value_info.extend(infos)
        return graph


def _resize(value: onnx.ValueInfoProto, edited: onnx.ValueInfoProto) -> None:
    for dim, new in zip(value.type.tensor_type.shape.dim, edited.type.tensor_type.shape.dim):
        if dim.HasField("dim_value") and new.HasField("dim_value"):
            dim.dim_value = new.dim_value
