"""What the benchmarks share: labelled cases on disk, scoring, and tables.

A case is a folder with `model.onnx`, `calibration.npz` (inputs by name) and `test.npz` (inputs, and `labels`).
Float labels are the similarities of consecutive pairs of inputs.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from time import perf_counter

import onnx_merge  # noqa: F401 (switches telemetry off, so it comes before onnxruntime)

# isort: split
import numpy as np
import onnx
import onnxruntime as ort
from scipy.stats import spearmanr

CACHE = Path.home() / ".cache" / "onnx-merge-benchmarks"
CACHE.mkdir(parents=True, exist_ok=True)
Model = Path | onnx.ModelProto


def outputs(model: Model, feed: Mapping[str, np.ndarray], size: int = 32) -> Iterator[np.ndarray]:
    """The first output, batch by batch."""
    options = ort.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(model if isinstance(model, Path) else model.SerializeToString(), options)
    size = 1 if session.get_inputs()[0].shape[0] == 1 else size
    for start in range(0, len(next(iter(feed.values()))), size):
        yield session.run(None, {name: x[start : start + size] for name, x in feed.items()})[0]


def predictions(model: Model, feed: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.concatenate([y.reshape(len(y), -1).argmax(1) for y in outputs(model, feed)])


def pooled(tokens: np.ndarray, feed: Mapping[str, np.ndarray]) -> np.ndarray:
    """The mean of each sentence's tokens, scaled to a length of 1."""
    vectors = (tokens * feed["attention_mask"][..., None]).sum(1)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


@dataclass
class Case:
    folder: Path

    @property
    def model(self) -> Path:
        return (self.folder / "model.onnx").resolve()

    @property
    def calibration(self) -> Path:
        return self.folder / "calibration.npz"

    @cached_property
    def _test(self) -> dict[str, np.ndarray]:
        return dict(np.load(self.folder / "test.npz"))

    def score(self, model: Model) -> float:
        """Top-1 in percent or, for pairs of sentences, 100 × the rank correlation of their mean tokens' cosines."""
        feed = dict(self._test)
        if (labels := feed.pop("labels")).dtype.kind != "f":
            return 100 * float((predictions(model, feed) == labels).mean())
        vectors = pooled(np.concatenate(list(outputs(model, feed))), feed)
        return 100 * float(spearmanr((vectors[::2] * vectors[1::2]).sum(1), labels).statistic)


def cases() -> list[Case]:
    """The folders on the command line, or else the networks that `train.py` made."""
    folders = [Path(argument) for argument in sys.argv[1:]] or sorted(CACHE.glob("cases/*"))
    if not folders:
        sys.exit("give case folders, or run benchmarks/train.py first")
    return [Case(folder) for folder in folders]


def command(*arguments: object) -> tuple[float, int]:
    """Seconds and peak resident bytes of one run of the command. Needs GNU time."""
    with tempfile.NamedTemporaryFile("r") as usage:
        start = perf_counter()
        tool = [sys.executable, "-m", "onnx_merge", "--quiet", *map(str, arguments)]
        subprocess.run(["time", "-o", usage.name, "-f", "%M", *tool], check=True)
        return perf_counter() - start, 1024 * int(usage.read())


def row(*cells: object) -> None:
    print("|", " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def header(*names: str) -> None:
    row(*names)
    print("|" + "---|" * len(names))
