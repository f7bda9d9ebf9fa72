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
TURN_SHARE = 0.2  # of those, for the runs of one model in a row; a small one needs several to fill the caches
COLD_RUN_SHARE = 2  # times those: a run this long gains nothing from the caches, so one is enough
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
    """Return each session's median milliseconds. They take short turns, so that other load slows both alike."""
    times: dict[Session, list[float]] = {session: [] for session in sessions}
    end = perf_counter() + SECONDS
    while True:
        for session in sessions:
            times[session].append(_milliseconds(session, feed))
        if perf_counter() >= end:
            return {session: median(own) for session, own in times.items()}
        sessions = sessions[::-1]


def _milliseconds(session: Session, feed: Feed) -> float:
    """Time one turn of a model. Only its later runs count, once it has the caches back from the other model."""
    times: list[float] = []
    while True:
        start = perf_counter()
        session.run(feed)
        times.append(perf_counter() - start)
        least_seconds = SECONDS * (TURN_SHARE if len(times) > 1 else COLD_RUN_SHARE)
        if sum(times) >= least_seconds:
            return 1000 * median(times[len(times) // 2 :])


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
