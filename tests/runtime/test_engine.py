"""Sessions, providers and the comparison of latencies."""

import numpy as np
import pytest
from helpers import SAMPLES

from onnx_merge import UsageError, compress
from onnx_merge.costs import stopwatch as latency
from onnx_merge.runtime import engine
from onnx_merge.runtime.engine import Engine


def test_threads_reach_every_session(monkeypatch):
    seen, real = set(), engine.ort.InferenceSession

    def spy(model, options, **keywords):
        seen.add((options.intra_op_num_threads, *keywords["providers"]))
        return real(model, options, **keywords)

    monkeypatch.setattr(engine.ort, "InferenceSession", spy)
    compress(SAMPLES / "digits_cnn.onnx", macs=0.5, threads=1, provider="cpu", samples=200, max_error=np.inf)
    assert seen == {(1, "CPUExecutionProvider")}


def test_a_machine_that_slows_down_leaves_the_latency_ratio_alone(monkeypatch):
    clock = [0.0]

    class Fake:
        def __init__(self, seconds):
            self.seconds = seconds

        def run(self, feed):
            clock[0] += self.seconds * (1 if clock[0] < 0.05 else 3)

    monkeypatch.setattr(latency, "SECONDS", 0.02)
    monkeypatch.setattr(latency, "perf_counter", lambda: clock[0])
    _, (low, middle, high) = latency.latencies(Fake(1e-3), Fake(5e-4), {})
    assert low <= middle == pytest.approx(0.5) and middle <= high


@pytest.mark.parametrize("provider", ["CUDA", "TensorrtExecutionProvider"])
def test_a_missing_gpu_provider_names_the_steps(provider, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(UsageError, match=r"uninstall -y onnxruntime onnxruntime-gpu.*pip install onnxruntime-gpu"):
        Engine.named(provider, None)
