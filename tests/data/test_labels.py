"""Labels in the forms that people have them stay with their samples."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from onnx_merge import DataError
from onnx_merge.data.readers import folder
from onnx_merge.data.readers.read import read
from onnx_merge.graph.core.inputs import Input
from onnx_merge.options import DataOptions

FLOAT = np.dtype(np.float32)
ROW = Input("x", FLOAT, (None, 2))
PICTURE = Input("x", FLOAT, (None, 1, 2, 2))
X = np.c_[np.arange(6), np.arange(6) % 4] / 2  # twice the first value is the row's number
NAMES = ["cat", "sea lion", "cat", "dog", "dog", "sea lion"]
CLASSES = [0, 2, 0, 1, 1, 2]


def drawn(data, labels, spec=ROW, model_folder=None, **options):
    return read(DataOptions(data=data, labels=labels, **options), [spec], np.random.default_rng(0), model_folder)


def assert_labels(samples, expected):
    """Check that each sample has the label that `expected` lists for its row of X."""
    rows = (2 * samples.feed()["x"][:, 0]).astype(int)
    np.testing.assert_array_equal(samples.labels, np.array(expected)[rows])
    assert samples.labels.dtype.kind == np.array(expected).dtype.kind


def lines(*columns, separator=","):
    """Return the text of a file with these columns."""
    return "".join(separator.join(map(str, row)) + "\n" for row in zip(*columns))


@pytest.fixture
def saved(tmp_path):
    def save(text, name="labels.csv"):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (np.float32(CLASSES)[:, None], CLASSES),
        (list(map(str, CLASSES)), CLASSES),
        (np.array(NAMES, object), NAMES),
        (np.array(NAMES, "S"), NAMES),
        (["a", "A"] * 3, ["a", "A"] * 3),
        (["none", "mild", "Mild", "mild", "none", "none"], ["none", "mild", "mild", "mild", "none", "none"]),
        ([True, False] * 3, [1, 0] * 3),
        (X, X),
    ],
)
def test_objects(labels, expected):
    assert_labels(drawn(X, labels, samples=4), expected)


def test_numpy_files_and_keys(tmp_path):
    np.save(tmp_path / "y.npy", CLASSES)
    both = tmp_path / "both.npz"
    np.savez(both, pictures=X, Y=CLASSES)
    for data, labels in [(X, tmp_path / "y.npy"), (X, str(both)), (both, "y"), ({"a": X, "b": CLASSES}, "B")]:
        assert_labels(drawn(data, labels), CLASSES)
    with pytest.raises(DataError, match="'pictures', 'Y'; --labels 'z' names no file"):
        drawn(both, "z")
    np.save(tmp_path / "y.npy", np.array(NAMES, object))
    with pytest.raises(DataError, match="never unpickled"):
        drawn(X, tmp_path / "y.npy")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (lines(NAMES), NAMES),
        ("Animals\nspecies\n\n" + lines(NAMES), NAMES),
        (lines("ynynyy"), list("ynynyy")),
        ("Export\n\nprice\n" + lines(X[:, 0]), X[:, 0]),
        ("# a b\n" + lines(*X.T, separator=" "), X),
        (lines(*X.T, separator=";").replace(".", ","), X),
        (",0\n" + lines(range(6), CLASSES), CLASSES),
        ("name,animal\n" + lines("abcdef", NAMES), NAMES),
        ("weight,Label\n" + lines(X[:, 0], NAMES), NAMES),
        ("1,0\n0,1\n" * 3, [[1, 0], [0, 1]] * 3),
    ],
)
def test_text_files(saved, text, expected):
    assert_labels(drawn(X, saved(text)), expected)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (CLASSES[:5], "5 labels, but the data holds 6 samples"),
        ([0, 1, np.nan, 0, 1, 0], "row 3 has NaN"),
        (["a", None, "b", "a", "b", "a"], "row 2 has an empty label"),
        (np.array(["a", "b", np.nan] * 2, object), "row 3 has the label 'nan'"),
        ([[1], [1, 2]], "same shape"),
        (iter(CLASSES), "a number or a name for each sample"),
        ("0\n" + lines(CLASSES), "7 labels.* 6 samples"),
        ("y\n1\n\nNA\n0\n1\n0\n1\n", "line 4 has the label 'NA'"),
        (lines(range(6), [0, 1, "", 1, 0, 1]), "line 3 has an empty label"),
        (lines([f"${at}.5" for at in range(6)]), "line 1: .* not a plain number"),
        ("id\n" + lines(range(6)), "unclear which"),
        ("1,5\n2,25\n" * 3, "may be one number or two"),
        ("1.5\n2.5\n$3\n" * 2, r"line 3: '\$3' is not a plain number"),
    ],
)
def test_bad_labels(saved, labels, message):
    with pytest.raises(DataError, match=message):
        drawn(X, saved(labels) if isinstance(labels, str) else labels)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    order=st.permutations(range(4)),
    separator=st.sampled_from(",;\t|"),
    labels=st.sampled_from([NAMES, CLASSES, list(X[:, 1])]),
    ids=st.sampled_from([range(7, 13), [f"k{at}" for at in range(6)]]),
    header=st.sampled_from(["", "plain", "Animals, by size\n\n"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    limit=st.integers(1, 7),
)
def test_a_label_column_stays_with_its_rows(tmp_path_factory, order, separator, labels, ids, header, newline, limit):
    # The labels and the ids go anywhere, and the two inputs fill the other places in their own order.
    others = {0: ("Kind", labels), 1: ("key", ids)}
    features = iter(zip("ab", X.T))
    columns = []
    for number in order:
        name, cells = others[number] if number in others else next(features)
        columns.append([name, *cells] if header else cells)
    text = lines(*columns, separator=separator)
    path = tmp_path_factory.mktemp("table") / "x.csv"
    path.write_text(header.replace("plain", "") + text + "\n", "utf-8-sig", newline=newline)
    samples = drawn(path, "KIND" if header else str(order.index(0) + 1), samples=limit)
    assert_labels(samples, labels)
    assert (len(samples), samples.found) == (min(limit, 6), 6)


@pytest.mark.parametrize("header", ["user_id,a,b,y", "ID,shop_id,b,Target", "n,0,1,class"])
def test_plain_ids_and_labels_are_left_out(saved, header):
    samples = drawn(saved(f"{header}\n" + lines(range(6), *X.T, CLASSES)), None)
    np.testing.assert_array_equal(samples.feed()["x"], X[samples.numbers])
    assert sorted(note.split(" (")[1] for note in samples.skipped) == ["a header)", "a label)", "an id)"]


@pytest.mark.parametrize(
    ("text", "labels", "message"),
    [
        ("x,y,z\n" + lines(*X.T, CLASSES), None, "3 columns, but the model takes 2.*--labels.* 'x', 'y', 'z'"),
        (lines([f"${at}" for at in range(6)], *X.T), None, "3 columns, but the model takes 2"),
        ("a,b,c\n" + lines(*X.T, NAMES), "d", "no file and no column; the columns are 'a', 'b', 'c'"),
        (lines(*X.T, NAMES), "d", "no header, so give a number"),
        ("a,b,c\n" + lines(*X.T, [0, 1, "", 1, 0, 1]), "c", "line 4 has an empty label"),
        ("a,b,c\n" + lines(*X.T, [""] * 6), "c", "line 2 has an empty label"),
        ("a,b\n" + lines(*X.T), "b", "1 columns beside the labels"),
    ],
)
def test_tables_that_are_unclear(saved, text, labels, message):
    with pytest.raises(DataError, match=message):
        drawn(saved(text), labels)


def test_a_stray_row_takes_its_label_along():
    x = np.c_[np.arange(300) / 2, np.linspace(0, 1, 300)]
    x[7, 1] = -9999
    samples = drawn(x, np.arange(300))
    assert_labels(samples, np.arange(300))
    assert len(samples) == 299


def test_a_fixed_batch_has_a_label_for_each_row():
    x = np.arange(22.0).reshape(11, 2)
    spec = Input("x", FLOAT, (4, 2))
    whole = x[:8].reshape(2, 4, 2)
    for data, labels in [(x, x[:, 0]), (x, whole[..., 0]), (whole, x[:8, 0]), (list(whole), x[:8, 0])]:
        samples = drawn(data, labels, spec)
        np.testing.assert_array_equal(samples.labels, samples.stacked()["x"][..., 0])
    with pytest.raises(DataError, match="2 samples in 11 rows"):
        drawn(x, [0, 1], spec)
    assert drawn(whole, [0, 1], spec).labels.shape == (2,)  # the input may have no batch axis at all


def test_a_folder_of_feeds_with_its_labels_inside(tmp_path):
    for name, rows in {"1": X[:3], "10": X[3:4], "2": X[4:]}.items():
        np.save(tmp_path / name, rows)
    np.save(tmp_path / "labels", CLASSES)
    samples = drawn(tmp_path, tmp_path / "labels.npy", samples=1)
    assert_labels(samples, CLASSES)
    assert "'10.npy' comes before '2.npy'" in samples.used[0]


@pytest.fixture
def pictures(tmp_path):
    """Return a folder of images whose grey value is their class number. Class 0 has an empty subfolder."""
    (tmp_path / "photos/val/ant").mkdir(parents=True)
    for name, grey in {"cat/1.png": 1, "cat/deep/2.png": 1, "dog/1.png": 2}.items():
        path = tmp_path / "photos/val" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2), grey).save(path)
    return tmp_path / "photos"


def greys(samples):
    return (255 * samples.feed()["x"][:, 0, 0, 0]).round().astype(int).tolist()


def test_subfolders(pictures):
    for labels in ("folders", pictures):
        samples = drawn(pictures, labels, PICTURE, samples=1)
        assert samples.classes == ["ant", "cat", "dog"]
        assert samples.labels.tolist() == [samples.classes[at] for at in greys(samples)]
    with pytest.raises(DataError, match=r"1\.png' lies in no subfolder"):
        drawn(pictures / "val/dog", "folders", PICTURE)


def test_labels_by_file_name(pictures, saved):
    for text in ("1\n1\n2\n", "dog/1.png 2\n2.png 1\ncat/1.png 1\nx.png 0\n", "y;f\n2;C:\\dog\\1.PNG\n1;2\n1;cat/1\n"):
        samples = drawn(pictures, saved(text), PICTURE)
        assert samples.labels.tolist() == greys(samples)
    for text, message in {"1.png,1\n2.png,1\n": "line 1 may name", "cat/1.png,1\ndog/1.png,2\n": "no row"}.items():
        with pytest.raises(DataError, match=message):
            drawn(pictures, saved(text), PICTURE)


def test_a_config_numbers_the_classes_if_it_knows_them_all(tmp_path, saved):
    path = saved(json.dumps({"id2label": {"0": "CAT", "1": "Dog", "2": "Sea Lion"}}), "config.json")
    samples = drawn(X, NAMES, model_folder=tmp_path)
    assert_labels(samples, CLASSES)
    assert samples.used == [f"'{path}' (the numbers of the classes)"]
    assert drawn(X, [*NAMES[:5], "eel"], model_folder=tmp_path, samples=1).labels.dtype.kind == "U"


def test_the_files_that_may_not_be_overwritten(tmp_path, saved):
    paths = [saved("", name) for name in ("x.csv", "y.csv", "tokenizer.json")]
    assert folder.files(paths[0], str(paths[1]), tmp_path, None, "a column", CLASSES) == paths
