"""Reads the data, and traces the model on it."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..arrays import Feed
from ..costs import counts as cost
from ..costs.pricing import Cost
from ..data.readers import positions
from ..data.readers.read import read
from ..data.synthetic import shapes
from ..data.tokens import is_derived
from ..errors import DataError, ModelError
from ..graph.core.export import export
from ..graph.core.inputs import Input, describe
from ..graph.core.net import Net
from ..graph.rewrites import recurrence
from ..graph.rewrites.canonical import canonicalise
from ..graph.shapes.observed import Observed
from ..graph.shapes.selection import selecting, selection_depths
from ..graph.units.groups import Structure
from ..graph.units.student import Action
from ..options import Options
from ..passes.lossless.unread import drop_unread
from ..passes.quantize.prepare import LEAST_OPSET
from ..progress import announce
from ..quality.parts import Part, find_parts
from ..quality.second_stage import SecondStage, find_second_stage
from ..runtime.engine import Engine, RunError
from ..runtime.probe import batching_engine, observe, safe_feeds, unlike_sizes
from ..runtime.runner import Runner
from ..runtime.samples import Samples
from ..settings import Effort
from ..subgraphs.flatten import Flat
from ..subgraphs.routes import Routes, is_switch
from ..subgraphs.structure import FlatStructure
from ..subgraphs.tree import Tree, opens


@dataclass(frozen=True)
class Analysis:
    structure: Structure
    runner: Runner
    inputs: list[Input]
    parts: list[Part]
    costs: dict[str, Cost]
    done: list[Action]  # exact rewrites ahead of the trace
    real: Samples | None  # the user's
    feeds: list[Feed]  # the input that the structure was observed on, and others of unlike sizes
    opened: Opened | None = None  # where the structure is that of a flat net
    second_stage: SecondStage | None = None


@dataclass(frozen=True)
class Opened:
    whole: Analysis  # of the model itself
    structure: FlatStructure
    routes: Routes


def analyse(net: Net, engine: Engine, options: Options, folder: Path | None = None, exact: bool = False) -> Analysis:
    """`folder` is the model's. An `exact` run measures no loss, so it may also edit layers behind a selection."""
    inputs = describe(net.inputs, options.input_shape, options.input_range)
    inputs = positions.numbered(inputs, folder, options.tokenizer)
    selections = math.inf if exact else 0
    real = None
    rng = np.random.default_rng(options.seed)
    if options.data is not None:
        announce("Reading the data")
        real = read(options.reading, inputs, rng, folder)
        real.digest  # noqa: B018 (reads every sample once, so that a bad one is found before the work starts)
    announce("Analysing the graph")
    feed, seen, other = _observe(engine, net, inputs, real, rng)
    while plain := canonicalise(net, seen):
        seen, other = observe(engine, net := plain, inputs, feed)
    structure, done = Structure(net, seen, selections), []
    macs = cost.macs(structure).whole
    if "tokens" in options.moves and (unread := drop_unread(structure)):
        net, done = unread[0], [Action("tokens", "after the last attention", unread[1])]
        seen, other = observe(engine, net, inputs, feed)
        structure = Structure(net, seen, selections)
    if apart := recurrence.parted(net):
        seen, other = observe(engine, net := apart, inputs, feed)
        structure = Structure(net, seen, selections)
    parts = find_parts(structure)
    costs = {"params": cost.params(structure, export(net).params), "macs": cost.macs(structure)}
    runner = _runner(engine, structure, inputs, parts, feed, costs["macs"].whole)
    costs["macs"].whole = macs
    feeds = [feed, *filter(None, [other]), *safe_feeds(engine, net, unlike_sizes(inputs, feed))]
    second_stage = find_second_stage(structure, parts)
    return Analysis(structure, runner, inputs, parts, costs, done, real, feeds, second_stage=second_stage)


