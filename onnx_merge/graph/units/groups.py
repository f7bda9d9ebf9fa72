"""Groups: the sets of interchangeable units that the trace leaves, each with its producers and consumers."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from ...arrays import Array
from ..core.net import Net
from ..layers.layer import Layer, find_layers
from ..layers.sharing import find_weights
from ..layers.tables import find_tables
from ..ops import QUANTISED, is_quantised, trace
from ..ops.macs import holds_layers
from ..shapes.observed import Observed
from ..shapes.selection import selection_depths
from .ties import find_ties, tie_shared_units
from .tracer import Tracer, changing_axes, varying

MAX_WIDTH = 16384  # units that one layer may read; the second moments of its input take the square of that
SELECTED = "the model itself picks the rows that they work on, and any edit changes its pick"
_NONE = -1  # in an array of indices


def name_matches(name: str, pattern: str) -> bool:
    """Whether a name is a pattern as it stands, or matches it as a glob. What has no name matches nothing."""
    return bool(name) and (name == pattern or fnmatchcase(name, pattern))


@dataclass(eq=False)
class Group:
    """Units (neurons, channels or heads) that the same layers write and read, so that any can stand in for another."""

    units: Array  # ids, in the order of the first producer's rows
    parts: Array  # for each unit, its share of a grouped Conv; all shares keep equal widths
    name: str = ""
    kind: str = "neurons"  # or channels, heads
    residual: bool = False  # whether several layers add into it
    frozen: str | None = None  # why it cannot be narrowed, if so
    inexact: str | None = None  # why no unit can go without a refit, if so
    rows: dict[Layer, Array] = field(default_factory=dict)  # producer -> [units, rows of each]
    columns: dict[Layer, Array] = field(default_factory=dict)  # consumer -> [units, columns of each]

    @property
    def width(self) -> int:
        """The number of units."""
        return len(self.units)

    @property
    def part_count(self) -> int:
        """The number of shares that grouped Convs divide the units into."""
        return int(self.parts.max()) + 1

    def keep_only(self, alive: Array, units: Array) -> None:
        """Of this group, leave just `units` (ids) marked in the mask `alive`."""
        alive[self.units] = False
        alive[units] = True

    def matches(self, pattern: str) -> bool:
        """Whether a name or glob matches the group's name, or that of a layer which writes it."""
        names = [self.name, *(layer.name for layer in self.rows)]
        return any(name_matches(name, pattern) for name in names)

    def freeze(self, reason: str) -> None:
        """Forbid narrowing the group. The first reason is the one that is reported."""
        self.frozen = self.frozen or reason


