"""Reverse-mode differentiation: the forward and the backward pass together as one onnxruntime graph.

The values and constants that gradients are wanted for are called roots. The gradient of the loss at an output, from
which the backward pass starts, is called that output's seed.
"""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Array, Feed, Lazy
from ..graph.core.net import Net, Node
from ..graph.ops import Trait, is_quantised, op_of, op_types
from ..graph.ops.tape import GradientRule, NoGradient, Tape
from ..graph.rewrites.lift import lift, single
from ..graph.shapes.selection import selecting, selection_depths
from .engine import Engine, Session
from .masks import real_tokens
from .partial_model import LARGE_WEIGHT_BYTES

# Writes the nodes that compute the seed of the named output, and returns the seed's name. It may read more fed values.
Seed = Callable[[Tape, str], str]

MAX_CACHED_GRAPHS = 16  # each holds a session; the one that was used longest ago is dropped
MAX_FIXED_SIZE = 64  # gradient rules read constants up to this many elements, such as axes and pads


def fed_seed(tape: Tape, name: str) -> str:
    """The default `Seed`: the caller feeds the gradient at each output, as `NAME/seed`."""
    return f"{name}/seed"


@dataclass(frozen=True)
class _CompiledGradients:
    """A session that runs both passes at one set of input shapes."""

    session: Session
    gradient_names: dict[str, str]  # for each root, the value that holds its gradient


class Backward:
    """Computes the gradients of a loss on the `outputs` of a net, at the `roots`. All floats are float32.

    `values` names values of the forward pass to return as well. A feed may override any constant. Each set of input
    shapes gets a graph of its own, in which all shapes are fixed.
    """

    def __init__(
        self,
        engine: Engine,
        net: Net,
        outputs: Sequence[str],
        roots: Collection[str],
        seed: Seed = fed_seed,
        values: Sequence[str] = (),
    ) -> None:
        self._engine = engine
        self._net = lift(net, [*outputs, *values])
        self._original_names = set(net.producer)  # `lift` adds values that the caller does not know
        self._outputs = outputs
        self._roots = roots
        self._seed = seed
        self._values = values

        # An op such as NonZero selects rows, so the size of its output depends on its input's values. A selection
        # among floats has no fixed size at all. One among integers, such as a padding mask, is run first to see it.
        self._float_selections = set(selection_depths(self._net))
        selections = [node.outputs[0] for node in selecting(self._net)]
        self._integer_selections = [name for name in selections if name not in self._float_selections]
        self._selection_session: Session | None = None

        self._graphs: dict[object, _CompiledGradients] = {}  # by shapes, the most recently used last
        self._lock = threading.Lock()
        # Large weights are fed, so that all the graphs share them.
        self._large_weights = {
            name: weight.read() for name, weight in self._net.stored.items() if weight.nbytes > LARGE_WEIGHT_BYTES
        }

    def run(self, feed: Mapping[str, Array]) -> tuple[Feed, Feed]:
        """Return the gradient at each root that the outputs depend on, and the forward pass's `values`."""
        feed = self._complete(feed)
        with self._lock:
            graph = self._graph_for(feed)
        results = feed | graph.session.run(feed)
        gradients = {root: results[name] for root, name in graph.gradient_names.items()}
        values = {name: results[name] for name in self._values}
        return gradients, values

    def values_without_gradient(self, feed: Mapping[str, Array]) -> dict[str, Node]:
        """Return the values at which the backward pass stops short of a root, each with the op without a gradient."""
        stops = self._write_backward_pass(self._complete(feed)).nodes_without_gradient
        return {name: node for name, node in stops.items() if name in self._original_names}

    def _complete(self, feed: Mapping[str, Array]) -> Feed:
        """Return the feed in float32, with the large weights that it does not override."""
        return self._large_weights | {name: single(x) for name, x in feed.items()}

    def _graph_for(self, feed: Feed) -> _CompiledGradients:
        """Return the graph for a feed's shapes, from the cache if it is there."""
        key = self._shape_key(feed)
        graph = self._graphs.pop(key, None) or self._compile(feed)
        self._graphs[key] = graph
        if len(self._graphs) > MAX_CACHED_GRAPHS:
            oldest = next(iter(self._graphs))
            del self._graphs[oldest]
        return graph

    def _shape_key(self, feed: Feed) -> tuple[tuple[int, ...], ...]:
        """Return the shapes that fix all others: those of the inputs, and of the selections among integers."""
        shapes = [feed[value.name].shape for value in self._net.inputs]
        if self._integer_selections:
            if self._selection_session is None:
                names = self._integer_selections
                nodes = self._net.upstream(names)
                self._selection_session = self._engine.part(self._net, nodes, feed, names, optimise=False)
            shapes += [value.shape for value in self._selection_session.run(feed).values()]
        return tuple(shapes)

    def _compile(self, feed: Feed) -> _CompiledGradients:
        tape = self._write_backward_pass(feed).tape
        gradient_names = {root: tape.gradient(root) for root in self._roots if root in tape.shares}
        wanted = dict.fromkeys([*gradient_names.values(), *self._values])
        outputs = [name for name in wanted if name not in feed]
        if not outputs:
            outputs = [tape.zeros(())]  # a graph needs one

        forward_nodes = [node.proto for node in self._net.nodes.values()]
        stored = self._net.stored | {name: Lazy.of(x) for name, x in tape.constants.items()}
        both_passes = Net(self._net.shell, forward_nodes + tape.nodes, stored)
        # Padded text comes in many lengths, and a memory pool for each of several graphs would add up.
        is_only_graph = not self._graphs and real_tokens(feed) is None
        engine = replace(self._engine, pooled=is_only_graph)
        session = engine.part(both_passes, both_passes.upstream(outputs), feed, outputs)
        return _CompiledGradients(session, gradient_names)

    def _write_backward_pass(self, feed: Feed) -> _BackwardWriter:
        values = self._run_forward(feed)
        tape = _empty_tape(self._net, values, fed=feed)
        writer = _BackwardWriter(self._net, tape, self._float_selections)
        writer.follow_roots(self._roots, values)
        writer.write(self._outputs, self._seed)
        return writer

    def _run_forward(self, feed: Feed) -> dict[str, Lazy]:
        """Return every tensor of the forward pass: constant, fed or computed."""
        net = self._net
        values = dict(feed)
        if net.nodes:
            session = self._engine.part(net, list(net.nodes.values()), feed, list(net.producer), optimise=False)
            values |= session.run(feed)
        return net.stored | {name: Lazy.of(x) for name, x in values.items() if isinstance(x, np.ndarray)}


