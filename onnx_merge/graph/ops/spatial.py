"""Ops that work on each channel's positions: pools, Pad and Resize."""

from math import prod

import numpy as np

from ..core.net import Node
from ..layers.kernels import window_of
from ..units.tracer import Editor, Tracer
from .sizing import resize_crops, resize_keeps_aspect_ratio
from .tape import MIN_DIVISOR, NoGradient, Tape

_RESIZE_SIZES = 3  # the input's index


def pool_units(tracer: Tracer, node: Node) -> None:
    """Pass channels through a pool, be it windowed or global."""
    if any(node.outputs[1:]):
        tracer.refuse(node, f"the indices of {node} count its channels")
        return
    labels = tracer.only(node.inputs[0], 1, f"{node} pools across its units")
    if labels is None:
        return
    output = node.outputs[0]
    window = window_of(node, tuple(node.attrs.get("kernel_shape", ())))
    has_full_windows = window.even and not node.attrs.get("ceil_mode")
    if "Lp" in node.op:
        tracer.derive(output, [labels], "homogeneous", even=has_full_windows and node.op == "LpPool")
    elif "Max" in node.op:
        tracer.derive(output, [labels], "homogeneous")
    else:
        tracer.derive(output, [labels], "linear", even=has_full_windows or not node.attrs.get("count_include_pad"))


def pad_units(tracer: Tracer, node: Node) -> None:
    """Pass units through a Pad, along the axes that it does not pad."""
    source = node.inputs[0]
    axes = tracer.seen.integers(node, "axes", 3, range(tracer.seen.rank(source)))
    if axes is None or any(name in tracer.labels for name in node.inputs[1:]):
        tracer.refuse(node, f"the axes or amounts of {node} are computed")
        return
    pads = node.attrs.get("pads") or [tracer.seen.entry(node.inputs[1], at) for at in range(2 * len(axes))]
    padded_axes = [axis for at, axis in enumerate(axes) if pads[at] != 0 or pads[at + len(axes)] != 0]
    labels = tracer.mix(tracer.labels[source], padded_axes, f"{node} adds channels to it")
    if labels is None:
        return
    adds_constant = bool(padded_axes) and node.attrs.get("mode", "constant") == "constant"
    is_zero = tracer.seen.values(node.inputs[2]) == [0] if node.input(2) else not node.attrs.get("value")
    is_linear = is_zero or not adds_constant
    tracer.derive(node.outputs[0], [labels], "linear" if is_linear else "general", even=not adds_constant)


def _resize_axes(node: Node, rank: int) -> list[int]:
    """Return the axes that a Resize's scales or sizes refer to."""
    return [axis % rank for axis in node.attrs.get("axes", range(rank))]


def resize_units(tracer: Tracer, node: Node) -> None:
    """Pass units through Resize or Upsample along the axes that it leaves alone, and have its sizes updated."""
    source = node.inputs[0]
    output = node.outputs[0]
    if resize_crops(node) or resize_keeps_aspect_ratio(node) or any(name in tracer.labels for name in node.inputs[1:]):
        tracer.refuse(node, f"{node} crops, keeps an aspect ratio, or takes its sizes from the units")
        return
    before = tracer.seen.shape[source]
    after = tracer.seen.shape[output]
    resized_axes = {axis for axis in range(len(before)) if before[axis] != after[axis]} | tracer.seen.dynamic[output]
    mixed = tracer.mix(tracer.labels[source], resized_axes, f"{node} resizes across its units")
    if mixed is None:
        return
    labels = tracer.derive(output, [mixed], "linear")
    axes = _resize_axes(node, len(before))

    def edit(editor: Editor) -> None:
        kept = editor.kept(labels) if node.input(_RESIZE_SIZES) else None
        if not kept:
            return
        axis, mask = kept
        if axis in axes:
            editor.set_entries(node.key, _RESIZE_SIZES, {axes.index(axis): int(mask.sum())})

    tracer.edits.append(edit)


