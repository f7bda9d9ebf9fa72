"""The padding mask of a sequence model, known by its input's name."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import Array, Feed

_MASK = re.compile(r"^(encoder_)?(att(entio)?n_?mask|input_mask|mask)(:\d+)?$", re.IGNORECASE)


def is_mask(name: str) -> bool:
    return bool(_MASK.match(name))


def real_tokens(feed: Mapping[str, Any]) -> Array | None:
    """`[batch, tokens]`: 1 for a token and 0 for padding, if the feed has such a mask."""
    for name, mask in feed.items():
        if is_mask(name) and mask.ndim == 2 and mask.any() and ((mask == 0) | (mask == 1)).all():
            return mask.astype(np.float32)
    return None


def trimmed(feed: Feed, dynamic: Mapping[str, set[int]]) -> Feed:
    """Without trailing columns that are padding in every sample, at one of few lengths: 4, 6, 8, 12, 16 and so on."""
    if (mask := real_tokens(feed)) is None:
        return feed
    names = [name for name, x in feed.items() if x.shape[1:2] == mask.shape[1:]]
    if not all(1 in dynamic[name] and feed[name].ndim == 2 for name in names):
        return feed
    last = max(3, int(np.flatnonzero(mask.any(0))[-1]))
    step = 2 ** (last.bit_length() - 2)
    return feed | {name: np.ascontiguousarray(feed[name][:, : (last // step + 1) * step]) for name in names}
