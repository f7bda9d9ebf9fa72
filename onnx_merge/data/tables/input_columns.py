"""Chooses which of a table's columns are the model's inputs.

Throughout, `input_sizes` says how many columns each input takes, in the model's order, with 0 where that varies.
"""

import re
from collections.abc import Mapping, Sequence

from .columns import LABEL_NAME, Column, list_columns
from .hints import total_width

# What follows an input's name in the header of one of its columns, as in "x0", "x_1" or "x[2]".
_INDEX_SUFFIX = r"(?:[_.\[ ]?(?P<index>\d+)\]?)?"


def select_inputs(
    columns: list[Column], input_sizes: Mapping[str, int], has_labels: bool, skipped: list[str]
) -> list[Column]:
    """Return the inputs' columns in the model's order, and append to `skipped` what is left out.

    Columns go by name if the header names them all. Otherwise they go by position, without ids and labels.
    `has_labels` says that the labels' columns are already taken out. Raises ValueError if the rest does not fit.
    """
    positions = input_positions([column.name for column in columns], input_sizes)
    if all(size > 0 and len(positions[name]) == size for name, size in input_sizes.items()):
        unused_count = len(columns) - sum(input_sizes.values())
        if unused_count:
            skipped.append(f"{unused_count} of the columns (the header names no input there)")
        return [columns[position] for name in input_sizes for position in positions[name]]

    width = total_width(input_sizes)
    left_out = _ids_and_labels(columns, width, has_labels)
    kept = [column for column in columns if column not in left_out]
    if not kept or (width and len(kept) != width):
        raise ValueError(_wrong_width_message(columns, width, has_labels))
    skipped.extend(f"the column {column} ({role})" for column, role in left_out.items())
    if len(input_sizes) > 1:
        _check_order(kept, input_sizes)
    return kept


def input_positions(header: Sequence[str], input_sizes: Mapping[str, int]) -> dict[str, list[int]]:
    """Return where the header names each input (as `age`, or as `x0`, `x_1` or `x[2]`), in the order of the indices."""
    positions = {}
    for name, size in input_sizes.items():
        suffix = _INDEX_SUFFIX if size > 1 else ""
        pattern = re.compile(re.escape(name) + suffix, re.IGNORECASE)
        index_by_position = {}
        for position, cell in enumerate(header):
            match = pattern.fullmatch(cell)
            if match:
                index_by_position[position] = int(match.groupdict().get("index") or 0)
        positions[name] = sorted(index_by_position, key=index_by_position.__getitem__)
    return positions


def _ids_and_labels(columns: Sequence[Column], width: int | None, has_labels: bool) -> dict[Column, str]:
    """Return the columns that are no inputs, each with its role in words, if just `width` remain without them.

    Weaker signs count only where the plain ones are not enough.
    """
    if width and len(columns) <= width:
        return {}

    roles = {}
    for column in columns:
        may_be_the_text = not width and " " in column.cells[0]
        if column.is_id and not may_be_the_text:
            roles[column] = "an id"
    if not has_labels:
        for column in columns:
            if LABEL_NAME.fullmatch(column.name):
                roles[column] = "a label"
    if not width or len(columns) - len(roles) == width:
        return roles

    for column in columns:
        if column not in roles and column.may_be_id:
            roles[column] = "an id"
    rest = [column for column in columns if column not in roles]
    y_is_coordinate = any(column.name.lower() == "z" for column in rest)
    if rest and not has_labels and not y_is_coordinate:
        for column in (rest[0], rest[-1]):
            if column.name.lower() == "y":
                roles[column] = "a label"
    return roles if len(columns) - len(roles) == width else {}


def _wrong_width_message(columns: list[Column], width: int | None, has_labels: bool) -> str:
    """Say that the table has too many or too few columns, and what to do."""
    if len(columns) <= (width or 0):
        remedy = "a column is missing or empty"
    elif has_labels:
        remedy = "remove what is no input"
    else:
        remedy = "name the labels with --labels, and remove what is no input"
    counted = "columns beside the labels" if has_labels else "columns"
    return (
        f"its rows have {len(columns)} {counted}, but the model takes {width or 'numbers'}; {remedy}. "
        f"The columns are {list_columns(columns) or 'all labels'}"
    )


def _check_order(columns: list[Column], input_sizes: Mapping[str, int]) -> None:
    """Raise ValueError if a column is named for one input, but by its position would feed another."""
    positions = input_positions([column.name for column in columns], input_sizes)
    start = 0
    for name, size in input_sizes.items():
        if not all(start <= position < start + size for position in positions[name]):
            raise ValueError(
                f"its header has '{name}' out of the model's order, and does not name all of {list(input_sizes)}"
            )
        start += size
