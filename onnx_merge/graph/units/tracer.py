"""Follows units through the graph. The op rules in `ops/` are written against this class.

Each tracked value has an array of integer *labels*, of the value's rank, with size 1 on the axes along which
the unit does not change. A rule derives the labels of a node's outputs from those of its inputs. Labels
that must be deleted together are tied; a connected set of them is one unit.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Literal, Protocol

import numpy as np

from ...arrays import Array
from ..core.net import Net, Node
from ..layers.layer import Layer
from ..shapes.observed import Observed

# What an op does to c·x: linear gives c·f(x), homogeneous does so for c > 0, and general promises only that
# equal inputs give equal outputs. A product is general, and zero where an operand is. Opaque promises nothing.
Kind = Literal["linear", "homogeneous", "product", "general", "opaque"]


@dataclass(frozen=True)
class Cut:
    """A constant input that follows the units. `labels` broadcasts against it."""

    key: int  # of the node
    index: int  # of its input
    labels: Array
    gain: bool = False  # where it is zero, the output no longer depends on the input


@dataclass(frozen=True)
class Step:
    """How the labels of one value were computed: what lossless reduction reasons about."""

    value: str
    labels: Array
    sources: Sequence[Array]  # each has the shape of `labels`
    kind: Kind
    even: bool  # whether a unit that is one number everywhere stays so
    cuts: Sequence[Cut] = ()
    places: Array | None = None  # tells apart labels that read one source at different positions


@dataclass(frozen=True)
class Feedback:
    """Recurrent weights `[directions, gates · width, width]` at input 2 of a node; they add to a layer's output."""

    key: int
    layer: Layer
    states: Array  # labels, [directions, width]


class Editor(Protocol):
    """What a rule's `edit` callback is given once the surviving units are known."""

    net: Net

    def kept(self, labels: Array) -> tuple[int, Array] | None:
        """Return the axis that narrows and a mask of what stays along it, or None if all stays."""

    def set_entries(self, key: int, index: int, entries: dict[int, int]) -> None:
        """Overwrite entries of a node's shape or index input, be it literal or computed."""


def varying(labels: Array) -> list[int]:
    """Return the axes along which there is more than one label."""
    return [axis for axis, size in enumerate(labels.shape) if size > 1]


def changing_axes(array: Array) -> list[int]:
    """Return the axes along which the entries of an array are not all equal."""
    return [axis for axis in varying(array) if (array != array.take([0], axis)).any()]


def along(vector: Array, axis: int, rank: int) -> Array:
    """Reshape a vector to `rank` axes, of which all but `axis` have size 1."""
    return vector.reshape([-1 if at == axis else 1 for at in range(rank)])


