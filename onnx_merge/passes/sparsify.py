"""Zeroes the smallest weights of the whole model, ahead of lossless reduction."""

from collections.abc import Collection

import numpy as np

from ..arrays import Array
from ..graph.core.net import Net
from ..graph.layers.kernels import kernel_of
from ..graph.units.groups import Group, Structure


def sparsify(structure: Structure, share: float, whole: Collection[Group]) -> Net:
    """The layers that write the `whole` groups keep their weights."""
    net = structure.net
    kept = {layer.key for group in whole for layer in group.rows} | {layer.key for layer in structure.selected}
    uses: dict[str, list[tuple[int, int]]] = {}
    for node in net.nodes.values():
        if node.key not in kept and (kernel := kernel_of(net, structure.seen, node)):
            uses.setdefault(node.inputs[kernel.weight], []).append((node.key, kernel.weight))

    def magnitudes(name: str) -> Array:
        """Bit patterns, which sort as the magnitudes do."""
        return np.abs(net.array(name)).astype(np.float32).view(np.uint32)

    # Two histograms, of the upper and the lower 16 bits, find the threshold with one weight in memory at a time.
    left, threshold = round(share * sum(net.array(name).size for name in uses)), 0
    for shift in (16, 0):
        counts = np.zeros(2**16, int)
        for bits in map(magnitudes, uses):
            counts += np.bincount(
                (bits if shift else bits[bits >> 16 == threshold >> 16]).ravel() >> shift & 0xFFFF, minlength=2**16
            )
        bucket = int(np.searchsorted(np.cumsum(counts), left))
        left, threshold = left - int(counts[:bucket].sum()), threshold | bucket << shift
    result = net.copy()
    for name, slots in uses.items():
        small = (bits := magnitudes(name)) < threshold
        ties = np.flatnonzero(bits == threshold)[:left]
        small.flat[ties], left = True, left - len(ties)
        for key, index in slots:
            result.put(key, index, np.where(small, 0, net.array(name)))
    return result
