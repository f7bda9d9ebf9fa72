"""The rewrites that run before tracing. Each replaces nodes that hide a weight from the layers.

`fusion.join` writes the original nodes back on export, where no edit is in the way.
"""

from collections.abc import Callable
from math import prod

import onnx
from onnx import helper

from ...arrays import is_float
from ..core.builder import Builder
from ..core.net import Net, Node
from ..layers.kernels import kernel_of
from ..shapes.observed import Observed
from ..shapes.terms import spell
from .fusion import PART_MARK

Rewrite = Callable[[Net, Observed], Net | None]  # None where it finds nothing to do
_NodeRule = Callable[[Net, Observed, Node], list[onnx.NodeProto] | None]  # the nodes to put in the place of one


def cast_like_to_cast(net: Net, seen: Observed) -> Net | None:
    """Replace each CastLike that has a constant operand by a Cast, so that a weight that it casts is a constant."""
    return _replace_nodes(net, seen, _as_cast)


def products_to_matmuls(net: Net, seen: Observed) -> Net | None:
    """Replace each MatMul or Einsum whose weight is no plain matrix by a MatMul between Reshapes and Transposes."""
    return _replace_nodes(net, seen, _as_matmul)


STEPS: tuple[Rewrite, ...] = (cast_like_to_cast, products_to_matmuls)


def canonicalise(net: Net, seen: Observed) -> Net | None:
    """Apply the first of the `STEPS` that has something to do. Returns None once the net is in canonical form.

    A step needs the shapes and constants of the net as it stands. So the caller observes the net that is returned,
    and calls again. That net has new keys, and counts as loaded.
    """
    for step in STEPS:
        rewritten = step(net, seen)
        if rewritten:
            return rewritten
    return None


def _replace_nodes(net: Net, seen: Observed, rule: _NodeRule) -> Net | None:
    """Return a net in which a rule has replaced all the nodes that it applies to; None if there are none."""
    protos = []
    originals = {}
    for node in net.nodes.values():
        is_observed = all(name in seen.shape for name in node.inputs)
        replacement = rule(net, seen, node) if is_observed else None
        if replacement:
            protos += replacement
            originals[node.outputs[0]] = node.proto
        else:
            protos.append(node.proto)
    if not originals:
        return None
    rewritten = net.stand_in(protos, net.stored)
    rewritten.fused = net.fused | originals
    return rewritten


def _as_cast(net: Net, seen: Observed, node: Node) -> list[onnx.NodeProto] | None:
    if node.domain or node.op != "CastLike" or not any(net.constant(name) for name in node.inputs):
        return None
    element_type = helper.np_dtype_to_tensor_dtype(seen.dtype[node.inputs[1]])
    return [helper.make_node("Cast", node.inputs[:1], node.outputs, node.proto.name, to=element_type, **node.attrs)]


def _as_matmul(net: Net, seen: Observed, node: Node) -> list[onnx.NodeProto] | None:
    """Axes go by their letters in the product's Einsum equation."""
    terms = spell(node, [seen.shape[name] for name in node.inputs])
    constant_operands = [index for index, name in enumerate(node.inputs) if net.constant(name)]
    if terms is None or len(constant_operands) != 1:
        return None
    (index,) = constant_operands
    roles = terms.roles(index)
    if roles is None or kernel_of(net, seen, node):
        return None
    batch_axes, summed_axes, unit_axes = roles
    weight = node.inputs[index]
    x = node.inputs[1 - index]
    weight_axes = terms.operands[index]
    x_axes = terms.operands[1 - index]
    size = dict(zip(weight_axes, seen.shape[weight]))
    if sorted(weight_axes) != sorted(summed_axes + unit_axes):
        return None  # it is a batch of matrices
    if not is_float(seen.dtype[weight]) or 0 in size.values():
        return None
    if any(seen.shape[x][x_axes.index(axis)] != size[axis] for axis in summed_axes):
        return None  # one of the operands is broadcast

    inputs = prod(size[axis] for axis in summed_axes)
    units = [size[axis] for axis in unit_axes]
    same_batch = [0] * len(batch_axes)  # a 0 tells Reshape to keep a size
    b = Builder(net.opset, node.outputs[0] + PART_MARK)
    matrix = b.Reshape(_permuted(b, weight, weight_axes, summed_axes + unit_axes), [inputs, prod(units)])
    x = _permuted(b, x, x_axes, batch_axes + summed_axes)
    if len(summed_axes) > 1:
        x = b.Reshape(x, [*same_batch, inputs])
    # onnxruntime's own products stay what they are, since they may scale their result.
    scaling = {"alpha": node.attrs["alpha"]} if "alpha" in node.attrs else {}
    y = b.add(node.op if node.domain else "MatMul", x, matrix, domain=node.domain, **scaling)
    b.nodes[-1].name = node.proto.name or weight
    if len(unit_axes) != 1:
        y = b.Reshape(y, same_batch + units)
    _permuted(b, y, batch_axes + unit_axes, terms.result)
    b.nodes[-1].output[0] = node.outputs[0]
    return b.constant_nodes() + b.nodes


def _permuted(b: Builder, value: str, old_axes: str, new_axes: str) -> str:
    """Bring the axes of a value from one order of letters to another."""
    if old_axes == new_axes:
        return value
    return b.Transpose(value, perm=[old_axes.index(axis) for axis in new_axes])
