"""Factorises an embedding table into a narrow table and a MatMul. Every id keeps a row."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import partial
from math import prod

import numpy as np

from ..arrays import Array
from ..graph.cost import embeddings
from ..graph.groups import Structure
from ..graph.layers import Layer
from ..graph.splitting import split_embedding
from ..graph.surgery import Action, Student
from ..methods import lowrank
from ..methods.cost import Offer
from ..recovery.study import Study
from ..runtime.masks import real_tokens
from ..runtime.stages import Stages
from .move import Move
from .scaling import Change


class Embedding(Move):
    name = "factor"

    def __init__(self, structure: Structure, keep: Sequence[str]) -> None:
        self._tables: dict[Layer, Offer] = {}
        for table in embeddings(structure):
            ranks = np.arange(8, 0.9 * table.units * table.inputs / (table.units + table.inputs), 8, dtype=int)
            if len(ranks) and not any(table.name == glob or fnmatchcase(table.name, glob) for glob in keep):
                share = np.append(ranks / table.units + ranks / table.inputs, 1)[:, None] * [1, 0, 0]
                added = {"macs": np.append(ranks, 0) * prod(structure.seen.shape[table.output])}
                self._tables[table] = Offer(np.append(ranks, table.units), {"params": {table.key: share}}, added)
        self.offers = list(self._tables.values())
        self.notes = [f"the embedding '{table.name}' can be factorised" for table in self._tables]

    def predict(self, study: Study) -> list[Change]:
        self._factors, changes = {}, []
        fishers = study.measure(list(self._tables)) if self._tables else {}
        for table, offer in self._tables.items():
            counts, teacher = np.zeros(table.inputs), study.teacher(unseen=True)
            for values in Stages(teacher.engine, study.net, teacher.batches, []).fetch([table.input]):
                ids, mask = values[table.input], real_tokens(values)
                np.add.at(counts, ids if mask is None or mask.shape != ids.shape else ids[mask > 0], 1)
            # Good-Turing: the ids that the samples lack are together about as common as those that they hold once.
            counts += max((counts == 1).sum(), 0.1 * counts.sum()) / len(counts)
            rows, eye = study.net.array(table.weight_name(study.net)).astype(np.float32), np.eye(table.units)
            weighted = rows * np.sqrt(counts / counts.mean(), dtype=np.float32)[:, None]
            factors = self._factors[table] = lowrank.factorise(
                eye, fishers[table].weigh(eye), weighted, offer.sizes[-2]
            )
            offer.loss, rank = np.append(factors.loss[offer.sizes[:-1]], 0), offer.sizes[len(offer.sizes) // 2 - 1]
            edit = partial(_effect, rows, (eye - factors.second[:, :rank] @ factors.first[:rank]).astype(np.float32))
            changes.append(Change(offer, factors.loss[rank], table.name, {table: edit}))
        return changes

    def apply(self, student: Student, sizes: Array) -> None:
        for table, rank in zip(self._tables, sizes.tolist()):
            if rank < table.units:
                factors = self._factors[table]
                layer = split_embedding(student.net, table, factors.first[:rank], factors.second[:, :rank])
                student.layers[layer.key] = layer
                student.sources.add(table.output)
                student.actions.append(Action(self.name, table.name, f"rank {rank}"))


def _effect(table: Array, lost: Array, ids: Array) -> Array:
    return table[ids.ravel()] @ lost.T
