"""The tape on which gradient rules write the backward pass, as ONNX nodes.

Values are passed around by name. `tape.Mul(a, b)` adds a Mul node and returns the name of its output.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from onnx import TensorProto

from ...arrays import Array
from ..core.builder import Builder
from ..core.net import Node

Shape = tuple[int, ...]
MIN_DIVISOR = 1e-12  # a norm or a root is raised to this before it divides, so that a zero gives no infinity


class NoGradient(Exception):
    """Raised by a gradient rule that does not cover this form of its op."""


class Tape(Builder):
    """A builder that knows the shape of every value of the forward pass, and collects the gradients at them.

    `fixed` holds the short vectors, such as axes and pads, that the inputs' values do not affect.
    """

    def __init__(self, opset: int, shape: dict[str, Shape], fixed: Mapping[str, Array]) -> None:
        super().__init__(opset, "gradient")
        self.shape = shape
        self.fixed = fixed
        self.shares: dict[str, list[str]] = {}  # value -> what each of its readers adds to its gradient

    def gradient(self, name: str) -> str:
        """Return the gradient at a value: the sum of its readers' shares, or zeros if it has none."""
        if name not in self.shares:
            return self.zeros(self.shape[name])
        return reduce(self.Add, self.shares[name])

    def add_gradients(self, grad: str, names: Iterable[str]) -> str:
        """Add to `grad` the gradients at those of the values `names` that have one."""
        return self.Sum(grad, *(self.gradient(name) for name in names if name in self.shares))

    def known(self, node: Node, attribute: str, index: int, default: Iterable[Any] = ()) -> list[Any]:
        """Read a list that is an attribute in some opsets and an input in others. Raises `NoGradient` if it varies."""
        if not node.input(index):
            return list(node.attrs.get(attribute, default))
        if node.inputs[index] not in self.fixed:
            raise NoGradient
        return self.fixed[node.inputs[index]].ravel().tolist()

    def zeros(self, shape: Sequence[int]) -> str:
        """Return float zeros of a shape."""
        return self.ConstantOfShape(list(shape))

    def reshaped(self, x: str, *shape: int) -> str:
        """Reshape `x`, unless it is known to have that shape."""
        if self.shape.get(x) == shape:
            return x
        return self.Reshape(x, list(shape), allowzero=1)

    def matrix_transposed(self, x: str, rank: int) -> str:
        """Swap the last two axes of `x`."""
        return self.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])

    def ones_where(self, condition: str) -> str:
        """Turn booleans into the floats 1 and 0."""
        return self.Cast(condition, to=TensorProto.FLOAT)

    def unbroadcast(self, grad: str, wide: Shape, shape: Shape) -> str:
        """Sum a gradient of shape `wide` over the axes along which a value of `shape` was broadcast."""
        if wide == shape:
            return grad
        padded = (1,) * (len(wide) - len(shape)) + shape
        axes = [axis for axis, size in enumerate(wide) if size != padded[axis]]
        if axes:
            grad = self.ReduceSum(grad, axes=axes)
        return self.reshaped(grad, *shape)

    def transform(self, x: str, rank: int, axis: int, matrix: str | Array) -> str:
        """Multiply `x` along one axis by a matrix `[old size, new size]`."""
        if axis == rank - 1:
            return self.MatMul(x, matrix)
        order = list(range(rank))
        order[axis] = rank - 1
        order[-1] = axis
        product = self.MatMul(self.Transpose(x, perm=order), matrix)
        return self.Transpose(product, perm=order)

    def scatter(self, grad: str, rank: int, axis: int, places: Array, size: int) -> str:
        """Return the gradient before an op that takes the indices `places` along an axis of length `size`.

        `grad` has one entry along that axis for each place. A place of -1 took nothing, as in padding.
        """
        taken = np.flatnonzero(places >= 0)
        sources = places[taken]
        has_repeats = len(np.unique(sources)) < len(taken)
        if has_repeats:
            one_hot = places[:, None] == np.arange(size)
            return self.transform(grad, rank, axis, one_hot.astype(np.float32))

        is_one_range = len(taken) and (np.diff(taken) == 1).all() and (np.diff(sources) == 1).all()
        if is_one_range:
            before = int(sources[0] - taken[0])
            return self._padded(grad, rank, axis, before, size - len(places) - before)

        # Each index fetches the entry that took it, or else a zero that is appended for the purpose.
        takers = np.full(size, len(places))
        takers[sources] = taken
        return self.Gather(self._padded(grad, rank, axis, 0, 1), takers, axis=axis)

    def _padded(self, x: str, rank: int, axis: int, before: int, after: int) -> str:
        pads = [0] * (2 * rank)
        pads[axis] = before
        pads[rank + axis] = after
        return self.Pad(x, pads) if any(pads) else x


GradientRule = Callable[[Tape, Node, str, int], str | None]  # see `Op.gradient`


def spans(sizes: Iterable[int]) -> list[tuple[int, int]]:
    """Return the start and the end of each of some pieces that lie end to end."""
    return list(pairwise(accumulate(sizes, initial=0)))
