"""Finds the nodes of a prepared net that can run in int8, and the values that each would round."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from ...graph.core.net import Net, Node
from ...graph.layers.weighted_nodes import weights_of
from ...graph.shapes.observed import Observed
from .nans import keeps_samples
from .rounding import KERNEL_LEVELS, STORED_LEVELS
from .weights import WeightForm, has_kernel, step_axis

# Ops with an integer kernel, which can spare the conversions between two Convs.
_COMPUTING = {"Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "GlobalAveragePool"}
MOVING = {"MaxPool", "Split", "Slice"}  # their outputs take the grid of their first input
# These stay float between Convs. Their integer kernels gain little or take longer than the float ones with both
# conversions, and some of their attributes are refused or misread there: see fences.py.
_BRIDGING = {"AveragePool", "Resize", "Pad"}


class Scheme(Enum):
    """The ways in which a node can use 8 bits."""

    STATIC = "static"  # inputs and outputs lie on calibrated grids: a Conv, or an op between Convs
    PRODUCT = "product"  # a MatMul, whose input is rounded and whose output is float
    TABLE = "table"  # a Gather from a table that is stored in 8 bits
    STORED = "stored"  # a layer that computes in float, from weights that are stored in 8 bits


Rounding = tuple[Scheme, str]  # of a value
_SCHEMES = {"Conv": Scheme.STATIC, "MatMul": Scheme.PRODUCT, "Gather": Scheme.TABLE}


@dataclass(frozen=True, eq=False)
class Site:
    """A place in the net that can be int8 or stay float, as a whole."""

    nodes: tuple[Node, ...]  # a node, and any Relu or Clip after it that the grid of its output stands in for
    scheme: Scheme
    rounds: tuple[str, ...] = ()  # the computed values that it takes or gives in 8 bits
    weights: tuple[WeightForm, ...] = ()  # an op between Convs has none, and only a stored layer has several

    @property
    def node(self) -> Node:
        """The node that does the work."""
        return self.nodes[0]

    @property
    def input_axis(self) -> int:
        """The axis of the channels in the values that it rounds."""
        return 1 if self.scheme is Scheme.STATIC else -1

    def stored(self, levels: int | None = None) -> Site:
        """Return the same layer computing in float, from weights with the same or with other `levels`."""
        weights = tuple(replace(form, levels=levels or form.levels) for form in self.weights)
        return Site((self.node,), Scheme.STORED, weights=weights)


def find_sites(net: Net, seen: Observed, judged: Collection[str]) -> list[Site]:
    """Return the sites of all layers, and then those of the ops between Convs. The `judged` values stay in the net."""
    users = net.users()
    fixed = {*judged, *net.outputs}

    def static(node: Node, inputs: tuple[str, ...], weights: tuple[WeightForm, ...] = ()) -> Site:
        nodes: tuple[Node, ...] = (node,)
        after = users.get(node.outputs[0], [])
        if node.op not in MOVING and node.outputs[0] not in fixed and len(after) == 1 and _clamps(net, after[0]):
            nodes = (node, after[0])
        return Site(nodes, Scheme.STATIC, tuple(dict.fromkeys(inputs + nodes[-1].outputs)), weights)

    sites = []
    for node in net.nodes.values():
        names = [name for name in weights_of(net, node) if seen.dtype[name] == np.float32]
        if not names:
            continue
        scheme = _SCHEMES[node.op] if has_kernel(net, node) else Scheme.STORED
        levels = KERNEL_LEVELS if scheme in (Scheme.STATIC, Scheme.PRODUCT) else STORED_LEVELS
        weights = tuple(WeightForm(name, step_axis(net, node, name), levels) for name in names)
        if scheme is Scheme.STATIC:
            sites.append(static(node, node.inputs[:1], weights))
        else:
            sites.append(Site((node,), scheme, node.inputs[:1] if scheme is Scheme.PRODUCT else (), weights))

    near_convs: set[str] = set()  # the values that Convs read or write, and those that the ops after them write
    for site in sites:
        if site.scheme is Scheme.STATIC:
            near_convs.update(site.rounds)
    for node in net.nodes.values():
        inputs = node.inputs if node.op in _COMPUTING else node.inputs[:1]
        if node.domain or not near_convs.issuperset(inputs):
            continue
        if node.op in _BRIDGING:
            near_convs.update(node.outputs)
        elif node.op in _COMPUTING | MOVING and keeps_samples(net, seen, node):
            sites.append(static(node, inputs))
            near_convs.update(sites[-1].rounds)
    return sites


def clamp_limits(net: Net, name: str) -> tuple[float, float]:
    """Return the bounds of a value that a site may clamp by the ends of its grid alone. They may be infinite."""
    node = net.source(name)
    if node is None or not _clamps(net, node):
        return -math.inf, math.inf
    low = net.array(node.inputs[1]).item() if node.input(1) else -math.inf
    high = net.array(node.inputs[2]).item() if node.input(2) else math.inf
    return low, high


def _clamps(net: Net, node: Node) -> bool:
    """Whether a node only clips to fixed bounds around zero, which every grid includes."""
    if node.domain or node.op not in ("Relu", "Clip"):
        return False
    low = node.input(1)
    high = node.input(2)
    if not all(net.constant(bound) for bound in (low, high) if bound):
        return False
    return (not low or net.array(low).item() <= 0) and (not high or net.array(high).item() >= 0)
