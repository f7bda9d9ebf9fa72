"""A run from end to end: load, canonicalise, trace, reduce, plan, build, evaluate, verify.

`_run` takes the first three steps, which `compress` and `inspect` share. `_compress` takes the others. They edit the
working net of a `ModelView`, and what is evaluated, verified and written is the model that it folds back into.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from time import perf_counter

from .costs.timer import Timer, timed_feed
from .data.calibration import Calibration
from .errors import TargetError
from .graph.units.student import Student
from .io.load import Loaded, ModelSource, load
from .options import Options
from .passes import quantize
from .passes.quantize.prepare import LEAST_OPSET
from .planning import advice, targets
from .planning.builder import StudentBuilder
from .planning.planner import Planner
from .planning.reduction import Reduction, reduce, without_dead_units
from .progress import announce
from .quality.evaluator import Evaluator, Verdict
from .quality.lengths import measure_lengths
from .quality.preparation import prepare_evaluation
from .quality.verify import Verified, verify
from .report import build
from .report.document import Report
from .report.model import Point
from .runtime.engine import Engine
from .subgraphs import ModelView, make_view
from .tracing import TracedModel, canonical_form, seen_through, trace

SPEEDUP_CARE = 6  # times the usual rounds of timing, where the time decides whether a result is written


@dataclass
class Outcome:
    """What `compress` gives: the model to write, and the report on it."""

    report: Report
    verified: Verified
    weight_files: set[Path]  # the input's, which must not be overwritten


@dataclass(frozen=True)
class Workspace:
    """What candidates are fitted to and measured with. None of it depends on the size that they aim for."""

    model: TracedModel
    timer: Timer
    data: Calibration
    evaluator: Evaluator


@dataclass(frozen=True)
class Attempts:
    """The candidates for the result. They are built only as they are asked for."""

    # Each series has the most compressed candidate first. A later one is tried only if `--speedup` was missed.
    series: Iterable[Iterable[Student]]
    remarks: list[str]
    planner: Planner | None = None  # where there were sizes to choose


@dataclass(frozen=True)
class Accepted:
    """A candidate that has passed its evaluation and the final checks."""

    student: Student
    lossless: bool
    verdict: Verdict
    verified: Verified


def compress(source: ModelSource, options: Options, engine: Engine) -> Outcome:
    """Compress a model as the options ask, or raise. Nothing is written."""
    started = perf_counter()
    outcome = _run(_compress, source, options, engine, exact=not options.measures_loss)
    outcome.report.seconds = perf_counter() - started
    return outcome


def inspect(source: ModelSource, options: Options, engine: Engine, predict: bool) -> Report:
    """Report a model's groups and its smallest size and, with `predict`, the error to expect at each size."""
    started = perf_counter()
    report = _run(partial(_inspect, predict=predict), source, options, engine, exact=not predict)
    report.seconds = perf_counter() - started
    return report


def _run[T](
    job: Callable[[Loaded, TracedModel, Options], T], source: ModelSource, options: Options, engine: Engine, exact: bool
) -> T:
    """Load, canonicalise and trace a model, and do a job on it. An `exact` job measures no loss."""
    loaded = load(source)
    canonical = canonical_form(loaded.net, engine, options, loaded.folder, exact)
    if not canonical.rewrites:
        loaded.net = canonical.view.model.net  # a change of form is no edit, so alone it leaves the file as it came
    model = trace(canonical)
    view = _choose_view(model.view, options)
    return view.run_with_fallback(lambda view: job(loaded, seen_through(model, view), options))


def _choose_view(plain: ModelView, options: Options) -> ModelView:
    if options.quantize:
        return make_view(plain, int8_opset=LEAST_OPSET, check=quantize.check_flat)
    return make_view(plain)


def _compress(loaded: Loaded, model: TracedModel, options: Options) -> Outcome:
    """Reduce a traced model exactly, plan and build what the target asks beyond that, and evaluate and verify it."""
    if options.quantize:
        quantize.check(model.structure)

    # The view has checked all that it could. What the samples, the weights and the edits will do, it could not.
    with model.view.may_fall_back():
        reduction = reduce(model, options)
        report = _start_report(loaded, model, reduction, options)
        lossy = targets.is_lossy(model, reduction, options)
        scored = options.labels is not None or options.max_drop
        workspace = _prepare(loaded, model, options, bool(lossy or options.sparsity or options.quantize or scored))
        reduced = without_dead_units(model, reduction)
        attempts = _plan(workspace, reduction, reduced, lossy, options)
        accepted = _first_accepted(workspace, reduction, reduced, attempts, options)

    targets.check_params(options.params, report.before.params, accepted.verified.params)
    _finish_report(report, workspace, attempts, accepted, options)
    return Outcome(report, accepted.verified, loaded.weight_files)


def _inspect(loaded: Loaded, model: TracedModel, options: Options, predict: bool) -> Report:
    with model.view.may_fall_back():
        reduction = reduce(model, options)
        report = _start_report(loaded, model, reduction, options)
        if predict and report.smallest.params < model.costs["params"](reduction.widths.live):
            workspace = _prepare(loaded, model, options, measures_loss=True)
            planner = _planner(workspace, _builder(workspace, reduction, options), reduction, options)
            report.curve = [Point(*point) for point in planner.curve()]
            report.inputs = build.inputs(workspace.data, model.real)
    return report


