"""Layers inside If, Loop, Scan and local functions."""

import numpy as np
import onnx
import pytest
from helpers import assert_equivalent, build, change, normal, plant, relative_error, removed, run
from onnx import helper, numpy_helper
from quantising import always_faster

from onnx_merge import GateError, ModelError, TargetError, compare, compress, inspect, pipeline
from onnx_merge.graph.core.parts import embedded_tensors
from onnx_merge.graph.core.protos import nested, subgraphs
from onnx_merge.io.load import load
from onnx_merge.options import Options
from onnx_merge.recovery.loss import Loss
from onnx_merge.runtime.engine import Engine
from onnx_merge.settings import Effort
from onnx_merge.subgraphs import flat_view, make_view, opening
from onnx_merge.tracing import analyse

QUICK = {"threads": 1, "effort": "quick"}
LOSSY = QUICK | {"max_error": np.inf}
XY = "(float[N,5] x, {}) => (float[N,5] y)"


@pytest.fixture(autouse=True)
def few_samples(monkeypatch):
    monkeypatch.setattr(Effort, "samples", lambda *_: 64)


def block(name, source="x", weights=None):
    """source → Wname → Relu → Vname → name"""
    w = weights or name
    return f"{name}h = Gemm<transB=1>({source}, W{w}, B{w}) {name}r = Relu({name}h) {name} = Gemm({name}r, V{w}, C{w})"


def model_of(signature, body, blocks, width=8, opset=18, **constants):
    """Each of the `blocks` has two units too many."""
    for name in blocks:
        constants |= {f"W{name}": (width, 5), f"B{name}": (width,), f"V{name}": (width, 5), f"C{name}": (5,)}
    model = build(signature, body, opset, **constants)
    for name in blocks:
        plant(model, f"W{name}", f"B{name}")
    return model


def branches(condition, first, second, out="y", names="ab"):
    graphs = [f"g{name} () => (float[N,5] {name}) {{ {body} }}" for name, body in zip(names, (first, second))]
    return f"{out} = If({condition})<then_branch = {graphs[0]}, else_branch = {graphs[1]}>"


def feeds(name=None, values=(True, False), count=8, rows=16):
    switches = [{name: np.array(values[at % len(values)])} if name else {} for at in range(count)]
    return [{"x": normal(rows, 5, seed=at)} | switch for at, switch in enumerate(switches)]


def two_ways(width=8):
    return model_of(XY.format("bool c"), branches("c", block("a"), block("b")), "ab", width)


def looped(width=8, more="Identity(go)", extra=""):
    body = f"more = {more} {block('a', 's')} t = Tanh(a) {extra}"
    graph = f"g (int64 i, bool go, float[N,5] s) => (bool more, float[N,5] t) {{ {body} }}"
    return model_of(XY.format("int64 n"), f"y = Loop(n, yes, x)<body = {graph}>", "a", width, yes=np.array(True))


def widths(model):
    """Of each matrix that is stored anywhere."""
    tensors = [*model.graph.initializer, *embedded_tensors(model.graph)]
    return sorted(max(tensor.dims) for tensor in tensors if len(tensor.dims) == 2)


def assert_narrows(model, data, expected, checks=None):
    result = compress(model, data=data, **QUICK)
    assert widths(result.model) == expected, result.report.remarks
    assert list(result.model.graph.input) == list(model.graph.input)
    for feed in checks or data[:2]:
        assert_equivalent(model, result.model, feed=feed)
    return result


def test_branches_with_their_own_weights_under_the_same_names():
    model = model_of(XY.format("bool c"), branches("c", block("a"), block("a"), names="aa"), "a")
    for scale, graph in enumerate(subgraphs(model.graph.node[0]), 1):
        own = [numpy_helper.from_array(scale * numpy_helper.to_array(t), t.name) for t in model.graph.initializer]
        graph.initializer.extend(own[1:])
        graph.node.insert(0, helper.make_node("Constant", [], ["Wa"], value=own[0]))
        graph.node[1].name = "up"
        graph.value_info.append(helper.make_tensor_value_info("ar", onnx.TensorProto.FLOAT, ["N", 8]))
    model.graph.ClearField("initializer")
    result = assert_narrows(model, feeds("c"), [6] * 4)
    assert not result.model.graph.initializer
    assert (result.report.before.macs, result.report.after.macs) == (16 * 80, 16 * 60)
    assert compare(model, result.model, data=feeds("c"), threads=1).after.macs == 16 * 60


def test_nested_branches_between_layers_without_data():
    inner = branches("d", block("p", "u"), "q = Neg(u)", out="a", names="pq")
    body = f"{block('u')} d = Equal(k, rate) {branches('c', inner, block('b', 'u'), out='m')} {block('y', 'm')}"
    model = model_of(XY.format("bool c, int64 k"), body, "upby", rate=np.array(8000))
    checks = [feed | {"k": np.array(k)} for feed in feeds("c")[:2] for k in (8000, 1)]
    assert_narrows(model, None, [6] * 8, checks)


