"""The dead-neuron reduction: a forward search for constant units, a backward search for unused ones, then deletion.

Duplicates go with the constants, since both fold into their consumers.
"""

from collections.abc import Collection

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
from ...runtime.runner import Runner
from .facts import Facts


def reduce(
    structure: Structure, runner: Runner, net: Net, whole: Collection[Group]
) -> tuple[Student, dict[Group, str]]:
    """The net at full width, with each deleted unit's effect folded into its consumers.

    Also returns the groups that stay whole because the model would grow.
    """
    fixed, notes, net = set(whole), dict[Group, str](), net.copy()
    for tie in structure.ties:  # a sparsified net has an edit for each use
        tie.spread(net)
    while True:
        reducer = _Reducer(structure, runner, net, fixed)
        try:
            result, alive = reducer.run()
        except WeightOverflow:  # the sum of two float16 weights may not be one; leave those units alone
            fixed |= {group for group in structure.groups if reducer.folding in group.columns}
            continue
        cut = [group for group in structure.groups if not alive[group.units].all()]
        if not cut or not growth.excess(structure, narrow(result, structure, alive)):
            return Student(result, alive), notes
        shared = growth.sharing(structure)
        causes = {group: growth.COPIED for group in cut if group in shared}
        widened = [group for group in cut if growth.is_widened(structure, group)]
        notes |= causes or dict.fromkeys(widened or cut, growth.GROWS)
        fixed.update(notes)


class _Reducer:
    def __init__(self, structure: Structure, runner: Runner, net: Net, fixed: set[Group]) -> None:
        self.structure, self.net = structure, net.copy()
        self.facts = Facts(structure, runner, net, fixed)
        self.folding: Layer | None = None
        self.free = [group for group in structure.groups if group not in fixed]
        self.deletable = np.zeros(structure.unit_count, bool)
        for group in self.free:
            self.deletable[group.units] = True
        self.needed = np.ones(structure.unit_count, bool)
        self.links: dict[Layer, Array | None] = {}  # which [row, column] cells are nonzero; None if nearly all

    def run(self) -> tuple[Net, Array]:
        while True:
            count = self.needed.sum()
            self._search_forward()
            self._search_backward()
            self._fold()
            if self.needed.sum() == count:
                return self.net, self._alive()

    def _search_forward(self) -> None:
        for step in track("Finding dead units", self.structure.trace.steps):
            if not isinstance(step, Layer):
                self.facts.add_step(step)
                continue
            table, bias = step.read(self.net)
            self.facts.add_layer(step, table, bias)
            links = np.asarray(table.any(2))
            self.links[step] = None if links.mean() > 0.99 and links.any(0).all() else links

    def _used_columns(self, layer: Layer) -> Array:
        rows, columns = self.structure.masks(layer, self.needed)
        links = self.links[layer]
        return columns & (rows.any() if links is None else links[rows].any(0))

    def _search_backward(self) -> None:
        """Drop the units that no needed unit reads, from the outputs back."""
        while True:
            count = (before := self.needed.copy()).sum()
            for group in reversed(self.free):
                used = [self._used_columns(layer)[at].any(1) for layer, at in group.columns.items()]
                self.needed[group.units] = np.any(used, 0)
            self._add_fed_back(self.needed, before)
            if self.needed.sum() == count:
                return

    def _add_fed_back(self, needed: Array, among: Array) -> None:
        """Mark the units that recurrent weights carry into a `needed` one, however many steps that takes."""
        count = -1
        while count < (count := needed.sum()):
            for loop in self.structure.trace.feedback:
                units, table = self.structure.unit[loop.states[0]], self.net.array(self.net.nodes[loop.key].inputs[2])
                read = table[:, np.resize(needed[units], table.shape[1])].any(1) & ~self.facts.is_zero(loop.states)
                needed[units] |= read.any(0) & among[units]

    def _carriers(self, weight: Weight) -> Array:
        """For each column, the one that can carry its weights: itself if no other can, and -1 if none is needed."""
        layer, (base, scale, is_bias) = weight.lead, self.facts.columns(weight)
        units = self.structure.column_units(layer)
        assert units is not None
        part = np.arange(layer.inputs) // (layer.inputs // layer.kernel.parts)
        order = np.lexsort((units, -np.abs(scale), ~self.needed[units], part, base))
        leads = np.append(True, (np.diff(base[order]) != 0) | (np.diff(part[order]) != 0))
        carriers = np.empty_like(order)
        carriers[order] = order[leads][np.cumsum(leads) - 1]
        idle = ~np.any([self._used_columns(use) for use in weight.uses], 0) | is_bias
        carrying = np.isin(np.arange(layer.inputs), carriers[~idle])
        return np.where(idle & ~carrying, -1, carriers)

    def _fold(self) -> None:
        """Drop the units whose every column can go into a bias or into another column."""
        unit, columns = self.structure.unit, self.structure.trace.columns
        weights = dict.fromkeys(self.structure.weights[layer] for group in self.free for layer in group.columns)
        consumers = {weight: self._carriers(weight) for weight in weights}
        gone = self.needed & self.deletable
        for weight, carriers in consumers.items():
            gone[unit[columns[weight.lead.key]][carriers == np.arange(len(carriers))]] = False
        self._add_fed_back(staying := self.needed & ~gone, self.needed)
        gone &= ~staying
        for weight, carriers in consumers.items():
            if not (moving := gone[unit[columns[weight.lead.key]]]).any():
                continue
            self.folding, (_, scale, is_bias) = weight.lead, self.facts.columns(weight)
            table, biases = weight.read(self.net)
            table, constant = table.astype(float), moving & is_bias
            biases = [
                bias + gain * (table[:, constant].sum(2) @ self.facts.scale[columns[uses[0].key]][constant])
                for uses, gain, bias in zip(weight.sets, weight.gains(self.net), biases)
            ]
            for column in np.flatnonzero(moving & ~constant & (carriers >= 0)):
                table[:, carriers[column]] += table[:, column] * (scale[column] / scale[carriers[column]])
            table[:, moving] = 0
            weight.write(self.net, table, biases, exact=True)
        self.needed &= ~gone

    def _alive(self) -> Array:
        """The needed units, and as many others as keep each part of a group equally wide and not empty."""
        alive = self.needed.copy()
        for group in self.free:
            parts = [group.units[group.parts == part] for part in range(group.part_count)]
            width = max(1, *(alive[units].sum() for units in parts))
            for units in parts:
                alive[units[np.argsort(~alive[units], kind="stable")[:width]]] = True
        return alive
