"""Reverse-mode differentiation: a forward pass, a loss's seeds and the backward pass as one onnxruntime graph."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..arrays import Array, Feed, Lazy
from ..graph.lift import lift, single
from ..graph.net import Net, Node
from ..graph.ops.gradients import GRADIENTS
from ..graph.ops.gradients.tape import NoGradient, Tape
from .engine import HANDED_OVER_BYTES, Engine, Session

Seed = Callable[[Tape, str], str]  # writes the loss's gradient at one output; it may read further fed values


def fed_seed(tape: Tape, name: str) -> str:
    """The gradient at each output is fed, as `NAME/seed`."""
    return f"{name}/seed"


class Backward:
    """Gradients at the `roots`, which are values or constants of `net`. All floats are float32.

    A feed may override any constant. Each set of input shapes gets a graph of its own, in which all shapes are fixed.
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
        self._net, self._engine = lift(net, [*outputs, *values]), engine
        self._outputs, self._roots, self._seed, self._values = outputs, roots, seed, values
        self._graphs: dict[object, tuple[Session, dict[str, str]]] = {}
        self._lock, self._names = threading.Lock(), set(net.producer)
        # Large weights are fed, so that all the graphs share them.
        self._shared = {name: x.read() for name, x in self._net.stored.items() if x.nbytes > HANDED_OVER_BYTES}

    def run(self, feed: Mapping[str, Array]) -> tuple[Feed, Feed]:
        """The gradient at each root that the outputs depend on, and the forward pass's `values`."""
        feed = self._complete(feed)
        with self._lock:
            key = tuple(feed[value.name].shape for value in self._net.inputs)
            self._graphs[key] = session, names = self._graphs.pop(key, None) or self._compile(feed)
            if len(self._graphs) > 16:
                del self._graphs[next(iter(self._graphs))]
        found = feed | session.run(feed)
        return {root: found[name] for root, name in names.items()}, {name: found[name] for name in self._values}

    def gaps(self, feed: Mapping[str, Array]) -> dict[str, Node]:
        """The values at which the backward pass stops short of a root, each with the node that has no gradient."""
        return {n: node for n, node in self._record(*self._observe(self._complete(feed))) if n in self._names}

    def _complete(self, feed: Mapping[str, Array]) -> Feed:
        return self._shared | {name: single(x) for name, x in feed.items()}

    def _observe(self, feed: Feed) -> tuple[Tape, set[str]]:
        """A tape for these shapes, and the float values that depend on a root."""
        net, nodes = self._net, list(self._net.nodes.values())
        found: dict[str, Any] = feed | self._engine.part(net, nodes, feed, list(net.producer), False).run(feed)
        values = net.stored | {name: Lazy.of(x) for name, x in found.items() if isinstance(x, np.ndarray)}
        varying, reached = set(feed), set(self._roots)
        for node in (node for node in nodes if node.op not in ("Shape", "Size")):
            varying.update(() if varying.isdisjoint(node.reads) else node.outputs)
            if not reached.isdisjoint(node.reads):
                reached.update(n for n in node.outputs if n and (n not in values or values[n].dtype == np.float32))
        fixed = {name: x.read().copy() for name, x in values.items() if x.size <= 64 and name not in varying}
        return Tape(net.opset, {name: x.shape for name, x in values.items()}, fixed), reached

    def _record(self, tape: Tape, reached: set[str]) -> Iterator[tuple[str, Node]]:
        """Write the backward pass. Past each gap, which is yielded, it goes on only from the seeds."""
        tape.shares |= {name: [self._seed(tape, name)] for name in self._outputs if name in reached}
        for node in reversed(self._net.nodes.values()):
            if tape.shares.keys().isdisjoint(node.outputs):
                continue
            rule = GRADIENTS.get((node.domain, node.op))
            whole = tape.shape.keys() >= {*node.reads, node.outputs[0]}  # no sequence, and no output left out
            usable = whole and (node.op == "Split" or tape.shares.keys().isdisjoint(node.outputs[1:]))
            for index, name in enumerate(node.inputs + node.captures):
                try:
                    if name in reached and not (rule and usable):
                        raise NoGradient
                    if name in reached and rule and (share := rule(tape, node, tape.gradient(node.outputs[0]), index)):
                        tape.shares.setdefault(name, []).append(share)
                except NoGradient:
                    tape.shares.setdefault(name, [tape.zeros(tape.shape.get(name, ()))])
                    if name in tape.shape:
                        yield name, node

    def _compile(self, feed: Feed) -> tuple[Session, dict[str, str]]:
        tape, reached = self._observe(feed)
        list(self._record(tape, reached))
        names = {root: tape.gradient(root) for root in self._roots if root in tape.shares}
        stored = self._net.stored | {name: Lazy.of(x) for name, x in tape.constants.items()}
        whole = Net(self._net.shell, [node.proto for node in self._net.nodes.values()] + tape.nodes, stored)
        outputs = [name for name in dict.fromkeys([*names.values(), *self._values]) if name not in feed]
        return replace(self._engine, pooled=not self._graphs).part(whole, whole.upstream(outputs), feed, outputs), names
