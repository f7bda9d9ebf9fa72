"""Models as onnxruntime, its transformer optimiser and onnxruntime-genai save them."""

import numpy as np
import pytest
from helpers import assert_frozen, assert_lossless, build, change, dense, normal, plant, random_feed, removed, run

from onnx_merge import compress
from onnx_merge.errors import ModelError
from onnx_merge.graph.core.parts import Parts
from onnx_merge.io.validate import check_result

MS = "com.microsoft."


def normalised(op, opset):
    body = f"n = {op}(x, s) h = Gemm<transB=1>(n, w1, b1) a = Relu(h) y = MatMul(a, w2)"
    return build("(float[N,5] x) => (float[N,3] y)", body, opset, s=(5,), w1=(8, 5), b1=(8,), w2=(8, 3))


@pytest.mark.parametrize("op", ["LayerNormalization", "SimplifiedLayerNormalization", MS + "BiasGelu"])
def test_what_only_the_checker_rejects_passes_through(op):
    model = plant(normalised(op, 14), "w1", "b1")
    model.graph.output[0].type.tensor_type.ClearField("shape")
    del model.opset_import[1:]
    result = compress(model)
    feed = random_feed(model)
    assert removed(result.report) == {"w1": 2}
    assert result.model.graph.node[0] == model.graph.node[0]
    assert result.model.opset_import == model.opset_import
    np.testing.assert_allclose(run(result.model, feed), run(model, feed), atol=1e-5)


def test_an_op_that_onnxruntime_lacks_is_refused():
    with pytest.raises(ModelError, match="RMSNormalization"):
        compress(normalised("RMSNormalization", 14))


def test_a_result_may_add_no_fault():
    early = normalised("LayerNormalization", 14)
    check_result(early.SerializeToString(), Parts(early, {}))
    with pytest.raises(ModelError, match="fails the ONNX checker"):
        check_result(early.SerializeToString(), Parts(dense(), {}))


def test_layers_around_fused_norms():
    body = f"""e, m = {MS}EmbedLayerNormalization(ids, , words, places, , s, b)
        h = MatMul(e, w1) a = {MS}BiasGelu(h, b1) d = MatMul(a, w2)
        n = {MS}SkipLayerNormalization(d, e, s, b) y = MatMul(n, w3)"""
    shapes = {"words": (7, 6), "places": (9, 6), "s": (6,), "b": (6,), "w1": (6, 8), "b1": (8,), "w2": (8, 6)}
    model = plant(build("(int32[N,4] ids) => (float[N,4,3] y)", body, w3=(6, 3), **shapes), "w1", "b1", axis=1)
    assert_lossless(model, {"w1": 2})
    assert_frozen(model, "w2", "normalises across its units")


def grouped(operands, outputs="", **extra):
    attention = f"{MS}GroupQueryAttention<num_heads=4,kv_num_heads=2,do_rotary=1>"
    body = f"{operands[0]} a, pk, pv = {attention}({operands[1]}, , , n, t, c, s, , bias, sinks) y = MatMul(a, wo)"
    constants = {"n": np.int32([2]), "t": np.int32(3), "c": normal(4, 8), "s": normal(4, 8, seed=1), "wo": (64, 5)}
    model = build(
        f"(float[1,3,5] x) => (float[1,3,5] y{outputs})", body, bias=(1, 4, 3, 3), sinks=(4,), **constants | extra
    )
    return change(model, "wo", np.s_[:32], 0)


APART = ("q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)", "q, k, v")
WEIGHTS = {"wq": (5, 64), "wk": (5, 32), "wv": (5, 32)}


def test_grouped_query_attention_loses_a_shared_head():
    assert_lossless(grouped(APART, **WEIGHTS), {"wq": 1})
    assert_lossless(grouped(("q = MatMul(x, wq)", "q, , "), wq=(5, 128)), {"wq": 1})


def test_grouped_query_attention_keeps_the_heads_of_its_cache():
    assert_frozen(grouped(APART, ", float[1,2,3,16] pk", **WEIGHTS), "wq", "key/value cache")
