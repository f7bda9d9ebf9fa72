"""Runs the ONNX checker, on a model to be read and on one to be written.

onnxruntime writes and runs models that the checker rejects. Those faults are excused, but a result may add none.
"""

from dataclasses import dataclass, field
from pathlib import Path

import onnx
from onnx import external_data_helper, helper, numpy_helper

from ..errors import ModelError, one_line
from ..graph.core.parts import Parts
from ..graph.core.protos import nested

CHECKER_ERRORS = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
MAX_CHECKED_ELEMENTS = 1024  # shape inference reads the values of small constants, such as a Reshape's target
_UNCHECKED_DOMAIN = "onnx_merge.unchecked"  # the checker knows nothing of it, so it accepts any op in it


@dataclass
class _ExcusedFaults:
    """What the checker would reject in a model, although onnxruntime does not mind it."""

    nonstandard_ops: set[str] = field(default_factory=set)  # in the default domain
    missing_imports: set[str] = field(default_factory=set)  # domains that nodes use
    outputs_without_shape: set[str] = field(default_factory=set)

    def are_among(self, other: _ExcusedFaults) -> bool:
        """Whether `other` has each of these faults too."""
        return (
            self.nonstandard_ops <= other.nonstandard_ops
            and self.missing_imports <= other.missing_imports
            and self.outputs_without_shape <= other.outputs_without_shape
        )


def check_structure(parts: Parts) -> None:
    """Run the full check, which raises one of `CHECKER_ERRORS`.

    Large weights are only declared, as inputs, so this is quick at any size.
    """
    model = parts.bare()
    inputs = {value.name for value in model.graph.input}
    for name, weight in parts.weights.items():
        if weight.size <= MAX_CHECKED_ELEMENTS:
            model.graph.initializer.append(numpy_helper.from_array(weight.read(), name))
        elif name not in inputs:
            element_type = helper.np_dtype_to_tensor_dtype(weight.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, element_type, weight.shape))
    faults = _hide_excused_faults(model)
    _check_strictly(model, faults)


def check_result(model: bytes | Path, original: Parts) -> None:
    """Raise `ModelError` if the checker rejects a written model for more than the excused faults of the `original`."""
    try:
        _check_against_original(model, original)
    except CHECKER_ERRORS as error:
        message = f"the narrowed model fails the ONNX checker, so nothing was written: {one_line(error)}"
        raise ModelError(message) from error


def _check_against_original(model: bytes | Path, original: Parts) -> None:
    try:
        onnx.checker.check_model(model, full_check=True)
    except CHECKER_ERRORS:
        proto = onnx.load(model, load_external_data=False) if isinstance(model, Path) else onnx.load_from_string(model)
        faults = _hide_excused_faults(proto)
        if not faults.are_among(_hide_excused_faults(original.bare())):
            raise
        _turn_external_weights_into_inputs(proto.graph)
        _check_strictly(proto, faults)


def _turn_external_weights_into_inputs(graph: onnx.GraphProto) -> None:
    """The checker cannot find the external data of a model in memory."""
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        if external_data_helper.uses_external_data(tensor):
            _declare_input(graph, tensor.name, tensor.data_type, tuple(tensor.dims))
            del graph.initializer[index]


def _declare_input(graph: onnx.GraphProto, name: str, element_type: int, shape: tuple[int, ...]) -> None:
    if all(value.name != name for value in graph.input):
        graph.input.append(helper.make_tensor_value_info(name, element_type, shape))


def _hide_excused_faults(model: onnx.ModelProto) -> _ExcusedFaults:
    """Edit a model so that the checker does not see what onnxruntime does not mind, and return those faults."""
    faults = _ExcusedFaults()
    _hide_unknown_ops(model, faults)
    for function in model.functions:
        _hide_unknown_ops(function, faults)
    for value in model.graph.output:
        if value.type.HasField("tensor_type") and not value.type.tensor_type.HasField("shape"):
            faults.outputs_without_shape.add(value.name)
            value.type.tensor_type.shape.SetInParent()
    return faults


def _hide_unknown_ops(owner: onnx.ModelProto | onnx.FunctionProto, faults: _ExcusedFaults) -> None:
    """Move nonstandard ops out of the default domain, and add missing imports. Both are noted in `faults`."""
    nodes = owner.graph.node if isinstance(owner, onnx.ModelProto) else owner.node
    versions = {}
    for entry in owner.opset_import:
        domain = "" if entry.domain == "ai.onnx" else entry.domain
        versions[domain] = entry.version
    for node in nested(nodes):
        if not node.domain and "" in versions and not _is_standard(node.op_type, versions[""]):
            faults.nonstandard_ops.add(node.op_type)
            node.domain = _UNCHECKED_DOMAIN
        if node.domain in (_UNCHECKED_DOMAIN, "com.microsoft") and node.domain not in versions:
            faults.missing_imports.add(node.domain)
            versions[node.domain] = 1
            owner.opset_import.append(helper.make_opsetid(node.domain, 1))


def _is_standard(op: str, opset: int) -> bool:
    return onnx.defs.has(op, opset) and not onnx.defs.get_schema(op, opset).deprecated


def _check_strictly(model: onnx.ModelProto, faults: _ExcusedFaults) -> None:
    """Run the checker and strict shape inference on a model whose `faults` are hidden. The model is changed."""
    onnx.checker.check_model(model)
    graph = model.graph
    # The empty shape that satisfied the checker would mean a scalar to shape inference.
    for value in graph.output:
        if value.name in faults.outputs_without_shape:
            value.type.tensor_type.ClearField("shape")
    # onnxruntime makes dense tensors of sparse initializers.
    for tensor in graph.sparse_initializer:
        _declare_input(graph, tensor.values.name, tensor.values.data_type, tuple(tensor.dims))
    graph.ClearField("sparse_initializer")
    onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
