"""A table's column, and what its name and cells say about its role."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

# Cells. A number may have a decimal point or a decimal comma. Missing values include Excel's, such as "#DIV/0!".
NUMBER = re.compile(r"[+-]?((\d++[.,]?\d*+|[.,]\d++)(e[+-]?\d++)?|nan|inf(inity)?)", re.IGNORECASE)
MISSING = re.compile(r"|n\.?/?a\.?|<na>|null|none|nil|missing|[?.*]+|#[\w/]+[!?]?", re.IGNORECASE)
_FORMATTED_AMOUNT = re.compile(r"[-+($€£\s]*\d[\d.,'\s]*[%)$€£]?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")

# The usual names of columns.
ID_NAME = re.compile(r"id|idx|index|[ug]uid|unnamed: 0|row([_ ]?(id|no|number))?|file([_ ]?name)?|path", re.IGNORECASE)
LABEL_NAME = re.compile(
    r"((class|true|gold)[_ ]?)?(labels?|targets?)|class(es)?|y_?true|ground[_ ]?truth", re.IGNORECASE
)
TEXT_NAME = re.compile(
    r"(texts?|sentences?|review|comment|tweet|content|body|question|query|prompt|premise|hypothesis)[_ ]?[12ab]?",
    re.IGNORECASE,
)
# A name such as "user_id" or "userId". Such a column may identify the row, or be one of the model's inputs.
ID_SUFFIXED_NAME = re.compile(r"(?i:.*[_ .-]id)|.*[a-z]I[dD]")

# So many rows are enough to tell what a column holds.
SNIFFED_ROWS = 1000
# A longer number is no row count, and would be slow to convert.
MAX_COUNT_DIGITS = 19
# A message lists at most so many columns, and quotes at most so many characters of a name or a cell.
MAX_LISTED = 12
MAX_QUOTED = 40


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a table, as strings. As a string itself, it is how a message refers to it."""

    number: int  # Its position in the file, from 1.
    name: str  # "" without a header.
    cells: Sequence[str]
    lines: Sequence[int]  # The line number of each cell.

    def __str__(self) -> str:
        if self.name:
            return quoted(self.name)
        return f"{self.number} ({self.cells[0][: MAX_QUOTED // 2]!r}, ...)"

    def take(self, rows: Sequence[int]) -> Column:
        """Return the column with only these rows, in this order."""
        return replace(self, cells=[self.cells[row] for row in rows], lines=[self.lines[row] for row in rows])

    @property
    def is_numeric(self) -> bool:
        """Whether at least half of its filled cells are numbers."""
        filled = [cell for cell in self.cells[:SNIFFED_ROWS] if not MISSING.fullmatch(cell)]
        return 2 * count_numbers(filled) >= len(filled)

    @property
    def is_running_count(self) -> bool:
        """Whether it holds at least three whole numbers, each one more than the last."""
        if len(self.cells) < 3:
            return False
        if not all(cell.isdecimal() and len(cell) <= MAX_COUNT_DIGITS for cell in self.cells):
            return False
        return all(int(cell) - int(previous) == 1 for previous, cell in pairwise(self.cells))

    @property
    def is_id(self) -> bool:
        """Whether it plainly identifies the rows: by its name, or as text that never recurs."""
        if ID_NAME.fullmatch(self.name):
            return True
        is_text = not self.is_numeric and not _FORMATTED_AMOUNT.fullmatch(self.cells[0])
        return is_text and len(set(self.cells)) == len(self.cells)

    @property
    def may_be_id(self) -> bool:
        """Whether it shows a weaker sign of an id, which an input may show too."""
        return bool(ID_SUFFIXED_NAME.fullmatch(self.name)) or self.is_running_count


def count_numbers(cells: Sequence[str]) -> int:
    """Return how many of the cells are numbers."""
    return sum(1 for cell in cells if NUMBER.fullmatch(cell))


def is_number_or_missing(cell: str) -> bool:
    """Return whether a cell could stand in a column of numbers that has gaps."""
    return bool(NUMBER.fullmatch(cell) or MISSING.fullmatch(cell))


def with_ascii_minus(text: str) -> str:
    """Replace the typographic minus sign, which `float` does not read."""
    return text.replace("\N{MINUS SIGN}", "-")


def is_heading(cell: str, expected_names: Sequence[str]) -> bool:
    """Return whether a cell is a usual name for a column, or among `expected_names`, which may be lists like a,b."""
    if ID_NAME.fullmatch(cell) or LABEL_NAME.fullmatch(cell) or TEXT_NAME.fullmatch(cell) or cell.lower() == "y":
        return True
    if not cell or NUMBER.fullmatch(cell):
        return False
    for name in expected_names:
        if any(spelling.strip().casefold() == cell.casefold() for spelling in (name, *name.split(","))):
            return True
    return False


def quoted(cell: str) -> str:
    """Return the start of a cell in quotes, for a message."""
    return repr(cell[:MAX_QUOTED])


def list_columns(columns: Sequence[Column]) -> str:
    """Return the columns for a message. Of many, only the first and last few are named."""
    names = [str(column) for column in columns]
    if len(names) > MAX_LISTED:
        half = MAX_LISTED // 2
        names = [*names[:half], "...", *names[-half:]]
    return ", ".join(names)


def find_columns(columns: Sequence[Column], name: str, flag: str) -> list[Column]:
    """Return the column that the option `flag` asks for: by its name in any letter case, or by its number.

    Only `--labels` can ask for several, separated by commas. Raises ValueError if a name matches none or several.
    """
    found = [column for column in columns if column.name == name]
    if not found:
        found = [column for column in columns if column.name.casefold() == name.strip().casefold()]
    if not found:
        found = [column for column in columns if str(column.number) == name.strip()]
    if len(found) > 1:
        raise ValueError(f"{len(found)} columns are called {name!r}; give {flag} the column's number")
    if found:
        return found

    if flag == "--labels" and "," in name:
        for part in name.split(","):
            found += find_columns(columns, part, flag)
        return found
    fault = "no file and no column" if flag == "--labels" else "no column"
    has_header = any(column.name for column in columns)
    remedy = "the columns are" if has_header else "there is no header, so give a number among"
    raise ValueError(f"{flag} {name!r} names {fault}; {remedy} {list_columns(columns)}")


def check_decimal_commas(columns: Sequence[Column]) -> None:
    """Raise ValueError unless a comma in a number is the decimal mark beyond doubt.

    There is doubt if other cells have a point, or if every comma stands before just three digits.
    """
    with_comma = []
    for column in columns:
        for line, cell in zip(column.lines, column.cells):
            if "," in cell and NUMBER.fullmatch(cell):
                with_comma.append((line, cell))
    if not with_comma:
        return
    has_points = any("." in cell for column in columns for cell in column.cells)
    if has_points or all(_THOUSANDS.fullmatch(cell) for _, cell in with_comma):
        line, cell = min(with_comma)
        raise ValueError(
            f"line {line}: the comma in {quoted(cell)} may mark decimals or thousands; "
            "save the numbers with one decimal mark and no thousands separator"
        )
