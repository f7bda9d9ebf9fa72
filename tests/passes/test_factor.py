"""Factorised layers and embedding tables."""

import numpy as np
import pytest
from helpers import assert_equivalent, build, normal, relative_error, weights
from moves import brief, done, low_rank, ops, planned

from onnx_merge import TargetError, compress, inspect
from onnx_merge.graph.core.export import export
from onnx_merge.graph.core.inputs import describe
from onnx_merge.graph.layers.splitting import split
from onnx_merge.graph.units.groups import Structure
from onnx_merge.io.load import load
from onnx_merge.methods import lowrank
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.probe import observe

W = low_rank(192, 256)
NORM = {"g": (96,), "b": (96,), "m": (96,), "v": np.full(96, 0.5, np.float32)}


def dense(body, lead=(), dtype=np.float32, **extra):
    kind, dims = "float16" if dtype == np.float16 else "float", "N," + "T," * len(lead)
    model = build(
        f"({kind}[{dims}192] x) => ({kind}[{dims}256] y)", body, dtype=dtype, **{"w": W.astype(dtype)} | extra
    )
    return model, normal(160 if lead else 800, *lead, 192).astype(dtype)


def conv(attributes, size, body="y = Conv<@>(x, w, b)", **extra):
    sides, free = ",".join("HWD"[: len(size)]), ",?" * len(size)
    constants = {"w": low_rank(96, 32, *size), "b": (96,)} | extra
    channels = constants["w"].shape[1]
    model = build(
        f"(float[N,{channels},{sides}] x) => (float[N,96{free}] y)", body.replace("@", attributes), **constants
    )
    return model, normal(24, channels, *[(240,), (20, 23), (7, 8, 6)][len(size) - 1])  # large enough to gain time


CASES = {
    "gemm": lambda: dense("y = Gemm<alpha=0.5, beta=2.0, transB=1>(x, w, b)", w=W.T.copy(), b=(256,)),
    "gemm without bias": lambda: dense("y = Gemm(x, w)"),
    "fused gemm": lambda: dense('y = com.microsoft.FusedGemm<activation="Relu">(x, w, b)', b=(256,)),
    "matmul": lambda: dense("y = MatMul(x, w)", (5,), opset=23, ir=11),
    "matmul and add": lambda: dense("h = MatMul(x, w) y = Add(b, h)", (5,), b=(256,), opset=13),
    "half": lambda: dense("y = Gemm(x, w, b)", dtype=np.float16, b=(256,)),
    "cast": lambda: dense("c = Cast<to=1>(w) y = Gemm(x, c, b)", w=W.astype(np.float16), b=(256,)),
    "old gemm": lambda: dense("y = Gemm(x, w, b)", b=(256,), opset=7, ir=3),
    "old matmul": lambda: dense("y = MatMul(x, w)", opset=7, ir=3),
    "1-d": lambda: conv("strides=[2], dilations=[2], pads=[3,1]", (5,)),
    "2-d": lambda: conv("strides=[2,1], dilations=[1,2], pads=[0,2,1,1], kernel_shape=[3,3]", (3, 3)),
    "upper": lambda: conv('auto_pad="SAME_UPPER", strides=[2,2]', (3, 3)),
    "lower": lambda: conv('auto_pad="SAME_LOWER", strides=[1,2]', (3, 2)),
    "valid": lambda: conv('auto_pad="VALID"', (3, 3), opset=7, ir=3),
    "1xk": lambda: conv("pads=[1,2,0,2], strides=[2,1]", (1, 5)),
    "patches": lambda: conv("strides=[2,2]", (2, 2)),
    "3-d": lambda: conv("pads=[1,0,1,0,1,1], strides=[1,2,1]", (2, 2, 2)),
    "norm": lambda: conv("pads=[1,1,1,1]", (3, 3), "h = Conv<@>(x, w) y = BatchNormalization(h, g, b, m, v)", **NORM),
    "fused conv": lambda: conv('activation="Relu", pads=[1,1,1,1]', (3, 3), "y = com.microsoft.FusedConv<@>(x, w, b)"),
}
SPATIAL = ("2-d", "upper", "lower", "valid", "patches", "norm", "fused conv")


