"""Several moves under one planner."""

import numpy as np
import onnx
import pytest
from helpers import build, change, normal, relative_error, run, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from moves import brief, done, low_rank, ops, planned
from onnxruntime import quantization
from transformer import encoder

from onnx_merge import TargetError, UsageError, compress, inspect
from onnx_merge.options import MOVES
from onnx_merge.passes.tokens import Tokens
from onnx_merge.settings import SETTINGS

TOKENS, ROWS = normal(40, 32, 16), normal(200, 64)


def chain(layers):
    """Each layer is (kind, width). A block keeps the width that it is given."""
    body, constants, last = "x0 = Identity(x)", {}, 64
    for at, (kind, width) in enumerate(layers):
        constants[f"w{at}"] = low_rank(last, width, rank=6 + at)
        body += f" h{at} = {'MatMul' if kind == 'bare' else 'Gemm'}(x{at}, w{at})"
        if kind == "block":
            constants[f"v{at}"] = 0.01 * normal(width, last)
            body += f" a{at} = Relu(h{at}) z{at} = MatMul(a{at}, v{at}) x{at + 1} = Add(x{at}, z{at})"
        else:
            body, last = f"{body} x{at + 1} = Tanh(h{at})", width
    return build("(float[N,64] x) => (float[N,5] y)", f"{body} y = Gemm(x{len(layers)}, w)", w=(last, 5), **constants)


def vit():
    """The middle block's attention adds next to nothing."""
    return change(encoder(), "wo_1", np.s_[:], lambda w: 1e-4 * w)


def wide_vit():
    """Its first feed-forward part is also worth factorising."""
    model = vit()
    wide = {"w1_0": low_rank(16, 256), "b1_0": normal(256), "w2_0": low_rank(256, 16)}
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in wide):
        tensor.CopyFrom(onnx.numpy_helper.from_array(wide[tensor.name], tensor.name))
    return model


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.sampled_from(["bare", "gemm", "block"]), st.sampled_from([24, 256])), min_size=1, max_size=3),
    st.sets(st.sampled_from(["narrow", "factor", "blocks"]), min_size=1),
    st.sampled_from([("macs",), ("params",), ("macs", "params")]),
    st.floats(0.05, 0.9),
)
def test_budgets_are_ceilings(layers, moves, names, place):
    report = inspect(model := chain(layers), moves=sorted(moves))
    floors = {name: getattr(report.smallest, name) / getattr(report.before, name) for name in names}
    result = planned(model, ROWS, moves=sorted(moves), **{n: min(1, x + place * (1 - x)) for n, x in floors.items()})
    assert {move for move, _ in done(result)} <= moves


@pytest.mark.parametrize(
    "options", [{"macs": 0.4, "moves": "narrow"}, {"retention": 0.5}, {"macs": 0.4, "method": "l2"}], ids=str
)
def test_narrowing_alone_adds_only_biases(options):
    for model, data in ((chain([("bare", 96), ("block", 96)]), ROWS), (encoder(ending="mean"), TOKENS)):
        result = planned(model, data, **options)
        assert not done(result)
        assert set(ops(result.model)) <= {*ops(model), "Add"}


@pytest.mark.parametrize(
    "moves", ["", "prune", "narrow,", [], [1], 3, b"narrow", [["narrow"]], np.eye(2), True], ids=str
)
def test_bad_moves(moves):
    with pytest.raises(UsageError, match="--moves must be some of narrow,factor,tokens,blocks"):
        compress(chain([]), macs=0.5, moves=moves)


def test_a_model_without_layers():
    model = build("(float[N,4] x) => (float[N,4] y)", "y = Relu(x)")
    assert compress(model).report.lossless
    assert compress(model, max_error=0.1).report.lossless
    assert not inspect(model, predict=True).curve
    for target in ({"macs": 0.5}, {"params": 0.5}):
        with pytest.raises(TargetError):
            compress(model, **target)


@pytest.mark.parametrize("moves", ["tokens", "tokens,blocks", "tokens,narrow", "tokens,factor", ",".join(MOVES)])
def test_tokens_merge_beside_other_moves(moves, monkeypatch):
    monkeypatch.setattr(Tokens, "predict", lambda *_: [])  # merging then seems free, so every mixture has some
    monkeypatch.setattr(SETTINGS, "rival_loss", 0)  # and no single move is built beside it
    with brief():
        report = inspect(model := wide_vit(), data=TOKENS, moves=moves)
    macs = report.smallest.macs / report.before.macs * (1.02 if "narrow" not in moves else 4)
    result = planned(model, TOKENS, 2e9, 0.02, macs=macs, moves=moves)
    assert ("tokens", "between blocks") in done(result)
    assert "narrow" in moves or {move for move, _ in done(result)} == set(moves.split(","))
    x = normal(5, 41, 16)
    assert np.isfinite(relative_error(model, result.model, {"x": x}))
    np.testing.assert_allclose(run(result.model, {"x": x[:1]})[0], run(result.model, {"x": x})[0][:1], atol=1e-4)


def test_tokens_stay_where_merging_would_be_slower():
    assert any("more time than it saves" in note for note in inspect(wide_vit(), data=TOKENS).possible)


def test_an_error_as_the_target_and_the_predicted_curve():
    report = planned(vit(), TOKENS, max_error=0.3).report
    assert report.error <= 0.3
    assert report.after.macs < 0.7 * report.before.macs
    with brief():
        curve = inspect(vit(), data=TOKENS, predict=True, effort="quick", threads=1).curve
    assert curve[0].error == 0 < curve[-1].error
    assert curve[-1].macs < 0.3 < curve[0].macs


class Reader(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.feeds = iter([{"x": x}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("move", ["factor", "tokens"])
def test_results_can_be_quantised(move, tmp_path):
    model, x = (vit(), TOKENS) if move == "tokens" else (chain([("gemm", 256), ("bare", 256)]), ROWS)
    planned(model, x, macs=0.55, moves=move).save(path := tmp_path / "small.onnx")
    quantization.quantize_dynamic(path, tmp_path / "dynamic.onnx")
    quantization.quantize_static(path, tmp_path / "static.onnx", Reader(x))
    for name, op in (("dynamic.onnx", "MatMulInteger"), ("static.onnx", "QuantizeLinear")):
        assert op in ops(onnx.load(tmp_path / name))
        assert relative_error(path, tmp_path / name, {"x": x}) < 0.4


def test_without_data_tokens_are_merged_and_no_weight_changes():
    model = encoder(depth=4)
    result = planned(model, None, training=1e10, slack=0.05, macs=0.75, samples=32)
    assert {move for move, _ in done(result)} == {"tokens"}
    before = weights(model)
    after = weights(result.model)
    assert all(np.array_equal(before[name], after[name]) for name in before.keys() & after.keys())
    assert all(group.width_after == group.width for group in result.report.groups)
