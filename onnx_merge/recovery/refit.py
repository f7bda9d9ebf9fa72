"""Refits each layer of an edited net, in order, by ridge regression onto the original's values.

Each layer is fitted on the inputs that the student really gives it, so it also makes up for the drift of the layers
before it. A shared weight gets one regression, on the rows of all its uses.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from ..graph.layers.layer import Layer, WeightOverflow
from ..graph.layers.readers import borrowed_weights
from ..graph.layers.sharing import Weight
from ..graph.layers.surroundings import Surroundings
from ..graph.units.student import Student
from ..methods import windows
from ..methods.regress import Design, Ridge, fit_rectified
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.rows import Sampler, input_rows, joined
from ..settings import SETTINGS
from . import feedback
from .factors import split_weight
from .pooling import Pool, in_order, pooled
from .teacher import TeacherStats

MUTED_GAIN = 0.05  # of a unit's largest gain: a use with less says little about the unit
SPREAD_ROWS = 256  # enough to see which columns vary most


def refit(stats: TeacherStats, live: Array, student: Student, ridge: float) -> None:
    """Refit the student's layers in place, and factorise those in `student.ranks`.

    `live` marks the original's units that are not dead, and `ridge` is the least penalty.
    """
    _Refitter(stats, live, student, ridge).run()


class _Refitter:
    def __init__(self, stats: TeacherStats, live: Array, student: Student, ridge: float) -> None:
        self._stats = stats
        self._structure = stats.structure
        self._live = live
        self._student = student
        self._ridge = ridge
        self._rng = stats.fitting.rng("refit")
        self._around = Surroundings(stats.structure, student.shrunk)
        deleted = live != student.alive
        # The layers that have lost some of their inputs.
        self._cut = {layer for group in stats.structure.groups if deleted[group.units].any() for layer in group.columns}

    def run(self) -> None:
        """A weight whose own input depends on it comes first, and is fitted on the original's inputs."""
        structure = self._structure
        student = self._student
        edited = self._cut | {layer for weight in student.ranks for layer in weight.uses}
        wanted = edited | self._drifting(edited)
        feedback.refit(self._stats, self._live, student, self._ridge)
        remaining = [layer for layer in structure.layers.values() if self._remains(layer)]
        weights = dict.fromkeys(structure.weights[layer] for layer in remaining if layer in wanted)
        looped, ordered = in_order(structure, weights)
        first = [layer for layer in remaining if layer in edited and structure.weights[layer] in looped]
        self._fit_layers(first, with_drift=False)
        self._fit_layers(
            [layer for weight in ordered for layer in weight.uses if self._remains(layer)], with_drift=True
        )

    def _remains(self, layer: Layer) -> bool:
        return layer.affine and layer.output not in self._student.changed

    def _drifting(self, edited: set[Layer]) -> set[Layer]:
        """Return the layers whose inputs have changed, and which can make up for that.

        Where a few tokens of each sample carry most of the weight, those are too few rows to fit drift alone.
        """
        stats = self._stats
        borrowed = borrowed_weights(self._structure)
        downstream = self._around.downstream({*self._student.sources, *(layer.output for layer in edited)})
        own = [layer for layer in downstream if layer.key not in borrowed]
        return {layer for layer in own if not (stats.pooled and stats.fishers[layer].importance)}

    def _fit_layers(self, layers: Sequence[Layer], with_drift: bool) -> None:
        """Fit some layers in order: on the student's own inputs `with_drift`, and otherwise on the original's."""
        teacher = self._stats.layerwise()
        drifted = None
        if with_drift:
            goals = [name for layer in layers for name in (layer.output, self._around.sum_of(layer))]
            drifted = LayerwiseRunner(teacher.engine, self._student.net, teacher.batches, goals, teacher.store)

        def draw(layer: Layer, uses: int) -> tuple[Sampler, list[Array]]:
            return self._draw(layer, uses, teacher, drifted)

        for pool in pooled(self._stats, layers, draw, "Refitting layers"):
            self._fit_pool(pool, with_drift)

    def _draw(
        self, layer: Layer, uses: int, teacher: LayerwiseRunner, drifted: LayerwiseRunner | None
    ) -> tuple[Sampler, list[Array]]:
        """Sample rows for one of a weight's `uses`: its inputs, its targets and, before a residual Add, the skips."""
        rows, columns = self._structure.masks(layer, self._student.alive)
        width = int(columns.sum()) * layer.kernel.window.taps
        least = 2 * SETTINGS.least_rows if layer.kernel.window.size else SETTINGS.least_rows
        count = max(least, SETTINGS.rows_per_column * width // layer.kernel.parts)
        held = (width + 3 * int(rows.sum())) * uses  # numbers for each row
        importance = self._stats.fishers[layer].importance
        sampler = Sampler(self._structure, layer, teacher.batches, -(-count // uses), held, self._rng, importance)
        if drifted is None:
            return sampler, _original_rows(layer, rows, columns, sampler, teacher)
        x, y, skips = _drifted_rows(layer, self._around.skip_of(layer), rows, sampler, teacher, drifted)
        if any(map(self._around.skip_of, self._structure.weights[layer].uses)):
            return sampler, [x, y, np.zeros_like(y) if skips is None else skips]
        return sampler, [x, y]

    def _fit_pool(self, pool: Pool, with_drift: bool) -> None:
        x, y, *skips = pool.tables
        weight = pool.weight
        layer = weight.lead
        around = self._around
        regression = _Regression(
            row_weights=pool.weights,
            spatial=bool(layer.kernel.window.size or self._stats.fishers[layer].importance),
            ridge=self._ridge,
            rectified=all(around.is_rectified(use) and (with_drift or not around.skip_of(use)) for use in weight.uses),
            skips=skips[0] if skips else None,
        )
        if weight in self._student.ranks:
            if layer in self._cut:
                self._fit_weight(pool, regression, weight, x.copy(), y.copy())
            second, middle = split_weight(self._stats, self._student, weight, x, pool.weights)
            self._fit_weight(pool, regression, second, middle, y)
        elif layer in self._cut or x.shape[1] / layer.kernel.parts <= min(len(x), SETTINGS.refitted_columns):
            self._fit_weight(pool, regression, weight, x, y)

    def _fit_weight(self, pool: Pool, regression: _Regression, weight: Weight, x: Array, y: Array) -> None:
        net = self._student.net
        table, biases = weight.read(net)
        flat = np.array(windows.flat(table), np.float32)
        biases = [bias.copy() for bias in biases]
        if weight.uniform:
            regression.solve(weight.lead, weight.lead.bias_slot(net) is not None, flat, biases[0], x, y)
        else:
            # Each set of uses has a bias and gains of its own, so the table is fitted to centred rows.
            input_means = pool.centre(x)
            output_means = pool.centre(y)
            gains = np.array(weight.gains(net), np.float32)
            if not weight.two_way:  # there, a change of its columns would change the units that they read
                targets = _before_gains(x @ flat.T, y, gains, pool.sets)
                regression.solve(weight.lead, False, flat, np.zeros(len(flat)), x, targets)
            for index in np.unique(pool.sets):
                biases[index] = output_means[index] - gains[index] * (flat @ input_means[index])
        with suppress(WeightOverflow):  # then the layer keeps its weights
            weight.write(net, windows.unflat(flat, table.shape[2]), biases)


@dataclass(frozen=True)
class _Regression:
    """How the rows of one weight are regressed."""

    row_weights: Array | None
    spatial: bool  # whether the rows are positions within samples, and so not independent
    ridge: float
    rectified: bool  # whether a ReLU follows, so that errors below zero do not count
    skips: Array | None  # what a residual Add adds before that ReLU

    def solve(self, layer: Layer, intercept: bool, flat: Array, bias: Array, x: Array, y: Array) -> None:
        """Update the weights `flat` `[out, columns]` and the `bias` in place, so that they map `x` to `y`."""
        for rows, columns in _blocks(layer, len(flat), x):
            # A layer that is too wide to refit whole keeps the weights of its other columns.
            unfitted = np.where(np.isin(np.arange(x.shape[1]), columns), 0, flat[rows])
            target = y[:, rows] - x @ unfitted.T if unfitted.any() else y[:, rows]
            inputs = x if len(columns) == x.shape[1] else x.take(columns, 1)
            solver = Ridge(Design(inputs, self.row_weights, intercept, self.spatial, self.ridge))
            prior = flat[rows, columns]
            if self.rectified and intercept and not unfitted.any():
                skips = None if self.skips is None else self.skips[:, rows]
                flat[rows, columns], bias[rows] = fit_rectified(solver, target, skips, prior)
            else:
                flat[rows, columns], bias[rows] = solver.solve(target, prior)


def _before_gains(estimate: Array, y: Array, gains: Array, sets: Array) -> Array:
    """Divide the targets `y` by the gains of their sets. Where a gain is tiny, stay near the table's own `estimate`."""
    inverse = gains / (np.square(gains) + np.square(MUTED_GAIN * gains).max(0) + 1e-30)
    return estimate + (y - gains[sets] * estimate) * inverse[sets]


def _original_rows(
    layer: Layer, rows: Array, columns: Array, sampler: Sampler, teacher: LayerwiseRunner
) -> list[Array]:
    """Return rows of the original's input and output, with only the units that stay."""
    inputs = []
    targets = []
    source = layer.input_name(teacher.net)
    for values in teacher.fetch([source, layer.output], sampler.count):
        chosen = sampler.choose(values)
        y = values[layer.output]
        inputs.append(input_rows(layer, values[source], y.shape, chosen).compress(columns, 2))
        targets.append(windows.rows(y, layer.kernel.out_axis, chosen).compress(rows, 1))
    return [joined(inputs), joined(targets)]


def _drifted_rows(
    layer: Layer, skip: str | None, kept: Array, sampler: Sampler, teacher: LayerwiseRunner, drifted: LayerwiseRunner
) -> tuple[Array, Array, Array | None]:
    """Return rows of the student's input, of the output that would give the original's sum, and of the student's skip.

    `skip` names the other side of a residual Add after the layer, if there is one.
    """
    axis = layer.kernel.out_axis
    skip_names = [skip] if skip else []
    inputs = []
    targets = []
    skips = []
    source = layer.input_name(drifted.net)
    originals = teacher.fetch([layer.output, *skip_names], sampler.count)
    for old, new in zip(originals, drifted.fetch([source, *skip_names], sampler.count)):
        chosen = sampler.choose(old)
        y = old[layer.output]
        inputs.append(input_rows(layer, new[source], y.shape, chosen))
        target = windows.rows(y, axis, chosen)
        if skip:
            shape = [-1 if index == axis else size for index, size in enumerate(y.shape)]
            skips.append(windows.rows(new[skip].reshape(shape), axis, chosen))
            target = target + windows.rows(old[skip].reshape(shape), axis, chosen)
        if not kept.all():
            target = target.compress(kept, 1)
        targets.append(target - skips[-1] if skip else target)
    return joined(inputs), joined(targets), joined(skips) if skip else None


def _blocks(layer: Layer, units: int, x: Array) -> list[tuple[slice, Array]]:
    """Return, for each group of a grouped Conv, its rows and the columns to refit. Any other layer is one block."""
    parts = layer.kernel.parts
    by_tap = np.arange(x.shape[1]).reshape(layer.kernel.window.taps, -1)
    columns = [part.ravel() for part in np.split(by_tap, parts, 1)]
    if len(columns[0]) > SETTINGS.refitted_columns:
        spread = x[:SPREAD_ROWS].std(0)
        most_varied = [part[np.argsort(-spread[part], kind="stable")] for part in columns]
        columns = [np.sort(part[: SETTINGS.refitted_columns]) for part in most_varied]
    return [(slice(index * units // parts, (index + 1) * units // parts), part) for index, part in enumerate(columns)]
