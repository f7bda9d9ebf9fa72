"""Ops that change a value's shape, or report it."""

from math import prod

import numpy as np

from ...arrays import Array
from ...settings import SETTINGS
from ..core.builder import Builder
from ..core.net import Node
from ..shapes.sizes import proportional
from ..units.tracer import Editor, Tracer, varying
from .tape import Tape


def reshaped(labels: Array, before: tuple[int, ...], after: tuple[int, ...]) -> tuple[Array, Array] | None:
    """Labels in the new shape, and the place of each within its source. Only axes that meet a unit axis are spread."""
    spread, target, i, j = list(labels.shape), [1] * len(after), 0, 0
    while i < len(before) and j < len(after):
        m, n = i + 1, j + 1
        while (a := prod(before[i:m])) != (b := prod(after[j:n])):
            m, n = (m + 1, n) if a < b else (m, n + 1)
        if prod(labels.shape[i:m]) > 1:
            spread[i:m], target[j:n] = before[i:m], after[j:n]
        i, j = m, n
    if prod(spread) > SETTINGS.memory // 128:  # of int64 labels, in several copies
        return None
    extra = [wide if narrow == 1 else 1 for narrow, wide in zip(labels.shape, spread)]
    result = np.broadcast_to(labels, spread).reshape(target)
    places = np.broadcast_to(np.arange(prod(extra)).reshape(extra), spread).reshape(target)
    for axis in varying(result):
        if (result == result.take([0], axis)).all():
            result, places = result.take([0], axis), places.take([0], axis)
    return result, places


def regroup(t: Tracer, node: Node) -> Array | None:
    """Flatten, Squeeze and Unsqueeze: the same elements in the same order."""
    source, output = node.inputs[0], node.outputs[0]
    before, after = t.seen.shape[source], t.seen.shape[output]
    moved = reshaped(t.labels[source], before, after) if source in t.labels and 0 not in before else None
    if moved is None:
        t.refuse(node, f"{node} spreads its units over too many places")
        return None
    return t.derive(output, [moved[0]], "linear", places=moved[1])


def squeeze(t: Tracer, node: Node) -> None:
    """Without axes, it would also remove a unit axis that narrows to 1. That axis is then put back."""
    source, output = node.inputs[0], node.outputs[0]
    if (axes := t.integers(node, "axes", 1)) is None or (node.input(1) and not axes):
        return t.refuse(node, f"the axes of {node} are computed, or an empty list")
    if (labels := regroup(t, node)) is None or axes:
        return
    dynamic = t.seen.dynamic[source]  # such an axis goes or stays with its size, so count from the end
    for axis in varying(t.labels[source]):
        if dynamic and (max(dynamic) >= axis or t.net.opset < 11):
            t.hold(t.labels[source], axis, f"where {node} puts its units depends on the input's size")

    def edit(e: Editor) -> None:
        if (kept := e.kept(labels)) and kept[1].sum() == 1:
            b = Builder(e.net.opset, e.net.fresh_stem(f"{output}_axis"))
            b.Unsqueeze(e.net.rename_output(node.key), axes=[kept[0] - labels.ndim * bool(dynamic)], outputs=[output])
            e.net.absorb(b.nodes, b.constants)

    t.edits.append(edit)


def reshape(t: Tracer, node: Node) -> None:
    if (labels := regroup(t, node)) is None:
        return
    source, shape, output = t.labels[node.inputs[0]], node.inputs[1], node.outputs[0]
    after, dynamic = t.seen.shape[output], t.seen.dynamic[output]
    if shape not in t.seen.small:
        return t.freeze(labels, f"the shape of {node} depends on the input's values")
    old, new = t.seen.sizes[node.inputs[0]], t.seen.sizes[output]
    for axis in varying(labels):
        if not any(
            proportional(old[:at], new[:axis]) or proportional(old[at + 1 :], new[axis + 1 :]) for at in varying(source)
        ):
            t.hold(labels, axis, f"where {node} puts its units depends on the input's size")
    entries = [t.seen.entry(shape, axis) for axis in range(len(after))]
    copied = {axis for axis, entry in enumerate(entries) if entry == 0}
    for axis in dynamic:
        if -1 in entries and entries[axis] != -1:
            t.hold(labels, axis, f"{node} merges its units with an axis of varying size")
        if axis in copied:
            t.hold(source, axis, f"{node} copies its width to an axis of varying size")

    def edit(e: Editor) -> None:
        if (kept := e.kept(labels)) and (was := e.kept(source)):
            axis, mask = kept
            changes = {was[0]: after[was[0]]} if was[0] in copied else {}
            if entries[axis] != -1:
                changes[axis] = -1 if axis in dynamic else int(mask.sum())
            e.set_entries(node.key, 1, changes)

    t.edits.append(edit)


