import os
from dataclasses import replace

os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # as the command does; it must come before numpy
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # and this before onnxruntime

import numpy as np
import pytest
from helpers import SAMPLES, run

from onnx_merge.costs import stopwatch as latency
from onnx_merge.settings import EFFORTS


@pytest.fixture(autouse=True, scope="session")
def brief_runs():
    """Little training, and one run of each model in a round of timing."""
    with pytest.MonkeyPatch.context() as patch:
        for name, most in {"quick": 1e9, "normal": 4e9, "high": 2e10}.items():
            patch.setitem(EFFORTS, name, replace(EFFORTS[name], most=most))
        patch.setattr(latency, "SECONDS", 0)
        yield


@pytest.fixture(scope="session")
def digits():
    return np.load(SAMPLES / "digits_inputs.npy")


@pytest.fixture(scope="session")
def accuracy():
    """Top-1 of a model on the digits that no sample model was trained on."""
    test = dict(np.load(SAMPLES / "digits_test.npz"))

    def score(model, shape=(64,)):
        return (run(model, {"pixels": test["pixels"].reshape(-1, *shape)})[0].argmax(1) == test["labels"]).mean()

    return score
