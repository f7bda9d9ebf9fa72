"""The moves that a run may use, and what any choice among their offers costs."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from ..graph.groups import Structure
from ..methods import allocate
from ..methods.cost import Cost, Pricing
from ..options import Options
from ..passes.blocks import Blocks
from ..passes.embedding import Embedding
from ..passes.factor import Factor
from ..passes.move import Move
from ..passes.narrow.auto import Auto
from ..passes.narrow.paper import Paper
from ..passes.tokens import Tokens
from . import widths as allowed


@dataclass(frozen=True)
class Moves:
    moves: list[Move]  # in the order in which they are applied, narrowing first
    costs: dict[str, Pricing]

    def limits(self, budgets: Mapping[str, float]) -> list[allocate.Limit]:
        return [(self.costs[name], share * self.costs[name].whole) for name, share in budgets.items()]

    def narrowing(self, budgets: Mapping[str, float]) -> list[allocate.Limit]:
        """The limits on the first move's offers alone."""
        alone = {name: Pricing(pricing.cost, name, self.moves[0].offers) for name, pricing in self.costs.items()}
        return Moves(self.moves[:1], alone).limits(budgets)

    def least(self, name: str) -> float:
        return self.costs[name](allocate.cheapest(self.limits({name: 1})))

    def sizes(self, choice: Array) -> list[Array]:
        """For each move, the size chosen from each of its offers."""
        options = iter(choice)
        return [np.array([offer.sizes[next(options)] for offer in move.offers], int) for move in self.moves]


def available(
    structure: Structure, alive: Array, widths: allowed.Widths, costs: Mapping[str, Cost], options: Options
) -> Moves:
    """`--retention`, `--layer` alone and the named methods only narrow."""
    if options.method != "auto":
        moves: list[Move] = [Paper(structure, widths.allowed, costs[next(iter(options.budgets), "params")], options)]
    else:
        moves = [Auto(structure, alive, widths.allowed)]
    if options.method == "auto" and options.retention is None and (options.budgets or not options.layer):
        named = [*allowed.kept(structure, options.keep), *allowed.shares(structure, options.layer)]
        protected = {layer for group in named for layer in group.rows}
        moves += [Blocks(structure, protected)] if "blocks" in options.moves else []
        moves += [Factor(structure, alive, protected)] if "factor" in options.moves else []
        moves += (
            [Embedding(structure, options.keep)]
            if "factor" in options.moves and (options.params or not options.macs)
            else []
        )
        moves += (
            [Tokens(structure, protected)] if "tokens" in options.moves and (options.macs or not options.params) else []
        )
    offers = [offer for move in moves for offer in move.offers]
    return Moves(moves, {name: Pricing(cost, name, offers) for name, cost in costs.items()})
