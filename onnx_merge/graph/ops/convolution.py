"""Conv and ConvTranspose."""

from itertools import product
from math import prod

import numpy as np

from ...methods.windows import Window
from ..core.net import Node
from ..layers.kernels import kernel_of, window_of
from ..layers.layer import is_depthwise
from ..units.tracer import Editor, Tracer, along
from .tape import Shape, Tape
from .weighted import computed_weights


def units(t: Tracer, node: Node) -> None:
    """A Conv or ConvTranspose that is no layer: depthwise, or with weights that are not constants."""
    source, kernel = node.inputs[0], kernel_of(t.net, t.seen, node)
    constant = all(t.net.constant(name) for name in node.inputs[1:] if name)
    if kernel is None or not constant or not is_depthwise(kernel, t.seen.shape[source][1]):
        return computed_weights(t, node)
    if (channels := t.only(source, 1, f"{node} reads it along another axis")) is None or channels.size == 1:
        return t.refuse(node, f"{node} reads it along another axis")
    multiplier = t.seen.shape[node.outputs[0]][1] // channels.size
    labels = channels.repeat(multiplier, 1)
    owners = channels if kernel.window.transposed else labels
    cuts = [t.cut(node, 1, along(owners, 0, kernel.rank), gain=True)]
    if node.input(2):
        cuts.append(t.cut(node, 2, labels.ravel()))
    if owners.size < labels.size:
        t.derive(node.outputs[0], [labels], "opaque")
    else:
        t.derive(node.outputs[0], [labels], "general" if node.input(2) else "linear", kernel.window.even, cuts)

    def edit(e: Editor) -> None:
        if kept := e.kept(channels):
            e.net.set_attribute(node.key, "group", int(kept[1].sum()))

    t.edits.append(edit)


def macs(node: Node, x: list[Shape], y: list[Shape]) -> int:
    return prod((y if node.op == "Conv" else x)[0]) * prod(x[1][1:])


def gradient(t: Tape, node: Node, g: str, index: int) -> str:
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
    if (
        set(window.strides) != {1}
        or min(mirrored) < 0
        or (window.taps > 1 and groups == 1 and prod(stored) > prod(after))
    ):
        return t.ConvTranspose(g, weight, pads=pads, output_padding=[max(-e, 0) for e in end], **shared)
    # At stride 1, a Conv with mirrored taps is the faster adjoint, unless the weight is the larger thing to turn.
    if window.taps == groups == 1:
        taps = t.Transpose(t.reshaped(weight, *stored[:2]))
    else:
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

    Padded alike and flattened, each tap is an offset between the two. The last axis's offsets go on `g` if that has few
    channels, so that a 3×3 kernel takes three copies of each side instead of nine of one.
    """
    count, reach = len(window.size), [r - 1 for r in window.reach]
    sides = [size + r for size, r in zip(narrow[2:], reach)]
    steps = [d * prod(sides[axis + 1 :]) for axis, d in enumerate(window.dilations)]
    on_g = window.size[-1] if window.taps > window.size[-1] and narrow[1] <= 64 else 1
    lead = reach[-1] * (on_g > 1)
    offsets = [int(np.dot(tap, steps)) for tap in product(*map(range, window.size))][::on_g]
    length = wide[0] * prod(sides) - offsets[-1]

    def stacked(value: str, channels: int, begin: list[int], end: list[int], starts: list[int]) -> str:
        value = _channels_first(t, value, len(wide))
        value = t.reshaped(t.Pad(value, [0, 0, *begin, 0, 0, *end]) if any(begin + end) else value, channels, -1)
        shifted = [t.Slice(value, [start], [start + length], [1]) for start in starts] if any(reach) else [value]
        return t.reshaped(t.Concat(*shifted, axis=1) if len(shifted) > 1 else shifted[0], -1, length)

    x = stacked(x, wide[1], pads[:count], pads[count:], offsets)
    starts = [lead - tap * steps[-1] for tap in range(on_g)]
    g = stacked(g, narrow[1], [*[0] * (count - 1), lead], [*reach[:-1], reach[-1] - lead], starts)
    table = t.Gemm(g, x, transB=1)
    table = t.Transpose(t.reshaped(table, narrow[1], on_g, -1), perm=[0, 2, 1]) if on_g > 1 else table
    return t.reshaped(table, narrow[1], wide[1], *window.size)
