"""Values that no layer writes, but that hold one entry for each head: position biases, slopes, repeated masks.

Such a table must be cut when heads are deleted. A unit rule that meets one lists it in `Tracer.wanted`. It is followed
back to where its entries *start*, which is a constant or an op that repeats one entry, and the next trace labels them
there. The way back is only a guess: the ordinary rules vouch for the way forward, and for other readers.
"""

from collections.abc import Iterator
from functools import partial
from math import prod

import numpy as np

from ...arrays import Lazy
from ..core.net import Node
from ..units.tracer import Editor, Tracer, varying
from .record import Trait
from .reshaping import permutation, reshape_labels
from .table import op_types
from .tape import Shape

Axes = frozenset[int]

# By node key and input index, the axes along which the heads lie: in that input if it is a constant table, and in the
# node's output if the input says how often an entry is repeated.
Starts = dict[tuple[int, int], Axes]

_REPEAT_COUNTS = {
    "Expand": 1,
    "Tile": 1,
    "ConstantOfShape": 0,
}  # the ops that repeat, and the input that says how often


def find_starts(tracer: Tracer) -> Starts:
    """Return the starts of all the tables that a finished trace asked for."""
    starts = Starts()
    for reader, index, axes in tracer.wanted:
        starts |= _starts_behind(tracer, reader, index, axes)
    return starts


def _starts_behind(tracer: Tracer, reader: Node, reader_index: int, head_axes: Axes) -> Starts:
    """Search back from one input of `reader`. The result is empty unless every way back ends at a start."""
    starts = Starts()
    queue = [(reader, reader_index, head_axes)]
    for user, index, axes in queue:  # it grows meanwhile
        name = user.inputs[index]
        source = tracer.net.source(name)
        earlier = _inputs_with_axes(tracer, source, axes) if source else {}
        repeats = source is not None and _repeats_along(tracer, source, axes)
        can_go_back = bool(earlier) or repeats

        # A constant is cut as it is, unless a cut copy could outweigh the smaller constants that it is computed from.
        has_like_readers = all(other.op in (user.op, "Shape") for other in tracer.users[name])
        if tracer.net.constant(name) and not (can_go_back and has_like_readers and tracer.is_spread(name)):
            if user is reader:  # whose own rule cuts it
                return {}
            starts[user.key, index] = axes
        elif source is None or name in tracer.labels or not can_go_back:
            return {}
        elif repeats:
            starts[source.key, _REPEAT_COUNTS[source.op]] = axes
        else:
            steps = [(source, at, own_axes) for at, own_axes in earlier.items()]
            queue.extend(step for step in steps if step not in queue)
    return starts


def _inputs_with_axes(tracer: Tracer, node: Node, axes: Axes) -> dict[int, Axes]:
    """Return the inputs that seem to hold some axes of a node's output: by index, where each has those axes."""
    seen = tracer.seen
    has_shapes = all(name in seen.shape for name in (*node.reads, node.outputs[0]))
    if not has_shapes or not node.reads or node.captures or node.key in tracer.layers:
        return {}
    before = seen.shape[node.reads[0]]
    after = seen.shape[node.outputs[0]]
    if node.op == "Transpose":
        order = permutation(node, len(after))
        return {0: frozenset(order[axis] for axis in axes)}
    if node.op in op_types(Trait.REGROUPS):
        shape = _label_shape(after, axes)
        moved = reshape_labels(np.arange(prod(shape)).reshape(shape), after, before) if all(after) else None
        return {0: frozenset(varying(moved.labels))} if moved else {}
    if node.op == "Gather":
        first = node.attrs.get("axis", 0) % len(before)
        index_rank = seen.rank(node.inputs[1])
        if any(first <= axis < first + index_rank for axis in axes):
            return {}
        return {0: frozenset(axis if axis < first else axis - index_rank + 1 for axis in axes)}

    # Take any other op to broadcast its inputs. Those of integers are indices or shapes.
    found = {}
    for index, name in enumerate(node.inputs[:1] if node.op == "CastLike" else node.inputs):
        if not name or seen.dtype[name].kind in "iu":
            continue
        offset = len(after) - seen.rank(name)
        own_axes = [axis - offset for axis in axes if axis >= offset and seen.shape[name][axis - offset] == after[axis]]
        if own_axes:
            found[index] = frozenset(own_axes)
    return found