def _value_reads(node: Node) -> tuple[str, ...]:
    """Return those inputs of a node whose values, and not just their shape or type, affect its outputs."""
    if node.op in op_types(Trait.READS_SHAPE):
        return ()
    if node.op == "CastLike":
        return node.reads[:1]
    return node.reads


def _empty_tape(net: Net, values: Mapping[str, Lazy], fed: Collection[str]) -> Tape:
    """Return a tape that knows the shapes of the `values`, and the small ones that do not depend on what is `fed`."""
    varying = set(fed)
    for node in net.nodes.values():
        if not varying.isdisjoint(_value_reads(node)):
            varying.update(node.outputs)
    shapes = {name: tuple(tensor.dims) for name, tensor in net.sparse.items()}
    fixed = {}
    for name, value in values.items():
        shapes[name] = value.shape
        if value.size <= MAX_FIXED_SIZE and name not in varying:
            fixed[name] = value.read().copy()
    return Tape(net.opset, shapes, fixed)


class _BackwardWriter:
    """Writes the nodes of a backward pass onto a tape.

    Where a node has no gradient, its input gets a gradient of zero and is noted in `nodes_without_gradient`. Earlier
    layers then get gradients only by other paths, or from seeds of their own. No gradient passes through the
    `float_selections`, whose sizes vary, since the tape's shapes are fixed.
    """

    def __init__(self, net: Net, tape: Tape, float_selections: set[str]) -> None:
        self.tape = tape
        self.nodes_without_gradient: dict[str, Node] = {}  # by the input at which the pass stops
        self._net = net
        self._float_selections = float_selections
        self._after_roots: set[str] = set()  # the roots, and the float or quantised values that depend on them
        self._quantised: set[str] = set()  # those of them that are quantised

    def follow_roots(self, roots: Collection[str], values: Mapping[str, Lazy]) -> None:
        """Find the values that depend on a root. Integers count only if they are quantised floats."""
        self._after_roots.update(roots)
        for node in self._net.nodes.values():
            reads = _value_reads(node)
            if self._after_roots.isdisjoint(reads):
                continue
            is_quantised_path = is_quantised(node) or not self._quantised.isdisjoint(reads)
            for name in filter(None, node.outputs):
                is_integer = name in values and values[name].dtype != np.float32
                if is_integer and is_quantised_path:
                    self._quantised.add(name)
                if is_quantised_path or not is_integer:
                    self._after_roots.add(name)

    def write(self, outputs: Sequence[str], seed: Seed) -> None:
        """Seed the `outputs`, and pass their gradients back through the nodes, from the last to the first."""
        for name in outputs:
            if name in self._after_roots and name not in self._quantised:
                self.tape.shares[name] = [seed(self.tape, name)]

        # A selection gets no gradient, but the pass must go on through it, to find the values that it blocks.
        selections_reached: set[str] = set()
        for node in reversed(self._net.nodes.values()):
            if self.tape.shares.keys().isdisjoint(node.outputs) and selections_reached.isdisjoint(node.outputs):
                continue
            rule = self._gradient_rule(node)
            for index, name in enumerate(node.inputs + node.captures):
                if name not in self._after_roots:
                    continue
                if name in self._float_selections:
                    selections_reached.add(name)
                else:
                    self._pass_to_input(node, rule, index, name)

    def _gradient_rule(self, node: Node) -> GradientRule | None:
        """Return the op's gradient rule, or None if it has none or that cannot be used on this node."""
        op = op_of(node)
        if not self.tape.shape.keys() >= {*node.reads, node.outputs[0]}:  # a sequence, or an output left out
            return None
        if not self._float_selections.isdisjoint((*node.reads, *node.outputs)):
            return None
        if node.outputs[0] in self._quantised:
            return None
        outputs_with_gradient = {index for index, name in enumerate(node.outputs) if name in self.tape.shares}
        if op.outputs and not outputs_with_gradient.issubset(op.outputs):
            return None
        return op.gradient

    def _pass_to_input(self, node: Node, rule: GradientRule | None, index: int, name: str) -> None:
        """Add a node's share to the gradient of its input `name`, which is at `index`."""
        if rule is None or name in self._quantised:
            self._stop_at(name, node)
            return
        try:
            share = rule(self.tape, node, self.tape.gradient(node.outputs[0]), index)
        except NoGradient:
            self._stop_at(name, node)
            return
        if share:
            self.tape.shares.setdefault(name, []).append(share)

    def _stop_at(self, name: str, node: Node) -> None:
        """Note that `node` passes no gradient to its input `name`."""
        zeros = self.tape.zeros(self.tape.shape.get(name, ()))
        self.tape.shares.setdefault(name, [zeros])
        if name in self.tape.shape and name not in self._quantised:
            self.nodes_without_gradient[name] = node
