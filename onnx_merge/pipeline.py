"""A run from end to end: load, analyse, reduce, narrow, measure, verify."""

from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

from .data.samples import Samples
from .errors import TargetError
from .model.load import Loaded, ModelSource, load
from .options import Options, Progress
from .report.model import Report
from .runtime.engine import Engine
from .steps import describe, gate, lossless
from .steps.calibration import calibrate
from .steps.curve import curve
from .steps.job import Job
from .steps.setup import set_up
from .steps.sparsify import sparsify
from .steps.targets import Target
from .steps.verify import Verified, verify


@dataclass
class Outcome:
    report: Report
    verified: Verified
    weight_files: set[Path]  # the input's


def _analyse(source: ModelSource, options: Options, progress: Progress) -> tuple[Loaded, Job, Samples | None, Target]:
    engine = Engine.named(options.provider, options.threads)
    loaded = load(source)
    job, real = set_up(loaded.net, engine, options, progress)
    net = sparsify(job, loaded.net, options.sparsity) if options.sparsity else loaded.net
    return loaded, job, real, Target(job, *lossless.reduce(job, net))


def inspect(source: ModelSource, options: Options, progress: Progress, predict: bool) -> Report:
    started = perf_counter()
    loaded, job, real, target = _analyse(source, options, progress)
    report = describe.start(job, loaded, target)
    if predict and (target.smallest < target.live).any():
        data = calibrate(job, real, lossy=True)
        report.curve, report.inputs = curve(job, target, data), describe.inputs(data, real)
    report.seconds = perf_counter() - started
    return report


def compress(source: ModelSource, options: Options, progress: Progress) -> Outcome:
    started = perf_counter()
    loaded, job, real, target = _analyse(source, options, progress)
    narrows = not target.is_lossless
    report = describe.start(job, loaded, target)
    data = calibrate(job, real, lossy=narrows or options.sparsity > 0)
    result = target.reach(data) if narrows else job.narrowed(target.net, target.alive)
    progress("Validating", 0, 1)
    distance = data.distance(result.net)
    report.lossless = not options.sparsity and bool((result.alive == target.alive).all())
    report.inputs = describe.inputs(data, real)
    report.error, report.output_errors = distance.error, distance.outputs
    report.agreement, report.variety = distance.agreement, distance.variety
    describe.add_units(job, report, result)
    if report.lossless:
        gate.check_exact(job, data, result.net)
    else:
        gate.check_lossy(job, data, report)
    describe.add_layer_errors(job, report, data, result)
    del data, target
    verified = verify(job, loaded, result.net)
    report.after = after = describe.size(job, job.widths(result.alive))
    after.params, after.bytes = verified.parts.params, verified.bytes
    report.before.latency_ms, after.latency_ms = verified.latency_ms
    if options.params and after.params > options.params * report.before.params:
        raise TargetError(f"--params {options.params:g} is out of reach: the model keeps {after.params:,} parameters")
    report.seconds = perf_counter() - started
    return Outcome(report, verified, loaded.weight_files)
