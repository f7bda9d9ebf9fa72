"""Chooses a size from each offer, buying the cheapest savings: a multiple-choice knapsack, by Lagrangian relaxation."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ..arrays import Array
from ..costs.pricing import Offer, Pricing
from ..settings import SETTINGS

Limit = tuple[Pricing, float]  # an infinite limit is a cost to keep low beside the others: time
BLOCK = 16  # onnxruntime computes a Conv's channels in blocks of up to so many


def aligned_widths(most: int, parts: int, round_to: int | None, aligned: bool) -> Array:
    """onnxruntime computes channels in blocks of 8 or 16, so a part of a block costs as much as a whole one."""
    widths = np.arange(1, most + 1)
    if round_to:
        allowed = widths % round_to == 0
    elif aligned and most > 8:
        step = np.select([widths > 128, widths > (4 if most >= 32 else 32), widths > 2], [16, 8, 4], 1)
        allowed = widths % step == 0
    else:
        allowed = np.ones(most, bool)
    return widths[(allowed & (widths % parts == 0)) | (widths == most)]


def computed(channels: Array, most: int) -> Array:
    """How many of `most` channels a Conv takes the time of. Under one block, its reader takes a path half as fast."""
    if most < BLOCK:
        return channels
    return np.where(channels < BLOCK, np.maximum(2 * channels, BLOCK), np.minimum(channels + -channels % BLOCK, most))


def whole(offers: Sequence[Offer]) -> Array:
    """The choice that changes nothing. A choice holds an index into each offer."""
    return np.array([len(offer.sizes) - 1 for offer in offers], int)


def fits(limits: Sequence[Limit], choice: Array) -> bool:
    return all(cost(choice) <= limit for cost, limit in limits)


def loss_at(offers: Sequence[Offer], choice: Array) -> float:
    return float(sum(offer.loss[at] for offer, at in zip(offers, choice)))


def cheapest(limits: Sequence[Limit]) -> Array:
    """Everything at its smallest, but for layers that are then cheaper whole than factorised."""
    choice = np.zeros(len(offers := limits[0][0].offers), int)
    prices = _prices([limit for limit in limits if limit[1] < np.inf], limits[0][0].mixture(choice))
    return np.where(prices[range(len(offers)), whole(offers)] < prices[:, 0], whole(offers), choice)


def within_budget(limits: Sequence[Limit]) -> Array:
    """The choice of least loss that meets every limit. The cheapest must meet them."""
    choice = _search(limits, lambda choice: not fits(limits, choice), take_larger=False)
    return _spend(limits, choice, 1, partial(fits, limits))


def within_loss(limits: Sequence[Limit], loss: float) -> Array:
    """The cheapest choice, in shares of the `limits`, whose predicted loss is at most `loss`."""

    def allowed(choice: Array) -> bool:
        return loss_at(limits[0][0].offers, choice) <= loss

    return _spend(limits, _search(limits, allowed, take_larger=True), -1, allowed)


def _prices(limits: Sequence[Limit], mixture: Array) -> Array:
    """The cost of each option, as a share of each total; a limit that is far from binding hardly counts."""
    found = [(*cost.at(mixture), max(limit, 1)) for cost, limit in limits]
    most = max(total / limit for total, _, limit in found) or 1
    weights = [(total / limit / most) ** 8 if limit < np.inf else SETTINGS.time_weight for total, _, limit in found]
    return np.sum([weight / max(total, 1) * table for weight, (total, table, _) in zip(weights, found)], 0)


def _losses(offers: Sequence[Offer]) -> Array:
    size = max(len(offer.sizes) for offer in offers)
    return np.array([np.pad(offer.loss, (0, size - len(offer.loss)), constant_values=np.inf) for offer in offers])


def _search(limits: Sequence[Limit], large: Callable[[Array], bool], take_larger: bool) -> Array:
    """Bisect the exchange rate between loss and cost. An option's price depends on the other choices, so repeat."""
    pricing = limits[0][0]
    loss, mixture = _losses(pricing.offers), pricing.mixture(whole(pricing.offers))
    best = whole(pricing.offers) if take_larger else cheapest(limits)

    def merit(choice: Array) -> float:
        return (
            sum(cost(choice) / max(limit, 1) for cost, limit in limits)
            if take_larger
            else loss_at(pricing.offers, choice)
        )

    for number in range(8):
        prices, low, high, choice = _prices(limits, mixture), -60.0, 60.0, best
        for _ in range(24):
            trial = np.argmin(loss + np.exp(middle := (low + high) / 2) * prices, 1)
            low, high = (middle, high) if (is_large := large(trial)) else (low, middle)
            choice = trial if is_large == take_larger else choice
        best = min(choice, best, key=merit)
        mixture += (pricing.mixture(choice) - mixture) * (0.4 if number else 0.7)
    return best


def _spend(limits: Sequence[Limit], choice: Array, step: int, allowed: Callable[[Array], bool]) -> Array:
    """Spend what is left of the budget (`step` 1) or of the loss (−1), a size at a time, at the best rate."""
    pricing = limits[0][0]
    loss, ends = _losses(pricing.offers), whole(pricing.offers) * (step > 0)
    closed = choice == ends
    while len(open_ := np.flatnonzero(~closed)):
        prices, low = _prices(limits, pricing.mixture(choice)), choice[open_] - (step < 0)
        saved = prices[open_, low + 1] - prices[open_, low]
        rates = (loss[open_, low] - loss[open_, low + 1]) / np.maximum(saved, 1e-30)
        for at in np.argsort(-step * rates, kind="stable"):
            other = choice + step * (np.arange(len(choice)) == (best := open_[at]))
            if moved := allowed(other) and (step > 0 or saved[at] > 0):
                choice = other
            closed[best] = not moved or choice[best] == ends[best]
            if moved:
                break
    return choice