class Structure:
    """A net's layers, units and groups. Indices always refer to the net as it was loaded."""

    def __init__(self, net: Net, seen: Observed, selections: float = math.inf) -> None:
        """Trace a net. A layer whose rows have come through more than so many `selections` is left out.

        A selection is an op that picks rows by their values; see shapes/selection.py.
        """
        self.net = net
        self.seen = seen
        layers = find_layers(net, seen)
        depths = selection_depths(net)
        self.selected = [layer for layer in layers.values() if depths.get(layer.input, 0) > selections]
        self.layers = {key: layer for key, layer in layers.items() if layer not in self.selected}

        self.trace = trace(net, seen, self.layers)
        self.weights = find_weights(net, self.layers.values())
        self.tables = find_tables(self.trace)
        tie_shared_units(self.trace, self.weights)
        self.unit_count, self.unit = _connect_labels(self.trace)  # `unit` maps a label to its unit
        self.ties = find_ties(self.trace, self.unit, self.weights)

        self.group_of = np.full(self.unit_count, _NONE)  # unit -> index in `groups`
        self.groups = self._find_groups()
        self._apply_marks()
        _number_equal_names(self.groups)
        self._attach_layers()
        for group in self.groups:
            group.residual &= len({self.weights[layer] for layer in group.rows}) > 1
            _freeze_if_unfit(group)
            _divide_into_parts(group)

    @property
    def remarks(self) -> list[str]:
        """What a user should know about weights that belong to no group."""
        remarks = []
        if any(is_quantised(node) for node in self.net.nodes.values()):
            remarks.append(f"the model {QUANTISED}")
        remarks += self.subgraph_remarks
        if self.net.shell.functions:
            remarks.append("its local functions cannot be inlined, so the layers in them are left alone")
        if self.net.shell.graph.sparse_initializer:
            remarks.append("sparse initializers are left alone")
        if self.selected:
            remarks.append(f"{len(self.selected)} layers from '{self.selected[0].name}' on are left alone: {SELECTED}")
        elif not self.layers:
            remarks.append("it has no Gemm, MatMul or Conv with constant float weights")
        return remarks

    @property
    def subgraph_remarks(self) -> list[str]:
        """Those of the `remarks` that are about subgraphs. A structure that reaches into them overrides this."""
        if any(holds_layers(node.proto) for node in self.net.nodes.values()):
            return ["layers inside subgraphs (If, Loop, Scan) are left alone"]
        return []

    def row_units(self, layer: Layer) -> Array:
        """Return the unit of each row of a layer, `[out]`."""
        return self.unit[self.trace.rows[layer.key]]

    def column_units(self, layer: Layer) -> Array | None:
        """Return the unit of each column of a layer, `[in]`; None if its input has no units."""
        if layer.key not in self.trace.columns:
            return None
        return self.unit[self.trace.columns[layer.key]]

    def masks(self, layer: Layer, alive: Array) -> tuple[Array, Array]:
        """Return masks of the rows `[out]` and the columns `[in]` of a layer that belong to `alive` units."""
        rows = alive[self.row_units(layer)]
        column_units = self.column_units(layer)
        if column_units is None:
            return rows, np.ones(layer.inputs, bool)
        return rows, alive[column_units]

    def groups_in(self, names: Iterable[str]) -> list[Group]:
        """Return the groups that have units in some values."""
        units = [self.unit[self.trace.labels[name]].ravel() for name in names if name in self.trace.labels]
        return [self.groups[index] for index in self._group_indices(np.concatenate([np.zeros(0, int), *units]))]

    def unit_axes(self, labels: Array) -> list[int]:
        """Return the axes along which the unit changes. A value that can narrow has exactly one."""
        return changing_axes(self.unit[labels])

    def _obstacles(self) -> Iterator[tuple[Array, str]]:
        """Yield labels whose units must stay, with the reason. The reason that is best reported comes first."""
        tracer = self.trace
        for layer in self.selected:
            if layer.input in tracer.labels:
                yield tracer.labels[layer.input], f"'{layer.name}' reads it, and is left alone"
        yield from tracer.frozen
        for table in self.tables:
            reason = f"it is tied to the embedding '{table.lookups[0].name}'"
            for layer in table.layers:
                for labels_by_key in (tracer.rows, tracer.columns):
                    if layer.key in labels_by_key:
                        yield labels_by_key[layer.key], reason
        for labels, axis, reason in tracer.held:
            if axis in self.unit_axes(labels):
                yield labels, reason
        for name, labels in tracer.labels.items():
            if len(varying(labels)) > 1 and len(self.unit_axes(labels)) > 1:
                yield labels, f"{self.net.source(name)} spreads its units over several axes, as a channel shuffle does"

    def _signatures(self, is_frozen: Array) -> Array:
        """Return a hash for each unit that is equal for those that appear in the same values, equally often.

        Each value draws a random number, and adds it to a unit's hash for each time that it holds the unit. A frozen
        unit differs from a free one.
        """
        rng = np.random.default_rng(0)
        signatures = is_frozen.astype(np.uint64)
        for labels in (*self.trace.labels.values(), *self.trace.rows.values()):
            np.add.at(signatures, self.unit[labels].ravel(), rng.integers(2**64, dtype=np.uint64))
        return signatures

    def _find_groups(self) -> list[Group]:
        """Group the units of equal signature, and fill in `group_of`. A group is named for its first producer."""
        obstacles = list(self._obstacles())
        first_obstacle = np.full(self.unit_count, _NONE)
        for index in reversed(range(len(obstacles))):
            first_obstacle[self.unit[obstacles[index][0]]] = index
        signatures = self._signatures(is_frozen=first_obstacle != _NONE)

        groups: list[Group] = []
        for key, labels in self.trace.rows.items():
            layer = self.layers[key]
            kind = "channels" if layer.kernel.window.size else "neurons"
            units = _distinct(self.unit[labels])
            ungrouped = units[self.group_of[units] == _NONE]
            while len(ungrouped):
                is_member = signatures[ungrouped] == signatures[ungrouped[0]]
                members = ungrouped[is_member]
                ungrouped = ungrouped[~is_member]
                group = Group(members, np.zeros(len(members), int), layer.name, kind)
                obstacle = first_obstacle[members[0]]
                if obstacle != _NONE:
                    group.frozen = obstacles[obstacle][1]
                self.group_of[members] = len(groups)
                groups.append(group)
        return groups

    def _group_indices(self, units: Array) -> Array:
        """Return the indices of the groups that some units belong to."""
        return np.setdiff1d(self.group_of[units], [_NONE])

    def _apply_marks(self) -> None:
        """Pass on to the groups what the op rules noted about their labels."""
        for labels in self.trace.marks["heads"]:
            for index in self._group_indices(self.unit[labels]):
                self.groups[index].kind = "heads"
        for labels in self.trace.marks["residual"]:
            for index in self._group_indices(self.unit[labels]):
                self.groups[index].residual = True
        for labels, reason in self.trace.inexact:
            for index in self._group_indices(self.unit[labels]):
                self.groups[index].inexact = reason

    def _attach_layers(self) -> None:
        """Fill in each group's `rows` and `columns`."""
        place_in_group = np.zeros(self.unit_count, int)
        for group in self.groups:
            place_in_group[group.units] = np.arange(group.width)

        def positions_by_group(units: Array) -> Iterator[tuple[Group, Array]]:
            """Yield each group among `units`, with the positions of its units: `[width, positions of each]`."""
            for index in self._group_indices(units):
                group = self.groups[index]
                positions = np.flatnonzero(self.group_of[units] == index)
                order = np.argsort(place_in_group[units[positions]], kind="stable")
                yield group, positions[order].reshape(group.width, -1)

        for layer in self.layers.values():
            for group, rows in positions_by_group(self.row_units(layer)):
                group.rows[layer] = rows
            column_units = self.column_units(layer)
            if column_units is not None:
                for group, columns in positions_by_group(column_units):
                    group.columns[layer] = columns


