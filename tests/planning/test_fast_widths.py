"""No cut leaves a layer on a slower kernel of onnxruntime than it had."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from helpers import assert_equivalent, build, change, normal, removed

from onnx_merge import compress, inspect
from onnx_merge.io.load import load
from onnx_merge.options import Options
from onnx_merge.planning.reduction import reduce
from onnx_merge.runtime.engine import Engine
from onnx_merge.tracing import analyse

LOSSY = {"max_error": np.inf, "data": normal(8, 16, 20, 20), "effort": "quick", "threads": 1}
MIDDLES = {
    "depthwise": ("m = Conv<pads=[1,1,1,1], group=64>(r, d)", {"d": (64, 1, 3, 3)}),
    "dense": ("m = Conv<pads=[1,1,1,1]>(r, d)", {"d": (64, 64, 3, 3)}),
    "grouped": ("m = Conv<pads=[1,1,1,1], group=2>(r, d)", {"d": (64, 32, 3, 3)}),
    "pool": ("m = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(r)", {}),
    "concat": ("m = Concat<axis=1>(r, x)", {"last": (16, 80, 1, 1)}),
}


def block(middle, dead=()):
    """x → first (64 channels, of which the `dead` are zero) → Relu → middle → last → y"""
    nodes, constants = MIDDLES[middle]
    body = f"h = Conv(x, first) r = Relu(h) {nodes} y = Conv(m, last)"
    shapes = {"first": (64, 16, 1, 1), "last": (16, 64, 1, 1)} | constants
    model = build("(float[N,16,20,20] x) => (float[N,16,20,20] y)", body, **shapes)
    return change(model, "first", list(dead), 0)


def blocked_nodes(model, folder):
    """How many Convs and pools onnxruntime runs on blocks of channels here."""
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(folder / "optimised.onnx")
    ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    nodes = onnx.load(options.optimized_model_filepath).graph.node
    return sum(node.domain == "com.microsoft.nchwc" and "Reorder" not in node.op_type for node in nodes)


@pytest.mark.parametrize(
    ("middle", "dead", "width"),
    [
        ("depthwise", [3, 9], 64),
        ("depthwise", range(7), 60),
        ("dense", range(5), 60),
        ("grouped", [0, 1, 2, 3, 32, 33, 34, 35], 64),
        ("pool", range(4), 64),
        ("pool", range(18), 48),
        ("concat", range(4), 64),
    ],
)
def test_dead_channels_stay_where_that_is_faster(middle, dead, width, tmp_path):
    model = block(middle, dead)
    result = compress(model, threads=1)
    group = result.report.groups[0]
    assert (group.dead, group.width_after) == (len(dead), width)
    assert result.report.lossless
    assert f"{width - 64 + len(dead)} in 'first'; --round-to 1" in str(result.report)
    assert blocked_nodes(result.model, tmp_path) == blocked_nodes(model, tmp_path)
    assert_equivalent(model, result.model)


def test_round_to_1_deletes_them_all_the_same():
    report = compress(block("depthwise", [3, 9]), round_to=1).report
    assert removed(report) == {"first": 2}
    assert not report.remarks


def test_a_model_that_loses_nothing_is_written_as_it_came():
    model = change(block("depthwise"), "d", 5, lambda w: w[6])
    change(model, "first", 5, lambda w: w[6])
    assert inspect(model).groups[0].dead == 1
    assert compress(model).model.graph == model.graph


@pytest.mark.parametrize(
    ("middle", "target", "width"),
    [
        ("depthwise", {"retention": 0.9}, 60),
        ("depthwise", {"retention": 0.99}, 64),
        ("depthwise", {"layer": {"first": 0.7}, "method": "m-av"}, 48),
        ("depthwise", {"retention": 0.9, "round_to": 1}, 58),
        ("dense", {"retention": 0.3}, 19),
        ("pool", {"retention": 0.2}, 13),
    ],
)
def test_a_retention_is_exact_unless_that_is_slower(middle, target, width):
    report = compress(block(middle), **{"method": "l2"} | target, **LOSSY).report
    assert report.groups[0].width_after == width
    assert any(f"keeps {width} units" in remark for remark in report.remarks) == (width % 4 == 0)


@pytest.mark.parametrize("method", ["auto", "random"])
def test_a_budget_cuts_the_dead_channels_first(method):
    report = compress(block("depthwise", [3, 9]), macs=0.9, method=method, moves="narrow", **LOSSY).report
    assert report.groups[0].width_after == 56
    assert {3, 9}.isdisjoint(report.groups[0].kept)
    assert not report.remarks


@pytest.mark.parametrize(("middle", "step"), [("depthwise", 4), ("grouped", 32), ("pool", 16)])
def test_no_slow_width_is_offered_to_a_search(middle, step):
    options = Options.of({"max_error": 0.1, "round_to": 2})
    model = analyse(load(block(middle, [0, 32])).net, Engine(), options)
    offered = reduce(model, options).widths.allowed[0]
    assert offered[-1] == 64
    assert not (offered[offered > 48] % step).any()


@pytest.mark.parametrize(
    ("middle", "plan"), [("depthwise", "62,16"), ("depthwise", "64,16"), ("depthwise", "32,16"), ("pool", "56,16")]
)
def test_a_plan_gets_the_widths_that_it_names(middle, plan):
    report = compress(block(middle, [3, 9]), plan=plan, moves="narrow", **LOSSY).report
    assert ",".join(str(group.width_after) for group in report.groups) == plan
