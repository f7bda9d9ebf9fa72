"""Int8: which kernels run, what stays float, how well the loss is predicted, and what is refused."""

import logging
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx
import pytest
from helpers import SAMPLES, build, change, dense, normal, relative_error, run
from moves import low_rank
from quantising import Run, kernels
from transformer import encoder, sentences

from onnx_merge import GateError, compress
from onnx_merge.arrays import Lazy
from onnx_merge.costs import census
from onnx_merge.costs.timer import Timer
from onnx_merge.errors import ModelError
from onnx_merge.graph.core.export import export
from onnx_merge.io.load import load
from onnx_merge.options import Options
from onnx_merge.passes.quantize import check
from onnx_merge.passes.quantize.choose import closure
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.layerwise import LayerwiseRunner
from onnx_merge.runtime.samples import Batch
from onnx_merge.tracing import analyse

IMAGES = normal(200, 4, 8, 8)
PADS = "<pads=[1,1,1,1]>"


def residual(batch="N", opset=17, ir=8):
    body = f"""a = Conv{PADS}(x, w1) n = BatchNormalization(a, gamma, b, b, gamma) r = Relu(n)
        c = Conv<pads=[1,1,1,1], group=16>(r, w2, b) d = Conv{PADS}(c, w3, b) s = Add(d, r) t = Relu(s)
        m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(t) e = Conv(m, w4) f = Reshape(e, flat)
        logits = Gemm<transB=1, alpha=2.0>(f, w5, b5) y = Softmax(logits)"""
    weights = {"w1": (16, 4, 3, 3), "w2": (16, 1, 3, 3), "w3": (16, 16, 3, 3), "w4": (8, 16, 1, 1), "w5": (10, 128)}
    others = {"gamma": 1 + normal(16) ** 2, "b": normal(16) / 4, "b5": (10,), "flat": [1 if batch == 1 else -1, 128]}
    return build(f"(float[{batch},4,8,8] x) => (float[{batch},10] y)", body, opset, ir, **weights, **others)


@pytest.mark.parametrize("form", [("N", 17, 8), (1, 9, 3)])
def test_a_network_runs_in_int8_throughout_and_keeps_its_interface(form):
    model = residual(*form)
    model.producer_name = "someone"
    model.doc_string = "a model"
    onnx.helper.set_model_props(model, {"classes": "ten"})
    job = Run(model, IMAGES)
    written, floats = job.written()
    found = kernels(written)
    assert (found["QLinearConv"], found["QLinearAdd"], found["MatMulIntegerToFloat"]) == (4, 1, 1)
    assert (found["QuantizeLinear"], found["BatchNormalization"], floats) == (2, 0, [])
    assert (list(written.graph.input), written.graph.output) == (model.graph.input[:1], model.graph.output)
    assert (written.producer_name, written.doc_string) == ("someone", "a model")
    assert written.metadata_props == model.metadata_props
    assert 0.4 < job.stats.loss(job.apply(np.inf)[0]) / job.predict(np.inf) < 2.5
    weights = [onnx.numpy_helper.to_array(t) for t in written.graph.initializer if t.data_type == t.INT8]
    assert max(np.abs(w).max() for w in weights) == 64  # 2 × 255 × 64 fits in 16 bits


def test_a_judged_value_is_the_one_that_the_written_model_computes():
    body = f"h = Conv{PADS}(x, w1) r = Relu(h) logits = Conv(r, w2) y = Sigmoid(logits)"
    job = Run(build("(float[N,4,8,8] x) => (float[N,4,8,8] y)", body, w1=(32, 4, 3, 3), w2=(4, 32, 1, 1)), IMAGES)
    assert [part.name for part in job.evaluator.on_model.task.parts] == ["logits"]
    net = job.apply(np.inf)[0]
    feed = {"x": IMAGES[:4]}
    (values,) = LayerwiseRunner(Engine(), net, [Batch.of(feed)], ["logits"]).fetch(["logits"])
    np.testing.assert_allclose(1 / (1 + np.exp(-values["logits"])), run(job.written()[0], feed)[0], atol=1e-6)


def test_the_layers_that_suffer_stay_float():
    """One channel between w2 and w3 is so large that it leaves the others no levels, and cannot be equalised."""
    body = f"a = Conv{PADS}(x, w1) b = Conv(a, w2) c = Softplus(b) d = Conv(c, w3) y = Conv{PADS}(d, w4)"
    shapes = {"w1": (16, 4, 3, 3), "w2": (16, 16, 1, 1), "w3": (16, 16, 1, 1), "w4": (8, 16, 3, 3)}
    model = build("(float[N,4,8,8] x) => (float[N,8,8,8] y)", body, **shapes)
    change(change(model, "w2", 0, lambda w: 300 * w[0]), "w3", np.s_[:, 0], lambda w: w[:, 0] / 300)
    job = Run(model, IMAGES)
    assert job.stats.loss(job.apply(np.inf)[0]) > 0.05
    assert job.written(0.01)[1] == ["w2", "w3"]
    assert job.stats.loss(job.apply(0.01)[0]) < 0.01
    assert all(job.predict(loss) <= loss for loss in (0, 1e-4, 1e-3, 1e-2))
    assert job.apply(0)[0] is job.net
    assert job.predict(np.inf, price=1e-9) < 0.01


