"""Variations of samples, each in a way that suits its kind: blends of numbers, shifts of pictures, swaps of tokens."""

from math import isqrt

import numpy as np

from ..arrays import Array, Feed, Store
from ..runtime.masks import is_mask, real_tokens
from ..runtime.samples import Block
from ..settings import SETTINGS
from .synthetic.shapes import image_axis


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
        if (channels := image_axis(x.shape[1:])) is not None and x.shape[channels + 1] > 1:
            _move(x, (3, 4) if channels == 1 else (2, 3), rng, photographs=True)
        elif x.dtype.kind == "f":
            if channels is not None:
                _move(x, (3, 4) if channels == 1 else (2, 3), rng)
            elif side := square_side(x):
                _move((x := np.ascontiguousarray(x)).reshape(count, side, side), (1, 2), rng)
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


def stored(stacked: Feed, store: Store) -> Block:
    """Made samples `[samples, *shape]` as a block, which waits in the `store`."""
    held = {name: store.keep(x) for name, x in stacked.items()}

    def read(rows: Array) -> Feed:
        return {name: x.read()[rows] for name, x in held.items()}

    return Block(len(next(iter(stacked.values()))), {name: x.shape[1:] for name, x in held.items()}, read)


def square_side(x: Array) -> int | None:
    """Of the square pictures that the rows are, if they are: then a value is far more like the one a line further on
    than like the one half a line on."""
    if (side := isqrt(x[0].size)) < 16 or side**2 != x[0].size:
        return None
    rows = x[:16].reshape(-1, side**2).astype(np.float32)
    line, half = (np.square(rows[:, lag:] - rows[:, :-lag]).mean() for lag in (side, side // 2))
    return side if line < half / 2 else None


def _move(x: Array, axes: tuple[int, int], rng: np.random.Generator, photographs: bool = False) -> None:
    """Shift, zoom and mirror photographs, in place. Other pictures may be centred signs: half shift a little."""
    for chunk in np.array_split(x, min(len(x), 16 if photographs else 6)):
        zoom = np.exp(rng.uniform(-1, 1) * SETTINGS.zoom) if photographs else 1
        for axis in axes if photographs or rng.random() < 0.5 else ():
            last, reach = x.shape[axis] - 1, x.shape[axis] // (8 if photographs else 16)
            places = np.rint(last / 2 + zoom * (np.arange(last + 1) - last / 2)).astype(int) + rng.integers(
                -reach, reach + 1
            )
            places = last - np.abs(last - np.abs(places))
            chunk[:] = chunk.take(places[:: -1 if photographs and axis == axes[1] and rng.random() < 0.5 else 1], axis)
