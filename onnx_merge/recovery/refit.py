"""Refits each layer of a narrowed net, in order, by ridge regression onto the original's values.

A shared weight gets one regression, on the rows of all its uses.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from ..arrays import Array
from ..graph.core.net import Net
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
from .pooling import Pool, in_order, pooled
from .teacher import TeacherStats


def refit(stats: TeacherStats, live: Array, student: Student, ridge: float) -> None:
    """`live` marks the teacher's units that matter. Each layer also makes up for the drift of those before it.

    A weight whose own input depends on it cannot: it comes first, and is fitted to the teacher's inputs.
    """
    structure, rng = stats.structure, stats.fitting.rng("refit")
    around, borrowed = Surroundings(structure), borrowed_weights(structure)
    cut = {layer for group in structure.groups if (live != student.alive)[group.units].any() for layer in group.columns}
    edited = {*cut, *(layer for weight in student.splits for layer in weight.uses)}
    drifting = around.downstream({*student.sources, *(layer.output for layer in edited)})
    # Where a few tokens of each sample carry most of the weight, that is too little to fit drift alone.
    wanted = edited | {
        x for x in drifting if x.key not in borrowed and not (stats.pooled and stats.fishers[x].importance)
    }
    feedback.refit(stats, live, student, ridge)
    left = [x for x in structure.layers.values() if x.affine and x.output not in student.changed]
    looped, order = in_order(structure, dict.fromkeys(structure.weights[x] for x in left if x in wanted))

    def fit_all(layers: Sequence[Layer], drift: bool) -> None:
        teacher, goals = stats.teacher(), [name for x in layers for name in (x.output, around.sum_of(x))]
        stages = LayerwiseRunner(teacher.engine, student.net, teacher.batches, goals, teacher.store) if drift else None

        def draw(layer: Layer, uses: int) -> tuple[Sampler, list[Array]]:
            (rows, columns), importance = structure.masks(layer, student.alive), stats.fishers[layer].importance
            width, spatial = int(columns.sum()) * layer.kernel.window.taps, bool(layer.kernel.window.size)
            count = max(SETTINGS.least_rows * (1 + spatial), SETTINGS.rows_per_column * width // layer.kernel.parts)
            held = (width + 3 * int(rows.sum())) * uses
            sampler = Sampler(structure, layer, teacher.batches, -(-count // uses), held, rng, importance)
            if stages is None:
                return sampler, _originals(layer, rows, columns, sampler, teacher)
            x, y, skips = _gather(layer, around.skip_of(layer), rows, sampler, teacher, stages)
            if any(map(around.skip_of, structure.weights[layer].uses)):
                return sampler, [x, y, np.zeros_like(y) if skips is None else skips]
            return sampler, [x, y]

        for pool in pooled(stats, layers, draw, "Refitting layers"):
            (x, y, *skips), weight, layer = pool.tables, pool.weight, pool.weight.lead
            spatial = bool(layer.kernel.window.size or stats.fishers[layer].importance)
            rectified = all(around.is_rectified(use) and (drift or not around.skip_of(use)) for use in weight.uses)
            design = partial(Design, weights=pool.weights, spatial=spatial, floor=ridge)
            fit = partial(_fit, student.net, pool, partial(_solve, design, rectified, skips[0] if skips else None))
            if split := student.splits.get(weight):
                if layer in cut:
                    fit(weight, x.copy(), y.copy())
                fit(*split(x, pool.weights), y)
            elif layer in cut or x.shape[1] / layer.kernel.parts <= min(len(x), SETTINGS.refitted_columns):
                fit(weight, x, y)

    fit_all([x for x in left if x in edited and structure.weights[x] in looped], drift=False)
    fit_all([x for weight in order for x in weight.uses if x.output not in student.changed and x.affine], drift=True)


def _fit(net: Net, pool: Pool, solve: Callable[..., None], weight: Weight, x: Array, y: Array) -> None:
    table, biases = weight.read(net)
    flat, biases = np.array(windows.flat(table), np.float32), [bias.copy() for bias in biases]
    if weight.uniform:
        solve(weight.lead, weight.lead.bias_slot(net) is not None, flat, biases[0], x, y)
    else:
        inputs, outputs, gains = pool.centre(x), pool.centre(y), np.array(weight.gains(net), np.float32)
        if not weight.two_way:  # there, a change of its columns would change the units that they read
            # The targets before the gains. A set that all but mutes a unit says little about it.
            inverse = gains / (np.square(gains) + np.square(0.05 * gains).max(0) + 1e-30)
            estimate = x @ flat.T
            y = estimate + (y - gains[pool.sets] * estimate) * inverse[pool.sets]
            solve(weight.lead, False, flat, np.zeros(len(flat)), x, y)
        for at in np.unique(pool.sets):
            biases[at] = outputs[at] - gains[at] * (flat @ inputs[at])
    with suppress(WeightOverflow):  # then the layer keeps its weights
        weight.write(net, windows.unflat(flat, table.shape[2]), biases)


def _solve(
    design: Callable[..., Design], rectified: bool, skips: Array | None,
    layer: Layer, intercept: bool, flat: Array, bias: Array, x: Array, y: Array,
) -> None:  # fmt: skip
    """Updates `flat` and `bias`."""
    for own, read in _blocks(layer, len(flat), x):
        rest = np.where(np.isin(np.arange(x.shape[1]), read), 0, flat[own])  # of a layer too wide to refit whole
        target = y[:, own] - x @ rest.T if rest.any() else y[:, own]
        solver = Ridge(design(x if len(read) == x.shape[1] else x.take(read, 1), intercept=intercept))
        if rectified and intercept and not rest.any():
            flat[own, read], bias[own] = fit_rectified(
                solver, target, None if skips is None else skips[:, own], flat[own, read]
            )
        else:
            flat[own, read], bias[own] = solver.solve(target, flat[own, read])


def _originals(layer: Layer, rows: Array, columns: Array, sampler: Sampler, teacher: LayerwiseRunner) -> list[Array]:
    """Rows of the teacher's input and output, with the units that stay."""
    inputs, targets = [], []
    for values in teacher.fetch([layer.input, layer.output], sampler.count):
        chosen, y = sampler.choose(values), values[layer.output]
        inputs.append(input_rows(layer, values[layer.input], y.shape, chosen).compress(columns, 2))
        targets.append(windows.rows(y, layer.kernel.out_axis, chosen).compress(rows, 1))
    return [joined(inputs), joined(targets)]


