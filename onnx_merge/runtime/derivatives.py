"""For each op, the gradient at an input given the gradient `g` at its output.

Gradients only rank units and propose weights, and proposals are checked on held-out inputs. So a rule may be
approximate at a border, and an op may have none, without any risk to the written model.
"""

import itertools
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from ..arrays import Array
from ..graph.kernels import Kernel, window_of
from ..graph.net import Node
from ..methods import windows


class Pass(Protocol):
    opset: int

    def __getitem__(self, name: str) -> Array:
        """A value of the forward pass; floats come as float32."""

    def kernel(self, node: Node) -> Kernel | None: ...

    def apply(self, op: str, operands: list[Array], **attributes: Any) -> Array:
        """Run one op in onnxruntime."""

    def slope(self, node: Node, index: int) -> Array:
        """The derivative of a pointwise op, by finite differences in onnxruntime."""


Derivative = Callable[[Pass, Node, Array, int], Array]


def unbroadcast(g: Array, shape: tuple[int, ...]) -> Array:
    if g.shape == shape:
        return g
    lead = g.ndim - len(shape)
    axes = tuple(axis for axis in range(g.ndim) if axis < lead or shape[axis - lead] < g.shape[axis])
    return np.broadcast_to(
        g.sum(axes, keepdims=True).reshape([min(a, b) for a, b in zip(shape, g.shape[lead:])]), shape
    )


def _channel_sums(g: Array) -> Array:
    return g.sum(0).reshape(g.shape[1], -1).sum(1)


def _integers(p: Pass, node: Node, attribute: str, index: int, default: Any) -> list[int]:
    return p[node.inputs[index]].tolist() if node.input(index) else list(node.attrs.get(attribute, default))


def weighted(p: Pass, node: Node, g: Array, index: int) -> Array:
    if (kernel := p.kernel(node)) is None:
        return _matmul(p, node, g, index)
    if index == 2:
        bias = p[node.inputs[2]].shape
        return unbroadcast(g, bias) * node.attrs.get("beta", 1.0) if node.op == "Gemm" else _channel_sums(g)
    x, weight, parts, taps = (
        p[node.inputs[kernel.data]],
        p[node.inputs[kernel.weight]],
        kernel.parts,
        kernel.window.taps,
    )
    g = g * node.attrs["alpha"] if node.attrs.get("alpha", 1) != 1 else g
    if index == kernel.weight:
        inputs = windows.patches(x, kernel.in_axis, kernel.window, g.shape)
        inputs = inputs.reshape(len(inputs), taps, parts, -1).transpose(2, 0, 1, 3).reshape(parts, len(inputs), -1)
        outputs = windows.rows(g, kernel.out_axis).reshape(inputs.shape[1], parts, -1).transpose(1, 2, 0)
        return kernel.from_blocks((outputs @ inputs).reshape(parts, outputs.shape[1], taps, -1).swapaxes(2, 3))
    if kernel.window.size:
        return _convolve_back(p, kernel, weight, g, x.shape[2:])
    result = windows.rows(g, kernel.out_axis) @ kernel.table(weight)[:, :, 0]
    return np.moveaxis(result.reshape(np.moveaxis(x, kernel.in_axis, -1).shape), -1, kernel.in_axis)


def _convolve_back(p: Pass, kernel: Kernel, weight: Array, g: Array, size: tuple[int, ...]) -> Array:
    """Conv and ConvTranspose are each other's adjoints. At stride 1, a Conv with mirrored taps is the faster one."""
    window = kernel.window
    begin = window.begin(size, g.shape[2:])
    end = [total - b for total, b in zip(window.overhang(size, g.shape[2:]), begin)]
    shared = {"group": kernel.parts, "strides": window.strides, "dilations": window.dilations}
    if window.transposed:
        return p.apply("Conv", [g, weight], pads=(*begin, *np.maximum(end, 0).tolist()), **shared)
    mirrored = tuple(reach - 1 - pad for reach, pad in zip(window.reach * 2, begin + end))
    if set(window.strides) == {1} and min(mirrored) >= 0:
        weight = kernel.from_blocks(kernel.blocks(weight).swapaxes(1, 2)[..., ::-1])
        return p.apply("Conv", [g, weight], pads=mirrored, **shared)
    pads, unread = (*begin, *(max(e, 0) for e in end)), tuple(max(-e, 0) for e in end)
    return p.apply("ConvTranspose", [g, weight], pads=pads, output_padding=unread, **shared)


