"""Writes onnxruntime's SkipLayerNormalization as a sum and a LayerNormalization, which take a quarter of its time."""

from collections.abc import Iterable

from ..core.builder import Builder
from ..core.net import Net
from ..ops import ORT

_LEAST_OPSET = 17  # of LayerNormalization
_DEFAULT_EPSILON = 1e-12
_SUM_OUTPUT = 3  # the two outputs before it are the mean and the inverse deviation


def split_skip_norms(net: Net, keys: Iterable[int]) -> Net:
    """Return a copy of a net in which each SkipLayerNormalization among `keys` is split. The norm keeps its key."""
    net = net.copy()
    for node in [net.nodes[key] for key in keys]:
        if (node.domain, node.op) != (ORT, "SkipLayerNormalization") or net.opset < _LEAST_OPSET:
            continue
        if any(node.outputs[1:_SUM_OUTPUT]):
            continue
        b = Builder(net.opset, net.fresh_stem(node.outputs[0]))
        x, skip = node.inputs[:2]
        weights = filter(None, node.inputs[2:4])  # onnxruntime crashes on a bias that is listed but left out
        if node.input(4):
            x = b.Add(x, node.inputs[4])
        total = b.Sum(x, skip, outputs=list(filter(None, node.outputs[_SUM_OUTPUT:])))  # an Add would be fused again
        epsilon = node.attrs.get("epsilon", _DEFAULT_EPSILON)
        b.LayerNormalization(total, *weights, epsilon=epsilon, name=node.proto.name, outputs=node.outputs[:1])
        net.set_node(node.key, b.nodes.pop())
        net.absorb(b.nodes, b.constants)
    return net
