"""Removes a whole residual block: its mean output takes its place."""

from collections.abc import Collection
from functools import partial

import numpy as np

from ..arrays import Array, Lazy
from ..graph.groups import Structure
from ..graph.layers import Layer
from ..graph.net import Node
from ..graph.surgery import Action, Student
from ..graph.surroundings import Surroundings
from ..methods import windows
from ..methods.cost import Offer
from ..recovery.study import Study
from ..runtime.rows import Sampler, joined
from ..settings import SETTINGS
from .move import Move
from .scaling import Change, linear_effect


class Blocks(Move):
    name = "blocks"

    def __init__(self, structure: Structure, protected: Collection[Layer]) -> None:
        self._structure, self._around, net = structure, Surroundings(structure), structure.net
        self._branches: dict[Layer, list[Node]] = {}
        for layer in (x for x in structure.layers.values() if x.affine):
            if skip := self._around.skip_of(layer):
                add, before = net.producer[self._around.sum_of(layer)], {node.key for node in net.upstream([skip])}
                nodes = [n for n in net.upstream(net.nodes[add].inputs) if n.key not in before]
                inside = {add} | {node.key for node in nodes}
                shared = [
                    name
                    for n in nodes
                    for name in n.outputs
                    if name in net.outputs or any(u.key not in inside for u in structure.trace.users.get(name, ()))
                ]
                needed = {node.key for node in net.upstream(shared)}
                nodes = [node for node in nodes if node.key not in needed]
                own = [structure.layers[node.key] for node in nodes if node.key in structure.layers]
                if layer in own and not any(
                    x in protected or (x is not layer and self._around.skip_of(x)) for x in own
                ):
                    self._branches[layer] = nodes
        gone = np.array([[0.0, 0, 0], [1, 0, 0]])
        self.offers = [
            Offer(
                np.arange(2),
                {name: {node.key: gone for node in nodes} for name in ("params", "macs")},
                {"params": np.array([layer.units, 0])},
            )
            for layer, nodes in self._branches.items()
        ]
        self.notes = [f"{len(self.offers)} residual blocks can be removed"] * bool(self.offers)

    def predict(self, study: Study) -> list[Change]:
        self._means, changes, teacher, rng = {}, [], study.teacher(unseen=True), study.fitting.rng("blocks")
        for layer, offer in zip(self._branches, self.offers):
            fisher, (table, bias) = study.fishers[layer], layer.read(study.net)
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
                add, seen = student.net.nodes[student.net.producer[self._around.sum_of(layer)]], self._structure.seen
                mean = self._means[layer][self._structure.masks(layer, student.alive)[0]].astype(
                    seen.dtype[layer.output]
                )
                index = 1 - add.inputs.index(self._around.skip_of(layer) or "")
                student.net.put(add.key, index, mean.reshape(-1, *[1] * (layer.out_rank - layer.kernel.out_axis - 1)))
                student.changed.update(name for node in nodes for name in node.outputs)
                student.sources.add(add.outputs[0])
                student.actions.append(Action(self.name, layer.name, "removed with its block"))