def _matmul(p: Pass, node: Node, g: Array, index: int) -> Array:
    a, b = p[node.inputs[0]], p[node.inputs[1]]
    if node.op != "MatMul" or min(a.ndim, b.ndim) < 2:
        raise NotImplementedError
    return a.swapaxes(-1, -2) @ g if index else g @ b.swapaxes(-1, -2)


def _pool(p: Pass, node: Node, g: Array, index: int) -> Array:
    x, y = p[node.inputs[0]], p[node.outputs[0]]
    window = window_of(node, tuple(node.attrs["kernel_shape"]))
    begin, result = window.begin(x.shape[2:], y.shape[2:]), np.zeros_like(x)
    left = np.array(g, order="C") if node.op == "MaxPool" else g / window.taps
    for tap in itertools.product(*map(range, window.size)):
        inside, outside = [slice(None)] * 2, [slice(None)] * 2
        for axis, at in enumerate(tap):
            offset, stride = at * window.dilations[axis] - begin[axis], window.strides[axis]
            first, stop = (
                max(0, -(offset // stride)),
                min(y.shape[axis + 2], (x.shape[axis + 2] - 1 - offset) // stride + 1),
            )
            outside.append(slice(first, max(stop, first)))
            inside.append(slice(first * stride + offset, max(stop, first) * stride + offset, stride))
        share = left[tuple(outside)]
        if node.op == "MaxPool":
            share = share * (x[tuple(inside)] == y[tuple(outside)])
            left[tuple(outside)] -= share  # the first of several equal maxima takes it all
        result[tuple(inside)] += share
    return result


def _reduce(p: Pass, node: Node, g: Array, index: int) -> Array:
    x, y = p[node.inputs[0]], p[node.outputs[0]]
    axes = range(2, x.ndim) if "Global" in node.op else _integers(p, node, "axes", 1, range(x.ndim))
    shape = [1 if axis in axes or axis - x.ndim in axes else size for axis, size in enumerate(x.shape)]
    g, y = g.reshape(shape), y.reshape(shape)
    if "Max" in node.op or "Min" in node.op:
        return g * (x == y)
    if "L2" in node.op:
        return g / np.maximum(y, 1e-12) * x
    return np.broadcast_to(g if "Sum" in node.op else g * (y.size / x.size), x.shape)


def _softmax(p: Pass, node: Node, g: Array, index: int) -> Array:
    y = p[node.outputs[0]]
    axis = node.attrs.get("axis", -1 if p.opset >= 13 else 1) % y.ndim
    axes = axis if p.opset >= 13 else tuple(range(axis, y.ndim))
    if node.op == "LogSoftmax":
        return g - np.exp(y) * g.sum(axes, keepdims=True)
    product = g * y
    return product - y * product.sum(axes, keepdims=True)


def _normalise(p: Pass, node: Node, g: Array, index: int) -> Array:
    x, scale = p[node.inputs[0]], p[node.inputs[1]]
    first = node.attrs.get("axis", -1) % x.ndim
    if node.op == "InstanceNormalization":
        first, scale = 2, scale.reshape(-1, *[1] * (x.ndim - 2))
    axes, g = tuple(range(first, x.ndim)), g * scale
    if node.op in ("LayerNormalization", "InstanceNormalization"):
        x, g = x - x.mean(axes, keepdims=True), g - g.mean(axes, keepdims=True)
    variance = (x * x).mean(axes, keepdims=True) + node.attrs.get("epsilon", 1e-5)
    return (g - x * ((g * x).mean(axes, keepdims=True) / variance)) / np.sqrt(variance)


def _batch_norm(p: Pass, node: Node, g: Array, index: int) -> Array:
    if index:  # the shift, which is the only one of its parameters that is refined
        return _channel_sums(g)
    factor = p[node.inputs[1]] / np.sqrt(p[node.inputs[4]] + node.attrs.get("epsilon", 1e-5))
    return g * factor.reshape(-1, *[1] * (g.ndim - 2))


def _concat(p: Pass, node: Node, g: Array, index: int) -> Array:
    axis = node.attrs["axis"]
    return np.split(g, np.cumsum([p[name].shape[axis] for name in node.inputs]), axis)[index]


def _slice(p: Pass, node: Node, g: Array, index: int) -> Array:
    result, starts = np.zeros_like(p[node.inputs[0]]), _integers(p, node, "starts", 1, ())
    where = [slice(None)] * g.ndim
    axes, steps = _integers(p, node, "axes", 3, range(len(starts))), _integers(p, node, "steps", 4, [1] * len(starts))
    for axis, *bounds in zip(axes, starts, _integers(p, node, "ends", 2, ()), steps):
        where[axis] = slice(*bounds)
    result[tuple(where)] = g
    return result


def _gather(p: Pass, node: Node, g: Array, index: int) -> Array:
    result = np.zeros_like(p[node.inputs[0]])
    where: Any = (*[slice(None)] * (node.attrs.get("axis", 0) % result.ndim), p[node.inputs[1]])
    np.add.at(result, where, g)
    return result


def _pad(p: Pass, node: Node, g: Array, index: int) -> Array:
    shape, pads = p[node.inputs[0]].shape, _integers(p, node, "pads", 1, ())
    if min(pads) < 0 or node.input(3):
        raise NotImplementedError
    return g[tuple(slice(begin, begin + size) for begin, size in zip(pads, shape))]


def _resize(p: Pass, node: Node, g: Array, index: int) -> Array:
    """As for the nearest neighbour, whatever the mode."""
    for axis, size in enumerate(p[node.inputs[0]].shape):
        if size != g.shape[axis]:
            spread = np.eye(size, dtype=np.float32)[np.arange(g.shape[axis]) * size // g.shape[axis]]
            g = np.moveaxis(np.moveaxis(g, axis, -1) @ spread, -1, axis)
    return g


def _divide(p: Pass, node: Node, g: Array, index: int) -> Array:
    return -g * p[node.outputs[0]] / p[node.inputs[1]] if index else g / p[node.inputs[1]]


def pointwise(p: Pass, node: Node, g: Array, index: int) -> Array:
    return g * p.slope(node, index)


def _from_output(slope: Callable[[Array], Array]) -> Derivative:
    return lambda p, node, g, index: g * slope(p[node.outputs[0]])


_TABLE: list[tuple[str, Derivative]] = [
    ("Conv ConvTranspose Gemm MatMul", weighted),
    ("Add Sum Identity Dropout Cast CastLike Expand", lambda p, node, g, index: g),
    ("Sub", lambda p, node, g, index: -g if index else g),
    ("Neg", lambda p, node, g, index: -g),
    ("Mul", lambda p, node, g, index: g * p[node.inputs[1 - index]]),
    ("Div", _divide),
    ("Where", lambda p, node, g, index: g * (p[node.inputs[0]] == (index == 1))),
    ("Relu", _from_output(lambda y: y > 0)),
    ("Sigmoid", _from_output(lambda y: y - y * y)),
    ("Tanh", _from_output(lambda y: 1 - y * y)),
    ("Sqrt", _from_output(lambda y: 0.5 / np.maximum(y, 1e-12))),
    ("Reciprocal", _from_output(lambda y: -y * y)),
    ("Reshape Flatten Squeeze Unsqueeze", lambda p, node, g, index: g.reshape(p[node.inputs[0]].shape)),
    ("Transpose", lambda p, node, g, index: g.transpose(np.argsort(node.attrs.get("perm", range(g.ndim)[::-1])))),
    ("MaxPool AveragePool", _pool),
    ("GlobalAveragePool GlobalMaxPool ReduceMean ReduceSum ReduceMax ReduceMin ReduceL2", _reduce),
    ("Softmax LogSoftmax", _softmax),
    ("LayerNormalization RMSNormalization InstanceNormalization", _normalise),
    ("BatchNormalization", _batch_norm),
    ("Concat", _concat),
    ("Split", lambda p, node, g, index: g),  # the caller joins the gradients of its outputs
    ("Slice", _slice),
    ("Gather", _gather),
    ("Pad", _pad),
    ("Resize Upsample", _resize),
]
DERIVATIVES: dict[str, Derivative] = {op: rule for ops, rule in _TABLE for op in ops.split()}
