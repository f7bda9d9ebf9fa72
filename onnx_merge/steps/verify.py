"""Checks the model exactly as it will be written: the full checker, then runs in onnxruntime at two sizes."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Feed
from ..data.samples import Batch
from ..errors import ModelError
from ..graph.export import Parts, export
from ..graph.net import RANDOM_OPS, Net
from ..model.load import MAX_FILE_BYTES, Loaded
from ..model.save import write_external
from ..model.validate import check_result
from ..runtime.engine import Engine
from ..runtime.latency import latency
from ..runtime.stages import Stages
from .job import Job

EXTERNAL_FROM_BYTES = 2**28  # a result this large keeps its weights apart, if the input did


@dataclass
class Verified:
    parts: Parts
    content: bytes | None  # None where the weights go into a file of their own
    bytes: int
    latency_ms: tuple[float, float]


def verify(job: Job, loaded: Loaded, net: Net) -> Verified:
    engine, parts = replace(job.engine, rebatched=frozenset()), export(net)
    lean = loaded.bytes > 2**30
    source = loaded.source if isinstance(loaded.source, Path) else export(loaded.net)
    with _materialised(source, loaded.bytes > MAX_FILE_BYTES - 2**24) as (model, _):
        before, slow = _run(engine, model, job.feeds, lean)
    limit = EXTERNAL_FROM_BYTES if loaded.weight_files else MAX_FILE_BYTES - 2**24
    with _materialised(parts, parts.weight_bytes + parts.model.ByteSize() > limit) as (model, size):
        check_result(model)
        after, fast = _run(engine, model, job.feeds, lean)
    for old, new in zip(before, after):
        _compare_shapes(job, old, new)
    _compare_values(job, engine, net, after[0])
    return Verified(parts, model if isinstance(model, bytes) else None, size, (slow, fast))


@contextmanager
def _materialised(source: Path | Parts, external: bool) -> Iterator[tuple[bytes | Path, int]]:
    if isinstance(source, Path):
        yield source, 0
    elif not external:
        yield (content := source.whole().SerializeToString(deterministic=True)), len(content)
    else:
        with tempfile.TemporaryDirectory(prefix="onnx-merge-") as folder:
            write_external(source, Path(folder, "model.onnx"), "model.onnx.data")
            yield Path(folder, "model.onnx"), sum(file.stat().st_size for file in Path(folder).iterdir())


def _run(engine: Engine, model: bytes | Path, feeds: list[Feed], lean: bool) -> tuple[list[dict[str, Any]], float]:
    session = engine.open(model, lean=lean)
    return [session.run(feed) for feed in feeds], latency(session, feeds[0])


def _depends_on(job: Job, name: str, ops: set[str]) -> bool:
    return any(node.op in ops for node in job.structure.net.upstream([name]))


def _compare_shapes(job: Job, old: dict[str, Any], new: dict[str, Any]) -> None:
    for name, y in old.items():
        if not isinstance(y, np.ndarray):
            continue
        counted = {"NonMaxSuppression", "NonZero", "Compress", "Unique", "Loop", "If"}  # their sizes follow the values
        if y.shape != new[name].shape and not _depends_on(job, name, counted):
            raise ModelError(f"narrowing changed the shape of the output '{name}', so nothing was written")
        if y.dtype.kind == "f" and np.isfinite(y).all() and not np.isfinite(new[name]).all():
            raise ModelError(f"after narrowing, the output '{name}' overflows {y.dtype}, so nothing was written")


def _compare_values(job: Job, engine: Engine, net: Net, written: dict[str, Any]) -> None:
    """The error was measured on `net`, so the exported model must compute what `net` does."""
    unsteady = RANDOM_OPS | {
        "ArgMax",
        "ArgMin",
        "TopK",
        "NonMaxSuppression",
        "NonZero",
        "Dropout",
        "Round",
        "DynamicQuantizeLinear",
        "QuantizeLinear",
    }
    names = [name for name in net.outputs if job.structure.seen.is_float(name) and not _depends_on(job, name, unsteady)]
    (values,) = Stages(engine, net, [Batch.of(job.feeds[0])], []).fetch(names)
    for name in names:
        expected, found = (np.nan_to_num(y.astype(float), posinf=0, neginf=0) for y in (values[name], written[name]))
        if expected.shape != found.shape or np.linalg.norm(expected - found) > 0.05 * np.linalg.norm(expected) + 1e-4:
            raise ModelError(f"the exported model differs from the measured one at '{name}', so nothing was written")
