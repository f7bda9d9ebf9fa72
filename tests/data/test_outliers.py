"""Samples with a missing-value code are named and left out; ordinary ones never are."""

import numpy as np
import pytest

from onnx_merge.data.readers.read import read
from onnx_merge.graph.core.inputs import Input
from onnx_merge.options import Options

N = 1000


def samples(x, data=None):
    """Read the rows of `x` as samples; or else `data`, which holds the same rows."""
    spec = Input("x", np.dtype(np.float32) if x.dtype.kind == "f" else x.dtype, (None, *x.shape[1:]))
    return read(Options(data=x if data is None else data, samples=N), [spec], np.random.default_rng(0))


def pixels(rng):
    """Columns that range from almost always dark to mostly lit."""
    brightness = rng.integers(1, 256, (N, 60))
    is_lit = rng.random((N, 60)) < np.geomspace(1e-3, 0.9, 60)
    return np.where(is_lit, brightness, 0.0)


ORDINARY = {
    "normal": lambda rng: rng.normal(size=(N, 24)),
    "pixels": pixels,
    "dithered pixels": lambda rng: pixels(rng) + rng.random((N, 60)),
    "one-hot": lambda rng: np.eye(24)[rng.geometric(0.3, N) % 24],
    "scales": lambda rng: rng.normal(size=(N, 24)) * np.geomspace(1e-4, 1e6, 24),
    "log-normal": lambda rng: rng.lognormal(0, np.linspace(0.5, 4, 24), (N, 24)),
    "cauchy": lambda rng: rng.standard_cauchy((N, 24)),
    "flag": lambda rng: np.c_[rng.normal(size=(N, 23)), 5000 * (rng.random(N) < 0.03)],
    "rare amounts": lambda rng: np.c_[rng.normal(size=(N, 23)), rng.lognormal(9, 1, N) * (rng.random(N) < 0.003)],
    "audio": lambda rng: rng.laplace(size=(60, 3000)) * np.where(rng.random((60, 1)) < 0.2, 3000, 1),
    "token ids": lambda rng: rng.zipf(1.5, (N, 24)).clip(0, 50_000),
}


@pytest.mark.parametrize("count", [30, N])
@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_data_is_kept(kind, count):
    x = ORDINARY[kind](np.random.default_rng(0))[:count]
    found = samples(x)
    assert len(found) == found.found == len(x)
    assert found.skipped == []


@pytest.mark.parametrize("kind", ["normal", "pixels", "one-hot", "scales", "log-normal"])
@pytest.mark.parametrize("code", [-9999, 1e20])
@pytest.mark.parametrize("rows", [[137], range(137, N, 10)], ids=["once", "often"])
def test_a_code_is_left_out(kind, code, rows):
    x = ORDINARY[kind](np.random.default_rng(0))
    x[rows, 2] = code
    found = samples(x)
    assert set(range(N)) - set(found.numbers) == set(rows)
    np.testing.assert_array_equal(found.feed()["x"], np.float32(x[found.numbers]))
    assert found.skipped[0] == f"row 138 ({code:g} in column 3 is far outside the other rows)"
    assert found.found == N
    assert len(found.skipped) == min(len(rows), 6)


def test_codes_all_over_a_table():
    rng = np.random.default_rng(0)
    x = np.where(rng.random((N, 24)) < 0.03, -999, rng.normal(size=(N, 24)))
    assert sorted(samples(x).numbers) == np.flatnonzero(x.min(1) > -999).tolist()


def test_a_large_sample_is_named_by_its_file(tmp_path):
    x = np.random.default_rng(0).random((20, 3, 32, 32))
    x[7, 1, 2, 3] = -9999
    for index, sample in enumerate(x):
        np.save(tmp_path / f"{index:02}.npy", sample)
    found = samples(x, tmp_path)
    assert found.skipped == [f"'{tmp_path / '07.npy'}' (-9999 is far outside the other rows)"]
    np.testing.assert_array_equal(found.feed()["x"], np.float32(x[found.numbers]))


def test_a_state_of_one_shape_beside_sequences_of_several():
    inputs = [Input("x", np.dtype("float32"), (1, None)), Input("state", np.dtype("float32"), (1, 2))]
    feeds = [{"x": np.ones((1, length), np.float32), "state": np.ones((1, 2), np.float32)} for length in (3, 4)]
    assert len(read(Options(data=feeds), inputs, np.random.default_rng(0))) == 2
