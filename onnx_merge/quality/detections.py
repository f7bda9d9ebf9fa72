"""Counts the detections that a model's own NonMaxSuppression lets out, and how many of them a candidate keeps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..arrays import Array
from ..graph.core.net import Net, Node
from ..graph.rewrites.recurrence import joined
from ..runtime.engine import Engine
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.samples import Batch
from .distance import Ratio

SAME_OBJECT = 0.5  # the intersection over union from which two boxes count as one, as in PASCAL VOC


@dataclass(frozen=True)
class _DetectedBoxes:
    """What one NonMaxSuppression lets out for one sample."""

    corners: Array  # [detections, 2, 2]: the lower corner and the upper
    classes: Array  # [detections]; if the sample has several images, each has class numbers of its own
    scores: Array  # [detections]


class _DetectionCounts(NamedTuple):
    """The original's detections in one sample, and those that a candidate loses: by number, and by summed score."""

    lost: int
    total: int
    lost_score: float
    total_score: float


def suppressions(net: Net) -> list[Node]:
    """Return the NonMaxSuppression nodes that the outputs depend on."""
    return [node for node in net.upstream(net.outputs) if node.op == "NonMaxSuppression" and not node.domain]


class Detections:
    """The original's detections on some samples, kept to compare candidates with."""

    def __init__(
        self, engine: Engine, net: Net, batches: Sequence[Batch], threshold: float | None, confident: float
    ) -> None:
        """Run the original `net` on the `batches`, each of which is one sample.

        Where the graph has a `threshold`, every detection over it counts, and must stay over it. Otherwise those from
        the `confident` score up count, and must keep half of their score.
        """
        self._engine = engine
        self._batches = batches
        self._threshold = threshold
        self._least_score = threshold or confident
        self._names = [node.outputs[0] for node in suppressions(net)]
        self._original = list(self._run(net))

    def lost(self, net: Net) -> Iterator[tuple[str, Ratio, Ratio]]:
        """Yield each suppression's name, the share of its detections that `net` loses, and that share by score.

        Nothing is yielded for a net that has another number of suppressions than the original.
        """
        if len(suppressions(net)) != len(self._names):
            return
        counts = []  # [samples, suppressions, fields of _DetectionCounts]
        for old_sample, new_sample in zip(self._original, self._run(net)):
            counts.append([self._count(old, new) for old, new in zip(old_sample, new_sample)])
        for name, fields in zip(self._names, np.array(counts).transpose(1, 2, 0)):
            lost, total, lost_score, total_score = fields
            yield name, Ratio(lost, total), Ratio(lost_score, total_score)

    def _count(self, old: _DetectedBoxes, new: _DetectedBoxes) -> _DetectionCounts:
        """Count one sample. A detection is kept if a new one has its class, its place and a high enough score."""
        is_counted = old.scores >= self._least_score
        # These masks broadcast to [old detections, new detections].
        has_class = old.classes[:, None] == new.classes
        has_place = _intersection_over_union(old.corners, new.corners) >= SAME_OBJECT
        has_score = new.scores >= (self._threshold or old.scores[:, None] / 2)
        is_lost = is_counted & ~(has_class & has_place & has_score).any(1)
        return _DetectionCounts(
            lost=int(is_lost.sum()),
            total=int(is_counted.sum()),
            lost_score=old.scores[is_lost].sum(),
            total_score=old.scores[is_counted].sum(),
        )

    def _run(self, net: Net) -> Iterator[list[_DetectedBoxes]]:
        """Yield, for each sample, what each suppression of `net` lets out."""
        nodes = suppressions(net)
        names = []
        for node in nodes:
            boxes, scores = node.inputs[:2]
            names += [boxes, scores, node.outputs[0]]
        for values in LayerwiseRunner(self._engine, joined(net), self._batches, names).fetch(names):
            yield [_selected_boxes(node, values) for node in nodes]


def _selected_boxes(node: Node, values: dict[str, Array]) -> _DetectedBoxes:
    """Look up the boxes and scores at the indices that a NonMaxSuppression gives."""
    image, class_index, box = values[node.outputs[0]].T
    boxes = values[node.inputs[0]][image, box].reshape(-1, 2, 2).astype(float)
    if node.attrs.get("center_point_box"):
        centres = boxes[:, 0]
        sizes = boxes[:, 1]
        boxes = np.stack([centres - sizes / 2, centres + sizes / 2], axis=1)
    scores = values[node.inputs[1]]  # [images, classes, boxes]
    return _DetectedBoxes(
        corners=np.sort(boxes, axis=1),
        classes=image * scores.shape[1] + class_index,
        scores=scores[image, class_index, box],
    )


def _intersection_over_union(first: Array, second: Array) -> Array:
    """Compare corners `[m, 2, 2]` with corners `[n, 2, 2]`, and return `[m, n]`. Two boxes without area give 1."""
    lower = np.maximum(first[:, None, 0], second[:, 0])
    upper = np.minimum(first[:, None, 1], second[:, 1])
    intersection = (upper - lower).clip(0).prod(-1)
    union = _areas(first)[:, None] + _areas(second) - intersection
    return np.divide(intersection, union, out=np.ones_like(intersection), where=union > 0)


def _areas(corners: Array) -> Array:
    return (corners[:, 1] - corners[:, 0]).prod(-1)
