"""Rewrites an encoder so that it merges given numbers of tokens between its blocks."""

from onnx import helper

from ..core.builder import Builder
from ..core.net import Net, Node
from ..ops.attention import score_bias_index
from .axes import FUSED_ATTENTION
from .edit import Count, finish, length, part, retarget, vector
from .flow import MergePoint, TokenFlow, TokenLayout
from .matching import Matching


def merge_tokens(flow: TokenFlow, net: Net, counts: list[int]) -> tuple[Net, set[str]]:
    """Return a copy of `net` that merges tokens, and the names of the values whose shape that changes.

    `net` is the net of the `flow`, or an edited copy. `counts` has the number of tokens at the observed size: at first,
    and after each merge point.
    """
    merger = _TokenMerger(flow, net.copy())
    changed = merger.rewrite(counts)
    return merger.net, changed


class _TokenMerger:
    """Edits one net in place."""

    def __init__(self, flow: TokenFlow, net: Net) -> None:
        self.net = net
        self._flow = flow
        self._seen = flow.seen
        self._builder = Builder(net.opset, net.fresh_stem("tokens"))
        self._users = net.users()
        self._merged: dict[str, str] = {}  # a merge point's value -> the same with fewer tokens

        # For each stage: the number of tokens, and how many original tokens each counts as (None until some merge).
        first = flow.merge_points[0]
        tokens = flow.dim if isinstance(flow.dim, int) else length(self._builder, first.values[0], first.axis)
        self._lengths: list[Count] = [tokens]
        self._sizes: list[str | None] = [None]

    def rewrite(self, counts: list[int]) -> set[str]:
        """Make all the edits, and return the names of the values whose shape changes."""
        for point, before, after in zip(self._flow.merge_points, counts, counts[1:]):
            self._add_stage(point, before, after)
        self._redirect_readers()
        token_axes = {
            name: [place.axis for place in layout.places]
            for name, layout in self._flow.layouts.items()
            if self._sizes[self._stage(name)]
        }
        self._fit_shapes(token_axes)
        self._weigh_sums()
        changed = self._changed_values(set(token_axes))
        finish(self._builder, self.net, self._seen, token_axes, self._old_and_new_length)
        return changed

    def _stage(self, name: str) -> int:
        """Return the stage of a value as its producer writes it, which is before any merging of that value."""
        stage = self._flow.layouts[name].stage
        return stage - 1 if name in self._merged else stage

    def _add_stage(self, point: MergePoint, before: int, after: int) -> None:
        """Write the nodes that take the tokens at a merge point from `before` to `after`, at the observed size."""
        builder = self._builder
        tokens = self._lengths[-1]
        sizes = self._sizes[-1]
        if after < before:
            removed = self._number_to_merge(tokens, before, after)
            compared = self._batch_first(point.values[0], point)
            matching = Matching(builder, compared, sizes, self._flow.protected, tokens, removed)
            for name in point.values:
                merged = matching.merge(self._batch_first(name, point), self._element_type(name))
                self._merged[name] = self._batch_first(merged, point)
            tokens = after if isinstance(tokens, int) else builder.Sub(tokens, removed)
            sizes = matching.sizes(compared, self._element_type(point.values[0]))
        self._lengths.append(tokens)
        self._sizes.append(sizes)

    def _number_to_merge(self, tokens: Count, before: int, after: int) -> Count:
        """If the number of `tokens` varies, the same share of the unprotected ones is merged at any size."""
        if isinstance(tokens, int):
            return before - after
        builder = self._builder
        protected = self._flow.protected
        free = builder.Sub(tokens, [protected])
        free = builder.Div(builder.Add(free, builder.Abs(free)), [2])  # at least 0; Max may take no integers
        return builder.Div(builder.Mul(free, [before - after]), [before - protected])

    def _batch_first(self, name: str, point: MergePoint) -> str:
        """Convert from the merge point's layout to `[batch, tokens, width]`, or back."""
        return name if point.axis == 1 else self._builder.Transpose(name, perm=[1, 0, 2])

    def _element_type(self, name: str) -> int:
        return helper.np_dtype_to_tensor_dtype(self._seen.dtype[name])

    def _redirect_readers(self) -> None:
        """Have the readers of each merged value, but for Shape, read it with fewer tokens."""
        for name, merged in self._merged.items():
            for node in self._users[name]:
                for index, read in enumerate(node.inputs):
                    if read == name and node.op != "Shape":
                        self.net.rewire(node.key, index, merged)

    def _fit_shapes(self, token_axes: dict[str, list[int]]) -> None:
        """Fit stated shapes and uniform masks to the values whose `token_axes` got shorter."""
        flow = self._flow
        for name, axes in token_axes.items():
            tokens = self._lengths[self._stage(name)]
            lengths = {axis: tokens if flow.stands_alone(name, axis) else -1 for axis in axes}
            retarget(self._builder, self.net, self._seen, flow.net.nodes[flow.net.producer[name]], lengths)
        for uniform in flow.uniform_inputs:
            if uniform.node.outputs[0] in token_axes:  # one entry broadcasts to any number of tokens
                name = self.net.nodes[uniform.node.key].inputs[uniform.index]
                self.net.rewire(uniform.node.key, uniform.index, part(self._builder, name, uniform.axis, 0, 1))

    def _weigh_sums(self) -> None:
        """In every sum over tokens, make a token count as often as the original tokens that it stands for."""
        for node, layout in self._flow.sums:
            sizes = self._sizes[layout.stage]
            if sizes is None:
                continue
            if node.op == "Softmax" or (node.domain, node.op) in FUSED_ATTENTION:
                self._weigh_attention(node, sizes)
            else:
                self._weigh_pool(node, layout, sizes)

    def _weigh_pool(self, node: Node, layout: TokenLayout, sizes: str) -> None:
        builder = self._builder
        (place,) = layout.places
        weights = part(builder, sizes, 1, layout.skipped)
        if node.op != "ReduceSum":  # it is a mean
            weights = builder.Div(weights, builder.ReduceMean(weights, axes=[1]))
        if place.axis == 0:
            weights = builder.Transpose(weights)
        channel_axis = 1 if place.axis == 2 else 2
        weights = builder.Cast(builder.Unsqueeze(weights, axes=[channel_axis]), to=self._element_type(node.inputs[0]))
        self.net.rewire(node.key, 0, builder.Mul(self.net.nodes[node.key].inputs[0], weights))

    def _weigh_attention(self, node: Node, sizes: str) -> None:
        """Add the logarithm of each key's size to its scores, before a Softmax or inside a fused op."""
        builder = self._builder
        x = self.net.nodes[node.key].inputs[0]
        rank = self._seen.rank(node.inputs[0])
        log_sizes = builder.Cast(builder.Log(sizes), to=self._element_type(node.inputs[0]))
        bias = builder.Unsqueeze(log_sizes, axes=[1, 2])  # [batch, 1, 1, keys]
        if node.op != "Softmax":
            per_query = vector(builder, 1, 1, length(builder, x, rank - 2), 1)
            self.net.rewire(node.key, score_bias_index(node), builder.Expand(bias, per_query))
            return
        if rank == 3:  # [batch × heads, queries, keys]
            heads = builder.Div(length(builder, x, 0), length(builder, sizes, 0))
            bias = builder.Expand(bias, vector(builder, 1, heads, 1, 1))
            bias = builder.Reshape(bias, vector(builder, -1, 1, length(builder, sizes, 1)))
        self.net.rewire(node.key, 0, builder.Add(x, bias))

    def _changed_values(self, shortened: set[str]) -> set[str]:
        """Extend the `shortened` values by those that were added since the trace, as inside a factorised layer."""
        merged = set(self._merged.values())
        changed = shortened | merged
        for node in self.net.ordered():
            if node.op != "Shape" and not changed.isdisjoint(node.reads):
                changed.update(name for name in node.outputs if name and name not in self._seen.shape)
        return changed - merged

    def _old_and_new_length(self, name: str) -> tuple[Count, Count]:
        builder = self._builder
        skipped = self._flow.layouts[name].skipped
        old = builder.Sub(vector(builder, self._lengths[0]), [skipped])
        new = builder.Sub(vector(builder, self._lengths[self._stage(name)]), [skipped])
        return old, new
