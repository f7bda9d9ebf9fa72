"""Pairs the rows of the data with those of a labels file, by an id that both have."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..tables.columns import ID_NAME, ID_SUFFIXED_NAME, LABEL_NAME, Column, quoted

# Only so many characters of a cell are matched, since the pattern is slow on a long run of digits.
MAX_ID_LENGTH = 100

_WHOLE_NUMBER = re.compile(r"0*(\d+?)(\.0*)?")
# What pandas calls its index. It numbers each new table afresh, so that a shared name proves nothing.
_PANDAS_INDEX_NAMES = ("", "index", "unnamed: 0")


@dataclass(frozen=True)
class SharedId:
    """A column of the data, and the column of the labels file that holds the same ids."""

    in_data: Column
    in_labels: Column


def id_columns(arrays: Mapping[Any, Any]) -> list[Column]:
    """Return, as columns, the vectors of a dict or a .npz file that are named like ids."""
    columns: list[Column] = []
    for key in arrays:
        name = str(key).removesuffix("s")
        if not (ID_NAME.fullmatch(name) or ID_SUFFIXED_NAME.fullmatch(name)):
            continue
        try:
            values = np.asarray(arrays[key])
        except ValueError:  # It holds Python objects, which are never unpickled.
            continue
        if values.ndim == 1 and values.size:
            cells = [_to_cell(value) for value in values.tolist()]
            columns.append(Column(len(columns) + 1, name, cells, range(1, len(cells) + 1)))
    return columns


def find_shared(data_columns: Sequence[Column], label_columns: Sequence[Column]) -> list[SharedId]:
    """Return the columns that identify a row in both files: none, one, or several that do so only together."""
    possible_ids = [column for column in label_columns if not LABEL_NAME.fullmatch(column.name)]
    unlike_ids = [column for column in label_columns if column.name and not column.is_id and not column.may_be_id]
    if len(unlike_ids) == 1:
        # The only column that looks like no id holds the labels, though the data may have a copy of it.
        possible_ids = [column for column in possible_ids if column not in unlike_ids]

    candidates = [SharedId(in_data, in_labels) for in_data in data_columns for in_labels in possible_ids]
    # A running count is the weakest id, since each file may have been numbered on its own.
    candidates.sort(key=_running_counts)
    named_alike = [candidate for candidate in candidates if _has_one_name(candidate)]
    for candidate in candidates:
        if _is_unique(candidate.in_labels) and (candidate in named_alike or _has_the_same_values(candidate)):
            return [candidate]
    return named_alike


def match_rows(shared: Sequence[SharedId], unit: str) -> list[int]:
    """Return, for each row of the data, its row among the labels.

    `unit` is "line" or "row", for the message of the ValueError that a missing or repeated id raises.
    """
    data_keys = list(zip(*(_normalised(pair.in_data) for pair in shared)))
    label_keys = list(zip(*(_normalised(pair.in_labels) for pair in shared)))
    if data_keys == label_keys:  # Then an id may even recur, as a patient's does.
        return list(range(len(data_keys)))

    rows_by_key: dict[tuple[str, ...], list[int]] = {}
    for label_row, key in enumerate(label_keys):
        rows_by_key.setdefault(key, []).append(label_row)
    rows = []
    for data_row, key in enumerate(data_keys):
        matches = rows_by_key.get(key, [])
        if len(matches) == 1:
            rows.append(matches[0])
            continue
        name = ", ".join(quoted(pair.in_data.cells[data_row]) for pair in shared)
        if matches:
            lines = shared[0].in_labels.lines
            both = f"{unit}s {lines[matches[0]]} and {lines[matches[1]]}"
            raise ValueError(f"{both} both have the id {name}; give each sample an id of its own")
        raise ValueError(
            f"no row has the id {name}, which the data has in its column {shared[0].in_data}; "
            "add its label, or remove the ids if the labels go in the samples' order"
        )
    return rows


def matching_note(shared: Sequence[SharedId]) -> str:
    """Return the summary's words for how the labels were matched."""
    columns = " and ".join(str(pair.in_labels) for pair in shared)
    return f"the ids in the labels' column {columns} (to pair the labels with the samples)"


def _to_cell(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _running_counts(pair: SharedId) -> int:
    """Return how many of the two columns merely count up."""
    return sum(column.is_running_count for column in (pair.in_data, pair.in_labels))


def _has_one_name(pair: SharedId) -> bool:
    """Return whether both columns have the name of the same id, as "user_id" and "userId" do."""
    if pair.in_labels.name.casefold() in _PANDAS_INDEX_NAMES:
        return False
    names = {re.sub(r"[\W_]", "", column.name.casefold()) for column in (pair.in_data, pair.in_labels)}
    return len(names) == 1 and (pair.in_labels.is_id or pair.in_labels.may_be_id)


def _has_the_same_values(pair: SharedId) -> bool:
    """Return whether every row of the data has a value of its own, which the labels have too."""
    return _is_unique(pair.in_data) and set(_normalised(pair.in_data)) <= set(_normalised(pair.in_labels))


def _is_unique(column: Column) -> bool:
    return len(set(_normalised(column))) == len(column.cells)


def _normalised(column: Column) -> list[str]:
    """Return the cells with `007` and `7.0` as `7`, since spreadsheets and pandas write ids again as numbers.

    If that would make two ids one, the cells are returned as they are.
    """
    keys = []
    for cell in column.cells:
        match = _WHOLE_NUMBER.fullmatch(cell[:MAX_ID_LENGTH])
        keys.append(match[1] if match else cell)
    return keys if len(set(keys)) == len(set(column.cells)) else list(column.cells)
