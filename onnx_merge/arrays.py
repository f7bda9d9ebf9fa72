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
Feed = dict[str, Array]  # the inputs of one run of a model, by name

ALWAYS_IN_MEMORY_BYTES = 1024  # an array this small is not worth a write to disk


@dataclass(frozen=True)
class Lazy:
    """An array whose shape and type are known without reading it."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Callable[[], Array]
    read_rows: Callable[[Array], Array] | None = None  # where some rows can be had without reading all

    @classmethod
    def of(cls, array: Array) -> Lazy:
        """Wrap an array that is already in memory."""
        return cls(array.shape, array.dtype, lambda: array)

    def rows(self, indices: Array) -> Array:
        """Return a copy of the entries at some indices of the first axis, counted from 0."""
        return self.read_rows(indices) if self.read_rows else self.read()[indices]

    @property
    def size(self) -> int:
        """The number of elements."""
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The memory that the array takes once it is read."""
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, order=True)
class _FileRegion:
    """A range of bytes in a store's file. Regions sort by length."""

    length: int
    offset: int


class Store:
    """Holds arrays in memory up to half the memory cap, and the rest in one nameless temporary file.

    Space of either kind is reused once the `Lazy` that `keep` returned is dropped.
    """

    def __init__(self) -> None:
        self._free_memory = SETTINGS.memory // 2
        self._file: Any = None
        self._file_length = 0
        self._free_regions: list[_FileRegion] = []
        self._read_lock = threading.Lock()

    def keep(self, array: Array) -> Lazy:
        """Store an array, and return a handle that reads it back."""
        fits_in_memory = array.nbytes <= max(self._free_memory, ALWAYS_IN_MEMORY_BYTES)
        if fits_in_memory or array.dtype.hasobject:
            return self._keep_in_memory(array)
        return self._keep_on_disk(array)

    def _keep_in_memory(self, array: Array) -> Lazy:
        if not array.flags.owndata:
            array = array.copy()  # an output of onnxruntime would keep its whole memory arena alive
        self._free_memory -= array.nbytes
        handle = Lazy.of(array)
        weakref.finalize(handle, self._release_memory, array.nbytes)
        return handle

    def _release_memory(self, size: int) -> None:
        self._free_memory += size

    def _keep_on_disk(self, array: Array) -> Lazy:
        region = self._allocate(array.nbytes)
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the store)
            weakref.finalize(self, self._file.close)
        self._file.seek(region.offset)
        self._file.write(raw(array))

        shape = array.shape  # `read` must not refer to the array, or that would stay in memory
        dtype = array.dtype

        def read() -> Array:
            result = np.empty(shape, dtype)
            self._read_into(result, region.offset)
            return result

        def read_rows(indices: Array) -> Array:
            result = np.empty((len(indices), *shape[1:]), dtype)
            for position, index in enumerate(indices.tolist()):
                row = result[position : position + 1]
                self._read_into(row, region.offset + index * row.nbytes)
            return result

        weakref.finalize(read, self._free_regions.append, region)
        return Lazy(shape, dtype, read, read_rows)

    def _read_into(self, array: Array, offset: int) -> None:
        with self._read_lock:
            self._file.seek(offset)
            self._file.readinto(raw(array))

    def _allocate(self, size: int) -> _FileRegion:
        """Take the smallest free region that holds `size` bytes, or else a new one at the end of the file."""
        region = min((free for free in self._free_regions if free.length >= size), default=None)
        if region is None:
            region = _FileRegion(length=size, offset=self._file_length)
            self._file_length += size
        else:
            self._free_regions.remove(region)
        return region


def raw(array: Array) -> memoryview:
    """Return an array's bytes. This also works for types that have no buffer format, such as bfloat16."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def is_float(dtype: np.dtype[Any]) -> bool:
    """Whether a type is a float of 16 bits or more. Unlike `dtype.kind`, this recognises bfloat16."""
    return dtype.name in ("float16", "float32", "float64", "bfloat16")


def generator(seed: int, purpose: str) -> np.random.Generator:
    """Return a random generator whose numbers do not depend on what was drawn for any other purpose."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode())])
