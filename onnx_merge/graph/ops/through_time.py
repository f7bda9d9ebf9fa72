"""Backpropagation through time for LSTM, GRU and RNN.

The gates of all steps follow at once from the states that the op gave. One Scan then carries the gradient back.
In the names here, `at_x` is the loss's gradient at x, and `to_x` is a factor that carries a gradient on to x.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from ..core.builder import Builder
from ..core.net import Node
from ..rewrites.recurrence import is_core
from .recurrent import (
    BIAS,
    DEFAULT_ACTIVATIONS,
    INITIAL_CELL,
    INITIAL_HIDDEN,
    INPUT_WEIGHT,
    LENGTHS,
    PEEPHOLES,
    RECURRENT_WEIGHT,
    SEQUENCE,
)
from .slopes import DERIVATIVES, STEP
from .tape import NoGradient, Tape

_ACTIVATION_PARAMETERS = {
    "Sigmoid": (),
    "Tanh": (),
    "Relu": (),
    "Softsign": (),
    "Softplus": (),
    "LeakyRelu": ("alpha",),
    "Elu": ("alpha",),
    "HardSigmoid": ("alpha", "beta"),
}


class _Activated(NamedTuple):
    """An activation's result, and its derivative there."""

    value: str
    slope: str


@dataclass(frozen=True)
class _GateActivation:
    """One of the activations that a recurrent node names."""

    op: str
    attrs: dict[str, Any]

    def apply(self, tape: Tape, x: str) -> _Activated:
        """Write the activation of `x`, and its slope."""
        y = tape.add(self.op, x, **self.attrs)
        if self.op in ("Sigmoid", "Tanh"):
            return _Activated(y, DERIVATIVES[self.op](tape, x, y))
        above = tape.add(self.op, tape.Add(x, STEP), **self.attrs)
        below = tape.add(self.op, tape.Add(x, -STEP), **self.attrs)
        return _Activated(y, tape.Mul(tape.Sub(above, below), 0.5 / STEP))


@dataclass(frozen=True)
class _RecurrentProduct:
    """The product of the recurrent weights of some gates with a sequence."""

    grad: str  # [steps, batch, gates · width], the gradient at the product
    input: str  # [steps, batch, width], what the weights multiply


@dataclass(frozen=True)
class _DirectionGradients:
    """The gradients within one direction, from which those at all the op's inputs follow."""

    at_gates: str  # [steps, batch, gates · width], at the input weights' product
    products: list[_RecurrentProduct]  # between them they cover the gates, in order
    at_initial: list[str]  # [batch, width] each, at the initial hidden state and at an LSTM's initial cell


def gradient(tape: Tape, node: Node, grad: str, index: int) -> str:
    """Differentiate an LSTM, GRU or RNN, at its sequence, weights, bias or initial states."""
    if node.input(PEEPHOLES) or any(node.attrs.get(name) for name in ("clip", "input_forget", "layout")):
        raise NoGradient
    steps, batch, features = tape.shape[node.inputs[SEQUENCE]]
    directions, rows, width = tape.shape[node.inputs[RECURRENT_WEIGHT]]
    per_direction = [_Direction(tape, node, at).gradients() for at in range(directions)]
    at_gates = tape.Concat(*(each.at_gates for each in per_direction), axis=2)

    def flat(sequence: str) -> str:
        return tape.reshaped(sequence, steps * batch, -1)

    if index == SEQUENCE:
        if is_core(node):
            return at_gates
        return tape.MatMul(at_gates, tape.reshaped(node.inputs[INPUT_WEIGHT], -1, features))
    if index == INPUT_WEIGHT:
        table = tape.Gemm(flat(at_gates), flat(node.inputs[SEQUENCE]), transA=1)
        return tape.reshaped(table, directions, rows, features)
    if index == RECURRENT_WEIGHT:
        products = [product for each in per_direction for product in each.products]
        tables = [tape.Gemm(flat(product.grad), flat(product.input), transA=1) for product in products]
        return tape.reshaped(tape.Concat(*tables, axis=0), directions, rows, width)
    if index == BIAS:  # each direction has a bias for the input product, and then one for the recurrent product
        sums = []
        for each in per_direction:
            sums.append(tape.ReduceSum(flat(each.at_gates), axes=[0]))
            sums.extend(tape.ReduceSum(flat(product.grad), axes=[0]) for product in each.products)
        return tape.reshaped(tape.Concat(*sums, axis=1), directions, -1)
    at_initial = [each.at_initial[index - INITIAL_HIDDEN] for each in per_direction]
    return tape.reshaped(tape.Concat(*at_initial, axis=0), directions, batch, width)


