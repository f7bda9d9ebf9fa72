"""Times models as they would be written, on the user's provider, threads and input size."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ..arrays import Feed
from ..graph.core.export import Parts, export
from ..graph.core.net import Net
from ..io.load import MAX_FILE_BYTES, Loaded
from ..io.save import write_external
from ..runtime.engine import Engine, Session
from ..settings import SETTINGS
from . import stopwatch as latency

EXTERNAL_FROM_BYTES = 2**28  # a result this large keeps its weights apart, if the input did


class Timer:
    def __init__(self, engine: Engine, loaded: Loaded, feed: Feed, care: int) -> None:
        """`care` multiplies the rounds of timing."""
        self.engine = replace(engine, rebatched=frozenset(), lean=loaded.bytes > 2 * SETTINGS.memory)
        self._loaded, self._feed, self._care = loaded, feed, care
        self._limit = EXTERNAL_FROM_BYTES if loaded.weight_files else MAX_FILE_BYTES - 2**24

    @cached_property
    def original(self) -> Session:
        source = self._loaded.source
        if isinstance(source, Path) and not (source.is_symlink() and self._loaded.weight_files):
            return self.engine.open(source)
        with self.written(export(self._loaded.original)) as (model, _):
            return self.engine.open(model)

    def exported(self, net: Net) -> Parts:
        """A net that nothing has edited keeps its local functions."""
        return export(self._loaded.original if net.is_same(self._loaded.net) else net)

    @contextmanager
    def written(self, parts: Parts) -> Iterator[tuple[bytes | Path, int]]:
        """The model as onnxruntime takes it, and its size."""
        if parts.weight_bytes + parts.model.ByteSize() <= self._limit:
            yield (content := parts.whole().SerializeToString(deterministic=True)), len(content)
            return
        with tempfile.TemporaryDirectory(prefix="onnx-merge-", ignore_cleanup_errors=True) as folder:
            write_external(parts, Path(folder, "model.onnx"), "model.onnx.data")
            yield Path(folder, "model.onnx"), sum(file.stat().st_size for file in Path(folder).iterdir())

    def open(self, net: Net) -> Session:
        with self.written(self.exported(net)) as (model, _):
            return self.engine.open(model)

    def latencies(self, session: Session) -> tuple[tuple[float, float], tuple[float, float, float]]:
        for each in (self.original, session):
            each.run(self._feed)
        return latency.latencies(self.original, session, self._feed, self._care)

    def speedup(self, net: Net) -> float:
        return 1 / self.latencies(self.open(net))[1][1]

    def profile(self, net: Net) -> dict[str, float]:
        """The time that onnxruntime spends on the way to each value, by its name."""
        parts = export(net)
        for node in parts.model.graph.node:
            node.name = node.output[0]
        with self.written(parts) as (model, _):
            return latency.profile(self.engine, model, self._feed, set(net.producer))
