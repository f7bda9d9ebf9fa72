"""A weight with all the layers that use it: it is read once, and an edit reaches every use."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ...arrays import Array
from ..core.aliases import Slot, Tie, alias, name_at
from ..core.net import Net
from ..units.tracer import Tracer
from .layer import Layer


@dataclass(frozen=True, eq=False)
class Weight:
    """Most have one use. Layers that read it transposed, as a tied decoder does, have another with the same `tie`."""

    sets: tuple[tuple[Layer, ...], ...]  # the uses; those of a set share their bias and normalisation too
    tie: Tie

    @property
    def uses(self) -> list[Layer]:
        return sorted((layer for uses in self.sets for layer in uses), key=lambda layer: layer.key)

    @property
    def lead(self) -> Layer:
        return self.sets[0][0]

    @property
    def shared(self) -> bool:
        return bool(self.tie.others)

    @property
    def two_way(self) -> bool:
        """Whether its columns are the rows of other layers."""
        return len(self.tie.slots) > sum(map(len, self.sets))

    @property
    def uniform(self) -> bool:
        """Whether all that read it compute one function."""
        return len(self.sets) == 1 and not self.two_way

    def gains(self, net: Net) -> list[Array]:
        """For each set, what it multiplies the rows of the table by."""
        return [np.ones(1)] if self.uniform else [uses[0].scale(net) for uses in self.sets]

    def read(self, net: Net) -> tuple[Array, list[Array]]:
        """The table, and each set's bias. Neither may be written to."""
        table, bias = self.lead.read(net)
        if not self.uniform:
            table = self.lead.kernel.table(net.array(self.lead.weight_name(net)).astype(table.dtype, copy=False))
        return table, [bias, *(uses[0].read(net)[1] for uses in self.sets[1:])]

    def write(self, net: Net, table: Array, biases: Sequence[Array], exact: bool = False) -> None:
        """As `Layer.write`, for all uses."""
        if self.shared:  # a trial, since the uses are written one by one
            self._write(net.copy(), table, biases, exact)
        self._write(net, table, biases, exact)

    def _write(self, net: Net, table: Array, biases: Sequence[Array], exact: bool) -> None:
        for uses, gain, bias in zip(self.sets, self.gains(net), biases):
            uses[0].write(net, table if self.uniform else table * gain[:, None, None], bias, exact)
            _share_bias(net, uses)
        if self.uniform:
            self.tie.spread(net)
        else:
            self.put(net, table, exact)

    def put(self, net: Net, table: Array, exact: bool = False) -> None:
        """Store a table as it is, whatever the gains."""
        values, axes = self.lead.kernel.from_table(table), self.tie.axes(weight_slot(self.lead))
        self.lead.put(net, self.tie.first, values.transpose(np.argsort(axes).tolist()) if axes else values, exact)
        self.tie.spread(net)


def weight_slot(layer: Layer) -> Slot:
    return layer.key, layer.kernel.weight


def _share_bias(net: Net, uses: Sequence[Layer]) -> None:
    """Give the other uses the first one's bias, if that is new."""
    if (slot := uses[0].bias_slot(net)) and (name := name_at(net, slot)) in net.origin:
        for layer in uses[1:]:
            if own := layer.bias_slot(net):
                net.rewire(*own, name)
                if "beta" in net.nodes[own[0]].attrs:
                    net.set_attribute(own[0], "beta", net.nodes[slot[0]].attrs.get("beta"))
            else:
                net.insert_after(layer.key, "Add", name)


def grouped[T](pairs: Iterable[tuple[Hashable, T]]) -> list[list[T]]:
    """The items of equal keys, in the order they came."""
    found: dict[Hashable, list[T]] = {}
    for key, item in pairs:
        found.setdefault(key, []).append(item)
    return list(found.values())


def sides(net: Net, layer: Layer) -> tuple[int, int]:
    """The axes of the weight's root that hold the layer's rows and its columns."""
    axes = alias(net, layer.weight_name(net)).axes
    first, second = axes[:2] if layer.kernel.window.size else axes[-2:]
    return (second, first) if layer.kernel.inputs_first else (first, second)


def find_weights(net: Net, layers: Collection[Layer]) -> dict[Layer, Weight]:
    def table(layer: Layer) -> Hashable:
        view, kernel = alias(net, layer.weight_name(net)), layer.kernel
        taps = view.axes[2:] if kernel.window.size else None
        return view.root, view.types, frozenset(sides(net, layer)), taps, kernel.parts, layer.affine

    def ending(layer: Layer) -> Hashable:
        node, tail = net.nodes[layer.key], [net.nodes[key] for key in layer.tail]
        names = [node.input(2), *(name for part in tail for name in part.inputs)]
        numbers = [node.attrs.get("alpha", 1.0), node.attrs.get("beta", 1.0), *(x.attrs for x in tail if x.attrs)]
        constants = [alias(net, name) for name in names if net.constant(name)]
        return layer.out_rank - layer.kernel.out_axis, repr(numbers), *constants

    found: dict[Layer, Weight] = {}
    for family in grouped((table(layer), layer) for layer in layers):
        tie = Tie.of(net, [weight_slot(layer) for layer in family])
        for uses in grouped((sides(net, layer), layer) for layer in family):
            sets = grouped((ending(layer), layer) for layer in uses)
            found |= dict.fromkeys(uses, Weight(tuple(map(tuple, sets)), tie))
    return {layer: found[layer] for layer in layers}


def tie_units(t: Tracer, weights: dict[Layer, Weight]) -> None:
    """Each row and each column of a weight is one unit in all its uses."""
    for uses in grouped((weight.tie, layer) for layer, weight in weights.items() if weight.shared):
        ends = [zip(sides(t.net, layer), (t.rows[layer.key], t.columns.get(layer.key))) for layer in uses]
        for side in grouped((axis, (x, labels)) for x, pairs in zip(uses, ends) for axis, labels in pairs):
            traced = [labels for _, labels in side if labels is not None]
            for labels in traced[1:]:
                t.tie(traced[0], labels)
            if traced and (fixed := [layer for layer, labels in side if labels is None]):
                t.freeze(traced[0], f"its weight is shared with {t.net.nodes[fixed[0].key]}, whose input is fixed")


def find_ties(t: Tracer, unit: Array, weights: dict[Layer, Weight]) -> list[Tie]:
    """Shared weights, their shared biases, and any other constant that several nodes read along the same units."""
    net, distinct = t.net, list(dict.fromkeys(weights.values()))
    biases = [[slot for x in uses if (slot := x.bias_slot(net))] for weight in distinct for uses in weight.sets]
    refitted, cuts = {slot for slots in biases for slot in slots}, dict[Slot, tuple[Hashable, ...]]()
    for cut in (cut for cut in t.cuts if (cut.key, cut.index) not in refitted):
        places = tuple(np.trim_zeros(np.array(cut.labels.shape) - 1, "f").tolist())
        cuts[cut.key, cut.index] = (*cuts.get((cut.key, cut.index), ()), places, unit[cut.labels].tobytes())
    others = grouped(
        ((alias(net, name), key), at) for at, key in cuts.items() if net.constant(name := name_at(net, at))
    )
    small = [Tie.of(net, slots) for slots in biases + others if slots[1:] and name_at(net, slots[0])]
    return [*dict.fromkeys(weight.tie for weight in distinct if weight.shared), *small]
