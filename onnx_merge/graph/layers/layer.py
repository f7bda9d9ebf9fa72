"""A layer: a weighted op with the bias Add and BatchNormalization that follow it, as one table and one bias."""

from dataclasses import dataclass
from math import prod

import numpy as np

from ...arrays import Array
from ...errors import ModelError
from ..core.aliases import Slot, name_at
from ..core.net import Net, Node
from ..core.storage import storage_type
from ..shapes.observed import Observed
from ..shapes.terms import PRODUCTS
from .batch_norm import fold_batch_norm, is_inference_norm
from .kernels import Kernel, kernel_of

_BIAS_INPUT = 2  # of a Conv, ConvTranspose, Gemm, Attention or BatchNormalization


class WeightOverflow(ModelError):
    """New weights do not fit the model's float type."""


@dataclass(frozen=True, eq=False)
class Layer:
    """Where a layer lies in a net. It holds no weights, so it serves every copy of the net.

    Whatever the op, the layer reads and writes as a table `[out, in, taps]` and a bias `[out]`. The taps are the
    positions of a Conv's window; a dense layer has one.
    """

    key: int  # of the weighted node
    name: str
    op: str
    kernel: Kernel
    input: str
    output: str  # the pre-activation, after `tail`
    tail: tuple[int, ...]  # keys of the per-unit Add and BatchNormalization nodes that belong to the layer
    inputs: int  # the table's columns, before any narrowing
    units: int  # its rows, likewise
    out_rank: int  # the number of axes of the output

    @property
    def affine(self) -> bool:
        """Whether the output is table × input + bias. A fused Attention goes on after its projection."""
        return self.op != "Attention"

    def weight_name(self, net: Net) -> str:
        """Return the name that the layer's weight has in this net."""
        return net.nodes[self.key].inputs[self.kernel.weight]

    def input_name(self, net: Net) -> str:
        """Return the value that the layer reads in this net. That is `input`, unless a Resize has come between."""
        return net.nodes[self.key].inputs[self.kernel.data]

    def read(self, net: Net) -> tuple[Array, Array]:
        """Return the table `[out, in, taps]` and the bias `[out]`, tail folded in. Neither may be written to."""
        stored = net.array(self.weight_name(net))
        if not np.isfinite(stored).all():
            raise ModelError(f"the weights of layer '{self.name}' hold NaN or infinity; export the model again")
        table = self.kernel.table(stored.astype(np.promote_types(stored.dtype, np.float32), copy=False))
        scale, bias = self._scale_and_bias(net, len(table))
        if (scale != 1).any():
            table = table * scale.astype(table.dtype)[:, None, None]
        return table, bias

    def write(self, net: Net, table: Array, bias: Array, exact: bool = False) -> None:
        """Store a table and bias of the layer's present shape. Creates a bias where one is needed.

        Unless `exact`, a weight that was stored in 16 bits and cast is rounded to them, so that it can stay so.
        """
        dtype = net.lazy(self.weight_name(net)).dtype
        scale, old_bias = self._scale_and_bias(net, len(table))
        if (scale != 1).any():
            inverse = np.divide(1, scale, np.zeros_like(scale), where=scale != 0)
            table = table * inverse[:, None, None]
        self.put(net, (self.key, self.kernel.weight), self.kernel.from_table(table), exact)
        change = bias - old_bias
        if change.any():
            self._add_to_bias(net, change, dtype)

    def put(self, net: Net, slot: Slot, values: Array, exact: bool = False) -> None:
        """Store one of the layer's constants, laid out as the node takes it, in the type that it has."""
        name = name_at(net, slot)
        dtype = net.lazy(name).dtype
        rounded = self._cast(values, dtype if exact else storage_type(net, name))
        net.put(*slot, rounded.astype(dtype, copy=False))

    def scale(self, net: Net) -> Array:
        """Return what each row of the stored weight is multiplied by, `[out]`: Gemm's alpha, and any batch norm."""
        units = len(self.kernel.table(net.array(self.weight_name(net))))
        return self._scale_and_bias(net, units)[0]

    def bias_slot(self, net: Net) -> Slot | None:
        """Return the input that takes a change of bias. It may be absent yet; a bare MatMul has none."""
        last = net.nodes[net.producer[self.output]]
        if (last.domain, last.op) in PRODUCTS:
            return None
        if last.op == "Add":
            return last.key, 0 if net.constant(last.inputs[0]) else 1
        return last.key, _BIAS_INPUT

    def _add_to_bias(self, net: Net, change: Array, dtype: np.dtype) -> None:
        """Add `change`, `[out]`, to the layer's output. A new bias has the type `dtype`."""
        axes_after_units = self.out_rank - self.kernel.out_axis - 1
        broadcast = change.reshape(-1, *[1] * axes_after_units)
        slot = self.bias_slot(net)
        if slot is None:
            net.add_after(self.key, self._cast(broadcast, dtype))
            return
        node = net.nodes[slot[0]]
        name = name_at(net, slot)
        old = net.array(name) if name else np.zeros((), dtype)
        beta = node.attrs.get("beta", 1.0)
        addend = broadcast if node.op in ("Add", "Gemm") else change
        net.put(*slot, self._cast(beta * old + addend, old.dtype))
        if beta != 1:
            net.set_attribute(node.key, "beta", 1.0)

    def _cast(self, values: Array, dtype: np.dtype) -> Array:
        with np.errstate(over="ignore"):
            values = np.ascontiguousarray(values, dtype)
        if not np.isfinite(values).all():
            raise WeightOverflow(f"the merged weights of layer '{self.name}' overflow {dtype}; pass --keep for it")
        return values

    def _scale_and_bias(self, net: Net, units: int) -> tuple[Array, Array]:
        """Return the vectors `[out]` for which the output is `stored weight × input × scale + bias`."""
        node = net.nodes[self.key]
        scale = np.full(units, node.attrs.get("alpha", 1.0))
        bias = np.zeros(units)
        if node.input(_BIAS_INPUT):
            own_bias = net.array(node.inputs[_BIAS_INPUT]).astype(float)
            if node.op == "Gemm":
                own_bias = self._per_unit(own_bias)
            bias += node.attrs.get("beta", 1.0) * own_bias
        for follower in self._tail_nodes(net):
            if follower.op == "Add":
                addend = next(name for name in follower.inputs if net.constant(name))
                bias += self._per_unit(net.array(addend).astype(float))
            else:
                scale, bias = fold_batch_norm(net, follower, scale, bias)
        if not np.isfinite(scale + bias).all():
            raise ModelError(f"the bias of layer '{self.name}' holds NaN or infinity; export the model again")
        return scale, bias

    def _tail_nodes(self, net: Net) -> list[Node]:
        """Return the nodes of the tail. A layer that had none may have gained an Add for a bias."""
        if self.tail:
            return [net.nodes[key] for key in self.tail]
        last = net.producer[self.output]
        return [] if last == self.key else [net.nodes[last]]

    def _per_unit(self, values: Array) -> Array:
        """Return a broadcast addend as a vector. Gemm's C may differ from row to row; this is its mean."""
        values = values.reshape((1,) * (self.out_rank - values.ndim) + values.shape)
        values = np.moveaxis(values, self.kernel.out_axis, -1)
        return values.reshape(-1, values.shape[-1]).mean(0)