class _Direction:
    """Writes the backward pass of one direction. Sequences are `[steps, batch, any]`, in the order that it runs in."""

    def __init__(self, tape: Tape, node: Node, direction: int) -> None:
        self.tape = tape
        self.node = node
        self.direction = direction
        self.is_reversed = direction == 1 or node.attrs.get("direction") == "reverse"
        steps, batch, _ = tape.shape[node.inputs[SEQUENCE]]
        _, rows, self.width = tape.shape[node.inputs[RECURRENT_WEIGHT]]

        self.weight = tape.Gather(node.inputs[RECURRENT_WEIGHT], direction)
        zero_state = tape.zeros([batch, self.width])
        biases = tape.Gather(node.inputs[BIAS], direction) if node.input(BIAS) else tape.zeros([2 * rows])
        self.from_input = self._in_order(tape.Add(self._input_product(rows), tape.Slice(biases, [0], [rows])))
        self.bias = tape.Slice(biases, [rows], [2 * rows])

        # Both of these hold the hidden state and then the cell.
        initial = [node.input(INITIAL_HIDDEN), node.input(INITIAL_CELL)]
        final = [*node.outputs, "", ""][1:3]
        self.initial = [tape.Gather(name, direction) if name else zero_state for name in initial]
        self.at_final = [tape.Gather(tape.gradient(name), direction) if name else zero_state for name in final]

        # A step past a sequence's end is idle: it gives zeros, and hands its state on.
        lengths = tape.Cast(node.input(LENGTHS) or [steps], to=TensorProto.INT64)
        is_active = tape.Less(np.arange(steps)[:, None, None], tape.reshaped(lengths, -1, 1))
        self.active = self._in_order(tape.ones_where(is_active))
        states = self._in_order(tape.Gather(node.outputs[0], direction, axis=1))
        at_states = self._in_order(tape.Gather(tape.gradient(node.outputs[0]), direction, axis=1))
        self.idle = tape.Sub(1.0, self.active)
        self.previous = self._delayed(tape.Add(states, tape.Mul(self.idle, self.initial[0])), self.initial[0])
        self.at_states = tape.Mul(at_states, self.active)

    def gradients(self) -> _DirectionGradients:
        """Write the backward pass. The result's `at_gates` is in the order of the op's input."""
        tape = self.tape
        from_state = tape.Add(tape.MatMul(self.previous, tape.Transpose(self.weight)), self.bias)
        activations = _activations(self.node, self.direction)
        if self.node.op == "RNN":
            found = self._rnn(from_state, *activations)
        elif self.node.op == "GRU":
            found = self._gru(from_state, *activations)
        else:
            found = self._lstm(from_state, *activations)
        return replace(found, at_gates=self._in_order(found.at_gates))

    def _input_product(self, rows: int) -> str:
        """Return the sequence times this direction's input weights, which is what a core is fed."""
        sequence = self.node.inputs[SEQUENCE]
        if is_core(self.node):
            return self.tape.Slice(sequence, [self.direction * rows], [(self.direction + 1) * rows], [2])
        weight = self.tape.Gather(self.node.inputs[INPUT_WEIGHT], self.direction)
        return self.tape.MatMul(sequence, self.tape.Transpose(weight))

    def _in_order(self, sequence: str) -> str:
        """Convert between the order of the op's input and the order in which this direction runs."""
        if not self.is_reversed:
            return sequence
        return self.tape.Slice(sequence, [-1], [-(2**31)], [0], [-1])

    def _delayed(self, sequence: str, first: str) -> str:
        """Return what each step's predecessor holds, with `first` for the first step."""
        return self.tape.Concat(self.tape.Unsqueeze(first, axes=[0]), self.tape.Slice(sequence, [0], [-1], [0]), axis=0)

    def _gate(self, x: str, first: int, count: int = 1, axis: int = -1) -> str:
        """Slice `count` gates out of a value that holds all the gates along an axis."""
        return self.tape.Slice(x, [first * self.width], [(first + count) * self.width], [axis])

    def _rnn(self, from_state: str, activation: _GateActivation) -> _DirectionGradients:
        tape = self.tape
        state = activation.apply(tape, tape.Add(self.from_input, from_state))

        def step_back(body: Builder, at_hidden: str, at_output: str, to_gates: str, idle: str) -> list[str]:
            at_hidden = body.Add(at_hidden, at_output)
            at_gates = body.Mul(at_hidden, to_gates)
            at_previous = body.Add(body.MatMul(at_gates, self.weight), body.Mul(at_hidden, idle))
            return [at_previous, at_gates]

        sequences = [self.at_states, tape.Mul(state.slope, self.active), self.idle]
        at_initial, at_gates = _scan(tape, step_back, self.at_final[:1], sequences, backwards=True)
        return _DirectionGradients(at_gates, [_RecurrentProduct(at_gates, self.previous)], [at_initial])

    def _gru(self, from_state: str, gating: _GateActivation, activation: _GateActivation) -> _DirectionGradients:
        """A GRU's new state is `update · previous + (1 - update) · candidate`.

        The reset gate scales the candidate's recurrent product if `linear_before_reset`, and else that product's input.
        """
        tape = self.tape
        resets_product = self.node.attrs.get("linear_before_reset")
        total = tape.Add(self.from_input, from_state)
        update = gating.apply(tape, self._gate(total, 0))
        reset = gating.apply(tape, self._gate(total, 1))
        gates_weight = self._gate(self.weight, 0, count=2, axis=0)
        candidate_weight = self._gate(self.weight, 2, axis=0)
        if resets_product:
            before_reset = self._gate(from_state, 2)
            product_input = self.previous
            recurrent_term = tape.Mul(reset.value, before_reset)
        else:
            before_reset = self.previous
            product_input = tape.Mul(reset.value, self.previous)
            product = tape.MatMul(product_input, tape.Transpose(candidate_weight))
            recurrent_term = tape.Add(product, self._gate(self.bias, 2))
        candidate = activation.apply(tape, tape.Add(self._gate(self.from_input, 2), recurrent_term))
        replaced = tape.Mul(tape.Sub(1.0, update.value), self.active)

        def step_back(
            body: Builder,
            at_hidden: str,
            at_output: str,
            to_update: str,
            to_candidate: str,
            to_reset: str,
            reset: str,
            kept: str,
        ) -> list[str]:
            at_hidden = body.Add(at_hidden, at_output)
            at_candidate = body.Mul(at_hidden, to_candidate)
            after_reset = at_candidate if resets_product else body.MatMul(at_candidate, candidate_weight)
            at_gates = body.Concat(body.Mul(at_hidden, to_update), body.Mul(after_reset, to_reset), axis=1)
            via_candidate = body.Mul(after_reset, reset)
            direct = body.Mul(at_hidden, kept)
            via_gates = body.MatMul(at_gates, gates_weight)
            if resets_product:
                via_candidate = body.MatMul(via_candidate, candidate_weight)
            return [body.Sum(direct, via_gates, via_candidate), at_gates, at_candidate]

        to_update = tape.Mul(tape.Mul(tape.Sub(self.previous, candidate.value), update.slope), self.active)
        to_candidate = tape.Mul(replaced, candidate.slope)
        to_reset = tape.Mul(before_reset, reset.slope)
        sequences = [self.at_states, to_update, to_candidate, to_reset, reset.value, tape.Sub(1.0, replaced)]
        at_initial, at_gates, at_candidate = _scan(tape, step_back, self.at_final[:1], sequences, backwards=True)
        at_product = tape.Mul(at_candidate, reset.value) if resets_product else at_candidate
        products = [_RecurrentProduct(at_gates, self.previous), _RecurrentProduct(at_product, product_input)]
        return _DirectionGradients(tape.Concat(at_gates, at_candidate, axis=2), products, [at_initial])

    def _lstm(
        self, from_state: str, gating: _GateActivation, activation: _GateActivation, cell_activation: _GateActivation
    ) -> _DirectionGradients:
        """An LSTM's new cell is `forget · cell + input · candidate`, and its state `output · activation(cell)`."""
        tape = self.tape
        total = tape.Add(self.from_input, from_state)
        input_gate = gating.apply(tape, self._gate(total, 0))
        output_gate = gating.apply(tape, self._gate(total, 1))
        forget_gate = gating.apply(tape, self._gate(total, 2))
        candidate = activation.apply(tape, self._gate(total, 3))
        kept = tape.Add(tape.Mul(forget_gate.value, self.active), self.idle)
        added = tape.Mul(tape.Mul(input_gate.value, candidate.value), self.active)

        def step_cell(body: Builder, cell: str, kept: str, added: str) -> list[str]:
            cell = body.Add(body.Mul(cell, kept), added)
            return [cell, body.Identity(cell)]

        def step_back(
            body: Builder,
            at_hidden: str,
            at_cell: str,
            at_output: str,
            to_cell: str,
            to_gates: str,
            kept: str,
            idle: str,
        ) -> list[str]:
            at_hidden = body.Add(at_hidden, at_output)
            at_cell = body.Add(at_cell, body.Mul(at_hidden, to_cell))
            at_gates = body.Mul(body.Concat(at_cell, at_hidden, at_cell, at_cell, axis=1), to_gates)
            at_previous = body.Add(body.MatMul(at_gates, self.weight), body.Mul(at_hidden, idle))
            return [at_previous, body.Mul(at_cell, kept), at_gates]

        _, cells = _scan(tape, step_cell, self.initial[1:], [kept, added])  # the op returns only the last cell
        activated_cells = cell_activation.apply(tape, cells)
        to_each_gate = [
            tape.Mul(candidate.value, input_gate.slope),
            tape.Mul(activated_cells.value, output_gate.slope),
            tape.Mul(self._delayed(cells, self.initial[1]), forget_gate.slope),
            tape.Mul(input_gate.value, candidate.slope),
        ]
        to_cell = tape.Mul(output_gate.value, activated_cells.slope)
        to_gates = tape.Concat(*to_each_gate, axis=2)
        sequences = [self.at_states, tape.Mul(to_cell, self.active), tape.Mul(to_gates, self.active), kept, self.idle]
        *at_initial, at_gates = _scan(tape, step_back, self.at_final, sequences, backwards=True)
        return _DirectionGradients(at_gates, [_RecurrentProduct(at_gates, self.previous)], at_initial)


