"""The weights of a group's live units, with one row for each unit, as `methods/merge.py` takes them.

A group may have several producers and consumers. Their weights are set side by side.
"""

import numpy as np

from ...arrays import Array
from ...graph.units.groups import Group, Structure
from ...graph.units.student import Student


def incoming_weights(structure: Structure, student: Student, group: Group) -> Array:
    """Return `[live units, any]`: the weights by which the producers read their live inputs."""
    live = student.alive[group.units]
    parts = []
    for layer, unit_rows in group.rows.items():
        table, _ = layer.read(student.net)
        _, live_inputs = structure.masks(layer, student.alive)
        parts.append(table[unit_rows[live]][:, :, live_inputs])
    return _side_by_side(parts)


def biases(student: Student, group: Group) -> Array:
    """Return `[live units, any]`: the producers' biases."""
    live = student.alive[group.units]
    parts = []
    for layer, unit_rows in group.rows.items():
        _, bias = layer.read(student.net)
        parts.append(bias[unit_rows[live]])
    return _side_by_side(parts)


def outgoing_weights(structure: Structure, student: Student, group: Group) -> Array:
    """Return `[live units, any]`: the weights by which the consumers' live units read the group."""
    live = student.alive[group.units]
    parts = []
    for layer, unit_columns in group.columns.items():
        table, _ = layer.read(student.net)
        live_outputs, _ = structure.masks(layer, student.alive)
        parts.append(table[live_outputs].swapaxes(0, 1)[unit_columns[live]])
    return _side_by_side(parts)


def _side_by_side(arrays: list[Array]) -> Array:
    return np.hstack([array.reshape(len(array), -1) for array in arrays])
