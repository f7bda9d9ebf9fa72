"""Fills in the report."""

import hashlib
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ..arrays import Array
from ..data.samples import Samples
from ..graph.export import export
from ..graph.surroundings import Surroundings
from ..methods import windows
from ..model.load import Loaded
from ..report.model import GroupReport, Inputs, Report, Size
from ..runtime.stages import Stages
from .calibration import Calibration
from .job import Job, Narrowed
from .rows import token_weights
from .targets import Target

LAYER_ERROR_SAMPLES = 64


def size(job: Job, widths: Array) -> Size:
    return Size(*(round(job.costs[name](widths)) for name in ("params", "macs")))


def start(job: Job, loaded: Loaded, target: Target) -> Report:
    """All that is known before any lossy step."""
    groups, full = job.structure.groups, job.costs["macs"].full
    shares = {name: cost.prices(full) * full / max(cost(full), 1) for name, cost in job.costs.items()}
    rows = [
        GroupReport(
            group.name, group.kind, [layer.name for layer in group.rows], [layer.name for layer in group.columns],
            group.residual, group.width, group.width - int(live), int(live),
            float(shares["params"][at]), float(shares["macs"][at]), target.notes.get(group),
        )
        for at, (group, live) in enumerate(zip(groups, target.live))
    ]  # fmt: skip
    before = size(job, full)
    before.bytes = loaded.bytes
    path = loaded.source if isinstance(loaded.source, Path) else None
    return Report(
        version("onnx-merge"), path.name if path else None, _digest(loaded), job.options.recorded(), job.options.seed,
        rows, job.structure.remarks, before, size(job, target.reachable),
    )  # fmt: skip


def _digest(loaded: Loaded) -> str:
    digest = hashlib.sha256()
    if isinstance(loaded.source, Path):
        for path in (loaded.source, *sorted(loaded.weight_files)):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
    else:
        parts = export(loaded.net)
        digest.update(parts.model.SerializeToString(deterministic=True))
        for tensor in parts.tensors():
            digest.update(tensor.SerializeToString(deterministic=True))
    return digest.hexdigest()


def inputs(data: Calibration, real: Samples | None) -> Inputs:
    synthetic = len(data.fitting) + len(data.held_out) - data.real
    source = "mixed" if data.real and synthetic else "real" if data.real else "synthetic"
    return Inputs(
        source,
        data.real,
        synthetic,
        len(data.held_out),
        data.real_held_out,
        data.guesses,
        real.digest if real else None,
    )


def add_units(job: Job, report: Report, result: Narrowed) -> None:
    for row, group in zip(report.groups, job.structure.groups):
        row.kept = np.flatnonzero(result.alive[group.units]).tolist()
        row.width_after = len(row.kept)
        if result.clusters and group in result.clusters:
            row.clusters = [np.flatnonzero(result.clusters[group] == leader).tolist() for leader in row.kept]


def add_layer_errors(job: Job, report: Report, data: Calibration, result: Narrowed) -> None:
    """For each narrowed group, the relative error at the layer that reads it last, on one held-out batch.

    It is taken after a residual Add, since a refitted layer also makes up for the drift of the other branch.
    """
    last = {
        row.name: list(group.columns)[-1]
        for row, group in zip(report.groups, job.structure.groups)
        if row.width_after < row.width - row.dead
    }
    layers = sorted(set(last.values()), key=lambda layer: layer.key)
    most = max(1, min(LAYER_ERROR_SAMPLES, 2**25 // sum(job.elements)))
    around = Surroundings(job.structure)
    names, batches = (
        [name for x in layers for name in (x.output, around.sum_of(x))],
        job.batches(data.held_out, most)[:1],
    )
    (old,), (new,) = (
        Stages(job.engine, net, batches, [], optimise=False).fetch(names) for net in (job.structure.net, result.net)
    )
    errors = {}
    for layer in layers:
        real = np.flatnonzero(token_weights(layer, old[layer.output], old))
        sums = (values[around.sum_of(layer)].reshape(values[layer.output].shape) for values in (old, new))
        y, estimate = (windows.rows(total, layer.kernel.out_axis, real) for total in sums)
        y = y[:, job.structure.masks(layer, result.alive)[0]].astype(float)
        spread = np.linalg.norm(y - y.mean(0)) or np.linalg.norm(y)
        errors[layer] = float(np.linalg.norm(y - estimate) / spread) if 0 < spread < np.inf else None
    for row in report.groups:
        row.error = errors[last[row.name]] if row.name in last else None
