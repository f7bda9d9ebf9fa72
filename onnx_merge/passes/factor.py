"""Factorises a Conv, Gemm or MatMul into two thin layers. The uses of a shared weight share both."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from ..arrays import Array, Store
from ..costs.latency import Latency
from ..costs.offers import Factored, Offer, unchanged_last
from ..costs.operations import Convolution, Scales
from ..graph.layers.layer import Layer
from ..graph.layers.readers import borrowed_weights
from ..graph.layers.sharing import Weight
from ..graph.units.groups import Structure
from ..graph.units.student import Student
from ..methods import windows
from ..recovery.factors import MOVE, fit_factors, flat_weights, second_taps
from ..recovery.pooling import pooled
from ..recovery.teacher import TeacherStats
from ..runtime.rows import Sampler, input_rows, joined
from ..settings import SETTINGS
from .move import Move
from .scaling import Change, effects_on_uses

RANK_STEP = 16  # kernels compute so many channels at once
FINE_RANK_STEP = 8  # for a dense layer, up to the rank below
MOST_FINE_RANK = 128
ROWS_PER_RANK = 8  # that a prediction is made from, at least


class Factor(Move):
    """Has one offer for each weight that can be factorised: its ranks, and last the size that stands for no change."""

    name = MOVE

    def __init__(
        self,
        structure: Structure,
        alive: Array,
        protected: Collection[Layer],
        latency: Latency,
        any_speed: bool = False,
    ) -> None:
        """`alive` marks the units that are not dead. Unless `any_speed`, only ranks that save time are offered."""
        self._structure = structure
        self._alive = alive
        self._latency = latency
        self.weights = _factorable_weights(structure, protected)
        self.offers = []
        for weight in self.weights:
            ranks = self.ranks(weight)
            if len(ranks) and not any_speed:
                ranks = ranks[latency.saves_time(self._offer(weight, ranks), alive)]
            self.offers.append(self._offer(weight, ranks))
        self._open = {weight: offer for weight, offer in zip(self.weights, self.offers) if offer.is_open}
        if self._open:
            self.notes = [f"{len(self._open)} layers can be factorised"]

    def ranks(self, weight: Weight) -> Array:
        """Return the ranks, in ascending order, that a weight could be given whatever their speed."""
        layer = weight.lead
        across = second_taps(layer)
        rows, columns = self._structure.masks(layer, self._alive)
        full_rank = min(rows.sum() * across, columns.sum() * layer.kernel.window.taps // across)
        ranks = np.arange(FINE_RANK_STEP, full_rank, FINE_RANK_STEP)
        aligned = ranks % RANK_STEP == 0
        return ranks[aligned] if layer.kernel.window.size else ranks[aligned | (ranks <= MOST_FINE_RANK)]

    def _offer(self, weight: Weight, ranks: Array) -> Offer:
        lead = weight.lead
        across = second_taps(lead)
        first_share = ranks / (lead.units * across)
        second_share = ranks * across / (lead.inputs * lead.kernel.window.taps)
        left = unchanged_last({Scales.INPUTS: first_share, Scales.OUTPUTS: second_share})
        return Offer(
            sizes=np.append(ranks, lead.units * across),
            factored={layer.key: self._factored(layer, ranks) for layer in weight.uses},
            weights_left={layer.key: left for layer in weight.uses},
        )

    def _factored(self, layer: Layer, ranks: Array) -> Factored:
        """Describe the two nodes that take a layer's place."""
        whole = self._latency.operation(layer.key)
        first = replace(whole, outputs=ranks)
        second = replace(whole, inputs=ranks)
        if not isinstance(first, Convolution) or not isinstance(second, Convolution):
            return Factored(first, second)
        if second_taps(layer) == 1:
            return Factored(first, replace(second, window=(1,) * len(second.window), stride=1))
        # In the spatial form, the first factor leaves the rows as long as they were.
        height, width = layer.kernel.window.size
        down, along = layer.kernel.window.strides
        row = self._structure.seen.shape[layer.input][3]
        first = replace(first, window=(height, 1), stride=down, row=row, positions=first.positions // first.row * row)
        return Factored(first, replace(second, window=(1, width), stride=along))

    def predict(self, stats: TeacherStats) -> list[Change]:
        """The loss at each rank is the weighted energy that the factors leave out. The trial is at a middle rank."""
        teacher = stats.layerwise(unseen=True)
        rng = stats.fitting.rng("factor")
        store = Store()

        def draw(layer: Layer, uses: int) -> tuple[Sampler, list[Array]]:
            columns = layer.inputs * layer.kernel.window.taps
            wanted = max(SETTINGS.least_rows // 2, ROWS_PER_RANK * min(columns, layer.units))
            importance = stats.fishers[layer].importance
            sampler = Sampler(
                self._structure, layer, teacher.batches, -(-wanted // uses), columns * uses, rng, importance
            )
            rows = [
                input_rows(layer, values[layer.input], values[layer.output].shape, sampler.choose(values))
                for values in teacher.fetch([layer.input, layer.output], sampler.count)
            ]
            return sampler, [joined(rows)]

        changes = []
        layers = [layer for layer, weight in self._structure.weights.items() if weight in self._open]
        for pool in pooled(stats, layers, draw, "Factorising"):
            weight = pool.weight
            layer = weight.lead
            offer = self._open[weight]
            (x,) = pool.tables
            table, _ = weight.read(stats.net)
            trial_rank = int(offer.sizes[len(offer.sizes) // 2 - 1])
            means = [x.mean(0)] if weight.uniform else pool.centre(x)
            every_unit = np.ones(layer.units, bool)
            factors = fit_factors(layer, table, stats.fisher_of(weight), every_unit, x, pool.weights, trial_rank)
            offer.loss = np.append(factors.loss[offer.sizes[:-1]], 0)
            change = windows.flat(table) - flat_weights(layer, factors)
            effects = effects_on_uses(
                stats.net, weight, store.keep(change), np.array([change @ mean for mean in means])
            )
            kind = "spatial factors" if second_taps(layer) > 1 else "channel factors"
            changes.append(Change(offer, factors.loss[trial_rank], kind, effects))
        return changes

    def rewrite(self, student: Student, sizes: Array, teacher: TeacherStats) -> None:
        """Only set the ranks. The refit finds the factors, once the layers before them have their final weights."""
        for weight, offer, rank in zip(self.weights, self.offers, sizes.tolist()):
            in_use = any(layer.output not in student.changed for layer in weight.uses)
            if rank < offer.sizes[-1] and in_use:
                student.ranks[weight] = rank


def _factorable_weights(structure: Structure, protected: Collection[Layer]) -> list[Weight]:
    """Return the weights whose uses are all ungrouped layers of one form, and which nothing else reads."""
    borrowed = borrowed_weights(structure)

    def is_plain(layer: Layer) -> bool:
        if layer.op not in ("Conv", "Gemm", "MatMul") or layer in protected or layer.key in borrowed:
            return False
        transposes_input = layer.op == "Gemm" and layer.kernel.in_axis != 1
        return layer.kernel.weight == 1 and layer.kernel.parts == 1 and not transposes_input

    return [
        weight
        for weight in dict.fromkeys(structure.weights.values())
        if all(map(is_plain, weight.uses)) and not weight.two_way and len(set(map(second_taps, weight.uses))) == 1
    ]
