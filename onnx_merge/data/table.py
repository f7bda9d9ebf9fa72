"""A CSV file with one sample in each row, as people and spreadsheets save it."""

import csv
import re
from math import prod
from pathlib import Path

import numpy as np

from ..arrays import Array, Feed
from ..errors import DataError
from ..graph.inputs import Input
from . import tokens

SEPARATORS = "\t;|, "
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_MISSING = re.compile(r"|n\.?/?a\.?|<na>|null|none|nil|missing|[?.*]+|#[\w/]+[!?]?", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_BLANK = re.compile(r"""[\s,;|"']*|\s*#\s.*""")  # "#N/A" starts a row, and no comment
LONG_RUN = 8  # so many values are in order by chance once in 20,000 rows

Line = tuple[int, str]


def read_table(path: Path, inputs: list[Input], skipped: list[str]) -> Array | Feed:
    """The inputs' columns follow one another in the model's order, unless a header names them."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DataError(f"'{path}' is not UTF-8 text; save it as CSV UTF-8") from error
    lines = [
        (n, line) for n, line in enumerate(text.replace("\u2212", "-").split("\n"), 1) if not _BLANK.fullmatch(line)
    ]
    needed = tokens.primary(inputs)
    sizes = [prod(size or 0 for size in (spec.shape or spec.dims)[spec.batched :]) for spec in needed]
    try:
        table = _parse(lines, {spec.name: size for spec, size in zip(needed, sizes)}, skipped)
    except (ValueError, csv.Error) as error:
        raise DataError(f"'{path}': {error}") from error
    if len(needed) == 1:
        return table
    if not all(sizes):
        raise DataError(f"'{path}': columns cannot be shared out among inputs of varying size; use .npz")
    return {spec.name: part for spec, part in zip(needed, np.split(table, np.cumsum(sizes)[:-1], 1))}


def _cells(line: str, separator: str) -> list[str]:
    cells = [cell.strip() for cell in next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _numbers(cells: list[str]) -> int:
    return sum(bool(_NUMBER.fullmatch(cell)) for cell in cells)


def _separator(lines: list[Line], width: int | None) -> str:
    """The one that leaves the most cells as numbers; of equals, the one that gives the model's width."""
    sample = [line for _, line in lines[len(lines) // 2 :][:10]]

    def merit(separator: str) -> tuple[float, bool, bool]:
        rows = [_cells(line, separator) for line in sample]
        return sum(_numbers(row) / max(len(row), 1) for row in rows), len(rows[0]) == width, separator in sample[0]

    return max(SEPARATORS, key=merit)


def _headers(lines: list[Line], separator: str, typical: int, width: int | None) -> list[list[str]]:
    """The titles and headers. They end at the first row that is mostly numbers, or only numbers and missing values."""
    found: list[list[str]] = []
    for _, line in lines:
        cells = _cells(line, separator)
        named = cells[1:] if cells[:1] == [""] else cells
        counted = len(named) > 2 and named == [str(n) for n in range(len(named))]  # pandas' default
        indexed = len(named) == width == typical - 1 and named != cells
        gappy = line.count(separator) >= typical - 1 and all(
            _NUMBER.fullmatch(x) or _MISSING.fullmatch(x) for x in cells
        )
        numeric = gappy or 2 * _numbers(cells) >= min(typical, width or typical)
        if numeric and not ((counted or indexed) and typical not in map(len, found)):
            return found
        found.append(cells)
    raise ValueError("it holds no row of numbers")


def _by_name(header: list[str], sizes: dict[str, int]) -> list[int] | None:
    """The inputs' columns, where the header has them all: as `age`, or as `x0`, `x_1` or `x[2]`."""
    columns: dict[str, list[int]] = {}
    for name, size in sizes.items():
        pattern = re.compile(re.escape(name) + r"(?:[_.\[ ]?(\d+)\]?)?" * (size > 1) + "()", re.IGNORECASE)
        found = sorted((int(match[1] or 0), at) for at, x in enumerate(header) if (match := pattern.fullmatch(x)))
        columns[name] = [at for _, at in found]
    if all(len(columns[name]) == size > 0 for name, size in sizes.items()):
        return [at for found in columns.values() for at in found]
    start = int(not header[0])
    for name, size in sizes.items():
        if len(sizes) > 1 and any(not start <= at < start + size for at in columns[name]):
            raise ValueError(
                f"its header has '{name}' out of the model's order, and does not name all of {list(sizes)}"
            )
        start += size
    return None


def _starts_with_an_axis(table: Array) -> bool:
    """Whether the first row is a header of wavelengths or years: in order, and unlike every other row."""
    if len(table) <= LONG_RUN or table.shape[1] < 3:
        return False
    ordered = np.abs(np.sign(np.diff(table)).sum(1)) == table.shape[1] - 1
    spread = np.ptp(table[1:], axis=0)
    apart = ((table[0] < table[1:].min(0) - spread) | (table[0] > table[1:].max(0) + spread)).all()
    return bool(ordered[0] and (apart or (table.shape[1] >= LONG_RUN and not ordered[1:].any())))


def _parse(lines: list[Line], sizes: dict[str, int], skipped: list[str]) -> Array:
    if not lines:
        raise ValueError("it holds no rows")
    width = sum(sizes.values()) if all(sizes.values()) else None
    separator = _separator(lines, width)
    typical = len(_cells(lines[len(lines) // 2][1], separator))
    above = _headers(lines, separator, typical, width)
    headers = [cells for cells in above if len(cells) == typical > 0]
    first = int(any(not cells[0] for cells in headers[:1]))  # a nameless first column is a row index
    columns = next(filter(None, (_by_name(cells, sizes) for cells in headers)), list(range(first, typical)))
    rows = [(n, _cells(line, separator)) for n, line in lines[len(above) :]]
    if width and len(columns) != width:
        remedy = "leave out labels and ids" if len(columns) > width else "a column is missing or empty"
        raise ValueError(f"its rows have {len(columns)} columns, but the model takes {width}; {remedy}")
    for number, cells in rows:
        if len(cells) != typical:
            raise ValueError(f"line {number} has {len(cells)} values, and other rows have {typical}")
        cells[:] = [cells[column] for column in columns]
    _check_commas(rows)
    table = np.empty((len(rows), len(columns)))
    for at, (number, cells) in enumerate(rows):
        try:
            table[at] = [cell.replace(",", ".") for cell in cells]
        except ValueError:
            column, cell = next((c, x) for c, x in zip(columns, cells) if not _NUMBER.fullmatch(x))
            raise ValueError(f"line {number}, column {column + 1}: {cell[:40]!r} is not a plain number") from None
    if not np.isfinite(table).all():
        raise ValueError(f"line {rows[np.isfinite(table).all(1).argmin()][0]} holds NaN or infinity")
    axis = int(not headers and _starts_with_an_axis(table))
    if start := len(above) + axis:
        skipped.append(f"line {lines[start - 1][0]}{' and above' * (start > 1)} (a header)")
    if unused := typical - first - len(columns):
        skipped.append(f"{unused} of the columns (the header names no input there)")
    return table[axis:]


def _check_commas(rows: list[tuple[int, list[str]]]) -> None:
    """A comma in a number must be the decimal mark beyond doubt."""
    commas = [(number, cell) for number, cells in rows for cell in cells if "," in cell]
    points = bool(commas) and any("." in cell for _, cells in rows for cell in cells)
    if commas and (points or all(_THOUSANDS.fullmatch(cell) for _, cell in commas)):
        number, cell = commas[0]
        raise ValueError(
            f"line {number}: the comma in {cell[:40]!r} may mark decimals or thousands; "
            "save the numbers with one decimal mark and no thousands separator"
        )
