"""A compressed net, with a record of what the moves did to make it."""

from dataclasses import dataclass, field

from ...arrays import Array
from ..core.net import Net
from ..layers.layer import Layer
from ..layers.sharing import Weight
from .groups import Group


@dataclass(frozen=True)
class Action:
    """One line of the report's list of moves."""

    move: str
    name: str  # of a layer
    detail: str


@dataclass
class Student:
    """An edited net, and how it relates to the original, which is its teacher in the refit and in distillation."""

    net: Net
    alive: Array  # a mask of the units that stay
    layers: dict[int, Layer] = field(default_factory=dict)  # by key, new ones too
    macs: float = 0.0
    clusters: dict[Group, Array] | None = None  # for each unit of a group, the survivor that it was merged into
    actions: list[Action] = field(default_factory=list)  # of moves other than narrowing
    changed: set[str] = field(default_factory=set)  # values that are gone, or whose cells are no longer the original's
    removed: set[int] = field(default_factory=set)  # keys of the nodes whose units went with a block
    sources: set[str] = field(default_factory=set)  # values that a move has made inexact, ahead of the refit
    ranks: dict[Weight, int] = field(default_factory=dict)  # the weights that the refit is to fit as two factors
    shrunk: set[str] = field(default_factory=set)  # values that are computed on a smaller picture
    teacher: Net | None = None  # the original on that picture, whose inner values have the shapes of the student's
    keeps_weights: bool = False  # whether its moves have left all weights as they were
    time_price: float = 0.0  # the loss that its moves paid for the last nanosecond that they saved
    int8: Net | None = None  # `net` with its layers written in 8 bits

    @property
    def final(self) -> Net:
        """The net that is judged and written."""
        return self.int8 or self.net
