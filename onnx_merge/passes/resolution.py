"""Runs a CNN on a smaller picture, by a Resize inside the graph. `graph/pictures/` finds where, and makes the edit."""

from collections.abc import Collection
from dataclasses import replace
from math import ceil, prod

import numpy as np

from ..arrays import Array
from ..costs.describe import LINEAR_RESIZE
from ..costs.latency import Latency
from ..costs.offers import Added, Offer
from ..costs.operations import Elementwise
from ..graph.core.net import Net, Node
from ..graph.layers.layer import Layer
from ..graph.ops.pictures import Pair
from ..graph.pictures.region import PICTURE_RANK, Region
from ..graph.pictures.shrinking import LEAST_OPSET, restore_names, shrink
from ..graph.units.groups import Structure
from ..graph.units.student import Action, Student
from ..progress import track
from ..recovery.factors import second_taps
from ..recovery.teacher import TeacherStats
from .move import Move
from .scaling import Change, measured_losses

MOVE = "resolution"
# Stored plans name the heights that these two give, so none may be taken away.
MOST_STEPS = 16  # between no height and the whole, since the loss at each is measured
LEAST_SHARE = 0.35  # of the height, which leaves an eighth of the work


class Resolution(Move):
    """Has one offer if the model starts with a 2-D Conv: the heights of the picture, and last its own."""

    name = MOVE
    needs_refit = False

    def __init__(
        self,
        structure: Structure,
        judged: Collection[str],
        alive: Array,
        protected: Collection[Layer],
        latency: Latency,
        any_speed: bool = False,
    ) -> None:
        """The `judged` values keep their size. Unless `any_speed`, only heights that save time are offered."""
        self.offers = []
        self._structure = structure
        self._region = Region(structure, judged)
        self._teachers: dict[int, TeacherStats] = {}  # by height
        if not self._region.pictures:
            return
        obstacle = self._obstacle(protected)
        heights = [] if obstacle else self._heights()
        if heights and not any_speed:
            heights = np.array(heights)[latency.saves_time(self._offer(heights), alive)].tolist()
        self.offers = [self._offer(heights)]
        if heights:
            self.notes = [f"its picture of {_pixels(self._region.sides)} can be shrunk"]
        else:
            self.notes = [f"the picture is not shrunk, since {obstacle or 'no smaller size would save time'}"]

    def _obstacle(self, protected: Collection[Layer]) -> str | None:
        net = self._structure.net
        region = self._region
        if net.opset < LEAST_OPSET:
            return f"that needs opset {LEAST_OPSET}, and the model has {net.opset}"
        if any(layer.key in region.nodes for layer in protected):
            return "--keep or --layer names a layer that reads it"
        if any(name in region.pictures for node in net.nodes.values() for name in node.captures):
            return "a subgraph reads it"
        return None

    def _heights(self) -> list[int]:
        """Return the smaller heights in ascending order. Multiples of the total stride lose least for their work."""
        region = self._region
        height, width = region.sides
        stride, _ = region.strides
        least_height, least_width = region.least_sides
        step = stride * ceil(height / MOST_STEPS / stride)
        heights = [each for each in range(step, height, step) if each >= max(least_height, LEAST_SHARE * height)]
        return [each for each in heights if least_width <= self._sides(each)[1] <= width]

    def _sides(self, height: int) -> Pair:
        """Return a height with the multiple of the stride that comes nearest to the picture's proportions."""
        usual_height, usual_width = self._region.sides
        _, stride = self._region.strides
        return height, stride * int(usual_width * height / usual_height / stride + 0.5)

    def _offer(self, heights: list[int]) -> Offer:
        """Each height leaves a share of the region's work, and adds a Resize at each way into it and out of it."""
        structure = self._structure
        region = self._region
        sizes = np.array([*heights, region.sides[0]])
        if not heights:
            return Offer(sizes)
        options = [self._sides(height) for height in heights]
        work_left = {
            key: np.array([*(self._share(node, sides) for sides in options), 1.0])
            for key, node in structure.net.nodes.items()
        }

        is_shrunk = sizes < region.sides[0]
        pixels_left = np.array([*map(prod, options), 0]) / prod(region.sides)
        written = [pixels_left * prod(structure.seen.shape[name]) for name in region.entries]
        written += [np.full(len(sizes), prod(structure.seen.shape[name])) for name in region.exits]
        added = [Added(Elementwise(op=LINEAR_RESIZE, outputs=elements), is_shrunk) for elements in written]
        rewritten = sum(structure.net.nodes[key].op == "Resize" for key in region.nodes)
        scales = PICTURE_RANK * (len(written) + rewritten)  # which are floats, and so count as parameters
        return Offer(sizes, work_left=work_left, added=added, weights_added=scales * is_shrunk)

    def _share(self, node: Node, sides: Pair) -> float:
        """Return the share of a node's work that is left where the picture has these `sides`."""
        region = self._region
        if node.key not in region.nodes:
            return 1.0

        def shares(name: str) -> Array:
            picture = region.pictures.get(name)
            if picture is None:
                return np.divide(sides, region.sides) if name in region.entries else np.ones(2)
            return np.divide(picture.sides(sides), picture.sides(region.sides))

        read = shares(node.inputs[0])
        written = shares(node.outputs[0])
        is_pooled = node.outputs[0] not in region.pictures and node.op != "Resize"
        if is_pooled or node.op == "ConvTranspose":
            return float(read.prod())
        layer = self._structure.layers.get(node.key)
        if layer and second_taps(layer) > 1:  # the first of its two factors would write rows as long as its input's
            return float(written[0] * max(read[1], written[1]))
        return float(written.prod())

    def predict(self, stats: TeacherStats) -> list[Change]:
        """No refit can bring the lost detail back, so the loss at each height is measured."""
        for offer in self.offers:
            mildest_first = offer.sizes[-2::-1].tolist()
            nets = (self._finished(self._shrunk(stats.net, height)) for height in track("Shrinking", mildest_first))
            offer.loss = np.append(measured_losses(stats, nets)[::-1], 0)
        return []

    def teacher(self, stats: TeacherStats, sizes: Array) -> TeacherStats:
        height = self._chosen(sizes)
        if height and height not in self._teachers:
            self._teachers[height] = stats.of(self._shrunk(stats.net, height))
        return self._teachers[height] if height else stats

    def rewrite(self, student: Student, sizes: Array, teacher: TeacherStats) -> None:
        height = self._chosen(sizes)
        if height:
            student.net = self._shrunk(student.net, height)
            student.shrunk = set(self._region.pictures)

    def reshape(self, student: Student, sizes: Array) -> None:
        height = self._chosen(sizes)
        if not height:
            return
        student.net, names = restore_names(student.net, self._region)
        student.teacher = self._finished(self._shrunk(self._structure.net, height))
        for key, layer in student.layers.items():
            if layer.output in names:
                student.layers[key] = replace(layer, output=names[layer.output])
        detail = f"from {_pixels(self._region.sides)} to {_pixels(self._sides(height))}"
        student.actions.append(Action(self.name, "before the first Conv", detail))

    def _chosen(self, sizes: Array) -> int | None:
        """Return the height that was chosen, or None if the picture stays as it is."""
        return int(sizes[0]) if len(sizes) and sizes[0] < self._region.sides[0] else None

    def _shrunk(self, net: Net, height: int) -> Net:
        return shrink(net, self._structure.seen, self._region, self._sides(height))

    def _finished(self, net: Net) -> Net:
        return restore_names(net, self._region)[0]


def _pixels(sides: Pair) -> str:
    height, width = sides
    return f"{width} x {height} pixels"
