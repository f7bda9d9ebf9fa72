"""Makes predicted losses comparable, by measuring the first-order effect of one trial change for each offer.

K-FAC treats positions as independent, but errors that agree across an image add up in its pooled output.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..arrays import Array, Lazy
from ..costs.offers import Offer
from ..graph.core.net import Net
from ..graph.layers.layer import Layer
from ..graph.layers.sharing import Weight
from ..methods import windows
from ..recovery.fisher import gradients
from ..recovery.teacher import TeacherStats
from ..runtime.rows import input_rows, token_weights
from ..settings import SETTINGS

RUINOUS_LOSS = 1e9  # stands for that of a net whose outputs are not finite
MOST_REPAIRING_LAYERS = 20  # in a deeper net each layer repairs less, so that together they repair as much as so many
NEIGHBOURS = 2  # on each side of a change in depth, whose median factor steadies its own
LEAST_RELATIVE_SPREAD = 2**0.5  # of squared effects: that of a squared normal variable, which few samples understate

# From rows of a layer's input `[n, taps · in]` to the change of its output `[n, out]`.
type Effect = Callable[[Array], Array]


@dataclass(frozen=True)
class Change:
    """A trial of one of an offer's sizes: the loss that its move predicted, and what it does to the layers."""

    offer: Offer
    predicted: float
    kind: str  # only changes of one kind are a measure for each other
    edits: Mapping[Layer, Effect]

    @property
    def last(self) -> int:
        """The key of the last layer that it edits, which stands for its depth in the net."""
        return max(layer.key for layer in self.edits)


def linear_effect(change: Lazy, mean: Array, x: Array) -> Array:
    """Return what a `change` `[out, in]` of the weights does to rows `x` `[n, in]`, less its `mean` effect `[out]`."""
    return x @ change.read().T - mean


def effects_on_uses(net: Net, weight: Weight, change: Lazy, means: Array) -> dict[Layer, Effect]:
    """Return the effect that a `change` of a weight's flat table has on each of its uses.

    `means` `[sets of uses, out]` is the change of each set's mean output, which its bias makes up for.
    """

    def effect(gain: Array, mean: Array, x: Array) -> Array:
        return linear_effect(change, mean, x) * gain.astype(np.float32)

    effects: dict[Layer, Effect] = {}
    for uses, gain, mean in zip(weight.sets, weight.gains(net), means):
        effects |= dict.fromkeys(uses, partial(effect, gain, mean))
    return effects


def measured_losses(stats: TeacherStats, nets: Iterable[Net]) -> Array:
    """Measure a move that needs no refit at some strengths, the mildest first. Its loss is taken never to fall."""
    losses = np.nan_to_num([stats.loss(net) for net in nets], nan=RUINOUS_LOSS, posinf=RUINOUS_LOSS)
    return np.maximum.accumulate(losses)


def calibrate(stats: TeacherStats, changes: Sequence[Change]) -> None:
    """Scale each offer's losses, in place, to the measured effect of its change."""
    if len(changes) < 2:  # there is nothing to compare
        return
    effects = _measure(stats, changes)
    layer_keys = np.array(list(stats.structure.layers))
    for kind in dict.fromkeys(change.kind for change in changes):
        indices = [index for index, change in enumerate(changes) if change.kind == kind]
        indices.sort(key=lambda index: changes[index].last)
        by_depth = [changes[index] for index in indices]
        factors = _factors(np.array([change.predicted for change in by_depth]), effects[indices])
        for change, factor in zip(by_depth, factors):
            change.offer.loss *= factor * _unrepaired_share(change, layer_keys)


def _measure(stats: TeacherStats, changes: Sequence[Change]) -> Array:
    """Return `[changes, samples]`: the dot product of each change of the layers' outputs with a random gradient there.

    Its mean square is the change's loss, to first order. The samples are the last ones, which predictions leave out.
    """
    fitting = stats.fitting
    batches = fitting.runner.batches(fitting.samples[-fitting.probes :], fitting.runner.backward_size, trim=True)
    by_batch = [np.zeros((len(changes), batch.size)) for batch in batches]
    layers = dict.fromkeys(layer for change in changes for layer in change.edits)
    for number, layer, g, values in gradients(fitting, stats.net, layers, batches, "scaling"):
        x = values[layer.input]
        if layer.op != "Gather":  # a lookup's effect takes the indices as they are
            x = input_rows(layer, x, g.shape, None)
        gradient_rows = windows.rows(g, layer.kernel.out_axis)
        real = token_weights(layer, g, values)
        for index, change in enumerate(changes):
            if layer not in change.edits:
                continue
            effect = change.edits[layer]
            by_row = np.einsum("ij,ij->i", effect(x.reshape(len(gradient_rows), -1)), gradient_rows) * real
            by_sample = np.array_split(by_row, batches[number].size)
            by_batch[number][index] += [rows.sum() for rows in by_sample]
    return np.hstack(by_batch)


def _factors(predicted: Array, effects: Array) -> Array:
    """For changes in order of depth, return the factor from each `predicted` loss to its `effects`' mean square.

    Few samples make a noisy factor, so each goes towards those of its neighbours by up to one standard error. A change
    for which either loss is zero gets a factor between its neighbours'.
    """
    squares: Array = np.nan_to_num(np.square(effects), posinf=0)
    measured: Array = squares.mean(1)
    usable: Array = np.flatnonzero((measured > 0) & (predicted > 0))
    if not len(usable):
        return np.ones(len(predicted))

    log_factors = np.log(measured[usable] / predicted[usable])
    spread: Array = squares[usable].std(1) / measured[usable]
    relative_spread: Array = np.maximum(spread, LEAST_RELATIVE_SPREAD)
    standard_error = relative_spread / squares.shape[1] ** 0.5
    medians = np.array([_median_around(log_factors, index) for index in range(len(log_factors))])
    steadied = log_factors + np.clip(medians - log_factors, -standard_error, standard_error)
    return np.exp(np.interp(range(len(predicted)), usable, steadied))


def _median_around(values: Array, index: int) -> float:
    return np.median(values[max(0, index - NEIGHBOURS) : index + NEIGHBOURS + 1])


def _unrepaired_share(change: Change, layer_keys: Array) -> float:
    """Return the share of a change's loss that is left after the refit. Each later layer repairs some of a Conv's."""
    if not any(layer.kernel.window.size for layer in change.edits):
        return 1.0
    later_layers = np.count_nonzero(layer_keys > change.last)
    return np.exp(-later_layers * SETTINGS.repair_per_layer * min(1, MOST_REPAIRING_LAYERS / len(layer_keys)))
