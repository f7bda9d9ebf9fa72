"""Factorises an embedding table into a narrow table and a MatMul. Every id keeps a row.

An output layer that is tied to the table reads the same narrow table, after a MatMul of its own.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from math import prod

import numpy as np

from ..arrays import Array
from ..costs.offers import Added, Offer, unchanged_last
from ..costs.operations import MatrixProduct, Scales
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

RANK_STEP = 8
MOST_LEFT = 0.9  # of a table's parameters: a rank that leaves more is not worth its MatMul
UNSEEN_SHARE = 0.1  # the least weight of the ids that the samples lack, beside that of all the tokens seen


@dataclass(frozen=True)
class _Importance:
    """How much an error in a table matters to one of its uses."""

    ids: Array  # the weight of each id's row
    root: Array  # [width, width]: a square root of the weight of each direction in a row


class Embedding(Move):
    """Has one offer for each table that is large enough: its ranks, and last its own width."""

    name = "factor"

    def __init__(self, structure: Structure, keep: Sequence[str], protected: Collection[Layer]) -> None:
        """A table is left alone if a pattern in `keep` names it, or a `protected` layer is tied to it."""
        self._offers: dict[Table, Offer] = {}
        self._factors: dict[Table, lowrank.Factors] = {}
        for table in tables(structure):
            named = any(x.name == pattern or fnmatchcase(x.name, pattern) for x in table.lookups for pattern in keep)
            if named or any(layer in protected for layer in table.layers):
                continue
            offer = _offer(structure, table)
            if offer.is_open:
                self._offers[table] = offer
        self.offers = list(self._offers.values())
        self.notes = [f"the embedding '{table.lookups[0].name}' can be factorised" for table in self._offers]

    def predict(self, stats: TeacherStats) -> list[Change]:
        """Each row counts by how often its id occurs, and each direction by the Fisher matrix after the lookup."""
        if not self._offers:
            return []
        fishers = stats.measure([lookup for table in self._offers for lookup in table.lookups])
        changes = []
        for table, offer in self._offers.items():
            lead = table.lookups[0]
            identity = np.eye(lead.units)
            rows = stats.net.array(lead.weight_name(stats.net)).astype(np.float32)
            uses = [_Importance(_id_counts(stats, lookup), fishers[lookup].weigh(identity)) for lookup in table.lookups]
            uses += [_tied_importance(stats, layer) for layer in table.layers]
            importance = _blended(rows, uses)
            weighted = rows * np.sqrt(importance.ids / importance.ids.mean(), dtype=np.float32)[:, None]
            factors = lowrank.factorise(identity, importance.root, weighted, offer.sizes[-2])
            self._factors[table] = factors
            offer.loss = np.append(factors.loss[offer.sizes[:-1]], 0)

            trial_rank = offer.sizes[len(offer.sizes) // 2 - 1]
            lost = (identity - factors.second[:, :trial_rank] @ factors.first[:trial_rank]).astype(np.float32)
            effects = dict.fromkeys(table.lookups, partial(_lookup_effect, rows, lost))
            effects |= dict.fromkeys(table.layers, partial(_tied_effect, rows, lost))
            changes.append(Change(offer, factors.loss[trial_rank], lead.name, effects))
        return changes

    def rewrite(self, student: Student, sizes: Array, teacher: TeacherStats) -> None:
        for table, rank in zip(self._offers, sizes.tolist()):
            lead = table.lookups[0]
            if rank == lead.units:
                continue
            factors = self._factors[table]
            added = split_embedding(student.net, table, factors.first[:rank], factors.second[:, :rank])
            student.layers = {key: layer for key, layer in student.layers.items() if layer not in table.layers}
            student.layers |= {layer.key: layer for layer in added}
            student.sources.update(layer.output for layer in table.lookups + table.layers)
            student.actions.append(Action(self.name, lead.name, f"rank {rank}"))


def _offer(structure: Structure, table: Table) -> Offer:
    lead = table.lookups[0]
    ids = lead.inputs
    width = lead.units
    new_matrices = 2 if table.layers else 1  # each of `[rank, width]`
    ranks = np.arange(RANK_STEP, MOST_LEFT * width * ids / (new_matrices * width + ids), RANK_STEP, dtype=int)
    tokens = sum(prod(structure.seen.shape[lookup.output]) for lookup in table.lookups) // width
    widening = MatrixProduct(outputs=width, inputs=np.append(ranks, 0), positions=tokens)
    return Offer(
        sizes=np.append(ranks, width),
        work_left={layer.key: np.append(ranks / width + ranks / ids, 1) for layer in table.layers},
        added=[Added(widening, count=np.append(np.ones(len(ranks)), 0))],
        weights_left={lead.key: unchanged_last({Scales.BOTH: ranks / width + new_matrices * ranks / ids})},
    )


def _id_counts(stats: TeacherStats, lookup: Layer) -> Array:
    """Estimate how often each id occurs.

    By the Good-Turing rule, the ids that the samples lack are together about as common as those that they hold once.
    """
    counts = np.zeros(lookup.inputs)
    teacher = stats.layerwise(unseen=True)
    for values in LayerwiseRunner(teacher.engine, stats.net, teacher.batches, []).fetch([lookup.input]):
        ids = values[lookup.input]
        mask = real_tokens(values)
        if mask is not None and mask.shape == ids.shape:
            ids = ids[mask > 0]
        np.add.at(counts, ids, 1)
    unseen = max((counts == 1).sum(), UNSEEN_SHARE * counts.sum())
    return counts + unseen / len(counts)


def _tied_importance(stats: TeacherStats, layer: Layer) -> _Importance:
    """To an output layer, a row matters by the Fisher at its id's score, and a direction by the inputs along it."""
    teacher = stats.layerwise(unseen=True)
    rng = stats.fitting.rng("embedding")
    sampler = Sampler(stats.structure, layer, teacher.batches, SETTINGS.least_rows // 2, layer.inputs, rng)
    batches = teacher.fetch([layer.input, layer.output], sampler.count)
    x = joined([windows.rows(values[layer.input], layer.kernel.in_axis, sampler.choose(values)) for values in batches])
    energy = stats.fishers[layer].diagonal(layer.units) * np.square(layer.scale(stats.net)) + 1e-30
    moments = solve.product(x, x) / len(x)
    moments += np.diag(SETTINGS.factor_floor * moments.diagonal() + 1e-30)
    return _Importance(energy + SETTINGS.fisher_floor * energy.mean(), solve.cholesky(moments).T * energy.sum() ** 0.5)


def _blended(rows: Array, uses: list[_Importance]) -> _Importance:
    """Join the importances of several uses of a table. Their weights of the ids count by what each has to lose."""
    if len(uses) == 1:
        return uses[0]
    stakes = [np.average(np.square(rows @ use.root.T.astype(np.float32)).sum(1), 0, use.ids) + 1e-30 for use in uses]
    ids = np.average([use.ids / use.ids.sum() for use in uses], 0, stakes)
    return _Importance(ids, solve.cholesky(np.sum([use.root.T @ use.root for use in uses], 0)).T)


def _lookup_effect(table: Array, lost: Array, ids: Array) -> Array:
    return table[ids.ravel()] @ lost.T


def _tied_effect(table: Array, lost: Array, x: Array) -> Array:
    return x @ lost @ table.T
