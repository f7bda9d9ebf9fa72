"""Ops that join values or take parts of them."""

from math import prod

import numpy as np

from ...arrays import Array
from ..core.net import Node
from ..units.tracer import Editor, Tracer, along, varying
from .tape import Tape, spans

_SLICE_BOUNDS = {"starts": 1, "ends": 2}  # attributes before opset 10, and these inputs from then on


def concat_units(tracer: Tracer, node: Node) -> None:
    """Lay the inputs' units end to end. The entries of an input without labels become units that must stay."""
    output = node.outputs[0]
    rank = tracer.seen.rank(output)
    axis = node.attrs["axis"] % rank
    tracked = [tracer.labels[name] for name in node.inputs if name in tracer.labels]
    if any(varying(labels) not in ([axis], []) for labels in tracked):
        _concat_along_other_axis(tracer, node, axis)
        return
    pieces = []
    for name in node.inputs:
        length = tracer.seen.shape[name][axis]
        if name in tracer.labels:
            piece = np.broadcast_to(tracer.labels[name].ravel(), length)
        else:
            piece = tracer.fresh([length])
            tracer.freeze(piece, f"'{name}' has a fixed width")
        pieces.append(piece)
    tracer.labels[output] = along(np.concatenate(pieces), axis, rank)


def _concat_along_other_axis(tracer: Tracer, node: Node, axis: int) -> None:
    """Tie the inputs' units, which lie along another axis than the one that they are joined along."""
    for name in node.inputs:
        if name not in tracer.labels:
            tracer.refuse(node, f"{node} joins it to '{name}', whose width is fixed")
            return
    reason = f"{node} pairs units that lie along different axes"
    mixed = [tracer.mix(tracer.labels[name], [axis], reason) for name in node.inputs]
    sources = [labels for labels in mixed if labels is not None]
    if len(sources) < len(mixed) or len({labels.shape for labels in sources}) > 1:
        tracer.refuse(node, reason)
    else:
        tracer.derive(node.outputs[0], sources, "general", even=False)


def split_units(tracer: Tracer, node: Node) -> None:
    """Deal the units out to a Split's outputs, and have it state the sizes that are left."""
    source = node.inputs[0]
    labels = tracer.labels.get(source)
    if labels is None:
        tracer.refuse(node, f"the sizes of {node} are computed from it")
        return
    axis = node.attrs.get("axis", 0) % labels.ndim
    if tracer.seen.integers(node, "split", 1) is None or axis in tracer.seen.dynamic[source]:
        tracer.hold(labels, axis, f"the sizes of {node} vary")
    bounds = np.cumsum([tracer.seen.shape[name][axis] for name in node.outputs])[:-1]
    parts = np.split(labels, bounds, axis) if labels.shape[axis] > 1 else [labels] * len(node.outputs)
    for output, part in zip(node.outputs, parts):
        if part.size:
            tracer.derive(output, [part], "linear")

    def edit(editor: Editor) -> None:
        kept = editor.kept(labels)
        if not kept:
            return
        narrowed_axis, mask = kept
        if narrowed_axis != axis:
            return
        sizes = [int(part.sum()) for part in np.split(mask, bounds)]
        if editor.net.opset < 13:
            editor.net.set_attribute(node.key, "split", sizes)
        else:
            editor.net.set_attribute(node.key, "num_outputs", None)
            editor.net.put(node.key, 1, np.array(sizes, np.int64))

    tracer.edits.append(edit)


def slice_units(tracer: Tracer, node: Node) -> None:
    """Pass on the units that a Slice takes, and have its bounds move as units before them are deleted."""
    source = tracer.labels.get(node.inputs[0])
    count = len(node.attrs["starts"]) if "starts" in node.attrs else tracer.seen.shape[node.inputs[1]][0]
    axes = tracer.seen.integers(node, "axes", 3, range(count))
    steps = tracer.seen.integers(node, "steps", 4, [1] * count)
    if source is None or axes is None or steps is None:
        tracer.refuse(node, f"the axes or steps of {node} are computed")
        return

    axes = [axis % source.ndim for axis in axes]
    labels = source
    ranges: dict[int, range] = {}  # by unit axis
    for at, axis in enumerate(axes):
        if source.shape[axis] == 1:
            continue
        start = _slice_bound(tracer, node, "starts", at)
        end = _slice_bound(tracer, node, "ends", at)
        if start is None or end is None or steps[at] < 1 or axis in tracer.seen.dynamic[node.inputs[0]]:
            tracer.refuse(node, f"{node} takes a varying or reversed range of its units")
            return
        if steps[at] > 1:
            tracer.hold(source, axis, f"{node} takes units in strides")
        ranges[axis] = range(source.shape[axis])[start : end : steps[at]]
        if not ranges[axis]:
            tracer.refuse(node, f"{node} takes none of its units")
            return
        labels = labels.take(ranges[axis], axis)
    tracer.derive(node.outputs[0], [labels], "linear")

    def edit(editor: Editor) -> None:
        kept = editor.kept(source)
        if not kept:
            return
        axis, mask = kept
        if axis in ranges:
            _set_slice_bound(editor, node, "starts", axes.index(axis), int(mask[: ranges[axis].start].sum()))
            _set_slice_bound(editor, node, "ends", axes.index(axis), int(mask[: ranges[axis].stop].sum()))

    tracer.edits.append(edit)


