"""Merges similar tokens between the blocks of an encoder, so that later blocks have less to do."""

from bisect import bisect_left
from math import prod

from onnx import helper

from ...settings import SETTINGS
from ..core.builder import Builder
from ..core.net import Net, Node
from ..ops import op_of
from ..ops.macs import node_macs
from ..units.groups import Structure
from . import attention, matching
from .axes import FUSED_BIAS
from .edit import Count, finish, length, part, retarget, vector
from .flow import Flow, Joint, Refusal, Tokens

LEAST_OPSET = 11  # for Range and GatherElements
LEVELS, LEAST_SHARE = 22, 0.34  # the levels are evenly spaced in MACs, down to this share


def find_encoder(structure: Structure) -> Encoder | str | None:
    """None for a net without attention, or else the reason why its tokens must stay."""
    if not (blocks := attention.attentions(structure.net)):
        return None
    try:
        flow = Flow(structure.net, structure.seen, blocks)
    except Refusal as refusal:
        return str(refusal)
    if structure.net.opset < LEAST_OPSET:
        return f"merging tokens needs opset {LEAST_OPSET}"
    encoder = Encoder(structure, flow)
    return encoder if encoder.levels[1:] else "it has too few tokens or blocks to gain from merging"


class Encoder:
    def __init__(self, structure: Structure, flow: Flow) -> None:
        self._flow, self._seen = flow, structure.seen
        macs = {node: node_macs(structure.seen, node) for node in structure.net.nodes.values()}
        self._macs = {node: n for node, n in macs.items() if n and not flow.tokens.keys().isdisjoint(node.reads)}
        self._counts = [self._schedule(0)]  # for each level, the tokens at each stage
        whole, least, options = sum(macs.values()), 0.0, [self._schedule(step / 200) for step in range(1, 400)]
        for level in range(1, LEVELS + 1):
            at = bisect_left(options, whole * (1 - LEAST_SHARE) * level / LEVELS, key=self._saving)
            if (saving := self._saving(counts := options[min(at, len(options) - 1)])) > least:
                self._counts.append(counts)
                least = saving
        self.levels = list(range(len(self._counts)))

    def counts(self, level: int) -> list[int]:
        """The tokens at the observed size: at first, and after each block that may merge."""
        return self._counts[level]

    def shares(self, level: int) -> dict[int, float]:
        """The share of its MACs that is left to each node which loses some."""
        left = {node: self._left(node, self._counts[level]) for node in self._macs}
        return {node.key: n / self._macs[node] for node, n in left.items() if n != self._macs[node]}

    def added(self, level: int) -> float:
        """The MACs of the merging itself. Narrowing can only lower them."""
        return self._added(self._counts[level])

    def apply(self, net: Net, level: int) -> tuple[Net, set[str]]:
        """An edited copy of the traced net with its tokens merged, and the values whose shape that changes."""
        flow, seen, counts, net = self._flow, self._seen, self._counts[level], net.copy()
        b, users = Builder(net.opset, net.fresh_stem("tokens")), net.users()
        start = flow.joints[0]
        lengths: list[Count] = [flow.dim if isinstance(flow.dim, int) else length(b, start.values[0], start.axis)]
        sizes: list[str | None] = [None]
        merged: dict[str, str] = {}
        live = {name for node in net.upstream(net.outputs) for name in node.outputs}
        for joint, before, after in zip(flow.joints, counts, counts[1:]):
            now, size = lengths[-1], sizes[-1]
            if after < before:
                fewer: Count = before - after
                if isinstance(now, str):  # the same share at any size
                    free = b.Sub(now, [flow.protected])
                    free = b.Div(b.Add(free, b.Abs(free)), [2])
                    fewer = b.Div(b.Mul(free, [fewer]), [before - flow.protected])
                match = matching.Matching(b, self._metric(b, joint, live), size, flow.protected, now, fewer)
                for name in joint.values:
                    merged[name] = _turned(b, match.merge(_turned(b, name, joint), self._kind(name)), joint)
                now, size = after if isinstance(now, int) else b.Sub(now, fewer), match.sizes
            lengths.append(now)
            sizes.append(size)
        for name, new in merged.items():
            for node in users[name]:
                for index in (i for i, read in enumerate(node.inputs) if read == name and node.op != "Shape"):
                    net.rewire(node.key, index, new)
        stages = {name: tokens.stage - (name in merged) for name, tokens in flow.tokens.items()}
        axes = {name: [p.axis for p in flow.tokens[name].places] for name, stage in stages.items() if sizes[stage]}
        for name, found in axes.items():
            wanted = {axis: lengths[stages[name]] if flow.alone(name, axis) else -1 for axis in found}
            retarget(b, net, seen, flow.net.nodes[flow.net.producer[name]], wanted)
        for node, index, axis in flow.uniform:
            if node.outputs[0] in axes:
                net.rewire(node.key, index, part(b, net.nodes[node.key].inputs[index], axis, 0, 1))
        for node, tokens in flow.weighing:
            if size := sizes[tokens.stage]:
                self._weigh(b, net, node, tokens, size)

        def change(name: str) -> tuple[Count, Count]:
            skipped = flow.tokens[name].skipped
            old, new = (b.Sub(vector(b, lengths[stage]), [skipped]) for stage in (0, stages[name]))
            return old, new

        changed = {*axes, *merged.values()}
        for node in net.ordered():  # values that were added since the trace, as between the halves of a split layer
            if node.op != "Shape" and not changed.isdisjoint(node.reads):
                changed.update(name for name in node.outputs if name and name not in seen.shape)
        finish(b, net, seen, axes, change)
        return net, changed - set(merged.values())

    def _schedule(self, strength: float) -> list[int]:
        flow, counts = self._flow, [self._flow.count]
        free, depth = max(flow.count - flow.protected, 0), len(flow.joints)
        for stage in range(1, depth + 1):
            share = max(1 - strength * stage / depth, 0) ** SETTINGS.token_curve
            wanted = counts[-1] - flow.protected - round(free * max(share, SETTINGS.token_floor))
            counts.append(counts[-1] - max(0, min(wanted, (counts[-1] - flow.protected) // 2)))
        return counts

    def _saving(self, counts: list[int]) -> float:
        return sum(n - self._left(node, counts) for node, n in self._macs.items()) - self._added(counts)

    def _left(self, node: Node, counts: list[int]) -> int:
        def shape(name: str) -> tuple[int, ...]:
            dims = list(self._seen.shape.get(name, ()))
            if tokens := self._flow.tokens.get(name):
                for axis, _ in tokens.places:
                    dims[axis] = dims[axis] // (counts[0] - tokens.skipped) * (counts[tokens.stage] - tokens.skipped)
            return tuple(dims)

        count = op_of(node).macs
        assert count is not None
        return count(node, [*map(shape, node.inputs), ()], [*map(shape, node.outputs), ()])

    def _added(self, counts: list[int]) -> int:
        flow, total = self._flow, 0
        for joint, before, after in zip(flow.joints, counts, counts[1:]):
            if after < before:
                shape, keys = self._seen.shape[joint.values[0]], attention.keys(flow.net, self._seen, joint.attention)
                metric = self._seen.shape[keys[0]][keys[1][3]] if keys else shape[2]
                each = matching.macs(before - flow.protected, before - after, metric, shape[2] * len(joint.values))
                total += each * prod(shape[:2]) // flow.count
        return total

    def _kind(self, name: str) -> int:
        return helper.np_dtype_to_tensor_dtype(self._seen.dtype[name])

    def _metric(self, b: Builder, joint: Joint, live: set[str]) -> str:
        """The keys summed over heads; the tokens themselves where the graph does not show the heads."""
        if (keys := attention.keys(self._flow.net, self._seen, joint.attention)) is None:
            return matching.to_float(b, _turned(b, joint.values[0], joint))
        name, (batch, heads, *rest) = keys
        if name not in live:  # its block was removed; as many of the tokens' own channels cost the same to match
            tokens = _turned(b, joint.values[0], joint)
            return matching.to_float(b, part(b, tokens, 2, 0, self._seen.shape[name][rest[1]]))
        order = [axis - (axis > heads) for axis in (batch, *rest)]
        summed = b.ReduceSum(matching.to_float(b, name), axes=[heads], keepdims=0)
        return summed if order == [0, 1, 2] else b.Transpose(summed, perm=order)

    def _weigh(self, b: Builder, net: Net, node: Node, tokens: Tokens, sizes: str) -> None:
        """Make a token count as often as the tokens that it stands for."""
        x, kind, rank = net.nodes[node.key].inputs[0], self._kind(node.inputs[0]), self._seen.rank(node.inputs[0])
        if node.op != "Softmax" and (node.domain, node.op) not in FUSED_BIAS:
            ((axis, _),) = tokens.places
            weights = part(b, sizes, 1, tokens.skipped)
            weights = weights if node.op == "ReduceSum" else b.Div(weights, b.ReduceMean(weights, axes=[1]))
            weights = b.Unsqueeze(weights if axis else b.Transpose(weights), axes=[1 if axis == 2 else 2])
            return net.rewire(node.key, 0, b.Mul(x, b.Cast(weights, to=kind)))
        bias = b.Unsqueeze(b.Cast(b.Log(sizes), to=kind), axes=[1, 2])
        if node.op != "Softmax":
            rows = vector(b, 1, 1, length(b, x, rank - 2), 1)
            return net.rewire(node.key, FUSED_BIAS[node.domain, node.op], b.Expand(bias, rows))
        if rank == 3:  # [batch × heads, queries, keys]
            heads = b.Div(length(b, x, 0), length(b, sizes, 0))
            bias = b.Reshape(b.Expand(bias, vector(b, 1, heads, 1, 1)), vector(b, -1, 1, length(b, sizes, 1)))
        return net.rewire(node.key, 0, b.Add(x, bias))


def _turned(b: Builder, name: str, joint: Joint) -> str:
    """Between the joint's layout and `[batch, tokens, width]`."""
    return name if joint.axis else b.Transpose(name, perm=[1, 0, 2])
