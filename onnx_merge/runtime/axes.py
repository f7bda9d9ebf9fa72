"""Finds which dynamic input axes are equally long in every run.

Exporters give one name to such axes, but also to others, and onnxruntime does not enforce it. So axes of one name
count as equal only as far as the model fails when they are fed unlike lengths.
"""

from collections.abc import Iterator, Sequence
from itertools import chain, combinations, islice

from ..arrays import Feed
from ..graph.core.net import Axis, Net
from .engine import Engine, RunError, Session

MOST_TRIES = 16  # for each name; every way to part up to four axes takes 14


def equal_axes(engine: Engine, net: Net, feed: Feed) -> dict[str, list[list[Axis]]]:
    """For each name, the input axes that have it, in sets that are equally long. The net must run on `feed`."""
    named = _by_name(net, feed)
    session = None
    if any(len(axes) > 1 for axes in named.values()):
        computed = [name for name in net.outputs if name in net.producer]
        session = engine.part(net, net.upstream(computed), feed, computed, optimise=False)
    found: dict[str, list[list[Axis]]] = {}
    for (name, _), axes in named.items():
        found.setdefault(name, []).extend(_inseparable(session, feed, axes) if session else [axes])
    return found


def proper_subsets[T](items: Sequence[T]) -> Iterator[list[T]]:
    """All but the empty and the whole one. Leading and trailing runs come first: related inputs are listed together."""
    places = tuple(range(len(items)))
    middle_first = sorted(places[1:], key=lambda at: abs(2 * at - len(items)))
    runs = [run for at in middle_first for run in (places[:at], places[at:])]
    others = (subset for size in places[1:] for subset in combinations(places, size) if subset not in runs)
    return ([items[at] for at in subset] for subset in chain(runs, others))


def _by_name(net: Net, feed: Feed) -> dict[tuple[str, int], list[Axis]]:
    """The input axes by their name and their length in `feed`. A name that one input has twice is left out."""
    found: dict[tuple[str, int], list[Axis]] = {}
    for value in net.inputs:
        names = [dim.dim_param for dim in value.type.tensor_type.shape.dim]
        for axis, (name, size) in enumerate(zip(names, feed[value.name].shape)):
            if name.isidentifier() and names.count(name) == 1:
                found.setdefault((name, size), []).append((value.name, axis))
    return found


def _inseparable(session: Session, feed: Feed, axes: list[Axis]) -> list[list[Axis]]:
    """Parts some axes into the sets that were not seen to run at unlike lengths."""
    first, axis = axes[0]
    usual = max(feed[first].shape[axis], 2)  # a length of 1 would be broadcast
    other = usual // 2 if usual >= 8 else 2 * usual
    sets = [axes]
    for changed in islice(proper_subsets(axes), MOST_TRIES):
        inside = [[axis for axis in equal if axis in changed] for equal in sets]
        outside = [[axis for axis in equal if axis not in changed] for equal in sets]
        parted = [equal for equal in inside + outside if equal]
        lengths = {axis: other if axis in changed else usual for axis in axes}
        if len(parted) > len(sets) and _runs(session, feed, lengths):
            sets = parted
    return sets


def _runs(session: Session, feed: Feed, lengths: dict[Axis, int]) -> bool:
    """Whether the session runs with some axes of the feed cut or repeated to these `lengths`."""
    resized = dict(feed)
    for (name, axis), length in lengths.items():
        if not resized[name].shape[axis]:  # an empty cache has nothing to repeat
            return False
        resized[name] = resized[name].take(range(length), axis, mode="wrap")
    try:
        session.run(resized)
    except RunError:
        return False
    return True
