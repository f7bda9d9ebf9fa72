"""LSTM, GRU and RNN: planted units, states that keep their width, the refit, and gradients through time."""

import numpy as np
import pytest
from helpers import assert_equivalent, assert_frozen, assert_lossless, build, change, normal, relative_error, weights
from moves import planned

from onnx_merge import compress

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
FORMS = [
    ("LSTM", ""),
    ("LSTM", 'direction="bidirectional"'),
    ("GRU", "linear_before_reset=1"),
    ("GRU", 'direction="reverse"'),
    ("RNN", 'direction="bidirectional"'),
]
READ = "t = Transpose<perm=[0,2,1,3]>(all) a = Reshape(t, flat) y = MatMul(a, out)"


def tagger(op="LSTM", attributes="", more="", before="", width=8, signature="", **extra):
    """x → w1 → Tanh → the op → out → y, sequence first."""
    directions = 2 if "bidirectional" in attributes else 1
    rows = GATES[op] * width
    body = f"""h = MatMul(x, w1) e = Tanh(h) {before}
        all, last = {op}<{f"hidden_size={width},{attributes}".strip(",")}>(e, W, R, B{more}) {READ}"""
    shapes = {"w1": (5, 6), "W": (directions, rows, 6), "R": (directions, rows, width), "B": (directions, 2 * rows)}
    shapes |= {"out": (directions * width, 3), "flat": [0, 0, -1]}
    return build(f"(float[T,N,5] x{signature}) => (float[T,N,3] y)", body, **shapes | extra)


def unread(model, unit, width=8):
    return change(change(model, "out", np.s_[unit::width], 0), "R", np.s_[..., unit], 0)


def silent(model, unit, width=8):
    for name in ("W", "R", "B"):
        change(model, name, np.s_[:, unit::width], 0)
    return model


@pytest.mark.parametrize(("op", "attributes"), FORMS)
def test_unread_and_silent_units_go_and_so_do_dead_inputs(op, attributes):
    model = change(silent(unread(tagger(op, attributes), 1), 4), "w1", np.s_[:, 2], 0)
    result = assert_lossless(model, {"w1": 1, "W": 2}, T=7)
    assert [node.op_type for node in result.graph.node] == [node.op_type for node in model.graph.node]


def test_a_unit_that_only_other_units_read_stays_unless_they_go_too():
    model = change(tagger(), "out", np.s_[[1, 2, 3]], 0)
    assert compress(model).model.graph.node == model.graph.node
    change(model, "R", np.s_[..., 1], lambda r: r[..., 1] * (np.arange(32) % 8 == 2))  # 1 feeds 2, and 2 feeds all
    assert_lossless(model, {})
    assert_lossless(change(model, "R", np.s_[..., 2], lambda r: r[..., 2] * (np.arange(32) % 8 == 1)), {"W": 2})


def test_a_constant_input_goes_into_a_bias_that_was_not_there():
    body = f"h = MatMul(x, w1) e = Sigmoid(h) all = GRU<hidden_size=4>(e, W, R) {READ}"
    shapes = {"w1": (5, 40), "W": (1, 12, 40), "R": (1, 12, 4), "out": (4, 3), "flat": [0, 0, -1]}
    model = build("(float[T,N,5] x) => (float[T,N,3] y)", body, **shapes)
    assert_lossless(change(model, "w1", np.s_[:, :10], 0), {"w1": 10})


def test_a_learned_start_peepholes_and_lengths_follow_the_units():
    before = "n = Shape<start=1, end=2>(x) wide = Concat<axis=0>(one, n, one) start = Expand(learned, wide)"
    model = tagger("LSTM", "", ", lengths, start, start, P", before, learned=(1, 1, 8), one=[1], P=(1, 24))
    model.graph.input.append(build("(int32[N] lengths) => (int32[N] y)", "y = Identity(lengths)").graph.input[0])
    feed = {"x": normal(6, 3, 5), "lengths": np.int32([6, 2, 4])}
    result = compress(silent(unread(model, 1), 4), data=[feed])
    assert [group.width_after for group in result.report.groups[:2]] == [6, 7]  # the silent one starts off zero
    assert_equivalent(model, result.model, feed=feed)


def test_a_state_in_the_interface_keeps_its_width():
    assert_frozen(unread(tagger("GRU", "", ", , state", signature=", float[1,N,8] state"), 1), "W", "'state'")
    model = unread(tagger("GRU"), 1)
    model.graph.output.append(build("(float[1,N,8] x) => (float[1,N,8] last)", "last = Identity(x)").graph.output[0])
    assert_frozen(model, "W", "graph output 'last'")


def test_shared_recurrent_weights_stay_whole():
    assert_frozen(tagger(before="other = LSTM<hidden_size=8>(e, W, R)"), "w1", "shared")


def twinned(op, attributes):
    """Sixteen units that are eight, each twice: only a refit of the recurrent weights finds that out."""
    small = weights(tagger(op, attributes))
    model = tagger(op, attributes, width=16)
    for name, axis in (("W", 1), ("R", 1), ("B", 1), ("out", 0)):
        value = small[name].repeat(2, axis)
        change(model, name, np.s_[:], value.repeat(2, 2) / 2 if name == "R" else value)
    return model


@pytest.mark.parametrize(("op", "attributes"), FORMS)
def test_the_refit_carries_removed_units_over(op, attributes):
    model = twinned(op, attributes)
    data = [{"x": normal(12, 1, 5, seed=n)} for n in range(100)]
    result = compress(model, layer={"W": 0.5}, data=data, task="embedding", effort="quick", max_error=np.inf)
    assert weights(result.model)["R"].shape[2] == 8
    assert relative_error(model, result.model, {"x": normal(9, 20, 5)}) < 0.05


def test_budgets_count_the_recurrent_weights_and_training_helps():
    model = tagger(width=24)
    data = [{"x": normal(8, 1, 5, seed=n)} for n in range(120)]
    plain, trained = (planned(model, data, training, params=0.2, macs=0.2) for training in (0, 3e9))
    assert trained.report.error < plain.report.error < 0.5
