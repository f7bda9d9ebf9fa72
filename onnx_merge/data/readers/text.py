"""Finds the texts in a file or a Python list."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import DataError, UsageError
from ...graph.core.inputs import Input
from ...options import DataOptions
from .. import tokens
from ..labels import load as labels
from ..tables.columns import ID, LABEL, TEXT, Column, listed, named, numbers
from ..tables.sheet import read_sheet
from . import sidecars as beside
from .files import TABLES, parsing, text_of
from .source import Source

Text = str | tuple[str, str]
LONG = 12  # characters, on average, of a text in a script without spaces


def tokenizer_for(options: DataOptions, inputs: list[Input], folder: Path | None, used: list[str]) -> Path | None:
    """The tokenizer's file, if the data is text that the model takes as ids."""
    if options.tokenizer is not None:
        return tokens.tokenizer_file(options.tokenizer)
    ids, *others = tokens.primary(inputs)
    takes_ids = not others and len(ids.dims) == 2 and ids.dtype.kind in "iu"
    if not options.text and not (takes_ids and _is_text(options.data)):
        return None
    if found := beside.find(folder, "tokenizer.json"):
        used.append(f"'{found}' (the tokenizer)")
    elif options.text or len(inputs) > 1 or ids.is_free(1):  # else it may be a table of categories
        raise UsageError("the data is text, and no tokenizer.json lies beside the model; pass --tokenizer")
    return found


def _is_text(data: Any) -> bool:
    """A table of ids may hold a name or two, but its rows are mostly numbers."""
    if not isinstance(data, str | os.PathLike):
        return _strings(data) is not None
    if Path(data).suffix.lower() not in TABLES or os.path.isdir(data):
        return False
    rows = [row for line in text_of(Path(data)).split("\n", 200)[:200] if (row := re.findall(r'[^\s,;|"]+', line))]
    if rows and sum(bool(TEXT.fullmatch(name)) for name in rows[0]) in (1, 2):
        return True
    rows = rows[len(rows) // 2 :]
    return 2 * sum(3 * numbers(row) <= 2 * len(row) for row in rows) >= len(rows) > 0


def _strings(data: Any) -> list[Any] | None:
    """The items of a list, array or series that starts with a text or a pair."""
    if hasattr(data, "__array__") and getattr(getattr(data, "dtype", None), "kind", "") in ("U", "O", "T"):
        data = np.asarray(data).tolist()
    if not isinstance(data, list | tuple) or not data:
        return None
    return (
        list(data)
        if isinstance(data[0][0] if isinstance(data[0], list | tuple) and data[0] else data[0], str)
        else None
    )


def read_texts(options: DataOptions, source: Source) -> Sequence[Text]:
    """Labels that the file holds go to `source`."""
    if not isinstance(options.data, str | os.PathLike):
        return _of_list(options)
    path, label = Path(options.data), labels.key(options.labels)
    if path.suffix.lower() not in TABLES:
        raise UsageError(f"--tokenizer and --text are for a .txt, .csv or .tsv file, not '{path}'")
    content = text_of(path)
    if path.suffix.lower() == ".txt" and label is None and not options.text:
        if not (lines := [line.strip() for line in content.split("\n") if line.strip()]):
            raise DataError(f"'{path}' holds no text")
        return lines
    with parsing(path):
        columns = read_sheet(content, [*options.text, label or ""], source.skipped)
        targets = [] if label is None else named(columns, label, "--labels")
        rest = [column for column in columns if column not in targets]
        chosen = [named(columns, name, "--text")[0] for name in options.text] or [_text_column(rest, columns)]
        for column in chosen:
            if "" in column.cells:
                raise ValueError(f"line {column.lines[column.cells.index('')]} has no text; fill it in, or remove it")
    if unused := [column for column in rest if column not in chosen]:
        source.skipped.append(f"the column{'s' * (len(unused) > 1)} {listed(unused)} (not the text)")
    source.ids = unused
    source.labels = labels.of_columns(targets, path) if targets else None
    return chosen[0].cells if len(chosen) == 1 else list(zip(chosen[0].cells, chosen[1].cells))


def _of_list(options: DataOptions) -> list[Text]:
    if (items := _strings(options.data)) is None or options.text:
        raise UsageError(
            "with a tokenizer, data is a text file, or a list of strings or pairs; only a file has columns"
        )
    for at, item in enumerate(items):
        pair = isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(x, str) for x in item)
        if not pair and not isinstance(item, str):
            raise DataError(f"row {at + 1} of the data is {item!r:.40}, not a text or a pair of texts")
    return [item if isinstance(item, str) else (item[0], item[1]) for item in items]


def _text_column(rest: list[Column], columns: list[Column]) -> Column:
    words = [c for c in rest if not c.numeric and not ID.fullmatch(c.name) and not LABEL.fullmatch(c.name)]
    plausible = [c for c in words if TEXT.fullmatch(c.name) or _is_prose(c)] or words
    if len(plausible) != 1:
        fault = "several columns may hold the text" if plausible else "no column holds text"
        raise ValueError(f"{fault}; choose with --text, twice for pairs, among {listed(columns)}")
    return plausible[0]


def _is_prose(column: Column) -> bool:
    """Whether its cells have several words, and are not short and recurring like the names of classes."""
    cells = column.cells[:1000]
    wordy = sum(len(cell.split()) > 1 or (not cell.isascii() and len(cell) > LONG) for cell in cells)
    return 2 * wordy > len(cells) and (2 * len(set(cells)) > len(cells) or " ".join(cells).count(" ") > 4 * len(cells))
