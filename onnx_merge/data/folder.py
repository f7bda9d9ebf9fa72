"""What a data folder holds."""

import os
import re
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ..errors import DataError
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


def files(data: Any) -> list[Path]:
    """Every file that `data` may be read from, as links resolve now."""
    if not isinstance(data, str | os.PathLike):
        arrays = data.values() if isinstance(data, dict) else [data]
        return [Path(x.filename).resolve() for x in arrays if isinstance(x, np.memmap) and x.filename]
    feeds, pictures, _ = contents(Path(data)) if os.path.isdir(data) else ([Path(data)], [], [])
    return [Path(os.path.realpath(file)) for path in feeds + pictures for file in (path, *path.glob("input_*"))]


def _is_feed(path: Path) -> bool:
    return bool(re.fullmatch(r"test_data_set_\d+" if path.is_dir() else r"(?is).*\.np[yz]", path.name))


def _unreadable(error: OSError) -> NoReturn:
    raise DataError(f"cannot read '{error.filename}': {error.strerror}") from error
