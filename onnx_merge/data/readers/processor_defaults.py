"""The image processors of transformers that we can follow, with what each assumes where its file is silent."""

import re

from .images import BICUBIC, BILINEAR
from .sidecars import JsonObject

# The usual normalisations. The first maps pixels to the range from -1 to 1.
_SYMMETRIC = {"image_mean": 0.5, "image_std": 0.5}
_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_OPENAI = {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}

# A `size` of one number is a square or, without `default_to_square`, the length of the shorter side.
_STRETCHED = {"do_normalize": True, "do_center_crop": False, "default_to_square": True, "resample": BICUBIC}
_CROPPED = _STRETCHED | {"do_center_crop": True, "default_to_square": False, "size": 224, "crop_size": 224}
_UNCROPPED = _STRETCHED | {"default_to_square": False}

# `do_pad` alone pads to the largest picture of a batch, which leaves one picture as it is.
_DETECTOR = _UNCROPPED | _IMAGENET | {"resample": BILINEAR, "do_pad": True}
_DETR = _DETECTOR | {"size": 800, "max_size": 1333, "pad_and_return_pixel_mask": True}

_EFFICIENTNET = {"size": 346, "crop_size": 289, "include_top": True, "rescale_offset": False}

# The defaults of each processor. A key beyond the common ones is understood only for the processors that list it.
DEFAULTS: dict[str, JsonObject] = {
    "beit": _STRETCHED | _SYMMETRIC | {"size": 224, "crop_size": 224},
    "bit": _CROPPED | _OPENAI,
    "blip": _STRETCHED | _OPENAI | {"size": 384},
    "chineseclip": _CROPPED | _OPENAI,
    "clip": _CROPPED | _OPENAI,
    "conditionaldetr": _DETR,
    "convnext": _UNCROPPED | _SYMMETRIC | {"size": 384, "crop_pct": 224 / 256},
    "deformabledetr": _DETR,
    "deit": _STRETCHED | _SYMMETRIC | {"size": 256, "crop_size": 224, "do_center_crop": True},
    "detr": _DETR,
    "dpt": _STRETCHED | _SYMMETRIC | {"size": 384},
    "efficientnet": _STRETCHED | _SYMMETRIC | _EFFICIENTNET,
    "levit": _CROPPED | _IMAGENET,
    "mobilenetv1": _CROPPED | _SYMMETRIC | {"size": 256, "resample": BILINEAR},
    "mobilenetv2": _CROPPED | _SYMMETRIC | {"size": 256, "resample": BILINEAR},
    "mobilevit": _CROPPED | {"crop_size": 256, "do_normalize": False, "do_flip_channel_order": True},
    "owlvit": _STRETCHED | _OPENAI | {"size": 768, "crop_size": 768},
    "poolformer": _CROPPED | _IMAGENET | {"crop_pct": 0.9},
    "pvt": _STRETCHED | _IMAGENET | {"size": 224},
    "rtdetr": _DETECTOR | {"size": [640, 640], "do_normalize": False},
    "segformer": _STRETCHED | _IMAGENET | {"size": 512, "resample": BILINEAR},
    "siglip": _UNCROPPED | _SYMMETRIC | {"size": [224, 224]},
    "vit": _STRETCHED | _SYMMETRIC | {"size": 224, "resample": BILINEAR},
}

# Switches that a file may set, each with the processors that take no notice of it.
IGNORED = {
    "do_normalize": ("mobilevit",),
    "do_center_crop": ("conditionaldetr", "deformabledetr", "detr", "dpt", "rtdetr", "segformer"),
}

# The types of model that use another's processor.
_PROCESSOR_OF_MODEL = {
    "convnextv2": "convnext",
    "cvt": "convnext",
    "dinov2": "bit",
    "focalnet": "bit",
    "mobilevitv2": "mobilevit",
    "regnet": "convnext",
    "resnet": "convnext",
    "swin": "vit",
    "swinv2": "vit",
}


def for_class(name: str) -> str:
    """Return the key in `DEFAULTS` that a class such as `ViTImageProcessorFast` would have."""
    return re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", name).lower()


def for_model_type(model_type: str) -> str | None:
    """Return the key in `DEFAULTS` for the `model_type` of a config.json, if there is one."""
    name = model_type.replace("_", "")
    return name if name in DEFAULTS else _PROCESSOR_OF_MODEL.get(name)
