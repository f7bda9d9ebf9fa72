"""Follows the tokens from the first attention block to the outputs, and finds where they can be merged."""

from dataclasses import dataclass

from ..core.net import Net, Node
from ..ops import Trait, is_pointwise, op_types
from ..ops.attention import ONNX_SCORE_BIAS
from ..ops.sizing import TO_THE_END
from ..shapes.observed import Observed
from .attention import is_uniform, softmax_behind
from .axes import FUSED_ATTENTION, Place, is_old_softmax, picked, regrouped, sources, stands_alone

_POOLS = ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "GlobalAveragePool")

# As (input index, axis from the end): the MatMul of attention sums over its weights' columns and its values' rows.
_SUMMED_BY_ATTENTION = {(0, -1), (1, -2)}


class CannotMergeTokens(Exception):
    """Raised with the reason why a net's tokens must stay as they are."""


@dataclass(frozen=True)
class TokenLayout:
    """Where one value holds tokens, and which tokens those are."""

    places: frozenset[Place]  # attention scores have two: the queries and the keys
    stage: int  # how many merge points lie before the value
    skipped: int = 0  # how many leading tokens were sliced off


@dataclass(frozen=True)
class MergePoint:
    """Values of rank 3 that between them carry all the tokens on, after a block's attention."""

    values: list[str]
    axis: int  # that of the tokens: 0 or 1
    attention: Node


@dataclass(frozen=True)
class UniformInput:
    """An input that has an entry for each token along `axis`, though all its entries are equal."""

    node: Node
    index: int
    axis: int


@dataclass(frozen=True)
class _TokenPassage:
    """The way of the tokens through a node that works token by token."""

    output: Place
    inputs: dict[int, Place]  # by index, all the inputs that run in step with the output


