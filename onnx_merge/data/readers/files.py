"""Opens data files, and turns their faults into our errors. Nothing is unpickled."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ...arrays import Lazy
from ...errors import DataError, one_line
from ...graph.core.inputs import Input

TABLES = (".csv", ".tsv", ".txt")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot read '{path}': {error.strerror or one_line(error)}") from error
    except (
        *(ValueError, EOFError, SyntaxError, TypeError, LookupError, RuntimeError, MemoryError, OverflowError),
        *(tokenize.TokenError, zipfile.BadZipFile, zlib.error, DecodeError, onnx.checker.ValidationError),
    ) as error:
        pickled = "pickle" in str(error) or "Python objects" in str(error)
        cause = (
            "it is no numpy file, or holds Python objects, which are never unpickled" if pickled else one_line(error)
        )
        raise DataError(f"cannot read '{path}': {cause}") from error


@contextmanager
def parsing(origin: object) -> Iterator[None]:
    """Our parsers raise ValueError with the cause; this adds the file."""
    try:
        yield
    except ValueError as error:
        raise DataError(f"'{origin}': {error}") from error


def text_of(path: Path) -> str:
    with reading(path):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise DataError(f"'{path}' is not UTF-8 text; save it as CSV UTF-8") from error


def arrays(path: Path, inputs: list[Input], but: str | None = None) -> dict[str, Lazy]:
    """Those of a .npy or .npz file, or of a test_data_set folder."""
    names = {spec.name for spec in inputs}
    with reading(path):
        if path.is_dir():
            tensors = [onnx.load_tensor(f) for at in range(len(inputs)) if (f := path / f"input_{at}.pb").exists()]
            return {
                t.name if t.name in names else spec.name: Lazy.of(onnx.numpy_helper.to_array(t, str(path.absolute())))
                for t, spec in zip(tensors, inputs)
            }
        if path.suffix.lower() not in (".npy", ".npz"):
            path.stat()
            raise DataError(f"cannot read '{path}': --data takes a .npy, .npz, .csv, .tsv or .txt file, or a folder")
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):  # opened anew for each read, so that the memory map does not stay resident
            return {"": Lazy(loaded.shape, loaded.dtype, partial(np.load, path, mmap_mode="r"))}
        with loaded:
            wanted = [name for name in loaded.files if name in names] or [name for name in loaded.files if name != but]
            return {name: Lazy.of(np.asarray(loaded[name])) for name in wanted}
