"""How each weighted op lays out its weight, so that all of them read as a table `[out, in, taps]`."""

from dataclasses import dataclass, field
from math import prod

import numpy as np

from ...arrays import Array, is_float
from ...methods.windows import Window
from ..core.net import Net, Node
from ..shapes.observed import Observed
from ..shapes.terms import PRODUCTS, spell


@dataclass(frozen=True)
class Kernel:
    weight: int  # which input of the node is the weight
    in_axis: int
    out_axis: int
    rank: int  # of the weight
    inputs_first: bool  # stored as [in, out]
    parts: int = 1  # Conv's `group`
    window: Window = field(default_factory=Window)

    @property
    def data(self) -> int:
        return 1 - self.weight

    def blocks(self, raw: Array) -> Array:
        """The stored weight as `[parts, out per part, in per part, taps]`; a view."""
        first, second = raw.shape[:2] if self.window.size else raw.shape[-2:]
        blocks = raw.reshape(self.parts, first // self.parts, second, self.window.taps)
        return blocks.swapaxes(1, 2) if self.inputs_first else blocks

    def from_blocks(self, blocks: Array) -> Array:
        blocks = blocks.swapaxes(1, 2) if self.inputs_first else blocks
        return blocks.reshape(self._shape(self.parts * blocks.shape[1], blocks.shape[2]))

    def table(self, raw: Array) -> Array:
        """The stored weight as `[out, in, taps]`, with zeros between the parts of a grouped Conv."""
        blocks = self.blocks(raw)
        if self.parts == 1:
            return blocks[0]
        parts, out, inner, taps = blocks.shape
        table = np.zeros((parts, out, parts, inner, taps), raw.dtype)
        table[range(parts), :, range(parts)] = blocks
        return table.reshape(parts * out, parts * inner, taps)

    def from_table(self, table: Array) -> Array:
        if self.parts == 1:
            return self.from_blocks(table[None])
        split = table.reshape(self.parts, len(table) // self.parts, self.parts, -1, table.shape[2])
        return self.from_blocks(split[range(self.parts), :, range(self.parts)])

    def stored_shape(self, out: int, inner: int) -> tuple[int, ...]:
        first, second = (inner, out) if self.inputs_first else (out, inner)
        return self._shape(first, second // self.parts)

    def _shape(self, first: int, second: int) -> tuple[int, ...]:
        return (first, second, *self.window.size) if self.window.size else (*[1] * (self.rank - 2), first, second)


def window_of(node: Node, size: tuple[int, ...]) -> Window:
    """The window of a Conv, ConvTranspose or pool."""
    attrs, ones, zeros = node.attrs, (1,) * len(size), (0,) * len(size)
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
    """The layout of a node's weight, or None if it has no constant float weight."""
    kind = node.domain, node.op
    if kind not in (*PRODUCTS, ("", "Conv"), ("", "ConvTranspose"), ("", "Gemm"), ("com.microsoft", "Attention")):
        return None
    if len(node.inputs) < 2:
        return None
    left, right = net.constant(node.inputs[0]), net.constant(node.inputs[1])
    weight = right or left
    if weight is None or (left and right) or not is_float(weight.dtype) or len(weight.shape) < 2 or not weight.size:
        return None
    rank = len(weight.shape)
    if node.op in ("Conv", "ConvTranspose"):
        window = window_of(node, weight.shape[2:])
        return Kernel(1, 1, 1, rank, window.transposed, node.attrs.get("group", 1), window) if right else None
    if node.op == "Gemm":
        a, b = bool(node.attrs.get("transA")), bool(node.attrs.get("transB"))
        return Kernel(1, int(not a), 1, 2, not b) if right else Kernel(0, int(b), 0, 2, a)
    if kind in PRODUCTS:
        return _product_kernel(seen, node, int(right is not None))
    return Kernel(1, 2, 2, 2, True) if right else None


def _product_kernel(seen: Observed, node: Node, at: int) -> Kernel | None:
    """Where the weight is one matrix, and the other axes keep their order. `restate.py` brings others to this form."""
    shapes = [seen.shape[name] for name in node.inputs]
    if (terms := spell(node, shapes)) is None or (roles := terms.roles(at)) is None or prod(shapes[at][:-2]) > 1:
        return None
    (along, read, written), own, data = roles, terms.operands[at], terms.operands[1 - at]
    unit = own[-2:].replace(read, "")
    if len(read) > 1 or len(unit) > 1 or unit not in written or data.replace(read, "") != along:
        return None
    if shapes[at][own.index(read)] != shapes[1 - at][data.index(read)]:
        return None
    return Kernel(at, data.index(read), terms.result.index(unit), len(own), own[-2] == read)
