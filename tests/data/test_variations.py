"""Variations change the numbers of a sample, and leave its masks and flags alone."""

import numpy as np
import pytest
from helpers import normal

from onnx_merge.data.variations import vary


def two_valued(low, high, *shape):
    return np.where(normal(50, 1, *shape) > 0, high, low).astype(np.float32)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("attention_mask", two_valued(0, 1, 12)),
        ("attention_mask", np.abs(normal(50, 1, 12))),
        ("keep", two_valued(0, 1, 12)),
        ("bias", two_valued(-1e4, 0, 12)),
        ("bias", two_valued(-np.inf, 0, 12)),
        ("region", two_valued(0, 1, 1, 32, 32)),
        ("flag", two_valued(0, 1)),
        ("flag", two_valued(0, 1, 1).astype(bool)),
    ],
)
def test_masks_and_flags_stay(name, values):
    feed = {"x": normal(50, 1, 12), name: values}
    first = {key: x.copy() for key, x in feed.items()}
    second = {key: x[::-1].copy() for key, x in feed.items()}
    varied = vary(first, second, np.random.default_rng(0))
    np.testing.assert_array_equal(varied[name], values, strict=True)
    assert (varied["x"] != feed["x"]).mean() > 0.9
