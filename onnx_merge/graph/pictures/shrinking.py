"""Edits a net so that a region of it runs on a smaller picture, while all other nodes see the sizes that they did.

This takes two steps. After `shrink`, each value of the region has its own name still, so that a layer's input and
output can be fetched as ever. `restore_names` then gives the outputs and the judged values their usual size again.
"""

import copy
from collections.abc import Callable

import numpy as np
from onnx import helper

from ..core.builder import Builder
from ..core.names import renamed
from ..core.net import Net, Node
from ..ops.pictures import CHANNELS_FIRST, Pair, is_whole_pool, whole_multiples
from ..rewrites.fusion import original_output
from ..shapes.observed import Observed
from .region import PICTURE_RANK, Picture, Region

LEAST_OPSET = 11  # before it, a Resize shifts the picture by a part of a pixel, or cannot shrink it
_NO_VALUES = np.zeros(0, np.float32)  # for an input of Resize that opset 11 requires, though it is not used


def shrink(net: Net, seen: Observed, region: Region, sides: Pair) -> Net:
    """Return a copy of a net in which the region takes a picture of these `sides`, for one of the observed size.

    `net` is the observed net with any edits that keep its values' names. A picture of another size is shrunk by the
    same share, to a multiple of the region's strides.
    """
    net = net.copy()
    _Shrinker(net, seen, region, sides).run()
    return net


def restore_names(net: Net, region: Region) -> tuple[Net, dict[str, str]]:
    """Return a copy of a shrunk net in which the region's `fixed` names belong to the enlarged values.

    Also returns the new name of each value that had such a name.
    """
    net = net.copy()
    users = net.users()
    small = {name: net.fresh_name(f"{name}_shrunk") for name in region.fixed}
    enlarged = {}
    for name in region.fixed:
        (resize,) = (user for user in users[name] if user.op == "Resize" and user.key >= net.first_added)
        enlarged[resize.outputs[0]] = name
    names = small | enlarged
    for node in list(net.nodes.values()):
        if not names.keys().isdisjoint((*node.inputs, *node.outputs)):
            net.set_node(node.key, renamed(node.proto, names))
    return net, small


class _Shrinker:
    """Makes the edits of `shrink`, in place."""

    def __init__(self, net: Net, seen: Observed, region: Region, sides: Pair) -> None:
        self._net = net
        self._seen = seen
        self._region = region
        self._sides = sides
        self._users = net.users()
        self._builder = Builder(net.opset, net.fresh_stem("resolution"))

    def run(self) -> None:
        net = self._net
        region = self._region
        for name in region.entries:
            self._redirect(name, self._shrunk(name), lambda user: user.key in region.nodes)
        for name in region.exits:
            self._redirect(name, self._enlarged(name), lambda user: user.key not in region.nodes and user.op != "Shape")
        for name in region.pictures:
            for user in self._users.get(name, ()):
                if user.op == "Shape":
                    self._report_usual_shape(user, name)
        for key in sorted(region.nodes):
            self._free_of_fixed_sizes(net.nodes[key])

        net.absorb(self._builder.nodes, self._builder.constants)
        net.drop_declared_shapes(region.pictures)
        # A fused op is written in its parts where a Resize now comes between them.
        parted = {original_output(name) for name in region.exits}
        net.fused = {output: node for output, node in net.fused.items() if output not in parted}

    def _redirect(self, name: str, other: str, is_chosen: Callable[[Node], bool]) -> None:
        """Have some readers of a value read another in its place."""
        for user in filter(is_chosen, self._users.get(name, ())):
            self._net.set_node(user.key, renamed(self._net.nodes[user.key].proto, {name: other}))

    def _shrunk(self, name: str) -> str:
        region = self._region
        if not region.is_dynamic:
            return self._resized_by_scales(name, CHANNELS_FIRST, region.sides, self._sides)
        b = self._builder
        # The nearest count of strides is (2 · side · small + usual · stride) // (2 · usual · stride).
        usual = np.array(region.sides) * region.strides
        numerator = b.Add(b.Mul(self._usual_sides(Picture(CHANNELS_FIRST)), 2 * np.array(self._sides)), usual)
        sides = b.Mul(b.Div(numerator, 2 * usual), region.strides)
        sides = b.Where(b.Less(sides, region.least_sides), region.least_sides, sides)
        return b.Resize(name, _NO_VALUES, _NO_VALUES, self._shape_with(name, CHANNELS_FIRST, sides), mode="linear")

    def _enlarged(self, name: str) -> str:
        region = self._region
        picture = region.pictures[name]
        if not region.is_dynamic:
            return self._resized_by_scales(name, picture.axes, picture.sides(self._sides), picture.sides(region.sides))
        shape = self._shape_with(name, picture.axes, self._usual_sides(picture))
        return self._builder.Resize(name, _NO_VALUES, _NO_VALUES, shape, mode="linear")

    def _resized_by_scales(self, name: str, axes: Pair, old: Pair, new: Pair) -> str:
        """Constant scales let onnxruntime infer all later shapes, which some of its fusions need."""
        scales = np.ones(PICTURE_RANK, np.float32)
        # The new length is rounded down, so a scale must not be the least bit too small.
        scales[list(axes)] = np.nextafter(np.divide(new, old, dtype=np.float32), np.float32(np.inf))
        return self._builder.Resize(name, _NO_VALUES, scales, mode="linear")

    def _usual_sides(self, picture: Picture) -> str:
        """Return a vector with the height and the width that a picture has in the original, at the input's size."""
        b = self._builder
        region = self._region
        if not region.is_dynamic:
            return b.constant(picture.sides(region.sides))
        sides = b.Gather(b.Shape(region.entries[0]), CHANNELS_FIRST)
        for down, across in picture.path:
            if (down.times, across.times) != (1, 1):
                sides = b.Mul(sides, [down.times, across.times])
            if down.plus or across.plus:
                sides = b.Add(sides, [down.plus, across.plus])
            if (down.over, across.over) != (1, 1):
                sides = b.Div(sides, [down.over, across.over])
        return sides

    def _shape_with(self, name: str, axes: Pair, sides: str) -> str:
        """Return the shape of a value, with other `sides`."""
        b = self._builder
        return b.Gather(b.Concat(b.Shape(name), sides, axis=0), _places(axes))

    def _report_usual_shape(self, node: Node, name: str) -> None:
        """Have a Shape node give what it gives in the original."""
        b = self._builder
        picture = self._region.pictures[name]
        both = b.Concat(b.Shape(name), self._usual_sides(picture), axis=0)
        places = _places(picture.axes)[node.attrs.get("start", 0) : node.attrs.get("end")]
        self._net.set_node(node.key, helper.make_node("Gather", [both, b.constant(places)], node.outputs))

    def _free_of_fixed_sizes(self, node: Node) -> None:
        """Rewrite a node of the region that states the size of its picture."""
        b = self._builder
        if node.op == "Resize" and node.input(3) and node.outputs[0] in self._region.pictures:
            proto = copy.deepcopy(node.proto)
            scales = np.array(whole_multiples(self._seen, node), np.float32)
            proto.input[1:] = [b.constant(_NO_VALUES), b.constant(scales)]
            self._net.set_node(node.key, proto)
        elif is_whole_pool(self._seen, node):
            self._net.set_node(
                node.key, helper.make_node(f"Global{node.op}", node.inputs, node.outputs, node.proto.name)
            )


def _places(axes: Pair) -> list[int]:
    """Return where each entry of a picture's shape lies in a vector of its old shape and then its new sides."""
    return [PICTURE_RANK + axes.index(axis) if axis in axes else axis for axis in range(PICTURE_RANK)]
