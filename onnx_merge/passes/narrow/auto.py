"""The default method: ranks units by Optimal Brain Surgeon under a K-FAC Fisher, and leaves the rest to the refit."""

from collections.abc import Sequence

from ...arrays import Array
from ...costs.pricing import Offer
from ...graph.units.groups import Structure
from ...graph.units.student import Student
from ...graph.units.surgery import narrow
from ...recovery.teacher import TeacherStats
from ..move import Move
from ..scaling import Change
from .ranking import rank_units


class Auto(Move):
    name = "narrow"

    def __init__(self, structure: Structure, alive: Array, widths: Sequence[Array]) -> None:
        """`alive` marks the units that are not dead, and `widths` are those that each group may take."""
        self._structure, self._alive, self.offers = structure, alive, [Offer(allowed) for allowed in widths]

    def predict(self, stats: TeacherStats) -> list[Change]:
        pairs = zip(self._structure.groups, self.offers)
        cuts = {group: offer for group, offer in pairs if offer.sizes[0] < self._alive[group.units].sum()}
        self._rankings, changes = rank_units(stats, self._alive, cuts)
        return changes

    def apply(self, student: Student, sizes: Array) -> None:
        for group, width in zip(self._structure.groups, sizes):
            if width < (among := self._alive[group.units]).sum():
                best = self._rankings[group].best(width, group.parts[among])
                group.keep_only(student.alive, group.units[among][best])
        student.net = narrow(student.net, self._structure, student.alive)
