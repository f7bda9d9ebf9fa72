"""Gradients of products and convolutions."""

from itertools import product
from math import prod

import numpy as np

from ....methods.windows import Window
from ...kernels import window_of
from ...net import Node
from .tape import Shape, Tape


def gemm(t: Tape, node: Node, g: str, index: int) -> str:
    if index == 2:
        g = t.unbroadcast(g, t.shape[node.outputs[0]], t.shape[node.inputs[2]])
        return g if node.attrs.get("beta", 1) == 1 else t.Mul(g, node.attrs["beta"])
    (a, b), alpha = node.inputs[:2], node.attrs.get("alpha", 1.0)
    ta, tb = (int(node.attrs.get(name, 0)) for name in ("transA", "transB"))
    if index:
        left, right, first, second = (g, a, 1, ta) if tb else (a, g, 1 - ta, 0)
    else:
        left, right, first, second = (b, g, tb, 1) if ta else (g, b, 0, 1 - tb)
    return t.Gemm(left, right, transA=first, transB=second, alpha=alpha)


def matmul(t: Tape, node: Node, g: str, index: int) -> str:
    (a, b), (m, n) = node.inputs, (t.shape[name] for name in node.inputs)
    m, n = m if len(m) > 1 else (1, *m), n if len(n) > 1 else (*n, 1)
    if len(n) == 2:  # one matrix for all rows
        rows, g = t.reshaped(a, prod(m[:-1]), m[-1]), t.reshaped(g, prod(m[:-1]), n[1])
        g = t.Gemm(rows, g, transA=1) if index else t.Gemm(g, t.reshaped(b, *n), transB=1)
    else:
        batch = np.broadcast_shapes(m[:-2], n[:-2])
        g, own = t.reshaped(g, *batch, m[-2], n[-1]), (m, n)[index]
        g = t.MatMul(swapped(t, t.reshaped(a, *m), len(m)), g) if index else t.MatMul(g, swapped(t, b, len(n)))
        g = t.unbroadcast(g, (*batch, *own[-2:]), own)
    return t.reshaped(g, *t.shape[node.inputs[index]])


def swapped(t: Tape, x: str, rank: int) -> str:
    return t.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


def convolution(t: Tape, node: Node, g: str, index: int) -> str:
    """Conv and ConvTranspose, which are each other's adjoints."""
    (x, weight), (before, stored, after) = node.inputs[:2], (t.shape[n] for n in (*node.inputs[:2], node.outputs[0]))
    if index == 2:
        return t.Reshape(t.ReduceSum(t.ReduceSum(t.reshaped(g, *after[:2], -1), axes=[2]), axes=[0]), [-1])
    window, groups = window_of(node, stored[2:]), node.attrs.get("group", 1)
    begin = window.begin(before[2:], after[2:])
    end = [total - b for total, b in zip(window.overhang(before[2:], after[2:]), begin)]  # negative where unread
    pads = [*begin, *(max(e, 0) for e in end)]
    if index:
        wide, narrow = ((g, after), (x, before)) if window.transposed else ((x, before), (g, after))
        plain = groups == 1 and set(window.strides) == {1} and not window.transposed
        return (
            _by_shifts(t, *wide, *narrow, window, pads) if plain else _by_conv(t, *wide, *narrow, window, pads, groups)
        )
    shared = {"group": groups, "strides": window.strides, "dilations": window.dilations}
    if window.transposed:
        return t.Conv(g, weight, pads=pads, **shared)
    mirrored = [reach - 1 - pad for reach, pad in zip(window.reach * 2, begin + end)]
    if set(window.strides) != {1} or min(mirrored) < 0:
        return t.ConvTranspose(g, weight, pads=pads, output_padding=[max(-e, 0) for e in end], **shared)
    # At stride 1, a Conv with mirrored taps is the faster adjoint.
    taps = t.reshaped(weight, groups, stored[0] // groups, stored[1], window.taps)
    taps = t.Transpose(t.Slice(taps, [-1], [-window.taps - 1], [3], [-1]), perm=[0, 2, 1, 3])
    return t.Conv(g, t.reshaped(taps, before[1], -1, *window.size), pads=mirrored, **shared)


def _channels_first(t: Tape, x: str, rank: int) -> str:
    return t.Transpose(x, perm=[1, 0, *range(2, rank)])


def _by_conv(t: Tape, x: str, wide: Shape, g: str, narrow: Shape, window: Window, pads: list[int], groups: int) -> str:
    """A weight's gradient, as a Conv in which the batch and the channels change places."""
    rank, each = len(wide), wide[1] // groups
    x = t.reshaped(t.Transpose(t.reshaped(x, wide[0], groups, each, -1), perm=[2, 1, 0, 3]), each, -1, *wide[2:])
    g = t.Conv(
        x, _channels_first(t, g, rank), pads=pads, strides=window.dilations, dilations=window.strides, group=groups
    )
    return t.Slice(_channels_first(t, g, rank), [0] * (rank - 2), list(window.size), list(range(2, rank)))


def _by_shifts(t: Tape, x: str, wide: Shape, g: str, narrow: Shape, window: Window, pads: list[int]) -> str:
    """A weight's gradient at stride 1, as one large Gemm: four times as fast as `_by_conv` on narrow layers.

    Padded alike and flattened, each tap is an offset between the two. The last axis's offsets go on `g`, so that a
    3×3 kernel takes three copies of each side instead of nine of one.
    """
    count, reach = len(window.size), [r - 1 for r in window.reach]
    sides = [size + r for size, r in zip(narrow[2:], reach)]
    steps = [d * prod(sides[axis + 1 :]) for axis, d in enumerate(window.dilations)]
    on_g = window.size[-1] if window.taps > window.size[-1] else 1
    lead = reach[-1] * (on_g > 1)
    offsets = [int(np.dot(tap, steps)) for tap in product(*map(range, window.size))][::on_g]
    length = wide[0] * prod(sides) - offsets[-1]

    def stacked(value: str, channels: int, begin: list[int], end: list[int], starts: list[int]) -> str:
        value = _channels_first(t, value, len(wide))
        value = t.reshaped(t.Pad(value, [0, 0, *begin, 0, 0, *end]) if any(begin + end) else value, channels, -1)
        return t.Concat(*(t.Slice(value, [s], [s + length], [1]) for s in starts), axis=0) if any(reach) else value

    x = stacked(x, wide[1], pads[:count], pads[count:], offsets)
    starts = [lead - tap * steps[-1] for tap in range(on_g)]
    g = stacked(g, narrow[1], [*[0] * (count - 1), lead], [*reach[:-1], reach[-1] - lead], starts)
    table = t.reshaped(t.Gemm(g, x, transB=1), on_g, narrow[1], len(offsets), wide[1])
    return t.reshaped(t.Transpose(table, perm=[1, 3, 2, 0]), narrow[1], wide[1], *window.size)
