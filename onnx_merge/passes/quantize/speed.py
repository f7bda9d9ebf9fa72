"""The time that int8 saves or costs on one sample, in nanoseconds of one thread, from shapes alone.

The formulas follow the kernel that onnxruntime picks for each shape. Their coefficients are fitted to its profiles on
an x86 CPU with AVX-512 and VNNI; `benchmarks/int8_speed.py` checks the choices that they lead to.
"""

from dataclasses import dataclass
from math import prod

from ...graph.core.net import Node
from ...graph.shapes.observed import Observed
from .sites import Scheme, Site

NODE = 400.0  # to start a node
BLOCK = 16  # channels that the kernels compute at once
AVX2_BLOCK = 8  # without AVX-512. Int8 must not lose to a grouped float Conv that is fast only on such a CPU.
WEIGHT_WORTH = 0.01  # what a weight in 8 bits counts for, where it saves bytes and no time
LEAST_SAVED_BYTES = 1000  # fewer hardly pay for the nodes that restore the weight
# What the integer kernel of an op between Convs takes beyond the float one, for each element of its output.
_EXTRA = {"Add": 0.06, "Mul": 0.1, "Sigmoid": 0.1, "LeakyRelu": 0.23, "Concat": 0.15}


def time_saved(seen: Observed, site: Site) -> float:
    """By a site's own kernel, without the conversions around it. It is negative where int8 is slower."""
    node = site.node
    if site.scheme in (Scheme.TABLE, Scheme.STORED):
        shape = seen.shape[site.weight]
        steps = 1 if site.channel_axis is None else shape[site.channel_axis]
        return WEIGHT_WORTH * prod(shape) if 3 * prod(shape) - 4 * steps >= LEAST_SAVED_BYTES else 0.0
    if site.scheme is Scheme.PRODUCT:
        return _matmul_saved(seen, node)
    if node.op == "Conv":
        conv = _Conv.of(seen, node)
        return conv.float_time() - conv.int8_time()
    elements = _elements(seen, node.outputs[0])
    extra = _EXTRA.get(node.op, 0.0) * elements
    channels = seen.shape[node.outputs[0]][1]
    if node.op in ("Add", "Mul") and len({seen.shape[name] for name in node.inputs}) > 1 and channels % BLOCK:
        extra += 20 * elements / channels  # it broadcasts pixel by pixel
    return -extra


def conversion_time(seen: Observed, scheme: Scheme, name: str) -> float:
    """To bring a value to or from 8 bits. For a MatMul, that is with a scale for each row."""
    if scheme is Scheme.STATIC:
        return 4 * NODE + 0.2 * _elements(seen, name)  # the layout changes too
    return 9 * NODE + 0.35 * _elements(seen, name) + 50 * _rows(seen, name)


def calibration_saving(seen: Observed, name: str) -> float:
    """Of a calibrated grid for the input of a MatMul, beside a scale for each row."""
    return 5 * NODE + 0.23 * _elements(seen, name) + 35 * _rows(seen, name)


def _elements(seen: Observed, name: str) -> int:
    """An axis whose length follows the data may have been empty in the run that was observed."""
    return prod(max(size, 1) for size in seen.shape[name])


def _rows(seen: Observed, name: str) -> int:
    return _elements(seen, name) // seen.shape[name][-1]


def _padded(channels: int) -> int:
    return -(-channels // BLOCK) * BLOCK


def _matmul_saved(seen: Observed, node: Node) -> float:
    """Few rows wait for the weights to be read, and many for the arithmetic."""
    rows = _rows(seen, node.inputs[0])
    inputs, units = seen.shape[node.inputs[1]]
    weights = inputs * _padded(units)
    in_float = weights * max(0.009 * rows, 0.045)
    in_int8 = weights * max(0.0025 * rows, 0.014) + 0.2 * rows * units + 4 * NODE
    return in_float - in_int8


@dataclass(frozen=True)
class _Conv:
    groups: int
    inputs: int  # channels of one group
    units: int
    taps: int
    axes: int  # spatial ones
    pixels: int  # of the output
    pointwise: bool  # whether it reads its input in place, with no windows to gather

    @classmethod
    def of(cls, seen: Observed, node: Node) -> _Conv:
        channels, inputs, *window = seen.shape[node.inputs[1]]
        groups = node.attrs.get("group", 1)
        pixels = _elements(seen, node.outputs[0]) // channels
        pointwise = prod(window) == prod(node.attrs.get("strides", [])) == 1 and not any(node.attrs.get("pads", []))
        return cls(groups, inputs, channels // groups, prod(window), len(window), pixels, pointwise)

    @property
    def depthwise(self) -> bool:
        return self.groups > 1 and self.inputs == self.units == 1

    @property
    def reads(self) -> int:
        """Input elements, each counted once for every window that holds it."""
        return self.pixels * self.groups * self.inputs * self.taps

    @property
    def writes(self) -> int:
        return self.pixels * self.groups * self.units

    @property
    def weights(self) -> int:
        return self.groups * self.units * self.inputs * self.taps

    def float_time(self) -> float:
        """In the blocked layout where the channels allow it, and otherwise as a matrix product for each group."""
        if self.axes == 2 and self.depthwise and self.groups % 4 == 0:
            return 0.012 * self.reads + 0.06 * self.writes
        if self.groups == 1:
            blocked = self.inputs < BLOCK or self.inputs % 4 == 0
            units = _padded(self.units)
        else:
            blocked = self.inputs % AVX2_BLOCK == 0 and self.units % AVX2_BLOCK == 0
            units = self.units
        common = 0.05 * self.weights
        if self.axes == 2 and blocked:
            return common + (0.007 * units + 0.09) * self.reads + 0.03 * self.writes
        gathering = 0.38 if self.axes > 2 else 0.17
        if self.pointwise:
            gathering = 0.0
        return common + (0.01 * self.units + gathering) * self.reads + 0.09 * self.writes + 70 * self.groups

    def int8_time(self) -> float:
        """Channels come last. Depthwise Convs, and ungrouped ones with channels in fours, have kernels of their own.

        Any other copies the channels of each group, tap by tap, into a matrix. With few channels in a group, that
        takes several times as long as the whole Conv in float.
        """
        windows = 0 if self.pointwise else self.pixels * self.taps
        common = 2 * NODE + 0.015 * self.weights
        pointing = (6.0 if self.axes > 2 else 0.6) * windows
        if self.depthwise and self.groups % BLOCK == 0:
            return common + pointing + 0.0165 * self.reads + 0.03 * self.writes
        if self.depthwise:
            return common + pointing + 0.5 * (self.groups % 8) * windows + 0.055 * self.reads + 0.15 * self.writes
        arithmetic = (0.002 * _padded(self.units) + 0.025) * self.reads
        if self.groups == 1 and self.units >= BLOCK and self.inputs % 4 == 0 and self.units % 4 == 0:
            return common + pointing + arithmetic + 0.05 * self.writes
        copying = self.groups * ((7.0 if self.axes > 2 else 2.0) * windows + 4.5 * self.pixels)
        return common + copying + arithmetic + 0.14 * self.writes
