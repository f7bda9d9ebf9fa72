"""What the planner asks of a move."""

from collections.abc import Sequence

from ..arrays import Array
from ..costs.pricing import Offer
from ..graph.units.student import Student
from ..recovery.teacher import TeacherStats
from .scaling import Change


class Move:
    name: str  # as --moves takes it
    offers: list[Offer]  # with their sizes and costs; `predict` fills in their losses
    notes: Sequence[str] = ()  # what it can do here, or why it cannot
    refusals: Sequence[str] = ()  # those of them that a finished run still shows
    late = False  # whether it comes after the refit, which pairs the student's rows with the teacher's

    def predict(self, stats: TeacherStats) -> list[Change]:
        """Returns trial changes, whose measured effect makes the losses comparable with those of other moves."""
        raise NotImplementedError

    def apply(self, student: Student, sizes: Array) -> None:
        """With one size from each offer."""
        raise NotImplementedError
