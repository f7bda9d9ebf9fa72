"""The op table: how units pass through each `(domain, op_type)`. An op that is not here freezes what it reads."""

from collections.abc import Callable

from ..layers import Layer
from ..net import Net, Node
from ..observed import Observed
from ..tracer import Tracer
from . import attention, elementwise, indexing, reshaping, spatial, weighted

Rule = Callable[[Tracer, Node], object]
ORT = "com.microsoft"
QUANTISED = weighted.QUANTISED

_TABLE: list[tuple[str, str, Rule]] = [
    ("", "Identity Neg Mul", elementwise.linear),
    ("", "Relu LeakyRelu PRelu Abs", elementwise.rectifier),
    ("", "Sigmoid Tanh Elu Selu Celu Gelu Mish Swish Softplus Softsign HardSigmoid HardSwish", elementwise.general),
    ("", "ThresholdedRelu Shrink Clip Erf Exp Log Sqrt Reciprocal Pow Sign Floor Ceil Round", elementwise.general),
    ("", "Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Max Min Where IsNaN IsInf", elementwise.general),
    ("", "Greater GreaterOrEqual Less LessOrEqual Equal Not And Or Xor", elementwise.general),
    (ORT, "Gelu BiasGelu FastGelu QuickGelu", elementwise.general),
    ("", "Add Sub Sum Mean", elementwise.add),
    ("", "Div", elementwise.divide),
    ("", "Cast CastLike", elementwise.cast),
    ("", "Dropout", elementwise.dropout),
    ("", "BatchNormalization InstanceNormalization", elementwise.channel_norm),
    ("", "Softmax LogSoftmax", elementwise.softmax),
    ("", "LayerNormalization RMSNormalization SimplifiedLayerNormalization", elementwise.layer_norm),
    ("", "ReduceMean ReduceSum ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2", elementwise.reduce),
    ("", "ReduceSumSquare ReduceLogSum ReduceLogSumExp", elementwise.reduce),
    ("", "Flatten Squeeze Unsqueeze", reshaping.regroup),
    ("", "Reshape", reshaping.reshape),
    ("", "Transpose", reshaping.transpose),
    ("", "Expand", reshaping.expand),
    ("", "Shape", reshaping.shape),
    ("", "Concat", indexing.concat),
    ("", "Split", indexing.split),
    ("", "Slice", indexing.slice_),
    ("", "Gather", indexing.gather),
    ("", "MaxPool AveragePool LpPool GlobalMaxPool GlobalAveragePool GlobalLpPool", spatial.pool),
    ("", "Pad", spatial.pad),
    ("", "Resize Upsample", spatial.resize),
    ("", "Conv ConvTranspose", weighted.convolution),
    ("", "Gemm", weighted.computed_weights),
    ("", "MatMul", weighted.matmul),
    ("", "Attention", attention.fused),
    (ORT, "MultiHeadAttention", attention.fused),
    ("", "RotaryEmbedding", attention.rotary),
    (ORT, "RotaryEmbedding", attention.rotary),
    (ORT, "Attention", attention.packed),
    ("", "QuantizeLinear DequantizeLinear DynamicQuantizeLinear", weighted.quantised),
    ("", "QLinearConv QLinearMatMul ConvInteger MatMulInteger", weighted.quantised),
    (ORT, "QuantizeLinear DequantizeLinear DynamicQuantizeMatMul MatMulNBits QGemm QAttention", weighted.quantised),
]
RULES: dict[tuple[str, str], Rule] = {(domain, op): rule for domain, ops, rule in _TABLE for op in ops.split()}
_POINTWISE = (elementwise.linear, elementwise.rectifier, elementwise.general, elementwise.add, elementwise.divide)


def is_pointwise(node: Node) -> bool:
    """Whether each output element depends only on the input elements at its place."""
    return RULES.get((node.domain, node.op)) in (*_POINTWISE, elementwise.cast, elementwise.dropout)


def is_quantised(node: Node) -> bool:
    return RULES.get((node.domain, node.op)) is weighted.quantised


def trace(net: Net, seen: Observed, layers: dict[int, Layer]) -> Tracer:
    t = Tracer(net, seen, layers)
    tails = {key for layer in layers.values() for key in layer.tail}
    for node in net.nodes.values():
        tracked = [name for name in node.reads if name in t.labels]
        if node.key in layers:
            weighted.layer(t, node, layers[node.key])
        if node.key in tails or (layers[node.key].affine if node.key in layers else not tracked):
            continue
        if node.captures:
            t.refuse(node, f"a subgraph of {node} reads it")
        elif rule := RULES.get((node.domain, node.op)):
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
