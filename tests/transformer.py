"""Transformers in the forms that exporters write. Width 16, four heads of 4, 24 feed-forward neurons."""

import re

import numpy as np
from helpers import build, normal
from onnx import helper

from onnx_merge.graph.core.inputs import describe
from onnx_merge.graph.core.net import Net
from onnx_merge.graph.units.groups import Structure
from onnx_merge.io.load import load
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.probe import observe

SCORES = "s = MatMul(qh, kh) c = Div(s, two) m = Add(c, bias) p = Softmax<axis=-1>(m) o = MatMul(p, vh)"
MERGE = "ot = Transpose<perm=[0,2,1,3]>(o) context = Reshape(ot, merged)"
TURN = "qh = Transpose<perm=[0,2,1,3]>(qs) kh = Transpose<perm=[0,2,3,1]>(ks) vh = Transpose<perm=[0,2,1,3]>(vs)"
SEPARATE = "q = MatMul(e, wq) k = MatMul(e, wk) v = MatMul(e, wv)"
APART = "qs = Reshape(q, apart) ks = Reshape(k, apart) vs = Reshape(v, apart)"
COMPUTED = """lead = Shape<end=2>(e) shape = Concat<axis=0>(lead, heads, size) back = Concat<axis=0>(lead, width)
    qs = Reshape(q, shape) ks = Reshape(k, shape) vs = Reshape(v, shape)"""

ATTENTION = {
    "literal": f"{SEPARATE} {APART} {TURN} {SCORES} {MERGE}",
    "computed": f"{SEPARATE} {COMPUTED} {TURN} {SCORES} {MERGE.replace('merged', 'back')}",
    "split": f"all = MatMul(e, packed) q, k, v = Split<axis=2, num_outputs=3>(all) {APART} {TURN} {SCORES} {MERGE}",
    "gathered": f"""all = MatMul(e, packed) five = Reshape(all, thirds)
        qs = Gather<axis=2>(five, i0) ks = Gather<axis=2>(five, i1) vs = Gather<axis=2>(five, i2)
        {TURN} {SCORES} {MERGE}""",
    "rotary": f"""{SEPARATE} qr = Reshape(q, apart) ks = Reshape(k, apart) vs = Reshape(v, apart)
        low, high = Split<axis=3, num_outputs=2>(qr) neg = Neg(high) turned = Concat<axis=3>(neg, low)
        angle = Slice(e, none, size, last) phase = Unsqueeze(angle, third) cos = Cos(phase) sin = Sin(phase)
        qc = Mul(qr, cos) qt = Mul(turned, sin) qs = Add(qc, qt) {TURN} {SCORES} {MERGE}""",
    "fused": """mask32 = Cast<to=6>(attention_mask)
        context = com.microsoft.Attention<num_heads=4>(e, packed, bpacked, mask32)""",
    "multihead": f"""{SEPARATE} mask32 = Cast<to=6>(attention_mask)
        context = com.microsoft.MultiHeadAttention<num_heads=4>(q, k, v, bpacked, mask32)""",
    "standard": f"{SEPARATE} context = Attention<q_num_heads=4, kv_num_heads=4, is_causal=1>(q, k, v)",
    "rotary_op": f"""{SEPARATE} angle = Slice(e, none, pair, last) cos = Cos(angle) sin = Sin(angle)
        qr = RotaryEmbedding<num_heads=4>(q, cos, sin) k4 = Reshape(k, apart) kt = Transpose<perm=[0,2,1,3]>(k4)
        kr = RotaryEmbedding(kt, cos, sin) kb = Transpose<perm=[0,2,1,3]>(kr) kf = Reshape(kb, merged)
        context = Attention<q_num_heads=4, kv_num_heads=4, is_causal=1>(qr, kf, v)""",
    "rotary_ort": f"""{SEPARATE} qr = com.microsoft.RotaryEmbedding(q, none, turns, turns)
        context = com.microsoft.MultiHeadAttention<num_heads=4>(qr, k, v)""",
    "grouped": f"""q = MatMul(e, wq) k = MatMul(e, wk2) v = MatMul(e, wv2) qs = Reshape(q, apart)
        k2 = Reshape(k, pairs) v2 = Reshape(v, pairs) lead = Shape<end=2>(e) wide = Concat<axis=0>(lead, copies)
        k3 = Expand(k2, wide) v3 = Expand(v2, wide) ks = Reshape(k3, apart) vs = Reshape(v3, apart)
        {TURN} {SCORES} {MERGE}""",
    "cached": f"""{SEPARATE} {APART} qh = Transpose<perm=[0,2,1,3]>(qs) kn = Transpose<perm=[0,2,1,3]>(ks)
        present = Concat<axis=2>(past_key, kn) kh = Transpose<perm=[0,1,3,2]>(present)
        vn = Transpose<perm=[0,2,1,3]>(vs) vh = Concat<axis=2>(past_value, vn) {SCORES} {MERGE}""",
}
FEED_FORWARD = {
    "erf": """u = MatMul(n, w1) h = Add(b1, u) d = Div(h, two) f = Erf(d) g = Add(f, one) t = Mul(h, g) a = Div(t, two)
        z = MatMul(a, w2)""",
    "bias_gelu": "u = MatMul(n, w1) a = com.microsoft.BiasGelu(u, b1) z = MatMul(a, w2)",
    "fast_gelu": "u = MatMul(n, w1) a = com.microsoft.FastGelu(u, b1) z = MatMul(a, w2)",
    "gated": "u = MatMul(n, w1) g = Sigmoid(u) t = Mul(u, g) up = MatMul(n, w3) a = Mul(t, up) z = MatMul(a, w2)",
    "gemm": """rows = Reshape(n, flat16) u = Gemm(rows, w1, b1) front = Shape<end=2>(n)
        to = Concat<axis=0>(front, inner) h = Reshape(u, to) a = Tanh(h) again = Reshape(a, flat24) t = Gemm(again, w2)
        whole = Shape(n) z = Reshape(t, whole)""",
}
CONSTANTS = {
    **{"table": normal(50, 16), "wq": (16, 16), "wk": (16, 16), "wv": (16, 16), "wo": (16, 16), "scale": (16,)},
    **{"wk2": (16, 8), "wv2": (16, 8), "packed": (16, 48), "bpacked": (48,), "w1": (16, 24), "b1": (24,)},
    **{"w3": (16, 24), "w2": (24, 16), "one": 1.0, "two": 2.0, "large": 1e4, "middle": [1, 2], "third": [2]},
    **{"apart": [0, 0, 4, 4], "merged": [0, 0, 16], "heads": [4], "size": [4], "width": [16], "inner": [24]},
    **{"thirds": [0, 0, 3, 4, 4], "pairs": [0, 0, 2, 1, 4], "copies": [2, 2, 4], "none": [0], "last": [-1]},
    **{"pair": [2], "turns": (64, 2)},
    **{"flat16": [-1, 16], "flat24": [-1, 24], "i0": np.int64(0), "i1": np.int64(1), "i2": np.int64(2)},
}


