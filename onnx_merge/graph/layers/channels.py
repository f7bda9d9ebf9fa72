"""Reads and writes the weights of a node that has a set of its own for each output channel.

That is the kernel and bias of a depthwise Conv, and the scale and bias of a normalisation. Neither is a `Layer`, since
it does not mix channels. Multiplying a channel's weights and bias by a number multiplies that channel of the node's
output by it. The same holds for any other Conv, so those are covered too.
"""

from dataclasses import dataclass

import numpy as np

from ...arrays import Array, is_float
from ..core.net import Net, Node

_ORT = "com.microsoft"
_PER_CHANNEL_GROUP_NORM = 21  # the opset from which GroupNormalization has a scale for each channel, not each group


@dataclass(frozen=True)
class _WeightInputs:
    """Where an op takes its weights, and along which axis of its first output the channels lie."""

    weight: int
    bias: int | None  # None if the op can have no bias
    axis: int


_OPS = {
    ("", "Conv"): _WeightInputs(weight=1, bias=2, axis=1),
    ("", "ConvTranspose"): _WeightInputs(weight=1, bias=2, axis=1),
    ("", "BatchNormalization"): _WeightInputs(weight=1, bias=2, axis=1),
    ("", "InstanceNormalization"): _WeightInputs(weight=1, bias=2, axis=1),
    ("", "GroupNormalization"): _WeightInputs(weight=1, bias=2, axis=1),
    ("", "LayerNormalization"): _WeightInputs(weight=1, bias=2, axis=-1),
    ("", "RMSNormalization"): _WeightInputs(weight=1, bias=None, axis=-1),
    ("", "SimplifiedLayerNormalization"): _WeightInputs(weight=1, bias=None, axis=-1),
    (_ORT, "SkipLayerNormalization"): _WeightInputs(weight=2, bias=3, axis=-1),
    (_ORT, "SkipSimplifiedLayerNormalization"): _WeightInputs(weight=2, bias=None, axis=-1),
    (_ORT, "EmbedLayerNormalization"): _WeightInputs(weight=5, bias=6, axis=-1),
}


@dataclass(frozen=True)
class ChannelWeights:
    """The per-channel weights of one node. The record holds no sizes, so it still applies once the net is narrowed."""

    key: int
    weight_input: int
    bias_input: int | None  # None if the op can have no bias
    axis: int  # of the channels in the node's first output: 1 or -1

    @classmethod
    def of(cls, net: Net, node: Node) -> ChannelWeights | None:
        """Return the record for a node; None unless it has constant float weights for each output channel."""
        inputs = _OPS.get((node.domain, node.op))
        if inputs is None:
            return None
        weight = net.constant(node.input(inputs.weight))
        if weight is None or not is_float(weight.dtype) or not weight.size:
            return None
        channels = _channel_count(net, node, weight.shape, inputs.axis)
        if channels is None:
            return None
        if inputs.bias is not None and node.input(inputs.bias):
            bias = net.constant(node.inputs[inputs.bias])
            if bias is None or bias.shape != (channels,):
                return None
        return cls(node.key, inputs.weight, inputs.bias, inputs.axis)

    def read(self, net: Net) -> tuple[Array, Array]:
        """Return the weights `[channels, weights of each]` and the bias `[channels]`, as new float64 arrays.

        A normalisation has one weight for each channel, and a depthwise Conv one for each tap. An absent bias is 0.
        """
        node = net.nodes[self.key]
        weight = net.array(node.inputs[self.weight_input]).astype(float)
        channels = len(weight) * weight.shape[1] if node.op == "ConvTranspose" else len(weight)
        if self.bias_input is not None and node.input(self.bias_input):
            bias = net.array(node.inputs[self.bias_input]).astype(float)
        else:
            bias = np.zeros(channels)
        return weight.reshape(channels, -1), bias

    def write(self, net: Net, weight: Array, bias: Array) -> None:
        """Store weights and a bias, shaped as `read` gives them, in the node's float type.

        Only this node changes, even if others shared its constants. It gains a bias where one is needed. Raises
        ValueError, before any edit, for a bias other than 0 on an op that can have none.
        """
        if self.bias_input is None and bias.any():
            raise ValueError(f"{net.nodes[self.key]} can have no bias")
        node = net.nodes[self.key]
        old = net.lazy(node.inputs[self.weight_input])
        self._replace(net, self.weight_input, weight.reshape(old.shape), old.dtype)
        if self.bias_input is not None and (node.input(self.bias_input) or bias.any()):
            self._replace(net, self.bias_input, bias, old.dtype)

    def _replace(self, net: Net, index: int, values: Array, dtype: np.dtype) -> None:
        """Give an input a new constant. `Net.put` would overwrite an edited one, which tied nodes share.

        The constant keeps its type. `dtype` is for an input that was left out.
        """
        node = net.nodes[self.key]
        old = node.input(index)
        if old:
            dtype = net.lazy(old).dtype
        else:
            old = f"{node.outputs[0]}_bias"
        name = net.add_constant(net.origin.get(old, old), np.ascontiguousarray(values, dtype))
        net.rewire(self.key, index, name)


def _channel_count(net: Net, node: Node, shape: tuple[int, ...], axis: int) -> int | None:
    """Return the number of output channels, if a weight of this shape holds them one after another."""
    if node.op == "Conv":  # [out, in per group, *window]
        return shape[0]
    if node.op == "ConvTranspose":  # [in, out per group, *window]
        return shape[0] * shape[1] if node.attrs.get("group", 1) == shape[0] else None
    if node.op == "GroupNormalization" and net.opset < _PER_CHANNEL_GROUP_NORM:
        return None
    is_broadcast = axis == -1 and shape == (1,)
    return shape[0] if len(shape) == 1 and not is_broadcast else None
