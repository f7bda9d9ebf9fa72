"""Values that no layer writes, but that hold one entry for each head: position biases, slopes, repeated masks.

A rule that meets one lists it in `Tracer.wanted`. It is followed back to where its entries start, and the next trace
labels them there. The way back is only a guess: the ordinary rules vouch for the way forward, and for other readers.
"""

from collections.abc import Iterator
from functools import partial
from math import prod

import numpy as np

from ...arrays import Lazy
from ..core.net import Node
from ..units.tracer import Editor, Tracer, varying
from .reshaping import reshaped

Axes = frozenset[int]
Starts = dict[tuple[int, int], Axes]  # by node and input: the axes of a constant, or those that a shape operand fills
_FILLING = {"Expand": 1, "Tile": 1, "ConstantOfShape": 0}  # with the input that says how far


def find_starts(t: Tracer) -> Starts:
    return {slot: axes for wanted in t.wanted for slot, axes in _starts(t, *wanted).items()}


def _starts(t: Tracer, reader: Node, index: int, axes: Axes) -> Starts:
    """Empty unless every way back ends at a start."""
    found, queue = Starts(), [(reader, index, axes)]
    for user, index, axes in queue:
        name = user.inputs[index]
        node = t.net.source(name)
        earlier = _earlier(t, node, axes) if node and all(n in t.seen.shape for n in node.reads) else []
        fills = node is not None and _fills(t, node, axes)
        alike = all(other.op in (user.op, "Shape") for other in t.users[name])
        if t.net.constant(name) and not ((earlier or fills) and alike and t.is_spread(name)):
            if user is reader:
                return {}
            found[user.key, index] = axes
        elif node is None or name in t.labels or not (earlier or fills):
            return {}
        elif fills:
            found[node.key, _FILLING[node.op]] = axes
        else:
            queue += [step for at, own in earlier if (step := (node, at, own)) not in queue]
    return found


def _earlier(t: Tracer, node: Node, axes: Axes) -> list[tuple[int, Axes]]:
    """The inputs that seem to hold some axes of a node's output, and where."""
    if not node.reads or node.captures or node.key in t.layers or node.outputs[0] not in t.seen.shape:
        return []
    before, after = t.seen.shape[node.reads[0]], t.seen.shape[node.outputs[0]]
    if node.op == "Transpose":
        return [(0, frozenset(node.attrs.get("perm", range(len(after))[::-1])[axis] for axis in axes))]
    if node.op in ("Reshape", "Flatten", "Squeeze", "Unsqueeze"):
        sizes = _only(after, axes)
        moved = reshaped(np.arange(prod(sizes)).reshape(sizes), after, before) if all(after) else None
        return [(0, frozenset(varying(moved[0])))] if moved else []
    if node.op == "Gather":
        at, added = node.attrs.get("axis", 0) % len(before), t.seen.rank(node.inputs[1])
        picked = any(at <= axis < at + added for axis in axes)
        return [] if picked else [(0, frozenset(axis if axis < at else axis - added + 1 for axis in axes))]
    found = []
    for index, name in enumerate(node.inputs[:1] if node.op == "CastLike" else node.inputs):
        if name and t.seen.dtype[name].kind not in "iu":
            shape, offset = t.seen.shape[name], len(after) - t.seen.rank(name)
            if own := frozenset(a - offset for a in axes if a >= offset and shape[a - offset] == after[a]):
                found.append((index, own))
    return found


def _only(shape: tuple[int, ...], axes: Axes) -> list[int]:
    return [size if axis in axes else 1 for axis, size in enumerate(shape)]


def _fills(t: Tracer, node: Node, axes: Axes) -> bool:
    """Whether a node repeats one entry along the axes, a fixed number of times."""
    if node.domain or node.op not in _FILLING or (sizes := node.inputs[_FILLING[node.op]]) not in t.seen.small:
        return False
    after, source = t.seen.shape[node.outputs[0]], t.seen.sizes[node.inputs[0]] if _FILLING[node.op] else ()
    back = [axis - len(after) for axis in axes]
    return all(
        -at <= len(t.seen.small[sizes]) and t.seen.entry(sizes, at) == after[at]
        and (-at > len(source) or source[at] == 1)
        for at in back
    )  # fmt: skip


def _fill(t: Tracer, node: Node, axes: Axes) -> None:
    output = node.outputs[0]
    labels = t.labels[output] = t.fresh(_only(t.seen.shape[output], axes))
    t.writers[output], offset = frozenset(), labels.ndim - len(t.seen.small[node.inputs[_FILLING[node.op]]])

    def edit(e: Editor) -> None:
        if kept := e.kept(labels):
            e.set_entries(node.key, _FILLING[node.op], {kept[0] - offset: int(kept[1].sum())})

    t.edits.append(edit)


def visit(t: Tracer, starts: Starts) -> Iterator[Node]:
    """The nodes to trace. A constant that is a start has labels just while its reader is traced: no other sees them."""
    for node in t.net.nodes.values():
        own = {at: name for at, name in enumerate(node.inputs) if (node.key, at) in starts and name not in t.labels}
        filled, steps = own.pop(_FILLING.get(node.op, -1), None), len(t.steps)
        if filled and t.labels.keys().isdisjoint(node.reads):
            _fill(t, node, starts[node.key, _FILLING[node.op]])
        for index, name in own.items():
            t.labels.setdefault(name, t.fresh(_only(t.seen.shape[name], starts[node.key, index])))
            t.writers[name] = frozenset()
            t.cut(node, index, t.labels[name])
        yield node
        for name in set(own.values()):
            del t.labels[name]
        for name in (name for name in node.outputs if name in t.labels and name in t.net.derived):
            del t.steps[steps:]  # the lossless reduction looks at computed values alone
            t.edits.append(partial(_narrow_derived, t, name))


def _narrow_derived(t: Tracer, name: str, e: Editor) -> None:
    if kept := e.kept(t.labels[name]):
        e.net.derived[name] = Lazy.of(t.net.array(name).compress(kept[1], kept[0]))
