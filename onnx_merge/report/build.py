"""Fills in the report, a part after each step of a run."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import numpy as np

from ..arrays import Array, Feed
from ..costs.terms import Cost
from ..data.calibration import Calibration
from ..data.readers import folder
from ..graph.core.export import export
from ..graph.core.net import Net
from ..graph.layers.layer import Layer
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
from ..quality.pairing import JUDGED_SUFFIX
from ..quality.task import Task
from ..quality.verify import Verified
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.rows import token_weights
from ..runtime.runner import Runner
from ..runtime.samples import Samples
from .document import Report
from .model import GroupReport, Inputs, Size, Trial

MOST_LISTED = 6  # groups in one remark
LAYER_ERROR_SAMPLES = 64  # a layer's error is only a hint, so one batch will do


def start(
    loaded: Loaded, structure: Structure, costs: Mapping[str, Cost], widths: Widths, moves: Moves, options: Options
) -> Report:
    """Return a report with all that is known before any lossy step."""
    before = Size(round(costs["params"].whole), round(costs["macs"].whole))
    smallest = Size(round(moves.least("params")), round(moves.least("macs")))
    report = blank(loaded, options, before, smallest)
    report.groups = _group_rows(structure, costs, widths)
    report.remarks = structure.remarks + _shortened_cuts(structure, widths) + _kept_dead_units(report.groups)
    report.possible = [note for move in moves.moves for note in move.notes]
    return report


def _group_rows(structure: Structure, costs: Mapping[str, Cost], widths: Widths) -> list[GroupReport]:
    """Describe each group as the lossless reduction leaves it."""
    full = costs["macs"].full
    shares = {name: cost.prices(full) * full / max(cost.whole, 1) for name, cost in costs.items()}
    return [
        GroupReport(
            name=group.name,
            kind=group.kind,
            producers=[layer.name for layer in group.rows],
            consumers=[layer.name for layer in group.columns],
            residual=group.residual,
            width=group.width,
            dead=group.width - int(widths.needed[index]),
            width_after=int(widths.live[index]),
            params_share=float(shares["params"][index]),
            macs_share=float(shares["macs"][index]),
            left_alone=widths.notes.get(group),
        )
        for index, group in enumerate(structure.groups)
    ]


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
    listed = ", ".join(phrases[:MOST_LISTED])
    rest = len(phrases) - MOST_LISTED
    return f"{listed}, and so on in {rest} more groups" if rest > 0 else listed


def blank(loaded: Loaded, options: Options, before: Size, smallest: Size) -> Report:
    """Return a report that holds only what was asked of which model, and its sizes."""
    name, sha256 = identity(loaded)
    report = Report(
        version=version("onnx-merge"),
        model=name,
        model_sha256=sha256,
        options=options.recorded(),
        seed=options.seed,
        groups=[],
        remarks=[],
        before=before,
        smallest=smallest,
    )
    report.before.bytes = loaded.bytes
    report.data_files = folder.files(options.data, options.labels, options.tokenizer)
    return report


def identity(loaded: Loaded) -> tuple[str | None, str]:
    """Return the name of a model's file, if it came as one, and the SHA-256 of the model with its weights."""
    digest = hashlib.sha256()
    if isinstance(loaded.source, Path):
        for path in (loaded.source, *sorted(loaded.weight_files)):
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        return loaded.source.name, digest.hexdigest()
    parts = export(loaded.original)
    digest.update(parts.model.SerializeToString(deterministic=True))
    for tensor in parts.tensors():
        digest.update(tensor.SerializeToString(deterministic=True))
    return None, digest.hexdigest()


def inputs(data: Calibration, real: Samples | None) -> Inputs:
    """Describe the samples of a run, of which the `real` ones are the user's as they were read."""
    total = sum(len(samples) for samples in (data.fitting, data.validation, data.test, *data.families))
    synthetic = total - data.real
    if not data.real:
        source = "synthetic"
    elif synthetic:
        source = "mixed"
    else:
        source = "real"
    described = Inputs(
        source=source,
        real=data.real,
        synthetic=synthetic,
        held_out=len(data.test or data.families[0]),
        real_held_out=len(data.test),
        guesses=data.guesses,
        sha256=None,
    )
    if real:
        return replace(described, sha256=real.digest, found=real.found, skipped=real.skipped, used=real.used)
    return described


