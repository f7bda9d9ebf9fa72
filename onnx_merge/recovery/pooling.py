"""Pools the rows of all the uses of a weight, so that one regression serves them all."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np

from ..arrays import Array, Lazy, Store
from ..graph.layers.layer import Layer
from ..graph.layers.sharing import Weight
from ..graph.layers.surroundings import Surroundings
from ..graph.units.groups import Structure
from ..progress import track
from ..runtime.rows import Sampler
from ..settings import SETTINGS
from .teacher import TeacherStats

Draw = Callable[[Layer, int], tuple[Sampler, list[Array]]]  # matrices with the same rows, for one of so many uses


@dataclass
class Pool:
    weight: Weight
    tables: list[Array]
    weights: Array | None  # of the rows
    sets: Array  # for each row, the index of its use's set

    def centre(self, table: Array) -> Array:
        """Take each set's mean from its rows, since its bias is its own. Returns the means."""
        means = np.zeros((len(self.weight.sets), table.shape[1]), np.float32)
        for at in np.unique(self.sets):
            own = self.sets == at
            means[at] = np.average(table[own], 0, None if self.weights is None else self.weights[own])
            table[own] -= means[at]
        return means


def pooled(stats: TeacherStats, layers: Sequence[Layer], draw: Draw, title: str) -> Iterator[Pool]:
    """Draws from the `layers` in order, and yields a weight's rows after its last use."""
    uses: dict[Weight, list[Layer]] = {}
    for layer in layers:
        uses.setdefault(stats.structure.weights[layer], []).append(layer)
    waiting, store = dict[Layer, tuple[Array, list[Lazy]]](), Store()
    for layer in track(title, layers):
        own = uses[weight := stats.structure.weights[layer]]
        sampler, tables = draw(layer, len(own))
        sets, weights = {x: at for at, alike in enumerate(weight.sets) for x in alike}, sampler.weights
        if len(own) == 1:
            yield Pool(weight, tables, weights, np.full(len(tables[0]), sets[layer]))
            continue
        waiting[layer] = np.ones(len(tables[0])) if weights is None else weights, list(map(store.keep, tables))
        if layer is own[-1]:
            parts, held = zip(*map(waiting.pop, own))
            weights = np.concatenate([part * (share / part.sum()) for part, share in zip(parts, _shares(stats, own))])
            tables = [_stacked(column) for column in zip(*held)]
            del held
            yield Pool(weight, tables, weights, np.repeat([sets[x] for x in own], list(map(len, parts))))


def _stacked(parts: Sequence[Lazy]) -> Array:
    result = np.empty((sum(part.shape[0] for part in parts), parts[0].shape[1]), np.float32)
    for part, end in zip(parts, np.cumsum([part.shape[0] for part in parts])):
        result[end - part.shape[0] : end] = part.read()
    return result


def _shares(stats: TeacherStats, uses: Sequence[Layer]) -> Array:
    """A use counts by how much errors at its output matter."""
    energy = np.array([stats.fishers[layer].diagonal(layer.units).sum() for layer in uses])
    return energy / (energy.sum() or 1) + SETTINGS.fisher_floor / len(uses)


def in_order(structure: Structure, weights: Collection[Weight]) -> tuple[list[Weight], list[Weight]]:
    """The weights whose own inputs depend on them, as in a repeated block; and the rest, each after those it needs."""
    bits, around = {weight: 1 << at for at, weight in enumerate(weights)}, Surroundings(structure)
    needs, behind = dict.fromkeys(weights, 0), dict[str, int]()
    for node in structure.net.nodes.values():
        mask = reduce(or_, (behind.get(name, 0) for name in node.reads), 0)
        if (layer := structure.layers.get(node.key)) and (weight := structure.weights[layer]) in bits:
            needs[weight] |= mask
            mask |= bits[weight]
        behind |= dict.fromkeys(node.outputs, mask)
    for weight in weights:
        needs[weight] |= reduce(or_, (behind.get(around.skip_of(layer) or "", 0) for layer in weight.uses))
    for through in (weight for weight in weights if weight.shared):  # only these lead back to earlier layers
        needs |= {weight: mask | needs[through] for weight, mask in needs.items() if mask & bits[through]}
    looped = [weight for weight in weights if weight.shared and needs[weight] & bits[weight]]
    done, left, order = sum(map(bits.__getitem__, looped)), [w for w in weights if w not in looped], []
    while left:
        order.append(next((w for w in left if not needs[w] & ~(done | bits[w])), left[0]))
        left.remove(order[-1])
        done |= bits[order[-1]]
    return looped, order
