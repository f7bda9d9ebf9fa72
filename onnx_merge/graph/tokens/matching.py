"""Writes one step of token merging, after Bolya et al., "Token Merging" (2023).

Tokens alternate between targets and movers, and the movers that best match a target are averaged into it. The match is
by Ward's criterion on the tokens' directions: the variance that a merge would take from all the original tokens.
"""

from onnx import TensorProto

from ..core.builder import Builder
from .edit import Count, length, part, vector

_HUGE = 2**40  # more than any cost of a match; its inverse keeps a length from being 0


def _to_float(builder: Builder, name: str) -> str:
    return builder.Cast(name, to=TensorProto.FLOAT)


def _float_scalar(builder: Builder, number: int) -> str:
    """Make a float from an integer constant, since a float constant would count as a parameter."""
    return _to_float(builder, builder.constant(number))


class Matching:
    """The nodes that choose which tokens to merge. `merge` then applies that choice to a value.

    `compared` is the value `[batch, tokens, width]` that is matched. `sizes` is `[batch, tokens]`, and says how many of
    the original tokens each counts as; None means one each. `merged` tokens go, but none of the first `protected`.
    """

    def __init__(
        self, builder: Builder, compared: str, sizes: str | None, protected: int, tokens: Count, merged: Count
    ) -> None:
        self._builder = builder
        self._protected = protected

        # A token is known by its row in one table of all samples' tokens, so that a plain Gather can fetch it.
        rows = self._row_numbers(compared, tokens)
        self._targets, movers = self._halves(rows)
        costs = self._costs(compared, sizes)
        if isinstance(tokens, str):  # an input so small that a half is empty still needs a best match
            costs = builder.Pad(costs, [0, 0, 0, 0, 1, 1], _float_scalar(builder, _HUGE))

        least = builder.ReduceMin(costs, axes=[2], keepdims=0)
        ranking = f"{costs}/order"  # of the movers, the best matched first
        builder.TopK(least, length(builder, movers, 1), axis=1, largest=0, outputs=[f"{costs}/least", ranking])
        moving = part(builder, ranking, 1, 0, merged)
        staying = part(builder, ranking, 1, merged)
        matches = builder.GatherElements(builder.ArgMin(costs, axis=2, keepdims=0), moving, axis=1)
        self._moved = builder.GatherElements(movers, moving, axis=1)
        self._partners = builder.GatherElements(self._targets, matches, axis=1)  # the target of each moved token
        protected_rows = part(builder, rows, 1, 0, protected)
        self._untouched = builder.Concat(protected_rows, builder.GatherElements(movers, staying, axis=1), axis=1)

        old_sizes = sizes or _to_float(builder, builder.Expand(1, builder.Shape(rows)))
        self._row_sizes = builder.Reshape(old_sizes, [-1])
        self._shares, self._grown = self._shares_and_sizes()

    def merge(self, name: str, element_type: int) -> str:
        """Merge the tokens of a value `[batch, tokens, width]`. The untouched tokens come first, then the targets.

        A mean is shorter than its tokens, and so would count for less in the residual sums. It gets their mean length.
        """
        builder = self._builder
        gains = builder.Cast(self._gains(name, element_type), to=element_type)
        targets = builder.Mul(self._means(name, element_type), gains)
        return builder.Concat(builder.Gather(builder.Flatten(name, axis=2), self._untouched), targets, axis=1)

    def sizes(self, name: str, element_type: int) -> str:
        """Return the sizes after a value is merged. A target counts for less if its tokens differ in direction."""
        builder = self._builder
        gains = builder.Squeeze(self._gains(name, element_type), axes=[2])
        of_targets = builder.Max(builder.Div(self._grown, builder.Mul(gains, gains)), _float_scalar(builder, 1))
        return builder.Concat(builder.Gather(self._row_sizes, self._untouched), of_targets, axis=1)

    def _gains(self, name: str, element_type: int) -> str:
        """Return `[batch, targets, 1]`: the mean length of the tokens in each target, over the length of their mean."""
        mean_lengths = self._means(self._lengths(name), TensorProto.FLOAT)
        return self._builder.Div(mean_lengths, self._lengths(self._means(name, element_type)))

    def _means(self, name: str, element_type: int) -> str:
        """Return `[batch, targets, any]`: the mean of each target and its movers in a value `[batch, tokens, any]`."""
        builder = self._builder
        table = builder.Flatten(name, axis=2)
        differences = builder.Sub(builder.Gather(table, self._moved), builder.Gather(table, self._partners))
        shifts = builder.MatMul(builder.Cast(self._shares, to=element_type), differences)
        return builder.Add(builder.Gather(table, self._targets), shifts)

    def _row_numbers(self, name: str, tokens: Count) -> str:
        """Return `[batch, tokens]`, counting up from 0."""
        builder = self._builder
        batch = length(builder, name, 0)
        total = builder.Squeeze(builder.Mul(batch, vector(builder, tokens)), axes=[0])
        return builder.Reshape(builder.Range(0, total, 1), vector(builder, batch, tokens))

    def _halves(self, name: str) -> tuple[str, str]:
        """Split a value `[batch, tokens, ...]` into the targets' entries and the movers'."""
        targets = part(self._builder, name, 1, self._protected, step=2)
        movers = part(self._builder, name, 1, self._protected + 1, step=2)
        return targets, movers

    def _lengths(self, name: str) -> str:
        """Return `[batch, tokens, 1]` in float32: the length of each token, which is never 0."""
        builder = self._builder
        epsilon = builder.Reciprocal(_float_scalar(builder, _HUGE))
        return builder.Add(builder.ReduceL2(_to_float(builder, name), axes=[2]), epsilon)

    def _costs(self, compared: str, sizes: str | None) -> str:
        """Return `[batch, movers, targets]`: (1 - cosine) / (1 / size + 1 / size) for each pair."""
        builder = self._builder
        directions = builder.Mul(_to_float(builder, compared), builder.Reciprocal(self._lengths(compared)))
        targets, movers = self._halves(directions)
        cosines = builder.MatMul(movers, builder.Transpose(targets, perm=[0, 2, 1]))
        distances = builder.Sub(_float_scalar(builder, 1), cosines)
        if sizes is None:
            return distances
        of_targets, of_movers = self._halves(builder.Reciprocal(sizes))
        inverse_sizes = builder.Add(builder.Unsqueeze(of_targets, axes=[1]), builder.Unsqueeze(of_movers, axes=[2]))
        return builder.Div(distances, inverse_sizes)

    def _shares_and_sizes(self) -> tuple[str, str]:
        """Return each moved token's share in each target's mean, `[batch, targets, moved]`, and their summed sizes."""
        builder = self._builder
        targets = builder.Unsqueeze(self._targets, axes=[2])
        is_partner = _to_float(builder, builder.Equal(targets, builder.Unsqueeze(self._partners, axes=[1])))
        joining = builder.Mul(is_partner, builder.Unsqueeze(builder.Gather(self._row_sizes, self._moved), axes=[1]))
        joined = builder.ReduceSum(joining, axes=[2], keepdims=0)
        grown = builder.Add(builder.Gather(self._row_sizes, self._targets), joined)
        return builder.Div(joining, builder.Unsqueeze(grown, axes=[2])), grown


def macs(free: int, merged: int, compared_width: int, merged_width: int) -> int:
    """Count one sample's MACs in matching `free` unprotected tokens, and in merging `merged` of them."""
    targets = (free + 1) // 2
    movers = free // 2
    return targets * (movers * compared_width + merged * merged_width)
