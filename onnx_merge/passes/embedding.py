"""Factorises an embedding table into a narrow table and a MatMul. Every id keeps a row.

A tied output layer reads the same narrow table, after a MatMul of its own.
"""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from functools import partial
from math import prod

import numpy as np

from ..arrays import Array
from ..costs.pricing import Offer
from ..graph.layers.layer import Layer
from ..graph.layers.readers import tables
from ..graph.layers.splitting import split_embedding
from ..graph.layers.tables import Table
from ..graph.units.groups import Structure
from ..graph.units.student import Action, Student
from ..methods import lowrank, solve, windows
from ..recovery.teacher import TeacherStats
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.masks import real_tokens
from ..runtime.rows import Sampler, joined
from ..settings import SETTINGS
from .move import Move
from .scaling import Change


class Embedding(Move):
    name = "factor"

    def __init__(self, structure: Structure, keep: Sequence[str], protected: Collection[Layer]) -> None:
        self._tables: dict[Table, Offer] = {}
        for table in tables(structure):
            lead, shape = table.lookups[0], structure.seen.shape
            ids, width, thin = lead.inputs, lead.units, 1 + bool(table.layers)
            ranks = np.arange(8, 0.9 * width * ids / (thin * width + ids), 8, dtype=int)
            named = any(x.name == glob or fnmatchcase(x.name, glob) for x in table.lookups for glob in keep)
            if len(ranks) and not named and not any(layer in protected for layer in table.layers):
                stored, work = (np.append(ranks / width + n * ranks / ids, 1)[:, None] * [1, 0, 0] for n in (thin, 1))
                left = {layer.key: work for layer in table.layers}
                added = {"macs": np.append(ranks, 0) * sum(prod(shape[x.output]) for x in table.lookups)}
                shares = {"params": {lead.key: stored}, "macs": left, "time": left}
                self._tables[table] = Offer(np.append(ranks, width), shares, added)
        self.offers = list(self._tables.values())
        self.notes = [f"the embedding '{table.lookups[0].name}' can be factorised" for table in self._tables]

    def predict(self, stats: TeacherStats) -> list[Change]:
        self._factors, changes = {}, []
        fishers = stats.measure([x for table in self._tables for x in table.lookups]) if self._tables else {}
        for table, offer in self._tables.items():
            lead, eye = table.lookups[0], np.eye(table.lookups[0].units)
            rows = stats.net.array(lead.weight_name(stats.net)).astype(np.float32)
            uses = [(_counts(stats, lookup), fishers[lookup].weigh(eye)) for lookup in table.lookups]
            counts, root = _blend(rows, uses + [_scoring(stats, layer) for layer in table.layers])
            weighted = rows * np.sqrt(counts / counts.mean(), dtype=np.float32)[:, None]
            factors = self._factors[table] = lowrank.factorise(eye, root, weighted, offer.sizes[-2])
            offer.loss, rank = np.append(factors.loss[offer.sizes[:-1]], 0), offer.sizes[len(offer.sizes) // 2 - 1]
            lost = (eye - factors.second[:, :rank] @ factors.first[:rank]).astype(np.float32)
            edits = dict.fromkeys(table.lookups, partial(_lookup_effect, rows, lost))
            edits |= dict.fromkeys(table.layers, partial(_scoring_effect, rows, lost))
            changes.append(Change(offer, factors.loss[rank], lead.name, edits))
        return changes

    def apply(self, student: Student, sizes: Array) -> None:
        for table, rank in zip(self._tables, sizes.tolist()):
            if rank < table.lookups[0].units:
                factors = self._factors[table]
                added = split_embedding(student.net, table, factors.first[:rank], factors.second[:, :rank])
                student.layers = {key: x for key, x in student.layers.items() if x not in table.layers}
                student.layers |= {layer.key: layer for layer in added}
                student.sources.update(layer.output for layer in table.lookups + table.layers)
                student.actions.append(Action(self.name, table.lookups[0].name, f"rank {rank}"))


def _counts(stats: TeacherStats, lookup: Layer) -> Array:
    counts, teacher = np.zeros(lookup.inputs), stats.teacher(unseen=True)
    for values in LayerwiseRunner(teacher.engine, stats.net, teacher.batches, []).fetch([lookup.input]):
        ids, mask = values[lookup.input], real_tokens(values)
        np.add.at(counts, ids if mask is None or mask.shape != ids.shape else ids[mask > 0], 1)
    # Good-Turing: the ids that the samples lack are together about as common as those that they hold once.
    return counts + max((counts == 1).sum(), 0.1 * counts.sum()) / len(counts)


def _scoring(stats: TeacherStats, layer: Layer) -> tuple[Array, Array]:
    """For a tied output layer: how much each id's row matters, and a root of the weight of each direction in a row."""
    fisher, teacher, rng = stats.fishers[layer], stats.teacher(unseen=True), stats.fitting.rng("embedding")
    sampler = Sampler(stats.structure, layer, teacher.batches, SETTINGS.least_rows // 2, layer.inputs, rng)
    found = teacher.fetch([layer.input, layer.output], sampler.count)
    x = joined([windows.rows(values[layer.input], layer.kernel.in_axis, sampler.choose(values)) for values in found])
    energy = fisher.diagonal(layer.units) * np.square(layer.scale(stats.net)) + 1e-30
    moments = solve.product(x, x) / len(x)
    moments += np.diag(SETTINGS.factor_floor * moments.diagonal() + 1e-30)
    return energy + SETTINGS.fisher_floor * energy.mean(), solve.cholesky(moments).T * energy.sum() ** 0.5


def _blend(rows: Array, uses: list[tuple[Array, Array]]) -> tuple[Array, Array]:
    """One such pair for several uses. The ids' weights count by what each use has to lose."""
    if len(uses) == 1:
        return uses[0]
    losses = [np.average(np.square(rows @ root.T.astype(np.float32)).sum(1), 0, ids) + 1e-30 for ids, root in uses]
    counts = np.average([ids / ids.sum() for ids, _ in uses], 0, losses)
    return counts, solve.cholesky(np.sum([root.T @ root for _, root in uses], 0)).T


def _lookup_effect(table: Array, lost: Array, ids: Array) -> Array:
    return table[ids.ravel()] @ lost.T


def _scoring_effect(table: Array, lost: Array, x: Array) -> Array:
    return x @ lost @ table.T
