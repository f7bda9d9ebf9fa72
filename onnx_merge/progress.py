"""Tells the caller how far a run has come."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar

Progress = Callable[[str, int, int], None]  # task, done, total

listener: ContextVar[Progress | None] = ContextVar("listener", default=None)


def announce(task: str, done: int = 0, total: int = 1) -> None:
    if tell := listener.get():
        tell(task, done, total)


def track[T](task: str, items: Sequence[T]) -> Iterator[T]:
    for done, item in enumerate(items):
        announce(task, done, len(items))
        yield item
    announce(task, len(items), len(items))
