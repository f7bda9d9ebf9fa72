"""The forms in which weights are stored in 8 bits, and which nodes can work on them as they are."""

from dataclasses import dataclass

import numpy as np

from ...graph.core.net import Net, Node
from ...graph.layers.weighted_nodes import weights_of
from .rounding import STORED_LEVELS, weight_steps

LEAST_SAVED_BYTES = 1000  # fewer hardly pay for the nodes that restore the weight
LEAST_WEIGHTS_PER_STEP = 16  # a step takes four bytes, so with fewer the steps take much of what is saved

# For the ops that have integer forms: which input is the weight, and which of its axes has a step for each channel.
_KERNELS = {"Conv": (1, 0), "MatMul": (1, 1), "Gather": (0, 0)}


@dataclass(frozen=True)
class WeightForm:
    """A weight, and the grid that it is rounded to. Layers that share a weight in one form share it in 8 bits too."""

    name: str
    axis: int  # along which each channel has a step of its own
    levels: int  # on each side of zero


def has_kernel(net: Net, node: Node) -> bool:
    """Whether a node is a Conv, MatMul or Gather that can work on its weight as integers."""
    if node.domain or node.op not in _KERNELS or node.attrs.get("axis"):
        return False
    index, _ = _KERNELS[node.op]
    if weights_of(net, node) != [node.inputs[index]]:
        return False
    if node.op == "Conv":
        return not node.input(2) or net.constant(node.inputs[2]) is not None
    return len(net.lazy(node.inputs[index]).shape) == 2


def step_axis(net: Net, node: Node, name: str) -> int:
    """Return the axis of a node's weight that has the steps: the one that its kernel asks for, or else the finest."""
    if has_kernel(net, node):
        _, axis = _KERNELS[node.op]
        return axis
    weight = net.array(name)
    axes = [axis for axis, size in enumerate(weight.shape) if size * LEAST_WEIGHTS_PER_STEP <= weight.size]
    axes = axes or [int(np.argmin(weight.shape))]
    return min(axes, key=lambda axis: np.square(weight_steps(weight, axis, STORED_LEVELS), dtype=float).mean())


def saved_bytes(net: Net, form: WeightForm) -> int:
    """Return how many bytes a weight saves in 8 bits, beside those that it is computed from; 0 if too few."""
    weight = net.lazy(form.name)
    stored = sum(net.lazy(name).nbytes for name in net.stored_behind(form.name))
    saved = min(stored, weight.nbytes) - weight.size - 4 * weight.shape[form.axis]
    return saved if saved >= LEAST_SAVED_BYTES else 0
