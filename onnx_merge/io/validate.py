"""The ONNX checker, on a model to be read and on one to be written."""

from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from ..errors import ModelError, one_line
from ..graph.export import Parts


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
    onnx.checker.check_model(model)
    _infer(model)


def _infer(model: onnx.ModelProto) -> None:
    """Strict inference, with sparse initializers taken for the dense tensors that onnxruntime makes of them."""
    graph = model.graph
    listed = {value.name for value in graph.input}
    for tensor in (tensor for tensor in graph.sparse_initializer if tensor.values.name not in listed):
        graph.input.append(helper.make_tensor_value_info(tensor.values.name, tensor.values.data_type, tensor.dims))
    graph.ClearField("sparse_initializer")
    onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)


def check_result(model: bytes | Path) -> None:
    try:
        try:
            onnx.checker.check_model(model, full_check=True)
        except onnx.shape_inference.InferenceError:
            _infer(
                onnx.load(model, load_external_data=False) if isinstance(model, Path) else onnx.load_from_string(model)
            )
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(
            f"the narrowed model fails the ONNX checker, so nothing was written: {one_line(error)}"
        ) from error
