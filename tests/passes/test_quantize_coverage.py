"""Int8 for the less usual layers and models, and what the report says of each."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from helpers import build, normal, relative_error, run
from quantising import Run, always_faster, kernels

from onnx_merge import TargetError, compress
from onnx_merge.costs.timer import Timer

PADS = "<pads=[1,1,1,1]>"
IMAGES = normal(100, 4, 8, 8)


def quantised(model, data, **options):
    """The written model, and the details of the report's lines on int8 by their names."""
    with always_faster():
        result = compress(model, data=data, quantize=True, effort="quick", **options)
    return result.model, {move.name: move.detail for move in result.report.moves if move.move == "int8"}


def domains(model):
    return {node.domain for node in model.graph.node}


@pytest.mark.parametrize(
    ("signature", "body", "weights"),
    [
        (
            "[6,N,32] x) => (float[6,1,N,32]",
            "y = LSTM<hidden_size=32>(x, W, R)",
            {"W": (1, 128, 32), "R": (1, 128, 32)},
        ),
        ("[6,N,32] x) => (float[1,N,32]", '"", y = GRU<hidden_size=32>(x, W, R)', {"W": (1, 96, 32), "R": (1, 96, 32)}),
        ("[N,32,4,4] x) => (float[N,24,6,6]", "y = ConvTranspose(x, W)", {"W": (32, 24, 3, 3)}),
        ("[N,64,8] x) => (float[N,96,8]", "y = MatMul(W, x)", {"W": (96, 64)}),
        ("[N,64] x) => (float[N,4,32]", 'y = Einsum<equation="nc,hcd->nhd">(x, W)', {"W": (4, 64, 32)}),
    ],
)
def test_layers_without_an_integer_form_are_stored_in_8_bits(signature, body, weights):
    model = build(f"(float{signature} y)", body, **weights)
    written, lines = quantised(model, None)
    assert "1 of 1 layers" in lines
    assert written.ByteSize() < 0.4 * model.ByteSize()
    assert domains(written) == {""}
    shape = [dim.dim_value or 8 for dim in model.graph.input[0].type.tensor_type.shape.dim]
    old, new = (run(each, {"x": normal(*shape)})[0] for each in (model, written))
    assert 0 < np.linalg.norm(new - old) < 0.03 * np.linalg.norm(old)


@pytest.mark.parametrize(
    ("attributes", "mask", "unpacked"),
    [
        ("", "", True),
        (", unidirectional=1, scale=0.3", ", mask", True),
        (", qkv_hidden_sizes=[32,32,128]", ", lengths", True),
        ("", ", ends_and_starts", False),
    ],
)
def test_the_projection_of_a_packed_attention(attributes, mask, unpacked):
    body = f"""lengths = ReduceSum<keepdims=0>(mask, last)
        starts = Sub(lengths, lengths) ends_and_starts = Concat<axis=0>(lengths, starts)
        y = com.microsoft.Attention<num_heads=2{attributes}>(x, w, b{mask})"""
    model = build("(float[N,T,64] x, int32[N,T] mask) => (float[N,T,?] y)", body, w=(64, 192), b=(192,), last=[1])
    data = {"x": 0.5 * normal(60, 7, 64), "mask": (np.arange(7) <= np.arange(60)[:, None] % 5 + 2).astype(np.int32)}
    written, lines = quantised(model, data)
    assert kernels(written)["MatMulIntegerToFloat"] == unpacked
    assert unpacked or "no integer form" in lines["w"]
    assert written.ByteSize() < 0.4 * model.ByteSize()
    assert relative_error(model, written, data) < 0.05


@pytest.mark.parametrize("opset", [11, 18])
def test_a_float16_model_keeps_its_interface(opset):
    body = f"h = Conv{PADS}(x, w1, b) r = Relu(h) g = Conv{PADS}(r, w2) y = Conv{PADS}(g, w3)"
    shapes = {"w1": (32, 4, 3, 3), "b": (32,), "w2": (32, 32, 3, 3), "w3": (16, 32, 3, 3)}
    signature = "(float16[N,4,8,8] x) => (float16[N,16,8,8] y, float16[N,32,8,8] r)"
    model = onnx.shape_inference.infer_shapes(build(signature, body, opset, dtype=np.float16, **shapes))
    data = IMAGES.astype(np.float16)
    written, lines = quantised(model, data, keep="w3")
    assert (written.graph.input, written.graph.output) == (model.graph.input, model.graph.output)
    assert kernels(written)["QLinearConv"] == 2
    assert lines["w3"] == "kept in float by --keep"
    assert [t.data_type for t in written.graph.initializer if t.dims == [16, 32, 3, 3]] == [onnx.TensorProto.FLOAT16]
    assert relative_error(model, written, {"x": data}) < 0.06


