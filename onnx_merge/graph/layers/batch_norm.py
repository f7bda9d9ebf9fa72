"""The arithmetic of a BatchNormalization at inference: `(x - mean) / deviation × gamma + beta` for each channel."""

import numpy as np

from ...arrays import Array
from ..core.net import Net, Node
from .channels import ChannelWeights

_DEFAULT_EPSILON = 1e-5  # ONNX's


def is_inference_norm(node: Node) -> bool:
    """Whether a BatchNormalization scales and shifts each channel by its stored statistics."""
    return not node.attrs.get("training_mode") and node.attrs.get("spatial", 1) == 1 and not any(node.outputs[1:])


def stored_statistics(net: Net, node: Node) -> tuple[Array, Array]:
    """Return the mean that a BatchNormalization subtracts and the deviation that it divides by, each `[channels]`."""
    mean = net.array(node.inputs[3]).astype(float)
    variance = net.array(node.inputs[4]).astype(float)
    return mean, np.sqrt(variance + node.attrs.get("epsilon", _DEFAULT_EPSILON))


def fold_batch_norm(net: Net, node: Node, scale: Array, bias: Array) -> tuple[Array, Array]:
    """Return the scale and bias of `x × scale + bias` followed by a BatchNormalization. All are `[channels]`."""
    gamma, beta = ChannelWeights(node.key, weight_input=1, bias_input=2, axis=1).read(net)
    mean, deviation = stored_statistics(net, node)
    factor = gamma.ravel() / deviation
    return scale * factor, (bias - mean) * factor + beta
