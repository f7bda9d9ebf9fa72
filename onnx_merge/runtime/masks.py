"""The padding mask of a sequence model, known by its input's name."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..arrays import Array, Feed

_MASK_NAME = re.compile(r"^(encoder_)?(att(entio)?n_?mask|input_mask|mask)(:\d+)?$", re.IGNORECASE)


def is_mask(name: str) -> bool:
    """Whether an input has one of the usual names of a padding mask, such as `attention_mask`."""
    return bool(_MASK_NAME.match(name))


def real_tokens(feed: Mapping[str, Any]) -> Array | None:
    """Return the feed's padding mask `[batch, tokens]`, with 1 for a token and 0 for padding; None if it has none."""
    for name, mask in feed.items():
        if is_mask(name) and mask.ndim == 2 and mask.any() and ((mask == 0) | (mask == 1)).all():
            return mask.astype(np.float32)
    return None


def trimmed(feed: Feed, dynamic: Mapping[str, set[int]]) -> Feed:
    """Return the feed without most of the trailing positions that are padding in every sample.

    `dynamic` holds the dynamic axes of each input. The feed stays whole unless every input that has the mask's length
    is `[batch, tokens]` with a dynamic token axis.
    """
    mask = real_tokens(feed)
    if mask is None:
        return feed
    names = [name for name, x in feed.items() if x.shape[1:2] == mask.shape[1:]]
    if not all(1 in dynamic[name] and feed[name].ndim == 2 for name in names):
        return feed
    last_token = int(np.flatnonzero(mask.any(0))[-1])
    length = _next_standard_length(last_token)
    return feed | {name: np.ascontiguousarray(feed[name][:, :length]) for name in names}


def _next_standard_length(index: int) -> int:
    """Return the first of 4, 6, 8, 12, 16, 24 and so on that is greater than `index`.

    There are few such lengths, because each length needs a gradient graph of its own.
    """
    index = max(3, index)
    step = 2 ** (index.bit_length() - 2)
    return (index // step + 1) * step
