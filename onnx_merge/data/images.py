"""A folder of pictures as calibration inputs. Needs the `images` extra."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..arrays import Array
from ..errors import DataError, UsageError, one_line
from .inputs import Input

SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".pgm", ".tif", ".tiff", ".webp"}
MODES = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Scaling:
    """A float input gets `(pixel / 255 - mean) / std`, with one number or one for each channel."""

    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)


def find(folder: Path) -> list[Path]:
    files = (file for file in folder.rglob("*") if file.suffix.lower() in SUFFIXES)
    return sorted(file for file in files if not any(part.startswith(".") for part in file.relative_to(folder).parts))


def load(file: Path, inputs: list[Input], scaling: Scaling) -> Array:
    """One picture as a feed: upright, scaled to cover the input's size, and cropped at the centre."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise DataError("reading images needs Pillow: install onnx-merge with its [images] extra") from error
    spec = inputs[0]
    dims = spec.shape or spec.dims
    axes = [axis for axis in (1, 3) if len(inputs) == 1 and len(dims) == 4 and dims[axis] in MODES]
    if len(axes) != 1:
        raise DataError(
            f"images need a model with one NCHW or NHWC input of 1, 3 or 4 channels, and this one takes "
            f"{', '.join(map(str, inputs))}; pass --input-shape, or arrays"
        )
    channels = dims[axes[0]] or 0
    height, width = dims[2:] if axes[0] == 1 else dims[1:3]
    if {len(scaling.mean), len(scaling.std)} - {1, channels}:
        raise UsageError(f"--image-mean and --image-std take one number, or one for each of the {channels} channels")
    try:
        with Image.open(file) as opened:
            picture = ImageOps.exif_transpose(opened)
            if picture.mode.startswith("I;16"):
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            size = width or picture.width, height or picture.height
            pixels = np.asarray(ImageOps.fit(picture.convert(MODES[channels]), size)).reshape(
                size[1], size[0], channels
            )
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"cannot read the image '{file}': {one_line(error)}") from error
    if spec.dtype.kind == "f":
        pixels = ((pixels / 255 - scaling.mean) / scaling.std).astype(np.float32)
    return np.moveaxis(pixels[None], 3, axes[0])
