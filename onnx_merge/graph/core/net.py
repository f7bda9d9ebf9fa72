"""The top-level graph of a model, cheap to copy and to edit. Weights are read only when asked for."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import onnx
from onnx import helper

from ...arrays import Array, Lazy, Store

Axis = tuple[str, int]  # an input's name, and one of its axes
RANDOM_OPS = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial"}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Some nodes, and all those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested(graph.node)


def draws(node: onnx.NodeProto) -> bool:
    """Whether an op may draw random numbers."""
    return node.op_type in RANDOM_OPS or (node.op_type == "Dropout" and any(node.input[2:]))


def defined(graph: onnx.GraphProto) -> list[str]:
    """The values that a graph has of its own, without those of its subgraphs."""
    given = [*graph.input, *graph.initializer, *(tensor.values for tensor in graph.sparse_initializer)]
    return list(
        dict.fromkeys([*(v.name for v in given), *(name for node in graph.node for name in node.output if name)])
    )


def captured(graph: onnx.GraphProto) -> list[str]:
    """The values that a graph reads from the scopes around it."""
    local, read = {"", *defined(graph)}, [name for node in graph.node for name in (*node.input, *_captures(node))]
    return [name for name in dict.fromkeys(read + [v.name for v in graph.output]) if name not in local]


def _captures(node: onnx.NodeProto) -> Iterator[str]:
    return (name for graph in subgraphs(node) for name in captured(graph))


class Node:
    """An immutable node. Its `key` stays the same through edits, and in every copy of the net."""

    def __init__(self, key: int, proto: onnx.NodeProto) -> None:
        self.key, self.proto, self.op = key, proto, proto.op_type
        self.domain = "" if proto.domain == "ai.onnx" else proto.domain
        self.inputs: tuple[str, ...] = tuple(proto.input)
        self.outputs: tuple[str, ...] = tuple(proto.output)
        self.captures = tuple(dict.fromkeys(_captures(proto)))
        self.reads = tuple(name for name in self.inputs + self.captures if name)

    @cached_property
    def attrs(self) -> dict[str, Any]:
        values = {a.name: helper.get_attribute_value(a) for a in self.proto.attribute}
        return {name: v.decode(errors="replace") if isinstance(v, bytes) else v for name, v in values.items()}

    def input(self, index: int) -> str:
        """The name of an optional input, or "" where it is left out."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def __str__(self) -> str:
        return f"{self.op} '{self.proto.name or self.outputs[0]}'"


