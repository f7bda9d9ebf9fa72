"""Finds the separator of a delimited file, and splits the file by it.

In a table of numbers, the right separator is the one that leaves numbers. Cells of free text offer no such test, so
there the right one is that which gives the rows equal widths.
"""

import re
from collections import Counter
from collections.abc import Sequence

from .cells import CsvRow, below_any_titles, split_line, split_rows, without_trailing_blanks
from .columns import Column, count_numbers, with_ascii_minus
from .hints import CsvHints

# Of two that do equally well the earlier wins, since a comma may also be a decimal mark or part of a sentence.
SEPARATORS = "\t;|,"
# No text holds this character, so as a separator it leaves each row one cell.
NO_SEPARATOR = "\0"
# So many lines from the middle of a table of numbers are enough to try a separator on.
TRIAL_LINES = 10
# A character is not the separator if more than this share of the rows lack it.
MAX_UNSPLIT_SHARE = 0.1

# A comment needs a space after its "#", since "#N/A" starts a row.
_BLANK_OR_COMMENT = re.compile(r"""[\s,;|"']*|\s*#\s.*""")
_FILE_NAME = re.compile(r"\S+\.[a-z]{2,4}", re.IGNORECASE)
_DECIMAL_WITH_COMMA = re.compile(r"-?\d+,\d*")
_TWO_FLAGS = {"0,0", "0,1", "1,0", "1,1"}


def split_table(text: str, hints: CsvHints) -> list[CsvRow]:
    """Return the rows of a file that are not blank, titles and header included."""
    if hints.is_numeric:
        return _split_into_numbers(text, hints)
    rows = _split_evenly(text)
    if not rows and hints.allow_spaces:
        rows = _split_at_spaces(text)
    return rows or _filled_rows(text, NO_SEPARATOR)


def check_comma_is_separator(columns: Sequence[Column], text: str) -> None:
    """Raise ValueError if two `columns` without a header may be one column of decimals, as `1,5` may.

    `text` is the whole file. A running index and one-hot rows are plain enough to pass.
    """
    if len(columns) != 2:
        return
    left, right = columns
    if left.name or left.is_running_count:
        return
    rows = [f"{whole},{fraction}" for whole, fraction in zip(left.cells, right.cells)]
    could_be_decimals = rows[0] in text and all(_DECIMAL_WITH_COMMA.fullmatch(row) for row in rows)
    if could_be_decimals and not _TWO_FLAGS.issuperset(rows):
        raise ValueError(
            f"line {left.lines[0]}: {rows[0]!r} may be one number or two; "
            "save decimals with a point, or name both columns in a header"
        )


def _split_into_numbers(text: str, hints: CsvHints) -> list[CsvRow]:
    """Split by the separator that leaves the most cells as numbers. Each line is a row, and comments are dropped."""
    lines = {}
    for number, line in enumerate(with_ascii_minus(text).split("\n"), 1):
        if not _BLANK_OR_COMMENT.fullmatch(line):
            lines[number] = line
    if not lines:
        return []

    middle = len(lines) // 2
    trial_lines = list(lines.values())[middle : middle + TRIAL_LINES]
    expected_width = hints.input_width
    if expected_width and hints.label is not None:
        expected_width += 1

    def score(separator: str) -> tuple[float, bool, bool]:
        """Rank by the share of numbers, then by giving the model's width, then by occurring at all."""
        rows = [without_trailing_blanks(split_line(line, separator)) for line in trial_lines]
        numeric_share = sum(count_numbers(cells) / max(len(cells), 1) for cells in rows)
        return numeric_share, len(rows[0]) == expected_width, separator in trial_lines[0]

    best = max(SEPARATORS + " ", key=score)
    return [CsvRow(number, split_line(line, best)) for number, line in lines.items()]


def _split_evenly(text: str) -> list[CsvRow]:
    """Split by the separator that nearly all rows have, and most of them equally often. Return [] if none does."""
    best_rows: list[CsvRow] = []
    best_count = 0
    for separator in SEPARATORS:
        if separator not in text:
            continue
        rows = _filled_rows(text, separator)
        widths = Counter(len(row.cells) for row in below_any_titles(rows))
        if not rows or widths[1] > MAX_UNSPLIT_SHARE * widths.total():
            continue
        usual_width, _ = widths.most_common(1)[0]
        count = sum(len(row.cells) == usual_width for row in rows)
        if count > best_count:
            best_rows = rows
            best_count = count
    return best_rows


def _split_at_spaces(text: str) -> list[CsvRow]:
    """Split at spaces if each row is several numbers, or a file's name and its label. Otherwise return []."""
    without_trailing_spaces = re.sub(r"(?m) +$", "", text)
    rows = _filled_rows(without_trailing_spaces, " ")
    for row in below_any_titles(rows):
        is_all_numbers = count_numbers(row.cells) == len(row.cells)
        if len(row.cells) < 2 or not (is_all_numbers or _FILE_NAME.fullmatch(row.cells[0])):
            return []
    return [_with_label_joined(row) for row in rows]


def _with_label_joined(row: CsvRow) -> CsvRow:
    """Make one cell of the words after a file's name, as in "a.png sea lion". Several numbers stay apart."""
    first, *rest = row.cells
    if _FILE_NAME.fullmatch(first) and count_numbers(row.cells) < 2:
        return CsvRow(row.line, [first, " ".join(rest)])
    return row


def _filled_rows(text: str, separator: str) -> list[CsvRow]:
    """Return the rows that hold more than separators."""
    return [row for row in split_rows(text, separator) if "".join(row.cells).strip(SEPARATORS)]
