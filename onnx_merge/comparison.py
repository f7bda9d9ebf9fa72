"""Reports on any model against another with the same interface. Nothing is fitted, so every sample is judged."""

from dataclasses import replace
from math import prod
from time import perf_counter

import numpy as np

from .costs import census
from .costs.timer import Timer, timed_feed
from .data.calibration import Calibration, samples_in_memory
from .data.copies import originals
from .data.synthetic.levels import infer_levels
from .data.synthetic.synthesis import Synthesiser
from .errors import GateError, ModelError, UsageError
from .graph.core.interface import differences
from .graph.core.net import Net
from .graph.units.groups import Structure
from .io.load import ModelSource, load
from .options import Options
from .quality.evaluator import Evaluator
from .quality.judges import JudgedNet, pair_models
from .quality.pairing import Pairing
from .quality.preparation import judges_and_scorer, loss_limits
from .quality.verify import COUNTING
from .report import build
from .report.document import Report
from .report.model import Other, Size
from .runtime.engine import Engine
from .runtime.probe import batching_engine, observe
from .runtime.runner import Runner
from .runtime.samples import Samples
from .settings import SETTINGS
from .subgraphs import ModelView, make_view
from .tracing import TracedModel, analyse

COMPRESSING_OPTIONS = (
    "retention",
    "params",
    "macs",
    "max_error",
    "speedup",
    "plan",
    "quantize",
    "method",
    "sparsity",
    "keep",
    "layer",
    "round_to",
)
STORED = 16  # times the memory cap: the most of the original's outputs that wait on disk, unless --samples asks
TASK_SAMPLES = 256  # enough to tell what the outputs mean


def check_options(options: Options) -> None:
    """Refuse the options that only make sense where a model is made."""
    defaults = Options.of({})
    for name in COMPRESSING_OPTIONS:
        if getattr(options, name) != getattr(defaults, name):
            raise UsageError(f"--compare makes no model, so it takes no --{name.replace('_', '-')}")


def compare(source: ModelSource, options: Options, engine: Engine, other: ModelSource) -> Report:
    """Report the size, speed and error of the `other` model against the first. Raises if it is over `--max-drop`."""
    started = perf_counter()
    loaded = load(source)
    other_loaded = load(other)
    mismatches = list(differences(loaded.net, other_loaded.net))
    if mismatches:
        raise ModelError(f"the other model has another interface: {'; '.join(mismatches)}")

    model = analyse(loaded.net, engine, replace(options, moves=["narrow"]), loaded.folder)  # which drops no tokens
    feed = model.feeds[0]
    other_structure = _observe_other(model, other_loaded.net, engine)
    view = make_view(model.view, editing=False)
    other_view = make_view(ModelView(other_structure, engine, model.inputs, model.feeds, model.real), editing=False)
    model = replace(model, runner=view.model_runner(model.runner))
    pairing = pair_models(view, model.parts, other_structure, feed)
    if not pairing.parts:
        raise ModelError(
            "the outputs hold no scores or other floats, and the two models reach their decisions in different ways, "
            "so no error can be measured; export both with their scores"
        )

    timer = Timer(engine, loaded, timed_feed(model.inputs, feed), 1)
    data = _samples(model, options)
    original = JudgedNet(pairing.net, _shared_runner(model.runner, other_structure, pairing, engine), pairing.parts)
    judges, scorer = judges_and_scorer(original, data, model.real, timer, options)
    # The plain view, since the other model is whole already and has nothing to fold.
    verdict = Evaluator(model.view, judges, judges, loss_limits(options), scorer).verdict(pairing.other)
    if options.max_drop and verdict.refusal:
        raise GateError(verdict.refusal.reason)

    before = Size(census.params(view), census.macs(view))
    after = Size(census.params(other_view), census.macs(other_view), other_loaded.bytes)
    report = build.blank(loaded, options, before, replace(before))
    report.other = Other(*build.identity(other_loaded))
    report.after = after
    build.add_verdict(report, judges.task, verdict, replace(data, validation=Samples([])), model.real)
    build.add_figures(report, judges.test, pairing.other, model.real)
    report.remarks = _remarks(pairing, len(model.real or ()), data)
    latencies, ratios = timer.latencies(Timer(engine, other_loaded, feed, 1).original)
    before.latency_ms, after.latency_ms = latencies
    report.latency_ratio = list(ratios)
    report.seconds = perf_counter() - started
    return report


