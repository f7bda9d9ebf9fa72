"""Feeds that come one by one are sampled as a whole."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_merge import DataError
from onnx_merge.data.readers import reservoir
from onnx_merge.data.readers.read import read
from onnx_merge.graph.core.inputs import Input
from onnx_merge.options import DataOptions

ROW = Input("x", np.dtype(np.float32), (None, None))


def drawn(data, limit, labels=None, seed=0):
    return read(DataOptions(data=data, labels=labels, samples=limit), [ROW], np.random.default_rng(seed))


def counting(sizes, width=2):
    """Yield feeds of these sizes, whose rows hold their own number."""
    start = 0
    for size in sizes:
        yield np.arange(start, start + size, dtype=np.float32)[:, None].repeat(width, 1)
        start += size


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(1, 12), min_size=1, max_size=12), st.integers(1, 30), st.sampled_from([iter, list]))
def test_labels_stay_with_their_rows(sizes, limit, form):
    samples = drawn(form(counting(sizes)), limit, np.arange(sum(sizes)))
    assert (len(set(samples.numbers)), samples.found) == (min(limit, sum(sizes)), sum(sizes))
    assert samples.feed()["x"][:, 0].tolist() == samples.labels.tolist() == samples.numbers


@pytest.mark.parametrize("sizes", [[1] * 1200, [400] * 3, [1000, *[10] * 20]])
@pytest.mark.parametrize("labels", [None, np.arange(1200) // 300])
def test_sorted_feeds_are_drawn_evenly(sizes, labels):
    quarters = np.bincount(np.array(drawn(counting(sizes), 200, labels).numbers) // 300, minlength=4)
    assert abs(quarters - 50).max() < 20


def test_a_folder_with_a_file_for_each_class_is_drawn_evenly(tmp_path):
    for at, feed in enumerate(counting([300] * 4)):
        np.save(tmp_path / f"{at}.npy", feed)
    assert set(drawn(tmp_path, 100).feed()["x"][:, 0] // 300) == {0, 1, 2, 3}


def test_memory_does_not_grow_with_the_length():
    tracemalloc.start()
    drawn(counting([10] * 300, width=4000), 20)  # 48 MB in all
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 5e6


@pytest.mark.parametrize(("bound", "value"), [("MAX_FEEDS", 100), ("MAX_SAMPLES", 500), ("MAX_BYTES", 4000)])
def test_an_endless_iterator_ends(monkeypatch, bound, value):
    monkeypatch.setattr(reservoir, bound, value)
    samples = drawn(counting(itertools.repeat(5)), 50)
    assert (len(samples), samples.found) == (50, 500)
    assert "after the first 500 samples" in samples.skipped[0]
    assert len(drawn(counting(itertools.repeat(5)), 600)) == 600


def test_an_endless_iterator_is_read_as_far_as_its_labels():
    samples = drawn(counting(itertools.repeat(7)), 50, np.arange(200))
    assert samples.feed()["x"][:, 0].tolist() == samples.labels.tolist()
    assert samples.labels.max() > 150


@pytest.mark.parametrize(
    ("sizes", "labels", "message"),
    [
        ([5] * 4, 30, "30 labels, but the data holds 20 samples"),
        ([5] * 4, 19, "19 labels, but the data holds 20 samples"),
        (itertools.repeat(5), 8, "8 labels, but the data holds at least"),
    ],
)
def test_labels_must_be_as_many(sizes, labels, message):
    with pytest.raises(DataError, match=message):
        drawn(counting(sizes), 10, np.arange(labels))
