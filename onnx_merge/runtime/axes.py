"""Finds which dynamic input axes are equally long in every run.

Exporters give one name to such axes, but also to others, and onnxruntime does not enforce it. So axes of one name
count as equal only as far as the model fails when they are fed different lengths.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations, islice

from ..arrays import Feed
from ..graph.core.net import Axis, Net
from .engine import Engine, RunError, Session

MAX_TRIES = 16  # for each name; trying every way to split up to four axes takes 14


def equal_axes(engine: Engine, net: Net, feed: Feed) -> dict[str, list[list[Axis]]]:
    """Return, for each axis name, the input axes that have it, split into sets that must be equally long.

    The net must run on `feed`.
    """
    candidates = _axes_by_name_and_length(net, feed)
    session = None
    if any(len(axes) > 1 for axes in candidates.values()):
        computed = [name for name in net.outputs if name in net.producer]
        session = engine.part(net, net.upstream(computed), feed, computed, optimise=False)
    sets_by_name: dict[str, list[list[Axis]]] = {}
    for (name, _), axes in candidates.items():
        sets = _split_into_equal_sets(session, feed, axes) if session else [axes]
        sets_by_name.setdefault(name, []).extend(sets)
    return sets_by_name


def proper_subsets[T](items: Sequence[T]) -> Iterator[list[T]]:
    """Yield every subset but the empty and the whole one.

    Prefixes and suffixes come first, since a model lists related inputs together.
    """
    indices = tuple(range(len(items)))
    prefixes_and_suffixes = []
    for cut in sorted(indices[1:], key=lambda cut: abs(2 * cut - len(items))):  # from the middle outwards
        prefixes_and_suffixes += [indices[:cut], indices[cut:]]
    for subset in prefixes_and_suffixes:
        yield [items[index] for index in subset]
    for size in range(1, len(items)):
        for subset in combinations(indices, size):
            if subset not in prefixes_and_suffixes:
                yield [items[index] for index in subset]


def _axes_by_name_and_length(net: Net, feed: Feed) -> dict[tuple[str, int], list[Axis]]:
    """Group the input axes by their name and their length in `feed`. A name that one input has twice is left out."""
    groups: dict[tuple[str, int], list[Axis]] = {}
    for value in net.inputs:
        names = [dim.dim_param for dim in value.type.tensor_type.shape.dim]
        for axis, (name, length) in enumerate(zip(names, feed[value.name].shape)):
            if name.isidentifier() and names.count(name) == 1:
                groups.setdefault((name, length), []).append((value.name, axis))
    return groups


def _split_into_equal_sets(session: Session, feed: Feed, axes: list[Axis]) -> list[list[Axis]]:
    """Split `axes` into sets, so that two axes share a set unless the model ran with them at different lengths."""
    first_input, first_axis = axes[0]
    usual_length = max(feed[first_input].shape[first_axis], 2)  # a length of 1 would be broadcast
    other_length = usual_length // 2 if usual_length >= 8 else 2 * usual_length
    sets = [axes]
    for changed in islice(proper_subsets(axes), MAX_TRIES):
        inside = [[axis for axis in equal if axis in changed] for equal in sets]
        outside = [[axis for axis in equal if axis not in changed] for equal in sets]
        finer_sets = [equal for equal in inside + outside if equal]
        lengths = {axis: other_length if axis in changed else usual_length for axis in axes}
        if len(finer_sets) > len(sets) and _runs_at(session, feed, lengths):
            sets = finer_sets
    return sets


def _runs_at(session: Session, feed: Feed, lengths: dict[Axis, int]) -> bool:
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
