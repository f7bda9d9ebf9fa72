"""The dead-neuron reduction: a forward search for constant units, a backward search for unused ones, then deletion.

Duplicates go with the constants, since both fold into their consumers.
"""

from collections.abc import Collection, Sequence

import numpy as np

from ...arrays import Array
from ...graph.core.net import Net
from ...graph.layers.layer import Layer, WeightOverflow
from ...graph.layers.sharing import Weight
from ...graph.units import growth
from ...graph.units.groups import Group, Structure
from ...graph.units.student import Student
from ...graph.units.surgery import narrow
from ...progress import track
from ...recovery.feedback import RECURRENT_INPUT
from ...runtime.runner import Runner
from .facts import UnitFacts

DENSE_SHARE = 0.99  # a table with more nonzero cells is taken as fully connected, which saves holding a mask of it
NO_CARRIER = -1  # for a column whose weights no other column needs to take over


def reduce(
    structure: Structure, runner: Runner, net: Net, whole: Collection[Group]
) -> tuple[Student, dict[Group, str]]:
    """Find the units that can be deleted without changing any output, outside the groups that must stay `whole`.

    Returns a student whose net is still at full width, with the effect of each unit that is no longer alive folded into
    its consumers. Also returns the groups that stay whole because the model would grow, each with the reason.
    """
    net = net.copy()
    for tie in structure.ties:  # a sparsified net has an edit for each use
        tie.spread(net)

    fixed = set(whole)
    reasons: dict[Group, str] = {}
    while True:
        reducer = _Reducer(structure, runner, net, fixed)
        try:
            student = reducer.run()
        except WeightOverflow:  # the sum of two float16 weights may not be one; leave those units alone
            fixed |= {group for group in structure.groups if reducer.folding_into in group.columns}
            continue
        cut = [group for group in structure.groups if not student.alive[group.units].all()]
        if not cut or not growth.excess(structure, narrow(student.net, structure, student.alive)):
            return student, reasons
        reasons |= _causes_of_growth(structure, cut)
        fixed.update(reasons)


def _causes_of_growth(structure: Structure, cut: Sequence[Group]) -> dict[Group, str]:
    """Return those of the `cut` groups that most likely made the model grow, each with the reason to report."""
    sharing = growth.sharing(structure)
    copied = [group for group in cut if group in sharing]
    if copied:
        return dict.fromkeys(copied, growth.COPIED)
    widened = [group for group in cut if growth.is_widened(structure, group)]
    return dict.fromkeys(widened or cut, growth.GROWS)


