"""Finds the routes that inputs take through a model's branches."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import compress

import numpy as np
from onnx import numpy_helper

from ..arrays import Array, Feed
from ..graph.core.inputs import Input
from ..graph.core.net import nested
from ..runtime.engine import Engine, RunError
from ..runtime.probe import other_sizes, unlike_sizes
from ..runtime.resizing import resized
from ..runtime.samples import Samples
from .tree import COUNTS, Tree

MOST_ROUTES, MOST_ROUTED, MOST_TRIES = 8, 2048, 256


@dataclass(frozen=True)
class Route:
    example: Feed
    counts: Array  # how often each scope runs on the example
    share: float  # of the user's samples; 0 for a route that only a made-up input takes


def is_switch(x: Array) -> bool:
    """A lone flag or whole number, such as a sample rate or a trip count."""
    return x.size == 1 and x.ndim < 2 and x.dtype.kind in "biu"


class Routes:
    """The commonest first. Together they run every scope that an input was found for."""

    def __init__(self, tree: Tree, engine: Engine, inputs: list[Input], feed: Feed, real: Samples | None) -> None:
        net = tree.counting()
        self._session = engine.part(net, net.upstream([COUNTS]), feed, [COUNTS], optimise=False)
        self._counts = cache(lambda item: self._count(Samples([item]).feed()))
        self.found, self._examples = list[Route](), list[Feed]()
        if real:
            self._gather(real[:MOST_ROUTED])
        else:
            self._add(Route(feed, self._count(feed), 1))
        self._search(partial(_changes, inputs, _numbers(tree)), float(not real))

    def _count(self, feed: Feed) -> Array:
        return self._session.run(feed)[COUNTS]

    def _is_new(self, counts: Array) -> bool:
        return bool((counts > 0)[~np.any([route.counts for route in self.found] or [0 * counts], 0)].any())

    def _add(self, route: Route) -> None:
        """A route that skips a loop is part of one that runs it."""
        within = [bool(route.share) and not other.counts[route.counts == 0].any() for other in self.found]
        share = route.share + sum(other.share for other in compress(self.found, within))
        self.found = [other for other, gone in zip(self.found, within) if not gone] + [replace(route, share=share)]
        self._examples.append(route.example)

    def _gather(self, real: Samples) -> None:
        counts = np.array([self._counts(item) for item in real.items])
        for scopes, number in Counter(tuple(row > 0) for row in counts).most_common():
            at = int(np.where(((counts > 0) == scopes).all(1), counts.sum(1), 0).argmax())
            if self._is_new(counts[at]) and len(self.found) < MOST_ROUTES:
                self._add(Route(real[[at]].feed(), counts[at], number / len(real)))
        self.found.sort(key=lambda route: -route.share)

    def _search(self, changes: Callable[[Feed], Iterator[Feed]], share: float) -> None:
        """Change each example, those found on the way too, until no scope is left."""
        feeds = (feed for example in self._examples for feed in changes(example))
        for _, feed in zip(range(MOST_TRIES), feeds):
            if len(self.found) == MOST_ROUTES or not self._is_new(np.ones_like(self.found[0].counts)):
                return
            with suppress(RunError):
                if self._is_new(counts := self._count(feed)):
                    self._add(Route(feed, counts, share))

    def taking(self, number: int, samples: Samples) -> Samples:
        """The samples that run nothing beyond one route."""
        beyond = self.found[number].counts == 0
        return Samples(item for item in samples.items if not self._counts(item)[beyond].any())


def _numbers(tree: Tree) -> list[int]:
    """What the model may compare a switch or a size with."""
    nodes = list(nested(tree.scopes[0].graph.node))
    compared = {name for node in nodes if node.op_type.startswith(("Equal", "Less", "Greater")) for name in node.input}
    values = [weight.read() for name, weight in tree.weights.items() if name in compared and weight.size == 1]
    literal = [node.attribute[0] for node in nodes if node.op_type == "Constant" and node.output[0] in compared]
    values += [numpy_helper.to_array(a.t) if a.HasField("t") else np.array(a.i) for a in literal]
    whole = [int(x.item()) for x in values if x.size == 1 and x.dtype.kind in "iu"]
    return [n for n in dict.fromkeys([0, 1, 2, *(n + step for step in (0, 1, -1) for n in whole)]) if 0 <= n < 2**18][
        :16
    ]


def _changes(inputs: list[Input], numbers: list[int], feed: Feed) -> Iterator[Feed]:
    """Other switches, then other values, then other sizes with any switches."""
    flips = [
        {name: np.full_like(x, number)}
        for name, x in feed.items()
        if is_switch(x)
        for number in ([not x.item()] if x.dtype == bool else numbers)
        if number != x.item() and np.can_cast(np.min_scalar_type(number), x.dtype)
    ]
    yield from (feed | flip for flip in flips)
    for change in (np.negative, np.zeros_like, np.abs, lambda x: -np.abs(x), lambda x: 16 * x, lambda x: -16 * x):
        yield from (feed | {name: np.asarray(change(x))} for name, x in feed.items() if x.dtype.kind == "f")

    def sized(size: int, specs: list[Input], first: int) -> Feed:
        shapes = {
            s.name: [size if at >= first and s.is_free(at) else n for at, n in enumerate(feed[s.name].shape)]
            for s in specs
        }
        return {name: resized(feed[name], tuple(shape)) for name, shape in shapes.items()}

    least = feed | sized(1, inputs, 1)
    others = [least, *(least | sized(2, [spec], 1) for spec in inputs)]  # as a mask over a cache and one more token
    others += [*other_sizes(inputs, feed), *unlike_sizes(inputs, feed)]
    others += [feed | sized(size, inputs, first) for size in numbers if 0 < size <= 64 for first in (1, 0)]
    yield from (other | flip for other in others for flip in [{}, *flips[:4]])
