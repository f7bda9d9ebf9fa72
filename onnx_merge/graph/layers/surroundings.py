"""What follows a layer's output: a residual Add, an activation, the layers downstream."""

from collections.abc import Collection
from math import prod

from ..core.net import Node
from ..ops import is_pointwise
from ..units.groups import Structure
from .layer import Layer

_PASSING = ("Identity", "Dropout", "Reshape")


class Surroundings:
    def __init__(self, structure: Structure) -> None:
        self._structure, self._users = structure, structure.trace.users
        self._latest: dict[str, int] = {}  # value -> the key of the last layer that it depends on
        for node in structure.net.nodes.values():
            latest = (
                node.key
                if node.key in structure.layers
                else max((self._latest.get(n, -1) for n in node.reads), default=-1)
            )
            self._latest |= dict.fromkeys(node.outputs, latest)

    def _readers(self, name: str) -> list[Node]:
        return [] if name in self._structure.net.outputs else [u for u in self._users.get(name, ()) if u.op != "Shape"]

    def _residual(self, layer: Layer) -> tuple[str, str] | None:
        """The other operand and the result of the Add that alone reads the layer, if the layer comes last."""
        shape, name, axis = self._structure.seen.shape, layer.output, layer.kernel.out_axis
        while len(readers := self._readers(name)) == 1 and readers[0].op in _PASSING:
            after = readers[0].outputs[0]
            if shape[after] != shape[name] and (axis != layer.out_rank - 1 or shape[after][-1:] != shape[name][-1:]):
                return None
            name = after
        if len(readers) != 1 or readers[0].op != "Add" or len(others := set(readers[0].inputs) - {name}) != 1:
            return None
        (skip,) = others
        dynamic = self._structure.seen.dynamic
        alike = shape[skip] == shape[name] and dynamic[skip] == dynamic[name] and not self._structure.net.constant(skip)
        return (skip, readers[0].outputs[0]) if alike and self._latest.get(skip, -1) < layer.key else None

    def skip_of(self, layer: Layer) -> str | None:
        return found[0] if (found := self._residual(layer)) else None

    def sum_of(self, layer: Layer) -> str:
        """The pre-activation, after the residual Add if there is one."""
        return found[1] if (found := self._residual(layer)) else layer.output

    def is_rectified(self, layer: Layer) -> bool:
        return [reader.op for reader in self._readers(self.sum_of(layer))] == ["Relu"]

    def downstream(self, values: Collection[str]) -> set[Layer]:
        reached = set(values)
        for node in self._structure.net.nodes.values():
            if node.op != "Shape" and not reached.isdisjoint(node.reads):
                reached.update(node.outputs)
        return {layer for layer in self._structure.layers.values() if layer.input in reached}

    def activation(self, layer: Layer) -> tuple[list[Node], str] | None:
        """The nodes and the result of the function that is applied alike to every element of the layer's output."""
        net, shape = self._structure.net, self._structure.seen.shape
        inside, queue, nodes = {layer.output}, [layer.output], {}
        for name in queue:
            for node in self._users.get(name, ()):
                plain = all(n in inside or (net.constant(n) and prod(shape[n]) == 1) for n in node.reads)
                if plain and is_pointwise(node) and node.key not in nodes:
                    nodes[node.key] = node
                    inside.add(node.outputs[0])
                    queue.append(node.outputs[0])
        exits = [name for name in queue if any(user.key not in nodes for user in self._readers(name))]
        if len(exits) != 1 or exits[0] == layer.output or not self._structure.seen.is_float(exits[0]):
            return None
        return net.upstream(exits, lambda name: name == layer.output), exits[0]
