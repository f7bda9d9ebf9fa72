"""`--speedup` and `--plan`, on a clock that counts weights."""

import numpy as np
import pytest
from helpers import SAMPLES
from moves import ops
from quantising import always_faster

from onnx_merge import TargetError, UsageError, compress
from onnx_merge.costs.timer import Timer
from onnx_merge.graph.core.export import export
from onnx_merge.io.load import load
from onnx_merge.passes.quantize import quantiser
from onnx_merge.passes.quantize.move import Int8
from onnx_merge.runtime.engine import Engine

SIGMOID, CNN = SAMPLES / "digits_sigmoid.onnx", SAMPLES / "digits_cnn.onnx"


def milliseconds(net):
    return 1 + export(net).params / 5000


@pytest.fixture
def clock(monkeypatch):
    """Its list holds factors by which the next final timings come out slower."""
    slower, written, last = [], Timer.written, []

    def latencies(self, session):
        old, new = milliseconds(self._loaded.net), (1 + last[-1].params / 5000) * (slower.pop() if slower else 1)
        return (old, new), (new / old,) * 3

    monkeypatch.setattr(Timer, "written", lambda self, parts: last.append(parts) or written(self, parts))
    monkeypatch.setattr(Timer, "speedup", lambda self, net: milliseconds(self._loaded.net) / milliseconds(net))
    monkeypatch.setattr(Timer, "latencies", latencies)
    monkeypatch.setattr(Timer, "profile", lambda self, net: {})
    return slower


@pytest.mark.parametrize("wanted", [1.5, 4])
def test_it_is_met_narrowly_and_its_plan_rebuilds_the_bytes(wanted, clock, digits):
    result = compress(SIGMOID, speedup=wanted, data=digits, moves="narrow")
    assert wanted <= 1 / result.report.latency_ratio[1] < 1.2 * wanted
    flag, sizes = result.report.rebuild
    assert flag == "--plan"
    assert compress(SIGMOID, plan=sizes, data=digits, moves="narrow").model == result.model


def test_a_file_that_proves_too_slow_is_cut_further(clock, digits):
    first = compress(SIGMOID, speedup=2, data=digits).report
    clock.append(1.5)
    assert compress(SIGMOID, speedup=2, data=digits).report.after.params < first.after.params
    clock += [2, 2, 2]
    with pytest.raises(TargetError, match="was not confirmed"):
        compress(SIGMOID, speedup=2, data=digits)


def test_a_speed_that_fails_on_the_file_is_quoted_as_it_was_measured(clock, digits):
    clock += [8, 8, 8]
    with pytest.raises(TargetError, match=r"was not confirmed: the model ran [12]\.\d+ times"):
        compress(SIGMOID, speedup=10, data=digits, max_error=np.inf)


def test_a_speed_out_of_reach_names_the_most(clock, digits):
    with pytest.raises(TargetError, match=r"out of reach: the fastest reachable model runs 1\d\.\d+ times"):
        compress(SIGMOID, speedup=50, data=digits)


def test_a_plan_for_another_model_is_refused():
    with pytest.raises(UsageError, match="--plan does not fit"):
        compress(SIGMOID, plan="3,1000")


@pytest.mark.parametrize(("path", "shape"), [(SIGMOID, (1, 64)), (CNN, (1, 1, 8, 8))])
def test_the_profile_finds_every_layer_in_its_fused_node(path, shape):
    loaded = load(path)
    found = Timer(Engine(), loaded, {"pixels": np.ones(shape, np.float32)}, 1).profile(loaded.net)
    for node in (node for node in loaded.net.nodes.values() if node.op in ("Conv", "Gemm")):
        assert found.keys() & {node.outputs[0], *(x.outputs[0] for x in loaded.net.users().get(node.outputs[0], ()))}


def test_the_input_shape_is_the_one_timed(monkeypatch, digits):
    shapes = []
    timed = "onnx_merge.costs.stopwatch.latencies"
    monkeypatch.setattr(timed, lambda a, b, feed, care: shapes.append(feed["pixels"].shape) or ((1, 1), (1, 1, 1)))
    compress(SIGMOID, data=digits, input_shape=[16, 64])
    assert shapes == [(16, 64)]


def test_int8_is_fitted_once_for_the_original_and_once_for_the_result(clock, digits, monkeypatch):
    fitted, timed = [], []
    measure, sketch = quantiser.measure, Int8.sketch
    monkeypatch.setattr(quantiser, "measure", lambda *arguments: fitted.append(1) or measure(*arguments))
    monkeypatch.setattr(Int8, "sketch", lambda *arguments: timed.append(sketch(*arguments)) or timed[-1])
    monkeypatch.setattr(Timer, "speedup", lambda self, net: 4e5 / export(net).weight_bytes)
    monkeypatch.setattr(Timer, "latencies", lambda self, session: ((1, 0.01), (0.01,) * 3))
    with always_faster():
        result = compress(SIGMOID, speedup=20, quantize=True, data=digits, effort="quick", max_error=np.inf)
    assert len(timed) > len(fitted) == 2
    assert all("MatMulInteger" in [node.op for node in each.final.nodes.values()] for each in timed)
    assert ops(result.model).count("MatMulInteger") >= 2
