"""Group normalisation, means across units, and conditions such as a time embedding."""

import numpy as np
import pytest
from helpers import assert_frozen, assert_lossless, build, change, conv, dense, normal, relative_error

from onnx_merge import TargetError, compress

DECOMPOSED = """g = Reshape(r, grouped) n = InstanceNormalization(g, ones, zeros) s = Shape(r) b = Reshape(n, s)
    a = Mul(b, gain)"""


def group_norm(form, groups):
    """Build a CNN with a group normalisation, whose `form` is "decomposed" or the opset of the single op."""
    if form == "decomposed":
        constants = {"ones": np.ones(groups, np.float32), "zeros": np.zeros(groups, np.float32), "gain": (8, 1, 1)}
        return conv(DECOMPOSED, grouped=[0, groups, -1], **constants)
    count = (8 if form == 21 else groups,)
    return conv(
        f"a = GroupNormalization<num_groups={groups}>(r, gain, shift)", opset=form, ir=10, gain=count, shift=count
    )


@pytest.mark.parametrize("form", ["decomposed", 21])
def test_an_unread_group_goes_and_a_lone_unread_channel_still_counts(form):
    assert_lossless(change(group_norm(form, 4), "w2", np.s_[:, [2, 3, 6]], 0), {"w1": 1})


RESPONSE = """r = Tanh(h) size = Abs(r) mean = ReduceMean(size, last) share = Div(size, mean) a = Mul(r, share)"""
ACROSS = {
    "one group": lambda: group_norm(21, 1),
    "one group, decomposed": lambda: group_norm("decomposed", 1),
    "response": lambda: dense(RESPONSE, last=[-1]),
    "layer": lambda: dense("n = LayerNormalization(h, gain, shift) a = Tanh(n)", gain=(8,), shift=(8,)),
}


@pytest.mark.parametrize("form", ACROSS)
def test_units_in_a_mean_go_only_with_a_refit(form):
    model = change(ACROSS[form](), "w2", np.s_[:, [2, 5]], 0)
    assert_frozen(model, "w1", "across its units")
    x = normal(300, 3, 8, 8) if "group" in form else normal(3000, 5)
    result = compress(model, retention=0.75, data=x, max_error=np.inf)
    assert result.report.groups[0].width_after == 6
    assert relative_error(model, result.model, {"x": normal(50, *x.shape[1:], seed=1)}) < 0.3
    with pytest.raises(TargetError, match="across its units"):
        compress(model, retention=0.75, method="l2")


@pytest.mark.parametrize(("other", "residual"), [("time", False), ("x", True)])
def test_a_condition_makes_no_residual_stream(other, residual):
    body = f"h = MatMul(x, w1) t = MatMul({other}, w2) s = Add(h, t) a = Relu(s) m = MatMul(a, w3) y = Add(m, time)"
    model = build("(float[N,4] x, float[N,4] time) => (float[N,4] y)", body, w1=(4, 8), w2=(4, 8), w3=(8, 4))
    assert compress(model).report.groups[0].residual == residual
