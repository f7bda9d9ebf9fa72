"""The default method: ranks units by Optimal Brain Surgeon under a K-FAC Fisher, and leaves the rest to the refit."""

from collections.abc import Sequence

from ...arrays import Array
from ...costs.offers import Offer
from ...graph.units.groups import Group, Structure
from ...graph.units.student import Student
from ...graph.units.surgery import narrow
from ...methods.obs import Ranking
from ...recovery.teacher import TeacherStats
from ..move import Move
from ..scaling import Change
from .ranking import rank_units


class Auto(Move):
    """Deletes the units that the others can best stand in for. It has one offer for each group: its widths."""

    name = "narrow"

    def __init__(self, structure: Structure, alive: Array, widths: Sequence[Array]) -> None:
        """`alive` marks the units that are not dead, and `widths` are those that each group may take."""
        self._structure = structure
        self._alive = alive
        self.offers = [Offer(allowed) for allowed in widths]
        self._may_narrow = {
            group: offer
            for group, offer in zip(structure.groups, self.offers)
            if offer.sizes[0] < alive[group.units].sum()
        }
        self._rankings: dict[TeacherStats, dict[Group, Ranking]] = {}

    def predict(self, stats: TeacherStats) -> list[Change]:
        self._rankings[stats], changes = rank_units(stats, self._alive, self._may_narrow)
        return changes

    def rewrite(self, student: Student, sizes: Array, teacher: TeacherStats) -> None:
        for group, width in zip(self._structure.groups, sizes):
            live = self._alive[group.units]
            if width < live.sum():
                best = self._ranking(group, teacher).best(width, group.parts[live])
                group.keep_only(student.alive, group.units[live][best])
        student.net = narrow(student.net, self._structure, student.alive)

    def _ranking(self, group: Group, teacher: TeacherStats) -> Ranking:
        """A teacher that sees a smaller picture ranks the units anew, since others may matter there."""
        if teacher not in self._rankings:
            narrowest = {group: Offer(offer.sizes[:1]) for group, offer in self._may_narrow.items()}
            self._rankings[teacher], _ = rank_units(teacher, self._alive, narrowest)
        return self._rankings[teacher][group]
