"""Fills in the report."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ..costs.pricing import Cost
from ..data.calibration import Calibration
from ..data.readers import folder
from ..graph.core.export import export
from ..graph.core.net import Net
from ..graph.layers.surroundings import Surroundings
from ..graph.units.groups import Structure
from ..graph.units.student import Student
from ..io.load import Loaded
from ..methods import windows
from ..options import Options
from ..planning.moves import Moves
from ..planning.planner import Planner
from ..planning.widths import Widths
from ..quality import figures, gate
from ..quality.evaluator import Verdict
from ..quality.judge import Judge
from ..quality.pairing import MARK
from ..quality.task import Task
from ..quality.verify import Verified
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.rows import token_weights
from ..runtime.runner import Runner
from ..runtime.samples import Samples
from .document import Report
from .model import GroupReport, Inputs, Size, Trial

MOST_LISTED = 6  # groups in one remark


def start(
    loaded: Loaded, structure: Structure, costs: Mapping[str, Cost], widths: Widths, moves: Moves, options: Options
) -> Report:
    """All that is known before any lossy step."""
    full = costs["macs"].full
    shares = {name: cost.prices(full) * full / max(cost.whole, 1) for name, cost in costs.items()}
    rows = [
        GroupReport(
            group.name, group.kind, [layer.name for layer in group.rows], [layer.name for layer in group.columns],
            group.residual, group.width, group.width - int(widths.needed[at]), int(live),
            float(shares["params"][at]), float(shares["macs"][at]), widths.notes.get(group),
        )
        for at, (group, live) in enumerate(zip(structure.groups, widths.live))
    ]  # fmt: skip
    before, smallest = Size(*(round(x.whole) for x in costs.values())), Size(*(round(moves.least(x)) for x in costs))
    report = blank(loaded, options, before, smallest)
    report.groups, report.remarks = rows, structure.remarks
    report.remarks += _shortened_cuts(structure, widths) + _kept_dead_units(rows)
    report.possible = [note for move in moves.moves for note in move.notes]
    return report


def _shortened_cuts(structure: Structure, widths: Widths) -> list[str]:
    """A remark on the groups that keep more than their retention, if there are any."""
    found = [
        f"'{group.name}' keeps {allowed[-1]} units, not {asked}"
        for group, allowed, asked, needed in zip(structure.groups, widths.allowed, widths.asked, widths.needed)
        if asked < min(allowed[-1], needed)
    ]
    return [f"{_listed(found)}, since onnxruntime runs fewer more slowly; --round-to 1 cuts them"] if found else []


def _kept_dead_units(rows: list[GroupReport]) -> list[str]:
    """A remark on the groups that keep dead units for speed, if there are any."""
    counts = {row.name: row.width_after - (row.width - row.dead) for row in rows}
    found = [f"{count} in '{name}'" for name, count in counts.items() if count > 0]
    if not found:
        return []
    return [f"dead units stay where onnxruntime is slower without them: {_listed(found)}; --round-to 1 deletes them"]


def _listed(phrases: list[str]) -> str:
    rest = len(phrases) - MOST_LISTED
    return ", ".join(phrases[:MOST_LISTED]) + (f", and so on in {rest} more groups" if rest > 0 else "")


def blank(loaded: Loaded, options: Options, before: Size, smallest: Size) -> Report:
    report = Report(
        version("onnx-merge"), *identity(loaded), options.recorded(), options.seed, [], [], before, smallest
    )
    report.before.bytes, report.data_files = loaded.bytes, folder.files(options.data, options.labels, options.tokenizer)
    return report


def identity(loaded: Loaded) -> tuple[str | None, str]:
    """The file's name, and the hash of the model with its weights."""
    digest = hashlib.sha256()
    if isinstance(loaded.source, Path):
        for path in (loaded.source, *sorted(loaded.weight_files)):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
    else:
        parts = export(loaded.original)
        digest.update(parts.model.SerializeToString(deterministic=True))
        for tensor in parts.tensors():
            digest.update(tensor.SerializeToString(deterministic=True))
    return loaded.source.name if isinstance(loaded.source, Path) else None, digest.hexdigest()


