"""Turns a table of numbers, with one sample in each row, into a model's inputs."""

from math import prod
from pathlib import Path

import numpy as np

from ...arrays import Array, Feed
from ...errors import DataError
from ...graph.core.inputs import Input
from .. import tokens
from ..labels.values import labels_from_columns
from ..readers.file_errors import parsing
from ..readers.source import Source
from .columns import ID_SUFFIXED_NAME, NUMBER, Column, check_decimal_commas, find_columns, quoted
from .csv_file import read_csv
from .header import header_note, starts_with_axis_values
from .hints import CsvHints
from .input_columns import select_inputs


def read_numeric_table(path: Path, inputs: list[Input], label: str | None, source: Source) -> Array | Feed:
    """Return the inputs that a file holds: one array [rows, values], or one for each input if there are several.

    The inputs' columns follow one another in the model's order, unless a header names them. `label` is the name or
    number of the labels' column. The labels, the ids and notes on what was skipped are stored in `source`.
    """
    input_sizes = {spec.name: _values_per_sample(spec) for spec in tokens.primary(inputs)}
    table = read_csv(path, CsvHints(label=label, input_sizes=input_sizes))
    column_notes: list[str] = []
    with parsing(path):
        label_columns = [] if label is None else find_columns(table.columns, label, "--labels")
        candidates = table.columns[1:] if table.has_row_index else table.columns
        candidates = [column for column in candidates if column not in label_columns]
        input_columns = select_inputs(candidates, input_sizes, bool(label_columns), column_notes)
        values = _parse_numbers(input_columns)

    header_lines = table.header_lines
    rows = range(len(values))
    if not table.has_column_names and starts_with_axis_values(values):
        header_lines = [*header_lines, input_columns[0].lines[0]]
        rows = rows[1:]
        values = values[1:]
    if header_lines:
        source.skipped.append(header_note(header_lines))
    source.skipped += column_notes

    taken = {*input_columns, *label_columns}
    id_columns = [column for column in table.columns if column not in taken or ID_SUFFIXED_NAME.fullmatch(column.name)]
    source.ids = [column.take(rows) for column in id_columns]
    if label_columns:
        source.labels = labels_from_columns([column.take(rows) for column in label_columns], path)

    if len(input_sizes) == 1:
        return values
    sizes = list(input_sizes.values())
    if not all(sizes):
        raise DataError(f"'{path}': columns cannot be shared out among inputs of varying size; use .npz")
    return dict(zip(input_sizes, np.split(values, np.cumsum(sizes)[:-1], axis=1)))


def _values_per_sample(spec: Input) -> int:
    """Return how many columns an input takes, or 0 if that varies."""
    dims = spec.shape or spec.dims
    if spec.batched:
        dims = dims[1:]
    return prod(size or 0 for size in dims)


def _parse_numbers(columns: list[Column]) -> Array:
    """Return the cells as float64 [rows, columns]. Raises ValueError at the first that is not a finite number."""
    check_decimal_commas(columns)
    lines = columns[0].lines
    values = np.empty((len(lines), len(columns)))
    for row, cells in enumerate(zip(*(column.cells for column in columns))):
        try:
            values[row] = [cell.replace(",", ".") for cell in cells]
        except ValueError:
            culprit = next(column for column in columns if not NUMBER.fullmatch(column.cells[row]))
            place = f"line {lines[row]}, column {culprit.number}"
            raise ValueError(f"{place}: {quoted(culprit.cells[row])} is not a plain number") from None
    is_finite = np.isfinite(values).all(axis=1)
    if not is_finite.all():
        raise ValueError(f"line {lines[int(is_finite.argmin())]} holds NaN or infinity")
    return values
