"""Preparing a net for int8 keeps what it computes, and the key of each weighted node."""

import numpy as np
import pytest
from helpers import assert_equivalent, build, normal
from quantising import kernels

from onnx_merge.graph.core.export import commit_edits, export
from onnx_merge.graph.layers.layer import find_layers
from onnx_merge.graph.units.surgery import narrow
from onnx_merge.io.load import load
from onnx_merge.options import Options
from onnx_merge.passes.quantize.prepare import prepare
from onnx_merge.passes.quantize.summary import layer_names
from onnx_merge.runtime.engine import Engine
from onnx_merge.tracing import analyse


def cnn(opset=17, ir=8, last_conv="c = Conv(s, w3) e = Relu(c)"):
    body = f"""a = Conv(x, w1) n = BatchNormalization(a, gamma, b, b, gamma) r = Relu(n)
        d = Conv<group=8>(r, w2) m = Mul(d, scale) s = Add(m, shift) {last_conv} f = Flatten(e)
        g = Gemm<transB=1, alpha=2.0, beta=0.5>(f, w4, b4) p = Softmax(g) y = MatMul(p, w5)"""
    weights = {"w1": (8, 3, 3, 3), "w2": (8, 1, 3, 3), "w3": (4, 8, 1, 1), "w4": (6, 16), "w5": (6, 2)}
    others = {"gamma": 1 + normal(8) ** 2, "b": (8,), "scale": (8, 1, 1), "shift": (1, 8, 1, 1), "b4": (6,)}
    return build("(float[N,3,6,6] x) => (float[N,2] y)", body, opset, ir, **weights, **others)


def analysed(model):
    return analyse(load(model).net, Engine(), Options())


@pytest.mark.parametrize(
    "model",
    [cnn(), cnn(opset=9, ir=3), cnn(last_conv='e = com.microsoft.FusedConv<activation="Relu">(s, w3)')],
    ids=["plain", "old opset", "fused"],
)
def test_the_layers_of_a_narrowed_net_keep_their_keys_and_their_tables(model):
    analysis = analysed(model)
    structure = analysis.structure
    alive = np.ones(structure.unit_count, bool)
    alive[structure.groups[0].units[:2]] = False
    student = narrow(structure.net, structure, alive)
    written = export(student).whole()

    prepared = prepare(student, analysis.runner, judged=())

    layers = find_layers(prepared.net, prepared.seen)
    assert layers.keys() == structure.layers.keys()
    for key, old in structure.layers.items():
        assert layer_names(commit_edits(student))[key] == old.name
        assert (layers[key].input, layers[key].output) == (old.input, old.output)
        for found, expected in zip(layers[key].read(prepared.net), old.read(student)):
            np.testing.assert_allclose(found, expected, atol=1e-6)
    assert prepared.net.producer["s"] == student.producer["d"]  # the depthwise Conv, with its Mul and Add
    assert {"Gemm", "BatchNormalization", "Mul"}.isdisjoint(node.op for node in prepared.net.nodes.values())
    assert export(student).whole() == written
    result = export(prepared.net).whole()
    assert_equivalent(written, result)


def test_a_judged_value_is_not_folded_away():
    analysis = analysed(cnn())
    net = analysis.structure.net
    prepared = prepare(net, analysis.runner, judged={"m"})
    assert prepared.net.producer["m"] == net.producer["d"]
    assert prepared.net.source("s").op == "Add"


def test_a_recurrent_op_is_whole_again_and_the_layers_around_it_keep_their_keys():
    body = "h = MatMul(x, w1) e = Tanh(h) all = GRU<hidden_size=4>(e, W, R, B) y = MatMul(all, w2)"
    shapes = {"w1": (5, 6), "W": (1, 12, 6), "R": (1, 12, 4), "B": (1, 24), "w2": (4, 3)}
    model = build("(float[T,N,5] x) => (float[T,1,N,3] y)", body, **shapes)
    analysis = analysed(model)
    net = analysis.structure.net
    prepared = prepare(net, analysis.runner, judged=())
    assert prepared.net.producer == {name: net.producer[name] for name in ("h", "e", "all", "y")}
    assert layer_names(prepared.net) == {net.producer["h"]: "w1", net.producer["all"]: "W", net.producer["y"]: "w2"}
    assert_equivalent(model, export(prepared.net).whole())


def test_a_constant_output_survives_the_upgrade_of_an_old_opset():
    signature = "(float[N,5] x) => (float[N,3] y, float[4] anchors)"
    model = build(signature, "y = MatMul(x, w) anchors = Neg(a)", opset=11, w=(5, 3), a=(4,))
    analysis = analysed(model)
    prepared = prepare(analysis.structure.net, analysis.runner, judged=())
    assert_equivalent(model, export(prepared.net).whole())


@pytest.mark.parametrize("operands", ["gamma", "gamma, beta", 'gamma, "", bias', "gamma, beta, bias"])
def test_a_skip_norm_becomes_its_faster_parts(operands):
    body = f"""h = MatMul(x, w)
        n, "", "", total = com.microsoft.SkipLayerNormalization<epsilon=0.1>(h, x, {operands}) y = Mul(n, total)"""
    model = build("(float[N,T,8] x) => (float[N,T,8] y)", body, w=(8, 8), gamma=(8,), beta=(8,), bias=(8,))
    analysis = analysed(model)
    result = export(prepare(analysis.structure.net, analysis.runner, judged=()).net).whole()
    assert kernels(result)["LayerNormalization"] == 1
    assert_equivalent(model, result)
