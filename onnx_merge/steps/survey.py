"""The first pass of `auto`: ranks the units of each group on the original net, and predicts the loss at each width."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import linalg

from ..arrays import Array, Lazy, Shelf
from ..data.samples import Batch, Samples
from ..graph.groups import Group
from ..graph.layers import Layer
from ..graph.taps import Tap
from ..methods import select, windows
from ..methods.objective import Objective
from ..methods.regress import Design, strength
from ..runtime.stages import Stages
from . import budget, sensitivity
from .job import Job
from .rows import Emphasis, Pile, Sampler, input_rows, sites
from .scaling import scale_losses

RIDGE = 1e-3
ROWS_PER_COLUMN = 10
LEAST_ROWS = 6000
WEIGHED_ROWS = 50_000
LEAST_PROBES = 16
FULL_COLUMNS = 1600  # past this, a Conv's moments are taken as (channels) ⊗ (taps)


@dataclass
class Survey:
    rankings: dict[Group, select.Ranking] = field(default_factory=dict)  # over the group's live units
    emphasis: dict[Layer, Emphasis] = field(default_factory=dict)


@dataclass
class _Consumer:
    """What is known of a layer's input. Its variables are the live columns at each tap, or the live channels."""

    live: Array
    mean: Array  # of a flattened input row
    moments: Array
    inverse: Array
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

    def view(self, variables: Array) -> select.View:
        weights, block = self.weights[variables], np.ix_(variables, variables)
        if weights.shape[1] > 1.5 * len(weights):  # the same energies in fewer columns
            energy = weights @ weights.T
            weights = linalg.cholesky(
                energy + (1e-9 * energy.trace() / len(energy) + 1e-200) * np.eye(len(energy)), lower=True
            )
        return select.View(
            weights, self.inverse[block], self.moments[block] if len(variables) == len(self.inverse) else None
        )


