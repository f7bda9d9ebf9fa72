"""Writes the routes through a model side by side, as one net without branches or loops.

A route is what one input runs. Each has its own copy of the inputs and of every node on it, and each unrolled
iteration has its copy of the body. Constants are not copied, so the copies of a layer share its weight.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

from ..arrays import Array, Lazy
from ..graph.core.builder import Builder
from ..graph.core.defaults import assemble
from ..graph.core.names import Namer, renamed
from ..graph.core.net import Net, Node
from ..graph.core.protos import captured, defined, nested
from ..graph.ops import REFUSAL_KEY
from . import loops
from .tree import Scope, ScopeTree

HIDDEN = "onnx_merge_hidden"  # true, but an input, so that nothing computed from it counts as a constant

# A loop is unrolled as often as a route runs it, up to a cap: what fits in `MOST_NODES`, within these bounds.
LEAST_ITERATIONS = 2
MOST_ITERATIONS = 12
MOST_NODES = 512


@dataclass(frozen=True)
class ScopeCopy:
    """The nodes of the flat net that stand for one run of a scope."""

    scope: Scope
    route: int
    names: dict[str, str]  # the flat name of each value that the scope defines


class Flat:
    """The flat net of a model, and how it relates to the model. The constructor writes it.

    Attributes:
        net: The flat net.
        tree: The scopes of the model.
        routes: For each route, `[scopes]`: how often each scope runs on it.
        copies: The copies of the scopes, in the order in which they begin.
        model_names: For each value that the model has too, its name there, by its flat name.
        steering: Each If or Loop, with the flat name of a condition or trip count that steers it.
    """

    def __init__(self, tree: ScopeTree, routes: Sequence[Array]) -> None:
        self.tree = tree
        self.routes = routes
        self.builder = Builder(tree.net.opset, "onnx_merge_flat")
        self.copies: list[ScopeCopy] = []
        self.model_names = {name: name for name in tree.constant}
        self._pin_count = 0
        self.steering: list[tuple[Node, str]] = []
        self._total_runs = np.sum(routes, 0)  # of each scope, on all routes together
        self._copy_counts: Counter[Scope] = Counter()
        self._node_namer = Namer([])
        self._sequences: set[str] = set()  # the values that are no tensors
        self._inputs = [value for value in tree.top.graph.input if value.name in tree.constant]
        self._outputs: list[str] = []
        for route in range(len(routes)):
            self._add_route(route)
        self.net = self._assemble()

    def input(self, name: str, route: int) -> str:
        """Return the flat name of one of the model's inputs on a route.

        Where there are several routes, no input keeps its name: a padding mask would be taken for all of theirs.
        """
        return f"{name}@route{route}" if len(self.routes) > 1 else name

    def _add_route(self, route: int) -> None:
        self._route = route
        self._is_after_branch = False  # whether the route has passed the end of an If
        names = self.enter(self.tree.top, {})
        self._inputs += [_declared(value, names[value.name], route) for value in self.tree.net.inputs]
        outputs = self.add_nodes(self.tree.top, names)
        self._outputs += outputs

    def _assemble(self) -> Net:
        inputs = [*self._inputs, helper.make_tensor_value_info(HIDDEN, TensorProto.BOOL, [])]
        outputs = [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(self._outputs)]
        shell = copy.deepcopy(self.tree.shell)
        for field, values in (("input", inputs), ("output", outputs), ("value_info", self._value_infos())):
            shell.graph.ClearField(field)
            getattr(shell.graph, field).extend(values)
        added = {name: Lazy.of(x) for name, x in {**self.builder.constants, HIDDEN: np.array(True)}.items()}
        net = assemble(shell, self.builder.nodes, self.tree.weights | added)
        net.defaults = (net.defaults & self.tree.net.defaults) | {HIDDEN}
        return net

    def _value_infos(self) -> list[onnx.ValueInfoProto]:
        """Return the types that the scopes declare, each on the first copy of its value, so that edits update them."""
        by_model_name = {}
        for scope_copy in reversed(self.copies):
            graph = scope_copy.scope.graph
            values = list(graph.value_info)
            if not scope_copy.scope.is_top:
                values += [*graph.output, *graph.input]
            for value in values:
                name = scope_copy.names.get(value.name)
                if name:
                    by_model_name[value.name] = _declared(value, name, 0)
        return list(by_model_name.values())

    def enter(self, scope: Scope, outer: dict[str, str]) -> dict[str, str]:
        """Begin a copy of a scope, inside one whose values have the `outer` flat names.

        Returns the flat name of everything that the scope reads or defines.
        """
        constant = self.tree.constant
        suffix = _suffix(self._copy_counts[scope])
        self._copy_counts[scope] += 1
        own = {name: name if name in constant else name + suffix for name in defined(scope.graph)}
        if scope.is_top:
            own |= {value.name: self.input(value.name, self._route) for value in self.tree.net.inputs}
        self.copies.append(ScopeCopy(scope, self._route, own))

        # An Identity at the border keeps a layer and the bias that follows it within one scope.
        entering = {name: f"{name}@into{len(self.copies)}" for name in captured(scope.graph) if name not in constant}
        names = entering | own
        self.model_names |= {flat_name: name for name, flat_name in names.items()}
        for name in entering:
            if name not in own:
                self.link(outer[name], names[name])
        return names

    def add_nodes(self, scope: Scope, names: dict[str, str], iteration: int = 0, repeats: int = 1) -> list[str]:
        """Add the nodes of the copy of a scope that was just entered, and return the flat names of its outputs.

        The loops around the scope are unrolled to so many `repeats` of it, and the innermost is at this `iteration`.
        """
        copy_number = self._copy_counts[scope] - 1
        for position, proto in enumerate(scope.graph.node):
            if copy_number and self.tree.constant.issuperset(proto.output):
                continue
            node = Node(0, renamed(proto, names))
            inner_scopes = scope.inner.get(position, [])
            # A loop that this route skips is unrolled too: as a node, it would hold on to the unedited weights.
            runs = self.routes[self._route] if node.op == "If" else self._total_runs
            taken = [inner for inner in inner_scopes if runs[inner.index]]
            if not taken:
                self._add_node(node.proto, copy_number)
            elif node.op == "If":  # in a loop, a route may take both branches, and the iterations then alternate
                self._add_branch(node, inner_scopes, taken[iteration % len(taken)], names, iteration, repeats)
            else:
                loops.unroll(self, node, taken[0], names, self._unrolled_trips(scope, taken[0], repeats), repeats)
        return [names.get(value.name, value.name) for value in scope.graph.output]

    def _unrolled_trips(self, outer: Scope, body: Scope, repeats: int) -> int:
        """Return how many iterations of a loop to write: as many as the route runs, if there is room."""
        node_count = sum(1 for _ in nested(body.graph.node))
        most = max(LEAST_ITERATIONS, min(MOST_ITERATIONS, MOST_NODES // node_count) // repeats)
        runs = self.routes[self._route]
        return int(np.clip(round(runs[body.index] / (runs[outer.index] or 1)), 1, most))

    def _add_node(self, proto: onnx.NodeProto, copy_number: int) -> None:
        proto.name = self._node_namer(proto.name + _suffix(copy_number)) if proto.name else ""
        if proto.op_type in loops.SEQUENCE_OPS:
            self._sequences.update(proto.output)
        self.builder.nodes.append(proto)

    def _add_branch(
        self, node: Node, branches: list[Scope], taken: Scope, names: dict[str, str], iteration: int, repeats: int
    ) -> None:
        """Put the branch that is `taken` in the place of an If."""
        never_run = [scope for scope in branches if not self._total_runs[scope.index]]
        self.keep_steering(node, node.inputs[0])
        if self._is_after_branch:  # the routes need not hold every pair of branches
            varying = [name for name in node.captures if name not in self.tree.constant]
            self.pin(varying, f"{node} reads it after another If")

        # What holds of a result on this route alone may not hold where several Ifs combine in another way.
        if_count = sum(len(inner) > 1 for scope in self.tree.scopes for inner in scope.inner.values())
        may_combine = if_count > 1 and not never_run
        results = self.add_nodes(taken, self.enter(taken, names), iteration, repeats)
        for result, output in zip(results, node.outputs):
            kind = next(value.type for value in taken.graph.output if value.name == self.model_names[result])
            self.link(result, output, hide=may_combine or result in self.tree.constant, kind=kind)

        for scope in never_run:
            read = [names.get(name, name) for name in captured(scope.graph)]
            self.pin([*read, *node.outputs], f"it meets {scope.label}, which no input was found to run")
        self._is_after_branch = True

    def link(self, source: str, target: str, hide: bool = False, kind: onnx.TypeProto | None = None) -> None:
        """Give a value, of the type `kind` if that is declared, another name. With `hide`, it is no constant there."""
        if source in self._sequences or (kind and kind.WhichOneof("value") not in (None, "tensor_type")):
            self._sequences.update([source, target])
        if not target:
            return
        if not hide or source in self._sequences:
            self.builder.Identity(source, outputs=[target])
        elif kind and kind.tensor_type.elem_type == TensorProto.BOOL:
            self.builder.And(HIDDEN, source, outputs=[target])
        else:
            self.builder.Where(HIDDEN, source, source, outputs=[target])

    def hidden(self, number: int) -> str:
        """Return a value that holds a whole number, but does not count as a constant."""
        return self.builder.Where(HIDDEN, number, number)

    def keep_steering(self, node: Node, name: str) -> None:
        """Keep a condition or a trip count of a node, though it steers nothing in the flat net.

        As an output, it keeps the layers behind it in the loss.
        """
        self.pin([name], f"it steers {node}")
        self.steering.append((node, name))
        if name not in self.tree.constant:
            self._outputs.append(name)

    def pin(self, names: Iterable[str], reason: str) -> None:
        """Keep the widths of some values, by a node that reads them in a subgraph and that nothing reads."""
        tensors = [name for name in dict.fromkeys(names) if name and name not in self._sequences]
        if not tensors:
            return
        stem = f"onnx_merge_pin{self._pin_count}"
        self._pin_count += 1
        sizes = [helper.make_node("Size", [name], [f"{stem}/{index}"]) for index, name in enumerate(tensors)]
        body = helper.make_graph(sizes, stem, [], [helper.make_tensor_value_info(f"{stem}/0", TensorProto.INT64, [])])
        pin = helper.make_node("If", [HIDDEN], [stem], then_branch=body, else_branch=body)
        pin.metadata_props.add(key=REFUSAL_KEY, value=reason)
        self.builder.nodes.append(pin)


def _suffix(copy_number: int) -> str:
    """The first copy of a scope keeps the model's names."""
    return f"@{copy_number}" if copy_number else ""


def _declared(value: onnx.ValueInfoProto, name: str, route: int) -> onnx.ValueInfoProto:
    """Return a declaration under a flat name. Axes of one name are taken to be equal, so each route names its own."""
    value = copy.deepcopy(value)
    value.name = name
    if route:
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_param += f"_route{route}"
    return value
