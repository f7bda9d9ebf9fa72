"""The default method: ranks units by Optimal Brain Surgeon under a K-FAC Fisher, and leaves the rest to the refit."""

from collections.abc import Sequence

from ...arrays import Array
from ...costs.offers import Offer
from ...graph.units.groups import Structure
from ...graph.units.student import Student
from ...graph.units.surgery import narrow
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

    def predict(self, stats: TeacherStats) -> list[Change]:
        may_narrow = {
            group: offer
            for group, offer in zip(self._structure.groups, self.offers)
            if offer.sizes[0] < self._alive[group.units].sum()
        }
        self._rankings, changes = rank_units(stats, self._alive, may_narrow)
        return changes

    def rewrite(self, student: Student, sizes: Array) -> None:
        for group, width in zip(self._structure.groups, sizes):
            live = self._alive[group.units]
            if width < live.sum():
                best = self._rankings[group].best(width, group.parts[live])
                group.keep_only(student.alive, group.units[live][best])
        student.net = narrow(student.net, self._structure, student.alive)
