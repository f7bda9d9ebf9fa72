"""Guesses the size of dynamic axes, for a run without data."""

from collections.abc import Iterator

import numpy as np

from ...arrays import Feed
from ...graph.core.inputs import Input
from .. import tokens
from ..readers.fit import check_size

IMAGE_SIDES = (224, 256, 320, 640, 128, 96, 64, 32, 28, 299, 384, 416, 512)
LENGTHS = (32, 16, 64, 128, 8, 256, 512, 1024, 16000, 4, 2, 1)


def image_axis(dims: tuple[int | None, ...]) -> int | None:
    """The channel axis of what looks like a batch of images."""
    if len(dims) != 4:
        return None
    for axis, sides in ((1, dims[2:]), (3, dims[1:3])):
        few = (dims[axis] or 3) <= 4 and (dims[axis] is not None or (dims[4 - axis] or 5) > 4)
        if few and all(side is None or side >= 8 for side in sides):
            return axis
    return None


def candidate_feeds(inputs: list[Input], rng: np.random.Generator) -> Iterator[Feed]:
    """Feeds of plain noise in the likeliest sizes first, for the caller to try on the graph."""
    tried = []
    for channels in (3, 1):
        for side, length in zip(IMAGE_SIDES, LENGTHS + LENGTHS[-1:]):
            shapes = {spec.name: _shape(spec, channels, side, length) for spec in tokens.primary(inputs)}
            if shapes in tried:
                continue
            tried.append(shapes)
            length = next((shape[1] for shape in shapes.values() if len(shape) == 2), length)
            feed = {}
            for spec in inputs:
                if spec.name not in shapes:
                    feed[spec.name] = tokens.companion(spec, 1, length, None)[0]
                    continue
                check_size(spec, shapes[spec.name])
                low, high = spec.bounds or (0, 1)
                values = rng.uniform(low, high, shapes[spec.name])
                feed[spec.name] = np.asarray(values if spec.dtype.kind == "f" else np.round(values)).astype(spec.dtype)
            yield feed


def _shape(spec: Input, channels: int, side: int, length: int) -> tuple[int, ...]:
    """One sample's shape. A dynamic batch is 1, whatever `--input-shape` says of it."""
    dims = spec.shape or spec.dims
    axis = image_axis(dims)
    free = [channels if at == axis else side if axis else length for at in range(len(dims))]
    return tuple(
        1 if at == 0 and spec.is_free(0) and (len(dims) > 1 or not size) else free[at] if size is None else size
        for at, size in enumerate(dims)
    )
