"""The top-level graph of a model, cheap to copy and to edit. Weights are read only when asked for."""

import copy
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import onnx
from onnx import helper

from ...arrays import Array, Lazy, Store
from .node import Node
from .protos import draws, names_within, nested, standard_opset

Axis = tuple[str, int]  # an input's name, and one of its axes


class Net:
    """Nodes by key, constants by name, and a `shell`: the model's proto without its nodes and weights.

    A node keeps its key through every edit and in every copy, so records and statistics can refer to it by that key.
    In a net as loaded, keys count up in topological order. A node that is added takes a key that the net has never
    used, so the key of a dropped node does not come back.
    """

    def __init__(self, shell: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], stored: dict[str, Lazy]) -> None:
        self.shell = shell
        self.stored = stored  # initializers
        self.derived: dict[str, Lazy] = {}  # node outputs that depend on constants alone
        self.fused: dict[str, onnx.NodeProto] = {}  # see rewrites/fusion.py
        self.recurrent: dict[str, onnx.NodeProto] = {}  # see rewrites/recurrence.py
        self.equal_axes: dict[str, list[list[Axis]]] | None = None  # see runtime/axes.py; None until it is probed
        self.store = Store()
        self.opset = standard_opset(shell)
        self.defaults: set[str] = set()  # initializers that a caller may override; see defaults.py
        self.sparse = {tensor.values.name: tensor for tensor in shell.graph.sparse_initializer}
        self.inputs = [v for v in shell.graph.input if v.name not in stored and v.name not in self.sparse]
        self.outputs = [value.name for value in shell.graph.output]

        self._taken = {*stored, *(value.name for value in self.inputs)}  # names that a new value may not have
        for proto in nodes:
            self._taken.update(names_within(proto))

        # The nodes may come in any order, and can be sorted only once their producers are known.
        self._number(nodes)
        self._number([node.proto for node in self.ordered()])
        self.mark_as_loaded()

    def _number(self, protos: Sequence[onnx.NodeProto]) -> None:
        self.nodes: dict[int, Node] = {}
        self.producer: dict[str, int] = {}  # value -> the key of the node that computes it
        self._next_key = 0
        for proto in protos:
            self.append(proto)

    def mark_as_loaded(self) -> None:
        """Forget which edits were made, so that the net as it stands counts as the one that was loaded."""
        self.origin: dict[str, str] = {}  # edited constant -> the value that it replaces
        self.resized: dict[str, tuple[int, Array]] = {}  # narrowed value -> its axis, and a mask of what stays
        self.rounded: dict[str, Any] = {}  # new weight -> the type that the weight it came from is stored in
        self.first_added = self._next_key  # edits added the nodes from this key on
        self.read_at_load = {name for node in self.nodes.values() for name in node.reads}

    def copy(self) -> Net:
        """Return a net that can be edited without changing this one. The two share their weights and protos."""
        duplicate = copy.copy(self)
        for field in ("nodes", "producer", "stored", "derived", "origin", "resized", "rounded", "_taken"):
            setattr(duplicate, field, getattr(self, field).copy())
        return duplicate

    def stand_in(self, nodes: Sequence[onnx.NodeProto], stored: dict[str, Lazy]) -> Net:
        """Return a net of the same model with other nodes. It has new keys, and must be observed before use."""
        other = Net(self.shell, nodes, stored)
        other.fused = self.fused
        other.defaults = self.defaults
        other.equal_axes = self.equal_axes
        return other

    # Reading

    def is_same(self, other: Net) -> bool:
        """Whether no edit lies between two copies of a net."""
        if self.stored.keys() != other.stored.keys() or self.origin or other.origin:
            return False
        return [node.proto for node in self.nodes.values()] == [node.proto for node in other.nodes.values()]

    def constant(self, name: str) -> Lazy | None:
        """Return a value that is the same in every run, be it stored or computed; None for any other."""
        return None if name in self.defaults else self.held(name)

    def held(self, name: str) -> Lazy | None:
        """Return a constant, or the default of an input; None for any other value."""
        return self.stored.get(name) or self.derived.get(name)

    def lazy(self, name: str) -> Lazy:
        """Return a value that is known to be held, without reading it."""
        return self.stored.get(name) or self.derived[name]

    def array(self, name: str) -> Array:
        """Read a value that is known to be held. The array must not be written to."""
        return self.lazy(name).read()

    def is_random(self, node: Node) -> bool:
        """Whether a node may draw random numbers, be it in a subgraph or in a local function."""
        protos = list(nested([node.proto]))
        local_domains = {function.domain for function in self.shell.functions}
        if any(proto.domain in local_domains for proto in protos):
            for function in self.shell.functions:
                protos += nested(function.node)
        return any(draws(proto) for proto in protos)

    def source(self, name: str) -> Node | None:
        """Return the node that computes a value; None for an input or an initializer."""
        return self.nodes[self.producer[name]] if name in self.producer else None

    def users(self) -> dict[str, list[Node]]:
        """Return the nodes that read each value. A node that reads a value twice is listed twice."""
        users: dict[str, list[Node]] = {}
        for node in self.nodes.values():
            for name in node.reads:
                users.setdefault(name, []).append(node)
        return users

    def upstream(self, names: Iterable[str], given: Callable[[str], bool] = lambda _: False) -> list[Node]:
        """Return the nodes that compute `names` from the `given` values, in topological order."""
        order: list[Node] = []
        visited: set[int] = set()
        # A name on the stack is yet to be followed. A node comes off it once all that it reads has been.
        stack: list[str | Node] = [*reversed(list(names))]
        while stack:
            item = stack.pop()
            if isinstance(item, Node):
                order.append(item)
                continue
            node = self.source(item)
            if node and node.key not in visited and not given(item):
                visited.add(node.key)
                stack.append(node)
                stack.extend(reversed(node.reads))
        return order

    def ordered(self) -> list[Node]:
        """Return all nodes in topological order, and otherwise in the order they came."""
        return self.upstream(name for node in self.nodes.values() for name in node.outputs)

    def stored_behind(self, name: str) -> list[str]:
        """Return the initializers, and then the outputs of Constant nodes, that a constant is computed from."""
        nodes = self.upstream([name])
        values = [name, *(read for node in nodes for read in node.reads)]
        initializers = [value for value in values if value in self.stored]
        literals = [node.outputs[0] for node in nodes if not node.reads]
        return list(dict.fromkeys(initializers + literals))

    # Names and constants

    def fresh_name(self, stem: str) -> str:
        """Reserve and return a name that no value has: `stem`, numbered if need be."""
        name = stem
        count = 0
        while name in self._taken:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def fresh_stem(self, stem: str) -> str:
        """Return a prefix that no name has, for a `Builder`."""
        while any(name.startswith(f"{stem}/") for name in self._taken):
            stem += "_"
        return stem

    def add_constant(self, replaces: str, value: Array | Lazy) -> str:
        """Store an edit of the value `replaces`, and return its name. On export it takes the old name, if it can."""
        name = self.fresh_name(f"{replaces}_merged")
        self.origin[name] = replaces
        self._store(name, value)
        return name

    def put(self, key: int, index: int, value: Array | Lazy) -> None:
        """Set a constant input of a node.

        Other users of a constant as loaded keep it. A constant that an earlier edit made is overwritten, for all
        the nodes that share it.
        """
        node = self.nodes[key]
        old = node.input(index)
        if old in self.origin:
            self._store(old, value)
        else:
            self.rewire(key, index, self.add_constant(old or f"{node.outputs[0]}_input{index}", value))

    def _store(self, name: str, value: Array | Lazy) -> None:
        self.stored[name] = value if isinstance(value, Lazy) else self.store.keep(value)

    def drop_declared_shapes(self, names: Collection[str]) -> None:
        """Forget what the model declares of some inner values, whose shapes an edit has changed."""
        self.shell = copy.deepcopy(self.shell)  # other copies of the net share it
        infos = [value for value in self.shell.graph.value_info if value.name not in names]
        self.shell.graph.ClearField("value_info")
        self.shell.graph.value_info.extend(infos)

    # Editing a node

    def set_node(self, key: int, proto: onnx.NodeProto) -> None:
        """Put a proto in the place of the node with this key."""
        self._forget_outputs(key, but=proto.output)
        self._register(key, proto)

    def rewire(self, key: int, index: int, name: str) -> None:
        """Make one input of a node read another value. The input may have been left out."""
        proto = self._editable(key)
        proto.input.extend([""] * (index + 1 - len(proto.input)))
        proto.input[index] = name
        self.set_node(key, proto)

    def set_attribute(self, key: int, name: str, value: Any) -> None:
        """Set an attribute, or remove it where `value` is None."""
        proto = self._editable(key)
        attributes = [attribute for attribute in proto.attribute if attribute.name != name]
        if value is not None:
            attributes.append(helper.make_attribute(name, value))
        proto.ClearField("attribute")
        proto.attribute.extend(attributes)
        self.set_node(key, proto)

    def set_output(self, key: int, name: str) -> None:
        """Give a node's first output another name. Its readers are not rewired."""
        proto = self._editable(key)
        proto.output[0] = name
        self.set_node(key, proto)

    def rename_output(self, key: int) -> str:
        """Free the name of a node's first output, for a node that the caller adds. Returns the new name."""
        name = self.fresh_name(f"{self.nodes[key].outputs[0]}_raw")
        self.set_output(key, name)
        return name

    def _editable(self, key: int) -> onnx.NodeProto:
        """Return a copy of a node's proto, since other nets may share the proto itself."""
        return copy.deepcopy(self.nodes[key].proto)

    # Adding and dropping nodes

    def append(self, proto: onnx.NodeProto) -> int:
        """Add a node, and return its key."""
        key = self._next_key
        self._next_key += 1
        self._register(key, proto)
        return key

    def add_node(self, op: str, inputs: Sequence[str], stem: str, **attributes: Any) -> str:
        """Add a node, and return the name of its one output."""
        output = self.fresh_name(f"{stem}_{op}")
        self.append(helper.make_node(op, inputs, [output], **attributes))
        return output

    def add_after(self, key: int, value: Array) -> int:
        """Add a constant to a node's output, which keeps its name. Returns the key of the new Add."""
        bias = self.add_constant(f"{self.nodes[key].outputs[0]}_bias", value)
        return self.insert_after(key, "Add", bias)

    def insert_after(self, key: int, op: str, operand: str) -> int:
        """Apply a binary op to a node's output, which keeps its name. Returns the key of the new node."""
        output = self.nodes[key].outputs[0]
        return self.append(helper.make_node(op, [self.rename_output(key), operand], [output]))

    def absorb(self, nodes: Iterable[onnx.NodeProto], constants: dict[str, Array]) -> None:
        """Add those of a builder's nodes and constants that the net lacks."""
        for proto in nodes:
            if proto.output[0] not in self.producer:
                self.append(proto)
        for name, value in constants.items():
            if name not in self.stored:
                self.stored[name] = Lazy.of(value)
        self._taken |= {*self.producer, *constants}

    def drop_node(self, key: int) -> None:
        """Remove a node. The caller sees to it that its outputs are no longer read, or come from another node."""
        self._forget_outputs(key)
        for name in self.nodes.pop(key).outputs:
            self.derived.pop(name, None)

    def keep_only(self, nodes: Iterable[Node]) -> None:
        """Drop all other nodes, and list these in the given order. `keep_only(ordered())` only sorts."""
        keys = [node.key for node in nodes]
        for key in self.nodes.keys() - keys:
            self.drop_node(key)
        self.nodes = {key: self.nodes[key] for key in keys}

    def _register(self, key: int, proto: onnx.NodeProto) -> None:
        self.nodes[key] = Node(key, proto)
        self.producer.update({name: key for name in proto.output if name})

    def _forget_outputs(self, key: int, but: Sequence[str] = ()) -> None:
        """Forget that a node computes its outputs, unless another node has taken them over."""
        for name in self.nodes[key].outputs:
            if name not in but and self.producer.get(name) == key:
                del self.producer[name]
