"""Times models as they would be written, on the user's provider, threads and input size."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from ..arrays import Feed
from ..graph.core.export import export
from ..graph.core.inputs import Input
from ..graph.core.net import Net
from ..graph.core.parts import Parts
from ..io.load import MAX_FILE_BYTES, Loaded
from ..io.save import write_external
from ..runtime.engine import Engine, Session
from ..settings import SETTINGS
from ..subgraphs import ModelView
from . import stopwatch

EXTERNAL_FROM_BYTES = 2**28  # a result this large keeps its weights apart, if the input did
FRAMING_BYTES = 2**24  # of a file, left for the names and headers that the size of the weights leaves out


def timed_feed(inputs: list[Input], example: Feed) -> Feed:
    """Return the feed to time a model on: one sample, repeated to fill any `--input-shape`."""
    asked = {spec.name: spec.shape for spec in inputs if spec.shape}
    feed = dict(example)
    for spec in inputs:
        x = example[spec.name]
        if not x.size:
            continue
        # An input without a shape of its own follows one that it resembles, as a mask follows its ids.
        alike = [shape for name, shape in asked.items() if example[name].shape == x.shape and spec.accepts(shape)]
        for axis, size in enumerate(spec.shape or next(iter(alike), ())):
            x = x.take(range(size), axis, mode="wrap")
        feed[spec.name] = x
    return feed


class Timer:
    """Opens edited copies of a loaded model as they would be written, and times them against the original.

    `speedup` and `profile` take a working net of the view. The other methods take a whole model.
    """

    def __init__(self, engine: Engine, loaded: Loaded, feed: Feed, care: int, view: ModelView | None = None) -> None:
        """`care` multiplies the rounds of timing. Without a `view`, every net is taken for a whole model."""
        self.engine = replace(engine, rebatched=frozenset(), skip_prepacking=loaded.bytes > 2 * SETTINGS.memory)
        self._loaded = loaded
        self._feed = feed
        self._care = care
        self._view = view
        self._most_inline_bytes = EXTERNAL_FROM_BYTES if loaded.weight_files else MAX_FILE_BYTES - FRAMING_BYTES

    @cached_property
    def original(self) -> Session:
        """A session for the model as it came."""
        source = self._loaded.source
        if isinstance(source, Path) and not (source.is_symlink() and self._loaded.weight_files):
            return self.engine.open(source)
        with self.written(export(self._loaded.original)) as (model, _):
            return self.engine.open(model)

    def exported(self, net: Net) -> Parts:
        """Return what would be written for a net. One that nothing has edited keeps its local functions."""
        return export(self._loaded.original if net.is_same(self._loaded.net) else net)

    @contextmanager
    def written(self, parts: Parts) -> Iterator[tuple[bytes | Path, int]]:
        """Give a model as onnxruntime takes it, with its size in bytes. A large one goes to temporary files."""
        if parts.weight_bytes + parts.model.ByteSize() <= self._most_inline_bytes:
            content = parts.whole().SerializeToString(deterministic=True)
            yield content, len(content)
            return
        with tempfile.TemporaryDirectory(prefix="onnx-merge-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "model.onnx")
            write_external(parts, path, "model.onnx.data")
            yield path, sum(file.stat().st_size for file in Path(folder).iterdir())

    def open(self, net: Net) -> Session:
        """Return a session for a net as it would be written."""
        with self.written(self.exported(net)) as (model, _):
            return self.engine.open(model)

    def latencies(self, session: Session) -> tuple[tuple[float, float], tuple[float, float, float]]:
        """Time a session against the original.

        Returns the median milliseconds of the original and of the session, and the lowest, median and highest ratio
        of the second to the first over several rounds.
        """
        for warming_up in (self.original, session):
            warming_up.run(self._feed)
        return stopwatch.latencies(self.original, session, self._feed, self._care)

    def speedup(self, net: Net) -> float:
        """Return how many times as fast as the original the model of a working net runs."""
        session = self.open(self._view.fold(net) if self._view else net)
        _, (_, median_ratio, _) = self.latencies(session)
        return 1 / median_ratio

    def profile(self, net: Net) -> dict[str, float]:
        """Return the time that onnxruntime spends on the way to each value of a working net, by the value's name.

        It is empty where one run does not stand for all, so that the modelled times stand.
        """
        if self._view and not self._view.one_run_is_typical:
            return {}
        parts = export(net)
        for node in parts.model.graph.node:
            node.name = node.output[0]
        with self.written(parts) as (model, _):
            return stopwatch.profile(self.engine, model, self._feed, set(net.producer))
