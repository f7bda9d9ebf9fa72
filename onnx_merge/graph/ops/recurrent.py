"""How units pass through the core of an LSTM, GRU or RNN; `recurrence.py` makes it."""

from math import prod
from typing import Any

import numpy as np

from ...arrays import Array
from ..core.net import Net, Node
from ..rewrites.recurrence import GATES, identity, is_core
from ..units.tracer import Editor, Feedback, Tracer
from .tape import Shape

_THROUGH_ZERO = {"tanh", "relu", "leakyrelu", "softsign", "elu", "scaledtanh"}


def units(t: Tracer, node: Node) -> None:
    """A hidden unit has a row in each gate, in both directions alike."""
    if not is_core(node):
        return t.refuse(node, f"the weights of {node} are computed, shared or very large")
    recurrent, gates = t.net.array(node.inputs[2]), GATES[node.op]
    directions, _, width = recurrent.shape
    rows, hidden = t.labels[node.inputs[0]].reshape(directions, gates, width), t.fresh([width])
    t.tie(rows, hidden)
    for name in filter(None, (node.input(5), node.input(6))):
        if name in t.labels and (state := t.only(name, 2, f"{node} reads it along another axis")) is not None:
            t.tie(state.ravel(), hidden)
        elif name in t.labels or _is_fed(t.net, name):
            t.freeze(hidden, f"{node} starts from the state '{name}', whose width is fixed")
    t.tie(others := t.fresh([directions, width]), hidden)
    # A unit is zero throughout where the input of its last gate, the candidate, is.
    source = np.where(_is_quiet(t.net, node, recurrent), rows[:, -1], others)
    for at, name in enumerate(node.outputs):
        shape = (directions, 1, width) if at else (1, directions, 1, width)
        if name:
            t.derive(name, [source.reshape(shape)], "product", even=False, places=others.reshape(shape))
    states, layer = t.labels[node.outputs[0]].reshape(directions, width), t.layers[min(t.writers[node.inputs[0]])]
    t.feedback.append(Feedback(node.key, layer, states))

    def edit(e: Editor) -> None:
        if not (kept := e.kept(hidden)):
            return
        net, mask, now = e.net, kept[1], e.net.nodes[node.key]
        narrowed = net.array(now.inputs[2])[:, np.tile(mask, gates)].compress(mask, 2)
        net.set_attribute(node.key, "hidden_size", int(mask.sum()))
        net.put(node.key, 1, identity(narrowed))
        net.put(node.key, 2, narrowed)
        for index in (index for index in (3, 5, 6, 7) if now.input(index) and node.inputs[index] not in t.labels):
            if net.constant(name := now.inputs[index]):
                values = net.array(name)
                net.put(node.key, index, values.compress(np.resize(mask, values.shape[-1]), -1))
            else:
                places = net.add_constant(f"{name}_kept", np.flatnonzero(mask))
                net.rewire(node.key, index, net.add_node("Gather", [name, places], name, axis=2))

    t.edits.append(edit)


def _is_fed(net: Net, name: str) -> bool:
    """Whether a value depends on more of the model's inputs than their sizes."""
    nodes = net.upstream([name], lambda value: (node := net.source(value)) is not None and node.op == "Shape")
    return any(not net.constant(x) and x not in net.producer for x in (name, *(r for n in nodes for r in n.reads)))


def _is_quiet(net: Net, node: Node, recurrent: Array) -> Array:
    """`[directions, width]`: the units that start at zero, and whose candidate takes nothing from the states."""
    width, each = recurrent.shape[2], {"RNN": 1, "GRU": 2, "LSTM": 3}[node.op]
    names = [
        name.decode().lower() for at, name in enumerate(node.attrs.get("activations", ())) if at % each or each == 1
    ]
    quiet: Any = ~recurrent[:, -width:].any(2) & _THROUGH_ZERO.issuperset(names) & (not node.input(5) + node.input(6))
    return quiet & (net.array(node.inputs[3])[:, -width:] == 0) if node.input(3) else quiet


def macs(node: Node, x: list[Shape], y: list[Shape]) -> int:
    return prod(x[0][:2]) * (prod(x[1]) * (not is_core(node)) + prod(x[2]))
