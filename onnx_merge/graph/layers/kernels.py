"""How each weighted op lays out its weight, so that all of them read as a table `[out, in, taps]`."""

from dataclasses import dataclass, field
from math import prod

import numpy as np

from ...arrays import Array, is_float
from ...methods.windows import Window
from ..core.net import Net, Node
from ..shapes.observed import Observed
from ..shapes.terms import PRODUCTS, spell

_WEIGHTED = {*PRODUCTS, ("", "Conv"), ("", "ConvTranspose"), ("", "Gemm"), ("com.microsoft", "Attention")}


@dataclass(frozen=True)
class Kernel:
    """The layout of one node's weight, which converts between the stored array and the table."""

    weight: int  # which input of the node is the weight
    in_axis: int  # the axis of the node's data that holds the input units
    out_axis: int  # the axis of its output that holds the output units
    rank: int  # of the weight
    inputs_first: bool  # stored as [in, out]
    parts: int = 1  # Conv's `group`
    window: Window = field(default_factory=Window)

    @property
    def data(self) -> int:
        """Which input of the node is the data."""
        return 1 - self.weight

    def blocks(self, raw: Array) -> Array:
        """Return a view of the stored weight as `[parts, out per part, in per part, taps]`."""
        first, second = raw.shape[:2] if self.window.size else raw.shape[-2:]
        blocks = raw.reshape(self.parts, first // self.parts, second, self.window.taps)
        return blocks.swapaxes(1, 2) if self.inputs_first else blocks

    def from_blocks(self, blocks: Array) -> Array:
        """Undo `blocks`."""
        if self.inputs_first:
            blocks = blocks.swapaxes(1, 2)
        return blocks.reshape(self._shape(self.parts * blocks.shape[1], blocks.shape[2]))

    def table(self, raw: Array) -> Array:
        """Return the stored weight as `[out, in, taps]`, with zeros between the parts of a grouped Conv."""
        blocks = self.blocks(raw)
        if self.parts == 1:
            return blocks[0]
        parts, outputs, inputs, taps = blocks.shape
        table = np.zeros((parts, outputs, parts, inputs, taps), raw.dtype)
        table[range(parts), :, range(parts)] = blocks
        return table.reshape(parts * outputs, parts * inputs, taps)

    def from_table(self, table: Array) -> Array:
        """Undo `table`. Entries between the parts of a grouped Conv are ignored."""
        if self.parts == 1:
            return self.from_blocks(table[None])
        by_part = table.reshape(self.parts, len(table) // self.parts, self.parts, -1, table.shape[2])
        return self.from_blocks(by_part[range(self.parts), :, range(self.parts)])

    def stored_shape(self, outputs: int, inputs: int) -> tuple[int, ...]:
        """Return the shape in which a table of so many rows and columns is stored."""
        if self.inputs_first:
            return self._shape(inputs, outputs // self.parts)
        return self._shape(outputs, inputs // self.parts)

    def _shape(self, first: int, second: int) -> tuple[int, ...]:
        if self.window.size:
            return (first, second, *self.window.size)
        return (1,) * (self.rank - 2) + (first, second)


def window_of(node: Node, size: tuple[int, ...]) -> Window:
    """Return the window of a Conv, ConvTranspose or pool whose kernel has this `size`."""
    attrs = node.attrs
    ones = (1,) * len(size)
    zeros = (0,) * len(size)
    auto_pad = attrs.get("auto_pad") or "NOTSET"
    if "output_shape" in attrs and auto_pad != "SAME_UPPER":
        auto_pad = "SAME_LOWER"  # ConvTranspose splits the padding that output_shape implies in this way
    return Window(
        size,
        tuple(attrs.get("strides", ones)),
        tuple(attrs.get("dilations", ones)),
        tuple(attrs.get("pads", zeros * 2)),
        auto_pad,
        node.op == "ConvTranspose",
        tuple(attrs.get("output_padding", zeros)),
    )


def kernel_of(net: Net, seen: Observed, node: Node) -> Kernel | None:
    """Return the layout of a node's weight, or None if it has no constant float weight."""
    if (node.domain, node.op) not in _WEIGHTED or len(node.inputs) < 2:
        return None
    constant_operands = [index for index in (0, 1) if net.constant(node.inputs[index])]
    if len(constant_operands) != 1:
        return None
    (index,) = constant_operands
    weight = net.lazy(node.inputs[index])
    if not is_float(weight.dtype) or len(weight.shape) < 2 or not weight.size:
        return None
    if node.op == "Gemm":
        return _gemm_kernel(node, index)
    if (node.domain, node.op) in PRODUCTS:
        return _product_kernel(seen, node, index)
    if index != 1:
        return None
    if node.op == "Attention":
        return Kernel(weight=1, in_axis=2, out_axis=2, rank=2, inputs_first=True)
    window = window_of(node, weight.shape[2:])
    return Kernel(
        weight=1,
        in_axis=1,
        out_axis=1,
        rank=len(weight.shape),
        inputs_first=window.transposed,
        parts=node.attrs.get("group", 1),
        window=window,
    )


def _gemm_kernel(node: Node, index: int) -> Kernel:
    """Return the layout for a Gemm whose weight is input `index`."""
    trans_a = bool(node.attrs.get("transA"))
    trans_b = bool(node.attrs.get("transB"))
    if index == 1:
        return Kernel(weight=1, in_axis=0 if trans_a else 1, out_axis=1, rank=2, inputs_first=not trans_b)
    return Kernel(weight=0, in_axis=1 if trans_b else 0, out_axis=0, rank=2, inputs_first=trans_a)


def _product_kernel(seen: Observed, node: Node, index: int) -> Kernel | None:
    """Return the layout for a MatMul or Einsum whose weight is input `index`.

    The weight must be one matrix, and the data's other axes must keep their order. `rewrites/canonical.py` brings
    other products to this form. Axes go by their letters in the product's Einsum equation.
    """
    shapes = [seen.shape[name] for name in node.inputs]
    terms = spell(node, shapes)
    if terms is None:
        return None
    roles = terms.roles(index)
    if roles is None or prod(shapes[index][:-2]) > 1:
        return None
    batch_axes, summed, new_axes = roles
    weight_axes = terms.operands[index]
    data_axes = terms.operands[1 - index]
    unit_axis = weight_axes[-2:].replace(summed, "")
    if len(summed) > 1 or len(unit_axis) > 1 or unit_axis not in new_axes:
        return None
    if data_axes.replace(summed, "") != batch_axes:
        return None
    if shapes[index][weight_axes.index(summed)] != shapes[1 - index][data_axes.index(summed)]:
        return None  # one of them is broadcast
    return Kernel(
        weight=index,
        in_axis=data_axes.index(summed),
        out_axis=terms.result.index(unit_axis),
        rank=len(weight_axes),
        inputs_first=weight_axes[-2] == summed,
    )
