"""Where narrowing would make a model larger: an edit copies a tensor that a node outside its tie still reads."""

from ..core.export import export, storage_type
from ..core.net import Net
from ..layers.readers import new_biases, readers
from .groups import Group, Structure

COPIED = "narrowing it would copy a shared weight, and make the model larger"
GROWS = "deleting its dead units would make the model larger"
NAME_BYTES = 256  # for the names and shape arithmetic that one edit adds


def sharing(structure: Structure) -> dict[Group, set[Group]]:
    """For each group that narrows a weight which must be copied, such as a slice of a packed one, all the others."""
    found: dict[Group, set[Group]] = {}
    by_use: dict[tuple[int, int], set[Group]] = {}
    for group in structure.groups:
        for layer in (*group.rows, *group.columns):
            by_use.setdefault(structure.weights[layer].tie.first, set()).add(group)
    for name, uses in readers(structure).items():
        if len(uses) > 1 and structure.seen.is_float(name) and structure.seen.rank(name) > 1:
            groups = {group for use in uses for group in by_use.get(use, ())}
            for group in groups:
                found.setdefault(group, set()).update(groups)
    return found


def is_widened(structure: Structure, group: Group) -> bool:
    """Whether a layer that reads the group stores its weight in fewer bits than it computes in."""
    names = [layer.weight_name(structure.net) for layer in group.columns]
    return any(storage_type(structure.net, name) != structure.seen.dtype[name] for name in names)


def excess(structure: Structure, net: Net) -> str | None:
    """By how much an edited net outgrows the loaded one, if that is more than new biases, nodes and names explain."""
    before, after = export(structure.net), export(net)
    biases = sum(layer.units for layer in new_biases(structure))
    added = len(net.nodes) - len(structure.net.nodes)
    names = NAME_BYTES * (len(structure.layers) + max(len(structure.trace.edits), added))
    old, new = (parts.weight_bytes + parts.model.ByteSize() for parts in (before, after))
    if after.params > before.params + biases:
        return f"from {before.params:,} to {after.params:,} parameters"
    return f"from {old:,} to {new:,} bytes" if new > old + 8 * biases + names else None
