"""Ranks the units of each group on the original net, and predicts the loss at each width."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ...arrays import Array, Store
from ...costs.offers import Offer
from ...graph.layers.layer import Layer
from ...graph.layers.sharing import Weight
from ...graph.units.groups import Group, Structure
from ...methods import obs, solve, windows
from ...methods.regress import Design
from ...recovery import feedback
from ...recovery.pooling import Pool, pooled
from ...recovery.teacher import TeacherStats
from ...runtime.rows import Sampler, input_rows, joined
from ...settings import SETTINGS
from ..scaling import Change, effects_on_uses


@dataclass
class _Consumer:
    """What is known of a weight's input. Its variables are the live columns at each tap, or the live channels."""

    live: Array
    means: Array  # of a flattened input row, in each set of uses
    inverse: Array  # of the variables' second moments
    weights: Array  # [variables, outputs], weighted by their effect
    sites: Array | None  # where each variable lies in a row, if the variables are channels

    def variables(self, columns: Array, taps: int) -> Array:
        """The variables of units whose input `columns` are given, unit by unit."""
        at = (np.cumsum(self.live) - 1)[columns]
        if self.sites is None:
            return (at[:, :, None] + self.live.sum() * np.arange(taps)).ravel()
        channel = np.empty(self.sites.size, int)
        channel[self.sites] = np.arange(len(self.sites))[:, None]
        return channel[at if taps > 1 else at[:, 0]].ravel()

    def view(self, variables: Array) -> obs.View:
        weights = self.weights[variables]
        if weights.shape[1] > 1.5 * len(weights):  # the same energies in fewer columns
            weights = solve.cholesky(weights @ weights.T)
        return obs.View(weights, self.inverse[np.ix_(variables, variables)])

    def change(self, table: Array, removed: Array) -> tuple[Array, Array]:
        """What removing some variables and refitting does to the layer's flat weights, and to each mean output."""
        flat = windows.flat(table[:, self.live])
        fold = solve.solve(self.inverse[np.ix_(removed, removed)], self.inverse[removed]).astype(np.float32)
        if self.sites is None:
            change = flat[:, removed] @ fold
        else:
            change = np.empty_like(flat)
            change[:, self.sites.T] = flat[:, self.sites[removed].T] @ fold
        full = np.zeros((len(table), table.shape[2], table.shape[1]), np.float32)
        full[:, :, self.live] = change.reshape(*full.shape[:2], -1)
        return full.reshape(len(table), -1), np.array([change @ mean for mean in self.means])


