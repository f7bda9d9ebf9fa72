"""The conventions of sequence models, known by their input names.

Masks, position ids, segment ids and key/value caches are called companions here: they go with the token ids, and can
be made from them where the data lacks them.
"""

import os
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..arrays import Array
from ..graph.core.inputs import Input
from ..runtime.masks import is_mask

_CACHE_NAME = re.compile(r"past|cache", re.IGNORECASE)
_POSITIONS_NAME = re.compile(r"position_?ids", re.IGNORECASE)
_SEGMENTS_NAME = re.compile(r"token_?type|type_?ids|segment", re.IGNORECASE)


@dataclass(frozen=True)
class OffsetPositions(Input):
    """Position ids that give padding the number `padding`, and count the tokens from the next one, as RoBERTa's do."""

    padding: int = 1


def is_derived(spec: Input, inputs: list[Input]) -> bool:
    """Whether an input can be made from the others: it is a companion, and not all `inputs` are."""
    return _is_companion(spec) and not all(map(_is_companion, inputs))


def primary(inputs: list[Input]) -> list[Input]:
    """Return the inputs that the data must hold, since they cannot be derived."""
    return [spec for spec in inputs if not is_derived(spec, inputs)]


def is_positions(name: str) -> bool:
    """Whether an input is named like `position_ids`."""
    return bool(_POSITIONS_NAME.search(name))


def is_segments(name: str) -> bool:
    """Whether an input is named like `token_type_ids`, which tell the two texts of a pair apart."""
    return bool(_SEGMENTS_NAME.search(name))


def tokenizer_file(given: str | os.PathLike[str]) -> Path:
    """Return the file that `--tokenizer` means: the path itself, or the `tokenizer.json` in that folder."""
    return Path(given, "tokenizer.json") if os.path.isdir(given) else Path(given)


def _is_companion(spec: Input) -> bool:
    if spec.dtype.kind == "f" and len(spec.dims) >= 3:
        return bool(_CACHE_NAME.search(spec.name)) and None in spec.dims[1:]
    has_companion_name = is_mask(spec.name) or is_positions(spec.name) or is_segments(spec.name)
    return has_companion_name and len(spec.dims) == 2


def companion(spec: Input, count: int, length: int, mask: Array | None) -> Array:
    """Make a companion input for `count` samples of `length` tokens, as `[count, *one sample's shape]`.

    It is an empty cache, a mask without padding, segment 0 throughout, or positions that count the tokens. These skip
    what `mask` marks as padding.
    """
    if len(spec.dims) >= 3:
        return np.zeros((count, *_empty_cache_shape(spec)), spec.dtype)
    shape = [count, spec.dims[0] or 1, spec.dims[1] or length]
    if is_positions(spec.name):
        is_token = np.ones(shape) if mask is None else mask.reshape(shape)
        return _position_ids(spec, is_token).astype(spec.dtype)
    if is_mask(spec.name):
        return np.ones(shape, spec.dtype)
    return np.zeros(shape, spec.dtype)


def _empty_cache_shape(spec: Input) -> tuple[int, ...]:
    """Return a cache's shape with its dynamic axes at length 0. Of several, the first is the batch, and has 1."""
    if spec.shape:
        return spec.shape
    shape = [size or 0 for size in spec.dims]
    if spec.dims.count(None) > 1:
        shape[spec.dims.index(None)] = 1
    return tuple(shape)


def _position_ids(spec: Input, is_token: Array) -> Array:
    tokens_so_far = np.cumsum(is_token, -1)
    if isinstance(spec, OffsetPositions):
        return tokens_so_far * is_token + spec.padding
    return np.maximum(tokens_so_far - 1, 0)
