"""Labels go by id where the data has ids too."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_merge import DataError
from onnx_merge.data.readers.read import read
from onnx_merge.graph.core.inputs import Input
from onnx_merge.options import DataOptions

ROW = Input("x", np.dtype(np.float32), (None, 2))


def labels_in_order(data, labels):
    """Return the label that each sample gets, in the data's order."""
    samples = read(DataOptions(data=data, labels=labels), [ROW], np.random.default_rng(0))
    return samples.labels[np.argsort(samples.numbers)].tolist()


def paired(folder, header, keys, labels):
    """Return the labels of a table with the ids `keys` before its inputs. `labels` is the text of their file."""
    rows = [f"{key},{at}.5,{at % 2}.25" for at, key in enumerate(keys)]
    (folder / "x.csv").write_text("\n".join([f"{header},x0,x1", *rows]))
    (folder / "y.csv").write_text(labels)
    return labels_in_order(folder / "x.csv", folder / "y.csv")


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    keys=st.lists(st.integers(0, 999), min_size=4, max_size=8, unique=True),
    spelling=st.sampled_from([("{}", "{}"), ("{:04}", "{}.0"), ("k-{}", "k-{}")]),
    names=st.sampled_from([("id", "ID"), ("user_id", "userId"), ("id", "sample_id"), ("sku", "sku")]),
    label_first=st.booleans(),
    spare=st.integers(0, 1),
    random=st.randoms(),
)
def test_any_order_of_the_labels_gives_the_same(tmp_path_factory, keys, spelling, names, label_first, spare, random):
    data_spelling, label_spelling = spelling
    data_name, label_name = names
    rows = [(label_spelling.format(key), str(key % 3)) for key in keys]
    random.shuffle(rows)
    rows.insert(0, (label_name, "label"))
    if label_first:
        rows = [row[::-1] for row in rows]
    text = "\n".join(",".join(row) for row in rows)
    keys = keys[spare:]  # The labels may have a row that the data lacks.
    found = paired(tmp_path_factory.mktemp("ids"), data_name, map(data_spelling.format, keys), text)
    assert found == [key % 3 for key in keys]


@pytest.mark.parametrize(
    ("header", "keys", "labels", "expected"),
    [
        ("id", [30, 10, 20], "10,1\n20,2\n30,3\n", [3, 1, 2]),
        ("id", [1, 2, 3], "id,price\n3,0.5\n1,1.5\n2,2.5\n", [1.5, 2.5, 0.5]),
        ("", [7, 2, 5], ",y\n2,1\n5,0\n7,0\n", [0, 1, 0]),
        ("", [7, 2, 5], ",y\n0,1\n1,0\n2,0\n", [1, 0, 0]),  # pandas numbered the labels afresh
        ("index,id", ["0,30", "1,10", "2,20"], "index,id,label\n0,10,1\n1,20,2\n2,30,3\n", [3, 1, 2]),
        ("patient_id", [5, 9, 5], "patient_id,label\n9,0\n5,1\n", [1, 0, 1]),
        ("patient_id", [5, 9, 5], "patient_id,label\n5,0\n9,1\n5,2\n", [0, 1, 2]),
        ("shop_id,day_id", ["1,1", "1,2", "2,1"], "day_id,shop_id,label\n1,2,7\n1,1,8\n2,1,9\n", [8, 9, 7]),
    ],
)
def test_kinds_of_id(tmp_path, header, keys, labels, expected):
    assert paired(tmp_path, header, keys, labels) == expected


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("id,label\n10,1\n20,0\n40,1\n", "no row has the id '30'"),
        ("id,label\n10,1\n30,0\n20,1\n30,1\n", "lines 3 and 5 both have the id '30'"),
    ],
)
def test_ids_that_do_not_pair_up(tmp_path, labels, message):
    with pytest.raises(DataError, match=message):
        paired(tmp_path, "id", [30, 10, 20], labels)


def test_ids_among_arrays(tmp_path):
    data = {"x": np.eye(3, 2), "ids": np.array([30, 10, 20])}
    np.savez(tmp_path / "x.npz", **data)
    np.savez(tmp_path / "y.npz", id=[10, 20, 30], labels=[1, 2, 3])
    (tmp_path / "y.csv").write_text("id,label\n10,1\n20,2\n30,3\n")
    assert labels_in_order(data, tmp_path / "y.npz") == [3, 1, 2]
    assert labels_in_order(tmp_path / "x.npz", tmp_path / "y.csv") == [3, 1, 2]


def test_a_long_cell_is_no_id_and_no_label(tmp_path):
    long = "7" * 140_000 + " apples"
    assert paired(tmp_path, "note", [long, "b", "c"], "1\n0\n1\n") == [1, 0, 1]
    with pytest.raises(DataError, match="line 2 has a text of 140,007 characters"):
        paired(tmp_path, "note", "abc", f"cat\n{long}\ndog\n")
