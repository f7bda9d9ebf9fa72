"""Runs a model once, to find its groups, the parts of its outputs, and how to batch it."""

from dataclasses import dataclass
from math import prod

import numpy as np

from .arrays import Feed
from .data import shapes
from .errors import DataError, ModelError
from .graph import cost
from .graph.export import export
from .graph.groups import Structure
from .graph.inputs import Input
from .graph.net import Net
from .graph.observed import Observed
from .methods.cost import Cost
from .progress import announce
from .quality.parts import Part, find_parts
from .runtime.engine import Engine, RunError
from .runtime.probe import batching_engine, observe, unlike_sizes
from .runtime.runner import Runner
from .runtime.samples import Samples
from .settings import Effort


@dataclass(frozen=True)
class Analysis:
    structure: Structure
    runner: Runner
    inputs: list[Input]
    parts: list[Part]
    costs: dict[str, Cost]
    feeds: list[Feed]  # the input that the structure was observed on, and others of unlike sizes


def analyse(net: Net, engine: Engine, inputs: list[Input], real: Samples | None, seed: int) -> Analysis:
    announce("Analysing the graph")
    feed, seen, other = _observe(engine, net, inputs, real, np.random.default_rng(seed))
    structure, stacking = Structure(net, seen), None
    if (parts := find_parts(structure)) and all(spec.batched and feed[spec.name].shape[0] == 1 for spec in inputs):
        varied = {name: np.flip(x, -1).copy() if x.dtype.kind == "f" and x.ndim > 1 else x for name, x in feed.items()}
        stacking = batching_engine(engine, structure, [part.name for part in parts], [feed, varied])
    costs = {"params": cost.params(structure, export(net).params), "macs": cost.macs(structure)}
    sizes = [prod(seen.shape[n]) for n in (*feed, *net.producer) if n in seen.shape and not net.constant(n)]
    work = Effort.cost(costs["macs"].whole, sum(sizes), 0 if stacking else len(net.nodes))
    runner = Runner(stacking or engine, feed, stacking is not None, sizes, seen.dynamic, work)
    return Analysis(
        structure, runner, inputs, parts, costs, [feed, *filter(None, [other]), *unlike_sizes(inputs, feed)]
    )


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
