"""Recognises image inputs by their shape, and guesses the size of dynamic axes for a run without data."""

from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from ...arrays import Array, Feed
from ...graph.core.inputs import Input
from .. import tokens
from ..readers.input_shapes import check_size

# Sizes to try for dynamic axes, the likeliest first.
IMAGE_CHANNELS = (3, 1)
IMAGE_SIDES = (224, 256, 320, 640, 128, 96, 64, 32, 28, 299, 384, 416, 512)
SEQUENCE_LENGTHS = (32, 16, 64, 128, 8, 256, 512, 1024, 16000, 4, 2, 1)

MAX_IMAGE_CHANNELS = 4
MIN_IMAGE_SIDE = 8


def image_axis(dims: tuple[int | None, ...]) -> int | None:
    """Return the channel axis if `dims` look like a batch of images: 1 for NCHW, 3 for NHWC, and else None.

    A dynamic axis is None in `dims`.
    """
    if len(dims) != 4:
        return None
    _, second, third, fourth = dims
    if _may_be_channels(second, opposite=fourth) and _may_be_side(third) and _may_be_side(fourth):
        return 1
    if _may_be_channels(fourth, opposite=second) and _may_be_side(second) and _may_be_side(third):
        return 3
    return None


def _may_be_channels(size: int | None, opposite: int | None) -> bool:
    """A dynamic axis may hold the channels, unless the axis that holds them in the other layout is short enough to."""
    if size is None:
        return not opposite or opposite > MAX_IMAGE_CHANNELS
    return size <= MAX_IMAGE_CHANNELS


def _may_be_side(size: int | None) -> bool:
    return size is None or size >= MIN_IMAGE_SIDE


def candidate_feeds(inputs: list[Input], rng: np.random.Generator) -> Iterator[Feed]:
    """Yield feeds of plain noise, in the likeliest sizes first, for the caller to try on the graph."""
    tried = []
    for channels in IMAGE_CHANNELS:
        for side, length in zip_longest(IMAGE_SIDES, SEQUENCE_LENGTHS, fillvalue=SEQUENCE_LENGTHS[-1]):
            shapes = {spec.name: _sample_shape(spec, channels, side, length) for spec in tokens.primary(inputs)}
            if shapes not in tried:
                tried.append(shapes)
                yield _noise_feed(inputs, shapes, length, rng)


def _sample_shape(spec: Input, channels: int, side: int, length: int) -> tuple[int, ...]:
    """Return one sample's shape, with these sizes for its dynamic axes.

    A dynamic batch is 1, whatever `--input-shape` says of it.
    """
    dims = spec.shape or spec.dims
    channel_axis = image_axis(dims)
    shape = []
    for axis, size in enumerate(dims):
        is_dynamic_batch = axis == 0 and spec.is_free(0) and (len(dims) > 1 or not size)
        if is_dynamic_batch:
            shape.append(1)
        elif size is not None:
            shape.append(size)
        elif channel_axis is None:
            shape.append(length)
        else:
            shape.append(channels if axis == channel_axis else side)
    return tuple(shape)


def _noise_feed(
    inputs: list[Input], shapes: dict[str, tuple[int, ...]], default_length: int, rng: np.random.Generator
) -> Feed:
    """Return noise for the inputs that have `shapes`, and masks, positions and caches to go with it for the rest."""
    length = next((shape[1] for shape in shapes.values() if len(shape) == 2), default_length)
    feed = {}
    for spec in inputs:
        if spec.name in shapes:
            feed[spec.name] = _uniform_noise(spec, shapes[spec.name], rng)
        else:
            feed[spec.name] = tokens.companion(spec, 1, length, None)[0]
    return feed


def _uniform_noise(spec: Input, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    check_size(spec, shape)
    low, high = spec.bounds or (0, 1)
    values = rng.uniform(low, high, shape)
    if spec.dtype.kind != "f":
        values = np.round(values)
    return np.asarray(values).astype(spec.dtype)
