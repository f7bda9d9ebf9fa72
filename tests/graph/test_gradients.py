"""Every gradient rule against finite differences of onnxruntime's forward pass of the original model."""

# ruff: noqa: SIM905

import numpy as np
import onnx
import pytest
from gradient_cases import CASES, MS, f32
from helpers import build, normal
from onnx import helper, numpy_helper

from onnx_merge.arrays import Lazy
from onnx_merge.graph.core.net import Net
from onnx_merge.graph.ops import OPS, weighted
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.gradient import Backward


def prepared(body, opset, operands, float_type="float"):
    """Build the model for a case. Return it with the values of its inputs, at which gradients are taken."""
    roots = {}
    constants = {}
    for seed, (name, value) in enumerate(operands.items()):
        if isinstance(value, tuple):
            value = normal(*value, seed=seed)
        if name.islower():
            roots[name] = np.asarray(value)
        else:
            constants[name] = value
    inputs = ", ".join(f"{float_type}{list(x.shape) if x.ndim else ''} {name}" for name, x in roots.items())
    return build(f"({inputs}) => ({float_type}[] y)", body, opset, 10, **constants), roots


def backward(model, roots, values=()):
    stored = {tensor.name: Lazy.of(numpy_helper.to_array(tensor)) for tensor in model.graph.initializer}
    return Backward(Engine(), Net(model, model.graph.node, stored), ["y"], roots, values=values)


def forward(model):
    session = Engine().open(model.SerializeToString(), optimise=False)
    return lambda feed: session.run({name: np.asarray(x) for name, x in feed.items()})["y"].astype(float)


@pytest.mark.parametrize(("body", "opset", "operands"), CASES)
def test_gradient_matches_finite_differences(body, opset, operands):
    model, roots = prepared(body, opset, operands)
    run = forward(model)
    y = run(roots)
    seed = np.asarray(normal(*y.shape, seed=9))
    gradients, values = backward(model, roots, ["y"]).run(roots | {"y/seed": seed})
    np.testing.assert_allclose(values["y"], y, rtol=1e-4, atol=1e-4)
    for name, x in roots.items():
        gradient = gradients.get(name, np.zeros_like(x))
        assert gradient.shape == x.shape
        errors = []
        for trial in range(5):  # a step may cross a kink, so the worst one is let go
            step = 5e-4 * normal(*x.shape, seed=20 + trial)
            change = np.vdot(seed, run(roots | {name: x + step}) - run(roots | {name: x - step})) / 2
            errors.append(abs(np.vdot(gradient, step) - change))
        assert sorted(errors)[-2] <= 5e-6 * np.linalg.norm(gradient) + 1e-6, name


def test_every_op_has_a_gradient_and_a_case():
    covered = set()
    for case in CASES:
        model, _ = prepared(*case.values)
        covered.update((node.domain, node.op_type) for node in model.graph.node)
    gives_no_floats = "Shape IsNaN IsInf Greater GreaterOrEqual Less LessOrEqual Equal Not And Or Xor".split()
    for (domain, op_type), op in OPS.items():
        passes_units = op.units not in (None, weighted.refuse_quantised)
        if op.gradient or (passes_units and op_type not in gives_no_floats):
            assert op.gradient, op_type
            assert (domain, op_type) in covered


@pytest.mark.parametrize("op", "Gelu HardSwish Clip LeakyRelu Abs Elu Mish Softplus com.microsoft.QuickGelu".split())
def test_slope_at_large_values(op):
    model, roots = prepared(f"y = {op}(x)", 20, {"x": f32(300.3, 5e4, 1e7, 1e12)})
    gradients, _ = backward(model, roots).run(roots | {"y/seed": np.ones(4)})
    np.testing.assert_allclose(gradients["x"], 1, rtol=1e-3)


@pytest.mark.parametrize(("kind", "dtype", "code"), [("float16", np.float16, 10), ("double", np.float64, 11)])
def test_other_floats_are_lifted(kind, dtype, code):
    x = normal(2, 4).astype(dtype)
    w = normal(4, 3).astype(dtype)
    seed = normal(2, 3)
    model, roots = prepared(f"c = Cast<to={code}>(x) y = MatMul(c, W)", 11, {"x": x, "W": w}, kind)
    gradients, _ = backward(model, ["x", "W"]).run(roots | {"y/seed": seed})
    np.testing.assert_allclose(gradients["x"], seed @ np.float32(w).T, atol=1e-5)
    np.testing.assert_allclose(gradients["W"], np.float32(x).T @ seed, atol=1e-5)


BRANCH = "g () => (float[] o) { o = Neg(h) }"
STEP = "g (int64 i, bool c, float[] s) => (bool d, float[] o) { d = Identity(c) o = Mul(s, h) }"
WITHOUT_GRADIENT = {
    "Trilu": "a = com.microsoft.Trilu(h)",
    "If": f"a = If<then_branch={BRANCH}, else_branch={BRANCH}>(T)",
    "Loop": f"a = Loop<body={STEP}>(N, T, h)",
    "LSTM": "z, a = LSTM<hidden_size=8, input_forget=1>(h, W, W)",
    "SequenceConstruct": "s = SequenceConstruct(h, h, h) a = SequenceAt(s, N)",
    "Local": "a = local.Local(h)",
    "MatMulNBits": f"a = {MS}MatMulNBits<K=8,N=8,bits=4,block_size=16>(h, Q, S)",
}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("op", WITHOUT_GRADIENT)
def test_the_backward_pass_stops_at_an_op_without_a_gradient(op, opset):
    constants = {"T": np.array(True), "N": np.array(2), "W": normal(1, 32, 8), "Q": np.ones((8, 1, 8), np.uint8)}
    operands = {"x": (1, 3, 8), "b": (1, 3, 8), "S": normal(8)} | constants
    model, roots = prepared(f"h = Tanh(x) {WITHOUT_GRADIENT[op]} y = Add(a, b)", opset, operands)
    local = f'<domain: "local", opset_import: ["": {opset}]> Local (p) => (q) {{ q = Softmax(p) }}'
    model.functions.append(onnx.parser.parse_function(local))
    model.opset_import.append(helper.make_opsetid("local", 1))
    found = backward(model, roots)
    seed = normal(1, 3, 8)
    assert {name: node.op for name, node in found.values_without_gradient(roots).items()} == {"h": op}
    gradients, _ = found.run(roots | {"y/seed": seed})
    assert not gradients["x"].any()
    assert (gradients["b"] == seed).all()


def test_the_backward_pass_stops_at_quantised_values():
    model, roots = prepared(
        "h = Tanh(x) q = QuantizeLinear(h, S) y = DequantizeLinear(q, S)", 13, {"x": (3,), "S": 0.1}
    )
    assert {name: node.op for name, node in backward(model, roots).values_without_gradient(roots).items()} == {
        "h": "QuantizeLinear"
    }


def test_output_that_no_root_affects():
    model, roots = prepared("y = Relu(x)", 18, {"x": (3,), "w": (3,)})
    assert backward(model, ["w"]).run(roots | {"y/seed": np.ones(3)}) == ({}, {})


def test_gradient_passes_a_sparse_weight():
    model, roots = prepared("y = MatMul(x, W)", 18, {"x": (1, 2)})
    values = numpy_helper.from_array(f32(2, 3), "W")
    places = numpy_helper.from_array(np.array([0, 3]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 2]))
    gradients, _ = backward(model, roots).run(roots | {"y/seed": np.ones((1, 2))})
    assert gradients["x"].tolist() == [[2, 3]]
