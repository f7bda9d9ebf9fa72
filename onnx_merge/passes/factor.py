"""Factorises a Conv, Gemm or MatMul into two thin layers. The uses of a shared weight share both.

The channel form is k×k to a few channels, then 1×1. The spatial form (Jaderberg et al., 2014) is k×1, then 1×k.
"""

from collections.abc import Collection
from functools import partial

import numpy as np

from ..arrays import Array, Store
from ..costs.counts import start
from ..costs.pricing import Offer
from ..graph.layers.layer import Layer
from ..graph.layers.readers import borrowed_weights
from ..graph.layers.sharing import Weight
from ..graph.layers.splitting import split
from ..graph.units.groups import Structure
from ..graph.units.student import Action, Student
from ..methods import lowrank, solve, windows
from ..recovery.fisher import Fisher
from ..recovery.pooling import pooled
from ..recovery.teacher import TeacherStats
from ..runtime.rows import Sampler, input_rows, joined
from ..settings import SETTINGS, Effort
from .move import Move
from .scaling import Change, effects_on_uses


class Factor(Move):
    name = "factor"

    def __init__(self, structure: Structure, alive: Array, protected: Collection[Layer]) -> None:
        self._structure, self._alive, borrowed = structure, alive, borrowed_weights(structure)
        plain = {
            x
            for x in structure.layers.values()
            if x.op in ("Conv", "Gemm", "MatMul") and x.kernel.weight == x.kernel.parts == 1 and x not in protected
            and x.key not in borrowed and (x.op != "Gemm" or x.kernel.in_axis == 1)
        }  # fmt: skip
        weights = [
            weight
            for weight in dict.fromkeys(structure.weights.values())
            if plain.issuperset(weight.uses) and not weight.two_way and len(set(map(_across, weight.uses))) == 1
        ]
        self._weights = {weight: offer for weight in weights if len((offer := self._offer(weight)).sizes) > 1}
        self.offers = list(self._weights.values())
        self.notes = [f"{len(self.offers)} layers can be factorised"] * bool(self.offers)

    def _offer(self, weight: Weight) -> Offer:
        """Only ranks at which two layers take less time than the one."""
        lead, shape = weight.lead, self._structure.seen.shape
        taps, across = lead.kernel.window.taps, _across(lead)
        units, inputs = (int(mask.sum()) for mask in self._structure.masks(lead, self._alive))
        ranks = np.arange(8, min(units * across, inputs * taps // across), 8)
        ranks = ranks[(ranks % 16 == 0) | ((ranks <= 128) & (not lead.kernel.window.size))]
        kinds, saved = {}, np.zeros(len(ranks))
        for layer in weight.uses:
            cells = np.prod(shape[layer.output]) / layer.units
            stretch = shape[layer.input][3] / shape[layer.output][3] if across > 1 else 1  # of the first's output
            first = stretch * inputs * taps / across
            dense, timed = cells * units * inputs * taps, Effort.cost(first, stretch, 0)  # the first writes its output
            saved += dense - (start(layer.op) + cells * ranks * (timed + units * across))
            time = start(layer.op) / dense, stretch * timed / first
            kinds[layer.key] = {"params": (0, 1), "macs": (0, stretch), "time": time}
        ranks, each = ranks[saved > 0], np.array([0, 1 / (lead.units * across), across / (lead.inputs * taps)])

        def left(fixed: float, longer: float) -> Array:
            return np.vstack([np.outer(ranks, each * [0, longer, 1]) + np.array([fixed, 0, 0]), [1, 0, 0]])

        shares = {name: {key: left(*own[name]) for key, own in kinds.items()} for name in kinds[lead.key]}
        return Offer(np.append(ranks, lead.units * across), shares)

    def predict(self, stats: TeacherStats) -> list[Change]:
        self._fishers = {weight: stats.fisher_of(weight) for weight in self._weights}
        changes, store, teacher, rng = [], Store(), stats.teacher(unseen=True), stats.fitting.rng("factor")

        def draw(layer: Layer, uses: int) -> tuple[Sampler, list[Array]]:
            columns, importance = layer.inputs * layer.kernel.window.taps, stats.fishers[layer].importance
            wanted = -(-max(SETTINGS.least_rows // 2, 8 * min(columns, layer.units)) // uses)
            sampler = Sampler(self._structure, layer, teacher.batches, wanted, columns * uses, rng, importance)
            found = teacher.fetch([layer.input, layer.output], sampler.count)
            rows = [input_rows(layer, v[layer.input], v[layer.output].shape, sampler.choose(v)) for v in found]
            return sampler, [joined(rows)]

        layers = [layer for layer, weight in self._structure.weights.items() if weight in self._weights]
        for pool in pooled(stats, layers, draw, "Factorising"):
            weight, layer, x, offer = pool.weight, pool.weight.lead, pool.tables[0], self._weights[pool.weight]
            table, rank = weight.read(stats.net)[0], int(offer.sizes[len(offer.sizes) // 2 - 1])
            means = [x.mean(0)] if weight.uniform else pool.centre(x)
            factors = _factors(layer, table, self._fishers[weight], np.ones(layer.units, bool), x, pool.weights, rank)
            offer.loss = np.append(factors.loss[offer.sizes[:-1]], 0)
            change = windows.flat(table) - _joined(layer, factors.second @ factors.first)
            edits = effects_on_uses(stats.net, weight, store.keep(change), np.array([change @ mean for mean in means]))
            changes.append(Change(offer, factors.loss[rank], f"factor {_across(layer) > 1}", edits))
        return changes

    def apply(self, student: Student, sizes: Array) -> None:
        """The factors are fitted during the refit, once the layers before have their final weights."""
        for (weight, offer), rank in zip(self._weights.items(), sizes.tolist()):
            if rank < offer.sizes[-1] and any(layer.output not in student.changed for layer in weight.uses):
                student.splits[weight] = partial(self._split, student, weight, rank)

    def _split(
        self, student: Student, weight: Weight, rank: int, x: Array, weights: Array | None
    ) -> tuple[Weight, Array]:
        """Returns the second factor, and its rows."""
        layer, table, across = weight.lead, weight.read(student.net)[0], _across(weight.lead)
        kept = self._structure.masks(layer, student.alive)[0]
        factors = _factors(layer, table, self._fishers[weight], kept, x, weights, rank)
        rank, taps = len(factors.first), table.shape[2] // across
        second = factors.second.reshape(len(table), across, rank).transpose(0, 2, 1)
        heads, tail = split(student.net, weight, windows.unflat(factors.first, taps), second)
        student.layers |= {part.key: part for part in (*heads, *tail.uses)}
        student.actions.append(Action(self.name, layer.name, f"rank {rank}{', spatial' * (across > 1)}"))
        columns = x.reshape(len(x), taps, across, -1).transpose(0, 2, 1, 3).reshape(len(x) * across, -1)
        return tail, (columns @ factors.first.T).reshape(len(x), -1)


def _across(layer: Layer) -> int:
    """The taps that the second factor takes: a row of them in the spatial form, which needs two axes to part."""
    size = layer.kernel.window.size
    return size[1] if len(size) == 2 and min(size) > 1 and size != layer.kernel.window.strides else 1


def _factors(
    layer: Layer, table: Array, fisher: Fisher, kept: Array, x: Array, weights: Array | None, rank: int
) -> lowrank.Factors:
    """Of the matrix `[out · across, taps / across · in]`. `x` holds flat rows of the layer's input."""
    (units, inputs, taps), across = table.shape, _across(layer)
    x = x.reshape(len(x), taps // across, across, inputs)
    rows = x[:, :, across // 2].reshape(len(x), -1)
    rows = rows - np.average(rows, 0, weights).astype(np.float32)
    rows *= 1 if weights is None else np.sqrt(weights / weights.mean(), dtype=np.float32)[:, None]
    matrix = table.reshape(units, inputs, -1, across).transpose(0, 3, 2, 1).reshape(units, across, -1)
    weighed = fisher.weigh(matrix, kept)
    if across > 1:  # neighbouring columns are alike, so errors that differ in sign along a row cancel
        sites = (x[:256] - x[:256].mean(0)).transpose(0, 1, 3, 2).reshape(-1, across)
        correlation = solve.product(sites, sites)
        weighed = solve.cholesky(correlation * across / (correlation.trace() or 1) + 0.05 * np.eye(across)).T @ weighed
    return lowrank.factorise(matrix.reshape(units * across, -1), weighed.reshape(units * across, -1), rows, rank)


def _joined(layer: Layer, matrix: Array) -> Array:
    """The flat weights that such a matrix stands for."""
    return matrix.reshape(layer.units, _across(layer), -1, layer.inputs).transpose(0, 2, 1, 3).reshape(layer.units, -1)
