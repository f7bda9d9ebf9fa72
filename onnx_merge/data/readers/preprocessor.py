"""How pictures are prepared: as the options say, and else as a preprocessor_config.json beside the model does."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DataError, one_line
from ...options import DataOptions
from . import processors
from . import sidecars as beside
from .images import Recipe
from .processors import Settings

WARPED_FROM = 384  # ConvNeXt's processor ignores crop_pct from this size on
LEVIT_CROP_PCT = 224 / 256

COMMON = {
    *("do_resize", "size", "default_to_square", "resample", "do_center_crop", "crop_size"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
}
# Followed at their word in a file that names no processor.
OPTIONAL = {"crop_pct", "max_size", "include_top", "rescale_offset", "do_flip_channel_order"}
# About labels, the container of the result, or the file itself.
NOT_ABOUT_PIXELS = {
    *("image_processor_type", "feature_extractor_type", "processor_class", "transformers_version", "model_input_names"),
    *("do_reduce_labels", "reduce_labels", "format", "do_convert_annotations", "return_segmentation_masks"),
    *("do_convert_rgb", "return_tensors", "data_format", "input_data_format", "device", "disable_grouping"),
}


class NotUnderstoodError(Exception):
    """The file is sound, but following it would take a guess. The message names the key."""


def recipe(options: DataOptions, folder: Path | None, fixed: tuple[int, int] | None, used: list[str]) -> Recipe:
    """`folder` is the model's, and `fixed` its input's width and height, if it has them. The file goes in `used`."""
    found = Recipe()
    path = beside.find(folder, "preprocessor_config.json")
    if path:
        found = _follow(path, options, folder, fixed)
        flags = [flag for flag, x in (("--image-mean", options.image_mean), ("--image-std", options.image_std)) if x]
        but = f", but for {' and '.join(flags)}" if flags else ""
        used.append(f"'{path}' (how to prepare images{but})")
    return replace(found, mean=options.image_mean or found.mean, std=options.image_std or found.std)


def _follow(path: Path, options: DataOptions, folder: Path | None, fixed: tuple[int, int] | None) -> Recipe:
    stated = {key: value for key, value in beside.settings(path).items() if value is not None}
    if "do_flip_channels" in stated:  # the name that MobileViT's published files have
        stated.setdefault("do_flip_channel_order", stated["do_flip_channels"])
    kind = _kind(stated, folder)
    config = processors.DEFAULTS.get(kind or "", {}) | stated
    try:
        _check_keys(stated, kind)
        _check_complete(config, kind, options)
        found = _framing(_colours(config), config, kind)
        if _is_foreign(kind) and _would_pad(found):
            raise NotUnderstoodError("its 'crop_size' is over its 'size', so its processor may crop first")
    except NotUnderstoodError as error:
        raise DataError(
            f"cannot follow '{path}': {error}; pass the prepared images as arrays, or edit or move the file"
        ) from error
    except (ValueError, TypeError, KeyError, ArithmeticError) as error:
        raise DataError(f"'{path}' has a bad setting ({one_line(error)}); repair or move it") from error
    if fixed and found.crop and "crop_size" not in stated and _would_pad(found):
        return replace(found, crop=fixed)  # a default that was meant for larger pictures than this model's
    return found


def _kind(stated: Settings, folder: Path | None) -> str | None:
    """The processor that the file names or, as in transformers, that belongs to the type of the model."""
    name = stated.get("image_processor_type", stated.get("feature_extractor_type"))
    if name is not None:
        return processors.of_class(str(name))
    model = beside.settings(beside.find(folder, "config.json"))
    return processors.of_model(str(model.get("model_type")))


def _is_foreign(kind: str | None) -> bool:
    return kind is not None and kind not in processors.DEFAULTS


def _check_keys(stated: Settings, kind: str | None) -> None:
    """Refuse any key that may change the pixels in a way that we do not know for this processor."""
    own = OPTIONAL if kind is None else processors.DEFAULTS.get(kind, {}).keys()
    known = COMMON | NOT_ABOUT_PIXELS | set(own)
    if "do_flip_channel_order" in known:
        known.add("do_flip_channels")
    for key, value in stated.items():
        is_off = value is False or (key == "ensure_multiple_of" and value == 1)
        if key not in known and not is_off and not key.startswith("_"):
            raise NotUnderstoodError(f"its key {key[:40]!r} is not understood")
        if key.startswith("do_") and not isinstance(value, bool):
            raise ValueError(f"{key} is {value!r}, not true or false")
        if value and kind in processors.IGNORED.get(key, ()):
            raise NotUnderstoodError(f"it sets '{key}', which its processor ignores")


def _check_complete(config: Settings, kind: str | None, options: DataOptions) -> None:
    """Refuse a file that leaves a value to the defaults of a processor that we do not know."""
    is_foreign = _is_foreign(kind)
    needed = []
    if config.get("do_normalize", is_foreign):
        overrides = {"image_mean": options.image_mean, "image_std": options.image_std}
        needed += [key for key, override in overrides.items() if not override]
    if config.get("do_resize", is_foreign):
        needed.append("size")
    if config.get("do_center_crop"):
        needed.append("crop_size")
    for key in needed:
        if key not in config:
            raise NotUnderstoodError(f"it has no '{key}', and its processor's default is not known")
    if is_foreign and isinstance(config.get("size"), int) and "default_to_square" not in config:
        raise NotUnderstoodError("its 'size' may be a square or the shorter side")


def _colours(config: Settings) -> Recipe:
    """The steps from pixels to values, folded into one mean and one deviation."""
    white = 255.0
    offset = 0.0
    if config.get("do_rescale", True):
        white *= float(config.get("rescale_factor", 1 / 255))
        offset = 1.0 if config.get("rescale_offset") else 0.0
    stated_std = np.array(config.get("image_std", 1), float).ravel()
    mean = np.zeros(1)
    std = np.ones(1)
    if config.get("do_normalize", True):
        mean = np.array(config.get("image_mean", 0), float).ravel()
        std = stated_std
    if not (white > 0 and np.isfinite([*mean, *stated_std]).all() and (stated_std > 0).all()):
        raise ValueError("image_mean must be finite, and image_std and rescale_factor more than 0")
    if config.get("include_top"):
        std = std * stated_std
    bgr = bool(config.get("do_flip_channel_order"))
    return Recipe(((mean + offset) / white).tolist(), (std / white).tolist(), bgr=bgr)


def _framing(found: Recipe, config: Settings, kind: str | None) -> Recipe:
    """`found`, with how a picture is scaled and cropped."""
    resample = config.get("resample", processors.BILINEAR)
    if resample not in range(6):
        raise ValueError(f"resample is {resample!r}, and Pillow's filters are 0 to 5")
    found = replace(found, resample=int(resample))
    if "crop_size" in config and config.get("do_center_crop", True):
        found = replace(found, crop=_pair(config["crop_size"]))
    if "size" not in config or not config.get("do_resize", True):
        return found

    size = config["size"]
    cropped_later = found.crop is not None or "crop_pct" in config or "max_size" in config
    if isinstance(size, int) and not config.get("default_to_square", not cropped_later):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if isinstance(size, dict):
        size = {key: value for key, value in size.items() if value is not None}
        if size.keys() & {"shortest_edge", "longest_edge", "max_height", "max_width"}:
            return _by_edge(found, size, config, kind)
    width, height = _pair(size)
    if kind != "poolformer":
        return replace(found, size=(width, height))
    if width == height:
        return _by_edge(found, {"shortest_edge": width}, config, kind)
    return replace(found, size=_pair([int(height / config["crop_pct"]), int(width / config["crop_pct"])]))


def _by_edge(found: Recipe, size: dict[str, Any], config: Settings, kind: str | None) -> Recipe:
    """`found`, for a `size` that keeps a picture's proportions."""
    if size.keys() - {"longest_edge"} != {"shortest_edge"}:
        raise NotUnderstoodError(f"a 'size' by {' and '.join(map(repr, size))} is not understood")
    edge = _side(size["shortest_edge"])
    crop_pct = LEVIT_CROP_PCT if kind == "levit" else config.get("crop_pct")
    if crop_pct is None:
        longest = _side(size["longest_edge"]) if "longest_edge" in size else None
        return replace(found, shortest=edge, longest=longest)
    enlarged = _side(int(edge / crop_pct))
    if kind in ("levit", "poolformer"):
        return replace(found, shortest=enlarged)
    if edge >= WARPED_FROM:
        return replace(found, size=(edge, edge))
    return replace(found, shortest=enlarged, crop=found.crop or (edge, edge))


def _would_pad(found: Recipe) -> bool:
    """Whether the crop is larger than a scaled picture."""
    scaled = min(found.size) if found.size else found.shortest
    return bool(scaled and found.crop and min(found.crop) > scaled)


def _pair(size: Any) -> tuple[int, int]:
    """Width and height, from one number, a list that starts with the height, or a dict."""
    if isinstance(size, dict):
        size = [size.get("height"), size.get("width")]
    height, width = size if isinstance(size, list) else (size, size)
    return _side(width), _side(height)


def _side(length: Any) -> int:
    if not isinstance(length, int) or not 0 < length < 2**14:
        raise ValueError(f"{length!r} is no height or width")
    return length
