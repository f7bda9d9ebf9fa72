"""Merging tokens: where it is exact, what it costs, and what it refuses."""

import numpy as np
import pytest
from helpers import assert_equivalent, build, normal, run
from onnx import TensorProto, helper
from transformer import encoder, traced

from onnx_merge.costs import counts as cost
from onnx_merge.graph.core.builder import Builder
from onnx_merge.graph.core.export import export
from onnx_merge.graph.ops.attention import score_bias_index
from onnx_merge.graph.tokens.encoder import find_encoder
from onnx_merge.graph.tokens.matching import Matching
from onnx_merge.graph.units.surgery import narrow
from onnx_merge.passes.lossless.unread import drop_unread
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.gradient import Backward

FORMS = ["literal", "computed", "packed", "unmasked", "sequence_first", "standard", "multihead", "fused"]
CASES = [(form, "erf", "first") for form in FORMS]
CASES += [("computed", "gemm", ending) for ending in ("two", "mean", "patches", "counted")]


def prepared(model, tokens=8):
    structure = traced(model, tokens)
    if shorter := drop_unread(structure):
        structure = traced(shorter[0], tokens)
    return structure, find_encoder(structure)


def twins(batch, tokens):
    """Two kinds of token, in unequal numbers. Each has its like in both halves."""
    return {"x": normal(batch, 2, 16)[:, (np.arange(tokens) < 4).astype(int)]}


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_exact_without_merges_and_for_identical_tokens(case):
    tokens = 8 if case[0] == "literal" else 24
    structure, found = prepared(model := encoder(*case), tokens)
    same, changed = found.apply(structure.net, 0)
    assert not changed
    assert_equivalent(model, export(same).whole())
    level = found.levels[len(found.levels) // 3]
    net, changed = found.apply(structure.net, level)
    assert_equivalent(model, merged := export(net).whole(), feed=twins(3, tokens))
    after = traced(merged, tokens)
    shapes = structure.seen.shape
    assert {name for name, shape in after.seen.shape.items() if shapes.get(name, shape) != shape} <= changed
    shares = found.shares(level)
    left = sum(cost.node_macs(structure.seen, node) * shares.get(key, 1) for key, node in structure.net.nodes.items())
    assert cost.macs(after).whole == pytest.approx(left + found.added(level))
    stops = Backward(Engine(), net, ["y"], ["x0"]).values_without_gradient(twins(2, tokens))
    assert all(name == node.input(score_bias_index(node)) for name, node in stops.items())  # which holds the sizes


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_any_size_and_batch_after_narrowing(dtype):
    structure, found = prepared(encoder(dtype=dtype), 24)
    alive = np.ones(structure.unit_count, bool)
    alive[[group.units[0] for group in structure.groups if not group.frozen]] = False
    merged = export(found.apply(narrow(structure.net, structure, alive), found.levels[-1])[0]).whole()
    for tokens in (0, 1, 2, 3, 24, 41):
        x = normal(3, tokens, 16).astype(dtype)
        apart = np.concatenate([run(merged, {"x": sample[None]})[0] for sample in x])
        assert np.isfinite(apart).all()
        np.testing.assert_allclose(run(merged, {"x": x})[0], apart, atol=50 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"attention": "causal"}, "is causal"),
        ({"attention": "masked"}, "a mask or a term for each position"),
        ({"ending": "all"}, "has a value for each token"),
        ({"ending": "last"}, "depends on their positions"),
        ({"depth": 1}, "only one query"),
    ],
)
def test_refusals(settings, reason):
    assert reason in prepared(encoder(**settings))[1]


def test_no_attention():
    assert find_encoder(traced(build("(float[N,T,16] x) => (float[N,T,5] y)", "y = MatMul(x, w)", w=(16, 5)))) is None


def test_a_layer_that_was_split_in_two():
    structure, found = prepared(model := encoder(), 24)
    net = structure.net.copy()
    for name in ("u_0", "q_1"):
        node = net.source(name)
        identity = net.add_constant("identity", np.eye(16, dtype=np.float32))
        net.rewire(node.key, 0, half := net.add_node("MatMul", [node.inputs[0], identity], name))
    merged, changed = found.apply(net, found.levels[3])
    assert_equivalent(model, export(merged).whole(), feed=twins(2, 24))
    assert half in changed


def test_levels_are_close_and_the_levels_of_stored_plans_keep_their_counts():
    _, found = prepared(encoder(depth=6), 128)
    savings = [found.saving(level) for level in found.levels]
    assert savings == sorted(set(savings))
    assert np.diff(savings).max() < 0.05 * savings[-1]
    assert 5 in found.all_levels
    assert found.counts(5) == [129, 121, 114, 107, 101, 95]


def merged_once(tokens, sizes):
    """Merge one of some tokens `[tokens, width]`, and return the tokens and their sizes."""
    builder = Builder(17, "step")
    matching = Matching(builder, "x", "sizes", 0, len(tokens), 1)
    outputs = [matching.merge("x", TensorProto.FLOAT), matching.sizes("x", TensorProto.FLOAT)]
    graph = helper.make_graph(
        builder.constant_nodes() + builder.nodes,
        "step",
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("x", "sizes")],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    return [value[0] for value in run(model, {"x": np.float32([tokens]), "sizes": np.float32([sizes])})]


def test_light_tokens_merge_before_heavy_ones_that_are_a_little_more_alike():
    tokens = [[1, 0, 0], [1, 0.2, 0], [0, 0, 1], [0, 0.3, 1]]
    assert merged_once(tokens, [1, 1, 1, 1])[0][0].tolist() == pytest.approx(tokens[3])
    assert merged_once(tokens, [9, 9, 1, 1])[0][0].tolist() == pytest.approx(tokens[1])


def test_a_merged_token_keeps_its_length_and_counts_for_less_if_its_parts_disagree():
    (token,), (size,) = merged_once([[3, 0], [0, 3]], [4, 4])
    assert np.linalg.norm(token) == pytest.approx(3)
    assert size == pytest.approx(4)
    (token,), (size,) = merged_once([[3, 0], [-3, 0]], [4, 4])
    assert (token.tolist(), size) == ([0, 0], 1)
