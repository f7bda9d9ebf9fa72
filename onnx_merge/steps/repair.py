"""The second pass of `auto`: refits each layer of the narrowed net, in order, to give the original's values."""

from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from ..arrays import Array
from ..graph.cost import shared_weights
from ..graph.export import storage_type
from ..graph.layers import Layer, WeightOverflow
from ..graph.net import Net
from ..graph.surroundings import Surroundings
from ..graph.taps import Tap
from ..methods import windows
from ..methods.regress import Design, Ridge, cross_validated, fit_rectified, strength
from ..runtime.stages import Stages
from .job import Job, Narrowed
from .rows import Emphasis, Pile, Sampler, input_rows, sites

RIDGE = 1e-3
ROWS_PER_COLUMN = 16
LEAST_ROWS = 12000
LEAST_SPATIAL_ROWS = 24000  # activations of images have heavy tails
FULL_COLUMNS = 6000  # past this, a Conv or a flattened image is refitted channel by channel only
CROSS_VALIDATED_COLUMNS = 2048


def repair(job: Job, teacher: Stages, live: Array, student: Narrowed, emphasis: Mapping[Layer, Emphasis]) -> None:
    """`live` marks the teacher's units that matter. Each layer also makes up for the drift of those before it."""
    structure, net = job.structure, student.net
    around, shared = Surroundings(structure), shared_weights(structure)
    cut = {layer for group in structure.groups if (live != student.alive)[group.units].any() for layer in group.columns}
    # A few tokens of each sample carry most of the weight. That is too little to fit drift alone: it would overfit.
    drifting = {layer for layer in around.downstream(cut) if not emphasis[layer].rows}
    layers = [x for x in structure.layers.values() if x in cut or (x in drifting and x.affine and x.key not in shared)]
    goals = [name for layer in layers for name in (layer.output, around.sum_of(layer))]
    stages = Stages(job.engine, net, teacher.batches, goals, teacher.shelf)
    for layer in job.track("Refitting layers", layers):
        problem = _Problem(job, layer, around, live, student.alive, layer in cut)
        problem.gather(teacher, stages, emphasis[layer])
        if solution := problem.solve(teacher.net, net):
            write_rounded(layer, net, *solution)
        for tap in job.taps:
            if (
                tap.classes is not None
                and layer.bias_slot(net)
                and around.scores(layer, tap.name)
                and structure.seen.shape[tap.name][tap.classes] == layer.units
            ):
                _restore_spread(job, tap, layer, teacher, stages)


def write_rounded(layer: Layer, net: Net, table: Array, bias: Array) -> None:
    """Store refitted weights as compactly as the old ones; keep the old ones if the new would overflow."""
    with suppress(WeightOverflow):
        layer.write(net, table, bias)
        if (
            storage_type(net, name := layer.weight_name(net)) == np.float16
            and np.abs(weight := net.array(name)).max() < 6e4
        ):
            net.put(layer.key, layer.kernel.weight, weight.astype(np.float16).astype(weight.dtype))


