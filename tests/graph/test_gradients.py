"""Every gradient rule against finite differences of onnxruntime's forward pass of the original model."""

# ruff: noqa: SIM905

import re

import numpy as np
import onnx
import pytest
from helpers import build, normal
from onnx import helper, numpy_helper

from onnx_merge.arrays import Lazy
from onnx_merge.graph.core.net import Net
from onnx_merge.graph.ops import OPS, weighted
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.gradient import Backward

MS, IMAGE, TOKENS, HEADS = "com.microsoft.", (2, 4, 7, 6), (2, 3, 8), (2, 4, 3, 4)
POSITIVE, UNIT = 1.2 + abs(normal(3, 4)), np.tanh(normal(3, 4)) * 0.9


def case(body, opset=18, **operands):
    """A tuple is the shape of a random root, and a float array is a root unless its name is in capitals."""
    body = body if re.match(r"[\w, ]+ = ", body) else f"y = {body}"
    return pytest.param(body, opset, {"x": IMAGE} | operands, id=f"{body}-{opset}")


def f32(*values):
    return np.float32(values)


UNARY = """Identity Neg Relu Abs LeakyRelu ThresholdedRelu Shrink<bias=0.2> HardSigmoid HardSwish Gelu Elu Selu Celu
Gelu<approximate="tanh"> Mish Softplus Softsign Atan Sinh Cosh Asinh Sigmoid Tanh Erf Exp Sin Cos Sign Floor Ceil Round
Hardmax Dropout Cast<to=1> com.microsoft.Gelu com.microsoft.FastGelu com.microsoft.QuickGelu""".split()
REDUCTIONS = [f"Reduce{name}" for name in "Mean Sum Max Min Prod L1 L2 SumSquare LogSum LogSumExp".split()]
WINDOWS = [
    *("strides=[1,1]", "pads=[1,1,1,1]", "pads=[0,2,1,0]", "strides=[2,3]", "strides=[2,2],pads=[1,0,0,1]"),
    *("dilations=[2,1],pads=[1,0,2,1]", "strides=[2,1],dilations=[2,2]", 'auto_pad="VALID",strides=[3,3]'),
    *(f'auto_pad="SAME_{end}",strides=[{step},{step}]' for end in ("UPPER", "LOWER") for step in (1, 2, 4)),
]
POOLS = [
    *("strides=[2,2]", "strides=[2,2],pads=[1,0,1,1]", "strides=[3,2],ceil_mode=1", "dilations=[2,1]"),
    *("strides=[2,3],pads=[1,1,1,1],ceil_mode=1", 'auto_pad="SAME_UPPER",strides=[2,2]', 'auto_pad="SAME_LOWER"'),
]
RESIZES = [
    f'mode="{mode}",coordinate_transformation_mode="{coordinates}"'
    for mode in ("nearest", "linear", "cubic")
    for coordinates in ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
]
MATMULS = [
    *(((3, 4), (4, 2)), ((2, 3, 4), (4, 2)), ((3, 4), (2, 4, 5)), ((2, 1, 3, 4), (3, 4, 2))),
    *(((4,), (4,)), ((4,), (4, 3)), ((2, 3, 4), (4,)), ((4,), (2, 4, 3))),
]
QKV = {"x": TOKENS, "k": (2, 5, 8), "v": (2, 5, 8)}
ANGLES = {"P": np.array([[0, 1, 2], [3, 1, 0]]), "C": normal(4, 2), "S": normal(4, 2, seed=1)}
BOTH_WAYS = ',direction="bidirectional"'
PROMPT = {"x": (2, 10, 32), "k": (2, 10, 16), "v": (2, 10, 16), "L": np.int32([9, 6]), "T": np.int32(10)}
WIDE = {"x": (1, 3, 64), "L": np.int32([2]), "T": np.int32(3), "C": normal(5, 8), "S": normal(5, 8, seed=1)}
GROUPED = MS + "GroupQueryAttention<num_heads={},kv_num_heads={}{}>"
IDS = {"i": np.float32([[0, 2, 2], [1, 3, 0]]) + 0.5, "J": np.int32([[0, 1, 1], [1, 1, 0]])}
TABLES = {"x": (4, 8), "p": (5, 8), "e": (2, 8), "s": (8,), "b": (8,)}


