"""Calibration data in the forms that people have it."""

import numpy as np
import onnx
import pytest
from helpers import build, conv, dense, normal
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from onnx_merge import DataError, compress
from onnx_merge.data.readers.read import read
from onnx_merge.graph.core.inputs import Input
from onnx_merge.options import DataOptions

FLOAT = np.dtype(np.float32)
ROW = Input("x", FLOAT, (None, 3))
PICTURE = Input("x", FLOAT, (1, 3, 4, 6))
X = np.float32([[1.5, -2, 0.25], [3, 4.75, 1e-3], [0, 1, 2.5], [7, 8, 9.125]])


def loaded(data, *inputs, **options):
    """Return the first input's samples, sorted by their first value."""
    samples = read(DataOptions(data=data, **options), list(inputs), np.random.default_rng(0))
    x = samples.feed()[inputs[0].name]
    return x[np.argsort(x.reshape(len(x), -1)[:, 0])]


def assert_rows(data):
    """Check that `data` is read as the rows of X."""
    np.testing.assert_array_equal(loaded(data, ROW), X[np.argsort(X[:, 0])], strict=True)


class Reader:
    """A calibration reader in the style of onnxruntime's."""

    def __init__(self):
        self.feeds = iter([{"x": X[:1]}, {"x": X[1:]}])

    def get_next(self):
        return next(self.feeds, None)


def reused_buffer():
    """Yield the rows of X in one array that is filled anew each time, as some loaders do."""
    buffer = np.empty((1, 3), np.float32)
    for row in X:
        buffer[:] = row
        yield {"x": buffer}


@pytest.mark.parametrize(
    "data",
    [
        X,
        X.astype(float),
        X.tolist(),
        X[:, None],
        {"x": X, "y": [1]},
        {"other": X},
        list(X),
        [X[:2], X[2:]],
        Reader(),
        reused_buffer(),
    ],
)
def test_python_objects(data):
    assert_rows(data)


def test_files_and_folders(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(X))
    np.savez_compressed(tmp_path / "b.npz", x=X, labels=np.array([None] * 4))
    for at, row in enumerate(X):
        for folder in ("npy", "npz", f"pb/test_data_set_{at}"):
            (tmp_path / folder).mkdir(exist_ok=True, parents=True)
        np.save(tmp_path / f"npy/{at}.npy", row)
        np.savez(tmp_path / f"npz/{at}.npz", x=row[None])
        onnx.save_tensor(onnx.numpy_helper.from_array(row[None]), tmp_path / f"pb/test_data_set_{at}/input_0.pb")
    for name in ("a.npy", "b.npz", "npy", "npz", "pb"):
        assert_rows(tmp_path / name)


def test_a_folder_of_differing_image_sizes(tmp_path):
    for at in range(24):
        np.save(tmp_path / f"{at}.npy", normal(1, 3, 6 + at % 5, 12 - at % 3, seed=at))
    report = compress(conv(sides="H,W"), retention=0.75, data=tmp_path, max_error=np.inf).report
    assert report.inputs.real == 24
    assert 0 < report.error < 0.6


@pytest.mark.parametrize("shape", [(5, 3, 4, 6), (5, 1, 3, 4, 6), (5, 72)])
def test_shapes_with_one_reading(shape):
    x = np.arange(360, dtype=np.uint16)
    np.testing.assert_array_equal(loaded(x.reshape(shape), PICTURE), x.reshape(5, 3, 4, 6))


def test_a_fixed_batch_takes_several_samples_at_once():
    report = compress(dense(batch="4"), retention=0.75, data=normal(203, 5), max_error=np.inf).report
    assert report.inputs.real == 50


@pytest.mark.parametrize(
    ("data", "spec", "message"),
    [
        (np.zeros((5, 4, 6, 3)), PICTURE, "channels-last .* transpose"),
        (np.zeros((5, 3, 4, 6)), Input("x", FLOAT, (None, 4, 6, 3)), "data is channels-first"),
        (np.zeros((5, 4)), ROW, r"shape \[5, 4\] does not fit the input 'x' \[\?, 3\]"),
        (np.zeros((0, 3)), ROW, "no samples"),
        ([], ROW, "no samples"),
        (X * np.nan, ROW, "NaN"),
        (X.astype(float) * 1e300, ROW, "cannot represent"),
        (X, Input("x", np.dtype(np.int64), (None, 3)), "cannot represent"),
        (X.astype(complex), ROW, "complex"),
        ({"a": X, "b": X}, ROW, "holds 'a', 'b', but the model needs 'x'"),
        ([(X, np.zeros(4))], ROW, "without labels"),
        (object(), ROW, "must be a path"),
    ],
)
def test_data_that_does_not_fit(data, spec, message):
    with pytest.raises(DataError, match=message):
        loaded(data, spec)


