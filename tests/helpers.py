"""Small graphs in ONNX text syntax, and the differential check that every op rule gets."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

from onnx_merge import compress, inspect

SAMPLES = Path(__file__).parent.parent / "sample_models"
GEOMETRIES = [
    ("Conv", "strides=[2,1], pads=[0,2,1,0], dilations=[1,2]", 1),
    ("Conv", 'auto_pad="SAME_UPPER", strides=[2,2]', 1),
    ("Conv", 'auto_pad="SAME_LOWER", strides=[2,2]', 1),
    ("Conv", "pads=[1,1,1,1], group=2", 2),
    ("ConvTranspose", "strides=[2,2], pads=[1,0,1,1], output_padding=[1,0]", 1),
    ("ConvTranspose", 'auto_pad="SAME_UPPER", strides=[2,2]', 1),
    ("ConvTranspose", "strides=[2,2], output_shape=[16,16]", 1),
    ("ConvTranspose", "dilations=[2,1], group=2", 2),
]
ort.set_default_logger_severity(4)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def build(signature, body, opset=18, ir=8, dtype=np.float32, **constants):
    """A constant is a tuple (the shape of a random weight), a list (int64 values), a float, or an array."""
    header = f'<ir_version: {ir}, opset_import: ["": {opset}, "com.microsoft": 1, "ai.onnx.ml": 1]>'
    model = onnx.parser.parse_model(f"{header} graph {signature} {{ {body} }}")
    for seed, (name, value) in enumerate(constants.items()):
        if isinstance(value, tuple):
            value = (normal(*value, seed=seed + 1) / np.sqrt(np.prod(value) / max(value))).astype(dtype)
        elif isinstance(value, list | float):
            value = np.array(value, np.int64 if isinstance(value, list) else dtype)
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        if ir < 4:
            kind = model.graph.initializer[-1].data_type
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, value.shape))
    return model


def weights(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def change(model, name, index, value):
    """Set `weight[index]`, in place. A callable `value` is given the weight."""
    (tensor,) = [tensor for tensor in model.graph.initializer if tensor.name == name]
    array = numpy_helper.to_array(tensor).copy()
    array[index] = value(array) if callable(value) else value
    tensor.CopyFrom(numpy_helper.from_array(array, name))
    return model


def plant(model, weight, *per_unit, axis=0, start=0):
    """Make unit `start` a positive constant, and unit `start + 2` a duplicate of `start + 1`."""
    at = (slice(None),) * axis
    change(model, weight, (*at, start), 0)
    change(model, weight, (*at, start + 2), lambda w: w[(*at, start + 1)])
    for name in per_unit:
        change(model, name, start, 0.7)
        change(model, name, start + 2, lambda w: w[start + 1])
    return model


def session(model):
    source = model if isinstance(model, str | Path) else model.SerializeToString()
    return ort.InferenceSession(source, providers=["CPUExecutionProvider"])


def random_feed(model, seed=1, **sizes):
    rng, feed = np.random.default_rng(seed), {}
    for value in session(model).get_inputs():
        shape = [d if isinstance(d, int) and d > 0 else sizes.get(d, 3) for d in value.shape]
        dtype = {"float": "float32", "double": "float64"}.get(value.type[7:-1], value.type[7:-1])
        feed[value.name] = (rng.standard_normal(shape) if "float" in dtype else rng.integers(0, 2, shape)).astype(dtype)
    return feed


def run(model, feed):
    return session(model).run(None, feed)


def relative_error(before, after, feed):
    y, estimate = run(before, feed)[0].astype(float), run(after, feed)[0].astype(float)
    return np.linalg.norm(y - estimate) / np.linalg.norm(y - y.mean(0))


def assert_equivalent(before, after, tolerance=2e-5, feed=None, **sizes):
    onnx.checker.check_model(after, full_check=True)
    assert list(after.graph.output) == list(before.graph.output)
    feed = feed or random_feed(before, **sizes)
    for y, estimate in zip(run(before, feed), run(after, feed), strict=True):
        if isinstance(y, np.ndarray):
            np.testing.assert_allclose(estimate, y, rtol=0, atol=tolerance * max(1, np.abs(y).max()))


def removed(report):
    """How many units each group that narrowed has lost."""
    return {group.name: group.width - group.width_after for group in report.groups if group.width_after < group.width}


def assert_lossless(model, expected, tolerance=2e-5, options=None, **sizes):
    """Lossless reduction removes just the `expected` units, changes no output, and reports its size rightly.

    It is run with `round_to=1`, so that no dead unit stays for speed.
    """
    result = compress(model, **{"round_to": 1} | (options or {}))
    assert removed(result.report) == expected
    assert_equivalent(model, result.model, tolerance, **sizes)
    if expected:
        assert (
            inspect(result.model, **(options or {})).before.macs == result.report.after.macs < result.report.before.macs
        )
    return result.model


def assert_frozen(model, name, reason):
    result = compress(model)
    (group,) = [group for group in result.report.groups if group.name == name]
    assert reason in group.left_alone
    assert group.width_after == group.width
    assert_equivalent(model, result.model)
    return result


def dense(activation="a = Relu(h)", width=8, batch="N", **extra):
    """x → w1 → h → activation → a → w2 → y"""
    kind = {np.float16: "float16", np.float64: "double"}.get(extra.get("dtype"), "float")
    body = f"h = Gemm<transB=1>(x, w1, b1) {activation} y = Gemm<transB=1>(a, w2, b2)"
    shapes = {"w1": (width, 5), "b1": (width,), "w2": (3, width), "b2": (3,)}
    return build(f"({kind}[{batch},5] x) => ({kind}[{batch},3] y)", body, **shapes | extra)


def conv(middle="a = Identity(r)", attributes="", sides="8,8", **extra):
    """x → w1 → h → Relu → r → middle → a → w2 → y"""
    body = f"h = Conv<pads=[1,1,1,1]>(x, w1, b1) r = Relu(h) {middle} y = Conv{attributes}(a, w2, b2)"
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (4, 8, 3, 3), "b2": (4,)}
    return build(f"(float[N,3,{sides}] x) => (float[N,4,?,?] y)", body, **shapes | extra)
