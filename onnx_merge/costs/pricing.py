"""A size, in parameters or multiply-accumulates, as a function of the groups' widths and of other moves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..arrays import Array

Factor = dict[int, float]  # group -> the share of an axis that one of its units holds


@dataclass(frozen=True)
class Term:
    """`size` at full width, shrinking in proportion along two axes."""

    size: float
    first: Factor
    second: Factor
    key: int = -1  # of the node whose work or weight it is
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
        self.sizes = np.array([term.size for term in terms], float)
        self.keys = [term.key for term in terms]
        self._optional = np.array([term.optional for term in terms], bool)
        self._axes = [_sparse([term.first for term in terms]), _sparse([term.second for term in terms])]
        self._original_sizes = np.array([size for size, _ in originals or ()], float)
        pairs = [(at, term) for at, (_, users) in enumerate(originals or ()) for term in users]
        self._pairs = np.array(pairs, int).reshape(-1, 2).T
        self.whole = self(full)  # of the model as it came, which budgets are shares of

    def shares(self, widths: Array) -> list[Array]:
        removed = self.full - widths
        return [1 - np.bincount(term, share * removed[group], len(self.sizes)) for term, group, share in self._axes]

    def __call__(self, widths: Array, factors: Array | float = 1.0) -> float:
        first, second = self.shares(widths)
        sizes = self.sizes * first * second * factors
        if self._originals is None:
            return float(self._fixed + sizes.sum())
        copied = (first * second * factors < 1) | (
            self._optional & ((widths < self.full).any() or np.any(factors != 1))
        )
        stays = np.bincount(self._pairs[0], ~copied[self._pairs[1]], len(self._original_sizes)) > 0
        return float(self._fixed + sizes[copied].sum() + self._original_sizes[stays].sum())

    def prices(self, widths: Array, factors: Sequence[Array | float] = (1.0, 1.0)) -> Array:
        """What one more unit of each group costs. `factors` scale each term's share, along either axis."""
        total = np.zeros(len(self.full))
        for (term, group, share), other, factor in zip(self._axes, self.shares(widths)[::-1], factors):
            total += np.bincount(group, share * (self.sizes * other * factor)[term], len(self.full))
        return total


@dataclass(eq=False)
class Offer:
    """The sizes that one thing may take, such as a group's widths or a layer's ranks. The last changes nothing.

    A group's cost follows from its width. Any other offer says, for each kind of cost, what each option leaves of
    some nodes. That is `c + a / rows + b / columns` for `[c, a, b]` in `shares`, where `rows` and `columns` are the
    shares that narrowing leaves: two factors of a layer each shrink with one of its sides.
    """

    sizes: Array
    shares: Mapping[str, Mapping[int, Array]] = field(default_factory=dict)  # by node key: [options, 3]
    added: Mapping[str, Array] = field(default_factory=dict)
    loss: Array = field(init=False)  # predicted

    def __post_init__(self) -> None:
        self.loss = np.zeros(len(self.sizes))


class Pricing:
    """One kind of cost of a choice among offers, of which the first are the groups'.

    `params` and `macs` are counts. `time` takes channels as padded to onnxruntime's blocks.
    """

    def __init__(self, cost: Cost, name: str, offers: Sequence[Offer], widths: Sequence[Array]) -> None:
        """`widths` are what each group's options count as."""
        self.offers, self.whole, self.cost, self.widths = offers, cost.whole, cost, widths
        size, terms = max((len(offer.sizes) for offer in offers), default=1), dict[int, list[int]]()
        for at, key in enumerate(cost.keys):
            terms.setdefault(key, []).append(at)

        def table(rows: list[Array], *rest: int) -> Array:
            return np.array([row[np.minimum(range(size), len(row) - 1)] for row in rows], float).reshape(
                -1, size, *rest
            )

        pairs = [
            (at, term, x)
            for at, o in enumerate(offers)
            for key, x in o.shares.get(name, {}).items()
            for term in terms.get(key, ())
        ]
        self._offer, self._term = (np.array([pair[side] for pair in pairs], int) for side in (0, 1))
        self._shares, self._widths = (
            table([x for *_, x in pairs], 3),
            table(list(widths)),
        )
        self._added = table([offer.added.get(name, np.zeros(1)) for offer in offers])

    def mixture(self, choice: Array) -> Array:
        """`[offers, options]`: ones at the chosen options. The search also prices means of such."""
        return (choice[:, None] == np.arange(self._added.shape[1])).astype(float)

    def __call__(self, choice: Array) -> float:
        widths, shares = (
            self._widths[range(len(self._widths)), choice[: len(self._widths)]],
            self._shares[range(len(self._offer)), choice[self._offer]],
        )
        factors = self._factors(shares * self._sides(widths))[1]
        return self.cost(widths, factors) + float(self._added[range(len(choice)), choice].sum())

    def at(self, mixture: Array) -> tuple[float, Array]:
        """The cost, and that of every option were it the only one to change, less a constant for each offer."""
        widths = (mixture[: len(self._widths)] * self._widths).sum(1)
        options = self._shares * self._sides(widths)[:, None]
        own, factors = self._factors(parts := np.einsum("po,pok->pk", mixture[self._offer], options))
        slopes = [factors * (1 - np.bincount(self._term, parts[:, side] / own, len(factors))) for side in (1, 2)]
        table, sizes = self._added.copy(), self.cost.sizes * np.prod(self.cost.shares(widths), 0) * factors
        table[: len(widths)] += (self.cost.prices(widths, slopes) + 1e-9)[:, None] * self._widths
        np.add.at(table, self._offer, (sizes[self._term] / own)[:, None] * options.sum(2))
        return self.cost(widths, factors) + float((mixture * self._added).sum()), table

    def _sides(self, widths: Array) -> Array:
        rows, columns = self.cost.shares(widths)
        return 1 / np.column_stack([np.ones(len(self._term)), rows[self._term], columns[self._term]])

    def _factors(self, parts: Array) -> tuple[Array, Array]:
        """For each pair of an offer and a node, and for each term."""
        factors = np.ones(len(self.cost.sizes))
        np.multiply.at(factors, self._term, own := np.maximum(parts.sum(1), 1e-12))
        return own, factors


def _sparse(factors: Sequence[Factor]) -> tuple[Array, Array, Array]:
    entries = np.array([(at, g, share) for at, f in enumerate(factors) for g, share in f.items()]).reshape(-1, 3)
    return entries[:, 0].astype(int), entries[:, 1].astype(int), entries[:, 2]
