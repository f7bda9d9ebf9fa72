"""Runs a net to learn its shapes and constants. Dataflow proves which hold at any size; a second run may refute."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice

import numpy as np
from onnx import helper

from ..arrays import Feed, Lazy, Store, is_float
from ..graph.core.inputs import Input
from ..graph.core.net import Net, subgraphs
from ..graph.ops import is_quantised
from ..graph.shapes.observed import Observed
from ..graph.shapes.proof import prove
from ..graph.units.groups import Structure
from .axes import equal_axes, proper_subsets
from .engine import Engine, RunError
from .layerwise import LayerwiseRunner
from .samples import Batch

NODES_PER_RUN = 256
SMALL = 64
LARGE_FEED = 2**16  # elements; above this, a check at another size may grow a feed only so many times:
MOST_GROWTH = 5
MOST_UNEVEN = 4  # checks with only some of the inputs resized


def all_values(engine: Engine, net: Net, feed: Feed) -> Iterator[tuple[str, np.ndarray]]:
    """Every tensor that the net computes from `feed`, a few at a time."""
    nodes = [node for node in net.nodes.values() if node.outputs[0] not in net.derived]
    goals = [name for node in nodes for name in node.outputs if name]
    stages = LayerwiseRunner(engine, net, [Batch.of(feed)], goals, optimise=False)
    yield from feed.items()
    for start in range(0, len(nodes), NODES_PER_RUN):
        names = [name for node in nodes[start : start + NODES_PER_RUN] for name in node.outputs if name]
        (values,) = stages.fetch(names)
        yield from ((name, values[name]) for name in names if isinstance(values[name], np.ndarray))


def observe(engine: Engine, net: Net, inputs: list[Input], feed: Feed) -> tuple[Observed, Feed | None]:
    """Fills in `net.derived` and `net.equal_axes`. Also returns a feed of another size that the net accepted."""
    constant, by_value = _dependence(net)
    seen, store, derived = Observed(), Store(), {}

    def record(name: str, value: Lazy) -> None:
        seen.shape[name], seen.dtype[name] = value.shape, value.dtype
        if value.size <= SMALL and name not in by_value:
            seen.small[name] = value.read().ravel()

    for name, weight in net.stored.items():
        record(name, weight)
    for name, tensor in net.sparse.items():
        seen.shape[name], seen.dtype[name] = (
            tuple(tensor.dims),
            helper.tensor_dtype_to_np_dtype(tensor.values.data_type),
        )
    for name, array in all_values(engine, net, feed):
        record(name, Lazy.of(array))
        if name in constant:
            derived[name] = store.keep(array)
    net.derived = derived
    if net.equal_axes is None:
        net.equal_axes = equal_axes(engine, net, feed)
    prove(net, seen)
    for other in other_sizes(inputs, feed):
        try:
            found = {
                name: (a.shape, a.ravel() if name in seen.small else None) for name, a in all_values(engine, net, other)
            }
        except RunError:
            continue
        for name in found.keys() & seen.shape.keys():
            shape, values = found[name]
            same_rank = len(shape) == seen.rank(name)
            seen.dynamic[name] |= {a for a, size in enumerate(seen.shape[name]) if not same_rank or size != shape[a]}
            if values is not None:
                seen.steady[name] &= values == seen.small[name] if shape == seen.shape[name] else False
        return seen, other
    return seen, None


def _dependence(net: Net) -> tuple[set[str], set[str]]:
    """The node outputs that are constants, and the values that depend on more than the input's size."""
    constant = {
        name
        for name, weight in net.stored.items()
        if is_float(weight.dtype) or weight.dtype.itemsize > 1 or weight.size <= SMALL
    } - net.defaults
    by_value = {value.name for value in net.inputs} | net.defaults
    for node in net.nodes.values():
        measures = node.op in ("Shape", "Size") and not node.domain
        if net.is_random(node) or not (measures or by_value.isdisjoint(node.reads)):
            by_value.update(node.outputs)
        elif constant.issuperset(node.reads) and not is_quantised(node) and not any(subgraphs(node.proto)):
            constant.update(node.outputs)
    return constant, by_value


def _stretched(inputs: list[Input], feed: Feed, change: Callable[[int], int], batch: int) -> Feed:
    other = dict(feed)
    for spec in inputs:
        for axis, size in enumerate(shape := feed[spec.name].shape):
            if size and spec.is_free(axis):
                wanted = size * batch if size == 1 or (axis == 0 and len(shape) > 1) else change(size)
                other[spec.name] = other[spec.name].take(range(wanted), axis, mode="wrap")
    return other