def rank_units(
    stats: TeacherStats, alive: Array, offers: Mapping[Group, Offer]
) -> tuple[dict[Group, obs.Ranking], list[Change]]:
    """Over each group's live units. Fills in the offers' losses, and gives the change that halving each group makes."""
    structure, teacher = stats.structure, stats.teacher(unseen=any(len(offer.sizes) > 1 for offer in offers.values()))
    consumers: dict[Weight, _Consumer] = {}
    rankings: dict[Group, obs.Ranking] = {}
    halvings, store, rng = [], Store(), stats.fitting.rng("ranking")
    readers = {group: {structure.weights[x]: at for x, at in group.columns.items()} for group in offers}

    def draw(layer: Layer, uses: int) -> tuple[Sampler, list[Array]]:
        live = structure.masks(layer, alive)[1]
        columns, places = int(live.sum()) * layer.kernel.window.taps, _sites(structure, layer, live)
        wanted = max(SETTINGS.least_rows, SETTINGS.rows_per_column * columns) // 2
        wanted = wanted if places is None else max(1000, 40 * len(places) // places.shape[1])
        importance, parts = stats.fishers[layer].importance, []
        sampler = Sampler(structure, layer, teacher.batches, -(-wanted // uses), columns * uses, rng, importance)
        for values in teacher.fetch([layer.input, layer.output], sampler.count):
            x = values[layer.input] if live.all() else values[layer.input].compress(live, layer.kernel.in_axis)
            parts.append(input_rows(layer, x, values[layer.output].shape, sampler.choose(values)))
        return sampler, [joined(parts)]

    layers = [x for x in structure.layers.values() if any(x in g.columns for g in offers)]
    for pool in pooled(stats, layers, draw, "Ranking units"):
        consumers[pool.weight] = _study(stats, pool, alive)
        for group in [g for g in offers if g not in rankings and consumers.keys() >= readers[g].keys()]:
            live, offer = alive[group.units], offers[group]
            variables = {
                c: consumers[c].variables(at[live], c.lead.kernel.window.taps) for c, at in readers[group].items()
            }
            views, count = [consumers[c].view(at) for c, at in variables.items()], int(live.sum())
            loops = feedback.views(stats, group, alive)
            ranking = rankings[group] = obs.rank(views + loops, count, int(offer.sizes[0]) * (len(offer.sizes) == 1))
            if len(offer.sizes) > 1:
                edits: dict[Layer, Callable[[Array], Array]] = {}
                for c, at in variables.items():
                    removed = at.reshape(count, -1)[ranking.order[count // 2 :]].ravel()
                    weights, means = consumers[c].change(c.read(stats.net)[0], removed)
                    edits |= effects_on_uses(stats.net, c, store.keep(weights), means)
                offer.loss = ranking.loss[np.minimum(offer.sizes, count)]  # any further units are dead
                # The edits leave the recurrent weights out, so their part of the loss is left out too.
                looped = sum(obs.loss_without(view, ranking.order[count // 2 :]) for view in loops)
                halvings.append(Change(offer, ranking.loss[count // 2] - looped, group.kind, edits))
        waiting = {c for group in offers if group not in rankings for c in readers[group]}
        consumers = {c: known for c, known in consumers.items() if c in waiting}
    return rankings, halvings


def _study(stats: TeacherStats, pool: Pool, alive: Array) -> _Consumer:
    weight, layer, rows = pool.weight, pool.weight.lead, pool.tables.pop()
    taps, spatial = layer.kernel.window.taps, bool(layer.kernel.window.size)
    rows_alive, live = stats.structure.masks(layer, alive)
    places, intercept = _sites(stats.structure, layer, live), layer.bias_slot(stats.net) is not None
    offsets = np.zeros((1, 1), np.float32) if weight.uniform else pool.centre(rows)
    table = weight.read(stats.net)[0][:, live] * rows_alive[:, None, None]
    table = windows.flat(stats.fisher_of(weight).weigh(table))
    if places is None:
        design = Design(rows, pool.weights, intercept, spatial, SETTINGS.ridge)
        mean, owner = design.mean, np.tile(np.flatnonzero(live), taps)
    else:
        mean, owner = rows.mean(0) * intercept, np.flatnonzero(live)[places[:, 0]]
        spread = (rows - mean)[:, places.T]  # [rows, sites, channels]
        design = Design(spread.reshape(-1, len(places)), None, False, spatial, SETTINGS.ridge)
    if weight.two_way:  # it is not refitted, so no unit makes up for another
        design.moments *= owner[:, None] == owner
    if layer.kernel.parts > 1:  # a part of a grouped Conv cannot make up for another
        part = owner // (layer.inputs // layer.kernel.parts)
        design.moments *= part[:, None] == part
    inverse = solve.inverse(design.moments)
    if places is None:
        return _Consumer(live, mean + offsets, inverse, table.T, None)
    weights = (table[:, places] @ _site_root(spread[:500], inverse)).transpose(1, 0, 2)
    return _Consumer(live, mean + offsets, inverse, weights.reshape(len(places), -1), places)


def _sites(structure: Structure, layer: Layer, live: Array) -> Array | None:
    """`[channels, sites]`: where each channel lies in a flattened input row that holds the `live` columns.

    A site is a kernel tap, or a position before a Flatten. None where each channel has only one, or rows are short.
    """
    taps, count = layer.kernel.window.taps, int(live.sum())
    if taps * count <= SETTINGS.ranked_columns:
        return None
    if taps > 1:
        return np.arange(taps * count).reshape(taps, count).T
    feeding = [
        at for group in structure.groups if group.kind != "heads" and (at := group.columns.get(layer)) is not None
    ]
    shapes = {at.shape[1] for at in feeding}
    if len(shapes) != 1 or shapes == {1} or sum(at.size for at in feeding) != layer.inputs:
        return None
    at = np.concatenate(feeding)
    return (np.cumsum(live) - 1)[at[live[at[:, 0]]]]


def _site_root(spread: Array, inverse: Array) -> Array:
    """A square root of the correlation between sites, of the part of each channel that the others do not explain."""
    own = spread @ (inverse / np.sqrt(inverse.diagonal())).astype(np.float32)
    own = own.transpose(0, 2, 1).reshape(-1, own.shape[1])
    correlation = solve.product(own, own)
    return solve.cholesky(correlation * len(correlation) / (correlation.trace() or 1) + 0.02 * np.eye(len(correlation)))
