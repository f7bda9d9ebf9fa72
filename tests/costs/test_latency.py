"""The latency model, against onnxruntime's own choice of kernels and against itself. Nothing here reads a clock."""

from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from helpers import build, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from moves import low_rank, planned
from quantising import Run

from onnx_merge.costs.cpus import CPUS, WEIGHTS, typical_time
from onnx_merge.costs.describe import describe_net
from onnx_merge.costs.latency import Latency
from onnx_merge.costs.offers import Added, Offer
from onnx_merge.costs.operations import Convolution, MatrixProduct
from onnx_merge.io.load import load
from onnx_merge.options import Options
from onnx_merge.planning import allocate
from onnx_merge.planning.reduction import reduce
from onnx_merge.runtime.engine import Engine
from onnx_merge.tracing import analyse

SEEDED = settings(max_examples=25, derandomize=True, deadline=None)
SIMD = np.show_config("dicts")["SIMD Extensions"].get("found", [])
PICTURES = normal(12, 32, 16, 16)


def traced(model, **options):
    return analyse(load(model).net, Engine(), Options.of(options))


def described(model):
    structure = traced(model).structure
    return describe_net(structure.net, structure.seen)


def predicted(model):
    latency = traced(model).latency
    return sum(weight * latency.total(cpu) for cpu, weight in WEIGHTS.items())


def convs():
    body = "h = Conv<pads=[1,1,1,1]>(x, a) r = Relu(h) m = Conv<pads=[1,1,1,1]>(r, b) s = Relu(m) y = Conv(s, c)"
    weights = {"a": (128, 32, 3, 3), "b": low_rank(128, 128, 3, 3), "c": (16, 128, 1, 1)}
    return build("(float[N,32,16,16] x) => (float[N,16,16,16] y)", body, **weights)


@pytest.mark.skipif("X86_V3" not in SIMD, reason="the blocks are those of x86 CPUs")
@SEEDED
@given(st.sampled_from([1, 2, 3, 4, 6, 8, 12, 16]), st.sampled_from([1, 4, 8, 16]), st.sampled_from([1, 2, 4, 6, 16]))
def test_it_knows_which_convs_onnxruntime_runs_on_blocks(tmp_path_factory, inputs, units, groups):
    signature = f"(float[1,{inputs * groups},8,8] x) => (float[1,{units * groups},6,6] y)"
    model = build(signature, f"y = Conv<group={groups}>(x, w)", w=(units * groups, inputs, 3, 3))
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(tmp_path_factory.mktemp("blocks") / "model.onnx")
    ort.InferenceSession(model.SerializeToString(), options)
    (node,) = [node for node in onnx.load(options.optimized_model_filepath).graph.node if node.op_type == "Conv"]
    (conv,) = [each.operation for each in described(model) if isinstance(each.operation, Convolution)]
    assert conv.is_blocked(16 if "X86_V4" in SIMD else 8) == (node.domain == "com.microsoft.nchwc")


@SEEDED
@given(st.sampled_from([(1,), (1, 1), (3, 3), (3, 3, 3)]), st.booleans(), st.booleans(), st.integers(1, 3))
def test_many_widths_at_once_take_the_time_of_each_alone(window, depthwise, int8, stride):
    def conv(width):
        inputs = width if depthwise else 24
        return Convolution(
            outputs=width, inputs=inputs, positions=49, window=window, depthwise=depthwise, stride=stride, int8=int8
        )

    widths = np.arange(1, 40)
    together = typical_time([conv(widths)])
    assert together == pytest.approx([typical_time([conv(int(width))]) for width in widths])
    assert (together > 0).all()
    for cpu in CPUS.values():
        assert {work.kind for work in conv(widths).work(cpu.block)} <= cpu.rates.keys()


@pytest.mark.parametrize("cpu", CPUS.values(), ids=CPUS)
def test_it_has_the_known_cliffs(cpu):
    def conv(inputs, outputs, **form):
        picture = {"positions": 28 * 28, "row": 28, "window": (3, 3), "among_packed": True}
        return cpu.time([Convolution(inputs=inputs, outputs=outputs, **picture, **form)])

    assert conv(189, 189, depthwise=True) > 2 * conv(192, 192, depthwise=True)
    assert conv(64, 128, depthwise=True, int8=True) > conv(64, 128, depthwise=True)
    assert conv(64, 4) > 0.6 * conv(64, cpu.block)
    assert conv(128, 128, int8=True) < conv(128, 128)


