"""What the planner asks of a move, and the stages in which a move can act."""

from collections.abc import Iterator, Sequence

from ..arrays import Array
from ..costs.offers import Offer
from ..graph.units.student import Student
from ..recovery.teacher import TeacherStats
from .scaling import Change


class Move:
    """One way to make a model cheaper, such as deleting units or factorising layers.

    The constructor makes the move's offers from the graph alone, and `predict` gives each option its loss. The planner
    then picks one size from each offer, and a student is built in five stages:

    1. `rewrite`: each move edits the graph and its weights.
    2. The refit: layer by layer, the weights are fitted to give the original's values again.
    3. `reshape`: each move makes the edits after which the student's rows no longer match the original's.
    4. Distillation: the layers' weights are trained on the original's outputs.
    5. `emit`: each move puts the finished net into the form in which it is written.

    A move overrides the stages in which it acts. In each, `sizes` holds the size chosen from each of its offers.
    """

    name: str  # as --moves takes it, and as the report shows it
    offers: list[Offer]
    needs_refit = True  # otherwise it leaves the weights alone, and its losses are measured and not predicted
    notes: Sequence[str] = ()  # what it can do to this model, or why it cannot
    refusals: Sequence[str] = ()  # those of the notes that a finished run still shows

    def predict(self, stats: TeacherStats) -> list[Change]:
        """Fill in each offer's `loss`.

        A loss that is estimated from a layer's own error needs a trial change, whose measured effect makes it
        comparable with the losses of other moves: return those. A loss measured by `stats.loss` needs none.
        """
        return []

    def teacher(self, stats: TeacherStats, sizes: Array) -> TeacherStats:
        """Return the teacher that units are ranked on and layers refitted to.

        That is the original, unless the move changes the shapes of the layers' values ahead of the refit.
        """
        return stats

    def rewrite(self, student: Student, sizes: Array, teacher: TeacherStats) -> None:
        """Edit the student before it is refitted to the `teacher`.

        Add the values that become inexact to `student.sources`, so that the layers after them are refitted, and those
        that vanish to `student.changed`.
        """

    def reshape(self, student: Student, sizes: Array) -> None:
        """Edit the student after the refit. Add the values that change shape to `student.changed`."""

    def sketch(self, student: Student, stats: TeacherStats) -> Student:
        """Return a form that runs as fast as the first of `emit` will, whatever it computes. It is only timed."""
        return student

    def emit(self, student: Student, stats: TeacherStats, loss: float | None) -> Iterator[Student]:
        """Yield the forms in which a trained student may be written, the most compressed first.

        `loss` is what this stage may add to the predicted loss, where a search sets that.
        """
        yield student
