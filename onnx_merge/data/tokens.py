"""The conventions of sequence models: masks, position ids and key/value caches, known by their input names."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import Array, Feed
from .inputs import Input
from .samples import Samples

_MASK = re.compile(r"^(encoder_)?(att(entio)?n_?mask|input_mask|mask)(:\d+)?$", re.IGNORECASE)
_CACHE = re.compile(r"past|cache", re.IGNORECASE)
_POSITIONS = re.compile(r"position_?ids", re.IGNORECASE)
_SEGMENTS = re.compile(r"token_?type|segment", re.IGNORECASE)


def is_mask(name: str) -> bool:
    return bool(_MASK.match(name))


def real_tokens(feed: Mapping[str, Any]) -> Array | None:
    """`[batch, tokens]`: 1 for a token and 0 for padding, if the feed has such a mask."""
    for name, mask in feed.items():
        if is_mask(name) and mask.ndim == 2 and mask.any() and ((mask == 0) | (mask == 1)).all():
            return mask.astype(np.float32)
    return None


def is_derived(spec: Input, inputs: list[Input]) -> bool:
    """Whether an input can be made from the others."""
    return _is_companion(spec) and not all(map(_is_companion, inputs))


def primary(inputs: list[Input]) -> list[Input]:
    """The inputs that data must hold."""
    return [spec for spec in inputs if not is_derived(spec, inputs)]


def _is_companion(spec: Input) -> bool:
    if spec.dtype.kind == "f" and len(spec.dims) >= 3:
        return bool(_CACHE.search(spec.name)) and None in spec.dims[1:]
    named = _MASK.match(spec.name) or _POSITIONS.search(spec.name) or _SEGMENTS.search(spec.name)
    return bool(named) and len(spec.dims) == 2


def companion(spec: Input, count: int, length: int, mask: Array | None) -> Array:
    """`[count, *one sample's shape]`: an empty cache, a full mask, positions that count up, or segment 0."""
    if len(spec.dims) >= 3:
        batch = spec.dims.index(None) if spec.dims.count(None) > 1 else -1
        shape = spec.shape or [dim or int(axis == batch) for axis, dim in enumerate(spec.dims)]
        return np.zeros((count, *shape), spec.dtype)
    shape = [count, spec.dims[0] or 1, spec.dims[1] or length]
    if _POSITIONS.search(spec.name):
        return np.maximum(np.cumsum(np.ones(shape) if mask is None else mask.reshape(shape), -1) - 1, 0).astype(
            spec.dtype
        )
    return np.full(shape, bool(_MASK.match(spec.name)), spec.dtype)


def sorted_by_length(samples: Samples, window: int) -> Samples:
    """Similar lengths side by side within each `window`, so that `trimmed` saves more."""
    result = Samples([])
    for start in range(0, len(samples), window):
        for alike in samples[start : start + window].alike():
            mask = real_tokens(alike.feed())
            result += alike if mask is None else alike[np.argsort(mask.sum(1), kind="stable")]
    return result


def trimmed(feed: Feed, dynamic: Mapping[str, set[int]]) -> Feed:
    """The feed without the trailing columns that are padding in every sample."""
    if (mask := real_tokens(feed)) is None:
        return feed
    names = [name for name, x in feed.items() if x.shape[1:2] == mask.shape[1:]]
    if not all(1 in dynamic[name] and feed[name].ndim == 2 for name in names):
        return feed
    end = max(2, int(np.flatnonzero(mask.any(0))[-1]) + 1)
    return feed | {name: np.ascontiguousarray(feed[name][:, :end]) for name in names}
