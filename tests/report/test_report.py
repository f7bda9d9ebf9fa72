"""The summary's lines, and the JSON fields that stored reports have."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import SAMPLES, dense, normal

from onnx_merge import compress, inspect

SIGMOID = SAMPLES / "digits_sigmoid.onnx"


def test_the_summary_names_skipped_samples():
    data = normal(200, 5)
    data[17, 2] = -9999
    report = compress(dense(), retention=0.5, method="l2", data=data, max_error=np.inf).report
    (phrase,) = report.inputs.skipped
    assert "-9999" in phrase
    assert f"Skipped: {phrase}." in str(report)
    assert "199 real" in str(report)
    assert "200 were read" in str(report)


def test_the_summary_gives_the_latency_with_its_spread():
    report = compress(dense()).report
    low, middle, high = report.latency_ratio
    (line,) = [line for line in str(report).splitlines() if line.startswith("Latency")]
    assert 0 < low <= middle <= high
    assert f"{low:.0%} to {high:.0%}" in line
    assert line.endswith(f" {middle:.1%}")


def fields(value, path=""):
    """The path of every field, at any depth. The keys of `output_errors` are a model's names, not fields."""
    if isinstance(value, list):
        return set().union(*(fields(item, path) for item in value))
    if isinstance(value, dict) and path != "/output_errors":
        return {path}.union(*(fields(item, f"{path}/{key}") for key, item in value.items()))
    return {path}


@pytest.mark.parametrize("kind", ["compress", "inspect"])
def test_every_field_of_a_released_report_remains(kind):
    stored = json.loads(Path(__file__).with_name(f"released_{kind}.json").read_text())
    options = {"retention": 0.03, "method": "m-av", "max_error": np.inf, "data": SAMPLES / "digits_inputs.npy"}
    report = compress(SIGMOID, **options).report if kind == "compress" else inspect(SIGMOID, predict=True)
    today = json.loads(report.to_json())
    assert fields(stored) - fields(today) == set()
    assert today["schema_version"] == stored["schema_version"]
