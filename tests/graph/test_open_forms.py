"""Forms that onnxruntime runs though they state little: bodies without shapes or types, and fused activations."""

import numpy as np
import pytest
from helpers import assert_lossless, build, change, plant

LAYERS = "u = MatMul(t, w1) r = Tanh(u) q = MatMul(r, w2)"
STEP = f"step(TYPE p, TYPE e) => (TYPE q, TYPE o) {{ t = Add(p, e) {LAYERS} o = Neg(q) }}"
SCAN = f"Scan<num_scan_inputs=1, body={STEP}>"
BODIES = {
    "scan": f"y, all = {SCAN}(x, z)",
    "scan of computed values": f"k = Shape(z) c = Reshape(z, k) a = Neg(x) y, all = {SCAN}(a, c)",
    "scan in a branch": f"""m = ReduceSum<keepdims=0>(x) c = Greater(m, zero) y = If<
        then_branch=yes() => (TYPE s) {{ s, all = {SCAN}(x, z) }}, else_branch=no() => (TYPE n) {{ n = Neg(x) }}>(c)""",
    "loop": f"""y = Loop<body=step(int64 i, bool go, TYPE t) => (on, TYPE q) {{
        on = Identity(go) {LAYERS} }}>(three, "", x)""",
}


@pytest.mark.parametrize("declared", ["float[]", ""])
@pytest.mark.parametrize("form", BODIES)
def test_bodies_without_shapes(form, declared):
    signature = "(float[N,4] x, float[3,N,4] z) => (float[N,4] y)"
    model = build(signature, BODIES[form].replace("TYPE", declared), w1=(4, 6), w2=(6, 4), zero=0.0, three=np.array(3))
    change(model, "w1", np.s_[:, 1], 0)
    assert_lossless(model, {"w1": 1}, options={"threads": 1})


GEMM_ACTIVATIONS = ["ScaledTanh", "ParametricSoftplus", "Celu", "ThresholdedRelu", "Selu", "Elu", "Softsign"]


@pytest.mark.parametrize("opset", [9, 18])
@pytest.mark.parametrize("activation", GEMM_ACTIVATIONS)
def test_fused_gemm(activation, opset):
    """Each ignores the parameters that it does not take."""
    settings = f'activation="{activation}", activation_alpha=0.4, activation_beta=1.7, activation_gamma=1.2'
    body = f"h = com.microsoft.FusedGemm<transB=1, {settings}>(x, w1, b1) y = MatMul(h, w2)"
    model = build("(float[N,5] x) => (float[N,3] y)", body, opset, w1=(8, 5), b1=(8,), w2=(8, 3))
    result = assert_lossless(plant(model, "w1", "b1"), {"w1": 2}, options={"threads": 1})
    assert result.graph.node[0].op_type == "FusedGemm"


@pytest.mark.parametrize("activation", ["Relu", "Clip", "HardSigmoid"])
def test_fused_conv(activation):
    settings = f'activation="{activation}", activation_params=[0.3, 0.6]'
    body = f"h = com.microsoft.FusedConv<{settings}>(x, w1, b1) y = Conv(h, w2)"
    model = build("(float[N,3,4] x) => (float[N,2,4] y)", body, w1=(8, 3, 1), b1=(8,), w2=(2, 8, 1))
    assert_lossless(plant(model, "w1", "b1"), {"w1": 2}, options={"threads": 1})
