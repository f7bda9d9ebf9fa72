"""The removal of residual blocks."""

import numpy as np
import pytest
from helpers import build, normal, relative_error, run
from moves import done, planned

from onnx_merge import inspect
from onnx_merge.settings import SETTINGS

X = normal(300, 6)
ENDS = {
    "plain": "z = Gemm(a, w2, b2) s = Add(z, e)",
    "dropout": "z = Gemm(a, w2, b2) d = Dropout(z) s = Add(e, d)",
    "reshape": "z = Gemm(a, w2, b2) like = Shape(e) d = Reshape(z, like) s = Add(e, d)",
    "projection": "p = Gemm(e, wp) z = Gemm(a, w2, b2) s = Add(z, p)",
    "read elsewhere": "z = Gemm(a, w2, b2) t = Add(z, e) top = ReduceMax(a, one) s = Mul(t, top)",
}


def residual(end="plain", size=1e-4):
    body = f"e = Gemm(x, w0) h = Gemm(e, w1, b1) a = Relu(h) {ENDS[end]} r = Relu(s) y = Gemm(r, w3)"
    constants = {"w0": (6, 32), "w1": (32, 48), "b1": (48,), "w2": size * normal(48, 32), "b2": normal(32)}
    constants |= {name: value for name, value in {"wp": (32, 32), "one": [1]}.items() if f"{name})" in body}
    return build("(float[N,6] x) => (float[N,4] y)", body, w3=(32, 4), **constants)


@pytest.mark.parametrize("end", ENDS)
def test_a_block_that_adds_a_constant_goes(end):
    result = planned(model := residual(end), X, macs=0.6, moves="blocks")
    assert done(result) == [("blocks", "w2")]
    assert relative_error(model, result.model, {"x": normal(50, 6)}) < 0.01
    (inner,) = [group for group in result.report.groups if group.name == "w1"]
    assert inner.width_after == len(inner.kept) == (48 if end == "read elsewhere" else 0)
    assert inner.error is None
    assert "w1" in str(result.report)


@pytest.mark.parametrize("end", ["plain", "dropout", "reshape", "projection"])
def test_a_block_goes_while_its_stream_narrows(end, monkeypatch):
    monkeypatch.setattr(SETTINGS, "rival_loss", 0)  # a block of one unit loses as little, so either plan may win
    result = planned(model := residual(end), X, macs=0.2 if end == "projection" else 0.08, moves="narrow,blocks")
    groups = {group.name: group for group in result.report.groups}
    assert done(result) == [("blocks", "w2")]
    assert 0 < groups["w0"].width_after < 32
    assert (groups["w1"].width_after, groups["w1"].kept, groups["w1"].error) == (0, [], None)
    assert relative_error(model, result.model, {"x": normal(50, 6)}) < 0.3


def test_a_convolutional_block_on_the_input():
    body = "h = Conv<pads=[1,1,1,1]>(x, w1) a = Relu(h) z = Conv(a, w2, b2) s = Add(x, z) y = Conv(s, w3)"
    constants = {"w1": (8, 4, 3, 3), "w2": 1e-5 * normal(4, 8, 1, 1), "b2": normal(4), "w3": (2, 4, 1, 1)}
    model = build("(float[N,4,H,W] x) => (float[N,2,H,W] y)", body, **constants)
    result, feed = planned(model, normal(40, 4, 6, 6), params=0.5, moves="blocks"), {"x": normal(2, 4, 5, 9)}
    assert [group.width_after for group in result.report.groups] == [0, 4, 2]
    np.testing.assert_allclose(run(result.model, feed)[0], run(model, feed)[0], atol=1e-3)


@pytest.mark.parametrize("keep", ["w1", "w2"])
def test_keep_protects_a_block(keep):
    assert inspect(residual(), moves="blocks").possible
    assert not inspect(residual(), moves="blocks", keep=keep).possible
