"""Models that onnxruntime runs, in forms that few exporters write; and the figures reported for them."""

import numpy as np
import onnx
import pytest
from helpers import assert_equivalent, assert_lossless, build, conv, dense, normal, plant, removed, weights
from onnx import helper, numpy_helper

from onnx_merge import ModelError, compress, inspect
from onnx_merge.graph.units import growth

BFLOAT16 = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)
MLP = "h = Gemm<transB=1>(x, w1, b1) a = Tanh(h) y = Gemm<transB=1>(a, w2)"


def after(start, **extra):
    """An MLP whose input x is computed from u."""
    shapes = {"w1": (8, 6), "b1": (8,), "w2": (3, 8)}
    return plant(build("(float[N,6] u) => (float[N,3] y)", f"{start} {MLP}", **shapes | extra), "w1", "b1")


@pytest.mark.parametrize(
    "start",
    ["k = Cast<to=16>(u) x = Cast<to=1>(k)", "k = QuantizeLinear<output_dtype=22>(u, s) x = DequantizeLinear(k, s)"],
)
def test_values_of_types_that_numpy_lacks(start):
    assert_lossless(after(start, opset=21, ir=10, s=0.4), {"w1": 2})


def test_a_random_op_stays_unseeded():
    result = compress(after("p = MatMul(u, w0) n = RandomNormalLike(p) x = Add(p, n)", w0=(6, 6)))
    assert removed(result.report) == {"w1": 2}
    assert not any(node.attribute for node in result.model.graph.node if node.op_type == "RandomNormalLike")


def test_a_sparse_weight():
    model = after("x = MatMul(u, s)")
    values = numpy_helper.from_array(normal(8), "s")
    places = numpy_helper.from_array(np.arange(0, 36, 5))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [6, 6]))
    result = compress(model)
    assert removed(result.report) == {"w1": 2}
    assert result.model.graph.sparse_initializer == model.graph.sparse_initializer


@pytest.mark.parametrize(("activation", "values"), [("Clip", [0.0, 6.0]), ("HardSwish", [0.16666667, 0.5])])
@pytest.mark.parametrize("kind", ["float", "float16"])
def test_fused_activations(activation, values, kind):
    body = f'a = com.microsoft.FusedConv<activation="{activation}", activation_params={values}>(x, w1, b1)'
    shapes = {"w1": (8, 3, 1, 1), "b1": (8,), "w2": (2, 8, 1, 1), "dtype": np.float16 if "16" in kind else np.float32}
    model = build(f"({kind}[N,3,4,4] x) => ({kind}[N,2,4,4] y)", f"{body} y = Conv(a, w2)", **shapes)
    assert_lossless(plant(model, "w1", "b1"), {"w1": 2}, 1e-2)


def test_bfloat16_weights_stay_small():
    first = normal(64, 96)
    second = normal(32, 64)
    first[[1, 4]] = 0
    stored = {"c1": first.astype(BFLOAT16), "c2": second.astype(BFLOAT16), "b1": (64,)}
    model = build("(float[N,96] x) => (float[N,32] y)", f"w1 = Cast<to=1>(c1) w2 = Cast<to=1>(c2) {MLP}", **stored)
    assert assert_lossless(model, {"w1": 2}).ByteSize() < model.ByteSize()
    for method in ("auto", "m-av"):
        assert compress(model, retention=0.9, method=method, max_error=np.inf).model.ByteSize() < model.ByteSize()


def test_a_hugging_face_cache(tmp_path):
    model = plant(conv(), "w1", "b1")
    for folder in ("blobs", "snapshot", "elsewhere"):
        (tmp_path / folder).mkdir()
    onnx.save(plant(conv(), "w1", "b1"), tmp_path / "m", save_as_external_data=True, location="d", size_threshold=0)
    for name in "md":
        (tmp_path / "snapshot" / name).symlink_to((tmp_path / name).rename(tmp_path / "blobs" / f"{name}0"))
    assert_equivalent(model, compress(tmp_path / "snapshot/m").model)
    (tmp_path / "snapshot/d").unlink()
    (tmp_path / "snapshot/d").symlink_to((tmp_path / "blobs/d0").rename(tmp_path / "elsewhere/d0"))
    with pytest.raises(ModelError, match="outside the model's folder"):
        compress(tmp_path / "snapshot/m")


def repeated():
    """Two layers read slices of one tensor, and only one of them can narrow."""
    body = """u, v = Split<axis=1>(w1, sizes) h = MatMul(x, u) a = Tanh(h) k = MatMul(x, v) b = Softmax(k)
        c = MatMul(a, w2) d = MatMul(b, w3) y = Add(c, d) """
    private = "p = MatMul(x, w4) q = Relu(p) z = MatMul(q, w5)"
    shapes = {"w1": (8, 64), "sizes": [32, 32], "w2": (32, 2), "w3": (32, 2), "w4": (8, 32), "w5": (32, 2)}
    return build("(float[N,8] x) => (float[N,2] y, float[N,2] z)", body + private, **shapes)


def test_a_target_leaves_alone_what_it_would_copy():
    result = compress(repeated(), retention=0.7, max_error=np.inf)
    assert removed(result.report) == {"w4": 10}
    assert "copy a shared weight" in result.report.groups[0].left_alone
    assert weights(result.model)["w1"].shape == (8, 64)


def test_a_larger_result_is_not_written(monkeypatch):
    monkeypatch.setattr(growth, "sharing", lambda *_: {})
    with pytest.raises(ModelError, match="grew the model from"):
        compress(repeated(), layer={"u": 0.7}, max_error=np.inf)


@pytest.mark.parametrize(
    ("body", "rank", "shapes", "expected"),
    [
        ("y = LSTM<hidden_size=6>(x, w, r)", 4, {"w": (1, 24, 8), "r": (1, 24, 6)}, 10 * 24 * 14),
        ('"", y = GRU<hidden_size=6>(x, w, r)', 3, {"w": (1, 18, 8), "r": (1, 18, 6)}, 10 * 18 * 14),
        (
            'y = RNN<hidden_size=6, direction="bidirectional">(x, w, r)',
            4,
            {"w": (2, 6, 8), "r": (2, 6, 6)},
            20 * 6 * 14,
        ),
        ("y = com.microsoft.FusedMatMul<transA=1>(x, w)", 3, {"w": (10, 3)}, 8 * 10 * 3),
        ("y = com.microsoft.Attention<num_heads=2>(x, w, b)", 3, {"w": (8, 24), "b": (24,)}, 10 * 8 * 24 + 1600),
        ("y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x)", 3, {}, 1600),
        ("y = Attention<q_num_heads=2, kv_num_heads=2>(x, k, k)", 3, {"k": (1, 5, 8)}, 800),
    ],
)
def test_macs(body, rank, shapes, expected):
    model = build(f"(float[1,10,8] x) => (float[{','.join('?' * rank)}] y)", body, opset=23, ir=11, **shapes)
    assert inspect(model).before.macs == expected


def test_a_local_function_is_not_the_fused_op_of_its_name():
    model = plant(dense(), "w1", "b1")
    model.graph.node[-1].output[0] = "u"
    model.graph.node.append(helper.make_node("Attention", ["u"], ["y"], domain="local"))
    model.opset_import.add(domain="local", version=1)
    header = '<domain: "local", opset_import: ["": 18]>'
    model.functions.append(onnx.parser.parse_function(header + "Attention (p) => (q) { q = Neg(p) }"))
    assert_lossless(model, {"w1": 2})
