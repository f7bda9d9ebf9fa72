"""The edits that make a net cheaper. A lossy one that a budget may use is a `Move`."""

from collections.abc import Sequence
from typing import Protocol

from ..arrays import Array
from ..graph.surgery import Narrowed
from ..methods.allocate import Offer


class Move(Protocol):
    offers: Sequence[Offer]  # one for each size that the move can choose

    def apply(self, sizes: Array) -> Narrowed:
        """A new net with one size from each offer."""