def _slice_bound(tracer: Tracer, node: Node, name: str, at: int) -> int | None:
    """Return one entry of a Slice's starts or ends, or None if it may vary."""
    if name in node.attrs:
        return node.attrs[name][at]
    return tracer.seen.entry(node.inputs[_SLICE_BOUNDS[name]], at)


def _set_slice_bound(editor: Editor, node: Node, name: str, at: int, value: int) -> None:
    if name in node.attrs:
        bounds = list(node.attrs[name])
        bounds[at] = value
        editor.net.set_attribute(node.key, name, bounds)
    else:
        editor.set_entries(node.key, _SLICE_BOUNDS[name], {at: value})


def gather_units(tracer: Tracer, node: Node) -> None:
    """Pass units through a Gather. The axis that it picks from keeps its length, so that the indices stay valid."""
    source, indices = node.inputs
    if indices in tracer.labels:
        tracer.refuse(node, f"{node} uses it as indices")
        return
    labels = tracer.labels[source]
    axis = node.attrs.get("axis", 0) % labels.ndim
    picks = np.zeros([1] * tracer.seen.rank(indices), int)
    if labels.shape[axis] > 1:
        reason = f"{node} picks among its units"
        values = tracer.seen.values(indices)
        if not values:
            tracer.refuse(node, reason)
            return
        tracer.hold(labels, axis, reason)
        picks = np.reshape(values, tracer.seen.shape[indices])
    tracer.derive(node.outputs[0], [labels.take(picks, axis)], "linear")


def concat_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Concat: each input gets its own slice of the gradient."""
    axis = node.attrs["axis"]
    start, end = spans(tape.shape[name][axis] for name in node.inputs)[index]
    return tape.Slice(grad, [start], [end], [axis])


def split_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Split by joining the gradients at all its outputs."""
    return tape.Concat(*map(tape.gradient, node.outputs), axis=node.attrs.get("axis", 0))


def slice_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Slice by putting the gradient back in its places, one axis at a time."""
    shape = tape.shape[node.inputs[0]]
    starts = tape.known(node, "starts", 1)
    ends = tape.known(node, "ends", 2)
    axes = tape.known(node, "axes", 3, range(len(starts)))
    steps = tape.known(node, "steps", 4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps):
        places = sliced_indices(shape[axis], start, end, step)
        grad = tape.scatter(grad, len(shape), axis % len(shape), places, shape[axis])
    return grad


def sliced_indices(length: int, start: int, end: int, step: int) -> Array:
    """Return the indices that a Slice takes from an axis. ONNX clamps a start before the axis to 0, at any step."""
    return np.arange(length)[max(start, -length) : end : step]


def gather_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Gather by adding the gradient to the entries that were picked."""
    source, indices = node.inputs
    shape = tape.shape[source]
    axis = node.attrs.get("axis", 0) % len(shape)
    count = prod(tape.shape[indices])
    picked_shape = [*shape[:axis], count, *shape[axis + 1 :]]
    places = tape.reshaped(indices, count, *[1] * (len(shape) - axis - 1))
    zeros = tape.zeros(shape)
    places = tape.Expand(places, picked_shape)
    return tape.ScatterElements(zeros, places, tape.reshaped(grad, *picked_shape), axis=axis, reduction="add")


def gather_elements_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate GatherElements by adding the gradient to the elements that were picked."""
    zeros = tape.zeros(tape.shape[node.inputs[0]])
    return tape.ScatterElements(zeros, node.inputs[1], grad, axis=node.attrs.get("axis", 0), reduction="add")


def cumsum_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate CumSum, whose adjoint sums in the other direction."""
    attrs = node.attrs | {"reverse": 1 - node.attrs.get("reverse", 0)}
    return tape.CumSum(grad, node.inputs[1], **attrs)
