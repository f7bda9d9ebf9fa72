"""Deletes units: the one place where a net changes shape."""

import numpy as np

from ...arrays import Array, Lazy
from ..core.aliases import Slot, name_at
from ..core.net import Net
from ..layers.kernels import Kernel
from ..layers.layer import Layer
from .groups import Structure
from .tracer import Cut, changing_axes


def narrow(net: Net, structure: Structure, alive: Array) -> Net:
    """Return a copy of `net` with only the units that the mask `alive` `[units]` marks.

    `net` must still have all the units of `structure`, though its weights may have been edited.
    """
    narrowed = net.copy()
    editor = _Editor(narrowed, structure, alive)
    for layer in structure.layers.values():
        rows, columns = structure.masks(layer, alive)
        holds_weight = structure.weights[layer].tie.first[0] == layer.key  # its other users get it from the tie
        if holds_weight and not (rows.all() and columns.all()):
            weight = net.lazy(layer.weight_name(net))
            narrowed.put(layer.key, layer.kernel.weight, _sliced_weight(weight, layer.kernel, rows, columns))
        if not rows.all():
            _slice_new_bias(narrowed, net, structure.net, layer, rows)
    for cut in structure.trace.cuts:
        kept = editor.kept(cut.labels)
        if kept:
            _slice_constant(narrowed, net, cut, *kept)
    for tie in structure.ties:
        tie.spread(narrowed)
    for edit in structure.trace.edits:
        edit(editor)
    for name, labels in structure.trace.labels.items():
        kept = editor.kept(labels)
        if kept:
            narrowed.resized[name] = kept
    return narrowed


def _sliced_weight(weight: Lazy, kernel: Kernel, rows: Array, columns: Array) -> Lazy:
    """Return a weight with only the marked rows and columns of its table. It is sliced when it is read."""

    def read() -> Array:
        return np.ascontiguousarray(kernel.from_table(kernel.table(weight.read())[rows][:, columns]))

    return Lazy(kernel.stored_shape(int(rows.sum()), int(columns.sum())), weight.dtype, read)


def _slice_new_bias(narrowed: Net, net: Net, traced: Net, layer: Layer, rows: Array) -> None:
    """Narrow a bias that `net` has and the `traced` net lacked, as one that merging created. The trace cuts others."""
    slot = layer.bias_slot(net)
    if slot and name_at(net, slot) and not _is_given(traced, slot):
        bias = net.array(name_at(net, slot))
        narrowed.put(*slot, bias.compress(rows, bias.shape.index(layer.units)))


def _is_given(net: Net, slot: Slot) -> bool:
    return slot[0] in net.nodes and bool(name_at(net, slot))


def _slice_constant(narrowed: Net, net: Net, cut: Cut, labels_axis: int, mask: Array) -> None:
    """Narrow a constant along an axis of its labels, unless it is broadcast along that axis."""
    values = net.array(net.nodes[cut.key].inputs[cut.index])
    axis = labels_axis + values.ndim - cut.labels.ndim
    if axis >= 0 and values.shape[axis] > 1:
        narrowed.put(cut.key, cut.index, values.compress(mask, axis))


class _Editor:
    """The `Editor` that the op rules' callbacks are given; see tracer.py."""

    def __init__(self, net: Net, structure: Structure, alive: Array) -> None:
        self.net = net
        self._seen = structure.seen
        self._label_is_alive = alive[structure.unit]

    def kept(self, labels: Array) -> tuple[int, Array] | None:
        """Return the axis that narrows and a mask of what stays along it, or None if all stays."""
        mask = self._label_is_alive[labels]
        if mask.all():
            return None
        (axis,) = changing_axes(mask)
        return axis, np.moveaxis(mask, axis, 0).reshape(mask.shape[axis], -1)[:, 0]

    def set_entries(self, key: int, index: int, entries: dict[int, int]) -> None:
        """Overwrite entries of a node's shape or index input, be it literal or computed."""
        if not entries:
            return
        net = self.net
        name = net.nodes[key].inputs[index]
        if net.constant(name):
            net.put(key, index, _with_entries(net.array(name), entries))
            return
        pieces = self._edited_pieces(name, entries)
        if pieces is None:
            net.rewire(key, index, self._overwritten_at_run_time(name, entries))
        else:
            net.rewire(key, index, net.add_node("Concat", pieces, name, axis=0))

    def _edited_pieces(self, name: str, entries: dict[int, int]) -> list[str] | None:
        """Return the inputs of the Concat that builds a vector, with literals in the place of those that change.

        None if no Concat builds it, or if a piece that changes has other entries that are not known.
        """
        concat = self.net.source(name)
        if concat is None or concat.op != "Concat":
            return None
        pieces = []
        start = 0
        for piece in concat.inputs:
            (length,) = self._seen.shape[piece]
            changes = {at - start: value for at, value in entries.items() if start <= at < start + length}
            start += length
            if not changes:
                pieces.append(piece)
                continue
            known = [0] if length == 1 else self._seen.values(piece)  # a lone entry is overwritten anyway
            if known is None:
                return None
            literal = _with_entries(np.array(known, self._seen.dtype[name]), changes)
            pieces.append(self.net.add_constant(piece, literal))
        return pieces

    def _overwritten_at_run_time(self, name: str, entries: dict[int, int]) -> str:
        """Add `vector × mask + values`, which has the new entries and the vector's others. Returns its name."""
        net = self.net
        ones = np.ones(self._seen.shape[name], self._seen.dtype[name])
        mask = net.add_constant(f"{name}_mask", _with_entries(ones, dict.fromkeys(entries, 0)))
        values = net.add_constant(f"{name}_width", _with_entries(np.zeros_like(ones), entries))
        masked = net.add_node("Mul", [name, mask], name)
        return net.add_node("Add", [masked, values], name)


def _with_entries(vector: Array, entries: dict[int, int]) -> Array:
    vector = vector.copy()
    vector[list(entries)] = list(entries.values())
    return vector
