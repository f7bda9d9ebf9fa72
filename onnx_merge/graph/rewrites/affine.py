"""Folds the ops that scale and shift each channel of a Conv's output into the Conv."""

from collections.abc import Collection, Iterable

import numpy as np

from ...arrays import Array
from ..core.net import Net, Node
from ..layers.batch_norm import fold_batch_norm, is_inference_norm
from ..layers.channels import ChannelWeights


def fold_into_convs(net: Net, keys: Iterable[int], preserved: Collection[str] = ()) -> Net:
    """Return a copy of a net in which each Conv among `keys` has taken in the per-channel affine ops after it.

    Those are BatchNormalization, and Add and Mul with a constant. The Conv keeps its key, and takes over the last
    one's output. The graph's outputs and the `preserved` values are not folded away.
    """
    net = net.copy()
    users = net.users()
    fixed = {*preserved, *net.outputs}
    for conv in [net.nodes[key] for key in keys]:
        weights = ChannelWeights.of(net, conv) if conv.op == "Conv" else None
        if weights is None:
            continue
        shape = net.lazy(conv.inputs[1]).shape
        followers = []
        output = conv.outputs[0]
        while output not in fixed and len(users.get(output, ())) == 1:
            follower = users[output][0]
            if not _is_per_channel_affine(net, follower, output, channels=shape[0], rank=len(shape)):
                break
            followers.append(follower)
            output = follower.outputs[0]
        if followers:
            _fold(net, weights, followers)
    return net


def _is_per_channel_affine(net: Net, node: Node, value: str, channels: int, rank: int) -> bool:
    """Whether all that a node does is to scale and shift each channel of a value `[batch, channels, ...]`."""
    others = [name for name in node.inputs if name != value]
    if node.domain or not others or not all(net.constant(name) for name in others):
        return False
    if node.op == "BatchNormalization":
        return is_inference_norm(node)
    if node.op not in ("Add", "Mul"):
        return False
    operand = net.lazy(others[0])
    if len(operand.shape) > rank:
        return False
    broadcast_shape = (1,) * (rank - len(operand.shape)) + operand.shape
    return operand.size == broadcast_shape[1] and operand.size in (1, channels)


def _fold(net: Net, conv: ChannelWeights, followers: list[Node]) -> None:
    weight, bias = conv.read(net)
    scale = np.ones(len(weight))
    for node in followers:
        if node.op == "BatchNormalization":
            scale, bias = fold_batch_norm(net, node, scale, bias)
        elif node.op == "Add":
            bias = bias + _constant_operand(net, node)
        else:
            factor = _constant_operand(net, node)
            scale = scale * factor
            bias = bias * factor
        net.drop_node(node.key)
    net.set_output(conv.key, followers[-1].outputs[0])
    conv.write(net, weight * scale[:, None], bias)


def _constant_operand(net: Net, node: Node) -> Array:
    return next(net.array(name).ravel() for name in node.inputs if net.constant(name))
