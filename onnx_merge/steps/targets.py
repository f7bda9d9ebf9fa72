"""Turns the target into a width for each group, and has the chosen method narrow the net to those."""

import math
from collections.abc import Mapping

import numpy as np

from ..arrays import Array
from ..errors import TargetError
from ..graph.groups import Group
from ..graph.net import Net
from ..methods import allocate
from ..methods.allocate import Menu
from . import paper
from .auto import Auto
from .calibration import Calibration
from .job import Job, Narrowed

SEARCH_TRIALS = 6
UNITS = {"params": "parameters", "macs": "multiply-accumulates"}


class Target:
    """`net` has all its units, of which lossless reduction left those in `alive`."""

    def __init__(self, job: Job, net: Net, alive: Array) -> None:
        self.job, self.net, self.alive, options = job, net, alive, job.options
        self.groups, self.live = job.structure.groups, job.widths(alive)
        shares = {
            group: share for pattern, share in options.layer.items() for group in job.matching(pattern, "--layer")
        }
        self.notes: dict[Group, str] = dict(job.fixed)  # why a group is left alone
        self.choices: list[Array] = []  # the widths that each group may take
        self.reachable = self.live.copy()  # the least that any budget can reach
        for at, (group, live) in enumerate(zip(self.groups, self.live)):
            if group not in self.notes:
                self.reachable[at] = allocate.aligned_widths(
                    live, group.part_count, None if group.kind == "heads" else options.round_to, group.kind != "heads"
                )[0]
            if group.kind == "heads" and options.method.startswith("m-"):
                self.notes.setdefault(group, f"{options.method} does not merge attention heads")
            if group.residual and options.retention not in (None, 1) and group not in shares:
                self.notes.setdefault(group, "a residual stream keeps its width under --retention")
            share, heads = shares.get(group, options.retention), group.kind == "heads"
            free = share is None and not (options.layer and not options.budgets)
            widths = allocate.aligned_widths(
                live, group.part_count, None if heads else options.round_to, free and not heads
            )
            if group in self.notes:
                widths = widths[-1:]
            elif not free:
                wanted = math.floor((share or 1) * group.width + 0.5 + 1e-9)
                widths = widths[[len(widths) - 1 - np.abs(widths - wanted)[::-1].argmin()]]
            self.choices.append(widths)
        self.smallest = np.array([widths[0] for widths in self.choices], int)
        self.limits = [
            (job.costs[name], share * job.costs[name](job.costs[name].full)) for name, share in options.budgets.items()
        ]
        self._auto: Auto | None = None

    @property
    def is_lossless(self) -> bool:
        """Whether lossless reduction alone meets the target. Raises if nothing can."""
        job, largest = self.job, np.array([widths[-1] for widths in self.choices], int)
        if job.options.shrinks and (self.smallest == [group.width for group in self.groups]).all():
            raise TargetError(f"the target narrows nothing: {self._reasons()}")
        if (self.live == largest).all() and not job.options.searches and allocate.fits(self.limits, self.live):
            return True
        for (cost, limit), (name, share) in zip(self.limits, job.options.budgets.items()):
            if (least := cost(self.smallest)) > limit:
                reachable = math.ceil(least / cost(cost.full) * 1e4) / 1e4
                raise TargetError(
                    f"--{name} {share:g} is out of reach: the smallest reachable size is "
                    f"--{name} {reachable:g} ({least:,.0f} {UNITS[name]}); --inspect shows why"
                )
        return bool((self.smallest == self.live).all())

    def _reasons(self) -> str:
        structure = self.job.structure
        reasons = [
            f"'{group.name}': {self.notes.get(group, 'its width rounds to what it is')}" for group in self.groups
        ]
        more = f"; and {len(reasons) - 6} more, which --inspect lists" if len(reasons) > 6 else ""
        return "; ".join([*structure.remarks, *reasons[:6]]) + more

    def menus(self, data: Calibration) -> list[Menu]:
        """Each group's widths with their predicted losses."""
        job = self.job
        if job.options.method != "auto":
            menus = [Menu(widths, widths * 0.0) for widths in self.choices]
            return allocate.equal_ratios(
                menus, job.costs["macs"].full, [cost for cost, _ in self.limits] or [job.costs["params"]]
            )
        wanted = {
            g: None if len(w) > 1 else int(w[0])
            for g, w, live in zip(self.groups, self.choices, self.live)
            if w[0] < live
        }
        self._auto = auto = Auto(job, self.net, self.alive, data, wanted)
        return [Menu(w, auto.loss(g)[w] if len(w) > 1 else np.zeros(1)) for g, w in zip(self.groups, self.choices)]

    def reach(self, data: Calibration) -> Narrowed:
        menus = self.menus(data)
        if self.job.options.searches:
            return self._search(data, menus)
        return self.narrow(data, allocate.within_budget(menus, self.limits) if self.limits else self.smallest)

    def narrow(self, data: Calibration, widths: Array) -> Narrowed:
        job, options = self.job, self.job.options
        cuts: Mapping[Group, int] = {
            g: int(width) for g, width, live in zip(self.groups, widths, self.live) if width < live
        }
        if self._auto and cuts:
            return self._auto.narrow(cuts)
        if options.method.startswith("m-"):
            return paper.merge_clusters(job, self.net, self.alive, cuts, data.fitting, options.method, options.cluster)
        return paper.prune(job, self.net, self.alive, cuts, options.method)

    def _search(self, data: Calibration, menus: list[Menu]) -> Narrowed:
        """The smallest net found whose measured error is within the limit. Each trial corrects the prediction."""
        limit, costs = self.job.options.max_error or 0.0, list(self.job.costs.values())
        best, low, high = self.job.narrowed(self.net, self.alive), 0.0, 1.01 * allocate.loss_at(menus, self.smallest)
        aim, tried = min(limit**2, high) if self._auto else high / 4, {tuple(self.live): 0.0}
        for _ in range(SEARCH_TRIALS * (1 if self._auto else 2)):
            widths = allocate.within_loss(menus, costs, aim)
            if tuple(widths) not in tried:
                trial = self.narrow(data, widths)
                tried[tuple(widths)] = data.distance(trial.net).error
                best = trial if tried[tuple(widths)] <= limit else best
            if (error := tried[tuple(widths)]) <= limit and (error >= 0.93 * limit or (widths == self.smallest).all()):
                break
            low, high = (aim, high) if error <= limit else (low, aim)
            aim *= float(np.clip((0.97 * limit / max(error, 1e-9)) ** 2, 0.05, 20))
            if not low < aim < high or not self._auto:
                aim = (low * high) ** 0.5 or high / 4
        return best