def block(attention="literal", feed_forward="erf"):
    body = f"""e = Gather(table, input_ids) real = Cast<to=1>(attention_mask) gap = Sub(real, one)
        penalty = Mul(gap, large) bias = Unsqueeze(penalty, middle) {ATTENTION[attention]}
        out = MatMul(context, wo) sum = Add(out, e) n = LayerNormalization(sum, scale) {FEED_FORWARD[feed_forward]}
        total = Add(z, n) y = LayerNormalization(total, scale)"""
    inputs, outputs = "int64[N,T] input_ids, int64[N,T] attention_mask", "float[N,T,16] y"
    if attention == "cached":
        inputs, outputs = (
            f"{inputs}, float[N,4,P,4] past_key, float[N,4,P,4] past_value",
            f"{outputs}, float[N,4,?,4] present",
        )
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    used = {name: value for name, value in CONSTANTS.items() if name in words}
    return build(f"({inputs}) => ({outputs})", body, opset=23, ir=11, **used)


def sentences(count, length=10, seed=0):
    rng = np.random.default_rng(seed)
    mask = (np.arange(length) < rng.integers(3, length + 1, (count, 1))).astype(np.int64)
    return {"input_ids": rng.integers(1, 50, (count, length)) * mask, "attention_mask": mask}


def _attention(form):
    turned = f"{SEPARATE} {APART} {TURN}"
    plain = "s = MatMul(qh, kh) p = Softmax<axis=3>(s) o = MatMul(p, vh)"
    return {
        "literal": f"{turned} {plain} {MERGE}".replace("apart", "nine").replace("merged", "back9"),
        "computed": f"""{SEPARATE} all = Shape(e) lead = Gather(all, both) shape = Concat<axis=0>(lead, last, size)
            qs = Reshape(q, shape) ks = Reshape(k, shape) vs = Reshape(v, shape) {TURN} {plain}
            {MERGE.replace("merged", "all")}""",
        "packed": f"all = MatMul(e, packed) q, k, v = Split<axis=2>(all, each) {APART} {TURN} {plain} {MERGE}",
        "masked": f"{turned} {SCORES} {MERGE}",
        "unmasked": f"""all = Shape(e) count = Gather(all, second) square = Concat<axis=0>(count, count)
            bias = Expand(one, square) {turned} {SCORES} {MERGE}""",
        "sequence_first": """r = Transpose<perm=[1,0,2]>(e) q = MatMul(r, wq) k = MatMul(r, wk) v = MatMul(r, wv)
            qs = Reshape(q, stacked) ks = Reshape(k, stacked) vs = Reshape(v, stacked) qh = Transpose<perm=[1,0,2]>(qs)
            kh = Transpose<perm=[1,2,0]>(ks) vh = Transpose<perm=[1,0,2]>(vs) s = MatMul(qh, kh) p = Softmax<axis=2>(s)
            o = MatMul(p, vh) ot = Transpose<perm=[1,0,2]>(o) of = Reshape(ot, unstacked)
            context = Transpose<perm=[1,0,2]>(of)""",
        "standard": f"{SEPARATE} context = Attention<q_num_heads=4, kv_num_heads=4>(q, k, v)",
        "causal": ATTENTION["standard"],
        "multihead": f"{SEPARATE} context = com.microsoft.MultiHeadAttention<num_heads=4>(q, k, v)",
        "fused": "context = com.microsoft.Attention<num_heads=4>(e, packed, bpacked)",
    }[form]


