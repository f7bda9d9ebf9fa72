"""A text file of labels: one a line, in the samples' order or beside their ids or the names of their files."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from ..readers import images
from ..readers.files import parsing, text_of
from ..readers.source import Source
from ..tables.columns import ID, LABEL, Column, listed
from ..tables.sheet import MOST_TITLES, read_sheet
from . import ids
from . import load as labels
from .load import LabelList


def read_labels(path: Path, source: Source, count: int | None) -> tuple[LabelList, bool]:
    """The labels in the data's order, and whether there is one for each file of a folder. `count` are expected."""
    notes: list[str] = []
    text = text_of(path)
    with parsing(path):
        columns = read_sheet(text, [column.name for column in source.ids], notes, spaces=True)
        names = next((c for c in columns if len(columns) > 1 and _names_files(c, source.files)), None)
        pairs = ids.shared(source.ids, columns)
        keys = [names, *(theirs for _, theirs in pairs)]
        rest = [column for column in columns if column not in keys]
        if not rest:  # what the files share is the labels themselves
            pairs = []
            rest = columns
        if not pairs:
            _check_decimals(columns, text)
        columns = _targets(rest)
        rows: Sequence[int] = range(len(columns[0].cells))
        if names:
            rows = _rows(names, source.files)
        elif pairs:
            rows = ids.label_rows(pairs, "line")
            source.used.append(ids.note(pairs))
        elif len(columns) == 1 and not columns[0].name:
            start = _titles(columns[0], count)
            rows = rows[start:]
            if start:
                above_too = " and above" if start > 1 else ""
                notes = [f"line {columns[0].lines[start - 1]}{above_too} (a header)"]
    source.skipped += [note.replace(" (", f" of '{path}' (") for note in notes]
    return labels.of_columns([column.part(rows) for column in columns], path), bool(names)


def _targets(columns: list[Column]) -> list[Column]:
    if len(headed := [c for c in columns if LABEL.fullmatch(c.name)]) == 1:
        return headed
    nameless = any(c.name for c in columns) and not columns[0].name  # pandas' index
    rest = [c for c in columns[nameless:] if not c.is_id and not c.may_be_id]
    if not (rest := rest or columns[-1:] * (len(columns) < 3)) or ID.fullmatch(rest[0].name):
        raise ValueError(f"it is unclear which of {listed(columns)} holds the labels; call that column 'label'")
    return rest


def _titles(column: Column, count: int | None) -> int:
    """How many names too many a column starts with, which are unlike most others in that they never recur."""
    seen = Counter(column.cells)
    alone = sum(times == 1 for times in seen.values())
    extra = int(alone == 1) if count is None else len(column.cells) - count
    plain = 0 < extra < MOST_TITLES and 2 * (alone - extra) < len(column.cells) - extra and not column.numeric
    return extra if plain and all(seen[name] == 1 for name in column.cells[:extra]) else 0


def _check_decimals(columns: list[Column], text: str) -> None:
    """Without a header, `1,5` is one number or two. An index and one-hot rows are plain enough."""
    if len(columns) == 2 and not columns[0].name and not columns[0].counts:
        rows = {f"{a},{b}" for a, b in zip(columns[0].cells, columns[1].cells)}
        first = f"{columns[0].cells[0]},{columns[1].cells[0]}"
        if first in text and all(re.fullmatch(r"-?\d+,\d*", x) for x in rows) and rows - {"0,0", "0,1", "1,0", "1,1"}:
            raise ValueError(
                f"line {columns[0].lines[0]}: {first!r} may be one number or two; "
                "save decimals with a point, or name both columns in a header"
            )


def _path(cell: object) -> PurePosixPath:
    return PurePosixPath(str(cell).replace("\\", "/").casefold())


def _names_files(column: Column, files: list[Path]) -> bool:
    if not files or LABEL.fullmatch(column.name):
        return False
    if _path(column.cells[0]).suffix in (*images.SUFFIXES, ".npy", ".npz"):
        return True
    stems = {_path(cell).name for cell in column.cells}
    return len(set(column.cells)) >= len(files) and all(file.stem.casefold() in stems for file in files)


def _rows(names: Column, files: list[Path]) -> list[int]:
    """For each file, the row whose path has the longest ending in common with it. The suffix may be left off."""
    endings: dict[tuple[str, ...], list[int]] = {}
    for at, cell in enumerate(names.cells):
        parts = _path(cell).parts
        for start in range(len(parts)):
            endings.setdefault(parts[start:], []).append(at)
    taken: dict[int, Path] = {}
    for file in files:
        path = _path(file.absolute())
        tried = (form[start:] for start in range(len(path.parts)) for form in (path.parts, path.with_suffix("").parts))
        if not (rows := next((endings[ending] for ending in tried if ending in endings), None)):
            raise ValueError(f"no row names '{file}'; add its label, or remove the file")
        if len(rows) > 1 or rows[0] in taken:
            lines = " and ".join(f"line {names.lines[at]}" for at in rows[:2])
            other = f" and '{taken[rows[0]]}'" if rows[0] in taken else ""
            raise ValueError(f"{lines} may name '{file}'{other}; give each file one row, with its subfolder")
        taken[rows[0]] = file
    return list(taken)