def _prepare(loaded: Loaded, model: TracedModel, options: Options, measures_loss: bool) -> Workspace:
    """Split the samples, make up those that are lacking, and run the original on the held-out ones."""
    view = model.view
    care = SPEEDUP_CARE if options.speedup else 1
    timer = Timer(view.engine, loaded, timed_feed(view.model_inputs, view.model_example), care, view)
    params = model.costs["params"].whole
    data, evaluator = prepare_evaluation(view, model.working, model.top_level, params, timer, options, measures_loss)
    return Workspace(model, timer, data, evaluator)


def _plan(workspace: Workspace, reduction: Reduction, reduced: Student, lossy: bool, options: Options) -> Attempts:
    """Plan which candidates to build. Unless `lossy`, the `reduced` net is small enough as it is."""
    if lossy:
        builder = _builder(workspace, reduction, options)
        planner = _planner(workspace, builder, reduction, options)
        refusals = [refusal for move in reduction.moves.moves for refusal in move.refusals]
        return Attempts(planner.attempts(), builder.remarks + refusals, planner)
    if options.quantize:
        builder = _builder(workspace, reduction, options)
        return Attempts([builder.emit(reduced)], builder.remarks)
    return Attempts([[reduced]], [])


def _builder(workspace: Workspace, reduction: Reduction, options: Options) -> StudentBuilder:
    return StudentBuilder(workspace.model, reduction, workspace.data, workspace.evaluator, options)


def _planner(workspace: Workspace, builder: StudentBuilder, reduction: Reduction, options: Options) -> Planner:
    return Planner(builder, reduction.moves, workspace.evaluator, workspace.timer, options)


def _first_accepted(
    workspace: Workspace, reduction: Reduction, reduced: Student, attempts: Attempts, options: Options
) -> Accepted:
    """Build, evaluate and verify candidates, until one is as fast as `--speedup` asks. Raises if none will do."""
    for candidates in attempts.series:
        student, lossless, verdict = _evaluate(workspace, reduction, reduced, candidates, options)
        verified = _verify(workspace, student, lossless, options.max_error)
        if not options.speedup or verified.speedup >= options.speedup:
            return Accepted(student, lossless, verdict, verified)
    raise TargetError(
        f"--speedup {options.speedup:g} was not confirmed: the model ran {verified.speedup:.2f} times as fast"
    )


def _evaluate(
    workspace: Workspace, reduction: Reduction, reduced: Student, candidates: Iterable[Student], options: Options
) -> tuple[Student, bool, Verdict]:
    """Return the most compressed candidate that passes, whether it is lossless, and its verdict; or raise."""
    if options.searches:
        candidates = chain(candidates, [reduced])  # a search for the size can always settle for no loss
    student, verdict = workspace.evaluator.choose(candidates)
    lossless = student is reduced and not options.sparsity
    if lossless:
        workspace.evaluator.check_exact(student.net, workspace.model.structure.seen.has_half)
    elif verdict.refusal:
        raise advice.refuse(verdict, reduction.moves, options, partial(_try_milder_target, workspace))
    return student, lossless, verdict


def _verify(workspace: Workspace, student: Student, lossless: bool, max_error: float | None) -> Verified:
    """Check and time the exact bytes of the model that a student folds back into."""
    view = workspace.model.view
    return verify(view.model, workspace.timer, view.fold_student(student), view.check_feeds, lossless, max_error)


def _try_milder_target(workspace: Workspace, options: Options) -> float:
    """Return the loss at another target and the least effort, as a multiple of what is allowed; 0 if it passes."""
    announce("Trying a milder target")
    model = workspace.model
    options = replace(options, effort="quick")
    reduction = reduce(model, options)
    try:
        lossy = targets.is_lossy(model, reduction, options)
    except TargetError:  # so mild that it narrows nothing
        return math.inf
    if not (lossy or options.sparsity or options.quantize):
        return math.inf
    builder = _builder(workspace, reduction, options)
    if lossy:
        candidates = next(_planner(workspace, builder, reduction, options).attempts())
    else:
        candidates = builder.emit(without_dead_units(model, reduction))
    _, verdict = workspace.evaluator.choose(candidates)
    return verdict.refusal.excess if verdict.refusal else 0.0


def _start_report(loaded: Loaded, model: TracedModel, reduction: Reduction, options: Options) -> Report:
    report = build.start(loaded, model.structure, model.costs, reduction.widths, reduction.moves, options)
    report.moves += model.rewrites
    report.remarks += model.view.remarks
    return report


def _finish_report(
    report: Report, workspace: Workspace, attempts: Attempts, accepted: Accepted, options: Options
) -> None:
    model = workspace.model
    data = workspace.data
    judges = workspace.evaluator.on_model
    student = accepted.student

    report.lossless = accepted.lossless
    report.remarks += data.remarks + attempts.remarks
    build.add_verdict(report, judges.task, accepted.verdict, judges.data, model.real)
    result = workspace.evaluator.as_model(student.final)
    build.add_figures(report, judges.test, result, model.real)
    if not accepted.lossless:
        report.text_lengths = measure_lengths(judges, result, accepted.verdict.distance)
    build.add_result(report, model.structure, student, accepted.verified)
    build.add_layer_errors(report, model.structure, model.runner, data.test or data.families[0], student)
    if attempts.planner:
        build.add_search(report, attempts.planner, student)
    int8_gain = accepted.verified.speedup / workspace.timer.speedup(student.net) if student.int8 else None
    report.remarks += advice.remarks(accepted.verdict, int8_gain, accepted.lossless, options)
