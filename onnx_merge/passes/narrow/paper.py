"""The move for the paper's methods (M-av, M-logit) and its baselines. No refit or distillation is added to them."""

from collections.abc import Sequence

import numpy as np

from ...arrays import Array
from ...costs.offers import Offer
from ...costs.terms import Cost
from ...graph.units.groups import Structure
from ...graph.units.student import Student
from ...graph.units.surgery import narrow
from ...options import Options
from ...recovery.teacher import TeacherStats
from ...settings import SETTINGS
from ..move import Move
from ..scaling import Change
from .baselines import prune_groups
from .merger import MergeOptions, merge_groups


class Paper(Move):
    """Narrows each group by merging its units, or by deleting them. A budget keeps the same share of every group."""

    name = "narrow"

    def __init__(
        self, structure: Structure, alive: Array, widths: Sequence[Array], cost: Cost, options: Options
    ) -> None:
        """`alive` marks the units that are not dead, and `widths` are those that each group may take."""
        self._structure = structure
        self._alive = alive
        self._method = options.narrowing
        self._seed = options.seed
        self._merge_options = _merge_options(options)
        self.offers = [Offer(allowed) for allowed in widths]
        _favour_equal_shares(self.offers, cost)

    def predict(self, stats: TeacherStats) -> list[Change]:
        """Keep the samples for merging. The offers have their losses already, so there is nothing to measure."""
        self._fitting = stats.fitting
        return []

    def rewrite(self, student: Student, sizes: Array, teacher: TeacherStats) -> None:
        """Narrow each group to its width in `sizes`, from the input onwards."""
        widths = {}
        for group, width in zip(self._structure.groups, sizes.tolist()):
            live = self._alive[group.units]
            if width < live.sum():
                widths[group] = width
                student.alive[group.units] = live  # dead units that were kept for speed go first

        if self._method.merges:
            fitting = self._fitting
            merge_groups(self._structure, student, widths, fitting.runner, fitting.samples, self._merge_options)
        else:
            prune_groups(self._structure, student, widths, self._method.norm, self._seed)
        student.net = narrow(student.net, self._structure, student.alive)


def _merge_options(options: Options) -> MergeOptions:
    """Pick out the options that merging uses, with their defaults filled in."""
    return MergeOptions(
        regresses=options.narrowing.regresses,
        by_activation=options.cluster == "activation",
        gamma=options.gamma,
        epsilon=options.epsilon,
        ridge=SETTINGS.ridge if options.ridge is None else options.ridge,
        rows=max(SETTINGS.samples, options.samples or 0),
        seed=options.seed,
        threads=options.threads,
    )


def _favour_equal_shares(offers: Sequence[Offer], cost: Cost) -> None:
    """Give the groups' offers losses whose best allocation keeps the same share of each.

    With a loss of `c · log(full width / width)`, where `c` is in proportion to the group's cost, the loss for each
    unit of cost saved is the same in all groups when their shares are.
    """
    group_costs = cost.prices(cost.full) * cost.full / max(cost.whole, 1)
    for offer, group_cost in zip(offers, group_costs):
        offer.loss = (group_cost + 1e-30) * np.log(offer.sizes[-1] / offer.sizes)