def test_recurrent_and_einsum_layers_in_branches():
    first = "u = Unsqueeze(x, one) all = RNN<hidden_size=8>(u, W, R) r = Reshape(all, rows) a = MatMul(r, U)"
    second = 'h = Einsum<equation="ni,oi->no">(x, Wb) k = Relu(h) b = MatMul(k, Vb)'
    constants = {"one": [1], "rows": [-1, 8], "W": (1, 8, 5), "R": (1, 8, 8), "U": (8, 5)}
    model = model_of(XY.format("bool c"), branches("c", first, second), "b", **constants)
    change(change(model, "U", 3, 0), "R", (0, slice(None), 3), 0)
    assert_narrows(model, feeds("c"), [6, 6, 7])
    assert compress(model, keep="*", **QUICK).model == model
    assert widths(compress(model, data=feeds("c", [False]), retention=0.5, **LOSSY).model) == [5, 5, 7]


def test_units_cross_into_branches():
    body = "h = Gemm<transB=1>(x, Wa, Ba) r = Relu(h) " + branches("c", "a = Gemm(r, Va, Ca)", "b = Gemm(r, U)")
    assert_narrows(model_of(XY.format("bool c"), body, "a", U=(8, 5)), feeds("c"), [6] * 3)


@pytest.mark.parametrize(
    "condition",
    ["s = Shape<end=1>(x) c = Greater(s, twenty)", "s = ReduceMean<keepdims=0>(x) c = Greater(s, zero)"],
    ids=["size", "values"],
)
def test_computed_conditions(condition):
    body = f"{condition} {branches('c', block('a'), block('b'))}"
    model = model_of("(float[N,5] x) => (float[N,5] y)", body, "ab", twenty=[20], zero=0.0)
    assert_narrows(model, None, [6] * 4, [{"x": normal(3, 5) - 1}, {"x": normal(30, 5) + 1}])


def test_branch_that_cannot_be_run_keeps_what_it_reads():
    body = "h = Gemm<transB=1>(x, Wb, Bb) r = Relu(h) " + branches("yes", block("a"), "b = Gemm(r, Vb, Cb)")
    model = model_of("(float[N,5] x) => (float[N,5] y)", body, "ab", yes=np.array(True))
    report = assert_narrows(model, feeds(), [6, 6, 8, 8]).report
    assert "no input was found" in report.remarks[0]
    assert "else_branch" in report.groups[0].left_alone


def test_unreached_branch_gets_lossless_edits_only():
    model = two_ways(32)
    result = compress(model, data=feeds("c", [True]), retention=0.5, **LOSSY)
    assert widths(result.model) == [16, 16, 30, 30]
    assert_equivalent(model, result.model, feed=feeds("c")[1])
    assert "lossless edits only" in result.report.remarks[0]


def test_unreached_branch_follows_the_weights_that_it_shares_and_is_judged():
    body = "z = Mul(x, ten) " + branches("c", block("a"), block("b", "z", "a"))
    model = model_of(XY.format("bool c"), body, "a", 32, ten=10.0)
    data = feeds("c", [True], 16)
    assert widths(compress(model, data=data, retention=0.5, **LOSSY).model) == [16, 16]
    model = model_of(XY.format("bool c"), body.replace("Relu(bh)", "Sin(bh)"), "a", 32, ten=10.0)
    with pytest.raises(GateError, match="no held-out sample runs"):
        compress(model, data=data, retention=0.5, max_error=0.6, **QUICK)


def test_output_that_one_branch_leaves_empty():
    first = f"ga () => (float[N,5] a, float[?,5] k) {{ {block('a')} k = Tanh(a) }}"
    second = f"gb () => (float[N,5] b, float[?,5] none) {{ {block('b', weights='a')} none = Identity(empty) }}"
    body = f"y, cache = If(c)<then_branch = {first}, else_branch = {second}>"
    signature = "(float[N,5] x, bool c) => (float[N,5] y, float[?,5] cache)"
    model = model_of(signature, body, "a", 32, empty=normal(0, 5))
    data = feeds("c", [False, False, True])
    result = compress(model, data=data, retention=0.5, **LOSSY)
    assert widths(result.model) == [5, 16, 16]
    assert list(compare(model, result.model, data=data, threads=1).output_errors) == ["y"]


def test_rare_branch_counts_in_the_loss():
    model = two_ways(32)
    data = feeds("c", [True] * 11 + [False], 36)
    result = compress(model, data=data, params=0.6, **LOSSY)
    assert max(relative_error(model, result.model, feed) for feed in feeds("c")[:2]) < 0.4


