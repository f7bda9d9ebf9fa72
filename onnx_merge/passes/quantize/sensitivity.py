"""Calibrates the grids, and predicts the loss of each rounding from its first-order effect on the outputs."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
from onnx import helper

from ...arrays import Array, Lazy
from ...graph.core.net import Net
from ...methods.solve import finite
from ...progress import track
from ...recovery.loss import Fitting
from ...runtime.gradient import Backward
from ...runtime.layerwise import LayerwiseRunner
from ...runtime.samples import Batch
from .rounding import Grid, round_weight, row_error
from .sites import Scheme, Site

LEAST_SAMPLES = 64  # to measure on, if there are so many
MOST_SAMPLES = 512
WORK = 5e10  # in the units of `Runner.cost`; a model that is cheap to run gets more samples than the least
CLIPS = 1.0, 0.7, 0.5, 0.35  # the shares of a static value's largest magnitude that its grid may end at
HEADROOM = 1.25  # of a MatMul's calibrated grid, beyond the values seen
LEAST_ZERO = 32  # levels on each side of zero, for rows that may have either sign

Rounding = tuple[Scheme, str]  # of a value


@dataclass
class Grids:
    """How each value would be rounded, by its name."""

    static: dict[str, Grid] = field(default_factory=dict)  # of the values around Convs
    calibrated: dict[str, Grid] = field(default_factory=dict)  # of the bounded inputs of MatMuls
    row_zeros: dict[str, int] = field(default_factory=dict)  # of all inputs of MatMuls, with a scale for each row


@dataclass
class Losses:
    """What each rounding would add to the loss of one sample. What has not been measured is 0."""

    weights: dict[Site, float] = field(default_factory=lambda: defaultdict(float))
    values: dict[Rounding, float] = field(default_factory=lambda: defaultdict(float))  # a value's sites share its loss
    calibrated: dict[str, float] = field(default_factory=lambda: defaultdict(float))


@dataclass
class _Extent:
    """The finite entries of a value, over all batches."""

    low: float = 0.0
    high: float = 0.0
    below: float = 0.0  # the sum over rows of the share of their span that lies below zero
    rows: int = 0  # those that were not all zero

    def widen(self, x: Array, by_rows: bool) -> None:
        """Take in one batch of the value. Unless `by_rows`, the whole batch counts as one row."""
        axis = -1 if by_rows else None
        lows = x.min(axis, initial=0)
        highs = x.max(axis, initial=0)
        if not (np.isfinite(lows).all() and np.isfinite(highs).all()):
            self.widen(np.where(np.isfinite(x), x, 0), by_rows)
            return
        self.low = float(np.min(lows, initial=self.low))
        self.high = float(np.max(highs, initial=self.high))
        varied = highs > lows
        self.below += float(np.sum(-lows[varied] / (highs - lows)[varied]))
        self.rows += int(varied.sum())

    def grid(self, share: float) -> Grid:
        """Return the grid that is cut off at a share of the largest magnitude."""
        bound = share * max(-self.low, self.high)
        return Grid.spanning(max(self.low, -bound), min(self.high, bound))

    def row_zero(self) -> int:
        """Return the zero point that suits the average row."""
        below = self.below / self.rows if self.rows else 0.5
        return int(np.clip(round(255 * below), LEAST_ZERO, 255 - LEAST_ZERO))


@dataclass(frozen=True)
class _RoundingProbe:
    """A float net with further values, from which the effect of each rounding can be read."""

    net: Net
    input_copies: dict[str, str]  # an input of MatMuls -> their own copy, since a skip around them is not rounded
    weight_errors: dict[Site, str]  # the value that holds what rounding a site's weight adds to its output


def measure(fitting: Fitting, net: Net, sites: Sequence[Site], bounded: Collection[str]) -> tuple[Grids, Losses]:
    """Find the grids of some sites in a forward pass, and the loss of each rounding in a backward pass.

    The input of a MatMul gets a calibrated grid only if it is `bounded`. A value that was empty or zero on every
    sample gets none, since nothing is known of its size.
    """
    runner = fitting.runner
    samples = fitting.samples[: int(np.clip(WORK / runner.cost, LEAST_SAMPLES, MOST_SAMPLES))]
    batches = runner.batches(samples, max(1, runner.backward_size // 2))
    extents, seeds = _calibrate(fitting, net, sites, batches)
    grids, candidates = _find_grids(net, extents, bounded)

    probe = _build_probe(net, sites)
    rounded = [*candidates, *probe.input_copies.values()]
    roots = {*rounded, *(site.node.outputs[0] for site in probe.weight_errors)}
    fetched = [*rounded, *probe.weight_errors.values()]
    backward = Backward(runner.engine, probe.net, list(fitting.loss.terms), roots, values=fetched)
    losses = Losses()
    candidate_losses = {name: np.zeros(len(CLIPS)) for name in candidates}
    for batch, seed in zip(track("Measuring sensitivity", batches), seeds):
        gradients, values = backward.run(batch.read() | {name: x.read() for name, x in seed.items()})
        for name in gradients.keys() & candidates.keys():
            effects = [_effect(gradients[name], grid.error(values[name]), batch.size, 1) for grid in candidates[name]]
            candidate_losses[name] += np.array(effects) / len(samples)
        for name, copy in probe.input_copies.items():
            if copy not in gradients:
                continue
            error = row_error(values[copy], grids.row_zeros[name])
            losses.values[Scheme.PRODUCT, name] += _effect(gradients[copy], error, batch.size, -1) / len(samples)
            if name in grids.calibrated:
                error = grids.calibrated[name].error(values[copy])
                losses.calibrated[name] += _effect(gradients[copy], error, batch.size, -1) / len(samples)
        for site, error_name in probe.weight_errors.items():
            output = site.node.outputs[0]
            if output in gradients:
                axis = 1 if site.node.op == "Conv" else -1
                losses.weights[site] += _effect(gradients[output], values[error_name], batch.size, axis) / len(samples)
    for name, loss_by_grid in candidate_losses.items():
        grids.static[name] = candidates[name][loss_by_grid.argmin()]
        losses.values[Scheme.STATIC, name] = float(loss_by_grid.min())
    return grids, losses


def _find_grids(
    net: Net, extents: dict[Rounding, _Extent], bounded: Collection[str]
) -> tuple[Grids, dict[str, list[Grid]]]:
    """Return the grids of the MatMuls' inputs, and for each static value a candidate grid for each of the `CLIPS`."""
    grids = Grids()
    candidates = {}
    for (scheme, name), extent in extents.items():
        if scheme is Scheme.PRODUCT:
            source = net.source(name)
            grids.row_zeros[name] = 0 if source and source.op == "Relu" else extent.row_zero()
            if extent.rows and name in bounded:
                grids.calibrated[name] = Grid.spanning(HEADROOM * extent.low, HEADROOM * extent.high)
        elif extent.rows:
            candidates[name] = [extent.grid(share) for share in CLIPS]
    return grids, candidates


