"""Size rules: the shape of an op's first output, as it is at every size of the model's inputs.

ONNX's own shape inference follows neither products of sizes nor the entries of computed shape vectors. These rules fill
in what it loses, and `shapes/proof.py` applies them.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ...arrays import Array
from ..core.net import Node
from ..shapes.observed import Observed
from ..shapes.sizes import Dim, SymbolicSize, quotient

Dims = Sequence[Dim | None]  # a shape, with None for each axis of which nothing is known
TO_THE_END = 2**31 - 1  # the end of a Slice that runs to the end of its axis, however long


class ProvedShapes:
    """What is proved so far: the `sizes` of values, which values are `constant`, and entries of short vectors."""

    def __init__(self, seen: Observed, constant: set[str]) -> None:
        self.seen = seen
        self.sizes = seen.sizes
        self.constant = constant
        self._computed_entries: dict[str, Array] = {}

    def entries(self, name: str) -> Array:
        """Return a short value as an array of objects: each is a number, a `SymbolicSize`, or None if unknown."""
        shape = self.seen.shape[name]
        if name in self.constant and name in self.seen.small:
            return self.seen.small[name].astype(object).reshape(shape)
        if name in self._computed_entries:
            return self._computed_entries[name]
        return np.full(shape, None)

    def operand(self, node: Node, index: int, attribute: str = "", default: Iterable[int] = ()) -> list[Any]:
        """Return the entries of a node's input as a list. Older opsets may hold that list in an `attribute`."""
        name = node.input(index)
        return list(self.entries(name).flat if name else node.attrs.get(attribute, default))


class SliceRange(NamedTuple):
    """What a Slice takes along one axis. Each field is a number, a `SymbolicSize`, or None if unknown."""

    axis: Any
    start: Any
    end: Any
    step: Any

    def length(self, dim: Dim) -> Dim | None:
        """Return how many entries the range takes from an axis of length `dim`, if that is known."""
        is_constant = all(isinstance(bound, int) for bound in (self.start, self.end, self.step)) and self.step > 0
        reaches_end = self.end == dim or (is_constant and self.end >= TO_THE_END)
        if self.start == 0 and self.step == 1 and reaches_end:
            return dim
        if is_constant and isinstance(dim, int):
            return len(range(dim)[self.start : self.end : self.step])
        return None


def slice_ranges(proved: ProvedShapes, node: Node) -> list[SliceRange]:
    """Return the range that a Slice takes along each of its axes."""
    starts = proved.operand(node, 1, "starts")
    ends = proved.operand(node, 2, "ends")
    axes = proved.operand(node, 3, "axes", range(len(starts)))
    steps = proved.operand(node, 4, "steps", [1] * len(starts))
    return list(map(SliceRange, axes, starts, ends, steps))


def _with_axes(shape: Dims, changes: Iterable[tuple[Any, Dim | None]]) -> Dims:
    """Give some axes of a shape new lengths. If it is unknown which axis changes, nothing is known of any."""
    dims = list(shape)
    for axis, length in changes:
        if not isinstance(axis, int):
            return [None] * len(dims)
        dims[axis] = length
    return dims


def same_size(proved: ProvedShapes, node: Node) -> Dims:
    """The output has the shape of the first input."""
    return proved.sizes[node.inputs[0]]


def slice_size(proved: ProvedShapes, node: Node) -> Dims:
    """A sliced axis has a known length if it is taken whole, or if it and its bounds are fixed."""
    before = proved.sizes[node.inputs[0]]
    ranges = slice_ranges(proved, node)
    if not all(isinstance(taken.axis, int) for taken in ranges):
        return [None] * len(before)
    return _with_axes(before, [(taken.axis, taken.length(before[taken.axis])) for taken in ranges])


def pad_size(proved: ProvedShapes, node: Node) -> Dims:
    """The axes that get no padding keep their lengths."""
    before = proved.sizes[node.inputs[0]]
    pads = proved.operand(node, 1, "pads")
    axes = proved.operand(node, 3, "axes", range(len(before)))
    return _with_axes(before, [(axis, None) for at, axis in enumerate(axes) if pads[at :: len(axes)] != [0, 0]])


