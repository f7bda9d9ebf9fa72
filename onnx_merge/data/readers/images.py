"""A folder of pictures as calibration inputs. Needs the `images` extra."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays import Array
from ...errors import DataError, UsageError, one_line
from ...graph.core.inputs import Input

SUFFIXES = {
    *(".apng", ".avif", ".bmp", ".dib", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pfm", ".pgm"),
    *(".pjpeg", ".png", ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp"),
}
OVERSHOOT = 0.25  # resampling rings a little past black and white
MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Recipe:
    """A float input gets `(pixel / 255 - mean) / std`, with one number or one for each channel."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    size: tuple[int, int] | None = None  # the width and height that a picture is stretched to
    shortest: int | None = None  # or the length that its shorter side is scaled to
    longest: int | None = None  # as far as the longer side stays within this
    crop: tuple[int, int] | None = None  # the width and height of the centre that is then kept
    resample: int = 3  # Pillow's number for a filter: bicubic
    bgr: bool = False


def load(file: Path, inputs: list[Input], recipe: Recipe) -> Array:
    """One picture as a feed: upright, scaled and cropped."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise DataError("reading images needs Pillow: install onnx-merge with its [images] extra") from error
    spec = inputs[0]
    axis, channels, width, height = _layout(inputs)
    if {len(recipe.mean), len(recipe.std)} - {1, channels}:
        raise UsageError(f"--image-mean and --image-std take one number, or one for each of the {channels} channels")
    try:
        with Image.open(file) as opened:
            picture = ImageOps.exif_transpose(opened)
            if picture.mode[0] in "IF":  # one deep channel, which `convert` would clip
                grey = _grey(np.asarray(picture), picture.mode.startswith("I;16") or opened.format in ("PPM", "PNG"))
                pixels = np.asarray(_framed(Image.fromarray(grey), width, height, recipe)).clip(0, 255)
                pixels = np.dstack([pixels] * min(channels, 3) + [np.full_like(pixels, 255)] * (channels == 4))
            else:
                pixels = np.atleast_3d(np.asarray(_framed(picture.convert(MODES[channels]), width, height, recipe)))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"cannot read the image '{file}': {one_line(error)}") from error
    if spec.dtype.kind == "f":
        pixels = ((pixels / 255 - recipe.mean) / recipe.std).astype(np.float32)
    else:
        pixels = pixels.round().astype(np.uint8)
    return np.moveaxis(pixels[None, ..., :: -1 if recipe.bgr else 1], 3, axis)


def fixed_size(inputs: list[Input]) -> tuple[int, int] | None:
    """The width and height that the model or `--input-shape` demands."""
    _, _, width, height = _layout(inputs)
    return (width, height) if width and height else None


def _layout(inputs: list[Input]) -> tuple[int, int, int | None, int | None]:
    """The axis of the input's channels, their number, and its width and height where they are fixed."""
    dims = inputs[0].shape or inputs[0].dims
    axes = [axis for axis in (1, 3) if len(inputs) == 1 and len(dims) == 4 and dims[axis] in MODES]
    if len(axes) != 1:
        raise DataError(
            f"images need a model with one NCHW or NHWC input of 1, 3 or 4 channels, and this one takes "
            f"{', '.join(map(str, inputs))}; pass --input-shape, or arrays"
        )
    height, width = dims[2:] if axes[0] == 1 else dims[1:3]
    return axes[0], dims[axes[0]] or 0, width, height


def _framed(picture: Any, width: int | None, height: int | None, recipe: Recipe) -> Any:
    """The recipe's view of the picture, at the input's size where that is fixed. Else the view is all that fits."""
    from PIL import Image, ImageOps

    size, method = recipe.size or picture.size, Image.Resampling(recipe.resample)
    if recipe.shortest:
        short, long = sorted(size)
        edge = min(recipe.shortest, recipe.longest * short / long) if recipe.longest else recipe.shortest
        size = tuple(max(1, round(edge) if side == short else int(edge * side / short)) for side in size)
    view = recipe.crop or size
    wanted = width or view[0], height or view[1]
    if not recipe.crop:
        whole = recipe.size or wanted == view
        return picture.resize(wanted, method) if whole else ImageOps.fit(picture, wanted, method)
    zoom = max(wanted[0] / view[0], wanted[1] / view[1])
    picture = picture.resize([max(1, round(side * zoom)) for side in size], method)
    left, top = (picture.width - wanted[0]) // 2, (picture.height - wanted[1]) // 2
    return picture.crop((left, top, left + wanted[0], top + wanted[1]))


def _grey(values: Array, sixteen_bits: bool) -> Array:
    """Floats from 0 to 255."""
    if values.dtype.kind != "f" and sixteen_bits:
        return np.float32(255 / 65535) * values.astype(np.float32)
    if values.dtype.kind == "f" and values.min() >= -OVERSHOOT and values.max() <= 1 + OVERSHOOT:
        return 255 * values
    raise ValueError(
        f"its {values.dtype} pixels run from {values.min():g} to {values.max():g}, so white is unknown; "
        "save 8 or 16 bits, floats from 0 to 1, or the model's inputs as .npy"
    )
