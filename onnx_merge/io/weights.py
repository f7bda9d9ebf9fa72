"""Reads a model's tensors, whether they lie in the model itself or in external data files.

`model_path` is the model's file, or None for a model that was passed in memory.
"""

import copy
import os
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper, helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from ..arrays import Array, Lazy
from ..errors import ModelError, one_line

MIN_LAZY_ELEMENTS = 2**16  # a smaller tensor saves too little memory to be read again and again


def external_file(tensor: onnx.TensorProto, model_path: Path | None) -> Path:
    """Return the file that holds a tensor's external data. Raises `ModelError` if it is missing or out of bounds.

    The file must lie in the model's folder. Where the model is a link, as in a Hugging Face cache, the file may also be
    a link to a file beside the model's target.
    """
    location = external_data_helper.ExternalDataInfo(tensor).location
    if model_path is None:
        raise ModelError(f"'{tensor.name}' is in the external file '{location}'; pass the model's path instead")
    file = (model_path.parent / location).resolve()
    if not file.is_relative_to(model_path.parent.resolve()):
        is_named_inside = not os.path.isabs(location) and ".." not in Path(location).parts
        if not (is_named_inside and file.parent == model_path.resolve().parent):
            raise ModelError(f"the external data '{location}' of '{tensor.name}' lies outside the model's folder")
    if not file.is_file():
        raise ModelError(f"the external data file '{location}' of '{tensor.name}' is missing")
    return file


def open_weight(tensor: onnx.TensorProto, model_path: Path | None, eager: bool) -> Lazy:
    """Return a handle for an initializer. Unless `eager`, large external data stays on disk until it is read."""
    if eager or not uses_external_data(tensor) or np.prod(tensor.dims) < MIN_LAZY_ELEMENTS:
        return Lazy.of(read_tensor(tensor, model_path))
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return Lazy(tuple(tensor.dims), dtype, partial(read_tensor, copy.deepcopy(tensor), model_path))


def read_tensor(tensor: onnx.TensorProto, model_path: Path | None) -> Array:
    """Return a tensor's values. Raises `ModelError` if they cannot be read."""
    try:
        if not uses_external_data(tensor):
            return numpy_helper.to_array(tensor)
        file = external_file(tensor, model_path)
        tensor = copy.deepcopy(tensor)  # reading puts the data into the proto
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = file.name
        return numpy_helper.to_array(tensor, str(file.parent))
    except (OSError, ValueError, TypeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot read the tensor '{tensor.name}': {one_line(error)}") from error
