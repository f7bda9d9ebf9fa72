"""The op table: one record for each `(domain, op_type)`."""

from collections.abc import Callable
from dataclasses import dataclass

from ..core.net import Net, Node
from ..layers.layer import Layer
from ..shapes.observed import Observed
from ..units.tracer import Tracer
from . import (
    attention,
    convolution,
    elementwise,
    fused_norms,
    grouped,
    indexing,
    normalising,
    products,
    recurrent,
    reshaping,
    sizing,
    spatial,
    tables,
    through_time,
    weighted,
)
from .elementwise import general, linear, rectifier, slope
from .tape import Gradient, Shape

ORT = "com.microsoft"
QUANTISED = weighted.QUANTISED


@dataclass(frozen=True)
class Op:
    units: Callable[[Tracer, Node], object] | None = None  # without it, the op freezes the groups that it reads
    gradient: Gradient | None = None  # without it, the op is a gap in the backward pass
    macs: Callable[[Node, list[Shape], list[Shape]], int] | None = None  # from input and output shapes; () if absent
    size: Callable[[sizing.Facts, Node], sizing.Dims] | None = None  # without it, stock shape inference
    outputs: tuple[int, ...] | None = (0,)  # those that `gradient` accounts for; None for all


_TABLE: list[tuple[str, str, Op]] = [
    ("", "Identity", Op(linear, elementwise.identity_gradient)),
    ("", "Cast CastLike", Op(elementwise.cast, elementwise.identity_gradient)),
    ("", "Dropout", Op(elementwise.dropout, elementwise.identity_gradient)),
    ("", "Add Sum", Op(elementwise.add, elementwise.add_gradient)),
    ("", "Sub", Op(elementwise.add, elementwise.subtract_gradient)),
    ("", "Mean", Op(elementwise.add, elementwise.mean_gradient)),
    ("", "Neg", Op(linear, elementwise.subtract_gradient)),
    ("", "Mul", Op(linear, elementwise.multiply_gradient)),
    ("", "Div", Op(elementwise.divide, elementwise.divide_gradient)),
    ("", "Pow", Op(general, elementwise.power_gradient)),
    ("", "Where", Op(general, elementwise.where_gradient)),
    ("", "Max Min Clip", Op(general, elementwise.chosen_gradient)),
    ("", "Relu", Op(rectifier, slope(lambda t, x, y: t.ones_where(t.Greater(y, 0.0))))),
    ("", "Abs", Op(rectifier, slope(lambda t, x, y: t.Sign(x)))),
    ("", "LeakyRelu PRelu", Op(rectifier, elementwise.leaky_gradient)),
    ("", "ThresholdedRelu Shrink", Op(general, slope(lambda t, x, y: t.Abs(t.Sign(y))))),
    ("", "HardSigmoid", Op(general, elementwise.hard_sigmoid_gradient)),
    ("", "HardSwish", Op(general, slope(elementwise.hard_swish_slope))),
    ("", "Gelu", Op(general, elementwise.gelu_gradient)),
    (ORT, "Gelu BiasGelu FastGelu", Op(general, elementwise.gelu_gradient, size=sizing.same)),
    (ORT, "QuickGelu", Op(general, elementwise.numeric, size=sizing.same)),
    ("", "Elu Selu Celu Mish Swish Softplus Softsign Atan Sinh Cosh Asinh", Op(general, elementwise.numeric)),
    ("", "Sigmoid", Op(general, slope(lambda t, x, y: t.Sub(y, t.Mul(y, y))))),
    ("", "Tanh", Op(general, slope(lambda t, x, y: t.Sub(1.0, t.Mul(y, y))))),
    ("", "Erf", Op(general, slope(elementwise.erf_slope))),
    ("", "Exp", Op(general, slope(lambda t, x, y: y))),
    ("", "Log", Op(general, slope(lambda t, x, y: t.Reciprocal(x)))),
    ("", "Sqrt", Op(general, slope(lambda t, x, y: t.Div(0.5, t.Max(y, 1e-12))))),
    ("", "Reciprocal", Op(general, slope(lambda t, x, y: t.Neg(t.Mul(y, y))))),
    ("", "Sin", Op(general, slope(lambda t, x, y: t.Cos(x)))),
    ("", "Cos", Op(general, slope(lambda t, x, y: t.Neg(t.Sin(x))))),
    ("", "Tan", Op(general, slope(lambda t, x, y: t.Add(1.0, t.Mul(y, y))))),
    ("", "Asin", Op(general, slope(lambda t, x, y: t.Div(1.0, t.Max(t.Cos(y), 1e-6))))),
    ("", "Acos", Op(general, slope(lambda t, x, y: t.Div(-1.0, t.Max(t.Sin(y), 1e-6))))),
    ("", "Acosh", Op(general, slope(lambda t, x, y: t.Div(1.0, t.Max(t.Sinh(y), 1e-6))))),
    ("", "Atanh", Op(general, slope(lambda t, x, y: t.Div(1.0, t.Sub(1.0, t.Mul(x, x)))))),
    ("", "Sign Floor Ceil Round", Op(general, elementwise.zero_gradient)),
    ("", "Hardmax RandomNormalLike RandomUniformLike", Op(None, elementwise.zero_gradient)),
    ("", "IsNaN IsInf Greater GreaterOrEqual Less LessOrEqual Equal Not And Or Xor", Op(general)),
    ("", "Softmax LogSoftmax", Op(normalising.softmax, normalising.softmax_gradient)),
    ("", "BatchNormalization InstanceNormalization", Op(normalising.channel_norm, normalising.channel_norm_gradient)),
    ("", "GroupNormalization", Op(normalising.group_norm, normalising.channel_norm_gradient, size=sizing.same)),
    (
        "",
        "LayerNormalization RMSNormalization SimplifiedLayerNormalization",
        Op(normalising.layer_norm, normalising.layer_norm_gradient, size=sizing.same),
    ),
    (
        ORT,
        "SkipLayerNormalization SkipSimplifiedLayerNormalization",
        Op(fused_norms.skip_units, normalising.layer_norm_gradient, size=sizing.same, outputs=(0, 3)),
    ),
    (ORT, "EmbedLayerNormalization", Op(None, fused_norms.embed_gradient, size=sizing.embedded, outputs=(0, 2))),
    ("", "LpNormalization", Op(None, normalising.lp_norm_gradient)),
    ("", "LRN", Op(None, normalising.lrn_gradient)),
    ("", "ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd", Op(normalising.reduce, normalising.reduce_gradient)),
    ("", "ReduceL1 ReduceL2 ReduceSumSquare", Op(normalising.reduce, normalising.reduce_gradient)),
    ("", "ReduceLogSum ReduceLogSumExp", Op(normalising.reduce, normalising.reduce_gradient)),
    ("", "Squeeze", Op(reshaping.squeeze, reshaping.reshape_gradient)),
    ("", "Unsqueeze", Op(reshaping.regroup, reshaping.reshape_gradient)),
    ("", "Flatten", Op(reshaping.regroup, reshaping.reshape_gradient, size=sizing.flatten)),
    ("", "Reshape", Op(reshaping.reshape, reshaping.reshape_gradient, size=sizing.reshape)),
    ("", "Transpose", Op(reshaping.transpose, reshaping.transpose_gradient)),
    ("", "Expand", Op(reshaping.expand, elementwise.identity_gradient, size=sizing.expand)),
    ("", "Tile", Op(None, reshaping.tile_gradient, size=sizing.resize)),
    ("", "DepthToSpace", Op(None, reshaping.depth_to_space_gradient)),
    ("", "SpaceToDepth", Op(None, reshaping.space_to_depth_gradient)),
    ("", "Shape", Op(reshaping.shape)),
    ("", "Range", Op(size=sizing.range_)),
    ("", "ConstantOfShape", Op(size=lambda p, node: p.operand(node, "", 0))),
    ("", "Concat", Op(indexing.concat, indexing.concat_gradient)),
    ("", "Split", Op(indexing.split, indexing.split_gradient, outputs=None)),
    ("", "Slice", Op(indexing.slice_, indexing.slice_gradient, size=sizing.slice_)),
    ("", "Gather", Op(indexing.gather, indexing.gather_gradient)),
    ("", "GatherElements", Op(None, indexing.gather_elements_gradient)),
    ("", "CumSum", Op(None, indexing.cumsum_gradient)),
    ("", "MaxPool", Op(spatial.pool, spatial.max_pool_gradient)),
    ("", "AveragePool LpPool", Op(spatial.pool, spatial.summing_pool_gradient)),
    ("", "GlobalMaxPool GlobalAveragePool GlobalLpPool", Op(spatial.pool, normalising.reduce_gradient)),
    ("", "Pad", Op(spatial.pad, spatial.pad_gradient, size=sizing.pad)),
    ("", "Resize Upsample", Op(spatial.resize, spatial.resize_gradient, size=sizing.resize)),
    ("", "Conv ConvTranspose", Op(convolution.units, convolution.gradient, convolution.macs)),
    ("", "Gemm", Op(weighted.computed_weights, weighted.gemm_gradient, weighted.matmul_macs)),
    ("", "MatMul", Op(products.units, weighted.matmul_gradient, weighted.matmul_macs)),
    (
        ORT,
        "FusedMatMul TransposeMatMul",
        Op(products.units, products.fused_matmul_gradient, weighted.matmul_macs, products.size),
    ),
    ("", "Einsum", Op(products.units, products.einsum_gradient, products.einsum_macs, products.size)),
    ("", "LSTM GRU RNN", Op(recurrent.units, through_time.gradient, recurrent.macs, outputs=None)),
    ("", "Attention", Op(attention.fused, attention.fused_gradient, attention.fused_macs)),
    (ORT, "MultiHeadAttention", Op(attention.fused, attention.fused_gradient, attention.fused_macs, sizing.attention)),
    (ORT, "Attention", Op(attention.packed, attention.packed_gradient, attention.packed_macs, sizing.attention)),
    (
        ORT,
        "GroupQueryAttention",
        Op(grouped.units, grouped.gradient, attention.fused_macs, sizing.attention, (0, 1, 2)),
    ),
    ("", "RotaryEmbedding", Op(attention.rotary, attention.rotary_gradient)),
    (ORT, "RotaryEmbedding", Op(attention.rotary, attention.rotary_gradient, size=sizing.same)),
    ("", "QuantizeLinear DequantizeLinear DynamicQuantizeLinear", Op(weighted.quantised)),
    ("", "QLinearConv QLinearMatMul ConvInteger MatMulInteger", Op(weighted.quantised)),
    (ORT, "QuantizeLinear DequantizeLinear DynamicQuantizeMatMul", Op(weighted.quantised)),
    (ORT, "MatMulNBits QGemm QAttention", Op(weighted.quantised)),
]
OPS = {(domain, name): op for domain, names, op in _TABLE for name in names.split()}
_POINTWISE = (linear, rectifier, general, elementwise.add, elementwise.divide, elementwise.cast, elementwise.dropout)