def unlike_sizes(inputs: list[Input], feed: Feed) -> Iterator[Feed]:
    """The feed at other sizes of its dynamic axes, leaving out any that are costly. The model may refuse any."""
    tried = [[x.shape for x in feed.values()]]
    most = max(LARGE_FEED, MOST_GROWTH * sum(x.size for x in feed.values()))
    for other in chain(_evenly_resized(inputs, feed), _unevenly_resized(inputs, feed)):
        shapes = [x.shape for x in other.values()]
        if sum(x.size for x in other.values()) <= most and shapes not in tried:
            tried.append(shapes)
            yield other


def safe_feeds(engine: Engine, net: Net, feeds: Iterable[Feed]) -> list[Feed]:
    """Those `feeds` on which no pool leaves an empty picture. On one, onnxruntime's blocked kernels end the process."""
    pools = [node.outputs[0] for node in net.nodes.values() if node.op in ("MaxPool", "AveragePool")]
    if not pools:
        return list(feeds)
    safe = []
    for feed in feeds:
        with suppress(RunError):
            (pictures,) = LayerwiseRunner(engine, net, [Batch.of(feed)], pools, optimise=False).fetch(pools)
            if all(0 not in pictures[name].shape[2:] for name in pools):
                safe.append(feed)
    return safe


def _odd(size: int) -> int:
    return (3 * size // 4 + 2) | 1


def _evenly_resized(inputs: list[Input], feed: Feed) -> Iterator[Feed]:
    """At a tiny, an odd and a large size."""
    yield _stretched(inputs, feed, lambda size: 5, 3)
    yield _stretched(inputs, feed, _odd, 1)
    yield _stretched(inputs, feed, lambda size: max(71, size + size // 3 | 1), 1)


def _unevenly_resized(inputs: list[Input], feed: Feed) -> Iterator[Feed]:
    """With only some inputs resized, and with only the last axes, since axes of one length need not stay so."""
    free = [spec for spec in inputs if None in spec.dims[1:]]
    for some in islice(proper_subsets(free), MOST_UNEVEN):
        yield _stretched(some, feed, lambda size: size + 3, 1)
    last_only = []
    for spec in free:
        last = max(axis for axis in range(len(spec.dims)) if spec.is_free(axis))
        last_only.append(replace(spec, dims=(*feed[spec.name].shape[:last], *spec.dims[last:])))
    yield _stretched(last_only, feed, _odd, 1)


def other_sizes(inputs: list[Input], feed: Feed) -> Iterator[Feed]:
    """The feed stretched along its dynamic axes; all of them at first, then fewer."""
    tried = [[x.shape for x in feed.values()]]
    changes = [lambda n: n // 2 if n >= 32 else 2 * n, lambda n: 2 * n, lambda n: n + 1 if n else 0, lambda n: n]
    for change, batch in ((change, batch) for change in changes for batch in (2, 1)):
        other = _stretched(inputs, feed, change, batch)
        if (shapes := [other[name].shape for name in feed]) not in tried:
            tried.append(shapes)
            yield other


def batching_engine(engine: Engine, structure: Structure, names: list[str], feed: Feed) -> Engine | None:
    """An engine that runs many samples at once, even where the export fixed the batch at 1; None if none can."""
    net, seen = structure.net, structure.seen
    literal = frozenset(
        node.outputs[0]
        for node in net.nodes.values()
        if node.op == "Reshape" and net.constant(node.inputs[1]) and not net.constant(node.outputs[0])
        and seen.rank(node.outputs[0]) and seen.entry(node.inputs[1], 0) == 1 and seen.shape[node.inputs[0]][:1] == (1,)
    )  # fmt: skip
    candidate = replace(engine, rebatched=literal)
    varied = {name: np.flip(x, -1).copy() if x.dtype.kind == "f" and x.ndim > 1 else x for name, x in feed.items()}
    stacked = {name: np.concatenate([x, varied[name]]) for name, x in feed.items()}
    try:
        *apart, together = LayerwiseRunner(
            candidate, net, [Batch.of(f) for f in (feed, varied, stacked)], names, optimise=False
        ).fetch(names)
    except RunError:
        return None
    for name in names:
        expected = np.concatenate([np.atleast_1d(values[name]) for values in apart]).astype(float)
        tolerance = 1e-2 * np.abs(expected).max(initial=0)
        if expected.shape != together[name].shape or not np.allclose(together[name], expected, 0, tolerance):
            return None
    return candidate
