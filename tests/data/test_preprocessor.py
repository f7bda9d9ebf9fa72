"""The model's preprocessor_config.json says how to prepare images."""

import json

import numpy as np
import pytest
from PIL import Image

from onnx_merge import DataError
from onnx_merge.data.readers.read import read
from onnx_merge.graph.core.inputs import Input
from onnx_merge.options import DataOptions

PICTURE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (20, 40, 3), np.uint8))


def prepared(folder, config, side=None, **options):
    """Return PICTURE as [height, width, 3], prepared by `config` for an input whose sides may be fixed."""
    (folder / "photos").mkdir()
    PICTURE.save(folder / "photos/a.png")
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    spec = Input("x", np.dtype(np.float32), (None, side, side, 3))
    samples = read(DataOptions(data=folder / "photos", **options), [spec], np.random.default_rng(0), folder)
    assert "preprocessor_config.json" in samples.used[0]
    return samples.feed()["x"][0]


@pytest.mark.parametrize(
    ("config", "side", "size", "box"),
    [
        ({"size": 8}, None, (8, 8), None),
        ({"size": {"height": 6, "width": 9}, "resample": 0}, None, (9, 6), None),
        ({"size": 8}, 12, (12, 12), None),
        ({"size": 8, "crop_pct": 0.8, "resample": 3}, None, (20, 10), (6, 1, 14, 9)),
        ({"size": 8, "crop_pct": 0.8}, 16, (40, 20), (12, 2, 28, 18)),
        ({"size": {"shortest_edge": 10}, "crop_size": {"height": 6, "width": 8}}, None, (20, 10), (6, 2, 14, 8)),
        ({"size": {"shortest_edge": 10, "longest_edge": 16}}, None, (16, 8), None),
        ({"size": 8, "do_resize": False, "crop_size": 4, "do_center_crop": False}, None, (40, 20), None),
    ],
)
def test_framing(tmp_path, config, side, size, box):
    expected = np.asarray(PICTURE.resize(size, config.get("resample", 2)).crop(box)) / 255
    np.testing.assert_allclose(prepared(tmp_path, config, side), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        ({}, {}, lambda x: (x / 255 - [0.1, 0.2, 0.3]) / 0.5),
        ({}, {"image_mean": (0.0,)}, lambda x: x / 255 / 0.5),
        ({"rescale_factor": 0.01}, {}, lambda x: (x / 100 - [0.1, 0.2, 0.3]) / 0.5),
        ({"do_normalize": False, "do_rescale": False, "do_flip_channel_order": True}, {}, lambda x: x[..., ::-1]),
    ],
)
def test_colours(tmp_path, config, options, expected):
    x = prepared(tmp_path, {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.5} | config, **options)
    np.testing.assert_allclose(x, expected(np.asarray(PICTURE)), atol=1e-4)


def named(kind, **config):
    """Return a config that names this processor, and neither resizes nor crops."""
    return {"image_processor_type": f"{kind}ImageProcessor", "do_resize": False, "do_center_crop": False} | config


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (named("ViT"), lambda x: 2 * x - 1),
        (named("ViT", image_std=0.25, include_top=False, _valid_processor_keys=["size"]), lambda x: 4 * x - 2),
        (named("Segformer"), lambda x: (x - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]),
        (named("EfficientNet", image_mean=0.2), lambda x: 4 * (x - 0.2)),
        (named("EfficientNet", do_normalize=False, image_std=0.1), lambda x: 10 * x),
        (named("EfficientNet", rescale_offset=True, rescale_factor=2 / 255, include_top=False), lambda x: 4 * x - 3),
        (named("MobileViT", image_mean=0.5), lambda x: x[..., ::-1]),
        (named("MobileViT", do_flip_channels=False), lambda x: x),
        (named("Homemade", image_mean=0.1, image_std=2), lambda x: (x - 0.1) / 2),
        ({"do_flip_channels": True}, lambda x: x[..., ::-1]),
    ],
)
def test_what_a_processor_does_to_colours(tmp_path, config, expected):
    np.testing.assert_allclose(prepared(tmp_path, config), expected(np.asarray(PICTURE) / 255), atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "config", "side", "size", "box"),
    [
        ("DeiT", {"size": 10, "crop_size": 8}, None, (10, 10), (1, 1, 9, 9)),
        ("ViT", {"size": 10, "crop_size": 8, "resample": 3}, None, (10, 10), None),
        ("ConvNext", {"size": 7}, None, (16, 8), (4, 0, 11, 7)),
        ("Levit", {"size": 7, "crop_size": 6}, None, (16, 8), (5, 1, 11, 7)),
        ("PoolFormer", {"size": 9, "crop_size": 8}, None, (20, 10), (6, 1, 14, 9)),
        ("CLIP", {"size": 8}, 8, (16, 8), (4, 0, 12, 8)),
    ],
)
def test_how_a_processor_frames(tmp_path, kind, config, side, size, box):
    config = config | {"feature_extractor_type": f"{kind}FeatureExtractor", "do_normalize": False}
    expected = np.asarray(PICTURE.resize(size, Image.Resampling.BICUBIC).crop(box)) / 255
    np.testing.assert_allclose(prepared(tmp_path, config, side), expected, atol=1e-6)


def test_the_type_of_the_model_stands_in_for_the_processor(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "swin"}))
    np.testing.assert_allclose(prepared(tmp_path, {"do_resize": False}), np.asarray(PICTURE) / 127.5 - 1, atol=1e-6)


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"do_normalize": True}, "image_mean"),
        ({"do_center_crop": True}, "crop_size"),
        ({"size": {"longest_edge": 8}}, "longest_edge"),
        (named("Homemade"), "image_mean"),
        (named("Homemade", do_normalize=False, do_pad=True), "do_pad"),
        (named("ViT", include_top=True), "include_top"),
        (named("DPT", keep_aspect_ratio=True), "keep_aspect_ratio"),
        (named("MobileViT", do_normalize=True), "do_normalize"),
    ],
)
def test_what_is_not_understood_is_named(tmp_path, config, key):
    with pytest.raises(DataError, match=rf"cannot follow .*preprocessor_config\.json.*'{key}'"):
        prepared(tmp_path, config)


@pytest.mark.parametrize("config", [[], {"size": "big"}, {"size": {"width": 3}}, {"image_std": 0}, {"resample": 9}])
def test_a_bad_config_is_named(tmp_path, config):
    with pytest.raises(DataError, match=r"preprocessor_config\.json.*repair or move it"):
        prepared(tmp_path, config)
