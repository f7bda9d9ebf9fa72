"""Finds the values at which two models with one interface can be compared, whatever their inner names.

It walks back from the outputs while both graphs do the same, as far as the first model's parts. Where they part ways
sooner, it judges the value there, cut into its probabilities and its other channels.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from onnx import helper
from scipy.special import logsumexp

from ..arrays import Array, Feed
from ..graph.core.net import Net, Node
from ..graph.units.groups import Structure
from ..runtime.engine import Engine
from ..runtime.layerwise import LayerwiseRunner
from ..runtime.samples import Batch
from .parts import Part, describe_ends
from .verify import COUNTING

MARK = "/onnx_merge_judged"  # ends the names of the parts, which both nets are given


@dataclass(frozen=True)
class Pairing:
    net: Net
    other: Net
    parts: list[Part]
    unjudged: list[str]  # outputs that hold decisions, which the two reach in different ways


class _Walk:
    def __init__(self, first: Structure, second: Structure, parts: list[Part]) -> None:
        self.first, self.second, self.parts = first, second, {part.name for part in parts}
        self.tail, self.counted = set[str](), set[str]()  # values after the parts; those whose size follows the values
        for node in first.net.ordered():
            if any(name in self.tail or name in self.parts for name in node.reads):
                self.tail.update(node.outputs)
                if node.op in COUNTING or not self.counted.isdisjoint(node.reads):
                    self.counted.update(node.outputs)
        self.pairs = cache(self._pairs)

    def _pairs(self, a: str, b: str) -> list[tuple[str, str]] | None:
        """The earliest values from which both compute `a` and `b` alike; None if they cannot be compared."""
        one, two, seen = self.first.net.source(a), self.second.net.source(b), self.first.seen
        if one and two and a not in self.parts and (a in self.tail or not seen.is_float(a)) and _alike(one, two):
            inputs = [pair for pair in zip(one.inputs, two.inputs) if not self.equal(*pair)]
            ahead = a not in self.tail or all(name in self.tail or name in self.parts for name, _ in inputs)
            if ahead and one.outputs.index(a) == two.outputs.index(b):
                found = [self.pairs(*pair) for pair in inputs]
                if None not in found:
                    return list(dict.fromkeys(pair for pairs in found for pair in pairs or ()))
        floats = seen.is_float(a) and self.second.seen.is_float(b) and seen.shape[a] == self.second.seen.shape[b]
        fixed = a in seen.small or self.first.net.held(a) or self.second.net.held(b)
        return [(a, b)] if floats and not fixed and a not in self.counted else None

    def equal(self, a: str, b: str) -> bool:
        """Whether both are left out, the same input, equal constants or equal sizes."""
        if (x := self.first.net.held(a)) and (y := self.second.net.held(b)):
            return np.array_equal(x.read(), y.read())
        if a in self.first.seen.small and b in self.second.seen.small:
            return np.array_equal(self.first.seen.small[a], self.second.seen.small[b])
        return a == b and (not a or any(value.name == a for value in self.first.net.inputs))


def _alike(one: Node, two: Node) -> bool:
    same = (one.op, one.domain, len(one.inputs), one.attrs) == (two.op, two.domain, len(two.inputs), two.attrs)
    return same and not one.captures


def pair_up(first: Structure, second: Structure, parts: list[Part], engine: Engine, feed: Feed) -> Pairing:
    """`parts` are those of the `first`, and both were observed on `feed`."""
    walk, known = _Walk(first, second, parts), {part.name: part for part in parts}
    found = {name: walk.pairs(name, name) for name in first.net.outputs if not walk.equal(name, name)}
    pairs = list(dict.fromkeys(pair for pairs in found.values() for pair in pairs or ()))
    later = [a for a, _ in pairs if a not in known]
    squashing = [n for n in first.net.upstream(later) if n.op in ("Sigmoid", "Softmax") and n.outputs[0] in walk.tail]
    names, values = later + [node.outputs[0] for node in squashing], {}
    if later:
        (values,) = LayerwiseRunner(engine, first.net, [Batch.of(feed)], names, optimise=False).fetch(names)
    scores = np.concatenate([[], *(values[node.outputs[0]] for node in squashing)], None)
    ends = {part.name: replace(part, raw=part.raw or not parts) for part in describe_ends(first, later)}
    result = Pairing(first.net.copy(), second.net.copy(), [], [name for name in found if found[name] is None])
    for a, b in pairs:
        for part, channels in [(known[a], None)] if a in known else _pieces(ends[a], values[a], scores):
            stem = a if channels is None else f"{a}[{channels[0]}:{channels[-1] + 1}]"
            name = result.net.fresh_name(stem + MARK)
            for net, source in ((result.net, a), (result.other, b)):
                if channels is None:
                    net.absorb([helper.make_node("Identity", [source], [name])], {})
                else:
                    node = helper.make_node("Gather", [source, f"{name}/at"], [name], axis=part.axis)
                    net.absorb([node], {f"{name}/at": channels})
            result.parts.append(replace(part, name=name))
    return result


def _pieces(part: Part, y: Array, scores: Array) -> Iterator[tuple[Part, Array | None]]:
    """The runs of channels that hold some of the `scores`, and those between them; None stands for all channels."""
    y = np.atleast_1d(y).astype(float)
    scored, axes = np.isin(y, scores), sorted(range(y.ndim), key=lambda axis: axis != part.axis)
    whole = {axis: np.moveaxis(scored, axis, 0).reshape(y.shape[axis], -1).min(1) for axis in axes}
    axis = max(axes, key=lambda axis: whole[axis].mean())
    for held, run in itertools.groupby(range(y.shape[axis]), whole[axis].__getitem__):
        piece = y.take(channels := np.array(list(run), np.int64), axis)
        found = _read(replace(part, axis=axis), piece, bool(held), axes if piece.size == y.size else [axis])
        yield replace(found, cells=piece.size // piece.shape[found.axis]), None if piece.size == y.size else channels


def _read(part: Part, y: Array, scored: bool, axes: list[int]) -> Part:
    """Probabilities of classes, or their logarithms, show in their sum along one of the `axes`."""
    for axis in (axis for axis in axes if y.shape[axis] > 1):
        if y.min() >= 0 and np.allclose(y.sum(axis), 1, 0, 2e-3):
            return replace(part, axis=axis, link="Softmax", centred=False, squashed=True)
        if np.allclose(logsumexp(y, axis), 0, 0, 2e-3):
            return replace(part, axis=axis, link="Softmax", centred=True)
    return replace(part, link="Sigmoid", centred=False, squashed=True) if scored else part
