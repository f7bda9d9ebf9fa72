"""The first steps of a run: read the data, bring the model into canonical form, and trace it.

Tracing finds all that the later steps need to know of the original: its groups of units, the values that it is judged
at, what it costs, and how to run it in batches.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from .arrays import Feed
from .costs import counts
from .costs.latency import Latency
from .costs.terms import Cost
from .data.readers import positions
from .data.readers.read import read
from .data.synthetic import shapes
from .errors import DataError, ModelError
from .graph.core.export import export
from .graph.core.inputs import Input, describe
from .graph.core.net import Net
from .graph.rewrites import recurrence
from .graph.rewrites.canonical import canonicalise
from .graph.shapes.observed import Observed
from .graph.shapes.selection import selecting, selection_depths
from .graph.units.groups import Structure
from .graph.units.student import Action
from .options import Options
from .passes.lossless.unread import drop_unread
from .progress import announce
from .quality.judges import JudgedNet
from .quality.parts import Part, find_parts
from .quality.second_stage import find_second_stage
from .runtime.engine import Engine, RunError
from .runtime.probe import batching_engine, observe
from .runtime.runner import Runner
from .runtime.samples import Samples
from .settings import Effort
from .subgraphs import ModelView


@dataclass(frozen=True)
class CanonicalModel:
    """A model in the form that the moves understand. It computes what the loaded one does."""

    view: ModelView  # the plain one
    rewrites: list[Action]  # those that save work, and so belong in the report
    loaded_macs: float  # before those rewrites


@dataclass(frozen=True)
class TracedModel:
    """All that is known of the original before any edit. The runner, parts and costs are the working net's."""

    view: ModelView
    runner: Runner
    parts: list[Part]
    costs: dict[str, Cost]  # "params" and "macs"
    latency: Latency
    rewrites: list[Action]  # exact ones, made ahead of the trace
    top_level: JudgedNet  # the model's own graph, whatever the view

    @property
    def structure(self) -> Structure:
        """The layers and groups of the working net."""
        return self.view.structure

    @property
    def working(self) -> JudgedNet:
        """The working net, as a judge runs it."""
        return JudgedNet(self.structure.net, self.runner, self.parts)

    @property
    def inputs(self) -> list[Input]:
        """The inputs of the working net that synthetic samples vary."""
        return self.view.drawn_inputs

    @property
    def feeds(self) -> list[Feed]:
        """The feeds that the working net was observed on."""
        return self.view.feeds

    @property
    def real(self) -> Samples | None:
        """The user's samples."""
        return self.view.real


def analyse(net: Net, engine: Engine, options: Options, folder: Path | None = None) -> TracedModel:
    """Canonicalise and trace a net, and leave its subgraphs whole."""
    return trace(canonical_form(net, engine, options, folder))


def canonical_form(
    net: Net, engine: Engine, options: Options, folder: Path | None = None, exact: bool = False
) -> CanonicalModel:
    """Read the user's data, run the net on one sample, and rewrite whatever hides a layer or computes in vain.

    `folder` is the model's, where its sidecar files lie. An `exact` run measures no loss, so it may also edit the
    layers behind a selection of rows.
    """
    inputs = describe(net.inputs, options.input_shape, options.input_range)
    inputs = positions.numbered(inputs, folder, options.tokenizer)
    rng = np.random.default_rng(options.seed)
    real = None
    if options.data is not None:
        announce("Reading the data")
        real = read(options.reading, inputs, rng, folder)
        real.digest  # noqa: B018 (reads every sample once, so that a bad one is found before the work starts)

    announce("Analysing the graph")
    feed, seen, other_feed = _first_run(engine, net, inputs, real, rng)
    while rewritten := canonicalise(net, seen):
        net = rewritten
        seen, other_feed = observe(engine, net, inputs, feed)
    selections = math.inf if exact else 0
    structure = Structure(net, seen, selections)
    loaded_macs = counts.macs(structure).whole

    rewrites = []
    shortened = drop_unread(structure) if "tokens" in options.moves else None
    if shortened:
        net, detail = shortened
        rewrites.append(Action("tokens", "after the last attention", detail))
        seen, other_feed = observe(engine, net, inputs, feed)
        structure = Structure(net, seen, selections)
    parted = recurrence.parted(net)
    if parted:
        seen, other_feed = observe(engine, parted, inputs, feed)
        structure = Structure(parted, seen, selections)

    feeds = [feed, other_feed] if other_feed else [feed]
    return CanonicalModel(ModelView(structure, engine, inputs, feeds, real), rewrites, loaded_macs)


