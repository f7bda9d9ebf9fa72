"""A folder in the place of a model's file."""

import onnx
import pytest
from click.testing import CliRunner
from helpers import assert_equivalent, dense, plant

from onnx_merge import ModelError, OutputError, compress, inspect
from onnx_merge.cli import main


@pytest.fixture
def snapshot(tmp_path):
    """As in a Hugging Face cache, every file is a link into `blobs`."""
    blobs = tmp_path / "blobs"
    folder = tmp_path / "snapshots" / "main" / "onnx"
    blobs.mkdir()
    folder.mkdir(parents=True)
    model = plant(dense(), "w1", "b1")
    onnx.save(model, blobs / "model.onnx", save_as_external_data=True, location="model.onnx_data", size_threshold=0)
    for name, blob in (("model.onnx", "aa"), ("model.onnx_data", "bb")):
        (blobs / name).rename(blobs / blob)
        (folder / name).symlink_to(f"../../../blobs/{blob}")
    (folder / "model_int8.onnx").touch()
    return folder.parent


def test_snapshot(snapshot, tmp_path):
    assert CliRunner().invoke(main, [str(snapshot), str(tmp_path / "out.onnx")]).exit_code == 0
    assert_equivalent(plant(dense(), "w1", "b1"), onnx.load(tmp_path / "out.onnx"))


def test_weights_cannot_be_overwritten(snapshot, tmp_path):
    result = compress(snapshot)
    for path in (snapshot / "onnx" / "model.onnx_data", tmp_path / "blobs" / "bb"):
        with pytest.raises(OutputError, match="holds the input's weights"):
            result.save(path)
    arguments = [str(snapshot), "--inspect", "--report", str(tmp_path / "r.json")]
    assert CliRunner().invoke(main, arguments).exit_code == 0


def test_one_model_of_any_name_but_not_several(tmp_path):
    with pytest.raises(ModelError, match=r"holds no \.onnx file"):
        inspect(tmp_path)
    onnx.save(dense(), tmp_path / "encoder.onnx")
    assert inspect(tmp_path).groups
    onnx.save(dense(), tmp_path / "decoder.onnx")
    with pytest.raises(ModelError, match=r"'decoder\.onnx', 'encoder\.onnx'"):
        inspect(tmp_path)
