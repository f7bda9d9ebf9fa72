"""Reads a text file of labels: one a line, in the samples' order or along with their ids or their files' names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ..readers import array_files, images
from ..readers.file_errors import parsing
from ..readers.source import Source
from ..tables.columns import ID_NAME, LABEL_NAME, Column, list_columns
from ..tables.csv_file import read_csv
from ..tables.header import count_surplus_titles, header_note
from ..tables.hints import CsvHints
from ..tables.separator import check_comma_is_separator
from . import ids
from .values import LabelList, labels_from_columns

# The rows of a file that name a path with this ending, which is a tuple of the path's last parts.
RowsByEnding = dict[tuple[str, ...], list[int]]


def read_label_file(path: Path, source: Source) -> LabelList:
    """Return the labels in the order of the data in `source`, and note there how the file was read."""
    hints = CsvHints(names=[column.name for column in source.ids], allow_spaces=True)
    table = read_csv(path, hints)
    header_lines: Sequence[int] = table.header_lines
    with parsing(path):
        file_names = _file_name_column(table.columns, source.files)
        shared_ids = ids.find_shared(source.ids, table.columns)
        key_columns = [file_names, *(pair.in_labels for pair in shared_ids)]
        candidates = [column for column in table.columns if column not in key_columns]
        if not candidates:  # What the two files share is the labels themselves.
            shared_ids = []
            candidates = table.columns
        if not shared_ids:
            check_comma_is_separator(table.columns, table.text)
        columns = _label_columns(candidates)

        rows: Sequence[int] = range(len(columns[0].cells))
        if file_names:
            rows = _match_files(file_names, source.files)
        elif shared_ids:
            rows = ids.match_rows(shared_ids, "line")
            source.used.append(ids.matching_note(shared_ids))
        elif len(columns) == 1 and not columns[0].name:
            title_count = count_surplus_titles(columns[0], source.row_count if source.is_complete else None)
            if title_count:
                rows = rows[title_count:]
                header_lines = columns[0].lines[:title_count]

    if header_lines:
        source.skipped.append(header_note(header_lines, path))
    labels = labels_from_columns([column.take(rows) for column in columns], path)
    return replace(labels, is_per_file=file_names is not None)


def _label_columns(columns: list[Column]) -> list[Column]:
    """Return the one column that is headed as a label, or else all but the ids."""
    headed = [column for column in columns if LABEL_NAME.fullmatch(column.name)]
    if len(headed) == 1:
        return headed
    has_pandas_index = not columns[0].name and any(column.name for column in columns)
    candidates = columns[1:] if has_pandas_index else columns
    found = [column for column in candidates if not column.is_id and not column.may_be_id]
    if not found and len(columns) <= 2:  # Labels that all differ look like ids.
        found = [columns[-1]]
    if not found or ID_NAME.fullmatch(found[0].name):
        raise ValueError(f"it is unclear which of {list_columns(columns)} holds the labels; call that column 'label'")
    return found


def _comparable_path(path: object) -> PurePosixPath:
    """Return a path in a form that does not depend on the system that wrote it."""
    return PurePosixPath(str(path).replace("\\", "/").casefold())


def _file_name_column(columns: list[Column], files: list[Path]) -> Column | None:
    """Return the first column that names the `files` of a data folder, with or without their suffixes."""
    if not files or len(columns) < 2:
        return None
    for column in columns:
        if LABEL_NAME.fullmatch(column.name):
            continue
        if _comparable_path(column.cells[0]).suffix in (*images.SUFFIXES, *array_files.SUFFIXES):
            return column
        stems = {_comparable_path(cell).name for cell in column.cells}
        if len(set(column.cells)) >= len(files) and all(file.stem.casefold() in stems for file in files):
            return column
    return None


def _match_files(file_names: Column, files: list[Path]) -> list[int]:
    """Return the row of `file_names` for each file. Raises ValueError unless each file has one row to itself."""
    rows_by_ending: RowsByEnding = {}
    for row, cell in enumerate(file_names.cells):
        parts = _comparable_path(cell).parts
        for start in range(len(parts)):
            rows_by_ending.setdefault(parts[start:], []).append(row)

    file_by_row: dict[int, Path] = {}
    for file in files:
        rows = _rows_naming(file, rows_by_ending)
        if not rows:
            raise ValueError(f"no row names '{file}'; add its label, or remove the file")
        rival = file_by_row.get(rows[0])
        if len(rows) > 1 or rival:
            lines = " and ".join(f"line {file_names.lines[row]}" for row in rows[:2])
            named = f"'{file}' and '{rival}'" if rival else f"'{file}'"
            raise ValueError(f"{lines} may name {named}; give each file one row, with its subfolder")
        file_by_row[rows[0]] = file
    return list(file_by_row)


def _rows_naming(file: Path, rows_by_ending: RowsByEnding) -> list[int]:
    """Return the rows whose path has the longest ending in common with the file's. The suffix may be left off."""
    path = _comparable_path(file.absolute())
    spellings = (path.parts, path.with_suffix("").parts)
    for start in range(len(path.parts)):
        for parts in spellings:
            if parts[start:] in rows_by_ending:
                return rows_by_ending[parts[start:]]
    return []
