"""Chooses a size from each offer, buying the cheapest savings: a multiple-choice knapsack, by Lagrangian relaxation.

A choice is an array with the index of one option for each offer. At any exchange rate between loss and cost, each offer
takes the option that minimises `loss + rate × price` on its own. Bisection finds the rate that meets the target.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ..arrays import Array
from ..costs.offers import Offer
from ..costs.pricing import Pricing
from ..settings import SETTINGS

ROUNDS = 8  # of pricing: an option's price depends on the other choices, so the search repeats
FIRST_STEP = 0.7  # how far the mixture that prices are taken at moves towards the first round's choice
LATER_STEP = 0.4  # and towards each later one's; longer steps oscillate
LOG_RATES = (-60.0, 60.0)  # the range of the exchange rate
BISECTIONS = 24
BINDING_POWER = 8  # of how full a limit is, as its weight: one that is far from binding hardly counts


@dataclass(frozen=True)
class Limit:
    """The most that one cost may be. An infinite limit marks a cost to keep low beside the others, as time is."""

    cost: Pricing
    most: float = math.inf


def unchanged(offers: Sequence[Offer]) -> Array:
    """Return the choice that changes nothing."""
    return np.array([len(offer.sizes) - 1 for offer in offers], int)


def fits(limits: Sequence[Limit], choice: Array) -> bool:
    """Tell whether a choice meets every limit."""
    return all(limit.cost(choice) <= limit.most for limit in limits)


def loss_at(offers: Sequence[Offer], choice: Array) -> float:
    """Return the predicted loss of a choice."""
    return float(sum(offer.loss[option] for offer, option in zip(offers, choice)))


def cheapest(limits: Sequence[Limit]) -> Array:
    """Return the choice with everything at its smallest, but for layers that are then cheaper whole than factorised."""
    pricing = limits[0].cost
    smallest = np.zeros(len(pricing.offers), int)
    whole = unchanged(pricing.offers)
    prices = _prices([limit for limit in limits if limit.most < math.inf], pricing.mixture(smallest))
    return np.where(prices[range(len(whole)), whole] < prices[:, 0], whole, smallest)


def within_budget(limits: Sequence[Limit]) -> Array:
    """Return the choice of least predicted loss that meets every limit. The cheapest choice must meet them."""
    allowed = partial(fits, limits)
    loss = partial(loss_at, limits[0].cost.offers)
    choice = _search(limits, allowed, loss, cheapest(limits), shrinking_helps=True)
    return _use_slack(limits, choice, allowed, grow=True)


def within_loss(limits: Sequence[Limit], loss: float) -> Array:
    """Return the cheapest choice, in shares of the `limits`, whose predicted loss is at most `loss`."""
    offers = limits[0].cost.offers

    def allowed(choice: Array) -> bool:
        return loss_at(offers, choice) <= loss

    def size(choice: Array) -> float:
        return sum(limit.cost(choice) / max(limit.most, 1) for limit in limits)

    choice = _search(limits, allowed, size, unchanged(offers), shrinking_helps=False)
    return _use_slack(limits, choice, allowed, grow=False)


def marginal_price(cost: Pricing, choice: Array) -> float:
    """Return the loss that a choice pays for the last unit of a cost that it saves; 0 if it saves nothing.

    Each offer in use would win back some loss, at some cost, by its next milder option. This is the median of those
    rates, since sizes come in steps and so scatter around the rate at which they were chosen.
    """
    _, prices = cost.linearised(cost.mixture(choice))
    rates = []
    for offer, own_prices, option in zip(cost.offers, prices, choice):
        if option + 1 < len(offer.sizes) and own_prices[option + 1] > own_prices[option]:
            rates.append((offer.loss[option] - offer.loss[option + 1]) / (own_prices[option + 1] - own_prices[option]))
    return max(float(np.median(rates)), 0.0) if rates else 0.0


def _prices(limits: Sequence[Limit], mixture: Array) -> Array:
    """Return the price `[offers, options]` of each option: a weighted sum of its shares of all the costs."""
    linearised = [limit.cost.linearised(mixture) for limit in limits]
    fullness = [total / max(limit.most, 1) for limit, (total, _) in zip(limits, linearised)]
    fullest = max(fullness) or 1
    weighted = []
    for limit, full, (total, prices) in zip(limits, fullness, linearised):
        weight = (full / fullest) ** BINDING_POWER if limit.most < math.inf else SETTINGS.time_weight
        weighted.append(weight / max(total, 1) * prices)
    return np.sum(weighted, 0)


def _losses(offers: Sequence[Offer]) -> Array:
    """Return the losses as `[offers, options]`. An option that an offer lacks has an infinite one."""
    options = max(len(offer.sizes) for offer in offers)
    return np.array([np.pad(offer.loss, (0, options - len(offer.loss)), constant_values=np.inf) for offer in offers])


def _search(
    limits: Sequence[Limit],
    allowed: Callable[[Array], bool],
    objective: Callable[[Array], float],
    best: Array,
    shrinking_helps: bool,
) -> Array:
    """Return the `allowed` choice of least `objective` that some exchange rate gives, or else `best`.

    A higher rate gives a smaller model. `shrinking_helps` tells whether that is the way to become allowed.
    """
    pricing = limits[0].cost
    losses = _losses(pricing.offers)
    mixture = pricing.mixture(unchanged(pricing.offers))
    for number in range(ROUNDS):
        prices = _prices(limits, mixture)
        low, high = LOG_RATES
        choice = best
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            trial = np.argmin(losses + np.exp(middle) * prices, 1)
            is_allowed = allowed(trial)
            if is_allowed:
                choice = trial
            if is_allowed == shrinking_helps:
                high = middle
            else:
                low = middle
        best = min(choice, best, key=objective)
        mixture += (pricing.mixture(choice) - mixture) * (LATER_STEP if number else FIRST_STEP)
    return best


def _use_slack(limits: Sequence[Limit], choice: Array, allowed: Callable[[Array], bool], grow: bool) -> Array:
    """Use up what the search has left, one option at a time and at the best rate.

    With `grow`, spare budget buys back loss. Otherwise spare loss buys a smaller model.
    """
    pricing = limits[0].cost
    losses = _losses(pricing.offers)
    step = 1 if grow else -1
    ends = unchanged(pricing.offers) if grow else np.zeros_like(choice)
    closed = choice == ends
    while not closed.all():
        offers = np.flatnonzero(~closed)
        smaller = choice[offers] if grow else choice[offers] - 1  # of the two options that each step lies between
        prices = _prices(limits, pricing.mixture(choice))
        saved = prices[offers, smaller + 1] - prices[offers, smaller]
        rates = (losses[offers, smaller] - losses[offers, smaller + 1]) / np.maximum(saved, 1e-30)
        for index in np.argsort(-step * rates, kind="stable"):
            offer = offers[index]
            trial = choice.copy()
            trial[offer] += step
            if allowed(trial) and (grow or saved[index] > 0):
                choice = trial
                closed[offer] = choice[offer] == ends[offer]
                break
            closed[offer] = True
    return choice
