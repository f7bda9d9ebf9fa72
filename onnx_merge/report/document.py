"""The report as the library hands it out: its fields, with a text, a JSON and an HTML view."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..io import save
from ..options import check_suffix
from . import html, text
from .model import Record


class Report(Record):
    """What a run found and did. `str(report)` is the summary that the command prints."""

    data_files: Sequence[Path] = ()  # which `save` must not overwrite

    def __str__(self) -> str:
        return text.summary(self)

    def to_html(self) -> str:
        """Return the report as one page that needs no other file."""
        return html.page(self)

    def render(self, path: str | os.PathLike[str]) -> bytes:
        """Return the content for a `.json` or `.html` file, as the suffix of `path` says."""
        content = self.to_json() if check_suffix(Path(path)) == ".json" else self.to_html()
        return content.encode(errors="replace")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report to a `.json` or `.html` file."""
        content = self.render(path)
        save.check_apart(Path(path), self.data_files)
        with save.staged(Path(path)) as file:
            file.write_bytes(content)
