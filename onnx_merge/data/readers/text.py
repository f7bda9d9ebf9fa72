"""Tells whether the data is text, and finds the texts in a file or a Python list."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DataError, UsageError
from ...graph.core.inputs import Input
from .. import tokens
from ..labels.values import labels_from_columns
from ..tables import csv_file
from ..tables.columns import ID_NAME, LABEL_NAME, SNIFFED_ROWS, TEXT_NAME, Column, find_columns, list_columns
from ..tables.header import header_note
from ..tables.hints import CsvHints
from . import sidecars
from .file_errors import parsing
from .source import Source

# A text, or a pair such as a question and its answer.
Text = str | tuple[str, str]

# In a script without spaces, a cell of more characters than this counts as several words.
MAX_WORD_LENGTH = 12
# Cells with more spaces than this, on average, are too long for the names of classes.
MAX_SPACES_IN_CLASS_NAME = 4


def find_tokenizer(
    data: Any, text_columns: Sequence[str], inputs: list[Input], model_folder: Path | None, used: list[str]
) -> Path | None:
    """Return the model's own tokenizer.json, and note it in `used`, if the data is text that the model takes as ids.

    `text_columns` is the value of `--text`. Raises UsageError if the data is surely text and there is no such file.
    """
    token_ids, *others = tokens.primary(inputs)
    takes_token_ids = not others and len(token_ids.dims) == 2 and token_ids.dtype.kind in "iu"
    if not text_columns and not (takes_token_ids and _is_text(data)):
        return None
    path = sidecars.find(model_folder, "tokenizer.json")
    if path:
        used.append(f"'{path}' (the tokenizer)")
        return path
    if text_columns or len(inputs) > 1 or token_ids.is_free(1):
        raise UsageError("the data is text, and no tokenizer.json lies beside the model; pass --tokenizer")
    return None  # A lone input of fixed length may take a table of categories.


def read_texts(data: Any, text_columns: Sequence[str], label: str | None, source: Source) -> Sequence[Text]:
    """Return the texts or pairs in a file or a list.

    `text_columns` and `label` name or number the columns of a table. Its labels, its ids and notes on what was skipped
    are stored in `source`.
    """
    if not isinstance(data, str | os.PathLike):
        items = _string_items(data)
        if items is None or text_columns:
            raise UsageError(
                "with a tokenizer, data is a text file, or a list of strings or pairs; only a file has columns"
            )
        return _checked_texts(items)
    path = Path(data)
    if path.suffix.lower() not in csv_file.SUFFIXES:
        raise UsageError(f"--tokenizer and --text are for a .txt, .csv or .tsv file, not '{path}'")
    if path.suffix.lower() == ".txt" and label is None and not text_columns:
        return _read_lines(path)
    return _read_table(path, text_columns, label, source)


def _is_text(data: Any) -> bool:
    """Return whether the data is a list of strings, or a file that holds prose."""
    if not isinstance(data, str | os.PathLike):
        return _string_items(data) is not None
    path = Path(data)
    if path.suffix.lower() not in csv_file.SUFFIXES or os.path.isdir(path):
        return False
    return csv_file.holds_prose(path)


def _string_items(data: Any) -> list[Any] | None:
    """Return the items of a list, array or series that starts with a text or a pair, and None for other data."""
    dtype = getattr(data, "dtype", None)
    if hasattr(data, "__array__") and getattr(dtype, "kind", "") in ("U", "O", "T"):
        data = np.asarray(data).tolist()
    if not isinstance(data, list | tuple) or not data:
        return None
    first = data[0]
    if isinstance(first, list | tuple) and first:
        first = first[0]
    return list(data) if isinstance(first, str) else None


def _checked_texts(items: list[Any]) -> list[Text]:
    """Return the items as texts and pairs. Raises DataError for any that is neither."""
    texts: list[Text] = []
    for number, item in enumerate(items, 1):
        if isinstance(item, str):
            texts.append(item)
        elif isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(text, str) for text in item):
            texts.append((item[0], item[1]))
        else:
            raise DataError(f"row {number} of the data is {item!r:.40}, not a text or a pair of texts")
    return texts


def _read_lines(path: Path) -> list[str]:
    """Return each line that is not blank as a text."""
    lines = [line.strip() for line in csv_file.read_text(path).split("\n")]
    texts = [line for line in lines if line]
    if not texts:
        raise DataError(f"'{path}' holds no text")
    return texts


def _read_table(path: Path, text_columns: Sequence[str], label: str | None, source: Source) -> Sequence[Text]:
    """Return the texts in one column of a table, or the pairs in two."""
    table = csv_file.read_csv(path, CsvHints(names=text_columns, label=label))
    with parsing(path):
        label_columns = [] if label is None else find_columns(table.columns, label, "--labels")
        candidates = [column for column in table.columns if column not in label_columns]
        if text_columns:
            chosen = [find_columns(table.columns, name, "--text")[0] for name in text_columns]
        else:
            chosen = [_guess_text_column(candidates, table.columns)]
        for column in chosen:
            if "" in column.cells:
                line = column.lines[column.cells.index("")]
                raise ValueError(f"line {line} has no text; fill it in, or remove it")

    if table.header_lines:
        source.skipped.append(header_note(table.header_lines))
    unused = [column for column in candidates if column not in chosen]
    if unused:
        noun = "columns" if len(unused) > 1 else "column"
        source.skipped.append(f"the {noun} {list_columns(unused)} (not the text)")
    source.ids = unused
    if label_columns:
        source.labels = labels_from_columns(label_columns, path)
    if len(chosen) == 1:
        return chosen[0].cells
    return list(zip(chosen[0].cells, chosen[1].cells))


def _guess_text_column(candidates: list[Column], all_columns: list[Column]) -> Column:
    """Return the only candidate that can hold the texts. Otherwise raise a ValueError that lists all columns."""
    with_words = []
    for column in candidates:
        if not (column.is_numeric or ID_NAME.fullmatch(column.name) or LABEL_NAME.fullmatch(column.name)):
            with_words.append(column)
    plausible = [column for column in with_words if TEXT_NAME.fullmatch(column.name) or _is_prose(column)]
    if not plausible:
        plausible = with_words
    if len(plausible) != 1:
        fault = "several columns may hold the text" if plausible else "no column holds text"
        raise ValueError(f"{fault}; choose with --text, twice for pairs, among {list_columns(all_columns)}")
    return plausible[0]


def _is_prose(column: Column) -> bool:
    """Return whether most cells have several words, and they are not short and recurring like the names of classes."""
    cells = column.cells[:SNIFFED_ROWS]
    is_mostly_phrases = 2 * sum(map(_has_several_words, cells)) > len(cells)
    is_mostly_distinct = 2 * len(set(cells)) > len(cells)
    is_long = " ".join(cells).count(" ") > MAX_SPACES_IN_CLASS_NAME * len(cells)
    return is_mostly_phrases and (is_mostly_distinct or is_long)


def _has_several_words(cell: str) -> bool:
    return len(cell.split()) > 1 or (not cell.isascii() and len(cell) > MAX_WORD_LENGTH)