def op_of(node: Node) -> Op:
    return OPS.get((node.domain, node.op)) or Op()


def is_pointwise(node: Node) -> bool:
    """Whether each output element depends only on the input elements at its place."""
    return op_of(node).units in _POINTWISE


def is_quantised(node: Node) -> bool:
    return op_of(node).units is weighted.quantised


def trace(net: Net, seen: Observed, layers: dict[int, Layer]) -> Tracer:
    starts = tables.Starts()
    while not (found := tables.find_starts(t := _trace(net, seen, layers, starts))).keys() <= starts.keys():
        starts = found | starts
    return t


def _trace(net: Net, seen: Observed, layers: dict[int, Layer], starts: tables.Starts) -> Tracer:
    t = Tracer(net, seen, layers)
    tails = {key for layer in layers.values() for key in layer.tail}
    for node in tables.visit(t, starts):
        tracked = [name for name in node.reads if name in t.labels]
        if node.key in layers:
            weighted.layer(t, node, layers[node.key])
        if node.key in tails or (layers[node.key].affine if node.key in layers else not tracked):
            continue
        if node.captures:
            t.refuse(node, f"a subgraph of {node} reads it")
        elif rule := op_of(node).units:
            if all(name in seen.shape for name in (*node.inputs, node.outputs[0]) if name):
                rule(t, node)
            else:
                t.refuse(node, f"{node} works on values that are not tensors")
        else:
            t.refuse(node, f"{node} has no rule")
        for name in node.outputs:
            if name in t.labels and name not in t.writers:
                t.writers[name] = frozenset().union(*(t.writers[source] for source in tracked))
    for name in net.outputs:
        t.freeze(t.labels.get(name), f"it is the graph output '{name}'")
    return t
