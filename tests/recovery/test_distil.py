"""Distillation, against the same run without it."""

import re
from dataclasses import replace

import numpy as np
import pytest
from helpers import assert_equivalent, build, dense, normal, relative_error, weights

from onnx_merge import compress
from onnx_merge.methods.adam import Adam
from onnx_merge.settings import EFFORTS

DATA, FRESH = normal(1200, 5), normal(1000, 5, seed=1)
MODEL = dense("a = Tanh(h)", width=64)


def narrowed(model=MODEL, **options):
    return compress(model, **{"retention": 0.15, "data": DATA, "max_error": np.inf} | options)


def untrained(model=MODEL, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(EFFORTS, "normal", replace(EFFORTS["normal"], most=0))
        return narrowed(model, **options)


def error(result, model=MODEL, dtype=np.float32):
    return relative_error(model, result.model, {"x": FRESH.astype(dtype)})


def test_training_lowers_the_error_on_fresh_inputs():
    assert error(narrowed()) < 0.98 * error(untrained())


@pytest.mark.parametrize("weight", [0, 1e30, np.nan, np.inf])
def test_training_that_goes_wrong_returns_what_it_was_given(weight, monkeypatch):
    steps = []

    def ruin(adam, *_):
        steps.append(1)
        adam.values[:] = weight

    monkeypatch.setattr(Adam, "step", ruin)
    assert_equivalent(untrained().model, narrowed().model)
    assert steps


@pytest.mark.parametrize("threads", [1, 2])
def test_the_seed_decides_the_bytes(threads):
    first, again, other = (narrowed(seed=seed, threads=threads).model.SerializeToString() for seed in (1, 1, 2))
    assert first == again != other


def test_a_float16_model_is_trained_and_stays_float16():
    model = dense("a = Tanh(h)", width=64, dtype=np.float16)
    result = narrowed(model)
    assert error(result, model, np.float16) < 0.98 * error(untrained(model), model, np.float16)
    assert {value.dtype.name for value in weights(result.model).values()} == {"float16"}


@pytest.mark.parametrize("method", ["m-av", "m-logit", "l2"])
def test_the_papers_methods_are_not_trained(method):
    tasks = []
    assert narrowed(method=method, progress=lambda task, *_: tasks.append(task)).model == untrained(method=method).model
    assert not any("Distilling" in task for task in tasks)


def test_progress_shows_the_held_out_error_falling():
    calls = []
    narrowed(progress=lambda *call: calls.append(call))
    calls = [call for call in calls if "held-out error" in call[0]]
    errors = [float(re.search(r"held-out error ([\d.]+)", task)[1]) for task, _, _ in calls]
    assert errors == sorted(errors, reverse=True)
    assert 0 < errors[-1] < errors[0]
    assert all(0 <= done <= total for _, done, total in calls)


def test_an_op_without_a_gradient_is_reported_and_both_sides_improve():
    body = """h = Gemm(x, w1) a = Tanh(h) k = Gemm(a, w2)
              c = Trilu(k, axis) g = Gemm(c, w3) t = Tanh(g) y = Gemm(t, w4)"""
    shapes = {"w1": (5, 64), "w2": (64, 4), "w3": (4, 64), "w4": (64, 3), "axis": np.int64(-(10**6))}
    model = build("(float[N,5] x) => (float[N,3] y)", body, **shapes)
    result, start = narrowed(model, retention=0.1), untrained(model, retention=0.1)
    assert any("Trilu has no gradient" in remark for remark in result.report.remarks)
    assert error(result, model) < 0.98 * error(start, model)

    def inner(whole):
        whole = type(whole).FromString(whole.SerializeToString())
        whole.graph.output[0].name, whole.graph.output[0].type.tensor_type.shape.dim[1].dim_value = "c", 4
        return whole

    after, before = (relative_error(inner(model), inner(x.model), {"x": FRESH}) for x in (result, start))
    assert after < before
    assert not any(np.array_equal(weights(result.model)[name], weights(start.model)[name]) for name in ("w3", "w4"))
    assert not narrowed().report.remarks