def recurrent(op, attributes, output):
    """Sequences of unequal lengths, from given states."""
    directions, gates = 1 + ("bidirectional" in attributes), {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    states = {name: (directions, 2, 3) for name in "hc"[: 1 + (op == "LSTM")]}
    sizes = {"w": (directions, 3 * gates, 4), "r": (directions, 3 * gates, 3), "b": (directions, 6 * gates)}
    body = f"{output} = {op}<hidden_size=3{attributes}>(x, w, r, b, L, {', '.join(states)})"
    return case(body, x=(5, 2, 4), L=np.int32([5, 3]), **{n: normal(*x) / 2 for n, x in sizes.items()}, **states)


CASES = [
    *(
        recurrent(op, attributes, output)
        for op in ("RNN", "GRU", "LSTM")
        for attributes, output in (("", "y"), (BOTH_WAYS, "y"), (BOTH_WAYS, "z, y"))
    ),
    recurrent("GRU", ',linear_before_reset=1,direction="reverse"', "y"),
    recurrent("LSTM", ',activations=["HardSigmoid","Relu","Tanh"],activation_alpha=[0.1],activation_beta=[0.5]', "y"),
    recurrent("LSTM", "", "z, v, y"),
    *(case(f"{op}(x)", 20, x=2 * normal(3, 9)) for op in UNARY),
    *(case(f"{op}(x)", x=POSITIVE) for op in ("Log", "Sqrt", "Reciprocal", "Acosh")),
    *(case(f"{op}(x)", x=UNIT) for op in ("Tan", "Asin", "Acos", "Atanh")),
    *(case(f"{op}(x, w)", x=(2, 1, 4), w=POSITIVE - 1) for op in "Add Sub Mul Div Sum Mean Max Min".split()),
    *(case(f"{op}(x, w)", w=(6,)) for op in ("PRelu", MS + "BiasGelu", MS + "FastGelu")),
    case("Swish(x)", 24),
    case("Max(x, x)"),
    case("Pow(x, w)", x=POSITIVE, w=(4,)),
    case("Pow(x, E)", E=[3]),
    case("r = Relu(x) y = Pow(r, E)", x=f32(-1, 2), E=0.5),
    case("Clip(x, a, b)", x=(3, 4), a=np.float32(-0.5), b=np.float32(0.7)),
    case("Clip(x, , b)", x=(3, 4), b=np.float32(0.7)),
    case("Where(M, x, w)", M=normal(7, 1) > 0, w=(6,)),
    case("c = CastLike(S, x) y = Resize(x, , c)", S=[1, 1, 2, 2]),
    case("r = RandomNormalLike<scale=1e-9>(x) y = Add(x, r)"),
    case("r = RandomUniformLike<high=1e-9>(x) y = Add(x, r)"),
    *(case(f"{op}<axis={axis}>(x)", v) for op in ("Softmax", "LogSoftmax") for axis in (1, -1) for v in (11, 18)),
    *(case(f"{op}<keepdims=0>(x, A)", x=POSITIVE, A=[-1]) for op in REDUCTIONS),
    *(case(f"{op}<axes=[0]>(x)", 11, x=POSITIVE) for op in REDUCTIONS),
    *(case(f"{op}(x)", x=POSITIVE) for op in REDUCTIONS),
    case("ReduceProd(x)", x=f32(2, 0, 3)),
    *(case(f"{op}<noop_with_empty_axes=1>(x)") for op in ("ReduceMax", "ReduceSum")),
    *(case(f"Global{op}(x)", 17) for op in ("MaxPool", "AveragePool", "LpPool<p=3>")),
    case("BatchNormalization(x, s, b, M, V)", s=(4,), b=(4,), M=normal(4), V=POSITIVE[0]),
    case("BatchNormalization<spatial=1>(x, s, b, M, V)", 7, x=(3, 4), s=(4,), b=(4,), M=normal(4), V=POSITIVE[0]),
    case("e = Exp(s) y = InstanceNormalization(x, e, b)", s=(4,), b=(4,)),
    case("GroupNormalization<num_groups=2>(x, s, b)", 21, s=(4,), b=(4,)),
    case("e = Exp(s) y = LayerNormalization(x, e, b)", s=(6,), b=(6,)),
    case("LayerNormalization<axis=2>(x, s)", s=(7, 6)),
    case("RMSNormalization(x, s)", 23, s=(6,)),
    case("SimplifiedLayerNormalization(x, s)", s=(6,)),
    case(MS + "SkipLayerNormalization(x, k, s, b, c)", x=TOKENS, k=(1, 3, 8), s=(8,), b=(8,), c=(8,)),
    case(f'n, m, d, z = {MS}SkipSimplifiedLayerNormalization(x, k, s) y = Mul(n, z)', x=TOKENS, k=TOKENS, s=(8,)),
    *(case(f"LpNormalization<axis=1,p={p}>(x)") for p in (1, 2)),
    case("LRN<size=3,alpha=0.9>(x)"),
    *(case(f"{op}(x)") for op in ("Flatten<axis=2>", "Transpose", "Transpose<perm=[1,2,0,3]>")),
    case("Reshape(x, S)", S=[0, -1, 3]),
    case("u = Unsqueeze(x, A) y = Squeeze(u, A)", A=[1]),
    case("u = Unsqueeze<axes=[1]>(x) y = Squeeze<axes=[1]>(u)", 11),
    *(case(f"{op}(x, S)", x=(3, 1), S=sizes) for op, sizes in (("Expand", [2, 1, 4]), ("Tile", [2, 3]))),
    *(case(f'DepthToSpace<blocksize=2,mode="{mode}">(x)', x=(1, 8, 2, 3)) for mode in ("DCR", "CRD")),
    case("SpaceToDepth<blocksize=2>(x)", x=(1, 2, 4, 6)),
    *(case(f"CumSum<exclusive={on},reverse={on}>(x, A)", A=np.array(2)) for on in (0, 1)),
    case("Concat<axis=-1>(x, w, x)", w=(2, 4, 7, 1)),
    case("a, b, c = Split<axis=2,num_outputs=3>(x) y = Mul(b, c)"),
    case("a, y = Split<axis=1,split=[1,3]>(x)", 11),
    *(
        case("Slice(x, B, E, A, S)", B=[start], E=[end], A=[-2], S=[step])
        for start, end, step in ((1, 5, 1), (0, 99, 3), (-1, -99, -1), (5, 0, -2), (3, 3, 1), (-99, -99, -1))
    ),
    case("Slice<starts=[1,2],ends=[3,-1],axes=[1,3]>(x)", 9),
    *(case("Gather<axis=-2>(x, I)", I=np.array(picks)) for picks in (2, [[1, 1], [-1, 0]])),
    case("GatherElements<axis=1>(x, I)", x=(2, 3), I=np.array([[0, 0], [-1, 1]])),
    *(case(f'Pad<mode="{m}">(x, P)', 19, P=[0, 0, 2, 1, 0, 0, 0, 3]) for m in ("constant", "reflect", "edge", "wrap")),
    case("Pad(x, P, V, A)", P=[2, -1, -1, 1], V=1.5, A=[-1, 2]),
    case("Pad<pads=[0,0,1,2,0,0,0,1],value=2.0>(x)", 7),
    case("Clip<min=-0.5,max=0.5>(x)", 7, x=(3, 4)),
    case("Dropout<ratio=0.3>(x)", 7),
    case("Upsample<scales=[1.0,1.0,2.0,3.0]>(x)", 7),
    case('Upsample<mode="linear">(x, S)', 9, S=f32(1, 1, 2, 1.5)),
    *(case("Resize(x, S)", 10, S=f32(1, 1, *scales)) for scales in ((2, 1.5), (0.6, 0.7))),
    case("Resize(x, R, R, S)", 11, R=f32(), S=[2, 4, 9, 4]),
    *(case(f"Resize<{modes}>(x, , S)", S=f32(1, 1, 1.7, 0.6)) for modes in RESIZES),
    case('Resize<mode="linear",antialias=1,axes=[3,2]>(x, , , S)', S=[3, 4]),
    case('Resize<mode="linear">(x, , S)', x=(2, 3, 5), S=f32(1, 1, 2)),
    *(
        case(f"{op}kernel_shape=[3,2],{window}>(x)", 19)
        for op in ("MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1,", "LpPool<")
        for window in POOLS
    ),
    *(
        case(f"{op}<group={groups},{window}>(x, w, b)", w=(4, 4 // groups, 3, 2), b=(4,))
        for op in ("Conv", "ConvTranspose")
        for groups in (1, 2, 4)
        for window in WINDOWS
    ),
    *(
        case(f"{op}<pads={[1, 0, 2][: len(size)] + [1] * len(size)},strides={[step] * len(size)}>(x, w)",
             x=(2, 3, *(6, 5, 4)[: len(size)]), w=(3, 3, *size))
        for op in ("Conv", "ConvTranspose")
        for size in ((1,), (3,), (1, 1), (1, 3), (3, 1), (2, 3, 2))
        for step in (1, 2)
    ),
    case("Conv<group=4>(x, w)", w=(8, 1, 3, 3)),
    case("ConvTranspose<strides=[2,3],output_padding=[1,2],pads=[1,1,0,1]>(x, w)", w=(4, 3, 3, 3)),
    case("ConvTranspose<strides=[2,2],output_shape=[14,12]>(x, w)", w=(4, 3, 3, 3)),
    case("ConvTranspose<strides=[2,2],output_shape=[16,14]>(x, w)", w=(4, 3, 3, 3)),
    case('ConvTranspose<strides=[2,2],output_padding=[1,1],auto_pad="SAME_UPPER">(x, w)', w=(4, 3, 3, 3)),
    *(
        case(f"Gemm<transA={a},transB={b},alpha=0.5,beta=2.0>(x, w, c)",
             x=(3, 4)[:: 1 - 2 * a], w=(4, 5)[:: 1 - 2 * b], c=(3, 1) if a else (5,))
        for a in (0, 1)
        for b in (0, 1)
    ),
    *(case("MatMul(x, w)", x=x, w=w) for x, w in MATMULS),
    case(MS + "FusedMatMul<transB=1,alpha=0.5>(x, w)", w=(4, 5, 6)),
    case(MS + "TransposeMatMul<transA=1>(x, w)", w=(7, 3)),
    case(MS + "FusedMatMul<transBatchA=1,transBatchB=1,transB=1,alpha=0.5>(x, w)", w=(5, 4, 7, 6)),
    case(MS + "FusedMatMul<transBatchA=1,transA=1>(x, w)", w=(4, 7, 2, 3)),
    case(MS + "FusedMatMul<alpha=2.0>(x, w)", w=(6,)),
    case('Einsum<equation="...z,ez">(x, w)', w=(3, 6)),
    case('Einsum<equation="bhid,bhjd->bhij">(x, w)', w=(2, 1, 3, 6)),
    case('Einsum<equation="...id,de->...e">(x, w)', w=(6, 3)),
    case('Einsum<equation="...d,de->...e">(x, w)', w=(6, 3)),
    case("Attention(x, k, v, M)", 23, x=HEADS, k=(2, 2, 5, 4), v=(2, 2, 5, 6), M=normal(3, 5)),
    case("Attention<is_causal=1,scale=0.3>(x, k, v)", 23, x=HEADS, k=HEADS, v=HEADS),
    case("Attention<q_num_heads=4,kv_num_heads=2>(x, k, v, M)", 23,
         x=TOKENS, k=(2, 5, 4), v=(2, 5, 4), M=np.tri(3, 5) > 0),
    case(MS + "MultiHeadAttention<num_heads=2>(x, k, v, B, M)", **QKV, B=normal(24), M=np.int32(np.tri(2, 5, 2))),
    case(MS + "MultiHeadAttention<num_heads=2,unidirectional=1>(x, k, v)", x=TOKENS, k=TOKENS, v=TOKENS),
    case(MS + "Attention<num_heads=2>(x, w, b, M)", x=TOKENS, w=normal(8, 24) / 3, b=(24,), M=np.int32([2, 3])),
    case(MS + "Attention<num_heads=2,unidirectional=1,qkv_hidden_sizes=[4,4,6]>(x, w, b)",
         x=TOKENS, w=normal(8, 14) / 3, b=(14,)),
    case(f"y, a, b = {GROUPED.format(4, 2, '')}(x, k, v, , , L, T)", **PROMPT),
    case(f"y, a, b = {GROUPED.format(4, 2, ',softcap=1.5,local_window_size=3')}(x, k, v, , , L, T, , , , B, H)",
         **PROMPT, B=normal(1, 4, 10, 10), H=normal(4)),
    case(f"y, a, b = {GROUPED.format(2, 1, ',do_rotary=1,rotary_interleaved=1')}(x, , , , , L, T, C, S, P)",
         **WIDE, P=np.array([[1, 2, 3]])),
    case(f"o, a, b = {GROUPED.format(2, 1, ',do_rotary=1,scale=0.1')}(x, , , E, E, L, T, C, S) "
         "c = Mul(a, b) m = ReduceMean(o) y = Add(c, m)", **WIDE, E=normal(1, 1, 0, 16)),
    case(f"c = Cast<to=6>(i) y, m = {MS}EmbedLayerNormalization(c, J, x, p, e, s, b)", **IDS, **TABLES),
    case(f"c = Cast<to=6>(i) n, m, z = {MS}EmbedLayerNormalization(c, , x, p, , s, b, , J) y = Mul(n, z)",
         **IDS, **TABLES),
    *(case(f"RotaryEmbedding<interleaved={on}>(x, C, S, P)", 23, x=HEADS, **ANGLES) for on in (0, 1)),
    case("RotaryEmbedding<num_heads=1,rotary_embedding_dim=4>(x, C, S, P)", 23, x=TOKENS, **ANGLES),
    case(MS + "RotaryEmbedding(x, P, C, S)", x=TOKENS, **ANGLES),
]  # fmt: skip


def prepared(body, opset, operands, kind="float"):
    """The model with its roots as inputs, and their values."""
    operands = {n: normal(*x, seed=at) if isinstance(x, tuple) else x for at, (n, x) in enumerate(operands.items())}
    roots = {name: np.asarray(x) for name, x in operands.items() if name.islower()}
    inputs = ", ".join(f"{kind}{list(x.shape) if x.ndim else ''} {name}" for name, x in roots.items())
    constants = {name: x for name, x in operands.items() if name not in roots}
    return build(f"({inputs}) => ({kind}[] y)", body, opset, 10, **constants), roots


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
    covered = {(node.domain, node.op_type) for c in CASES for node in prepared(*c.values)[0].graph.node}
    exempt = "Shape IsNaN IsInf Greater GreaterOrEqual Less LessOrEqual Equal Not And Or Xor".split()
    for key, op in OPS.items():
        if op.gradient or (op.units not in (None, weighted.refuse_quantised) and key[1] not in exempt):
            assert op.gradient and key in covered, key


@pytest.mark.parametrize("op", "Gelu HardSwish Clip LeakyRelu Abs Elu Mish Softplus com.microsoft.QuickGelu".split())
def test_slope_at_large_values(op):
    model, roots = prepared(f"y = {op}(x)", 20, {"x": f32(300.3, 5e4, 1e7, 1e12)})
    np.testing.assert_allclose(backward(model, roots).run(roots | {"y/seed": np.ones(4)})[0]["x"], 1, rtol=1e-3)


@pytest.mark.parametrize(("kind", "dtype", "code"), [("float16", np.float16, 10), ("double", np.float64, 11)])
def test_other_floats_are_lifted(kind, dtype, code):
    x, w, seed = normal(2, 4).astype(dtype), normal(4, 3).astype(dtype), normal(2, 3)
    model, roots = prepared(f"c = Cast<to={code}>(x) y = MatMul(c, W)", 11, {"x": x, "W": w}, kind)
    gradients, _ = backward(model, ["x", "W"]).run(roots | {"y/seed": seed})
    np.testing.assert_allclose(gradients["x"], seed @ np.float32(w).T, atol=1e-5)
    np.testing.assert_allclose(gradients["W"], np.float32(x).T @ seed, atol=1e-5)


BRANCH = "g () => (float[] o) { o = Neg(h) }"
STEP = "g (int64 i, bool c, float[] s) => (bool d, float[] o) { d = Identity(c) o = Mul(s, h) }"
GAPS = {
    "Trilu": "a = com.microsoft.Trilu(h)",
    "If": f"a = If<then_branch={BRANCH}, else_branch={BRANCH}>(T)",
    "Loop": f"a = Loop<body={STEP}>(N, T, h)",
    "LSTM": "z, a = LSTM<hidden_size=8, input_forget=1>(h, W, W)",
    "SequenceConstruct": "s = SequenceConstruct(h, h, h) a = SequenceAt(s, N)",
    "Local": "a = local.Local(h)",
    "MatMulNBits": f"a = {MS}MatMulNBits<K=8,N=8,bits=4,block_size=16>(h, Q, S)",
}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("op", GAPS)
def test_op_without_gradient_is_a_gap(op, opset):
    constants = {"T": np.array(True), "N": np.array(2), "W": normal(1, 32, 8), "Q": np.ones((8, 1, 8), np.uint8)}
    operands = {"x": (1, 3, 8), "b": (1, 3, 8), "S": normal(8)} | constants
    model, roots = prepared(f"h = Tanh(x) {GAPS[op]} y = Add(a, b)", opset, operands)
    local = f'<domain: "local", opset_import: ["": {opset}]> Local (p) => (q) {{ q = Softmax(p) }}'
    model.functions.append(onnx.parser.parse_function(local))
    model.opset_import.append(helper.make_opsetid("local", 1))
    found, seed = backward(model, roots), normal(1, 3, 8)
    assert {name: node.op for name, node in found.gaps(roots).items()} == {"h": op}
    gradients, _ = found.run(roots | {"y/seed": seed})
    assert not gradients["x"].any()
    assert (gradients["b"] == seed).all()


def test_quantised_values_are_a_gap():
    model, roots = prepared(
        "h = Tanh(x) q = QuantizeLinear(h, S) y = DequantizeLinear(q, S)", 13, {"x": (3,), "S": 0.1}
    )
    assert {name: node.op for name, node in backward(model, roots).gaps(roots).items()} == {"h": "QuantizeLinear"}


def test_output_that_no_root_affects():
    model, roots = prepared("y = Relu(x)", 18, {"x": (3,), "w": (3,)})
    assert backward(model, ["w"]).run(roots | {"y/seed": np.ones(3)}) == ({}, {})


def test_sparse_weight_is_no_gap():
    model, roots = prepared("y = MatMul(x, W)", 18, {"x": (1, 2)})
    values, places = numpy_helper.from_array(f32(2, 3), "W"), numpy_helper.from_array(np.array([0, 3]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 2]))
    assert backward(model, roots).run(roots | {"y/seed": np.ones((1, 2))})[0]["x"].tolist() == [[2, 3]]