def resize_crops(node: Node) -> bool:
    """Whether a Resize reads only a region of its input."""
    return node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"


def resize_keeps_aspect_ratio(node: Node) -> bool:
    """Whether a Resize takes its `sizes` as mere bounds, so as to keep the aspect ratio."""
    return node.attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch"


def resize_size(proved: ProvedShapes, node: Node) -> Dims:
    """Resize, Upsample and Tile give the sizes that they are told to, or keep the axes whose scale is 1."""
    before = proved.sizes[node.inputs[0]]
    axes = node.attrs.get("axes", range(len(before)))
    sizes = proved.operand(node, 3)
    if sizes:
        if resize_keeps_aspect_ratio(node):
            sizes = [None] * len(sizes)
        return _with_axes(before, zip(axes, sizes))
    scales = proved.operand(node, 2 if node.input(2) else 1, "scales")
    return _with_axes(before, [(axis, None) for axis, scale in zip(axes, scales) if scale != 1 or resize_crops(node)])


def reshape_size(proved: ProvedShapes, node: Node) -> Dims:
    """The output has the requested shape, in which 0 copies an axis and -1 takes what is left."""
    before = proved.sizes[node.inputs[0]]
    dims = proved.operand(node, 1)
    if not node.attrs.get("allowzero"):
        dims = [before[axis] if dim == 0 else dim for axis, dim in enumerate(dims)]
    if -1 in dims:
        others = [dim for dim in dims if dim != -1]
        dims[dims.index(-1)] = None if None in others else quotient(before, others)
    return dims


def flatten_size(proved: ProvedShapes, node: Node) -> Dims:
    """The output's two axes are the products of the input's axes before `axis`, and from it on."""
    dims = proved.sizes[node.inputs[0]]
    axis = node.attrs.get("axis", 1)
    return [quotient(dims[:axis]), quotient(dims[axis:])]


def expand_size(proved: ProvedShapes, node: Node) -> Dims:
    """The input's shape is broadcast against the requested one."""
    rank = proved.seen.rank(node.outputs[0])
    own = proved.sizes[node.inputs[0]]
    wanted = proved.operand(node, 1)
    return list(map(_expanded, _with_rank(own, rank), _with_rank(wanted, rank)))


def _with_rank(dims: Dims, rank: int) -> Dims:
    return [1] * (rank - len(dims)) + list(dims)


def _expanded(own: Dim | None, wanted: Dim | None) -> Dim | None:
    if wanted in (1, own) or (isinstance(own, int) and own > 1):
        return own
    if own == 1 or isinstance(wanted, int):
        return wanted
    return None


def range_size(proved: ProvedShapes, node: Node) -> Dims:
    """A Range that counts from 0 up to a symbolic size has that length."""
    start, end, step = (proved.operand(node, index)[0] for index in range(3))
    return [end if start == 0 and step == 1 and isinstance(end, SymbolicSize) else None]


def constant_of_shape_size(proved: ProvedShapes, node: Node) -> Dims:
    """The input's entries are the output's shape."""
    return proved.operand(node, 0)


def attention_size(proved: ProvedShapes, node: Node) -> Dims:
    """The output is `[batch, tokens, width]` like the queries. Its width is fixed if the inputs' widths are."""
    is_fixed = all(isinstance(proved.sizes[name][-1], int) for name in node.inputs[:3] if name)
    width = proved.seen.shape[node.outputs[0]][-1] if is_fixed else None
    return [*proved.sizes[node.inputs[0]][:2], width]


def embed_norm_size(proved: ProvedShapes, node: Node) -> Dims:
    """EmbedLayerNormalization gives one row of its word table for each id."""
    return [*proved.sizes[node.inputs[0]], proved.sizes[node.inputs[2]][-1]]
