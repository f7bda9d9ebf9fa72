"""Finds the values at which a model's outputs are judged.

A graph output is often a poor place for that. It may join values of unlike scales, such as boxes and scores, or hold
probabilities or decisions, which hide how far the scores behind them moved. So each output is followed back to the
*parts* that the graph joined, and to before its last Softmax or Sigmoid.
"""

from dataclasses import dataclass, replace
from math import prod

from ..graph.core.net import Node
from ..graph.core.protos import RANDOM_OPS
from ..graph.layers.entry import MOST_CATEGORIES, table_size
from ..graph.layers.kernels import kernel_of
from ..graph.layers.readers import embeddings
from ..graph.ops import Trait, op_types
from ..graph.units.groups import Structure
from ..graph.units.tracer import varying

_CLASSIFYING = op_types(Trait.CLASSIFIES)
# Ops whose input is judged in the place of their result.
_DECIDING = _CLASSIFYING | RANDOM_OPS | {"ArgMin", "TopK", "NonMaxSuppression", "NonZero"}
# Ops that rearrange values and keep their meaning, as a Resize does too where it interpolates.
_MOVING = op_types(Trait.COPIES | Trait.REGROUPS | Trait.TRANSPOSES) | {"Resize"}
# Ops that turn a layer's results into outputs, such as a detector's boxes.
_DECODING = _MOVING | op_types(Trait.PICKS) | {"Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Clip"}
# Ops that probabilities may pass on their way to a threshold.
_CARRYING = _MOVING | op_types(Trait.PICKS) | {"Concat", "GatherND", "GatherElements", "Mul", "ReduceMax", "TopK"}
_COMPARING = op_types(Trait.COMPARES)
_POOLING = {"GlobalAveragePool", "GlobalMaxPool", "ReduceMean"}
# Ops after which a layer's results may still be class scores.
_KEEPING_SCORES = _MOVING | _POOLING | {"Relu"}

NMS_SCORE_THRESHOLD = 4  # the position of that input of NonMaxSuppression


@dataclass(frozen=True)
class Part:
    """One value of the graph that is judged.

    Its *channels* lie along `axis`: the classes, or the columns of a regressor. Each place along its other axes is a
    *cell*: an anchor, a pixel or a token. A classifier has one cell for each sample.

    Attributes:
        name: The value's name in the graph.
        axis: The axis of the channels.
        link: "Softmax" or "Sigmoid", if the values are scores that this function turns into probabilities.
        centred: Whether a shift of all the channels means nothing, as before a Softmax or in a vocabulary's logits.
        cells: How many cells the sample had that the net was observed on.
        dynamic: The axes after the first whose size follows the input's.
        raw: Whether the values are a layer's own results, and so may be scores though the graph does not say so.
        vocabulary: Whether the channels are the tokens of an embedding table.
        squashed: Whether the values are already the probabilities, since the scores before the link are out of reach.
        hedged: Whether the link is uncertain, so that the values are judged as plain numbers too.
        threshold: The probability that the graph itself compares the scores with, if it does.
    """

    name: str
    axis: int = -1
    link: str | None = None
    centred: bool = False
    cells: int = 1
    dynamic: frozenset[int] = frozenset()
    raw: bool = False
    vocabulary: bool = False
    squashed: bool = False
    hedged: bool = False
    threshold: float | None = None

    @property
    def decides(self) -> bool:
        """Whether the part's answers are classes or tags. Those of a hedged Sigmoid are taken as numbers."""
        return self.link == "Softmax" or (self.link == "Sigmoid" and not self.hedged)


def find_parts(structure: Structure) -> list[Part]:
    """Return the parts of a model's outputs."""
    return _GraphTail(structure).parts()


def describe_ends(structure: Structure, names: list[str]) -> list[Part]:
    """Return parts for some values after the last layers, as the nodes around them show them."""
    tail = _GraphTail(structure)
    return [tail.describe(name) for name in names]


def describe_values(structure: Structure, names: list[str]) -> list[Part]:
    """Return parts for some inner values, which are taken as plain numbers."""
    return [replace(part, link=None, centred=False) for part in describe_ends(structure, names)]


