"""Writes files so that any failure leaves the old ones whole, and nothing else behind."""

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from onnx import external_data_helper

from ..errors import OutputError, UsageError
from ..graph.core.parts import Parts

MIN_EXTERNAL_BYTES = 2**12  # a smaller tensor stays in the model's file
MAPPING_ALIGNMENT = 2**16  # lets onnxruntime map a tensor into memory on every platform
MAPPED_ABOVE_BYTES = 16 * MAPPING_ALIGNMENT  # for a smaller tensor, that alignment would waste too much of the file
DEFAULT_ALIGNMENT = 64


def check_apart(path: Path, data_files: Collection[Path]) -> None:
    """Raise `UsageError` if `path` is one of the `data_files`, under any name."""
    if os.path.exists(path) and any(os.path.exists(file) and path.samefile(file) for file in data_files):
        raise UsageError(f"cannot write '{path}': it is the calibration data; give the output a file of its own")


def check_writable(path: Path) -> None:
    """Raise `OutputError` if `path` cannot be written. An existing file is not touched."""
    with _scratch_folder(path) as scratch:
        (scratch / path.name).touch()


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, that file replaces `path`.

    Any other files written beside the temporary one, such as external data, move beside `path`.
    """
    with _scratch_folder(path) as scratch:
        new_folder = scratch / "new"
        new_folder.mkdir()
        new_file = new_folder / path.name
        yield new_file
        for file in new_folder.iterdir():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
        if path.exists():
            shutil.copymode(path, new_file)
        _move_into_place(new_file, path, backup_folder=scratch)


def _move_into_place(new_file: Path, path: Path, backup_folder: Path) -> None:
    """Move the sidecar files of `new_file`, and then the file itself. If that is interrupted, undo the first part."""
    sidecars = [file for file in new_file.parent.iterdir() if file != new_file]
    backups = [backup_folder / f"{file.name}.old" for file in sidecars]
    try:
        for sidecar, backup in zip(sidecars, backups):
            target = path.with_name(sidecar.name)
            if os.path.lexists(target):
                os.replace(target, backup)
            os.replace(sidecar, target)
        os.replace(new_file, path)
    finally:
        if new_file.exists():  # the last move did not happen
            for sidecar, backup in zip(sidecars, backups):
                target = path.with_name(sidecar.name)
                if os.path.lexists(backup):
                    os.replace(backup, target)
                elif not sidecar.exists():
                    target.unlink()


@contextmanager
def _scratch_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder beside `path`, from which a rename is atomic. An `OSError` becomes an `OutputError`."""
    try:
        if path.is_dir():
            raise OutputError(f"cannot write '{path}': it is a folder")
        if path.exists() and not path.is_file():
            raise OutputError(f"cannot write '{path}': it is not a regular file")
        with tempfile.TemporaryDirectory(prefix=".onnx-merge-", dir=path.parent) as folder:
            yield Path(folder)
    except OSError as error:
        raise OutputError(f"cannot write '{path}': {error.strerror}") from error


def data_file_name(path: Path, protected: Collection[Path]) -> str:
    """Name the external data file of a model: `OUT.data`, or `OUT.1.data` and so on where that is `protected`."""
    name = f"{path.name}.data"
    number = 0
    while path.with_name(name).resolve() in protected:
        number += 1
        name = f"{path.name}.{number}.data"
    return name


def write_external(parts: Parts, path: Path, data_name: str) -> None:
    """Write a model to `path`, and its weights, one at a time, to the file `data_name` beside it."""
    model = parts.bare()
    with path.with_name(data_name).open("wb") as data_file:
        for tensor in parts.tensors():
            content = tensor.raw_data
            if len(content) >= MIN_EXTERNAL_BYTES:
                alignment = MAPPING_ALIGNMENT if len(content) > MAPPED_ABOVE_BYTES else DEFAULT_ALIGNMENT
                padding = -data_file.tell() % alignment
                data_file.write(bytes(padding))
                external_data_helper.set_external_data(tensor, data_name, data_file.tell(), len(content))
                data_file.write(content)
                tensor.ClearField("raw_data")
            model.graph.initializer.append(tensor)
    path.write_bytes(model.SerializeToString(deterministic=True))
