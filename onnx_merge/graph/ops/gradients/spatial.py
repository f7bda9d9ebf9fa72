"""Gradients of the pools and of Resize."""

from math import prod

import numpy as np

from ...kernels import window_of
from ...net import Node
from .tape import NoGradient, Tape


def max_pool(t: Tape, node: Node, g: str, index: int) -> str:
    shape, places = t.shape[node.inputs[0]], f"{node.outputs[0]}/places"
    t.MaxPool(node.inputs[0], outputs=[f"{places}/values", places], **node.attrs | {"storage_order": 0})
    flat = t.ScatterElements(t.zeros([prod(shape)]), t.Reshape(places, [-1]), t.Reshape(g, [-1]), reduction="add")
    return t.reshaped(flat, *shape)


def summing_pool(t: Tape, node: Node, g: str, index: int) -> str:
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


def resize(t: Tape, node: Node, g: str, index: int) -> str:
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
