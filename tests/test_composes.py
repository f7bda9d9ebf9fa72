"""The output as the input of other tools, and of this one."""

import onnx
import pytest
from helpers import SAMPLES
from onnxruntime import quantization

from onnx_merge import TargetError, compress

SHAPES = {"digits_sigmoid": (64,), "digits_cnn": (1, 8, 8)}


class Reader(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.feeds = iter([{"pixels": x[:200]}])

    def get_next(self):
        return next(self.feeds, None)


@pytest.fixture(scope="module", params=SHAPES)
def merged(request, tmp_path_factory, digits):
    path = tmp_path_factory.mktemp("merged") / "merged.onnx"
    compress(SAMPLES / f"{request.param}.onnx", retention=0.5, data=digits).save(path)
    return path, SHAPES[request.param]


def test_dynamic_quantisation(merged, tmp_path, accuracy):
    quantization.quantize_dynamic(merged[0], tmp_path / "q.onnx", weight_type=quantization.QuantType.QUInt8)
    assert any("Integer" in node.op_type for node in onnx.load(tmp_path / "q.onnx").graph.node)
    assert accuracy(tmp_path / "q.onnx", merged[1]) >= accuracy(*merged) - 0.01


def test_static_quantisation_and_the_wrong_order(merged, tmp_path, accuracy, digits):
    quantization.quantize_static(merged[0], tmp_path / "q.onnx", Reader(digits.reshape(-1, *merged[1])))
    assert accuracy(tmp_path / "q.onnx", merged[1]) >= accuracy(*merged) - 0.01
    with pytest.raises(TargetError, match="merge first and quantise after"):
        compress(tmp_path / "q.onnx", retention=0.5)


def test_a_second_merge(merged, accuracy, digits):
    result = compress(merged[0], retention=0.75, data=Reader(digits.reshape(-1, *merged[1])))
    assert result.report.after.macs < 0.8 * result.report.before.macs
    assert accuracy(result.model, merged[1]) >= accuracy(*merged) - 0.02
