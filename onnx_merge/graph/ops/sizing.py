"""The shape of an op's first output, where stock inference knows less: it follows neither products nor entries."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ...arrays import Array
from ..core.net import Node
from ..shapes.observed import Observed
from ..shapes.sizes import Dim, Size, quotient

Dims = Sequence[Dim | None]  # None where nothing is known
TO_THE_END = 2**31 - 1  # as the end of a Slice


class Facts:
    """What is proved so far."""

    def __init__(self, seen: Observed, constant: set[str]) -> None:
        self.seen, self.sizes, self.constant = seen, seen.sizes, constant
        self._partial: dict[str, Array] = {}

    def entries(self, name: str) -> Array:
        """Of a short value: each a number, a `Size` or None."""
        shape = self.seen.shape[name]
        if name in self.constant and name in self.seen.small:
            return self.seen.small[name].astype(object).reshape(shape)
        return self._partial[name] if name in self._partial else np.full(shape, None)

    def operand(self, node: Node, attribute: str, index: int, default: Iterable[int] = ()) -> list[Any]:
        """A list that is an attribute in older opsets and an input in newer ones."""
        name = node.input(index)
        return list(self.entries(name).flat if name else node.attrs.get(attribute, default))


def ranges(p: Facts, node: Node) -> list[tuple[Any, ...]]:
    """The axis, start, end and step of each range of a Slice."""
    starts, ends = p.operand(node, "starts", 1), p.operand(node, "ends", 2)
    axes, steps = p.operand(node, "axes", 3, range(len(starts))), p.operand(node, "steps", 4, [1] * len(starts))
    return list(zip(axes, starts, ends, steps))


def _changed(p: Facts, node: Node, changes: Iterable[tuple[Any, Callable[[Dim], Dim | None]]]) -> Dims:
    """The first input's shape, with a change to some axes."""
    before = p.sizes[node.inputs[0]]
    dims: list[Dim | None] = list(before)
    for axis, change in changes:
        if not isinstance(axis, int):
            return [None] * len(dims)
        dims[axis] = change(before[axis])
    return dims


def _becomes(dim: Dim | None) -> Callable[[Dim], Dim | None]:
    return lambda _: dim


def slice_(p: Facts, node: Node) -> Dims:
    def length(start: Any, end: Any, step: Any) -> Callable[[Dim], Dim | None]:
        numbers = all(isinstance(bound, int) for bound in (start, end, step)) and step > 0

        def of(dim: Dim) -> Dim | None:
            if (start, step) == (0, 1) and (end == dim or (numbers and end >= TO_THE_END)):
                return dim
            return len(range(dim)[start:end:step]) if numbers and isinstance(dim, int) else None

        return of

    return _changed(p, node, [(axis, length(*bounds)) for axis, *bounds in ranges(p, node)])


def pad(p: Facts, node: Node) -> Dims:
    pads, axes = p.operand(node, "pads", 1), p.operand(node, "axes", 3, range(p.seen.rank(node.inputs[0])))
    return _changed(p, node, [(a, _becomes(None)) for at, a in enumerate(axes) if pads[at :: len(axes)] != [0, 0]])


def resize(p: Facts, node: Node) -> Dims:
    """Resize, Upsample and Tile."""
    axes = node.attrs.get("axes", range(p.seen.rank(node.inputs[0])))
    stretches = node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if sizes := p.operand(node, "", 3):
        return _changed(p, node, [(axis, _becomes(size if stretches else None)) for axis, size in zip(axes, sizes)])
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    scales = p.operand(node, "scales", 2 if node.input(2) else 1)
    return _changed(p, node, [(axis, _becomes(None)) for axis, scale in zip(axes, scales) if scale != 1 or crops])


def reshape(p: Facts, node: Node) -> Dims:
    before, dims = p.sizes[node.inputs[0]], p.operand(node, "", 1)
    if not node.attrs.get("allowzero"):
        dims = [before[axis] if dim == 0 else dim for axis, dim in enumerate(dims)]
    if -1 in dims:
        dims[dims.index(-1)] = None if None in dims else quotient(before, [dim for dim in dims if dim != -1])
    return dims


def flatten(p: Facts, node: Node) -> Dims:
    dims, axis = p.sizes[node.inputs[0]], node.attrs.get("axis", 1)
    return [quotient(dims[:axis]), quotient(dims[axis:])]


def expand(p: Facts, node: Node) -> Dims:
    rank = p.seen.rank(node.outputs[0])
    own, wanted = ([1] * (rank - len(d)) + list(d) for d in (p.sizes[node.inputs[0]], p.operand(node, "", 1)))
    return [
        a if b in (1, a) or (isinstance(a, int) and a > 1) else b if a == 1 or isinstance(b, int) else None
        for a, b in zip(own, wanted)
    ]


def range_(p: Facts, node: Node) -> Dims:
    start, end, step = (p.operand(node, "", index)[0] for index in range(3))
    return [end if (start, step) == (0, 1) and isinstance(end, Size) else None]


def attention(p: Facts, node: Node) -> Dims:
    """The width is set by those of the inputs."""
    fixed = all(isinstance(p.sizes[name][-1], int) for name in node.inputs[:3] if name)
    return [*p.sizes[node.inputs[0]][:2], p.seen.shape[node.outputs[0]][-1] if fixed else None]


def same(p: Facts, node: Node) -> Dims:
    return p.sizes[node.inputs[0]]


def embedded(p: Facts, node: Node) -> Dims:
    return [*p.sizes[node.inputs[0]], p.sizes[node.inputs[2]][-1]]
