"""Int8 as a move. It acts in the last stage, on the trained student."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...graph.units.student import Student
from ...recovery.teacher import TeacherStats
from ...settings import SETTINGS
from ...subgraphs import ModelView
from ..move import Move
from .quantiser import MOVE, Quantiser


class Int8(Move):
    """Writes layers in 8 bits. It has no offers: which layers gain depends on the widths that the other moves leave."""

    name = MOVE

    def __init__(self, view: ModelView, keep: Sequence[str]) -> None:
        """A layer stays float if a pattern in `keep` matches it, or the group that it writes."""
        self.offers = []
        self._view = view
        self._keep = keep

    def emit(self, student: Student, stats: TeacherStats, loss: float | None) -> Iterator[Student]:
        """Yield the fastest form that adds at most `loss`, and then forms with more and more layers left in float."""
        quantiser = Quantiser(stats, self._view.for_quantising(student.net), self._keep)
        previous = None
        for divisor in SETTINGS.int8_retreats:
            net, actions = quantiser.apply((loss or SETTINGS.int8_loss) / divisor)
            if actions != previous:
                previous = actions
                yield replace(student, int8=net, actions=student.actions + actions)
