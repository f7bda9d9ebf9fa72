"""The gradient of each op, as further nodes."""

from . import attention, elementwise, indexing, spatial, weighted
from .tape import Gradient

ORT = "com.microsoft"
_TABLE: list[tuple[str, str, Gradient]] = [
    ("", "Identity Cast CastLike Dropout Expand", elementwise.identity),
    ("", "Sign Floor Ceil Round RandomNormalLike RandomUniformLike", elementwise.flat),
    (
        "",
        "LeakyRelu PRelu Abs Elu Selu Celu Gelu Mish Swish Softplus Softsign HardSigmoid HardSwish",
        elementwise.numeric,
    ),
    ("", "ThresholdedRelu Shrink Clip Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh", elementwise.numeric),
    (ORT, "Gelu BiasGelu FastGelu QuickGelu", elementwise.numeric),
    ("", "Add Sum", elementwise.add),
    ("", "Sub Neg", elementwise.subtract),
    ("", "Mean", elementwise.mean),
    ("", "Mul", elementwise.multiply),
    ("", "Div", elementwise.divide),
    ("", "Pow", elementwise.power),
    ("", "Where", elementwise.where),
    ("", "Max Min", elementwise.chosen),
    *[("", op, getattr(elementwise, op.lower())) for op in "Relu Sigmoid Tanh Exp Log Sqrt Reciprocal Erf".split()],
    ("", "Softmax LogSoftmax", elementwise.softmax),
    ("", "ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceSumSquare", elementwise.reduce),
    ("", "ReduceLogSum ReduceLogSumExp GlobalMaxPool GlobalAveragePool GlobalLpPool", elementwise.reduce),
    ("", "LayerNormalization RMSNormalization SimplifiedLayerNormalization", elementwise.normalisation),
    ("", "BatchNormalization InstanceNormalization", elementwise.normalisation),
    ("", "Reshape Flatten Squeeze Unsqueeze", indexing.reshape),
    ("", "Transpose", indexing.transpose),
    ("", "Concat", indexing.concat),
    ("", "Split", indexing.split),
    ("", "Slice", indexing.slice_),
    ("", "Pad", indexing.pad),
    ("", "Gather", indexing.gather),
    ("", "GatherElements", indexing.gather_elements),
    ("", "DepthToSpace", indexing.depth_to_space),
    ("", "MaxPool", spatial.max_pool),
    ("", "AveragePool LpPool", spatial.summing_pool),
    ("", "Resize", spatial.resize),
    ("", "Gemm", weighted.gemm),
    ("", "MatMul", weighted.matmul),
    ("", "Conv ConvTranspose", weighted.convolution),
    ("", "Attention", attention.fused),
    (ORT, "MultiHeadAttention", attention.fused),
    (ORT, "Attention", attention.packed),
    ("", "RotaryEmbedding", attention.rotary),
    (ORT, "RotaryEmbedding", attention.rotary),
]
GRADIENTS = {(domain, op): rule for domain, ops, rule in _TABLE for op in ops.split()}