def transpose(t: Tracer, node: Node) -> None:
    t.derive(node.outputs[0], [t.labels[node.inputs[0]].transpose(node.attrs.get("perm"))], "linear")


def expand(t: Tracer, node: Node) -> None:
    source, shape, output = node.inputs[0], node.inputs[1], node.outputs[0]
    if source not in t.labels or shape not in t.seen.small:
        return t.refuse(node, f"the shape of {node} depends on the input's values")
    rank, labels = t.seen.rank(output), t.labels[source]
    labels = t.derive(output, [labels.reshape((1,) * (rank - labels.ndim) + labels.shape)], "linear")
    offset = rank - len(t.seen.small[shape])

    def edit(e: Editor) -> None:
        if (kept := e.kept(labels)) and (at := kept[0] - offset) >= 0 and t.seen.entry(shape, at) != 1:
            e.set_entries(node.key, 1, {at: 1 if kept[0] in t.seen.dynamic[output] else int(kept[1].sum())})

    t.edits.append(edit)


def shape(t: Tracer, node: Node) -> None:
    """Shape goes on reporting the original width, so that whatever is computed from it stays as it was.

    The rules for Reshape, Expand, Resize, Slice and Split write the new width where one is needed.
    """
    source, output = node.inputs[0], node.outputs[0]
    labels = t.labels[source]
    axes = list(range(labels.ndim))[node.attrs.get("start", 0) : node.attrs.get("end")]
    read = set(axes) if output in t.net.outputs else set()
    for user in t.users.get(output, ()):
        read.update(_picked(t, user, output, axes))
    for axis in read & t.seen.dynamic[source]:
        t.hold(labels, axis, f"{node} reads a width that varies with the input")

    def edit(e: Editor) -> None:
        if (kept := e.kept(labels)) and kept[0] in read:
            e.net.add_after(node.key, np.array([(~kept[1]).sum() * (axis == kept[0]) for axis in axes], np.int64))

    t.edits.append(edit)


def _picked(t: Tracer, user: Node, vector: str, axes: list[int]) -> list[int]:
    """The entries of a shape vector that one of its users reads."""
    if user.inputs[:1] == (vector,) and not user.domain:
        if user.op == "Gather" and (indices := t.seen.values(user.inputs[1])):
            return [axes[index] for index in indices]
        if user.op == "Slice" and t.integers(user, "steps", 4, [1]) == [1]:
            starts, ends = t.integers(user, "starts", 1), t.integers(user, "ends", 2)
            if starts and ends:
                return axes[starts[0] : ends[0]]
    return axes


def reshape_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    return t.reshaped(g, *t.shape[node.inputs[0]])


def transpose_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    order = node.attrs.get("perm", range(len(t.shape[node.inputs[0]]))[::-1])
    return t.Transpose(g, perm=np.argsort(order).tolist())


def depth_to_space_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    (batch, channels, height, width), block = t.shape[node.inputs[0]], node.attrs["blocksize"]
    g = t.reshaped(g, batch, channels // block**2, height, block, width, block)
    order = [0, 1, 3, 5, 2, 4] if node.attrs.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return t.reshaped(t.Transpose(g, perm=order), batch, channels, height, width)


def space_to_depth_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    return t.DepthToSpace(g, **node.attrs)


def tile_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    before, after = t.shape[node.inputs[0]], t.shape[node.outputs[0]]
    g = t.reshaped(g, *(size for old, new in zip(before, after) for size in (new // max(old, 1), old)))
    return t.ReduceSum(g, axes=list(range(0, 2 * len(before), 2)), keepdims=0)
