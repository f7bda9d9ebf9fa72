"""Distillation, against the same run without it."""

import copy
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_equivalent, build, dense, normal, relative_error, weights

from onnx_merge import compress
from onnx_merge.io.load import load
from onnx_merge.methods.adam import Adam
from onnx_merge.recovery import training
from onnx_merge.recovery.loss_term import LossTerm
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.gradient import Backward
from onnx_merge.settings import EFFORTS

DATA = normal(1200, 5)
FRESH = normal(1000, 5, seed=1)
MODEL = dense("a = Tanh(h)", width=64)


def narrowed(model=MODEL, **options):
    """Narrow a model hard, with the gate open."""
    defaults = {"retention": 0.15, "data": DATA, "max_error": np.inf}
    return compress(model, **(defaults | options))


def untrained(model=MODEL, **options):
    """As `narrowed`, with no work allowed for distillation."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(EFFORTS, "normal", replace(EFFORTS["normal"], most=0))
        return narrowed(model, **options)


def error(result, model=MODEL, dtype=np.float32):
    """The relative error of a result on inputs that it was not fitted to."""
    return relative_error(model, result.model, {"x": FRESH.astype(dtype)})


def ending_at(model, name, width):
    """A copy of a model whose output is the inner value `name`, of shape `[N, width]`."""
    model = copy.deepcopy(model)
    output = model.graph.output[0]
    output.name = name
    output.type.tensor_type.shape.dim[1].dim_value = width
    return model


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


def test_training_that_overshoots_is_taken_halfway(monkeypatch):
    trained = []
    step = Adam.step
    with monkeypatch.context() as patch:
        patch.setattr(Adam, "step", lambda adam, *rest: step(adam, *rest) or trained.append(adam.values.copy()))
        narrowed()

    starts = []

    def overshoot(adam, *_):
        starts.append(adam.values.copy())
        adam.values[:] = 2 * trained[-1] - starts[0]

    monkeypatch.setattr(Adam, "step", overshoot)
    monkeypatch.setattr(training, "DIVERGED", np.inf)
    assert error(narrowed()) < 0.98 * error(untrained())


@pytest.mark.parametrize(("any_scale", "has_gradient"), [(False, True), (True, False)])
def test_an_inner_value_may_differ_by_a_factor_where_it_counts(any_scale, has_gradient):
    net = load(build("(float[N,4] x) => (float[N,4] y)", "y = Neg(x)")).net
    term = LossTerm(SimpleNamespace(centred=False, link=None), squared=1.0, any_scale=any_scale)
    backward = Backward(Engine(), net, ["y"], ["x"], lambda tape, name: term.write_gradient(tape, name, "t", "w"))
    x = normal(3, 4)
    weight = np.float32([[1], [1], [0]])
    gradients, _ = backward.run({"x": x, "t": np.where(weight, -2 * x, 9), "w": weight})
    assert (np.abs(gradients["x"]).max() > 1e-4) == has_gradient


@pytest.mark.parametrize("threads", [1, 2])
def test_the_seed_decides_the_bytes(threads):
    first, again, other = (narrowed(seed=seed, threads=threads).model.SerializeToString() for seed in (1, 1, 2))
    assert first == again
    assert first != other


def test_a_float16_model_is_trained_and_stays_float16():
    model = dense("a = Tanh(h)", width=64, dtype=np.float16)
    result = narrowed(model)
    assert error(result, model, np.float16) < 0.98 * error(untrained(model), model, np.float16)
    assert {value.dtype.name for value in weights(result.model).values()} == {"float16"}


@pytest.mark.parametrize("method", ["m-av", "m-logit", "l2"])
def test_the_papers_methods_are_not_trained(method):
    tasks = []
    result = narrowed(method=method, progress=lambda task, *_: tasks.append(task))
    assert result.model == untrained(method=method).model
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
    result = narrowed(model, retention=0.1)
    start = untrained(model, retention=0.1)
    assert any("Trilu has no gradient" in remark for remark in result.report.remarks)
    assert error(result, model) < 0.98 * error(start, model)

    def error_at_the_op(student):
        return relative_error(ending_at(model, "c", 4), ending_at(student, "c", 4), {"x": FRESH})

    assert error_at_the_op(result.model) < error_at_the_op(start.model)
    for name in ("w3", "w4"):
        assert not np.array_equal(weights(result.model)[name], weights(start.model)[name])
    assert not narrowed().report.remarks
