"""What shared constants mean for units: their users lose the same ones, and go on sharing."""

from collections.abc import Collection, Hashable

from ...arrays import Array
from ..core.aliases import Slot, Tie, alias, name_at
from ..layers.layer import Layer
from ..layers.sharing import Weight, grouped, root_axes
from .tracer import Tracer


def tie_shared_units(tracer: Tracer, weights: dict[Layer, Weight]) -> None:
    """Make each row and each column of a shared weight one unit in all its uses."""
    for layers in grouped((weight.tie, layer) for layer, weight in weights.items() if weight.shared):
        # Along one axis of the stored tensor lie the rows of some layers, and the columns of those that transpose it.
        labels_by_axis: dict[int, list[tuple[Layer, Array | None]]] = {}
        for layer in layers:
            row_axis, column_axis = root_axes(tracer.net, layer)
            labels_by_axis.setdefault(row_axis, []).append((layer, tracer.rows[layer.key]))
            labels_by_axis.setdefault(column_axis, []).append((layer, tracer.columns.get(layer.key)))
        for uses in labels_by_axis.values():
            _tie_axis(tracer, uses)


def _tie_axis(tracer: Tracer, uses: list[tuple[Layer, Array | None]]) -> None:
    """Tie the labels that some layers have along one axis. A layer without labels there freezes the others'."""
    traced = [labels for _, labels in uses if labels is not None]
    fixed = [layer for layer, labels in uses if labels is None]
    for labels in traced[1:]:
        tracer.tie(traced[0], labels)
    if traced and fixed:
        node = tracer.net.nodes[fixed[0].key]
        tracer.freeze(traced[0], f"its weight is shared with {node}, whose input is fixed")


def find_ties(tracer: Tracer, unit: Array, weights: dict[Layer, Weight]) -> list[Tie]:
    """Return the ties of shared weights, of their shared biases, and of other constants that narrow alike.

    `unit` holds the unit of each label.
    """
    net = tracer.net
    distinct = list(dict.fromkeys(weights.values()))
    ties = list(dict.fromkeys(weight.tie for weight in distinct if weight.shared))

    bias_slots = []
    for weight in distinct:
        for uses in weight.sets:
            slots = [layer.bias_slot(net) for layer in uses]
            bias_slots.append([slot for slot in slots if slot])
    refitted = {slot for slots in bias_slots for slot in slots}

    for alike in bias_slots + _slots_cut_alike(tracer, unit, refitted):
        if len(alike) > 1 and name_at(net, alike[0]):
            ties.append(Tie.of(net, alike))
    return ties


def _slots_cut_alike(tracer: Tracer, unit: Array, excluded: Collection[Slot]) -> list[list[Slot]]:
    """Group the node inputs that read one constant, and along the same units."""
    net = tracer.net
    cuts_by_slot: dict[Slot, list[Hashable]] = {}
    for cut in tracer.cuts:
        slot = (cut.key, cut.index)
        if slot not in excluded:
            shape = cut.labels.shape
            while shape[:1] == (1,):  # leading axes of size 1 make no difference to broadcasting
                shape = shape[1:]
            cuts_by_slot.setdefault(slot, []).append((shape, unit[cut.labels].tobytes()))
    signatures = []
    for slot, cuts in cuts_by_slot.items():
        name = name_at(net, slot)
        if net.constant(name):
            signatures.append(((alias(net, name), tuple(cuts)), slot))
    return grouped(signatures)
