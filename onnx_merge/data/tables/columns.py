"""What a table's column holds, by its header and its cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

NUMBER = re.compile(r"[+-]?((\d++[.,]?\d*+|[.,]\d++)(e[+-]?\d++)?|nan|inf(inity)?)", re.IGNORECASE)
MISSING = re.compile(r"|n\.?/?a\.?|<na>|null|none|nil|missing|[?.*]+|#[\w/]+[!?]?", re.IGNORECASE)
ID = re.compile(r"id|idx|index|[ug]uid|unnamed: 0|row([_ ]?(id|no|number))?|file([_ ]?name)?|path", re.IGNORECASE)
LABEL = re.compile(r"((class|true|gold)[_ ]?)?(labels?|targets?)|class(es)?|y_?true|ground[_ ]?truth", re.IGNORECASE)
TEXT = re.compile(
    r"(texts?|sentences?|review|comment|tweet|content|body|question|query|prompt|premise|hypothesis)[_ ]?[12ab]?",
    re.IGNORECASE,
)
SOME_ID = re.compile(r"(?i:.*[_ .-]id)|.*[a-z]I[dD]")
_AMOUNT = re.compile(r"[-+($€£\s]*\d[\d.,'\s]*[%)$€£]?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
MOST_LISTED = 12


@dataclass(frozen=True, eq=False)
class Column:
    number: int  # from 1
    name: str  # "" without a header
    cells: Sequence[str]
    lines: Sequence[int]

    def __str__(self) -> str:
        return repr(self.name[:40]) if self.name else f"{self.number} ({self.cells[0][:20]!r}, ...)"

    def part(self, rows: Sequence[int]) -> Column:
        """Only these rows, in this order."""
        return replace(self, cells=[self.cells[at] for at in rows], lines=[self.lines[at] for at in rows])

    @property
    def numeric(self) -> bool:
        """Whether most of its filled cells are numbers."""
        filled = [cell for cell in self.cells[:1000] if not MISSING.fullmatch(cell)]
        return 2 * numbers(filled) >= len(filled)

    @property
    def counts(self) -> bool:
        """Whether it is a running count."""
        whole = len(self.cells) > 2 and all(cell.isdecimal() and len(cell) < 20 for cell in self.cells)
        return whole and all(int(b) - int(a) == 1 for a, b in pairwise(self.cells))

    @property
    def is_id(self) -> bool:
        text = not self.numeric and not _AMOUNT.fullmatch(self.cells[0])
        return bool(ID.fullmatch(self.name)) or (text and len(set(self.cells)) == len(self.cells))

    @property
    def may_be_id(self) -> bool:
        return bool(SOME_ID.fullmatch(self.name)) or self.counts


def numbers(cells: Sequence[str]) -> int:
    return sum(bool(NUMBER.fullmatch(cell)) for cell in cells)


def is_heading(cell: str, asked: Sequence[str]) -> bool:
    """Whether it is a usual name for a column, or one that the user gave."""
    given = cell.casefold() in (x.strip().casefold() for name in asked for x in (name, *name.split(",")))
    usual = ID.fullmatch(cell) or LABEL.fullmatch(cell) or TEXT.fullmatch(cell) or cell.lower() == "y"
    return bool(usual or (given and cell and not NUMBER.fullmatch(cell)))


def listed(columns: Sequence[Column]) -> str:
    names, half = list(map(str, columns)), MOST_LISTED // 2
    return ", ".join(names if len(names) <= MOST_LISTED else [*names[:half], "...", *names[-half:]])


def named(columns: Sequence[Column], name: str, flag: str) -> list[Column]:
    """The column of that name in any letter case, or of that number; or several, separated by commas."""
    for matches in (
        lambda c: c.name == name,
        lambda c: c.name.casefold() == name.strip().casefold(),
        lambda c: str(c.number) == name.strip(),
    ):
        if len(found := list(filter(matches, columns))) > 1:
            raise ValueError(f"{len(found)} columns are called {name!r}; give {flag} the column's number")
        if found:
            return found
    if "," in name and flag == "--labels":
        return [column for part in name.split(",") for column in named(columns, part, flag)]
    kinds = "no file and no column" if flag == "--labels" else "no column"
    how = "the columns are" if any(c.name for c in columns) else "there is no header, so give a number among"
    raise ValueError(f"{flag} {name!r} names {kinds}; {how} {listed(columns)}")


def check_commas(columns: Sequence[Column]) -> None:
    """A comma in a number must be the decimal mark beyond doubt."""
    commas = [(line, x) for c in columns for line, x in zip(c.lines, c.cells) if "," in x and NUMBER.fullmatch(x)]
    points = bool(commas) and any("." in cell for c in columns for cell in c.cells)
    if commas and (points or all(_THOUSANDS.fullmatch(cell) for _, cell in commas)):
        line, cell = min(commas)
        raise ValueError(
            f"line {line}: the comma in {cell[:40]!r} may mark decimals or thousands; "
            "save the numbers with one decimal mark and no thousands separator"
        )
