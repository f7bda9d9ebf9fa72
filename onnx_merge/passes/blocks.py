"""Removes a whole residual block: its mean output takes its place."""

from collections.abc import Collection
from functools import partial

import numpy as np

from ..arrays import Array, Lazy
from ..costs.counts import overhead
from ..costs.pricing import Offer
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
    name = "blocks"

    def __init__(self, structure: Structure, protected: Collection[Layer], by_macs: bool = True) -> None:
        """Unless `by_macs`, a block whose weights all serve other blocks too is not offered."""
        self._structure, self._around = structure, Surroundings(structure)
        self._branches: dict[Layer, list[Node]] = {}  # by a block's last layer
        for layer in structure.layers.values():
            nodes = self._branch(layer)
            own = {structure.layers[node.key] for node in nodes if node.key in structure.layers}
            saves = by_macs or any(own.issuperset(structure.weights[x].uses) for x in own)
            nests = any(map(self._around.skip_of, own - {layer}))
            if layer in own and own.isdisjoint(protected) and saves and not nests:
                self._branches[layer] = nodes
        gone, self.offers = np.array([[0.0, 0, 0], [1, 0, 0]]), []
        for layer, nodes in self._branches.items():
            left = {key: gone for node in nodes for key in (node.key, overhead(node.key))}
            used = {tie.first[0] for tie in structure.ties if any(key not in left for key, _ in tie.slots)}
            used |= {x.key for table in structure.tables if table.layers or table.lookups[1:] for x in table.lookups}
            shares = {"params": {key: gone for key in left if key not in used}, "macs": left, "time": left}
            self.offers.append(Offer(np.arange(2), shares, {"params": np.array([layer.units, 0])}))
        self.notes = [f"{len(self.offers)} residual blocks can be removed"] * bool(self.offers)

    def _branch(self, layer: Layer) -> list[Node]:
        """The nodes that serve only the layer's side of a residual Add."""
        net, users = self._structure.net, self._structure.trace.users
        if not layer.affine or not (skip := self._around.skip_of(layer)):
            return []
        add, before = net.nodes[net.producer[self._around.sum_of(layer)]], set(net.upstream([skip]))
        nodes = [node for node in net.upstream(add.inputs) if node not in before]
        inside, values = {node.key for node in (add, *nodes)}, [name for node in nodes for name in node.outputs]
        shared = [x for x in values if x in net.outputs or any(user.key not in inside for user in users.get(x, ()))]
        needed = set(net.upstream(shared))
        return [node for node in nodes if node not in needed]

    def predict(self, stats: TeacherStats) -> list[Change]:
        self._means, changes, teacher, rng = {}, [], stats.teacher(unseen=True), stats.fitting.rng("blocks")
        for layer, offer in zip(self._branches, self.offers):
            fisher, (table, bias) = stats.fishers[layer], layer.read(stats.net)
            sampler = Sampler(
                self._structure, layer, teacher.batches, SETTINGS.least_rows // 4, layer.units, rng, fisher.importance
            )
            found = teacher.fetch([layer.output], sampler.count)
            y = joined([windows.rows(v[layer.output], layer.kernel.out_axis, sampler.choose(v)) for v in found])
            mean = self._means[layer] = np.average(y, 0, sampler.weights)
            offer.loss = np.array([np.average(np.square(fisher.weigh((y - mean).T)).sum(0), 0, sampler.weights), 0])
            edit = partial(linear_effect, Lazy.of(windows.flat(table)), mean - bias)
            changes.append(Change(offer, offer.loss[0], self.name, {layer: edit}))
        return changes

    def apply(self, student: Student, sizes: Array) -> None:
        for (layer, nodes), stays in zip(self._branches.items(), sizes):
            if not stays:
                add = student.net.nodes[student.net.producer[self._around.sum_of(layer)]]
                kept = self._structure.masks(layer, student.alive)[0]
                mean = self._means[layer][kept].astype(self._structure.seen.dtype[layer.output])
                index = 1 - add.inputs.index(self._around.skip_of(layer) or "")
                student.net.put(add.key, index, mean.reshape(-1, *[1] * (layer.out_rank - layer.kernel.out_axis - 1)))
                student.changed.update(name for node in nodes for name in node.outputs)
                student.removed.update(node.key for node in nodes if node.key != layer.key)
                student.sources.add(add.outputs[0])
                student.actions.append(Action(self.name, layer.name, "removed with its block"))
