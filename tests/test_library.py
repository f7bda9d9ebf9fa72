"""What the library raises, prints, overwrites and sends."""

import os
import runpy
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import dense, normal

import onnx_merge
from onnx_merge import OnnxMergeError, UsageError, compress, inspect, pipeline
from onnx_merge.options import Options


@pytest.mark.parametrize("name", [*Options().recorded(), "progress", "predict"])
def test_wrongly_typed_keywords(name):
    for value in (object(), [object()], {5: 0.5}, b"x", *[5] * (name in ("keep", "provider", "task", "layer"))):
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
    monkeypatch.setattr(pipeline, "compress", lambda *_: warnings.warn("ill-conditioned", stacklevel=1) or 1 / 0)
    with pytest.raises(OnnxMergeError, match="unexpected ZeroDivisionError") as caught:
        compress(dense())
    assert isinstance(caught.value.__cause__, ZeroDivisionError)
    assert not recwarn


def test_save_spares_the_data(tmp_path):
    np.save(file := tmp_path / "x.npy", x := normal(20, 5))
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