class _Reducer:
    """One attempt at the reduction, on a copy of the net."""

    def __init__(self, structure: Structure, runner: Runner, net: Net, fixed: set[Group]) -> None:
        self.folding_into: Layer | None = None  # the consumer that was written last, and so the cause of an overflow
        self._structure = structure
        self._net = net.copy()
        self._facts = UnitFacts(structure, runner, net, fixed)
        self._free_groups = [group for group in structure.groups if group not in fixed]
        self._deletable = np.zeros(structure.unit_count, bool)
        for group in self._free_groups:
            self._deletable[group.units] = True
        self._needed = np.ones(structure.unit_count, bool)
        self._nonzero: dict[Layer, Array | None] = {}  # [out, in] for each layer; None if it is fully connected

    def run(self) -> Student:
        """Search and fold until no more units go."""
        while True:
            count = self._needed.sum()
            self._search_forward()
            self._search_backward()
            self._fold()
            if self._needed.sum() == count:
                return Student(self._net, self._alive())

    def _search_forward(self) -> None:
        """Find the constants and the duplicates, from the inputs on, and note which units each layer reads."""
        for step in track("Finding dead units", self._structure.trace.steps):
            if not isinstance(step, Layer):
                self._facts.add_step(step)
                continue
            table, bias = step.read(self._net)
            self._facts.add_layer(step, table, bias)
            nonzero = np.asarray(table.any(2))
            is_dense = nonzero.mean() > DENSE_SHARE and nonzero.any(0).all()
            self._nonzero[step] = None if is_dense else nonzero

    def _search_backward(self) -> None:
        """Drop the units that no needed unit reads, from the outputs back."""
        while True:
            before = self._needed.copy()
            for group in reversed(self._free_groups):
                used = [self._used_columns(layer)[columns].any(1) for layer, columns in group.columns.items()]
                self._needed[group.units] = np.any(used, 0)
            self._add_fed_back(self._needed, among=before)
            if self._needed.sum() == before.sum():
                return

    def _used_columns(self, layer: Layer) -> Array:
        """Return which of a layer's input columns belong to needed units, and are read by needed units."""
        needed_rows, needed_columns = self._structure.masks(layer, self._needed)
        nonzero = self._nonzero[layer]
        if nonzero is None:
            return needed_columns & needed_rows.any()
        return needed_columns & nonzero[needed_rows].any(0)

    def _add_fed_back(self, needed: Array, among: Array) -> None:
        """Mark in `needed` those `among` some units that recurrent weights carry into a needed one, in any steps."""
        while True:
            count = needed.sum()
            for loop in self._structure.trace.feedback:
                units = self._structure.unit[loop.states[0]]
                recurrent = self._net.array(self._net.nodes[loop.key].inputs[RECURRENT_INPUT])
                needed_rows = np.resize(needed[units], recurrent.shape[1])  # the same units in each gate
                read = recurrent[:, needed_rows].any(1) & ~self._facts.is_zero(loop.states)  # [directions, width]
                needed[units] |= read.any(0) & among[units]
            if needed.sum() == count:
                return

    def _fold(self) -> None:
        """Drop the units whose every column can go into a bias or into another column, and put it there."""
        weights = dict.fromkeys(
            self._structure.weights[layer] for group in self._free_groups for layer in group.columns
        )
        carriers_of = {weight: self._carriers(weight) for weight in weights}

        staying = self._needed & ~self._deletable
        for weight, carriers in carriers_of.items():
            carries_itself = carriers == np.arange(len(carriers))
            staying[self._column_units(weight)[carries_itself]] = True
        staying &= self._needed
        self._add_fed_back(staying, among=self._needed)

        dropped = self._needed & ~staying
        for weight, carriers in carriers_of.items():
            moving = dropped[self._column_units(weight)]
            if moving.any():
                self._fold_columns(weight, moving, carriers)
        self._needed = staying

    def _column_units(self, weight: Weight) -> Array:
        """Return the unit of each input column, of a weight that reads a group."""
        units = self._structure.column_units(weight.lead)
        assert units is not None
        return units

    def _carriers(self, weight: Weight) -> Array:
        """For each input column, return the one that can carry its weights: itself if no other can, or `NO_CARRIER`.

        Of the columns that are multiples of one another, within one part of a grouped Conv, one carries them all. It is
        a needed one if any is, and of those the largest.
        """
        layer = weight.lead
        facts = self._facts.columns(weight)
        units = self._column_units(weight)
        columns = np.arange(layer.inputs)
        part = columns // (layer.inputs // layer.kernel.parts)

        order = np.lexsort((units, -np.abs(facts.scale), ~self._needed[units], part, facts.base))  # last key first
        starts_a_run = np.append(True, (np.diff(facts.base[order]) != 0) | (np.diff(part[order]) != 0))
        run_numbers = np.cumsum(starts_a_run) - 1
        carriers = np.empty_like(order)
        carriers[order] = order[starts_a_run][run_numbers]

        used = np.any([self._used_columns(use) for use in weight.uses], 0)
        needs_a_carrier = used & ~facts.is_bias
        is_a_carrier = np.isin(columns, carriers[needs_a_carrier])
        return np.where(needs_a_carrier | is_a_carrier, carriers, NO_CARRIER)

    def _fold_columns(self, weight: Weight, moving: Array, carriers: Array) -> None:
        """Add a weight's `moving` columns to its biases or to their `carriers`, and then zero them."""
        self.folding_into = weight.lead
        facts = self._facts.columns(weight)
        table, old_biases = weight.read(self._net)
        table = table.astype(float)

        constant = moving & facts.is_bias
        biases = []
        for uses, gain, bias in zip(weight.sets, weight.gains(self._net), old_biases):
            labels = self._structure.trace.columns[uses[0].key]
            constants = self._facts.scale[labels][constant]
            biases.append(bias + gain * (table[:, constant].sum(2) @ constants))

        for column in np.flatnonzero(moving & ~constant & (carriers != NO_CARRIER)):
            carrier = carriers[column]
            table[:, carrier] += table[:, column] * (facts.scale[column] / facts.scale[carrier])
        table[:, moving] = 0
        weight.write(self._net, table, biases, exact=True)

    def _alive(self) -> Array:
        """Return the needed units, and as many others as keep each part of a group equally wide and not empty."""
        alive = self._needed.copy()
        for group in self._free_groups:
            parts = [group.units[group.parts == part] for part in range(group.part_count)]
            width = max(1, *(alive[units].sum() for units in parts))
            for units in parts:
                needed_first = units[np.argsort(~alive[units], kind="stable")]
                alive[needed_first[:width]] = True
        return alive
