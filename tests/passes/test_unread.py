"""Computing only the tokens that are read changes no output, and leaves a net that narrows as before."""

import numpy as np
import pytest
from helpers import assert_equivalent, build, normal, run
from transformer import encoder, traced

from onnx_merge import compress
from onnx_merge.costs import counts
from onnx_merge.graph.core.export import export
from onnx_merge.graph.units.surgery import narrow
from onnx_merge.io.load import load
from onnx_merge.options import Options
from onnx_merge.passes.lossless.unread import drop_unread
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.gradient import Backward
from onnx_merge.tracing import analyse

FORMS = ["literal", "computed", "packed", "masked", "sequence_first", "standard", "causal", "multihead", "fused"]
# The form of the attention, that of the activation, and which tokens the ending reads.
CASES = [
    *((form, "erf", "first") for form in FORMS),
    ("computed", "gemm", "first"),
    ("masked", "gemm", "two"),
    ("literal", "erf", "sliced"),
    *(("computed", "bias_gelu", ending) for ending in ("last", "two", "scaled")),
]


def group_summary(structure):
    return {(group.name, group.width, bool(group.frozen)) for group in structure.groups}


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_exact_at_any_size(case):
    form = case[0]
    model = encoder(*case, depth=2)
    before = traced(model)
    net, _ = drop_unread(before)
    for batch, tokens in ((1, 1), (3, 8), (2, 21)):
        assert_equivalent(model, export(net).whole(), N=batch, T=tokens)

    after = traced(net)
    assert export(net).params == export(before.net).params
    most_macs = 0.85 if form in ("causal", "fused") else 0.77
    assert counts.macs(after).whole < most_macs * counts.macs(before).whole
    assert group_summary(after) == group_summary(before)

    # The result can still be narrowed and trained.
    alive = np.ones(after.unit_count, bool)
    alive[[group.units[0] for group in after.groups if not group.frozen]] = False
    feed = {"x": normal(2, 8, 16)}
    narrowed = export(narrow(net, after, alive)).whole()
    assert run(narrowed, feed)[0].shape == (2, 5)
    if form != "masked":
        assert not Backward(Engine(), net, ["y"], ["x0"]).values_without_gradient(feed)


@pytest.mark.parametrize("ending", ["mean", "patches", "all"])
def test_tokens_that_are_read_stay(ending):
    assert drop_unread(traced(encoder(ending=ending, depth=1))) is None


def test_nothing_is_left_for_a_second_time():
    net, _ = drop_unread(traced(encoder(depth=1)))
    assert drop_unread(traced(net)) is None


def trimmed(signature, body, **constants):
    """A model, and the result of a lossless run that has trimmed its tokens."""
    model = build(signature, body, w=(6, 6), **constants)
    result = compress(model, threads=1)
    assert [action.move for action in result.report.moves] == ["tokens"]
    return model, result.model


@pytest.mark.parametrize("length", ["T", "12"])
def test_a_shape_that_is_an_output_keeps_the_whole_length(length):
    body = "h = MatMul(x, w) dims = Shape(h) batch = Gather(dims, zero) y = Gather<axis=1>(h, zero)"
    signature = f"(float[N,{length},6] x) => (float[N,6] y, int64[3] dims, int64 batch)"
    assert_equivalent(*trimmed(signature, body, zero=np.array(0)), T=9)


@pytest.mark.parametrize("lengths", [(9, 1), (1, 9), (7, 7)])
@pytest.mark.parametrize("token", [0, 2, -2])
def test_tokens_that_are_broadcast(token, lengths):
    body = "a = MatMul(x, w) b = MatMul(z, w) s = Add(a, b) y = Gather<axis=1>(s, at) all = Shape(s) own = Shape(b)"
    signature = "(float[N,T,6] x, float[N,T,6] z) => (float[N,6] y, int64[3] all, int64[3] own)"
    feed = {"x": normal(2, lengths[0], 6), "z": normal(2, lengths[1], 6, seed=1)}
    assert_equivalent(*trimmed(signature, body, at=np.array(token)), feed=feed)


def test_two_towers_whose_axes_share_a_name():
    tower = "m{0} = Mul(x{0}, mask{0}) h{0} = MatMul(m{0}, w) dims{0} = Shape(h{0}) y{0} = Gather<axis=1>(h{0}, at{0})"
    inputs = ", ".join(f"float[N,T,6] x{side}, float[N,T,1] mask{side}" for side in "ab")
    signature = f"({inputs}) => (float[N,6] ya, float[N,6] yb, int64[3] dimsa, int64[3] dimsb)"
    model = build(signature, tower.format("a") + " " + tower.format("b"), w=(6, 6), ata=np.array(0), atb=np.array(4))
    feed = {"xa": normal(2, 3, 6), "maska": normal(2, 3, 1), "xb": normal(3, 11, 6), "maskb": normal(3, 11, 1)}
    assert_equivalent(model, compress(model, threads=1).model, feed=feed)


@pytest.mark.parametrize(("joined", "is_fixed"), [("Identity(x)", False), ("Add(x, z)", True)])
def test_axes_of_one_name_are_equal_only_where_the_model_needs_that(joined, is_fixed):
    """The Reshape takes its rows from z. If z may be of another length than x, the width of its result varies."""
    body = f"s = {joined} rows = Shape<end=2>(z) shape = Concat<axis=0>(rows, rest) y = Reshape(s, shape)"
    model = build("(float[1,T,6] x, float[1,T,6] z) => (float[1,T,?] y)", body, rest=[-1])
    structure = analyse(load(model).net, Engine(), Options()).structure
    assert (2 not in structure.seen.dynamic["y"]) == is_fixed
