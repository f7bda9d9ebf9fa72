"""The order in which weights are refitted."""

from helpers import build

from onnx_merge.io.load import load
from onnx_merge.options import Options
from onnx_merge.recovery.pooling import in_order
from onnx_merge.runtime.engine import Engine
from onnx_merge.tracing import analyse


def test_an_omitted_output_does_not_make_a_shared_weight_depend_on_itself():
    body = "a = Gemm(x, w) b = Gemm(u, w) m = Mul(a, b) y = Dropout(m)"
    model = build("(float[N,5] x, float[N,5] u) => (float[N,8] y)", body, w=(5, 8))
    model.graph.node[-1].output.append("")
    structure = analyse(load(model).net, Engine(), Options()).structure
    weights = list(dict.fromkeys(structure.weights.values()))
    assert in_order(structure, weights) == ([], weights)
