"""Parameters and multiply-accumulates as functions of the groups' widths."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from math import prod

import numpy as np

from ..arrays import Array, is_float
from ..graph.core.aliases import Slot
from ..graph.core.net import Node
from ..graph.layers.readers import lead_slots, new_biases, readers, tables
from ..graph.ops.macs import node_macs
from ..graph.rewrites.recurrence import is_core
from ..graph.units.groups import Structure
from ..settings import Effort
from .pricing import Cost, Factor, Term


def unit_shares(structure: Structure, labels: Array | None) -> Factor:
    """The share of a value's elements that each unit of each group holds."""
    if labels is None:
        return {}
    groups, counts = np.unique(structure.group_of[structure.unit[labels]], return_counts=True)
    return {int(g): n / labels.size / structure.groups[g].width for g, n in zip(groups, counts) if g >= 0}


def _widths(structure: Structure) -> Array:
    return np.array([group.width for group in structure.groups], int)


def _work(structure: Structure, node: Node, size: float) -> Term:
    """A node's work, which shrinks with a layer's rows and columns, or with any other node's output."""
    t = structure.trace
    if node.key in structure.layers:
        return Term(
            size, unit_shares(structure, t.rows[node.key]), unit_shares(structure, t.columns.get(node.key)), node.key
        )
    own = unit_shares(structure, t.labels.get(node.outputs[0]))
    return Term(size, own, own if is_core(node) else {}, node.key)


def macs(structure: Structure) -> Cost:
    """Multiply-accumulates for one sample."""
    sizes = ((node, node_macs(structure.seen, node)) for node in structure.net.nodes.values())
    return Cost(_widths(structure), [_work(structure, node, size) for node, size in sizes if size])


def time(structure: Structure, profile: Mapping[str, float] | None = None) -> Cost:
    """The time of one sample, in multiply-accumulates: a node with any also starts, and writes its output.

    Most other nodes are fused into these. A `profile`, by the names of values, shares the total out as measured.
    """
    terms: dict[int, list[Term]] = {}
    owners: dict[str, int] = {}  # value -> the last node with multiply-accumulates before it
    for node in structure.net.nodes.values():
        if size := node_macs(structure.seen, node):
            work, written = _work(structure, node, size), prod(structure.seen.shape.get(node.outputs[0], ()))
            terms[node.key] = [work, Term(Effort.cost(0, written, 0), work.first, {}, overhead(node.key))]
            terms[node.key].append(Term(start(node.op), {}, {}, overhead(node.key)))
        if before := [node.key] * bool(size) or [owners[name] for name in node.reads if name in owners]:
            owners |= dict.fromkeys(node.outputs, max(before))
    spent, modelled = Counter[int](), {key: sum(term.size for term in own) for key, own in terms.items()}
    for name in owners.keys() & (profile or {}):
        spent.update({owners[name]: (profile or {})[name]})
    unit = sum(modelled[key] for key in +spent) / (spent.total() or 1)
    scales = {key: unit * spent[key] / modelled[key] or 1 for key in terms}
    return Cost(_widths(structure), [replace(x, size=x.size * scales[key]) for key, own in terms.items() for x in own])


def start(op: str) -> float:
    """The time that a node takes to start. A Conv wakes the threads, and may reorder its input."""
    return Effort.cost(0, 0, 3 if op.startswith("Conv") else 0.1)


def overhead(key: int) -> int:
    """The key of the time that a node takes beside its arithmetic."""
    return -2 - key


def params(structure: Structure, total: int) -> Cost:
    """An upper bound on the stored float elements, of which the net as loaded has `total`.

    An edited constant becomes a copy, one for each tie; the original goes only when none of its users is left.
    """
    net, t = structure.net, structure.trace
    edited: dict[Slot, Term] = {}
    for cut in t.cuts:
        value = net.constant(net.nodes[cut.key].inputs[cut.index])
        axes = [axis - cut.labels.ndim for axis in structure.unit_axes(cut.labels)]
        if value and is_float(value.dtype) and axes and -axes[0] <= len(value.shape) and value.shape[axes[0]] > 1:
            edited[cut.key, cut.index] = Term(value.size, unit_shares(structure, cut.labels), {})
    for layer in structure.layers.values():
        rows, columns = unit_shares(structure, t.rows[layer.key]), unit_shares(structure, t.columns.get(layer.key))
        size = prod(structure.seen.shape[layer.weight_name(net)])
        edited[layer.key, layer.kernel.weight] = Term(size, rows, columns, layer.key)
    for loop in t.feedback:
        size, own = prod(structure.seen.shape[net.nodes[loop.key].inputs[2]]), unit_shares(structure, loop.states)
        edited[loop.key, 2] = Term(size, own, own, loop.key)
    for slot in lead_slots(structure):
        edited.pop(slot, None)
    for x in (table.lookups[0] for table in tables(structure)):
        edited[x.key, 0] = Term(x.inputs * x.units, {}, {}, x.key)
    biases = [
        Term(new.units, unit_shares(structure, t.rows[new.key]), {}, optional=True) for new in new_biases(structure)
    ]
    index = {use: at for at, use in enumerate(edited)}
    originals = [
        (value.size, [index[use] for use in uses])
        for name, uses in readers(structure).items()
        if (value := net.constant(name)) and is_float(value.dtype) and all(use in index for use in uses)
    ]
    fixed = total - sum(size for size, _ in originals)
    return Cost(_widths(structure), [*edited.values(), *biases], fixed, originals)
