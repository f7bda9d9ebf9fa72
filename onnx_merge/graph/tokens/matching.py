"""Writes one step of token merging, after Bolya et al., "Token Merging" (2023).

Tokens alternate between targets and movers. The movers that best match a target, by cosine, are averaged into it.
"""

from onnx import TensorProto

from ..core.builder import Builder
from .edit import Count, length, part, vector

_INVERSE_EPSILON = 2**40  # of a normalisation
_BELOW_ANY_COSINE = -2


def to_float(builder: Builder, name: str) -> str:
    """Cast a value to float32."""
    return builder.Cast(name, to=TensorProto.FLOAT)


def _float_scalar(builder: Builder, number: int) -> str:
    """Make a float from an integer constant, since a float constant would count as a parameter."""
    return to_float(builder, builder.constant(number))


class Matching:
    """The nodes that choose which tokens to merge. `merge` then applies that choice to a value.

    `metric` is `[batch, tokens, any]`, and tokens are compared by it. `sizes` is `[batch, tokens]`, and counts the
    original tokens that each stands for; None means one each. `merged` tokens go, but none of the first `protected`.
    The attribute `sizes` has the counts after this step.
    """

    def __init__(
        self, builder: Builder, metric: str, sizes: str | None, protected: int, tokens: Count, merged: Count
    ) -> None:
        self._builder = builder

        # A token is known by its row in one table of all samples' tokens, so that a plain Gather can fetch it.
        rows = self._row_numbers(metric, tokens)
        directions = self._normalised(metric)
        self._targets = part(builder, rows, 1, protected, step=2)
        movers = part(builder, rows, 1, protected + 1, step=2)
        cosines = self._cosines(directions, protected, may_be_empty=isinstance(tokens, str))

        best = builder.ReduceMax(cosines, axes=[2], keepdims=0)
        ranking = f"{cosines}/order"  # of the movers, the best matched first
        builder.TopK(best, length(builder, movers, 1), axis=1, outputs=[f"{cosines}/best", ranking])
        moving = part(builder, ranking, 1, 0, merged)
        staying = part(builder, ranking, 1, merged)
        matches = builder.GatherElements(builder.ArgMax(cosines, axis=2, keepdims=0), moving, axis=1)
        self._moved = builder.GatherElements(movers, moving, axis=1)
        self._partners = builder.GatherElements(self._targets, matches, axis=1)  # the target of each moved token
        protected_rows = part(builder, rows, 1, 0, protected)
        self._untouched = builder.Concat(protected_rows, builder.GatherElements(movers, staying, axis=1), axis=1)

        old_sizes = sizes or to_float(builder, builder.Expand(1, builder.Shape(rows)))
        self._shares, self.sizes = self._shares_and_sizes(builder.Reshape(old_sizes, [-1]))

    def merge(self, name: str, element_type: int) -> str:
        """Merge the tokens of a value `[batch, tokens, width]`. The untouched tokens come first, then the targets."""
        builder = self._builder
        table = builder.Flatten(name, axis=2)
        differences = builder.Sub(builder.Gather(table, self._moved), builder.Gather(table, self._partners))
        targets = builder.Gather(table, self._targets)
        means = builder.Add(targets, builder.MatMul(builder.Cast(self._shares, to=element_type), differences))
        return builder.Concat(builder.Gather(table, self._untouched), means, axis=1)

    def _row_numbers(self, metric: str, tokens: Count) -> str:
        """Return `[batch, tokens]`, counting up from 0."""
        builder = self._builder
        batch = length(builder, metric, 0)
        total = builder.Squeeze(builder.Mul(batch, vector(builder, tokens)), axes=[0])
        return builder.Reshape(builder.Range(0, total, 1), vector(builder, batch, tokens))

    def _normalised(self, metric: str) -> str:
        builder = self._builder
        epsilon = builder.Reciprocal(_float_scalar(builder, _INVERSE_EPSILON))
        norms = builder.Add(builder.ReduceL2(metric, axes=[2]), epsilon)
        return builder.Mul(metric, builder.Reciprocal(norms))

    def _cosines(self, directions: str, protected: int, may_be_empty: bool) -> str:
        """Return `[batch, movers, targets]`, from the tokens as unit vectors."""
        builder = self._builder
        targets = part(builder, directions, 1, protected, step=2)
        movers = part(builder, directions, 1, protected + 1, step=2)
        cosines = builder.MatMul(movers, builder.Transpose(targets, perm=[0, 2, 1]))
        if may_be_empty:  # an input so small that a half is empty still needs a best match
            cosines = builder.Pad(cosines, [0, 0, 0, 0, 1, 1], _float_scalar(builder, _BELOW_ANY_COSINE))
        return cosines

    def _shares_and_sizes(self, row_sizes: str) -> tuple[str, str]:
        """Return each moved token's share in each target's mean, `[batch, targets, moved]`, and the new sizes."""
        builder = self._builder
        targets = builder.Unsqueeze(self._targets, axes=[2])
        is_partner = to_float(builder, builder.Equal(targets, builder.Unsqueeze(self._partners, axes=[1])))
        gains = builder.Mul(is_partner, builder.Unsqueeze(builder.Gather(row_sizes, self._moved), axes=[1]))
        grown = builder.Add(builder.Gather(row_sizes, self._targets), builder.ReduceSum(gains, axes=[2], keepdims=0))
        shares = builder.Div(gains, builder.Unsqueeze(grown, axes=[2]))
        return shares, builder.Concat(builder.Gather(row_sizes, self._untouched), grown, axis=1)


def macs(free: int, merged: int, metric_width: int, value_width: int) -> int:
    """Count one sample's MACs in matching `free` unprotected tokens, and in merging `merged` of them."""
    targets = (free + 1) // 2
    movers = free // 2
    return targets * (movers * metric_width + merged * value_width)
