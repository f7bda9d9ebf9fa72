"""Deletes units: the one place where a net changes shape."""

import numpy as np

from ...arrays import Array, Lazy
from ..core.net import Net
from ..layers.kernels import Kernel
from .groups import Structure
from .tracer import varying


def narrow(net: Net, structure: Structure, alive: Array) -> Net:
    """A copy of `net`, which has all its units still, with only the `alive` ones."""
    editor = _Editor(net.copy(), structure, alive)
    result = editor.net
    for layer in structure.layers.values():
        rows, columns = structure.masks(layer, alive)
        if not (rows.all() and columns.all()) and structure.weights[layer].tie.first[0] == layer.key:
            weight = net.constant(layer.weight_name(net))
            assert weight is not None
            result.put(layer.key, layer.kernel.weight, _sliced_weight(weight, layer.kernel, rows, columns))
        if (
            not rows.all()
            and (slot := layer.bias_slot(net))
            and _is_new(structure, slot)
            and (name := net.nodes[slot[0]].input(slot[1]))
        ):
            bias = net.array(name)
            result.put(*slot, bias.compress(rows, bias.shape.index(layer.units)))
    for cut in structure.trace.cuts:
        if kept := editor.kept(cut.labels):
            values = net.array(net.nodes[cut.key].inputs[cut.index])
            axis = kept[0] + values.ndim - cut.labels.ndim
            if axis >= 0 and values.shape[axis] > 1:
                result.put(cut.key, cut.index, values.compress(kept[1], axis))
    for tie in structure.ties:
        tie.spread(result)
    for edit in structure.trace.edits:
        edit(editor)
    for name, labels in structure.trace.labels.items():
        if kept := editor.kept(labels):
            result.resized[name] = kept
    return result


def _is_new(structure: Structure, slot: tuple[int, int]) -> bool:
    """Whether an input was absent when the net was traced, as a bias that merging created is."""
    return slot[0] not in structure.net.nodes or not structure.net.nodes[slot[0]].input(slot[1])


def _sliced_weight(weight: Lazy, kernel: Kernel, rows: Array, columns: Array) -> Lazy:
    def read() -> Array:
        return np.ascontiguousarray(kernel.from_table(kernel.table(weight.read())[rows][:, columns]))

    return Lazy(kernel.stored_shape(int(rows.sum()), int(columns.sum())), weight.dtype, read)


class _Editor:
    def __init__(self, net: Net, structure: Structure, alive: Array) -> None:
        self.net, self._seen, self._alive = net, structure.seen, alive[structure.unit]

    def kept(self, labels: Array) -> tuple[int, Array] | None:
        mask = self._alive[labels]
        if mask.all():
            return None
        (axis,) = [axis for axis in varying(mask) if (mask != mask.take([0], axis)).any()]
        return axis, np.moveaxis(mask, axis, 0).reshape(mask.shape[axis], -1)[:, 0]

    def set_entries(self, key: int, index: int, entries: dict[int, int]) -> None:
        if not entries:
            return
        net, seen = self.net, self._seen
        name = net.nodes[key].inputs[index]
        if net.constant(name):
            net.put(key, index, _with(net.array(name), entries))
        elif (pieces := self._pieces(name, entries)) is not None:
            net.rewire(key, index, net.add_node("Concat", pieces, name, axis=0))
        else:
            ones = np.ones(seen.shape[name], seen.dtype[name])
            mask = net.add_constant(f"{name}_mask", _with(ones, dict.fromkeys(entries, 0)))
            values = net.add_constant(f"{name}_width", _with(0 * ones, entries))
            net.rewire(key, index, net.add_node("Add", [net.add_node("Mul", [name, mask], name), values], name))

    def _pieces(self, name: str, entries: dict[int, int]) -> list[str] | None:
        """The inputs of the Concat that builds a vector, with literals in the place of those that change."""
        if (concat := self.net.source(name)) is None or concat.op != "Concat":
            return None
        pieces, start = [], 0
        for piece in concat.inputs:
            (length,) = self._seen.shape[piece]
            inside = {at - start: value for at, value in entries.items() if start <= at < start + length}
            known = self._seen.values(piece) or ([0] if length == 1 else None)
            if inside and known is None:
                return None
            pieces.append(
                self.net.add_constant(piece, _with(np.array(known, self._seen.dtype[name]), inside))
                if inside
                else piece
            )
            start += length
        return pieces


def _with(vector: Array, entries: dict[int, int]) -> Array:
    vector = vector.copy()
    vector[list(entries)] = list(entries.values())
    return vector
