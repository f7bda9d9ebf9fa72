"""Finds who reads each stored tensor, and so which edits would copy one."""

from ..core.aliases import Slot
from ..units.groups import Structure
from .layer import Layer
from .sharing import weight_slot
from .tables import Table, scores_ids


def lead_slots(structure: Structure) -> dict[Slot, Slot]:
    """For each slot that shares the edits of another, that other."""
    leads = {slot: tie.first for tie in structure.ties for slot, _ in tie.others}
    for table in structure.tables:
        tied = [layer for layer in table.layers if scores_ids(structure.net, table, layer)]
        leads |= dict.fromkeys(map(weight_slot, table.lookups[1:] + tied), weight_slot(table.lookups[0]))
    return leads


def readers(structure: Structure) -> dict[str, list[Slot]]:
    """For each stored tensor, the node inputs that it reaches through constant values. Tied ones count as one."""
    net, leads = structure.net, lead_slots(structure)
    found: dict[str, list[Slot]] = {name: [(-1, -1)] for name in net.outputs}
    for node in net.nodes.values():
        if not net.constant(node.outputs[0]):
            for index, name in enumerate(node.inputs + node.captures):
                for source in net.stored_behind(name) if net.constant(name) else ():
                    found.setdefault(source, []).append(leads.get((node.key, index), (node.key, index)))
    return {name: list(dict.fromkeys(uses)) for name, uses in found.items()}


def _copied(structure: Structure) -> set[Slot]:
    """The slots whose edit would be a copy, since something else goes on reading the original."""
    found = {use for uses in readers(structure).values() if len(uses) > 1 for use in uses}
    return found | {slot for slot, lead in lead_slots(structure).items() if lead in found}


def new_biases(structure: Structure) -> list[Layer]:
    """The layers whose bias a refit may create, widen or copy; one of those that share it."""
    net, copied, found = structure.net, _copied(structure), []
    for layer in (x for x, weight in structure.weights.items() if any(x is uses[0] for uses in weight.sets)):
        slot = layer.bias_slot(net)
        own = net.constant(net.nodes[slot[0]].input(slot[1])) if slot else None
        if slot in copied or own is None or own.size < layer.units:
            found.append(layer)
    return found


def borrowed_weights(structure: Structure) -> set[int]:
    """The keys of the layers whose weight is also read by something that its edits do not reach."""
    copied, tied = _copied(structure), {layer.key for table in structure.tables for layer in table.layers}
    return tied | {key for key, layer in structure.layers.items() if weight_slot(layer) in copied}


def tables(structure: Structure) -> list[Table]:
    """The embedding tables that only their lookups and tied output layers read."""
    copied = _copied(structure) if structure.tables else set()
    return [table for table in structure.tables if weight_slot(table.lookups[0]) not in copied]


def embeddings(structure: Structure) -> list[Layer]:
    return [lookup for table in tables(structure) for lookup in table.lookups]
