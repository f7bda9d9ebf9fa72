"""Runs a net to learn about it: its shapes and constants, the feeds that are safe, and whether it can run batches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from onnx import helper

from ..arrays import Array, Feed, Lazy, Store, is_float
from ..graph.core.inputs import Input
from ..graph.core.net import Net, Node
from ..graph.core.protos import subgraphs
from ..graph.ops import Trait, has_trait, is_quantised
from ..graph.shapes.observed import Observed
from ..graph.shapes.proof import prove
from ..graph.units.groups import Structure
from .axes import equal_axes
from .engine import Engine, RunError
from .layerwise import LayerwiseRunner
from .resizing import other_sizes
from .samples import Batch

NODES_PER_RUN = 256  # all their outputs are in memory at once
MAX_SMALL_SIZE = 64  # a tensor of up to so many elements may be a shape or a list of indices, so its values are noted
BATCHING_TOLERANCE = 1e-2  # of the largest value: batching may change the rounding, but nothing more


def all_values(engine: Engine, net: Net, feed: Feed) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and value of each input, and of every tensor that the net computes from them.

    The nodes run a few at a time, so that not all values are in memory at once.
    """
    nodes = [node for node in net.nodes.values() if node.outputs[0] not in net.derived]
    runner = LayerwiseRunner(engine, net, [Batch.of(feed)], _output_names(nodes), optimise=False)
    yield from feed.items()
    for start in range(0, len(nodes), NODES_PER_RUN):
        names = _output_names(nodes[start : start + NODES_PER_RUN])
        (values,) = runner.fetch(names)
        for name in names:
            if isinstance(values[name], np.ndarray):
                yield name, values[name]


def _output_names(nodes: Iterable[Node]) -> list[str]:
    return [name for node in nodes for name in node.outputs if name]


def observe(engine: Engine, net: Net, inputs: list[Input], feed: Feed) -> tuple[Observed, Feed | None]:
    """Run a net on `feed` to learn the shape and type of every value. Fills in `net.derived` and `net.equal_axes`.

    The dataflow proves which sizes hold for every input, and a run at a second size may refute that. Returns what was
    seen, and the feed of the second size; None if the net accepts no other.
    """
    seen = _record_values(engine, net, feed)
    if net.equal_axes is None:
        net.equal_axes = equal_axes(engine, net, feed)
    prove(net, seen)
    for other_feed in other_sizes(inputs, feed):
        try:
            second_run = _run_again(engine, net, other_feed, seen)
        except RunError:
            continue
        _mark_differences(seen, second_run)
        return seen, other_feed
    return seen, None


def _record_values(engine: Engine, net: Net, feed: Feed) -> Observed:
    """Note every value of one run, and store those that are computed from constants alone in `net.derived`."""
    dependence = _find_dependence(net)
    seen = Observed()

    def record(name: str, value: Lazy) -> None:
        seen.shape[name] = value.shape
        seen.dtype[name] = value.dtype
        if value.size <= MAX_SMALL_SIZE and name not in dependence.on_input_values:
            seen.small[name] = value.read().ravel()

    for name, weight in net.stored.items():
        record(name, weight)
    for name, tensor in net.sparse.items():
        seen.shape[name] = tuple(tensor.dims)
        seen.dtype[name] = helper.tensor_dtype_to_np_dtype(tensor.values.data_type)
    store = Store()
    derived = {}
    for name, array in all_values(engine, net, feed):
        record(name, Lazy.of(array))
        if name in dependence.constants:
            derived[name] = store.keep(array)
    net.derived = derived
    return seen


@dataclass(frozen=True)
class _Dependence:
    """What the values of a net depend on. A value that depends only on the inputs' sizes is in neither set."""

    constants: set[str]  # without quantised weights, and what is computed from those
    on_input_values: set[str]  # or on random numbers


def _find_dependence(net: Net) -> _Dependence:
    constants = {name for name, weight in net.stored.items() if not _is_quantised_weight(weight)} - net.defaults
    on_input_values = {value.name for value in net.inputs} | net.defaults
    for node in net.nodes.values():
        reads_only_sizes = has_trait(node, Trait.READS_SHAPE)
        reads_input_values = not reads_only_sizes and not on_input_values.isdisjoint(node.reads)
        if net.is_random(node) or reads_input_values:
            on_input_values.update(node.outputs)
        elif constants.issuperset(node.reads) and not is_quantised(node) and not any(subgraphs(node.proto)):
            constants.update(node.outputs)
    return _Dependence(constants, on_input_values)


