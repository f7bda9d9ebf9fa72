"""The model's inputs, as declared and as the options refine them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...errors import ModelError, UsageError


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    dims: tuple[int | None, ...]  # None for a dynamic axis
    shape: tuple[int, ...] | None = None  # from --input-shape
    bounds: tuple[float, float] | None = None  # from --input-range

    def is_free(self, axis: int) -> bool:
        return self.dims[axis] is None

    @property
    def batched(self) -> bool:
        """Whether one sample has a leading axis of size 1."""
        return bool(self.dims) and self.dims[0] in (None, 1)

    def accepts(self, shape: Sequence[int], skip: int = 0) -> bool:
        """Whether `shape` fits the axes after the first `skip`."""
        dims = self.dims[skip:]
        return len(shape) == len(dims) and all(dim in (None, size) for dim, size in zip(dims, shape))

    def __str__(self) -> str:
        return f"'{self.name}' [{', '.join('?' if dim is None else str(dim) for dim in self.dims)}]"


def describe(
    values: Sequence[onnx.ValueInfoProto],
    shapes: Mapping[str, Sequence[int]],
    ranges: Mapping[str, tuple[float, float]],
) -> list[Input]:
    """In `shapes` and `ranges`, the name "" stands for every input."""
    names = [value.name for value in values]
    if not names:
        raise ModelError("the model has no inputs")
    for option, given in (("--input-shape", shapes), ("--input-range", ranges)):
        if unknown := [name for name in given if name and name not in names]:
            raise UsageError(f"{option} names '{unknown[0]}', but the model's inputs are {', '.join(map(repr, names))}")
    inputs = []
    for value in values:
        tensor = value.type.tensor_type
        if not value.type.HasField("tensor_type") or tensor.elem_type in (onnx.TensorProto.BFLOAT16, 0):
            kind = helper.printable_type(value.type).lower() if tensor.elem_type else value.type.WhichOneof("value")
            raise ModelError(f"the input '{value.name}' has type {kind}, which cannot be fed to onnxruntime from numpy")
        dims = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        shape = shapes.get(value.name, shapes.get(""))
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        bounds = ranges.get(value.name, ranges.get("") if dtype.kind == "f" or len(names) == 1 else None)
        spec = Input(value.name, dtype, dims, None if shape is None else tuple(shape), bounds)
        if shape is not None and not spec.accepts(shape):
            raise UsageError(f"--input-shape {','.join(map(str, shape))} does not fit the input {spec}")
        inputs.append(spec)
    return inputs
