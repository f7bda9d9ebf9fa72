"""A CSV file with one sample in each row, as people and spreadsheets save it."""

import re
from collections import Counter
from math import prod
from pathlib import Path
from statistics import mode

import numpy as np

from ...arrays import Array, Feed
from ...errors import DataError
from ...graph.core.inputs import Input
from .. import tokens
from ..labels import load as labels
from ..readers.files import parsing, text_of
from ..readers.source import Source
from .cells import split_line
from .columns import MISSING, NUMBER, SOME_ID, Column, check_commas, is_heading, named, numbers
from .features import for_inputs, main_header
from .sheet import MOST_TITLES

SEPARATORS = "\t;|, "
_BLANK = re.compile(r"""[\s,;|"']*|\s*#\s.*""")  # "#N/A" starts a row, and no comment
LONG_RUN = 8  # so many values are in order by chance once in 20,000 rows

Line = tuple[int, str]


def read_table(path: Path, inputs: list[Input], label: str | None, source: Source) -> Array | Feed:
    """The inputs' columns follow one another in the model's order, unless a header names them."""
    text = text_of(path)
    lines = [
        (n, line) for n, line in enumerate(text.replace("\u2212", "-").split("\n"), 1) if not _BLANK.fullmatch(line)
    ]
    needed = tokens.primary(inputs)
    sizes = [prod(size or 0 for size in (spec.shape or spec.dims)[spec.batched :]) for spec in needed]
    with parsing(path):
        by_input = {spec.name: size for spec, size in zip(needed, sizes)}
        table, targets, source.ids = _parse(lines, by_input, label, source.skipped)
    source.labels = labels.of_columns(targets, path) if targets else None
    if len(needed) == 1:
        return table
    if not all(sizes):
        raise DataError(f"'{path}': columns cannot be shared out among inputs of varying size; use .npz")
    return {spec.name: part for spec, part in zip(needed, np.split(table, np.cumsum(sizes)[:-1], 1))}


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: next((at for at in range(len(cells), 0, -1) if cells[at - 1]), 0)]


def _separator(lines: list[Line], width: int | None) -> str:
    """The one that leaves the most cells as numbers; of equals, the one that gives the model's width."""
    sample = [line for _, line in lines[len(lines) // 2 :][:10]]

    def merit(separator: str) -> tuple[float, bool, bool]:
        rows = [_trimmed(split_line(line, separator)) for line in sample]
        return sum(numbers(row) / max(len(row), 1) for row in rows), len(rows[0]) == width, separator in sample[0]

    return max(SEPARATORS, key=merit)


def _headers(rows: list[list[str]], typical: int, width: int | None, label: str | None) -> list[list[str]]:
    """The titles and headers. They end at the first row that is mostly numbers, or only numbers and missing values."""
    found: list[list[str]] = []
    seen = Counter(cell for cells in rows[:1000] for cell in cells)
    for row in rows:
        cells = _trimmed(row)
        names = cells[1:] if cells[:1] == [""] else cells
        counted = len(names) > 2 and names == [str(n) for n in range(len(names))]  # pandas' default
        indexed = len(names) == width == typical - 1 and names != cells
        headed = any(seen[cell] == 1 and is_heading(cell, [label or ""]) for cell in cells)
        gappy = len(row) >= typical and all(NUMBER.fullmatch(x) or MISSING.fullmatch(x) for x in cells)
        numeric = gappy or 2 * numbers(cells) >= min(typical, width or typical)
        if numeric and not ((counted or indexed or headed) and typical not in map(len, found)):
            return found
        found.append(cells)
    raise ValueError("it holds no row of numbers; for text, pass --tokenizer")


def _starts_with_an_axis(table: Array) -> bool:
    """Whether the first row is a header of wavelengths or years: in order, and unlike every other row."""
    if len(table) <= LONG_RUN or table.shape[1] < 3:
        return False
    ordered = np.abs(np.sign(np.diff(table)).sum(1)) == table.shape[1] - 1
    spread = np.ptp(table[1:], axis=0)
    apart = ((table[0] < table[1:].min(0) - spread) | (table[0] > table[1:].max(0) + spread)).all()
    return bool(ordered[0] and (apart or (table.shape[1] >= LONG_RUN and not ordered[1:].any())))


def _parse(
    lines: list[Line], sizes: dict[str, int], label: str | None, skipped: list[str]
) -> tuple[Array, list[Column], list[Column]]:
    """The inputs' numbers, the labels' columns, and the columns that may hold ids."""
    if not lines:
        raise ValueError("it holds no rows")
    width = sum(sizes.values()) if all(sizes.values()) else None
    separator = _separator(lines, width and width + (label is not None))
    rows = [split_line(line, separator) for _, line in lines]
    typical = mode(len(_trimmed(cells)) for cells in rows[len(rows) // 2 :])
    if label and not label.isdecimal():  # the last column may be mostly empty
        typical += any(
            [x.casefold() for x in cells[typical:][:1]] == [label.casefold()] for cells in rows[:MOST_TITLES]
        )
    start = len(above := _headers(rows, typical, width, label))
    headers = [cells for cells in above if len(cells) == typical > 0]
    places = [number for number, _ in lines[start:]]
    for number, cells in zip(places, rows[start:]):
        if (held := len(_trimmed(cells))) > typical or held < typical - (label is not None or len(cells) >= typical):
            raise ValueError(f"line {number} has {held} values, and other rows have {typical}")
    header = main_header(headers, sizes, label) or [""] * typical
    body = zip(*([*cells, ""][:typical] for cells in rows[start:]))
    columns = [Column(at + 1, header[at], cells, places) for at, cells in enumerate(body)]
    targets = [] if label is None else named(columns, label, "--labels")
    index = any(not cells[0] for cells in headers[:1])  # a nameless first column is a row index
    notes: list[str] = []
    features = for_inputs([c for c in columns[index:] if c not in targets], sizes, bool(targets), notes)
    table = _numbers(features)
    axis = int(not headers and _starts_with_an_axis(table))
    start += axis
    if start:
        above_too = " and above" if start > 1 else ""
        skipped.append(f"line {lines[start - 1][0]}{above_too} (a header)")
    skipped += notes
    taken = {*features, *targets}
    ids = [column for column in columns if column not in taken or SOME_ID.fullmatch(column.name)]
    body_rows = range(axis, len(places))
    return table[axis:], [c.part(body_rows) for c in targets], [c.part(body_rows) for c in ids]


def _numbers(columns: list[Column]) -> Array:
    check_commas(columns)
    table = np.empty((len(lines := columns[0].lines), len(columns)))
    for at, cells in enumerate(zip(*(column.cells for column in columns))):
        try:
            table[at] = [cell.replace(",", ".") for cell in cells]
        except ValueError:
            column, cell = next((c, x) for c, x in zip(columns, cells) if not NUMBER.fullmatch(x))
            raise ValueError(f"line {lines[at]}, column {column.number}: {cell[:40]!r} is not a plain number") from None
    if not np.isfinite(table).all():
        raise ValueError(f"line {lines[int(np.isfinite(table).all(1).argmin())]} holds NaN or infinity")
    return table
