"""Compares the outputs of two models, of any type, and tells rounding from a real difference."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

import numpy as np
from onnx import numpy_helper

from ..arrays import Array, Feed, Lazy, generator, is_float
from ..costs.timer import Timer
from ..graph.core.export import export
from ..graph.core.net import Net
from ..graph.core.parts import Parts, embedded_tensors
from ..runtime.engine import RunError

NEGLIGIBLE = 1e-4  # a difference of smaller norm is none, however small the output
DRAWS = 4  # of noise, each of which is added once and subtracted once


def tensors(value: Any) -> list[Array]:
    """Return the arrays in an output: a tensor, a sequence, a map (its keys, then its values) or an empty optional."""
    if value is None:
        return []
    if isinstance(value, dict):
        keys = sorted(value)
        return [np.array(keys, object), np.array([value[key] for key in keys])]
    if isinstance(value, list):
        return [array for item in value for array in tensors(item)]
    return [np.asarray(value)]


def shapes(value: Any) -> list[tuple[int, ...]]:
    """Return the shapes of the arrays in an output."""
    return [array.shape for array in tensors(value)]


def floats(value: Any) -> Array:
    """Return all the floats of an output as one vector, with zeros for those that are not finite."""
    vectors = [array.astype(float).ravel() for array in tensors(value) if is_float(array.dtype)]
    return np.nan_to_num(np.concatenate([np.zeros(0), *vectors]), posinf=0, neginf=0)


def difference(old: Any, new: Any, tolerance: float) -> float:
    """Return how far two values of an output are apart: 0 where they agree, and infinity where their shapes differ.

    It is the number of unequal integers, booleans and strings, plus the norm of the floats' difference if that is
    over `tolerance` times their own.
    """
    if shapes(old) != shapes(new):
        return inf
    unequal = 0
    for old_array, new_array in zip(tensors(old), tensors(new)):
        if not is_float(old_array.dtype):
            unequal += int(np.count_nonzero(old_array != new_array))
    expected = floats(old)
    distance = float(np.linalg.norm(expected - floats(new)))
    is_close = distance <= tolerance * np.linalg.norm(expected) + NEGLIGIBLE
    return unequal if is_close else unequal + distance


def jittered_runs(timer: Timer, net: Net, feed: Feed, noise: float) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Yield pairs of a net's outputs, with each weight off by a share of about `noise` one way, and then the other.

    A pair that differs shows how far rounding of that size can move an output: across a tie, say.
    """
    for draw in range(DRAWS):
        try:
            one_way = _run(timer, _jittered(net, noise, draw), feed)
            other_way = _run(timer, _jittered(net, -noise, draw), feed)
        except RunError:  # a decision that changed may lead to sizes that do not fit
            continue
        yield one_way, other_way


def _run(timer: Timer, parts: Parts, feed: Feed) -> dict[str, Any]:
    """Run an exported model once."""
    with timer.written(parts) as (model, _):
        return timer.engine.open(model).run(feed)


def _jittered(net: Net, noise: float, draw: int) -> Parts:
    """Export a net with relative Gaussian `noise` on its weights. `draw` seeds the noise."""

    def jitter(name: str, weight: Lazy) -> Array:
        normal = generator(draw, name).standard_normal(weight.shape, np.float32)
        return (weight.read() * (1 + noise * normal)).astype(weight.dtype)

    parts = export(net)
    for name, weight in parts.weights.items():
        if _is_matrix(weight):
            parts.weights[name] = replace(weight, read=partial(jitter, name, weight))
    for number, tensor in enumerate(embedded_tensors(parts.model.graph)):
        weight = Lazy.of(numpy_helper.to_array(tensor))
        if _is_matrix(weight):
            tensor.CopyFrom(numpy_helper.from_array(jitter(str(number), weight), tensor.name))
    return parts


def _is_matrix(weight: Lazy) -> bool:
    """Tell whether a constant is surely a weight. A vector may instead be a Resize's scales, or an exponent."""
    return is_float(weight.dtype) and len(weight.shape) > 1 and weight.size > 1
