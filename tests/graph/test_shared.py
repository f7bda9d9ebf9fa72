"""One weight, one edit, fitted on all its uses."""

import numpy as np
import pytest
from helpers import (
    assert_equivalent,
    assert_frozen,
    assert_lossless,
    build,
    change,
    normal,
    plant,
    relative_error,
    removed,
    weights,
)

from onnx_merge import compress, inspect
from onnx_merge.errors import TargetError
from onnx_merge.graph.core.export import export
from onnx_merge.graph.core.inputs import describe
from onnx_merge.graph.units.groups import Structure
from onnx_merge.io.load import load
from onnx_merge.recovery.weights import Weights
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.gradient import Backward
from onnx_merge.runtime.probe import observe
from onnx_merge.runtime.samples import Batch
from onnx_merge.settings import SETTINGS

PAIRS = {"x": normal(300, 5), "u": normal(300, 5, seed=1) + 1}
NORMS = {
    f"{name}{n}": np.abs(normal(8, seed=seed + 10 * n)) + 0.5
    for seed, name in enumerate(("gamma", "beta", "mean", "variance"))
    for n in (1, 2)
}


def lossy(model, data, **options):
    """Without distillation."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SETTINGS, "least_steps", np.inf)
        return compress(model, data=data, effort="quick", threads=1, max_error=np.inf, **{"samples": 300} | options)


def matrices(model):
    return sorted(w.shape for w in weights(model).values() if w.ndim > 1)


def twins(second="k = Gemm(u, w1, b1) b = Tanh(k) z = Gemm(b, w2, b2)", outputs="", **extra):
    signature = f"(float[N,5] x, float[N,5] u) => (float[N,3] y, float[N,3] z{outputs})"
    shapes = {"w1": (5, 8), "b1": (8,), "w2": (8, 3), "b2": (3,)}
    model = build(signature, f"h = Gemm(x, w1, b1) a = Tanh(h) y = Gemm(a, w2, b2) {second}", **shapes | extra)
    return plant(model, "w1", "b1", axis=1)


@pytest.mark.parametrize(
    "second",
    [
        "k = Gemm(u, w1, b1) b = Tanh(k) z = Gemm(b, w2, b2)",
        "v = Identity(w1) c = Identity(b1) d = Identity(b2) k = Gemm(u, v, c) b = Tanh(k) z = Gemm(b, w2, d)",
        "v = Transpose(w1) k = Gemm<transB=1>(u, v, b1) b = Tanh(k) z = Gemm(b, w2, b2)",
        'g = Einsum<equation="ni,io->no">(u, w1) k = Add(g, b1) b = Tanh(k) z = Gemm(b, w2, b2)',
        "v = Cast<to=1>(w2) k = Gemm(u, w1, b1) b = Relu(k) z = Gemm<alpha=2.0>(b, v)",
    ],
)
def test_dead_units_go_from_every_use(second):
    result = assert_lossless(twins(second), {"w1": 2})
    assert matrices(result) == [(5, 6), (6, 3)]
    assert sum(w.shape == (6,) for w in weights(result).values()) == 1


def test_a_weight_that_is_widened_for_each_use():
    body = " ".join(
        f"p{n} = Cast<to=1>(w1) q{n} = Cast<to=1>(w2) h{n} = MatMul(v{n}, p{n}) a{n} = Relu(h{n}) "
        f"v{n + 1} = MatMul(a{n}, q{n})"
        for n in range(2)
    )
    model = build("(float[N,5] v0) => (float[N,5] v2)", body, dtype=np.float16, w1=(5, 8), w2=(8, 5))
    result = assert_lossless(change(model, "w2", 3, 0), {"p0": 1})
    assert [w.dtype for w in weights(result).values()] == [np.float16] * 2


def test_a_unit_stays_unless_it_is_dead_in_all_uses():
    """With a bias of its own, the second use has no duplicate, and another constant."""
    assert_lossless(twins("k = Gemm(u, w1, c1) b = Tanh(k) z = Gemm(b, w2, c2)", c1=(8,), c2=(3,)), {"w1": 1})
    assert_lossless(twins("k = Gemm(u, w1, c1) b = Tanh(k) z = Gemm(b, w2, b2)", c1=(8,)), {})


def test_a_use_whose_output_is_a_graph_output():
    model = twins(outputs=", float[N,8] b")
    assert assert_frozen(model, "w1", "graph output 'b'").model.ByteSize() <= model.ByteSize()


def test_a_use_that_reads_a_graph_input():
    body = "h = Gemm(x, w1, b1) a = Relu(h) y = Gemm(a, w2) z = Gemm(u, w2)"
    model = build("(float[N,5] x, float[N,8] u) => (float[N,3] y, float[N,3] z)", body, w1=(5, 8), b1=(8,), w2=(8, 3))
    assert_frozen(plant(model, "w1", "b1", axis=1), "w1", "whose input is fixed")


def detector():
    """One head on two levels, each with its own normalisation."""
    body = "p1 = Identity(x) p2 = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) " + " ".join(
        f"""h{n} = Conv<pads=[1,1,1,1]>(p{n}, w1, b1) a{n} = Relu(h{n}) k{n} = Conv(a{n}, w2)
        y{n} = BatchNormalization(k{n}, gamma{n}, beta{n}, mean{n}, variance{n})"""
        for n in (1, 2)
    )
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 8, 1, 1)} | NORMS
    model = build("(float[N,3,4,4] x) => (float[N,8,4,4] y1, float[N,8,2,2] y2)", body, **shapes)
    return change(change(plant(model, "w1", "b1"), "gamma1", 0, 0), "gamma2", 1, -2)


def test_convs_with_separate_norms_fold_exactly():
    assert matrices(assert_lossless(detector(), {"w1": 2})) == [(6, 3, 3, 3), (8, 6, 1, 1)]


def test_convs_with_separate_norms_are_refitted_together():
    model = change(detector(), "w1", 2, lambda w: w[1] + 1e-3 * normal(3, 3, 3))
    x = normal(300, 3, 4, 4)
    result = lossy(model, x, retention=0.75)
    assert matrices(result.model) == [(6, 3, 3, 3), (8, 6, 1, 1)]
    assert_equivalent(model, result.model, 0.02, {"x": x})


def test_convs_with_separate_norms_get_one_pair_of_factors():
    body = " ".join(
        f"h{n} = Conv<pads=[1,1,1,1]>(x{n}, w) y{n} = BatchNormalization(h{n}, gamma{n}, beta{n}, mean{n}, variance{n})"
        for n in (1, 2)
    )
    w = np.einsum("orx,riy->oiyx", normal(32, 4, 3), normal(4, 32, 3)) / 30
    signature = "(float[N,32,16,16] x1, float[N,32,16,16] x2) => (float[N,32,16,16] y1, float[N,32,16,16] y2)"
    model = build(signature, body, w=w, **{name: np.tile(x, 4) for name, x in NORMS.items()})
    feed = {f"x{n}": normal(24, 32, 16, 16, seed=n) for n in (1, 2)}
    result = lossy(model, feed, params=0.5, samples=24)
    assert matrices(result.model) == [(16, 32, 3, 1), (32, 16, 1, 3)]
    assert_equivalent(model, result.model, 0.02, feed)


def autoencoder():
    body = "h = Gemm(x, w, b1) a = Tanh(h) v = Transpose(w) y = Gemm(a, v, b2)"
    return plant(build("(float[N,5] x) => (float[N,5] y)", body, w=(5, 8), b1=(8,), b2=(5,)), "w", "b1", axis=1)


def test_a_tied_decoder_folds_no_duplicate():
    """Adding two of its columns would change the unit that they read."""
    assert matrices(assert_lossless(autoencoder(), {"w": 1})) == [(5, 7)]
    assert matrices(lossy(autoencoder(), PAIRS["x"], retention=0.5).model) == [(5, 4)]


def test_the_gradient_of_a_shared_weight_is_the_sum_over_its_uses():
    model = autoencoder()
    net = load(model).net
    feed = {"x": normal(4, 5)}
    structure = Structure(net, observe(Engine(), net, describe(net.inputs, {}, {}), feed)[0])
    trained = Weights(Engine(), net, list(structure.layers.values()), [Batch.of(feed)], structure.ties)
    (name,) = [name for name, view in trained.views.items() if view.ndim == 2]
    seed = normal(4, 5, seed=1)
    found = Backward(Engine(), trained.net, ["y"], [name]).run(feed | trained.views | {"y/seed": seed})[0][name]
    w = weights(model)["w"]
    b = weights(model)["b1"]
    a = np.tanh(feed["x"] @ w + b)
    np.testing.assert_allclose(found, seed.T @ a + feed["x"].T @ (seed @ w * (1 - a**2)), atol=1e-4)
    trained.vector *= 2
    assert matrices(export(trained.result()).whole()) == [(5, 8)]


def repeated(w1=(64, 64)):
    body = " ".join(
        f"g{n} = MatMul(v{n}, w1) h{n} = Add(g{n}, b1) a{n} = Relu(h{n}) d{n} = MatMul(a{n}, w2) "
        f"e{n} = Add(d{n}, b2) v{n + 1} = Add(v{n}, e{n})"
        for n in range(3)
    )
    return build("(float[N,16,64] v0) => (float[N,16,64] v3)", body, w1=w1, b1=(64,), w2=(64, 64), b2=(64,))


def test_a_repeated_block_is_refitted_on_all_its_uses():
    model = change(repeated(), "w1", np.s_[:, 32:], lambda w: w[:, :32] + 1e-3 * normal(64, 32))
    change(model, "b1", np.s_[32:], lambda b: b[:32])
    x = normal(100, 16, 64)
    result = lossy(model, x, retention=0.5)
    assert result.report.after.params == 2 * 64 * 32 + 32 + 64
    assert relative_error(model, result.model, {"v0": x}) < 0.05


def test_a_repeated_block_gets_one_pair_of_factors():
    model = repeated(normal(64, 4) @ normal(4, 64) / 16)
    x = normal(100, 16, 64)
    result = lossy(model, x, params=0.67, moves="factor")
    assert matrices(result.model) == [(8, 64), (64, 8), (64, 64)]
    assert relative_error(model, result.model, {"v0": x}) < 0.05


def test_removing_one_use_saves_no_parameters():
    with pytest.raises(TargetError, match="out of reach"):
        compress(repeated(), params=0.9, macs=0.9, moves="blocks")


def test_heads_go_from_every_use():
    body = " ".join(
        " ".join(
            f"{p}{n} = MatMul(x{n}, w{p}) {p}r{n} = Reshape({p}{n}, apart) {p}t{n} = Transpose<perm={perm}>({p}r{n})"
            for p, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
        )
        + f""" s{n} = MatMul(qt{n}, kt{n}) p{n} = Softmax(s{n}) c{n} = MatMul(p{n}, vt{n})
        t{n} = Transpose<perm=[0,2,1,3]>(c{n}) m{n} = Reshape(t{n}, joined) x{n + 1} = MatMul(m{n}, wo)"""
        for n in range(2)
    )
    shapes = dict.fromkeys(("wq", "wk", "wv", "wo"), (8, 8)) | {"apart": [0, 0, 4, 2], "joined": [0, 0, 8]}
    model = change(build("(float[N,T,8] x0) => (float[N,T,8] x2)", body, **shapes), "wo", np.s_[2:4], 0)
    assert matrices(assert_lossless(model, {"wq": 1})) == [(6, 8), (8, 6), (8, 6), (8, 6)]


def test_the_sum_of_two_uses_is_no_residual_stream():
    body = "h = Gemm(x, w1) k = Gemm(u, w1) s = Add(h, k) a = Relu(s) y = Gemm(a, w2)"
    (group, _) = inspect(build("(float[N,5] x, float[N,5] u) => (float[N,3] y)", body, w1=(5, 8), w2=(8, 3))).groups
    assert not group.residual


def test_a_budget_counts_a_shared_weight_once():
    report = lossy(twins(), PAIRS, params=0.6).report
    assert report.after.params == 4 * (5 + 1 + 3) + 3


def test_the_papers_methods():
    assert removed(lossy(twins(), PAIRS, retention=0.5, method="l2").report) == {"w1": 4}
    assert "of a shared weight" in lossy(twins(), PAIRS, retention=0.5, method="m-av").report.groups[0].left_alone


@pytest.mark.parametrize(
    "scores",
    ["t = Transpose(table) y = MatMul(a, t)", "y = Gemm<transB=1>(a, table, bias)"],
)
def test_a_tied_embedding_is_factorised_once(scores):
    body = f"e = Gather(table, ids) again = Identity(table) f = Gather(again, more) s = Add(e, f) a = Tanh(s) {scores}"
    table = normal(200, 6) @ normal(6, 32) / 6
    model = build("(int64[N] ids, int64[N] more) => (float[N,200] y)", body, table=table, bias=(200,))
    ids = np.random.default_rng(0).integers(0, 20, (2, 300))
    result = lossy(model, {"ids": ids[0], "more": ids[1]}, params=0.4)
    assert matrices(result.model) == [(8, 32), (32, 8), (200, 8)]
    assert relative_error(model, result.model, {"ids": np.arange(-200, 200), "more": np.arange(400) // 2}) < 0.05
