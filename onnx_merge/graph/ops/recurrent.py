"""The unit rule and MAC count of LSTM, GRU and RNN. Their gradient is in `through_time.py`.

`rewrites/recurrence.py` splits such an op into a plain layer, which holds its input weights, and a *core*: the same op
with an identity for those weights. Units pass through a core only.
"""

from math import prod

import numpy as np

from ...arrays import Array
from ..core.net import Net, Node
from ..rewrites.recurrence import GATES, identity, is_core
from ..units.tracer import Editor, Feedback, Tracer
from .tape import Shape

# The inputs of the three ops. Only LSTM has the last two.
SEQUENCE, INPUT_WEIGHT, RECURRENT_WEIGHT, BIAS, LENGTHS, INITIAL_HIDDEN, INITIAL_CELL, PEEPHOLES = range(8)

# The activations of one direction. In a GRU and an LSTM, the first is that of the gates.
DEFAULT_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_ZERO_AT_ZERO = {"tanh", "relu", "leakyrelu", "softsign", "elu", "scaledtanh"}


def units(tracer: Tracer, node: Node) -> None:
    """Make each hidden unit one unit, with its row in each gate, in both directions alike."""
    if not is_core(node):
        tracer.refuse(node, f"the weights of {node} are computed, shared or very large")
        return
    recurrent = tracer.net.array(node.inputs[RECURRENT_WEIGHT])
    directions, _, width = recurrent.shape
    rows = tracer.labels[node.inputs[SEQUENCE]].reshape(directions, GATES[node.op], width)
    hidden = tracer.fresh([width])
    tracer.tie(rows, hidden)
    for name in filter(None, (node.input(INITIAL_HIDDEN), node.input(INITIAL_CELL))):
        _trace_initial_state(tracer, node, name, hidden)

    # Some units are zero throughout if the input of their last gate, the candidate, is. They derive from that row, so
    # that the lossless reduction sees it. The others derive from labels of which nothing is known.
    unknown = tracer.fresh([directions, width])
    tracer.tie(unknown, hidden)
    source = np.where(_follows_candidate(tracer.net, node, recurrent), rows[:, -1], unknown)
    for at, name in enumerate(node.outputs):
        shape = (1, directions, 1, width) if at == 0 else (directions, 1, width)
        if name:
            tracer.derive(name, [source.reshape(shape)], "product", even=False, places=unknown.reshape(shape))

    states = tracer.labels[node.outputs[0]].reshape(directions, width)
    input_layer = tracer.layers[min(tracer.writers[node.inputs[SEQUENCE]])]
    tracer.feedback.append(Feedback(node.key, input_layer, states))

    def edit(editor: Editor) -> None:
        kept = editor.kept(hidden)
        if kept:
            _, mask = kept
            _narrow_core(tracer, node, editor.net, mask)

    tracer.edits.append(edit)


def _trace_initial_state(tracer: Tracer, node: Node, name: str, hidden: Array) -> None:
    if name in tracer.labels:
        state = tracer.only(name, 2, f"{node} reads it along another axis")
        if state is not None:
            tracer.tie(state.ravel(), hidden)
            return
    if name in tracer.labels or _depends_on_input_values(tracer.net, name):
        tracer.freeze(hidden, f"{node} starts from the state '{name}', whose width is fixed")


def _narrow_core(tracer: Tracer, node: Node, net: Net, mask: Array) -> None:
    """Keep the hidden units `mask` of a core in `net`, an edited copy of the traced net."""
    current = net.nodes[node.key]
    recurrent = net.array(current.inputs[RECURRENT_WEIGHT])[:, np.tile(mask, GATES[node.op])].compress(mask, 2)
    net.set_attribute(node.key, "hidden_size", int(mask.sum()))
    net.put(node.key, INPUT_WEIGHT, identity(recurrent))
    net.put(node.key, RECURRENT_WEIGHT, recurrent)
    for index in (BIAS, INITIAL_HIDDEN, INITIAL_CELL, PEEPHOLES):
        name = current.input(index)
        if not name or node.inputs[index] in tracer.labels:  # a state with labels narrows where it is computed
            continue
        if net.constant(name):
            values = net.array(name)
            net.put(node.key, index, values.compress(np.resize(mask, values.shape[-1]), -1))
        else:
            places = net.add_constant(f"{name}_kept", np.flatnonzero(mask))
            net.rewire(node.key, index, net.add_node("Gather", [name, places], name, axis=2))


def _depends_on_input_values(net: Net, name: str) -> bool:
    """Whether a value depends on more of the model's inputs than their sizes."""

    def is_shape(value: str) -> bool:
        source = net.source(value)
        return source is not None and source.op == "Shape"

    ancestors = [read for node in net.upstream([name], is_shape) for read in node.reads]
    return any(not net.constant(value) and value not in net.producer for value in (name, *ancestors))


def _follows_candidate(net: Net, node: Node, recurrent: Array) -> Array:
    """Return a mask `[directions, width]` of the units that stay zero for as long as their candidate's input does.

    Those start at zero, and their candidate has no bias and takes nothing from the states.
    """
    directions, _, width = recurrent.shape
    per_direction = len(DEFAULT_ACTIVATIONS[node.op])
    state_activations = {
        name.decode().lower()
        for at, name in enumerate(node.attrs.get("activations", ()))
        if node.op == "RNN" or at % per_direction != 0
    }
    if not state_activations <= _ZERO_AT_ZERO or node.input(INITIAL_HIDDEN) or node.input(INITIAL_CELL):
        return np.zeros((directions, width), bool)
    mask = np.all(recurrent[:, -width:] == 0, axis=2)
    if node.input(BIAS):
        mask &= net.array(node.inputs[BIAS])[:, -width:] == 0
    return mask


def macs(node: Node, inputs: list[Shape], outputs: list[Shape]) -> int:
    """Count MACs: each step of each sample meets all the weights. A core's identity is not in the saved model."""
    weights = prod(inputs[RECURRENT_WEIGHT])
    if not is_core(node):
        weights += prod(inputs[INPUT_WEIGHT])
    return prod(inputs[SEQUENCE][:2]) * weights