ENDINGS = {
    "first": "z = Gather<axis=1>(e, i0)",
    "last": "z = Gather<axis=1>(e, minus)",
    "two": "a = Gather<axis=1>(e, i0) b = Gather<axis=1>(e, i1) z = Add(a, b)",
    "sliced": "a = Gather<axis=1>(e, i0) b = Slice(e, second, third, second) c = Squeeze(b, second) z = Add(a, c)",
    "mean": "z = ReduceMean<keepdims=0>(e, second)",
    "patches": "a = Slice(e, second, end, second) z = ReduceMean<keepdims=0>(a, second)",
    "counted": "a = Shape(e) b = Gather(a, i1) c = Cast<to=1>(b) d = ReduceSum<keepdims=0>(e, second) z = Div(d, c)",
    "scaled": "a = Shape(e) b = Gather(a, i1) c = Cast<to=1>(b) d = Gather<axis=1>(e, i0) z = Div(d, c)",
    "all": "z = Identity(e)",
}


def encoder(attention="computed", feed_forward="erf", ending="first", dtype=np.float32, depth=3):
    """A class token and the tokens of `x` pass through pre-norm blocks. The literal form takes 8 tokens only."""
    constants = CONSTANTS | {"nine": [-1, 9, 4, 4], "back9": [-1, 9, 16], "both": [0, 1], "each": [16] * 3}
    constants |= {"stacked": [0, -1, 4], "unstacked": [0, -1, 16], "second": [1], "minus": np.int64(-1)}
    constants |= {"end": [2**63 - 1], "token": (1, 1, 16), "ones": [1, 1], "head": (16, 5)}
    body = """dims = Shape(x) batch = Gather(dims, none) wide = Concat<axis=0>(batch, ones) cls = Expand(token, wide)
        x0 = Concat<axis=1>(cls, x) """
    if attention == "masked":
        body += "level = Gather<axis=2>(x0, none) pairs2 = Transpose<perm=[0,2,1]>(level) square = Mul(level, pairs2) "
        body += "bias = Unsqueeze(square, second) "
    layer = f"""e = LayerNormalization(IN, scale) {_attention(attention)} out = MatMul(context, wo) sum = Add(out, IN)
        n = LayerNormalization(sum, scale) {FEED_FORWARD[feed_forward]}
        OUT = Add(z, sum) """
    for at in range(depth):
        own = {*re.findall(r"(\w+)(?=(?:, \w+)* = )", layer), "wq", "wk", "wv", "wo", "w1", "w2", "b1", "packed"}
        names = {name: f"{name}_{at}" for name in sorted(own)} | {"IN": f"x{at}", "OUT": f"x{at + 1}"}
        constants |= {new: constants[name] for name, new in names.items() if name in constants}
        body += re.sub(r"\w+", lambda word, names=names: names.get(word[0], word[0]), layer)
    body += f"e = LayerNormalization(x{depth}, scale) {ENDINGS[ending]} y = MatMul(z, head)"
    used = {name: value for name, value in constants.items() if name in re.findall(r"\w+", body)}
    kind, tokens = "float16" if dtype == np.float16 else "float", 8 if attention == "literal" else "T"
    signature = f"({kind}[N,{tokens},16] x) => ({kind}[N,{'?,' * (ending == 'all')}5] y)"
    return build(signature, body, opset=23, ir=11, dtype=dtype, **used)


def traced(source, tokens=8):
    """The structure of an encoder, or of a net made from one."""
    net = source if isinstance(source, Net) else load(source).net
    inputs = describe(net.inputs, {}, {})
    feed = {
        "x": normal(1, tokens, 16).astype(helper.tensor_dtype_to_np_dtype(net.inputs[0].type.tensor_type.elem_type))
    }
    return Structure(net, observe(Engine(), net, inputs, feed)[0])