def _calibrate(
    fitting: Fitting, net: Net, sites: Sequence[Site], batches: Sequence[Batch]
) -> tuple[dict[Rounding, _Extent], list[dict[str, Lazy]]]:
    """Return the extent of each rounded value, and for each batch the seeds of a backward pass."""
    loss = fitting.loss
    rng = fitting.rng("int8")
    extents = {(site.scheme, name): _Extent() for site in sites for name in site.rounds}
    names = [*loss.terms, *(part.name for part in loss.task.parts), *(name for _, name in extents)]
    found = LayerwiseRunner(fitting.runner.engine, net, batches, names).fetch(names)
    seeds = []
    for _, values in zip(track("Calibrating int8", batches), found):
        seeds.append({name: net.store.keep(seed) for name, seed in loss.random_gradients(values, rng).items()})
        for (scheme, name), extent in extents.items():
            extent.widen(values[name], by_rows=scheme is Scheme.PRODUCT)
    return extents, seeds


def _build_probe(net: Net, sites: Sequence[Site]) -> _RoundingProbe:
    """Add to a copy of the net each layer once more, with its weight's rounding error for its weight."""
    net = net.copy()
    copies: dict[str, str] = {}
    changes: dict[Site, str] = {}
    for site in sites:
        if not site.weight:
            continue
        node = site.node
        weight = net.array(site.weight)
        whole, steps = round_weight(weight, site.channel_axis, site.levels)
        error = net.fresh_name(f"{node.outputs[0]}_error")
        net.stored[error] = net.store.keep(whole * steps - weight)
        changes[site] = net.fresh_name(f"{node.outputs[0]}_change")
        inputs = [error, node.inputs[1]] if site.scheme is Scheme.TABLE else [node.inputs[0], error]
        net.absorb([helper.make_node(node.op, inputs, [changes[site]], **node.attrs)], {})
        if site.scheme is Scheme.PRODUCT:
            if node.inputs[0] not in copies:
                copies[node.inputs[0]] = net.add_node("Identity", node.inputs[:1], node.inputs[0])
            net.rewire(node.key, 0, copies[node.inputs[0]])
    return _RoundingProbe(net, copies, changes)


def _effect(g: Array, error: Array, samples: int, axis: int) -> float:
    """Return `Σ (g·error)²` over samples and channels, for the gradient `g` at a value and an error in that value.

    The errors within a channel may agree; those of two are unrelated.
    The channels lie along `axis`, which is 1 or -1. Rows that do not divide among the samples count as one sample's.
    """
    if not g.size:
        return 0.0
    channels = g.shape[axis]
    if axis == 1:
        shape = (len(g), channels, -1)
        sums = np.einsum("nci,nci->nc", g.reshape(shape), error.reshape(shape))
        sums = sums.reshape(samples if len(g) % samples == 0 else 1, -1, channels).sum(1)
    else:
        shape = (samples if g.size // channels % samples == 0 else 1, -1, channels)
        sums = np.einsum("nic,nic->nc", g.reshape(shape), error.reshape(shape))
    return float(np.square(finite(sums), dtype=float).sum())
