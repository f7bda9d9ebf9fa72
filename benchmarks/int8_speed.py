"""Checks that `--quantize` makes no model slower, on random small networks of many layer shapes.

    python benchmarks/int8_speed.py [COUNT]

A row gives the speed-up on one sample and one thread, in CPU time. The last line sums them up.
"""

import sys
from itertools import pairwise
from time import thread_time

from common import header, row

# isort: split
import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

from onnx_merge import compress

WIDTHS = [8, 12, 16, 24, 30, 32, 48, 64, 72, 96, 128, 192]
SIDES = {1: [50, 400], 2: [7, 14, 28, 56], 3: [6, 12]}  # by the number of spatial axes
MOST_MACS = 2e8


class Network:
    """A chain under construction, in ONNX text syntax."""

    def __init__(self, rng: np.random.Generator, shape: list[int]) -> None:
        self.rng = rng
        self.shape = shape  # of one sample
        self.last = "x"
        self.lines: list[str] = []
        self.weights: list[np.ndarray] = []

    def add(self, op: str, *others: str) -> str:
        self.lines.append(f"v{len(self.lines)} = {op}({', '.join([self.last, *others])})")
        self.last = f"v{len(self.lines) - 1}"
        return self.last

    def weight(self, fan_in: int, *shape: int) -> str:
        self.weights.append(self.rng.standard_normal(shape, np.float32) * (2 / fan_in) ** 0.5)
        return f"w{len(self.weights) - 1}"

    def conv(self, inputs: int, units: int, size: int, groups: int = 1) -> str:
        axes = len(self.shape) - 1
        weight = self.weight(inputs // groups * size**axes, units, inputs // groups, *[size] * axes)
        return self.add(f"Conv<group={groups}, pads={[size // 2] * 2 * axes}>", weight, self.weight(200, units))

    def model(self) -> onnx.ModelProto:
        signature = f"(float[N,{','.join(map(str, self.shape))}] x) => (float[N{',?' * len(self.shape)}] {self.last})"
        text = f'<ir_version: 8, opset_import: ["": 17]> graph {signature} {{ {" ".join(self.lines)} }}'
        model = onnx.parser.parse_model(text)
        model.graph.initializer.extend(numpy_helper.from_array(w, f"w{at}") for at, w in enumerate(self.weights))
        return model


def convolutional(rng: np.random.Generator) -> tuple[str, Network]:
    """Two blocks with a dense, depthwise, depth-multiplying or grouped Conv, often between pointwise ones."""
    axes = int(rng.choice([1, 2, 2, 2, 2, 3]))
    side = int(rng.choice(SIDES[axes]))
    size = int(rng.choice([1, 3, 3, 3, 5]))
    width = int(rng.choice(WIDTHS))
    groups = int(rng.choice([1, width, *(count for count in (2, 4, 8, 32) if width % count == 0), width]))
    units = width * int(rng.choice([1, 1, 1, 2, 4]))
    outer = int(rng.choice(WIDTHS))
    activation = str(rng.choice(["Relu", "Relu", "LeakyRelu", "HardSwish", "Sigmoid"]))
    alone = rng.random() < 0.2
    network = Network(rng, [width if alone else outer, *[side] * axes])
    if alone:
        network.conv(width, units, size, groups)
    for _ in range(0 if alone else 2):
        skip = network.last
        network.conv(outer, width, 1)
        network.add(activation)
        network.conv(width, units, size, groups)
        network.add(activation)
        network.conv(units, outer, 1)
        network.add("Add", skip)
    around = "alone" if alone else f"between {outer} channels and {activation}"
    return f"{axes}-D Conv {width} to {units}, size {size}, {groups} groups, side {side}, {around}", network


def dense(rng: np.random.Generator) -> tuple[str, Network]:
    rows = [[], [], [8], [64], [400]][rng.integers(5)]
    widths = [int(width) for width in rng.choice([8, 32, 64, 128, 256, 512, 1024], 4)]
    network = Network(rng, [*rows, widths[0]])
    for inputs, units in pairwise(widths):
        network.add("MatMul", network.weight(inputs, inputs, units))
        network.add("Add", network.weight(200, units))
        network.add("Relu")
    return f"MatMuls {widths} on {rows or [1]} rows", network


def speed_up(before: onnx.ModelProto, after: onnx.ModelProto, sample: np.ndarray) -> float:
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    old, new = (ort.InferenceSession(model.SerializeToString(), options) for model in (before, after))

    def seconds(session: ort.InferenceSession) -> float:
        session.run(None, {"x": sample})
        start = thread_time()
        calls = 0
        while thread_time() - start < 0.005:
            session.run(None, {"x": sample})
            calls += 1
        return (thread_time() - start) / calls

    return float(np.median([seconds(old) / seconds(new) for _ in range(11)]))


def main(count: int) -> None:
    rng = np.random.default_rng(0)
    speeds: list[float] = []
    header("Network", "Int8", "Speed-up")
    while len(speeds) < count:
        name, network = dense(rng) if rng.random() < 0.2 else convolutional(rng)
        positions = np.prod(network.shape[:-1] if name.startswith("MatMul") else network.shape[1:])
        if positions * sum(weight.size for weight in network.weights) > MOST_MACS:
            continue
        model = network.model()
        data = rng.standard_normal((24, *network.shape), np.float32)
        result = compress(model, data=data, quantize=True, max_error=np.inf, effort="quick", threads=1)
        speeds.append(speed_up(model, result.model, data[:1]))
        row(name, next(move.detail for move in result.report.moves if move.move == "int8"), speeds[-1])
    print(f"\nleast {min(speeds):.2f}, median {np.median(speeds):.2f}, most {max(speeds):.2f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
