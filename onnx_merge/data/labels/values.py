"""Turns labels from a numpy file, a table's columns or a Python object into an array of numbers or class names."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from ...arrays import Array
from ...errors import CallerError, DataError, one_line
from ..readers.file_errors import parsing, reading
from ..tables.columns import (
    LABEL_NAME,
    MISSING,
    NUMBER,
    Column,
    check_decimal_commas,
    is_number_or_missing,
    list_columns,
    quoted,
    with_ascii_minus,
)
from . import ids

# A longer text is no class name.
MAX_NAME_LENGTH = 1000
# More distinct labels than this are regression targets.
MAX_CLASSES = 100_000
# Up to here, float64 holds every whole number.
MAX_EXACT_INTEGER = 2**53

# The kinds of numpy dtype that hold numbers, and those that hold strings or Python objects.
_NUMBER_KINDS = "biuf"
_TEXT_KINDS = "USOT"
_FILE_SUFFIX = re.compile(r"\.(np[yz]|[ct]sv|txt)$", re.IGNORECASE)
_NUMBER_WITH_UNIT = re.compile(r"[-+]?([$€£]\s?[-+]?\d[\d.,]*|\d[\d.,]*\s?[^\d\s]{1,4})")
_NOT_FINITE = re.compile(r"[+-]?(nan|inf(inity)?)", re.IGNORECASE)
_DECIMAL_MARK = re.compile(r"\d[.,]\d")
# These mean "missing" among numbers, but are fair names for a class.
_CLASS_NAMES_LIKE_MISSING = ("none", "null", "nil", "missing")


@dataclass(frozen=True)
class LabelList:
    """All the labels that were given, along the first axis of `values`, and where they come from."""

    values: Array
    origin: str  # For messages: the file in quotes, or words for the object.
    lines: Sequence[int] = ()  # The line of each label, in a text file.
    files: Sequence[Path] = ()  # The file of each label, where the labels are the names of subfolders.
    ids: list[Column] = field(default_factory=list)  # The ids that a .npz file holds along with the labels.
    key: str | None = None  # The name of the labels' array in a .npz file.
    is_per_file: bool = False  # Whether there is one for each file of a folder, and not for each sample.

    def first_places(self) -> dict[str, str]:
        """Return, for each name or whole number, where it first stands, in words. Maps of numbers are not searched."""
        kind = self.values.dtype.kind
        if kind == "f" or (kind != "U" and self.values.ndim > 1):
            return {}
        distinct, first_indices = np.unique(self.values, return_index=True)
        rows = first_indices[:MAX_CLASSES] // self.values[0].size
        return {str(value): self._place(row) for value, row in zip(distinct.tolist(), rows.tolist())}

    def _place(self, row: int) -> str:
        if self.files:
            return f"the folder of '{self.files[row]}'"
        if self.lines:
            return f"line {self.lines[row]} of {self.origin}"
        return f"row {row + 1} of {self.origin}"


def label_key(labels: Any) -> str | None:
    """Return the value of `--labels` if it names a part of the data, such as a column, and None if it does not."""
    if isinstance(labels, Integral):
        return str(labels)
    if not isinstance(labels, str) or os.path.isfile(labels) or _FILE_SUFFIX.search(labels):
        return None
    return labels


def find_key(keys: Iterable[Any], name: str | None, origin: str) -> Any:
    """Return the key that is `name` in any letter case or, without a name, the only one that suggests labels."""
    keys = list(keys)
    if name is not None:
        found = [key for key in keys if key == name]
        if not found:
            found = [key for key in keys if str(key).casefold() == name.casefold()]
    elif len(keys) == 1:
        found = keys
    else:
        found = [key for key in keys if LABEL_NAME.fullmatch(key) or key.lower() == "y"]
    if len(found) != 1:
        fault = "call one of them 'labels'" if name is None else f"--labels {name!r} names no file and none of them"
        raise DataError(f"{origin} holds the arrays {', '.join(map(repr, keys))}; {fault}")
    return found[0]


def labels_from_numpy(path: Path, name: str | None = None) -> LabelList:
    """Return the labels in a .npy or .npz file. `name` chooses among the arrays of a .npz file."""
    origin = f"'{path}'"
    with reading(path):
        loaded = np.load(path, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return labels_from_object(loaded, origin)
        with loaded:
            key = find_key(loaded.files, name, origin)
            values = loaded[key]
            id_columns = ids.id_columns(loaded) if len(loaded.files) > 1 else []
    return replace(labels_from_object(values, origin), ids=id_columns, key=key)


def labels_from_object(given: Any, origin: str = "labels") -> LabelList:
    """Return the labels in an array, list or series. `origin` is what messages call it."""
    try:
        values = np.asarray(given)
    except ValueError as error:
        raise DataError(f"{origin}: every sample's label must have the same shape: {one_line(error)}") from error
    except Exception as error:  # It comes from the object's own `__array__`.
        raise CallerError from error

    if not values.ndim or not values.size or values.dtype.kind not in _NUMBER_KINDS + _TEXT_KINDS:
        is_array = values.ndim or hasattr(given, "dtype")
        found = f"{values.dtype} values of shape {list(values.shape)}" if is_array else type(given)
        raise DataError(f"{origin} must hold a number or a name for each sample, not {found}")

    try:
        if values.dtype.kind in _TEXT_KINDS:
            cells = [_to_cell(value) for value in values.ravel().tolist()]
            row_numbers = np.arange(values.size) // (values.size // len(values)) + 1
            column = Column(1, "", cells, row_numbers.tolist())
            values = _parse_column(column, "row").reshape(values.shape)
        return LabelList(_simplify(values), origin)
    except ValueError as error:
        raise DataError(f"{origin}: {error}") from error


def labels_from_columns(columns: Sequence[Column], path: Path) -> LabelList:
    """Return the labels in these columns of the file at `path`. Several columns are several regression targets."""
    with parsing(path):
        parsed = [_parse_column(column, "line") for column in columns]
        if len(parsed) > 1 and any(values.dtype.kind == "U" for values in parsed):
            raise ValueError(
                f"only numbers can be several targets; keep one of {list_columns(columns)}, or call it 'label'"
            )
        return LabelList(_simplify(np.stack(parsed, axis=1)), f"'{path}'", columns[0].lines)


def _to_cell(value: Any) -> str:
    """Return a Python value as it would stand in a text file."""
    if value is None:
        return ""
    if isinstance(value, bytes):
        return value.decode().strip()
    if isinstance(value, bool):
        return str(int(value))
    return str(value).strip()


def _parse_column(column: Column, unit: str) -> Array:
    """Return a vector of floats if all cells are numbers, and else of class names.

    `unit` is "line" or "row", for the message of the ValueError that a bad cell raises.
    """
    cells = [with_ascii_minus(cell) for cell in column.cells]
    occurrences = Counter(cells)
    is_all_numbers = all(map(is_number_or_missing, occurrences))

    def place(cell: str) -> str:
        return f"{unit} {column.lines[cells.index(cell)]}"

    for cell in occurrences:
        if len(cell) > MAX_NAME_LENGTH:
            raise ValueError(f"{place(cell)} has a text of {len(cell):,} characters, which is no label")
        if _is_missing_label(cell, is_all_numbers):
            fault = f"the label {cell!r}, which is no value" if cell else "an empty label"
            raise ValueError(f"{place(cell)} has {fault}; fill it in, or remove that sample")

    if is_all_numbers:
        check_decimal_commas([column])
        return np.array([float(cell.replace(",", ".")) for cell in cells])

    # Decimals among words, or with a unit as in "$1.50", are spoilt regression targets and no class names.
    words = [cell for cell in occurrences if not NUMBER.fullmatch(cell)]
    is_mostly_distinct = 2 * len(occurrences) > len(cells)
    are_amounts = is_mostly_distinct and all(map(_NUMBER_WITH_UNIT.fullmatch, words))
    if (column.is_numeric or are_amounts) and any(map(_DECIMAL_MARK.search, occurrences)):
        raise ValueError(f"{place(words[0])}: {quoted(words[0])} is not a plain number")

    # Names that differ only in letter case get their commonest spelling. But "a" and "A" are two characters.
    spellings: dict[str, str] = {}
    for name, _ in occurrences.most_common():
        spellings.setdefault(name.casefold(), name)
    return np.array([spellings[cell.casefold()] if len(cell) > 1 else cell for cell in cells])


def _is_missing_label(cell: str, among_numbers: bool) -> bool:
    """Return whether a cell stands for no value. Fewer words do so among class names than among numbers."""
    if among_numbers:
        return bool(MISSING.fullmatch(cell) or _NOT_FINITE.fullmatch(cell))
    if cell.lower() in _CLASS_NAMES_LIKE_MISSING:
        return False
    return bool(MISSING.fullmatch(cell)) or cell.lower() == "nan"


def _simplify(values: Array) -> Array:
    """Return labels with a lone column as a vector, and whole numbers as int64. Raises ValueError for NaN."""
    if values.shape[1:] == (1,):
        values = values[:, 0]
    kind = values.dtype.kind
    if kind == "U":
        return values
    if kind in "iu" and values.ndim > 2:  # A class for each pixel would take much more memory as int64.
        return values
    if kind == "f":
        is_finite = np.isfinite(values).reshape(len(values), -1).all(axis=1)
        if not is_finite.all():
            raise ValueError(f"row {is_finite.argmin() + 1} has NaN or infinity; fill it in, or remove that sample")
        if float(np.abs(values).max()) > MAX_EXACT_INTEGER or (values != np.round(values)).any():
            return values
    return values.astype(np.int64)
