"""Small random networks, each built around one of onnxruntime's kernels."""

from collections.abc import Callable, Sequence
from itertools import count

import numpy as np
import onnx
from onnx import numpy_helper

CHANNELS = [3, 4, 6, 8, 12, 16, 16, 20, 24, 30, 32, 32, 40, 48, 62, 64, 64, 72, 96, 128, 128, 192, 256, 384, 512, 1024]
SIDES = {1: [50, 400], 2: [4, 7, 8, 14, 16, 28, 32, 56, 112], 3: [6, 12]}  # by the number of spatial axes
FEATURES = [8, 20, 32, 64, 100, 128, 192, 256, 384, 512, 768, 1024, 1536, 3072]
ROWS = [1, 1, 1, 2, 8, 16, 40, 64, 128, 200, 400]

# For each op that is timed alone, its text with X for the value before it. `row_op` defines the constants.
ROW_OPS = [
    *(f"{op}(X)" for op in ["Relu", "Sigmoid", "Tanh", "Erf", "Gelu", "Exp", "Elu", "Softplus", "LeakyRelu"]),
    *(f"{op}(X)" for op in ["HardSigmoid", "HardSwish"]),
    *["Identity(X)"] * 3,  # onnxruntime removes it, which shows the time of the nodes around each op
    *(f"{op}(X)" for op in ["Neg", "Sqrt", "Reciprocal", "Log", "Softmax", "LogSoftmax", "Flatten<axis=2>"]),
    *(f"{op}(X, x)" for op in ["Add", "Sub", "Mul", "Div", "Max", "Min", "Concat<axis=0>"]),
    *(f"{op}<axes=[-1]>(X)" for op in ["ReduceMax", "ReduceMin", "ReduceMean"]),
    *["ReduceSum(X, last)", "Pow(X, two)", "PRelu(X, g)", "Clip(X, c)", "LayerNormalization(X, g, g)"],
    *["Transpose<perm=[1,0,2]>(X)", "Reshape(X, flat)", "Unsqueeze(X, last)", "Cast<to=6>(X)"],
    *["Slice(X, one, end, last)", "Gather<axis=1>(X, order)", "QuantizeLinear(X, c)", "com.microsoft.QuickGelu(X)"],
]


