"""Variations of samples, each in a way that suits its kind: blends of numbers, shifts of pictures, swaps of tokens."""

import numpy as np

from ..arrays import Array, Feed
from ..runtime.masks import is_mask, real_tokens
from ..settings import SETTINGS
from .shapes import image_axis


def is_flag(name: str, x: Array) -> bool:
    """Whether an input must stay as it is: a mask by its name, no numbers, or two values at most."""
    return is_mask(name) or not x.size or x.dtype.kind not in "fiu" or bool(((x == x.min()) | (x == x.max())).all())


def vary(first: Feed, second: Feed, rng: np.random.Generator) -> Feed:
    """Vary the `first` samples in place, with a little of the `second` ones. Arrays are `[samples, *shape]`."""
    count = len(next(iter(first.values())))
    share = (SETTINGS.blend * rng.random(count) ** 2).astype(np.float32)
    for name, x in first.items():
        amount = share.reshape(-1, *[1] * (x.ndim - 1))
        if is_flag(name, x):
            continue
        if (channels := image_axis(x.shape[1:])) is not None:
            _move(x, channels + 1, rng)
        elif x.dtype.kind == "f":
            first[name] = (x + amount * (second[name].astype(np.float32, copy=False) - x)).astype(x.dtype, copy=False)
        elif x.ndim == 3 and x.shape[2] > 2:
            masks = [
                real_tokens({key: value[:, 0] for key, value in feed.items() if value.ndim > 1})
                for feed in (first, second)
            ]
            swapped = rng.random(x.shape) < amount
            for mask in (mask for mask in masks if mask is not None and mask.shape[1] == x.shape[2]):
                swapped &= np.roll(mask, -1, 1)[:, None] * mask[:, None] > 0  # neither an end token nor padding
            np.copyto(x, second[name], where=swapped)
    return first


def _move(x: Array, channels: int, rng: np.random.Generator) -> None:
    """Shift pictures by up to an eighth of a side. Those in colour are photographs, which may be mirrored too."""
    rows, columns = (axis for axis in (2, 3, 4) if axis != channels)
    colour = x.shape[channels] == 3
    for chunk in np.array_split(x, min(len(x), 16)):
        for axis in (rows, columns):
            reach = (size := x.shape[axis]) // (8 if colour else 16)
            places = np.pad(np.arange(size), reach, "reflect")[rng.integers(2 * reach + 1) :][:size]
            chunk[:] = chunk.take(places[:: -1 if colour and axis == columns and rng.random() < 0.5 else 1], axis)
