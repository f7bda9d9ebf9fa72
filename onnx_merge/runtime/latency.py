"""Measures how long a model takes in onnxruntime."""

from statistics import median
from time import perf_counter

from ..arrays import Feed
from .engine import Session

SECONDS = 0.05
LEAST_RUNS = 3


def latency(session: Session, feed: Feed) -> float:
    """The median time of a run, in milliseconds."""
    times: list[float] = []
    start = perf_counter()
    while len(times) < LEAST_RUNS or perf_counter() - start < SECONDS:
        before = perf_counter()
        session.run(feed)
        times.append(perf_counter() - before)
    return 1000 * median(times)
