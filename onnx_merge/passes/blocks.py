"""Removes a whole residual block: its mean output takes its place."""

from collections.abc import Collection
from functools import partial

import numpy as np

from ..arrays import Array, Lazy
from ..costs.offers import Offer
from ..costs.operations import Scales
from ..graph.core.net import Node
from ..graph.layers.layer import Layer
from ..graph.layers.surroundings import Surroundings
from ..graph.units.groups import Structure
from ..graph.units.student import Action, Student
from ..methods import windows
from ..recovery.teacher import TeacherStats
from ..runtime.rows import Sampler, joined
from ..settings import SETTINGS
from .move import Move
from .scaling import Change, linear_effect


class Blocks(Move):
    """Has one offer for each block, with the sizes 0 (removed) and 1 (kept). A block is known by its last layer."""

    name = "blocks"

    def __init__(self, structure: Structure, protected: Collection[Layer], by_macs: bool = True) -> None:
        """Unless the target is `by_macs` or by time, a block whose weights all serve others too is not offered."""
        self._structure = structure
        self._around = Surroundings(structure)
        self._branches: dict[Layer, list[Node]] = {}
        self._means: dict[Layer, Array] = {}
        for layer in structure.layers.values():
            nodes = self._branch(layer)
            inside = {structure.layers[node.key] for node in nodes if node.key in structure.layers}
            has_own_weights = any(inside.issuperset(structure.weights[each].uses) for each in inside)
            holds_a_block = any(map(self._around.skip_of, inside - {layer}))
            if layer in inside and inside.isdisjoint(protected) and (by_macs or has_own_weights) and not holds_a_block:
                self._branches[layer] = nodes
        self.offers = [self._offer(layer, nodes) for layer, nodes in self._branches.items()]
        if self.offers:
            self.notes = [f"{len(self.offers)} residual blocks can be removed"]

    def _branch(self, layer: Layer) -> list[Node]:
        """Return the nodes that serve only the layer's side of a residual Add; none if no such Add follows it."""
        net = self._structure.net
        users = self._structure.trace.users
        skip = self._around.skip_of(layer) if layer.affine else None
        if not skip:
            return []
        add = net.nodes[net.producer[self._around.sum_of(layer)]]
        before = set(net.upstream([skip]))
        nodes = [node for node in net.upstream(add.inputs) if node not in before]
        inside = {node.key for node in (add, *nodes)}

        def is_read_outside(name: str) -> bool:
            return name in net.outputs or any(user.key not in inside for user in users.get(name, ()))

        needed = set(net.upstream(name for node in nodes for name in node.outputs if is_read_outside(name)))
        return [node for node in nodes if node not in needed]

    def _offer(self, layer: Layer, nodes: list[Node]) -> Offer:
        """Removing a block saves all its work, and the weights that nothing outside it reads. It adds a mean."""
        structure = self._structure
        keys = {node.key for node in nodes}
        shared = {tie.first[0] for tie in structure.ties if any(key not in keys for key, _ in tie.slots)}
        for table in structure.tables:
            if table.layers or len(table.lookups) > 1:
                shared.update(lookup.key for lookup in table.lookups)
        left = np.array([0.0, 1.0])
        return Offer(
            sizes=np.array([0, 1]),
            work_left=dict.fromkeys(sorted(keys), left),
            weights_left={key: {Scales.BOTH: left} for key in keys - shared},
            weights_added=np.array([layer.units, 0]),
        )

    def predict(self, stats: TeacherStats) -> list[Change]:
        """The loss is that of the block's output about its mean, weighted by the Fisher matrix there."""
        teacher = stats.layerwise(unseen=True)
        rng = stats.fitting.rng("blocks")
        changes = []
        for layer, offer in zip(self._branches, self.offers):
            fisher = stats.fishers[layer]
            wanted = SETTINGS.least_rows // 4  # a mean needs fewer rows than a regression
            sampler = Sampler(self._structure, layer, teacher.batches, wanted, layer.units, rng, fisher.importance)
            batches = teacher.fetch([layer.output], sampler.count)
            axis = layer.kernel.out_axis
            rows = joined([windows.rows(values[layer.output], axis, sampler.choose(values)) for values in batches])
            mean = np.average(rows, 0, sampler.weights)
            self._means[layer] = mean
            row_losses = np.square(fisher.weigh((rows - mean).T)).sum(0)
            offer.loss = np.array([np.average(row_losses, 0, sampler.weights), 0])
            table, bias = layer.read(stats.net)
            effect = partial(linear_effect, Lazy.of(windows.flat(table)), mean - bias)
            changes.append(Change(offer, offer.loss[0], self.name, {layer: effect}))
        return changes

    def rewrite(self, student: Student, sizes: Array, teacher: TeacherStats) -> None:
        for layer, stays in zip(self._branches, sizes):
            if not stays:
                self._remove(student, layer)

    def _remove(self, student: Student, layer: Layer) -> None:
        """Give the residual Add a constant in the place of the block, whose nodes are then left out on export."""
        net = student.net
        add = net.nodes[net.producer[self._around.sum_of(layer)]]
        kept, _ = self._structure.masks(layer, student.alive)
        mean = self._means[layer][kept].astype(self._structure.seen.dtype[layer.output])
        skip_index = add.inputs.index(self._around.skip_of(layer) or "")
        later_axes = layer.out_rank - layer.kernel.out_axis - 1
        net.put(add.key, 1 - skip_index, mean.reshape(-1, *[1] * later_axes))
        nodes = self._branches[layer]
        student.changed.update(name for node in nodes for name in node.outputs)
        student.removed.update(node.key for node in nodes if node.key != layer.key)
        student.sources.add(add.outputs[0])
        student.actions.append(Action(self.name, layer.name, "removed with its block"))
