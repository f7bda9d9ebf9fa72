"""The move `resolution`: a Resize inside the graph, which no node outside its region and no caller can see."""

import numpy as np
import onnx
import pytest
from helpers import build, normal, relative_error, run
from hypothesis import given, settings
from hypothesis import strategies as st
from moves import brief, done, ops, planned
from scipy.ndimage import gaussian_filter

from onnx_merge import TargetError, compress, inspect
from onnx_merge.graph.core.export import export
from onnx_merge.graph.pictures.region import Region
from onnx_merge.graph.pictures.shrinking import restore_names, shrink
from onnx_merge.io.load import load
from onnx_merge.options import Options
from onnx_merge.planning.reduction import reduce
from onnx_merge.report.text import summary
from onnx_merge.runtime.engine import Engine
from onnx_merge.tracing import analyse

SHRUNK = ("resolution", "before the first Conv")
TRUNK = "h = Conv<pads=[1,1,1,1], strides=[2,2]>(x, w1, b1) a = Relu(h) g = Conv<pads=[1,1,1,1]>(a, w2, b2) r = Relu(g)"
BLUR = (
    np.float32([[1, 2, 1], [2, 12, 2], [1, 2, 1]]) / 24
)  # so that the features of a smooth picture do not follow its size
WEIGHTS = {"w1": normal(16, 3, 1, 1) * BLUR, "b1": (16,), "w2": normal(16, 16, 1, 1) * BLUR / 4, "b2": (16,)}
POOLED = "p = GlobalAveragePool(r) f = Flatten(p) y = MatMul(f, w3)"
SIDE = 64


def pictures(count=80, height=SIDE, width=SIDE):
    """They are smooth, so that a smaller one shows nearly the same."""
    x = gaussian_filter(normal(count, 3, height, width), (0, 0, 8, 8), mode="wrap")
    return x / x.std()


def cnn(head=POOLED, output="N,5", sides=f"{SIDE},{SIDE}", opset=18, **weights):
    signature = f"(float[N,3,{sides}] x) => (float[{output}] y)"
    return build(signature, f"{TRUNK} {head}", opset, **WEIGHTS | (weights or {"w3": (16, 5)}))


def shrunk(model, sides, size=(SIDE, SIDE)):
    """Return the region of a model, and the model with only its picture shrunk."""
    traced = analyse(load(model).net, Engine(), Options(data=pictures(2, *size)))
    region = Region(traced.structure, [part.name for part in traced.parts])
    net, _ = restore_names(shrink(traced.structure.net, traced.structure.seen, region, sides), region)
    result = export(net).whole()
    onnx.checker.check_model(result, full_check=True)
    return region, result


def whole_plan(model):
    options = Options.of({"data": pictures(2), "macs": 0.5})
    offers = reduce(analyse(load(model).net, Engine(), options), options).moves.offers
    return [int(offer.sizes[-1]) for offer in offers]


HEADS = {
    "pooled": (POOLED, "N,5", {"w3": (16, 5)}, 1),
    "a mean": ("p = ReduceMean<keepdims=0>(r, axes) y = MatMul(p, w3)", "N,5", {"axes": [2, 3], "w3": (16, 5)}, 1),
    "one window": ("p = AveragePool<kernel_shape=[32,32]>(r) f = Flatten(p) y = MatMul(f, w3)", "N,5", {}, 1),
    "a sum": ("p = ReduceSum<keepdims=0>(r, axes) y = MatMul(p, w3)", "N,5", {"axes": [2, 3], "w3": (16, 5)}, 2),
    "flattened": (
        "p = MaxPool<kernel_shape=[4,4], strides=[4,4]>(r) f = Flatten(p) y = MatMul(f, w3)",
        "N,5",
        {"w3": (1024, 5)},
        2,
    ),
    "pixels": ("y = Conv(r, w3)", "N,4,32,32", {"w3": (4, 16, 1, 1)}, 2),
    "probabilities": ("s = Conv(r, w3) y = Sigmoid(s)", "N,4,32,32", {"w3": (4, 16, 1, 1)}, 2),
    "added to the input": (
        "s = ConvTranspose<strides=[2,2]>(r, w3) y = Add(s, x)",
        "N,3,64,64",
        {"w3": normal(16, 3, 1, 1) * np.ones((2, 2), np.float32) / 8},
        2,
    ),
    "resized to a size": (
        's = Conv(r, w3) y = Resize<mode="linear">(s, "", "", to)',
        "1,4,64,64",
        {"w3": (4, 16, 1, 1), "to": [1, 4, 64, 64]},
        2,
    ),
    "channels last": (
        "t = Transpose<perm=[0,2,3,1]>(r) n = LayerNormalization(t, s) m = MatMul(n, w3) "
        "y = ReduceMean<keepdims=0>(m, axes)",
        "N,5",
        {"s": (16,), "w3": (16, 5), "axes": [1, 2]},
        1,
    ),
}


