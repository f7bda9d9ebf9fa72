"""Reports on any model against another with the same interface. Nothing is fitted, so every sample is judged."""

from dataclasses import replace
from math import prod
from time import perf_counter

import numpy as np

from .analysis.judging import convene, timed_feed
from .analysis.model import Analysis, analyse, open_scopes
from .costs import census
from .costs.timer import Timer
from .data.calibration import Calibration
from .data.copies import originals
from .data.synthetic.levels import infer_levels
from .data.synthetic.synthesis import Synthesiser
from .errors import GateError, ModelError, UsageError
from .graph.core.interface import differences
from .graph.units.groups import Structure
from .io.load import Loaded, ModelSource, load
from .options import Options
from .quality.folded import pair_outputs
from .quality.pairing import Pairing, pair_up
from .quality.verify import COUNTING
from .report import build
from .report.document import Report
from .report.model import Other, Size
from .runtime.engine import Engine
from .runtime.probe import batching_engine, observe
from .runtime.runner import Runner
from .runtime.samples import Samples
from .settings import SETTINGS
from .subgraphs.structure import FlatStructure

COMPRESSING = "retention params macs max_error speedup plan quantize method sparsity keep layer round_to"
STORED = 16  # times the memory cap: the most of the original's outputs that wait on disk, unless --samples asks


def check_options(options: Options) -> None:
    plain = Options.of({})
    for name in COMPRESSING.split():
        if getattr(options, name) != getattr(plain, name):
            raise UsageError(f"--compare makes no model, so it takes no --{name.replace('_', '-')}")


def compare(source: ModelSource, options: Options, engine: Engine, other: ModelSource) -> Report:
    started, loaded, rival = perf_counter(), load(source), load(other)
    if found := list(differences(loaded.net, rival.net)):
        raise ModelError(f"the other model has another interface: {'; '.join(found)}")
    model = analyse(loaded.net, engine, replace(options, moves=["narrow"]), loaded.folder)  # which rewrites nothing
    first, second, feed = model.structure, _observed(model, rival, engine), model.feeds[0]
    flat = [_opened(side, engine, options) for side in (model, replace(model, structure=second))]
    if flat[0]:  # a branch is taken by a whole batch
        model = replace(model, runner=replace(model.runner, engine=engine, stacks=False))
        pairing = pair_outputs(first, second, flat[0], engine, feed)
    else:
        pairing = pair_up(first, second, model.parts, engine, feed)
    if not pairing.parts:
        raise ModelError(
            "the outputs hold no scores or other floats, and the two models reach their decisions in different ways, "
            "so no error can be measured; export both with their scores"
        )
    timer, data = Timer(engine, loaded, timed_feed(model), 1), _samples(model, options)
    paired = replace(model, runner=_runner(model, second, pairing, engine), parts=pairing.parts, second_stage=None)
    evaluator = convene(paired, timer, pairing.net, data, options, {})
    verdict = evaluator.verdict(pairing.other)
    if options.max_drop and verdict.refusal:
        raise GateError(verdict.refusal.reason)

    before, after = (Size(census.params(side), census.macs(side)) for side in (flat[0] or first, flat[1] or second))
    report = build.blank(loaded, options, before, replace(before))
    report.other, report.after, after.bytes = Other(*build.identity(rival)), after, rival.bytes
    build.add_verdict(report, evaluator.task, verdict, replace(data, validation=Samples([])), model.real)
    build.add_figures(report, evaluator.judge, pairing.other, model.real)
    report.remarks = _remarks(pairing, len(model.real or ()), data)
    (before.latency_ms, after.latency_ms), ratio = timer.latencies(Timer(engine, rival, feed, 1).original)
    report.latency_ratio, report.seconds = list(ratio), perf_counter() - started
    return report


def _opened(model: Analysis, engine: Engine, options: Options) -> FlatStructure | None:
    """With the layers inside subgraphs, where they can be reached."""
    try:
        return flat.opened.structure if (flat := open_scopes(model, engine, options)) and flat.opened else None
    except ModelError:
        return None


def _observed(model: Analysis, rival: Loaded, engine: Engine) -> Structure:
    """The other model, run on the sample that the first was."""
    try:
        seen, _ = observe(engine, rival.net, model.inputs, model.feeds[0])
    except ModelError as error:
        raise ModelError(f"the other model fails where the first runs: {error}") from error
    for name in rival.net.outputs:
        old, new = (list(side.shape.get(name, ())) for side in (model.structure.seen, seen))
        if old != new and not any(node.op in COUNTING for node in rival.net.upstream([name])):
            raise ModelError(f"the other model has another interface: its output '{name}' has shape {new}, not {old}")
    return Structure(rival.net, seen)


def _runner(model: Analysis, second: Structure, pairing: Pairing, engine: Engine) -> Runner:
    """Samples go singly unless both models stack them alike. Dynamic quantisation scales by the whole batch."""
    runner, feed = model.runner, model.feeds[0]
    if runner.stacks and not any("DynamicQuantize" in node.op for node in second.net.nodes.values()):
        ends = [node.inputs[0] for part in pairing.parts if (node := pairing.other.source(part.name))]
        if batching_engine(engine, second, ends, feed) == runner.engine:
            computed = second.seen.shape.keys() & second.net.producer.keys() - second.net.derived.keys()
            return replace(runner, elements=[*runner.elements, *(prod(second.seen.shape[name]) for name in computed)])
    return replace(runner, engine=engine, stacks=False)


def _samples(model: Analysis, options: Options) -> Calibration:
    """As for the gate, synthetic families have a say where the real samples are few. `validation` names the task."""
    structure, names, real = model.structure, [part.name for part in model.parts], model.real or Samples([])
    size = 4 * sum(prod(structure.seen.shape.get(name, ())) for name in names or structure.net.outputs)
    most = max(8, SETTINGS.memory // max(size, 1))
    maker = Synthesiser(structure, model.runner, model.inputs, None, options.seed)
    distinct = real[np.unique(originals(real))] if options.max_drop else real  # copies would narrow the interval
    test = distinct[: options.samples or STORED * most]
    data = Calibration(Samples([]), test[: min(most, 256)], test, tabular=maker.is_tabular, real=len(test))
    data.copies = len(real) - len(distinct)
    if len(test) < min(SETTINGS.least_test, most):
        infer_levels(maker, names)
        count = min(most, (None if test else options.samples) or SETTINGS.least_test)
        data.guesses, data.families = maker.guesses, maker.families(count, "checking")
        data.validation = test if len(test) >= SETTINGS.trial_samples else maker.draw(count, "choosing")
    return data


def _remarks(pairing: Pairing, real: int, data: Calibration) -> list[str]:
    found = [
        f"the output '{name}' is not judged, as the models decide it in different ways" for name in pairing.unjudged
    ]
    if any(part.squashed for part in pairing.parts):
        found.append("the error is that of the probabilities, as the two graphs end differently")
    if data.copies:
        found.append(f"{data.copies:,} of the samples are copies of others, and were left out")
    if len(data.test) + data.copies < real:
        found.append(f"the outputs are so large that {len(data.test):,} samples were judged; --samples sets how many")
    return found
