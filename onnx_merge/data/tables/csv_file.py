"""The reader of delimited text files, as people and spreadsheets save them."""

import re
from dataclasses import dataclass
from pathlib import Path

from ...errors import DataError
from ..readers.file_errors import parsing, reading
from .cells import CsvRow, without_trailing_blanks
from .columns import TEXT_NAME, Column, count_numbers
from .header import find_header
from .hints import CsvHints
from .separator import split_table

SUFFIXES = (".csv", ".tsv", ".txt")
# So many lines are enough to tell prose from numbers.
PREVIEW_LINES = 200

_WORD_OR_NUMBER = re.compile(r'[^\s,;|"]+')


@dataclass(frozen=True)
class CsvTable:
    """The contents of a delimited file."""

    columns: list[Column]
    header_lines: list[int]  # The line numbers of the titles and the header.
    has_column_names: bool
    has_row_index: bool  # Whether the first of the columns only numbers the rows of a table of numbers.
    text: str  # The whole file.


def read_csv(path: Path, hints: CsvHints) -> CsvTable:
    """Read a delimited file as columns of strings, finding its separator, titles and header.

    Raises DataError, which names the line, if a row does not fit the table.
    """
    text = read_text(path)
    with parsing(path):
        rows = split_table(text, hints)
        if not rows:
            raise ValueError("it holds no rows")
        header = find_header(rows, hints)
        body = rows[header.row_count :]
        if not body:
            raise ValueError("it holds no rows below its header")
        _check_widths(body, len(header.names), hints)

    columns = _to_columns(body, header.names)
    if not hints.is_numeric:  # Among numbers, an empty column is a fault that the caller reports.
        columns = [column for column in columns if column.name or any(column.cells)]
    header_lines = [row.line for row in rows[: header.row_count]]
    return CsvTable(columns, header_lines, any(header.names), header.has_row_index, text)


def read_text(path: Path) -> str:
    """Return the text of a UTF-8 file, without a byte-order mark and with every line ending as a line feed."""
    with reading(path):
        try:
            return path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise DataError(f"'{path}' is not UTF-8 text; save it as CSV UTF-8") from error


def holds_prose(path: Path) -> bool:
    """Return whether a file holds texts and not a table of numbers, whatever its separator is.

    A table of token ids may hold a name or two, but its rows are mostly numbers.
    """
    lines = read_text(path).split("\n", PREVIEW_LINES)[:PREVIEW_LINES]
    rows = [_WORD_OR_NUMBER.findall(line) for line in lines]
    rows = [words for words in rows if words]
    if not rows:
        return False
    # One or two such names head texts or pairs. More, as in "text1,text2,text3", head a column for each token.
    text_names = [word for word in rows[0] if TEXT_NAME.fullmatch(word)]
    if len(text_names) in (1, 2):
        return True
    lower_half = rows[len(rows) // 2 :]
    # A row is prose if at most two thirds of its words are numbers.
    prose_rows = [words for words in lower_half if 3 * count_numbers(words) <= 2 * len(words)]
    return 2 * len(prose_rows) >= len(lower_half)


def _check_widths(rows: list[CsvRow], width: int, hints: CsvHints) -> None:
    """Raise ValueError for a row with too many values or, in a table of numbers, too few."""
    for row in rows:
        filled = len(without_trailing_blanks(row.cells))
        if hints.is_numeric:
            # An empty last cell or a missing label passes, since a later check says more about it.
            may_lack_one = hints.label is not None or len(row.cells) >= width
            fewest = width - 1 if may_lack_one else width
            if not fewest <= filled <= width:
                raise ValueError(f"line {row.line} has {filled} values, and other rows have {width}")
        elif filled > width:
            raise ValueError(
                f"line {row.line} has {len(row.cells)} values, and other rows have {width}; "
                "put quotes around a cell that holds the separator"
            )


def _to_columns(rows: list[CsvRow], names: list[str]) -> list[Column]:
    """Return a column for each name. Short rows are filled up with empty cells."""
    width = len(names)
    lines = [row.line for row in rows]
    padded_rows = (row.cells[:width] + [""] * (width - len(row.cells)) for row in rows)
    return [Column(position + 1, names[position], cells, lines) for position, cells in enumerate(zip(*padded_rows))]
