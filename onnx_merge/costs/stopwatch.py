"""Measures how long models take in onnxruntime."""

import json
import re
import tempfile
from collections.abc import Collection
from pathlib import Path
from statistics import median
from time import perf_counter

from ..arrays import Feed
from ..runtime.engine import Engine, Session

SECONDS = 0.02  # of one round
ROUNDS = 5
LEAST_ROUNDS = 3  # for slow models
PATIENCE = 2.0  # seconds, after which a model counts as slow


def latencies(
    before: Session, after: Session, feed: Feed, care: int = 1
) -> tuple[tuple[float, float], tuple[float, float, float]]:
    """Return each model's median milliseconds, and the lowest, median and highest of after/before over the rounds.

    `care` multiplies the number of rounds. Both models should have run before.
    """
    old: list[float] = []
    new: list[float] = []
    start = perf_counter()
    while len(old) < care * (ROUNDS if perf_counter() - start < PATIENCE else LEAST_ROUNDS):
        times = _round([after, before] if len(old) % 2 else [before, after], feed)
        old.append(times[before])
        new.append(times[after])
    ratios = [new_time / old_time for old_time, new_time in zip(old, new)]
    return (median(old), median(new)), (min(ratios), median(ratios), max(ratios))


def _round(sessions: list[Session], feed: Feed) -> dict[Session, float]:
    """Return each session's median milliseconds. They take turns at every run, so that other load slows both alike."""
    times: dict[Session, list[float]] = {session: [] for session in sessions}
    end = perf_counter() + SECONDS
    while True:
        for session in sessions:
            times[session].append(_milliseconds(session, feed))
        if perf_counter() >= end:
            return {session: median(own) for session, own in times.items()}
        sessions = sessions[::-1]


def _milliseconds(session: Session, feed: Feed) -> float:
    """Time one run. A quick model is timed on its second, once it has the caches back from the other."""
    for _ in range(2):
        start = perf_counter()
        session.run(feed)
        spent = perf_counter() - start
        if spent > SECONDS / 10:
            break
    return 1000 * spent


def profile(engine: Engine, model: bytes | Path, feed: Feed, names: Collection[str]) -> dict[str, float]:
    """Return the median microseconds of the nodes with these `names`, by onnxruntime's profiler.

    onnxruntime names a fused node after one of its parts, with a suffix. Its time goes to that part.
    """
    with tempfile.TemporaryDirectory(prefix="onnx-merge-") as folder:
        session = engine.open(model, profile=Path(folder, "profile"))
        for _ in range(ROUNDS):
            session.run(feed)
        events = json.loads(session.end_profiling().read_bytes(), strict=False)
    durations: dict[str, list[float]] = {}
    for event in events:
        if event["name"].endswith("_kernel_time"):
            durations.setdefault(event["name"].removeprefix("fused "), []).append(event["dur"])
    found: dict[str, float] = {}
    for kernel, times in durations.items():
        stems = [kernel[: separator.start()] for separator in re.finditer("[_/]", kernel)]
        known = [stem for stem in stems if stem in names]
        if known:
            longest = known[-1]
            found[longest] = found.get(longest, 0) + median(times)
    return found
