"""The op table: one `Op` record for each `(domain, op_type)`. `record.py` explains the fields."""

from functools import cache

from ..core.net import Node
from . import (
    attention,
    attention_gradients,
    convolution,
    elementwise,
    fused_norms,
    grouped,
    indexing,
    normalising,
    pictures,
    products,
    recurrent,
    reducing,
    reshaping,
    sizing,
    slopes,
    spatial,
    through_time,
    weighted,
)
from .elementwise import general_units, linear_units, rectifier_units
from .record import Op, Trait

ONNX = ""  # the domain of the standard ops
ORT = "com.microsoft"  # the domain of onnxruntime's own ops
ML = "ai.onnx.ml"  # the domain of the ops for classical machine learning

# A row is a domain, one or more op types separated by spaces, and the record that they share.
_ROWS: list[tuple[str, str, Op]] = [
    # Arithmetic
    (ONNX, "Identity", Op(linear_units, elementwise.identity_gradient, traits=Trait.COPIES)),
    (ONNX, "Cast", Op(elementwise.cast_units, elementwise.identity_gradient, traits=Trait.COPIES)),
    (ONNX, "CastLike", Op(elementwise.cast_units, elementwise.identity_gradient)),
    (ONNX, "Dropout", Op(elementwise.dropout_units, elementwise.identity_gradient, traits=Trait.COPIES)),
    (ONNX, "Add Sum", Op(elementwise.add_units, elementwise.add_gradient, traits=Trait.MILD)),
    (ONNX, "Sub", Op(elementwise.add_units, elementwise.subtract_gradient, traits=Trait.MILD)),
    (ONNX, "Mean", Op(elementwise.add_units, elementwise.mean_gradient)),
    (ONNX, "Neg", Op(linear_units, elementwise.negate_gradient, traits=Trait.MILD)),
    (ONNX, "Mul", Op(linear_units, elementwise.multiply_gradient, traits=Trait.MILD)),
    (ONNX, "Div", Op(elementwise.divide_units, elementwise.divide_gradient)),
    (ONNX, "Pow", Op(general_units, elementwise.power_gradient)),
    (ONNX, "Where", Op(general_units, elementwise.where_gradient)),
    (ONNX, "Max Min", Op(general_units, elementwise.min_max_gradient)),
    (ONNX, "Clip", Op(general_units, elementwise.min_max_gradient, traits=Trait.MILD)),
    (ONNX, "IsNaN IsInf Equal Not And Or Xor", Op(general_units)),
    (ONNX, "Greater GreaterOrEqual Less LessOrEqual", Op(general_units, traits=Trait.COMPARES)),
    # Activations, and other functions of one value
    (ONNX, "Relu Abs", Op(rectifier_units, slopes.formula_gradient, traits=Trait.MILD)),
    (ONNX, "LeakyRelu PRelu", Op(rectifier_units, slopes.leaky_relu_gradient, traits=Trait.MILD)),
    (ONNX, "ThresholdedRelu Shrink", Op(general_units, slopes.formula_gradient)),
    (ONNX, "HardSwish Sigmoid Tanh", Op(general_units, slopes.formula_gradient, traits=Trait.MILD)),
    (ONNX, "Erf", Op(general_units, slopes.formula_gradient, traits=Trait.MILD)),
    (ONNX, "Exp Log Sqrt Reciprocal", Op(general_units, slopes.formula_gradient)),
    (ONNX, "Sin Cos Tan Asin Acos Acosh Atanh", Op(general_units, slopes.formula_gradient)),
    (ONNX, "HardSigmoid", Op(general_units, slopes.hard_sigmoid_gradient, traits=Trait.MILD)),
    (ONNX, "Gelu", Op(general_units, slopes.gelu_gradient, traits=Trait.MILD)),
    (ORT, "Gelu BiasGelu FastGelu", Op(general_units, slopes.gelu_gradient, size=sizing.same_size, traits=Trait.MILD)),
    (ORT, "QuickGelu", Op(general_units, slopes.numeric_gradient, size=sizing.same_size, traits=Trait.MILD)),
    (ONNX, "Elu Selu Mish Swish Softplus", Op(general_units, slopes.numeric_gradient, traits=Trait.MILD)),
    (ONNX, "Celu Softsign", Op(general_units, slopes.numeric_gradient)),
    (ONNX, "Atan Sinh Cosh Asinh", Op(general_units, slopes.numeric_gradient)),
    (ONNX, "Sign Floor Ceil", Op(general_units, slopes.zero_gradient)),
    (ONNX, "Round", Op(general_units, slopes.zero_gradient, traits=Trait.DISCONTINUOUS)),
    (ONNX, "Hardmax", Op(gradient=slopes.zero_gradient, traits=Trait.CLASSIFIES)),
    (ONNX, "RandomNormalLike RandomUniformLike", Op(gradient=slopes.zero_gradient)),
    # Normalisations
    (ONNX, "Softmax LogSoftmax", Op(normalising.softmax_units, normalising.softmax_gradient, traits=Trait.CLASSIFIES)),
    (
        ONNX,
        "BatchNormalization InstanceNormalization",
        Op(normalising.channel_norm_units, normalising.channel_norm_gradient, picture=pictures.channels_first),
    ),
    (
        ONNX,
        "GroupNormalization",
        Op(
            normalising.group_norm_units,
            normalising.channel_norm_gradient,
            size=sizing.same_size,
            picture=pictures.channels_first,
        ),
    ),
    (
        ONNX,
        "LayerNormalization RMSNormalization SimplifiedLayerNormalization",
        Op(
            normalising.layer_norm_units,
            normalising.layer_norm_gradient,
            size=sizing.same_size,
            picture=pictures.on_last_axes,
            traits=Trait.LAYER_NORM,
        ),
    ),
    (
        ORT,
        "SkipLayerNormalization SkipSimplifiedLayerNormalization",
        Op(
            fused_norms.skip_norm_units,
            normalising.layer_norm_gradient,
            size=sizing.same_size,
            outputs=(0, 3),
            traits=Trait.LAYER_NORM,
        ),
    ),
    (
        ORT,
        "EmbedLayerNormalization",
        Op(
            gradient=fused_norms.embed_norm_gradient,
            size=sizing.embed_norm_size,
            outputs=(0, 2),
            weights=(2, 3, 4),
            traits=Trait.LAYER_NORM,
        ),
    ),
    (ONNX, "LpNormalization", Op(gradient=normalising.lp_norm_gradient)),
    (ONNX, "LRN", Op(gradient=normalising.lrn_gradient, picture=pictures.channels_first)),
    # Reductions
    (ONNX, "ReduceMean ReduceMax ReduceMin", Op(reducing.units, reducing.gradient, picture=pictures.reduced)),
    (ONNX, "ReduceSum ReduceProd", Op(reducing.units, reducing.gradient)),
    (ONNX, "ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum ReduceLogSumExp", Op(reducing.units, reducing.gradient)),
    # Shapes
    (ONNX, "Squeeze", Op(reshaping.squeeze_units, reshaping.reshape_gradient, traits=Trait.REGROUPS)),
    (ONNX, "Unsqueeze", Op(reshaping.regroup_units, reshaping.reshape_gradient, traits=Trait.REGROUPS)),
    (
        ONNX,
        "Flatten",
        Op(reshaping.regroup_units, reshaping.reshape_gradient, size=sizing.flatten_size, traits=Trait.REGROUPS),
    ),
    (
        ONNX,
        "Reshape",
        Op(reshaping.reshape_units, reshaping.reshape_gradient, size=sizing.reshape_size, traits=Trait.REGROUPS),
    ),
    (
        ONNX,
        "Transpose",
        Op(
            reshaping.transpose_units,
            reshaping.transpose_gradient,
            picture=pictures.transposed,
            traits=Trait.TRANSPOSES,
        ),
    ),
    (ONNX, "Expand", Op(reshaping.expand_units, elementwise.identity_gradient, size=sizing.expand_size)),
    (ONNX, "Tile", Op(gradient=reshaping.tile_gradient, size=sizing.resize_size)),
    (ONNX, "DepthToSpace", Op(gradient=reshaping.depth_to_space_gradient, picture=pictures.unfolded)),
    (ONNX, "SpaceToDepth", Op(gradient=reshaping.space_to_depth_gradient)),
    (ONNX, "Shape", Op(reshaping.shape_units, traits=Trait.READS_SHAPE)),
    (ONNX, "Size", Op(traits=Trait.READS_SHAPE)),
    (ONNX, "Range", Op(size=sizing.range_size)),
    (ONNX, "ConstantOfShape", Op(size=sizing.constant_of_shape_size)),
    # Indexing
    (ONNX, "Concat", Op(indexing.concat_units, indexing.concat_gradient, picture=pictures.along_axis)),
    (
        ONNX,
        "Split",
        Op(
            indexing.split_units, indexing.split_gradient, picture=pictures.along_axis, outputs=None, traits=Trait.PICKS
        ),
    ),
    (
        ONNX,
        "Slice",
        Op(
            indexing.slice_units,
            indexing.slice_gradient,
            size=sizing.slice_size,
            picture=pictures.sliced,
            traits=Trait.PICKS,
        ),
    ),
    (ONNX, "Gather", Op(indexing.gather_units, indexing.gather_gradient, weights=(0,), traits=Trait.PICKS)),
    (ONNX, "GatherElements", Op(gradient=indexing.gather_elements_gradient)),
    (ONNX, "CumSum", Op(gradient=indexing.cumsum_gradient)),
    # Decisions
    (ONNX, "ArgMax", Op(traits=Trait.DISCONTINUOUS | Trait.CLASSIFIES)),
    (ONNX, "ArgMin TopK", Op(traits=Trait.DISCONTINUOUS)),
    (ONNX, "NonMaxSuppression NonZero", Op(traits=Trait.SELECTS | Trait.DISCONTINUOUS)),
    (ONNX, "Compress Unique", Op(traits=Trait.SELECTS)),
    (ML, "ZipMap", Op(traits=Trait.CLASSIFIES)),
    # Pooling, padding and resizing
    (
        ONNX,
        "MaxPool",
        Op(spatial.pool_units, spatial.max_pool_gradient, picture=pictures.windowed, traits=Trait.SPATIAL),
    ),
    (
        ONNX,
        "AveragePool",
        Op(spatial.pool_units, spatial.summing_pool_gradient, picture=pictures.windowed, traits=Trait.SPATIAL),
    ),
    (ONNX, "LpPool", Op(spatial.pool_units, spatial.summing_pool_gradient)),
    (
        ONNX,
        "GlobalMaxPool GlobalAveragePool",
        Op(spatial.pool_units, reducing.gradient, picture=pictures.globally_pooled, traits=Trait.SPATIAL),
    ),
    (ONNX, "GlobalLpPool", Op(spatial.pool_units, reducing.gradient)),
    (ONNX, "Pad", Op(spatial.pad_units, spatial.pad_gradient, size=sizing.pad_size, picture=pictures.padded)),
    (
        ONNX,
        "Resize Upsample",
        Op(spatial.resize_units, spatial.resize_gradient, size=sizing.resize_size, picture=pictures.resized),
    ),
    # Ops with weights. For a node that is a layer, `weighted.trace_layer` takes the place of the unit rule.
    (
        ONNX,
        "Conv ConvTranspose",
        Op(
            convolution.units,
            convolution.gradient,
            convolution.macs,
            picture=pictures.windowed,
            weights=(1,),
            traits=Trait.SPATIAL,
        ),
    ),
    (ONNX, "Gemm", Op(weighted.refuse_computed_weights, weighted.gemm_gradient, weighted.matmul_macs, weights=(0, 1))),
    (
        ONNX,
        "MatMul",
        Op(
            products.units,
            weighted.matmul_gradient,
            weighted.matmul_macs,
            picture=pictures.on_last_axes,
            weights=(0, 1),
        ),
    ),
    (
        ORT,
        "FusedMatMul TransposeMatMul",
        Op(products.units, products.fused_matmul_gradient, weighted.matmul_macs, products.size, weights=(0, 1)),
    ),
    (
        ONNX,
        "Einsum",
        Op(products.units, products.einsum_gradient, products.einsum_macs, products.size, weights=(0, 1, 2)),
    ),
    (ONNX, "LSTM GRU RNN", Op(recurrent.units, through_time.gradient, recurrent.macs, outputs=None, weights=(1, 2))),
    # Fused attention
    (ONNX, "Attention", Op(attention.fused_units, attention_gradients.fused_gradient, attention.fused_macs)),
    (
        ORT,
        "MultiHeadAttention",
        Op(attention.fused_units, attention_gradients.fused_gradient, attention.fused_macs, sizing.attention_size),
    ),
    (
        ORT,
        "Attention",
        Op(
            attention.packed_units,
            attention_gradients.packed_gradient,
            attention.packed_macs,
            sizing.attention_size,
            weights=(1,),
        ),
    ),
    (
        ORT,
        "GroupQueryAttention",
        Op(grouped.units, grouped.gradient, attention.fused_macs, sizing.attention_size, outputs=(0, 1, 2)),
    ),
    (ONNX, "RotaryEmbedding", Op(attention.rotary_units, attention_gradients.rotary_gradient)),
    (ORT, "RotaryEmbedding", Op(attention.rotary_units, attention_gradients.rotary_gradient, size=sizing.same_size)),
    # Quantised ops, which are listed so that the user is told why nothing around them narrows
    (ONNX, "QuantizeLinear DynamicQuantizeLinear", Op(weighted.refuse_quantised, traits=Trait.DISCONTINUOUS)),
    (ONNX, "DequantizeLinear", Op(weighted.refuse_quantised)),
    (ONNX, "QLinearConv QLinearMatMul ConvInteger MatMulInteger", Op(weighted.refuse_quantised)),
    (ORT, "QuantizeLinear", Op(weighted.refuse_quantised, traits=Trait.DISCONTINUOUS)),
    (ORT, "DequantizeLinear DynamicQuantizeMatMul", Op(weighted.refuse_quantised)),
    (ORT, "MatMulNBits QGemm QAttention", Op(weighted.refuse_quantised)),
]
OPS = {(domain, op_type): op for domain, names, op in _ROWS for op_type in names.split()}


def op_of(node: Node) -> Op:
    """Return the record for a node's op. That of an unknown op has no rules."""
    return OPS.get((node.domain, node.op)) or Op()


def has_trait(node: Node, traits: Trait) -> bool:
    """Whether a node's op has any of the `traits`."""
    return bool(op_of(node).traits & traits)


@cache
def op_types(traits: Trait) -> frozenset[str]:
    """Return the types of the ops that have any of the `traits`. Unlike `has_trait`, this ignores their domains."""
    return frozenset(op_type for (_, op_type), op in OPS.items() if op.traits & traits)


def is_pointwise(node: Node) -> bool:
    """Whether each output element depends only on the input elements at its place."""
    return op_of(node).units in elementwise.UNIT_RULES


def is_quantised(node: Node) -> bool:
    """Whether a node makes or reads quantised values."""
    return op_of(node).units is weighted.refuse_quantised
