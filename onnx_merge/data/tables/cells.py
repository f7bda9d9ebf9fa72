"""Splits delimited text into rows of cells, once the separator is known.

The csv module lets a stray quote swallow the lines after it, and has one limit on a cell's length for the whole
process. Here a quote counts only where it encloses a whole cell, and a cell may have any length.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from statistics import mode

from .columns import NUMBER

# At least this share of the lines between two stray quotes look like rows. The rest may hold a separator too many.
MIN_ROW_SHARE = 0.8
# So many lines of a real text hardly ever look like rows by chance.
LONG_SPAN = 4
# Titles, comments and the header are looked for in so many rows at the top.
MAX_TITLE_ROWS = 8


@dataclass(frozen=True, slots=True)
class CsvRow:
    """The cells of one row, and the number of the line on which it starts, from 1."""

    line: int
    cells: list[str]


@dataclass(frozen=True, slots=True)
class _QuotedRecord:
    """A row as it reads if its quotes are real: the lines that it spans, and its cells."""

    lines: list[str]
    cells: list[str]


def split_line(line: str, separator: str) -> list[str]:
    """Return the cells of one line, without their quotes or the spaces around them."""
    if separator == " ":
        line = line.strip(" ")
    if '"' in line:
        cells, _ = _read_record(line, 0, separator)
        return cells
    cells = re.split(" +", line) if separator == " " else line.split(separator)
    return [cell.strip() for cell in cells]


def split_rows(text: str, separator: str) -> list[CsvRow]:
    """Return all rows, blank ones too. A quoted cell may span lines, unless those lines are plainly rows themselves."""
    records = []
    start = 0
    while start < len(text):
        cells, end = _read_record(text, start, separator)
        records.append(_QuotedRecord(text[start:end].split("\n"), cells))
        start = end + 1

    detector = _StrayQuoteDetector(records, separator)
    rows = []
    line_number = 1
    for record in records:
        if len(record.lines) > 1 and detector.joins_separate_rows(record):
            for offset, line in enumerate(record.lines):
                rows.append(CsvRow(line_number + offset, split_line(line, separator)))
        else:
            rows.append(CsvRow(line_number, record.cells))
        line_number += len(record.lines)
    return rows


def without_trailing_blanks(cells: list[str]) -> list[str]:
    """Return the cells up to the last one that is filled."""
    end = len(cells)
    while end and not cells[end - 1]:
        end -= 1
    return cells[:end]


def below_any_titles(rows: list[CsvRow]) -> list[CsvRow]:
    """Return the rows that are far enough down to be data, before it is known where the header ends."""
    return rows[min(len(rows) // 2, MAX_TITLE_ROWS) :]


@cache
def _cell_pattern(separator: str) -> re.Pattern[str]:
    """Return a pattern for one cell: quoted from its start to its end, or else plain up to the next separator."""
    ends = re.escape(separator) + "\n"
    quoted = f'"(?P<quoted>(?:[^"]++|"")*+)"[ \t]*?(?=[{ends}]|\\Z)'
    plain = f"(?P<plain>[^{ends}]*+)"
    return re.compile(f" *+(?:{quoted}|{plain})")


def _read_record(text: str, start: int, separator: str) -> tuple[list[str], int]:
    """Return the cells of the row that begins at `text[start]`, and the index at which it ends."""
    pattern = _cell_pattern(separator)
    cells = []
    while True:
        match = pattern.match(text, start)
        assert match  # A plain cell may be empty, so the pattern always matches.
        cell = match["plain"] if match["quoted"] is None else match["quoted"].replace('""', '"')
        cells.append(cell.strip())
        if not text.startswith(separator, match.end()):
            return cells, match.end()
        start = match.end() + 1


class _StrayQuoteDetector:
    """Tells a quoted text of several lines from rows between two stray quotes, by the file's one-line rows."""

    def __init__(self, records: list[_QuotedRecord], separator: str) -> None:
        one_line_records = [record for record in records if len(record.lines) == 1]
        lines = [record.lines[0].strip() for record in one_line_records]
        quotes_whole_lines = any(line.startswith('"') and line.endswith('"') for line in lines)
        self._separator = separator
        # How often each (column, cell) occurs.
        self._occurrences = Counter(pair for record in one_line_records for pair in enumerate(record.cells))
        self._longest_line = max(map(len, lines), default=0)
        self._seldom_quotes = not quotes_whole_lines and len(lines) >= MIN_ROW_SHARE * len(records)

    def joins_separate_rows(self, record: _QuotedRecord) -> bool:
        """Return whether the lines that two quotes join into `record` are rows of their own."""
        width = len(record.cells)
        rows = [split_line(line, self._separator) for line in record.lines if line.strip()]
        usual_width = mode(map(len, rows))

        if width == 1 and usual_width == 1:
            # Any line would do as a row, so only the cell's length can tell.
            is_long = len(rows) >= LONG_SPAN and sum(map(len, record.lines)) > 2 * self._longest_line
            return is_long and self._seldom_quotes

        if width > 1 and all(len(cells) >= width for cells in rows):
            starts_alike = all(self._is_field(0, cells[0]) for cells in rows)
            ends_alike = all(self._is_field(width - 1, cells[-1]) for cells in rows)
            if starts_alike or ends_alike:
                return True

        regular_rows = [cells for cells in rows if len(cells) == usual_width]
        if usual_width < width or len(regular_rows) < MIN_ROW_SHARE * len(rows):
            return False
        if len(rows[0]) != usual_width or len(rows[-1]) != usual_width:
            return False
        for column in range(usual_width):
            if all(self._is_field(column, cells[column]) for cells in regular_rows):
                return True
        return width > 1 and len(rows) >= LONG_SPAN

    def _is_field(self, column: int, cell: str) -> bool:
        """Return whether a cell is no piece of prose: it is a number, or a value that recurs in its column."""
        if NUMBER.fullmatch(cell):
            return True
        return bool(cell) and self._occurrences[column, cell] > 1
