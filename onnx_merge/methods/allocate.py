"""Chooses a width for each group, spending a budget where it buys the most accuracy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from .cost import Cost


@dataclass(frozen=True)
class Offer:
    """The sizes that one thing may take, such as a group's widths, ascending; and the predicted loss at each."""

    sizes: Array
    loss: Array


Limit = tuple[Cost, float]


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


def scales(predicted: Sequence[float], moves: Array) -> Array:
    """For groups in order of depth, the factor from a predicted loss to the mean square of the measured `moves`.

    Few samples make a noisy factor, so each goes towards those of its neighbours by up to one standard error.
    """
    squares = np.nan_to_num(np.square(moves), posinf=0)
    measured = squares.mean(1)
    usable = np.flatnonzero((measured > 0) & (np.array(predicted) > 0))
    if not len(usable):
        return np.ones(len(predicted))
    own = np.log(measured[usable] / np.array(predicted)[usable])
    noise = np.maximum(squares[usable].std(1) / measured[usable], 1.4) / squares.shape[1] ** 0.5
    near = np.array([np.median(own[max(0, at - 2) : at + 3]) for at in range(len(own))])
    return np.exp(np.interp(range(len(predicted)), usable, own + np.clip(near - own, -noise, noise)))


def fits(limits: Sequence[Limit], widths: Array) -> bool:
    return all(cost(widths) <= limit for cost, limit in limits)


def sizes_at(offers: Sequence[Offer], choice: Array) -> Array:
    return np.array([offer.sizes[at] for offer, at in zip(offers, choice)])


def loss_at(offers: Sequence[Offer], widths: Array) -> float:
    return float(sum(np.interp(width, offer.sizes, offer.loss) for offer, width in zip(offers, widths)))


def within_budget(offers: Sequence[Offer], limits: Sequence[Limit]) -> Array:
    """The widths of least loss that meet every limit. The smallest widths must meet them."""
    choice = _search(offers, limits, lambda widths: not fits(limits, widths), take_larger=False)
    return sizes_at(offers, _top_up(offers, limits, choice))


def within_loss(offers: Sequence[Offer], costs: Sequence[Cost], loss: float) -> Array:
    """The cheapest widths whose predicted loss is at most `loss`."""
    limits = [(cost, cost.whole) for cost in costs]
    return sizes_at(offers, _search(offers, limits, lambda widths: loss_at(offers, widths) <= loss, take_larger=True))


def _prices(limits: Sequence[Limit], widths: Array) -> Array:
    """The cost of one more unit, as a share of each limit; a limit that is far from binding hardly counts."""
    use = np.array([cost(widths) / max(limit, 1) for cost, limit in limits])
    weights = (use / use.max()) ** 8
    return sum(w * cost.prices(widths) / max(limit, 1) for w, (cost, limit) in zip(weights, limits)) + np.full(
        len(widths), 1e-30
    )


def _search(
    offers: Sequence[Offer], limits: Sequence[Limit], large: Callable[[Array], bool], take_larger: bool
) -> Array:
    """Bisect the exchange rate between loss and cost. A unit's price depends on its neighbours, so repeat."""
    size = max(len(offer.sizes) for offer in offers)
    table = np.array([np.pad(offer.sizes, (0, size - len(offer.sizes)), "edge") for offer in offers])
    loss = np.array([np.pad(offer.loss, (0, size - len(offer.loss)), "edge") for offer in offers])
    at, point = np.arange(len(offers)), table[:, -1].astype(float)
    for round_ in range(6):
        priced = _prices(limits, point)[:, None] * table
        low, high = -60.0, 60.0
        choice = np.array([len(offer.sizes) - 1 if take_larger else 0 for offer in offers])
        for _ in range(30):
            middle = (low + high) / 2
            trial = np.argmin(loss + np.exp(middle) * priced, 1)
            if is_large := large(table[at, trial]):
                low = middle
            else:
                high = middle
            if is_large == take_larger:
                choice = trial
        point += (table[at, choice] - point) * (0.5 if round_ else 0.7)
    return choice


def _top_up(offers: Sequence[Offer], limits: Sequence[Limit], choice: Array) -> Array:
    """Spend what is left, a step at a time, where a step gains the most for its price."""
    choice, widths = choice.copy(), sizes_at(offers, choice)
    open_ = {at for at, offer in enumerate(offers) if choice[at] + 1 < len(offer.sizes)}
    while open_:
        prices = _prices(limits, widths)
        gains = {
            at: -np.diff(offers[at].loss[choice[at] :][:2])[0]
            / (np.diff(offers[at].sizes[choice[at] :][:2])[0] * prices[at])
            for at in open_
        }
        for best in sorted(gains, key=lambda at: (-gains[at], at)):
            wider = widths.copy()
            wider[best] = offers[best].sizes[choice[best] + 1]
            if grew := fits(limits, wider):
                choice[best], widths = choice[best] + 1, wider
            if not grew or choice[best] + 1 == len(offers[best].sizes):
                open_.remove(best)
            if grew:
                break
    return choice


def equal_ratios(allowed: Sequence[Array], costs: Sequence[Cost]) -> list[Offer]:
    """Offers whose best allocation keeps the same share of every group, for methods that predict no loss."""
    prices = _prices([(cost, cost.whole) for cost in costs], costs[0].full) * costs[0].full
    return [Offer(widths, price * np.log(widths[-1] / widths)) for widths, price in zip(allowed, prices)]
