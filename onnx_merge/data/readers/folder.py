"""What a data folder holds."""

import os
import re
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ...errors import DataError
from .. import tokens
from . import images


def contents(folder: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """Its feeds, its images at any depth, and all else. Links are followed, to each folder once."""
    found, seen = [], {folder.resolve()}
    for parent, folders, names in os.walk(folder, onerror=_unreadable, followlinks=True):
        found += [Path(parent, name) for name in names if not name.startswith(".")]
        for name in sorted(folders):
            path = Path(parent, name)
            if name.startswith(".") or path.resolve() in seen:
                folders.remove(name)
            elif path.parent == folder and _is_feed(path):
                folders.remove(name)
                found.append(path)
            else:
                seen.add(path.resolve())
        folders.sort()
    feeds = {path for path in found if path.parent == folder and _is_feed(path)}
    pictures = {path for path in found if path.suffix.lower() in images.SUFFIXES}
    return sorted(feeds), sorted(pictures), sorted(set(found) - feeds - pictures)


def classes(folder: Path, found: list[Path]) -> tuple[list[str], list[str]]:
    """The subfolder of each file, and all subfolders, empty ones too. A level that all files share is passed over."""
    paths = [file.relative_to(folder).parts for file in found]
    while len({parts[0] for parts in paths}) == 1 and all(len(parts) > 2 for parts in paths):
        folder, paths = folder / paths[0][0], [parts[1:] for parts in paths]
    if loose := [parts[0] for parts in paths if len(parts) == 1]:
        raise DataError(f"'{folder / loose[0]}' lies in no subfolder, so it has no class; move it into one")
    names = [path.name for path in folder.iterdir() if path.is_dir() and not path.name.startswith((".", "__MACOSX"))]
    return [parts[0] for parts in paths], sorted(names)


def files(data: Any, *others: Any) -> list[Path]:
    """Every file that `data` may be read from, as links resolve now; and those of its labels and tokenizer."""
    given = [tokens.tokenizer_file(x) if isinstance(x, str | os.PathLike) else x for x in others]
    return [
        file for x in (data, *(x for x in given if not isinstance(x, Path) or os.path.isfile(x))) for file in _files(x)
    ]


def _files(data: Any) -> list[Path]:
    if not isinstance(data, str | os.PathLike):
        arrays = data.values() if isinstance(data, dict) else [data]
        return [Path(x.filename).resolve() for x in arrays if isinstance(x, np.memmap) and x.filename]
    feeds, pictures, _ = contents(Path(data)) if os.path.isdir(data) else ([Path(data)], [], [])
    return [Path(os.path.realpath(file)) for path in feeds + pictures for file in (path, *path.glob("input_*"))]


def _is_feed(path: Path) -> bool:
    return bool(re.fullmatch(r"test_data_set_\d+" if path.is_dir() else r"(?is).*\.np[yz]", path.name))


def _unreadable(error: OSError) -> NoReturn:
    raise DataError(f"cannot read '{error.filename}': {error.strerror}") from error
