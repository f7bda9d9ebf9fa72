"""Rounds the weights of a net's sites: with error feedback for a Conv or a MatMul, and else to the nearest."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...arrays import Array
from ...graph.core.net import Net
from ...methods.gptq import ErrorFeedback
from ...progress import track
from ...settings import SETTINGS
from .calibrate import Grids, InputMoments
from .clipping import SHARES
from .rounding import Grid, RoundedWeight, weight_steps
from .sites import Scheme, Site
from .weights import WeightForm

MOST_BIAS = 2**30  # in int32, which leaves as much again for the sum of the products


def round_weights(
    net: Net, sites: Sequence[Site], grids: Grids, moments: Mapping[WeightForm, InputMoments]
) -> dict[WeightForm, RoundedWeight]:
    """Return each weight of the sites in 8 bits."""
    least_steps = _least_steps(net, sites, grids)
    forms = list(dict.fromkeys(form for site in sites for form in site.weights))
    rounded = {}
    for form in track("Rounding weights", forms):
        weight = net.array(form.name)
        steps = weight_steps(weight, form.axis, form.levels, least_steps.get(form, 0.0))
        if form in moments and moments[form].rows:
            whole = _with_feedback(weight / steps, form, moments[form])
        else:
            whole = np.rint(weight / steps)
        rounded[form] = RoundedWeight(net.store.keep(np.ascontiguousarray(whole, np.int8)), steps)
    return rounded


def _least_steps(net: Net, sites: Sequence[Site], grids: Grids) -> dict[WeightForm, Array]:
    """A Conv adds its bias in steps of its input's times its weight's, so tiny weights may need coarser ones."""
    least: dict[WeightForm, Array] = {}
    for site in sites:
        if site.scheme is Scheme.STATIC and site.weights and site.node.input(2):
            (form,) = site.weights
            low, high = grids.extremes[site.rounds[0]]
            finest = Grid.spanning(SHARES[0] * low, SHARES[0] * high)
            bias = np.abs(net.array(site.node.inputs[2]), dtype=float)
            least[form] = np.maximum(least.get(form, 0.0), bias / (finest.step * MOST_BIAS))
    return least


def _with_feedback(weight: Array, form: WeightForm, moments: InputMoments) -> Array:
    """Round a Conv's or a MatMul's weight, which is given in its steps."""
    outputs_first = np.moveaxis(weight, form.axis, 0)
    table = outputs_first.reshape(moments.groups, -1, outputs_first.shape[1], len(moments.taps))
    ends = np.cumsum([block.shape[1] for block in moments.blocks])
    parts = []
    for part, block in zip(np.split(table, ends[:-1], axis=2), moments.blocks):
        damping = SETTINGS.ridge + SETTINGS.feedback_damping * block.shape[1] / moments.rows
        parts.append(ErrorFeedback(block, moments.taps, damping).rounded(part, form.levels))
    return np.moveaxis(np.concatenate(parts, axis=2).reshape(outputs_first.shape), 0, form.axis)
