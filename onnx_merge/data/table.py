"""A CSV file with one sample in each row, as people and spreadsheets save it."""

import csv
import re
from math import prod
from pathlib import Path

import numpy as np

from ..arrays import Array, Feed
from ..errors import DataError
from . import tokens
from .inputs import Input

SEPARATORS = "\t;|, "
_NUMBER = re.compile(r"[+-]?((\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|nan|inf(inity)?)", re.IGNORECASE)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_BLANK = re.compile(r"""[\s,;|"']*|\s*#\s.*""")  # "#N/A" starts a row, and no comment

Line = tuple[int, str]


def read_table(path: Path, inputs: list[Input]) -> Array | Feed:
    """Where the model has several inputs, their columns follow one another in the model's order."""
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
        table = _parse(lines, sum(sizes) if all(sizes) else None)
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


def _parse(lines: list[Line], width: int | None) -> Array:
    if not lines:
        raise ValueError("it holds no rows")
    separator = _separator(lines, width)
    typical = len(_cells(lines[len(lines) // 2][1], separator))
    start, header = 0, [""] * 0
    for _, line in lines:  # titles and the header end at the first row that is mostly numbers
        cells = _cells(line, separator)
        named = cells[1:] if cells[:1] == [""] else cells
        counted = (
            len(header) != typical and len(named) > 2 and named == [str(n) for n in range(len(named))]
        )  # pandas' default
        if 2 * _numbers(cells) >= min(typical, width or typical) and not counted:
            break
        start, header = start + 1, cells
    else:
        raise ValueError("it holds no row of numbers")
    first = int(len(header) == typical and not header[0])  # a nameless first column is a row index
    rows = [(n, _cells(line, separator)) for n, line in lines[start:]]
    if width and typical - first != width:
        raise ValueError(
            f"its rows have {typical - first} columns, but the model takes {width}; leave out labels and ids"
        )
    table = np.empty((len(rows), typical - first))
    _check_commas(rows)
    for at, (number, cells) in enumerate(rows):
        if len(cells) != typical:
            raise ValueError(f"line {number} has {len(cells)} values, and other rows have {typical}")
        try:
            table[at] = [cell.replace(",", ".") for cell in cells[first:]]
        except ValueError:
            column, cell = next((c, x) for c, x in enumerate(cells, 1) if c > first and not _NUMBER.fullmatch(x))
            raise ValueError(f"line {number}, column {column}: {cell[:40]!r} is not a plain number") from None
    if not np.isfinite(table).all():
        raise ValueError(f"line {rows[np.isfinite(table).all(1).argmin()][0]} holds NaN or infinity")
    return table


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
