"""Random graphs of the supported ops, with planted dead and duplicate channels."""

import numpy as np
from helpers import assert_equivalent, assert_lossless, build, change, normal, random_feed, run
from hypothesis import given, settings
from hypothesis import strategies as st

from onnx_merge import compress, inspect

# Each maps {i} to {o}, leaves a uniform channel uniform, and lists its per-channel parameters.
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


def network(layers):
    """The model, and how many channels each layer should lose."""
    body, constants, expected, value, inputs, unused, carried = [], {}, {}, "x", 3, [], None
    for n, layer in enumerate(layers):
        roles = np.array(["live", "live", *layer["roles"]])
        width, size = len(roles), 3 if layer["padded"] else 1

        def parameter(name, shape, positive=True, roles=roles):
            values = normal(len(roles), *shape, seed=len(constants))
            values = np.abs(values) + np.float32(0.3) if positive else values / np.float32(np.prod(shape) ** 0.5)
            values[roles == "duplicate"] = values[0]
            constants[name] = values
            return values

        weight = parameter(f"w{n}", (inputs, size, size), positive=False)
        weight[roles == "constant"], weight[:, unused] = 0, 0
        parameter(f"b{n}", ())
        body.append(f"h{n} = Conv<pads={[size // 2] * 4}>({value}, w{n}, b{n})")
        if carried and layer["padded"]:
            expected[carried] -= 1
        value = f"h{n}"
        for step, passage in enumerate(layer["passages"]):
            body.append(passage.format(i=value, o=(value := f"p{n}_{step}"), w=width))
            for suffix, shape in PASSAGES[passage]:
                parameter(value + suffix, shape)
                constants[value + suffix] *= 0.1 if suffix == "m" else 1  # constants stay positive
        copies = 2 if layer["doubled"] else 1
        body.append(f"c{n} = Concat<axis=1>({', '.join([value] * copies)})")
        value, inputs, unused = f"c{n}", width * copies, np.tile(roles == "unused", copies)
        expected[f"w{n}"], carried = int((roles != "live").sum()), f"w{n}" if "constant" in roles else None
    constants["head"] = normal(2, inputs, 1, 1) * ~unused[:, None, None]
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
    for tensor in [t for t in model.graph.initializer if t.name[0] == "w" or t.name[-1] in "dg"]:
        change(model, tensor.name, rng.random(tensor.dims[:2]) < share, 0)
    assert_equivalent(model, compress(model).model, 1e-4)