def _is_quantised_weight(weight: Lazy) -> bool:
    return not is_float(weight.dtype) and weight.dtype.itemsize <= 1 and weight.size > MAX_SMALL_SIZE


def _run_again(engine: Engine, net: Net, feed: Feed, seen: Observed) -> Observed:
    """Return the shapes of a run on another feed, and its values of the small tensors that were `seen` before."""
    again = Observed()
    for name, array in all_values(engine, net, feed):
        again.shape[name] = array.shape
        if name in seen.small:
            again.small[name] = array.ravel()
    return again


def _mark_differences(seen: Observed, again: Observed) -> None:
    """Mark as dynamic each axis, and as not steady each entry of a small tensor, that differs in the second run."""
    for name in again.shape.keys() & seen.shape.keys():
        shape = seen.shape[name]
        other_shape = again.shape[name]
        for axis, size in enumerate(shape):
            if len(other_shape) != len(shape) or other_shape[axis] != size:
                seen.dynamic[name].add(axis)
        if name in again.small:
            if other_shape == shape:
                seen.steady[name] &= again.small[name] == seen.small[name]
            else:
                seen.steady[name] &= False


def safe_feeds(engine: Engine, net: Net, feeds: Iterable[Feed]) -> list[Feed]:
    """Return those `feeds` on which no pooling op leaves an empty image.

    On such a feed, onnxruntime's optimised kernels for blocked layouts would end the process.
    """
    pool_outputs = [node.outputs[0] for node in net.nodes.values() if node.op in ("MaxPool", "AveragePool")]
    if not pool_outputs:
        return list(feeds)
    safe = []
    for feed in feeds:
        try:
            (images,) = _run_unoptimised(engine, net, [feed], pool_outputs)
        except RunError:
            continue
        if all(0 not in images[name].shape[2:] for name in pool_outputs):
            safe.append(feed)
    return safe


def batching_engine(engine: Engine, structure: Structure, names: list[str], feed: Feed) -> Engine | None:
    """Return an engine that runs many samples at once, even where the export fixed the batch at 1; None if none can.

    The test is that two samples, made from `feed`, give the same values of `names` in one batch as they do apart.
    """
    net = structure.net
    rebatched = frozenset(node.outputs[0] for node in net.nodes.values() if _fixes_batch_at_one(structure, node))
    candidate = replace(engine, rebatched=rebatched)
    second_feed = {name: _mirrored(x) for name, x in feed.items()}
    stacked_feed = {name: np.concatenate([x, second_feed[name]]) for name, x in feed.items()}
    try:
        *apart, together = _run_unoptimised(candidate, net, [feed, second_feed, stacked_feed], names)
    except RunError:
        return None
    for name in names:
        expected = np.concatenate([np.atleast_1d(values[name]) for values in apart]).astype(float)
        tolerance = BATCHING_TOLERANCE * np.abs(expected).max(initial=0)
        if expected.shape != together[name].shape or not np.allclose(together[name], expected, rtol=0, atol=tolerance):
            return None
    return candidate


def _fixes_batch_at_one(structure: Structure, node: Node) -> bool:
    """Whether a node reshapes a batch of one sample to a constant shape that starts with 1."""
    net = structure.net
    seen = structure.seen
    if node.op != "Reshape" or not net.constant(node.inputs[1]) or net.constant(node.outputs[0]):
        return False
    if seen.rank(node.outputs[0]) == 0:
        return False
    return seen.entry(node.inputs[1], 0) == 1 and seen.shape[node.inputs[0]][:1] == (1,)


def _mirrored(x: Array) -> Array:
    """Return another valid sample of an input: floats are reversed along the last axis, and all else stays."""
    if x.dtype.kind == "f" and x.ndim > 1:
        return np.flip(x, -1).copy()
    return x


def _run_unoptimised(engine: Engine, net: Net, feeds: list[Feed], names: list[str]) -> list[Feed]:
    """Return the named values for each feed."""
    batches = [Batch.of(feed) for feed in feeds]
    return list(LayerwiseRunner(engine, net, batches, names, optimise=False).fetch(names))
