"""Labels as an array of numbers or names, from a file, a column or a Python object."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays import Array
from ...errors import CallerError, DataError, one_line
from ..readers import sidecars as beside
from ..readers.files import parsing, reading
from ..tables.columns import LABEL, MISSING, NUMBER, Column, check_commas, listed
from . import ids

_AMOUNT = re.compile(r"[-+]?([$€£]\s?[-+]?\d[\d.,]*|\d[\d.,]*\s?[^\d\s]{1,4})")
_NAMES = ("none", "null", "nil", "missing")  # missing among numbers, but fair names for a class
LONGEST_NAME = 1000
MOST_CLASSES = 100_000  # more distinct labels are targets


@dataclass(frozen=True)
class LabelList:
    """All the labels that were given, along the first axis of `values`, and where they stand."""

    values: Array
    origin: str  # the file in quotes, or words for the object
    lines: Sequence[int] = ()  # of a text file
    files: Sequence[Path] = ()  # where the labels are the names of subfolders
    ids: list[Column] = field(default_factory=list)  # of a .npz file

    def first_places(self) -> dict[str, str]:
        """For each name or whole number, where it first stands, in words. Maps of numbers are not searched."""
        if self.values.dtype.kind == "f" or (self.values.dtype.kind != "U" and self.values.ndim > 1):
            return {}
        distinct, firsts = np.unique(self.values, return_index=True)
        rows = firsts[:MOST_CLASSES] // self.values[0].size
        return {str(value): self._place(row) for value, row in zip(distinct.tolist(), rows.tolist())}

    def _place(self, row: int) -> str:
        if self.files:
            return f"the folder of '{self.files[row]}'"
        if self.lines:
            return f"line {self.lines[row]} of {self.origin}"
        return f"row {row + 1} of {self.origin}"


def key(labels: Any) -> str | None:
    """What `--labels` says, if it names a part of the data and no file."""
    if isinstance(labels, Integral):
        return str(labels)
    file = isinstance(labels, str) and (os.path.isfile(labels) or re.search(r"(?i)\.(np[yz]|[ct]sv|txt)$", labels))
    return labels if isinstance(labels, str) and not file else None


def pick(names: Iterable[Any], name: str | None, origin: str) -> Any:
    """The key of that name in any letter case or, without a name, the only one that suggests labels."""
    names = list(names)
    if name is None:
        found = names if len(names) == 1 else [x for x in names if LABEL.fullmatch(x) or x.lower() == "y"]
    else:
        found = [x for x in names if x == name] or [x for x in names if str(x).casefold() == name.casefold()]
    if len(found) != 1:
        fault = "call one of them 'labels'" if name is None else f"--labels {name!r} names no file and none of them"
        raise DataError(f"{origin} holds the arrays {', '.join(map(repr, names))}; {fault}")
    return found[0]


def of_numpy(path: Path, name: str | None = None) -> tuple[str | None, LabelList]:
    """The key that they have in a .npz file, and the labels."""
    origin = f"'{path}'"
    with reading(path):
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return name, of_object(loaded, origin)
        with loaded:
            name = pick(loaded.files, name, origin)
            values = loaded[name]
            keys = ids.of_arrays(loaded) if len(loaded.files) > 1 else []
    return name, LabelList(of_object(values, origin).values, origin, ids=keys)


def of_object(given: Any, origin: str = "labels") -> LabelList:
    try:
        x = np.asarray(given)
    except ValueError as error:
        raise DataError(f"{origin}: every sample's label must have the same shape: {one_line(error)}") from error
    except Exception as error:  # from the object's own `__array__`
        raise CallerError from error
    if not x.ndim or not x.size or x.dtype.kind not in "biufUSOT":
        what = f"{x.dtype} values of shape {list(x.shape)}" if x.ndim or hasattr(given, "dtype") else type(given)
        raise DataError(f"{origin} must hold a number or a name for each sample, not {what}")
    rows = np.arange(x.size) // (x.size // len(x)) + 1 if x.dtype.kind in "USOT" else None
    try:
        if rows is not None:
            cells = [_cell(value) for value in x.ravel().tolist()]
            x = _parsed(Column(1, "", cells, rows.tolist()), "row").reshape(x.shape)
        return LabelList(_plain(x), origin)
    except ValueError as error:
        raise DataError(f"{origin}: {error}") from error


def of_columns(columns: Sequence[Column], path: Path) -> LabelList:
    with parsing(path):
        found = [_parsed(column, "line") for column in columns]
        if len(found) > 1 and any(x.dtype.kind == "U" for x in found):
            raise ValueError(f"only numbers can be several targets; keep one of {listed(columns)}, or call it 'label'")
        return LabelList(_plain(np.stack(found, 1)), f"'{path}'", columns[0].lines)


def _cell(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode().strip()
    return "" if value is None else str(int(value) if isinstance(value, bool) else value).strip()


def _parsed(column: Column, unit: str) -> Array:
    cells = [cell.replace("\u2212", "-") for cell in column.cells]
    distinct = Counter(cells)
    numeric = all(NUMBER.fullmatch(x) or MISSING.fullmatch(x) for x in distinct)
    for cell in distinct:
        if len(cell) > LONGEST_NAME:
            line = column.lines[cells.index(cell)]
            raise ValueError(f"{unit} {line} has a text of {len(cell):,} characters, which is no label")
        absent = MISSING.fullmatch(cell) and (numeric or cell.lower() not in _NAMES)
        if absent or re.fullmatch(r"(?i)[+-]?(nan|inf(inity)?)" if numeric else "(?i)nan", cell):
            fault = f"the label {cell!r}, which is no value" if cell else "an empty label"
            raise ValueError(f"{unit} {column.lines[cells.index(cell)]} has {fault}; fill it in, or remove that sample")
    if numeric:
        check_commas([column])
        return np.array([float(cell.replace(",", ".")) for cell in cells])
    odd = [x for x in distinct if not NUMBER.fullmatch(x)]
    amounts = 2 * len(distinct) > len(cells) and all(map(_AMOUNT.fullmatch, odd))
    if (column.numeric or amounts) and any(re.search(r"\d[.,]\d", x) for x in distinct):
        raise ValueError(f"{unit} {column.lines[cells.index(odd[0])]}: {odd[0][:40]!r} is not a plain number")
    usual = {name.casefold(): name for name, _ in reversed(distinct.most_common())}
    return np.array([usual[x.casefold()] if len(x) > 1 else x for x in cells])  # 'a' and 'A' are two characters


def _plain(x: Array) -> Array:
    """Whole numbers as integers, and one column as a vector."""
    x = x[:, 0] if x.shape[1:] == (1,) else x
    if x.dtype.kind == "f":
        if not (finite := np.isfinite(x).reshape(len(x), -1).all(1)).all():
            raise ValueError(f"row {finite.argmin() + 1} has NaN or infinity; fill it in, or remove that sample")
        if float(np.abs(x).max()) > 2**53 or (x != np.round(x)).any():
            return x
    compact = x.dtype.kind in "iu" and x.ndim > 2  # a class for each pixel
    return x if x.dtype.kind == "U" or compact else x.astype(np.int64)


def class_numbers(names: list[str], folder: Path | None, used: list[str]) -> list[int] | None:
    """The number of each name, if a config.json beside the model knows them all."""
    config = beside.settings(path := beside.find(folder, "config.json"))
    for entry, order in (("id2label", -1), ("label2id", 1)):
        if isinstance(table := config.get(entry), dict):
            pairs = [(str(a), str(b))[::order] for a, b in table.items()]
            for fold in (str, str.casefold):
                numbers = {fold(name): at for name, at in pairs if at.isdecimal()}
                seen = Counter(fold(name) for name, _ in pairs)
                if all(fold(name) in numbers and seen[fold(name)] == 1 for name in names):
                    used.append(f"'{path}' (the numbers of the classes)")
                    return [int(numbers[fold(name)]) for name in names]
    return None
