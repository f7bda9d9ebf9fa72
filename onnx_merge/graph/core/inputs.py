"""The model's inputs, as declared and as the options refine them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from ...errors import ModelError, UsageError


@dataclass(frozen=True)
class Input:
    """One tensor that a caller feeds to the model."""

    name: str
    dtype: np.dtype[Any]
    dims: tuple[int | None, ...]  # None for a dynamic axis
    shape: tuple[int, ...] | None = None  # from --input-shape
    bounds: tuple[float, float] | None = None  # from --input-range

    def is_free(self, axis: int) -> bool:
        """Whether an axis is dynamic."""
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
        sizes = ", ".join("?" if dim is None else str(dim) for dim in self.dims)
        return f"'{self.name}' [{sizes}]"


def describe(
    values: Sequence[onnx.ValueInfoProto],
    shapes: Mapping[str, Sequence[int]],
    ranges: Mapping[str, tuple[float, float]],
) -> list[Input]:
    """Combine the declared inputs with `--input-shape` and `--input-range`, and raise where they disagree.

    In `shapes`, the name "" stands for every input. In `ranges` it stands for every float input, or the only input.
    """
    names = [value.name for value in values]
    if not names:
        raise ModelError("the model has no inputs")
    _check_names("--input-shape", shapes, names)
    _check_names("--input-range", ranges, names)
    inputs = []
    for value in values:
        dtype = _numpy_type(value)
        dims = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim)
        shape = shapes.get(value.name, shapes.get(""))
        default_bounds = ranges.get("") if dtype.kind == "f" or len(names) == 1 else None
        bounds = ranges.get(value.name, default_bounds)
        spec = Input(value.name, dtype, dims, None if shape is None else tuple(shape), bounds)
        if shape is not None and not spec.accepts(shape):
            raise UsageError(f"--input-shape {','.join(map(str, shape))} does not fit the input {spec}")
        inputs.append(spec)
    return inputs


def _check_names(option: str, given: Iterable[str], names: Sequence[str]) -> None:
    for name in given:
        if name and name not in names:
            raise UsageError(f"{option} names '{name}', but the model's inputs are {', '.join(map(repr, names))}")


def _numpy_type(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    """Return the element type of an input. Raises for one that is no tensor, or whose type numpy lacks."""
    element_type = value.type.tensor_type.elem_type
    if not value.type.HasField("tensor_type") or element_type in (TensorProto.BFLOAT16, TensorProto.UNDEFINED):
        kind = helper.printable_type(value.type).lower() if element_type else value.type.WhichOneof("value")
        raise ModelError(f"the input '{value.name}' has type {kind}, which cannot be fed to onnxruntime from numpy")
    return helper.tensor_dtype_to_np_dtype(element_type)
