"""Finds who reads each stored tensor, and so which edits would copy one."""

from ..core.aliases import Slot, name_at
from ..units.groups import Structure
from .layer import Layer
from .sharing import weight_slot
from .tables import Table, scores_ids

_GRAPH_OUTPUT: Slot = (-1, -1)  # stands for the caller, who reads the graph's outputs


def lead_slots(structure: Structure) -> dict[Slot, Slot]:
    """Return, for each slot that shares the edits of another, that other."""
    leads = {}
    for tie in structure.ties:
        for slot, _ in tie.others:
            leads[slot] = tie.first
    for table in structure.tables:
        first, *other_lookups = table.lookups
        tied = [layer for layer in table.layers if scores_ids(structure.net, table, layer)]
        for layer in other_lookups + tied:
            leads[weight_slot(layer)] = weight_slot(first)
    return leads


def readers(structure: Structure) -> dict[str, list[Slot]]:
    """Return, for each stored tensor, the node inputs that it reaches through constants. Tied ones count as one."""
    net = structure.net
    leads = lead_slots(structure)
    slots = {name: [_GRAPH_OUTPUT] for name in net.outputs}
    for node in net.nodes.values():
        if net.constant(node.outputs[0]):
            continue
        for index, name in enumerate(node.inputs + node.captures):
            if not net.constant(name):
                continue
            slot = (node.key, index)
            for tensor in net.stored_behind(name):
                slots.setdefault(tensor, []).append(leads.get(slot, slot))
    return {tensor: list(dict.fromkeys(uses)) for tensor, uses in slots.items()}


def _copied_slots(structure: Structure) -> set[Slot]:
    """Return the slots whose edit would be a copy, since something else goes on reading the original."""
    copied: set[Slot] = set()
    for uses in readers(structure).values():
        if len(uses) > 1:
            copied.update(uses)
    return copied | {slot for slot, lead in lead_slots(structure).items() if lead in copied}


def new_biases(structure: Structure) -> list[Layer]:
    """Return the layers whose bias a refit may create, widen or copy. Of those that share a bias, only the first."""
    net = structure.net
    copied = _copied_slots(structure)
    layers = []
    for layer, weight in structure.weights.items():
        if not any(layer is uses[0] for uses in weight.sets):
            continue
        slot = layer.bias_slot(net)
        bias = net.constant(name_at(net, slot)) if slot else None
        if bias is None or bias.size < layer.units or slot in copied:
            layers.append(layer)
    return layers


def borrowed_weights(structure: Structure) -> set[int]:
    """Return the keys of the layers whose weight is also read by something that its edits do not reach."""
    copied = _copied_slots(structure)
    tied_to_embedding = {layer.key for table in structure.tables for layer in table.layers}
    return tied_to_embedding | {key for key, layer in structure.layers.items() if weight_slot(layer) in copied}


def tables(structure: Structure) -> list[Table]:
    """Return the embedding tables that only their lookups and tied output layers read."""
    if not structure.tables:
        return []
    copied = _copied_slots(structure)
    return [table for table in structure.tables if weight_slot(table.lookups[0]) not in copied]


def embeddings(structure: Structure) -> list[Layer]:
    """Return the lookups of those `tables`."""
    return [lookup for table in tables(structure) for lookup in table.lookups]
