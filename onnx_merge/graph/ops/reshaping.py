"""Ops that change a value's shape, or report it."""

from math import prod
from typing import NamedTuple

import numpy as np

from ...arrays import Array
from ...settings import SETTINGS
from ..core.builder import Builder
from ..core.net import Node
from ..shapes.sizes import proportional
from ..units.tracer import Editor, Tracer, varying
from .elementwise import with_rank
from .tape import Shape, Tape

_BYTES_PER_LABEL = 128  # labels are int64, and held in several copies


class ReshapedLabels(NamedTuple):
    """Labels in a new shape. `places` tells apart the entries that come from one label at different positions."""

    labels: Array
    places: Array


def reshape_labels(labels: Array, before: Shape, after: Shape) -> ReshapedLabels | None:
    """Follow the labels of a value of shape `before` into the shape `after`. Returns None if they grow too many.

    Labels have length 1 along the axes where they do not vary. Only those axes are spread to their full length that the
    reshape merges with a unit axis.
    """
    spread = list(labels.shape)
    target = [1] * len(after)
    for old, new in _matching_axes(before, after):
        if prod(labels.shape[old]) > 1:
            spread[old] = before[old]
            target[new] = after[new]
    if prod(spread) > SETTINGS.memory // _BYTES_PER_LABEL:
        return None

    added = [full if own == 1 else 1 for own, full in zip(labels.shape, spread)]
    result = np.broadcast_to(labels, spread).reshape(target)
    places = np.broadcast_to(np.arange(prod(added)).reshape(added), spread).reshape(target)
    for axis in varying(result):
        if (result == result.take([0], axis)).all():
            result = result.take([0], axis)
            places = places.take([0], axis)
    return ReshapedLabels(result, places)


def _matching_axes(before: Shape, after: Shape) -> list[tuple[slice, slice]]:
    """Cut two shapes of the same elements into the shortest runs of axes whose products are equal."""
    runs = []
    old_start = 0
    new_start = 0
    while old_start < len(before) and new_start < len(after):
        old_end = old_start + 1
        new_end = new_start + 1
        while excess := prod(before[old_start:old_end]) - prod(after[new_start:new_end]):
            if excess < 0:
                old_end += 1
            else:
                new_end += 1
        runs.append((slice(old_start, old_end), slice(new_start, new_end)))
        old_start = old_end
        new_start = new_end
    return runs


def regroup_units(tracer: Tracer, node: Node) -> Array | None:
    """Pass units through an op that regroups. Returns the output's labels, or None if it gets none."""
    source = node.inputs[0]
    output = node.outputs[0]
    before = tracer.seen.shape[source]
    moved = None
    if source in tracer.labels and 0 not in before:
        moved = reshape_labels(tracer.labels[source], before, tracer.seen.shape[output])
    if moved is None:
        tracer.refuse(node, f"{node} spreads its units over too many places")
        return None
    return tracer.derive(output, [moved.labels], "linear", places=moved.places)


def squeeze_units(tracer: Tracer, node: Node) -> None:
    """Pass units through a Squeeze. Without axes it would remove a unit axis that narrows to 1, which is put back."""
    source = node.inputs[0]
    output = node.outputs[0]
    axes = tracer.seen.integers(node, "axes", 1)
    if axes is None or (node.input(1) and not axes):
        tracer.refuse(node, f"the axes of {node} are computed, or an empty list")
        return
    labels = regroup_units(tracer, node)
    if labels is None or axes:
        return

    # A dynamic axis goes or stays with its size. The unit axis must then be counted from the end, which takes opset 11.
    dynamic = tracer.seen.dynamic[source]
    for axis in varying(tracer.labels[source]):
        if dynamic and (max(dynamic) >= axis or tracer.net.opset < 11):
            tracer.hold(tracer.labels[source], axis, f"where {node} puts its units depends on the input's size")

    def edit(editor: Editor) -> None:
        kept = editor.kept(labels)
        if not kept:
            return
        axis, mask = kept
        if mask.sum() == 1:
            net = editor.net
            builder = Builder(net.opset, net.fresh_stem(f"{output}_axis"))
            unit_axis = axis - labels.ndim if dynamic else axis
            builder.Unsqueeze(net.rename_output(node.key), axes=[unit_axis], outputs=[output])
            net.absorb(builder.nodes, builder.constants)

    tracer.edits.append(edit)


def reshape_units(tracer: Tracer, node: Node) -> None:
    """Pass units through a Reshape, and have the new width written into its shape."""
    labels = regroup_units(tracer, node)
    if labels is None:
        return
    seen = tracer.seen
    source = tracer.labels[node.inputs[0]]
    shape = node.inputs[1]
    output = node.outputs[0]
    if shape not in seen.small:
        tracer.freeze(labels, f"the shape of {node} depends on the input's values")
        return

    # A unit axis stays in its place at every size if the axes before it, or those after it, correspond.
    old = seen.sizes[node.inputs[0]]
    new = seen.sizes[output]
    for axis in varying(labels):
        matches_before = any(proportional(old[:at], new[:axis]) for at in varying(source))
        matches_after = any(proportional(old[at + 1 :], new[axis + 1 :]) for at in varying(source))
        if not matches_before and not matches_after:
            tracer.hold(labels, axis, f"where {node} puts its units depends on the input's size")

    entries = [seen.entry(shape, axis) for axis in range(seen.rank(output))]
    copied_axes = {axis for axis, entry in enumerate(entries) if entry == 0}  # a 0 copies the input's length
    for axis in seen.dynamic[output]:
        if -1 in entries and entries[axis] != -1:
            tracer.hold(labels, axis, f"{node} merges its units with an axis of varying size")
        if axis in copied_axes:
            tracer.hold(source, axis, f"{node} copies its width to an axis of varying size")

    def edit(editor: Editor) -> None:
        kept = editor.kept(labels)
        kept_in_source = editor.kept(source) if kept else None
        if not kept or not kept_in_source:
            return
        axis, mask = kept
        source_axis, _ = kept_in_source
        changes = {}
        if source_axis in copied_axes:
            changes[source_axis] = seen.shape[output][source_axis]
        if entries[axis] != -1:
            changes[axis] = -1 if axis in seen.dynamic[output] else int(mask.sum())
        editor.set_entries(node.key, 1, changes)

    tracer.edits.append(edit)


