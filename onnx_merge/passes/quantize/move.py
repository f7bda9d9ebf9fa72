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

    def __init__(self, view: ModelView, keep: Sequence[str]) -> None:
        """A node stays float if a pattern in `keep` matches it, or the group that it writes."""
        self.offers = []
        self._view = view
        self._keep = keep

    def integer_nodes(self) -> set[int]:
        """Return the keys of the original's nodes that may come to run on integers."""
        structure = self._view.structure
        net = structure.net
        nodes = [node for node in net.nodes.values() if node.op in _MULTIPLYING and weights_of(net, node)]
        return {node.key for node in nodes} - {node.key for node in kept_nodes(structure, net, self._keep)}

    def emit(self, student: Student, stats: TeacherStats, loss: float | None) -> Iterator[Student]:
        """Yield the best form that adds at most `loss`, and then forms with more and more layers left in float."""
        quantiser = Quantiser(stats, student.net, self._keep, self._view)
        price = max(quantiser.default_price, student.time_price)
        most_loss = quantiser.predict(SETTINGS.int8_loss, price)
        if student.time_price:
            most_loss = max(most_loss, quantiser.predict(math.inf, student.time_price))
        most_loss = min(most_loss, loss or math.inf)
        previous = None
        for divisor in SETTINGS.int8_retreats:
            net, actions = quantiser.apply(most_loss / divisor, price)
            if actions != previous:
                previous = actions
                yield replace(student, int8=net, actions=student.actions + actions)
