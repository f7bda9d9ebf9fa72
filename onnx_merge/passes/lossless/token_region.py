"""Finds the last nodes of a net that need compute only a few tokens, because a Gather or Slice reads no others."""

from dataclasses import dataclass, field

from ...graph.core.net import Node
from ...graph.ops.macs import node_macs
from ...graph.ops.sizing import TO_THE_END
from ...graph.rewrites.fusion import PART_MARK
from ...graph.shapes.observed import Observed
from ...graph.shapes.sizes import Dim
from ...graph.tokens.axes import Place, is_old_softmax, picked, sources, stands_alone
from ...graph.units.groups import Structure


@dataclass(frozen=True)
class TokenPlaces:
    """Where the tokens lie in a node's outputs, and in those of its inputs that carry them."""

    output: Place
    inputs: dict[int, Place]  # by the input's index


@dataclass
class TokenRegion:
    """The `nodes` that need compute only the tokens from `start` to `end`, for the `readers` that pick among them."""

    count: int  # of all the tokens, as observed
    dim: Dim  # the same at any size of input
    start: int  # negative if it counts from the end, as in a Slice
    end: int
    readers: dict[Node, int] = field(default_factory=dict)  # each with the axis that it picks along
    nodes: dict[Node, TokenPlaces] = field(default_factory=dict)  # from the last to the first

    @property
    def kept(self) -> int:
        """How many tokens are still computed."""
        return -self.start if self.end == TO_THE_END else self.end - self.start

    @property
    def is_short(self) -> bool:
        """Whether it keeps some tokens but at most half, so that it is worth the nodes that cut them out."""
        return 0 < self.kept <= self.count // 2

    def has_own_axis(self, seen: Observed, name: str, place: Place) -> bool:
        """Whether the axis at `place` of a value holds nothing but the tokens."""
        return stands_alone(seen, name, place.axis, self.count, self.dim)


def find_best_region(structure: Structure) -> TokenRegion | None:
    """Return the region that saves the most multiply-accumulates, or None if none saves any."""

    def macs_saved(region: TokenRegion) -> float:
        macs = sum(node_macs(structure.seen, node) for node in region.nodes)
        return macs * (1 - region.kept / region.count)

    regions = []
    for region in _read_ranges(structure):
        region.nodes = _find_nodes(structure, region)
        if region.nodes:
            regions.append(region)
    return max(regions, key=macs_saved, default=None)


def _read_ranges(structure: Structure) -> list[TokenRegion]:
    """Return regions without nodes: one for all the readers that count from the same end of equally long axes."""
    regions: dict[tuple[Dim, bool], TokenRegion] = {}
    for node in structure.net.nodes.values():
        own = _read_range(structure, node)
        if own is None:
            continue
        region = regions.setdefault((own.dim, own.start < 0), own)
        region.start = min(region.start, own.start)
        region.end = max(region.end, own.end)
        region.readers.update(own.readers)
    return [region for region in regions.values() if region.is_short]


def _read_range(structure: Structure, node: Node) -> TokenRegion | None:
    """Return a region with `node` as its only reader, if that reads a few tokens, and as many of any input."""
    seen = structure.seen
    span = picked(seen, node)
    if span is None:
        return None
    name = node.inputs[0]
    if seen.rank(name) <= 2 or structure.net.constant(name):
        return None
    axis, start, end = span
    region = TokenRegion(seen.shape[name][axis], seen.sizes[name][axis], start, end, readers={node: axis})

    counts_from_one_end = (start < 0) == (end < 0 or end == TO_THE_END)
    if not counts_from_one_end or not region.is_short:
        return None
    # A Slice takes fewer tokens of a short input, where a Gather would fail.
    if node.op == "Slice" and not _fits_any_input(region):
        return None
    return region


def _fits_any_input(region: TokenRegion) -> bool:
    """Whether every input has all of a region's tokens. If its length varies, only the first and the last are sure."""
    if not isinstance(region.dim, int):
        return region.kept == 1 and region.start in (0, -1)
    if region.start < 0:
        return -region.start <= region.count
    return region.start + region.kept <= region.count


def _find_nodes(structure: Structure, region: TokenRegion) -> dict[Node, TokenPlaces]:
    """Return a region's nodes, from the last to the first, or none if that would save no multiply-accumulates.

    The region starts at values whose tokens have an axis to themselves, and as late as it can without saving less.
    Nodes that break this are excluded, and the search is repeated until none does.
    """
    net = structure.net
    users = net.users()
    excluded = set(region.readers)
    for node in net.nodes.values():
        gives_an_output = not set(net.outputs).isdisjoint(node.outputs)
        if gives_an_output or net.constant(node.outputs[0]) or net.is_random(node) or is_old_softmax(net, node):
            excluded.add(node)

    while True:
        nodes = _trace_back(structure, region, users, excluded)
        saving = _saving_nodes(structure, nodes)
        misfits = {node for node in nodes if _is_misfit(structure, region, node, nodes, saving)}
        if not misfits:
            return nodes if saving else {}
        excluded |= misfits


def _trace_back(
    structure: Structure, region: TokenRegion, users: dict[str, list[Node]], excluded: set[Node]
) -> dict[Node, TokenPlaces]:
    """From the readers back, return the nodes that work token by token, and whose users all want only the few."""
    wanted = {(node.key, 0): Place(axis) for node, axis in region.readers.items()}  # by node key and input index
    nodes = {}
    for node in reversed(structure.net.nodes.values()):
        if node in excluded:
            continue
        place = _agreed_place(node, users, wanted)
        if place is None:
            continue
        inputs = sources(structure.seen, node, place, region.count)
        if inputs:
            nodes[node] = TokenPlaces(place, inputs)
            wanted |= {(node.key, index): input_place for index, input_place in inputs.items()}
    return nodes


def _agreed_place(node: Node, users: dict[str, list[Node]], wanted: dict[tuple[int, int], Place]) -> Place | None:
    """Return the place at which every use of a node's outputs wants the few tokens. A Shape does not count as a use."""
    places = set()
    for name in node.outputs:
        for user in users.get(name, ()):
            if user.op == "Shape":
                continue
            for index, read in enumerate(user.inputs + user.captures):
                if read == name:
                    places.add(wanted.get((user.key, index)))
    return places.pop() if len(places) == 1 else None


def _saving_nodes(structure: Structure, nodes: dict[Node, TokenPlaces]) -> set[Node]:
    """Return those of the `nodes` that have multiply-accumulates, or come after one of them that has."""
    saving: set[Node] = set()
    for node, places in reversed(nodes.items()):
        producers = [structure.net.source(node.inputs[index]) for index in places.inputs]
        if node_macs(structure.seen, node) or not saving.isdisjoint(producers):
            saving.add(node)
    return saving


def _is_misfit(
    structure: Structure, region: TokenRegion, node: Node, nodes: dict[Node, TokenPlaces], saving: set[Node]
) -> bool:
    """Whether the region could as well start after `node`, or cannot start before it."""

    def can_cut(name: str, place: Place) -> bool:
        is_inside_a_fused_op = PART_MARK in name
        return not is_inside_a_fused_op and region.has_own_axis(structure.seen, name, place)

    places = nodes[node]
    if node not in saving and can_cut(node.outputs[0], places.output):
        return True
    for index, place in places.inputs.items():
        name = node.inputs[index]
        if structure.net.source(name) not in nodes and not can_cut(name, place):
            return True
    return False
