"""What must follow when values hold fewer tokens: the shapes that are written down, and those that are read."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence

from ..core.builder import Builder
from ..core.net import Net, Node
from ..ops.sizing import TO_THE_END
from ..shapes.observed import Observed
from .axes import picked

Count = int | str  # a number, or the name of a vector that holds one


def vector(b: Builder, *entries: Count) -> str:
    numbers = [entry for entry in entries if isinstance(entry, int)]
    if len(numbers) == len(entries):
        return b.constant(numbers)
    pieces = [[entry] if isinstance(entry, int) else entry for entry in entries]
    return b.Concat(*pieces, axis=0) if entries[1:] else str(entries[0])


def length(b: Builder, name: str, axis: int) -> str:
    return b.Gather(b.Shape(name), [axis])


def broadcast(b: Builder, lengths: Sequence[Count]) -> Count:
    """The length that axes of these `lengths` broadcast to: the greatest."""
    numbers = [count for count in lengths if isinstance(count, int)]
    if numbers:
        return max(numbers)
    greatest, *others = dict.fromkeys(lengths)
    for other in others:  # Max takes no integers before opset 12
        greatest = b.Div(b.Add(b.Add(greatest, other), b.Abs(b.Sub(greatest, other))), [2])
    return greatest


def part(b: Builder, name: str, axis: int, start: Count, end: Count = TO_THE_END, step: int = 1) -> str:
    if b.opset < 10:
        return b.Slice(name, starts=[start], ends=[end], axes=[axis])
    return b.Slice(name, vector(b, start), vector(b, end), [axis], *[[step]] * (step > 1))


def retarget(b: Builder, net: Net, seen: Observed, node: Node, counts: Mapping[int, Count]) -> None:
    """Make a Reshape or an Expand give each of some axes a length; -1 for one that the tokens share."""
    if node.op not in ("Reshape", "Expand"):
        return
    name, (size,), rank = net.nodes[node.key].inputs[1], seen.shape[node.inputs[1]], seen.rank(node.outputs[0])
    if node.op == "Expand":
        counts = {axis + size - rank: 1 for axis in counts if axis + size >= rank}
    elif not (counts := {axis: n for axis, n in counts.items() if seen.entry(node.inputs[1], axis) != -1}):
        return
    source = net.source(name)
    if net.constant(name):
        entries = net.array(name).tolist()
    elif source and source.op == "Concat" and len(source.inputs) == size:
        entries = source.inputs
    else:
        entries = [b.Gather(name, [at]) for at in range(size)]
    net.rewire(node.key, 1, vector(b, *(counts.get(at, entry) for at, entry in enumerate(entries))))


def finish(
    b: Builder,
    net: Net,
    seen: Observed,
    axes: Mapping[str, Collection[int]],
    counts: Callable[[str], tuple[Count, Count]],
) -> None:
    """Add the builder's nodes to the net, in which the token `axes` of some values got shorter.

    Shape goes on reporting the old length wherever that is still read. `counts` gives a value's old and new tokens.
    """
    net.absorb(b.nodes, b.constants)
    live, users = {node.key for node in net.upstream(net.outputs)}, net.users()
    for node in [node for node in net.nodes.values() if node.key in live and node.key < net.first_added]:
        if node.op == "Shape" and (source := node.inputs[0]) in axes:
            shown = range(seen.rank(source))[node.attrs.get("start", 0) : node.attrs.get("end")]
            readers = [user for user in users.get(node.outputs[0], ()) if user.key in live]
            read_axes = {axis for user in readers for axis in _read(seen, user, node.outputs[0], shown)}
            if node.outputs[0] in net.outputs or not read_axes.isdisjoint(axes[source]):
                old, new = (vector(b, *(n if a in axes[source] else 1 for a in shown)) for n in counts(source))
                raw = net.rename_output(node.key)
                b.Div(b.Mul(raw, old), new, outputs=node.outputs)
    net.absorb(b.nodes, b.constants)
    read = {name for node in net.upstream(net.outputs) for name in node.reads}
    net.stored = {name: value for name, value in net.stored.items() if name in read or name not in b.constants}
    net.shell = copy.deepcopy(net.shell)
    infos = [value for value in net.shell.graph.value_info if value.name not in axes]
    net.shell.graph.ClearField("value_info")
    net.shell.graph.value_info.extend(infos)


def _read(seen: Observed, user: Node, shape: str, shown: Sequence[int]) -> Sequence[int]:
    """Of the axes `shown` in the vector `shape`, those whose lengths a node reads."""
    picks_from_it = seen.shape.keys() >= set(user.reads) and shape not in user.reads[1:]
    found = picked(seen, user) if picks_from_it else None
    return shown[found[1] : found[2]] if found else shown