class Network:
    """A network under construction, in ONNX text syntax. `last` names the value that the next node reads."""

    def __init__(self, rng: np.random.Generator, shape: Sequence[int], int8: bool = False) -> None:
        """With `int8`, layers are written in the patterns of `--quantize`."""
        self.rng = rng
        self.shape = list(shape)
        self.int8 = int8
        self.last = "x"
        self.outputs: list[str] = []
        self.lines: list[str] = []
        self.constants: dict[str, np.ndarray] = {"c": np.float32(0.05), "zero": np.uint8(128)}
        self._names = (f"v{number}" for number in count())

    def node(self, op: str, *inputs: str) -> str:
        name = next(self._names)
        self.lines.append(f"{name} = {op}({', '.join(inputs)})" if inputs else f"{name} = {op}")
        return name

    def add(self, op: str, *others: str) -> str:
        self.last = self.node(op, self.last, *others)
        return self.last

    def constant(self, value: np.ndarray) -> str:
        name = next(self._names)
        self.constants[name] = value
        return name

    def weight(self, fan_in: int, *shape: int) -> str:
        return self.constant(self.rng.standard_normal(shape, np.float32) * (2 / fan_in) ** 0.5)

    def integers(self, *shape: int) -> str:
        return self.constant(self.rng.integers(-64, 65, shape, np.int8))

    def rounded(self) -> str:
        """In an int8 network, round the last value to a calibrated grid."""
        if self.int8:
            self.add("QuantizeLinear", "c", "zero")
            self.add("DequantizeLinear", "c", "zero")
        return self.last

    def conv(self, inputs: int, units: int, size: int | Sequence[int], groups: int = 1, stride: int = 1) -> str:
        axes = len(self.shape) - 2
        window = [size] * axes if isinstance(size, int) else list(size)
        shape = [units, inputs // groups, *window]
        op = f"Conv<group={groups}, pads={[side // 2 for side in window] * 2}, strides={[stride] * axes}>"
        if not self.int8:
            return self.add(op, self.weight(int(np.prod(shape[1:])), *shape), self.weight(200, units))
        steps = self.constant(np.full(units, 1e-3, np.float32))
        zeros = self.constant(np.zeros(units, np.int8))
        self.add(op, self.node("DequantizeLinear<axis=0>", self.integers(*shape), steps, zeros))
        return self.rounded()

    def dense(self, inputs: int, units: int) -> str:
        if self.int8:
            unit = self.node("DequantizeLinear", self.constant(np.uint8(1)), "c")
            steps = self.node("Mul", unit, self.constant(np.full(units, 1e-3, np.float32)))
            self.add("QuantizeLinear", "c", "zero")
            self.add("MatMulInteger", self.integers(inputs, units), "zero")
            self.add("Cast<to=1>")
            self.add("Mul", steps)
        else:
            self.add("MatMul", self.weight(inputs, inputs, units))
        return self.add("Add", self.weight(200, units))

    def model(self) -> onnx.ModelProto:
        opsets = '["": 17, "com.microsoft": 1]' if "= Gelu" not in str(self.lines) else '["": 20]'
        signature = f"(float[{','.join(map(str, self.shape))}] x) => ()"
        model = onnx.parser.parse_model(
            f"<ir_version: 9, opset_import: {opsets}> g {signature} {{ {' '.join(self.lines)} }}"
        )
        model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, self.outputs or [self.last]))
        read = {name for node in model.graph.node for name in node.input}
        for name in read & self.constants.keys():
            model.graph.initializer.append(numpy_helper.from_array(np.asarray(self.constants[name]), name))
        return model


def _pick[T](rng: np.random.Generator, choices: Sequence[T]) -> T:
    return choices[rng.integers(len(choices))]


def _picture(rng: np.random.Generator, channels: int, int8: bool, axes: int = 2) -> Network:
    network = Network(rng, [_pick(rng, [1, 1, 1, 4]), channels, *[_pick(rng, SIDES[axes])] * axes], int8)
    network.rounded()
    return network


def convs(rng: np.random.Generator, int8: bool) -> Network:
    """A chain of dense Convs between two widths, some with a flat window as factorising leaves it."""
    axes = _pick(rng, [1, 2, 2, 2, 2, 2, 2, 2, 2, 3])
    widths = [_pick(rng, CHANNELS), _pick(rng, CHANNELS)]
    windows = [1, 1, 3, 3, 3, 5, [3, 1], [1, 3]] if axes == 2 else [1, 3]
    network = _picture(rng, widths[0], int8, axes)
    for depth in range(_pick(rng, [1, 2, 4, 6])):
        stride = _pick(rng, [1, 1, 2]) if depth == 0 else 1
        network.conv(widths[depth % 2], widths[1 - depth % 2], _pick(rng, windows), stride=stride)
    return network


def grouped_convs(rng: np.random.Generator, int8: bool) -> Network:
    """Blocks with a depthwise, depth-multiplying or grouped Conv, alone or between pointwise ones."""
    width = _pick(rng, CHANNELS)
    outer = _pick(rng, [0, 16, 32])
    groups = _pick(rng, [width] * 5 + [parts for parts in (2, 4, 32) if width % parts == 0])
    units = width * (_pick(rng, [1, 1, 1, 2]) if outer else 1)
    size = _pick(rng, [3, 3, 5])
    network = _picture(rng, outer or width, int8, _pick(rng, [1, 2, 2, 2, 2, 2, 2, 2]))
    for _ in range(3):
        if outer:
            network.conv(outer, width, 1)
        network.conv(width, units, size, groups)
        if outer:
            network.conv(units, outer, 1)
    return network


