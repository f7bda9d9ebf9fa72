"""The backward pass against finite differences of onnxruntime's forward pass."""

import numpy as np
import pytest
from helpers import build, change, normal, run
from test_conv import GEOMETRIES

from onnx_merge.io.load import load
from onnx_merge.options import Options
from onnx_merge.runtime.backward import Backward
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.probe import all_values
from onnx_merge.steps.setup import set_up

BODIES = [f"y = {op}<{attributes}>(h, {'wg' if groups > 1 else 'w'})" for op, attributes, groups in GEOMETRIES] + [
    "y = Conv<strides=[3,3]>(h, w)",
    "y = Conv<group=4, pads=[1,1,1,1]>(h, wd)",
    "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(h)",
    "y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(h)",
    "p = GlobalAveragePool(h) s = Sigmoid(p) y = Mul(h, s)",
    "p = ReduceMax(h, two) e = Exp(p) y = Div(h, e)",
    "y = BatchNormalization(h, v, v, v, v)",
    "y = InstanceNormalization(h, v, v)",
    "y = LayerNormalization(h, s)",
    "t = Transpose<perm=[0,1,3,2]>(h) m = MatMul(h, t) y = Softmax(m)",
    "y = MatMul(h, m)",
    "a, b = Split<axis=1, num_outputs=2>(h) e = Elu(a) t = Tanh(b) y = Concat<axis=2>(e, t)",
    "c = Slice(h, two, five, two) y = Pad(c, pads)",
    "g = Gather<axis=3>(h, picks) y = Resize(g, , scales)",
    "y = com.microsoft.BiasGelu(h, s)",
]


@pytest.mark.parametrize("body", BODIES)
def test_gradients_at_weights(body):
    constants = {"w0": (4, 3, 1, 1), "w": (4, 4, 3, 3), "wg": (4, 2, 3, 3), "wd": (4, 1, 3, 3), "m": (8, 5), "s": (8,)}
    constants |= {"v": np.float32([1, 2, 3, 4]), "two": [2], "five": [5], "picks": [1, 1, 4]}
    constants |= {"pads": [0, 0, 1, 2, 0, 0, 0, 1], "scales": np.float32([1, 1, 2, 2])}
    constants = {
        name: value for name, value in constants.items() if f"{name}," in body or f" {name})" in body or name == "w0"
    }
    constants.pop("m" if "m = " in body else "s" if "s = " in body else "", None)

    def model():
        return build("(float[2,3,8,8] x) => (float[?,?,?,?] y)", f"h = Conv(x, w0) {body}", **constants)

    net, feed = load(model()).net, {"x": normal(2, 3, 8, 8)}
    job, _ = set_up(net, Engine(), Options(), lambda *_: None)
    values = dict(all_values(job.engine, net, feed))
    seed = normal(*values["y"].shape, seed=9)
    backward = Backward(job.engine, job.structure, net, {"w0", "w", "wg", "wd", "m"} & net.stored.keys(), ["y"])
    gradients = dict(backward.run(values, {"y": seed}))
    assert backward.exact
    assert "w0" in gradients
    for name, gradient in gradients.items():
        step = 1e-3 * gradient / np.linalg.norm(gradient) + 2e-4 * normal(*gradient.shape, seed=5)
        up, down = (run(change(model(), name, ..., lambda w, d=d: w + d), feed)[0] for d in (step, -step))
        assert np.vdot(gradient, step) == pytest.approx(np.vdot(seed, up - down) / 2, rel=0.02)
