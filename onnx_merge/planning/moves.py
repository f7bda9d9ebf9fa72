"""The moves that a run may use, and what any choice among their offers costs."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from ..arrays import Array
from ..costs import counts
from ..costs.latency import Latency
from ..costs.pricing import Pricing
from ..graph.layers.layer import Layer
from ..options import Options
from ..passes.blocks import Blocks
from ..passes.embedding import Embedding
from ..passes.factor import Factor
from ..passes.move import Move
from ..passes.narrow.auto import Auto
from ..passes.narrow.paper import Paper
from ..passes.quantize.move import Int8
from ..passes.resolution import Resolution
from ..passes.tokens import Tokens
from ..tracing import TracedModel
from . import allocate, stored_plans
from .allocate import Limit
from .widths import Widths, kept_groups, layer_retentions


class Moves:
    """The moves of a run in the order in which they act, narrowing first.

    A *choice* is an array with the index of one option for each of their offers. A *plan* names the sizes instead.
    """

    def __init__(self, model: TracedModel, widths: Widths, moves: list[Move], latency: Latency) -> None:
        """`latency` is that of the model in the precision that it will be written in."""
        self.moves = moves
        self.offers = [offer for move in moves for offer in move.offers]
        self.costs = {
            "params": counts.price_params(model.costs["params"], self.offers, widths.allowed),
            "macs": counts.price_macs(model.structure, model.costs["macs"], self.offers, widths.allowed),
        }
        self._model = model
        self._latency = latency
        self._alive = widths.alive

    @cached_property
    def time(self) -> Pricing:
        """The predicted latency of any choice."""
        return self._latency.pricing(self.offers)

    def profiled_time(self, profile: Mapping[str, float]) -> Pricing:
        """Return the same, with each layer's share of the time corrected by a `profile` of the float model."""
        return self._latency.pricing(self.offers, self._model.latency.measured_scales(profile))

    @property
    def does_more_than_narrow(self) -> bool:
        """Whether a move other than narrowing has anything to offer."""
        return any(offer.is_open for move in self.moves[1:] for offer in move.offers)

    @cached_property
    def can_keep_weights(self) -> bool:
        """Whether a move that needs no refit has anything to offer, and no widths are dictated that would need one."""
        structure = self._model.structure
        is_dictated = any(
            offer.sizes[-1] < self._alive[group.units].sum() for group, offer in zip(structure.groups, self.offers)
        )
        return not is_dictated and any(
            offer.is_open for move in self.moves if not move.needs_refit for offer in move.offers
        )

    def keeps_weights(self, choice: Array) -> bool:
        """Tell whether a choice uses only moves that need no refit."""
        options = iter(choice == allocate.unchanged(self.offers))
        unused = [[next(options) for _ in move.offers] for move in self.moves]
        return self.can_keep_weights and all(all(each) for move, each in zip(self.moves, unused) if move.needs_refit)

    def limits(self, budgets: Mapping[str, float]) -> list[Limit]:
        """Turn shares of "params" and "macs" into limits."""
        return [Limit(self.costs[name], share * self.costs[name].whole) for name, share in budgets.items()]

    def least(self, name: str) -> float:
        """Return the fewest "params" or "macs" that any choice leaves."""
        return self.costs[name](allocate.cheapest(self.limits({name: 1})))

    def sizes(self, choice: Array) -> list[Array]:
        """Return, for each move, the size that a choice takes from each of its offers."""
        options = iter(choice)
        return [np.array([offer.sizes[next(options)] for offer in move.offers], int) for move in self.moves]

    def plan(self, choice: Array) -> str:
        """Return a choice as `--plan` takes it."""
        return ",".join(str(offer.sizes[option]) for offer, option in zip(self.offers, choice))

    def choice_of(self, plan: Sequence[int]) -> Array | None:
        """Return the choice that a plan names, or None if its sizes are not all on offer."""
        sizes = stored_plans.full_form(plan, self.moves, self._model.structure, self._alive)
        if len(sizes) != len(self.offers) or any(size not in offer.sizes for size, offer in zip(sizes, self.offers)):
            return None
        return np.array([offer.sizes.tolist().index(size) for size, offer in zip(sizes, self.offers)], int)


def available_moves(model: TracedModel, widths: Widths, options: Options, any_speed: bool = False) -> Moves:
    """Build the moves that the options and the model allow. With `any_speed`, they also offer sizes that are slower.

    `--retention`, `--layer` alone and the paper's methods only narrow.
    """
    structure = model.structure
    keep = keep_patterns(model, options)
    moves: list[Move] = []
    if options.narrowing.recovers:
        moves.append(Auto(structure, widths.alive, widths.allowed))
    else:
        cost = model.costs[next(iter(options.budgets), "params")]
        moves.append(Paper(structure, widths.alive, widths.allowed, cost, options))

    if options.narrowing.recovers and options.planned:
        wanted = set(options.moves) - model.view.spared_moves
        protected = _protected_layers(model, keep, options.layer)
        # A move that saves only parameters, or only arithmetic, is left out where the target is the other.
        seeks_speed = bool(options.macs or options.speedup or options.plan or (options.max_drop and options.searches))
        counts_params = bool(options.params) or not seeks_speed
        counts_macs = seeks_speed or not options.params
        if "blocks" in wanted:
            moves.append(Blocks(structure, protected, counts_macs))
        if "factor" in wanted:
            moves.append(Factor(structure, widths.alive, protected, model.latency, any_speed))
        if "factor" in wanted and counts_params:
            moves.append(Embedding(structure, keep, protected))
        if "tokens" in wanted and counts_macs:
            moves.append(Tokens(structure, widths.alive, protected, model.latency, any_speed))
        if "resolution" in wanted and counts_macs:
            judged = [part.name for part in model.parts]
            moves.append(Resolution(structure, judged, widths.alive, protected, model.latency, any_speed))

    latency = model.latency
    if options.quantize:
        int8 = Int8(model.view, keep, is_timed=bool(options.speedup or options.plan))
        moves.append(int8)
        latency = latency.in_int8(int8.integer_nodes())
    return Moves(model, widths, moves, latency)


def keep_patterns(model: TracedModel, options: Options) -> list[str]:
    """Return the patterns of `--keep`, with the names of the layers that the view spares."""
    return [*options.keep, *(layer.name for layer in model.view.spared_layers)]


def _protected_layers(model: TracedModel, keep: Sequence[str], retentions: Mapping[str, float]) -> set[Layer]:
    """Return the layers that write a group which `--keep` or `--layer` names. Only narrowing may touch them."""
    named = [*kept_groups(model.structure, keep), *layer_retentions(model.structure, retentions)]
    return {layer for group in named for layer in group.rows}
