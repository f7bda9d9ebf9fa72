"""Sets the speed-ups that the latency model predicts beside those measured, on whole models that its fit did not see.

    python benchmarks/latency.py MODEL.onnx [...]

Each model is compressed without data in three ways, and timed with onnxruntime's default session options: on one
thread, which the model predicts, and on as many as onnxruntime picks. The compressed models are cached.
"""

import sys
from pathlib import Path

from common import CACHE, header, row

# isort: split
import numpy as np
from latency_fit import CALL, HOST, operations, seconds, session

import onnx_merge
from onnx_merge.costs.cpus import CPUS

TARGETS = {"float": {"macs": 0.5}, "int8": {"quantize": True}, "both": {"macs": 0.5, "quantize": True}}
TOKENS = 64  # the length of a dynamic axis, but for the batch
TOLERANCE = 0.1
ROUNDS = 9
ROUND = 0.05  # seconds


def compressed(model: Path, target: str) -> Path | None:
    """Return the model at a target, or None where it has no such form."""
    path = CACHE / "latency" / f"{model.stem}.{target}.onnx"
    path.parent.mkdir(exist_ok=True)
    if not path.exists():
        try:
            onnx_merge.compress(model, effort="quick", samples=8, max_error=np.inf, **TARGETS[target]).save(path)
        except onnx_merge.OnnxMergeError as error:
            print(f"{model.stem}, {target}: {error}", file=sys.stderr)
            return None
    return path


def sample(model: Path) -> dict[str, np.ndarray]:
    """Make one input: noise for floats, and ones for ids and masks."""
    feed = {}
    for spec in session(model, 1).get_inputs():
        shape = [size if isinstance(size, int) and size > 0 else TOKENS for size in spec.shape]
        shape[0] = spec.shape[0] if isinstance(spec.shape[0], int) and spec.shape[0] > 0 else 1
        if "float" in spec.type:
            feed[spec.name] = np.random.default_rng(0).standard_normal(shape, np.float32)
        else:
            feed[spec.name] = np.ones(shape, np.int64)
    return feed


def predicted(model: Path, feed: dict[str, np.ndarray]) -> float:
    cpu = CPUS[HOST]
    return cpu.rates[CALL] + float(cpu.time(operations(model, feed)))


def measured(before: Path, after: Path, feed: dict[str, np.ndarray], threads: int) -> float:
    """Return the median speed-up over rounds in which the two models take turns."""
    old = session(before, threads)
    new = session(after, threads)
    return float(np.median([seconds(old, feed, ROUND) / seconds(new, feed, ROUND) for _ in range(ROUNDS)]))


def main(models: list[Path]) -> None:
    header("Model", "Target", "Predicted", "One thread", "Default threads")
    errors = []
    for model in models:
        feed = sample(model)
        whole = predicted(model, feed)
        for target in TARGETS:
            result = compressed(model, target)
            if result:
                prediction = whole / predicted(result, feed)
                speedups = [measured(model, result, feed, threads) for threads in (1, 0)]
                errors.append(np.abs(prediction / np.array(speedups) - 1))
                row(model.stem, target, prediction, *speedups)
    for name, own in zip(("one thread", "default threads"), np.transpose(errors)):
        close = (own <= TOLERANCE).sum()
        print(f"\n{name}: {close} of {len(own)} within {TOLERANCE:.0%}; median error {np.median(own):.0%}")


if __name__ == "__main__":
    main([Path(argument) for argument in sys.argv[1:]])
