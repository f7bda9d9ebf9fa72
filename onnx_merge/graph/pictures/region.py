"""Finds the nodes of a net that can work on a smaller picture than the one that the model is given."""

from collections.abc import Collection
from dataclasses import dataclass
from fractions import Fraction
from math import lcm

from ..core.net import Node
from ..ops import is_pointwise, op_of
from ..ops.pictures import CHANNELS_FIRST, ENDS, Pair, Passage, Stretch, any_layout, padded
from ..units.groups import Structure

PICTURE_RANK = 4


@dataclass(frozen=True)
class Picture:
    """A value whose height and width follow those of the picture that enters the region."""

    axes: Pair
    path: tuple[tuple[Stretch, Stretch], ...] = ()  # what the nodes on the way to it do to the height and the width

    def sides(self, entering: Pair) -> Pair:
        """Return its height and width for those of the entering picture. A side is 0 if that picture is too small."""
        height, width = entering
        for down, across in self.path:
            height = down(height)
            width = across(width)
        return height, width

    def stride(self, side: int) -> int:
        """Return the total stride on the way to it: down for `side` 0, and across for 1."""
        ratio = Fraction(1)
        stride = 1
        for stretches in self.path:
            ratio *= Fraction(stretches[side].times, stretches[side].over)
            stride = lcm(stride, ratio.denominator)
        return stride


class Region:
    """The nodes from a net's first Convs on that take a picture of any size.

    It ends wherever the picture is pooled, and at each node that needs the usual size. Such a node is given its input
    enlarged again.

    Attributes:
        entries: The values that enter the region, and are to be shrunk. There are none if the net has no such Conv.
        sides: Their height and width, as observed.
        nodes: The keys of the region's nodes.
        pictures: The values that they compute, if those are smaller for a smaller picture.
        fixed: Those of the pictures that are judged or are outputs, and so must keep their size under their name.
    """

    def __init__(self, structure: Structure, judged: Collection[str]) -> None:
        """The `judged` values are those at which a result is compared with the original."""
        self._net = structure.net
        self._seen = structure.seen
        self._needed_whole = {*judged, *self._net.outputs}
        self.entries = _find_entries(structure)
        self.sides = self.observed_sides(self.entries[0], CHANNELS_FIRST) if self.entries else (0, 0)
        self.nodes: set[int] = set()
        self.pictures: dict[str, Picture] = {}
        self._entering = dict.fromkeys(self.entries, Picture(CHANNELS_FIRST))
        for node in self._net.upstream(self._net.outputs):
            self._follow(node)
        self.fixed = [name for name in self.pictures if name in self._needed_whole]

    @property
    def is_dynamic(self) -> bool:
        """Whether the model takes pictures of other sizes too."""
        return not self._seen.dynamic[self.entries[0]].isdisjoint(CHANNELS_FIRST)

    @property
    def strides(self) -> Pair:
        """The total stride down and across. The region runs on all multiples of it, from `least_sides` up."""
        down, across = (lcm(*(picture.stride(side) for picture in self.pictures.values())) for side in (0, 1))
        return down, across

    @property
    def least_sides(self) -> Pair:
        """The least multiples of the strides at which no picture in the region is empty."""
        sides = list(self.strides)
        for side, stride in enumerate(self.strides):
            while not all(picture.sides((sides[side], sides[side]))[side] for picture in self.pictures.values()):
                sides[side] += stride
        return sides[0], sides[1]

    @property
    def exits(self) -> list[str]:
        """The pictures whose contents are needed at their usual size."""
        outside = [node for node in self._net.nodes.values() if node.key not in self.nodes and node.op != "Shape"]
        needed = {name for node in outside for name in node.reads}.union(self.fixed)
        return [name for name in self.pictures if name in needed]

    def observed_sides(self, name: str, axes: Pair) -> Pair:
        """Return the height and the width that a value had when the net was observed."""
        shape = self._seen.shape[name]
        return shape[axes[0]], shape[axes[1]]

    def _follow(self, node: Node) -> None:
        """Take a node into the region if it reads a picture, and works at any size of that."""
        if not self._seen.shape.keys() >= {*node.reads, *filter(None, node.outputs)}:
            return
        known = self._entering | self.pictures if node.op in ("Conv", "Pad") else self.pictures
        read = {name: known[name] for name in node.reads if name in known}
        if not read or not self._needed_whole.isdisjoint(read) or not self._takes_together(node, read):
            return
        picture = next(iter(read.values()))
        passage = self._passage(node, picture)
        if passage is None:
            return
        outputs = [output for output in node.outputs if output]
        if passage.axes:
            path = picture.path if passage == Passage(passage.axes) else (*picture.path, passage.stretches)
            result = Picture(passage.axes, path)
            if not all(self._agrees_with_run(output, result) for output in outputs):
                return
            self.pictures |= dict.fromkeys(outputs, result)
        self.nodes.add(node.key)

    def _passage(self, node: Node, picture: Picture) -> Passage | None:
        rule = any_layout if is_pointwise(node) else op_of(node).picture
        passage = rule(self._seen, node, picture.axes) if rule else None
        is_told_its_size = node.op == "Resize" and node.input(3)
        if passage and is_told_its_size and node.outputs[0] in self._needed_whole:
            return ENDS  # as it is, it gives the size that is needed
        return passage

    def _agrees_with_run(self, name: str, picture: Picture) -> bool:
        """Whether the rules give the sides that a value was observed to have. One that they miss is not trusted."""
        if self._seen.rank(name) != PICTURE_RANK:
            return False
        return picture.sides(self.sides) == self.observed_sides(name, picture.axes)

    def _takes_together(self, node: Node, read: dict[str, Picture]) -> bool:
        """Whether the pictures that a node reads go on matching each other, and its other inputs, at any size."""
        if node.op != "Concat" and not is_pointwise(node):
            return list(read) == [node.inputs[0]] and node.inputs[0] not in node.inputs[1:]
        first, *others = read.values()
        if not all(_stay_alike(first, other) for other in others):
            return False
        further = [name for name in node.reads if name not in read]
        if node.op == "Concat":
            return not further
        return all(self._is_broadcast(name, first.axes) for name in further)

    def _is_broadcast(self, name: str, axes: Pair) -> bool:
        """Whether a value is the same at all places of a picture with these `axes`."""
        sizes = (1,) * PICTURE_RANK + self._seen.sizes[name]
        return all(sizes[axis - PICTURE_RANK] == 1 for axis in axes)


