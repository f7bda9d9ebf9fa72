"""Parameters and multiply-accumulates (MACs) as functions of the groups' widths and of the other moves."""

from collections.abc import Mapping, Sequence
from math import prod

import numpy as np

from ..arrays import Array, is_float
from ..graph.core.aliases import Slot
from ..graph.core.net import Node
from ..graph.layers.readers import lead_slots, new_biases, readers, tables
from ..graph.ops.macs import node_macs
from ..graph.rewrites.recurrence import is_core
from ..graph.units.groups import Structure
from .offers import Offer, Remainder, unchanged_last
from .operations import Scales
from .pricing import Effect, Pricing
from .terms import Cost, StoredTensor, Term, UnitShares

RECURRENT_WEIGHT = 2  # the input of an LSTM, GRU or RNN that multiplies its own state


def full_widths(structure: Structure) -> Array:
    """Return the width of each group in the model as loaded."""
    return np.array([group.width for group in structure.groups], int)


def unit_shares(structure: Structure, labels: Array | None) -> UnitShares:
    """Return the share of a value's elements that one unit of each group holds, given the value's traced labels."""
    if labels is None:
        return {}
    groups, counts = np.unique(structure.group_of[structure.unit[labels]], return_counts=True)
    return {
        int(group): count / labels.size / structure.groups[group].width
        for group, count in zip(groups, counts)
        if group >= 0
    }


def node_shares(structure: Structure, node: Node) -> tuple[UnitShares, UnitShares]:
    """Return how a node's outputs and inputs follow the groups.

    A layer's are its rows and columns. Any other node works on the units of its output, and the core of a recurrent op
    also reads them.
    """
    trace = structure.trace
    if node.key in structure.layers:
        return unit_shares(structure, trace.rows[node.key]), unit_shares(structure, trace.columns.get(node.key))
    own = unit_shares(structure, trace.labels.get(node.outputs[0]))
    return own, own if is_core(node) else {}


def macs(structure: Structure) -> Cost:
    """Return the multiply-accumulates for one sample."""
    terms = []
    for node in structure.net.nodes.values():
        size = node_macs(structure.seen, node)
        if size:
            terms.append(Term(size, *node_shares(structure, node), node.key))
    return Cost(full_widths(structure), terms)


def params(structure: Structure, total: int) -> Cost:
    """Return an upper bound on the stored float elements, of which the net as loaded has `total`.

    An edited constant becomes a copy, one for each tie. The original goes only when none of its readers is left.
    """
    edited = _editable_constants(structure)
    biases = [
        Term(layer.units, unit_shares(structure, structure.trace.rows[layer.key]), {}, optional=True)
        for layer in new_biases(structure)
    ]
    term_index = {slot: index for index, slot in enumerate(edited)}
    stored = []
    for name, slots in readers(structure).items():
        value = structure.net.constant(name)
        if value and is_float(value.dtype) and all(slot in term_index for slot in slots):
            stored.append(StoredTensor(value.size, [term_index[slot] for slot in slots]))
    fixed = total - sum(tensor.size for tensor in stored)
    return Cost(full_widths(structure), [*edited.values(), *biases], fixed, stored)


def _editable_constants(structure: Structure) -> dict[Slot, Term]:
    """Return a term for each node input whose constant a move may shrink. Inputs that are tied have one together."""
    net = structure.net
    shape = structure.seen.shape
    edited: dict[Slot, Term] = {}
    for cut in structure.trace.cuts:
        value = net.constant(net.nodes[cut.key].inputs[cut.index])
        axes = [axis - cut.labels.ndim for axis in structure.unit_axes(cut.labels)]  # counted from the end
        if value and is_float(value.dtype) and axes and -axes[0] <= len(value.shape) and value.shape[axes[0]] > 1:
            edited[cut.key, cut.index] = Term(value.size, unit_shares(structure, cut.labels), {})
    for layer in structure.layers.values():
        size = prod(shape[layer.weight_name(net)])
        edited[layer.key, layer.kernel.weight] = Term(size, *node_shares(structure, net.nodes[layer.key]), layer.key)
    for loop in structure.trace.feedback:
        size = prod(shape[net.nodes[loop.key].inputs[RECURRENT_WEIGHT]])
        states = unit_shares(structure, loop.states)
        edited[loop.key, RECURRENT_WEIGHT] = Term(size, states, states, loop.key)
    for slot in lead_slots(structure):
        edited.pop(slot, None)
    for table in tables(structure):
        lookup = table.lookups[0]
        edited[lookup.key, 0] = Term(lookup.inputs * lookup.units, {}, {}, lookup.key)
    return edited


def price_params(cost: Cost, offers: Sequence[Offer], widths: Sequence[Array]) -> Pricing:
    """Return the parameters of any choice among the offers. `widths` are those of the groups' options."""
    effects = []
    for offer in offers:
        added = np.zeros(1) if offer.weights_added is None else offer.weights_added
        effects.append(Effect(_by_term(cost, offer.weights_left), added))
    return Pricing(cost, offers, effects, widths)


def price_macs(structure: Structure, cost: Cost, offers: Sequence[Offer], widths: Sequence[Array]) -> Pricing:
    """Return the multiply-accumulates of any choice among the offers. `widths` are those of the groups' options."""
    effects = []
    for offer in offers:
        left: dict[int, Remainder] = {key: {Scales.BOTH: shares} for key, shares in offer.work_left.items()}
        for key, pair in offer.factored.items():
            whole = node_macs(structure.seen, structure.net.nodes[key])
            left[key] = unchanged_last(
                {Scales.INPUTS: pair.first.macs / whole, Scales.OUTPUTS: pair.second.macs / whole}
            )
        added = sum((each.count * each.operation.macs for each in offer.added), np.zeros(len(offer.sizes)))
        effects.append(Effect(_by_term(cost, left), added))
    return Pricing(cost, offers, effects, widths)


def _by_term(cost: Cost, by_node: Mapping[int, Remainder]) -> dict[int, Remainder]:
    if not by_node:
        return {}
    return {term: by_node[key] for term, key in enumerate(cost.keys) if key in by_node}
