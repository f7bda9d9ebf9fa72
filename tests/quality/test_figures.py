"""The figures of each task, against numpy on the two models' outputs."""

import copy

import numpy as np
import pytest
from helpers import build, change, dense, normal, run

from onnx_merge import compare
from onnx_merge.quality import figures


def with_noise(model, name, size):
    """A copy of a model with noise on one weight, of this `size` in the weight's standard deviations."""
    return change(copy.deepcopy(model), name, np.s_[:], lambda w: w + size * w.std() * normal(*w.shape, seed=9))


def outputs(model, other, feed):
    return [run(x, feed)[0].astype(float) for x in (model, other)]


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def nearest_neighbours(directions):
    return (directions @ directions.T - 2 * np.eye(len(directions))).argmax(1)


def encoder():
    signature = "(int64[N,T] input_ids, int64[N,T] attention_mask) => (float[N,T,32] y)"
    return build(signature, "e = Gather(table, input_ids) y = MatMul(e, w)", table=(50, 16), w=(16, 32))


def test_embeddings_are_pooled_under_the_mask_and_tracked_through_unlike_shapes():
    model = encoder()
    other = with_noise(model, "w", 0.7)
    rng = np.random.default_rng(0)
    feeds = []
    for length in rng.choice([5, 7, 9], 90):
        mask = (np.arange(length) < rng.integers(2, length + 1)).astype(np.int64)
        feeds.append({"input_ids": rng.integers(0, 50, (1, length)), "attention_mask": mask[None]})
    tables = outputs(model, other, {"input_ids": np.arange(50)[None], "attention_mask": np.ones((1, 50), np.int64)})
    tokens = [feed["input_ids"][feed["attention_mask"] > 0] for feed in feeds]
    old, new = (unit(np.stack([table[0, ids].mean(0) for ids in tokens])) for table in tables)
    cosines = (old * new).sum(1)
    report = compare(model, other, data=feeds)
    found = report.figures
    assert (report.task, found.samples) == ("embedding", 90)
    assert [found.cosine, found.cosine_p5] == pytest.approx([cosines.mean(), np.percentile(cosines, 5)], abs=1e-5)
    assert 0 < found.cosine_under == np.mean(cosines < 0.8) < 1
    assert 0 < found.neighbours == np.mean(nearest_neighbours(old) == nearest_neighbours(new)) < 1
    assert [(x.index, x.origin) for x in found.worst] == [(at, f"feed {at}") for at in np.argsort(cosines)[:5]]
    assert f"Mean cosine {cosines.mean():.3f} between old and new embeddings" in str(report)
    assert f"{found.cosine_under:.1%} of the samples are under 0.8" in str(report)
    assert f"{found.neighbours:.1%} of the nearest neighbours stay" in report.to_html()


def test_equal_samples_are_equally_near_and_the_search_is_bounded(monkeypatch):
    monkeypatch.setattr(figures, "MOST_NEIGHBOURS", 20)
    ids = np.tile(np.arange(12).reshape(4, 3), (16, 1))
    data = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    assert compare(encoder(), with_noise(encoder(), "w", 0.1), data=data).figures.neighbours == 1


def test_regression_names_the_worst_files(tmp_path):
    model = dense()
    other = with_noise(model, "w2", 0.2)
    x = normal(70, 5)
    for at, row in enumerate(x):
        np.save(tmp_path / f"{at:02}<b>.npy", row[None])
    old, new = outputs(model, other, {"x": x})
    errors = np.sqrt((np.square(old - new) / old.var(0)).mean(1))
    report = compare(model, other, data=tmp_path, task="regression")
    assert report.figures.r2 == pytest.approx(1 - np.square(errors).mean(), abs=1e-5)
    assert report.figures.error_p99 == pytest.approx(errors.max(), rel=1e-4)
    worst = np.argsort(-errors)[:5]
    assert [(w.index, w.origin) for w in report.figures.worst] == [(i, f"{tmp_path}/{i:02}<b>.npy") for i in worst]
    assert "<b>" not in report.to_html()


def test_the_worst_of_a_classifier_are_its_surest_flips():
    model = build("(float[N,5] x) => (float[N,4] y)", "s = MatMul(x, w) y = Softmax(s)", w=(5, 4))
    other = with_noise(model, "w", 0.5)
    x = normal(200, 5)
    old, new = outputs(model, other, {"x": x})
    lost = old.max(1) - old[range(200), new.argmax(1)]
    found = compare(model, other, data=x).figures
    assert found.agreement == pytest.approx(np.mean(lost == 0))
    assert [(w.index, w.changed) for w in found.worst] == [(at, 1) for at in np.argsort(-lost)[:5]]


def test_a_mask_keeps_confident_cells_outside_its_background():
    constants = {"w": 3 * normal(3, 4, 1, 1), "b": np.array([14, 0, 0], np.float32)}
    model = build("(float[N,4,6,6] x) => (float[N,3,6,6] y)", "s = Conv(x, w, b) y = Softmax<axis=1>(s)", **constants)
    other = with_noise(model, "w", 0.2)
    x = normal(64, 4, 6, 6)
    old, new = outputs(model, other, {"x": x})
    confident = old[:, 1:].max(1) > 0.5
    report = compare(model, other, data=x)
    assert report.task == "segmentation"
    assert report.figures.cells_kept == pytest.approx((old.argmax(1) == new.argmax(1))[confident].mean())
    assert f"{report.figures.cells_kept:.1%} of the original's confident predictions are kept" in str(report)


def test_outputs_that_are_no_numbers_count_as_ruined():
    ids = np.random.default_rng(0).integers(0, 50, (64, 4))
    other = change(encoder(), "w", np.s_[0, 0], np.nan)
    report = compare(encoder(), other, data={"input_ids": ids, "attention_mask": np.ones_like(ids)})
    assert (report.error, report.figures.cosine, report.figures.error_p99) == (np.inf, 0, np.inf)
    assert '"error_p99": "inf"' in report.to_json()
    assert "The outputs are not finite" in str(report)
