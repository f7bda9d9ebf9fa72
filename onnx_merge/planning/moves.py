"""The moves that a run may use, and what any choice among their offers costs."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from ..costs.counts import time
from ..costs.pricing import Cost, Pricing
from ..graph.units.groups import Structure
from ..options import Options
from ..passes.blocks import Blocks
from ..passes.embedding import Embedding
from ..passes.factor import Factor
from ..passes.move import Move
from ..passes.narrow.auto import Auto
from ..passes.narrow.paper import Paper
from ..passes.tokens import Tokens
from ..subgraphs import ModelView
from . import allocate
from . import widths as allowed


@dataclass(frozen=True)
class Moves:
    moves: list[Move]  # in the order in which they are applied, narrowing first
    costs: dict[str, Pricing]
    time: Pricing

    def limits(self, budgets: Mapping[str, float]) -> list[allocate.Limit]:
        return [(self.costs[name], share * self.costs[name].whole) for name, share in budgets.items()]

    def with_time(self, budgets: Mapping[str, float], count: int | None = None) -> list[allocate.Limit]:
        """The limits, and time as a cost to keep low: a smaller model should be a faster one.

        They are on the offers of the first `count` moves.
        """
        offers = [offer for move in self.moves[:count] for offer in move.offers]
        limits = [*self.limits(budgets), *[(self.time, np.inf)] * isinstance(self.moves[0], Auto)]
        return [
            (Pricing(x.cost, name, offers, x.widths), limit) for name, (x, limit) in zip([*budgets, "time"], limits)
        ]

    def least(self, name: str) -> float:
        return self.costs[name](allocate.cheapest(self.limits({name: 1})))

    def are_on_offer(self, sizes: Sequence[int]) -> bool:
        """Whether `sizes` has one size of each offer, as `--plan` must."""
        offers = self.time.offers
        return len(sizes) == len(offers) and all(size in offer.sizes for size, offer in zip(sizes, offers))

    def sizes(self, choice: Array) -> list[Array]:
        """For each move, the size chosen from each of its offers."""
        options = iter(choice)
        return [np.array([offer.sizes[next(options)] for offer in move.offers], int) for move in self.moves]


def sparing(view: ModelView, options: Options) -> Options:
    """Return the options without the moves that the view rules out, and with its spared layers kept."""
    options = copy.copy(options)
    options.moves = [move for move in options.moves if move not in view.spared_moves]
    options.keep = [*options.keep, *(layer.name for layer in view.spared_layers)]
    return options


def available(structure: Structure, widths: allowed.Widths, costs: Mapping[str, Cost], options: Options) -> Moves:
    """`--retention`, `--layer` alone and the named methods only narrow."""
    alive = widths.alive
    if options.method != "auto":
        cost = costs[next(iter(options.budgets), "params")]
        moves: list[Move] = [Paper(structure, alive, widths.allowed, cost, options)]
    else:
        moves = [Auto(structure, alive, widths.allowed)]
    if options.method == "auto" and options.planned:
        named = [*allowed.kept(structure, options.keep), *allowed.shares(structure, options.layer)]
        protected = {layer for group in named for layer in group.rows}
        faster = options.macs or options.speedup or options.plan or (options.max_drop and options.searches)
        by_params, by_macs = options.params or not faster, faster or not options.params
        others: list[tuple[object, Callable[[], Move]]] = [
            ("blocks" in options.moves, lambda: Blocks(structure, protected, bool(by_macs))),
            ("factor" in options.moves, lambda: Factor(structure, alive, protected)),
            ("factor" in options.moves and by_params, lambda: Embedding(structure, options.keep, protected)),
            ("tokens" in options.moves and by_macs, lambda: Tokens(structure, protected)),
        ]
        moves += [make() for wanted, make in others if wanted]
    offers, pairs = [offer for move in moves for offer in move.offers], zip(structure.groups, widths.allowed)
    computed = [allocate.computed(w, g.width) if g.kind == "channels" else w for g, w in pairs]
    counts = {name: Pricing(cost, name, offers, widths.allowed) for name, cost in costs.items()}
    return Moves(moves, counts, Pricing(time(structure), "time", offers, computed))