def _connect_labels(tracer: Tracer) -> tuple[int, Array]:
    """Return the number of units, which are the connected sets of tied labels, and the unit of each label."""
    no_labels = np.zeros(0, int)
    starts = np.concatenate([no_labels, *(start for start, _ in tracer.ties)])
    ends = np.concatenate([no_labels, *(end for _, end in tracer.ties)])
    size = tracer.count + 1  # never 0
    links = coo_array((np.ones(len(starts), bool), (starts, ends)), shape=(size, size))
    return connected_components(links, directed=False)


def _distinct(units: Array) -> Array:
    """Return each unit once, in the order of first appearance."""
    _, first_positions = np.unique(units, return_index=True)
    return units[np.sort(first_positions)]


def _number_equal_names(groups: list[Group]) -> None:
    """Tell apart the groups that are named for one layer: `fc`, `fc#2`, `fc#3`."""
    counts: Counter[str] = Counter()
    for group in groups:
        counts[group.name] += 1
        if counts[group.name] > 1:
            group.name += f"#{counts[group.name]}"


def _freeze_if_unfit(group: Group) -> None:
    """Freeze a group that has nothing to choose from, no reader to make up for a deleted unit, or too wide a reader."""
    if group.width == 1:
        group.freeze("its units are tied into one")
    elif not group.columns:
        group.freeze("no layer reads it")
    elif any(layer.inputs // columns.shape[1] > MAX_WIDTH for layer, columns in group.columns.items()):
        group.freeze(f"a layer that reads it is over the limit of {MAX_WIDTH} units")


def _divide_into_parts(group: Group) -> None:
    """Fill in a group's `parts` from the grouped Convs that write or read it."""
    for layer, rows in group.rows.items():
        _divide_by_conv(group, layer, rows, layer.units)
    for layer, columns in group.columns.items():
        _divide_by_conv(group, layer, columns, layer.inputs)


def _divide_by_conv(group: Group, layer: Layer, positions: Array, channels: int) -> None:
    """Subdivide a group's parts by a Conv's own groups, or freeze it if those could not stay equally wide.

    The units lie at `positions` `[width, positions of each]` among the Conv's input or output `channels`.
    """
    conv_groups = layer.kernel.parts
    if conv_groups <= 1:
        return
    conv_group = positions // (channels // conv_groups)
    pairs: Array = group.parts * conv_groups + conv_group[:, 0]
    _, parts = np.unique(pairs, return_inverse=True)
    fills_conv = positions.size == channels
    units_stay_in_one = (conv_group == conv_group[:, :1]).all()
    equally_wide = np.ptp(np.bincount(parts)) == 0
    if fills_conv and units_stay_in_one and equally_wide:
        group.parts = parts
    else:
        group.freeze(f"the groups of Conv '{layer.name}' would get unequal widths")