def _gather(
    layer: Layer, skip: str | None, kept: Array, sampler: Sampler, teacher: LayerwiseRunner, student: LayerwiseRunner
) -> tuple[Array, Array, Array | None]:
    """Rows of the student's input, of the output that would give the teacher's sum, and of the student's skip."""
    axis, names = layer.kernel.out_axis, [skip] if skip else []
    inputs, targets, skips = [], [], []
    originals = teacher.fetch([layer.output, *names], sampler.count)
    for old, new in zip(originals, student.fetch([layer.input, *names], sampler.count)):
        chosen, y = sampler.choose(old), old[layer.output]
        inputs.append(input_rows(layer, new[layer.input], y.shape, chosen))
        target = windows.rows(y, axis, chosen)
        if skip:
            shape = [-1 if at == axis else size for at, size in enumerate(y.shape)]
            skips.append(windows.rows(new[skip].reshape(shape), axis, chosen))
            target = target + windows.rows(old[skip].reshape(shape), axis, chosen)
        target = target if kept.all() else target.compress(kept, 1)
        targets.append(target - skips[-1] if skip else target)
    return joined(inputs), joined(targets), joined(skips) if skip else None


def _blocks(layer: Layer, units: int, x: Array) -> list[tuple[slice, Array]]:
    """For each part of a grouped Conv, its rows and the columns to refit."""
    parts, most = layer.kernel.parts, SETTINGS.refitted_columns
    columns = [part.ravel() for part in np.split(np.arange(x.shape[1]).reshape(layer.kernel.window.taps, -1), parts, 1)]
    if len(columns[0]) > most:
        spread = x[:256].std(0)
        columns = [np.sort(part[np.argsort(-spread[part], kind="stable")[:most]]) for part in columns]
    return [(slice(at * units // parts, (at + 1) * units // parts), part) for at, part in enumerate(columns)]