def last_features(structure: Structure, parts: list[Part]) -> list[str]:
    """Return the names of the feature maps that are pooled last, before each part that has one cell for a sample."""
    pooled = [_last_pooled(structure, part) for part in parts if part.cells == 1]
    return [name for name in dict.fromkeys(pooled) if name is not None and name in structure.net.producer]


def _last_pooled(structure: Structure, part: Part) -> str | None:
    """Return the input of the last pooling before a part, or None if a later layer still works on many cells."""
    trunk = [
        node for node in structure.net.upstream([part.name]) if node.key in structure.layers or node.op in _POOLING
    ]
    for node in reversed(trunk):
        input_size = prod(structure.seen.shape[node.inputs[0]])
        output_size = prod(structure.seen.shape[node.outputs[0]])
        layer = structure.layers.get(node.key)
        if layer:
            if output_size > layer.units:
                return None
        elif input_size > output_size:
            return node.inputs[0]
    return None


class _GraphTail:
    """Reads the tail of a graph: the nodes that no layer comes after."""

    def __init__(self, structure: Structure) -> None:
        layers = structure.layers.values()
        self._net = structure.net
        self._seen = structure.seen
        self._users = structure.trace.users
        self._unit_labels = structure.trace.labels
        self._layer_outputs = {layer.output for layer in layers}
        self._before_layers = {node.key for node in self._net.upstream(layer.input for layer in layers)}
        self._vocabulary_size = max(table_size(structure, value.name) or 0 for value in self._net.inputs)

        # The values that depend on weights. `_ends` adds those that are computed from them.
        self._learned = set(self._layer_outputs)
        for node in self._net.nodes.values():
            if kernel_of(self._net, self._seen, node):
                self._learned.add(node.outputs[0])
        self._learned.update(table.output for table in embeddings(structure))

    def parts(self) -> list[Part]:
        """Return the parts of all the outputs."""
        names = [piece for end in self._ends() for piece in self._split(end)]
        return [self.describe(name) for name in dict.fromkeys(names)]

    def describe(self, name: str) -> Part:
        """Return the part for one value, from its shape and the nodes around it."""
        shape = self._seen.shape[name] or (1,)
        axis = self._channel_axis(name)
        classifier = self._classifier(name)
        has_softmax = False
        if classifier is not None and "Softmax" in classifier.op:
            has_softmax = True
            axis = self._softmax_axis(classifier, shape, axis)

        link = None
        if any(self._is_final_sigmoid(user) for user in self._users.get(name, ())):
            link = "Sigmoid"
        elif classifier is not None and shape[axis] > 1:
            link = "Softmax"

        return Part(
            name=name,
            axis=axis,
            link=link,
            centred=has_softmax and link == "Softmax",
            cells=prod(shape) // max(shape[axis], 1),
            dynamic=frozenset(self._seen.dynamic[name] - {0}),
            raw=self._is_layer_result(name),
            vocabulary=len(shape) == 3 and shape[axis] == self._vocabulary_size > MOST_CATEGORIES,
            threshold=self._threshold(name) if link else None,
        )

    def _ends(self) -> list[str]:
        """Return the last floats that depend on weights: graph outputs, and what the tail's decisions are made from."""
        decided: set[str] = set()  # the results of decisions, and all that is computed from them
        decided_from: list[str] = []
        for node in self._net.upstream(self._net.outputs):
            if node.op in op_types(Trait.READS_SHAPE) or self._learned.isdisjoint(node.reads):
                continue
            self._learned.update(node.outputs)
            if node.key in self._before_layers:
                continue
            if self._decides(node) or not decided.isdisjoint(node.reads):
                decided.update(node.outputs)
                decided_from += node.reads
        names = [*decided_from, *self._net.outputs]
        return [name for name in names if name not in decided and self._is_learned_float(name)]

    def _is_learned_float(self, name: str) -> bool:
        return name in self._learned and self._seen.is_float(name)

    def _decides(self, node: Node) -> bool:
        """Tell whether a node makes a decision. Any result that is no float is one, except an activation's mask."""
        if node.op in _DECIDING:
            return True
        gives_floats = any(self._seen.is_float(name) for name in node.outputs)
        is_mask = {user.op for user in self._users.get(node.outputs[0], ())} == {"Where"}
        return not gives_floats and not is_mask

    def _split(self, name: str) -> list[str]:
        """Return the values before the joins and sigmoids that led to `name`, or `name` itself if there are none."""
        node = self._net.source(name)
        if node is None or name in self._layer_outputs or node.key in self._before_layers or self._classifier(name):
            return [name]
        sources = [source for source in dict.fromkeys(node.reads) if self._is_learned_float(source)]
        if self._is_final_sigmoid(node):
            return sources
        joins = node.op in ("Concat", "Mul")
        decodes = node.op in _DECODING and len(sources) <= 1
        if not joins and not decodes:
            return [name]
        pieces = [piece for source in sources for piece in self._split(source)]
        if pieces != sources or self._joins_channels(node, name):
            return pieces
        return [name]

    def _joins_channels(self, node: Node, name: str) -> bool:
        """Tell whether the `node` that writes `name` is a Concat along the channels."""
        return node.op == "Concat" and node.attrs["axis"] % self._seen.rank(name) == self._channel_axis(name)

    def _is_final_sigmoid(self, node: Node) -> bool:
        """Tell whether a node is a Sigmoid that gives probabilities. One that shares its input is an activation's."""
        if node.op != "Sigmoid":
            return False
        readers = [user for user in self._users[node.inputs[0]] if user.op != "Shape"]
        return len(readers) == 1

    def _classifier(self, name: str) -> Node | None:
        """Return the node of the tail that reads a value as class scores, if there is one."""
        for user in self._users.get(name, ()):
            if user.op in _CLASSIFYING and user.key not in self._before_layers:
                return user
        return None

    def _channel_axis(self, name: str) -> int:
        """Return the axis that the layers' units lie along or, where the tracer lost them, the shorter fixed one."""
        shape = self._seen.shape[name]
        long_axes = [axis for axis, size in enumerate(shape) if size > 1]
        if len(long_axes) == 1 and len(shape) != 3:
            return long_axes[0]
        usual_axes = [len(shape) - 1, min(1, len(shape) - 1)]  # channels last, or channels first
        labels = self._unit_labels.get(name)
        if labels is not None:
            for axis in usual_axes:
                if axis in varying(labels):
                    return axis
        if not shape:
            return 0
        return min(usual_axes, key=lambda axis: (axis in self._seen.dynamic[name], shape[axis]))

    def _softmax_axis(self, softmax: Node, shape: tuple[int, ...], otherwise: int) -> int:
        """Return the axis that a Softmax normalises, or `otherwise` if it takes several axes as one."""
        if self._net.opset >= 13:
            return softmax.attrs.get("axis", -1) % len(shape)
        axis = softmax.attrs.get("axis", 1) % len(shape)  # before opset 13, all later axes are flattened into it
        return axis if prod(shape[axis + 1 :]) == 1 else otherwise

    def _is_layer_result(self, name: str) -> bool:
        """Tell whether a value is a layer's output that was at most rearranged, pooled or rectified."""
        while name not in self._layer_outputs:
            node = self._net.source(name)
            if node is None or node.op not in _KEEPING_SCORES:
                return False
            name = node.inputs[0]
        return True

    def _threshold(self, name: str) -> float | None:
        """Return the highest constant probability that the graph compares these scores' probabilities with."""
        thresholds = []
        for limit in self._compared_values(name):
            constant = self._net.held(limit) if self._seen.is_float(limit) else None
            if constant and constant.size == 1:
                thresholds.append(float(constant.read().item()))
        return max((threshold for threshold in thresholds if 0 < threshold < 1), default=None)

    def _compared_values(self, name: str) -> list[str]:
        """Follow the probabilities of some scores towards the outputs, and list the values in their comparisons."""
        waiting = [user.outputs[0] for user in self._users.get(name, ()) if user.op in ("Sigmoid", "Softmax")]
        reached = set(waiting)
        compared: list[str] = []
        while waiting:
            value = waiting.pop()
            for user in self._users.get(value, ()):
                if user.op in _COMPARING:
                    compared += user.inputs
                elif user.op == "NonMaxSuppression" and user.inputs[1] == value:
                    compared.append(user.input(NMS_SCORE_THRESHOLD))
                elif user.op in _CARRYING:
                    waiting += set(user.outputs) - reached
                    reached.update(user.outputs)
        return compared
