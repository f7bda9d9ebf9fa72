"""Makes predicted losses comparable, by measuring the first-order effect of one trial change for each offer.

K-FAC treats positions as independent, but errors that agree across an image add up in its pooled output.
"""

from collections.abc import Callable, Mapping, Sequence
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


@dataclass(frozen=True)
class Change:
    offer: Offer
    predicted: float
    kind: str  # only changes of one kind are a measure for each other
    edits: Mapping[Layer, Callable[[Array], Array]]  # from rows of a layer's input, to the change of its output

    @property
    def last(self) -> int:
        return max(layer.key for layer in self.edits)


def linear_effect(change: Lazy, mean: Array, x: Array) -> Array:
    return x @ change.read().T - mean


def effects_on_uses(net: Net, weight: Weight, change: Lazy, means: Array) -> dict[Layer, Callable[[Array], Array]]:
    """Of a `change` of the flat table on each use. Each set's bias makes up for the change of its mean output."""

    def effect(gain: Array, mean: Array, x: Array) -> Array:
        return linear_effect(change, mean, x) * gain.astype(np.float32)

    sets = zip(weight.sets, weight.gains(net), means)
    return {layer: partial(effect, gain, mean) for uses, gain, mean in sets for layer in uses}


def calibrate(stats: TeacherStats, changes: Sequence[Change]) -> None:
    """Scale each offer's losses to the measured effect of its change."""
    if len(changes) < 2:
        return
    fitting, runner, keys = stats.fitting, stats.fitting.runner, np.array(list(stats.structure.layers))
    batches = runner.batches(fitting.samples[-fitting.probes :], runner.backward_size, trim=True)
    effects = [np.zeros((len(changes), batch.size)) for batch in batches]
    layers = dict.fromkeys(layer for change in changes for layer in change.edits)
    for number, layer, g, values in gradients(fitting, stats.net, layers, batches, "scaling"):
        x = values[layer.input] if layer.op == "Gather" else input_rows(layer, values[layer.input], g.shape, None)
        rows, real = windows.rows(g, layer.kernel.out_axis), token_weights(layer, g, values)
        for at, edit in ((at, change.edits[layer]) for at, change in enumerate(changes) if layer in change.edits):
            products = np.einsum("ij,ij->i", edit(x.reshape(len(rows), -1)), rows) * real
            effects[number][at] += [part.sum() for part in np.array_split(products, batches[number].size)]
    for kind in dict.fromkeys(change.kind for change in changes):
        alike = sorted((at for at, c in enumerate(changes) if c.kind == kind), key=lambda at: changes[at].last)
        for at, factor in zip(alike, _factors([changes[at].predicted for at in alike], np.hstack(effects)[alike])):
            later = (keys > changes[at].last).sum() * any(layer.kernel.window.size for layer in changes[at].edits)
            changes[at].offer.loss *= factor * np.exp(-later * SETTINGS.repair_per_layer * min(1, 20 / len(keys)))


def _factors(predicted: Sequence[float], effects: Array) -> Array:
    """For changes in order of depth, the factor from a predicted loss to the mean square of the measured `effects`.

    Few samples make a noisy factor, so each goes towards those of its neighbours by up to one standard error.
    """
    squares = np.nan_to_num(np.square(effects), posinf=0)
    measured = squares.mean(1)
    usable = np.flatnonzero((measured > 0) & (np.array(predicted) > 0))
    if not len(usable):
        return np.ones(len(predicted))
    own = np.log(measured[usable] / np.array(predicted)[usable])
    noise = np.maximum(squares[usable].std(1) / measured[usable], 2**0.5) / squares.shape[1] ** 0.5
    near = np.array([np.median(own[max(0, at - 2) : at + 3]) for at in range(len(own))])
    return np.exp(np.interp(range(len(predicted)), usable, own + np.clip(near - own, -noise, noise)))
