"""Chooses the sites that run in int8: the best trade of loss for time at a given price, by a minimum cut."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from ...arrays import Array
from ...costs.cpus import Timing, typical_time
from ...graph.core.net import Net
from ...graph.shapes.observed import Observed
from ...settings import SETTINGS
from . import speed
from .sensitivity import Losses
from .sites import Rounding, Scheme, Site
from .weights import WeightForm, saved_bytes

PRICE_RANGE = 1e15  # of the highest price of time that a search tries, over the lowest
BISECTIONS = 20
MOST_FLOW = 2**30  # the flow is in int32


@dataclass(frozen=True)
class Choice:
    """What is to be written in int8."""

    sites: list[Site]
    calibrated: set[str]  # the inputs of MatMuls that take a calibrated grid, and no scale for each row
    loss: float  # as predicted


@dataclass(frozen=True)
class LeftOut:
    """What a choice has given up of the fastest one, for the sake of accuracy."""

    nodes: frozenset[int] = frozenset()  # the keys of the layers that compute in float
    by_rows: frozenset[str] = frozenset()  # the inputs of MatMuls that could take a calibrated grid, and do not


class Chooser:
    """Each item saves some time, adds some loss, and may need other items.

    The items are the weights, the sites and, for each rounded value, "some of its nodes are int8" and "all of them
    are". The first costs the value's loss and its conversion. For a static value the second wins the conversion back.
    So a float node between int8 ones pays for the conversions around it, and a node that is slower in int8 is taken
    only where those would cost more. For a MatMul's input that is `bounded`, the second is the step to a calibrated
    grid. A layer whose weights are taken without its site computes in float.
    """

    def __init__(
        self,
        net: Net,
        seen: Observed,
        sites: Sequence[Site],
        bounded: Collection[str],
        losses: Losses,
        time: Timing = typical_time,
        byte_worth: float = 0.0,
    ) -> None:
        """A byte of the file counts for `byte_worth` nanoseconds."""
        self._sites = sites
        self._gains = [speed.time_saved(net, seen, site, time) for site in sites]
        self._losses = [0.0] * len(sites)
        self._needs: list[tuple[int, int]] = []
        self._calibrating: dict[str, int] = {}  # the item, by value
        self._storing: dict[tuple[WeightForm, ...], int] = {}  # the item, by a site's weights
        for item, site in enumerate(sites):
            if site.weights and site.weights not in self._storing:
                worth = byte_worth * sum(saved_bytes(net, form) for form in site.weights)
                self._storing[site.weights] = self._add(worth, losses.weights[site.weights], needs=[])
            if site.weights:
                self._needs.append((item, self._storing[site.weights]))

        touching: dict[Rounding, list[int]] = {}
        for item, site in enumerate(sites):
            for name in site.rounds:
                touching.setdefault((site.scheme, name), []).append(item)
        users = net.users()
        for (scheme, name), members in touching.items():
            conversion = speed.conversion_time(seen, scheme, name, time)
            loss = losses.values[scheme, name]
            some = self._add(-conversion, loss, needs=[])
            self._needs += [(member, some) for member in members]
            if scheme is Scheme.STATIC:
                inside = {node.key for member in members for node in sites[member].nodes}
                around = {net.producer.get(name), *(user.key for user in users.get(name, []))}
                if name not in net.outputs and inside >= around:
                    self._add(conversion, 0.0, members)
            elif name in bounded:
                added = SETTINGS.calibrated_risk * max(losses.calibrated[name] - loss, 0.0)
                self._calibrating[name] = self._add(speed.calibration_saving(seen, name, time), added, members)

    def _add(self, gain: float, loss: float, needs: Sequence[int]) -> int:
        item = len(self._gains)
        self._gains.append(gain)
        self._losses.append(loss)
        self._needs += [(item, other) for other in needs]
        return item

    @property
    def total_saving(self) -> float:
        """The nanoseconds that taking every site saves, after all conversions."""
        return sum(self._gains)

    def left_out(self, choice: Choice) -> LeftOut:
        """Return what a choice of this chooser has given up."""
        layers = {site.node.key for site in self._sites if site.weights and site.rounds}
        taken = {site.node.key for site in choice.sites if site.rounds}
        return LeftOut(frozenset(layers - taken), frozenset(self._calibrating.keys() - choice.calibrated))

    def fastest(self, left_out: LeftOut) -> Choice:
        """Return the fastest choice without what is `left_out`, whatever it loses."""
        return self._choice(self._fastest_items(left_out))

    def best(self, price: float = math.inf, most_loss: float = math.inf, timed: LeftOut | None = None) -> Choice:
        """Return the best choice where a nanosecond is worth a loss of `price`, or less to keep within `most_loss`.

        Where the fastest choice without `timed` is known to meet a speed, its parts count for far more.
        """
        gains = np.array(self._gains, float)
        losses = np.array(self._losses, float)
        needs = np.array(self._needs, int).reshape(-1, 2)
        if timed:
            items = [item for item, site in enumerate(self._sites) if site.rounds] + list(self._calibrating.values())
            gains[items] += SETTINGS.timed_int8_worth * np.abs(gains[items]) * self._fastest_items(timed)[items]
        chosen = closure(gains - losses / price, needs)
        if losses[chosen].sum() > most_loss:
            chosen = np.zeros_like(chosen)
            high = min(price, PRICE_RANGE**0.5 / gains.max())
            low = high / PRICE_RANGE
            for _ in range(BISECTIONS):
                middle = (low * high) ** 0.5
                trial = closure(gains - losses / middle, needs)
                if losses[trial].sum() <= most_loss:
                    low = middle
                    chosen = trial
                else:
                    high = middle
        return self._choice(chosen)

    def _fastest_items(self, left_out: LeftOut) -> Array:
        gains = np.array(self._gains, float)
        gains[[item for item, site in enumerate(self._sites) if site.node.key in left_out.nodes]] = -math.inf
        gains[[item for name, item in self._calibrating.items() if name in left_out.by_rows]] = -math.inf
        return closure(gains, np.array(self._needs, int).reshape(-1, 2))

    def _choice(self, chosen: Array) -> Choice:
        """Return the choice for a mask of the items."""
        sites = []
        for site, is_taken in zip(self._sites, chosen):
            is_stored = bool(site.weights) and chosen[self._storing[site.weights]]
            if is_taken or is_stored:
                sites.append(site if is_taken or not site.rounds else site.stored())
        calibrated = {name for name, item in self._calibrating.items() if chosen[item]}
        return Choice(sites, calibrated, float(np.array(self._losses)[chosen].sum()))


def closure(profits: Array, needs: Array) -> Array:
    """A mask of the smallest set of most profit that holds, for each pair in `needs`, the second if the first."""
    count = len(profits)
    items = np.arange(count)
    source = count
    sink = count + 1
    gaining = profits > 0
    units = profits * (MOST_FLOW / 4 / (profits.clip(0).sum() or 1))
    tails = np.concatenate([np.where(gaining, source, items), needs[:, 0]])
    heads = np.concatenate([np.where(gaining, items, sink), needs[:, 1]])
    room = np.concatenate([np.ceil(np.abs(units)).clip(0, MOST_FLOW), np.full(len(needs), MOST_FLOW)]).astype(np.int32)
    graph = csr_array((room, (tails.astype(np.int32), heads.astype(np.int32))), (count + 2, count + 2))
    left = graph - maximum_flow(graph, source, sink).flow > 0
    return np.isin(items, breadth_first_order(left, source, return_predecessors=False))
