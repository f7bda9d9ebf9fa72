"""Ops that normalise along some axes, Softmax among them."""

from math import prod

import numpy as np

from ..core.net import Node
from ..layers.batch_norm import is_inference_norm
from ..units.tracer import Editor, Tracer
from .reducing import allow_inexact
from .tape import MIN_DIVISOR, NoGradient, Tape

# The defaults of the `epsilon` attribute, in ONNX's ops and in onnxruntime's own.
ONNX_EPSILON = 1e-5
ORT_EPSILON = 1e-12

_SCALE = 1  # input indices of ONNX's normalisations
_BIAS = 2


def softmax_units(tracer: Tracer, node: Node) -> None:
    """Pass units through Softmax or LogSoftmax, along the axes that it does not mix."""
    rank = tracer.seen.rank(node.inputs[0])
    if tracer.net.opset >= 13:
        axes = [node.attrs.get("axis", -1) % rank]
    else:
        axes = list(range(node.attrs.get("axis", 1) % rank, rank))
    labels = tracer.mix(tracer.labels[node.inputs[0]], axes, f"{node} mixes its units")
    if labels is not None:
        tracer.derive(node.outputs[0], [labels], "general", even=False)


def channel_norm_units(tracer: Tracer, node: Node) -> None:
    """Pass channels through BatchNormalization or InstanceNormalization, whose parameters are cut with them."""
    if not is_inference_norm(node) or not all(map(tracer.net.constant, node.inputs[1:])):
        tracer.refuse(node, f"{node} is in training mode, or its parameters are computed")
        return
    source = tracer.labels[node.inputs[0]]
    reason = f"{node} normalises across its units"
    if node.op == "InstanceNormalization" and allow_inexact(tracer, node, source, range(2, source.ndim), reason):
        tracer.derive(node.outputs[0], [source], "opaque")
        return
    labels = tracer.only(node.inputs[0], 1, reason)
    if labels is not None:
        cuts = [tracer.cut(node, index, labels.ravel(), gain=index == _SCALE) for index in range(1, len(node.inputs))]
        tracer.derive(node.outputs[0], [labels], "general", cuts=cuts)


def layer_norm_units(tracer: Tracer, node: Node) -> None:
    """Pass units through a layer or RMS normalisation: inexactly if it spans one layer's units, or along other axes."""
    rank = tracer.seen.rank(node.inputs[0])
    axes = range(node.attrs.get("axis", -1) % rank, rank)
    reason = f"{node} normalises across its units"
    parameters = {index: node.inputs[index] for index in (_SCALE, _BIAS) if node.input(index)}
    has_odd_parameter = any(name in tracer.labels or tracer.seen.rank(name) > len(axes) for name in parameters.values())
    if any(node.outputs[1:]) or has_odd_parameter:
        tracer.refuse(node, reason)
        return
    source = tracer.labels[node.inputs[0]]
    if all(map(tracer.net.constant, parameters.values())) and allow_inexact(tracer, node, source, axes, reason):
        cuts = [tracer.cut(node, index, source) for index in parameters]
        tracer.derive(node.outputs[0], [source], "opaque", cuts=cuts)
        return
    labels = tracer.mix(source, axes, reason)
    if labels is not None:
        tracer.derive(node.outputs[0], [labels], "general", even=False)


def group_norm_units(tracer: Tracer, node: Node) -> None:
    """Make the channels of each group one unit. With a single group, channels are deleted singly, and inexactly."""
    count = node.attrs["num_groups"]
    reason = f"{node} normalises across its units"
    if not all(map(tracer.net.constant, node.inputs[1:])):
        tracer.refuse(node, f"the parameters of {node} are computed")
        return
    labels = tracer.only(node.inputs[0], 1, reason)
    if labels is None:
        return
    groups = tracer.fresh([count])
    if count > 1:
        tracer.tie(labels.reshape(count, -1), groups[:, None])
    elif not allow_inexact(tracer, node, labels, [1], reason):
        tracer.refuse(node, reason)
        return
    has_parameters_by_group = tracer.seen.shape[node.inputs[_SCALE]] == (count,)  # as before opset 21
    owners = groups if has_parameters_by_group else labels.ravel()
    cuts = [tracer.cut(node, index, owners) for index in (_SCALE, _BIAS)]
    tracer.derive(node.outputs[0], [labels], "opaque", cuts=cuts)

    def edit(editor: Editor) -> None:
        kept = editor.kept(groups) if count > 1 else None
        if kept:
            _, mask = kept
            editor.net.set_attribute(node.key, "num_groups", int(mask.sum()))

    tracer.edits.append(edit)


def softmax_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate Softmax or LogSoftmax."""
    y = node.outputs[0]
    axis = node.attrs.get("axis", -1)
    if node.op == "LogSoftmax":
        return tape.Sub(grad, tape.Mul(tape.Exp(y), tape.ReduceSum(grad, axes=[axis])))
    return through_softmax(tape, y, grad, axis)


def through_softmax(tape: Tape, probabilities: str, grad: str, axis: int) -> str:
    """Return the gradient at a softmax's input, from its result and the gradient at that result."""
    expected = tape.ReduceSum(tape.Mul(grad, probabilities), axes=[axis])
    return tape.Mul(probabilities, tape.Sub(grad, expected))


