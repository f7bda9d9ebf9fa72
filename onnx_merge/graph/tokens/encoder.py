"""Plans how many tokens an encoder merges between its blocks, so that later blocks have less to do."""

from bisect import bisect_left
from collections.abc import Callable
from math import prod

from ..core.net import Net, Node
from ..ops.macs import macs_at_shapes, node_macs
from ..units.groups import Structure
from . import matching
from .attention import attentions, key_width
from .flow import CannotMergeTokens, MergePoint, TokenFlow
from .merging import merge_tokens

LEAST_OPSET = 11  # for Range and GatherElements
# Stored plans name the levels that these constants give, so they stay as they are.
LEAST_SHARE = 0.34  # of the model's MACs; the levels are evenly spaced down to it
LEAST_TOKENS = 0.06  # the share of the tokens that is always left
COARSE_LEVELS = 22
COARSE_CURVE = 4  # tokens fall as this power of depth, so that some are left at the end
FINE_LEVELS = 66
FINE_CURVE = 2
FINE_OFFSET = 100  # the numbers of the fine levels follow this one
LATE_START = 8  # the fine levels merge nothing in the first of so many blocks, where that loses most
_STRENGTHS = [step / 200 for step in range(1, 400)]  # of the schedules that the levels are chosen from


def find_encoder(structure: Structure) -> Encoder | str | None:
    """Return a net's encoder, or else the reason why its tokens must stay; or None if it has no attention."""
    blocks = attentions(structure.net)
    if not blocks:
        return None
    try:
        flow = TokenFlow(structure.net, structure.seen, blocks)
    except CannotMergeTokens as reason:
        return str(reason)
    if structure.net.opset < LEAST_OPSET:
        return f"merging tokens needs opset {LEAST_OPSET}"
    encoder = Encoder(structure, flow)
    if len(encoder.all_levels) == 1:
        return "it has too few tokens or blocks to gain from merging"
    return encoder


