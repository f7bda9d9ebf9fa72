"""Which of a table's columns are the model's inputs."""

import re
from collections.abc import Sequence

from .columns import LABEL, Column, is_heading, listed


def main_header(headers: list[list[str]], sizes: dict[str, int], label: str | None) -> list[str] | None:
    """Of several, such as names above units, the one that names the most of what is looked for."""

    def merit(cells: list[str]) -> tuple[int, int]:
        return sum(map(len, _places(cells, sizes).values())), sum(is_heading(x, [label or ""]) for x in cells)

    return max(reversed(headers), key=merit, default=None)


def for_inputs(columns: list[Column], sizes: dict[str, int], labelled: bool, skipped: list[str]) -> list[Column]:
    """By name where the header has them all. Else by position, without ids and labels."""
    places = _places([column.name for column in columns], sizes)
    if all(len(places[name]) == size > 0 for name, size in sizes.items()):
        if unused := len(columns) - sum(sizes.values()):
            skipped.append(f"{unused} of the columns (the header names no input there)")
        return [columns[at] for found in places.values() for at in found]
    width = sum(sizes.values()) if all(sizes.values()) else None
    spare = _spare(columns, width, labelled)
    kept = [column for column in columns if column not in spare]
    if not kept or (width and len(kept) != width):
        remedy = "a column is missing or empty"
        if len(columns) > (width or 0):
            remedy = f"{'name the labels with --labels, and ' * (not labelled)}remove what is no input"
        raise ValueError(
            f"its rows have {len(columns)} columns{' beside the labels' * labelled}, but the model takes "
            f"{width or 'numbers'}; {remedy}. The columns are {listed(columns) or 'all labels'}"
        )
    skipped += [f"the column {column} ({kind})" for column, kind in spare.items()]
    start, places = 0, _places([column.name for column in kept], sizes)
    for name, size in sizes.items():
        if len(sizes) > 1 and any(not start <= at < start + size for at in places[name]):
            raise ValueError(
                f"its header has '{name}' out of the model's order, and does not name all of {list(sizes)}"
            )
        start += size
    return kept


def _places(header: list[str], sizes: dict[str, int]) -> dict[str, list[int]]:
    """Where the header names each input: as `age`, or as `x0`, `x_1` or `x[2]`."""
    places = {}
    for name, size in sizes.items():
        pattern = re.compile(re.escape(name) + r"(?:[_.\[ ]?(\d+)\]?)?" * (size > 1) + "()", re.IGNORECASE)
        found = sorted((int(match[1] or 0), at) for at, x in enumerate(header) if (match := pattern.fullmatch(x)))
        places[name] = [at for _, at in found]
    return places


def _spare(columns: Sequence[Column], width: int | None, labelled: bool) -> dict[Column, str]:
    """The ids and labels, if just `width` columns remain without them. Less plain signs count only where needed."""
    if width and len(columns) <= width:
        return {}
    plain = {c: "an id" for c in columns if c.is_id and (width or " " not in c.cells[0])}  # else it may be the text
    plain |= {c: "a label" for c in columns if LABEL.fullmatch(c.name) and not labelled}
    if not width or len(columns) - len(plain) == width:
        return plain
    likely = plain | {c: "an id" for c in columns if c not in plain and c.may_be_id}
    rest = [c for c in columns if c not in likely]
    if not labelled and "z" not in (c.name.lower() for c in rest):  # else y is a coordinate
        likely |= {c: "a label" for c in rest[:1] + rest[-1:] if c.name.lower() == "y"}
    return likely if len(columns) - len(likely) == width else {}
