"""Conv and ConvTranspose."""

from dataclasses import dataclass
from itertools import product
from math import prod

import numpy as np

from ...methods.windows import Window
from ..core.net import Node
from ..layers.kernels import kernel_of, window_of
from ..layers.layer import is_depthwise
from ..units.tracer import Editor, Tracer, along
from .tape import Shape, Tape
from .weighted import refuse_computed_weights

_WEIGHT = 1  # input indices
_BIAS = 2
_FEW_CHANNELS = 64  # a gradient with no more channels than this is cheap to copy; see `_weight_gradient_by_gemm`


def units(tracer: Tracer, node: Node) -> None:
    """Pass channels through a depthwise convolution. Any other one is a layer, or else has computed weights."""
    source = node.inputs[0]
    output = node.outputs[0]
    kernel = kernel_of(tracer.net, tracer.seen, node)
    is_constant = all(tracer.net.constant(name) for name in node.inputs[1:] if name)
    if kernel is None or not is_constant or not is_depthwise(kernel, tracer.seen.shape[source][1]):
        refuse_computed_weights(tracer, node)
        return
    reason = f"{node} reads it along another axis"
    channels = tracer.only(source, 1, reason)
    if channels is None or channels.size == 1:
        tracer.refuse(node, reason)
        return

    multiplier = tracer.seen.shape[output][1] // channels.size
    labels = channels.repeat(multiplier, 1)
    filters = channels if kernel.window.transposed else labels  # along the weight's first axis
    cuts = [tracer.cut(node, _WEIGHT, along(filters, 0, kernel.rank), gain=True)]
    if node.input(_BIAS):
        cuts.append(tracer.cut(node, _BIAS, labels.ravel()))
    if filters.size < labels.size:
        tracer.derive(output, [labels], "opaque")
    else:
        tracer.derive(output, [labels], "general" if node.input(_BIAS) else "linear", kernel.window.even, cuts)

    def edit(editor: Editor) -> None:
        kept = editor.kept(channels)
        if kept:
            _, mask = kept
            editor.net.set_attribute(node.key, "group", int(mask.sum()))

    tracer.edits.append(edit)


def macs(node: Node, inputs: list[Shape], outputs: list[Shape]) -> int:
    """Count MACs: each element of a Conv's output, or of a ConvTranspose's input, meets one filter."""
    elements = prod(outputs[0] if node.op == "Conv" else inputs[0])
    return elements * prod(inputs[_WEIGHT][1:])


@dataclass(frozen=True)
class _ConvGeometry:
    """How a convolution's windows lie on its input, at the shapes of the tape."""

    window: Window
    groups: int
    begin: list[int]  # the padding before each spatial axis
    end: list[int]  # the padding after it; negative where no window reads the last positions

    @property
    def pads(self) -> list[int]:
        """The padding as ONNX's attribute."""
        return [*self.begin, *(max(amount, 0) for amount in self.end)]

    @property
    def is_strided(self) -> bool:
        """Whether the window moves by more than one position along some axis."""
        return set(self.window.strides) != {1}


@dataclass(frozen=True)
class _FeatureMap:
    """A value on the tape with its shape, `[batch, channels, *positions]`."""

    name: str
    shape: Shape


def gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Conv or ConvTranspose, which are each other's adjoints, at the input, the weight or the bias."""
    before = tape.shape[node.inputs[0]]
    after = tape.shape[node.outputs[0]]
    if index == _BIAS:
        per_sample = tape.ReduceSum(tape.reshaped(grad, *after[:2], -1), axes=[2])
        return tape.Reshape(tape.ReduceSum(per_sample, axes=[0]), [-1])

    window = window_of(node, tape.shape[node.inputs[_WEIGHT]][2:])
    begin = window.begin(before[2:], after[2:])
    end = [total - amount for total, amount in zip(window.overhang(before[2:], after[2:]), begin)]
    geometry = _ConvGeometry(window, node.attrs.get("group", 1), begin, end)
    if index != _WEIGHT:
        return _input_gradient(tape, node, grad, geometry)

    x = _FeatureMap(node.inputs[0], before)
    at_output = _FeatureMap(grad, after)
    if window.transposed:  # its weight is that of the Conv which runs the other way
        return _weight_gradient_by_conv(tape, at_output, x, geometry)
    if geometry.groups > 1 or geometry.is_strided:
        return _weight_gradient_by_conv(tape, x, at_output, geometry)
    return _weight_gradient_by_gemm(tape, x, at_output, geometry)


