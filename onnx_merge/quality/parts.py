"""Finds where a model's outputs are judged: each part that the graph joined, before its last squashing."""

from dataclasses import dataclass, replace
from math import prod

from ..graph.core.net import RANDOM_OPS, Node
from ..graph.layers.entry import table_size
from ..graph.layers.kernels import kernel_of
from ..graph.layers.readers import embeddings
from ..graph.units.groups import Structure
from ..graph.units.tracer import varying

_CLASSIFYING = {"Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ZipMap"}
_DECIDING = _CLASSIFYING | RANDOM_OPS | {"ArgMin", "TopK", "NonMaxSuppression", "NonZero"}
_MOVING = {"Identity", "Dropout", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Resize"}
_DECODING = _MOVING | {"Slice", "Split", "Gather", "Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Clip"}
_CARRYING = _MOVING | {"Slice", "Split", "Concat", "Gather", "GatherND", "GatherElements", "Mul", "ReduceMax", "TopK"}
_COMPARING = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_POOLING = {"GlobalAveragePool", "GlobalMaxPool", "ReduceMean"}


@dataclass(frozen=True)
class Part:
    """A value with channels along `axis`. Each place along its other axes is a cell: an anchor, a pixel, a token."""

    name: str
    axis: int = -1
    link: str | None = None  # Softmax or Sigmoid, where the values are scores that become probabilities so
    centred: bool = False  # a shift of all the channels means nothing
    cells: int = 1  # of the sample that the net was observed on
    dynamic: frozenset[int] = frozenset()  # axes after the first whose size follows the input's
    raw: bool = False  # a layer's units as they are, so perhaps scores though the graph does not say so
    vocabulary: bool = False  # its channels are the tokens of an embedding table
    squashed: bool = False  # the values are the probabilities, since the scores before the `link` are out of reach
    hedged: bool = False  # the `link` may not be what the user reads, so the values are judged as plain numbers too
    threshold: float | None = None  # the probability that the graph itself compares the scores with

    @property
    def decides(self) -> bool:
        """Whether the part's answers are classes or tags. A hedged Sigmoid's are rather numbers."""
        return self.link == "Softmax" or (self.link == "Sigmoid" and not self.hedged)


def find_parts(structure: Structure) -> list[Part]:
    return _Ends(structure).parts()


def describe_ends(structure: Structure, names: list[str]) -> list[Part]:
    """Values after the last layers, as the nodes around them show them."""
    return list(map(_Ends(structure).describe, names))


def describe_values(structure: Structure, names: list[str]) -> list[Part]:
    """Inner values, as plain numbers."""
    return [replace(part, link=None, centred=False) for part in describe_ends(structure, names)]


def last_features(structure: Structure, parts: list[Part]) -> list[str]:
    """What the last pooling before each whole-sample output reads."""
    net, found = structure.net, []
    for part in (part for part in parts if part.cells == 1):
        trunk = [node for node in net.upstream([part.name]) if node.key in structure.layers or node.op in _POOLING]
        for node in reversed(trunk):
            before, after = (prod(structure.seen.shape[name]) for name in (node.inputs[0], node.outputs[0]))
            if layer := structure.layers.get(node.key):
                if after > layer.units:
                    break
            elif before > after:
                found.append(node.inputs[0])
                break
    return [name for name in dict.fromkeys(found) if name in net.producer]


class _Ends:
    """The nodes that follow all layers."""

    def __init__(self, structure: Structure) -> None:
        self.structure, self.net, self.seen = structure, structure.net, structure.seen
        self.users, self.written = structure.trace.users, {layer.output for layer in structure.layers.values()}
        self.early = {node.key for node in self.net.upstream(layer.input for layer in structure.layers.values())}
        weighted = {node.outputs[0] for node in self.net.nodes.values() if kernel_of(self.net, self.seen, node)}
        self.fed = self.written | weighted | {table.output for table in embeddings(structure)}
        self.tokens = max(table_size(structure, value.name) or 0 for value in self.net.inputs)

    def parts(self) -> list[Part]:
        decided: set[str] = set()
        found: list[str] = []
        for node in self.net.upstream(self.net.outputs):
            if node.op in ("Shape", "Size") or self.fed.isdisjoint(node.reads):
                continue
            self.fed.update(node.outputs)
            if node.key not in self.early and (self._decides(node) or not decided.isdisjoint(node.reads)):
                decided.update(node.outputs)
                found += node.reads
        ends = [n for n in (*found, *self.net.outputs) if n in self.fed and n not in decided and self.seen.is_float(n)]
        return [self.describe(name) for name in dict.fromkeys(piece for end in ends for piece in self._split(end))]

    def _decides(self, node: Node) -> bool:
        """A result that is no float is a decision, unless it is a mere mask inside an activation."""
        masks = {user.op for user in self.users.get(node.outputs[0], ())} == {"Where"}
        return node.op in _DECIDING or not (masks or any(map(self.seen.is_float, node.outputs)))

    def _split(self, name: str) -> list[str]:
        """The values before the joins and sigmoids that led to `name`; itself if there are none."""
        node = self.net.source(name)
        if node is None or name in self.written or node.key in self.early or self._classifier(name):
            return [name]
        sources = [source for source in dict.fromkeys(node.reads) if source in self.fed and self.seen.is_float(source)]
        if self._squashes(node):
            return sources
        if node.op not in ("Concat", "Mul") and (node.op not in _DECODING or len(sources) > 1):
            return [name]
        pieces = [piece for source in sources for piece in self._split(source)]
        joined = node.op == "Concat" and node.attrs["axis"] % self.seen.rank(name) == self._channels(name)
        return pieces if joined or pieces != sources else [name]

    def _squashes(self, node: Node) -> bool:
        """A Sigmoid whose input has another reader is part of an activation."""
        return node.op == "Sigmoid" and sum(user.op != "Shape" for user in self.users[node.inputs[0]]) == 1

    def _classifier(self, name: str) -> Node | None:
        return next((u for u in self.users.get(name, ()) if u.op in _CLASSIFYING and u.key not in self.early), None)

    def _channels(self, name: str) -> int:
        """The axis that the layers' units lie along or, where they were lost sight of, the shorter fixed one."""
        shape, labels = self.seen.shape[name], self.structure.trace.labels.get(name)
        ends = [len(shape) - 1, min(1, len(shape) - 1)]
        if len(wide := [axis for axis, size in enumerate(shape) if size > 1]) == 1 and len(shape) != 3:
            return wide[0]
        if labels is not None and (along := [axis for axis in ends if axis in varying(labels)]):
            return along[0]
        return min(ends, key=lambda axis: (axis in self.seen.dynamic[name], shape[axis])) if shape else 0

    def _threshold(self, name: str) -> float | None:
        """The highest constant that the probabilities of these scores are compared with, on their way out."""
        waiting = [user.outputs[0] for user in self.users.get(name, ()) if user.op in ("Sigmoid", "Softmax")]
        reached, limits = set(waiting), list[str]()
        while waiting:
            value = waiting.pop()
            for user in self.users.get(value, ()):
                if user.op in _COMPARING:
                    limits += user.inputs
                elif user.op == "NonMaxSuppression" and user.inputs[1] == value:
                    limits.append(user.input(4))
                elif user.op in _CARRYING:
                    waiting += set(user.outputs) - reached
                    reached.update(user.outputs)
        constants = [self.net.held(limit) for limit in limits if self.seen.is_float(limit)]
        numbers = [float(constant.read().item()) for constant in constants if constant and constant.size == 1]
        return max((number for number in numbers if 0 < number < 1), default=None)

    def describe(self, name: str) -> Part:
        shape, axis, reader = self.seen.shape[name] or (1,), self._channels(name), self._classifier(name)
        centred = reader is not None and "Softmax" in reader.op
        if reader and centred:
            given = reader.attrs.get("axis", 1 if self.net.opset < 13 else -1) % len(shape)
            axis = given if self.net.opset >= 13 or prod(shape[given + 1 :]) == 1 else axis
        link = "Softmax" if reader and shape[axis] > 1 else None
        link = "Sigmoid" if any(map(self._squashes, self.users.get(name, ()))) else link
        value = name
        while (
            value not in self.written and (node := self.net.source(value)) and node.op in {*_MOVING, *_POOLING, "Relu"}
        ):
            value = node.inputs[0]
        return Part(
            name,
            axis,
            link,
            centred and link == "Softmax",
            prod(shape) // max(shape[axis], 1),
            frozenset(self.seen.dynamic[name] - {0}),
            value in self.written,
            len(shape) == 3 and shape[axis] == self.tokens > 16,  # smaller tables hold segments or categories
            threshold=self._threshold(name) if link else None,
        )
