"""Splits delimited text into rows of cells.

The csv module lets a stray quote swallow the lines after it, and has one limit on a cell's length for the whole
process. Here a quote counts only where it encloses a whole cell, and a cell may have any length.
"""

import re
from collections import Counter
from functools import cache
from statistics import mode

from .columns import NUMBER

MOST_LINES = 0.8  # of those between two stray quotes look like rows; the rest may hold a separator too many
LONG_SPAN = 4  # so many lines of a real text hardly ever look like rows by chance

Row = tuple[int, list[str]]  # the line that it starts on, and its cells


def split_line(line: str, separator: str) -> list[str]:
    """The cells of one line, without their quotes or the spaces around them."""
    if separator == " ":
        line = line.strip(" ")
    if '"' in line:
        return _record(line, 0, separator)[0]
    cells = re.split(" +", line) if separator == " " else line.split(separator)
    return [cell.strip() for cell in cells]


def split_rows(text: str, separator: str) -> list[Row]:
    """All rows, blank ones too. A quoted cell may span lines, unless those lines are plainly rows themselves."""
    records = []
    start = 0
    while start < len(text):
        cells, end = _record(text, start, separator)
        records.append((text[start:end].split("\n"), cells))
        start = end + 1
    table = _Table(records, separator)
    rows = []
    number = 1
    for lines, cells in records:
        if len(lines) > 1 and table.are_rows(lines, len(cells)):
            rows += [(number + at, split_line(line, separator)) for at, line in enumerate(lines)]
        else:
            rows.append((number, cells))
        number += len(lines)
    return rows


@cache
def _cell_pattern(separator: str) -> re.Pattern[str]:
    ends = re.escape(separator) + "\n"
    return re.compile(f' *+(?:"(?P<quoted>(?:[^"]++|"")*+)"[ \t]*?(?=[{ends}]|\\Z)|(?P<plain>[^{ends}]*+))')


def _record(text: str, start: int, separator: str) -> tuple[list[str], int]:
    """The cells of the row that begins at `start`, and where it ends."""
    pattern = _cell_pattern(separator)
    cells = []
    while True:
        match = pattern.match(text, start)
        assert match  # a plain cell may be empty
        cell = match["plain"] if match["quoted"] is None else match["quoted"].replace('""', '"')
        cells.append(cell.strip())
        if not text.startswith(separator, match.end()):
            return cells, match.end()
        start = match.end() + 1


class _Table:
    """What the rows that take one line each look like."""

    def __init__(self, records: list[tuple[list[str], list[str]]], separator: str) -> None:
        """`records` holds the lines and the cells of each row."""
        plain = [(lines[0].strip(), cells) for lines, cells in records if len(lines) == 1]
        self._separator = separator
        self._seen = Counter(pair for _, cells in plain for pair in enumerate(cells))
        self._longest = max((len(line) for line, _ in plain), default=0)
        quotes_cells = any(line.startswith('"') and line.endswith('"') for line, _ in plain)
        self._seldom_quotes = not quotes_cells and len(plain) >= MOST_LINES * len(records)

    def are_rows(self, lines: list[str], width: int) -> bool:
        """Whether `lines`, which two quotes join into a row of `width` cells, are rows of their own."""
        rows = [split_line(line, self._separator) for line in lines if line.strip()]
        usual = mode(map(len, rows))
        if width == 1 and usual == 1:  # any line would do as a row, so only the cell's length can tell
            is_long = len(rows) >= LONG_SPAN and sum(map(len, lines)) > 2 * self._longest
            return is_long and self._seldom_quotes
        if width > 1 and all(len(cells) >= width for cells in rows):
            starts_alike = all(self._is_field(0, cells[0]) for cells in rows)
            ends_alike = all(self._is_field(width - 1, cells[-1]) for cells in rows)
            if starts_alike or ends_alike:
                return True
        alike = [cells for cells in rows if len(cells) == usual]
        if usual < width or len(rows[0]) != usual or len(rows[-1]) != usual or len(alike) < MOST_LINES * len(rows):
            return False
        has_a_field = any(all(self._is_field(at, cells[at]) for cells in alike) for at in range(usual))
        return has_a_field or (width > 1 and len(rows) >= LONG_SPAN)

    def _is_field(self, column: int, cell: str) -> bool:
        """Whether a cell is no piece of prose: a number, or a value that recurs in its column."""
        return bool(NUMBER.fullmatch(cell)) or (bool(cell) and self._seen[column, cell] > 1)
