"""Describes what onnxruntime's CPU provider does for one node, as amounts of work of named kinds.

An operation's time is the sum of its amounts, each times the CPU's rate for that kind of work (see `cpus.py`). The
formulas follow the kernel that onnxruntime picks for each shape, so they have its cliffs. Above all, it runs 2-D Convs
and pools on channels that are packed in blocks (its NCHWc layout), but only at some channel counts. At any other, the
node takes a general kernel, and its values are unpacked before it and packed again after it. The conditions are those
of onnxruntime's `nchwc_transformer.cc`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Flag, auto
from math import prod
from typing import Any, Self

import numpy as np

type Count = Any  # a number, or an array of them to describe many sizes at once

ALIGNMENT = 4  # a Conv pads its channels to whole blocks if they are a multiple of this
PANEL = 16  # the columns that a matrix kernel computes at once, in float and in int8
FILTER_SET = 4  # the blocks of output channels that a blocked Conv computes in one pass over its input


class Scales(Flag):
    """Which of an operation's two widths an amount of work is proportional to."""

    NEITHER = 0
    OUTPUTS = auto()
    INPUTS = auto()
    BOTH = OUTPUTS | INPUTS


@dataclass(frozen=True)
class Work:
    """An amount of one kind of work, such as multiply-accumulates or elements written."""

    kind: str
    amount: Count
    scales: Scales = Scales.NEITHER


@dataclass(frozen=True, kw_only=True)
class Operation:
    """A node that turns `inputs` channels into `outputs` channels at each of some `positions`.

    Positions count the pixels, tokens or rows of the output, over the whole batch.
    """

    outputs: Count
    inputs: Count = 1
    positions: Count = 1
    int8: bool = False

    def work(self, block: int) -> Iterable[Work]:
        """List the work on a CPU that packs channels in blocks of `block`."""
        raise NotImplementedError

    @property
    def macs(self) -> Count:
        """Its multiply-accumulates."""
        return 0

    def narrowed(self, output_share: Count, input_share: Count) -> Self:
        """Return the same operation with only a share of its channels on each side."""
        outputs = np.rint(self.outputs * output_share)
        inputs = np.rint(self.inputs * input_share)
        return replace(self, outputs=outputs, inputs=inputs)

    def batched(self, samples: int) -> Self:
        """Return the same operation on so many times the samples."""
        return replace(self, positions=self.positions * samples)


