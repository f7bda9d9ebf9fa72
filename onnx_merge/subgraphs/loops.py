"""Unrolls the first iterations of a Loop or a Scan. The results have the shapes that the whole loop gives them."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import onnx

from ..graph.core.builder import Builder
from ..graph.core.net import Node
from .tree import Scope, ScopeTree

SEQUENCE_OPS = {"SequenceEmpty", "SequenceConstruct", "SequenceInsert", "SequenceErase", "SplitToSequence"}


class FlatWriter(Protocol):
    """The flat net, as it is being written. `Flat` says what the methods do."""

    builder: Builder
    tree: ScopeTree

    def enter(self, scope: Scope, outer: dict[str, str]) -> dict[str, str]: ...
    def add_nodes(self, scope: Scope, names: dict[str, str], iteration: int, repeats: int) -> list[str]: ...
    def link(self, source: str, target: str, hide: bool = False, kind: onnx.TypeProto | None = None) -> None: ...
    def hidden(self, number: int) -> str: ...
    def keep_steering(self, node: Node, name: str) -> None: ...
    def pin(self, names: Iterable[str], reason: str) -> None: ...


def unroll(flat: FlatWriter, node: Node, body: Scope, outer: dict[str, str], trips: int, repeats: int) -> None:
    """Write so many `trips` of a loop in the place of its node.

    One body serves every iteration once it is folded back, so none may take its number or its state for a constant.
    `outer` has the flat names of the scope that holds the node, which the loops around it write `repeats` times.
    """
    # The inputs of the node and of its body are: a Loop's count and condition, the state, and what a Scan scans.
    state_start = 2 if node.op == "Loop" else 0
    state_end = len(node.inputs) - node.attrs.get("num_scan_inputs", 0)
    state_inputs = body.graph.input[state_start:state_end]
    length = _length(flat, node, body, node.inputs[state_end:])
    for name in node.inputs[:state_start]:
        if name:
            flat.keep_steering(node, name)

    state = list(node.inputs[state_start:state_end])
    carried = list(state)
    rows = []  # for each iteration, its scan outputs
    for iteration in range(trips):
        names = flat.enter(body, outer)
        index = _index(flat, iteration, length)
        is_running = flat.builder.Equal(index, index)
        for value, source in zip(body.graph.input[:state_start], (index, is_running)):
            flat.builder.Reshape(source, [1] * len(value.type.tensor_type.shape.dim), outputs=[names[value.name]])
        for value, source in zip(state_inputs, state):
            flat.link(source, names[value.name], hide=True, kind=value.type)
        slices = [names[value.name] for value in body.graph.input[state_end:]]
        _slice_scan_inputs(flat.builder, node, node.inputs[state_end:], slices, index)

        results = flat.add_nodes(body, names, iteration, repeats * trips)
        if node.op == "Loop":
            flat.keep_steering(node, results.pop(0))
        state = results[: len(state)]
        rows.append(results[len(state) :])
        carried += state

    for source, target, value in zip(state, node.outputs, state_inputs):
        flat.link(source, target, hide=True, kind=value.type)
    flat.pin(carried, f"{node} carries it from one iteration to the next")
    _stack_scan_outputs(flat, node, node.outputs[len(state) :], rows, length)


def _length(flat: FlatWriter, node: Node, body: Scope, scanned: Sequence[str]) -> str:
    """Return a value that holds how many iterations the whole loop runs; "" where only running it can tell."""
    builder = flat.builder
    if scanned:
        axes, _ = _scan_layout(node, "input", len(scanned))
        return builder.Gather(builder.Shape(scanned[0]), axes[0])
    if node.input(0) and _is_counted(flat.tree, body):
        return builder.Reshape(node.inputs[0], [])
    return ""


def _index(flat: FlatWriter, iteration: int, length: str) -> str:
    """Return a value that holds an iteration's number. On a sample with a shorter loop it is 0, so that it runs on."""
    index = flat.hidden(iteration)
    if not length:
        return index
    return flat.builder.Where(flat.builder.Less(index, length), index, 0)


def _slice_scan_inputs(builder: Builder, node: Node, scanned: Sequence[str], slices: list[str], index: str) -> None:
    """Compute the `slices` that one iteration takes of the `scanned` values."""
    axes, directions = _scan_layout(node, "input", len(scanned))
    for target, source, axis, backward in zip(slices, scanned, axes, directions):
        position = builder.Sub(-1, index) if backward else index
        builder.Gather(source, position, axis=axis, outputs=[target])


def _stack_scan_outputs(
    flat: FlatWriter, node: Node, targets: Sequence[str], rows: list[list[str]], length: str
) -> None:
    """Stack the iterations' `rows` into the `targets`. The last row repeats, up to the `length` of the whole loop."""
    builder = flat.builder
    trips = len(rows)
    axes, directions = _scan_layout(node, "output", len(targets))
    for target, values, axis, backward in zip(targets, zip(*rows), axes, directions):
        stack = builder.Concat(*(builder.Unsqueeze(value, axes=[axis]) for value in values), axis=axis)
        count = length or flat.hidden(trips)
        if backward:
            positions = builder.Range(builder.Sub(count, 1), -1, -1)
        else:
            positions = builder.Range(flat.hidden(0), count, 1)
        unrolled = builder.Where(builder.Less(positions, trips), positions, trips - 1)
        flat.link(builder.Gather(stack, unrolled, axis=axis), target)


def _scan_layout(node: Node, side: str, count: int) -> tuple[list[int], list[int]]:
    """Return the axis of each scanned "input" or "output", and whether each runs backward."""
    axes = node.attrs.get(f"scan_{side}_axes", [0] * count)
    directions = node.attrs.get(f"scan_{side}_directions", [0] * count)
    return axes, directions


def _is_counted(tree: ScopeTree, body: Scope) -> bool:
    """Whether a Loop's trip count alone ends it: its body passes the condition on, or gives a constant one."""
    name = body.graph.output[0].name
    for proto in reversed(body.graph.node):
        if proto.op_type in ("Identity", "Cast") and proto.output[0] == name:
            name = proto.input[0]
    return name in tree.constant or name == body.graph.input[1].name
