"""Sets `onnx-merge --quantize` beside onnxruntime's own quantiser, each on one thread.

    python benchmarks/quantise.py CASE_FOLDER... [options of the command]

The plain quantiser runs in the scheme that suits the model: static if Convs hold most of the weights, and else dynamic.
Its weights of ±127 overflow on an x86 CPU without VNNI. So that this does not count against it, its outputs are
computed with the session option that avoids the overflow, and it is timed without.

A case may have no labels. "Changed" is then the error of its first output, as a percentage of that output's spread.
With classes it is the percentage of answers that change, and with pairs of sentences 100 × (1 - cosine).
"""

import itertools
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path
from time import thread_time

from common import Case, command, header, pooled, row

# isort: split
import numpy as np
import onnx
import onnxruntime as ort
import onnxslim
from onnxruntime import quantization as q

SAMPLES = 128  # for the plain quantiser's static ranges
BATCHES = 1, 16
SECONDS = 3  # of timing, for each batch size
Feed = dict[str, np.ndarray]


def samples(data: Feed) -> list[Feed]:
    count = len(next(iter(data.values())))
    return [{name: x[at : at + 1] for name, x in data.items()} for at in range(count)]


class Reader(q.CalibrationDataReader):
    def __init__(self, data: Feed) -> None:
        self._feeds = iter(samples(data)[:SAMPLES])

    def get_next(self) -> Feed | None:
        return next(self._feeds, None)


def quantise_plainly(case: Case, data: Feed, out: Path) -> str:
    """Write the plain quantiser's model, and return the name of its scheme."""
    model = onnxslim.slim(onnx.load(case.model))
    if max(entry.version for entry in model.opset_import if not entry.domain) < 13:
        model = onnx.version_converter.convert_version(model, 13)
        model.ir_version = max(model.ir_version, 7)
    onnx.save(model, out)
    weights = Counter()
    for tensor in model.graph.initializer:
        weights["static" if len(tensor.dims) > 2 else "dynamic"] += np.prod(tensor.dims)
    ((scheme, _),) = weights.most_common(1)
    if scheme == "static":
        q.quantize_static(out, out, Reader(data), per_channel=True, activation_type=q.QuantType.QUInt8)
    else:
        q.quantize_dynamic(out, out, ["MatMul", "Gather", "Attention"], per_channel=True)
    return scheme


def session(model: Path, without_overflow: bool = False) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", str(int(without_overflow)))
    return ort.InferenceSession(model, options)


def first_output(runner: ort.InferenceSession, feed: Feed) -> np.ndarray:
    return np.concatenate([runner.run(None, sample)[0] for sample in samples(feed)])


def changed(old: np.ndarray, new: np.ndarray, feed: Feed, labels: np.ndarray | None) -> float:
    if labels is None:
        return 100 * float(np.linalg.norm(new - old) / np.linalg.norm(old - old.mean(0)))
    if labels.dtype.kind == "f":
        return 100 * float(1 - (pooled(old, feed) * pooled(new, feed)).sum(1).mean())
    return 100 * float((old.reshape(len(old), -1).argmax(1) != new.reshape(len(new), -1).argmax(1)).mean())


def speed_ups(models: list[Path], data: Feed, size: int) -> list[float | str]:
    """Return how many times as fast as the first model each other one is, in CPU time. They take turns."""
    sessions = [session(model) for model in models]
    fixed = sessions[0].get_inputs()[0].shape[0]
    if isinstance(fixed, int) and fixed != size:
        return ["–"] * (len(models) - 1)
    feed = {name: x[:size] for name, x in data.items()}
    rounds = []
    end = thread_time() + SECONDS
    while len(rounds) < 3 or thread_time() < end:
        times = []
        for each in sessions:
            start = thread_time()
            each.run(None, feed)
            times.append(thread_time() - start)
        rounds.append(times[0] / np.array(times[1:]))
    return np.median(rounds[1:], axis=0).tolist()


def compare(case: Case, options: list[str], folder: Path) -> None:
    data = dict(np.load(case.calibration))
    feed = dict(np.load(case.folder / "test.npz"))
    labels = feed.pop("labels", None)
    plain = folder / "plain.onnx"
    ours = folder / "ours.onnx"
    scheme = quantise_plainly(case, data, plain)
    command(case.model, ours, "--data", case.calibration, "--quantize", "--threads", 1, *options)

    original = first_output(session(case.model), feed)
    speeds = [speed_ups([case.model, plain, ours], data, size) for size in BATCHES]
    for index, (model, name) in enumerate([(plain, f"plain, {scheme}"), (ours, "`--quantize`")]):
        found = first_output(session(model, without_overflow=model == plain), feed)
        loss = changed(original, found, feed, labels)
        row(case.folder.name, name, loss, *(each[index] for each in speeds), model.stat().st_size / 1e6)


def main(arguments: list[str]) -> None:
    folders = list(itertools.takewhile(lambda word: not word.startswith("-"), arguments))
    if not folders:
        sys.exit(__doc__)
    logging.disable(logging.WARNING)
    header("Case", "Model", "Changed", *(f"Speed-up, batch {size}" for size in BATCHES), "MB")
    for name in folders:
        with tempfile.TemporaryDirectory() as folder:
            compare(Case(Path(name)), arguments[len(folders) :], Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