@pytest.mark.parametrize("head", HEADS)
def test_the_picture_is_shrunk_and_pruned_behind_the_same_interface(head):
    body, output, weights, resizes = HEADS[head]
    model = cnn(body, output, **weights)
    if output.startswith("1"):
        model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    plan = whole_plan(model)
    plan[0] = 12  # the first Conv's channels
    plan[-1] = 40
    result = planned(model, pictures(), training=2e9, slack=0.02, plan=plan)
    assert done(result) == [SHRUNK]
    assert result.report.groups[0].width_after == 12
    assert ops(result.model).count("Resize") == resizes
    assert list(result.model.graph.input) == list(model.graph.input)
    assert list(result.model.graph.output) == list(model.graph.output)
    x = pictures(12)
    old, new = (np.concatenate([run(each, {"x": row[None]})[0] for row in x]) for each in (model, result.model))
    assert np.linalg.norm(old - new) < 0.5 * np.linalg.norm(old - old.mean(0))


def test_the_summary_says_that_the_picture_is_shrunk():
    report = planned(cnn(), pictures(), macs=0.3, moves="resolution").report
    assert "shrinks each picture from 64 x 64 pixels to 32 x 32 pixels" in summary(report)


def test_without_data_it_is_used_only_by_name():
    assert not any("picture" in note for note in inspect(cnn()).possible)
    assert done(planned(cnn(), None, macs=0.3, moves="narrow,resolution", samples=16)) == [SHRUNK]


def test_it_is_chosen_where_it_loses_least():
    assert SHRUNK in done(planned(cnn(), pictures(), macs=0.1))


def test_the_factors_of_the_first_conv_read_the_small_picture():
    model = cnn(
        w1=normal(48, 3, 7, 7) / 100 + normal(48, 3, 1, 1) / 49, b1=(48,), w2=normal(16, 48, 1, 1) * BLUR, w3=(16, 5)
    )
    plan = whole_plan(model)
    plan[3] = 16  # its rank
    plan[-1] = 48
    result = planned(model, pictures(), slack=0.02, plan=plan)
    assert done(result) == [("factor", "w1"), SHRUNK]
    assert relative_error(model, result.model, {"x": pictures(12)}) < 0.35


def test_it_is_not_chosen_where_fine_detail_decides():
    assert SHRUNK not in done(planned(cnn(), normal(80, 3, SIDE, SIDE), macs=0.7))


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [(cnn(opset=10), {}, "needs opset 11"), (cnn(), {"keep": "w2"}, "--keep or --layer names")],
)
def test_an_obstacle_is_named(model, options, reason):
    assert any(reason in note for note in inspect(model, data=pictures(4), **options).possible)
    with pytest.raises(TargetError):
        compress(model, data=pictures(), macs=0.5, moves="resolution", **options)


def test_a_plan_names_the_height_last_and_may_leave_it_out():
    with_height = planned(cnn(), pictures(), plan="16,8,5,48,48,5,48")
    assert [action.detail for action in with_height.report.moves] == ["from 64 x 64 pixels to 48 x 48 pixels"]
    for plan in ("16,8,5,48,48,5,64", "16,8,5,48,48,5"):
        result = planned(cnn(), pictures(), plan=plan)
        assert not done(result)
        assert [group.width_after for group in result.report.groups] == [16, 8, 5]


def test_it_combines_with_int8():
    with brief():
        result = compress(
            cnn(), data=pictures(), macs=0.3, quantize=True, moves="resolution", effort="quick", max_error=0.35
        )
    assert {"Resize", "QuantizeLinear"} <= set(ops(result.model))
    assert relative_error(cnn(), result.model, {"x": pictures(12)}) < 0.35


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("size", [(64, 64), (96, 40), (37, 51), (2, 3)])
def test_a_picture_of_any_size_keeps_the_shape_of_its_result(opset, size):
    model = cnn("y = Conv(r, w3)", "N,4,?,?", sides="H,W", opset=opset, w3=(4, 16, 1, 1))
    _, result = shrunk(model, (32, 32))
    feed = {"x": pictures(3, 96, 96)[:, :, : size[0], : size[1]]}
    assert run(result, feed)[0].shape == run(model, feed)[0].shape
    assert min(size) < 8 or relative_error(model, result, feed) < 0.35
    result.graph.output.append(onnx.helper.make_empty_tensor_value_info("r"))
    assert run(result, feed)[1].shape[2:] == tuple(max(int(side / 4 + 0.5), 1) for side in size)