class Net:
    """Nodes by key, constants by name, and a `shell` with everything else that the model holds.

    In a net as loaded, keys count up in topological order. Nodes added later take higher keys.
    """

    def __init__(self, shell: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], stored: dict[str, Lazy]) -> None:
        self.shell = shell
        self.stored = stored  # initializers
        self.derived: dict[str, Lazy] = {}  # node outputs that depend on constants alone
        self.origin: dict[str, str] = {}  # edited constant -> the value that it replaces
        self.resized: dict[str, tuple[int, Array]] = {}  # narrowed value -> its axis, and a mask of what stays
        self.rounded: dict[str, Any] = {}  # new weight -> the type that the weight it came from is stored in
        self.fused: dict[str, onnx.NodeProto] = {}  # see fusion.py
        self.recurrent: dict[str, onnx.NodeProto] = {}  # see recurrence.py
        self.equal_axes: dict[str, list[list[Axis]]] | None = None  # see runtime/axes.py; None until it is probed
        self.store = Store()
        self.opset = next((o.version for o in shell.opset_import if o.domain in ("", "ai.onnx")), 0)
        self.defaults: set[str] = set()  # initializers that a caller may override; see defaults.py
        self.sparse = {tensor.values.name: tensor for tensor in shell.graph.sparse_initializer}
        self.inputs = [v for v in shell.graph.input if v.name not in stored and v.name not in self.sparse]
        self.outputs = [v.name for v in shell.graph.output]
        self._taken = {name for node in nodes for name in _names(node)} | {*stored, *(v.name for v in self.inputs)}
        self._index(nodes)
        self._index([node.proto for node in self.ordered()])
        self.first_added = len(self.nodes)
        self.read_at_load = {name for node in self.nodes.values() for name in node.reads}

    def _index(self, protos: Sequence[onnx.NodeProto]) -> None:
        self.nodes = {key: Node(key, proto) for key, proto in enumerate(protos)}
        self.producer = {name: node.key for node in self.nodes.values() for name in node.outputs if name}

    def copy(self) -> Net:
        twin = copy.copy(self)
        for field in ("nodes", "producer", "stored", "derived", "origin", "resized", "rounded", "_taken"):
            setattr(twin, field, getattr(self, field).copy())
        return twin

    def stand_in(self, nodes: Sequence[onnx.NodeProto], stored: dict[str, Lazy]) -> Net:
        """A net of other nodes that counts as loaded, and is yet to be observed."""
        other = Net(self.shell, nodes, stored)
        other.fused = self.fused
        other.defaults = self.defaults
        other.equal_axes = self.equal_axes
        return other

    def is_same(self, other: Net) -> bool:
        """Whether no edit lies between two copies of a net."""
        protos = ([node.proto for node in net.nodes.values()] for net in (self, other))
        return (
            self.stored.keys() == other.stored.keys()
            and self.origin == other.origin == {}
            and next(protos) == next(protos)
        )

    def constant(self, name: str) -> Lazy | None:
        return None if name in self.defaults else self.held(name)

    def held(self, name: str) -> Lazy | None:
        """A constant, or the default of an input."""
        return self.stored.get(name) or self.derived.get(name)

    def is_random(self, node: Node) -> bool:
        """Whether a node may draw random numbers, be it in a subgraph or in a local function."""
        protos = list(nested([node.proto]))
        if {proto.domain for proto in protos} & {function.domain for function in self.shell.functions}:
            protos += [proto for function in self.shell.functions for proto in nested(function.node)]
        return any(map(draws, protos))

    def array(self, name: str) -> Array:
        return (self.stored.get(name) or self.derived[name]).read()

    def source(self, name: str) -> Node | None:
        return self.nodes[self.producer[name]] if name in self.producer else None

    def users(self) -> dict[str, list[Node]]:
        found: dict[str, list[Node]] = {}
        for node in self.nodes.values():
            for name in node.reads:
                found.setdefault(name, []).append(node)
        return found

    def upstream(self, names: Iterable[str], given: Callable[[str], bool] = lambda _: False) -> list[Node]:
        """The nodes that compute `names` from the `given` values, in topological order."""
        order: list[Node] = []
        seen: set[int] = set()
        stack: list[str | Node] = [*list(names)[::-1]]
        while stack:
            item = stack.pop()
            if isinstance(item, Node):
                order.append(item)
            elif (node := self.source(item)) and node.key not in seen and not given(item):
                seen.add(node.key)
                stack += [node, *node.reads[::-1]]
        return order

    def ordered(self) -> list[Node]:
        """All nodes in topological order, and otherwise in the order they came."""
        return self.upstream(name for node in self.nodes.values() for name in node.outputs)

    def stored_behind(self, name: str) -> list[str]:
        """The initializers and Constant nodes that a constant value is computed from."""
        nodes = self.upstream([name])
        names = [name, *(read for node in nodes for read in node.reads)]
        return list(
            dict.fromkeys([n for n in names if n in self.stored] + [n.outputs[0] for n in nodes if not n.reads])
        )

    def fresh_name(self, stem: str) -> str:
        name, count = stem, 0
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def fresh_stem(self, stem: str) -> str:
        """A prefix that no name has, for a builder."""
        while any(name.startswith(f"{stem}/") for name in self._taken):
            stem += "_"
        return stem

    def add_constant(self, replaces: str, value: Array | Lazy) -> str:
        name = self.fresh_name(f"{replaces}_merged")
        self.origin[name] = replaces
        self.stored[name] = value if isinstance(value, Lazy) else self.store.keep(value)
        return name

    def put(self, key: int, index: int, value: Array | Lazy) -> None:
        """Give one input of one node a constant of its own. Other users of the old value keep it."""
        node = self.nodes[key]
        old = node.input(index)
        if old in self.origin:
            self.stored[old] = value if isinstance(value, Lazy) else self.store.keep(value)
        else:
            self.rewire(key, index, self.add_constant(old or f"{node.outputs[0]}_input{index}", value))

    def rewire(self, key: int, index: int, name: str) -> None:
        proto = self._edit(key)
        proto.input.extend([""] * (index + 1 - len(proto.input)))
        proto.input[index] = name
        self.set_node(key, proto)

    def set_attribute(self, key: int, name: str, value: Any) -> None:
        """Set an attribute, or remove it where `value` is None."""
        proto = self._edit(key)
        kept = [a for a in proto.attribute if a.name != name]
        proto.ClearField("attribute")
        proto.attribute.extend(kept if value is None else [*kept, helper.make_attribute(name, value)])
        self.set_node(key, proto)

    def add_node(self, op: str, inputs: Sequence[str], stem: str, **attributes: Any) -> str:
        """Add a node, and return the name of its one output."""
        output = self.fresh_name(f"{stem}_{op}")
        self.set_node(len(self.nodes), helper.make_node(op, inputs, [output], **attributes))
        return output

    def add_after(self, key: int, value: Array) -> int:
        return self.insert_after(key, "Add", self.add_constant(f"{self.nodes[key].outputs[0]}_bias", value))

    def insert_after(self, key: int, op: str, operand: str) -> int:
        """Apply an op to a node's output, which keeps its name. Returns the key of the new node."""
        output, added = self.nodes[key].outputs[0], len(self.nodes)
        self.set_node(added, helper.make_node(op, [self.rename_output(key), operand], [output]))
        return added

    def rename_output(self, key: int) -> str:
        """Free the name of a node's first output, for a node that the caller adds. Returns the new name."""
        proto = self._edit(key)
        del self.producer[proto.output[0]]
        proto.output[0] = self.fresh_name(f"{proto.output[0]}_raw")
        self.set_node(key, proto)
        return proto.output[0]

    def absorb(self, nodes: Iterable[onnx.NodeProto], constants: dict[str, Array]) -> None:
        """Add those of a builder's nodes and constants that the net lacks."""
        for proto in nodes:
            if proto.output[0] not in self.producer:
                self.set_node(len(self.nodes), proto)
        self.stored |= {name: Lazy.of(value) for name, value in constants.items() if name not in self.stored}
        self._taken |= {*self.producer, *constants}

    def _edit(self, key: int) -> onnx.NodeProto:
        return copy.deepcopy(self.nodes[key].proto)

    def set_node(self, key: int, proto: onnx.NodeProto) -> None:
        self.nodes[key] = Node(key, proto)
        self.producer.update({name: key for name in proto.output if name})


def _names(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.output
    for graph in subgraphs(node):
        yield from (value.name for value in graph.input)
        yield from (tensor.name for tensor in graph.initializer)
        yield from (name for inner in graph.node for name in _names(inner))
