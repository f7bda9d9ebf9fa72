"""Chooses the sites that run in int8: the most time saved for a loss, by a minimum cut at each price of the loss."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from ...arrays import Array
from ...costs.cpus import Timing, typical_time
from ...graph.core.net import Net
from ...graph.shapes.observed import Observed
from . import speed
from .sensitivity import Losses, Rounding
from .sites import Scheme, Site

LOG_PRICES = (-15.0, 15.0)  # the range of the price of the loss, as powers of ten
MOST_FLOW = 2**30  # the flow is in int32


@dataclass(frozen=True)
class Choice:
    """What is to be written in int8."""

    sites: list[Site]
    calibrated: set[str]  # the inputs of MatMuls that take a calibrated grid, and no scale for each row
    loss: float  # as predicted


class Chooser:
    """Each item saves some time, adds some loss, and may need other items.

    The items are the sites and, for each rounded value, "some of its nodes are int8" and "all of them are". The first
    costs the value's loss and its conversion. For a static value the second wins the conversion back. So a float node
    between int8 ones pays for the conversions around it, and a node that is slower in int8 is taken only where those
    would cost more. For a MatMul's input that is `bounded`, the second is the step to a calibrated grid.
    """

    def __init__(
        self,
        net: Net,
        seen: Observed,
        sites: Sequence[Site],
        bounded: Collection[str],
        losses: Losses,
        time: Timing = typical_time,
    ) -> None:
        self._sites = sites
        self._gains = [speed.time_saved(net, seen, site, time) for site in sites]
        self._losses = [losses.weights[site] for site in sites]
        self._needs: list[tuple[int, int]] = []
        self._calibrating: dict[str, int] = {}  # the item, by value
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
                added = max(losses.calibrated[name] - loss, 0.0)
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

    def within(self, loss: float) -> Choice:
        """The fastest choice that is predicted to add at most `loss`."""
        gains = np.array(self._gains, float)
        losses = np.array(self._losses, float)
        needs = np.array(self._needs, int).reshape(-1, 2)
        chosen = closure(gains, needs)
        if losses[chosen].sum() > loss:
            chosen = np.zeros_like(chosen)
            low, high = LOG_PRICES
            for _ in range(20):
                middle = (low + high) / 2
                trial = closure(gains - gains.max() * 10**middle * losses, needs)
                if losses[trial].sum() <= loss:
                    high = middle
                    chosen = trial
                else:
                    low = middle
        sites = [site for site, taken in zip(self._sites, chosen) if taken]
        calibrated = {name for name, item in self._calibrating.items() if chosen[item]}
        return Choice(sites, calibrated, float(losses[chosen].sum()))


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
