"""Backpropagation through time for LSTM, GRU and RNN.

The gates of all steps follow at once from the states that the op gave. One Scan then carries the gradient back.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ..core.builder import Builder
from ..core.net import Node
from ..rewrites.recurrence import is_core
from .elementwise import STEP
from .tape import NoGradient, Tape

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_PARAMETERS = {
    "Sigmoid": 0,
    "Tanh": 0,
    "Relu": 0,
    "Softsign": 0,
    "Softplus": 0,
    "LeakyRelu": 1,
    "Elu": 1,
    "HardSigmoid": 2,
}
Activation = Callable[[str], tuple[str, str]]  # the value and the slope


@dataclass(frozen=True)
class _Gradients:
    gates: str  # [steps, batch, gates · width], at the input weights' product
    products: list[tuple[str, str]]  # for each run of gates: the gradient at the recurrent product, and its input
    starts: list[str]


def gradient(t: Tape, node: Node, g: str, index: int) -> str:
    if node.input(7) or any(node.attrs.get(name) for name in ("clip", "input_forget", "layout")):
        raise NoGradient
    (steps, batch, inputs), (directions, rows, width) = t.shape[node.inputs[0]], t.shape[node.inputs[2]]
    found = [_Direction(t, node, at).gradients() for at in range(directions)]

    def flat(x: str) -> str:
        return t.reshaped(x, steps * batch, -1)

    gates = t.Concat(*(x.gates for x in found), axis=2)
    if index == 0:
        return gates if is_core(node) else t.MatMul(gates, t.reshaped(node.inputs[1], -1, inputs))
    if index == 1:
        return t.reshaped(t.Gemm(flat(gates), flat(node.inputs[0]), transA=1), directions, rows, inputs)
    if index == 2:
        tables = [t.Gemm(flat(g), flat(x), transA=1) for each in found for g, x in each.products]
        return t.reshaped(t.Concat(*tables, axis=0), directions, rows, width)
    if index == 3:
        sums = [t.ReduceSum(flat(g), axes=[0]) for x in found for g in (x.gates, *(g for g, _ in x.products))]
        return t.reshaped(t.Concat(*sums, axis=1), directions, -1)
    return t.reshaped(t.Concat(*(x.starts[index - 5] for x in found), axis=0), directions, batch, width)


class _Direction:
    """All sequences are `[steps, batch, any]`, in the order in which this direction runs."""

    def __init__(self, t: Tape, node: Node, at: int) -> None:
        self.t, self.node, self.at = t, node, at
        (steps, batch, _), (_, rows, self.width) = t.shape[node.inputs[0]], t.shape[node.inputs[2]]
        self.reverse = at == 1 or node.attrs.get("direction") == "reverse"
        self.recurrent, zero = t.Gather(node.inputs[2], at), t.zeros([batch, self.width])
        bias = t.Gather(node.inputs[3], at) if node.input(3) else t.zeros([2 * rows])
        if is_core(node):
            product = t.Slice(node.inputs[0], [at * rows], [(at + 1) * rows], [2])
        else:
            product = t.MatMul(node.inputs[0], t.Transpose(t.Gather(node.inputs[1], at)))
        self.gates = self.turned(t.Add(product, t.Slice(bias, [0], [rows])))
        self.bias = t.Slice(bias, [rows], [2 * rows])
        self.starts = [t.Gather(name, at) if name else zero for name in (node.input(5), node.input(6))]
        self.ends = [t.Gather(t.gradient(name), at) if name else zero for name in (*node.outputs[1:], "", "")[:2]]
        lengths = t.Cast(node.input(4) or [steps], to=TensorProto.INT64)
        self.real = self.turned(t.ones_where(t.Less(np.arange(steps)[:, None, None], t.reshaped(lengths, -1, 1))))
        states, seeds = (self.turned(t.Gather(x, at, axis=1)) for x in (node.outputs[0], t.gradient(node.outputs[0])))
        # A step past a sequence's end gives zeros, and hands its state on.
        self.before = self.shifted(t.Add(states, t.Mul(t.Sub(1.0, self.real), self.starts[0])), self.starts[0])
        self.seeds = t.Mul(seeds, self.real)

    def turned(self, x: str) -> str:
        return self.t.Slice(x, [-1], [-(2**31)], [0], [-1]) if self.reverse else x

    def shifted(self, x: str, first: str) -> str:
        return self.t.Concat(self.t.Unsqueeze(first, axes=[0]), self.t.Slice(x, [0], [-1], [0]), axis=0)

    def part(self, x: str, first: int, count: int = 1, axis: int = -1, b: Builder | None = None) -> str:
        return (b or self.t).Slice(x, [first * self.width], [(first + count) * self.width], [axis])

    def gradients(self) -> _Gradients:
        t, node = self.t, self.node
        product = t.Add(t.MatMul(self.before, t.Transpose(self.recurrent)), self.bias)
        found = getattr(self, f"_{node.op.lower()}")(product, *_activations(t, node, self.at))
        return _Gradients(self.turned(found.gates), found.products, found.starts)

    def _rnn(self, product: str, f: Activation) -> _Gradients:
        def step(b: Builder, h: str, seed: str, slope: str, idle: str) -> list[str]:
            gates = b.Mul(h := b.Add(h, seed), slope)
            return [b.Add(b.MatMul(gates, self.recurrent), b.Mul(h, idle)), gates]

        t = self.t
        sequences = self.seeds, t.Mul(f(t.Add(self.gates, product))[1], self.real), t.Sub(1.0, self.real)
        start, gates = _scan(t, self.ends[:1], sequences, step, 1, back=True)
        return _Gradients(gates, [(gates, self.before)], [start])

    def _gru(self, product: str, f: Activation, g: Activation) -> _Gradients:
        t, late = self.t, self.node.attrs.get("linear_before_reset")
        (z, dz), (r, dr) = (f(self.part(t.Add(self.gates, product), at)) for at in (0, 1))
        first, last = self.part(self.recurrent, 0, 2, 0), self.part(self.recurrent, 2, 1, 0)
        gated, read = (self.part(product, 2), self.before) if late else (self.before, t.Mul(r, self.before))
        added = t.Mul(r, gated) if late else t.Add(t.MatMul(read, t.Transpose(last)), self.part(self.bias, 2))
        (n, dn), fresh = g(t.Add(self.part(self.gates, 2), added)), t.Mul(t.Sub(1.0, z), self.real)

        def step(b: Builder, h: str, seed: str, to_z: str, to_n: str, to_r: str, r: str, kept: str) -> list[str]:
            at_n = b.Mul(h := b.Add(h, seed), to_n)
            at_gated = at_n if late else b.MatMul(at_n, last)
            both, through = b.Concat(b.Mul(h, to_z), b.Mul(at_gated, to_r), axis=1), b.Mul(at_gated, r)
            return [
                b.Sum(b.Mul(h, kept), b.MatMul(both, first), b.MatMul(through, last) if late else through),
                both,
                at_n,
            ]

        to_z = t.Mul(t.Mul(t.Sub(self.before, n), dz), self.real)
        sequences = self.seeds, to_z, t.Mul(fresh, dn), t.Mul(gated, dr), r, t.Sub(1.0, fresh)
        start, both, at_n = _scan(t, self.ends[:1], sequences, step, 2, back=True)
        products = [(both, self.before), (t.Mul(at_n, r) if late else at_n, read)]
        return _Gradients(t.Concat(both, at_n, axis=2), products, [start])

    def _lstm(self, product: str, f: Activation, g: Activation, h: Activation) -> _Gradients:
        t, idle = self.t, self.t.Sub(1.0, self.real)
        (i, di), (o, do), (k, dk), (n, dn) = (
            act(self.part(t.Add(self.gates, product), at)) for at, act in enumerate((f, f, f, g))
        )
        kept, added = t.Add(t.Mul(k, self.real), idle), t.Mul(t.Mul(i, n), self.real)

        def forward(b: Builder, c: str, kept: str, added: str) -> list[str]:
            return [c := b.Add(b.Mul(c, kept), added), b.Identity(c)]

        def step(b: Builder, h: str, c: str, seed: str, to_c: str, slopes: str, kept: str, idle: str) -> list[str]:
            c = b.Add(c, b.Mul(h := b.Add(h, seed), to_c))
            gates = b.Mul(b.Concat(c, h, c, c, axis=1), slopes)
            return [b.Add(b.MatMul(gates, self.recurrent), b.Mul(h, idle)), b.Mul(c, kept), gates]

        cells = _scan(t, self.starts[1:], (kept, added), forward, 1)[1]
        shown, slope = h(cells)
        slopes = t.Mul(n, di), t.Mul(shown, do), t.Mul(self.shifted(cells, self.starts[1]), dk), t.Mul(i, dn)
        to_c, to_gates = (t.Mul(x, self.real) for x in (t.Mul(o, slope), t.Concat(*slopes, axis=2)))
        *starts, gates = _scan(t, self.ends, (self.seeds, to_c, to_gates, kept, idle), step, 1, back=True)
        return _Gradients(gates, [(gates, self.before)], starts)


def _activations(t: Tape, node: Node, direction: int) -> list[Activation]:
    """Each takes the next of the node's alphas and betas, if it has such."""
    usual, values = _USUAL[node.op], [iter(node.attrs.get(f"activation_{name}", ())) for name in ("alpha", "beta")]
    found: list[Activation] = []
    for name in [name.decode() for name in node.attrs.get("activations", ())] or usual * 2:
        if name not in _PARAMETERS:
            raise NoGradient
        attrs = {key: next(left, None) for key, left in zip(("alpha", "beta")[: _PARAMETERS[name]], values)}

        def activation(x: str, op: str = name, attrs: dict = attrs) -> tuple[str, str]:
            y = t.add(op, x, **attrs)
            if op in ("Sigmoid", "Tanh"):
                return y, t.Sub(y if op == "Sigmoid" else 1.0, t.Mul(y, y))
            return y, t.Mul(t.Sub(*(t.add(op, t.Add(x, step), **attrs) for step in (STEP, -STEP))), 0.5 / STEP)

        found.append(activation)
    return found[direction * len(usual) :][: len(usual)]


def _scan(
    t: Tape,
    states: Sequence[str],
    sequences: Sequence[str],
    step: Callable[..., list[str]],
    count: int,
    back: bool = False,
) -> list[str]:
    """The last states, and the `count` further sequences that `step` gives."""
    b = Builder(t.opset, stem := f"{sequences[0]}/scan")
    inputs = [f"{stem}/in{at}" for at in range(len(states) + len(sequences))]
    fed, made = (
        [helper.make_tensor_value_info(x, TensorProto.FLOAT, [None, None]) for x in xs]
        for xs in (inputs, step(b, *inputs))
    )
    body = helper.make_graph(
        b.nodes, "step", fed, made, [numpy_helper.from_array(x, n) for n, x in b.constants.items()]
    )
    outputs = [f"{stem}/out{at}" for at in range(len(states) + count)]
    order = {"scan_input_directions": [int(back)] * len(sequences), "scan_output_directions": [int(back)] * count}
    t.Scan(*states, *sequences, outputs=outputs, body=body, num_scan_inputs=len(sequences), **order)
    return outputs
