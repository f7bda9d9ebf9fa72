"""Finds the node inputs that read one constant, and keeps them on one constant through edits."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import helper

from ...arrays import Lazy
from .net import Net

Slot = tuple[int, int]  # a node's key, and the index of an input
Axes = tuple[int, ...]  # a permutation, as a Transpose takes it

_VIEWS = ("Identity", "Cast", "CastLike", "Transpose")
_MOST_INDICES = 64  # an integer constant up to this size is taken for a shape or an index, and compared by value


@dataclass(frozen=True)
class Alias:
    """A constant as a view of another, its root, through Identity, Cast and Transpose."""

    root: Hashable  # the same for constants that are computed alike from the same tensors
    types: Hashable  # the element types that it passes through, and the last of them
    axes: Axes  # for each of its axes, that of the root


def alias(net: Net, name: str) -> Alias:
    """Follow a constant back to its root. Two constants with equal aliases hold equal values."""
    value = net.constant(name)
    assert value is not None
    axes = tuple(range(len(value.shape)))
    types = {value.dtype}
    while node := net.source(name):
        if node.domain or node.op not in _VIEWS:
            break
        operand = net.constant(node.inputs[0])
        if operand is None:
            break
        if node.op == "Transpose":
            perm = node.attrs.get("perm", range(len(axes))[::-1])
            axes = tuple(perm[axis] for axis in axes)
        name = node.inputs[0]
        types.add(operand.dtype)
    return Alias(_expression(net, name), (frozenset(types), value.dtype), axes)


def _expression(net: Net, name: str) -> Hashable:
    """Describe how a constant is computed, as nested tuples.

    A stored weight is known by its name, a scalar or an index by its value, and the rest by its op and operands.
    """
    expressions: dict[str, Hashable] = {}

    def describe(operand: str) -> Hashable:
        value = net.constant(operand)
        if value and (value.size == 1 or (value.size <= _MOST_INDICES and value.dtype.kind in "iub")):
            return value.shape, value.dtype, value.read().tobytes()
        return expressions.get(operand, operand)

    for node in net.upstream([name]):
        if not node.reads:
            continue  # a Constant node counts as stored
        attributes = b"".join(attribute.SerializeToString(deterministic=True) for attribute in node.proto.attribute)
        call = (node.domain, node.op, attributes, *map(describe, node.inputs))
        for index, output in enumerate(node.outputs):
            expressions[output] = (index, call)
    return expressions.get(name, name)


@dataclass(frozen=True)
class Tie:
    """Slots that get the same edit. The edit is made at the `first`, and `spread` passes it on."""

    first: Slot
    others: tuple[tuple[Slot, Axes], ...] = ()  # each with the Transpose that leads to it from the first

    @classmethod
    def of(cls, net: Net, slots: Sequence[Slot]) -> Tie:
        """Tie slots whose constants have one root."""
        first_axes = alias(net, name_at(net, slots[0])).axes
        others = []
        for slot in slots[1:]:
            axes = alias(net, name_at(net, slot)).axes
            others.append((slot, tuple(first_axes.index(axis) for axis in axes)))
        return cls(slots[0], tuple(others))

    @property
    def slots(self) -> list[Slot]:
        """All slots, starting with the first."""
        return [self.first, *(slot for slot, _ in self.others)]

    def axes(self, slot: Slot) -> Axes | None:
        """Return the permutation from the first slot's constant to that of another; None for the first itself."""
        return dict(self.others).get(slot)

    def spread(self, net: Net) -> None:
        """Make all slots read what the first does, unless none of them has been edited."""
        if any(name_at(net, slot) in net.origin for slot in self.slots):
            for slot, axes in self.others:
                net.rewire(*slot, _transposed(net, name_at(net, self.first), axes))


def name_at(net: Net, slot: Slot) -> str:
    """Return the name of the value that a slot reads, or "" where the input is left out."""
    key, index = slot
    return net.nodes[key].input(index)


def _transposed(net: Net, name: str, axes: Axes) -> str:
    """Return the name of a constant with the present values of another, and its axes in another order."""
    if list(axes) == sorted(axes):
        return name
    value = net.lazy(name)
    output = f"{name}/axes_{'_'.join(map(str, axes))}"
    net.absorb([helper.make_node("Transpose", [name], [output], perm=axes)], {})
    shape = tuple(value.shape[axis] for axis in axes)
    net.derived[output] = Lazy(shape, value.dtype, lambda: np.ascontiguousarray(value.read().transpose(axes)))
    return output