class TokenFlow:
    """Where the tokens lie in each value after the first of the `attentions`.

    The constructor raises `CannotMergeTokens` if the outputs depend on the number or the order of the tokens in a way
    that merging cannot keep.
    """

    def __init__(self, net: Net, seen: Observed, attentions: list[Node]) -> None:
        self.net = net
        self.seen = seen
        self._users = net.users()
        self._attention_keys = {node.key for node in attentions}
        first = attentions[0].outputs[0]
        if len(seen.shape.get(first, ())) < 3 or seen.shape[first][-2] < 2:
            raise CannotMergeTokens("its first attention has only one query")

        self.count = seen.shape[first][-2]  # the number of tokens as observed
        self.dim = seen.sizes[first][-2]  # their number at any input size
        self.protected = 0  # how many leading tokens are never merged
        self.merge_points: list[MergePoint] = []
        self.layouts: dict[str, TokenLayout] = {}  # the values of a merge point count as merged, as their readers see
        self.sums: list[tuple[Node, TokenLayout]] = []  # the attentions and pools that sum over tokens, and over which
        self.uniform_inputs: list[UniformInput] = []

        first_point = self._merge_point_after(attentions[0])
        if first_point is None:
            raise CannotMergeTokens(f"no residual connection follows {attentions[0]}")
        self._protect_special_tokens(first_point)
        self._follow_from(first_point)
        for name in net.outputs:
            if name in self.layouts:
                raise CannotMergeTokens(f"the output '{name}' has a value for each token")
        self.protected = max(self.protected, *(layout.skipped for layout in self.layouts.values()))

    def stands_alone(self, name: str, axis: int) -> bool:
        """Whether an axis of a value holds nothing but the tokens."""
        return stands_alone(self.seen, name, axis, self.count, self.dim)

    def _follow_from(self, first_point: MergePoint) -> None:
        """Visit all nodes in order, and fill in the layouts and the merge points."""
        upcoming = {first_point.values[0]: first_point}
        for node in self.net.nodes.values():
            if node.op != "Shape" and not self.layouts.keys().isdisjoint(node.reads):
                self._follow(node)
                if node.key in self._attention_keys and node.outputs[0] in self.layouts:
                    point = self._merge_point_after(node)
                    if point:
                        upcoming[point.values[0]] = point
            for name in node.outputs:
                if name in upcoming:
                    self._begin_stage(upcoming[name])

    def _begin_stage(self, point: MergePoint) -> None:
        self.merge_points.append(point)
        layout = TokenLayout(frozenset([Place(point.axis)]), stage=len(self.merge_points))
        self.layouts |= dict.fromkeys(point.values, layout)

    def _passage(self, node: Node, index: int, place: Place) -> _TokenPassage | None:
        """Follow the tokens at a place of one input through a node. Returns None if the node mixes them."""
        output = node.outputs[0]
        if node.op in op_types(Trait.REGROUPS):
            moved = regrouped(self.seen, node.inputs[0], output, place, self.count)
            candidates = [moved] if moved else []
        else:
            candidates = [Place(axis, place.stride) for axis in range(len(self.seen.shape.get(output, ())))]
        for candidate in candidates:
            inputs = sources(self.seen, node, candidate, self.count)
            if inputs and inputs.get(index) == place:
                return _TokenPassage(candidate, inputs)
        return None

    def _readers(self, name: str) -> list[Node]:
        return [node for node in self._users.get(name, ()) if node.op != "Shape"]

    def _merge_point_after(self, attention: Node) -> MergePoint | None:
        """Find the first sum of an attention's result and other tokens; or its normalisation, if only that is read."""
        name = attention.outputs[0]
        place = Place(self.seen.rank(name) - 2)
        is_summed = False
        readers = self._readers(name)
        while len(readers) == 1:
            node = readers[0]
            passage = self._passage(node, node.inputs.index(name), place) if name in node.inputs else None
            if passage is None:
                return None
            name = node.outputs[0]
            place = passage.output
            readers = self._readers(name)

            computed_inputs = [index for index in passage.inputs if not self.net.constant(node.inputs[index])]
            is_summed = is_summed or len(computed_inputs) > 1
            is_only_normalised = [reader.op for reader in readers] == ["LayerNormalization"]
            has_plain_layout = self.seen.rank(name) == 3 and place.axis < 2 and self.stands_alone(name, place.axis)
            if is_summed and not is_only_normalised and has_plain_layout:
                values = [output for output in node.outputs if output in self._users]
                return MergePoint(values or [name], place.axis, attention)
        return None

    def _protect_special_tokens(self, point: MergePoint) -> None:
        """Search back for class and register tokens, which are those that a Concat puts before the rest."""
        stack = [(point.values[0], Place(point.axis))]
        visited = set()
        while stack:
            name, place = stack.pop()
            node = self.net.source(name)
            if (name, place) in visited or node is None or self.net.constant(name):
                continue
            visited.add((name, place))
            inputs = sources(self.seen, node, place, self.count)
            if inputs:
                stack += [(node.inputs[index], at) for index, at in inputs.items()]
            elif node.op == "Concat":
                lengths = [self.seen.shape[piece][place.axis] for piece in node.inputs]
                if lengths[-1] < max(lengths):
                    raise CannotMergeTokens(f"{node} puts special tokens last")
                self.protected = max(self.protected, sum(lengths[:-1]))

    def _follow(self, node: Node) -> None:
        """Give a layout to the outputs of a node that reads tokens, if they hold any."""
        read = {index: self.layouts[name] for index, name in enumerate(node.inputs) if name in self.layouts}
        if node.captures or len({(layout.stage, layout.skipped) for layout in read.values()}) > 1:
            raise CannotMergeTokens(f"{node} reads the tokens of several blocks, or in a subgraph")
        if is_old_softmax(self.net, node):
            raise CannotMergeTokens(f"{node} mixes tokens")
        first = next(iter(read.values()))
        is_attention = node.key in self._attention_keys
        if first.skipped and (node.op in op_types(Trait.REGROUPS) or node.op == "Softmax" or is_attention):
            raise CannotMergeTokens(f"{node} works on a part of the tokens")

        skipped = first.skipped
        if (node.domain, node.op) in FUSED_ATTENTION:
            places = self._follow_fused_attention(node, read)
        else:
            places, mixed = self._follow_each_place(node, read)
            if mixed and not (is_attention and mixed == _SUMMED_BY_ATTENTION):
                remaining = self._follow_mixing(node, read, mixed)
                places |= remaining.places
                skipped = remaining.skipped
        if places:
            layout = TokenLayout(frozenset(places), first.stage, skipped)
            self.layouts |= dict.fromkeys(filter(None, node.outputs), layout)

    def _follow_each_place(self, node: Node, read: dict[int, TokenLayout]) -> tuple[set[Place], set[tuple[int, int]]]:
        """Return where the tokens come out of a node, and where it mixes them, as (input index, axis from the end)."""
        places = set()
        mixed = set()
        for index, layout in read.items():
            for place in layout.places:
                passage = self._passage(node, index, place)
                if passage is None:
                    mixed.add((index, place.axis - self.seen.rank(node.inputs[index])))
                else:
                    places.add(passage.output)
                    self._check_inputs_in_step(node, read, passage)
        return places, mixed

    def _check_inputs_in_step(self, node: Node, read: dict[int, TokenLayout], passage: _TokenPassage) -> None:
        """An input that runs in step with the tokens must be merged with them, or else be the same for all of them."""
        for index, place in passage.inputs.items():
            if index in read and place in read[index].places:
                continue
            name = node.inputs[index]
            if not is_pointwise(node) or not is_uniform(self.net, self.seen, name):
                raise CannotMergeTokens(f"{node} applies '{name}', a mask or a term for each position")
            self.uniform_inputs.append(UniformInput(node, index, place.axis))

    def _follow_mixing(self, node: Node, read: dict[int, TokenLayout], mixed: set[tuple[int, int]]) -> TokenLayout:
        """Return what is left of the tokens after a node that works along their axis, or refuse to merge them."""
        if len(mixed) == 1 and list(read) == [0]:
            ((_, from_end),) = mixed
            axis = self.seen.rank(node.inputs[0]) + from_end
            layout = read[0]
            if node.op == "Softmax":
                remaining = self._follow_softmax(node, layout, axis)
            elif node.op in _POOLS:
                remaining = self._follow_pool(node, layout, axis)
            else:
                remaining = self._follow_pick(node, layout, axis)
            if remaining is not None and (layout.skipped or self.stands_alone(node.inputs[0], axis)):
                return remaining
        raise CannotMergeTokens(f"{node} mixes tokens, or depends on their positions")

    def _follow_pick(self, node: Node, layout: TokenLayout, axis: int) -> TokenLayout | None:
        """Accept a Slice that drops leading tokens, or a node that reads only leading ones, which it protects."""
        taken = picked(self.seen, node)
        if taken is None or taken.axis != axis or taken.start < 0 or layout.skipped:
            return None
        if node.op == "Slice" and taken.end == TO_THE_END:
            return TokenLayout(frozenset([Place(axis)]), layout.stage, skipped=taken.start)
        if taken.end <= 0:
            return None
        self.protected = max(self.protected, taken.end)
        return TokenLayout(frozenset(), layout.stage)

    def _follow_softmax(self, node: Node, layout: TokenLayout, axis: int) -> TokenLayout | None:
        """Accept an attention's Softmax, on `[batch, heads, queries, keys]` or `[batch × heads, queries, keys]`."""
        scores = node.inputs[0]
        rank = self.seen.rank(scores)
        if rank not in (3, 4) or axis != rank - 1 or axis != node.attrs.get("axis", -1) % rank:
            return None
        if rank == 4 and 1 in self.seen.dynamic[scores]:  # that axis does not hold heads
            return None
        weights = (self.net.nodes[key].inputs[0] for key in self._attention_keys)
        if not any(softmax_behind(self.net, name) is node for name in weights):
            return None
        self.sums.append((node, layout))
        return TokenLayout(frozenset([Place(axis)]), layout.stage)

    def _follow_pool(self, node: Node, layout: TokenLayout, axis: int) -> TokenLayout | None:
        """Accept a pool over the tokens alone."""
        rank = self.seen.rank(node.inputs[0])
        axes = [2] if node.op == "GlobalAveragePool" else self.seen.integers(node, "axes", 1)
        if rank != 3 or len(layout.places) != 1 or axes not in ([axis], [axis - rank]):
            return None
        if node.op not in ("ReduceMax", "ReduceMin"):
            self.sums.append((node, layout))
        return TokenLayout(frozenset(), layout.stage, layout.skipped)

    def _follow_fused_attention(self, node: Node, read: dict[int, TokenLayout]) -> set[Place]:
        """Return where the tokens come out of a fused attention op: nowhere if its queries are not the tokens."""
        if node.attrs.get("is_causal") or node.attrs.get("unidirectional"):
            raise CannotMergeTokens(f"{node} is causal")
        if self._has_mask_or_cache(node):
            raise CannotMergeTokens(f"{node} has a mask, a bias or a cache")
        is_packed = bool(node.domain) and node.op == "Attention"  # one input gives the queries, keys and values
        reads_usual_inputs = set(read) == {0} if is_packed else set(read) in ({0, 1, 2}, {1, 2})
        has_usual_layouts = all(
            layout.places == {Place(self.seen.rank(node.inputs[index]) - 2)} for index, layout in read.items()
        )
        uses_positions = any(value for name, value in node.attrs.items() if "rotary" in name or "window" in name)
        if uses_positions or not has_usual_layouts or not reads_usual_inputs:
            raise CannotMergeTokens(f"{node} depends on the positions of tokens")
        keys = read[0] if is_packed else read[1]
        self.sums.append((node, keys))
        return set(read[0].places) if 0 in read else set()

    def _has_mask_or_cache(self, node: Node) -> bool:
        """Whether a fused attention op has optional inputs or outputs, but for a projection bias or a uniform mask."""
        if node.domain:
            is_fourth_harmless = node.op == "MultiHeadAttention"
        else:
            mask = node.input(ONNX_SCORE_BIAS)
            is_fourth_harmless = bool(mask) and is_uniform(self.net, self.seen, mask)
        optional_inputs = node.inputs[4:] if is_fourth_harmless else node.inputs[3:]
        return any(optional_inputs) or any(node.outputs[1:])
