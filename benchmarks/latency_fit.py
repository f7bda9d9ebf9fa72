"""Fits the rates of the latency model to a sweep of onnxruntime's kernels on this CPU.

    python benchmarks/latency_fit.py [COUNT]

It times COUNT small random networks on one thread, and rewrites this CPU's entry in `onnx_merge/costs/rates.json`.
"""

import json
import sys
from collections import Counter
from pathlib import Path
from time import perf_counter

import common

# isort: split
import numpy as np
import onnx
import onnxruntime as ort
from networks import FAMILIES, Network
from scipy.optimize import nnls

from onnx_merge.costs import cpus
from onnx_merge.costs.describe import describe_net
from onnx_merge.costs.operations import Operation
from onnx_merge.io.load import load
from onnx_merge.runtime.engine import Engine
from onnx_merge.runtime.probe import observe

HOST = "avx512" if "X86_V4" in np.show_config("dicts")["SIMD Extensions"]["found"] else "avx2"
MOST_WORK = 4e8  # of the commonest kind in one network, so that the sweep takes minutes
MOST_INPUT = 2e6  # elements
ROUNDS = 5
CALL = "call"  # the kind of work of starting a run, which no node accounts for


def operations(model: onnx.ModelProto | Path, feed: dict[str, np.ndarray]) -> list[Operation]:
    """Describe a model as the planner would."""
    net = load(model).net
    seen, _ = observe(Engine(), net, [], feed)
    return [described.operation for described in describe_net(net, seen)]


def session(model: onnx.ModelProto | Path, threads: int) -> ort.InferenceSession:
    """Open a model with onnxruntime's default options. With 0 threads, it picks their number too."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    return ort.InferenceSession(model if isinstance(model, Path) else model.SerializeToString(), options)


def seconds(running: ort.InferenceSession, feed: dict[str, np.ndarray], at_least: float) -> float:
    """Return the median time of the runs that fill `at_least` seconds, after one that warms the caches."""
    running.run(None, feed)
    times: list[float] = []
    while not times or sum(times) < at_least:
        start = perf_counter()
        running.run(None, feed)
        times.append(perf_counter() - start)
    return float(np.median(times))


class ReferenceConv:
    """One Conv that is timed beside every network, since other load can halve a core's speed for seconds."""

    def __init__(self) -> None:
        network = Network(np.random.default_rng(0), [1, 32, 24, 24])
        network.conv(32, 32, 3)
        self._session = session(network.model(), 1)
        self._feed = {"x": np.ones(network.shape, np.float32)}
        self.times: list[float] = []

    def relative_time(self, running: ort.InferenceSession, feed: dict[str, np.ndarray]) -> float:
        """Return the time of a network as a multiple of the Conv's."""
        ratios = []
        for _ in range(ROUNDS):
            self.times.append(seconds(self._session, self._feed, 0.001))
            ratios.append(seconds(running, feed, 0.002) / self.times[-1])
        return float(np.median(ratios))


def amounts(found: list[Operation]) -> Counter[str]:
    total = Counter({CALL: 1})
    for operation in found:
        for work in operation.work(cpus.CPUS[HOST].block):
            total[work.kind] += float(work.amount)
    return +total


def sweep(count: int) -> list[tuple[str, list[Operation], float]]:
    """Return the family, the operations and the measured nanoseconds of each of `count` networks."""
    rng = np.random.default_rng(0)
    families = [family for family, share in FAMILIES.items() for _ in range(share)]
    reference = ReferenceConv()
    measured = []
    while len(measured) < count:
        family = families[len(measured) % len(families)]
        network = family(rng, rng.random() < 0.45)
        weights = sum(np.size(constant) for constant in network.constants.values())
        positions = np.prod(network.shape) / network.shape[1 if "conv" in family.__name__ else -1]
        if weights * positions > MOST_WORK or np.prod(network.shape) > MOST_INPUT:
            continue
        model = network.model()
        feed = {"x": rng.standard_normal(network.shape, np.float32)}
        name = f"{family.__name__}{', int8' if network.int8 else ''}"
        running = session(model, 1)
        for output, value in zip(model.graph.output, running.run(None, feed)):
            kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            output.CopyFrom(onnx.helper.make_tensor_value_info(output.name, kind, value.shape))
        measured.append((name, operations(model, feed), reference.relative_time(running, feed)))
    undisturbed = 1e9 * np.quantile(reference.times, 0.05)
    return [(name, found, ratio * undisturbed) for name, found, ratio in measured]


def fit(rows: list[Counter[str]], times: np.ndarray) -> dict[str, float]:
    """Return the rates of least relative error, none negative. Networks that fit badly are weighted down."""
    kinds = sorted({kind for row in rows for kind in row})
    design = np.array([[row[kind] for kind in kinds] for row in rows]) / times[:, None]
    scale = design.max(0)
    weights = np.ones(len(rows))
    for _ in range(10):
        rates = nnls(design / scale * weights[:, None], weights, maxiter=100 * len(kinds))[0] / scale
        errors = np.log(design @ rates)
        weights = (1 + np.square(errors / 0.2)) ** -0.5
    found = {kind: float(f"{rate:.3g}") for kind, rate in zip(kinds, rates)}
    found["element other"] = float(np.median([rate for kind, rate in found.items() if kind.startswith("element")]))
    return found


def main(measured: list[tuple[str, list[Operation], float]]) -> None:
    names, described, times = zip(*measured)
    rows = [amounts(found) for found in described]
    rates = fit(rows, np.array(times))
    errors = np.array([sum(rates[kind] * row[kind] for kind in row) / time - 1 for row, time in zip(rows, times)])
    common.header("Networks", "Count", "Median error", "Ninth decile")
    for name in sorted(set(names)):
        own = np.abs(errors[np.array(names) == name])
        common.row(name, len(own), f"{np.median(own):.0%}", f"{np.quantile(own, 0.9):.0%}")
    path = Path(cpus.__file__).with_name("rates.json")
    table = json.loads(path.read_text())
    table[HOST]["rates"] = dict(sorted(rates.items()))
    path.write_text(json.dumps(table, indent=2) + "\n")


if __name__ == "__main__":
    main(sweep(int(sys.argv[1]) if sys.argv[1:] else 2940))
