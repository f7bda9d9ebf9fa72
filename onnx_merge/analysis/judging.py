"""Splits the samples, and sets up their judges."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from math import prod

from ..arrays import Array, Feed
from ..costs.timer import Timer
from ..data.calibration import Calibration, calibrate, for_lossless
from ..data.copies import without_copies
from ..data.synthetic.synthesis import Synthesiser
from ..errors import ModelError
from ..graph.core.net import Net
from ..options import Options
from ..quality.evaluator import Evaluator
from ..quality.folded import FoldedJury, pair_outputs
from ..quality.judge import Reference
from ..quality.labels import Labels, match
from ..quality.parts import Part
from ..quality.score import Custom, Measured, Scorer, check_count
from ..runtime.samples import Samples
from ..settings import EFFORTS
from ..subgraphs.joining import Joiner
from .balancing import Balancer
from .model import Analysis


def gather(model: Analysis, timer: Timer, options: Options, lossy: bool) -> tuple[Calibration, Evaluator]:
    """The samples that the model's layers are fitted to, and the judges of the result."""
    structure, runner, parts = model.structure, model.runner, model.parts
    vectors = [part for part in parts if part.cells == 1 and prod(structure.seen.shape[part.name]) > 1]
    scores = [part.name for part in vectors if part.link == "Softmax" or part.raw]
    maker = Synthesiser(structure, runner, model.inputs, scores[0] if len(scores) == 1 else None, options.seed)
    if not model.opened:
        data, shares = _samples(maker, model, model, structure.net, options, lossy)
        return data, convene(model, timer, structure.net, data, options, shares)
    whole, flat = model.opened.whole, model.opened.structure.flat
    joiner = Joiner(model.opened.routes, flat.input)
    ends = pair_outputs(whole.structure, whole.structure, model.opened.structure, whole.runner.engine, whole.feeds[0])
    if lossy and not ends.parts:
        raise ModelError("the model has no float output to judge them by")
    judged = replace(whole, parts=ends.parts)
    data, shares = _samples(maker, model, judged, ends.net, options, lossy, joiner.adapt)
    flat_data = replace(data, families=data.families[:1], guide=None, probes=None)
    inner = Evaluator(runner, flat.net, parts, flat_data, Options(task=options.task), None)
    outer = convene(judged, timer, ends.net, joiner.own(data), options, shares)
    borrowed = [
        Reference(whole.runner.engine, ends.net, [p.name for p in ends.parts], whole.runner.batches(x))
        for x in joiner.borrowed(data)
    ]
    return data, FoldedJury(inner, outer, model.opened.structure, ends.net, borrowed, options.max_error)


def _samples(
    maker: Synthesiser,
    model: Analysis,
    judged: Analysis,
    net: Net,
    options: Options,
    lossy: bool,
    adapt: Callable[[Calibration], None] = lambda _: None,
) -> tuple[Calibration, dict[Part, Array]]:
    """The samples of a run, and the shares of the classes where they were counted.

    `net` computes the parts of the `judged` model from the real samples, which `adapt` turns into the `model`'s.
    """
    if not lossy:
        adapt(data := for_lossless(maker, model.real))
        return data, {}
    real, frequent = without_copies(model.real) if model.real else (Samples([]), Samples([]))
    balancer = Balancer(judged.runner, net, judged.parts, real + frequent, maker.is_tabular, options)

    def complete(data: Calibration) -> None:
        data.remarks = balancer.remarks(data.test)
        data.copies = len(model.real or ()) - data.real
        if data.copies:
            data.remarks.append(f"{data.copies:,} of the samples are copies of others, and were left out")
        balancer.top_up(data)
        adapt(data)

    count = EFFORTS[options.effort].samples(model.runner.cost, model.costs["params"].whole)
    names = [part.name for part in model.parts]
    data = calibrate(maker, balancer.stratified(real) + frequent, names, count, options, complete)
    return data, balancer.shares


def convene(
    model: Analysis, timer: Timer, net: Net, data: Calibration, options: Options, shares: Mapping[Part, Array]
) -> Evaluator:
    """With the user's score, if there is one. `net` is the original, and computes the model's parts."""
    runner, labels = model.runner, None
    scorer: Scorer | None = None
    if model.real and model.real.labels is not None:
        labels = match(runner, net, model.parts, model.real, options.task == "classification")
    if options.score:
        scorer = Custom(options.score, timer.open, net)
    elif labels or options.max_drop:
        _check_count(data, labels, options.max_drop)
        if labels:
            scorer = Measured(runner, net, labels, data.validation, data.test, bool(options.max_drop))
    return Evaluator(runner, net, model.parts, data, options, scorer, shares, model.second_stage)


def _check_count(data: Calibration, labels: Labels | None, limit: float | None) -> None:
    """Copies do not count, nor do samples that lack a label."""
    tested, given = len(data.test), data.real
    if labels and (labelled := sum(item in labels.of for item in data.test.items)) < tested:
        check_count(labelled, min(len(labels.of), given), "labelled samples", limit)
    elif data.copies:
        check_count(tested, given, f"distinct samples (the other {data.copies:,} are copies)", limit)
    else:
        check_count(tested, given, "samples", limit)


def timed_feed(model: Analysis) -> Feed:
    """One sample, repeated to fill any `--input-shape`."""
    feed = dict(model.feeds[0])
    shapes = {spec.name: spec.shape for spec in model.inputs if spec.shape}
    for spec in model.inputs:  # a mask follows the ids that it goes with
        x = feed[spec.name]
        alike = [
            shape for name, shape in shapes.items() if model.feeds[0][name].shape == x.shape and spec.accepts(shape)
        ]
        for axis, size in enumerate(spec.shape or next(iter(alike), ())):
            feed[spec.name] = feed[spec.name].take(range(size), axis, mode="wrap") if x.size else x
    return feed
