"""Pairs the rows of the data with those of a labels file, by an id that both have."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..tables.columns import ID, LABEL, SOME_ID, Column

Pair = tuple[Column, Column]  # of the data, and of the labels

_WHOLE_NUMBER = re.compile(r"0*(\d+?)(\.0*)?")


def of_arrays(arrays: Mapping[Any, Any]) -> list[Column]:
    """The vectors of a dict or a .npz file whose keys are those of ids."""
    found: list[Column] = []
    for key in arrays:
        name = str(key).removesuffix("s")
        if not (ID.fullmatch(name) or SOME_ID.fullmatch(name)):
            continue
        try:
            values = np.asarray(arrays[key])
        except ValueError:  # Python objects, which are never unpickled
            continue
        if values.ndim == 1 and values.size:
            cells = [x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in values.tolist()]
            found.append(Column(len(found) + 1, name, cells, range(1, len(cells) + 1)))
    return found


def shared(data: Sequence[Column], labels: Sequence[Column]) -> list[Pair]:
    """The columns that identify a row in both files: none, one, or several that do so only together."""
    # The only column that looks like no id holds the labels, though the data may have a copy of it.
    plain = [column for column in labels if column.name and not column.is_id and not column.may_be_id]
    spare = [column for column in labels if not LABEL.fullmatch(column.name) and plain != [column]]
    candidates = [(ours, theirs) for ours in data for theirs in spare]
    # A running count is the weakest id, since each file may have been numbered on its own.
    candidates.sort(key=lambda pair: pair[0].counts + pair[1].counts)
    named = [pair for pair in candidates if _have_one_name(*pair)]
    for ours, theirs in candidates:
        if _is_unique(theirs) and ((ours, theirs) in named or _have_the_same_values(ours, theirs)):
            return [(ours, theirs)]
    return named


def label_rows(pairs: Sequence[Pair], unit: str) -> list[int]:
    """For each row of the data, its row among the labels. `unit` is "line" or "row", for messages."""
    ours, theirs = pairs[0]
    wanted = list(zip(*(_keys(column) for column, _ in pairs)))
    offered = list(zip(*(_keys(column) for _, column in pairs)))
    if wanted == offered:  # also where an id recurs, as a patient's does
        return list(range(len(wanted)))
    places: dict[tuple[str, ...], list[int]] = {}
    for at, key in enumerate(offered):
        places.setdefault(key, []).append(at)
    rows = []
    for at, key in enumerate(wanted):
        found = places.get(key, [])
        if len(found) == 1:
            rows.append(found[0])
            continue
        name = ", ".join(repr(column.cells[at][:40]) for column, _ in pairs)
        if found:
            both = f"{unit}s {theirs.lines[found[0]]} and {theirs.lines[found[1]]}"
            raise ValueError(f"{both} both have the id {name}; give each sample an id of its own")
        raise ValueError(
            f"no row has the id {name}, which the data has in its column {ours}; "
            "add its label, or remove the ids if the labels go in the samples' order"
        )
    return rows


def note(pairs: Sequence[Pair]) -> str:
    """For the summary."""
    columns = " and ".join(str(theirs) for _, theirs in pairs)
    return f"the ids in the labels' column {columns} (to pair the labels with the samples)"


def _have_one_name(ours: Column, theirs: Column) -> bool:
    names = {re.sub(r"[\W_]", "", column.name.casefold()) for column in (ours, theirs)}
    is_index = theirs.name.casefold() in ("", "index", "unnamed: 0")  # pandas numbers a new table afresh
    return len(names) == 1 and not is_index and (theirs.is_id or theirs.may_be_id)


def _have_the_same_values(ours: Column, theirs: Column) -> bool:
    """Whether every row of the data has a value of its own, which the labels have too."""
    return _is_unique(ours) and set(_keys(ours)) <= set(_keys(theirs))


def _is_unique(column: Column) -> bool:
    return len(set(_keys(column))) == len(column.cells)


def _keys(column: Column) -> list[str]:
    """The cells, with `007` and `7.0` as `7`, since spreadsheets and pandas write ids again as numbers."""
    matches = (_WHOLE_NUMBER.fullmatch(cell[:100]) for cell in column.cells)
    keys = [match[1] if match else cell for match, cell in zip(matches, column.cells)]
    return keys if len(set(keys)) == len(set(column.cells)) else list(column.cells)
