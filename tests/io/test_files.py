"""External data, unusual models, and damaged files."""

import os
import shutil
from contextlib import suppress

import numpy as np
import onnx
import pytest
from helpers import SAMPLES, assert_equivalent, assert_lossless, build, change, dense, normal, plant
from onnx import TensorProto, helper, numpy_helper

from onnx_merge import ModelError, OnnxMergeError, OutputError, compress
from onnx_merge.costs import timer
from onnx_merge.graph.units import groups
from onnx_merge.io import load
from onnx_merge.settings import SETTINGS


@pytest.fixture
def external(tmp_path, monkeypatch):
    """A model, and the path of a copy with external data.

    It is treated as if it were huge: read lazily, run in segments, and written with external data again.
    """
    monkeypatch.setattr(timer, "EXTERNAL_FROM_BYTES", 0)
    monkeypatch.setattr(SETTINGS, "memory", 2**16)
    body = "h = Gemm<transB=1>(x, w1, b1) a = Relu(h) y = Gemm(a, w2)"

    def model():
        plain = build("(float[N,300] x) => (float[N,20] y)", body, w1=(256, 300), b1=(256,), w2=(256, 20))
        return plant(plain, "w1", "b1")

    onnx.save(model(), tmp_path / "in.onnx", save_as_external_data=True, location="in.onnx.data")
    return model(), tmp_path / "in.onnx"


def test_the_output_has_weights_of_its_own(external, tmp_path):
    model, path = external
    (tmp_path / "out").mkdir()
    compress(path).save(tmp_path / "out" / "m.onnx")
    path.with_name("in.onnx.data").unlink()
    assert sorted(os.listdir(tmp_path / "out")) == ["m.onnx", "m.onnx.data"]
    assert_equivalent(model, onnx.load(tmp_path / "out" / "m.onnx"))


def test_the_input_weights_are_never_overwritten(external):
    model, path = external
    weights = path.with_name("in.onnx.data").read_bytes()
    result = compress(path)
    with pytest.raises(OutputError, match="input's weights"):
        result.save(path.with_name("in.onnx.data"))
    result.save(path)
    assert path.with_name("in.onnx.data").read_bytes() == weights
    assert_equivalent(model, onnx.load(path))


def test_segments_and_spilling_do_not_change_the_result(external, monkeypatch):
    model, path = external
    options = {"retention": 0.5, "data": normal(300, 300), "max_error": np.inf, "method": "m-logit"}
    spilled = compress(path, **options).model
    monkeypatch.undo()
    assert_equivalent(compress(model, **options).model, spilled)


def test_a_failure_between_the_two_renames_restores_the_old_pair(external, tmp_path, monkeypatch):
    _, path = external
    result = compress(path)
    replace = os.replace
    for name in ("out.onnx", "out.onnx.data"):
        (tmp_path / name).write_text("old")

    def failing(source, target):
        if target.name == "out.onnx":
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(OutputError, match="No space"):
        result.save(tmp_path / "out.onnx")
    assert [file.read_text() for file in tmp_path.glob("*out*")] == ["old", "old"]
    assert len(os.listdir(tmp_path)) == 4


@pytest.mark.parametrize("location", ["../in.onnx.data", "{folder}/in.onnx.data", "link.data"])
def test_external_data_outside_the_folder_is_refused(external, tmp_path, location, monkeypatch):
    _, path = external
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    inner = tmp_path / "inner"
    inner.mkdir()
    (inner / "link.data").symlink_to(tmp_path / "in.onnx.data")
    shutil.copy(tmp_path / "in.onnx.data", inner)
    (inner / "m.onnx").write_bytes(model.SerializeToString())
    monkeypatch.chdir(inner)
    with pytest.raises(ModelError, match="outside the model's folder"):
        compress("m.onnx")


def test_missing_and_truncated_external_data(external):
    _, path = external
    data = path.with_name("in.onnx.data")
    with pytest.raises(ModelError, match="pass the model's path"):
        compress(onnx.load(path, load_external_data=False))
    data.write_bytes(data.read_bytes()[:1000])
    with pytest.raises(ModelError, match="cannot read the tensor"):
        compress(path)
    data.unlink()
    with pytest.raises(ModelError, match="is missing"):
        compress(path)