def test_a_partly_quantised_model_keeps_its_own_integer_kernel():
    body = f"""h = Conv{PADS}(x, w1) r = Relu(h) q = QuantizeLinear(r, step, zero) d = DequantizeLinear(q, step, zero)
        w2 = DequantizeLinear(whole, small) g = Conv(d, w2) p = QuantizeLinear(g, step, middle)
        e = DequantizeLinear(p, step, middle) y = Conv{PADS}(e, w3)"""
    whole = np.random.default_rng(0).integers(-64, 64, (16, 16, 1, 1), np.int8)
    constants = {"step": 0.04, "small": 0.005, "zero": np.array(0, np.uint8), "middle": np.array(128, np.uint8)}
    signature = "(float[N,4,8,8] x) => (float[N,8,8,8] y)"
    model = build(signature, body, w1=(16, 4, 3, 3), whole=whole, w3=(8, 16, 3, 3), **constants)
    written, lines = quantised(model, IMAGES)
    assert lines == {"3 of 3 layers": "2 Convs, 1 quantised before"}
    assert kernels(written)["QLinearConv"] == 3
    assert relative_error(model, written, {"x": IMAGES}) < 0.06


def test_a_table_of_exact_values_behind_a_decision_stays_float():
    body = "s = MatMul(x, w) y = Softmax(s) best = ArgMax<axis=1, keepdims=0>(y) ids = Gather(table, best)"
    model = build("(float[N,64] x) => (float[N,40] y, float[N,32] ids)", body, w=(64, 40), table=(40, 32))
    written, lines = quantised(model, normal(200, 64), max_error=np.inf)
    assert lines["table"] == "kept in float for accuracy"
    table = onnx.numpy_helper.to_array(model.graph.initializer[1])
    assert np.isin(run(written, {"x": normal(5, 64)})[1], table).all()


def named_nodes():
    body = f"""a = Conv{PADS}(x, w1) r = Relu(a) d = Conv<pads=[1,1,1,1], group=16>(r, w2)
        n = BatchNormalization(d, gamma, b, b, gamma) y = Conv(n, w3)"""
    weights = {"w1": (16, 4, 3, 3), "w2": (16, 1, 3, 3), "w3": (8, 16, 1, 1), "b": (16,), "gamma": 1 + normal(16) ** 2}
    model = build("(float[N,4,8,8] x) => (float[N,8,8,8] y)", body, **weights)
    for node, name in zip(model.graph.node, ["stem", "relu", "depthwise", "norm", "head"]):
        node.name = name
    return model


def test_keep_takes_the_name_of_any_node():
    written, lines = quantised(named_nodes(), IMAGES, keep="depthwise")
    assert lines == {"2 of 3 layers": "2 Convs", "depthwise": "kept in float by --keep"}
    assert [node.op_type for node in quantised(named_nodes(), IMAGES, keep="norm")[0].graph.node if node.name == "norm"]
    (original,) = [t for t in named_nodes().graph.initializer if t.name == "w2"]
    report = compress(named_nodes(), data=IMAGES, keep="relu").report
    assert report.groups[0].left_alone == "kept by --keep"
    assert [t.data_type for t in written.graph.initializer if t.dims == original.dims] == [original.data_type]


@pytest.mark.parametrize("speedup", [2, 4])
def test_speedup_takes_int8_alone_where_nothing_narrows(monkeypatch, speedup):
    monkeypatch.setattr(Timer, "latencies", lambda *_: ((3, 1), (1 / 3,) * 3))
    model = build("(float[N,64] x) => (float[N,64] y)", "y = MatMul(x, w)", w=(64, 64))
    if speedup < 3:
        assert kernels(quantised(model, normal(100, 64), speedup=speedup, moves="narrow")[0])["MatMulIntegerToFloat"]
    else:
        with pytest.raises(TargetError, match=r"ran 3\.00 times as fast"):
            quantised(model, normal(100, 64), speedup=speedup, moves="narrow")


