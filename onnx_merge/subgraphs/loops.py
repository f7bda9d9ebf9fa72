"""Unrolls the first iterations of a Loop or a Scan. The results have the shapes that the whole loop gives them."""

from collections.abc import Iterable
from typing import Protocol

import onnx

from ..graph.core.builder import Builder
from ..graph.core.net import Node
from .tree import Scope, Tree

SEQUENCE_OPS = {"SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase", "SplitToSequence"}


class Writer(Protocol):
    """The flat net, as it is being written; see `Flat`."""

    b: Builder
    tree: Tree

    def enter(self, scope: Scope, outer: dict[str, str]) -> dict[str, str]: ...
    def run(self, scope: Scope, names: dict[str, str], turn: int, copies: int) -> list[str]: ...
    def link(self, source: str, target: str, hide: bool = False, kind: onnx.TypeProto | None = None) -> None: ...
    def hidden(self, number: int) -> str: ...
    def decides(self, node: Node, name: str) -> None: ...
    def pin(self, names: Iterable[str], reason: str) -> None: ...


def unroll(flat: Writer, node: Node, body: Scope, outer: dict[str, str], trips: int, copies: int) -> None:
    """One body serves every iteration, so none may take its number or its state for a constant."""
    b, inputs, skip = flat.b, body.graph.input, 2 * (node.op == "Loop")
    end = len(node.inputs) - node.attrs.get("num_scan_inputs", 0)
    state, scanned, rows = list(node.inputs[skip:end]), node.inputs[end:], list[list[str]]()
    axes, backward = _layout(node, "input", len(scanned))
    if scanned:
        length = b.Gather(b.Shape(scanned[0]), axes[0])
    else:
        length = b.Reshape(node.inputs[0], []) if node.input(0) and _is_counted(flat.tree, node, body) else ""
    for name in filter(None, node.inputs[:skip]):
        flat.decides(node, name)
    carried = list(state)
    for turn in range(trips):
        names, index = flat.enter(body, outer), flat.hidden(turn)
        index = b.Where(b.Less(index, length), index, 0) if length else index  # a shorter sample runs on
        for value, source in zip(inputs[:skip], (index, b.Equal(index, index))):
            b.Reshape(source, [1] * len(value.type.tensor_type.shape.dim), outputs=[names[value.name]])
        for value, source in zip(inputs[skip:], state):
            flat.link(source, names[value.name], hide=True, kind=value.type)
        for value, source, axis, back in zip(inputs[end:], scanned, axes, backward):
            b.Gather(source, b.Sub(-1, index) if back else index, axis=axis, outputs=[names[value.name]])
        results = flat.run(body, names, turn, copies * trips)
        if skip:
            flat.decides(node, results.pop(0))
        state, rows = results[: len(state)], [*rows, results[len(state) :]]
        carried += state
    for source, target, value in zip(state, node.outputs, inputs[skip:]):
        flat.link(source, target, hide=True, kind=value.type)
    flat.pin(carried, f"{node} carries it from one iteration to the next")
    stacks = node.outputs[len(state) :]
    for target, values, axis, back in zip(stacks, zip(*rows), *_layout(node, "output", len(stacks))):
        stack = b.Concat(*(b.Unsqueeze(value, axes=[axis]) for value in values), axis=axis)
        count = length or flat.hidden(trips)
        places = b.Range(b.Sub(count, 1), -1, -1) if back else b.Range(flat.hidden(0), count, 1)
        flat.link(b.Gather(stack, b.Where(b.Less(places, trips), places, trips - 1), axis=axis), target, hide=False)


def _layout(node: Node, side: str, count: int) -> list[list[int]]:
    """The axis of each scanned input or output, and whether it runs backward."""
    return [node.attrs.get(f"scan_{side}_{name}", [0] * count) for name in ("axes", "directions")]


def _is_counted(tree: Tree, node: Node, body: Scope) -> bool:
    """Whether a Loop's trip count alone ends it."""
    name = body.graph.output[0].name
    for proto in reversed(body.graph.node):
        if proto.op_type in ("Identity", "Cast") and proto.output[0] == name:
            name = proto.input[0]
    return name in tree.constant or name == body.graph.input[1].name
