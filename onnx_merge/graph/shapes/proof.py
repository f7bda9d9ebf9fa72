"""Proves by dataflow which axes are fixed, and which entries of short vectors are constant.

A run supplies ranks, and the value of what is proved constant. It never proves anything.
"""

from contextlib import suppress

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...arrays import Array
from ..core.net import Net, Node
from ..core.protos import subgraphs
from ..ops import op_of
from ..ops.sizing import Dims, ProvedShapes
from .entries import is_fixed_vector, output_entries
from .observed import Observed
from .sizes import Dim, SymbolicSize


def prove(net: Net, seen: Observed) -> None:
    """Fill in the `sizes`, `dynamic` and `steady` of `seen`, which holds what one run of the net showed."""
    proof = _Proof(net, seen)
    for node in net.nodes.values():
        proof.follow(node)
    for name, dims in seen.sizes.items():
        seen.dynamic[name] = {axis for axis, dim in enumerate(dims) if isinstance(dim, SymbolicSize)}
    seen.steady = {name: _is_number(proof.entries(name)).ravel() for name in seen.small}


def _is_number(entries: Array) -> Array:
    return np.array([isinstance(entry, int | float) for entry in entries.flat], bool).reshape(entries.shape)


class _Proof(ProvedShapes):
    """Starts from the net's constants and declared inputs, and is then shown the nodes in topological order."""

    def __init__(self, net: Net, seen: Observed) -> None:
        super().__init__(seen, {*net.stored, *net.sparse} - net.defaults)
        self.net = net
        for name in self.constant:
            self._record_shape(name, seen.shape[name])

        # For the input axes that must have the same length as others.
        shared_unknowns: dict[tuple[str, int], SymbolicSize] = {}
        for axis_name, equal_sets in (net.equal_axes or {}).items():
            for number, axes in enumerate(equal_sets):
                shared_unknowns |= dict.fromkeys(axes, SymbolicSize((f"{axis_name} {number}",)))
        for value in net.shell.graph.input:
            if value.name in self.constant:
                continue
            declared = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            dims = [size if size > 0 else shared_unknowns.get((value.name, axis)) for axis, size in enumerate(declared)]
            self._record_shape(value.name, dims)

    def follow(self, node: Node) -> None:
        """Prove what can be proved of a node's outputs."""
        shapes: dict[str, Dims] = {}
        tensors = [name for name in node.outputs if name in self.seen.shape]
        if self.constant.issuperset(node.reads) and not self.net.is_random(node):
            self.constant.update(node.outputs)
            shapes = {name: self.seen.shape[name] for name in tensors}
        elif all(name in self.sizes for name in node.reads) and not any(subgraphs(node.proto)):
            shapes = self._infer_shapes(node)
        for name in tensors:
            self._record_shape(name, shapes.get(name, ()))

        is_computed = bool(shapes) and node.outputs[0] not in self.constant
        if is_computed and not node.domain and all(is_fixed_vector(self, name) for name in node.outputs):
            for name, entries in zip(node.outputs, output_entries(self, node)):
                self._record_entries(name, np.array(entries, object).reshape(self.seen.shape[name]))

    def _record_shape(self, name: str, dims: Dims) -> None:
        """Store a value's shape. An axis that is unknown, or that the run contradicts, gets an unknown of its own."""
        observed = self.seen.shape[name]
        if len(dims) != len(observed):
            dims = [None] * len(observed)
        self.sizes[name] = tuple(
            dim if isinstance(dim, SymbolicSize) or dim == size else SymbolicSize((f"{name}:{axis}",))
            for axis, (size, dim) in enumerate(zip(observed, dims))
        )

    def _record_entries(self, name: str, entries: Array) -> None:
        """Store a short value's entries. The constant ones take their values from the run."""
        is_constant = _is_number(entries)
        if self.seen.dtype[name] not in (np.int32, np.int64):  # other types round or wrap a symbolic size
            entries = np.full(entries.shape, None)
        observed = self.seen.small[name].astype(object).reshape(entries.shape)
        self._computed_entries[name] = np.where(is_constant, observed, entries)
        if is_constant.all():
            self.constant.add(name)

    def _infer_shapes(self, node: Node) -> dict[str, Dims]:
        """Return the shapes of a node's outputs, by ONNX's shape inference and the op's size rule together."""
        shapes = self._infer_with_onnx(node)
        first = node.outputs[0]
        rule = op_of(node).size
        if rule and first in self.seen.shape:
            dims = rule(self, node)
            if len(shapes[first]) == len(dims):  # ONNX prevails where it finds a number, or the rule finds nothing
                dims = [
                    inferred if dim is None or isinstance(inferred, int) else dim
                    for dim, inferred in zip(dims, shapes[first])
                ]
            shapes[first] = dims
        return shapes

    def _infer_with_onnx(self, node: Node) -> dict[str, Dims]:
        """Run ONNX's shape inference on one node, from what is proved of its inputs. An unknown shape is `()`."""
        shell = self.net.shell
        seen = self.seen
        model = onnx.ModelProto(ir_version=max(shell.ir_version, 4), opset_import=shell.opset_import)
        if node.domain:
            model.functions.extend(shell.functions)
        model.graph.node.append(node.proto)
        symbols: dict[str, Dim] = {}  # by the names that ONNX knows them by
        for name in dict.fromkeys(node.reads):
            if name in self.constant and name in seen.small:
                value = seen.small[name].reshape(seen.shape[name])
                model.graph.initializer.append(numpy_helper.from_array(value, name))
            else:
                symbols |= {str(dim): dim for dim in self.sizes[name]}
                dims = [dim if isinstance(dim, int) else str(dim) for dim in self.sizes[name]]
                element_type = helper.np_dtype_to_tensor_dtype(seen.dtype[name])
                model.graph.input.append(helper.make_tensor_value_info(name, element_type, dims))
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            model = onnx.shape_inference.infer_shapes(model)

        shapes: dict[str, Dims] = dict.fromkeys(node.outputs, ())
        for info in model.graph.value_info:
            shapes[info.name] = [
                dim.dim_value if dim.HasField("dim_value") else symbols.get(dim.dim_param)
                for dim in info.type.tensor_type.shape.dim
            ]
        return shapes