def is_depthwise(kernel: Kernel, channels: int) -> bool:
    """Whether a Conv with so many input `channels` has a group for each."""
    return 1 < kernel.parts == channels


def find_layers(net: Net, seen: Observed) -> dict[int, Layer]:
    """Return the layers of a net by node key. A depthwise Conv is no layer: its channels pass through it."""
    users = net.users()
    layers = {}
    for node in net.nodes.values():
        kernel = kernel_of(net, seen, node)
        bias = node.input(_BIAS_INPUT)
        if kernel is None or (bias and not net.constant(bias)):
            continue
        data = node.inputs[kernel.data]
        weight = node.inputs[kernel.weight]
        inputs = seen.shape[data][kernel.in_axis]
        if is_depthwise(kernel, inputs):
            continue
        tail = [] if node.op == "Attention" else _find_tail(net, seen, users, node, kernel.out_axis)
        last = tail[-1] if tail else node
        layers[node.key] = Layer(
            key=node.key,
            name=node.proto.name or weight,
            op=node.op,
            kernel=kernel,
            input=data,
            output=last.outputs[0],
            tail=tuple(follower.key for follower in tail),
            inputs=inputs,
            units=prod(seen.shape[weight]) * kernel.parts // (inputs * kernel.window.taps),
            out_rank=seen.rank(node.outputs[0]),
        )
    return layers


def _find_tail(net: Net, seen: Observed, users: dict[str, list[Node]], node: Node, axis: int) -> list[Node]:
    """Return the chain of nodes that scale and shift a node's units, each the only reader of the one before."""
    tail = []
    value = node.outputs[0]
    while value not in net.outputs and len(users.get(value, ())) == 1:
        follower = users[value][0]
        if not _is_per_unit_affine(net, seen, follower, value, axis):
            break
        tail.append(follower)
        value = follower.outputs[0]
    return tail


def _is_per_unit_affine(net: Net, seen: Observed, node: Node, value: str, axis: int) -> bool:
    """Whether a node is a BatchNormalization or an Add of a constant that varies only along `axis` of `value`."""
    others = [name for name in node.inputs if name != value]
    if node.domain or not others or not all(net.constant(name) for name in others):
        return False
    if node.op == "BatchNormalization":
        return axis == 1 and is_inference_norm(node)
    if node.op != "Add" or seen.shape[node.outputs[0]] != seen.shape[value]:
        return False
    shape = seen.shape[others[0]]
    first_axis = seen.rank(value) - len(shape)
    return all(size == 1 or at == axis for at, size in enumerate(shape, first_axis))
