"""Holds the default gate's verdicts against the true loss of the worst output or class, on small made-up tasks.

    python benchmarks/outputs.py [--rows N] [--seeds N] [TASK ...]

Each task trains an MLP with scikit-learn. `--rows 0` runs without data. A run counts as ruined if any one of its
scores (an R², an F1, a rare class's recall) falls by over 10%, and as harmless if none falls by over 2%.
"""

import argparse
import pickle
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from common import CACHE, header, outputs, row

from onnx_merge import compress

# isort: split
import numpy as np
import onnx
from onnx import helper, numpy_helper
from sklearn import datasets, metrics
from sklearn.neural_network import MLPClassifier, MLPRegressor

TRAINING, TESTING, SPARE = 30_000, 60_000, 30_000
ROWS = TRAINING + TESTING + SPARE
BUDGETS = (0.8, 0.6, 0.45, 0.3, 0.2, 0.1)


@dataclass
class Task:
    model: onnx.ModelProto
    x: np.ndarray
    y: np.ndarray
    score: Callable  # (inputs, labels, outputs) -> a score for each output or class

    def scores(self, model):
        x, y = self.x[-TESTING:], self.y[-TESTING:]
        return np.atleast_1d(self.score(x, y, np.concatenate(list(outputs(model, {"x": x}, 4096)))))


def trained(kind, x, y, ending=None, hidden=(96, 48), scale=1.0):
    with warnings.catch_warnings(action="ignore"):
        net = kind(hidden_layer_sizes=hidden, max_iter=15, learning_rate_init=0.003, random_state=0)
        net.fit(x[:TRAINING], y[:TRAINING])
    net.coefs_[-1] *= scale
    net.intercepts_[-1] *= scale
    nodes, weights, value = [], [], "x"
    for at, (weight, bias) in enumerate(zip(net.coefs_, net.intercepts_)):
        weights.append(numpy_helper.from_array(weight.astype(np.float32), f"w{at}"))
        weights.append(numpy_helper.from_array(bias.astype(np.float32), f"b{at}"))
        nodes.append(helper.make_node("Gemm", [value, f"w{at}", f"b{at}"], [f"h{at}"]))
        activation = "Relu" if at < len(hidden) else ending or "Identity"
        value = f"a{at}"
        nodes.append(helper.make_node(activation, [f"h{at}"], [value]))
    first = helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, ["n", x.shape[1]])
    last = helper.make_tensor_value_info(value, onnx.TensorProto.FLOAT, ["n", len(bias)])
    graph = helper.make_graph(nodes, "task", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def curved(x, count):
    """Smooth functions of the inputs, each of deviation 1."""
    y = np.sin(x @ normal(1, x.shape[1], 20) / x.shape[1] ** 0.5) @ normal(2, 20, count)
    return (y / y.std(0)).astype(np.float32)


def each_r2(x, y, out):
    return metrics.r2_score(y, out, multioutput="raw_values")


def each_f1(threshold, x, y, out):
    return [metrics.f1_score(truth, said > threshold) for truth, said in zip(y.reshape(len(y), -1).T, out.T)]


def rare_recalls(x, y, out):
    shares = np.bincount(y) / len(y)
    return metrics.recall_score(y, out.argmax(1), average=None)[shares < 0.5 / len(shares)]


def anomaly_precision(x, y, out):
    return metrics.average_precision_score(y, np.square(out - x).sum(1))


def forecast_skill(x, y, out):
    start = x[:, : y.shape[1]]
    return each_r2(x, y - start, out - start)


def units(count):
    x = normal(0, ROWS, 16)
    y, scale = curved(x, count), np.geomspace(0.01, 1e4, count)
    return Task(trained(MLPRegressor, x, y, scale=scale), x, y * scale, each_r2)


def tags(ending):
    x = normal(0, ROWS, 24)
    strength = curved(x, 12) + 0.15 * normal(3, ROWS, 12)
    y = np.stack([s > np.quantile(s, 1 - share) for s, share in zip(strength.T, np.geomspace(0.02, 0.3, 12))], 1)
    return Task(trained(MLPClassifier, x, y, ending), x, y, partial(each_f1, 0.5 if ending else 0))


def classes(shares, ending="Softmax"):
    x, y = datasets.make_classification(
        ROWS, 24, n_informative=14, n_classes=len(shares), n_clusters_per_class=3, weights=shares / np.sum(shares),
        flip_y=0, class_sep=1.5, random_state=0,
    )  # fmt: skip
    x = (x / x.std(0)).astype(np.float32)
    score = rare_recalls if len(shares) > 2 else partial(each_f1, 0.5 if ending else 0)
    return Task(trained(MLPClassifier, x, y, ending), x, y, score)


def autoencoder():
    clean = curved(normal(0, ROWS, 4), 24) + 0.05 * normal(4, ROWS, 24)
    odd = normal(5, ROWS) > 2
    x = clean + odd[:, None] * (0.12 * normal(6, ROWS, 24))
    return Task(trained(MLPRegressor, clean, clean, hidden=(80, 16, 80)), x, odd, anomaly_precision)


def forecast():
    x = normal(0, ROWS, 12)
    y = x[:, :8] + 0.2 * curved(x, 8)
    return Task(trained(MLPRegressor, x, y), x, y, forecast_skill)


TASKS = {
    "units": partial(units, 5),
    "many_units": partial(units, 40),
    "tags": partial(tags, "Sigmoid"),
    "raw_tags": partial(tags, None),
    "alarm": partial(classes, [97, 3], "Sigmoid"),
    "raw_alarm": partial(classes, [97, 3], None),
    "rare_class": partial(classes, [30, 30, 20, 10, 8, 1.5]),
    "long_tail": partial(classes, 1 / np.arange(1, 13) ** 1.3),
    "autoencoder": autoencoder,
    "forecast": forecast,
}


def load(name):
    path = CACHE / f"outputs_{name}.pickle"
    if not path.exists():
        path.write_bytes(pickle.dumps(TASKS[name]()))
    return pickle.loads(path.read_bytes())


def sweep(task, rows, seeds):
    """For each budget and seed: the share that the worst score lost, and whether the gate writes the model."""
    before = task.scores(task.model)
    lost, written = np.zeros((len(BUDGETS), seeds)), np.zeros((len(BUDGETS), seeds), bool)
    for at, seed in np.ndindex(lost.shape):
        data = np.random.default_rng(seed).permutation(task.x[TRAINING:-TESTING])[:rows] if rows else None
        options = {"effort": "quick", "threads": 1, "max_error": np.inf, "seed": seed}
        result = compress(task.model, macs=BUDGETS[at], data=data, **options)
        lost[at, seed] = (1 - task.scores(result.model) / before).max()
        written[at, seed] = result.report.objection is None
    return lost, written


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--rows", type=int, default=3000)
    parser.add_argument("--seeds", type=int, default=2)
    arguments = parser.parse_args()
    header("Task", *(f"`--macs {budget}`" for budget in BUDGETS), "Ruined and written", "Harmless and written")
    for name in arguments.tasks:
        lost, written = sweep(load(name), arguments.rows, arguments.seeds)
        ruined, harmless = lost > 0.1, lost < 0.02
        counts = [f"{(kind & written).sum()} of {kind.sum()}" for kind in (ruined, harmless)]
        row(name, *(f"{share:.1%}" for share in lost.mean(1)), *counts)


if __name__ == "__main__":
    main()