def _input_gradient(tape: Tape, node: Node, grad: str, geometry: _ConvGeometry) -> str:
    window = geometry.window
    groups = geometry.groups
    weight = node.inputs[_WEIGHT]
    weight_shape = tape.shape[weight]
    attrs = {"group": groups, "strides": window.strides, "dilations": window.dilations}
    if window.transposed:
        return tape.Conv(grad, weight, pads=geometry.pads, **attrs)

    # At stride 1, a Conv with mirrored taps is the faster adjoint, unless there is a large weight to mirror.
    mirrored_pads = [reach - 1 - pad for reach, pad in zip(window.reach * 2, geometry.begin + geometry.end)]
    has_large_weight = window.taps > 1 and groups == 1 and prod(weight_shape) > prod(tape.shape[node.outputs[0]])
    if geometry.is_strided or min(mirrored_pads) < 0 or has_large_weight:
        unread = [max(-amount, 0) for amount in geometry.end]
        return tape.ConvTranspose(grad, weight, pads=geometry.pads, output_padding=unread, **attrs)

    if window.taps == 1 and groups == 1:
        mirrored = tape.Transpose(tape.reshaped(weight, *weight_shape[:2]))
    else:
        blocks = tape.reshaped(weight, groups, weight_shape[0] // groups, weight_shape[1], window.taps)
        reversed_taps = tape.Slice(blocks, [-1], [-window.taps - 1], [3], [-1])
        mirrored = tape.Transpose(reversed_taps, perm=[0, 2, 1, 3])
    channels = tape.shape[node.inputs[0]][1]
    return tape.Conv(grad, tape.reshaped(mirrored, channels, -1, *window.size), pads=mirrored_pads, **attrs)


def _swap_batch_and_channels(tape: Tape, x: str, rank: int) -> str:
    return tape.Transpose(x, perm=[1, 0, *range(2, rank)])


def _weight_gradient_by_conv(tape: Tape, x: _FeatureMap, grad: _FeatureMap, geometry: _ConvGeometry) -> str:
    """Return the gradient at a Conv's weight, as a Conv in which the batch and the channels change places."""
    window = geometry.window
    batch, channels, *positions = x.shape
    rank = len(x.shape)
    per_group = channels // geometry.groups
    grouped = tape.reshaped(x.name, batch, geometry.groups, per_group, -1)
    images = tape.reshaped(tape.Transpose(grouped, perm=[2, 1, 0, 3]), per_group, -1, *positions)
    filters = _swap_batch_and_channels(tape, grad.name, rank)
    taps = tape.Conv(
        images, filters, pads=geometry.pads, strides=window.dilations, dilations=window.strides, group=geometry.groups
    )
    taps = _swap_batch_and_channels(tape, taps, rank)
    return tape.Slice(taps, [0] * len(positions), list(window.size), list(range(2, rank)))


def _weight_gradient_by_gemm(tape: Tape, x: _FeatureMap, grad: _FeatureMap, geometry: _ConvGeometry) -> str:
    """Return the gradient at the weight of an ungrouped Conv of stride 1, as one large Gemm.

    On narrow layers this is four times as fast as `_weight_gradient_by_conv`. Once `x` and `grad` are padded to one
    size and flattened, each tap is an offset between the two, so `x` is stacked in one shifted copy for each tap. If
    `grad` has few channels, it takes the shifts along the last axis instead, so that a 3×3 kernel needs three copies
    of each side in place of nine of one.
    """
    window = geometry.window
    out_channels = grad.shape[1]
    margins = [reach - 1 for reach in window.reach]
    padded_sides = [size + margin for size, margin in zip(grad.shape[2:], margins)]
    tap_steps = [dilation * prod(padded_sides[axis + 1 :]) for axis, dilation in enumerate(window.dilations)]
    tap_offsets = [int(np.dot(tap, tap_steps)) for tap in product(*map(range, window.size))]

    grad_copies = 1
    if window.taps > window.size[-1] and out_channels <= _FEW_CHANNELS:
        grad_copies = window.size[-1]
    lead = margins[-1] if grad_copies > 1 else 0  # of the last axis's margin, the part that goes in front of `grad`
    grad_pads = [0] * (len(margins) - 1) + [lead, *margins[:-1], margins[-1] - lead]
    grad_starts = [lead - tap * tap_steps[-1] for tap in range(grad_copies)]
    x_starts = tap_offsets[::grad_copies]
    length = x.shape[0] * prod(padded_sides) - x_starts[-1]

    def shifted_copies(value: _FeatureMap, pads: list[int], starts: list[int]) -> str:
        """Return `[channels × copies, length]`: the padded and flattened value, from each of the `starts` on."""
        rows = _swap_batch_and_channels(tape, value.name, len(value.shape))
        if any(pads):
            rows = tape.Pad(rows, [0, 0, *pads[: len(margins)], 0, 0, *pads[len(margins) :]])
        rows = tape.reshaped(rows, value.shape[1], -1)
        if any(margins):
            copies = [tape.Slice(rows, [start], [start + length], [1]) for start in starts]
            rows = tape.Concat(*copies, axis=1) if len(copies) > 1 else copies[0]
        return tape.reshaped(rows, -1, length)

    x_rows = shifted_copies(x, geometry.pads, x_starts)
    grad_rows = shifted_copies(grad, grad_pads, grad_starts)
    table = tape.Gemm(grad_rows, x_rows, transB=1)
    if grad_copies > 1:
        table = tape.Transpose(tape.reshaped(table, out_channels, grad_copies, -1), perm=[0, 2, 1])
    return tape.reshaped(table, out_channels, x.shape[1], *window.size)
