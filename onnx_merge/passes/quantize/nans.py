"""Keeps a NaN from vanishing where a value is rounded to a calibrated grid, which has no place for one.

Such a value is summed before it is rounded: over each sample for a Conv, and over each row for a MatMul. The sum less
itself is 0 or NaN, and is added to the result. That is put off while ops keep samples or rows apart and make no NaN of
their own, so a whole int8 network needs one sum at its input and one Add after its last pooling.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from ...graph.core.net import Net, Node
from ...graph.ops import Trait, has_trait
from ...graph.shapes.observed import Observed
from .weights import has_kernel


@dataclass(frozen=True, order=True)
class Check:
    """A sum that is NaN where a sample or row of a value holds one. It keeps the value's rank."""

    value: str
    axes: tuple[int, ...]  # those that are summed


def is_mild(net: Net, node: Node) -> bool:
    """Whether a node is elementwise, and gives finite values of moderate size for such inputs."""
    if node.op == "Div" and not node.domain:
        return net.constant(node.inputs[1]) is not None and bool(net.array(node.inputs[1]).all())
    return has_trait(node, Trait.MILD)


def keeps_rows(net: Net, seen: Observed, node: Node) -> bool:
    """Whether a node makes no NaN, and computes each row along the last axis from the same row of its inputs."""
    if not _keeps_rank(net, seen, node):
        return False
    return is_mild(net, node) or (node.op == "MatMul" and has_kernel(net, node))


def keeps_samples(net: Net, seen: Observed, node: Node) -> bool:
    """Whether a node makes no NaN, and computes each item along the first axis from the same item of its inputs."""
    if keeps_rows(net, seen, node):
        return True
    if node.domain or not _keeps_rank(net, seen, node):
        return False
    shape = seen.shape[node.outputs[0]]
    if node.op in ("Concat", "Split"):
        return node.attrs.get("axis", 0) % len(shape) != 0
    if node.op in ("Slice", "ReduceMean"):
        axes_input = node.input(3 if node.op == "Slice" else 1)
        axes = node.attrs.get("axes") or seen.values(axes_input) or [0]  # unknown axes may include the first
        return all(axis % len(shape) != 0 for axis in axes)
    if node.op in ("Resize", "Pad"):
        keeps_count = shape[0] == seen.shape[node.inputs[0]][0] > 0
        crops = node.op == "Resize" and bool(node.input(1))  # it has a region of interest
        return keeps_count and not crops
    return has_trait(node, Trait.SPATIAL)


def _computed(net: Net, seen: Observed, node: Node) -> list[str]:
    """Return a node's float inputs that are not constants."""
    return [name for name in node.reads if seen.is_float(name) and not net.constant(name)]


def _keeps_rank(net: Net, seen: Observed, node: Node) -> bool:
    """Whether a node gives float32 tensors with as many axes as each of its computed inputs has."""
    if not all(seen.dtype.get(name) == np.float32 for name in node.outputs):
        return False
    rank = seen.rank(node.outputs[0])
    return rank > 0 and all(seen.rank(name) == rank for name in _computed(net, seen, node))


def plan_checks(
    net: Net, seen: Observed, static: Collection[int], calibrated: Collection[int], judged: Collection[str]
) -> dict[str, list[Check]]:
    """Return the values at which NaN is put back, each with the checks to add to it.

    `static` holds the keys of the nodes that take and give 8 bits, and `calibrated` those of the MatMuls whose input
    is rounded to a calibrated grid.
    """
    users = net.users()
    shown = {*judged, *net.outputs}
    plan: dict[str, list[Check]] = {}
    owed: dict[str, set[Check]] = {}  # for a value, the checks that are yet to be added to what is computed from it
    covered: set[str] = set()  # the values that hold no NaN, since those checks stand for all that they would
    integer: dict[str, set[Check]] = {}  # the checks of a value that static nodes hand on in 8 bits

    def carries(node: Node, checks: set[Check]) -> bool:
        """Whether adding the checks after a node does what adding them before it would."""
        if has_trait(node, Trait.READS_SHAPE) or (node.key not in static and keeps_rows(net, seen, node)):
            return True
        return keeps_samples(net, seen, node) and all(check.axes[0] == 1 for check in checks)

    for node in net.ordered():
        inputs = _computed(net, seen, node)
        rounds = node.key in static or node.key in calibrated
        checks: set[Check] = set()
        for name in inputs:
            if node.key in static and name in integer:
                checks |= integer[name]
                continue
            checks |= owed.get(name, set())
            if rounds and name not in covered:
                first = 1 if node.key in static else seen.rank(name) - 1
                checks.add(Check(name, tuple(range(first, seen.rank(name)))))
        if not checks or has_trait(node, Trait.READS_SHAPE):
            continue
        for name in node.outputs:
            if node.key in static:
                integer[name] = checks
            if name in shown or not all(carries(user, checks) for user in users.get(name, [])):
                plan[name] = sorted(checks)
                continue
            owed[name] = checks
            if rounds or covered.issuperset(inputs):
                covered.add(name)
    return plan
