"""How a move tells the planner what it can do: the sizes on offer, and what each does to the model's nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..arrays import Array
from .operations import Count, Operation, Scales

# What each option leaves of a term, as shares of its full size. They are split by which of the term's two widths they
# still shrink with: of the two factors of a weight, one follows its inputs and the other its outputs.
Remainder = Mapping[Scales, Array]


@dataclass(frozen=True)
class Factored:
    """Two operations that take the place of one, described at the full widths of the model as loaded.

    Their widths in the middle are arrays, with one entry for each option but the last.
    """

    first: Operation
    second: Operation


@dataclass(frozen=True)
class Added:
    """An operation that a move adds, with how many times each option adds it."""

    operation: Operation
    count: Count


@dataclass(eq=False)
class Offer:
    """The sizes that one thing may take, such as a group's widths or a layer's ranks.

    The options go from the strongest to the last, which changes nothing. All arrays have one entry for each option,
    and nodes are known by their keys. A group's offer needs only `sizes`, as all its costs follow from its width.
    Any other offer describes its nodes, from which `costs/` works out their multiply-accumulates and their time.

    To replace a node, leave none of its work, and add the new operation. The share that is left of a layer also goes
    for the activations and other light nodes after it, unless they have shares of their own.
    """

    sizes: Array
    work_left: Mapping[int, Array] = field(default_factory=dict)  # the share of a node's work; 0 where it is removed
    factored: Mapping[int, Factored] = field(default_factory=dict)
    added: Sequence[Added] = ()
    weights_left: Mapping[int, Remainder] = field(default_factory=dict)  # of a node's parameters
    weights_added: Array | None = None
    loss: Array = field(init=False)  # as predicted by the move

    def __post_init__(self) -> None:
        self.loss = np.zeros(len(self.sizes))

    @property
    def is_open(self) -> bool:
        """Whether it has any option but to change nothing."""
        return len(self.sizes) > 1


def unchanged_last(parts: Remainder) -> Remainder:
    """Complete a remainder that covers all options but the last, which leaves the term as it is."""
    completed = {scales: np.append(shares, 0.0) for scales, shares in parts.items()}
    options = len(next(iter(completed.values())))
    completed.setdefault(Scales.BOTH, np.zeros(options))[-1] = 1
    return completed
