"""A run from end to end: load, trace, reduce, plan, apply, distil, judge, verify."""

from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from .analysis import analyse, gather, reduce
from .graph.surgery import Student, narrow
from .io.load import ModelSource, load
from .options import Options
from .planning import targets
from .planning.planner import Planner
from .quality.verify import Verified, verify
from .report import build
from .report.document import Report
from .report.model import Point
from .runtime.engine import Engine


@dataclass
class Outcome:
    report: Report
    verified: Verified
    weight_files: set[Path]  # the input's


def compress(source: ModelSource, options: Options, engine: Engine) -> Outcome:
    started, loaded = perf_counter(), load(source)
    model = analyse(loaded.net, engine, options)
    structure, runner = model.structure, model.runner
    exact, widths, moves = reduce(model, options)
    report = build.start(loaded, structure, model.costs, widths, moves, options)
    report.moves += model.done
    lossy = targets.is_lossy(structure, widths, moves, options)
    data, jury = gather(model, options, lossy or options.sparsity > 0)
    candidates = []
    if lossy:
        planner = Planner(structure, runner, exact, moves, data, jury, options)
        candidates, report.remarks = planner.candidates(), report.remarks + planner.remarks
    cut = Student(narrow(exact.net, structure, exact.alive), exact.alive, macs=model.costs["macs"](widths.live))
    result, verdict = jury.choose([*candidates, cut], options.max_error if options.searches else None)
    report.lossless = not options.sparsity and result is cut
    build.add_verdict(report, jury.task, verdict, data, model.real)
    if report.lossless:
        jury.check_exact(result.net, structure.seen.has_half)
    else:
        targets.enforce(verdict, moves, options)
    verified = verify(structure, engine, loaded, result.net, model.feeds, report.lossless)
    targets.check_params(options.params, report.before.params, verified.parts.params)
    build.add_result(report, structure, result, verified)
    build.add_layer_errors(report, structure, runner, data.test or data.families[0], result)
    report.seconds = perf_counter() - started
    return Outcome(report, verified, loaded.weight_files)


def inspect(source: ModelSource, options: Options, engine: Engine, predict: bool) -> Report:
    started, loaded = perf_counter(), load(source)
    model = analyse(loaded.net, engine, options)
    exact, widths, moves = reduce(model, options)
    report = build.start(loaded, model.structure, model.costs, widths, moves, options)
    report.moves += model.done
    if predict and report.smallest.params < model.costs["params"](widths.live):
        data, jury = gather(model, options, lossy=True)
        planner = Planner(model.structure, model.runner, exact, moves, data, jury, options)
        report.curve, report.inputs = [Point(*point) for point in planner.curve()], build.inputs(data, model.real)
    report.seconds = perf_counter() - started
    return report
