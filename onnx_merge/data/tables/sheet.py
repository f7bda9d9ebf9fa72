"""A CSV file whose cells may be any text, as columns: labels, or sentences."""

import re
from collections import Counter
from collections.abc import Sequence
from statistics import mode

from .cells import Row, split_rows
from .columns import MISSING, NUMBER, Column, is_heading, numbers

SEPARATORS = "\t;|,"
WHOLE = "\0"  # as a separator, leaves each row one cell
MOST_TITLES = 8
_FILE = re.compile(r"\S+\.[a-z]{2,4}", re.IGNORECASE)
_WORD = re.compile(r"[^\W\d]+")
_COMMENT = re.compile(r"#\s.*|sep=.?", re.DOTALL)


def read_sheet(text: str, asked: Sequence[str], skipped: list[str], spaces: bool = False) -> list[Column]:
    """`asked` are names that the header may hold. With `spaces`, those may part numbers, or follow a file's name."""
    if not (rows := _split(text, spaces)):
        raise ValueError("it holds no rows")
    width = mode(len(cells) for _, cells in _latter(rows))
    start, header = _start(rows, width, asked)
    if start:
        skipped.append(f"line {rows[start - 1][0]}{' and above' * (start > 1)} (a header)")
    if not (rows := rows[start:]):
        raise ValueError("it holds no rows below its header")
    width = max(width, len(header))
    for line, cells in rows:
        if any(cells[width:]):
            raise ValueError(
                f"line {line} has {len(cells)} values, and other rows have {width}; "
                "put quotes around a cell that holds the separator"
            )
    lines, names = [line for line, _ in rows], header + [""] * width
    table = zip(*((cells + [""] * width)[:width] for _, cells in rows))
    return [Column(at + 1, names[at], cells, lines) for at, cells in enumerate(table) if names[at] or any(cells)]


def _latter(rows: list[Row]) -> list[Row]:
    """Rows that are no titles."""
    return rows[min(len(rows) // 2, MOST_TITLES) :]


def _rows(text: str, separator: str) -> list[Row]:
    """Those that are not blank."""
    return [(line, cells) for line, cells in split_rows(text, separator) if "".join(cells).strip(SEPARATORS)]


def _split(text: str, spaces: bool) -> list[Row]:
    """By the separator that nearly all rows have, and most of them equally often; else each row is one cell."""
    best: list[Row] = []
    most = 0
    for separator in (x for x in SEPARATORS if x in text):
        rows = _rows(text, separator)
        widths = Counter(len(cells) for _, cells in _latter(rows))
        if not rows or widths[1] > 0.1 * widths.total():
            continue
        width = widths.most_common(1)[0][0]
        even = sum(len(cells) == width for _, cells in rows)
        if even > most:
            best = rows
            most = even
    if best:
        return best
    if spaces:
        rows = _rows(re.sub(r"(?m) +$", "", text), " ")
        if all(numbers(x) == len(x) > 1 or (len(x) > 1 and _FILE.fullmatch(x[0])) for _, x in _latter(rows)):
            return [(n, [x[0], " ".join(x[1:])] if _FILE.fullmatch(x[0]) and numbers(x) < 2 else x) for n, x in rows]
    return _rows(text, WHOLE)


def _start(rows: list[Row], width: int, asked: Sequence[str]) -> tuple[int, list[str]]:
    """The first row of data, and the header above it if there is one."""
    below = [Counter(cells[at] for _, cells in rows if at < len(cells)) for at in range(width)]
    latter = [Column(0, "", [x[at] for _, x in _latter(rows)[:1000] if at < len(x)], []) for at in range(width)]
    filled = [at for at, column in enumerate(latter) if any(column.cells)]
    numeric = [at for at in filled if latter[at].numeric]
    start, header = 0, []
    for at, (_, cells) in enumerate(rows[:MOST_TITLES]):
        known = any(is_heading(cell, asked) and seen[cell] == 1 for cell, seen in zip(cells, below))
        wide = len(cells) > max(filled, default=0)
        comment = _COMMENT.fullmatch(cells[0]) or (cells[0] == "#" and len(cells) > width)
        if (
            wide and not comment and (known or (not cells[0] and 0 in filled and latter[0].counts))
        ):  # pandas' index has no name
            return at + 1, cells
        if comment or (len(filled) > 1 and not any(cells[1:]) and not numbers(cells)):
            start = at + 1
        elif any(NUMBER.fullmatch(cells[c]) for c in numeric if c < len(cells)):
            break
        elif any(not MISSING.fullmatch(cells[c]) for c in numeric if c < len(cells)):
            start, header = at + 1, cells * wide
        elif at == start and len(filled) > 1 and _heads_classes(cells, below):
            return at + 1, cells
    return start, header


def _heads_classes(cells: list[str], below: list[Counter[str]]) -> bool:
    """Whether it is a row of single words, of which one is the only value in its column that never recurs."""
    alone = (len(seen) > 2 and [x for x, n in seen.items() if n == 1] == [cell] for cell, seen in zip(cells, below))
    return all(map(_WORD.fullmatch, cells)) and any(alone)