@dataclass(frozen=True, kw_only=True)
class Convolution(Operation):
    """A Conv or ConvTranspose. A depthwise one has a group for each input channel, however many are left."""

    window: tuple[int, ...]  # the kernel's size along each spatial axis
    groups: int = 1
    depthwise: bool = False
    row: int = 1  # the positions along the last axis of the output
    stride: int = 1  # the product over all axes
    transposed: bool = False  # then `positions` are those of the input
    among_packed: bool = False  # whether its neighbours are packed, so that the general kernel needs conversions

    def work(self, block: int) -> Iterator[Work]:
        if self.int8:
            yield from self._int8_work()
            return
        blocked = self.is_blocked(block)
        depthwise = self._is_plain_depthwise
        few_inputs = (self._groups == 1) & (self.inputs < block)
        yield from _where(blocked & depthwise, self._depthwise_work(block))
        yield from _where(blocked & few_inputs, self._stem_work(block))
        yield from _where(blocked & np.logical_not(depthwise | few_inputs), self._blocked_work(block))
        yield from _where(np.logical_not(blocked), self._general_work())

    @property
    def macs(self) -> Count:
        return self.positions * self.outputs * self.inputs * self._taps / self._groups

    def is_blocked(self, block: int) -> Count:
        """Tell whether onnxruntime runs the float Conv on blocks of channels."""
        if len(self.window) != 2 or self.transposed:
            return False
        groups = self._groups
        dense = (groups == 1) & ((self.inputs < block) | (self.inputs % ALIGNMENT == 0))
        depthwise = self._is_plain_depthwise & (self.outputs % ALIGNMENT == 0)
        grouped = (self.inputs % (groups * block) == 0) & (self.outputs % (groups * block) == 0)
        return dense | depthwise | grouped

    @property
    def _groups(self) -> Count:
        return self.inputs if self.depthwise else self.groups

    @property
    def _is_plain_depthwise(self) -> Count:
        """Whether each of several input channels makes exactly one output channel."""
        return self.depthwise & (self.inputs == self.outputs) & (self.inputs > 1)

    @property
    def _taps(self) -> int:
        return prod(self.window)

    @property
    def _is_pointwise(self) -> bool:
        """Whether it reads its input in place, with no windows to gather."""
        return self._taps == self.stride == 1

    @property
    def _weight_scales(self) -> Scales:
        return Scales.OUTPUTS if self.depthwise else Scales.BOTH

    def _depthwise_work(self, block: int) -> Iterator[Work]:
        writes = _padded(self.outputs, block) * self.positions
        yield Work("conv start", 1)
        yield Work("depthwise tap", writes * self._taps, Scales.OUTPUTS)
        yield Work("depthwise edge tap", writes * self._taps / self.row, Scales.OUTPUTS)
        yield Work("depthwise write", writes, Scales.OUTPUTS)

    def _stem_work(self, block: int) -> Iterator[Work]:
        """With less than a block of input channels, it reads them unpacked, and adds to its output once for each."""
        writes = _padded(self.outputs, block) * self.positions
        yield Work("conv start", 1)
        yield Work("stem mac", writes * self.inputs * self._taps, Scales.BOTH)
        yield Work("stem pass", writes * self.inputs, Scales.BOTH)
        yield Work("blocked write", writes, Scales.OUTPUTS)

    def _blocked_work(self, block: int) -> Iterator[Work]:
        """The positions at the ends of each row take a slower path, which matters on small pictures."""
        outputs = _padded(self.outputs, block)
        inputs = _padded(self.inputs, block)
        weights = outputs * inputs * self._taps / self._groups
        passes = np.ceil(outputs / self._groups / (FILTER_SET * block))
        reads = inputs * self._taps * self.positions
        yield Work("conv start", 1)
        yield Work("pointwise mac" if self._taps == 1 else "blocked mac", weights * self.positions, Scales.BOTH)
        if not self._is_pointwise:
            yield Work("blocked edge mac", weights * self.positions / self.row, Scales.BOTH)
        yield Work("blocked weight", weights, Scales.BOTH)
        yield Work("blocked pass", reads * passes, Scales.BOTH)
        yield Work("blocked read", reads, Scales.INPUTS)
        yield Work("blocked write", outputs * self.positions, Scales.OUTPUTS)

    def _general_work(self) -> Iterator[Work]:
        """Each group copies its windows into a matrix, and multiplies that by its weights."""
        weights = self.outputs * self.inputs * self._taps / self._groups
        reads = self.inputs * self._taps * self.positions
        writes = self.outputs * self.positions
        yield Work("conv start", 1)
        yield Work("general group", self._groups)
        yield Work("general mac", weights * self.positions, self._weight_scales)
        yield Work("general weight", weights, self._weight_scales)
        yield Work("general write", writes, Scales.OUTPUTS)
        if self.transposed:
            yield Work("general scatter", writes * self._taps, Scales.OUTPUTS)
            return
        yield Work("general read", reads, Scales.INPUTS)
        if not self._is_pointwise:
            adjacent = self.stride == 1 and len(self.window) <= 2
            yield Work("general gather" if adjacent else "general strided gather", reads, Scales.INPUTS)
            yield Work("general gather row", reads / self.row, Scales.INPUTS)
        if self.among_packed:
            yield from _repacking(self.inputs * self.positions * self.stride, Scales.INPUTS)
            yield from _repacking(writes, Scales.OUTPUTS)

    def _int8_work(self) -> Iterator[Work]:
        """Channels come last. Depthwise Convs, and ungrouped ones with channels in fours, have kernels of their own.

        Any other copies the channels of each group, tap by tap, into a matrix. With few channels in a group, that
        takes several times as long as the whole Conv in float. With one group, a row of the window is one copy.
        """
        groups = self._groups
        windows = 0 if self._is_pointwise else self.positions * self._taps
        suffix = " 3d" if len(self.window) > 2 else ""
        reads = self.inputs * self._taps * self.positions
        writes = self.outputs * self.positions
        depthwise = self._is_plain_depthwise
        in_fours = (self.inputs % ALIGNMENT == 0) & (self.outputs % ALIGNMENT == 0)
        direct = (groups == 1) & (self.outputs >= PANEL) & in_fours
        macs = _padded(self.outputs / groups, PANEL) * reads

        yield Work("int8 conv start", 1)
        yield Work("int8 conv weight", self.outputs * self.inputs * self._taps / groups, self._weight_scales)
        yield from _where(depthwise | direct, [Work(f"int8 window{suffix}", windows)])
        fast_depthwise = [
            Work("int8 depthwise tap", reads, Scales.INPUTS),
            Work("int8 depthwise write", writes, Scales.OUTPUTS),
        ]
        yield from _where(depthwise & (groups % PANEL == 0), fast_depthwise)
        slow_depthwise = [
            Work("int8 odd depthwise tap", reads, Scales.INPUTS),
            Work("int8 odd depthwise tail", groups % 8 * windows),  # the channels beyond the last full vector
            Work("int8 odd depthwise write", writes, Scales.OUTPUTS),
        ]
        yield from _where(depthwise & (groups % PANEL != 0), slow_depthwise)
        directly = [
            Work("int8 direct mac", macs, Scales.BOTH),
            Work("int8 direct read", reads, Scales.INPUTS),
            Work("int8 direct write", writes, Scales.OUTPUTS),
        ]
        yield from _where(direct, directly)
        copies = np.where((groups == 1) & (len(self.window) == 2), windows / self.window[-1], groups * windows)
        by_copying = [
            Work("int8 general mac", macs, self._weight_scales),
            Work("int8 general read", reads, Scales.INPUTS),
            Work("int8 general write", writes, Scales.OUTPUTS),
            Work(f"int8 general window{suffix}", copies),
            Work("int8 general group", groups * self.positions),
        ]
        yield from _where(np.logical_not(depthwise | direct), by_copying)


