"""Follows the entries of short vectors through the ops that compute shapes, such as Shape, Gather, Mul and Concat.

An entry is a number, a `SymbolicSize`, or None if nothing is known of it. Here any number merely stands for "constant":
`proof.py` takes its value from the observed run.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from ...arrays import Array
from ..core.net import Node
from ..ops import Trait, is_pointwise, op_types
from ..ops.indexing import sliced_indices
from ..ops.sizing import ProvedShapes, slice_ranges
from .sizes import SymbolicSize, quotient

_SOME_CONSTANT = 0
_MOVING = op_types(Trait.COPIES | Trait.REGROUPS | Trait.TRANSPOSES | Trait.PICKS)
_REARRANGING = (_MOVING - {"Dropout"}) | {"Expand"}  # a Dropout may draw at random, and an Expand only repeats entries


def is_fixed_vector(proved: ProvedShapes, name: str) -> bool:
    """Whether a value is short enough to be followed, and has the same shape at every input size."""
    return name in proved.seen.small and proved.sizes[name] == proved.seen.shape[name]


def output_entries(proved: ProvedShapes, node: Node) -> Sequence[Any]:
    """Return the entries of each of a node's outputs, which must be fixed vectors; or nothing if they are unknown."""
    if node.op in op_types(Trait.READS_SHAPE):
        dims = proved.sizes[node.inputs[0]][node.attrs.get("start", 0) : node.attrs.get("end")]
        return [dims if node.op == "Shape" else quotient(dims)]
    if not all(is_fixed_vector(proved, name) for name in node.reads):
        return []
    inputs = [proved.entries(name) for name in node.reads]
    if node.op == "Concat":
        return [np.concatenate(inputs, node.attrs.get("axis", 0))]
    if node.op in _REARRANGING and proved.constant.issuperset(node.reads[1:]):
        return _rearranged(proved, node, inputs[0])
    if node.op == "ReduceProd" and inputs[0].size > 1 and len(proved.seen.small[node.outputs[0]]) == 1:
        factors = list(inputs[0].flat)
        return [None if None in factors else quotient(factors)]
    if is_pointwise(node):
        elementwise = np.frompyfunc(partial(_pointwise_entry, node.op), len(inputs), 1)
        return [elementwise(*inputs)]
    return []


def _rearranged(proved: ProvedShapes, node: Node, x: Array) -> list[Any]:
    """Apply one of the `_REARRANGING` ops, whose other inputs are constant, to the entries `x`."""
    axis = node.attrs.get("axis", 0)
    shapes = [proved.seen.shape[name] for name in node.outputs]
    match node.op:
        case "Gather":
            return [x.take(proved.operand(node, 1), axis)]
        case "Transpose":
            return [x.transpose(node.attrs.get("perm"))]
        case "Expand":
            return [np.broadcast_to(x, shapes[0])]
        case "Slice":
            for taken in slice_ranges(proved, node):
                x = x.take(sliced_indices(x.shape[taken.axis], taken.start, taken.end, taken.step), taken.axis)
            return [x] if x.shape == shapes[0] else []
        case "Split":
            return np.split(x, np.cumsum([shape[axis] for shape in shapes])[:-1], axis)
    return [x]  # the same entries in the same order


def _pointwise_entry(op: str, *entries: Any) -> Any:
    """Return one entry of a pointwise op's result, from the entries of its inputs at that place."""
    if op == "Where" and isinstance(entries[0], bool):
        return entries[1] if entries[0] else entries[2]
    numbers = [entry for entry in entries if isinstance(entry, int | float)]
    if len(numbers) == len(entries):
        return _SOME_CONSTANT
    if None in entries:
        return None

    # From here on, some entry is a symbolic size, and those are never negative.
    has_negative = min(numbers, default=0) < 0
    if op == "Equal":
        return _SOME_CONSTANT if entries[0] == entries[1] or has_negative else None
    if op not in ("Add", "Mul", "Div") or has_negative:
        return None
    exact = None
    if op == "Mul":
        exact = quotient(entries)
    elif op == "Div":
        exact = quotient(entries[:1], entries[1:])
    elif numbers == [0]:
        exact = entries[1] if entries[0] == 0 else entries[0]
    if exact is not None:
        return exact
    return SymbolicSize((f"{op}:{hash(entries)}",))  # a new unknown, which the same computation elsewhere shares
