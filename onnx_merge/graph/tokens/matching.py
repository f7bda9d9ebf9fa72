"""Writes one step of token merging, after Bolya et al., "Token Merging" (2023).

Tokens alternate between targets and movers. The movers that best match a target, by cosine, are averaged into it.
"""

from onnx import TensorProto

from ..core.builder import Builder
from .edit import Count, length, part, vector


def to_float(b: Builder, name: str) -> str:
    return b.Cast(name, to=TensorProto.FLOAT)


class Matching:
    """`metric` is `[batch, tokens, any]`, and `sizes` counts the original tokens in each: `[batch, tokens]` or None."""

    def __init__(
        self, b: Builder, metric: str, sizes: str | None, protected: int, tokens: Count, merged: Count
    ) -> None:
        self._b, batch = b, length(b, metric, 0)
        total = b.Squeeze(b.Mul(batch, vector(b, tokens)), axes=[0])
        rows = b.Reshape(b.Range(0, total, 1), vector(b, batch, tokens))  # of all samples' tokens in one table
        tiny = b.Reciprocal(to_float(b, b.constant(2**40)))  # a float constant would count as a parameter
        unit = b.Mul(metric, b.Reciprocal(b.Add(b.ReduceL2(metric, axes=[2]), tiny)))
        self._targets, movers = (part(b, rows, 1, protected + odd, step=2) for odd in (0, 1))
        right, left = (part(b, unit, 1, protected + odd, step=2) for odd in (0, 1))
        scores = b.MatMul(left, b.Transpose(right, perm=[0, 2, 1]))
        if isinstance(tokens, str):  # an input so small that a half is empty still needs a best match
            scores = b.Pad(scores, [0, 0, 0, 0, 1, 1], to_float(b, b.constant(-2)))
        best, order = b.ReduceMax(scores, axes=[2], keepdims=0), f"{scores}/order"
        b.TopK(best, length(b, movers, 1), axis=1, outputs=[f"{scores}/best", order])
        chosen, rest = part(b, order, 1, 0, merged), part(b, order, 1, merged)
        partner = b.GatherElements(b.ArgMax(scores, axis=2, keepdims=0), chosen, axis=1)
        self._moved, self._partners = (
            b.GatherElements(movers, chosen, axis=1),
            b.GatherElements(self._targets, partner, axis=1),
        )
        self._others = b.Concat(part(b, rows, 1, 0, protected), b.GatherElements(movers, rest, axis=1), axis=1)
        flat = b.Reshape(sizes or to_float(b, b.Expand(1, b.Shape(rows))), [-1])
        hits = b.Equal(b.Unsqueeze(self._targets, axes=[2]), b.Unsqueeze(self._partners, axes=[1]))
        gains = b.Mul(to_float(b, hits), b.Unsqueeze(b.Gather(flat, self._moved), axes=[1]))
        grown = b.Add(b.Gather(flat, self._targets), b.ReduceSum(gains, axes=[2], keepdims=0))
        self._weights = b.Div(gains, b.Unsqueeze(grown, axes=[2]))
        self.sizes = b.Concat(b.Gather(flat, self._others), grown, axis=1)

    def merge(self, name: str, kind: int) -> str:
        """A value `[batch, tokens, width]` of the element type `kind`, with fewer tokens."""
        b = self._b
        table = b.Flatten(name, axis=2)
        pulls = b.Sub(b.Gather(table, self._moved), b.Gather(table, self._partners))
        means = b.Add(b.Gather(table, self._targets), b.MatMul(b.Cast(self._weights, to=kind), pulls))
        return b.Concat(b.Gather(table, self._others), means, axis=1)


def macs(free: int, merged: int, metric: int, width: int) -> int:
    """Of matching `free` tokens of one sample, and merging values of `width` in all."""
    return (free + 1) // 2 * (free // 2 * metric + merged * width)