def inputs(data: Calibration, real: Samples | None) -> Inputs:
    synthetic = sum(map(len, (data.fitting, data.validation, data.test, *data.families))) - data.real
    source = "mixed" if data.real and synthetic else "real" if data.real else "synthetic"
    found = Inputs(source, data.real, synthetic, len(data.test or data.families[0]), len(data.test), data.guesses, None)
    if real:
        found.sha256, found.found, found.skipped, found.used = real.digest, real.found, real.skipped, real.used
    return found


def add_verdict(report: Report, task: Task, verdict: Verdict, data: Calibration, real: Samples | None) -> None:
    report.inputs, report.score = inputs(data, real), verdict.score
    report.error, report.output_errors = (
        verdict.distance.error,
        {n.replace(MARK, ""): x for n, x in verdict.distance.errors.items()},
    )
    if not report.lossless:
        report.task, report.variety = task.name, verdict.variety
        report.objection = verdict.objection.reason if verdict.objection else None
        if verdict.real:
            report.agreement = verdict.distance.agreement
            report.estimated_drop = gate.estimated_drop(task, verdict.distance)[0]
            if verdict.weakest:
                report.weakest = replace(verdict.weakest, part=verdict.weakest.part.replace(MARK, ""))


def add_figures(report: Report, judge: Judge, net: Net, real: Samples | None) -> None:
    """After `add_verdict`, with the verdict's judge. It runs the net once more, if the verdict is on real samples."""
    if real and report.inputs and report.inputs.real_held_out and not report.lossless:
        report.figures = figures.measure(judge, net, real)


def add_result(report: Report, structure: Structure, result: Student, verified: Verified) -> None:
    foreseen = _kept_dead_units(report.groups)  # a budget may have cut further
    for row, group in zip(report.groups, structure.groups):
        gone = result.removed.issuperset(layer.key for layer in group.rows)
        row.kept = [] if gone else np.flatnonzero(result.alive[group.units]).tolist()
        row.width_after = len(row.kept)
        if result.clusters and group in result.clusters:
            row.clusters = [np.flatnonzero(result.clusters[group] == leader).tolist() for leader in row.kept]
    report.remarks = [remark for remark in report.remarks if remark not in foreseen] + _kept_dead_units(report.groups)
    report.moves += result.actions
    report.after = Size(verified.params, round(result.macs), verified.bytes, verified.latency_ms[1])
    report.before.latency_ms, report.latency_ratio = verified.latency_ms[0], list(verified.latency_ratio)


def add_search(report: Report, planner: Planner, result: Student) -> None:
    report.rebuild, latency = planner.rebuild, report.before.latency_ms or 0.0
    report.trials = [
        Trial(x.macs, latency / x.speedup, x.drop, x.error, x.net() is result.final) for x in planner.trials
    ]


def add_layer_errors(report: Report, structure: Structure, runner: Runner, samples: Samples, result: Student) -> None:
    """For each narrowed group, the relative error at the layer that reads it last, on one batch.

    It is taken after a residual Add, since a refitted layer also makes up for the drift of the other branch.
    """
    pairs, around = zip(report.groups, structure.groups), Surroundings(structure)
    last = {row.name: list(group.columns)[-1] for row, group in pairs if 0 < row.width_after < row.width - row.dead}
    last = {name: x for name, x in last.items() if result.changed.isdisjoint((x.output, around.sum_of(x)))}
    layers = sorted(set(last.values()), key=lambda layer: layer.key)
    names = [name for layer in layers for name in (layer.output, around.sum_of(layer))]
    batches = runner.batches(samples, min(64, runner.backward_size))[:1]
    (old,), (new,) = (
        LayerwiseRunner(runner.engine, net, batches, [], optimise=False).fetch(names)
        for net in (structure.net, result.net)
    )
    errors = {}
    for layer in layers:
        real = np.flatnonzero(token_weights(layer, old[layer.output], old))
        sums = (values[around.sum_of(layer)].reshape(values[layer.output].shape) for values in (old, new))
        y, estimate = (windows.rows(total, layer.kernel.out_axis, real) for total in sums)
        y = y[:, structure.masks(layer, result.alive)[0]].astype(float)
        spread = np.linalg.norm(y - y.mean(0)) or np.linalg.norm(y)
        errors[layer] = float(np.linalg.norm(y - estimate) / spread) if 0 < spread < np.inf else None
    for row in report.groups:
        row.error = errors[last[row.name]] if row.name in last else None
