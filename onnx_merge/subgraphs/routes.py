"""Finds the routes that inputs take through a model's branches. A route is the set of scopes that one input runs."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

import numpy as np
from onnx import numpy_helper

from ..arrays import Array, Feed
from ..graph.core.inputs import Input
from ..graph.core.protos import nested
from ..runtime.engine import Engine, RunError
from ..runtime.resizing import other_sizes, resized, unlike_sizes
from ..runtime.samples import Samples
from .tree import COUNTS, ScopeTree

MOST_ROUTES = 8  # since each adds a copy of the model to the flat net
MOST_ROUTED = 2048  # real samples that are run to find the routes and their shares

# The search for inputs that run the remaining scopes:
MOST_TRIES = 256
MOST_NUMBERS = 16  # that a switch is set to
NUMBER_LIMIT = 2**18  # over any sample rate; as a trip count, a larger number would run too long
MOST_SIZE = 64  # that an axis is set to
MOST_FLIPS_PER_SIZE = 4
VALUE_CHANGES: tuple[Callable[[Array], Array], ...] = (
    np.negative,
    np.zeros_like,
    np.abs,
    lambda x: -np.abs(x),
    lambda x: 16 * x,
    lambda x: -16 * x,
)


@dataclass(frozen=True)
class Route:
    """One way through the model's branches."""

    example: Feed
    counts: Array  # how often each scope runs on the example
    share: float  # of the user's samples, which may be 0; without any samples, 1 for every route


def is_switch(x: Array) -> bool:
    """Whether an input is a lone flag or whole number, such as a sample rate or a trip count."""
    return x.size == 1 and x.ndim < 2 and x.dtype.kind in "biu"


class Routes:
    """The routes that were `found`, the commonest first. Together they run every scope that an input was found for."""

    def __init__(self, tree: ScopeTree, engine: Engine, inputs: list[Input], feed: Feed, real: Samples | None) -> None:
        """Routes come from the `real` samples or else from the `feed`, and then from changes to those."""
        net = tree.counting_net()
        self._session = engine.part(net, net.upstream([COUNTS]), feed, [COUNTS], optimise=False)
        self._counts_of_item = cache(lambda item: self._counts(Samples([item]).feed()))
        self._examples: list[Feed] = []  # also those of the routes that another has absorbed
        self.found: list[Route] = []
        if real:
            self._add_routes_of(real[:MOST_ROUTED])
        else:
            self._add(Route(feed, self._counts(feed), 1))
        self._search(inputs, _compared_numbers(tree), share=0.0 if real else 1.0)

    def taking(self, number: int, samples: Samples) -> Samples:
        """Return those of the model's `samples` that run nothing beyond one route."""
        beyond = self.found[number].counts == 0
        return Samples(item for item in samples.items if not self._counts_of_item(item)[beyond].any())

    def _counts(self, feed: Feed) -> Array:
        return self._session.run(feed)[COUNTS]

    def _runs_new_scope(self, counts: Array) -> bool:
        is_new = counts > 0
        for route in self.found:
            is_new &= route.counts == 0
        return bool(is_new.any())

    def _add(self, route: Route) -> None:
        """A route with a share absorbs those that run no scope beyond it, such as one that skips its loop."""
        kept = []
        absorbed_shares = []
        for other in self.found:
            if route.share and not other.counts[route.counts == 0].any():
                absorbed_shares.append(other.share)
            else:
                kept.append(other)
        self.found = [*kept, replace(route, share=route.share + sum(absorbed_shares))]
        self._examples.append(route.example)

    def _add_routes_of(self, real: Samples) -> None:
        """The example of each route is the sample whose loops run longest."""
        counts = np.array([self._counts_of_item(item) for item in real.items])  # [samples, scopes]
        for scopes_run, sample_count in Counter(tuple(row > 0) for row in counts).most_common():
            is_on_route = ((counts > 0) == scopes_run).all(1)
            longest = int(np.where(is_on_route, counts.sum(1), 0).argmax())
            if self._runs_new_scope(counts[longest]) and len(self.found) < MOST_ROUTES:
                self._add(Route(real[[longest]].feed(), counts[longest], sample_count / len(real)))
        self.found.sort(key=lambda route: -route.share)

    def _search(self, inputs: list[Input], numbers: list[int], share: float) -> None:
        """Change each example, those found on the way too, until no scope is left. New routes get this `share`."""
        every_scope = np.ones_like(self.found[0].counts)
        feeds = (feed for example in self._examples for feed in _changed_feeds(inputs, numbers, example))
        for feed in islice(feeds, MOST_TRIES):
            if len(self.found) == MOST_ROUTES or not self._runs_new_scope(every_scope):
                return
            with suppress(RunError):
                counts = self._counts(feed)
                if self._runs_new_scope(counts):
                    self._add(Route(feed, counts, share))


