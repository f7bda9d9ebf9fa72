"""The final check, given a result that is wrong in a known way, or only seems so."""

import numpy as np
import pytest
from helpers import build, normal

from onnx_merge import GateError, ModelError, compress
from onnx_merge.costs.timer import Timer
from onnx_merge.graph.units.student import Student
from onnx_merge.io.load import load
from onnx_merge.options import Options
from onnx_merge.quality.verify import verify
from onnx_merge.runtime.engine import Engine
from onnx_merge.tracing import analyse

WEIGHT = normal(6, 4)


def edited(model):
    """A net whose weight counts as an edit."""
    net = load(model).net
    net.put(0, 1, net.array("w"))
    return net


def check(original, result, lossless, int8=None, data=None, **limits):
    loaded = load(original)
    model = analyse(loaded.net, Engine(), Options.of({"data": data}))
    student = Student(edited(result), np.ones(0, bool), int8=int8 and edited(int8))
    timer = Timer(Engine(), loaded, model.feeds[0], 1)
    verify(model.structure, timer, student, model.view.check_feeds, lossless, **limits)


def ending(declared, nodes, weight=WEIGHT):
    return build(f"(float[N,6] x) => ({declared} y)", f"h = MatMul(x, w) {nodes}", w=weight, zero=0.0)


ENDINGS = {
    "integers": ("int64[N,1]", "y = ArgMax<axis=1>(h)"),
    "booleans": ("bool[N,4]", "y = Greater(h, zero)"),
    "strings": ("string[N,1]", "k = ArgMax<axis=1>(h) y = Cast<to=8>(k)"),
    "floats after a decision": ("float[N,1]", "k = ArgMax<axis=1>(h) y = Cast<to=1>(k)"),
    "a sequence": ("seq(float[N,4])", "y = SequenceConstruct(h, h)"),
    "maps": ("seq(map(int64, float))", "y = ai.onnx.ml.ZipMap<classlabels_int64s=[3,5,7,9]>(h)"),
}


@pytest.mark.parametrize("kind", ENDINGS)
def test_every_kind_of_output_is_compared(kind):
    original = ending(*ENDINGS[kind])
    check(original, ending(*ENDINGS[kind], WEIGHT * np.float32(1 + 1e-6)), lossless=True)
    with pytest.raises(ModelError, match="changed the output 'y'"):
        check(original, ending(*ENDINGS[kind], -WEIGHT), lossless=True)


@pytest.mark.parametrize("kind", ["integers", "strings", "floats after a decision"])
def test_a_tie_may_fall_either_way(kind):
    tied = np.ones((6, 4), np.float32)
    rounded = tied * np.float32([1, 1, 1 + 1e-6, 1])
    check(ending(*ENDINGS[kind], tied), ending(*ENDINGS[kind], rounded), lossless=True)


def test_a_lossy_result_keeps_an_output_that_only_sizes_affect():
    with pytest.raises(ModelError, match="changed the output 'y'"):
        check(ending("int64[2]", "y = Shape(h)"), ending("int64[2]", "t = Transpose(h) y = Shape(t)"), lossless=False)


def pooling(error, counts_padding=False):
    """Its weights are off by about `error`. Only at odd sizes does it matter whether the padding counts."""
    pool = f'AveragePool<kernel_shape=[2,2], strides=[2,2], auto_pad="SAME_UPPER", count_include_pad={+counts_padding}>'
    weight = np.abs(normal(8, 3, 1, 1)) * (1 + error * normal(8, 3, 1, 1, seed=1))
    return build("(float[N,3,H,W] x) => (float[N,8,?,?] y)", f"h = Conv(x, w) y = {pool}(h)", w=weight)


PICTURES = 1 + np.abs(normal(4, 3, 8, 8))


def test_a_result_that_is_wrong_at_odd_sizes_is_refused():
    wrong = pooling(0.02, counts_padding=True)
    with pytest.raises(GateError, match=r"off on inputs of shape \[3, 3, 5, 5\]"):
        check(pooling(0), wrong, False, data=PICTURES)
    check(pooling(0), wrong, False, data=PICTURES, max_error=np.inf)


def test_wrong_int8_does_not_hide_behind_the_loss_of_pruning():
    check(pooling(0), pooling(0.3), False, int8=pooling(0.32), data=PICTURES)
    with pytest.raises(GateError, match="at the data's size"):
        check(pooling(0), pooling(0.3), False, int8=pooling(0.32, counts_padding=True), data=PICTURES)


@pytest.mark.parametrize("pool", ["MaxPool", "AveragePool"])
def test_a_size_at_which_a_pool_leaves_nothing_is_not_tried(pool):
    body = f"a = Conv(x, w1) r = Relu(a) z = {pool}<kernel_shape=[4,4]>(r) y = Conv(z, w2)"
    model = build("(float[N,4,H,W] x) => (float[N,8,?,?] y)", body, w1=(32, 4, 3, 3), w2=(8, 32, 1, 1))
    result = compress(model, data=normal(20, 4, 16, 16), retention=0.5, effort="quick", max_error=np.inf)
    assert result.report.groups[0].width_after == 16
