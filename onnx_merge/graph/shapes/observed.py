"""What a run of the graph showed about each of its values, and what of that holds for every input."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...arrays import Array, is_float
from ..core.net import Node
from .sizes import Dim


@dataclass
class Observed:
    """Facts about the values of a net, by name. A value that is no tensor, such as a sequence, has none."""

    # What one run showed:
    shape: dict[str, tuple[int, ...]] = field(default_factory=dict)
    dtype: dict[str, np.dtype[Any]] = field(default_factory=dict)
    small: dict[str, Array] = field(default_factory=dict)  # short vectors that the input's values do not affect

    # What `proof.prove` showed to hold for every input:
    sizes: dict[str, tuple[Dim, ...]] = field(default_factory=dict)  # the shape at any input size
    dynamic: dict[str, set[int]] = field(default_factory=dict)  # the axes that are not proved fixed
    steady: dict[str, Array] = field(default_factory=dict)  # for each of `small`, a mask of its constant entries

    def rank(self, name: str) -> int:
        """Return the number of a value's axes."""
        return len(self.shape[name])

    def is_float(self, name: str) -> bool:
        """Whether a value is a tensor of floats."""
        return name in self.dtype and is_float(self.dtype[name])

    @property
    def has_half(self) -> bool:
        """Whether any value is of a 16-bit float type."""
        return any(dtype.name in ("float16", "bfloat16") for dtype in self.dtype.values())

    def entry(self, name: str, index: int) -> int | None:
        """Return one entry of a shape or index vector, or None unless it is the same in every run."""
        if name in self.small and self.steady[name][index]:
            return int(self.small[name][index])
        return None

    def values(self, name: str) -> list[Any] | None:
        """Return a short value as a flat list, or None unless it is the same in every run."""
        if name in self.small and self.steady[name].all():
            return self.small[name].tolist()
        return None

    def integers(self, node: Node, attribute: str, index: int, default: Iterable[int] = ()) -> list[int] | None:
        """Return a list that is an attribute in older opsets and input `index` in newer ones; None if it may vary."""
        if node.input(index):
            return self.values(node.inputs[index])
        return list(node.attrs.get(attribute, default))
