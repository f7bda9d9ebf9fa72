"""Loads an image file as a model's input. This needs the `images` extra."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays import Array
from ...errors import DataError, UsageError, one_line
from ...graph.core.inputs import Input

SUFFIXES = {
    ".apng",
    ".avif",
    ".bmp",
    ".dib",
    ".gif",
    ".jfif",
    ".jp2",
    ".jpe",
    ".jpeg",
    ".jpg",
    ".pbm",
    ".pfm",
    ".pgm",
    ".pjpeg",
    ".png",
    ".pnm",
    ".ppm",
    ".tga",
    ".tif",
    ".tiff",
    ".webp",
}
# Float pixels may lie so far outside 0 to 1, since resampling rings a little past black and white.
OVERSHOOT = 0.25
# Pillow's mode for each number of channels.
MODES = {1: "L", 3: "RGB", 4: "RGBA"}
# Pillow's numbers for its resampling filters.
FILTERS = range(6)
BILINEAR = 2
BICUBIC = 3

WidthHeight = tuple[int, int]


@dataclass(frozen=True)
class ImageRecipe:
    """How to prepare an image. A float input gets `(pixel / 255 - mean) / std`."""

    mean: Sequence[float] = (0.0,)  # One number, or one for each channel.
    std: Sequence[float] = (1.0,)
    size: WidthHeight | None = None  # The image is stretched to this size,
    shortest_edge: int | None = None  # or scaled until its shorter side has this length,
    longest_edge: int | None = None  # as far as the longer side stays within this one.
    crop: WidthHeight | None = None  # Then a centre of this size is kept.
    resample: int = BICUBIC
    bgr: bool = False  # Whether the order of the channels is reversed.


@dataclass(frozen=True)
class _ImageInput:
    """The shape of a model's image input. The width and height are None where they are dynamic."""

    channel_axis: int
    channels: int
    width: int | None
    height: int | None


def load_image(file: Path, inputs: list[Input], recipe: ImageRecipe) -> Array:
    """Return an image upright, scaled and cropped, as [1, C, H, W] or [1, H, W, C], whichever the model takes."""
    try:
        from PIL import Image
    except ImportError as error:
        raise DataError("reading images needs Pillow: install onnx-merge with its [images] extra") from error
    target = _image_input(inputs)
    if any(len(values) not in (1, target.channels) for values in (recipe.mean, recipe.std)):
        raise UsageError(
            f"--image-mean and --image-std take one number, or one for each of the {target.channels} channels"
        )
    try:
        with Image.open(file) as opened:
            pixels = _read_pixels(opened, target, recipe)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"cannot read the image '{file}': {one_line(error)}") from error

    if inputs[0].dtype.kind == "f":
        pixels = ((pixels / 255 - recipe.mean) / recipe.std).astype(np.float32)
    else:
        pixels = pixels.round().astype(np.uint8)
    if recipe.bgr:
        pixels = pixels[..., ::-1]
    return np.moveaxis(pixels[None], 3, target.channel_axis)


def fixed_size(inputs: list[Input]) -> WidthHeight | None:
    """Return the width and height that the model or `--input-shape` demands, if both are fixed."""
    target = _image_input(inputs)
    if target.width and target.height:
        return target.width, target.height
    return None


def _image_input(inputs: list[Input]) -> _ImageInput:
    """Describe the model's only input. Raises DataError unless it is plainly either NCHW or NHWC."""
    dims = inputs[0].shape or inputs[0].dims
    channel_axes = []
    if len(inputs) == 1 and len(dims) == 4:
        channel_axes = [axis for axis in (1, 3) if dims[axis] in MODES]
    if len(channel_axes) != 1:
        raise DataError(
            f"images need a model with one NCHW or NHWC input of 1, 3 or 4 channels, and this one takes "
            f"{', '.join(map(str, inputs))}; pass --input-shape, or arrays"
        )
    axis = channel_axes[0]
    height, width = dims[2:] if axis == 1 else dims[1:3]
    return _ImageInput(axis, dims[axis] or 0, width, height)


def _read_pixels(opened: Any, target: _ImageInput, recipe: ImageRecipe) -> Array:
    """Return an open Pillow image as [height, width, channels], with values from 0 to 255."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(opened)
    is_deep_grey = image.mode.startswith(("I", "F"))  # It has one channel of over 8 bits, which `convert` would clip.
    if not is_deep_grey:
        image = image.convert(MODES[target.channels])
        return np.atleast_3d(np.asarray(_resize_and_crop(image, target, recipe)))

    has_16_bits = image.mode.startswith("I;16") or opened.format in ("PPM", "PNG")
    image = Image.fromarray(_scale_deep_grey(np.asarray(image), has_16_bits))
    grey = np.asarray(_resize_and_crop(image, target, recipe)).clip(0, 255)
    if target.channels == 4:
        opaque = np.full_like(grey, 255)
        return np.dstack([grey, grey, grey, opaque])
    return np.dstack([grey] * target.channels)


def _resize_and_crop(image: Any, target: _ImageInput, recipe: ImageRecipe) -> Any:
    """Return the part of the image that the recipe keeps, at the input's size where that is fixed.

    If the recipe neither stretches nor crops, that part is the largest centre with the input's proportions.
    """
    from PIL import Image, ImageOps

    method = Image.Resampling(recipe.resample)
    scaled_size = _scaled_size(image.size, recipe)
    view_width, view_height = recipe.crop or scaled_size
    width = target.width or view_width
    height = target.height or view_height
    if not recipe.crop:
        if recipe.size or (width, height) == scaled_size:
            return image.resize((width, height), method)
        return ImageOps.fit(image, (width, height), method)

    zoom = max(width / view_width, height / view_height)
    image = image.resize([max(1, round(side * zoom)) for side in scaled_size], method)
    left = (image.width - width) // 2
    top = (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _scaled_size(original: WidthHeight, recipe: ImageRecipe) -> WidthHeight:
    """Return the size to which the recipe scales an image before any crop."""
    size = recipe.size or original
    if not recipe.shortest_edge:
        return size
    short, long = sorted(size)
    edge: float = recipe.shortest_edge
    if recipe.longest_edge:
        edge = min(edge, recipe.longest_edge * short / long)

    def scaled(side: int) -> int:
        length = round(edge) if side == short else int(edge * side / short)
        return max(1, length)

    return scaled(size[0]), scaled(size[1])


def _scale_deep_grey(values: Array, has_16_bits: bool) -> Array:
    """Return 16-bit or float pixels as floats from 0 to 255. Raises ValueError if it is unknown what white is."""
    if values.dtype.kind != "f" and has_16_bits:
        return np.float32(255 / 65535) * values.astype(np.float32)
    if values.dtype.kind == "f" and values.min() >= -OVERSHOOT and values.max() <= 1 + OVERSHOOT:
        return 255 * values
    raise ValueError(
        f"its {values.dtype} pixels run from {values.min():g} to {values.max():g}, so white is unknown; "
        "save 8 or 16 bits, floats from 0 to 1, or the model's inputs as .npy"
    )
