"""Counts the detections that a model's own NonMaxSuppression lets out, and how many of them a candidate keeps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from ..graph.core.net import Net, Node
from ..graph.rewrites.recurrence import joined
from ..runtime.engine import Engine
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.samples import Batch
from .judge import Ratio

SAME_OBJECT = 0.5  # the intersection over union from which two boxes count as one, as in PASCAL VOC


@dataclass(frozen=True)
class Found:
    """The detections in one sample."""

    corners: Array  # [detections, 2, 2]: the lower corner and the upper
    classes: Array
    scores: Array


def suppressions(net: Net) -> list[Node]:
    return [node for node in net.upstream(net.outputs) if node.op == "NonMaxSuppression" and not node.domain]


class Detections:
    def __init__(self, engine: Engine, net: Net, batches: Sequence[Batch], threshold: float | None, confident: float):
        """Each of the `batches` is one sample.

        Where the graph has a `threshold`, every detection over it counts, and must stay over it. Otherwise those from
        the `confident` score up count, and must keep half of their score.
        """
        self._engine, self._batches, self._threshold = engine, batches, threshold
        self._least = threshold or confident
        self._names = [node.outputs[0] for node in suppressions(net)]
        self._original = list(self._run(net))

    def lost(self, net: Net) -> Iterator[tuple[str, Ratio, Ratio]]:
        """For each suppression: its name, the share of its detections that are lost, and that share by their scores.

        There are none for a net that has another number of suppressions than the original.
        """
        if len(suppressions(net)) != len(self._names):
            return
        samples = [list(map(self._counts, old, new)) for old, new in zip(self._original, self._run(net))]
        for name, counts in zip(self._names, np.array(samples).transpose(1, 2, 0)):
            yield name, Ratio(*counts[:2]), Ratio(*counts[2:])

    def _counts(self, old: Found, new: Found) -> list[float]:
        counted = old.scores >= self._least
        high_enough = new.scores >= (self._threshold or old.scores[:, None] / 2)
        same = (old.classes[:, None] == new.classes) & (_overlaps(old.corners, new.corners) >= SAME_OBJECT)
        lost = counted & ~(same & high_enough).any(1)
        return [int(lost.sum()), int(counted.sum()), old.scores[lost].sum(), old.scores[counted].sum()]

    def _run(self, net: Net) -> Iterator[list[Found]]:
        nodes = suppressions(net)
        names = [name for node in nodes for name in (*node.inputs[:2], node.outputs[0])]
        for values in LayerwiseRunner(self._engine, joined(net), self._batches, names).fetch(names):
            yield [_found(node, values) for node in nodes]


def _found(node: Node, values: dict[str, Array]) -> Found:
    image, kind, box = values[node.outputs[0]].T
    boxes = values[node.inputs[0]][image, box].reshape(-1, 2, 2).astype(float)
    if node.attrs.get("center_point_box"):
        centres, sizes = boxes[:, 0], boxes[:, 1]
        boxes = np.stack([centres - sizes / 2, centres + sizes / 2], 1)
    scores = values[node.inputs[1]]
    return Found(np.sort(boxes, 1), image * scores.shape[1] + kind, scores[image, kind, box])


def _overlaps(first: Array, second: Array) -> Array:
    """The intersection over union of each pair of boxes; 1 for two that have no area."""
    sides = np.minimum(first[:, None, 1], second[:, 1]) - np.maximum(first[:, None, 0], second[:, 0])
    common = sides.clip(0).prod(-1)
    union = (first[:, 1] - first[:, 0]).prod(-1)[:, None] + (second[:, 1] - second[:, 0]).prod(-1) - common
    return np.divide(common, union, out=np.ones_like(common), where=union > 0)
