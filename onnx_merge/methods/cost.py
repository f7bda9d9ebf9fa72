"""A size, in parameters or multiply-accumulates, as a function of the width of each group."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array

Factor = dict[int, float]  # group -> the share of an axis that one of its units holds


@dataclass(frozen=True)
class Term:
    """`size` at full width, shrinking in proportion along two axes."""

    size: float
    first: Factor
    second: Factor
    optional: bool = False  # absent from the net as loaded, but possible in any edited one


class Cost:
    def __init__(
        self,
        full: Array,
        terms: Sequence[Term],
        fixed: float = 0,
        originals: Sequence[tuple[int, list[int]]] | None = None,
    ) -> None:
        """With `originals` (size, terms), terms are copies: each counts once it shrinks, and an original counts
        until all its terms have."""
        self.full, self._fixed, self._originals = full, fixed, originals
        self._sizes = np.array([term.size for term in terms], float)
        self._optional = np.array([term.optional for term in terms], bool)
        self._axes = [_sparse([term.first for term in terms]), _sparse([term.second for term in terms])]
        self._original_sizes = np.array([size for size, _ in originals or ()], float)
        pairs = [(at, term) for at, (_, users) in enumerate(originals or ()) for term in users]
        self._pairs = np.array(pairs, int).reshape(-1, 2).T

    def _shares(self, widths: Array) -> list[Array]:
        removed = self.full - widths
        return [1 - np.bincount(term, share * removed[group], len(self._sizes)) for term, group, share in self._axes]

    def __call__(self, widths: Array) -> float:
        first, second = self._shares(widths)
        sizes = self._sizes * first * second
        if self._originals is None:
            return float(self._fixed + sizes.sum())
        copied = (first * second < 1) | (self._optional & (widths < self.full).any())
        stays = np.bincount(self._pairs[0], ~copied[self._pairs[1]], len(self._original_sizes)) > 0
        return float(self._fixed + sizes[copied].sum() + self._original_sizes[stays].sum())

    @property
    def whole(self) -> float:
        return self(self.full)

    def prices(self, widths: Array) -> Array:
        """What one more unit of each group costs."""
        total = np.zeros(len(self.full))
        for (term, group, share), other in zip(self._axes, self._shares(widths)[::-1]):
            total += np.bincount(group, share * (self._sizes * other)[term], len(self.full))
        return total


def _sparse(factors: Sequence[Factor]) -> tuple[Array, Array, Array]:
    entries = np.array([(at, g, share) for at, f in enumerate(factors) for g, share in f.items()]).reshape(-1, 3)
    return entries[:, 0].astype(int), entries[:, 1].astype(int), entries[:, 2]
