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
from ..graph.core.net import Node, captured, defined, nested
from . import loops
from .tree import Scope, Tree

HIDDEN = "onnx_merge_hidden"  # true, but an input, so that nothing computed from it counts as a constant
MOST_ITERATIONS, MOST_NODES = 12, 512  # that loops are unrolled to


@dataclass(frozen=True)
class Copy:
    scope: Scope
    route: int
    names: dict[str, str]  # the flat name of each value that the scope defines


class Flat:
    def __init__(self, tree: Tree, routes: Sequence[Array]) -> None:
        """Each route tells how often each scope runs."""
        self.tree, self.routes, self.b = tree, routes, Builder(tree.net.opset, "onnx_merge_flat")
        self.copies: list[Copy] = []
        self.real = {name: name for name in tree.constant}  # flat name -> the model's
        self.pins: dict[str, str] = {}  # how a node that only keeps some widths is named -> why it does
        self._numbers, self._outputs, self._sequences = Counter[Scope](), list[str](), set[str]()
        self.steering: list[tuple[Node, str]] = []  # each condition and trip count, after the node that it steers
        self._ran, self._fresh = np.sum(routes, 0), Namer([])
        shell, top = copy.deepcopy(tree.shell), tree.scopes[0]
        inputs = [value for value in top.graph.input if value.name in tree.constant]
        for self._route in range(len(routes)):
            self._joined = False  # whether the route has passed the end of an If
            own = self.enter(top, {})
            inputs += [_declared(v, own[v.name], self._route) for v in tree.net.inputs]
            self._outputs += self.run(top, own)
        declared = {}
        for first in reversed(self.copies):
            graph = first.scope.graph
            for value in (*graph.value_info, *[*graph.output, *graph.input] * bool(first.scope.index)):
                if name := first.names.get(value.name):
                    declared[value.name] = _declared(value, name, 0)
        inputs.append(helper.make_tensor_value_info(HIDDEN, TensorProto.BOOL, []))
        outputs = [helper.make_empty_tensor_value_info(name) for name in dict.fromkeys(self._outputs)]
        for field, values in (("input", inputs), ("output", outputs), ("value_info", declared.values())):
            shell.graph.ClearField(field)
            getattr(shell.graph, field).extend(values)
        glue = {name: Lazy.of(x) for name, x in {**self.b.constants, HIDDEN: np.array(True)}.items()}
        self.net = assemble(shell, self.b.nodes, tree.weights | glue)
        self.net.defaults = self.net.defaults & tree.net.defaults | {HIDDEN}

    def input(self, name: str, route: int) -> str:
        """Where there are several routes, no input keeps its name: a padding mask would be taken for all of theirs."""
        return f"{name}@route{route}" if len(self.routes) > 1 else name

    def enter(self, scope: Scope, outer: dict[str, str]) -> dict[str, str]:
        """Begin a copy of a scope. Returns the flat name of everything that it reads or defines."""
        suffix, constant = f"@{self._numbers[scope]}" * bool(self._numbers[scope]), self.tree.constant
        self._numbers[scope] += 1
        own = {name: name if name in constant else name + suffix for name in defined(scope.graph)}
        own |= {v.name: self.input(v.name, self._route) for v in self.tree.net.inputs if not scope.index}
        self.copies.append(Copy(scope, self._route, own))
        # An Identity at the border keeps a layer and the bias that follows it within one scope.
        names = {n: f"{n}@into{len(self.copies)}" for n in captured(scope.graph) if n not in constant} | own
        self.real |= {flat: name for name, flat in names.items()}
        for name in (name for name in names if name not in own):
            self.link(outer[name], names[name])
        return names

    def run(self, scope: Scope, names: dict[str, str], turn: int = 0, copies: int = 1) -> list[str]:
        """Add the nodes of iteration `turn` of so many `copies`, and return the outputs."""
        counts, number = self.routes[self._route], self._numbers[scope] - 1
        for at, proto in enumerate(scope.graph.node):
            if number and self.tree.constant.issuperset(proto.output):
                continue
            node = Node(0, renamed(proto, names))
            # A loop that this route skips is unrolled too: as a node, it would hold on to the unedited weights.
            ran = counts if node.op == "If" else self._ran
            if not (taken := [inner for inner in scope.inner.get(at, ()) if ran[inner.index]]):
                self._add(node.proto, number)
            elif node.op == "If":
                self._branch(node, scope.inner[at], taken[turn % len(taken)], names, turn, copies)
            else:
                size = sum(1 for _ in nested(taken[0].graph.node))
                most = max(2, min(MOST_ITERATIONS, MOST_NODES // size) // copies)
                trips = int(np.clip(round(counts[taken[0].index] / (counts[scope.index] or 1)), 1, most))
                loops.unroll(self, node, taken[0], names, trips, copies)
        return [names.get(value.name, value.name) for value in scope.graph.output]

    def _add(self, proto: onnx.NodeProto, number: int) -> None:
        proto.name = proto.name and self._fresh(proto.name + f"@{number}" * bool(number))
        self._sequences.update(proto.output if proto.op_type in loops.SEQUENCE_OPS else ())
        self.b.nodes.append(proto)

    def _branch(
        self, node: Node, both: list[Scope], taken: Scope, names: dict[str, str], turn: int, copies: int
    ) -> None:
        closed = [scope for scope in both if not self._ran[scope.index]]
        self.decides(node, node.inputs[0])
        if self._joined:  # the routes need not hold every pair of branches
            self.pin([n for n in node.captures if n not in self.tree.constant], f"{node} reads it after another If")
        # What holds of a result on this route alone may not hold where several Ifs combine in another way.
        mixed = sum(inner[1:] != [] for scope in self.tree.scopes for inner in scope.inner.values()) > 1 and not closed
        for inner, outer in zip(self.run(taken, self.enter(taken, names), turn, copies), node.outputs):
            self.link(inner, outer, hide=mixed or inner in self.tree.constant, kind=self._kind(inner, taken))
        for scope in closed:
            read = [names.get(name, name) for name in captured(scope.graph)]
            self.pin([*read, *node.outputs], f"it meets {scope.label}, which no input was found to run")
        self._joined = True

    def _kind(self, name: str, scope: Scope) -> onnx.TypeProto:
        return next(value.type for value in scope.graph.output if value.name == self.real[name])

    def link(self, source: str, target: str, hide: bool = False, kind: onnx.TypeProto | None = None) -> None:
        """Give a value another name. With `hide`, it is no constant under that name."""
        if source in self._sequences or (kind and kind.WhichOneof("value") not in (None, "tensor_type")):
            self._sequences.update([source, target])
        if not target:
            return
        if not hide or source in self._sequences:
            self.b.Identity(source, outputs=[target])
        elif kind and kind.tensor_type.elem_type == TensorProto.BOOL:
            self.b.And(HIDDEN, source, outputs=[target])
        else:
            self.b.Where(HIDDEN, source, source, outputs=[target])

    def hidden(self, number: int) -> str:
        return self.b.Where(HIDDEN, number, number)

    def decides(self, node: Node, name: str) -> None:
        """A condition or a trip count steers nothing here. As an output, it keeps the layers behind it in the loss."""
        self.pin([name], f"it steers {node}")
        self.steering.append((node, name))
        self._outputs += [name] * (name not in self.tree.constant)

    def pin(self, names: Iterable[str], reason: str) -> None:
        """Keep values as they are, by a node that reads them in a subgraph and that nothing reads."""
        stem = f"onnx_merge_pin{len(self.pins)}"
        read = [name for name in dict.fromkeys(names) if name and name not in self._sequences]
        if sizes := [helper.make_node("Size", [name], [f"{stem}/{at}"]) for at, name in enumerate(read)]:
            size = helper.make_tensor_value_info(f"{stem}/0", TensorProto.INT64, [])
            body = helper.make_graph(sizes, stem, [], [size])
            self.b.nodes.append(helper.make_node("If", [HIDDEN], [stem], then_branch=body, else_branch=body))
            self.pins[f"'{stem}'"] = reason


def _declared(value: onnx.ValueInfoProto, name: str, route: int) -> onnx.ValueInfoProto:
    """Axes of one name are taken to be equal, which those of two routes are not."""
    value = copy.deepcopy(value)
    value.name = name
    for dim in value.type.tensor_type.shape.dim if route else ():
        if dim.dim_param:
            dim.dim_param += f"_route{route}"
    return value
