"""The small models on which `test_gradients.py` checks each gradient rule, one family of ops to a function."""

# ruff: noqa: SIM905

import re
from itertools import product

import numpy as np
import pytest
from helpers import normal

MS = "com.microsoft."

# Shapes
IMAGE = (2, 4, 7, 6)
TOKENS = (2, 3, 8)
HEADS = (2, 4, 3, 4)

# Values within the domains of ops such as Log and Asin
POSITIVE = 1.2 + abs(normal(3, 4))
WITHIN_ONE = np.tanh(normal(3, 4)) * 0.9


def case(body, opset=18, **operands):
    """Describe a model by its nodes in ONNX's text syntax, or by one expression. Its output is `y`.

    Gradients are checked at the operands with lower-case names. Those with capitals are constants. A tuple is the shape
    of a random operand, and `x` has the shape `IMAGE` unless it is given.
    """
    if not re.match(r"[\w, ]+ = ", body):
        body = f"y = {body}"
    return pytest.param(body, opset, {"x": IMAGE} | operands, id=f"{body}-{opset}")


def f32(*values):
    return np.float32(values)


def recurrent_case(op, attributes="", outputs="y"):
    """Sequences of unequal lengths, from given states."""
    directions = 2 if "bidirectional" in attributes else 1
    rows = 3 * {"RNN": 1, "GRU": 3, "LSTM": 4}[op]
    weights = {
        "w": normal(directions, rows, 4) / 2,
        "r": normal(directions, rows, 3) / 2,
        "b": normal(directions, 2 * rows) / 2,
    }
    states = dict.fromkeys(["h", "c"] if op == "LSTM" else ["h"], (directions, 2, 3))
    body = f"{outputs} = {op}<hidden_size=3{attributes}>(x, w, r, b, L, {', '.join(states)})"
    return case(body, x=(5, 2, 4), L=np.int32([5, 3]), **weights, **states)


def recurrent_cases():
    for op in ("RNN", "GRU", "LSTM"):
        yield recurrent_case(op)
        yield recurrent_case(op, ',direction="bidirectional"')
        yield recurrent_case(op, ',direction="bidirectional"', outputs="z, y")
    yield recurrent_case("GRU", ',linear_before_reset=1,direction="reverse"')
    activations = ',activations=["HardSigmoid","Relu","Tanh"],activation_alpha=[0.1],activation_beta=[0.5]'
    yield recurrent_case("LSTM", activations)
    yield recurrent_case("LSTM", outputs="z, v, y")


def elementwise_cases():
    unary = """Identity Neg Relu Abs LeakyRelu ThresholdedRelu Shrink<bias=0.2> HardSigmoid HardSwish Gelu Elu Selu Celu
        Gelu<approximate="tanh"> Mish Softplus Softsign Atan Sinh Cosh Asinh Sigmoid Tanh Erf Exp Sin Cos Sign Floor
        Ceil Round Hardmax Dropout Cast<to=1> com.microsoft.Gelu com.microsoft.FastGelu com.microsoft.QuickGelu"""
    for op in unary.split():
        yield case(f"{op}(x)", 20, x=2 * normal(3, 9))
    for op in ("Log", "Sqrt", "Reciprocal", "Acosh"):
        yield case(f"{op}(x)", x=POSITIVE)
    for op in ("Tan", "Asin", "Acos", "Atanh"):
        yield case(f"{op}(x)", x=WITHIN_ONE)
    for op in "Add Sub Mul Div Sum Mean Max Min".split():
        yield case(f"{op}(x, w)", x=(2, 1, 4), w=POSITIVE - 1)
    for op in ("PRelu", MS + "BiasGelu", MS + "FastGelu"):
        yield case(f"{op}(x, w)", w=(6,))
    yield case("Swish(x)", 24)
    yield case("Max(x, x)")
    yield case("Pow(x, w)", x=POSITIVE, w=(4,))
    yield case("Pow(x, E)", E=[3])
    yield case("r = Relu(x) y = Pow(r, E)", x=f32(-1, 2), E=0.5)
    yield case("Clip(x, a, b)", x=(3, 4), a=np.float32(-0.5), b=np.float32(0.7))
    yield case("Clip(x, , b)", x=(3, 4), b=np.float32(0.7))
    yield case("Clip<min=-0.5,max=0.5>(x)", 7, x=(3, 4))
    yield case("Dropout<ratio=0.3>(x)", 7)
    yield case("Where(M, x, w)", M=normal(7, 1) > 0, w=(6,))
    yield case("c = CastLike(S, x) y = Resize(x, , c)", S=[1, 1, 2, 2])
    yield case("r = RandomNormalLike<scale=1e-9>(x) y = Add(x, r)")
    yield case("r = RandomUniformLike<high=1e-9>(x) y = Add(x, r)")


