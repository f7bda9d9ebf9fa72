"""What a gradient rule works with: a builder that knows the shape of every value of the forward pass."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from ...arrays import Array
from ..core.builder import Builder
from ..core.net import Node

Shape = tuple[int, ...]


class NoGradient(Exception):
    """A rule does not cover this form of its op."""


class Tape(Builder):
    def __init__(self, opset: int, shape: dict[str, Shape], fixed: Mapping[str, Array]) -> None:
        """`fixed` holds the short vectors that the inputs' values do not affect."""
        super().__init__(opset, "gradient")
        self.shape, self.fixed = shape, fixed
        self.shares: dict[str, list[str]] = {}  # value -> what each of its readers adds to its gradient

    def gradient(self, name: str) -> str:
        if name not in self.shares:
            return self.zeros(self.shape[name])
        return reduce(self.Add, self.shares[name])

    def known(self, node: Node, attribute: str, index: int, default: Iterable[Any] = ()) -> list[Any]:
        """A list that is an attribute in some opsets and an input in others."""
        if not node.input(index):
            return list(node.attrs.get(attribute, default))
        if node.inputs[index] not in self.fixed:
            raise NoGradient
        return self.fixed[node.inputs[index]].ravel().tolist()

    def zeros(self, shape: Sequence[int]) -> str:
        return self.ConstantOfShape(list(shape))

    def reshaped(self, x: str, *shape: int) -> str:
        return x if self.shape.get(x) == shape else self.Reshape(x, list(shape), allowzero=1)

    def ones_where(self, condition: str) -> str:
        return self.Cast(condition, to=TensorProto.FLOAT)

    def unbroadcast(self, g: str, wide: Shape, shape: Shape) -> str:
        """Sum a gradient of shape `wide` over the axes along which a value of `shape` was broadcast."""
        padded = (1,) * (len(wide) - len(shape)) + shape
        axes = [axis for axis, size in enumerate(wide) if size != padded[axis]]
        return g if wide == shape else self.reshaped(self.ReduceSum(g, axes=axes) if axes else g, *shape)

    def transform(self, g: str, rank: int, axis: int, matrix: str | Array) -> str:
        """Multiply by a matrix `[old size, new size]` along one axis."""
        if axis == rank - 1:
            return self.MatMul(g, matrix)
        order = [*range(rank)]
        order[axis], order[-1] = order[-1], axis
        return self.Transpose(self.MatMul(self.Transpose(g, perm=order), matrix), perm=order)

    def scatter(self, g: str, rank: int, axis: int, places: Array, size: int) -> str:
        """The adjoint of taking `places` along an axis of `size`. A place of -1 took nothing."""
        taken = np.flatnonzero(places >= 0)
        if len(np.unique(places[taken])) < len(taken):
            return self.transform(g, rank, axis, (places[:, None] == np.arange(size)).astype(np.float32))
        if len(taken) and (np.diff(taken) == 1).all() and (np.diff(places[taken]) == 1).all():
            before = int(places[taken[0]] - taken[0])
            return self.padded(g, rank, axis, before, size - len(places) - before)
        sources = np.full(size, len(places))
        sources[places[taken]] = taken
        return self.Gather(self.padded(g, rank, axis, 0, 1), sources, axis=axis)

    def padded(self, x: str, rank: int, axis: int, before: int, after: int) -> str:
        pads = [0] * (2 * rank)
        pads[axis], pads[rank + axis] = before, after
        return self.Pad(x, pads) if any(pads) else x


# From the gradient at a node's first output, to that at the input with the given index; None if it is zero.
Gradient = Callable[[Tape, Node, str, int], str | None]
