"""Makes the groups' predicted losses comparable, so that a budget can be shared out among them."""

from collections.abc import Mapping

import numpy as np

from ..arrays import Array, Lazy
from ..data.samples import Samples
from ..graph.groups import Group
from ..graph.layers import Layer
from ..graph.net import Net
from ..graph.taps import Tap
from ..methods import allocate, windows
from ..methods.objective import Objective
from ..methods.select import Ranking
from . import sensitivity
from .job import Job
from .rows import input_rows, token_weights

# Refitting later layers undoes part of a Conv's error: the logarithm of the loss falls by this for each, and in all.
REPAIR_PER_LAYER, MOST_REPAIR = 0.15, 3.0


def scale_losses(
    job: Job,
    net: Net,
    goals: Mapping[Tap, Objective],
    samples: Samples,
    trials: Mapping[Layer, Mapping[Group, tuple[Lazy, Array]]],
    rankings: Mapping[Group, Ranking],
) -> None:
    """Scale each curve to the measured effect of halving its group. `trials` holds what that changes in each layer.

    The curves treat positions as independent, but errors that agree across an image add up in its pooled output.
    """
    batches = sensitivity.probe_batches(job, samples)
    moves = {group: [np.zeros(batch.size) for batch in batches] for found in trials.values() for group in found}
    for number, layer, g, values in sensitivity.gradients(job, net, goals, batches, job.rng("calibration")):
        if layer in trials:
            x, at_output = input_rows(layer, values[layer.input], g.shape, None), windows.rows(g, layer.kernel.out_axis)
            for group, (weights, bias) in trials[layer].items():
                products = np.einsum("ij,ij->i", x.reshape(len(x), -1) @ weights.read().T + bias, at_output)
                products *= token_weights(layer, g, values)
                moves[group][number] += [part.sum() for part in np.array_split(products, batches[number].size)]
    scales: dict[Group, float] = {}
    for heads in (False, True):  # a head is no measure for a neighbouring group of neurons
        alike = sorted((g for g in moves if (g.kind == "heads") == heads), key=lambda g: max(x.key for x in g.columns))
        halved = [(loss := rankings[group].loss)[(len(loss) - 1) // 2] for group in alike]
        scales |= zip(alike, allocate.scales(halved, [np.concatenate(moves[g]) for g in alike])) if alike else ()
    keys = list(job.structure.layers)
    for group, scale in scales.items():
        later = len(keys) - 1 - keys.index(max(layer.key for layer in group.columns))
        repaired = later * min(REPAIR_PER_LAYER, MOST_REPAIR / len(keys)) * (group.kind == "channels")
        rankings[group].loss *= scale * np.exp(-repaired)