def test_a_unet_runs_small_throughout_at_any_size():
    head = 'u = Resize(r, "", twice) s = Conv(x, w4) c = Concat<axis=1>(u, s) y = Conv(c, w3)'
    twice = np.float32([1, 1, 2, 2])
    model = cnn(head, "N,2,?,?", sides="H,W", twice=twice, w3=(2, 20, 1, 1), w4=(4, 3, 1, 1))
    region, result = shrunk(model, (48, 48))
    assert region.exits == ["y"]
    assert relative_error(model, result, {"x": pictures(3, 50, 70)}) < 0.3


def test_a_resize_to_fixed_sizes_follows_the_picture():
    head = 'u = Resize(r, "", "", to) s = Conv(x, w4) c = Concat<axis=1>(u, s) y = Conv(c, w3)'
    model = cnn(head, "1,2,64,64", to=[1, 16, 64, 64], w3=(2, 20, 1, 1), w4=(4, 3, 1, 1))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    region, result = shrunk(model, (48, 48))
    assert region.exits == ["y"]
    (old,), (new,) = (run(each, {"x": pictures(1)}) for each in (model, result))
    assert np.linalg.norm(old - new) < 0.3 * np.linalg.norm(old - old.mean())


@pytest.mark.parametrize("sides", ["64,64", "H,W"])
def test_shape_goes_on_reporting_the_usual_size(sides):
    model = cnn(f"{POOLED} whole = Shape(r) last = Shape<start=-1>(a)", sides=sides)
    for name, length in (("whole", 4), ("last", 1)):
        model.graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT64, [length]))
    _, result = shrunk(model, (32, 32))
    assert ops(result).count("Resize") == 1
    feed = {"x": pictures(3) if sides == "64,64" else pictures(3, 41, 90)}
    assert [y.tolist() for y in run(result, feed)[1:]] == [y.tolist() for y in run(model, feed)[1:]]


def test_a_constant_for_each_pixel_ends_the_region():
    model = cnn("m = Mul(r, mask) p = GlobalAveragePool(m) f = Flatten(p) y = MatMul(f, w3)", mask=(32, 32), w3=(16, 5))
    region, result = shrunk(model, (32, 32))
    assert region.exits == ["r"]
    assert relative_error(model, result, {"x": pictures(12)}) < 0.35


WINDOWS = st.builds(
    lambda op, size, stride, pad, ceil, same: (
        f"{op}<kernel_shape=[{size},{size}], strides=[{stride},1], "
        + ('auto_pad="SAME_UPPER"' if same else f"pads=[{min(pad, size - 1)},0,0,{min(pad, size - 1)}]")
        + (f", ceil_mode={ceil}>(r)" if op.endswith("Pool") else f">(r, w{size})")
    ),
    st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]),
    st.integers(3, 4),
    st.integers(1, 3),
    st.integers(0, 3),
    st.integers(0, 1),
    st.booleans(),
)
OTHERS = st.sampled_from(["Pad(r, pads)", 'Pad<mode="reflect">(r, pads)', "Slice(r, starts, ends, axes, steps)"])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(WINDOWS | OTHERS, st.integers(20, 45), st.integers(20, 45))
def test_the_rules_give_the_sides_that_onnxruntime_does(op, height, width):
    constants = {"w3": (16, 16, 3, 3), "w4": (16, 16, 4, 4), "pads": [0, 0, 1, 2, 0, 0, 3, 0]}
    constants |= {"starts": [1, 0], "ends": [-2, 2**40], "axes": [2, -1], "steps": [3, 2]}
    model = cnn(f"y = {op}", "N,16,?,?", sides="H,W", **constants)
    region, result = shrunk(model, (48, 48))
    feed = {"x": pictures(1, height, width)}
    (y,) = run(model, feed)
    assert region.pictures["y"].sides((height, width)) == y.shape[2:]
    assert run(result, feed)[0].shape == y.shape
