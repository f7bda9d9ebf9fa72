"""Repairs a graph whose values hold fewer tokens than before: the shapes that it states, and those that it reads."""

from collections.abc import Callable, Collection, Mapping, Sequence

from ..core.builder import Builder
from ..core.net import Net, Node
from ..ops.sizing import TO_THE_END
from ..shapes.observed import Observed
from .axes import picked

Count = int | str  # a number, or the name of a vector whose one entry is that number at run time


def vector(builder: Builder, *entries: Count) -> str:
    """Join counts into one int64 vector, which is a constant if they are all numbers."""
    if all(isinstance(entry, int) for entry in entries):
        return builder.constant(list(entries))
    if len(entries) == 1:
        return str(entries[0])
    pieces = [[entry] if isinstance(entry, int) else entry for entry in entries]
    return builder.Concat(*pieces, axis=0)


def length(builder: Builder, name: str, axis: int) -> str:
    """Return the length of one axis of a value at run time, as a count."""
    return builder.Gather(builder.Shape(name), [axis])


def broadcast(builder: Builder, lengths: Sequence[Count]) -> Count:
    """Return the length that axes of these `lengths` broadcast to, which is the greatest."""
    numbers = [count for count in lengths if isinstance(count, int)]
    if numbers:
        return max(numbers)
    greatest, *others = dict.fromkeys(lengths)
    for other in others:  # Max takes no integers before opset 12, so this is (a + b + |a - b|) / 2
        total = builder.Add(greatest, other)
        distance = builder.Abs(builder.Sub(greatest, other))
        greatest = builder.Div(builder.Add(total, distance), [2])
    return greatest


def part(builder: Builder, name: str, axis: int, start: Count, end: Count = TO_THE_END, step: int = 1) -> str:
    """Slice a value along one axis. Before opset 10, the bounds must be numbers and the step 1."""
    if builder.opset < 10:
        return builder.Slice(name, starts=[start], ends=[end], axes=[axis])
    starts = vector(builder, start)
    ends = vector(builder, end)
    if step > 1:
        return builder.Slice(name, starts, ends, [axis], [step])
    return builder.Slice(name, starts, ends, [axis])


def retarget(builder: Builder, net: Net, seen: Observed, node: Node, counts: Mapping[int, Count]) -> None:
    """Rewrite the shape input of a Reshape or an Expand for fewer tokens. Any other node is left alone.

    `counts` has the new length of each token axis of the output, or -1 for an axis that the tokens share.
    """
    if node.op not in ("Reshape", "Expand"):
        return
    (size,) = seen.shape[node.inputs[1]]
    changes: dict[int, Count]
    if node.op == "Expand":  # a 1 keeps the input's length, whatever that is
        first_stated_axis = seen.rank(node.outputs[0]) - size
        changes = {axis - first_stated_axis: 1 for axis in counts if axis >= first_stated_axis}
    else:
        changes = {axis: count for axis, count in counts.items() if seen.entry(node.inputs[1], axis) != -1}
        if not changes:
            return
    entries = _entries(builder, net, net.nodes[node.key].inputs[1], size)
    net.rewire(node.key, 1, vector(builder, *(changes.get(at, entry) for at, entry in enumerate(entries))))


def _entries(builder: Builder, net: Net, name: str, size: int) -> Sequence[Count]:
    """Take a shape vector of `size` entries apart, without new nodes if possible."""
    if net.constant(name):
        return net.array(name).tolist()
    source = net.source(name)
    if source and source.op == "Concat" and len(source.inputs) == size:
        return source.inputs
    return [builder.Gather(name, [at]) for at in range(size)]


def finish(
    builder: Builder,
    net: Net,
    seen: Observed,
    axes: Mapping[str, Collection[int]],
    counts: Callable[[str], tuple[Count, Count]],
) -> None:
    """Add the builder's nodes to the net, in which the token `axes` of some values got shorter.

    Shape goes on reporting the old length wherever that is still read. `counts` gives a value's old and new tokens.
    """
    net.absorb(builder.nodes, builder.constants)
    for node in _shapes_of_token_axes(net, seen, axes):
        source = node.inputs[0]
        old, new = counts(source)
        is_token_axis = [axis in axes[source] for axis in _reported_axes(seen, node)]
        multiplier = vector(builder, *(old if is_token else 1 for is_token in is_token_axis))
        divisor = vector(builder, *(new if is_token else 1 for is_token in is_token_axis))
        actual = net.rename_output(node.key)
        builder.Div(builder.Mul(actual, multiplier), divisor, outputs=node.outputs)
    net.absorb(builder.nodes, builder.constants)

    read = {name for node in net.upstream(net.outputs) for name in node.reads}
    net.stored = {name: value for name, value in net.stored.items() if name in read or name not in builder.constants}
    net.drop_declared_shapes(axes)


def _shapes_of_token_axes(net: Net, seen: Observed, axes: Mapping[str, Collection[int]]) -> list[Node]:
    """Return the model's own Shape nodes through which an output depends on the length of one of the token `axes`."""
    live = {node.key for node in net.upstream(net.outputs)}
    users = net.users()
    found = []
    for node in net.nodes.values():
        if node.op != "Shape" or node.key not in live or node.key >= net.first_added or node.inputs[0] not in axes:
            continue
        shape = node.outputs[0]
        reported = _reported_axes(seen, node)
        readers = [user for user in users.get(shape, ()) if user.key in live]
        read_axes = {axis for user in readers for axis in _axes_read(seen, user, shape, reported)}
        if shape in net.outputs or not read_axes.isdisjoint(axes[node.inputs[0]]):
            found.append(node)
    return found


def _reported_axes(seen: Observed, node: Node) -> range:
    """Return the axes whose lengths a Shape node gives."""
    return range(seen.rank(node.inputs[0]))[node.attrs.get("start", 0) : node.attrs.get("end")]


def _axes_read(seen: Observed, user: Node, shape: str, reported: Sequence[int]) -> Sequence[int]:
    """Of the axes `reported` in the vector `shape`, return those whose lengths a node reads."""
    may_pick_from_it = seen.shape.keys() >= set(user.reads) and shape not in user.reads[1:]
    found = picked(seen, user) if may_pick_from_it else None
    return reported[found.start : found.end] if found else reported
