"""Pools the rows of all the uses of a weight, so that one regression serves them all."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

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

# Samples one layer, given how many uses share its quota. Returns the sampler, and matrices that have the same rows.
Draw = Callable[[Layer, int], tuple[Sampler, list[Array]]]


@dataclass
class Pool:
    """The sampled rows of all the uses of one weight."""

    weight: Weight
    tables: list[Array]  # each [n, any], such as the inputs and the targets of a regression
    weights: Array | None  # [n]: how much each row counts; None if all count alike
    sets: Array  # [n]: the index in `weight.sets` of the use that each row came from

    def centre(self, table: Array) -> Array:
        """Centre each set's rows of `table` in place, since its bias is its own. Returns the means `[sets, any]`."""
        means = np.zeros((len(self.weight.sets), table.shape[1]), np.float32)
        for index in np.unique(self.sets):
            inside = self.sets == index
            weights = None if self.weights is None else self.weights[inside]
            means[index] = np.average(table[inside], 0, weights)
            table[inside] -= means[index]
        return means


@dataclass(frozen=True)
class _WaitingRows:
    """The rows of one use of a shared weight, stored until its last use has been sampled."""

    tables: list[Lazy]
    weights: Array


def pooled(stats: TeacherStats, layers: Sequence[Layer], draw: Draw, title: str) -> Iterator[Pool]:
    """Draw from the `layers` in order, and yield each weight's rows after its last use. Progress shows the `title`."""
    uses_of: dict[Weight, list[Layer]] = {}
    for layer in layers:
        uses_of.setdefault(stats.structure.weights[layer], []).append(layer)

    waiting: dict[Layer, _WaitingRows] = {}
    store = Store()
    for layer in track(title, layers):
        weight = stats.structure.weights[layer]
        uses = uses_of[weight]
        sampler, tables = draw(layer, len(uses))
        row_count = len(tables[0])
        row_weights = sampler.weights
        if len(uses) == 1:
            yield Pool(weight, tables, row_weights, np.full(row_count, _set_index(weight, layer)))
            continue
        if row_weights is None:
            row_weights = np.ones(row_count)
        waiting[layer] = _WaitingRows([store.keep(table) for table in tables], row_weights)
        del tables  # the store may have moved them to disk
        if layer is uses[-1]:
            yield _join_uses(stats, weight, {use: waiting.pop(use) for use in uses})


def _set_index(weight: Weight, layer: Layer) -> int:
    return next(index for index, uses in enumerate(weight.sets) if layer in uses)


def _join_uses(stats: TeacherStats, weight: Weight, rows_of: dict[Layer, _WaitingRows]) -> Pool:
    """Stack the rows of a weight's uses. Each use counts by how much errors at its output matter."""
    energies = np.array([stats.fishers[layer].diagonal(layer.units).sum() for layer in rows_of])
    shares = energies / (energies.sum() or 1) + SETTINGS.fisher_floor / len(rows_of)
    weights = []
    sets = []
    for (layer, rows), share in zip(rows_of.items(), shares):
        weights.append(rows.weights * (share / rows.weights.sum()))
        sets.append(np.full(len(rows.weights), _set_index(weight, layer)))
    tables_by_use = [rows.tables for rows in rows_of.values()]
    tables = [_stacked(parts) for parts in zip(*tables_by_use)]
    return Pool(weight, tables, np.concatenate(weights), np.concatenate(sets))


def _stacked(parts: Sequence[Lazy]) -> Array:
    """Concatenate stored matrices, reading only one at a time."""
    result = np.empty((sum(part.shape[0] for part in parts), parts[0].shape[1]), np.float32)
    start = 0
    for part in parts:
        end = start + part.shape[0]
        result[start:end] = part.read()
        start = end
    return result


def in_order(structure: Structure, weights: Collection[Weight]) -> tuple[list[Weight], list[Weight]]:
    """Order some weights for a refit, and return two lists.

    The first has the weights whose own inputs depend on them, as in a repeated block. The second has the rest, each
    after those that it depends on.
    """
    # Sets of weights are bit masks here, since a large net needs one for each of its values.
    bit = {weight: 1 << index for index, weight in enumerate(weights)}
    needs = _dependencies(structure, bit)
    looped = [weight for weight in weights if weight.shared and needs[weight] & bit[weight]]

    done = sum(bit[weight] for weight in looped)
    left = [weight for weight in weights if weight not in looped]
    order = []
    while left:
        ready = (weight for weight in left if not needs[weight] & ~(done | bit[weight]))
        chosen = next(ready, left[0])
        order.append(chosen)
        left.remove(chosen)
        done |= bit[chosen]
    return looped, order


def _dependencies(structure: Structure, bit: dict[Weight, int]) -> dict[Weight, int]:
    """For each weight in `bit`, return the mask of those that the inputs and skip branches of its uses depend on."""
    needs = dict.fromkeys(bit, 0)
    upstream: dict[str, int] = {}  # for each value, the weights that it depends on
    for node in structure.net.nodes.values():
        mask = 0
        for name in node.reads:
            mask |= upstream.get(name, 0)
        if node.key in structure.layers:
            weight = structure.weights[structure.layers[node.key]]
            if weight in bit:
                needs[weight] |= mask
                mask |= bit[weight]
        upstream |= dict.fromkeys(node.outputs, mask)

    surroundings = Surroundings(structure)
    for weight in bit:
        for layer in weight.uses:
            skip = surroundings.skip_of(layer)
            if skip:
                needs[weight] |= upstream.get(skip, 0)

    # Close the relation. Only a shared weight can lead back to earlier layers.
    shared = [weight for weight in bit if weight.shared]
    for through in shared:
        for weight in bit:
            if needs[weight] & bit[through]:
                needs[weight] |= needs[through]
    return needs
