"""Lists what a data folder holds, without reading the files."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ...errors import DataError
from .. import tokens
from . import array_files, images

_TEST_DATA_SET = re.compile(r"test_data_set_\d+")


@dataclass(frozen=True)
class FolderContents:
    """The files of a data folder by kind."""

    feeds: list[Path]  # The .npy and .npz files and test_data_set_N folders that lie directly in it.
    images: list[Path]  # At any depth.
    others: list[Path]


def list_contents(folder: Path) -> FolderContents:
    """Return all that is not hidden, in sorted order. Links are followed, to each folder once."""
    found = []
    visited = {folder.resolve()}
    for parent, subfolders, file_names in os.walk(folder, onerror=_raise_unreadable, followlinks=True):
        found += [Path(parent, name) for name in file_names if not name.startswith(".")]
        to_visit = []
        for name in sorted(subfolders):
            path = Path(parent, name)
            if name.startswith(".") or path.resolve() in visited:
                continue
            if _is_feed(path, folder):
                found.append(path)
            else:
                visited.add(path.resolve())
                to_visit.append(name)
        subfolders[:] = to_visit  # This tells `os.walk` where to go on.
    feeds = {path for path in found if _is_feed(path, folder)}
    image_files = {path for path in found if path.suffix.lower() in images.SUFFIXES}
    others = set(found) - feeds - image_files
    return FolderContents(sorted(feeds), sorted(image_files), sorted(others))


def subfolder_classes(folder: Path, data_files: list[Path]) -> tuple[list[str], list[str]]:
    """Return the name of each file's subfolder, and the sorted names of all subfolders, empty ones too.

    A level that all files share, such as `train/`, is passed over.
    """
    paths = [file.relative_to(folder).parts for file in data_files]
    while len({parts[0] for parts in paths}) == 1 and all(len(parts) > 2 for parts in paths):
        folder = folder / paths[0][0]
        paths = [parts[1:] for parts in paths]
    for parts in paths:
        if len(parts) == 1:
            raise DataError(f"'{folder / parts[0]}' lies in no subfolder, so it has no class; move it into one")
    names = [path.name for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX"))]
    return [parts[0] for parts in paths], sorted(names)


def files(data: Any, *others: Any) -> list[Path]:
    """Return every file that a run may read, with links resolved, so that none is overwritten.

    `data` is the value of `--data`, and `others` are those of `--labels` and `--tokenizer`.
    """
    found = _files_behind(data)
    for other in others:
        if not isinstance(other, str | os.PathLike):
            found += _files_behind(other)
            continue
        path = tokens.tokenizer_file(other)  # A folder stands for the tokenizer.json in it.
        if os.path.isfile(path):  # Otherwise it may be the name of a column.
            found += _files_behind(path)
    return found


def _files_behind(data: Any) -> list[Path]:
    """Return the files that a path stands for, or that arrays are memory-mapped from."""
    if not isinstance(data, str | os.PathLike):
        arrays = data.values() if isinstance(data, dict) else [data]
        return [Path(x.filename).resolve() for x in arrays if isinstance(x, np.memmap) and x.filename]
    if os.path.isdir(data):
        contents = list_contents(Path(data))
        paths = contents.feeds + contents.images
    else:
        paths = [Path(data)]
    found = []
    for path in paths:
        found.append(path)
        found += path.glob("input_*")  # These are the tensors of a test_data_set_N folder.
    return [Path(os.path.realpath(file)) for file in found]


def _is_feed(path: Path, data_folder: Path) -> bool:
    if path.parent != data_folder:
        return False
    if path.is_dir():
        return bool(_TEST_DATA_SET.fullmatch(path.name))
    return path.name.lower().endswith(array_files.SUFFIXES)


def _raise_unreadable(error: OSError) -> NoReturn:
    raise DataError(f"cannot read '{error.filename}': {error.strerror}") from error