@pytest.mark.parametrize(("case", "spatial"), [(c, False) for c in CASES] + [(c, True) for c in SPATIAL])
def test_a_split_at_full_rank_is_exact(case, spatial):
    model, x = CASES[case]()
    net = load(model).net
    structure = Structure(net, observe(Engine(), net, describe(net.inputs, {}, {}), {"x": x[:1]})[0])
    (layer,), net = structure.layers.values(), net.copy()
    table, across = layer.read(net)[0], layer.kernel.window.size[1] if spatial else 1
    rank = layer.units * across
    first = table.reshape(layer.units, layer.inputs, -1, across).transpose(0, 3, 1, 2).reshape(rank, layer.inputs, -1)
    split(net, structure.weights[layer], first, np.eye(rank).reshape(layer.units, across, rank).transpose(0, 2, 1))
    assert_equivalent(model, export(net).whole(), 2e-3 if case == "half" else 2e-5, {"x": x[:3]})


@pytest.mark.parametrize("case", CASES)
def test_a_layer_of_low_rank_loses_nothing(case):
    model, x = CASES[case]()
    result = planned(model, x, macs=0.5, moves="factor")
    assert [move for move, _ in done(result)] == ["factor"]
    other = (
        normal(7, x.shape[1], *[size + 3 for size in x.shape[2:]]) if "Conv" in str(ops(model)) else x[:7, ..., ::-1]
    )
    assert relative_error(model, result.model, {"x": other}) < 0.02
    if case in ("half", "cast"):
        assert {w.dtype for w in weights(result.model).values() if w.ndim == 2} == {np.dtype(np.float16)}


def test_factors_of_more_than_the_rank_of_the_weight():
    w = low_rank(96, 160, noise=0)
    factors = lowrank.factorise(w, w, normal(500, 160), 24)
    np.testing.assert_allclose(factors.second @ factors.first, w, atol=1e-3)


@pytest.mark.parametrize(
    ("body", "shape", "keep"),
    [
        ("y = Conv<group=2>(x, w)", (64, 32, 3, 3), ()),
        ("y = ConvTranspose(x, w)", (64, 64, 3, 3), ()),
        ("h = Conv(x, w) y = Conv(h, w)", (64, 64, 3, 3), ()),
        ("y = Conv(x, w)", (64, 64, 3, 3), "w"),
    ],
)
def test_layers_that_stay_whole(body, shape, keep):
    model = build("(float[N,64,8,8] x) => (float[N,64,?,?] y)", body, w=shape)
    with pytest.raises(TargetError):
        compress(model, macs=0.7, moves="factor", keep=keep)


def embedding(body="e = Gather(table, ids) y = MatMul(e, w)", width=48):
    constants = {"table": low_rank(300, 48, rank=6)} | ({"w": (48, width)} if ", w)" in body else {})
    return build(f"(int64[N,T] ids) => (float[N,T,{width}] y)", body, **constants)


IDS = np.random.default_rng(0).integers(0, 4, (100, 6))


def test_ids_that_the_data_lacks_go_on_working():
    result = planned(model := embedding(), IDS, params=0.4)
    assert done(result) == [("factor", "table")]
    assert relative_error(model, result.model, {"ids": np.arange(-300, 300).reshape(-1, 5)}) < 0.05


def test_a_table_that_another_op_reads_stays():
    model = embedding("e = Gather(table, ids) m = ReduceMean(table) y = Mul(e, m)")
    assert not inspect(model).possible
    with pytest.raises(TargetError):
        compress(model, params=0.5, data=IDS)


@pytest.mark.parametrize("keep", ["table", "tab*"])
def test_a_table_is_kept_by_its_name(keep):
    with pytest.raises(TargetError):
        compress(embedding(), params=0.5, keep=keep, data=IDS)


def test_a_table_under_an_error_target():
    with brief():
        assert inspect(embedding(), data=IDS, predict=True, effort="quick").curve[-1].params < 0.35
    assert done(planned(embedding(), IDS, max_error=0.05)) == [("factor", "table")]


def test_a_table_alone_is_factorised():
    model = embedding("y = Gather(table, ids)")
    assert compress(model).report.lossless

    assert relative_error(model, planned(model, IDS, params=0.4).model, {"ids": IDS + 9}) < 0.05
