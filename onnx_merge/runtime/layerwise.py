"""Runs batches through a net a few layers at a time, and keeps the values in between, so that no node runs twice."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..arrays import Lazy, Store
from ..graph.core.net import Net, Node
from ..settings import SETTINGS
from .engine import Engine, Session
from .masks import is_mask
from .samples import Batch


@dataclass
class _BatchState:
    """How far one batch has come through the net."""

    batch: Batch
    done: frozenset[int] = frozenset()  # the keys of the nodes that it has passed
    saved: dict[str, Any] = field(default_factory=dict)  # their outputs that are still needed


@dataclass
class _Segment:
    """Nodes that run in one session, on batches that have all come equally far."""

    nodes: list[Node]
    outputs: list[str]  # the values that the session must return
    done: frozenset[int]  # the keys of the nodes that a batch has passed afterwards
    saved: set[str]  # the values that it keeps afterwards
    session: Session | None = None  # opened for the first batch, whose values show the types of the inputs


class LayerwiseRunner:
    """Fetches inner values of a net for many batches, going on from where earlier fetches stopped.

    A batch advances only when a value of it is asked for, so early layers can make do with few batches. The net may be
    edited between fetches, anywhere beyond the values fetched so far.
    """

    def __init__(
        self,
        engine: Engine,
        net: Net,
        batches: Sequence[Batch],
        goals: Iterable[str],
        store: Store | None = None,
        optimise: bool = True,
        pinned: Sequence[str] = (),
    ) -> None:
        """`goals` are the furthest values that will be fetched: a value is saved until the way to them has passed it.

        The `pinned` values are not computed, but fed by the batches like inputs.
        """
        self.engine = engine
        self.net = net
        self.batches = batches
        self.store = store or Store()
        self._optimise = optimise
        self._pinned = set(pinned)
        self._inputs = [*(value.name for value in net.inputs), *pinned]
        self._masks = [name for name in self._inputs if is_mask(name)]
        self._states = [_BatchState(batch) for batch in batches]
        self._readers: dict[str, list[int]] = {}  # for each value, the keys of the nodes that read it
        for node in net.upstream(goals):
            for name in node.reads:
                self._readers.setdefault(name, []).append(node.key)

    def fetch(self, names: Iterable[str], count: int | None = None, advance: bool = True) -> Iterator[dict[str, Any]]:
        """Yield the named values and any padding mask, for each of the first `count` batches (default: all).

        Without `advance` the batches stay where they were, so that the nodes on the way may still be edited.
        """
        names = list(dict.fromkeys(names))
        states = self._states[:count]
        if not advance:
            states = [replace(state) for state in states]
        equally_far = [list(group) for _, group in itertools.groupby(states, lambda state: state.done)]
        for group in equally_far:
            yield from self._fetch_group(group, names)

    def advance_to(self, name: str, count: int | None = None) -> None:
        """Run the first `count` batches up to a value, so that later fetches without `advance` start from there."""
        for _ in self.fetch([name], count):
            pass

    def _fetch_group(self, states: list[_BatchState], names: list[str]) -> Iterator[dict[str, Any]]:
        """Yield the named values for batches that have all come equally far, and so can share sessions."""
        first = states[0]
        node_lists = self._split_by_memory(self._nodes_to_run(first, names))
        for index, nodes in enumerate(node_lists):
            later = node_lists[index + 1 :]
            segment = self._plan_segment(nodes, later, first, names)
            for state in states:
                if later:
                    self._run_segment(segment, state, [])
                else:
                    yield self._run_segment(segment, state, names + self._masks)

    def _nodes_to_run(self, state: _BatchState, names: list[str]) -> list[Node]:
        """Return the nodes that lead from a batch's inputs and saved values to the named values."""
        net = self.net
        computed = [name for name in names if not net.held(name)]
        needed = net.upstream(computed, lambda name: name in state.saved or name in self._pinned)
        return [node for node in needed if not net.constant(node.outputs[0])]

    def _split_by_memory(self, nodes: list[Node]) -> list[list[Node]]:
        """Split nodes into consecutive lists whose weights fit in memory together. There is always at least one."""
        node_lists: list[list[Node]] = [[]]
        total_bytes = 0
        for node in nodes:
            constants = [self.net.constant(name) for name in node.reads]
            node_bytes = sum(constant.nbytes for constant in constants if constant)
            if total_bytes and node_bytes and total_bytes + node_bytes > SETTINGS.memory:
                node_lists.append([])
                total_bytes = 0
            node_lists[-1].append(node)
            total_bytes += node_bytes
        return node_lists

    def _plan_segment(
        self, nodes: list[Node], later: list[list[Node]], state: _BatchState, names: list[str]
    ) -> _Segment:
        """Decide which values the `nodes` must return, and which a batch in this `state` keeps after them.

        `later` holds the nodes of the other segments that are yet to run in order to fetch `names`.
        """
        done = state.done | {node.key for node in nodes}
        produced = [name for node in nodes for name in node.outputs if name]
        needed_for_goals = {
            name for name in (*state.saved, *produced) if not done.issuperset(self._readers.get(name, ()))
        }
        read_later = {name for node in itertools.chain(*later) for name in node.reads}
        needed = needed_for_goals | read_later | set(names)
        outputs = [name for name in produced if name in needed]
        return _Segment(nodes, outputs, done, saved=needed if later else needed_for_goals)

    def _run_segment(self, segment: _Segment, state: _BatchState, names: list[str]) -> dict[str, Any]:
        """Advance one batch through a segment, and return the named values."""
        values = _BatchValues(state.batch, state.saved, self.net)
        computed = {}
        if segment.outputs:
            if segment.session is None:
                segment.session = self._open(segment, values)
            computed = segment.session.run(values)
        values.update(computed)
        result = {name: values[name] for name in names}

        # The dictionary is replaced and never changed, since a copy of the state may share it.
        saved = {name: value for name, value in state.saved.items() if name in segment.saved}
        for name, value in computed.items():
            if name in segment.saved:
                saved[name] = self.store.keep(value) if isinstance(value, np.ndarray) else value
        state.done = segment.done
        state.saved = saved
        return result

    def _open(self, segment: _Segment, values: _BatchValues) -> Session:
        read = dict.fromkeys(name for node in segment.nodes for name in node.reads)
        given = {name: values[name] for name in read if name in self._inputs or name in values.saved}
        return self.engine.part(self.net, segment.nodes, given, segment.outputs, self._optimise)


class _BatchValues(dict[str, Any]):
    """The values of one batch. Each is read when first asked for: from those saved, the constants or the batch."""

    def __init__(self, batch: Batch, saved: dict[str, Any], net: Net) -> None:
        self.saved = saved
        self._batch = batch
        self._net = net

    def __missing__(self, name: str) -> Any:
        value = self.saved[name] if name in self.saved else self._net.held(name)
        if value is None:
            self.update(self._batch.read())
        else:
            self[name] = value.read() if isinstance(value, Lazy) else value
        return self.get(name)
