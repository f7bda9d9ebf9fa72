"""Chooses a width for each group, spending a budget where it buys the most accuracy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Array
from .cost import Cost


@dataclass(frozen=True)
class Menu:
    """The widths that a group may take, ascending, and the loss at each."""

    widths: Array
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


def scales(predicted: Sequence[float], moves: Sequence[Array]) -> Array:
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


def widths_at(menus: Sequence[Menu], choice: Array) -> Array:
    return np.array([menu.widths[at] for menu, at in zip(menus, choice)])


def loss_at(menus: Sequence[Menu], widths: Array) -> float:
    return float(sum(np.interp(width, menu.widths, menu.loss) for menu, width in zip(menus, widths)))


def within_budget(menus: Sequence[Menu], limits: Sequence[Limit]) -> Array:
    """The widths of least loss that meet every limit. The smallest widths must meet them."""
    choice = _search(menus, limits, lambda widths: not fits(limits, widths), take_larger=False)
    return widths_at(menus, _top_up(menus, limits, choice))


def within_loss(menus: Sequence[Menu], costs: Sequence[Cost], loss: float) -> Array:
    """The cheapest widths whose predicted loss is at most `loss`."""
    limits = [(cost, cost(cost.full)) for cost in costs]
    return widths_at(menus, _search(menus, limits, lambda widths: loss_at(menus, widths) <= loss, take_larger=True))


def _prices(limits: Sequence[Limit], widths: Array) -> Array:
    """The cost of one more unit, as a share of each limit; a limit that is far from binding hardly counts."""
    use = np.array([cost(widths) / max(limit, 1) for cost, limit in limits])
    weights = (use / use.max()) ** 8
    return sum(w * cost.prices(widths) / max(limit, 1) for w, (cost, limit) in zip(weights, limits)) + np.full(
        len(widths), 1e-30
    )


def _search(menus: Sequence[Menu], limits: Sequence[Limit], large: Callable[[Array], bool], take_larger: bool) -> Array:
    """Bisect the exchange rate between loss and cost. A unit's price depends on its neighbours, so repeat."""
    size = max(len(menu.widths) for menu in menus)
    table = np.array([np.pad(menu.widths, (0, size - len(menu.widths)), "edge") for menu in menus])
    loss = np.array([np.pad(menu.loss, (0, size - len(menu.loss)), "edge") for menu in menus])
    at, point = np.arange(len(menus)), table[:, -1].astype(float)
    for round_ in range(6):
        priced = _prices(limits, point)[:, None] * table
        low, high = -60.0, 60.0
        choice = np.array([len(menu.widths) - 1 if take_larger else 0 for menu in menus])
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


def _top_up(menus: Sequence[Menu], limits: Sequence[Limit], choice: Array) -> Array:
    """Spend what is left, a step at a time, where a step gains the most for its price."""
    choice, widths = choice.copy(), widths_at(menus, choice)
    open_ = {at for at, menu in enumerate(menus) if choice[at] + 1 < len(menu.widths)}
    while open_:
        prices = _prices(limits, widths)
        gains = {
            at: -np.diff(menus[at].loss[choice[at] :][:2])[0]
            / (np.diff(menus[at].widths[choice[at] :][:2])[0] * prices[at])
            for at in open_
        }
        for best in sorted(gains, key=lambda at: (-gains[at], at)):
            wider = widths.copy()
            wider[best] = menus[best].widths[choice[best] + 1]
            if grew := fits(limits, wider):
                choice[best], widths = choice[best] + 1, wider
            if not grew or choice[best] + 1 == len(menus[best].widths):
                open_.remove(best)
            if grew:
                break
    return choice


def equal_ratios(menus: Sequence[Menu], full: Array, costs: Sequence[Cost]) -> list[Menu]:
    """Menus whose best allocation keeps the same share of every group, for methods that predict no loss."""
    prices = _prices([(cost, cost(cost.full)) for cost in costs], full)
    return [Menu(m.widths, p * d * np.log(m.widths[-1] / m.widths)) for m, p, d in zip(menus, prices, full)]
