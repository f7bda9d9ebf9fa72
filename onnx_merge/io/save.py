"""Writes files so that any failure leaves the old ones whole, and nothing else behind."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from onnx import external_data_helper

from ..errors import OutputError, UsageError
from ..graph.core.export import Parts

ALIGNMENT = 2**16  # lets onnxruntime map each tensor on every platform
SMALLEST_EXTERNAL = 2**12


@contextmanager
def _scratch(path: Path) -> Iterator[Path]:
    try:
        if path.is_dir():
            raise OutputError(f"cannot write '{path}': it is a folder")
        if path.exists() and not path.is_file():
            raise OutputError(f"cannot write '{path}': it is not a regular file")
        with tempfile.TemporaryDirectory(prefix=".onnx-merge-", dir=path.parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise OutputError(f"cannot write '{path}': {error.strerror}") from error


def check_apart(path: Path, data_files: Collection[Path]) -> None:
    """`path` may be none of the files, under any name."""
    if os.path.exists(path) and any(os.path.exists(file) and path.samefile(file) for file in data_files):
        raise UsageError(f"cannot write '{path}': it is the calibration data; give the output a file of its own")


def check_writable(path: Path) -> None:
    with _scratch(path) as folder:
        (folder / path.name).touch()


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a temporary twin of `path`. At the end it takes the place of `path`, as do any files beside it."""
    with _scratch(path) as folder:
        (new := folder / "new").mkdir()
        yield new / path.name
        for file in new.iterdir():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        if path.exists():
            shutil.copymode(path, new / path.name)
        companions = [file.name for file in new.iterdir() if file.name != path.name]
        try:
            for name in companions:
                if os.path.lexists(path.with_name(name)):
                    os.replace(path.with_name(name), folder / f"{name}.old")
                os.replace(new / name, path.with_name(name))
            os.replace(new / path.name, path)
        finally:
            if (new / path.name).exists():  # stopped half way: put the old companions back
                for name in companions:
                    if os.path.lexists(folder / f"{name}.old"):
                        os.replace(folder / f"{name}.old", path.with_name(name))
                    elif not (new / name).exists():
                        path.with_name(name).unlink()


def data_file_name(path: Path, protected: Collection[Path]) -> str:
    """`OUT.data`, or a numbered name where that is one of the protected files."""
    names = (f"{path.name}{f'.{n}' if n else ''}.data" for n in itertools.count())
    return next(name for name in names if path.with_name(name).resolve() not in protected)


def write_external(parts: Parts, path: Path, data_name: str) -> None:
    """Write the weights one at a time into a file beside `path`."""
    model = parts.bare()
    with path.with_name(data_name).open("wb") as data:
        for tensor in parts.tensors():
            if len(raw := tensor.raw_data) >= SMALLEST_EXTERNAL:
                data.write(bytes(-data.tell() % ALIGNMENT if len(raw) > 16 * ALIGNMENT else -data.tell() % 64))
                external_data_helper.set_external_data(tensor, data_name, data.tell(), len(raw))
                data.write(raw)
                tensor.ClearField("raw_data")
            model.graph.initializer.append(tensor)
    path.write_bytes(model.SerializeToString(deterministic=True))
