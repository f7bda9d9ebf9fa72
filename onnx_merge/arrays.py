"""Array types, and arrays that wait on disk until they are read."""

import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .settings import SETTINGS

Array = NDArray[Any]
Feed = dict[str, Array]


@dataclass(frozen=True)
class Lazy:
    """An array whose shape and type are known without reading it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], Array]

    @classmethod
    def of(cls, array: Array) -> Lazy:
        return cls(array.shape, array.dtype, lambda: array)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Store:
    """Holds arrays in memory up to half the memory cap, and the rest in one nameless temporary file.

    Space of either kind is reused once the `Lazy` that `keep` returned is dropped.
    """

    def __init__(self) -> None:
        self._room = SETTINGS.memory // 2
        self._file: Any = None
        self._end, self._reading = 0, threading.Lock()
        self._gaps: list[tuple[int, int]] = []  # (length, offset)

    def keep(self, array: Array) -> Lazy:
        size = array.nbytes
        if size <= max(self._room, 1024) or array.dtype.hasobject:
            self._room -= size
            held = Lazy.of(array if array.flags.owndata else array.copy())  # onnxruntime's outputs pin its whole arena
            weakref.finalize(held, self._release, size)
            return held
        gap = min((gap for gap in self._gaps if gap[0] >= size), default=None)
        if gap is None:
            gap, self._end = (size, self._end), self._end + size
        else:
            self._gaps.remove(gap)
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the store)
            weakref.finalize(self, self._file.close)
        self._file.seek(gap[1])
        self._file.write(raw(array))
        shape, dtype = array.shape, array.dtype
        held = Lazy(shape, dtype, lambda: self._read(gap[1], np.empty(shape, dtype)))
        weakref.finalize(held.read, self._gaps.append, gap)
        return held

    def _release(self, size: int) -> None:
        self._room += size

    def _read(self, offset: int, into: Array) -> Array:
        with self._reading:
            self._file.seek(offset)
            self._file.readinto(raw(into))
        return into


def raw(array: Array) -> memoryview:
    """An array's bytes, also for types that have no buffer format, such as bfloat16."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def is_float(dtype: np.dtype[Any]) -> bool:
    return dtype.name in ("float16", "float32", "float64", "bfloat16")


def generator(seed: int, purpose: str) -> np.random.Generator:
    """Random numbers that do not depend on what was drawn for any other purpose."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode())])
