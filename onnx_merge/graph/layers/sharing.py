"""A weight with all the layers that use it: it is read once, and an edit reaches every use."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ...arrays import Array
from ..core.aliases import Slot, Tie, alias, name_at
from ..core.net import Net
from .layer import Layer


@dataclass(frozen=True, eq=False)
class Weight:
    """A table with the layers that use it. Most have one use.

    Layers that read the table transposed, as a tied decoder does, have another `Weight` with the same `tie`.
    """

    sets: tuple[tuple[Layer, ...], ...]  # the uses; those of a set share their bias and normalisation too
    tie: Tie

    @property
    def uses(self) -> list[Layer]:
        """All its layers, in the order of their keys."""
        return sorted((layer for uses in self.sets for layer in uses), key=lambda layer: layer.key)

    @property
    def lead(self) -> Layer:
        """The first use, through which the table is read and written."""
        return self.sets[0][0]

    @property
    def shared(self) -> bool:
        """Whether more than one layer reads it, in either direction."""
        return bool(self.tie.others)

    @property
    def two_way(self) -> bool:
        """Whether its columns are the rows of other layers."""
        return len(self.tie.slots) > sum(len(uses) for uses in self.sets)

    @property
    def uniform(self) -> bool:
        """Whether all that read it compute one function."""
        return len(self.sets) == 1 and not self.two_way

    def gains(self, net: Net) -> list[Array]:
        """Return, for each set, what it multiplies the rows of the table by: `[out]`, or `[1]` if `uniform`."""
        if self.uniform:
            return [np.ones(1)]
        return [uses[0].scale(net) for uses in self.sets]

    def read(self, net: Net) -> tuple[Array, list[Array]]:
        """Return the table `[out, in, taps]`, and each set's bias `[out]`. Neither may be written to.

        The table of a `uniform` weight has its normalisation folded in. Any other is as stored; see `gains`.
        """
        table, lead_bias = self.lead.read(net)
        if not self.uniform:
            stored = net.array(self.lead.weight_name(net))
            table = self.lead.kernel.table(stored.astype(table.dtype, copy=False))
        other_biases = [uses[0].read(net)[1] for uses in self.sets[1:]]
        return table, [lead_bias, *other_biases]

    def write(self, net: Net, table: Array, biases: Sequence[Array], exact: bool = False) -> None:
        """Store a table and biases as `read` gives them, for all uses. See `Layer.write` for `exact`."""
        if self.shared:  # The uses are written one by one, so try a copy first: an overflow must leave `net` as it was.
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
        values = self.lead.kernel.from_table(table)
        axes = self.tie.axes(weight_slot(self.lead))
        if axes:
            values = values.transpose(np.argsort(axes).tolist())
        self.lead.put(net, self.tie.first, values, exact)
        self.tie.spread(net)


def weight_slot(layer: Layer) -> Slot:
    """Return the node input that holds a layer's weight."""
    return layer.key, layer.kernel.weight


def _share_bias(net: Net, uses: Sequence[Layer]) -> None:
    """Give the other uses the first one's bias, if that has been edited."""
    first_slot = uses[0].bias_slot(net)
    if first_slot is None or name_at(net, first_slot) not in net.origin:
        return
    bias = name_at(net, first_slot)
    beta = net.nodes[first_slot[0]].attrs.get("beta")
    for layer in uses[1:]:
        slot = layer.bias_slot(net)
        if slot is None:
            net.insert_after(layer.key, "Add", bias)
            continue
        key, index = slot
        net.rewire(key, index, bias)
        if "beta" in net.nodes[key].attrs:
            net.set_attribute(key, "beta", beta)


def grouped[T](pairs: Iterable[tuple[Hashable, T]]) -> list[list[T]]:
    """From pairs of a key and an item, return a list of the items of each key, in the order they came."""
    groups: dict[Hashable, list[T]] = {}
    for key, item in pairs:
        groups.setdefault(key, []).append(item)
    return list(groups.values())


def root_axes(net: Net, layer: Layer) -> tuple[int, int]:
    """Return the axes of the weight's root (see `Alias`) that hold the layer's rows and its columns."""
    axes = alias(net, layer.weight_name(net)).axes
    first, second = axes[:2] if layer.kernel.window.size else axes[-2:]
    return (second, first) if layer.kernel.inputs_first else (first, second)


def find_weights(net: Net, layers: Collection[Layer]) -> dict[Layer, Weight]:
    """Return the `Weight` of each layer. Layers that read one table in one direction get the same object."""
    weights: dict[Layer, Weight] = {}
    for tied in grouped((_table_signature(net, layer), layer) for layer in layers):
        tie = Tie.of(net, [weight_slot(layer) for layer in tied])
        for uses in grouped((root_axes(net, layer), layer) for layer in tied):
            sets = grouped((_bias_signature(net, layer), layer) for layer in uses)
            weight = Weight(tuple(tuple(alike) for alike in sets), tie)
            weights |= dict.fromkeys(uses, weight)
    return {layer: weights[layer] for layer in layers}


def _table_signature(net: Net, layer: Layer) -> Hashable:
    """Return a value that is equal for layers that read one table, transposed or not."""
    view = alias(net, layer.weight_name(net))
    tap_axes = view.axes[2:] if layer.kernel.window.size else None
    return view.root, view.types, frozenset(root_axes(net, layer)), tap_axes, layer.kernel.parts, layer.affine


def _bias_signature(net: Net, layer: Layer) -> Hashable:
    """Return a value that is equal for layers that scale and shift their products alike."""
    node = net.nodes[layer.key]
    settings = [node.attrs.get("alpha", 1.0), node.attrs.get("beta", 1.0)]
    operands = [node.input(2)]
    for key in layer.tail:
        follower = net.nodes[key]
        operands += follower.inputs
        if follower.attrs:
            settings.append(follower.attrs)
    constants = [alias(net, name) for name in operands if net.constant(name)]
    return layer.out_rank - layer.kernel.out_axis, repr(settings), *constants
