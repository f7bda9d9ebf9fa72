"""Random graphs of the ops that stand between Convs, with random attributes."""

import numpy as np
from helpers import build
from hypothesis import strategies as st

CHANNELS = 16
CONSTANTS = {
    "w1": (CHANNELS, 4, 3, 3),
    "w2": (8, CHANNELS, 1, 1),
    "dense": (CHANNELS, CHANNELS, 3, 3),
    "grouped": (CHANNELS, 4, 3, 3),
    "depthwise": (CHANNELS, 1, 3, 3),
    "joining": (CHANNELS, 2 * CHANNELS, 1, 1),
    "matrix": (CHANNELS, CHANNELS),
    "bias": (CHANNELS,),
    "slopes": (CHANNELS, 1, 1),
    "scales": np.float32([1, 1, 2, 1.5]),
    "two_scales": np.float32([2, 1.5]),
    "sizes": [7, 11],
    "region": np.float32([0, 0, -0.2, 0, 1, 1, 1, 1.3]),
    "pads": [0, 0, 1, 0, 0, 0, 2, 1],
    "two_pads": [1, 0, 2, 1],
    "sides": [2, 3],
    "turned": [-1, -2],
    "ones": [1, 1],
    "ends": [99, -1],
    "back": [-1, -1],
    "far": [-99, -99],
    "low": -0.5,
    "high": 1.5,
}


def attributes(**options):
    """The text of a node's attributes. Each takes one of its options, where None leaves it out."""

    def text(chosen):
        pairs = [f"{name}={value!r}".replace("'", '"') for name, value in chosen.items() if value is not None]
        return f"<{', '.join(pairs)}>" if pairs else ""

    return st.fixed_dictionaries({name: st.sampled_from(values) for name, values in options.items()}).map(text)


def step(body, choices=None):
    """Nodes from `$in` to `$out`, with the attributes in place of `{}`. Other names with a `$` are the step's own."""
    return st.just(body) if choices is None else choices.map(body.format)


def windows(**more):
    strides = [None, [2, 2], [1, 2]]
    padded = attributes(strides=strides, pads=[None, [1, 1, 1, 1], [0, 1, 1, 0]], **more)
    more["dilations"] = [None, [1, 1]]  # onnxruntime takes no others beside auto_pad
    return padded | attributes(strides=strides, auto_pad=["SAME_UPPER", "SAME_LOWER", "VALID"], **more)


POOL = {"kernel_shape": [[2, 2], [3, 3], [3, 2]], "ceil_mode": [None, 1], "dilations": [None, [1, 1], [2, 1]]}
RESIZE = {
    "mode": [None, "linear", "cubic"],
    "coordinate_transformation_mode": [None, "asymmetric", "align_corners"],
    "nearest_mode": [None, "floor", "ceil"],
}
AXES = [[2, 3], [-1, -2]]
STEPS = st.one_of(
    step("$out = AveragePool{}($in)", windows(**POOL, count_include_pad=[None, 1])),
    step("$out = MaxPool{}($in)", windows(**POOL, storage_order=[None, 1])),
    step("$out = Conv{}($in, dense, bias)", windows(dilations=[None, [1, 2]])),
    step("$out = Conv{}($in, grouped)", windows(group=[4])),
    step("$out = Conv{}($in, depthwise, bias)", windows(group=[CHANNELS], dilations=[None, [2, 1]])),
    step("$out = ConvTranspose{}($in, dense)", attributes(strides=[None, [2, 2]])),
    step('$out = Resize{}($in, "", scales)', attributes(**RESIZE)),
    step('$out = Resize{}($in, "", two_scales)', attributes(**RESIZE, axes=AXES)),
    step('$out = Resize{}($in, "", "", sizes)', attributes(axes=AXES, keep_aspect_ratio_policy=[None, "not_larger"])),
    step(
        "$out = Resize{}($in, region, scales)",
        attributes(coordinate_transformation_mode=["tf_crop_and_resize"], extrapolation_value=[None, 1.5]),
    ),
    step("$out = Pad{}($in, pads, high)", attributes(mode=[None, "edge", "wrap"])),
    step('$out = Pad($in, two_pads, "", {})', st.sampled_from(["sides", "turned"])),
    step("$out = Slice($in, {})", st.sampled_from(["ones, ends, sides", "back, far, turned, back"])),
    step("$a, $b = Split{}($in) $out = Concat<axis=1>($b, $a)", attributes(axis=[1, -3], num_outputs=[2])),
    step("$a = Sigmoid($in) $out = Concat{}($in, $a)", attributes(axis=[2, -1])),
    step("$a = Relu($in) $b = Concat<axis=-3>($a, $in) $out = Conv($b, joining)"),
    step("$a = Conv<pads=[1,1,1,1]>($in, dense) $out = {}($a, $in)", st.sampled_from(["Add", "Sub", "Max"])),
    step(
        "$a = {} $b = Sigmoid($a) $out = Mul($in, $b)",
        st.sampled_from(["GlobalAveragePool($in)", "GlobalMaxPool($in)", "ReduceMean($in, turned)", "Identity($in)"]),
    ),
    step("$out = LeakyRelu{}($in)", attributes(alpha=[None, 0.3, -0.5])),
    step("$a = Softmax{}($in) $out = Add($a, $in)", attributes(axis=[None, 1, 2])),
    step(
        "$out = {}",
        st.sampled_from(
            ["Relu($in)", "Clip($in, low, high)", 'Clip($in, "", high)', "HardSwish($in)", "PRelu($in, slopes)"]
        ),
    ),
    step("$a = Transpose<perm=[0,2,3,1]>($in) $b = MatMul($a, matrix) $out = Transpose<perm=[0,3,2,1]>($b)"),
)


def between_convs(steps, opset=19):
    lines = ["v0 = Conv<pads=[1,1,1,1]>(x, w1, bias)"]
    for at, body in enumerate(steps):
        lines.append(body.replace("$in", f"v{at}").replace("$out", f"v{at + 1}").replace("$", f"step{at}_"))
    lines.append(f"y = Conv(v{len(steps)}, w2)")
    return build("(float[N,4,H,W] x) => (float[N,8,?,?] y)", " ".join(lines), opset, ir=10, **CONSTANTS)
