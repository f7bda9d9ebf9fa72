"""What a run of the graph showed about each of its values, and what of that holds for every input."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...arrays import Array, is_float
from .sizes import Dim


@dataclass
class Observed:
    shape: dict[str, tuple[int, ...]] = field(default_factory=dict)
    dtype: dict[str, np.dtype[Any]] = field(default_factory=dict)
    sizes: dict[str, tuple[Dim, ...]] = field(default_factory=dict)  # the shape at any input size
    dynamic: dict[str, set[int]] = field(default_factory=dict)  # axes that are not proved fixed
    small: dict[str, Array] = field(default_factory=dict)  # short vectors that the input's values do not affect
    steady: dict[str, Array] = field(default_factory=dict)  # which of their entries are proved constant

    def rank(self, name: str) -> int:
        return len(self.shape[name])

    def is_float(self, name: str) -> bool:
        return name in self.dtype and is_float(self.dtype[name])

    @property
    def has_half(self) -> bool:
        return any(dtype.name in ("float16", "bfloat16") for dtype in self.dtype.values())

    def entry(self, name: str, index: int) -> int | None:
        """One entry of a shape or index vector, if it is the same in every run."""
        return int(self.small[name][index]) if name in self.small and self.steady[name][index] else None

    def values(self, name: str) -> list[Any] | None:
        """A whole vector, if it is the same in every run."""
        return self.small[name].tolist() if name in self.small and self.steady[name].all() else None