def reduction_cases():
    for name in "Mean Sum Max Min Prod L1 L2 SumSquare LogSum LogSumExp".split():
        yield case(f"Reduce{name}<keepdims=0>(x, A)", x=POSITIVE, A=[-1])
        yield case(f"Reduce{name}<axes=[0]>(x)", 11, x=POSITIVE)
        yield case(f"Reduce{name}(x)", x=POSITIVE)
    yield case("ReduceProd(x)", x=f32(2, 0, 3))
    for op in ("ReduceMax", "ReduceSum"):
        yield case(f"{op}<noop_with_empty_axes=1>(x)")
    for op in ("GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool<p=3>"):
        yield case(f"{op}(x)", 17)


def normalisation_cases():
    for op, axis, opset in product(("Softmax", "LogSoftmax"), (1, -1), (11, 18)):
        yield case(f"{op}<axis={axis}>(x)", opset)
    by_channel = {"s": (4,), "b": (4,)}
    statistics = {"M": normal(4), "V": POSITIVE[0]}
    yield case("BatchNormalization(x, s, b, M, V)", **by_channel, **statistics)
    yield case("BatchNormalization<spatial=1>(x, s, b, M, V)", 7, x=(3, 4), **by_channel, **statistics)
    yield case("e = Exp(s) y = InstanceNormalization(x, e, b)", **by_channel)
    yield case("GroupNormalization<num_groups=2>(x, s, b)", 21, **by_channel)
    yield case("e = Exp(s) y = LayerNormalization(x, e, b)", s=(6,), b=(6,))
    yield case("LayerNormalization<axis=2>(x, s)", s=(7, 6))
    yield case("RMSNormalization(x, s)", 23, s=(6,))
    yield case("SimplifiedLayerNormalization(x, s)", s=(6,))
    for p in (1, 2):
        yield case(f"LpNormalization<axis=1,p={p}>(x)")
    yield case("LRN<size=3,alpha=0.9>(x)")


def fused_norm_cases():
    yield case(MS + "SkipLayerNormalization(x, k, s, b, c)", x=TOKENS, k=(1, 3, 8), s=(8,), b=(8,), c=(8,))
    yield case(f"n, m, d, z = {MS}SkipSimplifiedLayerNormalization(x, k, s) y = Mul(n, z)", x=TOKENS, k=TOKENS, s=(8,))
    ids = {"i": np.float32([[0, 2, 2], [1, 3, 0]]) + 0.5, "J": np.int32([[0, 1, 1], [1, 1, 0]])}
    tables = {"x": (4, 8), "p": (5, 8), "e": (2, 8), "s": (8,), "b": (8,)}
    embed = MS + "EmbedLayerNormalization"
    yield case(f"c = Cast<to=6>(i) y, m = {embed}(c, J, x, p, e, s, b)", **ids, **tables)
    yield case(f"c = Cast<to=6>(i) n, m, z = {embed}(c, , x, p, , s, b, , J) y = Mul(n, z)", **ids, **tables)


