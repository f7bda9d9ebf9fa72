"""What the library raises, prints, overwrites and sends."""

import os
import runpy
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import dense, normal
from threadpoolctl import threadpool_info, threadpool_limits

import onnx_merge
from onnx_merge import OnnxMergeError, UsageError, compress, inspect, pipeline
from onnx_merge.options import Options


@pytest.mark.parametrize("name", [*Options().recorded(), "progress", "predict"])
def test_wrongly_typed_keywords(name):
    values = [object(), [object()], {5: 0.5}, b"x"]
    if name in ("keep", "provider", "task", "layer"):
        values.append(5)
    for value in values:
        with pytest.raises(onnx_merge.DataError if name == "data" else UsageError):
            inspect(dense(), **{name: value})


@pytest.mark.parametrize("kind", [OSError, ValueError, MemoryError, KeyError])
def test_the_callers_exceptions_pass_through(kind):
    def fail(*_, **__):
        raise error

    sources = [map(fail, [0]), SimpleNamespace(get_next=fail), type("Loader", (), {"__iter__": fail})()]
    for keywords in [{"progress": fail}, *({"data": data} for data in sources)]:
        error = kind("mine")
        with pytest.raises(kind) as caught:
            compress(dense(), **keywords)
        assert caught.value is error
        assert error.__context__ is error.__cause__ is None


def test_an_unexpected_exception_becomes_ours_and_no_warning_escapes(monkeypatch, recwarn):
    def warn_and_fail(*_):
        warnings.warn("ill-conditioned", stacklevel=1)
        raise ZeroDivisionError

    monkeypatch.setattr(pipeline, "compress", warn_and_fail)
    with pytest.raises(OnnxMergeError, match="unexpected ZeroDivisionError") as caught:
        compress(dense())
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert not recwarn


def test_save_spares_the_data(tmp_path):
    file = tmp_path / "x.npy"
    x = normal(20, 5)
    np.save(file, x)
    for data in (file, tmp_path, np.load(file, mmap_mode="r")):
        with pytest.raises(UsageError, match="calibration data"):
            compress(dense(), data=data).save(file)
    np.testing.assert_array_equal(np.load(file), x)


@pytest.mark.parametrize("given", [None, "0"])
@pytest.mark.parametrize("loaded", [False, True])
def test_telemetry_is_off_unless_the_user_decides(monkeypatch, given, loaded):
    calls = []
    monkeypatch.setattr(os, "environ", {"ORT_DISABLE_TELEMETRY": given} if given else {})
    monkeypatch.setitem(sys.modules, "onnxruntime", SimpleNamespace(disable_telemetry_events=lambda: calls.append(1)))
    if not loaded:
        monkeypatch.delitem(sys.modules, "onnxruntime")
    runpy.run_path(onnx_merge.__file__, run_name="onnx_merge.again")
    assert os.environ["ORT_DISABLE_TELEMETRY"] == (given or "1")
    assert len(calls) == (loaded and not given)
    assert ("onnxruntime" in sys.modules) == loaded


def host_state():
    return list(warnings.filters), {pool["filepath"]: pool["num_threads"] for pool in threadpool_info()}


@pytest.mark.parametrize("first_to_end", [0, 1])
@pytest.mark.parametrize("fails", [False, True])
def test_overlapping_calls_leave_the_host_as_it_was(first_to_end, fails, recwarn):
    started = [threading.Event(), threading.Event()]
    released = [threading.Event(), threading.Event()]

    def call(number):
        def pause(*_):
            started[number].set()
            assert released[number].wait(30)
            warnings.warn("under a call", stacklevel=1)
            if fails:
                raise KeyError

        inspect(dense(), threads=1 + 2 * number, progress=pause)

    before = host_state()
    with ThreadPoolExecutor(2) as pool:
        calls = []
        for number in (0, 1):
            calls.append(pool.submit(call, number))
            assert started[number].wait(30)
        warnings.warn("the host's own", stacklevel=1)
        for number in (first_to_end, 1 - first_to_end):
            released[number].set()
            assert isinstance(calls[number].exception(), KeyError) == fails
        assert host_state() == before
        with threadpool_limits(1):  # the host can still set its limits while those threads live
            assert set(host_state()[1].values()) == {1}
    assert [str(warning.message) for warning in recwarn] == ["the host's own"]
