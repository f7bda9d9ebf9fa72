"""Follows the tokens from the first attention block to the outputs, and finds where they can be merged."""

from dataclasses import dataclass

from ..core.net import Net, Node
from ..ops import is_pointwise
from ..ops.sizing import TO_THE_END
from ..shapes.observed import Observed
from .attention import is_uniform, softmax_behind
from .axes import FUSED_BIAS, REGROUPING, Place, integers, is_old_softmax, picked, regrouped, sources, stands_alone

_POOLS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "GlobalAveragePool")


class Refusal(Exception):
    """Why the tokens stay."""


@dataclass(frozen=True)
class Tokens:
    places: frozenset[Place]
    stage: int  # how many joints lie before
    skipped: int = 0  # leading tokens that were sliced off


@dataclass(frozen=True)
class Joint:
    """Values that between them carry all the tokens on, after a block's attention."""

    values: list[str]
    axis: int
    attention: Node


class Flow:
    def __init__(self, net: Net, seen: Observed, blocks: list[Node]) -> None:
        self.net, self.seen, self._users, self._blocks = net, seen, net.users(), {node.key for node in blocks}
        first = blocks[0].outputs[0]
        if len(seen.shape.get(first, ())) < 3 or seen.shape[first][-2] < 2:
            raise Refusal("its first attention has only one query")
        self.count, self.dim = seen.shape[first][-2], seen.sizes[first][-2]
        self.tokens: dict[str, Tokens] = {}  # for the outputs of a joint, as their readers see them
        self.joints: list[Joint] = []
        self.weighing: list[tuple[Node, Tokens]] = []  # the attention ops and pools, and what they read
        self.uniform: list[tuple[Node, int, int]] = []  # inputs, with an axis, that are alike for all tokens
        self.protected = 0  # leading tokens that are never merged
        if (joint := self._joint(blocks[0])) is None:
            raise Refusal(f"no residual connection follows {blocks[0]}")
        self._protect(joint.values[0], Place(joint.axis))
        waiting = {joint.values[0]: joint}
        for node in net.nodes.values():
            if node.op != "Shape" and not self.tokens.keys().isdisjoint(node.reads):
                self._follow(node)
                if node.key in self._blocks and node.outputs[0] in self.tokens and (joint := self._joint(node)):
                    waiting[joint.values[0]] = joint
            for joint in [waiting[name] for name in node.outputs if name in waiting]:
                self.joints.append(joint)
                self.tokens |= dict.fromkeys(joint.values, Tokens(frozenset([Place(joint.axis)]), len(self.joints)))
        if read := [name for name in net.outputs if name in self.tokens]:
            raise Refusal(f"the output '{read[0]}' has a value for each token")
        self.protected = max(self.protected, *(tokens.skipped for tokens in self.tokens.values()))

    def alone(self, name: str, axis: int) -> bool:
        return stands_alone(self.seen, name, axis, self.count, self.dim)

    def _onward(self, node: Node, index: int, place: Place) -> tuple[Place, dict[int, Place]] | None:
        """Where the tokens of one input come out, and all the inputs that run in step with them."""
        seen, output = self.seen, node.outputs[0]
        options: list[Place | None] = [Place(axis, place.stride) for axis in range(len(seen.shape.get(output, ())))]
        if node.op in REGROUPING:
            options = [regrouped(seen, node.inputs[0], output, place, self.count)]
        for option in options:
            if option and (found := sources(seen, node, option, self.count)) and found.get(index) == place:
                return option, found
        return None

    def _readers(self, name: str) -> list[Node]:
        return [node for node in self._users.get(name, ()) if node.op != "Shape"]

    def _joint(self, attention: Node) -> Joint | None:
        """The first sum of the attention's result and other tokens; or its normalisation, where only that is read."""
        name, summed = attention.outputs[0], False
        place = Place(self.seen.rank(name) - 2)
        while len(readers := self._readers(name)) == 1:
            node = readers[0]
            if name not in node.inputs or not (step := self._onward(node, node.inputs.index(name), place)):
                return None
            (place, found), name = step, node.outputs[0]
            summed |= sum(not self.net.constant(node.inputs[index]) for index in found) > 1
            normalised = [reader.op for reader in self._readers(name)] == ["LayerNormalization"]
            if (
                summed
                and not normalised
                and self.seen.rank(name) == 3 > place.axis + 1
                and self.alone(name, place.axis)
            ):
                return Joint([n for n in node.outputs if n in self._users] or [name], place.axis, attention)
        return None

    def _protect(self, name: str, place: Place) -> None:
        """Class and register tokens are those that a Concat puts before the rest."""
        stack, done = [(name, place)], set()
        while stack:
            name, place = item = stack.pop()
            if item in done or (node := self.net.source(name)) is None or self.net.constant(name):
                continue
            done.add(item)
            if found := sources(self.seen, node, place, self.count):
                stack += [(node.inputs[index], at) for index, at in found.items()]
            elif node.op == "Concat":
                sizes = [self.seen.shape[piece][place.axis] for piece in node.inputs]
                if sizes[-1] < max(sizes):
                    raise Refusal(f"{node} puts special tokens last")
                self.protected = max(self.protected, sum(sizes[:-1]))

    def _follow(self, node: Node) -> None:
        read = {index: self.tokens[name] for index, name in enumerate(node.inputs) if name in self.tokens}
        if node.captures or len({(tokens.stage, tokens.skipped) for tokens in read.values()}) > 1:
            raise Refusal(f"{node} reads the tokens of several blocks, or in a subgraph")
        first, places, mixed = next(iter(read.values())), set(), set()
        if is_old_softmax(self.net, node):
            raise Refusal(f"{node} mixes tokens")
        skipped = first.skipped
        if skipped and (node.op in (*REGROUPING, "Softmax") or node.key in self._blocks):
            raise Refusal(f"{node} works on a part of the tokens")
        if (node.domain, node.op) in FUSED_BIAS:
            places = self._fused(node, read)
            read = {}
        for index, place in ((index, place) for index, tokens in read.items() for place in tokens.places):
            if (step := self._onward(node, index, place)) is None:
                mixed.add((index, place.axis - self.seen.rank(node.inputs[index])))
                continue
            places.add(step[0])
            for other, at in step[1].items():
                if other in read and at in read[other].places:
                    continue
                if not is_pointwise(node) or not is_uniform(self.net, self.seen, node.inputs[other]):
                    raise Refusal(f"{node} applies '{node.inputs[other]}', a mask or a term for each position")
                self.uniform.append((node, other, at.axis))
        if mixed and not (node.key in self._blocks and mixed == {(0, -1), (1, -2)}):
            ((_, back), *others), rank = mixed, self.seen.rank(node.inputs[0])
            kept = self._mixing(node, first, back + rank) if not others and list(read) == [0] else None
            if kept is None or not (skipped or self.alone(node.inputs[0], back + rank)):
                raise Refusal(f"{node} mixes tokens, or depends on their positions")
            places, skipped = places | kept.places, kept.skipped
        if places:
            self.tokens |= dict.fromkeys(filter(None, node.outputs), Tokens(frozenset(places), first.stage, skipped))

    def _mixing(self, node: Node, tokens: Tokens, axis: int) -> Tokens | None:
        """What is left of the tokens after an op along their axis."""
        seen, rank = self.seen, self.seen.rank(node.inputs[0])
        none, same = Tokens(frozenset(), 0, tokens.skipped), frozenset([Place(axis)])
        if (found := picked(seen, node)) and found[0] == axis and found[1] >= 0 and not tokens.skipped:
            if node.op == "Slice" and found[2] == TO_THE_END:
                return Tokens(same, 0, found[1])
            self.protected = max(self.protected, found[2])
            return none if found[2] > 0 else None
        if node.op == "Softmax" and axis == rank - 1 == node.attrs.get("axis", -1) % rank and rank in (3, 4):
            feeds = any(softmax_behind(self.net, self.net.nodes[key].inputs[0]) is node for key in self._blocks)
            self.weighing.append((node, tokens))
            return Tokens(same, 0) if feeds and (rank == 3 or 1 not in seen.dynamic[node.inputs[0]]) else None
        if node.op in _POOLS and rank == 3 and len(tokens.places) == 1:
            axes = [2] if node.op == "GlobalAveragePool" else integers(seen, node, "axes", 1)
            self.weighing += [] if node.op in ("ReduceMax", "ReduceMin") else [(node, tokens)]
            return none if axes in ([axis], [axis - rank]) else None
        return None

    def _fused(self, node: Node, read: dict[int, Tokens]) -> set[Place]:
        if node.attrs.get("is_causal") or node.attrs.get("unidirectional"):
            raise Refusal(f"{node} is causal")
        packed = bool(node.domain) and node.op == "Attention"
        idle = not node.domain and bool(node.input(3)) and is_uniform(self.net, self.seen, node.inputs[3])
        if any(node.inputs[4 if idle or node.op == "MultiHeadAttention" else 3 :]) or any(node.outputs[1:]):
            raise Refusal(f"{node} has a mask, a bias or a cache")
        usual = all(tokens.places == {Place(self.seen.rank(node.inputs[i]) - 2)} for i, tokens in read.items())
        placed = any(value for name, value in node.attrs.items() if "rotary" in name or "window" in name)
        if placed or not usual or set(read) not in ([{0}] if packed else [{0, 1, 2}, {1, 2}]):
            raise Refusal(f"{node} depends on the positions of tokens")
        self.weighing.append((node, read[0 if packed else 1]))
        return set(read[0].places if 0 in read else ())
