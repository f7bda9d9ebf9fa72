"""Works out how to prepare images, from the options and the model's preprocessor_config.json.

The file is followed whole or refused, since images that are prepared a little wrongly would go unnoticed. Throughout,
`stated` is what the file says, `config` is that with the processor's defaults added, and `processor` is the
processor's short name, such as "vit", or None if neither the file nor the model's type gives one.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DataError, one_line
from . import processor_defaults, sidecars
from .images import BILINEAR, FILTERS, ImageRecipe, WidthHeight
from .sidecars import JsonObject

# From this size on, ConvNeXt's processor ignores crop_pct and stretches the image to a square.
CONVNEXT_STRETCH_SIZE = 384
LEVIT_CROP_PCT = 224 / 256
# A side of this length or more is a mistake in the file.
MAX_SIDE = 2**14

# The keys that are followed for every processor.
COMMON_KEYS = {
    "do_resize",
    "size",
    "default_to_square",
    "resample",
    "do_center_crop",
    "crop_size",
    "do_rescale",
    "rescale_factor",
    "do_normalize",
    "image_mean",
    "image_std",
}
# The keys that are also taken at their word in a file that names no processor.
OPTIONAL_KEYS = {"crop_pct", "max_size", "include_top", "rescale_offset", "do_flip_channel_order"}
# The keys about labels, the container of the result or the file itself, which change no pixel.
IRRELEVANT_KEYS = {
    "image_processor_type",
    "feature_extractor_type",
    "processor_class",
    "transformers_version",
    "model_input_names",
    "do_reduce_labels",
    "reduce_labels",
    "format",
    "do_convert_annotations",
    "return_segmentation_masks",
    "do_convert_rgb",
    "return_tensors",
    "data_format",
    "input_data_format",
    "device",
    "disable_grouping",
}
# The keys of a `size` that keeps an image's proportions.
_EDGE_KEYS = {"shortest_edge", "longest_edge", "max_height", "max_width"}


@dataclass(frozen=True)
class ImageOverrides:
    """The values of `--image-mean` and `--image-std`, which take precedence over the file."""

    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None


class NotUnderstoodError(Exception):
    """The file is sound, but following it would take a guess. The message names the key."""


def find_recipe(
    overrides: ImageOverrides, model_folder: Path | None, fixed_size: WidthHeight | None, used: list[str]
) -> ImageRecipe:
    """Return how to prepare images for a model whose input may have a `fixed_size`. The file is noted in `used`."""
    recipe = ImageRecipe()
    path = sidecars.find(model_folder, "preprocessor_config.json")
    if path:
        recipe = _read_recipe(path, overrides, model_folder, fixed_size)
        flags = []
        if overrides.mean:
            flags.append("--image-mean")
        if overrides.std:
            flags.append("--image-std")
        exception = f", but for {' and '.join(flags)}" if flags else ""
        used.append(f"'{path}' (how to prepare images{exception})")
    return replace(recipe, mean=overrides.mean or recipe.mean, std=overrides.std or recipe.std)


def _read_recipe(
    path: Path, overrides: ImageOverrides, model_folder: Path | None, fixed_size: WidthHeight | None
) -> ImageRecipe:
    """Return the recipe that the file describes. Raises DataError if it cannot be followed exactly."""
    stated = {key: value for key, value in sidecars.read_json(path).items() if value is not None}
    if "do_flip_channels" in stated:  # This is the name that MobileViT's published files have.
        stated.setdefault("do_flip_channel_order", stated["do_flip_channels"])
    processor = _processor_name(stated, model_folder)
    config = processor_defaults.DEFAULTS.get(processor or "", {}) | stated
    try:
        _check_keys(stated, processor)
        _check_complete(config, processor, overrides)
        recipe = _colour_recipe(config)
        recipe = _with_geometry(recipe, config, processor)
        if _is_unknown(processor) and _crop_exceeds_image(recipe):
            raise NotUnderstoodError("its 'crop_size' is over its 'size', so its processor may crop first")
    except NotUnderstoodError as error:
        raise DataError(
            f"cannot follow '{path}': {error}; pass the prepared images as arrays, or edit or move the file"
        ) from error
    except (ValueError, TypeError, KeyError, ArithmeticError) as error:
        raise DataError(f"'{path}' has a bad setting ({one_line(error)}); repair or move it") from error
    if fixed_size and "crop_size" not in stated and _crop_exceeds_image(recipe):
        return replace(recipe, crop=fixed_size)  # The default crop was meant for larger images than this model's.
    return recipe


def _processor_name(stated: JsonObject, model_folder: Path | None) -> str | None:
    """Return the processor that the file names or, as in transformers, that belongs to the type of the model."""
    class_name = stated.get("image_processor_type", stated.get("feature_extractor_type"))
    if class_name is not None:
        return processor_defaults.for_class(str(class_name))
    model_config = sidecars.read_json(sidecars.find(model_folder, "config.json"))
    return processor_defaults.for_model_type(str(model_config.get("model_type")))


def _is_unknown(processor: str | None) -> bool:
    """Return whether the file names a processor whose defaults we do not know."""
    return processor is not None and processor not in processor_defaults.DEFAULTS


def _check_keys(stated: JsonObject, processor: str | None) -> None:
    """Refuse any key that may change the pixels in a way that we do not know for this processor."""
    known = COMMON_KEYS | IRRELEVANT_KEYS
    if processor is None:
        known.update(OPTIONAL_KEYS)
    else:
        known.update(processor_defaults.DEFAULTS.get(processor, {}))
    if "do_flip_channel_order" in known:
        known.add("do_flip_channels")
    for key, value in stated.items():
        is_off = value is False or (key == "ensure_multiple_of" and value == 1)
        if key not in known and not is_off and not key.startswith("_"):
            raise NotUnderstoodError(f"its key {key[:40]!r} is not understood")
        if key.startswith("do_") and not isinstance(value, bool):
            raise ValueError(f"{key} is {value!r}, not true or false")
        if value and processor in processor_defaults.IGNORED.get(key, ()):
            raise NotUnderstoodError(f"it sets '{key}', which its processor ignores")


def _check_complete(config: JsonObject, processor: str | None, overrides: ImageOverrides) -> None:
    """Refuse a file that leaves a value to the defaults of a processor that we do not know."""
    is_unknown = _is_unknown(processor)
    needed = []
    if config.get("do_normalize", is_unknown):
        if not overrides.mean:
            needed.append("image_mean")
        if not overrides.std:
            needed.append("image_std")
    if config.get("do_resize", is_unknown):
        needed.append("size")
    if config.get("do_center_crop"):
        needed.append("crop_size")
    for key in needed:
        if key not in config:
            raise NotUnderstoodError(f"it has no '{key}', and its processor's default is not known")
    if is_unknown and isinstance(config.get("size"), int) and "default_to_square" not in config:
        raise NotUnderstoodError("its 'size' may be a square or the shorter side")


def _colour_recipe(config: JsonObject) -> ImageRecipe:
    """Return a recipe with the steps from pixels to values folded into one mean and one deviation."""
    white = 255.0  # The value of a white pixel after rescaling.
    offset = 0.0
    if config.get("do_rescale", True):
        white *= float(config.get("rescale_factor", 1 / 255))
        if config.get("rescale_offset"):
            offset = 1.0
    stated_std = np.array(config.get("image_std", 1), float).ravel()
    mean = np.zeros(1)
    std = np.ones(1)
    if config.get("do_normalize", True):
        mean = np.array(config.get("image_mean", 0), float).ravel()
        std = stated_std
    if not (white > 0 and np.isfinite([*mean, *stated_std]).all() and (stated_std > 0).all()):
        raise ValueError("image_mean must be finite, and image_std and rescale_factor more than 0")
    if config.get("include_top"):  # EfficientNet's processor then divides by the deviation once more.
        std = std * stated_std
    return ImageRecipe(
        mean=((mean + offset) / white).tolist(),
        std=(std / white).tolist(),
        bgr=bool(config.get("do_flip_channel_order")),
    )


def _with_geometry(recipe: ImageRecipe, config: JsonObject, processor: str | None) -> ImageRecipe:
    """Return the recipe with how an image is scaled and cropped."""
    resample = config.get("resample", BILINEAR)
    if resample not in FILTERS:
        raise ValueError(f"resample is {resample!r}, and Pillow's filters are 0 to 5")
    recipe = replace(recipe, resample=int(resample))
    if "crop_size" in config and config.get("do_center_crop", True):
        recipe = replace(recipe, crop=_width_and_height(config["crop_size"]))
    if "size" not in config or not config.get("do_resize", True):
        return recipe

    size = config["size"]
    suggests_shorter_side = recipe.crop is not None or "crop_pct" in config or "max_size" in config
    if isinstance(size, int) and not config.get("default_to_square", not suggests_shorter_side):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if isinstance(size, dict):
        size = {key: value for key, value in size.items() if value is not None}
        if size.keys() & _EDGE_KEYS:
            return _with_edge_size(recipe, size, config, processor)
    width, height = _width_and_height(size)
    if processor != "poolformer":
        return replace(recipe, size=(width, height))

    # PoolFormer's processor enlarges any size by crop_pct, and takes a square for the shorter side.
    if width == height:
        return _with_edge_size(recipe, {"shortest_edge": width}, config, processor)
    enlarged = [int(height / config["crop_pct"]), int(width / config["crop_pct"])]
    return replace(recipe, size=_width_and_height(enlarged))


def _with_edge_size(recipe: ImageRecipe, size: JsonObject, config: JsonObject, processor: str | None) -> ImageRecipe:
    """Return the recipe with a `size` that is given by the shorter side, and so keeps an image's proportions."""
    if size.keys() - {"longest_edge"} != {"shortest_edge"}:
        raise NotUnderstoodError(f"a 'size' by {' and '.join(map(repr, size))} is not understood")
    edge = _checked_side(size["shortest_edge"])
    crop_pct = LEVIT_CROP_PCT if processor == "levit" else config.get("crop_pct")
    if crop_pct is None:
        longest = _checked_side(size["longest_edge"]) if "longest_edge" in size else None
        return replace(recipe, shortest_edge=edge, longest_edge=longest)
    enlarged = _checked_side(int(edge / crop_pct))
    if processor in ("levit", "poolformer"):
        return replace(recipe, shortest_edge=enlarged)
    if edge >= CONVNEXT_STRETCH_SIZE:
        return replace(recipe, size=(edge, edge))
    return replace(recipe, shortest_edge=enlarged, crop=recipe.crop or (edge, edge))


def _crop_exceeds_image(recipe: ImageRecipe) -> bool:
    """Return whether the crop is larger than a scaled image, which would then be padded."""
    shorter_side = min(recipe.size) if recipe.size else recipe.shortest_edge
    if not shorter_side or not recipe.crop:
        return False
    return min(recipe.crop) > shorter_side


def _width_and_height(size: Any) -> WidthHeight:
    """Return the size that is given as one number, a list that starts with the height, or a dict."""
    if isinstance(size, dict):
        return _checked_side(size.get("width")), _checked_side(size.get("height"))
    if isinstance(size, list):
        height, width = size
        return _checked_side(width), _checked_side(height)
    side = _checked_side(size)
    return side, side


def _checked_side(length: Any) -> int:
    if not isinstance(length, int) or not 0 < length < MAX_SIDE:
        raise ValueError(f"{length!r} is no height or width")
    return length
