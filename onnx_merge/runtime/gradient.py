"""Reverse-mode differentiation: a forward pass, a loss's seeds and the backward pass as one onnxruntime graph."""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..arrays import Array, Feed, Lazy
from ..graph.core.net import Net, Node
from ..graph.ops import is_quantised, op_of
from ..graph.ops.tape import NoGradient, Tape
from ..graph.rewrites.lift import lift, single
from ..graph.shapes.selection import selecting, selection_depths
from .engine import HANDED_OVER_BYTES, Engine, Session
from .masks import real_tokens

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
        self._selected = set(selection_depths(self._net))
        self._counted = [node.outputs[0] for node in selecting(self._net) if node.outputs[0] not in self._selected]
        self._counter: Session | None = None
        self._graphs: dict[object, tuple[Session, dict[str, str]]] = {}
        self._lock, self._names = threading.Lock(), set(net.producer)
        # Large weights are fed, so that all the graphs share them.
        self._shared = {name: x.read() for name, x in self._net.stored.items() if x.nbytes > HANDED_OVER_BYTES}

    def run(self, feed: Mapping[str, Array]) -> tuple[Feed, Feed]:
        """The gradient at each root that the outputs depend on, and the forward pass's `values`."""
        feed = self._complete(feed)
        with self._lock:
            key = self._shapes(feed)
            session, names = self._graphs.pop(key) if key in self._graphs else self._compile(feed)
            self._graphs[key] = session, names
            if len(self._graphs) > 16:
                del self._graphs[next(iter(self._graphs))]
        found = feed | session.run(feed)
        return {root: found[name] for root, name in names.items()}, {name: found[name] for name in self._values}

    def gaps(self, feed: Mapping[str, Array]) -> dict[str, Node]:
        """The values at which the backward pass stops short of a root, each with the node that has no gradient."""
        return {n: node for n, node in self._record(*self._observe(self._complete(feed))) if n in self._names}

    def _shapes(self, feed: Feed) -> tuple[tuple[int, ...], ...]:
        """What fixes all shapes: those of the inputs, and of what is selected by integers such as a padding mask."""
        shapes = [feed[value.name].shape for value in self._net.inputs]
        if self._counted:
            nodes = self._net.upstream(self._counted)
            self._counter = self._counter or self._engine.part(self._net, nodes, feed, self._counted, False)
            shapes += [value.shape for value in self._counter.run(feed).values()]
        return tuple(shapes)

    def _complete(self, feed: Mapping[str, Array]) -> Feed:
        return self._shared | {name: single(x) for name, x in feed.items()}

    def _observe(self, feed: Feed) -> tuple[Tape, set[str], set[str]]:
        """A tape for these shapes, the values that depend on a root, and those of them that are quantised."""
        net, nodes = self._net, list(self._net.nodes.values())
        found = feed | (self._engine.part(net, nodes, feed, list(net.producer), False).run(feed) if nodes else {})
        values = net.stored | {name: Lazy.of(x) for name, x in found.items() if isinstance(x, np.ndarray)}
        varying, reached, coded = set(feed), set(self._roots), set[str]()
        for node in (node for node in nodes if node.op not in ("Shape", "Size")):
            reads = node.reads[:1] if node.op == "CastLike" else node.reads
            varying.update(() if varying.isdisjoint(reads) else node.outputs)
            if not reached.isdisjoint(reads):
                whole = {n for n in node.outputs if n in values and values[n].dtype != np.float32}
                coded |= whole if is_quantised(node) or not coded.isdisjoint(reads) else set()
                reached.update(n for n in node.outputs if n and (n in coded or n not in whole))
        fixed = {name: x.read().copy() for name, x in values.items() if x.size <= 64 and name not in varying}
        shapes = {name: tuple(x.dims) for name, x in net.sparse.items()} | {n: x.shape for n, x in values.items()}
        return Tape(net.opset, shapes, fixed), reached, coded

    def _record(self, tape: Tape, reached: set[str], coded: set[str]) -> Iterator[tuple[str, Node]]:
        """Write the backward pass. Past each gap, which is yielded, it goes on only from the seeds.

        No gradient passes through a value whose size follows a selection, since the tape's shapes are fixed.
        """
        blocked: set[str] = set()  # those of them that the pass has come to
        tape.shares |= {
            name: [self._seed(tape, name)] for name in self._outputs if name in reached and name not in coded
        }
        for node in reversed(self._net.nodes.values()):
            if tape.shares.keys().isdisjoint(node.outputs) and blocked.isdisjoint(node.outputs):
                continue
            blocked.update(name for name in node.reads if name in self._selected and name in reached)
            op = op_of(node)
            whole = tape.shape.keys() >= {*node.reads, node.outputs[0]}  # no sequence, and no output left out
            seeded = {at for at, name in enumerate(node.outputs) if name in tape.shares}
            whole = whole and self._selected.isdisjoint((*node.reads, *node.outputs))
            rule = op.gradient if whole and seeded.issubset(op.outputs or seeded) else None
            for index, name in enumerate(node.inputs + node.captures):
                if name not in reached or name in self._selected:
                    continue
                try:
                    if not rule or name in coded or node.outputs[0] in coded:
                        raise NoGradient
                    if share := rule(tape, node, tape.gradient(node.outputs[0]), index):
                        tape.shares.setdefault(name, []).append(share)
                except NoGradient:
                    tape.shares.setdefault(name, [tape.zeros(tape.shape.get(name, ()))])
                    if name in tape.shape and name not in coded:
                        yield name, node

    def _compile(self, feed: Feed) -> tuple[Session, dict[str, str]]:
        tape, reached, coded = self._observe(feed)
        list(self._record(tape, reached, coded))
        names = {root: tape.gradient(root) for root in self._roots if root in tape.shares}
        outputs = [name for name in dict.fromkeys([*names.values(), *self._values]) if name not in feed]
        outputs = outputs or [tape.zeros(())]  # a graph needs one
        stored = self._net.stored | {name: Lazy.of(x) for name, x in tape.constants.items()}
        whole = Net(self._net.shell, [node.proto for node in self._net.nodes.values()] + tape.nodes, stored)
        pooled = not self._graphs and real_tokens(feed) is None  # a pool for each of several shapes would add up
        return replace(self._engine, pooled=pooled).part(whole, whole.upstream(outputs), feed, outputs), names
