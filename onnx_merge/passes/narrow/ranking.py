"""Ranks the units of each group on the original net, and predicts the loss at each width."""

from collections.abc import Mapping, Sequence
from math import ceil

import numpy as np

from ...arrays import Array, Store
from ...costs.offers import Offer
from ...graph.layers.layer import Layer
from ...graph.layers.sharing import Weight
from ...graph.units.groups import Group
from ...methods import obs
from ...recovery import feedback
from ...recovery.pooling import pooled
from ...recovery.teacher import TeacherStats
from ...runtime.rows import Sampler, input_rows, joined
from ...settings import SETTINGS
from ..scaling import Change, Effect, effects_on_uses
from .consumer import ConsumerStats, channel_sites

ROWS_DIVISOR = 2  # ranking takes a refit's rows over this, since an order needs less precision than weights do
SAMPLES_PER_CHANNEL = 40  # where the variables are channels, of which each row holds a sample at every site
LEAST_ROWS_WITH_SITES = 1000  # however many sites a row has, since they are no independent samples


def rank_units(
    stats: TeacherStats, alive: Array, offers: Mapping[Group, Offer]
) -> tuple[dict[Group, obs.Ranking], list[Change]]:
    """Rank the `alive` units of each group in `offers`. A ranking's indices count only those.

    Where an offer has several widths, this also fills in its losses, and returns the change that halving the group
    makes, for `scaling.calibrate` to measure.
    """
    ranker = _Ranker(stats, alive, offers)
    ranker.run()
    return ranker.rankings, ranker.halvings


class _Ranker:
    """Goes through the layers once. It ranks a group as soon as all its consumers are known, and then forgets them."""

    def __init__(self, stats: TeacherStats, alive: Array, offers: Mapping[Group, Offer]) -> None:
        self.rankings: dict[Group, obs.Ranking] = {}
        self.halvings: list[Change] = []
        self._stats = stats
        self._alive = alive
        self._offers = offers
        self._teacher = stats.layerwise(unseen=any(len(offer.sizes) > 1 for offer in offers.values()))
        self._rng = stats.fitting.rng("ranking")
        self._store = Store()
        self._consumers: dict[Weight, ConsumerStats] = {}
        # For each group, the weights that read it, each with its input columns `[units, columns each]`.
        self._readers: dict[Group, dict[Weight, Array]] = {}
        for group in offers:
            self._readers[group] = {stats.structure.weights[layer]: at for layer, at in group.columns.items()}

    def run(self) -> None:
        """Fill in `rankings` and `halvings`."""
        consuming = {layer for group in self._offers for layer in group.columns}
        layers = [layer for layer in self._stats.structure.layers.values() if layer in consuming]
        for pool in pooled(self._stats, layers, self._draw, "Ranking units"):
            self._consumers[pool.weight] = ConsumerStats.of(self._stats, pool, self._alive)
            for group in self._unranked():
                if self._readers[group].keys() <= self._consumers.keys():
                    self._rank(group)
            needed = {weight for group in self._unranked() for weight in self._readers[group]}
            self._consumers = {weight: known for weight, known in self._consumers.items() if weight in needed}

    def _unranked(self) -> list[Group]:
        return [group for group in self._offers if group not in self.rankings]

    def _draw(self, layer: Layer, uses: int) -> tuple[Sampler, list[Array]]:
        """Sample rows `[n, taps · live]` of a layer's live inputs. Its weight has so many `uses`."""
        structure = self._stats.structure
        _, live = structure.masks(layer, self._alive)
        columns = int(live.sum()) * layer.kernel.window.taps
        wanted = ceil(_rows_wanted(columns, channel_sites(structure, layer, live)) / uses)
        importance = self._stats.fishers[layer].importance
        sampler = Sampler(structure, layer, self._teacher.batches, wanted, columns * uses, self._rng, importance)
        parts = []
        source = layer.input_name(self._teacher.net)
        for values in self._teacher.fetch([source, layer.output], sampler.count):
            x = values[source]
            if not live.all():
                x = x.compress(live, layer.kernel.in_axis)
            parts.append(input_rows(layer, x, values[layer.output].shape, sampler.choose(values)))
        return sampler, [joined(parts)]

    def _rank(self, group: Group) -> None:
        """Rank one group, and if it has a choice of widths, predict their losses."""
        offer = self._offers[group]
        live = self._alive[group.units]
        count = int(live.sum())
        variables = {}
        views = []
        for weight, columns in self._readers[group].items():
            consumer = self._consumers[weight]
            variables[weight] = consumer.variables(columns[live], weight.lead.kernel.window.taps)
            views.append(consumer.view(variables[weight]))
        recurrent_views = feedback.views(self._stats, group, self._alive)

        if len(offer.sizes) == 1:  # the order of the units that stay does not matter
            self.rankings[group] = obs.rank(views + recurrent_views, count, least=int(offer.sizes[0]))
            return
        ranking = obs.rank(views + recurrent_views, count)
        self.rankings[group] = ranking
        offer.loss = ranking.loss[np.minimum(offer.sizes, count)]  # any further units are dead
        self.halvings.append(self._halving(group, variables, recurrent_views))

    def _halving(self, group: Group, variables: Mapping[Weight, Array], recurrent_views: Sequence[obs.View]) -> Change:
        """Return the change that removing the worse half of a ranked group makes, with its consumers refitted."""
        net = self._stats.net
        ranking = self.rankings[group]
        count = len(ranking.order)
        removed_units = ranking.order[count // 2 :]
        effects: dict[Layer, Effect] = {}
        for weight, own_variables in variables.items():
            removed = own_variables.reshape(count, -1)[removed_units].ravel()
            change, mean_changes = self._consumers[weight].change(weight.read(net)[0], removed)
            effects |= effects_on_uses(net, weight, self._store.keep(change), mean_changes)

        # The effects leave the recurrent weights out, so their part of the loss is left out too.
        recurrent_loss = sum(obs.loss_without(view, removed_units) for view in recurrent_views)
        return Change(self._offers[group], ranking.loss[count // 2] - recurrent_loss, group.kind, effects)


def _rows_wanted(columns: int, sites: Array | None) -> int:
    """Return how many input rows of so many `columns` to sample, given the result of `channel_sites`."""
    if sites is None:
        return max(SETTINGS.least_rows, SETTINGS.rows_per_column * columns) // ROWS_DIVISOR
    channels, sites_each = sites.shape
    return max(LEAST_ROWS_WITH_SITES, SAMPLES_PER_CHANNEL * channels // sites_each)
