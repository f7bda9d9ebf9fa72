"""Finds where the data of a delimited file starts, below any titles and comments, and what its columns are called.

In a table of numbers, the data starts at the first row of numbers. Among free text, a header shows by its usual
names, or by being unlike the cells below it. Two kinds of header show only once the caller has chosen its columns:
see `starts_with_axis_values` and `count_surplus_titles`.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

import numpy as np

from ...arrays import Array
from .cells import MAX_TITLE_ROWS, CsvRow, below_any_titles, without_trailing_blanks
from .columns import MISSING, SNIFFED_ROWS, Column, count_numbers, is_heading, is_number_or_missing
from .hints import CsvHints
from .input_columns import input_positions

# So many values are in order by chance once in 20,000 rows.
LONG_RUN = 8

_WORD = re.compile(r"[^\W\d]+")
# Excel reads a first line such as "sep=;" as the name of the separator.
_COMMENT = re.compile(r"#\s.*|sep=.?", re.DOTALL)


@dataclass(frozen=True)
class CsvHeader:
    """What stands above a file's data."""

    row_count: int  # How many rows the titles, comments and column names take.
    names: list[str]  # One for each column of the table, and "" where it has none.
    has_row_index: bool = False  # Whether a table of numbers starts with a nameless column, as pandas writes it.


def find_header(rows: list[CsvRow], hints: CsvHints) -> CsvHeader:
    """Return the header of a file that has these rows. Its `row_count` is 0 if the data starts at once."""
    if hints.is_numeric:
        return _header_above_numbers(rows, hints)
    return _header_above_text(rows, hints.expected_names)


def header_note(lines: Sequence[int], path: Path | None = None) -> str:
    """Return the summary's words for the header on these `lines`. They name the file if its `path` is given."""
    place = f"line {lines[-1]}"
    if len(lines) > 1:
        place += " and above"
    if path is not None:
        place += f" of '{path}'"
    return f"{place} (a header)"


def starts_with_axis_values(values: Array) -> bool:
    """Return whether the first row of `values` [rows, columns] is a header of wavelengths or years.

    Such a row is in order, and either lies far from all other rows or is the only one in order.
    """
    row_count, width = values.shape
    if row_count <= LONG_RUN or width < 3:
        return False
    is_monotonic = np.abs(np.sign(np.diff(values)).sum(1)) == width - 1
    first = values[0]
    others = values[1:]
    spread = np.ptp(others, axis=0)
    is_far_apart = ((first < others.min(0) - spread) | (first > others.max(0) + spread)).all()
    is_alone_in_order = width >= LONG_RUN and not is_monotonic[1:].any()
    return bool(is_monotonic[0] and (is_far_apart or is_alone_in_order))


def count_surplus_titles(column: Column, expected_rows: int | None) -> int:
    """Return how many cells at the top of a lone column of class names are titles.

    Titles are the cells by which it is longer than `expected_rows`, provided that they never recur while most others
    do. If the length is not known, the first cell is a title if it alone never recurs.
    """
    occurrences = Counter(column.cells)
    unique_count = sum(times == 1 for times in occurrences.values())
    if expected_rows is not None:
        surplus = len(column.cells) - expected_rows
    elif unique_count == 1:
        surplus = 1
    else:
        return 0
    if not 0 < surplus < MAX_TITLE_ROWS or column.is_numeric:
        return 0
    most_others_recur = 2 * (unique_count - surplus) < len(column.cells) - surplus
    if most_others_recur and all(occurrences[cell] == 1 for cell in column.cells[:surplus]):
        return surplus
    return 0


def _header_above_numbers(rows: list[CsvRow], hints: CsvHints) -> CsvHeader:
    """Return the header of a table of numbers."""
    width = _numeric_width(rows, hints.label)
    top_rows = _rows_above_numbers(rows, width, hints)
    candidates = [cells for cells in top_rows if len(cells) == width and cells]
    if not candidates:
        return CsvHeader(len(top_rows), [""] * width)

    def score(cells: list[str]) -> tuple[int, int]:
        """Rank by how many inputs a row names, then by its other known names."""
        positions = input_positions(cells, hints.input_sizes or {})
        input_count = sum(map(len, positions.values()))
        return input_count, sum(is_heading(cell, hints.expected_names) for cell in cells)

    # There may be several, such as names above units. Of equals, the one nearest to the data wins.
    names = max(reversed(candidates), key=score)
    return CsvHeader(len(top_rows), names, has_row_index=not candidates[0][0])


