"""Finds the nodes of a prepared net that can run in int8, and the values that each would round."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

from ...graph.core.net import Net, Node
from ...graph.shapes.observed import Observed
from .nans import keeps_samples
from .prepare import has_weight, weight_name
from .rounding import KERNEL_LEVELS, STORED_LEVELS

# Ops with an integer kernel, which can spare the conversions between two Convs.
_COMPUTING = {"Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "GlobalAveragePool"}
MOVING = {"MaxPool", "Split", "Slice"}  # their outputs take the grid of their first input
# These stay float between Convs. Their integer kernels take longer than the float ones with both conversions, and
# some of their attributes are refused or misread there: see fences.py.
_BRIDGING = {"AveragePool", "Resize"}


class Scheme(Enum):
    """The ways in which a node can use 8 bits."""

    STATIC = "static"  # inputs and outputs lie on calibrated grids: a Conv, or an op between Convs
    PRODUCT = "product"  # a MatMul, whose input is rounded and whose output is float
    TABLE = "table"  # a Gather from a table that is stored in 8 bits
    STORED = "stored"  # a Conv or MatMul that computes in float, from a weight that is stored in 8 bits


_SCHEMES = {"Conv": Scheme.STATIC, "MatMul": Scheme.PRODUCT, "Gather": Scheme.TABLE}


@dataclass(frozen=True, eq=False)
class Site:
    """A place in the net that can be int8 or stay float, as a whole."""

    nodes: tuple[Node, ...]  # a node, and any Relu or Clip after it that the grid of its output stands in for
    scheme: Scheme
    rounds: tuple[str, ...] = ()  # the computed values that it takes or gives in 8 bits
    weight: str = ""  # the name of its weight; an op between Convs has none

    @property
    def node(self) -> Node:
        """The node that does the work."""
        return self.nodes[0]

    @property
    def channel_axis(self) -> int | None:
        """The axis of the weight along which each channel has a step of its own. A table has one step."""
        return {"Conv": 0, "MatMul": 1}.get(self.node.op)

    @property
    def levels(self) -> int:
        """How many levels the rounded weight has on each side of zero."""
        return KERNEL_LEVELS if self.rounds else STORED_LEVELS

    def stored(self) -> Site:
        """Return the same layer, computing in float."""
        return Site((self.node,), Scheme.STORED, weight=self.weight)


def find_sites(net: Net, seen: Observed, judged: Collection[str]) -> list[Site]:
    """Return the sites of all layers, and then those of the ops between Convs. The `judged` values stay in the net."""
    users = net.users()
    fixed = {*judged, *net.outputs}

    def static(node: Node, inputs: tuple[str, ...], weight: str = "") -> Site:
        nodes: tuple[Node, ...] = (node,)
        after = users.get(node.outputs[0], [])
        if node.op not in MOVING and node.outputs[0] not in fixed and len(after) == 1 and _clamps(net, after[0]):
            nodes = (node, after[0])
        return Site(nodes, Scheme.STATIC, tuple(dict.fromkeys(inputs + nodes[-1].outputs)), weight)

    sites = []
    for node in net.nodes.values():
        if not has_weight(net, node):
            continue
        if node.op == "Conv":
            sites.append(static(node, node.inputs[:1], weight_name(node)))
        else:
            rounds = node.inputs[:1] if node.op == "MatMul" else ()
            sites.append(Site((node,), _SCHEMES[node.op], rounds, weight_name(node)))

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


def _clamps(net: Net, node: Node) -> bool:
    """Whether a node only clips to fixed bounds around zero, which every grid includes."""
    if node.domain or node.op not in ("Relu", "Clip"):
        return False
    low = node.input(1)
    high = node.input(2)
    if not all(net.constant(bound) for bound in (low, high) if bound):
        return False
    return (not low or net.array(low).item() <= 0) and (not high or net.array(high).item() >= 0)