def _label_shape(shape: Shape, axes: Axes) -> list[int]:
    """Return the shape of the labels for a value whose units lie along `axes`."""
    return [size if axis in axes else 1 for axis, size in enumerate(shape)]


def _repeats_along(tracer: Tracer, node: Node, axes: Axes) -> bool:
    """Whether a node repeats one entry along each of the axes, a fixed number of times."""
    seen = tracer.seen
    if node.domain or node.op not in _REPEAT_COUNTS:
        return False
    counts = node.inputs[_REPEAT_COUNTS[node.op]]
    if counts not in seen.small:
        return False
    before = () if node.op == "ConstantOfShape" else seen.sizes[node.inputs[0]]
    after = seen.shape[node.outputs[0]]
    for axis in axes:
        from_end = len(after) - axis
        if from_end > len(seen.small[counts]) or seen.entry(counts, -from_end) != after[axis]:
            return False
        if from_end <= len(before) and before[-from_end] != 1:
            return False
    return True


def visit(tracer: Tracer, starts: Starts) -> Iterator[Node]:
    """Yield the nodes to trace, in order, and label the `starts` on the way.

    A constant that is a start has labels only while its reader is traced, so that no other reader sees them.
    """
    for node in tracer.net.nodes.values():
        step_count = len(tracer.steps)
        tables = _label_starts(tracer, node, starts)
        yield node
        for name in tables:
            del tracer.labels[name]
        for name in node.outputs:
            if name in tracer.labels and name in tracer.net.derived:
                del tracer.steps[step_count:]  # the lossless reduction does not look at constants
                tracer.edits.append(partial(_narrow_derived, tracer, name))


def _label_starts(tracer: Tracer, node: Node, starts: Starts) -> set[str]:
    """Label the starts at one node. Returns the names of those that are constant tables."""
    tables = {at: name for at, name in enumerate(node.inputs) if (node.key, at) in starts and name not in tracer.labels}
    counts_index = _REPEAT_COUNTS.get(node.op)
    if counts_index in tables:
        del tables[counts_index]
        if tracer.labels.keys().isdisjoint(node.reads):
            _label_repeats(tracer, node, starts[node.key, counts_index])
    for index, name in tables.items():
        labels = tracer.fresh(_label_shape(tracer.seen.shape[name], starts[node.key, index]))
        tracer.labels.setdefault(name, labels)
        tracer.writers[name] = frozenset()
        tracer.cut(node, index, tracer.labels[name])
    return set(tables.values())


def _label_repeats(tracer: Tracer, node: Node, axes: Axes) -> None:
    """Label the repeats that a node makes along `axes`, and have it make fewer once some are deleted."""
    output = node.outputs[0]
    labels = tracer.fresh(_label_shape(tracer.seen.shape[output], axes))
    tracer.labels[output] = labels
    tracer.writers[output] = frozenset()
    counts_index = _REPEAT_COUNTS[node.op]
    first_stated_axis = labels.ndim - len(tracer.seen.small[node.inputs[counts_index]])

    def edit(editor: Editor) -> None:
        kept = editor.kept(labels)
        if kept:
            axis, mask = kept
            editor.set_entries(node.key, counts_index, {axis - first_stated_axis: int(mask.sum())})

    tracer.edits.append(edit)


def _narrow_derived(tracer: Tracer, name: str, editor: Editor) -> None:
    """Update the net's copy of a value that is computed from constants alone."""
    kept = editor.kept(tracer.labels[name])
    if kept:
        axis, mask = kept
        editor.net.derived[name] = Lazy.of(tracer.net.array(name).compress(mask, axis))