def _numeric_width(rows: list[CsvRow], label: str | None) -> int:
    """Return how many columns a table of numbers has."""
    width = mode(len(without_trailing_blanks(row.cells)) for row in rows[len(rows) // 2 :])
    if label and not label.isdecimal():
        # The labels' column may be the last and mostly empty, so that only its name shows it.
        for row in rows[:MAX_TITLE_ROWS]:
            if len(row.cells) > width and row.cells[width].casefold() == label.casefold():
                return width + 1
    return width


def _rows_above_numbers(rows: list[CsvRow], width: int, hints: CsvHints) -> list[list[str]]:
    """Return the cells of the titles and headers.

    They end at the first row that is mostly numbers, or only numbers and missing values. One row of numbers may still
    be the header, if it shows signs of that.
    """
    input_width = hints.input_width
    occurrences = Counter(cell for row in rows[:SNIFFED_ROWS] for cell in row.cells)
    top_rows: list[list[str]] = []
    for row in rows:
        cells = without_trailing_blanks(row.cells)
        is_numbers_with_gaps = len(row.cells) >= width and all(map(is_number_or_missing, cells))
        is_mostly_numbers = 2 * count_numbers(cells) >= min(width, input_width or width)
        if is_numbers_with_gaps or is_mostly_numbers:
            has_header = any(len(above) == width for above in top_rows)
            has_known_name = any(occurrences[cell] == 1 and is_heading(cell, hints.expected_names) for cell in cells)
            if has_header or not (has_known_name or _is_pandas_header(cells, width, input_width)):
                return top_rows
        top_rows.append(cells)
    raise ValueError("it holds no row of numbers; for text, pass --tokenizer")


def _is_pandas_header(cells: list[str], width: int, input_width: int | None) -> bool:
    """Return whether a row is pandas' default `0,1,2,...`, or has a blank above the index and a cell for each input."""
    starts_blank = cells[:1] == [""]
    names = cells[1:] if starts_blank else cells
    if len(names) > 2 and names == [str(number) for number in range(len(names))]:
        return True
    return starts_blank and len(names) == input_width == width - 1


def _header_above_text(rows: list[CsvRow], expected_names: Sequence[str]) -> CsvHeader:
    """Return the header of a table whose cells may hold any text."""
    data_rows = below_any_titles(rows)
    width = mode(len(row.cells) for row in data_rows)
    occurrences = [Counter(_cells_at(rows, position)) for position in range(width)]
    previews = [
        Column(position + 1, "", _cells_at(data_rows[:SNIFFED_ROWS], position), []) for position in range(width)
    ]
    filled = [position for position, column in enumerate(previews) if any(column.cells)]
    numeric = [position for position in filled if previews[position].is_numeric]
    starts_with_count = 0 in filled and previews[0].is_running_count

    row_count = 0
    names: list[str] = []
    for index, row in enumerate(rows[:MAX_TITLE_ROWS]):
        cells = row.cells
        spans_table = len(cells) > max(filled, default=0)
        is_comment = _COMMENT.fullmatch(cells[0]) or (cells[0] == "#" and len(cells) > width)
        has_known_name = any(
            is_heading(cell, expected_names) and counts[cell] == 1 for cell, counts in zip(cells, occurrences)
        )
        has_blank_above_index = starts_with_count and not cells[0]  # pandas gives its index no name.
        if spans_table and not is_comment and (has_known_name or has_blank_above_index):
            return _padded_header(index + 1, cells, width)

        is_title = len(filled) > 1 and not any(cells[1:]) and not count_numbers(cells)
        in_numeric_columns = [cells[position] for position in numeric if position < len(cells)]
        if is_comment or is_title:
            row_count = index + 1
        elif count_numbers(in_numeric_columns):
            break
        elif not all(MISSING.fullmatch(cell) for cell in in_numeric_columns):
            # Words above numbers are no data, but a better header may follow.
            row_count = index + 1
            names = cells if spans_table else []
        elif index == row_count and len(filled) > 1 and _is_header_above_classes(cells, occurrences):
            return _padded_header(index + 1, cells, width)
    return _padded_header(row_count, names, width)


def _cells_at(rows: list[CsvRow], position: int) -> list[str]:
    """Return the cells at a position from 0, of the rows that reach so far."""
    return [row.cells[position] for row in rows if position < len(row.cells)]


def _padded_header(row_count: int, names: list[str], width: int) -> CsvHeader:
    """Return a header with at least `width` names."""
    return CsvHeader(row_count, names + [""] * (width - len(names)))


def _is_header_above_classes(cells: list[str], occurrences: list[Counter[str]]) -> bool:
    """Return whether a row is single words, of which one is the only value in its column that never recurs."""
    if not all(_WORD.fullmatch(cell) for cell in cells):
        return False
    for cell, counts in zip(cells, occurrences):
        unique_values = [value for value, times in counts.items() if times == 1]
        if len(counts) > 2 and unique_values == [cell]:
            return True
    return False
