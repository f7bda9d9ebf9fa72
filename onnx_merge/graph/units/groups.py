"""Groups: the sets of interchangeable units that the trace leaves, each with its producers and consumers."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ...arrays import Array
from ..core.net import Net
from ..layers.layer import Layer, find_layers
from ..layers.sharing import find_ties, find_weights, tie_units
from ..layers.tables import find_tables
from ..ops import QUANTISED, is_quantised, trace
from ..ops.macs import holds_layers
from ..shapes.observed import Observed
from ..shapes.selection import selection_depths
from .tracer import Tracer, varying

MAX_WIDTH = 16384
SELECTED = "the model itself picks the rows that they work on, and any edit changes its pick"


@dataclass(eq=False)
class Group:
    units: Array  # ids, in the order of the first producer's rows
    parts: Array  # for each unit, its share of a grouped Conv; all shares keep equal widths
    name: str = ""
    kind: str = "neurons"  # or channels, heads
    residual: bool = False
    frozen: str | None = None  # the reason
    inexact: str | None = None  # why no unit can go without a refit, if so
    rows: dict[Layer, Array] = field(default_factory=dict)  # producer -> [units, rows of each]
    columns: dict[Layer, Array] = field(default_factory=dict)  # consumer -> [units, columns of each]

    @property
    def width(self) -> int:
        return len(self.units)

    @property
    def part_count(self) -> int:
        return int(self.parts.max()) + 1

    def keep_only(self, alive: Array, units: Array) -> None:
        """Of this group, leave just `units` (ids) marked in `alive`."""
        alive[self.units] = False
        alive[units] = True

    def matches(self, pattern: str) -> bool:
        names = [self.name, *(layer.name for layer in self.rows)]
        return any(name == pattern or fnmatchcase(name, pattern) for name in names)


class Structure:
    """A net's layers, units and groups. Indices always refer to the net as it was loaded."""

    def __init__(self, net: Net, seen: Observed, selections: float = math.inf) -> None:
        """A layer whose rows have come through more `selections` than so many is left out; see selection.py."""
        self.net, self.seen = net, seen
        layers = find_layers(net, seen)
        depths = selection_depths(net)
        self.selected = [layer for layer in layers.values() if depths.get(layer.input, 0) > selections]
        self.layers = {key: layer for key, layer in layers.items() if layer not in self.selected}
        self.trace = t = trace(net, seen, self.layers)
        self.weights = find_weights(net, self.layers.values())
        self.tables = find_tables(t)
        tie_units(t, self.weights)
        ends = [np.concatenate([np.zeros(0, int), *(tie[side] for tie in t.ties)]) for side in (0, 1)]
        links = coo_array((np.ones(len(ends[0]), bool), tuple(ends)), shape=(t.count + 1,) * 2)
        self.unit_count, self.unit = connected_components(links, directed=False)  # label -> unit
        self.ties = find_ties(t, self.unit, self.weights)
        self.group_of = np.full(self.unit_count, -1)  # unit -> index in `groups`
        self.groups = self._find_groups()
        self._attach_layers()
        self._divide_into_parts()

    @property
    def remarks(self) -> list[str]:
        """What a user should know about weights that belong to no group."""
        nodes, remarks = list(self.net.nodes.values()), []
        if any(map(is_quantised, nodes)):
            remarks.append(f"the model {QUANTISED}")
        if any(map(holds_layers, (node.proto for node in nodes))):
            remarks.append("layers inside subgraphs (If, Loop, Scan) are left alone")
        if self.net.shell.functions:
            remarks.append("its local functions cannot be inlined, so the layers in them are left alone")
        if self.net.shell.graph.sparse_initializer:
            remarks.append("sparse initializers are left alone")
        if self.selected:
            remarks.append(f"{len(self.selected)} layers from '{self.selected[0].name}' on are left alone: {SELECTED}")
        elif not self.layers:
            remarks.append("it has no Gemm, MatMul or Conv with constant float weights")
        return remarks

    def row_units(self, layer: Layer) -> Array:
        return self.unit[self.trace.rows[layer.key]]

    def column_units(self, layer: Layer) -> Array | None:
        return self.unit[self.trace.columns[layer.key]] if layer.key in self.trace.columns else None

    def masks(self, layer: Layer, alive: Array) -> tuple[Array, Array]:
        """Which rows and which input columns of a layer belong to `alive` units."""
        columns = self.column_units(layer)
        return alive[self.row_units(layer)], np.ones(layer.inputs, bool) if columns is None else alive[columns]

    def unit_axes(self, labels: Array) -> list[int]:
        """The axes along which the unit changes. A value that can narrow has exactly one."""
        units = self.unit[labels]
        return [axis for axis in varying(units) if (units != units.take([0], axis)).any()]

    def _obstacles(self, t: Tracer) -> Iterator[tuple[Array, str]]:
        for layer in self.selected:
            if layer.input in t.labels:
                yield t.labels[layer.input], f"'{layer.name}' reads it, and is left alone"
        yield from t.frozen
        for table in self.tables:
            tied = [side[x.key] for x in table.layers for side in (t.rows, t.columns) if x.key in side]
            yield from ((labels, f"it is tied to the embedding '{table.lookups[0].name}'") for labels in tied)
        yield from ((labels, reason) for labels, axis, reason in t.held if axis in self.unit_axes(labels))
        for name, labels in t.labels.items():
            if len(varying(labels)) > 1 and len(self.unit_axes(labels)) > 1:
                yield labels, f"{self.net.source(name)} spreads its units over several axes, as a channel shuffle does"

    def _find_groups(self) -> list[Group]:
        """Units that appear in the same values, equally often, are interchangeable."""
        t, rng = self.trace, np.random.default_rng(0)
        obstacles = list(self._obstacles(t))
        reason = np.full(self.unit_count, -1)
        for index, (labels, _) in reversed(list(enumerate(obstacles))):
            reason[self.unit[labels]] = index
        signature = (reason >= 0).astype(np.uint64)
        for labels in (*t.labels.values(), *t.rows.values()):
            np.add.at(signature, self.unit[labels].ravel(), rng.integers(2**64, dtype=np.uint64))
        groups: list[Group] = []
        for key, labels in t.rows.items():
            units = self.unit[labels]
            units = units[np.sort(np.unique(units, return_index=True)[1])]
            while len(units := units[self.group_of[units] < 0]):
                members = units[signature[units] == signature[units[0]]]
                self.group_of[members] = len(groups)
                group = Group(members, np.zeros(len(members), int), self.layers[key].name)
                group.kind = "channels" if self.layers[key].kernel.window.size else "neurons"
                group.frozen = obstacles[first][1] if (first := reason[members[0]]) >= 0 else None
                groups.append(group)
        for mark, found in t.marks.items():
            for index in {int(i) for labels in found for i in np.unique(self.group_of[self.unit[labels]])} - {-1}:
                if mark == "heads":
                    groups[index].kind = "heads"
                else:
                    groups[index].residual = True
        for labels, why in t.inexact:
            for index in np.setdiff1d(self.group_of[self.unit[labels]], [-1]):
                groups[index].inexact = why
        seen: Counter[str] = Counter()
        for group in groups:
            seen[group.name] += 1
            group.name += f"#{seen[group.name]}" if seen[group.name] > 1 else ""
        return groups

    def _attach_layers(self) -> None:
        place = np.zeros(self.unit_count, int)
        for group in self.groups:
            place[group.units] = np.arange(group.width)
        for layer in self.layers.values():
            for side, units in (("rows", self.row_units(layer)), ("columns", self.column_units(layer))):
                if units is None:
                    continue
                for index in np.setdiff1d(self.group_of[units], [-1]):
                    group, at = self.groups[index], np.flatnonzero(self.group_of[units] == index)
                    at = at[np.argsort(place[units[at]], kind="stable")]
                    getattr(group, side)[layer] = at.reshape(group.width, -1)
        for group in self.groups:
            group.residual &= len({self.weights[layer] for layer in group.rows}) > 1
            if group.width == 1:
                group.frozen = group.frozen or "its units are tied into one"
            elif not group.columns:
                group.frozen = group.frozen or "no layer reads it"
            elif max(layer.inputs // at.shape[1] for layer, at in group.columns.items()) > MAX_WIDTH:
                group.frozen = group.frozen or f"a layer that reads it is over the limit of {MAX_WIDTH} units"

    def _divide_into_parts(self) -> None:
        for group in self.groups:
            sides = [(layer, at, layer.units) for layer, at in group.rows.items()]
            sides += [(layer, at, layer.inputs) for layer, at in group.columns.items()]
            for layer, at, total in (side for side in sides if side[0].kernel.parts > 1):
                share = at // (total // layer.kernel.parts)
                parts = np.unique(group.parts * layer.kernel.parts + share[:, 0], return_inverse=True)[1]
                if at.size == total and (share == share[:, :1]).all() and np.ptp(np.bincount(parts)) == 0:
                    group.parts = parts
                else:
                    group.frozen = group.frozen or f"the groups of Conv '{layer.name}' would get unequal widths"
