"""Where the model's error is measured: at its outputs, or just before the ops that turn scores into decisions."""

from dataclasses import dataclass
from math import prod

from .entry import table_size
from .groups import Structure
from .net import RANDOM_OPS, Node

_CLASSIFYING = {"Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ZipMap"}
_DECIDING = _CLASSIFYING | RANDOM_OPS | {"ArgMin", "TopK", "NonMaxSuppression", "NonZero"}
LEAST_VOCABULARY = 32  # smaller tables hold segments or categories
_SIZES = {"Shape", "Size"}


@dataclass(frozen=True)
class Tap:
    name: str
    layers: frozenset[int]  # keys of the layers that feed it
    centred: int | None  # the axis of the Softmax that follows
    classes: int | None  # the axis of class scores, if it seems to have one
    vocabulary: bool  # whether the last axis scores the tokens of an embedding table
    dynamic: frozenset[int]  # axes after the first whose size follows the input's


def find_taps(structure: Structure) -> list[Tap]:
    net, seen, users = structure.net, structure.seen, structure.trace.users
    early = {node.key for node in net.upstream(layer.input for layer in structure.layers.values())}
    fed = {layer.output for layer in structure.layers.values()}
    decided: set[str] = set()
    found: dict[str, None] = {}
    for node in net.upstream(net.outputs):
        if node.op in _SIZES or fed.isdisjoint(node.reads):
            continue
        fed.update(node.outputs)
        leaves_floats = (
            not seen.is_float(node.outputs[0]) and not net.constant(node.outputs[0]) and _ends(structure, node)
        )
        if node.key not in early and (node.op in _DECIDING or leaves_floats or not decided.isdisjoint(node.reads)):
            decided.update(node.outputs)
            found |= dict.fromkeys(node.reads)
    taps, tokens = [], max(table_size(structure, value.name) or 0 for value in net.inputs)
    for name in dict.fromkeys([*found, *net.outputs]):
        if name in fed and name not in decided and seen.is_float(name):
            layers = frozenset(node.key for node in net.upstream([name]) if node.key in structure.layers)
            deciders = [user for user in users.get(name, ()) if user.op in _CLASSIFYING]
            dynamic = frozenset(seen.dynamic[name] - {0})
            vocabulary = seen.rank(name) == 3 and seen.shape[name][-1] == tokens >= LEAST_VOCABULARY
            taps.append(Tap(name, layers, *_class_axes(structure, name, deciders), vocabulary, dynamic))
    return taps


def _ends(structure: Structure, node: Node) -> bool:
    """Whether a node's result, which is not a float, is a decision and no mere mask inside an activation."""
    followers = structure.trace.users.get(node.outputs[0], ())
    return not followers or not all(user.op == "Where" for user in followers)


def _class_axes(structure: Structure, name: str, deciders: list[Node]) -> tuple[int | None, int | None]:
    """The axis to centre along, and the axis to compare top-1 along."""
    shape = structure.seen.shape[name]
    wide = [axis for axis, size in enumerate(shape) if size > 1 and (axis > 0 or len(shape) == 1)]
    axis = wide[0] if len(wide) == 1 and wide[0] not in structure.seen.dynamic[name] else None
    softmax = next((node for node in deciders if "Softmax" in node.op), None)
    if softmax and shape:
        old = structure.net.opset < 13
        given = softmax.attrs.get("axis", 1 if old else -1) % len(shape)
        if not old or prod(shape[given + 1 :]) == 1:
            axis = given if shape[given] > 1 else None
        # Top-1 over anchors or pixels is dominated by background, so only whole-sample scores count as classes.
        return axis, axis if len(wide) == 1 else None
    return None, axis