def add_verdict(report: Report, task: Task, verdict: Verdict, data: Calibration, real: Samples | None) -> None:
    """Add a verdict and the samples that it was reached on. It counts as lossy unless `report.lossless` is set."""
    report.inputs = inputs(data, real)
    report.score = verdict.score
    report.error = verdict.distance.error
    report.output_errors = {name.replace(JUDGED_SUFFIX, ""): error for name, error in verdict.distance.errors.items()}
    if report.lossless:
        return
    report.task = task.name
    report.variety = verdict.variety
    report.objection = verdict.objection.reason if verdict.objection else None
    if verdict.real:
        report.agreement = verdict.distance.agreement
        report.estimated_drop, _ = gate.estimated_drop(task, verdict.distance)
        if verdict.weakest:
            report.weakest = replace(verdict.weakest, part=verdict.weakest.part.replace(JUDGED_SUFFIX, ""))


def add_figures(report: Report, judge: Judge, net: Net, real: Samples | None) -> None:
    """Add the task's own figures, if the verdict was on real samples. That runs the net once more.

    Call it after `add_verdict`, with the verdict's judge.
    """
    if real and report.inputs and report.inputs.real_held_out and not report.lossless:
        report.figures = figures.measure(judge, net, real)


def add_result(report: Report, structure: Structure, result: Student, verified: Verified) -> None:
    """Add what became of each group, the other moves that were made, and the measures of the written model."""
    foreseen = _kept_dead_units(report.groups)  # a budget may have cut further
    for row, group in zip(report.groups, structure.groups):
        is_removed = result.removed.issuperset(layer.key for layer in group.rows)
        row.kept = [] if is_removed else np.flatnonzero(result.alive[group.units]).tolist()
        row.width_after = len(row.kept)
        if result.clusters and group in result.clusters:
            row.clusters = [np.flatnonzero(result.clusters[group] == leader).tolist() for leader in row.kept]
    report.remarks = [remark for remark in report.remarks if remark not in foreseen] + _kept_dead_units(report.groups)
    report.moves += result.actions
    before_ms, after_ms = verified.latency_ms
    report.before.latency_ms = before_ms
    report.after = Size(verified.params, round(result.macs), verified.bytes, after_ms)
    report.latency_ratio = list(verified.latency_ratio)


def add_search(report: Report, planner: Planner, result: Student) -> None:
    """Add the models that a search built, and the options that rebuild its result. Call it after `add_result`."""
    before_ms = report.before.latency_ms or 0.0
    report.rebuild = planner.rebuild
    report.trials = [
        Trial(trial.macs, before_ms / trial.speedup, trial.drop, trial.error, chosen=trial.net() is result.final)
        for trial in planner.trials
    ]


def add_layer_errors(report: Report, structure: Structure, runner: Runner, samples: Samples, result: Student) -> None:
    """Add for each narrowed group the relative error at the layer that reads it last, on one batch.

    It is taken after a residual Add, since a refitted layer also makes up for the drift of the other branch.
    """
    surroundings = Surroundings(structure, result.shrunk)
    last_readers = {}  # by the group's name
    for row, group in zip(report.groups, structure.groups):
        if 0 < row.width_after < row.width - row.dead:
            layer = list(group.columns)[-1]
            if result.changed.isdisjoint((layer.output, surroundings.sum_of(layer))):
                last_readers[row.name] = layer

    layers = sorted(set(last_readers.values()), key=lambda layer: layer.key)
    names = [name for layer in layers for name in (layer.output, surroundings.sum_of(layer))]
    batches = runner.batches(samples, min(LAYER_ERROR_SAMPLES, runner.backward_size))[:1]
    (old,) = LayerwiseRunner(runner.engine, result.teacher or structure.net, batches, [], optimise=False).fetch(names)
    (new,) = LayerwiseRunner(runner.engine, result.net, batches, [], optimise=False).fetch(names)

    errors = {}
    for layer in layers:
        kept_units, _ = structure.masks(layer, result.alive)
        errors[layer] = _layer_error(layer, surroundings.sum_of(layer), old, new, kept_units)
    for row in report.groups:
        row.error = errors[last_readers[row.name]] if row.name in last_readers else None


def _layer_error(layer: Layer, name: str, old: Feed, new: Feed, kept_units: Array) -> float | None:
    """Return the error of a layer's output, or of the residual sum after it, as a share of the original's spread.

    `name` is that value, and `old` and `new` hold it for the original and the result. Padding does not count.
    """
    unpadded = np.flatnonzero(token_weights(layer, old[layer.output], old))

    def rows(values: Feed) -> Array:
        return windows.rows(values[name].reshape(values[layer.output].shape), layer.kernel.out_axis, unpadded)

    y = rows(old)[:, kept_units].astype(float)
    spread = np.linalg.norm(y - y.mean(0)) or np.linalg.norm(y)
    return float(np.linalg.norm(y - rows(new)) / spread) if 0 < spread < np.inf else None