def _activations(node: Node, direction: int) -> list[_GateActivation]:
    """Return the activations of one direction. Each that has parameters takes the node's next alpha and beta."""
    defaults = DEFAULT_ACTIVATIONS[node.op]
    names = [name.decode() for name in node.attrs.get("activations", ())] or defaults * 2
    unused = {key: iter(node.attrs.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    activations = []
    for name in names:
        if name not in _ACTIVATION_PARAMETERS:
            raise NoGradient
        attrs = {key: next(unused[key], None) for key in _ACTIVATION_PARAMETERS[name]}
        activations.append(_GateActivation(name, attrs))
    first = direction * len(defaults)
    return activations[first : first + len(defaults)]


def _scan(
    tape: Tape, step: Callable[..., list[str]], states: Sequence[str], sequences: Sequence[str], backwards: bool = False
) -> list[str]:
    """Write a Scan over `sequences` that starts from `states`. Return the final states, and then the new sequences.

    `step` takes a builder, the states and one item of each sequence. It returns the next states, and then one item of
    each new sequence.
    """
    stem = f"{sequences[0]}/scan"
    body = Builder(tape.opset, stem)
    inputs = [f"{stem}/in{at}" for at in range(len(states) + len(sequences))]
    results = step(body, *inputs)
    constants = [numpy_helper.from_array(value, name) for name, value in body.constants.items()]
    graph = helper.make_graph(body.nodes, "step", _float_matrices(inputs), _float_matrices(results), constants)
    outputs = [f"{stem}/out{at}" for at in range(len(results))]
    tape.Scan(
        *states,
        *sequences,
        outputs=outputs,
        body=graph,
        num_scan_inputs=len(sequences),
        scan_input_directions=[int(backwards)] * len(sequences),
        scan_output_directions=[int(backwards)] * (len(results) - len(states)),
    )
    return outputs


def _float_matrices(names: list[str]) -> list[ValueInfoProto]:
    return [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]) for name in names]
