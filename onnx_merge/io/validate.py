"""The ONNX checker, on a model to be read and on one to be written.

onnxruntime writes and runs models that the checker rejects. Those faults are excused, but a result may add none.
"""

from pathlib import Path

import onnx
from onnx import external_data_helper, helper, numpy_helper

from ..errors import ModelError, one_line
from ..graph.core.export import Parts
from ..graph.core.net import nested

_REJECTED = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_UNCHECKED = "onnx_merge.unchecked"  # a domain of which the checker knows nothing


def check_structure(parts: Parts) -> None:
    """The full check with large weights declared as inputs, which is quick at any size."""
    model = parts.bare()
    listed = {value.name for value in model.graph.input}
    for name, weight in parts.weights.items():
        if weight.size <= 1024:
            model.graph.initializer.append(numpy_helper.from_array(weight.read(), name))
        elif name not in listed:
            kind = helper.np_dtype_to_tensor_dtype(weight.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, kind, weight.shape))
    _check(model, _excuse(model))


def check_result(model: bytes | Path, original: Parts) -> None:
    try:
        try:
            onnx.checker.check_model(model, full_check=True)
        except _REJECTED:
            proto = (
                onnx.load(model, load_external_data=False) if isinstance(model, Path) else onnx.load_from_string(model)
            )
            faults = _excuse(proto)
            if not faults <= _excuse(original.bare()):
                raise
            for at, tensor in reversed(list(enumerate(proto.graph.initializer))):
                if external_data_helper.uses_external_data(tensor):
                    _declare(proto.graph, tensor.name, tensor.data_type, tuple(tensor.dims))
                    del proto.graph.initializer[at]
            _check(proto, faults)
    except _REJECTED as error:
        raise ModelError(
            f"the narrowed model fails the ONNX checker, so nothing was written: {one_line(error)}"
        ) from error


def _declare(graph: onnx.GraphProto, name: str, kind: int, shape: tuple[int, ...]) -> None:
    if all(value.name != name for value in graph.input):
        graph.input.append(helper.make_tensor_value_info(name, kind, shape))


def _excuse(model: onnx.ModelProto) -> set[tuple[str, str]]:
    """Hide from the checker what onnxruntime does not mind, and return each such fault."""
    faults = set()
    for owner, body in ((model, model.graph), *((function, function) for function in model.functions)):
        versions = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in owner.opset_import}
        for node in nested(body.node):
            if not node.domain and "" in versions and not _is_standard(node.op_type, versions[""]):
                faults.add(("op", node.op_type))
                node.domain = _UNCHECKED
            if node.domain in (_UNCHECKED, "com.microsoft") and node.domain not in versions:
                faults.add(("import", node.domain))
                versions[node.domain] = 1
                owner.opset_import.append(helper.make_opsetid(node.domain, 1))
    for value in model.graph.output:
        if value.type.HasField("tensor_type") and not value.type.tensor_type.HasField("shape"):
            faults.add(("shape", value.name))
            value.type.tensor_type.shape.SetInParent()
    return faults


def _is_standard(op: str, opset: int) -> bool:
    return onnx.defs.has(op, opset) and not onnx.defs.get_schema(op, opset).deprecated


def _check(model: onnx.ModelProto, faults: set[tuple[str, str]]) -> None:
    """With strict inference, and sparse initializers taken for the dense tensors that onnxruntime makes of them."""
    onnx.checker.check_model(model)
    graph = model.graph
    for value in (value for value in graph.output if ("shape", value.name) in faults):
        value.type.tensor_type.ClearField("shape")
    for tensor in graph.sparse_initializer:
        _declare(graph, tensor.values.name, tensor.values.data_type, tuple(tensor.dims))
    graph.ClearField("sparse_initializer")
    onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
