"""Rescales channels so that they fit 8 bits, without changing what the net computes.

All the channels of a value share one grid, so a small channel gets few levels. Enlarging it gives it more, but shrinks
the weights that read it, which then get fewer. The two are balanced, as in cross-layer equalisation and
SmoothQuant.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ...arrays import Array
from ...graph.core.export import commit_edits
from ...graph.core.net import Net
from ...graph.layers.channels import ChannelWeights
from ...graph.layers.kernels import kernel_of
from ...graph.layers.layer import is_depthwise
from ...graph.units.rescaling import Rescaling
from ...progress import track
from ...runtime.engine import Engine
from ...runtime.layerwise import LayerwiseRunner
from ...runtime.samples import Batch
from ...settings import SETTINGS
from .prepare import PreparedNet
from .rounding import TINY
from .sites import Rounding, Scheme, Site

LEAST_SHARE = 0.01  # of the largest channel: a smaller one is not enlarged further


@dataclass(frozen=True)
class _Sizes:
    """The channels of one rounded value, each as a share of the largest."""

    peaks: Array  # of the value
    weights: Array | None  # of the weights that read it; None if there are none, or each channel has its own step


def equalise(
    engine: Engine,
    prepared: PreparedNet,
    sites: Sequence[Site],
    batches: Sequence[Batch],
    fixed: Collection[str],
    untouched: Collection[int],
    is_real: bool,
) -> Net:
    """Return a copy of the net in which the values that the sites round have channels of more equal sizes.

    The `fixed` values stay as they are, and so do the weights of the nodes whose keys are `untouched`.
    `is_real` tells whether the `batches` hold the user's samples.
    """
    readers: dict[Rounding, list[Site]] = {}
    axes: dict[Rounding, int] = {}
    for site in sites:
        for name in site.rounds:
            if site.input_axis % prepared.seen.rank(name) not in prepared.seen.dynamic[name]:
                axes[site.scheme, name] = site.input_axis
        if site.weights and site.rounds:
            readers.setdefault((site.scheme, site.rounds[0]), []).append(site)
    peaks = _peaks(engine, prepared.net, axes, batches)
    sizes = {key: _Sizes(peaks[key], _weight_sizes(prepared, readers.get(key, []))) for key in peaks}

    rescaling = Rescaling(prepared.net, prepared.seen, fixed, untouched)
    set_peaks = np.zeros(len(rescaling.is_free))
    set_weights = np.zeros(len(rescaling.is_free))
    strengths = np.full(len(rescaling.is_free), SETTINGS.product_equalising)
    unreached = []
    for (scheme, name), own in sizes.items():
        sets = rescaling.sets(name, axes[scheme, name])
        if sets is not None and rescaling.is_free[sets].any():
            np.maximum.at(set_peaks, sets, own.peaks)
            np.maximum.at(set_weights, sets, 0.0 if own.weights is None else own.weights)
            if scheme is Scheme.STATIC:
                strengths[sets] = SETTINGS.conv_equalising if is_real else SETTINGS.synthetic_equalising
        elif scheme is Scheme.PRODUCT:
            unreached.append(name)
    net = prepared.net.copy()
    rescaling.apply(net, _scales(set_peaks, set_weights, strengths))
    for name in unreached:
        _equalise_input(net, name, readers[Scheme.PRODUCT, name], sizes[Scheme.PRODUCT, name], fixed, untouched)
    return commit_edits(net)


def _peaks(engine: Engine, net: Net, axes: dict[Rounding, int], batches: Sequence[Batch]) -> dict[Rounding, Array]:
    """Return the largest magnitude of each channel of the values, as a share of the value's own, if it has one.

    A channel that few samples excite may be much larger on others, so it is taken to be nearer to the typical one.
    """
    names = [name for _, name in axes]
    found: dict[Rounding, list[Array]] = {key: [] for key in axes}
    fetched = LayerwiseRunner(engine, net, batches, names).fetch(names)
    for _, values in zip(track("Equalising channels", batches), fetched):
        for (scheme, name), axis in axes.items():
            x = np.atleast_2d(values[name])
            inner = tuple(other for other in range(1, x.ndim) if other != axis % x.ndim)
            by_sample = np.maximum(x.max(inner, initial=0), -x.min(inner, initial=0))
            found[scheme, name].append(np.where(np.isfinite(by_sample), by_sample, 0))

    peaks = {}
    for key, parts in found.items():
        by_sample = np.concatenate(parts)
        largest = by_sample.max(0, initial=0).astype(float)
        if largest.any():
            typical = np.median(largest[largest > 0])
            largest = np.maximum(largest, typical / (1 + np.count_nonzero(by_sample, axis=0)))
            peaks[key] = np.maximum(largest / largest.max(), LEAST_SHARE)
    return peaks


def _weight_sizes(prepared: PreparedNet, readers: Sequence[Site]) -> Array | None:
    """Return the size of the weights that read each channel, as a share of the largest. Rows count alike."""
    found = []
    for site in readers:
        kernel = kernel_of(prepared.net, prepared.seen, site.node)
        if kernel is None or is_depthwise(kernel, prepared.seen.shape[site.rounds[0]][site.input_axis]):
            continue
        blocks = np.abs(kernel.blocks(prepared.net.array(site.weights[0].name))).max(3)  # [groups, out, in]
        blocks /= np.maximum(np.linalg.norm(blocks, axis=2, keepdims=True), TINY)
        columns = np.linalg.norm(blocks, axis=1).ravel()
        found.append(np.maximum(columns / max(columns.max(), TINY), LEAST_SHARE))
    return np.max(found, axis=0) if found else None


def _scales(peaks: Array, weights: Array, strength: Array | float) -> Array:
    """Return what to divide each channel by. A size of 0 means that the value's, or the weights', does not matter."""
    balanced = peaks**strength / np.where(weights > 0, weights, 1) ** (1 - strength)
    return np.select([peaks == 0, weights == 0], [1.0, peaks], balanced)


def _equalise_input(
    net: Net, name: str, readers: Sequence[Site], sizes: _Sizes, fixed: Collection[str], untouched: Collection[int]
) -> None:
    """Rescale the input of some MatMuls alone: in the normalisation that writes it, or else by a Mul, if that pays."""
    users = net.users()
    nodes = [net.nodes[site.node.key] for site in readers]
    if sizes.weights is None or any(len(users[node.inputs[1]]) > 1 for node in nodes):
        return
    scales = _scales(sizes.peaks, sizes.weights, SETTINGS.product_equalising)
    keys = {node.key for node in nodes}
    is_private = all(user.key in keys or user.op == "Shape" for user in users[name])
    if not (is_private and _divide_source(net, name, scales, fixed, untouched)):
        # The error that rounding the input adds is its step times the size of the weights.
        squares = sum(np.square(net.array(node.inputs[1]), dtype=float).sum(1) for node in nodes)
        left = (sizes.peaks / scales).max() ** 2 * np.sum(squares * scales**2)
        if SETTINGS.least_smoothing_gain * left >= np.sum(squares):
            return
        inverse = net.add_constant(f"{name}_equalising", (1 / scales).astype(np.float32))
        divided = net.add_node("Mul", [name, inverse], name)
        for key in keys:
            net.rewire(key, 0, divided)
    for node in nodes:
        net.put(node.key, 1, net.array(node.inputs[1]) * scales[:, None].astype(np.float32))


def _divide_source(net: Net, name: str, scales: Array, fixed: Collection[str], untouched: Collection[int]) -> bool:
    """Divide a value by editing the norm that writes it, be that fused or written out. Returns whether it could."""
    node = net.source(name)
    if node is None or name in fixed or node.key in untouched or name != node.outputs[0]:
        return False
    weights = ChannelWeights.of(net, node)
    if weights and weights.axis == -1:
        weight, bias = weights.read(net)
        weights.write(net, weight / scales[:, None], bias / scales)
        return True

    constant = [index for index, read in enumerate(node.inputs) if net.constant(read)]
    if node.domain or node.op not in ("Add", "Mul") or len(constant) != 1:
        return False
    operand = net.array(node.inputs[constant[0]])
    other = node.inputs[1 - constant[0]]
    if operand.shape[-1:] != scales.shape:
        return False
    if node.op == "Add" and not (len(net.users()[other]) == 1 and _divide_source(net, other, scales, fixed, untouched)):
        return False
    net.put(node.key, constant[0], (operand / scales).astype(np.float32))
    return True