def test_inputs_must_hold_equally_many_samples():
    with pytest.raises(DataError, match="different numbers of samples"):
        loaded({"x": X, "z": X[:2]}, ROW, Input("z", FLOAT, (None, 3)))


class Trap:
    """Fails the test if it is unpickled."""

    def __reduce__(self):
        return pytest.fail, ("unpickled",)


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([Trap()]))
    np.savez(tmp_path / "b.npz", x=np.array([Trap()]))
    for name in ("a.npy", "b.npz"):
        with pytest.raises(DataError, match="never unpickled"):
            loaded(tmp_path / name, ROW)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    dialect=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", "|."]),
    header=st.sampled_from([None, ["a", "b c", "d"], ["0", "1", "2"]]),
    title=st.sampled_from(["", "Inputs, as of 2024\n", "# exported\n\n"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    quirks=st.sets(st.sampled_from(["bom", "quotes", "empty rows", "trailing separator"])),
)
def test_a_csv_reads_the_same_however_it_is_saved(tmp_path_factory, dialect, header, title, newline, quirks):
    separator, mark = dialect
    rows = [[str(value).replace(".", mark) for value in row] for row in X]
    rows = [header, *rows] if header else rows
    lines = []
    for row in rows:
        cells = [f'"{cell}"' if "quotes" in quirks or " " in cell else cell for cell in row]
        lines.append(separator.join(cells))
    if "empty rows" in quirks:
        lines[2:2] = ["", separator * 2]
    ending = f"{separator}\n" if "trailing separator" in quirks else "\n"
    text = title + "".join(line + ending for line in lines)
    path = tmp_path_factory.mktemp("csv") / "inputs.CSV"
    path.write_text(text, "utf-8-sig" if "bom" in quirks else "utf-8", newline=newline)
    assert_rows(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no rows"),
        (b"a,b,c\n", "no row of numbers"),
        (b"1,2,3\n4,5\n6,7,8\n9,9,9\n", "line 2 has 2 values"),
        (b"1,2,3\n4,,6\n7,8,9\n", "line 2, column 2"),
        (b"1,n/a,3\n4,5,6\n7,8,9\n", "line 1, column 2: 'n/a'"),
        (b"1,2,3\n#DIV/0!,5,6\n7,8,9\n7,8,9\n", "line 2, column 1"),
        (b"NA,NA,NA\n4,5,6\n7,8,9\n", "line 1, column 1: 'NA'"),
        (b"a,b,c\n1,?,?\n4,5,6\n7,8,9\n7,8,9\n", "line 2, column 2"),
        (b"1,,\n4,5,6\n7,8,9\n", "line 1 has 1 values"),
        (b"1,2,3\n4,nan,6\n", "line 2 holds NaN"),
        (b"1,2,3,0\n4,5,6,1\n", "4 columns, but the model takes 3"),
        (b"1,234;2;3\n4;5;6\n7;8;9\n", "decimals or thousands"),
        ("1,2,3\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_csv_names_the_cause(tmp_path, content, message):
    (tmp_path / "x.csv").write_bytes(content)
    with pytest.raises(DataError, match=message):
        loaded(tmp_path / "x.csv", ROW)


def test_csv_with_an_index_column_and_for_two_inputs(tmp_path):
    (tmp_path / "x.csv").write_text(",a,b,c\n" + "".join(f"{at},{a},{b},{c}\n" for at, (a, b, c) in enumerate(X)))
    assert_rows(tmp_path / "x.csv")
    found = loaded(tmp_path / "x.csv", Input("p", FLOAT, (None, 2)), Input("q", FLOAT, (None, 1)))
    np.testing.assert_array_equal(found, X[np.argsort(X[:, 0]), :2])


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_folder_of_images(tmp_path, channels_last):
    (tmp_path / "cats").mkdir()
    Image.new("RGB", (30, 50), (255, 0, 51)).save(tmp_path / "cats" / "a.PNG")
    Image.new("L", (9, 9), 0).save(tmp_path / "b.bmp")
    (tmp_path / "notes.txt").write_text("no image")
    spec = Input("x", FLOAT, (None, 8, 6, 3) if channels_last else (None, 3, 8, 6))
    x = loaded(tmp_path, spec, image_mean=[0.5], image_std=[0.5, 0.25, 0.1])
    assert x.shape[1:] == spec.dims[1:]
    np.testing.assert_allclose(x[:, 0, 0] if channels_last else x[:, :, 0, 0], [[-1, -2, -5], [1, -2, -3]], atol=1e-6)


def read_in_order(data, *inputs, limit=1000):
    """Return the samples, and their feed in the source's order."""
    samples = read(DataOptions(data=data, samples=limit), list(inputs), np.random.default_rng(0))
    return samples, samples[np.argsort(samples.numbers)].feed()


def test_csv_columns_go_by_name(tmp_path):
    inputs = Input("age", FLOAT, (None, 1)), Input("p", FLOAT, (None, 2))
    path = tmp_path / "x.csv"
    path.write_text("p_1,label,Age,p_0\n1,cat,2,3\n4,dog,5,6\n")
    samples, feed = read_in_order(path, *inputs)
    assert {name: x.tolist() for name, x in feed.items()} == {"age": [[2], [5]], "p": [[3, 1], [6, 4]]}
    assert samples.skipped == ["line 1 (a header)", "1 of the columns (the header names no input there)"]
    path.write_text("u,v,age\n1,2,3\n4,5,6\n")
    with pytest.raises(DataError, match="'age' out of the model's order"):
        read_in_order(path, *inputs)


@pytest.mark.parametrize(("width", "scale"), [(4, 1), (12, 300)])
@pytest.mark.parametrize("header", [True, False])
def test_a_header_of_wavelengths(tmp_path, width, scale, header):
    x = scale * normal(30, width)
    wavelengths = 400 + 2.5 * np.arange(width)
    rows = np.vstack([wavelengths, x]) if header else x
    np.savetxt(tmp_path / "x.csv", rows, delimiter=",")
    samples, feed = read_in_order(tmp_path / "x.csv", Input("x", FLOAT, (None, width)))
    np.testing.assert_array_equal(feed["x"], x)
    assert samples.skipped == (["line 1 (a header)"] if header else [])


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_deep_images_keep_their_greys(tmp_path, channels):
    grey = np.uint8([[0, 51], [102, 255]])
    for name in ("a.pgm", "b.png", "c.tif"):
        Image.fromarray(grey * np.uint16(257)).save(tmp_path / name)
    Image.fromarray(grey / np.float32(255)).save(tmp_path / "d.tiff")
    Image.fromarray(grey).save(tmp_path / "e.png")
    spec = Input("x", FLOAT, (None, channels, 2, 2))
    _, feed = read_in_order(tmp_path, spec)
    x = feed["x"]
    np.testing.assert_allclose(x, np.broadcast_to(x[-1], x.shape), atol=1e-6)
    np.testing.assert_allclose(x[0, 0], grey / 255, atol=1e-6)
    Image.fromarray(np.float32(grey)).save(tmp_path / "d.tiff")
    with pytest.raises(DataError, match=r"d\.tiff.* from 0 to 255"):
        read_in_order(tmp_path, spec)


def test_an_image_folder_with_links_and_labels(tmp_path):
    for name in ("photos/a.jfif", "elsewhere/b.png", "elsewhere/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.new("RGB", (6, 4)).save(tmp_path / name)
    (tmp_path / "photos/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "photos")
    labels = tmp_path / "photos/labels.npy"
    np.save(labels, np.arange(3))
    samples, _ = read_in_order(tmp_path / "photos", PICTURE, limit=2)
    assert (len(samples), samples.found) == (2, 3)
    assert samples.skipped == [f"'{labels}' (not among the folder's images)"]


def test_data_that_the_graph_rejects():
    model = build("(float[N,K] x) => (float[N,2] y)", "y = Gemm(x, w)", w=(5, 2))
    with pytest.raises(DataError, match=r"does not run on the data \('x' \[1, 3\]\)"):
        compress(model, data=X)
