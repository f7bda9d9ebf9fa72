"""Prices any choice among the offers of all moves. Moves that meet in one layer need not know of each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from .offers import Offer, Remainder
from .operations import Scales
from .terms import Cost

_PARTS = (Scales.BOTH, Scales.INPUTS, Scales.OUTPUTS, Scales.NEITHER)  # the last axis of the tables below


@dataclass(frozen=True)
class Effect:
    """What the options of one offer do to one cost."""

    left: Mapping[int, Remainder]  # by the index of a term
    added: Array  # for each option

    def of_options(self, options: slice) -> Effect:
        """Return what some of the options do."""
        left = {term: {scales: x[options] for scales, x in parts.items()} for term, parts in self.left.items()}
        return Effect(left, self.added[options])


class Pricing:
    """One cost of a choice among offers. A choice holds the index of one option for each offer.

    The first offers are those of the groups. Where several others touch one term, the shares that they leave multiply.
    """

    def __init__(self, cost: Cost, offers: Sequence[Offer], effects: Sequence[Effect], widths: Sequence[Array]) -> None:
        """`effects` has one entry for each offer. `widths` holds, for each group, what its options count as."""
        self.cost = cost
        self.offers = offers
        self.whole = cost.whole
        self._effects = effects
        self._group_widths = widths
        options = max((len(offer.sizes) for offer in offers), default=1)
        touches = [(offer, term) for offer, effect in enumerate(effects) for term in effect.left]
        self._offer, self._term = np.array(touches, int).reshape(-1, 2).T
        remainders = [_as_table(effects[offer].left[term]) for offer, term in touches]
        self._left = _stacked(remainders, options, len(_PARTS))  # [touches, options, parts]
        self._widths = _stacked(widths, options)  # [groups, options]
        self._added = _stacked([effect.added for effect in effects], options)  # [offers, options]

    def weighted(self, factors: Array) -> Pricing:
        """Return the same cost, for offers whose losses are multiplied by `factors` `[offers]`.

        An offer with an infinite factor is closed: it has only its last option, which then has the index 0.
        """
        kept = [slice(-1, None) if np.isinf(factor) else slice(None) for factor in factors]
        offers = []
        for offer, options, factor in zip(self.offers, kept, factors):
            offers.append(Offer(offer.sizes[options]))
            offers[-1].loss = offer.loss[options] * (1 if np.isinf(factor) else factor)
        effects = [effect.of_options(options) for effect, options in zip(self._effects, kept)]
        widths = [widths[options] for widths, options in zip(self._group_widths, kept)]
        return Pricing(self.cost, offers, effects, widths)

    def reopened(self, choice: Array, factors: Array) -> Array:
        """Turn a choice among the offers of `weighted(factors)` into the same choice among these offers."""
        return np.where(np.isinf(factors), [len(offer.sizes) - 1 for offer in self.offers], choice)

    def __call__(self, choice: Array) -> float:
        groups = len(self._widths)
        widths = self._widths[range(groups), choice[:groups]]
        parts = self._left[range(len(self._offer)), choice[self._offer]] * self._gains(widths)
        added = self._added[range(len(choice)), choice].sum()
        return self.cost(widths, self._term_factors(_summed(parts))) + float(added)

    def mixture(self, choice: Array) -> Array:
        """Return a choice as `[offers, options]`, with ones at the chosen options. The search also averages such."""
        return (choice[:, None] == np.arange(self._added.shape[1])).astype(float)

    def linearised(self, mixture: Array) -> tuple[float, Array]:
        """Return the cost of a mixture, and the price `[offers, options]` of each option were it the only change.

        Only the differences between the prices of one offer mean anything.
        """
        widths = (mixture[: len(self._widths)] * self._widths).sum(1)
        option_parts = self._left * self._gains(widths)[:, None]
        parts = np.einsum("to,top->tp", mixture[self._offer], option_parts)
        left = _summed(parts)
        factors = self._term_factors(left)

        def slope(side: Scales) -> Array:
            """For each term, how much of it follows one of its widths."""
            unmoved = parts[:, [side not in scales for scales in _PARTS]].sum(1) / left
            return factors * (1 - np.bincount(self._term, unmoved, len(factors)))

        prices = self._added.copy()
        unit_prices = self.cost.prices(widths, slope(Scales.OUTPUTS), slope(Scales.INPUTS))
        prices[: len(widths)] += (unit_prices + 1e-9)[:, None] * self._widths  # of two free widths, prefer the smaller
        sizes = self.cost.sizes * np.prod(self.cost.shares(widths), 0) * factors
        np.add.at(prices, self._offer, (sizes[self._term] / left)[:, None] * option_parts.sum(2))
        return self.cost(widths, factors) + float((mixture * self._added).sum()), prices

    def _gains(self, widths: Array) -> Array:
        """`[touches, parts]`: narrowing shrinks a whole term, so a part that does not follow a width gains on it."""
        outputs, inputs = (shares[self._term] for shares in self.cost.shares(widths))
        return 1 / np.column_stack([np.ones(len(self._term)), outputs, inputs, outputs * inputs])

    def _term_factors(self, left: Array) -> Array:
        """Multiply, for each term, the shares that the offers which touch it leave."""
        factors = np.ones(len(self.cost.sizes))
        np.multiply.at(factors, self._term, left)
        return factors


def _summed(parts: Array) -> Array:
    """The share that each touch leaves. It is never quite 0, so that it can be divided out again."""
    return np.maximum(parts.sum(1), 1e-12)


def _as_table(remainder: Remainder) -> Array:
    options = len(next(iter(remainder.values())))
    return np.column_stack([remainder.get(scales, np.zeros(options)) for scales in _PARTS])


def _stacked(rows: Sequence[Array], options: int, *rest: int) -> Array:
    """Stack arrays with unlike numbers of options. A short one repeats its last."""
    padded = [row[np.minimum(range(options), len(row) - 1)] for row in rows]
    return np.array(padded, float).reshape(-1, options, *rest)