def between_convs(rng: np.random.Generator, int8: bool) -> Network:
    """One kind of op, several times over, between two thin Convs."""
    width = _pick(rng, CHANNELS)
    network = _picture(rng, 16, int8)
    first = network.conv(16, width, 1)
    window = "<kernel_shape=[3,3], pads=[1,1,1,1]>"
    kinds = ["Add", "Mul", "Gate", "Concat", "Sigmoid", "LeakyRelu", "HardSwish", "MaxPool", "GlobalAveragePool"]
    kind = _pick(rng, kinds if int8 else [*kinds, "AveragePool", "BatchNormalization", "Resize", "ConvTranspose"])
    if kind == "Concat":
        network.add("Concat<axis=1>", first, first, first)
        width *= 4
    elif kind == "Resize":
        mode, scale = _pick(rng, [("nearest", 2), ("linear", 0.75)])
        network.add(f'Resize<mode="{mode}">', '""', network.constant(np.array([1, 1, scale, scale], np.float32)))
    elif kind == "ConvTranspose":
        network.add("ConvTranspose<strides=[2,2]>", network.weight(width, width, 16, 2, 2))
        width = 16
    elif kind == "GlobalAveragePool":
        network.add(kind)
    else:
        network.add("GlobalAveragePool" if kind == "Gate" else "Identity")
        gate = network.rounded() if kind == "Gate" else first
        network.last = first
        for _ in range(4):
            if kind in ("Add", "Mul", "Gate"):
                network.add("Add" if kind == "Add" else "Mul", gate)
            elif kind == "BatchNormalization":
                network.add("Abs")
                network.add(kind, *[network.constant(np.ones(width, np.float32))] * 4)
            else:
                network.add(kind + window if kind.endswith("Pool") else kind)
            network.rounded()
        network.conv(width, 16, 1)
        return network
    network.rounded()
    network.conv(width, 16, 1)
    return network


def dense_layers(rng: np.random.Generator, int8: bool) -> Network:
    widths = [_pick(rng, FEATURES), _pick(rng, FEATURES)]
    network = Network(rng, [1, _pick(rng, ROWS), widths[0]], int8)
    for depth in range(_pick(rng, [1, 2, 4, 8])):
        network.dense(widths[depth % 2], widths[1 - depth % 2])
    return network


def attention(rng: np.random.Generator, int8: bool) -> Network:
    """Products of two computed values. They have no integer kernel."""
    network = Network(rng, [_pick(rng, [1, 3, 12]), _pick(rng, ROWS), _pick(rng, [16, 32, 64])])
    keys = network.node("Transpose<perm=[0,2,1]>", network.node("Neg", "x"))
    network.outputs.append(keys)
    for _ in range(3):
        network.add("MatMul", keys)
        network.add("MatMul", "x")
    network.outputs.append(network.last)
    return network


def row_op(rng: np.random.Generator, int8: bool) -> Network:
    """Copies of one op. Each reads a value of its own, so that they are not merged, and gives out one element."""
    rows = _pick(rng, ROWS)
    columns = _pick(rng, FEATURES[:-2])
    network = Network(rng, [2, rows, columns])
    network.constants |= {"two": np.float32(2), "g": np.ones(columns, np.float32), "order": rng.permutation(rows)}
    network.constants |= {name: np.array([value]) for name, value in dict(last=-1, flat=-1, one=1, end=10**6).items()}
    op = _pick(rng, ROW_OPS)
    for _ in range(4):
        result = network.node(op.replace("X", network.add("Abs")))
        network.outputs.append(network.node("Gather", network.node("Reshape", result, "flat"), "last"))
    return network


FAMILIES: dict[Callable[[np.random.Generator, bool], Network], int] = {  # with their shares of a sweep
    convs: 6,
    grouped_convs: 3,
    between_convs: 3,
    dense_layers: 3,
    attention: 1,
    row_op: 5,
}
