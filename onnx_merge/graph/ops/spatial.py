"""Ops that work on each channel's positions."""

from math import prod

import numpy as np

from ..core.net import Node
from ..layers.kernels import window_of
from ..units.tracer import Editor, Tracer
from .tape import NoGradient, Tape


def pool(t: Tracer, node: Node) -> None:
    if any(node.outputs[1:]):
        return t.refuse(node, f"the indices of {node} count its channels")
    if (labels := t.only(node.inputs[0], 1, f"{node} pools across its units")) is None:
        return
    full = window_of(node, tuple(node.attrs.get("kernel_shape", ()))).even and not node.attrs.get("ceil_mode")
    if "Lp" in node.op:
        t.derive(node.outputs[0], [labels], "homogeneous", even=full and node.op == "LpPool")
    elif "Max" in node.op:
        t.derive(node.outputs[0], [labels], "homogeneous")
    else:
        t.derive(node.outputs[0], [labels], "linear", even=full or not node.attrs.get("count_include_pad"))


def pad(t: Tracer, node: Node) -> None:
    source = node.inputs[0]
    axes = t.integers(node, "axes", 3, range(t.seen.rank(source)))
    if axes is None or any(name in t.labels for name in node.inputs[1:]):
        return t.refuse(node, f"the axes or amounts of {node} are computed")
    pads = node.attrs.get("pads") or [t.seen.entry(node.inputs[1], at) for at in range(2 * len(axes))]
    padded = [axis for at, axis in enumerate(axes) if pads[at] != 0 or pads[at + len(axes)] != 0]
    if (labels := t.mix(t.labels[source], padded, f"{node} adds channels to it")) is not None:
        fills = bool(padded) and node.attrs.get("mode", "constant") == "constant"
        zero = t.seen.values(node.inputs[2]) == [0] if node.input(2) else not node.attrs.get("value")
        t.derive(node.outputs[0], [labels], "general" if fills and not zero else "linear", even=not fills)


def resize(t: Tracer, node: Node) -> None:
    """Resize and Upsample."""
    source, output = node.inputs[0], node.outputs[0]
    crops = node.attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    stretches = node.attrs.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if crops or not stretches or any(name in t.labels for name in node.inputs[1:]):
        return t.refuse(node, f"{node} crops, keeps an aspect ratio, or takes its sizes from the units")
    before, after = t.seen.shape[source], t.seen.shape[output]
    changed = {axis for axis in range(len(before)) if before[axis] != after[axis]} | t.seen.dynamic[output]
    if (labels := t.mix(t.labels[source], changed, f"{node} resizes across its units")) is None:
        return
    labels = t.derive(output, [labels], "linear")
    axes = [axis % len(before) for axis in node.attrs.get("axes", range(len(before)))]

    def edit(e: Editor) -> None:
        if node.input(3) and (kept := e.kept(labels)) and kept[0] in axes:
            e.set_entries(node.key, 3, {axes.index(kept[0]): int(kept[1].sum())})

    t.edits.append(edit)


def pad_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    if index:
        raise NoGradient
    shape, pads, mode = t.shape[node.inputs[0]], t.known(node, "pads", 1), node.attrs.get("mode", "constant")
    if mode == "constant" and not node.input(3):
        return t.Pad(g, [-amount for amount in pads])
    for axis, before, after in zip(t.known(node, "axes", 3, range(len(shape))), pads, pads[len(pads) // 2 :]):
        places = np.arange(1, shape[axis] + 1)[max(-before, 0) : shape[axis] + min(after, 0)]
        places = np.pad(places, (max(before, 0), max(after, 0)), mode) - 1
        g = t.scatter(g, len(shape), axis % len(shape), places, shape[axis])
    return g


def max_pool_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    shape, places = t.shape[node.inputs[0]], f"{node.outputs[0]}/places"
    t.MaxPool(node.inputs[0], outputs=[f"{places}/values", places], **node.attrs | {"storage_order": 0})
    flat = t.ScatterElements(t.zeros([prod(shape)]), t.Reshape(places, [-1]), t.Reshape(g, [-1]), reduction="add")
    return t.reshaped(flat, *shape)


def summing_pool_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """AveragePool and LpPool, whose windows are a product of one for each axis."""
    x, y, p = node.inputs[0], node.outputs[0], float(node.attrs.get("p", 2))
    before, after, window = t.shape[x][2:], t.shape[y][2:], window_of(node, tuple(node.attrs["kernel_shape"]))
    if node.op == "LpPool":
        g = t.Div(g, t.Pow(t.Max(y, 1e-12), p - 1))
    for axis, begin in enumerate(window.begin(before, after)):
        taps = np.arange(window.size[axis]) * window.dilations[axis] - begin
        places = np.arange(after[axis])[:, None] * window.strides[axis] + taps
        matrix = (places[..., None] == np.arange(before[axis])).sum(1)
        end = np.inf if window.auto_pad.startswith("SAME") else before[axis] + window.pads[len(before) + axis]
        counted = (places < end).sum(1) if node.attrs.get("count_include_pad") else matrix.sum(1)
        matrix = matrix / np.maximum(counted, 1)[:, None] if node.op == "AveragePool" else matrix
        g = t.transform(g, len(before) + 2, axis + 2, matrix.astype(np.float32))
    return t.Mul(t.Mul(g, t.Sign(x)), t.Pow(t.Abs(x), p - 1)) if node.op == "LpPool" else g


def resize_gradient(t: Tape, node: Node, g: str, index: int) -> str:
    """Resizing is linear along each axis, so the op itself, run on an identity, gives that axis's matrix."""
    before, after, attrs = t.shape[node.inputs[0]], t.shape[node.outputs[0]], dict(node.attrs)
    crops = attrs.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if index or crops or attrs.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NoGradient
    axes = [axis % len(before) for axis in attrs.pop("axes", range(len(before)))]
    scales = dict(zip(axes, t.known(node, "scales", 2)))
    for axis, (old, new) in enumerate(zip(before, after)):
        if old != new or scales.get(axis, 1) != 1:
            size = [[1.0, 1.0, scales[axis], 1.0]] if scales else ["", [1, 1, new, old]]
            matrix = t.Resize(np.eye(old, dtype=np.float32)[None, None], "", *size, **attrs)
            g = t.transform(g, len(before), axis, t.reshaped(matrix, new, old))
    return g