def permutation(node: Node, rank: int) -> list[int]:
    """Return the input axis that each output axis of a Transpose comes from."""
    return list(node.attrs.get("perm", reversed(range(rank))))


def transpose_units(tracer: Tracer, node: Node) -> None:
    """Transpose the labels as the value is transposed."""
    tracer.derive(node.outputs[0], [tracer.labels[node.inputs[0]].transpose(node.attrs.get("perm"))], "linear")


def expand_units(tracer: Tracer, node: Node) -> None:
    """Pass units through an Expand, and have the new width written into its shape wherever that states one."""
    source, shape = node.inputs
    output = node.outputs[0]
    seen = tracer.seen
    if source not in tracer.labels or shape not in seen.small:
        tracer.refuse(node, f"the shape of {node} depends on the input's values")
        return
    labels = tracer.derive(output, [with_rank(tracer.labels[source], seen.rank(output))], "linear")
    first_stated_axis = seen.rank(output) - len(seen.small[shape])

    def edit(editor: Editor) -> None:
        kept = editor.kept(labels)
        if not kept:
            return
        axis, mask = kept
        at = axis - first_stated_axis
        if at >= 0 and seen.entry(shape, at) != 1:
            editor.set_entries(node.key, 1, {at: 1 if axis in seen.dynamic[output] else int(mask.sum())})

    tracer.edits.append(edit)


def shape_units(tracer: Tracer, node: Node) -> None:
    """Have a Shape go on reporting the original width, so that whatever is computed from it stays as it was.

    The rules for Reshape, Expand, Resize, Slice and Split write the new width where one is needed.
    """
    source = node.inputs[0]
    output = node.outputs[0]
    labels = tracer.labels[source]
    reported = list(range(labels.ndim))[node.attrs.get("start", 0) : node.attrs.get("end")]
    read = set(reported) if output in tracer.net.outputs else set()
    for user in tracer.users.get(output, ()):
        read.update(_axes_read(tracer, user, output, reported))
    for axis in read & tracer.seen.dynamic[source]:
        tracer.hold(labels, axis, f"{node} reads a width that varies with the input")

    def edit(editor: Editor) -> None:
        kept = editor.kept(labels)
        if not kept:
            return
        axis, mask = kept
        if axis in read:
            deleted = np.zeros(len(reported), np.int64)
            deleted[reported.index(axis)] = (~mask).sum()
            editor.net.add_after(node.key, deleted)

    tracer.edits.append(edit)


def _axes_read(tracer: Tracer, user: Node, vector: str, axes: list[int]) -> list[int]:
    """Of the `axes` whose lengths a shape vector holds, return those that one of its users reads."""
    if user.domain or user.input(0) != vector:
        return axes
    if user.op == "Gather":
        indices = tracer.seen.values(user.inputs[1])
        if indices:
            return [axes[index] for index in indices]
    if user.op == "Slice" and tracer.seen.integers(user, "steps", 4, [1]) == [1]:
        starts = tracer.seen.integers(user, "starts", 1)
        ends = tracer.seen.integers(user, "ends", 2)
        if starts and ends:
            return axes[starts[0] : ends[0]]
    return axes


def reshape_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate any op with `Trait.REGROUPS`."""
    return tape.reshaped(grad, *tape.shape[node.inputs[0]])


def transpose_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Transpose by the inverse permutation."""
    order = permutation(node, len(tape.shape[node.inputs[0]]))
    return tape.Transpose(grad, perm=np.argsort(order).tolist())


def depth_to_space_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate DepthToSpace by moving each block back into the channels, in the order of the node's mode."""
    batch, channels, height, width = tape.shape[node.inputs[0]]
    block = node.attrs["blocksize"]
    grad = tape.reshaped(grad, batch, channels // block**2, height, block, width, block)
    order = [0, 1, 3, 5, 2, 4] if node.attrs.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return tape.reshaped(tape.Transpose(grad, perm=order), batch, channels, height, width)


def space_to_depth_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate SpaceToDepth by its inverse."""
    return tape.DepthToSpace(grad, **node.attrs)


def tile_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Tile: split each axis into `[repeats, length]`, and sum over the repeats."""
    split_shape = []
    for old, new in zip(tape.shape[node.inputs[0]], tape.shape[node.outputs[0]]):
        split_shape += [new // max(old, 1), old]
    return tape.ReduceSum(tape.reshaped(grad, *split_shape), axes=list(range(0, len(split_shape), 2)), keepdims=0)