def _stay_alike(first: Picture, second: Picture) -> bool:
    """Whether two pictures have one size at all multiples of the stride.

    There each side is a linear function of the entering one, so two sizes settle it. They are large, to be valid.
    """
    stride = lcm(*(picture.stride(side) for picture in (first, second) for side in (0, 1)))
    trials = [(count * stride, count * stride) for count in (1000, 1001)]
    return first.axes == second.axes and all(first.sides(sides) == second.sides(sides) for sides in trials)


def _find_entries(structure: Structure) -> list[str]:
    """Return the pictures that 2-D Convs read ahead of every layer, if they always have the size of the first.

    A picture that is padded just for such a Conv enters before its Pad, so that the strides still divide it.
    """
    net = structure.net
    seen = structure.seen
    after_layers: set[str] = set()
    entries: list[str] = []
    for node in net.upstream(net.outputs):
        is_conv = (node.domain, node.op) == ("", "Conv")
        if not after_layers.isdisjoint(node.reads):
            after_layers.update(node.outputs)
        elif is_conv or node.key in structure.layers:
            after_layers.update(node.outputs)
            if is_conv and seen.rank(node.inputs[0]) == PICTURE_RANK and not net.constant(node.inputs[0]):
                entries.append(_before_padding(structure, node.inputs[0]))
    return [name for name in dict.fromkeys(entries) if seen.sizes[name][2:] == seen.sizes[entries[0]][2:]]


def _before_padding(structure: Structure, name: str) -> str:
    source = structure.net.source(name)
    if source and source.op == "Pad" and padded(structure.seen, source, CHANNELS_FIRST):
        return source.inputs[0]
    return name
