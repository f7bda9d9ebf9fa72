"""Finds the values at which two models with one interface can be compared, whatever their inner names.

It walks back from the outputs while both graphs do the same, as far as the first model's parts. Where the graphs
differ sooner, it judges the value there, cut into its probabilities and its other channels.
"""

import itertools
from collections.abc import Iterable, Iterator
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

JUDGED_SUFFIX = "/onnx_merge_judged"  # ends the names of the parts, which both nets are given
SUM_TOLERANCE = 2e-3  # how far from 1 rounding may take a sum of probabilities

NamePair = tuple[str, str]  # a value of the first model, and its counterpart in the second


@dataclass(frozen=True)
class Pairing:
    """Copies of two nets, with nodes added so that both compute the `parts` under the same names."""

    net: Net
    other: Net
    parts: list[Part]
    unjudged: list[str]  # outputs that hold decisions, which the two reach in different ways


@dataclass(frozen=True)
class _ChannelRun:
    """Some neighbouring channels of a value, which are judged as one part."""

    part: Part
    channels: Array | None  # their indices along the part's axis, or None for the whole value


def pair_up(first: Structure, second: Structure, parts: list[Part], engine: Engine, feed: Feed) -> Pairing:
    """Prepare two models for comparison. `parts` are those of the `first`, and both were observed on `feed`."""
    walk = _BackwardWalk(first, second, parts)
    by_output = {name: walk.pairs(name, name) for name in first.net.outputs if not walk.are_equal(name, name)}
    pairs = _union(by_output.values())
    unjudged = [name for name, found in by_output.items() if found is None]

    runs = {part.name: [_ChannelRun(part, None)] for part in parts}
    undescribed = [name for name, _ in pairs if name not in runs]
    if undescribed:
        values, probabilities = _observe(first.net, undescribed, walk.tail, engine, feed)
        for part in describe_ends(first, undescribed):
            if not parts:  # nothing shows which values are a layer's own, so any of them may be scores
                part = replace(part, raw=True)
            runs[part.name] = list(_channel_runs(part, values[part.name], probabilities))

    pairing = Pairing(first.net.copy(), second.net.copy(), [], unjudged)
    for name, other_name in pairs:
        for run in runs[name]:
            stem = name if run.channels is None else f"{name}[{run.channels[0]}:{run.channels[-1] + 1}]"
            shared_name = pairing.net.fresh_name(stem + JUDGED_SUFFIX)
            _expose(pairing.net, name, run, shared_name)
            _expose(pairing.other, other_name, run, shared_name)
            pairing.parts.append(replace(run.part, name=shared_name))
    return pairing


class _BackwardWalk:
    """Walks back through two graphs in step. In its methods, `a` is a value of the first and `b` of the second."""

    def __init__(self, first: Structure, second: Structure, parts: list[Part]) -> None:
        self._first = first
        self._second = second
        self._parts = {part.name for part in parts}
        self.tail: set[str] = set()  # the first model's values that are computed from its parts
        self._varying_size: set[str] = set()  # those of them whose size follows the values
        for node in first.net.ordered():
            if any(self._is_part_or_later(name) for name in node.reads):
                self.tail.update(node.outputs)
                if node.op in COUNTING or not self._varying_size.isdisjoint(node.reads):
                    self._varying_size.update(node.outputs)
        self.pairs = cache(self._pairs)

    def are_equal(self, a: str, b: str) -> bool:
        """Tell whether both values are left out, or are the same input, equal constants or equal sizes."""
        first_constant = self._first.net.held(a)
        second_constant = self._second.net.held(b)
        if first_constant and second_constant:
            return np.array_equal(first_constant.read(), second_constant.read())
        if a in self._first.seen.small and b in self._second.seen.small:
            return np.array_equal(self._first.seen.small[a], self._second.seen.small[b])
        if a != b:
            return False
        return not a or any(value.name == a for value in self._first.net.inputs)

    def _pairs(self, a: str, b: str) -> list[NamePair] | None:
        """Return the earliest values from which both compute `a` and `b` alike, or None if they cannot be compared."""
        inputs = self._inputs_to_follow(a, b)
        if inputs is not None:
            earlier = [self.pairs(*pair) for pair in inputs]
            if None not in earlier:
                return _union(earlier)
        return [(a, b)] if self._are_comparable(a, b) else None

    def _inputs_to_follow(self, a: str, b: str) -> list[NamePair] | None:
        """Return the unequal inputs of the nodes that write `a` and `b`, or None if the walk must stop here."""
        first_node = self._first.net.source(a)
        second_node = self._second.net.source(b)
        if first_node is None or second_node is None or a in self._parts:
            return None
        if a not in self.tail and self._first.seen.is_float(a):
            return None
        if not _do_the_same(first_node, second_node) or first_node.outputs.index(a) != second_node.outputs.index(b):
            return None
        inputs = [pair for pair in zip(first_node.inputs, second_node.inputs) if not self.are_equal(*pair)]
        if a in self.tail and not all(self._is_part_or_later(name) for name, _ in inputs):
            return None
        return inputs

    def _is_part_or_later(self, a: str) -> bool:
        return a in self._parts or a in self.tail

    def _are_comparable(self, a: str, b: str) -> bool:
        """Tell whether both are computed floats of one shape, which does not depend on a decision."""
        first = self._first.seen
        second = self._second.seen
        if not (first.is_float(a) and second.is_float(b) and first.shape[a] == second.shape[b]):
            return False
        is_fixed = a in first.small or self._first.net.held(a) or self._second.net.held(b)
        return not is_fixed and a not in self._varying_size


