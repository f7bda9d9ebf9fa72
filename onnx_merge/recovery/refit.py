"""Refits each layer of a narrowed net, in order, by ridge regression onto the original's values."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from ..arrays import Array
from ..graph.cost import shared_weights
from ..graph.groups import Structure
from ..graph.layers import Layer, WeightOverflow
from ..graph.surgery import Narrowed
from ..graph.surroundings import Surroundings
from ..methods import windows
from ..methods.regress import Design, Ridge, fit_rectified
from ..progress import track
from ..runtime.rows import Sampler, input_rows, joined
from ..runtime.stages import Stages
from ..settings import SETTINGS


def refit(
    structure: Structure,
    teacher: Stages,
    live: Array,
    student: Narrowed,
    importance: Mapping[Layer, Sequence[Array]],
    ridge: float,
    rng: np.random.Generator,
) -> None:
    """`live` marks the teacher's units that matter. Each layer also makes up for the drift of those before it."""
    around, shared = Surroundings(structure), shared_weights(structure)
    cut = {layer for group in structure.groups if (live != student.alive)[group.units].any() for layer in group.columns}
    # Where a few tokens of each sample carry most of the weight, that is too little to fit drift alone.
    drifting = {layer for layer in around.downstream(cut) if not importance.get(layer)}
    layers = [
        x for x in structure.layers.values() if x.affine and (x in cut or (x in drifting and x.key not in shared))
    ]
    goals = [name for layer in layers for name in (layer.output, around.sum_of(layer))]
    stages = Stages(teacher.engine, student.net, teacher.batches, goals, teacher.store)
    for layer in track("Refitting layers", layers):
        rows, columns = structure.masks(layer, student.alive)
        width, spatial = int(columns.sum()) * layer.kernel.window.taps, bool(layer.kernel.window.size)
        wanted = max(SETTINGS.least_rows * (1 + spatial), SETTINGS.rows_per_column * width // layer.kernel.parts)
        weights = importance.get(layer, ())
        sampler = Sampler(structure, layer, teacher.batches, wanted, width + 3 * int(rows.sum()), rng, weights)
        x, y, skips = _gather(layer, around.skip_of(layer), rows, sampler, teacher, stages)
        if layer in cut or width / layer.kernel.parts <= min(len(x), SETTINGS.refitted_columns):
            table, bias = layer.read(student.net)
            flat, bias = np.array(windows.flat(table), np.float32), bias.copy()
            intercept = layer.bias_slot(student.net) is not None
            for own, read in _blocks(layer, len(table), x):
                rest = np.where(np.isin(np.arange(width), read), 0, flat[own])  # of a layer too wide to refit whole
                target = y[:, own] - x @ rest.T if rest.any() else y[:, own]
                inputs = x if len(read) == width else x.take(read, 1)
                solver = Ridge(Design(inputs, sampler.weights, intercept, spatial or bool(weights), ridge))
                if around.is_rectified(layer) and intercept and not rest.any():
                    branch = None if skips is None else skips[:, own]
                    flat[own, read], bias[own] = fit_rectified(solver, target, branch, flat[own, read])
                else:
                    flat[own, read], bias[own] = solver.solve(target, flat[own, read])
            with suppress(WeightOverflow):  # then the layer keeps its weights
                layer.write(student.net, windows.unflat(flat, table.shape[2]), bias)


def _gather(
    layer: Layer, skip: str | None, kept: Array, sampler: Sampler, teacher: Stages, student: Stages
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