def reshaping_cases():
    for op in ("Flatten<axis=2>", "Transpose", "Transpose<perm=[1,2,0,3]>"):
        yield case(f"{op}(x)")
    yield case("Reshape(x, S)", S=[0, -1, 3])
    yield case("u = Unsqueeze(x, A) y = Squeeze(u, A)", A=[1])
    yield case("u = Unsqueeze<axes=[1]>(x) y = Squeeze<axes=[1]>(u)", 11)
    yield case("Expand(x, S)", x=(3, 1), S=[2, 1, 4])
    yield case("Tile(x, S)", x=(3, 1), S=[2, 3])
    for mode in ("DCR", "CRD"):
        yield case(f'DepthToSpace<blocksize=2,mode="{mode}">(x)', x=(1, 8, 2, 3))
    yield case("SpaceToDepth<blocksize=2>(x)", x=(1, 2, 4, 6))


def indexing_cases():
    for flag in (0, 1):
        yield case(f"CumSum<exclusive={flag},reverse={flag}>(x, A)", A=np.array(2))
    yield case("Concat<axis=-1>(x, w, x)", w=(2, 4, 7, 1))
    yield case("a, b, c = Split<axis=2,num_outputs=3>(x) y = Mul(b, c)")
    yield case("a, y = Split<axis=1,split=[1,3]>(x)", 11)
    for start, end, step in ((1, 5, 1), (0, 99, 3), (-1, -99, -1), (5, 0, -2), (3, 3, 1), (-99, -99, -1)):
        yield case("Slice(x, B, E, A, S)", B=[start], E=[end], A=[-2], S=[step])
    yield case("Slice<starts=[1,2],ends=[3,-1],axes=[1,3]>(x)", 9)
    for indices in (2, [[1, 1], [-1, 0]]):
        yield case("Gather<axis=-2>(x, I)", I=np.array(indices))
    yield case("GatherElements<axis=1>(x, I)", x=(2, 3), I=np.array([[0, 0], [-1, 1]]))


def pad_and_resize_cases():
    for mode in ("constant", "reflect", "edge", "wrap"):
        yield case(f'Pad<mode="{mode}">(x, P)', 19, P=[0, 0, 2, 1, 0, 0, 0, 3])
    yield case("Pad(x, P, V, A)", P=[2, -1, -1, 1], V=1.5, A=[-1, 2])
    yield case("Pad<pads=[0,0,1,2,0,0,0,1],value=2.0>(x)", 7)
    yield case("Upsample<scales=[1.0,1.0,2.0,3.0]>(x)", 7)
    yield case('Upsample<mode="linear">(x, S)', 9, S=f32(1, 1, 2, 1.5))
    yield case("Resize(x, S)", 10, S=f32(1, 1, 2, 1.5))
    yield case("Resize(x, S)", 10, S=f32(1, 1, 0.6, 0.7))
    yield case("Resize(x, R, R, S)", 11, R=f32(), S=[2, 4, 9, 4])
    for mode in ("nearest", "linear", "cubic"):
        for coordinates in ("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"):
            attributes = f'mode="{mode}",coordinate_transformation_mode="{coordinates}"'
            yield case(f"Resize<{attributes}>(x, , S)", S=f32(1, 1, 1.7, 0.6))
    yield case('Resize<mode="linear",antialias=1,axes=[3,2]>(x, , , S)', S=[3, 4])
    yield case('Resize<mode="linear">(x, , S)', x=(2, 3, 5), S=f32(1, 1, 2))


def pool_cases():
    windows = [
        "strides=[2,2]",
        "strides=[2,2],pads=[1,0,1,1]",
        "strides=[3,2],ceil_mode=1",
        "dilations=[2,1]",
        "strides=[2,3],pads=[1,1,1,1],ceil_mode=1",
        'auto_pad="SAME_UPPER",strides=[2,2]',
        'auto_pad="SAME_LOWER"',
    ]
    for window in windows:
        for op in ("MaxPool", "AveragePool", "LpPool"):
            yield case(f"{op}<kernel_shape=[3,2],{window}>(x)", 19)
        yield case(f"AveragePool<count_include_pad=1,kernel_shape=[3,2],{window}>(x)", 19)