def _do_the_same(first: Node, second: Node) -> bool:
    """Tell whether two nodes compute the same function of their inputs."""
    return (
        first.op == second.op
        and first.domain == second.domain
        and len(first.inputs) == len(second.inputs)
        and first.attrs == second.attrs
        and not first.captures
    )


def _union(lists: Iterable[list[NamePair] | None]) -> list[NamePair]:
    """Join lists of pairs in order, without repeats."""
    return list(dict.fromkeys(pair for pairs in lists for pair in pairs or ()))


def _observe(net: Net, names: list[str], tail: set[str], engine: Engine, feed: Feed) -> tuple[dict[str, Array], Array]:
    """Run a net, and return the values of `names` and a vector of all the probabilities in the `tail` before them."""
    links = [node for node in net.upstream(names) if node.op in ("Sigmoid", "Softmax") and node.outputs[0] in tail]
    link_outputs = [node.outputs[0] for node in links]
    fetched = names + link_outputs
    (values,) = LayerwiseRunner(engine, net, [Batch.of(feed)], fetched, optimise=False).fetch(fetched)
    return values, np.concatenate([np.zeros(0), *(values[name] for name in link_outputs)], axis=None)


def _expose(net: Net, source: str, run: _ChannelRun, name: str) -> None:
    """Add a node to `net` that gives a run of the channels of `source` the new `name`."""
    if run.channels is None:
        net.absorb([helper.make_node("Identity", [source], [name])], {})
    else:
        node = helper.make_node("Gather", [source, f"{name}/at"], [name], axis=run.part.axis)
        net.absorb([node], {f"{name}/at": run.channels})


def _channel_runs(part: Part, y: Array, probabilities: Array) -> Iterator[_ChannelRun]:
    """Cut a part's values `y` into the runs of channels that hold only known `probabilities`, and those between."""
    y = np.atleast_1d(y).astype(float)
    is_probability = np.isin(y, probabilities)
    axes = sorted(range(y.ndim), key=lambda axis: axis != part.axis)  # the part's own axis wins a tie
    # For each axis, the places along it whose whole slice is probabilities.
    whole_slices = {axis: np.moveaxis(is_probability, axis, 0).reshape(y.shape[axis], -1).min(1) for axis in axes}
    axis = max(axes, key=lambda axis: whole_slices[axis].mean())
    part = replace(part, axis=axis)

    for holds_probabilities, run in itertools.groupby(range(y.shape[axis]), lambda index: whole_slices[axis][index]):
        channels = np.array(list(run), np.int64)
        piece = y.take(channels, axis)
        is_whole = piece.size == y.size
        described = _with_link(part, piece, bool(holds_probabilities), axes if is_whole else [axis])
        described = replace(described, cells=piece.size // piece.shape[described.axis])
        yield _ChannelRun(described, None if is_whole else channels)


def _with_link(part: Part, y: Array, holds_probabilities: bool, axes: list[int]) -> Part:
    """Return the part with the link that its values `y` show.

    Probabilities of classes, or their logarithms, show in their sum along one of the `axes`. Other probabilities are
    taken to come from a Sigmoid.
    """
    for axis in axes:
        if y.shape[axis] <= 1:
            continue
        if y.min() >= 0 and np.allclose(y.sum(axis), 1, rtol=0, atol=SUM_TOLERANCE):
            return replace(part, axis=axis, link="Softmax", centred=False, squashed=True)
        if np.allclose(logsumexp(y, axis), 0, rtol=0, atol=SUM_TOLERANCE):
            return replace(part, axis=axis, link="Softmax", centred=True)
    if holds_probabilities:
        return replace(part, link="Sigmoid", centred=False, squashed=True)
    return part
