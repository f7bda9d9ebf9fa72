"""Int8 as a move. It acts in the last stage, on the trained student."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...graph.layers.weighted_nodes import weights_of
from ...graph.units.student import Student
from ...recovery.teacher import TeacherStats
from ...settings import SETTINGS
from ...subgraphs import ModelView
from ..move import Move
from .choose import LeftOut
from .eligibility import kept_nodes
from .quantiser import Quantiser
from .summary import MOVE

_MULTIPLYING = ("Conv", "Gemm", "MatMul", "Attention")  # the ops that have, or can be given, an integer kernel


class Int8(Move):
    """Writes layers in 8 bits.

    It has no offers, since what a layer loses in int8 depends on the weights that the other moves leave. The planner
    prices those moves at the speed of int8, and this move pays at least the price for time that they came to pay.
    """

    name = MOVE

    def __init__(self, view: ModelView, keep: Sequence[str], is_timed: bool) -> None:
        """A node stays float if a pattern in `keep` matches it, or the group that it writes.

        Where the plan `is_timed`, the finished form must run as fast as its sketch did.
        """
        self.offers = []
        self._view = view
        self._keep = keep
        self._is_timed = is_timed
        self._original: Quantiser | None = None

    def integer_nodes(self) -> set[int]:
        """Return the keys of the original's nodes that may come to run on integers."""
        structure = self._view.structure
        net = structure.net
        nodes = [node for node in net.nodes.values() if node.op in _MULTIPLYING and weights_of(net, node)]
        return {node.key for node in nodes} - {node.key for node in kept_nodes(structure, net, self._keep)}

    def sketch(self, student: Student, stats: TeacherStats) -> Student:
        quantiser = Quantiser(stats, student.net, self._keep, self._view, is_sketch=True)
        net, _ = quantiser.write(quantiser.chooser.fastest(self._left_out(stats, student.time_price)))
        return replace(student, int8=net)

    def emit(self, student: Student, stats: TeacherStats, loss: float | None) -> Iterator[Student]:
        """Yield the best form that adds at most `loss`, and then forms with more and more layers left in float."""
        timed = self._left_out(stats, student.time_price) if self._is_timed else None
        quantiser = Quantiser(stats, student.net, self._keep, self._view)
        price, most_loss = _price_and_limit(quantiser, student.time_price)
        if timed:
            most_loss = quantiser.chooser.best(price, timed=timed).loss
        most_loss = min(most_loss, loss or math.inf)
        previous = None
        for divisor in SETTINGS.int8_retreats:
            net, actions = quantiser.write(quantiser.chooser.best(price, most_loss / divisor, timed))
            if actions != previous:
                previous = actions
                yield replace(student, int8=net, actions=student.actions + actions)

    def _left_out(self, stats: TeacherStats, time_price: float) -> LeftOut:
        """Return what stays out of int8 in the original, where the other moves pay a price for time.

        That is known before any student is fitted. So its sketch and its finished form can both follow it.
        """
        if self._original is None:
            self._original = Quantiser(stats, stats.net, self._keep, self._view)
        chooser = self._original.chooser
        return chooser.left_out(chooser.best(*_price_and_limit(self._original, time_price)))


def _price_and_limit(quantiser: Quantiser, time_price: float) -> tuple[float, float]:
    """Return the loss that a nanosecond is worth, and the most loss to add, where other moves pay a `time_price`."""
    price = max(quantiser.default_price, time_price)
    most_loss = quantiser.chooser.best(price, SETTINGS.int8_loss).loss
    if time_price:
        most_loss = max(most_loss, quantiser.chooser.best(time_price).loss)
    return price, most_loss