def survey(
    job: Job,
    teacher: Stages,
    alive: Array,
    samples: Samples,
    goals: Mapping[Tap, Objective],
    widths: Mapping[Group, int | None],
) -> Survey:
    """Ranks the groups in `widths`. Where a width is None, the losses are scaled to be compared between groups."""
    net, result = teacher.net, Survey()
    layers = [layer for layer in job.structure.layers.values() if any(layer in group.columns for group in widths)]
    count = budget.probes(job, len(samples))
    probes = sensitivity.probe_batches(job, samples[:count])
    if length := sensitivity.tokens_to_weigh(job, samples):
        probes = list(teacher.batches[: int(WEIGHED_ROWS / length / teacher.batches[0].size) + 1])
        count = max(count, min(len(samples) // 4, LEAST_PROBES))
    effects = sensitivity.measure(job, net, goals, probes, set(layers), bool(length))
    result.emphasis = {layer: effect.emphasis for layer, effect in effects.items()}
    consumers: dict[Layer, _Consumer] = {}
    trials: dict[Layer, dict[Group, tuple[Lazy, Array]]] = {}
    # The scaling is measured on samples that the ranking has not seen, so that an overfitted ranking pays for it.
    unseen = count if None in widths.values() else 0
    studied = teacher.batches[: max(1, int(len(teacher.batches) * (1 - min(unseen / len(samples), 0.5))))]
    shelf, waiting = Shelf(2**27), dict(widths)
    for layer in job.track("Ranking units", layers):
        consumers[layer] = _study(job, teacher, studied, layer, alive, effects.pop(layer))
        for group in [group for group in waiting if consumers.keys() >= group.columns.keys()]:
            live = alive[group.units]
            variables = {c: consumers[c].variables(at[live], c.kernel.window.taps) for c, at in group.columns.items()}
            views = [consumers[c].view(at) for c, at in variables.items()]
            ranking = result.rankings[group] = select.rank(views, int(live.sum()), waiting.pop(group))
            if widths[group] is None:
                gone = np.ones(live.sum(), bool)
                gone[ranking.best(len(gone) // 2, np.zeros(len(gone), int))] = False
                for c, at in variables.items():
                    change = _change(consumers[c], c.read(net)[0], at.reshape(len(gone), -1)[gone].ravel())
                    trials.setdefault(c, {})[group] = shelf.keep(change[0]), change[1]
        consumers = {c: known for c, known in consumers.items() if any(c in group.columns for group in waiting)}
    if trials:
        scale_losses(job, net, goals, samples[-count:], trials, result.rankings)
    return result


def _study(
    job: Job, teacher: Stages, batches: Sequence[Batch], layer: Layer, alive: Array, effect: sensitivity.Sensitivity
) -> _Consumer:
    structure, taps = job.structure, layer.kernel.window.taps
    rows_alive, live = structure.masks(layer, alive)
    columns, places = int(live.sum()) * taps, sites(structure, layer, live)
    places = places if columns > FULL_COLUMNS else None
    wanted = (
        max(LEAST_ROWS, ROWS_PER_COLUMN * columns) if places is None else max(1000, 40 * len(places) // places.shape[1])
    )
    sampler = Sampler(structure, layer, batches, wanted, columns, job.rng("survey"), effect.emphasis)
    pile = Pile()
    for values in teacher.fetch([layer.input, layer.output], sampler.count):
        x = values[layer.input] if live.all() else values[layer.input].compress(live, layer.kernel.in_axis)
        pile.add(input_rows(layer, x, values[layer.output].shape, sampler.choose(values)))
    rows, intercept = pile.take(), layer.bias_slot(teacher.net) is not None
    table = effect.weigh(layer.read(teacher.net)[0][:, live] * rows_alive[:, None, None])
    if places is None:
        design, weights = Design(rows, sampler.weights, intercept), windows.flat(table).T
        mean, owner = design.mean, np.tile(np.flatnonzero(live), taps)
    else:
        mean = rows.mean(0) * intercept
        spread = (rows - mean)[:, places.T]  # [rows, sites, channels]
        design, owner = Design(spread.reshape(-1, len(places)), None, False), np.flatnonzero(live)[places[:, 0]]
    moments = design.regularised(strength(design, RIDGE, bool(layer.kernel.window.size)))
    if layer.kernel.parts > 1:  # a part of a grouped Conv cannot make up for another
        part = owner // (layer.inputs // layer.kernel.parts)
        moments *= part[:, None] == part
    inverse = linalg.inv(moments, assume_a="pos", check_finite=False)
    if places is not None:
        weights = (
            (windows.flat(table)[:, places] @ _site_root(spread[:500], inverse))
            .transpose(1, 0, 2)
            .reshape(len(places), -1)
        )
    return _Consumer(live, mean, moments, inverse, weights, places)


def _site_root(spread: Array, inverse: Array) -> Array:
    """A square root of the correlation between sites, of the part of each channel that the others do not explain."""
    own = spread @ (inverse / np.sqrt(inverse.diagonal())).astype(np.float32)
    own = own.transpose(1, 0, 2).reshape(own.shape[1], -1)
    correlation = (own @ own.T).astype(float)
    correlation *= len(correlation) / (correlation.trace() or 1)
    return linalg.cholesky(correlation + 0.02 * np.eye(len(correlation)), lower=True)


def _change(known: _Consumer, table: Array, removed: Array) -> tuple[Array, Array]:
    """What removing some variables and refitting does to a layer: the change of its flat weights, and of its bias."""
    flat = windows.flat(table[:, known.live])
    fold = linalg.solve(known.inverse[np.ix_(removed, removed)], known.inverse[removed], assume_a="pos").astype(
        np.float32
    )
    if known.sites is None:
        change = flat[:, removed] @ fold
    else:
        change = np.empty_like(flat)
        change[:, known.sites.T] = flat[:, known.sites[removed].T] @ fold
    full = np.zeros((len(table), table.shape[2], table.shape[1]), np.float32)
    full[:, :, known.live] = change.reshape(*full.shape[:2], -1)
    return full.reshape(len(table), -1), -change @ known.mean
