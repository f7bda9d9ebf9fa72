"""Random graphs of the supported ops, with planted dead and duplicate channels."""

import numpy as np
from helpers import assert_equivalent, assert_lossless, build, change, normal, random_feed, run
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_merge import compress, inspect

# Each maps the value {i} of {w} channels to {o}, and leaves a uniform channel uniform. It comes with the suffix of each
# of its parameters, and the shape that the parameter has for one channel.
PASSAGES = {
    "{o} = Relu({i})": (),
    "{o} = Sigmoid({i})": (),
    "{o}s = Sigmoid({i}) {o} = Mul({i}, {o}s)": (),
    "{o} = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({i})": (),
    "{o} = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>({i})": (),
    "{o} = BatchNormalization({i}, {o}g, {o}b, {o}m, {o}v)": (("g", ()), ("b", ()), ("m", ()), ("v", ())),
    "{o} = PRelu({i}, {o}p)": (("p", (1, 1)),),
    "{o} = Conv<group={w}>({i}, {o}d)": (("d", (1, 1, 1)),),
    "{o}p = GlobalAveragePool({i}) {o} = Add({i}, {o}p)": (),
    "{o}t = Transpose<perm=[0,2,3,1]>({i}) {o}u = Tanh({o}t) {o} = Transpose<perm=[0,3,1,2]>({o}u)": (),
}
blocks = st.fixed_dictionaries(
    {
        "roles": st.lists(st.sampled_from(["constant", "duplicate", "unused", "live"]), min_size=1, max_size=5),
        "passages": st.lists(st.sampled_from(list(PASSAGES)), max_size=3),
        "padded": st.booleans(),
        "doubled": st.booleans(),
    }
)


def add_parameter(constants, name, roles, shape, positive=True):
    """Add and return a random constant `[channels, *shape]`, in which each duplicate channel copies the first."""
    values = normal(len(roles), *shape, seed=len(constants))
    values = np.abs(values) + np.float32(0.3) if positive else values / np.float32(np.prod(shape) ** 0.5)
    values[roles == "duplicate"] = values[0]
    constants[name] = values
    return values


def add_passages(body, constants, number, roles, passages):
    """Add the nodes that follow the Conv of one block, and return the name of their result."""
    value = f"h{number}"
    for step, passage in enumerate(passages):
        output = f"p{number}_{step}"
        body.append(passage.format(i=value, o=output, w=len(roles)))
        for suffix, shape in PASSAGES[passage]:
            values = add_parameter(constants, output + suffix, roles, shape)
            if suffix == "m":  # a small mean keeps constant channels positive
                values *= 0.1
        value = output
    return value


def network(layers):
    """Return a model with these `blocks`, and how many channels each of its Convs should lose."""
    body = []
    constants = {}
    expected = {}
    value = "x"
    unused = np.zeros(3, bool)  # for each channel of `value`
    had_constants = False
    for number, layer in enumerate(layers):
        roles = np.array(["live", "live", *layer["roles"]])
        size = 3 if layer["padded"] else 1
        weight = add_parameter(constants, f"w{number}", roles, (len(unused), size, size), positive=False)
        weight[roles == "constant"] = 0
        weight[:, unused] = 0
        add_parameter(constants, f"b{number}", roles, ())
        body.append(f"h{number} = Conv<pads={[size // 2] * 4}>({value}, w{number}, b{number})")

        expected[f"w{number}"] = int((roles != "live").sum())
        if had_constants and layer["padded"]:  # under padding, one constant channel stays to carry the others
            expected[f"w{number - 1}"] -= 1
        had_constants = "constant" in roles

        passed = add_passages(body, constants, number, roles, layer["passages"])
        copies = 2 if layer["doubled"] else 1
        value = f"c{number}"
        body.append(f"{value} = Concat<axis=1>({', '.join([passed] * copies)})")
        unused = np.tile(roles == "unused", copies)

    constants["head"] = normal(2, len(unused), 1, 1)
    constants["head"][:, unused] = 0
    body.append(f"y = Conv({value}, head)")
    model = build("(float[N,3,6,6] x) => (float[N,2,6,6] y)", " ".join(body), **constants)
    return model, {name: count for name, count in expected.items() if count}


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(blocks, min_size=1, max_size=4))
def test_planted_channels_go_and_the_outputs_stay(layers):
    assert_lossless(*network(layers), tolerance=1e-4)


@settings(max_examples=12, derandomize=True, deadline=None, database=None)
@given(
    st.lists(blocks, min_size=1, max_size=3),
    st.sampled_from(["params", "macs"]),
    st.floats(0.05, 1),
    st.sampled_from(["auto", "m-av", "m-logit", "l2"]),
)
def test_a_budget_is_a_ceiling(layers, kind, place, method):
    model, _ = network(layers)
    report = inspect(model)
    least = getattr(report.smallest, kind) / getattr(report.before, kind)
    share = least + place * (1 - least)
    result = compress(model, **{kind: share}, method=method, data=normal(8, 3, 6, 6), max_error=np.inf)
    assert getattr(inspect(result.model).before, kind) <= share * getattr(report.before, kind)
    assert np.isfinite(run(result.model, random_feed(model))[0]).all()


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(blocks, min_size=2, max_size=4), st.floats(0.5, 0.97), st.integers(0, 99))
def test_any_pattern_of_zeros_reduces_exactly(layers, share, seed):
    model, _ = network(layers)
    rng = np.random.default_rng(seed)
    for tensor in list(model.graph.initializer):
        is_kernel_or_gain = tensor.name.startswith("w") or tensor.name.endswith(("d", "g"))
        if is_kernel_or_gain:
            change(model, tensor.name, rng.random(tensor.dims[:2]) < share, 0)
    assert_equivalent(model, compress(model).model, 1e-4)
