"""A run from end to end: load, trace, reduce, plan, apply, distil, judge, verify."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from time import perf_counter

from .analysis.judging import gather, timed_feed
from .analysis.model import Analysis, analyse, open_scopes
from .analysis.reduction import reduce
from .costs.timer import Timer
from .data.calibration import Calibration
from .errors import ModelError, TargetError
from .graph.units.student import Student
from .graph.units.surgery import narrow
from .io.load import Loaded, ModelSource, load
from .options import Options
from .passes import quantize
from .planning import advice, targets
from .planning.builder import StudentBuilder
from .planning.flat import FlatBuilder, sparing
from .planning.moves import Moves
from .planning.planner import Planner
from .planning.widths import Widths
from .progress import announce
from .quality.evaluator import Evaluator
from .quality.folded import FoldedBench, FoldedJury
from .quality.verify import Verified, verify
from .report import build
from .report.document import Report
from .report.model import Point
from .runtime.engine import Engine
from .subgraphs.fold import check_copies, fold


@dataclass
class Outcome:
    report: Report
    verified: Verified
    weight_files: set[Path]  # the input's


def compress(source: ModelSource, options: Options, engine: Engine) -> Outcome:
    return _run(_compress, source, options, engine, exact=not options.measures_loss)


def inspect(source: ModelSource, options: Options, engine: Engine, predict: bool) -> Report:
    return _run(partial(_inspect, predict=predict), source, options, engine, exact=not predict)


def _run[T](job: Callable[..., T], source: ModelSource, options: Options, engine: Engine, exact: bool) -> T:
    """On the layers inside subgraphs too. Where that fails, they stay whole and a remark says why."""
    started, loaded = perf_counter(), load(source)
    model, remarks = analyse(loaded.net, engine, options, loaded.folder, exact), list[str]()
    loaded.net = loaded.net if model.done else model.structure.net  # restated, which is no edit
    try:
        if flat := open_scopes(model, engine, options):
            return job(loaded, flat, options, engine, remarks, started)
    except ModelError as error:
        remarks = [f"layers inside subgraphs stay whole: {error}"]
    try:
        return job(loaded, model, options, engine, remarks, started)
    except (ModelError, TargetError) as error:
        error.args = ("; ".join([str(error), *(remark for remark in remarks if str(error) not in remark)]),)
        raise


def _compress(
    loaded: Loaded, model: Analysis, options: Options, engine: Engine, remarks: list[str], started: float
) -> Outcome:
    whole = model.opened.whole if model.opened else model
    structure, timer = model.structure, Timer(engine, loaded, timed_feed(whole), 3 if options.speedup else 1)
    flat_timer = FoldedBench(timer, model.opened.structure.flat) if model.opened else timer
    if options.quantize:
        quantize.check(structure)
    exact, widths, moves = reduce(model, options)
    report = build.start(loaded, structure, model.costs, widths, moves, options)
    report.moves += model.done
    report.remarks += remarks
    lossy, scored = targets.is_lossy(structure, widths, moves, options), options.labels is not None or options.max_drop
    data, evaluator = gather(model, timer, options, bool(lossy or options.sparsity or options.quantize or scored))
    report.remarks += data.remarks
    cut = _cut(model, exact, widths)
    attempts, planner = iter([iter([cut])]), None
    if lossy or options.quantize:
        builder = _builder(model, exact, moves, data, evaluator, options)
        planner = Planner(builder, moves, evaluator, flat_timer, options) if lossy else None
        attempts = planner.attempts() if planner else iter([builder.finished(cut)])
        report.remarks += builder.remarks + [refusal for move in moves.moves for refusal in move.refusals] * lossy
    for candidates in attempts:
        result, verdict = evaluator.choose(chain(candidates, [cut] * options.searches))
        report.lossless = not options.sparsity and result is cut
        if report.lossless:
            evaluator.check_exact(result.net, structure.seen.has_half)
        elif verdict.refusal:
            raise advice.refuse(verdict, moves, options, partial(_trial, model, data, evaluator, flat_timer))
        verified = verify(
            whole.structure, timer, _folded(model, result), whole.feeds, report.lossless, options.max_error
        )
        if (speedup := 1 / verified.latency_ratio[1]) >= (options.speedup or 0):
            break
    else:
        raise TargetError(f"--speedup {options.speedup:g} was not confirmed: the model ran {speedup:.2f} times as fast")
    targets.check_params(options.params, report.before.params, verified.params)
    judges, judged = (
        (evaluator.outer, evaluator.judged(result.final))
        if isinstance(evaluator, FoldedJury)
        else (evaluator, result.final)
    )
    build.add_verdict(report, judges.task, verdict, judges.data, model.real)
    build.add_figures(report, judges.judge, judged, model.real)
    build.add_result(report, structure, result, verified)
    build.add_layer_errors(report, structure, model.runner, data.test or data.families[0], result)
    if planner:
        build.add_search(report, planner, result)
    gain = speedup / flat_timer.speedup(result.net) if result.int8 else None
    report.remarks += advice.remarks(verdict, gain, report.lossless, options)
    report.seconds = perf_counter() - started
    return Outcome(report, verified, loaded.weight_files)


def _trial(model: Analysis, data: Calibration, evaluator: Evaluator, flat_timer: Timer, options: Options) -> float:
    """The loss at another target and the least effort, as a multiple of what is allowed; 0 if the result passes."""
    announce("Trying a milder target")
    options = replace(options, effort="quick")
    exact, widths, moves = reduce(model, options)
    try:
        lossy = targets.is_lossy(model.structure, widths, moves, options)
    except TargetError:  # so mild that it narrows nothing
        return math.inf
    if not (lossy or options.sparsity or options.quantize):
        return math.inf
    builder = _builder(model, exact, moves, data, evaluator, options)
    if lossy:
        candidates = next(Planner(builder, moves, evaluator, flat_timer, options).attempts())
    else:
        candidates = builder.finished(_cut(model, exact, widths))
    refusal = evaluator.choose(candidates)[1].refusal
    return refusal.excess if refusal else 0.0


def _cut(model: Analysis, exact: Student, widths: Widths) -> Student:
    """The result of the lossless reduction alone."""
    net = narrow(exact.net, model.structure, exact.alive)
    return Student(net, exact.alive, macs=model.costs["macs"](widths.live))


def _builder(
    model: Analysis, exact: Student, moves: Moves, data: Calibration, evaluator: Evaluator, options: Options
) -> StudentBuilder:
    kind = FlatBuilder if model.opened else StudentBuilder
    return kind(model.structure, model.runner, exact, moves, data, evaluator, sparing(model.structure, options))


def _folded(model: Analysis, student: Student) -> Student:
    if not model.opened:
        return student
    check_copies(flat := model.opened.structure.flat, student.net)
    return replace(student, net=fold(flat, student.net), int8=student.int8 and fold(flat, student.int8))


def _inspect(
    loaded: Loaded, model: Analysis, options: Options, engine: Engine, remarks: list[str], started: float, predict: bool
) -> Report:
    exact, widths, moves = reduce(model, options)
    report = build.start(loaded, model.structure, model.costs, widths, moves, options)
    report.moves += model.done
    report.remarks += remarks
    if predict and report.smallest.params < model.costs["params"](widths.live):
        timer = Timer(engine, loaded, timed_feed(model.opened.whole if model.opened else model), 1)
        data, evaluator = gather(model, timer, options, lossy=True)
        builder = _builder(model, exact, moves, data, evaluator, options)
        report.curve = [Point(*point) for point in Planner(builder, moves, evaluator, timer, options).curve()]
        report.inputs = build.inputs(data, model.real)
    report.seconds = perf_counter() - started
    return report
