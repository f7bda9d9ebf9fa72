"""Finds the node inputs that read one constant, and keeps them on one constant through edits."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import helper

from ...arrays import Lazy
from .net import Net

Slot = tuple[int, int]  # a node's key, and the index of an input
Axes = tuple[int, ...]


@dataclass(frozen=True)
class Alias:
    """A constant as a view of another, through Identity, Cast and Transpose."""

    root: Hashable  # the same for constants that are computed alike from the same tensors
    types: Hashable  # those that it passes through, and the last
    axes: Axes  # for each of its axes, that of the root


def alias(net: Net, name: str) -> Alias:
    value = net.constant(name)
    assert value is not None
    axes, types = tuple(range(len(value.shape))), {value.dtype}
    while (node := net.source(name)) and not node.domain and node.op in ("Identity", "Cast", "CastLike", "Transpose"):
        if (before := net.constant(node.inputs[0])) is None:
            break
        if node.op == "Transpose":
            axes = tuple(node.attrs.get("perm", range(len(axes))[::-1])[axis] for axis in axes)
        name, types = node.inputs[0], types | {before.dtype}
    return Alias(_recipe(net, name), (frozenset(types), value.dtype), axes)


def _recipe(net: Net, name: str) -> Hashable:
    """A stored weight is known by its name, a scalar or an index by its value, and the rest by how it is computed."""
    known: dict[str, Hashable] = {}

    def of(value: str) -> Hashable:
        held = net.constant(value)
        if held and (held.size == 1 or (held.size <= 64 and held.dtype.kind in "iub")):
            return held.shape, held.dtype, held.read().tobytes()
        return known.get(value, value)

    for node in (node for node in net.upstream([name]) if node.reads):
        attributes = b"".join(attribute.SerializeToString(deterministic=True) for attribute in node.proto.attribute)
        step = (node.domain, node.op, attributes, *map(of, node.inputs))
        known |= {output: (at, step) for at, output in enumerate(node.outputs)}
    return known.get(name, name)


@dataclass(frozen=True)
class Tie:
    """Slots that get the same edit. The `first` holds the constant."""

    first: Slot
    others: tuple[tuple[Slot, Axes], ...] = ()  # each with the Transpose that leads to it

    @classmethod
    def of(cls, net: Net, slots: Sequence[Slot]) -> Tie:
        lead, *rest = (alias(net, name_at(net, slot)).axes for slot in slots)
        return cls(slots[0], tuple((slot, tuple(map(lead.index, axes))) for slot, axes in zip(slots[1:], rest)))

    @property
    def slots(self) -> list[Slot]:
        return [self.first, *(slot for slot, _ in self.others)]

    def axes(self, slot: Slot) -> Axes | None:
        return dict(self.others).get(slot)

    def spread(self, net: Net) -> None:
        """Make all slots read what the first does, unless none of them has been edited."""
        if any(name_at(net, slot) in net.origin for slot in self.slots):
            for slot, axes in self.others:
                net.rewire(*slot, transposed(net, name_at(net, self.first), axes))


def name_at(net: Net, slot: Slot) -> str:
    return net.nodes[slot[0]].input(slot[1])


def transposed(net: Net, name: str, axes: Axes) -> str:
    """The name of a constant with its present values and its axes in another order."""
    if list(axes) == sorted(axes):
        return name
    value, output = net.stored.get(name) or net.derived[name], f"{name}/axes_{'_'.join(map(str, axes))}"
    net.absorb([helper.make_node("Transpose", [name], [output], perm=axes)], {})
    shape = tuple(value.shape[axis] for axis in axes)
    net.derived[output] = Lazy(shape, value.dtype, lambda: np.ascontiguousarray(value.read().transpose(axes)))
    return output
