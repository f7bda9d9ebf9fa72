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
LEAST_ROUNDS, PATIENCE = 3, 2.0  # slow models get fewer rounds, after this many seconds


def _time(session: Session, feed: Feed) -> float:
    """A quick model is timed on its second run, once it has the caches back from the other."""
    for _ in range(2):
        start = perf_counter()
        session.run(feed)
        if (spent := perf_counter() - start) > SECONDS / 10:
            break
    return 1000 * spent


def latencies(
    before: Session, after: Session, feed: Feed, care: int = 1
) -> tuple[tuple[float, float], tuple[float, float, float]]:
    """Each model's median milliseconds, and the lowest, median and highest of after/before over the rounds.

    The two take turns at every run, so that other load on the machine slows both alike. Both should have run before.
    """
    rounds: list[tuple[float, float]] = []
    start = perf_counter()
    while len(rounds) < care * (ROUNDS if perf_counter() - start < PATIENCE else LEAST_ROUNDS):
        times: dict[Session, list[float]] = {before: [], after: []}
        end = perf_counter() + SECONDS
        while not times[before] or perf_counter() < end:
            for session in (after, before) if (len(rounds) + len(times[before])) % 2 else (before, after):
                times[session].append(_time(session, feed))
        rounds.append((median(times[before]), median(times[after])))
    ratios = [new / old for old, new in rounds]
    return (median(old for old, _ in rounds), median(new for _, new in rounds)), (
        min(ratios),
        median(ratios),
        max(ratios),
    )


def profile(engine: Engine, model: bytes | Path, feed: Feed, names: Collection[str]) -> dict[str, float]:
    """Median microseconds by node name. onnxruntime names a fused node after one of its parts, with a suffix."""
    with tempfile.TemporaryDirectory(prefix="onnx-merge-") as folder:
        session = engine.open(model, profile=Path(folder, "profile"))
        for _ in range(ROUNDS):
            session.run(feed)
        events = json.loads(session.end_profiling().read_bytes(), strict=False)
    runs: dict[str, list[float]] = {}
    for event in (event for event in events if event["name"].endswith("_kernel_time")):
        runs.setdefault(event["name"].removeprefix("fused "), []).append(event["dur"])
    found: dict[str, float] = {}
    for name, times in runs.items():
        if stems := [name[: cut.start()] for cut in re.finditer("[_/]", name) if name[: cut.start()] in names]:
            found[stems[-1]] = found.get(stems[-1], 0) + median(times)
    return found