def convolution_cases():
    ops = ("Conv", "ConvTranspose")
    windows = [
        "strides=[1,1]",
        "pads=[1,1,1,1]",
        "pads=[0,2,1,0]",
        "strides=[2,3]",
        "strides=[2,2],pads=[1,0,0,1]",
        "dilations=[2,1],pads=[1,0,2,1]",
        "strides=[2,1],dilations=[2,2]",
        'auto_pad="VALID",strides=[3,3]',
    ]
    for side, stride in product(("UPPER", "LOWER"), (1, 2, 4)):
        windows.append(f'auto_pad="SAME_{side}",strides=[{stride},{stride}]')
    for op, groups, window in product(ops, (1, 2, 4), windows):
        yield case(f"{op}<group={groups},{window}>(x, w, b)", w=(4, 4 // groups, 3, 2), b=(4,))

    kernels = ((1,), (3,), (1, 1), (1, 3), (3, 1), (2, 3, 2))
    for op, kernel, stride in product(ops, kernels, (1, 2)):
        rank = len(kernel)
        pads = [1, 0, 2][:rank] + [1] * rank
        sides = (6, 5, 4)[:rank]
        yield case(f"{op}<pads={pads},strides={[stride] * rank}>(x, w)", x=(2, 3, *sides), w=(3, 3, *kernel))

    yield case("Conv<group=4>(x, w)", w=(8, 1, 3, 3))
    for attributes in (
        "strides=[2,3],output_padding=[1,2],pads=[1,1,0,1]",
        "strides=[2,2],output_shape=[14,12]",
        "strides=[2,2],output_shape=[16,14]",
        'strides=[2,2],output_padding=[1,1],auto_pad="SAME_UPPER"',
    ):
        yield case(f"ConvTranspose<{attributes}>(x, w)", w=(4, 3, 3, 3))


def product_cases():
    for trans_a, trans_b in product((0, 1), (0, 1)):
        yield case(
            f"Gemm<transA={trans_a},transB={trans_b},alpha=0.5,beta=2.0>(x, w, c)",
            x=(4, 3) if trans_a else (3, 4),
            w=(5, 4) if trans_b else (4, 5),
            c=(3, 1) if trans_a else (5,),
        )
    yield case("MatMul(x, w)", x=(3, 4), w=(4, 2))
    yield case("MatMul(x, w)", x=(2, 3, 4), w=(4, 2))
    yield case("MatMul(x, w)", x=(3, 4), w=(2, 4, 5))
    yield case("MatMul(x, w)", x=(2, 1, 3, 4), w=(3, 4, 2))
    yield case("MatMul(x, w)", x=(4,), w=(4,))
    yield case("MatMul(x, w)", x=(4,), w=(4, 3))
    yield case("MatMul(x, w)", x=(2, 3, 4), w=(4,))
    yield case("MatMul(x, w)", x=(4,), w=(2, 4, 3))
    yield case(MS + "FusedMatMul<transB=1,alpha=0.5>(x, w)", w=(4, 5, 6))
    yield case(MS + "TransposeMatMul<transA=1>(x, w)", w=(7, 3))
    yield case(MS + "FusedMatMul<transBatchA=1,transBatchB=1,transB=1,alpha=0.5>(x, w)", w=(5, 4, 7, 6))
    yield case(MS + "FusedMatMul<transBatchA=1,transA=1>(x, w)", w=(4, 7, 2, 3))
    yield case(MS + "FusedMatMul<alpha=2.0>(x, w)", w=(6,))
    yield case('Einsum<equation="...z,ez">(x, w)', w=(3, 6))
    yield case('Einsum<equation="bhid,bhjd->bhij">(x, w)', w=(2, 1, 3, 6))
    yield case('Einsum<equation="...id,de->...e">(x, w)', w=(6, 3))
    yield case('Einsum<equation="...d,de->...e">(x, w)', w=(6, 3))


def attention_cases():
    yield case("Attention(x, k, v, M)", 23, x=HEADS, k=(2, 2, 5, 4), v=(2, 2, 5, 6), M=normal(3, 5))
    yield case("Attention<is_causal=1,scale=0.3>(x, k, v)", 23, x=HEADS, k=HEADS, v=HEADS)
    body = "Attention<q_num_heads=4,kv_num_heads=2>(x, k, v, M)"
    yield case(body, 23, x=TOKENS, k=(2, 5, 4), v=(2, 5, 4), M=np.tri(3, 5) > 0)
    body = MS + "MultiHeadAttention<num_heads=2>(x, k, v, B, M)"
    yield case(body, x=TOKENS, k=(2, 5, 8), v=(2, 5, 8), B=normal(24), M=np.int32(np.tri(2, 5, 2)))
    yield case(MS + "MultiHeadAttention<num_heads=2,unidirectional=1>(x, k, v)", x=TOKENS, k=TOKENS, v=TOKENS)
    yield case(MS + "Attention<num_heads=2>(x, w, b, M)", x=TOKENS, w=normal(8, 24) / 3, b=(24,), M=np.int32([2, 3]))
    body = MS + "Attention<num_heads=2,unidirectional=1,qkv_hidden_sizes=[4,4,6]>(x, w, b)"
    yield case(body, x=TOKENS, w=normal(8, 14) / 3, b=(14,))


def grouped_attention_cases():
    op = MS + "GroupQueryAttention"
    separate = {"x": (2, 10, 32), "k": (2, 10, 16), "v": (2, 10, 16), "L": np.int32([9, 6]), "T": np.int32(10)}
    yield case(f"y, a, b = {op}<num_heads=4,kv_num_heads=2>(x, k, v, , , L, T)", **separate)
    body = f"y, a, b = {op}<num_heads=4,kv_num_heads=2,softcap=1.5,local_window_size=3>(x, k, v, , , L, T, , , , B, H)"
    yield case(body, **separate, B=normal(1, 4, 10, 10), H=normal(4))

    packed = {"x": (1, 3, 64), "L": np.int32([2]), "T": np.int32(3), "C": normal(5, 8), "S": normal(5, 8, seed=1)}
    body = f"y, a, b = {op}<num_heads=2,kv_num_heads=1,do_rotary=1,rotary_interleaved=1>(x, , , , , L, T, C, S, P)"
    yield case(body, **packed, P=np.array([[1, 2, 3]]))
    body = f"o, a, b = {op}<num_heads=2,kv_num_heads=1,do_rotary=1,scale=0.1>(x, , , E, E, L, T, C, S)"
    yield case(f"{body} c = Mul(a, b) m = ReduceMean(o) y = Add(c, m)", **packed, E=normal(1, 1, 0, 16))


def rotary_cases():
    angles = {"P": np.array([[0, 1, 2], [3, 1, 0]]), "C": normal(4, 2), "S": normal(4, 2, seed=1)}
    for interleaved in (0, 1):
        yield case(f"RotaryEmbedding<interleaved={interleaved}>(x, C, S, P)", 23, x=HEADS, **angles)
    yield case("RotaryEmbedding<num_heads=1,rotary_embedding_dim=4>(x, C, S, P)", 23, x=TOKENS, **angles)
    yield case(MS + "RotaryEmbedding(x, P, C, S)", x=TOKENS, **angles)


CASES = [
    *recurrent_cases(),
    *elementwise_cases(),
    *reduction_cases(),
    *normalisation_cases(),
    *fused_norm_cases(),
    *reshaping_cases(),
    *indexing_cases(),
    *pad_and_resize_cases(),
    *pool_cases(),
    *convolution_cases(),
    *product_cases(),
    *attention_cases(),
    *grouped_attention_cases(),
    *rotary_cases(),
]