def test_a_kept_layer_is_not_rounded_by_onnxruntime_either():
    body = f"a = Conv{PADS}(x, w1) b = Conv{PADS}(a, w2) y = Conv{PADS}(b, w3)"
    shapes = {"w1": (16, 4, 3, 3), "w2": (16, 16, 3, 3), "w3": (8, 16, 3, 3)}
    written, floats = Run(build("(float[N,4,8,8] x) => (float[N,8,8,8] y)", body, **shapes), IMAGES, ["*2"]).written()
    assert (floats, kernels(written)["Conv"], kernels(written)["QLinearConv"]) == (["w2"], 1, 2)


def test_text_with_a_table_a_shared_weight_and_external_data(tmp_path):
    body = """e = Gather(table, input_ids) m = Cast<to=1>(attention_mask) u = Unsqueeze(m, last) masked = Mul(e, u)
        z = ReduceSum<keepdims=0>(masked, second) h = Gemm<transB=1>(z, w, b) r = Tanh(h) y = Gemm<transB=1>(r, w)"""
    constants = {"table": (50, 64), "w": (64, 64), "b": (64,), "last": [2], "second": [1]}
    model = build("(int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,64] y)", body, **constants)
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    job = Run(tmp_path / "model.onnx", sentences(200))
    written, _ = job.written()
    matrices = [t.data_type for t in written.graph.initializer if len(t.dims) == 2 and min(t.dims) > 1]
    assert matrices == [onnx.TensorProto.INT8] * 2
    assert 0.5 < job.stats.loss(job.apply(np.inf)[0]) / job.predict(np.inf) < 2


def test_a_factorised_student():
    model = build("(float[N,32,H,W] x) => (float[N,96,?,?] y)", "y = Conv(x, w)", w=low_rank(96, 32, 3, 3))
    job = Run(model, normal(24, 32, 20, 23), macs=0.6, moves="factor")
    assert kernels(job.written()[0])["QLinearConv"] == 2


