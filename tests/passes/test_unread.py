"""Computing only the tokens that are read changes no output, and leaves a net that narrows as before."""

import numpy as np
import pytest
from helpers import assert_equivalent, normal, run
from transformer import encoder, traced

from onnx_merge.graph import cost
from onnx_merge.graph.export import export
from onnx_merge.graph.surgery import narrow
from onnx_merge.passes.lossless.unread import drop_unread
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.gradient import Backward

FORMS = ["literal", "computed", "packed", "masked", "sequence_first", "standard", "causal", "multihead", "fused"]
CASES = [(form, "erf", "first") for form in FORMS] + [
    ("computed", "gemm", "first"),
    ("masked", "gemm", "two"),
    ("literal", "erf", "sliced"),
]
CASES += [("computed", "bias_gelu", ending) for ending in ("last", "two", "scaled")]


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_exact_at_any_size(case):
    before = traced(model := encoder(*case, depth=2))
    net, _ = drop_unread(before)
    for batch, tokens in ((1, 1), (3, 8), (2, 21)):
        assert_equivalent(model, export(net).whole(), N=batch, T=tokens)
    after = traced(net)
    assert export(net).params == export(before.net).params
    assert cost.macs(after).whole < (0.85 if case[0] in ("causal", "fused") else 0.77) * cost.macs(before).whole
    assert {(g.name, g.width, bool(g.frozen)) for g in after.groups} == {
        (g.name, g.width, bool(g.frozen)) for g in before.groups
    }
    alive = np.ones(after.unit_count, bool)
    alive[[group.units[0] for group in after.groups if not group.frozen]] = False
    feed = {"x": normal(2, 8, 16)}
    assert run(export(narrow(net, after, alive)).whole(), feed)[0].shape == (2, 5)
    assert case[0] == "masked" or not Backward(Engine(), net, ["y"], ["x0"]).gaps(feed)


@pytest.mark.parametrize("ending", ["mean", "patches", "all"])
def test_tokens_that_are_read_stay(ending):
    assert drop_unread(traced(encoder(ending=ending, depth=1))) is None


def test_nothing_is_left_for_a_second_time():
    net, _ = drop_unread(traced(encoder(depth=1)))
    assert drop_unread(traced(net)) is None
