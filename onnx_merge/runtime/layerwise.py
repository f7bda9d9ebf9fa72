"""Advances batches through a net stage by stage, so that each node sees each batch once."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import Lazy, Store
from ..graph.core.net import Net, Node
from ..settings import SETTINGS
from .engine import Engine, Session
from .masks import is_mask
from .samples import Batch


@dataclass
class _Position:
    """How far one batch has come, and the values that are still needed."""

    done: frozenset[int]
    values: dict[str, Any]


class LayerwiseRunner:
    """A batch advances only when a value of it is asked for, so early layers can make do with few batches.

    The net may be edited between calls, anywhere beyond the values fetched so far.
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
        """`goals` are the furthest values that will be fetched. The `pinned` values are fed, and not computed."""
        self._pinned = set(pinned)
        self.engine, self.net, self.batches = engine, net, batches
        self.store, self._optimise = store or Store(), optimise
        self._users: dict[str, list[int]] = {}
        for node in net.upstream(goals):
            for name in node.reads:
                self._users.setdefault(name, []).append(node.key)
        self._inputs = [*(value.name for value in net.inputs), *pinned]
        self._masks = [name for name in self._inputs if is_mask(name)]
        start: frozenset[int] = frozenset()
        self._positions = [_Position(start, {}) for _ in batches]

    def fetch(self, names: Iterable[str], count: int | None = None, advance: bool = True) -> Iterator[dict[str, Any]]:
        """The named values and any padding mask, for each of the first `count` batches."""
        names = list(dict.fromkeys(names))
        positions = [p if advance else _Position(p.done, dict(p.values)) for p in self._positions[:count]]
        cohorts = itertools.groupby(zip(self.batches, positions), lambda pair: pair[1].done)
        for cohort in [list(members) for _, members in cohorts]:
            yield from self._run(cohort, names)

    def advance_to(self, name: str, count: int | None = None) -> None:
        """So that later fetches without `advance` start from here."""
        for _ in self.fetch([name], count):
            pass

    def _run(self, cohort: list[tuple[Batch, _Position]], names: list[str]) -> Iterator[dict[str, Any]]:
        net, first = self.net, cohort[0][1]
        computed = [name for name in names if not net.held(name)]
        needed = net.upstream(computed, lambda name: name in first.values or name in self._pinned)
        stages = self._divide([node for node in needed if not net.constant(node.outputs[0])])
        for number, stage in enumerate(stages):
            later = {name for rest in stages[number + 1 :] for node in rest for name in node.reads}
            done, last = first.done | {node.key for node in stage}, number == len(stages) - 1
            made = [name for node in stage for name in node.outputs if name]
            live = {n for n in (*first.values, *made) if not done.issuperset(self._users.get(n, ()))}
            wanted = live | later | set(names)
            session: Session | None = None
            for batch, position in cohort:
                values = _Values(batch, position.values, net)
                if outputs := [name for name in made if name in wanted]:
                    session = session or self._open(stage, values, outputs)
                    fresh = session.run(values)
                else:
                    fresh = {}
                values.update(fresh)
                result = {name: values[name] for name in names + self._masks} if last else None
                stays = live if last else wanted
                kept = {name: value for name, value in position.values.items() if name in stays}
                position.done, position.values = done, kept
                kept |= {name: self._keep(value) for name, value in fresh.items() if name in stays}
                if result is not None:
                    yield result

    def _open(self, stage: list[Node], values: _Values, outputs: list[str]) -> Session:
        read = dict.fromkeys(name for node in stage for name in node.reads)
        given = {name: values[name] for name in read if name in self._inputs or name in values.held}
        return self.engine.part(self.net, stage, given, outputs, self._optimise)

    def _keep(self, value: Any) -> Any:
        return self.store.keep(value) if isinstance(value, np.ndarray) else value

    def _divide(self, nodes: list[Node]) -> list[list[Node]]:
        """Runs of nodes whose weights fit in memory together."""
        stages: list[list[Node]] = [[]]
        total = 0
        for node in nodes:
            size = sum(value.nbytes for name in node.reads if (value := self.net.constant(name)))
            if total and size and total + size > SETTINGS.memory:
                stages.append([])
                total = 0
            stages[-1].append(node)
            total += size
        return stages


class _Values(dict[str, Any]):
    """The values of one batch, each read from where it waits when first asked for."""

    def __init__(self, batch: Batch, held: dict[str, Any], net: Net) -> None:
        self.held, self._batch, self._net = held, batch, net

    def __missing__(self, name: str) -> Any:
        value = self.held[name] if name in self.held else self._net.held(name)
        if value is None:
            self.update(self._batch.read())
        else:
            self[name] = value.read() if isinstance(value, Lazy) else value
        return self.get(name)
