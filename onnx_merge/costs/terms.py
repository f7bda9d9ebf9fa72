"""A cost (parameters, multiply-accumulates or time) as a sum of terms, each shrinking with the groups' widths."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array

# For one axis of a weight or value: by the index of a group, the share of that axis which one of its units holds.
UnitShares = dict[int, float]
NO_NODE = -1


@dataclass(frozen=True)
class Term:
    """A part of a cost that is `size` at full width, and shrinks in proportion to two axes.

    For example, a layer of 100 × 50 weights that keeps half of its outputs and a fifth of its inputs has 500 left.
    """

    size: float
    outputs: UnitShares
    inputs: UnitShares
    key: int = NO_NODE  # of the node whose work or weight it is
    optional: bool = False  # absent from the net as loaded, but possible in any edited one


@dataclass(frozen=True)
class StoredTensor:
    """A tensor of the loaded model, and the terms (by index) that stand for edited copies of it."""

    size: int
    terms: list[int]


class _Axis:
    """The unit shares of all terms along one axis, as a sparse matrix of terms by groups."""

    def __init__(self, shares: Sequence[UnitShares]) -> None:
        entries = [(term, group, share) for term, own in enumerate(shares) for group, share in own.items()]
        table = np.array(entries).reshape(-1, 3)
        self.terms = table[:, 0].astype(int)
        self.groups = table[:, 1].astype(int)
        self.shares = table[:, 2]
        self._count = len(shares)

    def left(self, removed: Array) -> Array:
        """Return the share of each term's axis that is left when each group loses so many units."""
        return 1 - np.bincount(self.terms, self.shares * removed[self.groups], self._count)


class Cost:
    """A cost as a function of the widths of all groups."""

    def __init__(
        self, full: Array, terms: Sequence[Term], fixed: float = 0, stored: Sequence[StoredTensor] | None = None
    ) -> None:
        """`full` holds the groups' widths as loaded, and `fixed` is the part of the cost that nothing changes.

        With `stored`, the terms are copies of those tensors. A term then counts only once it has been edited, and a
        tensor counts until all its terms have been.
        """
        self.full = full
        self.sizes = np.array([term.size for term in terms], float)
        self.keys = [term.key for term in terms]
        self._fixed = fixed
        self._optional = np.array([term.optional for term in terms], bool)
        self._outputs = _Axis([term.outputs for term in terms])
        self._inputs = _Axis([term.inputs for term in terms])
        self._counts_copies = stored is not None
        self._stored_sizes = np.array([tensor.size for tensor in stored or ()], float)
        copies = [(index, term) for index, tensor in enumerate(stored or ()) for term in tensor.terms]
        self._copied_tensors, self._copy_terms = np.array(copies, int).reshape(-1, 2).T
        self.whole = self(full)  # of the model as it came, which budgets are shares of

    def shares(self, widths: Array) -> tuple[Array, Array]:
        """Return the shares of each term's outputs and inputs that are left at these widths."""
        removed = self.full - widths
        return self._outputs.left(removed), self._inputs.left(removed)

    def __call__(self, widths: Array, factors: Array | float = 1.0) -> float:
        """Return the cost at these widths. `factors` are the shares of each term that other moves leave."""
        outputs, inputs = self.shares(widths)
        sizes = self.sizes * outputs * inputs * factors
        if not self._counts_copies:
            return float(self._fixed + sizes.sum())
        edited = outputs * inputs * factors < 1
        if (widths < self.full).any() or np.any(factors != 1):
            edited |= self._optional
        readers_left = np.bincount(self._copied_tensors, ~edited[self._copy_terms], len(self._stored_sizes))
        return float(self._fixed + sizes[edited].sum() + self._stored_sizes[readers_left > 0].sum())

    def prices(self, widths: Array, output_factors: Array | float = 1.0, input_factors: Array | float = 1.0) -> Array:
        """Return what one more unit of each group costs at these widths.

        The factors give, for each term, the part of it that follows its outputs and its inputs after other moves.
        """
        outputs, inputs = self.shares(widths)
        slopes = {
            self._outputs: self.sizes * inputs * output_factors,
            self._inputs: self.sizes * outputs * input_factors,
        }
        total = np.zeros(len(self.full))
        for axis, slope in slopes.items():
            total += np.bincount(axis.groups, axis.shares * slope[axis.terms], len(self.full))
        return total