class _Problem:
    """The regression of one layer's original outputs on its narrowed inputs."""

    def __init__(self, job: Job, layer: Layer, around: Surroundings, live: Array, alive: Array, cut: bool) -> None:
        self.job, self.layer, self.cut = job, layer, cut
        self.skip, self.rectified = around.skip_of(layer), around.is_rectified(layer)
        self.rows, self.columns = job.structure.masks(layer, alive)
        self.was = job.structure.masks(layer, live)[1]
        self.sites = sites(job.structure, layer, self.columns)
        self.folds = cut and self.sites is not None and layer.kernel.parts == 1
        self.inputs, self.targets, self.skips, self.old_channels, self.new_channels = (Pile() for _ in range(5))

    def gather(self, teacher: Stages, student: Stages, emphasis: Emphasis) -> None:
        layer, axis, rng = self.layer, self.layer.kernel.out_axis, self.job.rng("repair")
        columns = int(self.columns.sum()) * layer.kernel.window.taps
        wanted = max(
            LEAST_SPATIAL_ROWS if layer.kernel.window.size else LEAST_ROWS,
            ROWS_PER_COLUMN * columns // layer.kernel.parts,
        )
        sampler = Sampler(
            self.job.structure, layer, teacher.batches, wanted, columns + 3 * int(self.rows.sum()), rng, emphasis
        )
        skip = [self.skip] if self.skip else []
        originals = teacher.fetch([layer.output, *skip] + [layer.input] * self.folds, sampler.count)
        for old, new in zip(originals, student.fetch([layer.input, *skip], sampler.count)):
            chosen, y = sampler.choose(old), old[layer.output]
            self.inputs.add(input_rows(layer, new[layer.input], y.shape, chosen))
            target = self._kept(windows.rows(y, axis, chosen))
            if self.skip:
                shape = [-1 if at == axis else size for at, size in enumerate(y.shape)]
                self.skips.add(branch := windows.rows(new[self.skip].reshape(shape), axis, chosen))
                target = target + self._kept(windows.rows(old[self.skip].reshape(shape), axis, chosen)) - branch
            self.targets.add(target)
            if self.folds:
                self._gather_channels(old[layer.input], new[layer.input], 40 * layer.inputs // sampler.count + 1, rng)
        self.weights, self.spatial = sampler.weights, bool(layer.kernel.window.size or emphasis.rows)

    def _kept(self, rows: Array) -> Array:
        return rows if self.rows.all() else rows.compress(self.rows, 1)

    def _gather_channels(self, old: Array, new: Array, count: int, rng: np.random.Generator) -> None:
        axis, flattened = self.layer.kernel.in_axis, self.layer.kernel.window.taps == 1
        total = old.size // old.shape[axis]
        count = max(1, count // self.layer.inputs * 8) if flattened else count
        chosen = np.sort(rng.choice(total, min(total, count), replace=False))
        self.old_channels.add(windows.rows(old, axis, chosen).compress(self.was, 1))
        self.new_channels.add(windows.rows(new, axis, chosen))

    def _folded(self, table: Array) -> Array:
        """Flat weights that stand in for every original channel by a mix of the kept ones, at all sites alike."""
        assert self.sites is not None
        layer, old, new = self.layer, self.old_channels.take(), self.new_channels.take()
        before = sites(self.job.structure, layer, self.was)
        assert before is not None
        if layer.kernel.window.taps == 1:
            old, new = (x[:, at.T].reshape(-1, len(at)) for x, at in ((old, before), (new, self.sites)))
        design = Design(new, None, True)
        kept = self.columns[self.was][before[:, 0]]
        mix, _ = Ridge(design, strength(design, RIDGE, True)).solve(old, np.eye(len(kept))[:, kept])
        result = np.empty((int(self.rows.sum()), self.sites.size), np.float32)
        result[:, self.sites.T] = windows.flat(table[self.rows][:, self.was])[:, before.T] @ mix
        return result

    def solve(self, original: Net, net: Net) -> tuple[Array, Array] | None:
        layer, (table, bias) = self.layer, self.layer.read(net)
        x, y, taps, parts = self.inputs.take(), self.targets.take(), table.shape[2], layer.kernel.parts
        if not self.cut and (len(x) < x.shape[1] / parts or x.shape[1] / parts > FULL_COLUMNS):
            return None
        flat = self._folded(layer.read(original)[0]) if self.folds else np.array(windows.flat(table), np.float32)
        if self.sites is not None and x.shape[1] / parts > FULL_COLUMNS:
            return windows.unflat(flat, taps), y.mean(0) - flat @ x.mean(0)
        skips = self.skips.take() if self.skip and self.rectified else None
        bias, intercept = bias.copy(), layer.bias_slot(net) is not None
        for rows, columns in zip(
            np.split(np.arange(len(table)), parts), np.split(np.arange(x.shape[1]).reshape(taps, -1), parts, 1)
        ):
            at = np.ix_(rows, columns.ravel())
            design = Design(x if parts == 1 else x[:, columns.ravel()].copy(), self.weights, intercept)
            floor = RIDGE if self.job.options.ridge is None else self.job.options.ridge + 1e-5
            part = slice(rows[0], rows[-1] + 1)
            penalty = strength(design, floor, self.spatial)
            if design.count / 4 < columns.size <= CROSS_VALIDATED_COLUMNS:
                penalty = cross_validated(design, y[:, part], flat[at], penalty)
            ridge = Ridge(design, penalty)
            if self.rectified and intercept:
                flat[at], bias[rows] = fit_rectified(
                    ridge, y[:, part], None if skips is None else skips[:, part], flat[at]
                )
            else:
                flat[at], bias[rows] = ridge.solve(y[:, part], flat[at])
        return windows.unflat(flat, taps), bias


def _restore_spread(job: Job, tap: Tap, layer: Layer, teacher: Stages, student: Stages) -> None:
    """A refit shrinks the scores of the classes that lost most, and those would seldom come first any more."""

    def moments(stages: Stages, advance: bool) -> tuple[Array, Array]:
        assert tap.classes is not None
        scores = np.concatenate(
            [windows.rows(v[tap.name], tap.classes) for v in stages.fetch([tap.name], advance=advance)]
        )
        return scores.mean(0), scores.std(0)

    (mean, spread), (table, bias) = moments(teacher, True), layer.read(student.net)
    student.advance_to(layer.input)
    low, narrow = moments(student, False)
    gain = np.clip(spread / (narrow + 1e-30), 0.5, 2)
    write_rounded(layer, student.net, table * gain[:, None, None], bias * gain + mean - low * gain)