@dataclass(frozen=True, kw_only=True)
class MatrixProduct(Operation):
    """A product of `[positions, inputs]` and `[inputs, outputs]`."""

    matrices: int = 0  # how many right operands are computed, as in attention; 0 for one constant weight

    def work(self, block: int) -> Iterator[Work]:
        """A constant weight is packed once, on loading. One row waits for it to be read, and many for arithmetic."""
        weights = self.inputs * _padded(self.outputs, PANEL)
        prefix = "int8 " if self.int8 else ""
        yield Work(f"{prefix}matmul start", 1)
        yield Work(f"{prefix}matmul read", self.inputs * self.positions, Scales.INPUTS)
        yield Work(f"{prefix}matmul write", self.outputs * self.positions, Scales.OUTPUTS)
        yield Work(f"{prefix}matmul mac", weights * self.positions, Scales.BOTH)
        if self.matrices:
            yield Work("matmul matrix", self.matrices)
            yield Work("matmul packing", weights * self.matrices, Scales.BOTH)
        else:
            yield Work(f"{prefix}matmul weight", weights, Scales.BOTH)

    @property
    def macs(self) -> Count:
        return self.positions * self.outputs * self.inputs

    def batched(self, samples: int) -> Self:
        return replace(self, positions=self.positions * samples, matrices=self.matrices * samples)


@dataclass(frozen=True, kw_only=True)
class Pooling(Operation):
    """A pool over `outputs` channels, which runs on blocks only if they fill whole ones."""

    taps: int  # the inputs of one window
    stride: float  # input positions for each output position
    planar: bool  # whether it has two spatial axes
    among_packed: bool = False  # as for a Convolution

    def work(self, block: int) -> Iterator[Work]:
        reads = self.outputs * self.positions * self.taps
        yield Work("node start", 1)
        if self.int8:
            yield Work("int8 pool tap", reads, Scales.OUTPUTS)
            yield Work("int8 pool window", self.positions * self.taps)
            return
        blocked = self.is_blocked(block)
        yield from _where(blocked, [Work("blocked pool tap", reads, Scales.OUTPUTS)])
        general = [
            Work("general pool tap", reads, Scales.OUTPUTS),
            Work("general pool write", self.outputs * self.positions, Scales.OUTPUTS),
        ]
        if self.among_packed:
            general += _repacking(self.outputs * self.positions * (self.stride + 1), Scales.OUTPUTS)
        yield from _where(np.logical_not(blocked), general)

    def is_blocked(self, block: int) -> Count:
        """Tell whether onnxruntime runs the float pool on blocks of channels."""
        return self.planar & (self.outputs % block == 0)


@dataclass(frozen=True, kw_only=True)
class ConcatPiece(Operation):
    """One input of a Concat of pictures along their channels. It stays packed only if every piece fills its blocks."""

    others: tuple[int, ...]  # the channels of the other pieces

    def work(self, block: int) -> Iterator[Work]:
        elements = self.outputs * self.positions
        yield Work("element Concat", elements, Scales.OUTPUTS)
        if all(channels % block == 0 for channels in self.others):
            whole = elements + sum(self.others) * self.positions
            yield from _where(self.outputs % block != 0, _repacking(2 * whole, Scales.OUTPUTS))


@dataclass(frozen=True, kw_only=True)
class Elementwise(Operation):
    """Any op whose time follows the number of elements, which `outputs` counts for each position."""

    op: str
    rows: int = 0  # for each position, the runs of elements that it handles one by one, as a Softmax does

    def work(self, block: int) -> Iterator[Work]:
        prefix = "int8 " if self.int8 else ""
        yield Work("node start", 1)
        yield Work(f"{prefix}element {self.op}", self.outputs * self.positions, Scales.OUTPUTS)
        if self.rows:
            yield Work(f"{prefix}row {self.op}", self.rows * self.positions)


def _padded(channels: Count, block: int) -> Count:
    return channels + -channels % block


def _repacking(elements: Count, scales: Scales) -> list[Work]:
    """The work of packing channels in blocks, or of unpacking them."""
    return [Work("node start", 1), Work("element Repack", elements, scales)]


def _where(condition: Count, work: Iterable[Work]) -> Iterator[Work]:
    """Yield the work, with amounts of zero at the sizes where the condition fails."""
    if np.any(condition):
        for item in work:
            yield Work(item.kind, item.amount * condition, item.scales)
