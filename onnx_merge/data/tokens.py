"""The conventions of sequence models: masks, position ids and key/value caches, known by their input names."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..arrays import Array
from ..graph.core.inputs import Input
from ..runtime.masks import is_mask

_CACHE = re.compile(r"past|cache", re.IGNORECASE)
_POSITIONS = re.compile(r"position_?ids", re.IGNORECASE)
_SEGMENTS = re.compile(r"token_?type|type_?ids|segment", re.IGNORECASE)


@dataclass(frozen=True)
class OffsetPositions(Input):
    """Position ids that give padding the number `padding`, and count the tokens from the next one."""

    padding: int = 1


def is_derived(spec: Input, inputs: list[Input]) -> bool:
    """Whether an input can be made from the others."""
    return _is_companion(spec) and not all(map(_is_companion, inputs))


def primary(inputs: list[Input]) -> list[Input]:
    """The inputs that data must hold."""
    return [spec for spec in inputs if not is_derived(spec, inputs)]


def is_positions(name: str) -> bool:
    return bool(_POSITIONS.search(name))


def is_segments(name: str) -> bool:
    return bool(_SEGMENTS.search(name))


def tokenizer_file(given: str | os.PathLike[str]) -> Path:
    return Path(given, "tokenizer.json") if os.path.isdir(given) else Path(given)


def _is_companion(spec: Input) -> bool:
    if spec.dtype.kind == "f" and len(spec.dims) >= 3:
        return bool(_CACHE.search(spec.name)) and None in spec.dims[1:]
    named = is_mask(spec.name) or is_positions(spec.name) or is_segments(spec.name)
    return bool(named) and len(spec.dims) == 2


def companion(spec: Input, count: int, length: int, mask: Array | None) -> Array:
    """`[count, *one sample's shape]`: an empty cache, a full mask, positions that count up, or segment 0."""
    if len(spec.dims) >= 3:
        batch = spec.dims.index(None) if spec.dims.count(None) > 1 else -1
        shape = spec.shape or [dim or int(axis == batch) for axis, dim in enumerate(spec.dims)]
        return np.zeros((count, *shape), spec.dtype)
    shape = [count, spec.dims[0] or 1, spec.dims[1] or length]
    if not is_positions(spec.name):
        return np.full(shape, is_mask(spec.name), spec.dtype)
    real = np.ones(shape) if mask is None else mask.reshape(shape)
    counted = np.cumsum(real, -1)
    if isinstance(spec, OffsetPositions):
        return (counted * real + spec.padding).astype(spec.dtype)
    return np.maximum(counted - 1, 0).astype(spec.dtype)
