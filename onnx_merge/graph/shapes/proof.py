"""Proves by dataflow which axes are fixed, and which entries of short vectors are constant.

A run supplies ranks, and the value of what is proved constant. It never proves anything.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...arrays import Array
from ..core.net import Net, Node, subgraphs
from ..ops import is_pointwise, op_of
from ..ops.sizing import Dims, Facts, ranges
from .observed import Observed
from .sizes import Dim, Size, quotient


def prove(net: Net, seen: Observed) -> None:
    """Fills in `sizes`, `dynamic` and `steady`."""
    proof = _Proof(net, seen)
    for node in net.nodes.values():
        proof.follow(node)
    for name, dims in seen.sizes.items():
        seen.dynamic[name] = {axis for axis, dim in enumerate(dims) if isinstance(dim, Size)}
    seen.steady = {name: _is_number(proof.entries(name)).ravel() for name in seen.small}


def _is_number(entries: Array) -> Array:
    return np.array([isinstance(entry, int | float) for entry in entries.flat], bool).reshape(entries.shape)


class _Proof(Facts):
    def __init__(self, net: Net, seen: Observed) -> None:
        super().__init__(seen, {*net.stored, *net.sparse} - net.defaults)
        self.net = net
        for name in self.constant:
            self._settle(name, seen.shape[name])
        unknowns = {
            axis: Size((f"{name} {number}",))
            for name, sets in (net.equal_axes or {}).items()
            for number, axes in enumerate(sets)
            for axis in axes
        }
        for value in (value for value in net.shell.graph.input if value.name not in self.constant):
            sizes = enumerate(dim.dim_value for dim in value.type.tensor_type.shape.dim)
            self._settle(value.name, [size if size > 0 else unknowns.get((value.name, axis)) for axis, size in sizes])

    def _settle(self, name: str, dims: Dims) -> None:
        """What the run contradicts is unknown."""
        shape = self.seen.shape[name]
        self.sizes[name] = tuple(
            dim if isinstance(dim, Size) or dim == size else Size((f"{name}:{axis}",))
            for axis, (size, dim) in enumerate(zip(shape, dims if len(dims) == len(shape) else [None] * len(shape)))
        )

    def follow(self, node: Node) -> None:
        seen, first = self.seen, node.outputs[0]
        outputs = [name for name in node.outputs if name in seen.shape]
        found: dict[str, Dims] = {}
        if self.constant.issuperset(node.reads) and not self.net.is_random(node):
            self.constant.update(node.outputs)
            found = {name: seen.shape[name] for name in outputs}
        elif all(name in self.sizes for name in node.reads) and not any(subgraphs(node.proto)):
            found = self._inferred(node)
            if first in outputs and (rule := op_of(node).size):
                own, stock = rule(self, node), found.get(first, ())
                both = zip(own, stock if len(stock) == len(own) else own)
                found[first] = [b if a is None or isinstance(b, int) else a for a, b in both]
        for name in outputs:
            self._settle(name, found.get(name, ()))
        fixed = all(name in seen.small and self.sizes[name] == seen.shape[name] for name in node.outputs)
        if fixed and found and first not in self.constant and not node.domain:
            for name, entries in zip(outputs, self._computed(node)):
                entries = np.array(entries, object).reshape(seen.shape[name])
                if seen.dtype[name] not in (np.int32, np.int64):  # other types round or wrap a size
                    entries = np.where(_is_number(entries), entries, np.array(None))
                known = _is_number(entries)
                self._partial[name] = np.where(known, seen.small[name].astype(object).reshape(known.shape), entries)
                if known.all():
                    self.constant.add(name)

    def _inferred(self, node: Node) -> dict[str, Dims]:
        """Stock shape inference of one node, from what is proved of its inputs."""
        shell, seen, symbols = self.net.shell, self.seen, dict[str, Dim]()
        model = onnx.ModelProto(ir_version=max(shell.ir_version, 4), opset_import=shell.opset_import)
        model.functions.extend(shell.functions if node.domain else ())
        model.graph.node.append(node.proto)
        for name in dict.fromkeys(node.reads):
            if name in self.constant and name in seen.small:
                model.graph.initializer.append(
                    numpy_helper.from_array(seen.small[name].reshape(seen.shape[name]), name)
                )
            else:
                symbols |= {str(dim): dim for dim in self.sizes[name]}
                dims = [dim if isinstance(dim, int) else str(dim) for dim in self.sizes[name]]
                kind = helper.np_dtype_to_tensor_dtype(seen.dtype[name])
                model.graph.input.append(helper.make_tensor_value_info(name, kind, dims))
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            model = onnx.shape_inference.infer_shapes(model)
        return dict.fromkeys(node.outputs, ()) | {
            value.name: [
                dim.dim_value if dim.HasField("dim_value") else symbols.get(dim.dim_param)
                for dim in value.type.tensor_type.shape.dim
            ]
            for value in model.graph.value_info
        }

    def _computed(self, node: Node) -> Sequence[Any]:
        """The entries of each output, where that is short and of a fixed shape. Any number stands for "constant"."""
        op, axis, source = node.op, node.attrs.get("axis", 0), node.input(0)
        if op in ("Shape", "Size"):
            dims = self.sizes[source][node.attrs.get("start", 0) : node.attrs.get("end")]
            return [dims if op == "Shape" else quotient(dims)]
        if not all(name in self.seen.small and self.sizes[name] == self.seen.shape[name] for name in node.reads):
            return []
        values = [self.entries(name) for name in node.reads]
        if op == "Concat":
            return [np.concatenate(values, axis)]
        if op in _MOVES and self.constant.issuperset(node.reads[1:]):
            return _MOVES[op](self, node, values[0])
        if op == "ReduceProd" and values[0].size and len(self.seen.small[node.outputs[0]]) == 1 < values[0].size:
            return [None if None in list(values[0].flat) else quotient(values[0].flat)]
        if is_pointwise(node):
            return [np.frompyfunc(lambda *entries: _arithmetic(op, *entries), len(values), 1)(*values)]
        return []


def _arithmetic(op: str, *entries: Any) -> Any:
    numbers = [entry for entry in entries if isinstance(entry, int | float)]
    if op == "Where" and isinstance(entries[0], bool):
        return entries[1 if entries[0] else 2]
    if len(numbers) == len(entries):
        return 0
    if None in entries:
        return None
    if op == "Equal":
        return 0 if entries[0] == entries[1] or min(numbers, default=0) < 0 else None
    if op not in ("Add", "Mul", "Div") or min(numbers, default=0) < 0:
        return None
    if op == "Add" and numbers == [0]:
        return entries[entries[0] == 0]
    exact = {"Mul": quotient(entries), "Div": quotient(entries[:1], entries[1:])}.get(op)
    return Size((f"{op}:{hash(entries)}",)) if exact is None else exact


def _sliced(p: _Proof, node: Node, x: Array) -> list[Array]:
    for axis, start, end, step in ranges(p, node):
        x = x.take(np.arange(x.shape[axis])[max(start, -x.shape[axis]) : end : step], axis)
    return [x] if x.shape == p.seen.shape[node.outputs[0]] else []


def _split(p: _Proof, node: Node, x: Array) -> list[Array]:
    axis = node.attrs.get("axis", 0)
    return np.split(x, np.cumsum([p.seen.shape[name][axis] for name in node.outputs])[:-1], axis)


_MOVES: dict[str, Callable[[_Proof, Node, Array], list[Any]]] = {
    **dict.fromkeys(("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda p, node, x: [x]),
    "Gather": lambda p, node, x: [x.take(p.operand(node, "", 1), node.attrs.get("axis", 0))],
    "Transpose": lambda p, node, x: [x.transpose(node.attrs.get("perm"))],
    "Expand": lambda p, node, x: [np.broadcast_to(x, p.seen.shape[node.outputs[0]])],
    "Slice": _sliced,
    "Split": _split,
}