def uneven(body, writer, reader, **constants):
    """A model in which the channels between two layers differ 100-fold in size, and the weights make up for it."""
    sizes = np.geomspace(0.1, 10, 32, dtype=np.float32)
    return build(
        "(float[N,6,32] x) => (float[N,6,32] y)",
        body,
        writer=writer * sizes,
        reader=reader / sizes[:, None],
        **constants,
    )


@pytest.mark.parametrize(
    ("body", "writer", "multiplies"),
    [
        ("h = MatMul(x, writer) y = MatMul(h, reader)", normal(32, 32), False),
        ("h = LayerNormalization(x, writer) y = MatMul(h, reader)", np.ones(32, np.float32), False),
        ("e = Tanh(x) m = Mul(e, writer) h = Add(m, zeros) y = MatMul(h, reader)", np.ones(32, np.float32), False),
        ("m = MatMul(x, writer) h = Max(m, zeros) y = MatMul(h, reader)", normal(32, 32), True),
    ],
)
def test_uneven_channels_are_equalised(body, writer, multiplies):
    model = uneven(body, writer, normal(32, 32, seed=1), zeros=np.zeros(32, np.float32))
    written = Run(model, normal(100, 6, 32)).exported()
    assert relative_error(model, written, {"x": normal(20, 6, 32, seed=2)}) < 0.05
    assert any("equalising" in tensor.name for tensor in written.graph.initializer) == multiplies


def test_a_channel_that_calibration_never_excites_keeps_room():
    body = "h = Conv(x, w1) r = Relu(h) y = Conv(r, w2)"
    w1 = np.eye(8, dtype=np.float32)[:, :, None]
    model = build("(float[N,8,T] x) => (float[N,8,T] y)", body, w1=w1, w2=(8, 8, 1))
    data = normal(100, 8, 10)
    data[:, 0] = -np.abs(data[:, 0])
    assert relative_error(model, Run(model, data).exported(), {"x": normal(20, 8, 10, seed=1)}) < 0.05


def test_a_grid_that_stands_in_for_a_clip_ends_at_its_bounds():
    body = "h = Conv(x, w1) r = Clip(h, low, high) y = Conv(r, w2)"
    model = build("(float[N,8,T] x) => (float[N,8,T] y)", body, w1=(16, 8, 1), w2=(8, 16, 1), low=-0.25, high=0.5)
    written = Run(model, normal(100, 8, 10)).exported()
    assert "Clip" not in kernels(written)
    assert relative_error(model, written, {"x": normal(20, 8, 10, seed=1)}) < 0.05


def test_a_weight_that_convs_of_unlike_groups_share():
    body = "h = Conv(x, w) y = Conv<group=4>(h, w)"
    model = build("(float[N,4,T] x) => (float[N,16,T] y)", body, w=(16, 4, 1))
    assert relative_error(model, Run(model, normal(100, 4, 10)).exported(), {"x": normal(20, 4, 10, seed=1)}) < 0.05


def test_a_stream_that_starts_in_float_is_not_transposed_for_every_block(tmp_path):
    blocks = " ".join(f"c{at} = Conv{PADS}(s{at}, w{at}) s{at + 1} = Add(c{at}, s{at})" for at in range(4))
    weights = {f"w{at}": (4, 4, 3, 3) for at in range(5)}
    model = build("(float[N,4,8,8] x) => (float[N,4,6,6] y)", f"s0 = Tanh(x) {blocks} y = Conv(s4, w4)", **weights)
    written = Run(model, IMAGES).exported()
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.optimized_model_filepath = str(tmp_path / "model.onnx")
    ort.InferenceSession(written.SerializeToString(), options)
    assert [node.op_type for node in onnx.load(tmp_path / "model.onnx").graph.node].count("Transpose") == 2
    assert relative_error(model, written, {"x": IMAGES}) < 0.08
    assert run(written, {"x": IMAGES[:0]})[0].shape == (0, 4, 6, 6)