def pad_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Pad in any mode. Negative pads crop."""
    if index > 0:
        raise NoGradient
    shape = tape.shape[node.inputs[0]]
    pads = tape.known(node, "pads", 1)
    mode = node.attrs.get("mode", "constant")
    if mode == "constant" and not node.input(3):
        return tape.Pad(grad, [-amount for amount in pads])
    axes = tape.known(node, "axes", 3, range(len(shape)))
    for axis, before, after in zip(axes, pads, pads[len(pads) // 2 :]):
        # Pad the indices as the values are padded. They count from 1 meanwhile, so that a constant's place ends as -1.
        cropped = np.arange(1, shape[axis] + 1)[max(-before, 0) : shape[axis] + min(after, 0)]
        places = np.pad(cropped, (max(before, 0), max(after, 0)), mode) - 1
        grad = tape.scatter(grad, len(shape), axis % len(shape), places, shape[axis])
    return grad


def max_pool_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate MaxPool: run it again for the indices of its maxima, and add the gradient there."""
    shape = tape.shape[node.inputs[0]]
    places = f"{node.outputs[0]}/places"
    attrs = node.attrs | {"storage_order": 0}
    tape.MaxPool(node.inputs[0], outputs=[f"{places}/values", places], **attrs)
    zeros = tape.zeros([prod(shape)])
    flat = tape.ScatterElements(zeros, tape.Reshape(places, [-1]), tape.Reshape(grad, [-1]), reduction="add")
    return tape.reshaped(flat, *shape)


def summing_pool_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate AveragePool or LpPool. A sum over a window is one matrix product for each spatial axis."""
    x = node.inputs[0]
    y = node.outputs[0]
    before = tape.shape[x][2:]
    after = tape.shape[y][2:]
    window = window_of(node, tuple(node.attrs["kernel_shape"]))
    p = float(node.attrs.get("p", 2))
    if node.op == "LpPool":
        grad = tape.Div(grad, tape.Pow(tape.Max(y, MIN_DIVISOR), p - 1))

    for axis, begin in enumerate(window.begin(before, after)):
        taps = np.arange(window.size[axis]) * window.dilations[axis] - begin
        places = np.arange(after[axis])[:, None] * window.strides[axis] + taps  # [outputs, taps]
        matrix = (places[..., None] == np.arange(before[axis])).sum(1)  # [outputs, inputs]
        if node.op == "AveragePool":
            terms = matrix.sum(1)
            if node.attrs.get("count_include_pad"):  # in ceil_mode, a window may still reach past the padding
                end = np.inf if window.auto_pad.startswith("SAME") else before[axis] + window.pads[len(before) + axis]
                terms = (places < end).sum(1)
            matrix = matrix / np.maximum(terms, 1)[:, None]
        grad = tape.transform(grad, len(before) + 2, axis + 2, matrix.astype(np.float32))

    if node.op == "LpPool":
        grad = tape.Mul(tape.Mul(grad, tape.Sign(x)), tape.Pow(tape.Abs(x), p - 1))
    return grad


def resize_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Resize. It is linear along each axis, so the op itself, run on an identity, gives that matrix."""
    if index > 0 or resize_crops(node) or resize_keeps_aspect_ratio(node):
        raise NoGradient
    before = tape.shape[node.inputs[0]]
    after = tape.shape[node.outputs[0]]
    scales = dict(zip(_resize_axes(node, len(before)), tape.known(node, "scales", 2)))
    attrs = {name: value for name, value in node.attrs.items() if name != "axes"}
    for axis, (old, new) in enumerate(zip(before, after)):
        if old == new and scales.get(axis, 1) == 1:
            continue
        identity = np.eye(old, dtype=np.float32)[None, None]
        if scales:
            matrix = tape.Resize(identity, "", [1.0, 1.0, scales[axis], 1.0], **attrs)
        else:
            matrix = tape.Resize(identity, "", "", [1, 1, new, old], **attrs)
        grad = tape.transform(grad, len(before), axis, tape.reshaped(matrix, new, old))
    return grad
