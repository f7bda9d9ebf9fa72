"""Turns the nodes of a net into operations, whose time can be predicted."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from ..graph.core.net import Net, Node
from ..graph.ops import is_pointwise
from ..graph.ops.macs import node_macs
from ..graph.shapes.observed import Observed
from .fusions import Fusions
from .operations import ConcatPiece, Convolution, Elementwise, MatrixProduct, Operation, Pooling

_POOLS = ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
_BY_ROWS = ("Softmax", "LogSoftmax", "LayerNormalization", "ReduceMax", "ReduceMin", "ReduceMean", "ReduceSum")
_ALSO_PACKED = ("BatchNormalization", "Resize", "Upsample")  # beside pointwise ops, these run on packed channels
LINEAR_RESIZE = "linear Resize"  # has a rate of its own, as it takes many times as long as repeating pixels
LEAST_BLOCK = 8  # of any CPU. A node counts as packed if it is so with this block.


@dataclass(frozen=True)
class Described:
    """An operation of a node, and the values whose channels are its outputs and its inputs."""

    node: Node
    operation: Operation
    output: str
    input: str = ""


def describe_net(net: Net, seen: Observed) -> list[Described]:
    """List what onnxruntime does to run a net at its observed size, after its own fusions."""
    seen = _without_empty_axes(seen, seen.shape)
    fusions = Fusions(net, seen)
    layout = _PackedLayout(net, seen, fusions)
    found: list[Described] = []
    for node in net.ordered():
        if net.constant(node.outputs[0]):
            continue
        found += layout.conversions(node)
        if node.key not in fusions.absorbed:
            found += _describe(net, seen, node, fusions)
    return found


def describe_node(net: Net, seen: Observed, node: Node) -> Operation:
    """Describe one node in float, as if nothing were fused into it."""
    seen = _without_empty_axes(seen, (*node.reads, *node.outputs))
    macs = node_macs(seen, node)
    if macs and node.op in ("Conv", "ConvTranspose"):
        return _convolution(seen, node)
    if macs:
        return _product(net, seen, node, macs)
    if node.op in _POOLS and _elements(seen, node.outputs[0]):
        return _pooling(seen, node)
    interpolates = node.op == "Resize" and node.attrs.get("mode", "nearest") != "nearest"
    return _elementwise(net, seen, node, LINEAR_RESIZE if interpolates else node.op)


def _without_empty_axes(seen: Observed, names: Iterable[str]) -> Observed:
    """Keep the shapes of some values. An axis that was empty, as a list of boxes may be, counts as 1."""
    shapes = {name: tuple(max(size, 1) for size in seen.shape[name]) for name in names if name in seen.shape}
    return replace(seen, shape=shapes)


def _describe(net: Net, seen: Observed, node: Node, fusions: Fusions) -> list[Described]:
    int8 = node.key in fusions.int8
    output = node.outputs[0]
    operation: Operation
    if node.key in fusions.renamed:
        operation = _elementwise(net, seen, node, fusions.renamed[node.key])
    elif node.op == "MatMulInteger" and _elements(seen, output):
        operation = _product(net, seen, node, _elements(seen, output) * seen.shape[node.inputs[0]][-1])
    elif _joins_channels(seen, node) and not int8:
        return _concat_pieces(seen, node)
    else:
        operation = describe_node(net, seen, node)
    return [Described(node, replace(operation, int8=int8), output, node.input(0))]


def _convolution(seen: Observed, node: Node) -> Convolution:
    source = seen.shape[node.inputs[0]]
    result = seen.shape[node.outputs[0]]
    transposed = node.op == "ConvTranspose"
    batch, _, *sides = source if transposed else result
    groups = node.attrs.get("group", 1)
    convolution = Convolution(
        outputs=result[1],
        inputs=source[1],
        positions=batch * prod(sides),
        window=seen.shape[node.inputs[1]][2:],
        groups=groups,
        depthwise=1 < groups == source[1],
        row=sides[-1],
        stride=prod(node.attrs.get("strides", [])),
        transposed=transposed,
    )
    return replace(convolution, among_packed=convolution.is_blocked(LEAST_BLOCK))


def _product(net: Net, seen: Observed, node: Node, macs: int) -> MatrixProduct:
    """Any other op that multiplies, such as fused attention or an LSTM, counts as a product of the same size."""
    shape = seen.shape.get(node.outputs[0]) or (1,)
    outputs = shape[-1]
    positions = prod(shape[:-1])
    has_weight = any(net.constant(name) for name in node.inputs[:2])
    matrices = 0 if has_weight else prod(shape[:-2])
    return MatrixProduct(outputs=outputs, inputs=macs / (outputs * positions), positions=positions, matrices=matrices)


def _pooling(seen: Observed, node: Node) -> Pooling:
    source = seen.shape[node.inputs[0]]
    batch, channels, *sides = seen.shape[node.outputs[0]]
    pooling = Pooling(
        outputs=channels,
        positions=batch * prod(sides),
        taps=prod(node.attrs.get("kernel_shape", source[2:])),
        stride=prod(source[2:]) / prod(sides),
        planar=_is_picture(seen, node.inputs[0]),
    )
    return replace(pooling, among_packed=pooling.is_blocked(LEAST_BLOCK))


def _elementwise(net: Net, seen: Observed, node: Node, op: str) -> Elementwise:
    """A reduction takes the time of its input, and any other op that of its outputs."""
    elements = sum(_elements(seen, name) for name in node.outputs)
    rows = 0
    if op in _BY_ROWS or op.startswith("Reduce"):
        elements = _elements(seen, node.input(0))
        rows = prod(seen.shape.get(node.input(0), ())[:-1]) if op in _BY_ROWS else 0
    elif op in ("Add", "Mul") and _is_picture(seen, node.outputs[0]):
        channels = seen.shape[node.outputs[0]][1]
        broadcasts = len({seen.shape.get(name) for name in node.inputs}) > 1
        rows = elements // channels if broadcasts else 0
    return Elementwise(op=op, outputs=elements, rows=rows)


def _joins_channels(seen: Observed, node: Node) -> bool:
    return node.op == "Concat" and node.attrs["axis"] == 1 and _is_picture(seen, node.outputs[0])


def _concat_pieces(seen: Observed, node: Node) -> list[Described]:
    batch, _, *sides = seen.shape[node.outputs[0]]
    channels = [seen.shape[name][1] for name in node.inputs]
    pieces = []
    for index, name in enumerate(node.inputs):
        others = (*channels[:index], *channels[index + 1 :])
        piece = ConcatPiece(outputs=channels[index], positions=batch * prod(sides), others=others)
        pieces.append(Described(node, piece, name))
    return pieces


class _PackedLayout:
    """Follows which values have a layout of onnxruntime's own: packed in blocks, or with channels last in int8."""

    def __init__(self, net: Net, seen: Observed, fusions: Fusions) -> None:
        self._net = net
        self._seen = seen
        self._fusions = fusions
        self._packed: set[str] = set()
        self._converted: set[str] = set()  # the values that have been brought into the other layout too

    def conversions(self, node: Node) -> list[Described]:
        """Take the next node in order, and list the changes of layout that it needs."""
        pictures = [name for name in node.reads if self._is_computed_picture(name)]
        if not pictures or node.op == "Shape":
            return []
        if self._starts_packing(node):
            self._packed.update(node.outputs)
            wrong = [name for name in pictures if name not in self._packed]
            wrong = [name for name in wrong if self._seen.shape[name][1] >= LEAST_BLOCK]
        elif self._keeps_packing(node) and self._packed.issuperset(pictures):
            self._packed.update(node.outputs)
            wrong = []
        else:
            wrong = [name for name in pictures if name in self._packed]
        wrong += [name for name in node.outputs if name in self._packed and name in self._net.outputs]
        return [self._conversion(node, name) for name in wrong if name not in self._converted]

    def _conversion(self, node: Node, name: str) -> Described:
        self._converted.add(name)
        int8 = node.key in self._fusions.int8 or "Linear" in node.op
        return Described(node, Elementwise(op="Repack", outputs=_elements(self._seen, name), int8=int8), name)

    def _is_computed_picture(self, name: str) -> bool:
        return len(self._seen.shape.get(name, ())) == 4 and not self._net.constant(name)

    def _starts_packing(self, node: Node) -> bool:
        if node.op != "Conv" and node.op not in _POOLS:
            return False
        operation = describe_node(self._net, self._seen, node)
        return node.key in self._fusions.int8 or (
            isinstance(operation, Convolution | Pooling) and operation.among_packed
        )

    def _keeps_packing(self, node: Node) -> bool:
        if node.op in ("QuantizeLinear", "DequantizeLinear") or node.key in self._fusions.int8:
            return True
        return is_pointwise(node) or node.op in _ALSO_PACKED or _joins_channels(self._seen, node)


def _is_picture(seen: Observed, name: str) -> bool:
    """Only `[batch, channels, height, width]` floats are packed. The CPU provider computes float16 as float32."""
    return name in seen.shape and seen.rank(name) == 4 and seen.dtype[name] in (np.float32, np.float16)


def _elements(seen: Observed, name: str) -> int:
    return prod(seen.shape[name]) if name in seen.shape else 0
