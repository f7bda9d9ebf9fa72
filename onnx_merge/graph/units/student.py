"""A compressed net, with what the moves did to make it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from ...arrays import Array
from ..core.net import Net
from ..layers.layer import Layer
from ..layers.sharing import Weight
from .groups import Group


@dataclass(frozen=True)
class Action:
    move: str
    name: str  # of a layer
    detail: str


@dataclass
class Student:
    """An edited net, and how it relates to the one that was loaded."""

    net: Net
    alive: Array  # the units that stay
    layers: dict[int, Layer] = field(default_factory=dict)  # by key, new ones too
    macs: float = 0.0
    clusters: dict[Group, Array] | None = None  # for each unit of a group, the survivor that it was merged into
    actions: list[Action] = field(default_factory=list)  # of moves other than narrowing
    changed: set[str] = field(default_factory=set)  # values that are gone, or whose cells are no longer the original's
    removed: set[int] = field(default_factory=set)  # keys of the nodes whose units went with a block
    sources: set[str] = field(default_factory=set)  # values that a move has made inexact, ahead of the refit
    # The refit calls each with a weight's input rows and their weights, and gets a weight and rows to fit instead.
    splits: dict[Weight, Callable[[Array, Array | None], tuple[Weight, Array]]] = field(default_factory=dict)
    int8: Net | None = None  # `net` quantised, which no longer has its layers

    @property
    def final(self) -> Net:
        return self.int8 or self.net