def test_local_functions_are_inlined_where_a_model_is_edited():
    model = plant(dense("r = Relu(h) k = Gemm(r, w3) a = local.Twice(k)", w3=(8, 8)), "w1", "b1")
    model.opset_import.add(domain="local", version=1)
    model.functions.append(
        onnx.parser.parse_function('<domain: "local", opset_import: ["": 18]> Twice (p) => (q) { q = Add(p, p) }')
    )
    assert not assert_lossless(model, {"w1": 2}).functions


def test_sparse_initializers_stay():
    model = plant(dense(), "w1", "b1")
    values = numpy_helper.from_array(np.float32([1]), "spare")
    indices = numpy_helper.from_array(np.int64([2]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [3]))
    assert assert_lossless(model, {"w1": 2}).graph.sparse_initializer == model.graph.sparse_initializer
    model.graph.node[-1].input[2] = "spare"
    assert compress(model).model.graph.sparse_initializer == model.graph.sparse_initializer


def unknown_op():
    model = dense("a = vendor.Mystery(h)")
    model.opset_import.add(domain="vendor", version=1)
    return model


def bfloat16():
    return build("(bfloat16[N,5] x) => (bfloat16[N,5] y)", "y = Relu(x)")


def for_training():
    model = dense()
    model.training_info.add()
    return model


def nested():
    body = "p0 = Identity(x)"
    for depth in range(load.MAX_NESTING + 1):
        other = f"e () => (float[1] q{depth}) {{ q{depth} = Neg(x) }}"
        body = f"p{depth + 1} = If(c)<then_branch = t () => (float[1] p{depth}) {{ {body} }}, else_branch = {other}>"
    return build(f"(float[1] x, bool c) => (float[1] p{load.MAX_NESTING + 1})", body)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (unknown_op, "Mystery"),
        (bfloat16, "bfloat16"),
        (for_training, "training_info"),
        (nested, "deeper than the limit of 16"),
        (lambda: change(dense(), "w2", (0, 0), np.nan), "layer 'w2' hold NaN"),
        (lambda: change(dense(), "b1", 0, np.inf), "layer 'w1' holds NaN"),
        (lambda: dense(opset=6), "opset 6"),
        (lambda: dense(w2=(3, 9)), "not a valid ONNX model|cannot"),
        (lambda: helper.make_tensor("t", TensorProto.FLOAT, [], [1]), "must be a path"),
    ],
)
def test_refusals_name_the_cause(make, message):
    with pytest.raises(ModelError, match=message):
        compress(make())


def test_a_layer_past_the_width_limit_is_left_alone():
    report = compress(dense(width=groups.MAX_WIDTH + 1)).report
    assert "over the limit" in report.groups[0].left_alone


def damaged(content, rng):
    """Overwrite a few bytes, or cut pieces out, near the two ends of a file, where its structure is."""
    data = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        start = int(rng.integers(-200, min(500, len(data))))
        replacement = rng.bytes(1)
        end = start + rng.choice([1, 1, 1, 1, 9])
        data[start : end or None] = replacement
    return bytes(data)


@pytest.mark.parametrize("name", ["digits_sparse.onnx", "digits_cnn.onnx"])
def test_damaged_models_give_our_errors(name, tmp_path):
    rng = np.random.default_rng(0)
    outcomes = set()
    for _ in range(int(os.environ.get("MUTATIONS", 120))):
        (tmp_path / "m.onnx").write_bytes(damaged((SAMPLES / name).read_bytes(), rng))
        try:
            result = compress(tmp_path / "m.onnx")
            onnx.checker.check_model(result.model, full_check=True)
            assert str(result.report)
            assert result.report.to_json()
            outcomes.add("compressed")
        except OnnxMergeError:
            outcomes.add("refused")
    assert outcomes == {"compressed", "refused"}


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".csv"])
def test_damaged_data_gives_our_errors(suffix, tmp_path):
    path = tmp_path / f"x{suffix}"
    writers = {".npy": np.save, ".npz": np.savez_compressed, ".csv": np.savetxt}
    writers[suffix](path, normal(30, 5))
    content = path.read_bytes()
    rng = np.random.default_rng(0)
    model = dense()
    trials = int(os.environ.get("MUTATIONS", 60))
    successes = 0
    for _ in range(trials):
        path.write_bytes(damaged(content, rng))
        with suppress(OnnxMergeError):
            if compress(model, data=path).report.lossless:
                successes += 1
    assert successes < trials
