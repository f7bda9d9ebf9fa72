"""Ops that join values or take parts of them."""

from math import prod

import numpy as np

from ..core.net import Node
from ..units.tracer import Editor, Tracer, along, varying
from .tape import Tape


def concat(t: Tracer, node: Node) -> None:
    output, names = node.outputs[0], node.inputs
    rank = t.seen.rank(output)
    axis = node.attrs["axis"] % rank
    tracked = [t.labels[name] for name in names if name in t.labels]
    if any(varying(labels) not in ([axis], []) for labels in tracked):
        return _concat_beside_units(t, node, axis)
    pieces = []
    for name in names:
        if name in t.labels:
            pieces.append(np.broadcast_to(t.labels[name].ravel(), t.seen.shape[name][axis]))
        else:
            pieces.append(t.fresh([t.seen.shape[name][axis]]))
            t.freeze(pieces[-1], f"'{name}' has a fixed width")
    t.labels[output] = along(np.concatenate(pieces), axis, rank)


def _concat_beside_units(t: Tracer, node: Node, axis: int) -> None:
    """The inputs share a unit axis other than the one that they are joined along."""
    if fixed := [name for name in node.inputs if name not in t.labels]:
        return t.refuse(node, f"{node} joins it to '{fixed[0]}', whose width is fixed")
    reason = f"{node} pairs units that lie along different axes"
    mixed = [t.mix(t.labels[name], [axis], reason) for name in node.inputs]
    sources = [labels for labels in mixed if labels is not None]
    if len(sources) < len(mixed) or len({labels.shape for labels in sources}) > 1:
        return t.refuse(node, reason)
    t.derive(node.outputs[0], sources, "general", even=False)


def split(t: Tracer, node: Node) -> None:
    if (labels := t.labels.get(node.inputs[0])) is None:
        return t.refuse(node, f"the sizes of {node} are computed from it")
    axis = node.attrs.get("axis", 0) % labels.ndim
    if t.integers(node, "split", 1) is None or axis in t.seen.dynamic[node.inputs[0]]:
        t.hold(labels, axis, f"the sizes of {node} vary")
    bounds = np.cumsum([t.seen.shape[name][axis] for name in node.outputs])[:-1]
    parts = np.split(labels, bounds, axis) if labels.shape[axis] > 1 else [labels] * len(node.outputs)
    for output, part in zip(node.outputs, parts):
        if part.size:
            t.derive(output, [part], "linear")

    def edit(e: Editor) -> None:
        if (kept := e.kept(labels)) and kept[0] == axis:
            sizes = [int(part.sum()) for part in np.split(kept[1], bounds)]
            if e.net.opset < 13:
                e.net.set_attribute(node.key, "split", sizes)
            else:
                e.net.set_attribute(node.key, "num_outputs", None)
                e.net.put(node.key, 1, np.array(sizes, np.int64))

    t.edits.append(edit)


def slice_(t: Tracer, node: Node) -> None:
    source = t.labels.get(node.inputs[0])
    literal = "starts" in node.attrs
    count = len(node.attrs["starts"]) if literal else t.seen.shape[node.inputs[1]][0]
    axes, steps = t.integers(node, "axes", 3, range(count)), t.integers(node, "steps", 4, [1] * count)
    if source is None or axes is None or steps is None:
        return t.refuse(node, f"the axes or steps of {node} are computed")
    labels, ranges = source, {}
    for at, axis in enumerate(axis % source.ndim for axis in axes):
        if source.shape[axis] == 1:
            continue
        start, end = (
            node.attrs[name][at] if literal else t.seen.entry(node.inputs[index], at)
            for index, name in ((1, "starts"), (2, "ends"))
        )
        if start is None or end is None or steps[at] < 1 or axis in t.seen.dynamic[node.inputs[0]]:
            return t.refuse(node, f"{node} takes a varying or reversed range of its units")
        if steps[at] > 1:
            t.hold(source, axis, f"{node} takes units in strides")
        taken = range(source.shape[axis])[start : end : steps[at]]
        if not taken:
            return t.refuse(node, f"{node} takes none of its units")
        labels, ranges[axis] = labels.take(taken, axis), (at, taken)
    t.derive(node.outputs[0], [labels], "linear")

    def edit(e: Editor) -> None:
        if (kept := e.kept(source)) and kept[0] in ranges:
            at, taken = ranges[kept[0]]
            for index, name, bound in ((1, "starts", taken.start), (2, "ends", taken.stop)):
                value = int(kept[1][:bound].sum())
                if literal:
                    e.net.set_attribute(
                        node.key, name, [value if i == at else v for i, v in enumerate(node.attrs[name])]
                    )
                else:
                    e.set_entries(node.key, index, {at: value})

    t.edits.append(edit)


def gather(t: Tracer, node: Node) -> None:
    if node.inputs[1] in t.labels:
        return t.refuse(node, f"{node} uses it as indices")
    labels = t.labels[node.inputs[0]]
    axis, shape = node.attrs.get("axis", 0) % labels.ndim, t.seen.shape[node.inputs[1]]
    indices = np.zeros([1] * len(shape), int)
    if labels.shape[axis] > 1:
        if not (values := t.seen.values(node.inputs[1])):
            return t.refuse(node, f"{node} picks among its units")
        t.hold(labels, axis, f"{node} picks among its units")
        indices = np.reshape(values, shape)
    t.derive(node.outputs[0], [labels.take(indices, axis)], "linear")


def concat_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    ends = np.cumsum([0, *(t.shape[name][node.attrs["axis"]] for name in node.inputs)]).tolist()
    return t.Slice(g, [ends[index]], [ends[index + 1]], [node.attrs["axis"]])


def split_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    return t.Concat(*map(t.gradient, node.outputs), axis=node.attrs.get("axis", 0))


def slice_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    shape, starts, ends = t.shape[node.inputs[0]], t.known(node, "starts", 1), t.known(node, "ends", 2)
    axes, steps = t.known(node, "axes", 3, range(len(starts))), t.known(node, "steps", 4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps):
        places = np.arange(shape[axis])[max(start, -shape[axis]) : end : step]
        g = t.scatter(g, len(shape), axis % len(shape), places, shape[axis])
    return g


def gather_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    shape, count = t.shape[node.inputs[0]], prod(t.shape[node.inputs[1]])
    axis = node.attrs.get("axis", 0) % len(shape)
    spread = [*shape[:axis], count, *shape[axis + 1 :]]
    places = t.reshaped(node.inputs[1], count, *[1] * (len(shape) - axis - 1))
    return t.ScatterElements(
        t.zeros(shape), t.Expand(places, spread), t.reshaped(g, *spread), axis=axis, reduction="add"
    )


def gather_elements_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    zeros = t.zeros(t.shape[node.inputs[0]])
    return t.ScatterElements(zeros, node.inputs[1], g, axis=node.attrs.get("axis", 0), reduction="add")


def cumsum_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    return t.CumSum(g, node.inputs[1], **node.attrs | {"reverse": 1 - node.attrs.get("reverse", 0)})
