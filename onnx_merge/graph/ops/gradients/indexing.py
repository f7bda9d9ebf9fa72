"""Gradients of the ops that move elements about."""

from math import prod

import numpy as np

from ...net import Node
from .tape import NoGradient, Tape


def reshape(t: Tape, node: Node, g: str, index: int) -> str:
    return t.reshaped(g, *t.shape[node.inputs[0]])


def transpose(t: Tape, node: Node, g: str, index: int) -> str:
    order = node.attrs.get("perm", range(len(t.shape[node.inputs[0]]))[::-1])
    return t.Transpose(g, perm=np.argsort(order).tolist())


def concat(t: Tape, node: Node, g: str, index: int) -> str:
    ends = np.cumsum([0, *(t.shape[name][node.attrs["axis"]] for name in node.inputs)]).tolist()
    return t.Slice(g, [ends[index]], [ends[index + 1]], [node.attrs["axis"]])


def split(t: Tape, node: Node, g: str, index: int) -> str:
    return t.Concat(*map(t.gradient, node.outputs), axis=node.attrs.get("axis", 0))


def slice_(t: Tape, node: Node, g: str, index: int) -> str:
    shape, starts, ends = t.shape[node.inputs[0]], t.known(node, "starts", 1), t.known(node, "ends", 2)
    axes, steps = t.known(node, "axes", 3, range(len(starts))), t.known(node, "steps", 4, [1] * len(starts))
    for axis, *bounds in zip(axes, starts, ends, steps):
        g = t.scatter(g, len(shape), axis % len(shape), np.arange(shape[axis])[slice(*bounds)], shape[axis])
    return g


def pad(t: Tape, node: Node, g: str, index: int) -> str:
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


def gather(t: Tape, node: Node, g: str, index: int) -> str:
    shape, count = t.shape[node.inputs[0]], prod(t.shape[node.inputs[1]])
    axis = node.attrs.get("axis", 0) % len(shape)
    spread = [*shape[:axis], count, *shape[axis + 1 :]]
    places = t.reshaped(node.inputs[1], count, *[1] * (len(shape) - axis - 1))
    return t.ScatterElements(
        t.zeros(shape), t.Expand(places, spread), t.reshaped(g, *spread), axis=axis, reduction="add"
    )


def gather_elements(t: Tape, node: Node, g: str, index: int) -> str:
    zeros = t.zeros(t.shape[node.inputs[0]])
    return t.ScatterElements(zeros, node.inputs[1], g, axis=node.attrs.get("axis", 0), reduction="add")


def depth_to_space(t: Tape, node: Node, g: str, index: int) -> str:
    (batch, channels, height, width), block = t.shape[node.inputs[0]], node.attrs["blocksize"]
    g = t.reshaped(g, batch, channels // block**2, height, block, width, block)
    order = [0, 1, 3, 5, 2, 4] if node.attrs.get("mode") == "CRD" else [0, 3, 5, 1, 2, 4]
    return t.reshaped(t.Transpose(g, perm=order), batch, channels, height, width)
