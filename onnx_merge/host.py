"""The process-wide state that a call borrows from the program around it: the warning filters and BLAS's threads.

Calls may overlap in threads and end in any order, so none can simply put back what it found. The first call notes
the host's state, and the last one restores it.
"""

import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from threadpoolctl import ThreadpoolController


@dataclass(frozen=True)
class _HostThreads:
    """A native library's threadpoolctl controller, and the number of threads that the host program had given it."""

    library: Any
    count: int


_lock = threading.Lock()
_muting_calls: list[object] = []  # a token for each running call
_thread_limits: list[int] = []  # the threads that each running call asks for
_host_threads: dict[str, _HostThreads] = {}  # by the library's path


class _MatchesByCallStack(type):
    """A metaclass that answers `issubclass` from the call stack.

    A warning filter applies if the warning's category is a subclass of the filter's. Filters are global to the
    process, so this test is the place where one can tell our threads from the host's.
    """

    def __subclasscheck__(cls, category: type) -> bool:
        """Whether the current thread is running this package's code, or code that it called."""
        frames = traceback.walk_stack(sys._getframe(1))
        modules = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
        return any(module.startswith(f"{__package__}.") for module in modules)


class _OwnWarning(Warning, metaclass=_MatchesByCallStack):
    """As a filter's category, it matches any warning raised under a call, and none of the host's other threads."""


@contextmanager
def muted_warnings() -> Iterator[None]:
    """Ignore the warnings of this call, its worker threads included."""
    token = object()
    try:
        with _lock:
            _muting_calls.append(token)
            warnings.simplefilter("ignore", _OwnWarning)
        yield
    finally:
        with _lock, suppress(ValueError):  # the host may have reset its filters meanwhile
            _muting_calls.remove(token)
            if not _muting_calls:
                filters: Any = warnings.filters
                filters.remove(("ignore", None, _OwnWarning, None, 0))


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """Limit BLAS and OpenMP to `threads` threads. A pool that several calls share gets the least that any asks for."""
    pools = ThreadpoolController()
    shared = [library for library in pools.lib_controllers if not _is_per_thread(library)]
    per_thread_paths = [library.filepath for library in pools.lib_controllers if _is_per_thread(library)]
    per_thread = pools.select(filepath=per_thread_paths)
    try:
        with _lock:
            _thread_limits.append(threads)
            for library in shared:
                _host_threads.setdefault(library.filepath, _HostThreads(library, library.num_threads))
            _resize_shared_pools(pools)
        with per_thread.limit(limits=threads):
            yield
    finally:
        with _lock:
            _thread_limits.remove(threads)
            _resize_shared_pools(pools)


def _is_per_thread(library: Any) -> bool:
    """Whether a limit holds only for the thread that sets it: OpenMP's does, and so does MKL's."""
    uses_openmp = library.user_api == "openmp" or getattr(library, "threading_layer", None) == "openmp"
    return uses_openmp or "MKL_Set_Num_Threads_Local" in getattr(library, "check_symbols", ())


def _resize_shared_pools(pools: ThreadpoolController) -> None:
    """Apply the least limit of the running calls or, if none is running, restore the host's numbers of threads."""
    # threadpoolctl may reserve OpenBLAS for the thread that sets its limit, until that thread leaves a `with` block.
    # This one selects no library, so it restores nothing.
    with pools.select(filepath=[]).limit():
        for host in _host_threads.values():
            host.library.set_num_threads(min(_thread_limits, default=host.count))
    if not _thread_limits:
        _host_threads.clear()
