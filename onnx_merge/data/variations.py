"""Data augmentation that suits each kind of input: blends of numbers, shifts of images, swaps of tokens.

Arrays here are stacked samples, `[samples, *shape]`.
"""

from math import isqrt

import numpy as np

from ..arrays import Array, Feed, Store
from ..runtime.masks import is_mask, real_tokens
from ..runtime.samples import Block
from ..settings import SETTINGS
from .synthetic.shapes import image_axis

MIN_FLATTENED_SIDE = 16  # a row of fewer numbers than its square is not taken for a flattened image
FLATTENED_TRIAL_SAMPLES = 16  # enough to see whether rows are images

# Images are moved in groups, each by one random transform, which is much faster than one for each image.
PHOTOGRAPH_GROUPS = 16
GREY_IMAGE_GROUPS = 6
PHOTOGRAPH_SHIFT_DIVISOR = 8  # the largest shift is the side divided by this
GREY_IMAGE_SHIFT_DIVISOR = 16


def is_flag(name: str, x: Array) -> bool:
    """Whether an input must not be varied: it is a mask by its name, holds no numbers, or has two values at most."""
    if is_mask(name) or not x.size or x.dtype.kind not in "fiu":
        return True
    return bool(((x == x.min()) | (x == x.max())).all())


def per_sample(values: Array, x: Array) -> Array:
    """Reshape one value for each sample, `[samples]`, so that it broadcasts against `x`."""
    return values.reshape(-1, *[1] * (x.ndim - 1))


def vary(first: Feed, second: Feed, rng: np.random.Generator) -> Feed:
    """Vary the `first` samples in place, each with a little of its partner among the `second`, and return them."""
    count = len(next(iter(first.values())))
    shares = (SETTINGS.blend * rng.random(count) ** 2).astype(np.float32)  # of the partner; mostly small
    for name, x in first.items():
        if is_flag(name, x):
            continue
        channel_axis = image_axis(x.shape[1:])
        if channel_axis is not None and x.shape[channel_axis + 1] > 1:
            _move_photographs(x, _spatial_axes(channel_axis), rng)
        elif x.dtype.kind == "f":
            x = _shifted_if_images(x, channel_axis, rng)
            blend = x + per_sample(shares, x) * (second[name].astype(np.float32, copy=False) - x)
            first[name] = blend.astype(x.dtype, copy=False)
        elif x.ndim == 3 and x.shape[2] > 2:  # token ids
            swapped = rng.random(x.shape) < per_sample(shares, x)
            _spare_padding(swapped, first)
            _spare_padding(swapped, second)
            np.copyto(x, second[name], where=swapped)
    return first


def stored(stacked: Feed, store: Store) -> Block:
    """Put samples that were made in memory into the `store`, and return a block that reads them from there."""
    handles = {name: store.keep(x) for name, x in stacked.items()}

    def read(rows: Array) -> Feed:
        return {name: handle.rows(rows) for name, handle in handles.items()}

    count = len(next(iter(stacked.values())))
    shapes = {name: handle.shape[1:] for name, handle in handles.items()}
    return Block(count, shapes, read)


def square_side(x: Array) -> int | None:
    """Return the side of the square images that the samples are, flattened; None if they do not seem to be any.

    In such an image a value is far more like the one a line further on than like the one half a line further on.
    """
    side = isqrt(x[0].size)
    if side < MIN_FLATTENED_SIDE or side**2 != x[0].size:
        return None
    rows = x[:FLATTENED_TRIAL_SAMPLES].reshape(-1, side**2).astype(np.float32)

    def mean_square_difference(lag: int) -> np.floating:
        return np.square(rows[:, lag:] - rows[:, :-lag]).mean()

    return side if mean_square_difference(side) < mean_square_difference(side // 2) / 2 else None


def _spare_padding(swapped: Array, stacked: Feed) -> None:
    """Clear `swapped`, `[samples, 1, tokens]`, where the samples' mask shows padding or the end token before it."""
    mask = real_tokens({name: x[:, 0] for name, x in stacked.items() if x.ndim > 1})
    if mask is not None and mask.shape[1] == swapped.shape[2]:
        next_is_token = np.roll(mask, -1, 1)
        swapped &= (next_is_token * mask > 0)[:, None]


def _spatial_axes(channel_axis: int) -> tuple[int, int]:
    """Return the height and width axes of stacked images, from the channel axis of one sample."""
    return (3, 4) if channel_axis == 1 else (2, 3)


def _move_photographs(x: Array, axes: tuple[int, int], rng: np.random.Generator) -> None:
    """Shift, zoom and mirror colour images, in place. `axes` are their height and width."""
    _, width_axis = axes
    for group in np.array_split(x, min(len(x), PHOTOGRAPH_GROUPS)):
        zoom = np.exp(rng.uniform(-1, 1) * SETTINGS.zoom)
        for axis in axes:
            indices = _source_indices(x.shape[axis], zoom, PHOTOGRAPH_SHIFT_DIVISOR, rng)
            if axis == width_axis and rng.random() < 0.5:
                indices = indices[::-1]
            group[:] = group.take(indices, axis)


def _shifted_if_images(x: Array, channel_axis: int | None, rng: np.random.Generator) -> Array:
    """Return `x`, shifted if it holds images of one channel or flattened square images. It may be changed in place."""
    if channel_axis is not None:
        _shift_grey_images(x, _spatial_axes(channel_axis), rng)
        return x
    side = square_side(x)
    if side:
        x = np.ascontiguousarray(x)  # so that reshaping gives a view
        _shift_grey_images(x.reshape(len(x), side, side), (1, 2), rng)
    return x


def _shift_grey_images(x: Array, axes: tuple[int, int], rng: np.random.Generator) -> None:
    """Shift about half of the images a little, in place. They may be centred signs, such as digits, so no more."""
    for group in np.array_split(x, min(len(x), GREY_IMAGE_GROUPS)):
        if rng.random() < 0.5:
            for axis in axes:
                group[:] = group.take(_source_indices(x.shape[axis], 1, GREY_IMAGE_SHIFT_DIVISOR, rng), axis)


def _source_indices(length: int, zoom: float, shift_divisor: int, rng: np.random.Generator) -> Array:
    """Return the old index for each new pixel along an axis, after a zoom about the centre and a random shift."""
    last = length - 1
    max_shift = length // shift_divisor
    indices = np.rint(last / 2 + zoom * (np.arange(length) - last / 2)).astype(int)
    indices += rng.integers(-max_shift, max_shift + 1)
    return last - np.abs(last - np.abs(indices))  # reflected at both edges
