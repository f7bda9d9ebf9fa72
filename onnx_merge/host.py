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
from typing import Any

from threadpoolctl import ThreadpoolController

_lock = threading.Lock()
_muting: list[object] = []  # a token for each running call
_limits: list[int] = []  # the threads of each running call
_host_threads: dict[str, tuple[Any, int]] = {}  # by a library's path: its controller, and the threads that it had


class _RaisedWithin(type):
    def __subclasscheck__(cls, category: type) -> bool:
        """Whether the current thread is running this package's code, or code that it called."""
        frames = traceback.walk_stack(sys._getframe(1))
        return any(str(frame.f_globals.get("__name__")).startswith(f"{__package__}.") for frame, _ in frames)


class _OwnWarning(Warning, metaclass=_RaisedWithin):
    """As a filter's category, it matches any warning raised under a call, and none of the host's other threads."""


@contextmanager
def muted_warnings() -> Iterator[None]:
    """Ignore the warnings of this call, its worker threads included."""
    token = object()
    try:
        with _lock:
            _muting.append(token)
            warnings.simplefilter("ignore", _OwnWarning)
        yield
    finally:
        with _lock, suppress(ValueError):  # the host may have reset its filters meanwhile
            _muting.remove(token)
            if not _muting:
                filters: Any = warnings.filters
                filters.remove(("ignore", None, _OwnWarning, None, 0))


@contextmanager
def limited_threads(threads: int) -> Iterator[None]:
    """Give BLAS and OpenMP so many threads. Where calls share one pool, it gets the least that any asks for."""
    pools = ThreadpoolController()
    shared = [library for library in pools.lib_controllers if not _is_per_thread(library)]
    own = pools.select(filepath=[library.filepath for library in pools.lib_controllers if library not in shared])
    try:
        with _lock:
            _limits.append(threads)
            for library in shared:
                _host_threads.setdefault(library.filepath, (library, library.num_threads))
            _resize_shared_pools(pools)
        with own.limit(limits=threads):
            yield
    finally:
        with _lock:
            _limits.remove(threads)
            _resize_shared_pools(pools)


def _is_per_thread(library: Any) -> bool:
    """Whether a limit holds only for the thread that sets it: OpenMP's does, and so does MKL's."""
    uses_openmp = library.user_api == "openmp" or getattr(library, "threading_layer", None) == "openmp"
    return uses_openmp or "MKL_Set_Num_Threads_Local" in getattr(library, "check_symbols", ())


def _resize_shared_pools(pools: ThreadpoolController) -> None:
    # threadpoolctl may reserve OpenBLAS for the thread that sets its limit, until that thread leaves a `with` block.
    # This one selects no library, so it restores nothing.
    with pools.select(filepath=[]).limit():
        for library, count in _host_threads.values():
            library.set_num_threads(min(_limits, default=count))
    if not _limits:
        _host_threads.clear()
