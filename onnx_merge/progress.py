"""Tells the caller how far a run has come."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

Progress = Callable[[str, int, int], None]  # is called with a task's title, its steps done, and its total steps

listener: ContextVar[Progress | None] = ContextVar("listener", default=None)


def announce(task: str, done: int = 0, total: int = 1) -> None:
    """Tell the current call's progress callback, if it has one, that `done` of a task's `total` steps are done."""
    callback = listener.get()
    if callback:
        callback(task, done, total)


def track[T](task: str, items: Sequence[T]) -> Iterator[T]:
    """Yield the items, and announce each as one step of the task."""
    for done, item in enumerate(items):
        announce(task, done, len(items))
        yield item
    announce(task, len(items), len(items))