def _standardise(tape: Tape, node: Node, x: str, grad: str, axes: list[int]) -> tuple[str, str]:
    """Return `x` at unit variance along `axes`, and the gradient at `x`, given the gradient `grad` at that result."""
    is_centred = "RMS" not in node.op and "Simplified" not in node.op
    if is_centred:
        x = tape.Sub(x, tape.ReduceMean(x, axes=axes))
    epsilon = node.attrs.get("epsilon", ORT_EPSILON if node.domain else ONNX_EPSILON)
    variance = tape.ReduceMean(tape.Mul(x, x), axes=axes)
    inverse_std = tape.Reciprocal(tape.Sqrt(tape.Add(variance, epsilon)))

    # The result ignores a change in the length of x (and in its mean), so those parts of the gradient are taken out.
    covariance = tape.ReduceMean(tape.Mul(grad, x), axes=axes)
    along_x = tape.Mul(x, tape.Mul(covariance, tape.Mul(inverse_std, inverse_std)))
    standardised = tape.Mul(x, inverse_std)
    if is_centred:
        grad = tape.Sub(grad, tape.ReduceMean(grad, axes=axes))
    return standardised, tape.Mul(tape.Sub(grad, along_x), inverse_std)


def layer_norm_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate a layer or RMS normalisation. onnxruntime's Skip forms normalise a sum, and may also return it."""
    is_skip = bool(node.domain)
    scale_index = 2 if is_skip else _SCALE
    bias_index = None if "Simplified" in node.op else scale_index + 1
    x = node.inputs[0]
    shape = tape.shape[x]
    if is_skip:
        x = tape.Sum(*(name for at, name in enumerate(node.inputs) if name and at not in (scale_index, bias_index)))
    axes = list(range(node.attrs.get("axis", -1) % len(shape), len(shape)))
    standardised, at_x = _standardise(tape, node, x, tape.Mul(grad, node.inputs[scale_index]), axes)
    if is_skip:
        at_x = tape.add_gradients(at_x, node.outputs[3:])
    at_parameters = {scale_index: tape.Mul(grad, standardised), bias_index: grad}
    return tape.unbroadcast(at_parameters.get(index, at_x), shape, tape.shape[node.inputs[index]])


def channel_norm_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate a batch, instance or group normalisation, at its input, its scale or its bias.

    All three see their input as `[batch, groups, parameters of each group, rest]`.
    """
    if index > _BIAS or node.attrs.get("training_mode"):
        raise NoGradient
    shape = tape.shape[node.inputs[0]]
    count = prod(tape.shape[node.inputs[_SCALE]])
    groups = node.attrs.get("num_groups", count)
    grouped_shape = (shape[0], groups, count // groups, prod(shape[1:]) // count)
    parameter_shape = (groups, count // groups, 1)
    x = tape.reshaped(node.inputs[0], *grouped_shape)
    grouped_grad = tape.reshaped(grad, *grouped_shape)
    scale, _, *statistics = (tape.reshaped(name, *parameter_shape) for name in node.inputs[1:])

    if statistics:  # those that a BatchNormalization stores
        mean, variance = statistics
        inverse_std = tape.Reciprocal(tape.Sqrt(tape.Add(variance, node.attrs.get("epsilon", ONNX_EPSILON))))
        standardised = tape.Mul(tape.Sub(x, mean), inverse_std)
        gain = tape.reshaped(tape.Mul(scale, inverse_std), count, *[1] * (len(shape) - 2))
        at_x = tape.Mul(grad, gain)
    else:
        standardised, at_x = _standardise(tape, node, x, tape.Mul(grouped_grad, scale), [2, 3])
        at_x = tape.reshaped(at_x, *shape)
    if index == 0:
        return at_x
    terms = tape.Mul(grouped_grad, standardised) if index == _SCALE else grouped_grad
    return tape.reshaped(tape.unbroadcast(terms, grouped_shape, parameter_shape), *tape.shape[node.inputs[index]])


def lp_norm_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate LpNormalization, which divides by the L1 or the L2 norm."""
    x = node.inputs[0]
    y = node.outputs[0]
    axes = [node.attrs.get("axis", -1)]
    is_l1 = node.attrs.get("p") == 1
    norm_slope = tape.Sign(x) if is_l1 else y
    through_norm = tape.Mul(norm_slope, tape.ReduceSum(tape.Mul(grad, y), axes=axes))
    numerator = tape.Sub(grad, through_norm)
    norm = tape.add("ReduceL1" if is_l1 else "ReduceL2", x, axes=axes)
    return tape.Div(numerator, tape.Max(norm, MIN_DIVISOR))


def lrn_gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate LRN, which is `x / base ** beta`, where `base` sums the squares of neighbouring channels."""
    x = node.inputs[0]
    rank = len(tape.shape[x])
    channels = tape.shape[x][1]
    size = node.attrs["size"]
    beta = node.attrs.get("beta", 0.75)
    neighbours = np.tri(channels, k=(size - 1) // 2, dtype=np.float32)
    neighbours -= np.tri(channels, k=-(size // 2) - 1, dtype=np.float32)
    neighbours *= node.attrs.get("alpha", 1e-4) / size

    base = tape.Add(tape.transform(tape.Mul(x, x), rank, 1, neighbours), node.attrs.get("bias", 1.0))
    from_neighbours = tape.transform(tape.Div(tape.Mul(grad, node.outputs[0]), base), rank, 1, neighbours.T)
    direct = tape.Mul(grad, tape.Pow(base, -beta))
    return tape.Sub(direct, tape.Mul(tape.Mul(x, 2 * beta), from_neighbours))
