"""Builds students of a flat net."""

import copy
from collections.abc import Iterator
from dataclasses import replace

from onnx import helper

from ..arrays import Array
from ..graph.units.groups import Structure
from ..graph.units.student import Student
from ..options import Options
from ..subgraphs.structure import FlatStructure
from .builder import StudentBuilder


def sparing(structure: Structure, options: Options) -> Options:
    """For a flat net: no move that could cross a scope's border, and none on a layer that is spared."""
    if not isinstance(structure, FlatStructure):
        return options
    options = copy.copy(options)
    options.moves = [move for move in options.moves if move not in ("blocks", "tokens")]
    options.keep = [*options.keep, *(layer.name for layer in structure.spared)]
    return options


class FlatBuilder(StudentBuilder):
    def applied(self, choice: Array, fitted: bool = True) -> Student:
        """A layer that is spared is neither refitted nor trained."""
        student, structure = super().applied(choice, fitted), self.stats.structure
        assert isinstance(structure, FlatStructure)
        for layer in (layer for layer in structure.spared if student.layers.pop(layer.key, None)):
            (table, bias), (rows, columns) = layer.read(self.stats.net), structure.masks(layer, student.alive)
            if rows.all() and columns.all() and layer.weight_name(student.net) not in student.net.origin:
                continue
            layer.write(student.net, table[rows][:, columns], bias[rows], exact=True)
        return student

    def finished(self, student: Student, loss: float | None = None) -> Iterator[Student]:
        """Quantising drops what no output needs, and what one route does not need another may."""
        net, users = student.net.copy(), student.net.users()
        idle = sorted(net.producer.keys() - users.keys() - net.read_at_load - {*net.outputs})
        net.outputs, net.shell = net.outputs + idle, copy.deepcopy(net.shell)
        net.shell.graph.output.extend(map(helper.make_empty_tensor_value_info, idle))
        for done in super().finished(replace(student, net=net), loss):
            yield replace(done, net=student.net) if done.int8 else student