class Tracer:
    """Collects what the op rules find out about a net's labels. `Structure` turns that into units and groups."""

    def __init__(self, net: Net, seen: Observed, layers: dict[int, Layer]) -> None:
        self.net = net
        self.seen = seen
        self.layers = layers
        self.users = net.users()
        self.count = 0  # of the labels given out so far
        self.labels: dict[str, Array] = {}  # of each tracked value
        self.writers: dict[str, frozenset[int]] = {}  # the layers whose units a value holds
        self.rows: dict[int, Array] = {}  # the labels of each layer's rows, by its key
        self.columns: dict[int, Array] = {}  # likewise of its columns, if its input is tracked
        self.ties: list[tuple[Array, Array]] = []  # pairs of vectors whose labels belong together, entry by entry
        self.frozen: list[tuple[Array, str]] = []  # labels that must stay, with the reason
        self.held: list[tuple[Array, int, str]] = []  # labels, an axis of theirs that must not narrow, and the reason
        self.marks: dict[str, list[Array]] = {"heads": [], "residual": []}  # labels of heads and of residual streams
        self.inexact: list[tuple[Array, str]] = []  # units that count in a mean, whatever else reads them
        self.feedback: list[Feedback] = []
        self.cuts: list[Cut] = []
        self.steps: list[Step | Layer] = []  # in topological order
        self.edits: list[Callable[[Editor], None]] = []  # run on a net once it is narrowed
        self.wanted: list[tuple[Node, int, frozenset[int]]] = []  # inputs that should follow units along some axes

    def fresh(self, shape: Sequence[int]) -> Array:
        """Return an array of new labels."""
        start = self.count
        self.count += prod(shape)
        return np.arange(start, self.count).reshape(shape)

    def tie(self, a: Array, b: Array) -> None:
        """Make the labels at each place of two arrays, which broadcast against each other, one unit."""
        a, b = np.broadcast_arrays(a, b)
        self.ties.append((a.ravel(), b.ravel()))

    def freeze(self, labels: Array | None, reason: str) -> None:
        """Forbid deleting the units of these labels, if there are any. The report shows the reason."""
        if labels is not None:
            self.frozen.append((labels, reason))

    def refuse(self, node: Node, reason: str) -> None:
        """Freeze every unit that a node reads."""
        for name in node.reads:
            self.freeze(self.labels.get(name), reason)

    def hold(self, labels: Array, axis: int, reason: str) -> None:
        """Forbid narrowing along one axis. Units that turn out to lie along another stay free."""
        self.held.append((labels, axis, reason))

    def mix(self, labels: Array | None, axes: Iterable[int], reason: str) -> Array | None:
        """Return the labels that are left after an op mixes values along `axes`.

        If no axis with units is left, they are frozen and None is returned.
        Mixing within one attention head makes the head a unit.
        """
        if labels is None:
            return None
        mixed = {axis % labels.ndim for axis in axes} & set(varying(labels))
        if not mixed:
            return labels
        if mixed == set(varying(labels)):
            self.freeze(labels, reason)
            return None
        merged = self.fresh([1 if axis in mixed else size for axis, size in enumerate(labels.shape)])
        self.tie(labels, merged)
        return merged

    def only(self, name: str, axis: int, reason: str) -> Array | None:
        """Return the labels of a value for an op that keeps units apart along `axis` alone; see `mix`."""
        other_axes = set(range(self.seen.rank(name))) - {axis}
        return self.mix(self.labels.get(name), other_axes, reason)

    def cut(self, node: Node, index: int, labels: Array, gain: bool = False) -> Cut:
        """Have a constant input of a node sliced along with the units of `labels`."""
        cut = Cut(node.key, index, labels, gain)
        self.cuts.append(cut)
        return cut

    def is_spread(self, name: str) -> bool:
        """Whether a constant is computed from fewer floats than it has, so that a cut copy could outweigh them."""
        if name not in self.net.derived:
            return False
        tensors = [tensor for tensor in self.net.stored_behind(name) if self.seen.is_float(tensor)]
        stored_floats = sum(prod(self.seen.shape[tensor]) for tensor in tensors)
        return stored_floats < prod(self.seen.shape[name])

    def want(self, node: Node, index: int, labels: Array) -> None:
        """Ask for labels on an input that broadcasts against `labels`, if it is a table by head (head_tables.py).

        A table along the last axis is left alone: it holds the angles or positions that all heads share.
        """
        name = node.inputs[index]
        shape = self.seen.shape[name]
        axes = [axis - labels.ndim for axis in varying(labels)]  # counted from the end, as broadcasting does
        is_broadcast = any(-axis > len(shape) or shape[axis] == 1 for axis in axes)
        if not axes or -1 in axes or is_broadcast:
            return
        if not self.net.constant(name) or (prod(shape) > labels.size and self.is_spread(name)):
            self.wanted.append((node, index, frozenset(axis + len(shape) for axis in axes)))

    def derive(
        self,
        value: str,
        sources: Sequence[Array],
        kind: Kind,
        even: bool = True,
        cuts: Sequence[Cut] = (),
        places: Array | None = None,
    ) -> Array:
        """Give `value` labels of its own, each tied to the source labels at its place, and return them.

        The other arguments tell the lossless reduction what the op does; see `Step`.
        """
        labels = self.fresh(np.broadcast_shapes(*(source.shape for source in sources)))
        for source in sources:
            self.tie(source, labels)
        broadcast = [np.broadcast_to(source, labels.shape) for source in sources]
        self.steps.append(Step(value, labels, broadcast, kind, even, cuts, places))
        self.labels[value] = labels
        return labels