class Encoder:
    """The ways to merge the tokens of a net, as `levels`: level 0 merges none, and each further one saves more MACs.

    Each level has a *schedule*: the number of tokens at the observed size, at first and after each merge point.
    The planner gets the fine levels, and those coarse ones that save more. Stored plans may name any of `all_levels`.
    """

    def __init__(self, structure: Structure, flow: TokenFlow) -> None:
        self._flow = flow
        self._seen = structure.seen
        macs = {node: node_macs(structure.seen, node) for node in structure.net.nodes.values()}
        self._macs = {  # of the nodes that read tokens
            node: count for node, count in macs.items() if count and not flow.layouts.keys().isdisjoint(node.reads)
        }
        most_saving = sum(macs.values()) * (1 - LEAST_SHARE)
        skipped = len(flow.merge_points) // LATE_START
        coarse_candidates = [self._schedule(strength, COARSE_CURVE) for strength in _STRENGTHS]
        lasting = [strength for strength in _STRENGTHS if strength <= 1]
        fine_candidates = [self._schedule(strength, FINE_CURVE, skipped) for strength in lasting]
        coarse = _spaced(coarse_candidates, self._saving_in_stored_plans, most_saving, COARSE_LEVELS)
        fine = dict(enumerate(_spaced(fine_candidates, self._saving, most_saving, FINE_LEVELS), FINE_OFFSET + 1))
        self._schedules = dict(enumerate([self._schedule(0, 1), *coarse])) | fine
        self.all_levels = [0, *sorted(self._schedules.keys() - {0}, key=self.saving)]
        reach = max(map(self.saving, fine), default=0)
        self.levels = [level for level in self.all_levels if not level or level in fine or self.saving(level) > reach]

    def counts(self, level: int) -> list[int]:
        """Return a level's schedule."""
        return self._schedules[level]

    def saving(self, level: int) -> float:
        """Return the MACs that a level saves."""
        return self._saving(self._schedules[level])

    def shares(self, level: int) -> dict[int, float]:
        """Return the share of its MACs that is left to each node which loses some, by node key."""
        shares = {}
        for node, before in self._macs.items():
            after = self._macs_left(node, self._schedules[level])
            if after != before:
                shares[node.key] = after / before
        return shares

    def added(self, level: int) -> float:
        """Return the MACs of the merging itself. Narrowing can only lower them."""
        return self._merging_macs(self._schedules[level], self._width)

    def apply(self, net: Net, level: int) -> tuple[Net, set[str]]:
        """Merge the tokens in a copy of `net`, which is the traced net with any edits.

        Returns that copy, and the names of the values whose shape changes.
        """
        return merge_tokens(self._flow, net, self._schedules[level])

    def _schedule(self, strength: float, curve: float, skipped: int = 0) -> list[int]:
        """Return the schedule in which tokens fall as the power `curve` of depth. At `strength` 1 they just run out.

        The first `skipped` merge points merge none.
        """
        protected = self._flow.protected
        depth = len(self._flow.merge_points) - skipped
        free_at_first = max(self._flow.count - protected, 0)
        counts = [self._flow.count] * (1 + skipped)
        for stage in range(1, depth + 1):
            share = max(1 - strength * stage / depth, 0) ** curve
            target = round(free_at_first * max(share, LEAST_TOKENS))
            free = counts[-1] - protected
            merged = max(0, min(free - target, free // 2))  # one step of matching merges at most half
            counts.append(counts[-1] - merged)
        return counts

    def _saving(self, schedule: list[int]) -> float:
        return self._gross_saving(schedule) - self._merging_macs(schedule, self._width)

    def _saving_in_stored_plans(self, schedule: list[int]) -> float:
        """Return the saving by which the coarse levels are spaced. That rule counts a match at the width of a head."""

        def head_width(point: MergePoint) -> int:
            return key_width(self._flow.net, self._seen, point.attention) or self._width(point)

        return self._gross_saving(schedule) - self._merging_macs(schedule, head_width, lengths=0)

    def _gross_saving(self, schedule: list[int]) -> float:
        return sum(before - self._macs_left(node, schedule) for node, before in self._macs.items())

    def _macs_left(self, node: Node, schedule: list[int]) -> int:
        def shape_of(name: str) -> tuple[int, ...]:
            shape = list(self._seen.shape.get(name, ()))
            layout = self._flow.layouts.get(name)
            if layout:
                before = schedule[0] - layout.skipped
                after = schedule[layout.stage] - layout.skipped
                for place in layout.places:
                    shape[place.axis] = shape[place.axis] // before * after
            return tuple(shape)

        return macs_at_shapes(node, shape_of)

    def _width(self, point: MergePoint) -> int:
        return self._seen.shape[point.values[0]][2]

    def _merging_macs(self, schedule: list[int], compared_width: Callable[[MergePoint], int], lengths: int = 1) -> int:
        """Count the MACs of matching and merging. Each value's channels are averaged, and so many `lengths` of it."""
        flow = self._flow
        total = 0
        for point, before, after in zip(flow.merge_points, schedule, schedule[1:]):
            if after == before:
                continue
            merged_width = (self._width(point) + lengths) * len(point.values)
            per_sample = matching.macs(before - flow.protected, before - after, compared_width(point), merged_width)
            total += per_sample * prod(self._seen.shape[point.values[0]][:2]) // flow.count
        return total


def _spaced(
    candidates: list[list[int]], saving_of: Callable[[list[int]], float], most: float, levels: int
) -> list[list[int]]:
    """For each of so many `levels` up to the `most` saving, take the mildest of the `candidates` that saves enough.

    A level is skipped if it saves no more than the last.
    """
    schedules = []
    best_saving = 0.0
    for level in range(1, levels + 1):
        at = bisect_left(candidates, most * level / levels, key=saving_of)
        schedule = candidates[min(at, len(candidates) - 1)]
        saving = saving_of(schedule)
        if saving > best_saving:
            schedules.append(schedule)
            best_saving = saving
    return schedules