def test_verdict_is_on_the_folded_model():
    model = two_ways(32)
    data = feeds("c", count=32)
    result = compress(model, data=data, params=0.6, **LOSSY)
    old = np.array([run(model, feed)[0] for feed in data])
    new = np.array([run(result.model, feed)[0] for feed in data])
    error = np.linalg.norm(old - new) / np.linalg.norm(old - old.mean(0))
    assert error < 0.3
    assert result.report.output_errors["y"] == pytest.approx(error, rel=0.5)


def test_training_follows_the_task_that_the_user_names(monkeypatch):
    tasks = []
    loss_of = Loss.of

    def spy(task, *rest):
        tasks.append(task.name)
        return loss_of(task, *rest)

    monkeypatch.setattr(Loss, "of", spy)
    body = branches("c", block("a"), block("b"), out="z") + " y = Softmax(z)"
    model = model_of(XY.format("bool c"), body, "ab")
    for task in (None, "regression"):
        compress(model, retention=0.5, task=task, data=feeds("c"), **LOSSY)
    assert tasks[0] != tasks[1] == "regression"


def test_factors_and_int8_land_in_their_branch():
    body = branches("c", "a = MatMul(x, A)", "b = MatMul(x, B)").replace("N,5", "N,128")
    low = {name: normal(128, 4, seed=at) @ normal(4, 128, seed=at) for at, name in enumerate("AB")}
    model = build("(float[N,128] x, bool c) => (float[N,128] y)", body, **low)
    data = [{"x": normal(64, 128, seed=at), "c": np.array(at % 2 == 0)} for at in range(4)]
    for options, op, count in (({"params": 0.3}, "MatMul", 4), ({"quantize": True}, "MatMulInteger", 2)):
        with always_faster():
            result = compress(model, data=data, **options, **LOSSY).model
        assert [node.op_type for node in result.graph.node] == ["If"]
        assert sum(node.op_type == op for node in nested(result.graph.node)) == count
        for feed in data[:2]:
            assert_equivalent(model, result, 0.05, feed)


def test_loop_keeps_its_state_and_counts_its_trips():
    checks = feeds("n", [0, 1, 20], 3)
    report = assert_narrows(looped(), feeds("n", [3]), [6, 6], checks).report
    assert report.before.macs == 3 * 16 * 80
    assert any("carries it" in (group.left_alone or "") for group in report.groups)


def test_loop_that_ends_by_its_values_narrows_with_a_refit():
    model = looped(32, "Less(i, two)")
    model.graph.initializer.append(numpy_helper.from_array(np.array(2), "two"))
    result = compress(model, data=feeds("n", [2, 2**62]), retention=0.5, **LOSSY)
    assert widths(result.model) == [16, 16], result.report.remarks
    assert result.report.error < 0.7


def test_loop_without_data_or_without_a_trip():
    for data in (None, feeds("n", [0]), feeds("n", [0, 0, 2])):
        assert_narrows(looped(), data, [6, 6], feeds("n", [0, 3], 2))


def test_layers_that_end_an_unbounded_loop_get_lossless_edits_only():
    step = f"{block('a', 's')} t = Tanh(a) m = ReduceMax<keepdims=0>(t) more = Greater(m, two)"
    graph = f"g (int64 i, bool go, float[N,5] s) => (bool more, float[N,5] t) {{ {step} }}"
    body = f'y = Loop("", yes, x)<body = {graph}>'
    model = model_of("(float[N,5] x) => (float[N,5] y)", body, "a", yes=np.array(True), two=2.0)
    assert_narrows(model, feeds(), [6, 6])
    report = compress(model, retention=0.5, **LOSSY).report
    assert report.lossless
    assert "decides when a Loop ends" in report.groups[0].left_alone


def test_loop_from_a_constant_state_with_a_scan_output():
    body = f"{block('a', 's')} t = Add(a, x) more = Identity(go) o = Identity(ar)"
    graph = f"g (int64 i, bool go, float[1,5] s) => (bool more, float[1,5] t, float[1,8] o) {{ {body} }}"
    text = f'e, all = Loop(n, "", zeros)<body = {graph}> y = MatMul(all, U)'
    model = model_of("(float[1,5] x, int64 n) => (float[T,1,5] y)", text, "a", zeros=0 * normal(1, 5), U=(8, 5))
    assert_narrows(model, feeds("n", [1], rows=1), [5, 7, 7, 7], feeds("n", [1, 4], 2, rows=1))