def _compared_numbers(tree: ScopeTree) -> list[int]:
    """Return whole numbers to try for a switch or a size: those that the model compares with, and their neighbours."""
    nodes = list(nested(tree.top.graph.node))
    comparisons = [node for node in nodes if node.op_type.startswith(("Equal", "Less", "Greater"))]
    compared = {name for node in comparisons for name in node.input}
    values = [weight.read() for name, weight in tree.weights.items() if name in compared and weight.size == 1]
    for node in nodes:
        if node.op_type == "Constant" and node.output[0] in compared:
            literal = node.attribute[0]
            values.append(numpy_helper.to_array(literal.t) if literal.HasField("t") else np.array(literal.i))
    whole = [int(x.item()) for x in values if x.size == 1 and x.dtype.kind in "iu"]
    candidates = [0, 1, 2, *(number + step for step in (0, 1, -1) for number in whole)]
    usable = [number for number in dict.fromkeys(candidates) if 0 <= number < NUMBER_LIMIT]
    return usable[:MOST_NUMBERS]


def _changed_feeds(inputs: list[Input], numbers: list[int], feed: Feed) -> Iterator[Feed]:
    """Yield the feed with other switches, then with other values, then at other sizes with any switches."""
    flips = list(_flipped_switches(feed, numbers))
    for flip in flips:
        yield feed | flip
    for change in VALUE_CHANGES:
        for name, x in feed.items():
            if x.dtype.kind == "f":
                yield feed | {name: np.asarray(change(x))}
    for other in _at_other_sizes(inputs, numbers, feed):
        yield other
        for flip in flips[:MOST_FLIPS_PER_SIZE]:
            yield other | flip


def _flipped_switches(feed: Feed, numbers: list[int]) -> Iterator[Feed]:
    """Yield one switch at a time, set to another value."""
    for name, x in feed.items():
        if not is_switch(x):
            continue
        settings = [not x.item()] if x.dtype == bool else numbers
        for setting in settings:
            if setting != x.item() and np.can_cast(np.min_scalar_type(setting), x.dtype):
                yield {name: np.full_like(x, setting)}


def _at_other_sizes(inputs: list[Input], numbers: list[int], feed: Feed) -> list[Feed]:
    def sized(specs: list[Input], size: int, first_axis: int) -> Feed:
        """Return some of the inputs, with each dynamic axis from `first_axis` on at one size."""
        arrays = {}
        for spec in specs:
            x = feed[spec.name]
            shape = [size if axis >= first_axis and spec.is_free(axis) else old for axis, old in enumerate(x.shape)]
            arrays[spec.name] = resized(x, tuple(shape))
        return arrays

    least = feed | sized(inputs, 1, first_axis=1)
    others = [least]
    others += [least | sized([spec], 2, first_axis=1) for spec in inputs]  # as a mask over a cache and one more token
    others += [*other_sizes(inputs, feed), *unlike_sizes(inputs, feed)]
    for size in numbers:
        if 0 < size <= MOST_SIZE:
            others += [feed | sized(inputs, size, first_axis) for first_axis in (1, 0)]
    return others