def trace(canonical: CanonicalModel) -> TracedModel:
    """Trace the top-level graph of a model."""
    view = canonical.view
    parts, costs, runner = _trace_working_net(view)
    costs["macs"].whole = canonical.loaded_macs  # budgets are shares of the model as it came
    top_level = JudgedNet(view.model.net, runner, parts, find_second_stage(view.model, parts))
    return TracedModel(view, runner, parts, costs, Latency(view.structure), canonical.rewrites, top_level)


def seen_through(model: TracedModel, view: ModelView) -> TracedModel:
    """Return a traced model as another view shows it. A working net is traced only once."""
    if view.structure is model.structure:
        return replace(model, view=view)
    with view.may_fall_back():
        parts, costs, runner = _trace_working_net(view)
    return replace(
        model, view=view, runner=runner, parts=parts, costs=costs, latency=Latency(view.structure, view.runs)
    )


def _trace_working_net(view: ModelView) -> tuple[list[Part], dict[str, Cost], Runner]:
    """Return where the working net is judged, what the model costs at any widths, and a runner for the working net."""
    structure = view.structure
    parts = find_parts(structure)
    params = counts.params(structure, export(view.model.net).params)
    macs = counts.macs(structure)
    runner = _runner(view, parts, macs.whole)  # which runs each node once
    macs.sizes *= view.runs(macs.keys)
    macs.whole = macs(macs.full)
    return parts, {"params": params, "macs": macs}, runner


def _runner(view: ModelView, parts: list[Part], macs: float) -> Runner:
    """Return a runner for the working net, which stacks samples into batches if their results stay the same."""
    structure = view.structure
    net = structure.net
    seen = structure.seen
    feed = view.feeds[0]

    stacking = None
    is_one_sample = all(spec.batched and feed[spec.name].shape[0] == 1 for spec in view.inputs)
    if parts and is_one_sample and not _packs_rows(structure, parts):
        stacking = batching_engine(view.engine, structure, [part.name for part in parts], feed)

    computed = [name for name in (*feed, *net.producer) if name in seen.shape and not net.constant(name)]
    sizes = [math.prod(seen.shape[name]) for name in computed]
    nodes_per_sample = 0 if stacking else len(net.nodes)  # a batch starts each node once for all its samples
    work = Effort.cost(macs, sum(sizes), nodes_per_sample)
    return Runner(stacking or view.engine, feed, stacking is not None, sizes, seen.dynamic, work)


def _packs_rows(structure: Structure, parts: list[Part]) -> bool:
    """Whether a part or a layer has selected rows, which could not be traced to their samples in a batch."""
    net = structure.net
    if structure.selected or not selection_depths(net).keys().isdisjoint(part.name for part in parts):
        return True
    packed = [layer.input for layer in structure.layers.values() if structure.seen.shape[layer.input][0] != 1]
    return not set(selecting(net)).isdisjoint(net.upstream(packed))


def _first_run(
    engine: Engine, net: Net, inputs: list[Input], real: Samples | None, rng: np.random.Generator
) -> tuple[Feed, Observed, Feed | None]:
    """Observe the net on the first real sample or, without any, on the first made-up feed that it accepts.

    Returns that feed, what was seen, and any feed of another size that the net also accepted.
    """
    candidates = [real[:1].feed()] if real else shapes.candidate_feeds(inputs, rng)
    failures = []
    for feed in candidates:
        try:
            return feed, *observe(engine, net, inputs, feed)
        except RunError as error:
            failures.append((feed, error))

    feed, cause = failures[0]
    if real:
        sizes = ", ".join(f"'{name}' {list(x.shape)}" for name, x in feed.items())
        raise DataError(f"the model does not run on the data ({sizes}): {cause}") from cause
    unsized = [spec for spec in inputs if None in spec.dims[1:]]
    if unsized:
        hint = " ".join(f"--input-shape {spec.name}:{','.join(map(str, feed[spec.name].shape))}" for spec in unsized)
        remedy = f"pass --data, or the real sizes in the form {hint}"
    else:
        remedy = "if it needs real inputs, pass --data"
    raise ModelError(f"the model does not run on synthetic inputs; {remedy}. {cause}") from cause
