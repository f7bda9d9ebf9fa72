"""What follows a layer's output: a residual Add, an activation, the layers downstream."""

from collections.abc import Collection
from dataclasses import dataclass
from math import prod

from ..core.net import Node
from ..ops import is_pointwise
from ..units.groups import Structure
from .layer import Layer

_PASSING = ("Identity", "Dropout", "Reshape")  # may lie between a layer and its residual Add
_NO_LAYER = -1  # below every key


@dataclass(frozen=True)
class _ResidualAdd:
    skip: str  # the operand that bypasses the layer
    output: str


class Surroundings:
    """Answers questions about the nodes after each layer of a structure."""

    def __init__(self, structure: Structure, shrunk: Collection[str] = ()) -> None:
        """Where values are `shrunk` to a smaller picture, an Add is residual only if all of its own are, or none."""
        self._shrunk = shrunk
        self._net = structure.net
        self._seen = structure.seen
        self._layers = structure.layers
        self._users = structure.trace.users
        self._latest_layer: dict[str, int] = {}  # value -> the key of the last layer that it depends on
        for node in self._net.nodes.values():
            if node.key in self._layers:
                latest = node.key
            else:
                latest = max((self._latest_layer.get(name, _NO_LAYER) for name in node.reads), default=_NO_LAYER)
            self._latest_layer |= dict.fromkeys(node.outputs, latest)

    def skip_of(self, layer: Layer) -> str | None:
        """Return the value that a residual Add adds to the layer's output, if there is one."""
        add = self._residual_add(layer)
        return add.skip if add else None

    def sum_of(self, layer: Layer) -> str:
        """Return the layer's pre-activation, after the residual Add if there is one."""
        add = self._residual_add(layer)
        return add.output if add else layer.output

    def is_rectified(self, layer: Layer) -> bool:
        """Whether only a Relu reads the layer's pre-activation."""
        return [reader.op for reader in self._readers(self.sum_of(layer))] == ["Relu"]

    def downstream(self, values: Collection[str]) -> set[Layer]:
        """Return the layers whose input depends on the contents of these values."""
        reached = set(values)
        for node in self._net.nodes.values():
            if node.op != "Shape" and not reached.isdisjoint(node.reads):
                reached.update(node.outputs)
        return {layer for layer in self._layers.values() if layer.input in reached}

    def activation(self, layer: Layer) -> tuple[list[Node], str] | None:
        """Return the nodes and the result of the function that is applied alike to each element of the layer's output.

        It may be written as several ops, as GELU often is. None if there is no such function, or if more than one of
        its values is read from outside.
        """
        values = [layer.output]  # grows as the search goes on
        keys: set[int] = set()
        for name in values:
            for node in self._users.get(name, ()):
                closed = all(read in values or self._is_scalar_constant(read) for read in node.reads)
                if closed and is_pointwise(node) and node.key not in keys:
                    keys.add(node.key)
                    values.append(node.outputs[0])
        exits = [name for name in values if any(reader.key not in keys for reader in self._readers(name))]
        if len(exits) != 1 or exits[0] == layer.output or not self._seen.is_float(exits[0]):
            return None
        return self._net.upstream(exits, lambda name: name == layer.output), exits[0]

    def _is_scalar_constant(self, name: str) -> bool:
        return self._net.constant(name) is not None and prod(self._seen.shape[name]) == 1

    def _readers(self, name: str) -> list[Node]:
        """Return the nodes that read the contents of a value. A graph output counts as having none."""
        if name in self._net.outputs:
            return []
        return [user for user in self._users.get(name, ()) if user.op != "Shape"]

    def _residual_add(self, layer: Layer) -> _ResidualAdd | None:
        """Return the Add that alone reads the layer, if its other operand is computed before the layer."""
        shape = self._seen.shape
        units_come_last = layer.kernel.out_axis == layer.out_rank - 1
        name = layer.output
        readers = self._readers(name)
        while len(readers) == 1 and readers[0].op in _PASSING:
            after = readers[0].outputs[0]
            keeps_units = shape[after] == shape[name] or (units_come_last and shape[after][-1:] == shape[name][-1:])
            if not keeps_units:
                return None
            name = after
            readers = self._readers(name)
        if len(readers) != 1 or readers[0].op != "Add":
            return None
        others = set(readers[0].inputs) - {name}
        if len(others) != 1:
            return None
        (skip,) = others
        same_shape = shape[skip] == shape[name] and self._seen.dynamic[skip] == self._seen.dynamic[name]
        if not same_shape or self._net.constant(skip) or self._latest_layer.get(skip, _NO_LAYER) >= layer.key:
            return None
        total = readers[0].outputs[0]
        if len({each in self._shrunk for each in (layer.output, skip, total)}) > 1:
            return None
        return _ResidualAdd(skip, total)
