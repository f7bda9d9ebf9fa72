"""Dense layers, as exporters write them."""

import numpy as np
import onnx
import pytest
from helpers import assert_equivalent, assert_frozen, assert_lossless, build, change, dense, normal, plant, weights

from onnx_merge import compress

ACTIVATIONS = [
    *(
        f"a = {op}(h)"
        for op in ["Relu", "Sigmoid", "Tanh", "Elu", "Selu", "Softplus", "HardSwish", "Mish", "LeakyRelu"]
    ),
    "a = com.microsoft.Gelu(h)",
    "s = Sigmoid(h) a = Mul(h, s)",
    "d = Div(h, c) e = Erf(d) p = Add(e, c) m = Mul(h, p) a = Mul(m, c)",
    "g = Greater(h, c) e = Exp(h) a = Where(g, h, e)",
    "r = Relu(h) a, mask = Dropout(r)",
    "a = Clip(h, , c)",
    "d = Cast<to=11>(h) r = Tanh(d) a = Cast<to=1>(r)",
    "u = Unsqueeze(h, one) t = Transpose<perm=[0,2,1]>(u) r = Relu(t) a = Squeeze(r, two)",
]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_any_activation(activation):
    model = plant(dense(activation, c=1.4, one=[1], two=[2]), "w1", "b1")
    assert_lossless(change(model, "w2", np.s_[:, 5], 0), {"w1": 3})


@pytest.mark.parametrize(("trans_a", "trans_b"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("bias", [None, (), (1,), (3,), (1, 3), (4, 3), (4, 1)])
def test_gemm_attributes_and_bias_shapes(trans_a, trans_b, bias):
    flip = "Transpose" if trans_a else "Identity"
    body = f"""h = Gemm<alpha=0.5, beta=2.0>(x, w1, b1) r = Sigmoid(h) a = {flip}(r)
        y = Gemm<alpha=1.5, beta=0.25, transA={trans_a}, transB={trans_b}>(a, w2{"" if bias is None else ", b2"})"""
    w2 = (3, 8) if trans_b else (8, 3)
    b2 = normal(*bias or ())
    model = build("(float[4,5] x) => (float[4,3] y)", body, w1=(5, 8), b1=(8,), w2=w2, b2=b2)
    assert_lossless(plant(model, "w1", "b1", axis=1), {"w1": 2})


def test_a_bias_that_differs_by_row_is_no_constant():
    model = change(dense(batch="4", b1=(4, 8)), "w1", 0, 0)
    assert_lossless(change(model, "w2", np.s_[:, 5], 0), {"w1": 1})


@pytest.mark.parametrize("lead", ["", "N,", "N,T,", "2,N,T,"])
@pytest.mark.parametrize("add", ["Add(m, b1)", "Add(b1, m)", "Identity(m)"])
def test_matmul_at_any_rank(lead, add):
    body = f"m = MatMul(x, w1) h = {add} a = Sigmoid(h) y = MatMul(a, w2)"
    model = build(f"(float[{lead}5] x) => (float[{lead}3] y)", body, w1=(5, 8), b1=(8,), w2=(8, 3))
    assert_lossless(plant(model, "w1", "b1", axis=1), {"w1": 2})


def test_weight_as_the_first_operand():
    body = "m = MatMul(w1, x) h = Add(m, b1) a = Tanh(h) y = Gemm(w2, a)"
    model = build("(float[5,N] x) => (float[3,N] y)", body, w1=(8, 5), b1=(8, 1), w2=(3, 8))
    assert_lossless(plant(model, "w1", "b1"), {"w1": 2})


@pytest.mark.parametrize(
    ("source", "stored"),
    [
        ("Identity(v)", lambda w: w),
        ("Transpose(v)", lambda w: w.T),
        ("Reshape(v, shape)", lambda w: w.ravel()),
        ("Cast<to=1>(v)", lambda w: w.astype(np.float16)),
    ],
)
def test_weight_behind_another_op(source, stored):
    w1 = weights(plant(dense(), "w1"))["w1"]
    body = f"w1 = {source} h = Gemm<transB=1>(x, w1) a = Sigmoid(h) y = Gemm(a, w2)"
    model = build("(float[N,5] x) => (float[N,3] y)", body, v=stored(w1), shape=[8, 5], w2=(8, 3))
    found = weights(assert_lossless(model, {"w1": 2}))
    assert "v" not in found
    assert [w.dtype for w in found.values() if w.shape == (6, 5)] == [stored(w1).dtype]


def test_weights_in_constant_nodes():
    model = plant(dense(), "w1", "b1")
    for tensor in model.graph.initializer:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    model.graph.ClearField("initializer")
    assert_lossless(model, {"w1": 2})


@pytest.mark.parametrize(("opset", "ir"), [(7, 3), (9, 4), (13, 7), (21, 10)])
@pytest.mark.parametrize("batch", ["1", "N"])
def test_opsets_and_batches(opset, ir, batch):
    result = assert_lossless(plant(dense(batch=batch, opset=opset, ir=ir), "w1", "b1"), {"w1": 2})
    assert (result.ir_version, result.opset_import[0].version) == (ir, opset)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 5e-3), (np.float64, 1e-12)])
def test_float_types(dtype, tolerance):
    model = plant(dense(dtype=dtype), "w1", "b1")
    assert {w.dtype for w in weights(assert_lossless(model, {"w1": 2}, tolerance)).values()} == {np.dtype(dtype)}
    assert compress(model, retention=0.5, data=normal(200, 5), max_error=np.inf).report.error < 0.5


