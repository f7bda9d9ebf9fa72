"""Sessions, providers and the comparison of latencies."""

import numpy as np
import pytest
from helpers import SAMPLES

from onnx_merge import UsageError, compress
from onnx_merge.costs import stopwatch
from onnx_merge.runtime import engine
from onnx_merge.runtime.engine import Engine


def test_threads_reach_every_session(monkeypatch):
    seen = set()
    open_session = engine.ort.InferenceSession

    def spy(model, options, **keywords):
        seen.add((options.intra_op_num_threads, *keywords["providers"]))
        return open_session(model, options, **keywords)

    monkeypatch.setattr(engine.ort, "InferenceSession", spy)
    compress(SAMPLES / "digits_cnn.onnx", macs=0.5, threads=1, provider="cpu", samples=200, max_error=np.inf)
    assert seen == {(1, "CPUExecutionProvider")}


def test_a_machine_that_slows_down_leaves_the_latency_ratio_alone(monkeypatch):
    now = 0.0

    class SlowingSession:
        """A run takes `seconds` at first, and three times as long after 50 ms."""

        def __init__(self, seconds):
            self.seconds = seconds

        def run(self, feed):
            nonlocal now
            now += self.seconds * (1 if now < 0.05 else 3)

    monkeypatch.setattr(stopwatch, "SECONDS", 0.02)
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: now)
    _, (low, middle, high) = stopwatch.latencies(SlowingSession(1e-3), SlowingSession(5e-4), {})
    assert middle == pytest.approx(0.5)
    assert low <= middle <= high


@pytest.mark.parametrize("seconds", [4e-5, 3e-3])
def test_a_model_is_timed_once_it_has_the_caches_back(seconds, monkeypatch):
    now = 0.0
    last = []

    class CachedSession:
        """Runs take twice as long for the first half millisecond after those of another session."""

        def __init__(self, seconds):
            self.seconds = seconds

        def run(self, feed):
            nonlocal now
            if self not in last:
                last[:] = [self, now]
            now += self.seconds * (2 if now - last[1] < 5e-4 else 1)

    monkeypatch.setattr(stopwatch, "SECONDS", 0.02)
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: now)
    (before, after), _ = stopwatch.latencies(CachedSession(0.01), CachedSession(seconds), {})
    assert (before, after) == pytest.approx((10, 1000 * seconds))


@pytest.mark.parametrize("provider", ["CUDA", "TensorrtExecutionProvider"])
def test_a_missing_gpu_provider_names_the_steps(provider, monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(UsageError, match=r"uninstall -y onnxruntime onnxruntime-gpu.*pip install onnxruntime-gpu"):
        Engine.named(provider, None)
