"""A run from end to end: load, trace, reduce, plan, apply, distil, judge, verify."""

from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from .analysis import analyse, gather, reduce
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
    structure, runner, costs = model.structure, model.runner, model.costs
    exact, widths = reduce(model, options)
    report = build.start(loaded, structure, costs, widths, options)
    lossy = targets.needs_narrowing(structure, widths, costs, options)
    data, jury = gather(model, options, lossy or options.sparsity > 0)
    candidates = []
    if lossy:
        planner = Planner(structure, runner, costs, exact, widths, data, jury, options)
        candidates, report.remarks = planner.candidates(), report.remarks + planner.remarks
    result, verdict = jury.choose([*candidates, exact.cut(structure)], options.max_error if options.searches else None)
    report.lossless = not options.sparsity and not any(result is candidate for candidate in candidates)
    build.add_verdict(report, jury.task, verdict, data, model.real)
    if report.lossless:
        jury.check_exact(result.net, structure.seen.has_half)
    else:
        targets.enforce(verdict, costs, widths, options)
    verified = verify(structure, engine, loaded, result.net, model.feeds, report.lossless)
    targets.check_params(options.params, report.before.params, verified.parts.params)
    build.add_result(report, structure, costs["macs"], result, verified)
    build.add_layer_errors(report, structure, runner, data.test or data.families[0], result)
    report.seconds = perf_counter() - started
    return Outcome(report, verified, loaded.weight_files)


def inspect(source: ModelSource, options: Options, engine: Engine, predict: bool) -> Report:
    started, loaded = perf_counter(), load(source)
    model = analyse(loaded.net, engine, options)
    exact, widths = reduce(model, options)
    report = build.start(loaded, model.structure, model.costs, widths, options)
    if predict and (widths.smallest < widths.live).any():
        data, jury = gather(model, options, lossy=True)
        planner = Planner(model.structure, model.runner, model.costs, exact, widths, data, jury, options)
        report.curve, report.inputs = [Point(*point) for point in planner.curve()], build.inputs(data, model.real)
    report.seconds = perf_counter() - started
    return report
