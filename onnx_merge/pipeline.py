"""A run from end to end: load, trace, reduce, plan, apply, distil, judge, verify."""

from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import numpy as np

from .analysis import Analysis, analyse
from .data import images
from .data.calibration import calibrate, for_lossless
from .data.read import read
from .data.synthetic.synthesis import Synthesiser
from .errors import GateError, TargetError
from .graph.inputs import describe
from .graph.surgery import Narrowed, narrow
from .io.load import ModelSource, load
from .options import Options
from .passes.lossless.reduce import reduce
from .passes.sparsify import sparsify
from .planning import targets
from .planning.planner import Planner
from .progress import announce
from .quality import gate
from .quality.assess import Jury, Verdict
from .quality.judge import Judge, Reference
from .quality.task import Task, identify
from .quality.verify import Verified, verify
from .recovery.loss import Fitting, Loss, find_hints
from .report import build
from .report.document import Report
from .report.model import Point
from .runtime.engine import Engine
from .runtime.samples import Samples
from .settings import EFFORTS, SETTINGS


@dataclass
class Outcome:
    report: Report
    verified: Verified
    weight_files: set[Path]  # the input's


def compress(source: ModelSource, options: Options, engine: Engine) -> Outcome:
    started, loaded = perf_counter(), load(source)
    model, real = _trace(loaded.net, engine, options)
    structure, (exact, widths) = model.structure, _reduce(model, options)
    report = build.start(loaded, structure, model.costs, widths, options)
    narrows = targets.needs_narrowing(structure, widths, model.costs, options)
    data, task, validation = _calibrate(model, real, options, lossy=narrows or options.sparsity > 0)
    jury, candidates = Jury(model.runner, structure.net, task, data), []
    if narrows or options.sparsity:
        jury.check_varied()
    if narrows:
        planner = _planner(model, exact, widths, data, task, validation, options, report.remarks)
        candidates = planner.within_error(options.max_error or 0) if options.searches else [planner.within_budget()]
    announce("Validating")
    for result in [*candidates, None]:
        result = result or Narrowed(narrow(exact.net, structure, exact.alive), exact.alive)
        verdict = jury.verdict(result.net)
        if not options.searches or verdict.distance.error <= (options.max_error or 0):
            break
    report.lossless, report.inputs = (
        not options.sparsity and (result.alive == exact.alive).all().item(),
        build.inputs(data, real),
    )
    build.add_verdict(report, task, verdict)
    if report.lossless:
        half = any(dtype.name in ("float16", "bfloat16") for dtype in structure.seen.dtype.values())
        gate.check_exact(jury.judges[0].reference, task, result.net, half)
    else:
        _enforce(verdict, report, options)
    verified = verify(structure, engine, loaded, result.net, model.feeds, report.lossless)
    build.add_result(report, structure, model.costs["macs"], result, verified)
    build.add_layer_errors(report, structure, model.runner, data.test or data.families[0], result)
    if options.params and (params := verified.parts.params) > options.params * report.before.params:
        raise TargetError(f"--params {options.params:g} is out of reach: the model keeps {params:,} parameters")
    report.seconds = perf_counter() - started
    return Outcome(report, verified, loaded.weight_files)


def inspect(source: ModelSource, options: Options, engine: Engine, predict: bool) -> Report:
    started, loaded = perf_counter(), load(source)
    model, real = _trace(loaded.net, engine, options)
    exact, widths = _reduce(model, options)
    report = build.start(loaded, model.structure, model.costs, widths, options)
    if predict and (widths.smallest < widths.live).any():
        data, task, validation = _calibrate(model, real, options, lossy=True)
        planner = _planner(model, exact, widths, data, task, validation, options, report.remarks)
        report.curve, report.inputs = [Point(*point) for point in planner.curve()], build.inputs(data, real)
    report.seconds = perf_counter() - started
    return report


def _trace(net, engine: Engine, options: Options) -> tuple[Analysis, Samples | None]:
    inputs, real = describe(net.inputs, options.input_shape, options.input_range), None
    if options.data is not None:
        announce("Reading the data")
        scaling, rng = images.Scaling(options.image_mean, options.image_std), np.random.default_rng(options.seed)
        real = read(options.data, inputs, options.samples or SETTINGS.samples, rng, scaling)
        real.digest  # noqa: B018 (reads every sample once, so that a bad one is found before the work starts)
    return analyse(net, engine, inputs, real, options.seed), real


def _reduce(model: Analysis, options: Options) -> tuple[Narrowed, targets.Widths]:
    structure, net, fixed = model.structure, model.structure.net, targets.fixed_groups(model.structure, options)
    if options.sparsity:
        net = sparsify(structure, options.sparsity, targets.kept(structure.groups, options.keep))
    exact, growing = reduce(structure, model.runner, net, fixed)
    fixed |= {} if options.shrinks or options.searches else growing  # a target may still cut enough
    return exact, targets.allowed_widths(structure.groups, exact.alive, fixed, options)


def _calibrate(model: Analysis, real: Samples | None, options: Options, lossy: bool):
    structure, runner, parts = model.structure, model.runner, model.parts
    scores = [part.name for part in parts if part.cells == 1 and (part.link == "Softmax" or part.raw)]
    maker = Synthesiser(structure, runner, model.inputs, scores[0] if len(scores) == 1 else None, options.seed)
    if not lossy:
        return for_lossless(maker, real), Task("regression", parts), None
    affordable = EFFORTS[options.effort].samples(runner.cost, model.costs["params"].whole)
    data = calibrate(maker, real, names := [part.name for part in parts], affordable, options)
    validation = Reference(runner.engine, structure.net, names, runner.batches(data.validation))
    return data, identify(parts, list(validation), maker.is_tabular, options.task), validation


def _planner(model, exact, widths, data, task, validation, options, remarks) -> Planner:
    structure, runner = model.structure, model.runner
    hints = find_hints(structure, runner, task, remarks) if options.method == "auto" else {}
    samples = (data.validation + data.fitting)[: max(len(data.validation), 64)]
    scales = Reference(runner.engine, structure.net, [p.name for p in (*task.parts, *hints)], runner.batches(samples))
    loss = Loss(task, scales, hints, SETTINGS.synthetic_score_share if not data.real else SETTINGS.score_share)
    fitting = Fitting(runner, data.fitting, data.real, loss, EFFORTS[options.effort], options.seed)
    return Planner(structure, exact, widths.allowed, model.costs, fitting, Judge(validation, task), options)


def _enforce(verdict: Verdict, report: Report, options: Options) -> None:
    objection, error = verdict.objection, verdict.distance.error
    if (limit := options.max_error) is not None:
        reason = f"the error {error:.3g} is over --max-error {limit:g}"
        objection = gate.Objection(reason, (error / limit) ** 2 if limit else np.inf) if error > limit else None
    if objection:
        floors = {
            name: getattr(report.smallest, name) / max(getattr(report.before, name), 1) for name in options.budgets
        }
        raise GateError(
            f"{objection.reason}, so nothing was written. Pass {'more ' * verdict.real}real inputs with --data, choose "
            f"{targets.milder(options, floors, objection.excess)}, or accept this loss with --max-error {1.01 * error:.3g}"
        )