def open_scopes(model: Analysis, engine: Engine, options: Options) -> Analysis | None:
    """The analysis of a flat net that shows the layers inside the model's subgraphs, if it has any."""
    net = model.structure.net
    if not any(opens(net, node.proto) for node in net.nodes.values()):
        return None
    if model.structure.selected:
        raise ModelError("the model selects the rows that its later layers work on")
    if options.quantize and net.opset < LEAST_OPSET:
        raise ModelError(f"--quantize reaches them from opset {LEAST_OPSET}")
    announce("Following the branches")
    routes = Routes(tree := Tree(net), engine, model.inputs, model.feeds[0], model.real)
    flat, found = Flat(tree, [route.counts for route in routes.found]), list(enumerate(routes.found))
    feed = {flat.input(name, at): x for at, route in found for name, x in route.example.items()}
    inputs = [replace(spec, name=flat.input(spec.name, at)) for at, _ in found for spec in model.inputs]
    seen = observe(engine, flat.net, inputs, feed)[0]
    while plain := canonicalise(flat.net, seen):
        flat.net, seen = plain, observe(engine, plain, inputs, feed)[0]
    if apart := recurrence.parted(flat.net):
        flat.net, seen = apart, observe(engine, apart, inputs, feed)[0]
    structure = FlatStructure(flat, seen, [route.share for _, route in found])
    if not structure.gains:
        return None
    costs = {"params": cost.params(structure, export(net).params), "macs": cost.macs(structure)}
    parts, macs = find_parts(structure), costs["macs"]
    runner = _runner(engine, structure, inputs, parts, feed, macs.whole)
    macs.sizes *= structure.runs(macs.keys)
    macs.whole = macs(macs.full)
    feeds = []
    for _, route in found:
        feeds += [route.example, *safe_feeds(engine, net, unlike_sizes(model.inputs, route.example))]
    # Synthetic samples repeat a route's switches, and the masks and caches that have lost their names.
    fixed = {
        flat.input(s.name, at) for at, _ in found for s in model.inputs if found[1:] and is_derived(s, model.inputs)
    }
    fixed |= {name for name in feed.keys() & structure.steering if is_switch(feed[name])}
    drawn = [spec for spec in inputs if spec.name not in fixed]
    whole = replace(model, feeds=feeds + model.feeds[1:], runner=replace(model.runner, engine=engine, stacks=False))
    opened = Opened(whole, structure, routes)
    return Analysis(structure, runner, drawn, parts, costs, model.done, model.real, [feed], opened)


def _runner(
    engine: Engine, structure: Structure, inputs: list[Input], parts: list[Part], feed: Feed, macs: float
) -> Runner:
    net, seen, stacking = structure.net, structure.seen, None
    if (
        parts
        and not _packs_rows(structure, parts)
        and all(spec.batched and feed[spec.name].shape[0] == 1 for spec in inputs)
    ):
        stacking = batching_engine(engine, structure, [part.name for part in parts], feed)
    sizes = [math.prod(seen.shape[n]) for n in (*feed, *net.producer) if n in seen.shape and not net.constant(n)]
    work = Effort.cost(macs, sum(sizes), 0 if stacking else len(net.nodes))
    return Runner(stacking or engine, feed, stacking is not None, sizes, seen.dynamic, work)


def _packs_rows(structure: Structure, parts: list[Part]) -> bool:
    """Whether a part or a layer has selected rows, which could not be traced to their samples in a batch."""
    net = structure.net
    if structure.selected or not selection_depths(net).keys().isdisjoint(part.name for part in parts):
        return True
    packed = [layer.input for layer in structure.layers.values() if structure.seen.shape[layer.input][0] != 1]
    return not set(selecting(net)).isdisjoint(net.upstream(packed))


def _observe(
    engine: Engine, net: Net, inputs: list[Input], real: Samples | None, rng: np.random.Generator
) -> tuple[Feed, Observed, Feed | None]:
    failures = []
    for feed in [real[:1].feed()] if real else shapes.candidate_feeds(inputs, rng):
        try:
            return feed, *observe(engine, net, inputs, feed)
        except RunError as error:
            failures.append((feed, error))
    feed, cause = failures[0]
    if real:
        sizes = ", ".join(f"'{name}' {list(x.shape)}" for name, x in feed.items())
        raise DataError(f"the model does not run on the data ({sizes}): {cause}") from cause
    unknown = [spec for spec in inputs if None in spec.dims[1:]]
    hint = " ".join(f"--input-shape {spec.name}:{','.join(map(str, feed[spec.name].shape))}" for spec in unknown)
    remedy = f"pass --data, or the real sizes in the form {hint}" if unknown else "if it needs real inputs, pass --data"
    raise ModelError(f"the model does not run on synthetic inputs; {remedy}. {cause}") from cause