@pytest.mark.parametrize("order", ["n = NORM(h, g, b, m, v) a = Relu(n)", "r = Relu(h) a = NORM(r, g, b, m, v)"])
def test_batch_normalization(order):
    model = dense(order.replace("NORM", "BatchNormalization"), g=(8,), b=(8,), m=(8,), v=np.abs(normal(8)) + 0.1)
    plant(model, "w1", "b1", "g", "b", "m", "v")
    change(model, "g", 7, 0)
    change(model, "w1", 5, lambda w: w[4])  # equal rows under different statistics are no duplicates
    assert_lossless(model, {"w1": 3})


@pytest.mark.parametrize(
    ("op", "factor", "gone"), [("Relu", 3, 1), ("LeakyRelu", 0.3, 1), ("Relu", -2, 0), ("Tanh", 2, 0)]
)
def test_multiples_merge_only_under_a_rectifier(op, factor, gone):
    model = dense(f"a = {op}(h)")
    for name in ("w1", "b1"):
        change(model, name, 1, lambda w: factor * w[0])
    assert_lossless(model, {"w1": 1} if gone else {})


def test_nearly_equal_units_and_silent_units_stay():
    model = change(change(dense(), "w1", 1, lambda w: w[0] + [1e-4, 0, 0, 0, 0]), "b1", 1, lambda b: b[0])
    assert_lossless(change(model, "b1", 4, -1e4), {})


def chain():
    body = "h = Gemm(x, w1, b1) a = Sigmoid(h) i = Gemm(a, w2, b2) b = Sigmoid(i) y = Gemm(b, w3)"
    return build("(float[N,5] x) => (float[N,3] y)", body, w1=(5, 4), b1=(4,), w2=(4, 4), b2=(4,), w3=(4, 3))


def test_constants_cascade_forward():
    model = change(change(chain(), "w1", np.s_[:, 0], 0), "w2", np.s_[1:, 2], 0)
    assert_lossless(model, {"w1": 1, "w2": 1})


def test_unused_units_cascade_backward():
    model = change(change(chain(), "w3", 0, 0), "w2", np.s_[3, 1:], 0)
    assert_lossless(model, {"w1": 1, "w2": 1})


def test_a_layer_keeps_one_unit():
    assert_lossless(change(chain(), "w1", np.s_[:], 0), {"w1": 3, "w2": 3})


def test_several_inputs_and_heads():
    body = """p = Gemm(x, w1, b1) q = Gemm(z, w0) c = Concat<axis=1>(p, z, q) a = Relu(c)
        y = Gemm(a, w2) v = Gemm(a, w3)"""
    signature = "(float[N,5] x, float[N,2] z) => (float[N,3] y, float[N,1] v)"
    model = plant(build(signature, body, w1=(5, 8), b1=(8,), w0=(2, 4), w2=(14, 3), w3=(14, 1)), "w1", "b1", axis=1)
    change(change(model, "w2", np.s_[11:13], 0), "w3", 12, 0)  # only the second is unused by both heads
    assert_lossless(model, {"w1": 2, "w0": 1})


def test_zipmap_outputs():
    body = """h = Gemm(x, w1, b1) a = Relu(h) s = Gemm(a, w2) p = Softmax(s)
        label = ArgMax<axis=1, keepdims=0>(p) y = ai.onnx.ml.ZipMap<classlabels_int64s=[0,1,2]>(p)"""
    model = build(
        "(float[N,5] x) => (int64[N] label, seq(map(int64, float)) y)", body, w1=(5, 16), b1=(16,), w2=(16, 3)
    )
    model.graph.output[1].type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    assert_lossless(plant(model, "w1", "b1", axis=1), {"w1": 2})
    report = compress(model, retention=0.6, data=normal(400, 5)).report
    assert list(report.output_errors) == ["s"]
    assert report.agreement > 0.8


def test_gemm_with_a_computed_addend():
    body = "h = Gemm(x, w1, b1) a = Relu(h) y = Gemm(a, w2, x)"
    model = build("(float[N,5] x) => (float[N,5] y)", body, w1=(5, 8), b1=(8,), w2=(8, 5))
    assert_lossless(plant(model, "w1", "b1", axis=1), {"w1": 2})


@pytest.mark.parametrize(
    ("activation", "reason"),
    [
        ("a = Softmax(h)", "mixes"),
        ("a = LayerNormalization(h, b1)", "normalises"),
        ("a = CumSum(h, one)", "no rule"),
        ("m = ReduceMax(h, ones) a = Sub(h, m)", "reduces"),
        ("a = Gather<axis=1>(h, order)", "picks"),
        ("q = QuantizeLinear(h, c) a = DequantizeLinear(q, c)", "merge first and quantise after"),
        (
            """a = If(yes)<then_branch = t () => (float[N,8] p) { p = Relu(h) },
            else_branch = e () => (float[N,8] q) { q = Tanh(h) }>""",
            "subgraph",
        ),
    ],
)
def test_what_mixes_units_freezes_them(activation, reason):
    model = dense(activation, one=np.int64(1), ones=[1], order=[7, 6, 5, 4, 3, 2, 1, 0], c=0.1, yes=np.array(True))
    assert_frozen(plant(model, "w1", "b1"), "w1", reason)


def test_sparsity_zeroes_the_smallest_share_of_all_weights():
    model = dense(width=32)
    result = compress(model, sparsity=0.75, max_error=np.inf, data=normal(50, 5))
    stored = weights(model)
    threshold = np.sort(np.abs(np.append(stored["w1"], stored["w2"])))[round(0.75 * 256) - 1]
    for name in ("w1", "w2"):
        change(model, name, np.abs(stored[name]) <= threshold, 0)
    assert_equivalent(model, result.model)
    assert result.report.groups[0].width_after < 32
    assert not result.report.lossless