def _observe_other(model: TracedModel, other: Net, engine: Engine) -> Structure:
    """Run the other net on the sample that the first was observed on, check its outputs' shapes, and trace it."""
    try:
        seen, _ = observe(engine, other, model.inputs, model.feeds[0])
    except ModelError as error:
        raise ModelError(f"the other model fails where the first runs: {error}") from error
    for name in other.outputs:
        old = list(model.structure.seen.shape.get(name, ()))
        new = list(seen.shape.get(name, ()))
        if old != new and not any(node.op in COUNTING for node in other.upstream([name])):
            raise ModelError(f"the other model has another interface: its output '{name}' has shape {new}, not {old}")
    return Structure(other, seen)


def _shared_runner(runner: Runner, other: Structure, pairing: Pairing, engine: Engine) -> Runner:
    """Adapt the first model's runner to both. Samples go singly unless both models stack them alike."""
    singly = replace(runner, engine=engine, can_batch=False)
    scales_by_batch = any("DynamicQuantize" in node.op for node in other.net.nodes.values())
    if not runner.can_batch or scales_by_batch:
        return singly
    part_nodes = [pairing.other.source(part.name) for part in pairing.parts]
    compared = [node.inputs[0] for node in part_nodes if node]
    if batching_engine(engine, other, compared, runner.example) != runner.engine:
        return singly
    computed = other.seen.shape.keys() & (other.net.producer.keys() - other.net.derived.keys())
    return replace(runner, elements=[*runner.elements, *(prod(other.seen.shape[name]) for name in computed)])


def _samples(model: TracedModel, options: Options) -> Calibration:
    """Return the samples to judge on. As for the gate, synthetic families have a say where the real ones are few.

    The validation samples serve only to identify the task.
    """
    structure = model.structure
    names = [part.name for part in model.parts]
    real = model.real or Samples([])
    room = samples_in_memory(structure.seen.shape.get(name, ()) for name in names or structure.net.outputs)
    synthesiser = Synthesiser(structure, model.runner, model.inputs, None, options.seed)

    distinct = real[np.unique(originals(real))] if options.max_drop else real  # copies would narrow the interval
    test = distinct[: options.samples or STORED * room]
    validation = test[: min(room, TASK_SAMPLES)]
    data = Calibration(Samples([]), validation, test, tabular=synthesiser.is_tabular, real=len(test))
    data.copies = len(real) - len(distinct)
    if len(test) >= min(SETTINGS.least_test, room):
        return data

    infer_levels(synthesiser, names)
    wanted = options.samples if options.samples and not test else SETTINGS.least_test
    count = min(room, wanted)
    data.guesses = synthesiser.guesses
    data.families = synthesiser.families(count, "checking")
    data.validation = test if len(test) >= SETTINGS.trial_samples else synthesiser.draw(count, "choosing")
    return data


def _remarks(pairing: Pairing, real_count: int, data: Calibration) -> list[str]:
    """Say what the comparison left out, or measured in an unusual way."""
    remarks = [
        f"the output '{name}' is not judged, as the models decide it in different ways" for name in pairing.unjudged
    ]
    if any(part.squashed for part in pairing.parts):
        remarks.append("the error is that of the probabilities, as the two graphs end differently")
    if data.copies:
        remarks.append(f"{data.copies:,} of the samples are copies of others, and were left out")
    if len(data.test) + data.copies < real_count:
        remarks.append(f"the outputs are so large that {len(data.test):,} samples were judged; --samples sets how many")
    return remarks
