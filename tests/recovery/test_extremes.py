"""Whole runs on singular, constant and badly scaled statistics."""

import numpy as np
import pytest
from helpers import change, conv, dense, normal, relative_error, run

from onnx_merge import DataError, compress


def spoilt(shape, fault):
    """200 samples of `shape`, whose features or channels are copies, constants, or of very unlike scales."""
    x = normal(200, *shape)
    if fault == "singular":
        x[:, 1:] = x[:, :1]
    elif fault == "constant":
        x[:, 1:] = 3
    else:
        x[:, 0] *= 1e-15
        x[:, 2] *= 1e15
    return x


@pytest.mark.parametrize("fault", ["singular", "constant", "scaled"])
@pytest.mark.parametrize(("make", "shape"), [(dense, (5,)), (conv, (3, 8, 8))])
def test_degenerate_inputs_are_fitted(make, shape, fault):
    data = spoilt(shape, fault)

    def error(method):
        result = compress(make(), retention=0.5, data=data, method=method, max_error=np.inf)
        return relative_error(make(), result.model, {"x": data})

    assert error("auto") < min(1, error("l2"))


@pytest.mark.parametrize("method", ["auto", "m-logit"])
@pytest.mark.parametrize("weight", ["w1", "b1", "w2"])
@pytest.mark.parametrize("with_data", [True, False])
def test_a_huge_weight(weight, method, with_data):
    index = 1 if weight == "b1" else (1, 1)
    model = change(dense(), weight, index, 1e30)
    data = normal(200, 5)
    if weight == "b1":
        change(model, "w2", np.s_[1:, 1], 0)
        change(model, "w2", (0, 1), 1e-30)
    result = compress(model, retention=0.5, method=method, data=data if with_data else None, max_error=np.inf)
    assert result.report.groups[0].width_after == 4
    assert np.isfinite(run(result.model, {"x": data})[0]).all()
    if method == "auto":
        assert relative_error(model, result.model, {"x": data}) < 1


@pytest.mark.parametrize("cell", [1e20, 1e30])
def test_a_huge_cell_does_not_steer_the_fit(cell):
    clean = normal(200, 5)
    with_outlier = clean.copy()
    with_outlier[150, 2] = cell

    def error_when_fitted_to(data):
        result = compress(dense(), retention=0.5, data=data, max_error=np.inf)
        return relative_error(dense(), result.model, {"x": clean})

    usual_error = error_when_fitted_to(clean)
    assert error_when_fitted_to(with_outlier) < 1.3 * usual_error


def test_a_nan_cell_is_named():
    data = normal(200, 5)
    data[150, 2] = np.nan
    with pytest.raises(DataError, match="NaN"):
        compress(dense(), retention=0.5, data=data)


def test_activations_that_are_nan_on_some_inputs():
    model = dense("s = Add(h, c) a = Sqrt(s)", width=16, c=4.0)
    data = normal(400, 5)
    sound = np.isfinite(run(model, {"x": data})[0]).all(1)
    assert 0.5 < sound.mean() < 1
    result = compress(model, retention=0.75, data=data, max_error=np.inf)
    assert relative_error(model, result.model, {"x": data[sound]}) < 0.5
