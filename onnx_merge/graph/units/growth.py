"""Where narrowing would make a model larger: an edit copies a tensor that a node outside its tie still reads."""

from ..core.aliases import Slot
from ..core.export import export
from ..core.net import Net
from ..core.storage import storage_type
from ..layers.readers import new_biases, readers
from ..pictures.region import PICTURE_RANK
from .groups import Group, Structure

COPIED = "narrowing it would copy a shared weight, and make the model larger"
GROWS = "deleting its dead units would make the model larger"
NAME_BYTES = 256  # for the names and shape arithmetic that one edit adds
BIAS_BYTES = 8  # for one element of a new bias, in the widest float type


def sharing(structure: Structure) -> dict[Group, set[Group]]:
    """Find the groups that narrow a weight which must be copied, such as a slice of a packed one.

    Returns, for each such group, all the groups that narrow a copy of the same stored tensor, itself included.
    """
    groups_by_slot: dict[Slot, set[Group]] = {}
    for group in structure.groups:
        for layer in (*group.rows, *group.columns):
            groups_by_slot.setdefault(structure.weights[layer].tie.first, set()).add(group)
    sharers: dict[Group, set[Group]] = {}
    for name, slots in readers(structure).items():
        if len(slots) > 1 and structure.seen.is_float(name) and structure.seen.rank(name) > 1:
            groups = {group for slot in slots for group in groups_by_slot.get(slot, ())}
            for group in groups:
                sharers.setdefault(group, set()).update(groups)
    return sharers


def is_widened(structure: Structure, group: Group) -> bool:
    """Whether a layer that reads the group stores its weight in fewer bits than it computes in."""
    names = [layer.weight_name(structure.net) for layer in group.columns]
    return any(storage_type(structure.net, name) != structure.seen.dtype[name] for name in names)


def excess(structure: Structure, net: Net) -> str | None:
    """Say by how much an edited net outgrows the loaded one; None if new biases, nodes and names explain it all."""
    before = export(structure.net)
    after = export(net)
    bias_elements = sum(layer.units for layer in new_biases(structure))
    resizes = sum(node.op == "Resize" for node in net.nodes.values())  # each may be given a scale for each axis
    if after.params > before.params + bias_elements + PICTURE_RANK * resizes:
        return f"from {before.params:,} to {after.params:,} parameters"

    added_nodes = len(net.nodes) - len(structure.net.nodes)
    edits = len(structure.layers) + max(len(structure.trace.edits), added_nodes)
    bytes_before = before.weight_bytes + before.model.ByteSize()
    bytes_after = after.weight_bytes + after.model.ByteSize()
    if bytes_after > bytes_before + BIAS_BYTES * bias_elements + NAME_BYTES * edits:
        return f"from {bytes_before:,} to {bytes_after:,} bytes"
    return None
