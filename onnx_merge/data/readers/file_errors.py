"""Turns the faults of data files into a DataError that names the file."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from ...errors import DataError, one_line

# What numpy, zipfile and onnx raise for a damaged file.
_DAMAGED_FILE_ERRORS = (
    ValueError,
    EOFError,
    SyntaxError,
    TypeError,
    LookupError,
    RuntimeError,
    MemoryError,
    OverflowError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
    DecodeError,
    onnx.checker.ValidationError,
)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure of the system or of a library to read the file at `path`."""
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot read '{path}': {error.strerror or one_line(error)}") from error
    except _DAMAGED_FILE_ERRORS as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            cause = "it is no numpy file, or holds Python objects, which are never unpickled"
        else:
            cause = one_line(error)
        raise DataError(f"cannot read '{path}': {cause}") from error


@contextmanager
def parsing(path: Path) -> Iterator[None]:
    """Add the file's name to the ValueError in which our own parsers state what is wrong with its contents."""
    try:
        yield
    except ValueError as error:
        raise DataError(f"'{path}': {error}") from error