def bottleneck(channels, units, groups, axes=2):
    """A Conv of `groups` groups between two wide pointwise ones, with inputs for it."""
    side = {1: 200, 2: 14}[axes]
    body = f"""a = Conv(x, w1) r = Relu(a) g = Conv<group={groups}, pads={[1] * 2 * axes}>(r, w2) s = Relu(g)
        y = Conv(s, w3)"""
    shapes = {
        "w1": (channels, 256, *[1] * axes),
        "w2": (units, channels // groups, *[3] * axes),
        "w3": (256, units, *[1] * axes),
    }
    sides = f",{side}" * axes
    model = build(f"(float[N,256{sides}] x) => (float[N,256{sides}] y)", body, **shapes)
    return model, normal(8, 256, *[side] * axes)


@pytest.mark.parametrize(
    ("shape", "floats"),
    [
        ((96, 96, 48), ["w2"]),
        ((64, 192, 64), ["w2"]),
        ((64, 128, 64, 1), ["w2"]),
        ((96, 96, 96), []),
        ((128, 128, 2), []),
    ],
)
def test_convs_with_few_channels_in_a_group_compute_in_float(shape, floats):
    written, found = Run(*bottleneck(*shape), timed=True).written()
    assert found == floats
    assert kernels(written)["QLinearConv"] == 3 - len(floats)


def test_a_thin_first_conv_stays_float():
    body = f"h = Conv{PADS}(x, w1) r = Relu(h) y = Conv<pads=[3,3,3,3]>(r, w2)"
    model = build("(float[N,3,32,32] x) => (float[N,64,32,32] y)", body, w1=(8, 3, 3, 3), w2=(64, 8, 7, 7))
    assert Run(model, normal(8, 3, 32, 32), timed=True).written()[1] == ["w1"]


def test_small_layers_run_the_same_kernels_from_a_smaller_file():
    model = dense(width=400)
    written, _ = Run(model, normal(100, 5), timed=True).written()
    assert kernels(written) == kernels(model)
    assert written.ByteSize() < 0.7 * model.ByteSize()
    counted = census.params(analyse(load(written).net, Engine(), Options()).view)
    assert counted == census.params(analyse(load(model).net, Engine(), Options()).view) + 400 + 3  # the steps


def test_a_large_bias_survives_beside_almost_no_weights():
    body = f"h = Conv{PADS}(x, w1, b) y = Conv(h, w2)"
    model = build("(float[N,4,8,8] x) => (float[N,8,8,8] y)", body, w1=(16, 4, 3, 3), b=(16,), w2=(8, 16, 1, 1))
    change(model, "w1", np.s_[:3], lambda w: w[:3] * np.float32([1e-8, 1e-37, 0]).reshape(3, 1, 1, 1))
    change(model, "b", np.s_[:3], [3, -2, 2])
    assert relative_error(model, Run(model, IMAGES).exported(), {"x": IMAGES}) < 0.05


def test_a_table_with_an_infinite_entry_stays_float():
    body = "e = Gather(table, input_ids) r = Tanh(e) y = MatMul(r, w)"
    model = build("(int64[N,T] input_ids) => (float[N,T,8] y)", body, table=(60, 16), w=(16, 8))
    data = {"input_ids": np.random.default_rng(0).integers(0, 50, (40, 6))}
    assert Run(change(model, "table", (55, 0), -np.inf), data).written()[1] == ["table"]


def test_a_student_with_merged_tokens():
    model = encoder(depth=2)
    model.opset_import[0].version = 20
    job = Run(model, normal(100, 24, 16), macs=0.6, moves="tokens")
    assert job.student.actions
    found = kernels(job.written()[0])
    assert found["MatMulIntegerToFloat"] == 13


def test_it_is_repeatable_and_leaves_no_trace(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    root = logging.getLogger()
    monkeypatch.setattr(root, "handlers", [])
    first, second = (export(Run(residual(), IMAGES).apply(1e-3)[0]).whole() for _ in range(2))
    assert first == second
    assert (root.handlers, root.filters, list(tmp_path.iterdir()), *capfd.readouterr()) == ([], [], [], "", "")


def test_calls_in_threads_never_touch_the_root_logger(monkeypatch):
    job = Run(residual(), IMAGES)
    with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
        for method in ("addHandler", "addFilter", "setLevel", "handle"):
            patch.setattr(logging.getLogger(), method, None)
        first, second = pool.map(lambda loss: export(job.apply(loss)[0]).whole(), [np.inf, np.inf])
    assert first == second


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (dense(dtype=np.float64), "computes in float64"),
        (
            build("(float[N,5] x) => (float[N,5] y)", "q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)", s=0.1),
            "already quantised",
        ),
        (build("(float[N,5] x) => (float[N,5] y)", "y = Relu(x)"), "has none"),
        (dense("d = Cast<to=11>(h) a = Cast<to=1>(d)", opset=11), "opset 13"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(ModelError, match=message):
        check(analyse(load(model).net, Engine(), Options()).structure)


def test_a_model_over_2_gib_is_refused():
    structure = analyse(load(dense()).net, Engine(), Options()).structure
    structure.net.stored["w1"] = replace(Lazy.of(normal(8, 5)), shape=(2**15, 2**15))
    with pytest.raises(ModelError, match="2 GiB"):
        check(structure)


def test_the_closure_is_the_best_of_all_sets():
    rng = np.random.default_rng(0)
    sets = (np.arange(256)[:, None] >> np.arange(8)) % 2
    for _ in range(20):
        profits = rng.standard_normal(8)
        needs = np.unique(rng.integers(0, 8, (6, 2)), axis=0)
        closed = sets[(sets[:, needs[:, 0]] <= sets[:, needs[:, 1]]).all(1)]
        assert closure(profits, needs) @ profits == pytest.approx((closed @ profits).max())


def test_the_command_judges_the_int8_model_and_counts_its_integers(digits):
    plain = compress(SAMPLES / "digits_sigmoid.onnx", macs=0.5, data=digits)
    result = compress(SAMPLES / "digits_sigmoid.onnx", macs=0.5, data=digits, quantize=True)
    assert result.report.after.params == plain.report.after.params
    assert result.report.after.bytes < 0.4 * plain.report.after.bytes
    assert result.report.error > plain.report.error
    with pytest.raises(GateError, match="over --max-error"):
        compress(SAMPLES / "digits_sigmoid.onnx", macs=0.5, data=digits, quantize=True, max_error=1e-6)


def test_alone_it_prunes_nothing_and_says_when_it_is_no_faster(digits, monkeypatch):
    monkeypatch.setattr(Timer, "latencies", lambda *_: ((1, 1), (1, 1, 1)))
    report = compress(SAMPLES / "digits_sigmoid.onnx", data=digits, quantize=True).report
    assert report.after.params == report.before.params
    assert not report.lossless
    assert any("int8 is no faster here" in remark for remark in report.remarks)


def test_groups_of_eights_stay_float_where_only_avx2_makes_them_fast():
    body = "a = HardSwish(x) g = Conv<group=2, pads=[1,1,1,1]>(a, w) y = HardSwish(g)"
    model = build("(float[N,48,14,14] x) => (float[N,48,14,14] y)", body, w=(48, 24, 3, 3))
    written, _ = Run(model, normal(8, 48, 14, 14), timed=True).written()
    assert not kernels(written)["QLinearConv"]


def test_an_output_that_only_a_depthwise_conv_writes_is_judged():
    model = build("(float[N,32,8,8] x) => (float[N,64,4,4] y)", "y = Conv<group=32>(x, w)", w=(64, 1, 5, 5))
    report = compress(model, data=normal(64, 32, 8, 8), quantize=True, effort="quick").report
    assert 0 < report.output_errors["y"] < 0.02