def test_a_batch_shares_the_reading_of_the_weights():
    structure = traced(build("(float[N,512] x) => (float[N,512] y)", "y = MatMul(x, w)", w=(512, 512))).structure
    for cpu in CPUS.values():
        assert 4 < Latency(structure, batch=64).total(cpu) / Latency(structure).total(cpu) < 32


def test_fused_nodes_take_no_time():
    body = """
        h = MatMul(x, w) a = Add(h, b) d = Div(a, b) e = Erf(d) p = Add(e, b) q = Mul(a, p) g = Mul(q, b)
        s = Sigmoid(g) y = Mul(g, s)
    """
    found = [each.operation for each in described(build("(float[N,8] x) => (float[N,8] y)", body, w=(8, 8), b=(8,)))]
    assert isinstance(found[0], MatrixProduct)
    assert [operation.op for operation in found[1:]] == ["Gelu", "QuickGelu"]


def test_it_finds_the_integer_kernels_of_a_written_model():
    written, _ = Run(convs(), PICTURES).written()
    found = [each.operation for each in described(written) if isinstance(each.operation, Convolution)]
    assert [conv.int8 for conv in found] == [True, True, True]
    assert predicted(written) < predicted(convs())


@pytest.mark.parametrize(
    "sizes", ["64,128,16,384,384,16", "128,128,16,384,32,16", "48,80,16,384,48,16", "24,16,16,384,384,16"]
)
def test_the_price_of_a_choice_is_the_time_of_the_model_that_it_gives(sizes):
    options = Options.of({"plan": sizes, "moves": "narrow,factor", "data": PICTURES})
    moves = reduce(analyse(load(convs()).net, Engine(), options), options).moves
    result = planned(convs(), PICTURES, plan=sizes, moves="narrow,factor")
    assert moves.time(allocate.unchanged(moves.offers)) == pytest.approx(predicted(convs()))
    assert moves.time(moves.choice_of(options.plan)) == pytest.approx(predicted(result.model), rel=0.15)


def test_a_move_can_replace_a_node_that_multiplies_nothing():
    body = "h = MatMul(x, v) a = Softplus(h) y = MatMul(a, w)"
    model = build("(float[N,8] x) => (float[N,8] y)", body, v=(8, 256), w=(256, 8))
    found = traced(model)
    key = found.structure.net.producer["a"]
    relu = Added(replace(found.latency.operation(key), op="Relu"), count=np.array([1, 0]))
    offer = Offer(np.array([0, 1]), work_left={key: np.array([0.0, 1.0])}, added=[relu])
    time = found.latency.pricing([*(Offer(np.array([group.width])) for group in found.structure.groups), offer])
    model.graph.node[1].op_type = "Abs"  # as quick as a Relu, and not fused into the layer before
    assert time(np.array([0, 0, 0])) == pytest.approx(predicted(model), rel=0.01)
    assert time(np.array([0, 0, 1])) > 1.2 * predicted(model)


def test_layers_that_saw_no_rows_still_take_time():
    body = "kept = Compress<axis=0>(x, none) h = Conv(kept, w) p = GlobalAveragePool(h) f = Flatten(p) y = MatMul(f, v)"
    model = build("(float[1,4,6,6] x) => (float[?,2] y)", body, w=(8, 4, 3, 3), v=(8, 2), none=np.array([False]))
    assert all(each.operation.positions for each in described(model))
    assert 0 < predicted(model) < np.inf


def test_with_int8_the_planner_prices_layers_at_their_integer_speed():
    def whole_time(**options):
        options = {"macs": 0.5, **options}
        return reduce(traced(convs(), **options), Options.of(options)).moves.time.whole

    assert whole_time(quantize=True) < whole_time(quantize=True, keep="b") < whole_time()


def test_a_deeper_cut_pays_more_for_time():
    moves = reduce(traced(convs(), macs=0.5), Options.of({"macs": 0.5})).moves
    for offer in moves.offers:
        offer.loss = (
            (offer.sizes[-1] / np.maximum(offer.sizes, 1) - 1) ** 2
            if offer in moves.moves[0].offers
            else offer.loss + 1e9
        )
        offer.loss[-1] = 0
    time = moves.time
    choices = [allocate.within_budget([allocate.Limit(time, share * time.whole)]) for share in (0.7, 0.3)]
    mild, deep = (allocate.marginal_price(time, choice) for choice in choices)
    assert allocate.marginal_price(time, allocate.unchanged(moves.offers)) == 0 < mild < deep
