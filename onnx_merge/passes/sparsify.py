"""Zeroes the smallest weights of the whole model, ahead of lossless reduction."""

from collections.abc import Collection

import numpy as np

from ..arrays import Array
from ..graph.core.aliases import Slot
from ..graph.core.net import Net
from ..graph.layers.kernels import kernel_of
from ..graph.units.groups import Group, Structure

HALF_BITS = 16  # of a float32
BUCKETS = 2**HALF_BITS


def sparsify(structure: Structure, share: float, whole: Collection[Group]) -> Net:
    """Return a net in which this `share` of all weights, the smallest in magnitude, is zero.

    The layers that write the `whole` groups keep their weights, and do not count.
    """
    net = structure.net
    slots_by_weight = _weight_slots(structure, whole)
    total = sum(net.array(name).size for name in slots_by_weight)
    threshold, ties_left = _threshold(net, slots_by_weight, round(share * total))

    result = net.copy()
    for name, slots in slots_by_weight.items():
        bits = _magnitude_bits(net, name)
        zeroed = bits < threshold
        ties = np.flatnonzero(bits == threshold)[:ties_left]
        zeroed.flat[ties] = True
        ties_left -= len(ties)
        for key, index in slots:
            result.put(key, index, np.where(zeroed, 0, net.array(name)))
    return result


def _weight_slots(structure: Structure, whole: Collection[Group]) -> dict[str, list[Slot]]:
    """Return the names of the weights that may be sparsified, each with the node inputs that read it."""
    spared = {layer.key for group in whole for layer in group.rows} | {layer.key for layer in structure.selected}
    slots: dict[str, list[Slot]] = {}
    for node in structure.net.nodes.values():
        if node.key in spared:
            continue
        kernel = kernel_of(structure.net, structure.seen, node)
        if kernel:
            slots.setdefault(node.inputs[kernel.weight], []).append((node.key, kernel.weight))
    return slots


def _magnitude_bits(net: Net, name: str) -> Array:
    """Return the float32 bit patterns of a weight's magnitudes, which sort as the magnitudes do."""
    return np.abs(net.array(name)).astype(np.float32).view(np.uint32)


def _threshold(net: Net, names: Collection[str], count: int) -> tuple[int, int]:
    """Return the bit pattern of the `count`-th smallest magnitude, and how many of the `count` are equal to it.

    Two histograms, of the upper and then of the lower half of the bits, find it with one weight in memory at a time.
    """
    histogram = np.zeros(BUCKETS, int)
    for name in names:
        histogram += np.bincount(_magnitude_bits(net, name).ravel() >> HALF_BITS, minlength=BUCKETS)
    upper, count = _find_bucket(histogram, count)

    histogram = np.zeros(BUCKETS, int)
    for name in names:
        bits = _magnitude_bits(net, name)
        in_bucket = bits[(bits >> HALF_BITS) == upper]
        histogram += np.bincount(in_bucket % BUCKETS, minlength=BUCKETS)
    lower, count = _find_bucket(histogram, count)
    return upper * BUCKETS + lower, count


def _find_bucket(histogram: Array, count: int) -> tuple[int, int]:
    """Return the bucket that holds the `count`-th smallest value, and how many of the `count` lie in that bucket."""
    bucket = int(np.searchsorted(np.cumsum(histogram), count))
    return bucket, count - int(histogram[:bucket].sum())