@pytest.mark.parametrize("layout", ["", "scan_input_directions=[1], scan_output_directions=[1], scan_output_axes=[1],"])
def test_scan(layout):
    step = f"u = Add(s, e) {block('a', 'u')} t = Tanh(a)"
    graph = f"g (float[1,5] s, float[5] e) => (float[1,5] t, float[1,5] a) {{ {step} }}"
    text = f"last, y = Scan(zeros, x)<num_scan_inputs=1, {layout} body = {graph}>"
    model = model_of("(float[N,5] x) => (float[?,?,5] y)", text, "a", zeros=0 * normal(1, 5))
    assert_narrows(model, feeds(rows=3), [5, 6, 6], feeds(rows=1, count=1) + feeds(count=1))


def test_weights_that_differ_by_iteration_are_no_layers():
    graph = "g (float[N,5] s, float[5,5] w) => (float[N,5] t) { h = MatMul(s, w) t = Relu(h) }"
    model = build("(float[N,5] x) => (float[N,5] y)", f"y = Scan(x, W)<num_scan_inputs=1, body = {graph}>", W=(3, 5, 5))
    assert compress(model, **QUICK).model == model


def test_untouched_model_is_written_as_it_came():
    model = two_ways()
    assert compress(model, keep="*", **QUICK).model == model


def test_the_view_tells_how_often_each_node_runs():
    data = feeds("c", [True, True, True, False])
    plain = analyse(load(two_ways()).net, Engine(), Options(data=data)).view
    assert plain.runs(list(plain.structure.net.nodes)).tolist() == [1]
    view = make_view(plain)
    assert view.runs(list(view.structure.layers)).tolist() == [0.75, 0.75, 0.25, 0.25]
    assert view.runs(list(view.structure.net.nodes)).min() >= 0


@pytest.fixture
def reductions(monkeypatch):
    """The number of layers in view, each time that a run gets as far as its lossless reduction."""
    counts = []
    reduce = pipeline.reduce

    def spy(model, options):
        counts.append(len(model.structure.layers))
        return reduce(model, options)

    monkeypatch.setattr(pipeline, "reduce", spy)
    return counts


def failing(*_):
    raise ModelError("it broke")


def ahead_of_branches():
    body = f"{block('u')} {branches('c', block('a', 'u'), block('b', 'u'))}"
    return model_of(XY.format("bool c"), body, "uab")


def test_a_flat_net_that_does_not_fold_is_found_before_the_run(monkeypatch, reductions):
    monkeypatch.setattr(opening, "fold_anew", failing)
    report = assert_narrows(ahead_of_branches(), feeds("c"), [6, 6, 8, 8, 8, 8]).report
    assert "layers inside subgraphs stay whole: it broke" in report.remarks
    assert reductions == [2]


def test_edits_that_do_not_fold_fall_back_to_the_top_level(monkeypatch, reductions):
    monkeypatch.setattr(flat_view, "check_copies", failing)
    report = assert_narrows(ahead_of_branches(), feeds("c"), [6, 6, 8, 8, 8, 8]).report
    assert "layers inside subgraphs stay whole: it broke" in report.remarks
    assert reductions == [8, 2]


def test_a_missed_target_does_not_fall_back(reductions):
    with pytest.raises(TargetError, match="out of reach"):
        compress(ahead_of_branches(), data=feeds("c"), params=0.001, **LOSSY)
    assert reductions == [8]


def test_a_missed_target_says_why_subgraphs_stayed_whole(monkeypatch):
    monkeypatch.setattr(opening, "fold_anew", failing)
    with pytest.raises(TargetError, match=r"out of reach.*stay whole: it broke"):
        compress(ahead_of_branches(), data=feeds("c"), params=0.5, **LOSSY)


def with_functions():
    model = model_of(
        "(float[N,5] x) => (float[N,5] y)",
        "m = local.Block<slope=0.5>(x, Wa, Ba, Va) y = local.Block(m, Wb, Bb, Vb, Cb)",
        "ab",
    )
    header = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    body = "h = Gemm<transB=1>(x, w, b) m = local.Act<a: float = @slope>(h) y = Gemm(m, v, c)"
    act = "k = Constant<value = float {2}>() m = LeakyRelu<alpha: float = @a>(x) y = Mul(m, k)"
    for text in (f"Block <slope: float = 0.2> (x, w, b, v, c) => (y) {{ {body} }}", f"Act <a> (x) => (y) {{ {act} }}"):
        model.functions.append(onnx.parser.parse_function(header + text))
    model.opset_import.add(domain="local", version=1)
    return model


def test_nested_functions_with_attributes():
    model = with_functions()
    result = assert_narrows(model, feeds(), [6] * 4)
    assert removed(result.report) == {"Wa": 2, "Wb": 2}
    assert not result.model.functions
    assert inspect(result.model).before.params == result.report.after.params < result.report.before.params


def test_functions_stay_where_nothing_is_edited():
    model = with_functions()
    assert compress(model, keep="*", **QUICK).model == model
